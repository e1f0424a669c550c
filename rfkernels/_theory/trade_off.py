"""The least norm of a function within a given error of the target.

With the target's energies e on the eigenvalues λ, it is the ridge solution: the squared norm is
Σ e λ / (λ + k)², where the threshold k leaves the error Σ e k² / (λ + k)². All is done in logs.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from rfkernels._base.checks import FloatArray
from rfkernels._targets.sums import UndecidedError


class TradeOff(NamedTuple):
    log_threshold: float
    log_norm: float  # It is inf if these modes cannot reach the error.


def log_missed(log_eigenvalues: FloatArray, log_threshold: float) -> FloatArray:
    """The log of the share of a mode's energy that stays as error."""
    return np.asarray(-2 * np.logaddexp(0, log_eigenvalues - log_threshold))


def trade_off(log_energies: FloatArray, log_eigenvalues: FloatArray, allowed: float) -> TradeOff:
    """`allowed` is the squared error that may stay in these modes."""
    if allowed < 0 or not len(log_energies):
        return TradeOff(-math.inf, math.inf if allowed < 0 else -math.inf)

    def excess(log_k: float) -> float:
        missed = logsumexp(log_energies + log_missed(log_eigenvalues, log_k))
        return float(missed - math.log(allowed))

    log_k, highest = -math.inf, log_eigenvalues.max() + 40
    if allowed and excess(highest) <= 0:
        return TradeOff(highest, -math.inf)
    if allowed:
        log_k = brentq(excess, log_eigenvalues.min() - 400, highest, xtol=1e-13, maxiter=500)
    terms = log_energies + log_eigenvalues - 2 * np.logaddexp(log_eigenvalues, log_k)
    return TradeOff(log_k, float(logsumexp(terms)) / 2)


def unsettled(error: float, known: str) -> ValueError:
    return UndecidedError(
        f"The norm for error={error:g} has not settled: {known}. Ask for a larger error, or use "
        "rkhs_norm_lower_bound."
    )
