"""Mercer eigenvalues of the MLP kernel on uniform unit tokens.

The kernel is κ(ρ) with ρ = (1 + Σ ⟨x_i, x_i'⟩) / (N + 2). Its power series converges slowly, but

    κ(ρ) = 1/2π + ρ/4 + ∫_0^∞ (cosh(zρ) − 1) K_0(z) / (πz)² dz,

and exp(zρ) is a product over the tokens. So each eigenvalue is one integral of a positive function.
For the tangent kernel κ + ρκ', integration by parts doubles ρ/4 and turns K_0 into 2 K_0 + z K_1.
"""

import math

import numpy as np
from scipy.special import i0e, ive, k0e, k1e, logsumexp

from rfkernels._base.checks import FloatArray, IntArray

_LARGEST_ARGUMENT = 1e9  # Of SciPy's Bessel functions.


def log_mlp_eigenvalues(
    a: IntArray, b: IntArray, d: int, n_keys: int, tangent: bool = False
) -> FloatArray:
    """The log of the eigenvalue of degree a in the query, b in one key and 0 in the others."""
    step = 0.5 / math.sqrt((a + b).max() + 16)
    z = np.exp(np.arange(-40, math.log(_LARGEST_ARGUMENT * (n_keys + 2)), step))
    w = z / (n_keys + 2)
    # Each of the N + 2 factors of exp(zρ) is scaled by exp(−w), and K_0 by exp(z) to match.
    harmonics = _log_scaled_harmonics(w, d, max(a.max(), b.max()))
    log_measure = np.log(step * (k0e(z) + tangent * (k0e(z) + z * k1e(z))) / (math.pi**2 * z))
    linear = (1 + tangent) / (4 * (n_keys + 2))
    others = (n_keys - 1) * harmonics[0] + log_measure
    by_parity = np.log1p(np.exp(-2 * w)) - math.log(2), np.log(-np.expm1(-2 * w) / 2)

    def log_eigenvalue(a: int, b: int) -> float:
        if a + b == 0:
            # The log of the mean of cosh(zρ), from its series where the scaled form cancels.
            series = (
                w**2 / 2 - w**4 / 12 + (n_keys + 1) * (w**2 - w**4 / (2 * d * d + 4 * d)) / 2 / d
            )
            scaled = by_parity[0] + (n_keys + 1) * harmonics[0]
            log_mean = np.where(w < 1e-2, series, scaled + z)
            integral = np.sum(-np.expm1(-log_mean) * np.exp(scaled + log_measure))
            return math.log(1 / (2 * math.pi) + linear + integral)
        log_integral = logsumexp(harmonics[a] + harmonics[b] + by_parity[(a + b) % 2] + others)
        log_linear = math.log(linear / d) if a + b == 1 else -math.inf
        return float(np.logaddexp(log_integral, log_linear))

    return np.array([log_eigenvalue(*pair) for pair in zip(a.tolist(), b.tolist(), strict=True)])


def _log_scaled_harmonics(w: FloatArray, d: int, max_degree: int) -> FloatArray:
    """The log of the harmonics of exp(w (t − 1)), with the degree down and w across.

    That of degree a is Γ(d/2) (2/w)^(d/2−1) I_(a+d/2−1)(w) exp(−w). High orders of I underflow, so
    it is built from the ratios of neighbouring orders, which are stable when run downwards.
    """
    lowest, own = d / 2 % 1, d / 2 - 1
    orders = np.arange(lowest, own + max_degree + 200)
    above, below = ive(orders[-1] + 2, w), ive(orders[-1] + 1, w)
    # Where SciPy underflows, the recurrence forgets its start within the spare orders.
    rough = w / (orders[-1] + 2 + np.hypot(orders[-1] + 2, w))
    ratio = np.divide(above, below, out=rough, where=above > 1e-290)

    logs = np.empty((max_degree + 1, len(w)))
    logs[0] = np.log(-np.expm1(-2 * w) / (2 * w) if lowest else i0e(w))
    for order in orders[::-1]:
        correction = w * ratio / (2 * order + 2)
        ratio = w / (2 * order + 2) / (1 + correction)  # I_(order+1) / I_order
        if order < own:
            logs[0] -= np.log1p(correction)
        elif order < own + max_degree:
            logs[round(order - own) + 1] = np.log(ratio)
    return np.cumsum(logs, axis=0)
