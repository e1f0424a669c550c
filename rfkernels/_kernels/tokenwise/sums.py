"""The sums of self-attention, at the cost of pairs of tokens instead of quadruples.

For the cosines c between the tokens of two sequences, a function f and values v, they are

    out[t, u] = sum over i, j of  f(c[t, u] c[i, j]) v[i, j]

with i <= t and j <= u if causal. Each power p of f needs only the sum of c^p v: one total, or a
running sum in both directions. Padding must have values of 0, and `out` may be `values`.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._simd.coefficients import EVEN_KAPPA, EVEN_SLOPE, EVEN_TANGENT
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import padded_zeros
from rfkernels._simd.vectors import (
    LANES,
    Vector,
    absolute,
    filled,
    fma,
    largest,
    load,
    maximum,
    store,
    total,
    where,
)

_NEGLIGIBLE = 1e-15


class PowerSum(NamedTuple):
    """Coefficients in levels of three, where each level's powers come from those before.

    The exponents are (0, 1, 2), (3, 4, 5), ..., or if `doubling`, (0, 1, 2), (4, 6, 14),
    (8, 10, 12), (16, 20, 24), ..., which resolve a singularity at +-1.
    """

    coefficients: FloatArray  # (levels, 3)
    reaches: FloatArray  # (levels,): up to this size of the correlation, a level may be the last.
    doubling: bool

    @classmethod
    def taylor(cls, coefficients: FloatArray) -> Self:
        levels = np.pad(coefficients, (0, -len(coefficients) % 3)).reshape(-1, 3)
        return cls(levels, np.zeros(len(levels)), False)

    @classmethod
    def fitted(cls, linear: float, even: FloatArray) -> Self:
        """From the coefficient of rho, and those of rho^2 to the powers 0 to 8, 10, 12, 16, ..."""
        levels = np.r_[even[0], linear, even[[1, 2, 3, 7, 4, 5, 6]], even[8:]].reshape(-1, 3)
        # The last power in hand stands in for all that are left out.
        last_exponents = np.r_[2, 14, 12 * 2.0 ** np.arange(len(levels) - 2)]
        left_out = np.abs(levels).sum(axis=1)[::-1].cumsum()[::-1][1:]
        reaches = np.r_[(_NEGLIGIBLE / left_out) ** (1 / last_exponents[:-1]), 1.0]
        reaches[:2] = 0  # Their powers are out of order.
        return cls(levels, reaches, True)


class Moments(NamedTuple):
    """G(rho) = E[act(Z) act(Z')] for standard normals of correlation rho, and its relatives."""

    plain: PowerSum  # G
    slope: PowerSum  # rho dG/drho
    tangent: PowerSum  # Their sum.
    is_linear: bool = False  # Then the first two are equal.

    @classmethod
    def taylor(cls, coefficients: FloatArray) -> Self:
        exponents = np.arange(len(coefficients))
        plain, slope, both = (
            PowerSum.taylor(coefficients * f) for f in (1, exponents, 1 + exponents)
        )
        return cls(plain, slope, both)


RELU = Moments(
    PowerSum.fitted(1 / 4, EVEN_KAPPA),
    PowerSum.fitted(1 / 4, np.r_[0, EVEN_SLOPE]),
    PowerSum.fitted(1 / 2, EVEN_TANGENT),
)
IDENTITY = Moments.taylor(np.array([0.0, 1.0]))._replace(is_linear=True)


def exp_moments(variance: float) -> Moments:
    """Those of exp(sqrt(variance) Z), whose G is exp(variance (1 + rho)), as shares of G(1)."""
    shares = [math.exp(-variance)]
    while len(shares) < variance + 2 or shares[-1] * len(shares) > _NEGLIGIBLE / 10:
        shares.append(shares[-1] * variance / len(shares))
    return Moments.taylor(np.array(shares[:-1]))


_FLOOR = 1e-100  # Added to every power, which keeps it clear of denormals at no cost.
_SHORT_SUM = 64  # Vectors. Equal terms round one way, so long sums are sums of short ones.

Powers = tuple[Vector, Vector, Vector]


@jit
def attend(
    cosines: FloatArray,
    values: FloatArray,
    bounds: IntArray,
    series: PowerSum,
    causal: bool,
    is_split: bool,
    out: FloatArray,
) -> None:
    """Write the sums of the sequences in the rows bounds[i]:bounds[i + 1], against a stack."""
    for i in range(len(bounds) - 1):
        rows = slice(bounds[i], bounds[i + 1])
        attend_one(cosines[rows], values[rows], series, causal, is_split, out[rows])


@jit
def attend_one(
    cosines: FloatArray,
    values: FloatArray,
    series: PowerSum,
    causal: bool,
    is_split: bool,
    out: FloatArray,
) -> None:
    terms = terms_needed(series, reach_of(cosines)) if series.doubling else series.coefficients
    sums = padded_zeros(cosines, 1, terms.size * (cosines.shape[1] if causal else LANES))[0]
    if causal:
        run_down(cosines, values, terms, series.doubling, is_split, sums, out)
    else:
        add_totals(cosines, values, series.doubling, sums)
        use_totals(cosines, terms, series.doubling, is_split, sums, out)


@jit
def reach_of(cosines: FloatArray) -> float:
    """The largest product of two cosines, apart from those that are both exactly +-1."""
    top = below_one = filled(cosines, 0.0)
    for row in range(len(cosines)):
        for slot in range(0, cosines.shape[1], LANES):
            size = absolute(load(cosines, row, slot))
            top, below_one = maximum(top, size), maximum(below_one, where(size < 1.0, size, 0.0))
    return largest(top) * largest(below_one)  # type: ignore[no-any-return]


@jit
def terms_needed(series: PowerSum, reach: float) -> FloatArray:
    """Cut the coefficients. Parallel tokens never die out, so the last takes on all the rest."""
    levels = 1
    while levels < len(series.reaches) and series.reaches[levels - 1] <= reach:
        levels += 1
    terms = series.coefficients[:levels].copy()
    for level in range(levels, len(series.reaches)):
        for j in range(3):
            terms[-1, -1] += series.coefficients[level, j]
    return terms


@jit
def add_totals(cosines: FloatArray, values: FloatArray, doubling: bool, totals: FloatArray) -> None:
    """Add the sum of c^p v to the vector that `totals` has for each power p."""
    some, count = padded_zeros(cosines, 1, len(totals))[0], 0
    for row in range(len(cosines)):
        _add_row(cosines[row], values[row], doubling, some)
        count += cosines.shape[1] // LANES
        if count >= _SHORT_SUM or row + 1 == len(cosines):
            for at in range(0, len(totals), LANES):
                store(totals, at, load(totals, at) + load(some, at))
                store(some, at, filled(some, 0.0))
            count = 0


@jit
def use_totals(
    cosines: FloatArray,
    terms: FloatArray,
    doubling: bool,
    is_split: bool,
    totals: FloatArray,
    out: FloatArray,
) -> None:
    """Write the sums of queries that see every key."""
    factors = padded_zeros(cosines, 1, len(totals))[0]
    for p in range(terms.size):
        sums = load(totals, p * LANES)
        sums = filled(sums, total(sums)) if is_split else sums
        store(factors, p * LANES, sums * terms[p // 3, p % 3])
    for row in range(len(cosines)):
        for slot in range(0, cosines.shape[1], LANES):
            powers, step = _first_powers(load(cosines, row, slot))
            first = second = third = filled(cosines, 0.0)
            for level in range(len(terms)):
                powers, at = _level(level, powers, step, doubling), 3 * LANES * level
                first = fma(powers[0], load(factors, at), first)
                second = fma(powers[1], load(factors, at + LANES), second)
                third = fma(powers[2], load(factors, at + 2 * LANES), third)
            store(out, row, slot, first + second + third)


@jit
def run_down(
    cosines: FloatArray,
    values: FloatArray,
    terms: FloatArray,
    doubling: bool,
    is_split: bool,
    above: FloatArray,
    out: FloatArray,
) -> None:
    """Write causal sums. `above` holds, for each slot and power, the sum over the rows so far."""
    before = padded_zeros(cosines, 1, terms.size * LANES)[0]  # The sums along the row in hand.
    for row in range(len(cosines)):
        for at in range(0, len(before), LANES):
            store(before, at, filled(before, 0.0))
        if is_split:  # A lane starts from the sum of the pieces to its left.
            _add_row(cosines[row], values[row], doubling, before)
            _sum_earlier_lanes(before)
        for slot in range(0, cosines.shape[1], LANES):
            powers, step = _first_powers(load(cosines, row, slot))
            value, own = load(values, row, slot), slot * terms.size
            first = second = third = filled(cosines, 0.0)
            for level in range(len(terms)):
                powers, at = _level(level, powers, step, doubling), 3 * LANES * level
                a = _run(powers[0], value, terms[level, 0], before, at, above, own)
                b = _run(powers[1], value, terms[level, 1], before, at + LANES, above, own)
                c = _run(powers[2], value, terms[level, 2], before, at + 2 * LANES, above, own)
                first, second = fma(powers[0], a, first), fma(powers[1], b, second)
                third = fma(powers[2], c, third)
            store(out, row, slot, first + second + third)


@inlined
def _run(
    power: Vector,
    value: Vector,
    coefficient: float,
    before: FloatArray,
    at: int,
    above: FloatArray,
    own: int,
) -> Vector:
    """Take one term into both running sums."""
    along = fma(power, value, load(before, at))
    whole = fma(along, coefficient, load(above, own + at))
    store(before, at, along)
    store(above, own + at, whole)
    return whole


@inlined
def _add_row(cosines: FloatArray, values: FloatArray, doubling: bool, sums: FloatArray) -> None:
    for slot in range(0, len(cosines), LANES):
        (powers, step), value = _first_powers(load(cosines, slot)), load(values, slot)
        for level in range(len(sums) // (3 * LANES)):
            powers, at = _level(level, powers, step, doubling), 3 * LANES * level
            store(sums, at, fma(powers[0], value, load(sums, at)))
            store(sums, at + LANES, fma(powers[1], value, load(sums, at + LANES)))
            store(sums, at + 2 * LANES, fma(powers[2], value, load(sums, at + 2 * LANES)))


@inlined
def _sum_earlier_lanes(vectors: FloatArray) -> None:
    for at in range(0, len(vectors), LANES):
        earlier = 0.0
        for lane in range(LANES):
            place = np.uint64(at + lane)  # Unsigned, to skip the test for a negative index.
            vectors[place], earlier = earlier, earlier + vectors[place]


@inlined
def _first_powers(c: Vector) -> tuple[Powers, Vector]:
    """The powers of level 0, and the cube."""
    square = fma(c, c, _FLOOR)
    return (filled(c, 1.0), c, square), fma(square, c, _FLOOR)


@inlined
def _level(level: int, previous: Powers, cube: Vector, doubling: bool) -> Powers:
    """The powers of a level, in the order of `PowerSum`."""
    a, b, c = previous
    if level == 0:
        return previous
    if not doubling:
        return fma(a, cube, _FLOOR), fma(b, cube, _FLOOR), fma(c, cube, _FLOOR)
    if level > 2:
        return fma(a, a, _FLOOR), fma(b, b, _FLOOR), fma(c, c, _FLOOR)
    if level == 2:
        return fma(a, a, _FLOOR), fma(a, b, _FLOOR), fma(b, b, _FLOOR)
    fourth, sixth = fma(c, c, _FLOOR), fma(cube, cube, _FLOOR)
    return fourth, sixth, fma(fma(fourth, fourth, _FLOOR), sixth, _FLOOR)
