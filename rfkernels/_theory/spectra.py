"""Mercer eigenvalues of the attention, exp and MLP kernels on independent uniform unit tokens."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import erfc, gammaln, i0e, ive, k0e, k1e, logsumexp

from rfkernels._base.checks import FloatArray, IntArray, check_integer
from rfkernels._base.parts import row_parts
from rfkernels._kernels.base import Kernel
from rfkernels._runtime.memory import require_memory
from rfkernels._theory.assumptions import Model, model_of
from rfkernels._theory.gegenbauer import harmonic_count, log_rising

_LARGEST_ARGUMENT = 1e9  # Of SciPy's Bessel functions.


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The distinct eigenvalues of a kernel, as `spectrum` describes them. Arrays are read-only."""

    eigenvalues: FloatArray
    multiplicities: FloatArray  # Floats, since they soon outgrow 64-bit integers.
    degrees: IntArray
    trace: float


def spectrum(kernel: Kernel, *, d: int, n_keys: int, max_degree: int) -> Spectrum:
    """Compute the Mercer eigenvalues of a kernel, for independent uniform unit tokens.

    Parameters
    ----------
    kernel : AttentionKernel or ExpAttentionKernel
        With the default offset and query; or its ``ntk()``, or a multiple of either. For any
        other, see `empirical_spectrum`.
    d : int
        The dimension of the tokens, at least 2.
    n_keys : int
        The number of keys.
    max_degree : int
        The highest harmonic degree, in the query and in the key.

    Returns
    -------
    Spectrum
        With ``eigenvalues`` in descending order and their ``multiplicities``, both of shape
        (m,) for m = (max_degree + 1)², their harmonic ``degrees`` (query, key) of shape (m, 2),
        and the ``trace``: the mean of ``K(x, x)``, which is the sum over all degrees.

    Examples
    --------
    >>> import rfkernels as rk
    >>> result = rk.spectrum(rk.AttentionKernel(), d=16, n_keys=16, max_degree=1)
    >>> result.eigenvalues.round(4).tolist()
    [0.2319, 0.0049, 0.0012, 0.0]
    >>> result.multiplicities.tolist(), result.degrees.tolist()
    ([1.0, 16.0, 16.0, 256.0], [[0, 0], [1, 0], [0, 1], [1, 1]])
    """
    d = check_integer(d, "d", minimum=2)
    alternative = "empirical_spectrum(kernel, X) works for any kernel."
    model = model_of(kernel, d, "spectrum", alternative, with_spectrum=True)
    n_keys = check_integer(n_keys, "n_keys", minimum=1)
    return spectrum_of(model, d, n_keys, check_integer(max_degree, "max_degree", minimum=0))


def spectrum_of(model: Model, d: int, n_keys: int, max_degree: int) -> Spectrum:
    size = max_degree + 1
    require_memory(80 * size**2, f"A spectrum up to degree {max_degree:,}", "Lower max_degree.")
    if harmonic_count(max_degree, d) > 1e154:
        raise OverflowError(
            f"At d={d}, the multiplicities of degree {max_degree} are too large for a float. "
            "Lower max_degree."
        )
    query, key, log_weights = _factors(model, d, max_degree)
    with np.errstate(under="ignore"):
        table = np.exp(query + log_weights) @ np.exp(key).T
    table[:, 1:] /= n_keys  # Averaging over the keys shrinks whatever varies with the key.
    counts = np.array([harmonic_count(a, d) for a in range(size)], dtype=np.float64)
    a, b = np.unravel_index(np.argsort(-table, axis=None, kind="stable"), table.shape)
    eigenvalues, multiplicities = table[a, b], counts[a] * counts[b]
    degrees = np.column_stack([a, b])
    for array in (eigenvalues, multiplicities, degrees):
        array.flags.writeable = False
    # K(x, x) pairs each key with itself, and with each of the others.
    itself = (2 * math.e**2 if model.family == "exp" else 1.0) * (1 + model.tangent) * model.scale
    another = math.exp(logsumexp(key[0] + log_weights))
    trace = itself / n_keys + (1 - 1 / n_keys) * another
    return Spectrum(eigenvalues, multiplicities, degrees, trace)


def log_eigenvalues(model: Model, d: int, n_keys: int, a: IntArray, b: IntArray) -> FloatArray:
    """log λ_ab for pairs of degrees in the query and in the key, however small λ is."""
    if model.family == "mlp":
        return log_mlp_eigenvalues(a, b, d, n_keys, model.tangent) + math.log(model.scale)
    query, key, log_weights = _factors(model, d, int(max(a.max(), b.max())))
    summands = (query[a[i]] + key[b[i]] + log_weights for i in row_parts(len(a), 1, 256))
    one_key: FloatArray = np.concatenate([logsumexp(logs, axis=1) for logs in summands])
    return one_key + log_averaging(b, n_keys)


def log_averaging(b: IntArray, n_keys: int) -> FloatArray:
    """The log of the factor by which the mean over the keys shrinks a mode of key degree b."""
    return np.where(b > 0, -math.log(n_keys), 0.0)


def effective_ridge(eigenvalues: FloatArray, counts: FloatArray, ridge: float, n: float) -> float:
    """The k that solves n = Σ m λ / (λ + k) + ridge / k, for multiplicities m, or 0 if none does.

    With n samples, ridge regression learns half of a mode whose eigenvalue is k.
    """

    def excess(log_k: float) -> float:
        k = math.exp(log_k)
        return float(counts @ (eigenvalues / (eigenvalues + k)) + ridge / k - n)

    highest = math.log(2 * (counts @ eigenvalues + ridge) / n)
    lowest = math.log(ridge / n / 2) if ridge / n > 1e-290 else -660.0
    return math.exp(brentq(excess, lowest, highest, xtol=1e-14)) if excess(lowest) > 0 else 0.0


def _factors(model: Model, d: int, max_degree: int) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The logs of μ_a(l), μ_b(l + 1) and 2 c_l, whose products sum over l to λ_ab with one key.

    The kernel is 2 Σ c_l u^l v^(l+1), with u = (1 + ⟨x_0, x_0'⟩)/2 and v the same for the keys. The
    tangent kernel has (1 + l) c_l in place of c_l. Every term is positive, so the smallest
    eigenvalues are as accurate as the largest.
    """
    if model.family == "exp":  # Beyond the degree, the terms fall as a Poisson tail.
        powers = np.arange(max_degree + 20 * math.isqrt(max_degree) + 40.0)
        logs = math.log(2) + 1 - gammaln(powers + 1)
    else:
        powers, logs = _relu_series(max_degree, model.tangent)
    what = f"The table of eigenvalues up to degree {max_degree:,}"
    require_memory(8 * 8 * (max_degree + 1) * len(powers), what, "Lower the degree.")
    query, key = (log_affine_coefficients(each, d, max_degree) for each in (powers, powers + 1))
    return query, key, logs + np.log1p(powers * model.tangent) + math.log(model.scale)


def log_affine_coefficients(powers: FloatArray, d: int, max_degree: int) -> FloatArray:
    """log μ_a(l), the Gegenbauer coefficient of degree a of ((1 + t)/2)^l, at [a, l]."""
    half = (d - 1) / 2
    first = log_rising(half, half) - log_rising(powers + half, half)
    below = np.arange(max_degree)[:, None]
    with np.errstate(divide="ignore"):  # A polynomial has no harmonics above its degree.
        ratios = np.log(np.maximum(powers - below, 0) / (powers + below + d - 1))
    return np.cumsum(np.vstack([first, ratios]), axis=0)


def _relu_series(max_degree: int, tangent: bool) -> tuple[FloatArray, FloatArray]:
    """Nodes l and log weights of a quadrature rule for the sum over l with weights 2 c_l.

    At d = 2 the terms fall only as l^-3.5, and peak near the degree squared. But they are smooth
    in l. So a smooth step hands the sum over even l to an integral, which by Poisson's formula
    loses nothing, and the trapezoid rule in log l takes the integral.
    """
    start = max_degree + 40
    evens = np.arange(2.0, start + 100, 2)
    step = min(0.05, 0.5 / math.sqrt(start))
    beyond = 40 * np.exp(np.arange(0, (24 if tangent else 14) + 2 * math.log(start), step))
    powers = np.concatenate([evens, max_degree + beyond])

    handover = (powers - start - 50) / 8
    shares = np.concatenate([erfc(handover[: len(evens)]), erfc(-handover[len(evens) :])]) / 2
    shares[len(evens) :] *= step * beyond / 2
    # c_2j = Γ(j − 1/2) / (4 π^1.5 (2j − 1) j!)
    log_series = -log_rising(powers / 2 - 0.5, 1.5) - np.log(2 * math.pi**1.5 * (powers - 1))
    return (
        np.concatenate([[0.0, 1.0], powers]),
        np.concatenate([np.log([1 / math.pi, 1 / 2]), log_series + np.log(shares)]),
    )


def log_mlp_eigenvalues(
    a: IntArray, b: IntArray, d: int, n_keys: int, tangent: bool = False
) -> FloatArray:
    """The log of the MLP's eigenvalue of degree a in the query, b in one key and 0 in the others.

    The kernel is κ(ρ) with ρ = (1 + Σ ⟨x_i, x_i'⟩) / (N + 2). Its series converges slowly, but

        κ(ρ) = 1/2π + ρ/4 + ∫_0^∞ (cosh(zρ) − 1) K_0(z) / (πz)² dz,

    and exp(zρ) is a product over the tokens. So each eigenvalue is an integral of a positive
    function. For the tangent kernel κ + ρκ', ρ/4 doubles and K_0 becomes 2 K_0 + z K_1.
    """
    step = 0.5 / math.sqrt((a + b).max() + 16)
    z = np.exp(np.arange(-40, math.log(_LARGEST_ARGUMENT * (n_keys + 2)), step))
    w = z / (n_keys + 2)
    # Each of the N + 2 factors of exp(zρ) is scaled by exp(−w), and K_0 by exp(z) to match.
    logs = _log_exp_coefficients(w, d, max(a.max(), b.max()))
    log_measure = np.log(step * (k0e(z) + tangent * (k0e(z) + z * k1e(z))) / (math.pi**2 * z))
    linear = (1 + tangent) / (4 * (n_keys + 2))
    others = (n_keys - 1) * logs[0] + log_measure
    by_parity = np.log1p(np.exp(-2 * w)) - math.log(2), np.log(-np.expm1(-2 * w) / 2)

    def log_eigenvalue(a: int, b: int) -> float:
        if a + b == 0:
            # The log of the mean of cosh(zρ), from its series where the scaled form cancels.
            per_token = (w**2 - w**4 / (2 * d * d + 4 * d)) / 2 / d
            series = w**2 / 2 - w**4 / 12 + (n_keys + 1) * per_token
            scaled = by_parity[0] + (n_keys + 1) * logs[0]
            log_mean = np.where(w < 1e-2, series, scaled + z)
            integral = np.sum(-np.expm1(-log_mean) * np.exp(scaled + log_measure))
            return math.log(1 / (2 * math.pi) + linear + integral)
        log_integral = logsumexp(logs[a] + logs[b] + by_parity[(a + b) % 2] + others)
        log_linear = math.log(linear / d) if a + b == 1 else -math.inf
        return float(np.logaddexp(log_integral, log_linear))

    return np.array([log_eigenvalue(*pair) for pair in zip(a.tolist(), b.tolist(), strict=True)])


def _log_exp_coefficients(w: FloatArray, d: int, max_degree: int) -> FloatArray:
    """The logs of the Gegenbauer coefficients of exp(w (t − 1)), at [degree, w].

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
