"""The harmonics of any function of one number: from its series, or its Chebyshev coefficients.

The harmonic of degree a draws only on the coefficients from a upwards. So it keeps its relative
accuracy until they reach the rounding, in any dimension, which Gauss's rule would not give.
"""

import functools
import math
from decimal import Decimal
from itertools import pairwise
from typing import TypeGuard

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._targets.function import Chebyshev, Function
from rfkernels._targets.series import Series
from rfkernels._targets.wide import ONE, ZERO, from_log, total
from rfkernels._theory import sphere
from rfkernels._theory.sphere import Harmonic


def is_quadrature(series: Series) -> TypeGuard[Function]:
    """Whether it is a function, and no polynomial."""
    return isinstance(series, Function) and series.infinite


def is_rough(series: Series) -> bool:
    """Whether it has a kink or a jump, or for another reason harmonics that fall slowly."""
    return is_quadrature(series) and not series.chebyshev.is_smooth


def harmonics(series: Series, d: int, max_degree: int) -> dict[int, Harmonic]:
    """Those of any series or function, up to `max_degree`."""
    if not is_quadrature(series):
        return sphere.power_harmonics(series, d, max_degree)
    found = dict(_from_chebyshev(series.chebyshev, d, max_degree))
    if series.converges and series.chebyshev.is_smooth:  # This reaches far below the rounding.
        derived = sphere.power_harmonics(series, d, max_degree)
        for a in range(min(series.degree, max_degree) + 1):
            own = derived.get(a, Harmonic(ZERO))
            if own.error < (found[a].error if a in found else abs(own.value) / 10):
                found[a] = own
    return {a: harmonic for a, harmonic in found.items() if any(harmonic)}


def low_pass(series: Series, d: int, max_degree: int) -> Series:
    """The polynomial that has the harmonics of `series` up to `max_degree`, and no others."""
    if not series.infinite and series.degree <= max_degree:
        return series
    coefficients: dict[int, Decimal] = {}
    for a, harmonic in harmonics(series, d, max_degree).items():
        # The coefficients of P_a from the highest down, up to the factor that makes P_a(1) = 1.
        shape = {a: ONE}
        for r, lower in pairwise(range(a, -1, -2)):
            shape[lower] = -shape[r] * r * (r - 1) / ((a - lower) * (a + lower + d - 2))
        weight = harmonic.value * sphere.harmonic_count(a, d) / total(shape.values())
        for r, coefficient in shape.items():
            coefficients[r] = coefficients.get(r, ZERO) + weight * coefficient
    return Series({r: c for r, c in sorted(coefficients.items()) if c})


def energy_beyond(function: Series, d: int, max_degree: int) -> Decimal:
    """The mean square of a function's harmonics above `max_degree`."""
    assert isinstance(function, Function)
    scale, square = function.chebyshev_of_square()
    whole = scale * _from_chebyshev(square, d, 0)[0].value
    kept = harmonics(function, d, max_degree).items()
    return max(whole - total(x.value**2 * sphere.harmonic_count(a, d) for a, x in kept), ZERO)


@functools.lru_cache(maxsize=16)  # One norm asks several times.
def _from_chebyshev(chebyshev: Chebyshev, d: int, max_degree: int) -> dict[int, Harmonic]:
    found = {}
    for a in range(min(len(chebyshev.coefficients) - 1, max_degree) + 1):
        coefficients = chebyshev.coefficients[a::2][: 4096 + 2 * math.isqrt((a + 50) * d)]
        log_scale, weights = _connection(a, len(coefficients), d)
        value, error = weights @ coefficients, 4 * chebyshev.noise * np.linalg.norm(weights)
        scale = from_log(log_scale)
        found[a] = Harmonic(Decimal(float(value)) * scale, Decimal(error) * scale)
    return found


def _connection(a: int, count: int, d: int) -> tuple[float, FloatArray]:
    """E[T_k P_a] for k = a, a + 2, ..., as the log of a scale and its multiples.

    With h = d/2 − 1 and k = a + 2j, it is (k/2) (−h)_j (k − j − 1)! / (j! (h + 1)_(k−j)).
    """
    h, j = d / 2 - 1, np.arange(count - 1.0)
    k = a + 2 * j
    # The formula does not cover T_0. Its ratio to T_2 comes out right with 1/2 here.
    lead = np.divide(a + j, k, out=np.full(len(j), 0.5), where=k > 0)
    ratios = lead * (k + 2) * (j - h) / ((j + 1) * (h + 1 + a + j))
    with np.errstate(divide="ignore"):
        logs = np.append(0, np.log(np.abs(ratios)).cumsum())
    first = sphere.log_power_harmonic(a, a, d) + max(a - 1, 0) * np.log(2)
    signs = np.append(1, np.sign(ratios).cumprod())
    return float(first + logs.max()), signs * np.exp(logs - logs.max())
