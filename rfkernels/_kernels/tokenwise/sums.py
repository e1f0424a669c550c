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
from rfkernels._kernels.tokenwise.batch import aligned_empty, clear, round_all_parallel
from rfkernels._simd.coefficients import EVEN_KAPPA, EVEN_SLOPE, EVEN_TANGENT
from rfkernels._simd.functions import PARALLEL_GAP
from rfkernels._simd.jit import inlined, jit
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
    """A function as a sum of powers, in levels of three that each come from the level before.

    The exponents are (0, 1, 2), (3, 4, 5), ..., or if `doubling`, (0, 1, 2), (4, 6, 14),
    (8, 10, 12), (16, 20, 24), ..., which resolve a singularity at +-1.
    """

    truncations: FloatArray  # (k, levels, 3): the coefficients for leaving out the last k levels.
    limits: FloatArray  # (k,): the size of the correlation up to which each is accurate.
    doubling: bool

    @classmethod
    def taylor(cls, coefficients: FloatArray) -> Self:
        levels = np.pad(coefficients, (0, -len(coefficients) % 3)).reshape(1, -1, 3)
        return cls(levels, np.ones(1), False)

    @classmethod
    def fitted(cls, linear: float, even: FloatArray) -> Self:
        """From the coefficient of rho, and those of rho^2 to the powers 0 to 8, 10, 12, 16, ..."""
        levels = np.r_[even[0], linear, even[[1, 2, 3, 7, 4, 5, 6]], even[8:]].reshape(-1, 3)
        count = len(levels) - 2  # The first three levels are out of order, so they always stay.
        truncations, limits = np.tile(levels, (count, 1, 1)), np.ones(count)
        for k in range(1, count):
            # Powers of +-1 never decay, so the last power that stays takes on all the rest.
            truncations[k, -k - 1, -1] += levels[-k:].sum()
            last_exponent = 12 * 2.0 ** (count - 1 - k)
            limits[k] = (_NEGLIGIBLE / np.abs(levels[-k:]).sum()) ** (1 / last_exponent)
        return cls(truncations, limits, True)

    def workspace(self, n_slots: int, causal: bool) -> FloatArray:
        """Room for the sums that `attend` keeps for each power, against this many slots."""
        return aligned_empty(self.truncations[0].size * (LANES + (n_slots if causal else LANES)))


class Moments(NamedTuple):
    """G(rho) = E[act(Z) act(Z')] for standard normals of correlation rho, and its NTK terms."""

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
    """The moments of exp(sqrt(variance) Z), whose G is exp(variance (1 + rho)), over G(1)."""
    shares = [math.exp(-variance)]
    while len(shares) < variance + 2 or shares[-1] * len(shares) > _NEGLIGIBLE / 10:
        shares.append(shares[-1] * variance / len(shares))
    return Moments.taylor(np.array(shares[:-1]))


_FLOOR = 1e-100  # Added to every power, which keeps it clear of denormals at no cost.
_SHORT_SUM = 64  # Vectors. Equal terms round one way, so long sums are sums of short ones.
_POOLED_SLOTS = 1000  # Two rows of this many share a truncation, and stay in cache.
_POOLED_GAP = PARALLEL_GAP / 2  # For each of a correlation's two cosines.

Powers = tuple[Vector, Vector, Vector]
Weights = tuple[Vector, Vector, Vector, Vector]  # Of two rows as queries, and then as keys.


@jit
def attend(
    cosines: FloatArray,
    values: FloatArray,
    bounds: IntArray,
    series: PowerSum,
    causal: bool,
    is_split: bool,
    work: FloatArray,
    out: FloatArray,
) -> None:
    """Write the sums of the sequences in the rows bounds[i]:bounds[i + 1], against a stack.

    `out` starts at the row bounds[0], and `work` is from `PowerSum.workspace`.
    """
    for i in range(len(bounds) - 1):
        rows, own = slice(bounds[i], bounds[i + 1]), out[bounds[i] - bounds[0] :]
        attend_one(cosines[rows], values[rows], series, causal, is_split, work, own)


@jit
def attend_one(
    cosines: FloatArray,
    values: FloatArray,
    series: PowerSum,
    causal: bool,
    is_split: bool,
    work: FloatArray,
    out: FloatArray,
) -> None:
    """As `attend`, for the rows of one sequence."""
    top, below_one = largest_cosines(cosines) if series.doubling else (1.0, 1.0)
    terms = truncated(series, top * below_one)
    spare = work[: terms.size * LANES]
    sums = work[len(spare) :][: terms.size * (cosines.shape[1] if causal else LANES)]
    clear(sums)
    if causal:
        write_causal(cosines, values, terms, series.doubling, is_split, sums, spare, out)
    else:
        add_totals(cosines, values, series.doubling, sums, spare)
        write_unmasked(cosines, terms, series.doubling, is_split, sums, spare, out)


@jit
def pool(
    cosines: FloatArray,
    by_row: FloatArray,
    by_slot: FloatArray,
    bounds: IntArray,
    series: PowerSum,
    is_split: bool,
    work: FloatArray,
    out: FloatArray,
) -> None:
    """Write each sequence's weighted sum of the unmasked sums, for weights w and values w^2 c.

    Each power adds the total of w c^p times that of w^2 c^(p + 1). `by_row` (rows, lanes) and
    `by_slot` are the factors of w. The series must be `doubling`. `bounds` may pass the rows at
    either end: `work`, of shape (4, powers x lanes), carries totals from one call to the next.
    Cosines that are all but +-1 are rounded in place.
    """
    step, coefficients = 2 * (_POOLED_SLOTS // len(by_slot) + 1), series.truncations[0]
    for i in range(len(bounds) - 1):
        stop = min(bounds[i + 1], len(cosines))
        if 0 <= bounds[i] < stop:
            clear(work[0])
            clear(work[1])
        for start in range(max(bounds[i], 0), stop, step):
            rows = slice(start, min(start + step, stop))
            top, below_one = largest_cosines(cosines[rows])
            if top > 1 - _POOLED_GAP:
                round_all_parallel(cosines[rows], _POOLED_GAP)
                below_one = largest_cosines(cosines[rows])[1]
            terms = truncated(series, below_one)  # Other rows may hold a cosine of 1.
            _add_pooled_totals(cosines[rows], by_row[rows], by_slot, terms.size * LANES, work)
        if 0 < stop == bounds[i + 1]:
            entries = filled(cosines, 0.0)
            for p in range(coefficients.size):
                queries, keys = _total(work[0], p, is_split), _total(work[1], p, is_split)
                entries = fma(queries * coefficients[p // 3, p % 3], keys, entries)
            store(out, i, 0, entries)


@inlined
def _add_pooled_totals(
    cosines: FloatArray, by_row: FloatArray, by_slot: FloatArray, size: int, work: FloatArray
) -> None:
    queries, keys = work[2, :size], work[3, :size]
    clear(queries)
    clear(keys)
    for upper in range(0, len(cosines), 2):  # Two rows share their stores.
        lower = min(upper + 1, len(cosines) - 1)  # An odd last row comes twice, once weighted by 0.
        by_upper, by_lower = load(by_row, upper, 0), load(by_row, lower, 0) * (lower - upper)
        for slot in range(0, len(by_slot), LANES):
            a, u = load(cosines, upper, slot), load(by_slot, slot) * by_upper
            b, w = load(cosines, lower, slot), load(by_slot, slot) * by_lower
            (of_a, a_cubed), (of_b, b_cubed) = _first_powers(a), _first_powers(b)
            weights = u, w, u * u * a, w * w * b
            for level in range(2):
                _add_pair(of_a[0], of_b[0], weights, queries, keys, 3 * level * LANES)
                _add_pair(of_a[1], of_b[1], weights, queries, keys, (3 * level + 1) * LANES)
                _add_pair(of_a[2], of_b[2], weights, queries, keys, (3 * level + 2) * LANES)
                of_a = _level(level + 1, of_a, a_cubed, True)
                of_b = _level(level + 1, of_b, b_cubed, True)
            # From here each power is only squared. One at a time, they fit in AVX2's registers.
            _add_squares(of_a[0], of_b[0], weights, queries, keys, 6 * LANES)
            _add_squares(of_a[1], of_b[1], weights, queries, keys, 7 * LANES)
            _add_squares(of_a[2], of_b[2], weights, queries, keys, 8 * LANES)
    for at in range(0, work.shape[1], LANES):
        last = min(at, size - LANES)  # It stands for all the higher powers.
        store(work, 0, at, load(work, 0, at) + load(queries, last))
        store(work, 1, at, load(work, 1, at) + load(keys, last))


@inlined
def _add_squares(
    a: Vector, b: Vector, weights: Weights, queries: FloatArray, keys: FloatArray, start: int
) -> None:
    for at in range(start, len(queries), 3 * LANES):
        _add_pair(a, b, weights, queries, keys, at)
        a, b = fma(a, a, _FLOOR), fma(b, b, _FLOOR)


@inlined
def _add_pair(
    a: Vector, b: Vector, weights: Weights, queries: FloatArray, keys: FloatArray, at: int
) -> None:
    store(queries, at, fma(a, weights[0], fma(b, weights[1], load(queries, at))))
    store(keys, at, fma(a, weights[2], fma(b, weights[3], load(keys, at))))


@jit
def largest_cosines(cosines: FloatArray) -> tuple[float, float]:
    """The largest size of a cosine, and the largest below 1."""
    top = below_one = filled(cosines, 0.0)
    for row in range(len(cosines)):
        for slot in range(0, cosines.shape[1], LANES):
            size = absolute(load(cosines, row, slot))
            top, below_one = maximum(top, size), maximum(below_one, where(size < 1.0, size, 0.0))
    return largest(top), largest(below_one)


@jit
def truncated(series: PowerSum, correlation: float) -> FloatArray:
    """The fewest levels of coefficients that are accurate up to this size of the correlation."""
    k = len(series.limits) - 1
    while k and series.limits[k] <= correlation:
        k -= 1
    return series.truncations[k, : series.truncations.shape[1] - k]


@jit
def add_totals(
    cosines: FloatArray, values: FloatArray, doubling: bool, totals: FloatArray, partial: FloatArray
) -> None:
    """Add the sum of c^p v to the vector that `totals` has for each power p."""
    step = -(-_SHORT_SUM * LANES // cosines.shape[1])
    for top in range(0, len(cosines), step):
        clear(partial)
        for row in range(top, min(top + step, len(cosines))):
            _add_row(cosines[row], values[row], doubling, partial)
        for at in range(0, len(totals), LANES):
            store(totals, at, load(totals, at) + load(partial, at))


@jit
def write_unmasked(
    cosines: FloatArray,
    terms: FloatArray,
    doubling: bool,
    is_split: bool,
    totals: FloatArray,
    factors: FloatArray,
    out: FloatArray,
) -> None:
    """Write the sums of queries that see every key, from the finished `totals`."""
    for p in range(terms.size):
        store(factors, p * LANES, _total(totals, p, is_split) * terms[p // 3, p % 3])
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
def write_causal(
    cosines: FloatArray,
    values: FloatArray,
    terms: FloatArray,
    doubling: bool,
    is_split: bool,
    above: FloatArray,
    before: FloatArray,
    out: FloatArray,
) -> None:
    """Write causal sums. `above` has each power's sums over earlier rows, `before` along a row."""
    for row in range(len(cosines)):
        clear(before)
        if is_split:  # A lane starts from the sum of the pieces to its left.
            _add_row(cosines[row], values[row], doubling, before)
            _sum_earlier_lanes(before)
        for slot in range(0, cosines.shape[1], LANES):
            powers, step = _first_powers(load(cosines, row, slot))
            value, own = load(values, row, slot), slot * terms.size
            first = second = third = filled(cosines, 0.0)
            for level in range(len(terms)):
                powers, at = _level(level, powers, step, doubling), 3 * LANES * level
                a = _running_sum(powers[0], value, terms[level, 0], before, at, above, own)
                b = _running_sum(powers[1], value, terms[level, 1], before, at + LANES, above, own)
                c = _running_sum(
                    powers[2], value, terms[level, 2], before, at + 2 * LANES, above, own
                )
                first, second = fma(powers[0], a, first), fma(powers[1], b, second)
                third = fma(powers[2], c, third)
            store(out, row, slot, first + second + third)


@inlined
def _running_sum(
    power: Vector,
    value: Vector,
    coefficient: float,
    before: FloatArray,
    at: int,
    above: FloatArray,
    own: int,
) -> Vector:
    """Add one term to the sum along its row, and that to the sum down its column."""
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
def _total(totals: FloatArray, p: int, is_split: bool) -> Vector:
    """The total of power number p over each lane's whole sequence."""
    sums = load(totals, p * LANES)
    return filled(sums, total(sums)) if is_split else sums


@inlined
def _sum_earlier_lanes(vectors: FloatArray) -> None:
    """Replace each vector by its exclusive prefix sum."""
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
