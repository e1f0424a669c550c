"""A fitted ridge function: its values, and its Gaussian-process variance."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from rfkernels._base.checks import FloatArray, RealArray
from rfkernels._base.parts import row_parts
from rfkernels._base.sequences import Sequences
from rfkernels._estimators.fitting import feature_stream, require_direct
from rfkernels._estimators.reference import Reference, feature_blocks
from rfkernels._gram.matrix import gram_diagonal, gram_matrix
from rfkernels._solvers.direct import Decomposition
from rfkernels._solvers.normal import NormalEquations
from rfkernels._solvers.primal import normal_equations
from rfkernels._solvers.problem import Problem, Solution


@dataclass(eq=False)
class Fitted:
    """Everything that a fit leaves behind, and that a model file holds."""

    solver: str
    solution: Solution
    weights: FloatArray  # (n,)
    fit_intercept: bool
    flat: bool  # Whether there is one target, without an axis of its own.
    reference: Reference | None  # The support; None with a precomputed kernel.

    def __post_init__(self) -> None:
        # Most models are never asked for a variance, so none keeps n × n numbers until it is.
        self._dual: Decomposition | None = None
        self._primal: NormalEquations | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fitted, tuple(getattr(self, field.name) for field in fields(self))

    def values(self, new: Sequences | RealArray, n_jobs: int | None) -> FloatArray:
        """The predictions, (m, t), for sequences or for rows of a precomputed matrix."""
        solution = self.solution
        values = np.empty((len(new), len(solution.intercept)))
        if not isinstance(new, Sequences):
            for part in row_parts(*new.shape):
                values[part] = new[part].take(solution.support, axis=1) @ solution.coef
            return values + solution.intercept
        assert self.reference is not None
        batch = self.reference.bind(new)
        if batch.features is not None and solution.feature_coef is not None:
            for part, features in feature_blocks(batch.features, n_jobs):
                values[part] = features @ solution.feature_coef
        else:
            values = self.reference.combine(batch, solution.coef, n_jobs)
        return values + solution.intercept

    def values_and_std(self, new: Sequences, n_jobs: int | None) -> tuple[FloatArray, FloatArray]:
        reference, solution = self.reference, self.solution
        assert reference is not None
        assert solution.amplitude is not None
        batch = reference.bind(new)
        values, variance = np.empty((2, len(new), len(solution.intercept)))
        if batch.features is not None and self.solver == "primal":
            equations = self._normal_equations(reference, n_jobs)
            for part, features in feature_blocks(batch.features, n_jobs):
                values[part] = features @ np.asarray(solution.feature_coef)
                variance[part] = equations.variance(features, solution.alpha)
        else:
            inverse = self._decomposition(reference, n_jobs)
            for part, cross in reference.blocks(batch, n_jobs):
                values[part] = cross.T @ solution.coef
                diagonal = gram_diagonal(batch[part], n_jobs)
                variance[part] = inverse.variance(cross, diagonal, solution.alpha)
        std = np.sqrt(solution.amplitude) * np.sqrt(np.maximum(variance, 0))
        return values + solution.intercept, std

    def _decomposition(self, reference: Reference, n_jobs: int | None) -> Decomposition:
        if self._dual is None:
            require_direct(self.solver, len(reference.sequences))
            matrix = gram_matrix(reference.batch, n_jobs=n_jobs, progress="auto")
            weights = self.weights[self.solution.support]
            self._dual = Decomposition(matrix, weights, self.fit_intercept, self.solution.alpha)
        return self._dual

    def _normal_equations(self, reference: Reference, n_jobs: int | None) -> NormalEquations:
        if self._primal is None:
            stream, p = feature_stream(reference, n_jobs)
            require_direct(self.solver, p)
            weights = self.weights[self.solution.support]
            problem = Problem(np.empty((len(weights), 0)), weights, self.fit_intercept)
            self._primal = normal_equations(stream, p, problem)
        return self._primal
