"""Harmonic analysis on the unit sphere of R^d.

P_a is the Gegenbauer polynomial with P_a(1) = 1, and t is one coordinate of a uniform unit vector.
The harmonic of degree a of a function g is E[g(t) P_a(t)].
"""

import math
from decimal import Decimal
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln

from rfkernels._base.checks import FloatArray
from rfkernels._targets.series import Series
from rfkernels._targets.wide import DIGITS, ONE, ZERO, from_log, log_abs, total


class Harmonic(NamedTuple):
    value: Decimal
    error: Decimal = ZERO  # From rounded coefficients, and from those that are not known.


def harmonic_count(a: int, d: int) -> int:
    """The number of independent spherical harmonics of degree a."""
    return math.comb(a + d - 1, a) - (math.comb(a + d - 3, a - 2) if a >= 2 else 0)


def log_power_harmonic(a: ArrayLike, r: ArrayLike, d: int) -> FloatArray:
    """The log of the harmonic of degree a of t^r. It is -inf unless r - a is 0, 2, 4..."""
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


def gegenbauers(max_degree: int, t: Decimal, d: int) -> list[Decimal]:
    """P_a(t) for each degree a from 0."""
    values = [ONE, t]
    for k in range(1, max_degree):
        values.append(((2 * k + d - 2) * t * values[k] - k * values[k - 1]) / (k + d - 2))
    return values


def power_harmonics(series: Series, d: int, max_degree: int) -> dict[int, Harmonic]:
    """The non-zero harmonics of a power series, up to `max_degree`."""
    top = series.degree
    # The harmonic of degree a of t^(a + 2j) is (a + 2j)! / (evens[j] * steps[a + j]).
    factorials, log_factorials = _running_products(range(1, top + 1))
    evens, log_evens = _running_products(range(2, top + 1, 2))
    steps, log_steps = _running_products(range(d, d + 2 * top, 2))
    lifted = {r: c * factorials[r] for r, c in series.coefficients.items()}
    log_lifted = np.full(top + 1, -np.inf)
    log_lifted[list(lifted)] = [log_abs(c) for c in series.coefficients.values()]
    log_lifted += log_factorials

    found = {}
    for a in range(min(top, max_degree) + 1):
        j = np.flatnonzero(log_lifted[a::2] > -np.inf)
        if not len(j):
            continue
        logs = log_lifted[a + 2 * j] - log_evens[j] - log_steps[a + j]
        felt = j[logs > logs.max() - DIGITS * math.log(10)].tolist()
        value = total(lifted[a + 2 * i] / (evens[i] * steps[a + i]) for i in felt)
        error = from_log(np.logaddexp.reduce(logs) + math.log(10 * series.rounding))
        if series.infinite:  # Allow that the unknown terms last as long again as the known ones.
            error += from_log(logs[-4:].max()) * top
        found[a] = Harmonic(value, error)
    return found


def _running_products(factors: range) -> tuple[list[Decimal], FloatArray]:
    """The products of the first 0, 1, 2... factors, and their logs."""
    return list(accumulate(factors, mul, initial=ONE)), np.log([1, *factors]).cumsum()
