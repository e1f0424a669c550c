"""The ridge problem that every solver is given, and the answer that each returns.

The problem is to minimise Σ w_i (y_i − b − f(x_i))² + α‖f‖² for each target. With S = diag(√w)
and f = Σ a_i K(·, x_i), the vector c = S⁻¹a solves (SKS + αI) c = S(y − b). Fitting b amounts to
solving that system orthogonally to √w.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState
from scipy import linalg

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._solvers import groups
from rfkernels._solvers.sizes import Sizes

_GRID = np.logspace(-9, 3, 25)
# A ridge beyond the user's own is worth a word if it takes this share off the error. Below them it
# must be a share of the targets' variance, since without noise a smaller ridge always gains.
_CLEAR_GAIN = 0.1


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
    scored: BoolArray  # (n,): the samples whose errors judge a ridge
    keeps_left_out: bool = False  # Whether a direct solver is to give `Solution.left_out`.

    @cached_property
    def sizes(self) -> Sizes:
        given = self.alphas if self.alpha is None else self.alpha
        ridge = self._scored_level if given is None else max(given.min(), given.max() / _GRID[-1])
        return Sizes.of(self.diagonal, self.weights, ridge)

    def candidates(self) -> FloatArray:
        """The ridges to try, one row each and largest first."""
        if self.alpha is not None:
            return self.alpha[np.newaxis]
        return self._for_each_target(self._grid() if self.alphas is None else self.alphas)

    def choose(self, errors_of: Callable[[FloatArray], FloatArray]) -> Choice:
        """Find the best candidate. If it is at an end of the user's own, look past that end."""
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
        return groups.hold_out(self.groups, self.weights, self.scored, rng)

    def mean_error(self, residuals: FloatArray, among: BoolArray | bool = True) -> float:
        """The weighted mean square of the scored rows of `residuals`, averaged over targets."""
        rows = self.scored & among
        weights = self.weights[rows] / self.weights[rows].max()
        with np.errstate(over="ignore"):
            return float(np.average(np.mean(residuals[rows] ** 2, axis=1), weights=weights))

    @property
    def _scored_level(self) -> float:
        return float(np.mean((self.weights * np.abs(self.diagonal))[self.scored]))

    def _grid(self) -> FloatArray:
        grid = _GRID * max(self._scored_level, self.sizes.level)
        return grid[grid > 2 * self.sizes.cutoff]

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
    warnings.warn(
        f"The Gram matrix is singular to rounding at this alpha, so the fit is {answer}. "
        "Repeated sequences do this; a larger alpha avoids it.",
        linalg.LinAlgWarning,
        stacklevel=2,
    )


def gaussian_log_likelihood(amplitude: FloatArray, log_det: FloatArray, n: int) -> float | None:
    """The log density of y, summed over targets, at the amplitude that maximises it.

    `log_det` is that of K + α/w, and NaN where this is not positive definite.
    """
    if np.isnan(log_det).any():
        return None
    with np.errstate(divide="ignore"):  # A constant target has amplitude 0 and density inf.
        return float(-0.5 * np.sum(n * (1 + np.log(2 * np.pi * amplitude)) + log_det))
