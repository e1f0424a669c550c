"""The ridge problem that every solver is given, its validation groups, and its solution.

The problem is to minimise Σ w_i (y_i − b − f(x_i))² + α‖f‖² for each target. With S = diag(√w)
and f = Σ a_i K(·, x_i), the vector c = S⁻¹a solves (SKS + αI) c = S(y − b). Fitting b amounts to
solving that system orthogonally to √w. Groups are given as labels: one integer for each sample.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.messages import compose
from rfkernels._base.parts import row_parts
from rfkernels._solvers.arrays import RoundingWarning, Scaling, capped, shrinkage, typical
from rfkernels.exceptions import DataWarning, InputError

_GRID = np.logspace(-9, 3, 25)
# A ridge above `alphas` is reported if it lowers the error by this fraction. One below them must
# gain this fraction of the targets' variance, since without noise a smaller ridge always gains.
_CLEAR_GAIN = 0.1

_FULL_SAY = 2.0  # In medians. A sample of a larger K(x, x) counts for less in choosing the ridge.
MOST_HELD_OUT = 10_000


class Choice(NamedTuple):
    alpha: FloatArray  # (t,)
    warnings: tuple[Warning, ...] = ()


@dataclass(frozen=True)
class Task:
    """The targets, weights and ridges of a fit."""

    targets: FloatArray  # (n, t)
    weights: FloatArray  # (n,)
    fit_intercept: bool
    alpha: FloatArray | None  # (t,), or None to choose among `alphas`
    alphas: FloatArray | None  # None for a grid scaled to the kernel
    groups: IntArray  # (n,): samples of one label are left out together
    has_classes: bool  # Then the targets share one ridge, and one scale.

    def of_rows(self, rows: IntArray) -> "Task":
        targets, weights, groups = self.targets[rows], self.weights[rows], self.groups[rows]
        return replace(self, targets=targets, weights=weights, groups=groups)


@dataclass(frozen=True)
class Problem(Task):
    diagonal: FloatArray  # (n,), of K

    @cached_property
    def scaling(self) -> Scaling:
        given = self.alphas if self.alpha is None else self.alpha
        ridge = 0.0 if given is None else max(given.min(), given.max() / _GRID[-1])
        return Scaling.of(self.diagonal, self.weights, ridge)

    def candidates(self) -> FloatArray:
        """The ridges to try, one row each and largest first."""
        if self.alpha is not None:
            return self.alpha[np.newaxis]
        return self._for_each_target(self._grid() if self.alphas is None else self.alphas)

    def errors(self, residuals: FloatArray, rows: IntArray | slice = slice(None)) -> FloatArray:
        """What the residuals of `rows` add to each target's error in choosing its ridge."""
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.sum((self._error_scales[rows, np.newaxis] * residuals) ** 2, axis=0)
            squares = np.full_like(squares, squares.mean()) if self.has_classes else squares
        return np.where(np.isnan(squares), np.inf, squares)

    def choose(self, errors_of: Callable[[FloatArray], FloatArray]) -> Choice:
        """Find each target's best ridge, from a function that gives `errors` for each candidate."""
        if len(candidates := self.candidates()) == 1:
            return Choice(candidates[0])
        errors, ridges = errors_of(candidates), candidates[:, 0]
        alpha, least = ridges[errors.argmin(axis=0)], errors.min(axis=0)
        if self.alphas is None:
            return Choice(alpha)
        grid, variance = self._grid()[::-2], self.errors(self.targets)
        for end, ridge, beyond, goal in (
            ("largest", ridges[0], grid[grid > ridges[0]], (1 - _CLEAR_GAIN) * least),
            ("smallest", ridges[-1], grid[grid < ridges[-1]], least - _CLEAR_GAIN * variance),
        ):
            if len(beyond) and (at_end := (alpha == ridge) & (goal > 0)).any():
                errors = errors_of(self._for_each_target(beyond))
                for target in np.flatnonzero(at_end & (errors.min(axis=0) < goal)):
                    message = (
                        f"The best of alphas is its {end}, {ridge:.3g}, and "
                        f"alpha={beyond[errors[:, target].argmin()]:.3g} does clearly better. "
                        "Extend alphas, or leave it out for a grid that follows the kernel's scale."
                    )
                    return Choice(alpha, (DataWarning(message, argument="alphas"),))
        return Choice(alpha)

    @cached_property
    def _error_scales(self) -> FloatArray:
        """Errors grow with K(x, x), so a large sample is scaled down by more than that."""
        weights, limit = capped(self.weights), _FULL_SAY * typical(self.diagonal, self.weights)
        return np.asarray(np.sqrt(weights / weights.sum()) * shrinkage(self.diagonal, limit) ** 2)

    def _grid(self) -> FloatArray:
        grid = _GRID * self.scaling.level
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
    left_out: FloatArray | None = None  # (n, t): held-out residuals, and NaN for other samples
    residual: float | None = None
    trace_left_out: float | None = None
    n_iter: int = 1
    warnings: tuple[Warning, ...] = ()  # For the caller to issue.
    # Norms, amplitudes and errors are in the square of this unit, which tiny targets need.
    unit: float = 1.0


def by_ridge(alpha: FloatArray) -> Iterator[tuple[float, IntArray]]:
    """Each different ridge, with the targets that have it."""
    return ((float(ridge), np.flatnonzero(alpha == ridge)) for ridge in np.unique(alpha))


def singular(answer: str = "the least-squares solution") -> Warning:
    template = (
        "The Gram matrix is singular to rounding at this alpha, so the fit is {}. "
        "Repeated sequences do this; a larger alpha avoids it."
    )
    return RoundingWarning(compose(template, answer))


def gaussian_log_likelihood(amplitude: FloatArray, log_det: FloatArray, n: int) -> float | None:
    """The log marginal likelihood, summed over targets, at the amplitude that maximises it.

    `log_det` is that of K + α/w, and NaN where this is not positive definite.
    """
    if np.isnan(log_det).any():
        return None
    with np.errstate(divide="ignore"):  # A constant target has amplitude 0 and density inf.
        return float(-0.5 * np.sum(n * (1 + np.log(2 * np.pi * amplitude)) + log_det))


def groups_by_size(labels: IntArray, rows: IntArray, width: int) -> Iterator[IntArray]:
    """Yield the groups among `rows`, as arrays of shape (groups, size).

    Each array is small enough to take `width` numbers for each of its samples.
    """
    _, inverse, counts = np.unique(labels[rows], return_inverse=True, return_counts=True)
    in_order = np.argsort(inverse, kind="stable")
    for size in np.unique(counts):
        members = rows[in_order[counts[inverse[in_order]] == size]].reshape(-1, size)
        yield from (members[part] for part in row_parts(len(members), size * width))


def hold_out(labels: IntArray, weights: FloatArray, rng: RandomState) -> BoolArray:
    """Pick whole groups with about a fifth of the weighted samples."""
    rows = np.flatnonzero(weights)
    _, inverse, counts = np.unique(labels[rows], return_inverse=True, return_counts=True)
    if len(counts) < 2:
        raise InputError("A hold-out cannot choose alpha from 1 sample. Pass a number.")
    order = rng.permutation(len(counts))
    room = max(min(len(rows) // 5, MOST_HELD_OUT), counts.min())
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
