"""A fitted ridge function: its values, and its Gaussian-process variance."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray, RealArray
from rfkernels._base.parts import row_parts
from rfkernels._base.samples import Samples, gathering_order
from rfkernels._estimators.fitting import design_of
from rfkernels._estimators.options import require_direct
from rfkernels._estimators.reference import Reference
from rfkernels._gram.batch import times
from rfkernels._gram.matrix import gram_diagonal, gram_matrix
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import thread_count
from rfkernels._solvers.arrays import Scaling, inner_products
from rfkernels._solvers.decomposition import Inverse, Inverses
from rfkernels._solvers.primal import NormalEquations
from rfkernels._solvers.problem import Solution, by_ridge


@dataclass(eq=False)
class Fitted:
    """Everything that a fit leaves behind, and that a model file holds."""

    solver: str
    solution: Solution
    weights: FloatArray  # (n,)
    fit_intercept: bool
    flat: bool  # Whether there is one target, without an axis of its own.
    reference: Reference | None  # The support; None with a precomputed kernel.
    calibration: FloatArray | None = None  # A classifier's, if it gives probabilities.
    misclassified: float | None = None  # Then also the share of left-out samples. It is not saved.

    def __post_init__(self) -> None:
        # Most models are never asked for a variance, so none keeps n × n numbers until it is.
        self._dual: list[tuple[Inverse, IntArray]] | None = None
        self._primal: NormalEquations | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fitted, tuple(getattr(self, field.name) for field in fields(self))

    def values(self, new: Samples | RealArray, n_jobs: int | None) -> FloatArray:
        """The predictions, (m, t), for sequences or for rows of a precomputed matrix."""
        solution = self.solution
        values = np.empty((len(new), len(solution.intercept)))
        if isinstance(new, np.ndarray):
            for part in row_parts(*new.shape):
                values[part] = new[part].take(solution.support, axis=1) @ solution.coef
            return values + solution.intercept
        if (order := gathering_order(new)) is not None:
            values[order] = self.values(new[order], n_jobs)
            return values
        assert self.reference is not None
        batch = self.reference.bind(new)
        if batch.features is not None and solution.feature_coef is not None:
            values = times(batch.features, solution.feature_coef, n_jobs)
        else:
            values = self.reference.combine(batch, solution.coef, n_jobs)
        return values + solution.intercept

    def values_and_std(self, new: Samples, n_jobs: int | None) -> tuple[FloatArray, FloatArray]:
        if (order := gathering_order(new)) is not None:
            values, std = self.values_and_std(new[order], n_jobs)
            return values[np.argsort(order)], std[np.argsort(order)]
        reference, solution = self.reference, self.solution
        assert reference is not None
        assert solution.amplitude is not None
        batch = reference.bind(new)
        values, variance = np.empty((2, len(new), len(solution.intercept)))
        if batch.features is not None and self.solver == "primal":
            equations = self._normal_equations(reference, n_jobs)
            for part in row_parts(*batch.features.shape):
                features = batch.features.rows(part, thread_count(n_jobs))
                values[part] = features @ np.asarray(solution.feature_coef)
                variance[part] = equations.variance(features, solution.alpha)
        else:
            inverses = self._inverses(reference, n_jobs)
            diagonal = gram_diagonal(batch, n_jobs)
            for part, cross in reference.blocks(batch, n_jobs):
                values[part] = cross.T @ solution.coef
                for inverse, columns in inverses:
                    variance[part, columns] = inverse.variance(cross, diagonal[part])[:, np.newaxis]
        std = solution.unit * np.sqrt(solution.amplitude) * np.sqrt(np.maximum(variance, 0))
        return values + solution.intercept, std

    def covariance(self, new: Samples, n_jobs: int | None) -> FloatArray:
        """Between the predictions, (m, m, t)."""
        reference, solution = self.reference, self.solution
        assert reference is not None
        assert solution.amplitude is not None
        m, t, batch = len(new), len(solution.alpha), reference.bind(new)
        is_primal = self.solver == "primal"
        size = len(np.asarray(solution.feature_coef) if is_primal else solution.support)
        needed = 8 * m * (m * (t + 4) + 4 * size)
        remedy = "Pass fewer at a time, or use return_std."
        require_memory(needed, f"The covariance of {m:,} predictions", remedy)
        covariance = np.empty((m, m, t))
        if is_primal and batch.features is not None:
            equations = self._normal_equations(reference, n_jobs)
            features = batch.features.rows(slice(None), thread_count(n_jobs))
            for ridge, columns in by_ridge(solution.alpha):
                root = equations.covariance_root(equations.coordinates(features), ridge)
                covariance[..., columns] = inner_products(root.T)[..., np.newaxis]
        else:
            prior = gram_matrix(batch, n_jobs=n_jobs, progress="auto")
            cross = gram_matrix(reference.batch, batch, n_jobs=n_jobs, progress="auto")
            for inverse, columns in self._inverses(reference, n_jobs):
                matrix = inverse.covariance(cross, prior)
                np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), 0))
                covariance[..., columns] = (matrix + matrix.T)[..., np.newaxis] / 2
        covariance *= solution.unit**2 * solution.amplitude
        return covariance

    def _inverses(self, reference: Reference, n_jobs: int | None) -> list[tuple[Inverse, IntArray]]:
        """Each ridge's inverse, with the targets that have that ridge."""
        if self._dual is None:
            require_direct(self.solver, len(reference.samples))
            matrix = gram_matrix(reference.batch, n_jobs=n_jobs, progress="auto")
            weights, alpha = self.weights[self.solution.support], self.solution.alpha
            sizes = Scaling.of(matrix.diagonal(), weights, alpha.min())
            inverses = Inverses(matrix, weights, sizes, self.fit_intercept, alpha)
            self._dual = [(inverses.at(ridge), columns) for ridge, columns in by_ridge(alpha)]
        return self._dual

    def _normal_equations(self, reference: Reference, n_jobs: int | None) -> NormalEquations:
        if self._primal is None:
            design, weights = design_of(reference, n_jobs), self.weights[self.solution.support]
            require_direct(self.solver, design.p)
            diagonal = gram_diagonal(reference.batch, n_jobs)
            heavy = Scaling.of(diagonal, weights, self.solution.alpha.min()).heavy
            sums = design.sums(weights, np.empty((len(weights), 0)), heavy)
            self._primal = NormalEquations(sums, self.fit_intercept)
        return self._primal
