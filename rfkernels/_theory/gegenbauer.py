"""Gegenbauer coefficients of functions of one coordinate on the unit sphere of R^d.

P_a is the Gegenbauer polynomial with P_a(1) = 1, and t is one coordinate of a uniform unit vector.
The Gegenbauer coefficient of degree a of a function g is E[g(t) P_a(t)].
"""

import functools
import math
from decimal import Decimal
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln

from rfkernels._base.checks import FloatArray
from rfkernels._targets.function import Chebyshev, Function
from rfkernels._targets.series import Series
from rfkernels._targets.sums import DIGITS, ONE, ZERO, from_log, log_abs, total


class Estimate(NamedTuple):
    value: Decimal
    error: Decimal = ZERO  # From rounded coefficients, and from those that are not known.


def harmonic_count(a: int, d: int) -> int:
    """The number of independent spherical harmonics of degree a."""
    return math.comb(a + d - 1, a) - (math.comb(a + d - 3, a - 2) if a >= 2 else 0)


def log_power_coefficient(a: ArrayLike, r: ArrayLike, d: int) -> FloatArray:
    """The log of the coefficient of degree a of t^r. It is -inf unless r - a is 0, 2, 4..."""
    a, r = np.asarray(a), np.asarray(r)
    j = np.maximum(r - a, 0) // 2
    logs = gammaln(r + 1) - r * math.log(2) - gammaln(j + 1) - log_rising(d / 2, a + j)
    return np.where(a + 2 * j == r, logs, -np.inf)


def log_rising(x: ArrayLike, n: ArrayLike) -> FloatArray:
    """log Γ(x + n) − log Γ(x), without the cancellation that sets in when x is huge."""
    x, n = np.asarray(x, dtype=float), np.asarray(n, dtype=float)
    large = np.maximum(x, 100)
    stirling = (large - 0.5) * np.log1p(n / large) + n * (np.log(large + n) - 1)
    for sign, y in ((1, large + n), (-1, large)):
        stirling += sign * (1 / 12 - (1 / 360 - 1 / 1260 / y**2) / y**2) / y
    return np.asarray(np.where(x < 100, gammaln(x + n) - gammaln(x), stirling))


def log_triple_product(a: Any, b: Any, c: Any, d: int) -> Any:
    """log E[P_a P_b P_c] by Dougall's formula, for the sides of a triangle with an even sum."""
    half = max(d / 2 - 1, 1e-30)  # At d = 2 the formula holds as a limit.

    def rising(x: float, n: Any) -> Any:
        return gammaln(x + n) - gammaln(x)

    s = (a + b + c) // 2
    sides = (
        rising(1, k) - rising(2 * half, k) + rising(half, s - k) - rising(1, s - k)
        for k in (a, b, c)
    )
    return sum(sides) + rising(2 * half, s) - rising(half + 1, s)


def gegenbauer_values(max_degree: int, t: Decimal, d: int) -> list[Decimal]:
    """P_a(t) for each degree a from 0."""
    values = [ONE, t]
    for k in range(1, max_degree):
        values.append(((2 * k + d - 2) * t * values[k] - k * values[k - 1]) / (k + d - 2))
    return values


def needs_quadrature(series: Series) -> TypeGuard[Function]:
    """Whether it was given as a callable, and is not a polynomial."""
    return isinstance(series, Function) and series.infinite


def is_rough(series: Series) -> bool:
    """Whether its coefficients decay slowly, as they do at a kink or a jump."""
    return needs_quadrature(series) and not series.chebyshev.is_smooth


def gegenbauer_coefficients(series: Series, d: int, max_degree: int) -> dict[int, Estimate]:
    """The non-zero coefficients up to `max_degree`, each by the more accurate of two routes."""
    if not needs_quadrature(series):
        return _from_taylor(series, d, max_degree)
    found = dict(_from_chebyshev(series.chebyshev, d, max_degree))
    if series.converges and series.chebyshev.is_smooth:  # This reaches far below the rounding.
        derived = _from_taylor(series, d, max_degree)
        for a in range(min(series.degree, max_degree) + 1):
            own = derived.get(a, Estimate(ZERO))
            if own.error < (found[a].error if a in found else abs(own.value) / 10):
                found[a] = own
    return {a: estimate for a, estimate in found.items() if any(estimate)}


def truncated(series: Series, d: int, max_degree: int) -> Series:
    """The Gegenbauer expansion of `series` up to `max_degree`, as a polynomial."""
    if not series.infinite and series.degree <= max_degree:
        return series
    coefficients: dict[int, Decimal] = {}
    for a, estimate in gegenbauer_coefficients(series, d, max_degree).items():
        # The coefficients of P_a from the highest down, up to the factor that makes P_a(1) = 1.
        shape = {a: ONE}
        for r, lower in pairwise(range(a, -1, -2)):
            shape[lower] = -shape[r] * r * (r - 1) / ((a - lower) * (a + lower + d - 2))
        weight = estimate.value * harmonic_count(a, d) / total(shape.values())
        for r, coefficient in shape.items():
            coefficients[r] = coefficients.get(r, ZERO) + weight * coefficient
    return Series({r: c for r, c in sorted(coefficients.items()) if c})


def energy_beyond(function: Series, d: int, max_degree: int) -> Decimal:
    """The mean square of a function's harmonics above `max_degree`."""
    assert isinstance(function, Function)
    scale, square = function.chebyshev_of_square()
    whole = scale * _from_chebyshev(square, d, 0)[0].value
    kept = gegenbauer_coefficients(function, d, max_degree).items()
    return max(whole - total(x.value**2 * harmonic_count(a, d) for a, x in kept), ZERO)


def _from_taylor(series: Series, d: int, max_degree: int) -> dict[int, Estimate]:
    """The non-zero Gegenbauer coefficients of a power series."""
    top = series.degree
    # The coefficient of degree a of t^(a + 2j) is (a + 2j)! / (evens[j] * steps[a + j]).
    factorials, log_factorials = _running_products(range(1, top + 1))
    evens, log_evens = _running_products(range(2, top + 1, 2))
    steps, log_steps = _running_products(range(d, d + 2 * top, 2))
    numerators = {r: c * factorials[r] for r, c in series.coefficients.items()}
    log_numerators = np.full(top + 1, -np.inf)
    log_numerators[list(numerators)] = [log_abs(c) for c in series.coefficients.values()]
    log_numerators += log_factorials

    found = {}
    for a in range(min(top, max_degree) + 1):
        j = np.flatnonzero(log_numerators[a::2] > -np.inf)
        if not len(j):
            continue
        logs = log_numerators[a + 2 * j] - log_evens[j] - log_steps[a + j]
        relevant = j[logs > logs.max() - DIGITS * math.log(10)].tolist()
        value = total(numerators[a + 2 * i] / (evens[i] * steps[a + i]) for i in relevant)
        error = from_log(np.logaddexp.reduce(logs) + math.log(10 * series.rounding))
        if series.infinite:  # Assume that as many terms are unknown as are known.
            error += from_log(logs[-4:].max()) * top
        found[a] = Estimate(value, error)
    return found


def _running_products(factors: range) -> tuple[list[Decimal], FloatArray]:
    """The products of the first 0, 1, 2... factors, and their logs."""
    return list(accumulate(factors, mul, initial=ONE)), np.log([1, *factors]).cumsum()


@functools.lru_cache(maxsize=16)  # One norm asks several times.
def _from_chebyshev(chebyshev: Chebyshev, d: int, max_degree: int) -> dict[int, Estimate]:
    """Gegenbauer coefficients from Chebyshev ones.

    Degree a draws only on those from a upwards. So it keeps its relative accuracy until they reach
    the rounding, in any dimension, which Gauss quadrature would not give.
    """
    found = {}
    for a in range(min(len(chebyshev.coefficients) - 1, max_degree) + 1):
        coefficients = chebyshev.coefficients[a::2][: 4096 + 2 * math.isqrt((a + 50) * d)]
        log_scale, weights = _connection(a, len(coefficients), d)
        value, error = weights @ coefficients, 4 * chebyshev.noise * np.linalg.norm(weights)
        scale = from_log(log_scale)
        found[a] = Estimate(Decimal(float(value)) * scale, Decimal(error) * scale)
    return found


def _connection(a: int, count: int, d: int) -> tuple[float, FloatArray]:
    """The connection coefficients E[T_k P_a] for k = a, a + 2, ...: a log scale, and multiples.

    With h = d/2 − 1 and k = a + 2j, it is (k/2) (−h)_j (k − j − 1)! / (j! (h + 1)_(k−j)).
    """
    h, j = d / 2 - 1, np.arange(count - 1.0)
    k = a + 2 * j
    # The formula does not cover T_0. Its ratio to T_2 comes out right with 1/2 here.
    lead = np.divide(a + j, k, out=np.full(len(j), 0.5), where=k > 0)
    ratios = lead * (k + 2) * (j - h) / ((j + 1) * (h + 1 + a + j))
    with np.errstate(divide="ignore"):
        logs = np.append(0, np.log(np.abs(ratios)).cumsum())
    first = log_power_coefficient(a, a, d) + max(a - 1, 0) * np.log(2)
    signs = np.append(1, np.sign(ratios).cumprod())
    return float(first + logs.max()), signs * np.exp(logs - logs.max())
