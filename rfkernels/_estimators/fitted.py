"""What a fit keeps: its training samples, and the ridge function with its posterior variance."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray, RealArray
from rfkernels._base.lookup import Vectors, is_one_hot
from rfkernels._base.messages import compose, worded
from rfkernels._base.parts import row_parts
from rfkernels._base.samples import (
    Samples,
    gathering_order,
    in_column_order,
    sequences_of,
    tokens_of,
    unpacked,
    with_tables_of,
)
from rfkernels._base.sequences import column_names
from rfkernels._gram.batch import Batch, work_of
from rfkernels._gram.matrix import gram_diagonal, gram_matrix, times
from rfkernels._kernels.base import Kernel, bind, check_match
from rfkernels._runtime.memory import format_bytes, require_memory
from rfkernels._runtime.progress import progress_bar
from rfkernels._runtime.threads import thread_count
from rfkernels._solvers.arrays import LARGEST_EIGH, Scaling, inner_products
from rfkernels._solvers.decomposition import Inverse, Inverses
from rfkernels._solvers.primal import Design, NormalEquations
from rfkernels._solvers.problem import Solution, by_ridge
from rfkernels.exceptions import DataWarning

_Inverses = list[tuple[Inverse, IntArray]]

_BLOCK_ENTRIES = 2**22
_LONGEST_SIDE = 2**14
_DIRECT_MATRICES = {"direct": 3, "primal": 5}  # Square arrays held at the peak.


class TrainingSet:
    """Samples that were read for a kernel. They stay bound to it, which keeps predictions cheap.

    Binding may refuse them. If they are known to pass, it can be `lazy`.
    """

    def __init__(
        self,
        kernel: Kernel,
        samples: Samples,
        name: str = "X",
        resolution: tuple[int, ...] = (),
        lazy: bool = False,
    ) -> None:
        self.kernel, self.samples = kernel, unpacked(samples).samples()
        if not lazy:
            self.batch = bind(kernel, samples, name, resolution)

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def batch(self) -> Batch:
        return bind(self.kernel, self.samples)

    def __reduce__(self) -> tuple[object, ...]:
        return TrainingSet, (self.kernel, self.samples, "X", self.batch.resolution)

    def subset(self, rows: IntArray) -> "TrainingSet":
        return TrainingSet(self.kernel, self.samples[rows], resolution=self.batch.resolution)

    def matched(self, new: Samples) -> Samples:
        """New samples with their columns in the order of these, if the two can be compared."""
        if len(new):  # An empty list has no d, and is of no kind.
            new = with_tables_of(self.samples, new)
            check_match(self.kernel, new, self.samples, "the training data")
            _warn_of_new_symbols(tokens_of(new), tokens_of(self.samples))
        known = column_names(sequences_of(self.samples))
        return in_column_order(new, known, "X", "the training data")

    def bind(self, new: Samples) -> Batch:
        if len(new) == 0:
            return self.batch[:0]
        return bind(self.kernel, self.matched(new), resolution=self.batch.resolution)

    def design(self, n_jobs: int | None) -> Design:
        """A finite kernel's features as the primal solver takes them."""
        features = self.batch.features
        return Design(partial(features.rows, n_threads=thread_count(n_jobs)), features.shape[1])

    def blocks(self, new: Batch, n_jobs: int | None) -> Iterator[tuple[slice, FloatArray]]:
        """Yield K(these, new) for a few of the new sequences at a time."""
        with progress_bar(work_of(self.batch, new), "auto") as advance:
            for part in row_parts(len(new), len(self), _BLOCK_ENTRIES):
                yield part, gram_matrix(self.batch, new[part], n_jobs=n_jobs, progress=advance)

    def combine(self, new: Batch, coef: FloatArray, n_jobs: int | None) -> FloatArray:
        """K(new, these) @ coef, holding one block of bounded size at a time."""
        if len(self) * len(new) <= _BLOCK_ENTRIES:
            return gram_matrix(self.batch, new, n_jobs=n_jobs, progress="auto").T @ coef
        values = np.zeros((len(new), coef.shape[1]))
        with progress_bar(work_of(self.batch, new), "auto") as advance:
            for rows in row_parts(len(self), 1, _LONGEST_SIDE):
                these = self.batch[rows]
                for part in row_parts(len(new), len(these), _BLOCK_ENTRIES):
                    block = gram_matrix(these, new[part], n_jobs=n_jobs, progress=advance)
                    values[part] += block.T @ coef[rows]
        return values


@dataclass(eq=False)
class Fitted:
    """A fitted ridge function. Its fields are what a model file holds."""

    solver: str
    solution: Solution
    weights: FloatArray  # (n,)
    fit_intercept: bool
    flat: bool  # Whether there is one target, without an axis of its own.
    training: TrainingSet | None  # The support; None with a precomputed kernel.
    # A classifier's, if it gives probabilities: a slope, each class's bias, each class's further
    # bias for samples of a large K(x, x), and the ordinary size of that.
    calibration: FloatArray | None = None
    # The held-out squared error, its standard error and a constant's, in the solution's unit.
    errors: tuple[float | None, ...] = (None, None, None)
    error_rates: tuple[float, ...] | None = None  # A classifier's. They are not saved.

    def __post_init__(self) -> None:
        # Most models are never asked for a variance, so none keeps n × n numbers until it is.
        self._dual: _Inverses | None = None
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
        assert self.training is not None
        batch = self.training.bind(new)
        if solution.feature_coef is not None:
            values = times(batch.features, solution.feature_coef, n_jobs)
        else:
            values = self.training.combine(batch, solution.coef, n_jobs)
        return values + solution.intercept

    def values_and_std(self, new: Samples, n_jobs: int | None) -> tuple[FloatArray, FloatArray]:
        if (order := gathering_order(new)) is not None:
            values, std = self.values_and_std(new[order], n_jobs)
            return values[np.argsort(order)], std[np.argsort(order)]
        training, solution = self.training, self.solution
        assert training is not None
        batch = training.bind(new)
        values, variance = np.empty((2, len(new), len(solution.intercept)))
        if self.solver == "primal":
            equations = self._normal_equations(training, n_jobs)
            for part in row_parts(*batch.features.shape):
                features = batch.features.rows(part, thread_count(n_jobs))
                values[part] = features @ np.asarray(solution.feature_coef)
                for root, columns in equations.covariance_roots(features, solution.alpha):
                    variance[part, columns] = np.sum(root**2, axis=1, keepdims=True)
        else:
            inverses = self._inverses(training, n_jobs)
            diagonal = gram_diagonal(batch, n_jobs)
            for part, cross in training.blocks(batch, n_jobs):
                values[part] = cross.T @ solution.coef
                for inverse, columns in inverses:
                    variance[part, columns] = inverse.variance(cross, diagonal[part])[:, np.newaxis]
        return values + solution.intercept, self._scales * np.sqrt(np.maximum(variance, 0))

    @property
    def _scales(self) -> FloatArray:
        """The root of the Gaussian process's amplitude, in the units of each target."""
        assert self.solution.amplitude is not None
        return self.solution.unit * np.sqrt(self.solution.amplitude)

    def noise_deviations(self) -> FloatArray:
        """Those of a new observation of each target, with the training samples' mean weight."""
        weight = self.weights[self.weights > 0].mean()
        return np.asarray(self._scales * np.sqrt(self.solution.alpha / weight))

    def covariance(self, new: Samples, n_jobs: int | None) -> FloatArray:
        """The posterior covariance of the predictions, (m, m, t)."""
        training, solution = self.training, self.solution
        assert training is not None
        m, t, batch = len(new), len(solution.alpha), training.bind(new)
        is_primal = self.solver == "primal"
        size = len(np.asarray(solution.feature_coef) if is_primal else solution.support)
        needed = 8 * m * (m * (t + 4) + 4 * size)
        remedy = "Pass fewer at a time, or use return_std."
        require_memory(needed, f"The covariance of {m:,} predictions", remedy)
        covariance = np.empty((m, m, t))
        if is_primal:
            equations = self._normal_equations(training, n_jobs)
            features = batch.features.rows(slice(None), thread_count(n_jobs))
            for root, columns in equations.covariance_roots(features, solution.alpha):
                covariance[..., columns] = inner_products(root.T)[..., np.newaxis]
        else:
            prior = gram_matrix(batch, n_jobs=n_jobs, progress="auto")
            cross = gram_matrix(training.batch, batch, n_jobs=n_jobs, progress="auto")
            for inverse, columns in self._inverses(training, n_jobs):
                matrix = inverse.covariance(cross, prior)
                np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), 0))
                covariance[..., columns] = (matrix + matrix.T)[..., np.newaxis] / 2
        covariance *= self._scales**2
        return covariance

    def _inverses(self, training: TrainingSet, n_jobs: int | None) -> _Inverses:
        """Each ridge's inverse, with the targets that have that ridge."""
        if self._dual is None:
            require_direct(self.solver, len(training))
            matrix = gram_matrix(training.batch, n_jobs=n_jobs, progress="auto")
            weights, alpha = self.weights[self.solution.support], self.solution.alpha
            sizes = Scaling.of(matrix.diagonal(), weights, alpha.min())
            inverses = Inverses(matrix, weights, sizes, self.fit_intercept, alpha)
            self._dual = [(inverses.at(ridge), columns) for ridge, columns in by_ridge(alpha)]
        return self._dual

    def _normal_equations(self, training: TrainingSet, n_jobs: int | None) -> NormalEquations:
        if self._primal is None:
            design, weights = training.design(n_jobs), self.weights[self.solution.support]
            require_direct(self.solver, design.p)
            diagonal = gram_diagonal(training.batch, n_jobs)
            heavy = Scaling.of(diagonal, weights, self.solution.alpha.min()).heavy
            sums = design.sums(weights, np.empty((len(weights), 0)), heavy)
            self._primal = NormalEquations(sums, self.fit_intercept)
        return self._primal


def _warn_of_new_symbols(new: Vectors, known: Vectors) -> None:
    if is_one_hot(new) and (seen := new.in_alphabet(known.symbols).sum(axis=1)).mean() < 0.5:
        example = new[[seen.argmin()]].compacted().symbols.tolist()[0]
        message = (
            f"Most tokens of X, such as {example!r}, were not in the training data. Check their "
            "letter case, and that both are strings or both lists of words."
        )
        warnings.warn(DataWarning(message, argument="X"), stacklevel=6)


def require_direct(solver: str, size: int) -> None:
    """Raise a MemoryError unless a direct solve of this size fits."""
    what = f"The direct solver, on {size:,} {'features' if solver == 'primal' else 'samples'},"
    remedy = worded(
        'Use solver="cg", with cache_dir if need be, or solver="nystrom".',
        "Use --solver cg or --solver nystrom.",
    )
    needed = direct_bytes(solver, size)
    if size > LARGEST_EIGH:
        template = "{} needs {} and is past LAPACK's limit of {:,}. {}"
        raise MemoryError(compose(template, what, format_bytes(needed), LARGEST_EIGH, remedy))
    require_memory(needed, what, remedy)


def direct_bytes(solver: str, size: int) -> int:
    return 8 * _DIRECT_MATRICES[solver] * size**2
