"""The ridge problem that every solver is given, its validation groups, and its solution.

The problem is to minimise Σ w_i (y_i − b − f(x_i))² + α‖f‖² for each target. With S = diag(√w)
and f = Σ a_i K(·, x_i), the vector c = S⁻¹a solves (SKS + αI) c = S(y − b). Fitting b amounts to
solving that system orthogonally to √w. Groups are given as labels: one integer for each sample.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from rfkernels._base.checks import BoolArray, FloatArray, IntArray, RealArray
from rfkernels._base.messages import compose
from rfkernels._base.parts import row_parts
from rfkernels._solvers.arrays import RoundingWarning, Scaling
from rfkernels.exceptions import InputError

_GRID = np.logspace(-9, 3, 25)
# A ridge above `alphas` is reported if it lowers the error by this fraction. One below them must
# gain this fraction of the targets' variance, since without noise a smaller ridge always gains.
_CLEAR_GAIN = 0.1

_MOST_HELD_OUT = 10_000
_SCANNED_ENTRIES = 2**18  # Stays in cache.
# Two samples count as equal if their squared distance is below the accuracy of the matrix,
# and also far below their usual distance from others.
_ACCURACY = {8: 1e-12, 4: 1e-6, 2: 1e-3}  # By the size of an entry.
_SHARE_OF_USUAL = 1e-4


class Choice(NamedTuple):
    alpha: FloatArray  # (t,)
    error: float | None
    better: float | None = None  # A ridge outside `alphas` that does clearly better.


@dataclass(frozen=True)
class Problem:
    targets: FloatArray  # (n, t)
    weights: FloatArray  # (n,)
    fit_intercept: bool
    alpha: FloatArray | None  # (t,), or None to choose among `alphas`
    alphas: FloatArray | None  # None for a grid scaled to the kernel
    diagonal: FloatArray  # (n,), of K
    groups: IntArray  # (n,): samples of one label are left out together
    scored: BoolArray  # (n,): the samples whose errors count in choosing a ridge
    keeps_left_out: bool = False  # Whether a direct solver is to give `Solution.left_out`.

    @cached_property
    def scaling(self) -> Scaling:
        given = self.alphas if self.alpha is None else self.alpha
        ridge = (
            self._mean_scored_diagonal
            if given is None
            else max(given.min(), given.max() / _GRID[-1])
        )
        return Scaling.of(self.diagonal, self.weights, ridge)

    def candidates(self) -> FloatArray:
        """The ridges to try, one row each and largest first."""
        if self.alpha is not None:
            return self.alpha[np.newaxis]
        return self._for_each_target(self._grid() if self.alphas is None else self.alphas)

    def choose(self, errors_of: Callable[[FloatArray], FloatArray]) -> Choice:
        """Find the best candidate. If it is at an end of `alphas`, also try the grid beyond."""
        candidates = self.candidates()
        errors = errors_of(candidates)
        best = int(errors.argmin())
        alpha, error, beyond = candidates[best], float(errors[best]), np.empty(0)
        if self.alphas is not None and len(candidates) > 1:
            grid, gain = self._grid()[::2], _CLEAR_GAIN * error
            if best == 0:
                beyond = grid[grid > alpha[0]]
            elif best == len(candidates) - 1:
                gain = _CLEAR_GAIN * self.mean_error(self.targets)
                beyond = grid[(grid < alpha[0]) & (error > gain)]
        if len(beyond):
            errors = errors_of(self._for_each_target(beyond))
            if errors.min() < error - gain or errors.min() < error == np.inf:
                return Choice(alpha, error, float(beyond[::-1][errors.argmin()]))
        return Choice(alpha, error)

    def hold_out(self, rng: RandomState) -> BoolArray:
        return hold_out(self.groups, self.weights, self.scored, rng)

    def mean_error(self, residuals: FloatArray, among: BoolArray | bool = True) -> float:
        """The weighted mean square of the scored rows of `residuals`, averaged over targets."""
        rows = self.scored & among
        weights = self.weights[rows] / self.weights[rows].max()
        with np.errstate(over="ignore"):
            return float(np.average(np.mean(residuals[rows] ** 2, axis=1), weights=weights))

    @property
    def _mean_scored_diagonal(self) -> float:
        return float(np.mean((self.weights * np.abs(self.diagonal))[self.scored]))

    def _grid(self) -> FloatArray:
        grid = _GRID * max(self._mean_scored_diagonal, self.scaling.level)
        return grid[grid > 2 * self.scaling.cutoff]

    def _for_each_target(self, grid: FloatArray) -> FloatArray:
        return np.outer(np.unique(grid)[::-1], np.ones(self.targets.shape[1]))


@dataclass(frozen=True)
class Solution:
    support: IntArray  # (m,), increasing: the samples that have coefficients
    coef: FloatArray  # (m, t)
    intercept: FloatArray  # (t,)
    alpha: FloatArray  # (t,)
    squared_norm: FloatArray  # (t,)
    # The rest is filled in by the solvers that can.
    feature_coef: FloatArray | None = None  # (p, t): the same function on explicit features
    amplitude: FloatArray | None = None  # (t,)
    log_likelihood: float | None = None
    loo_error: float | None = None
    left_out: FloatArray | None = None  # (m, t): the residuals behind it; NaN if unknown
    holdout_error: float | None = None
    residual: float | None = None
    trace_left_out: float | None = None
    n_iter: int = 1
    better_ridge: float | None = None  # As in `Choice`.
    # Norms, amplitudes and errors are in the square of this unit, which tiny targets need.
    unit: float = 1.0


def by_ridge(alpha: FloatArray) -> Iterator[tuple[float, IntArray]]:
    """Each different ridge, with the targets that have it."""
    return ((float(ridge), np.flatnonzero(alpha == ridge)) for ridge in np.unique(alpha))


def warn_singular(answer: str = "the least-squares solution") -> None:
    template = (
        "The Gram matrix is singular to rounding at this alpha, so the fit is {}. "
        "Repeated sequences do this; a larger alpha avoids it."
    )
    warnings.warn(compose(template, answer), RoundingWarning, stacklevel=2)


def gaussian_log_likelihood(amplitude: FloatArray, log_det: FloatArray, n: int) -> float | None:
    """The log marginal likelihood, summed over targets, at the amplitude that maximises it.

    `log_det` is that of K + α/w, and NaN where this is not positive definite.
    """
    if np.isnan(log_det).any():
        return None
    with np.errstate(divide="ignore"):  # A constant target has amplitude 0 and density inf.
        return float(-0.5 * np.sum(n * (1 + np.log(2 * np.pi * amplitude)) + log_det))


def merge_groups(*labellings: IntArray) -> IntArray:
    """The finest groups that split no group of any of `labellings`."""
    n = len(labellings[0])
    firsts = [np.unique(each, return_index=True, return_inverse=True)[1:] for each in labellings]
    links = np.concatenate([first[inverse] for first, inverse in firsts])
    samples = np.tile(np.arange(n), len(labellings))
    graph = sparse.csr_matrix((np.ones(len(links)), (samples, links)), shape=(n, n))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.int64)


def equal_rows(matrix: RealArray) -> IntArray:
    """Group the samples that a Gram matrix cannot tell apart."""
    halves = matrix.diagonal().astype(np.float64) / 2
    labels, accuracy = np.arange(len(matrix)), _ACCURACY[min(matrix.itemsize, 8)]
    for part in row_parts(len(matrix), len(matrix), _SCANNED_ENTRIES):
        distances = np.abs(halves[part, np.newaxis] + halves - matrix[part])
        usual = np.median(distances[:, :: len(matrix) // 32 + 1], axis=1)
        limits = np.minimum(2 * accuracy * np.abs(halves[part]), _SHARE_OF_USUAL * usual)
        labels[part] = np.argmax(distances <= limits[:, np.newaxis], axis=1)
    return labels


def groups_by_size(labels: IntArray, rows: IntArray, width: int) -> Iterator[IntArray]:
    """Yield the groups among `rows`, as arrays of shape (groups, size).

    Each array is small enough to take `width` numbers for each of its samples.
    """
    _, inverse, counts = np.unique(labels[rows], return_inverse=True, return_counts=True)
    in_order = np.argsort(inverse, kind="stable")
    for size in np.unique(counts):
        members = rows[in_order[counts[inverse[in_order]] == size]].reshape(-1, size)
        yield from (members[part] for part in row_parts(len(members), size * width))


def hold_out(
    labels: IntArray, weights: FloatArray, scored: BoolArray, rng: RandomState
) -> BoolArray:
    """Pick whole groups with about a fifth of the weighted samples, some of which are `scored`."""
    rows = np.flatnonzero(weights)
    _, inverse, counts = np.unique(labels[rows], return_inverse=True, return_counts=True)
    if len(counts) < 2:
        raise InputError("A hold-out cannot choose alpha from 1 sample. Pass a number.")
    order = rng.permutation(len(counts))
    order = order[np.bincount(inverse, scored[rows])[order] > 0]
    room = max(min(len(rows) // 5, _MOST_HELD_OUT), counts[order].min())
    order = order[counts[order] <= 2 * room]
    order = order[_interleaved((np.bincount(inverse, weights[rows]) / counts)[order])]
    # The group that crosses the line is held too, unless it is the last.
    count = min(int(counts[order].cumsum().searchsorted(room)) + 1, len(counts) - 1)
    held = np.zeros(len(labels), dtype=bool)
    held[rows] = np.isin(inverse, order[:count])
    return held


def _interleaved(weights: FloatArray) -> IntArray:
    """A stratified order: every prefix has its share of each decade of `weights`.

    Otherwise a hold-out could miss the few samples that carry nearly all the weight.
    """
    decades = np.floor(np.log10(weights.max()) - np.log10(weights))
    places = np.empty(len(weights))
    for decade in np.unique(decades):
        count = np.count_nonzero(decades == decade)
        places[decades == decade] = (np.arange(count) + 0.5) / count
    return np.argsort(places, kind="stable")
