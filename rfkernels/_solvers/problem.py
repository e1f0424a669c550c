"""The ridge problem that every solver is given, and the answer that each returns.

The problem is to minimise Σ w_i (y_i − b − f(x_i))² + α‖f‖² for each target. With S = diag(√w)
and f = Σ a_i K(·, x_i), the vector c = S⁻¹a solves (SKS + αI) c = S(y − b). Fitting b amounts to
solving that system orthogonally to √w.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.random import RandomState
from scipy import linalg

from rfkernels._base.checks import FloatArray, IntArray

_GRID = np.logspace(-9, 3, 25)
_ROUNDING = 64 * float(np.finfo(np.float64).eps)
_MOST_HELD_OUT = 10_000


@dataclass(frozen=True)
class Problem:
    targets: FloatArray  # (n, t)
    weights: FloatArray  # (n,)
    fit_intercept: bool
    alpha: FloatArray | None = None  # (t,), or None to choose among `alphas`
    alphas: FloatArray | None = None  # None for a grid scaled to the kernel

    def candidates(self, trace: float) -> FloatArray:
        """The ridges to try, one row each and largest first, given the trace of SKS."""
        if self.alpha is not None:
            return self.alpha[np.newaxis]
        grid = self.alphas
        if grid is None:
            grid = _GRID * (trace or 1.0) / np.count_nonzero(self.weights)
            grid = grid[grid > 2 * rounding_level(trace)]
        return np.outer(np.unique(grid)[::-1], np.ones(self.targets.shape[1]))

    def hold_out(self, rng: RandomState) -> FloatArray:
        """Pick a fifth of the samples. Return their weights, with zeros for the others."""
        weighted = np.flatnonzero(self.weights)
        if len(weighted) < 2:
            raise ValueError("A hold-out cannot choose alpha from 1 sample. Pass a number.")
        held = rng.permutation(weighted)[: min(max(len(weighted) // 5, 1), _MOST_HELD_OUT)]
        weights = np.zeros_like(self.weights)
        weights[held] = self.weights[held]
        return weights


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
    holdout_error: float | None = None
    residual: float | None = None
    trace_left_out: float | None = None
    n_iter: int = 1


def rounding_level(trace: float) -> float:
    """The size below which an eigenvalue of a matrix of this trace cannot be told from zero."""
    return _ROUNDING * (trace or 1.0)


def warn_singular(answer: str = "the least-squares solution") -> None:
    warnings.warn(
        f"The Gram matrix is singular to rounding at this alpha, so the fit is {answer}. "
        "Repeated sequences do this; a larger alpha avoids it.",
        linalg.LinAlgWarning,
        stacklevel=2,
    )


def gaussian_log_likelihood(amplitude: FloatArray, log_det: FloatArray, n: int) -> float:
    """The log density of y, summed over targets, at the amplitude that maximises it."""
    with np.errstate(divide="ignore"):  # A constant target has amplitude 0 and density inf.
        return float(-0.5 * np.sum(n * (1 + np.log(2 * np.pi * amplitude)) + log_det))
