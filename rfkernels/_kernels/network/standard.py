"""Standard softmax attention, as a damped Hermite series about its mean weights W.

With Q the queries' covariance, S the keys' and V the values', the branch is

    W V W'^T + sum over n >= 1 of  Q^n / n! (gamma gamma')^(n^1.25) O_n

docs/networks.md defines the orders O_n. Every matrix here has its derivative below it if the
tangent is wanted, so the same lines give both kernels.
"""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._kernels.network.branches import (
    SIZE,
    Pair,
    loop_of,
    write_sized,
)
from rfkernels._kernels.network.products import MeanWeights, over_columns, over_rows, write_diagonal
from rfkernels._simd.functions import exp2
from rfkernels._simd.jit import either, jit
from rfkernels._simd.vectors import LANES, absolute, filled, fma, largest, load, maximum, store

_DAMPING = SIZE + 1  # From this column on, gamma and its logarithm for each mask.
SPARES = 7, 13  # Matrices to work in, if the keys' is the values' and if not.

EXPONENT = 1.25  # Fitted to sampled attention, and not derived.
MOST_TERMS = 100
_LAST_TERM = 1e-10
_NEGLIGIBLE = 1e-13


class Standard(NamedTuple):
    variance: float  # Of a score between tokens of size 1.
    terms: int  # The most.
    turns: FloatArray  # A `turn_table`, or empty.
    longest: int  # The row of `turns` with no shift is the one before this.


@lru_cache
def most_terms(variance: float) -> int:
    """The length of the series between tokens of size 1, which is then a kernel too."""
    sizes = accumulate(range(1, MOST_TERMS), lambda size, n: size * variance / n, initial=1.0)
    return sum(size > _LAST_TERM for size in sizes) - 1


@either
def _standard_branch(pair: Pair, options: Standard, work: FloatArray, out: FloatArray) -> None:
    queries = values = work[0]
    write_sized(pair, 1.0, queries)
    if len(out) == 2:
        values = work[-1]
        write_sized(pair, 0.0, values)
    if not len(options.turns):
        _write_series(pair, options, queries, queries, values, 0, work, out)
        return
    # Rotary keys depend on the difference of the queries' positions, so each has a pass.
    keys, all_queries = work[-2], work[-3]
    for difference in range(2 * options.longest - 1 - len(options.turns), out.shape[1]):
        _write_turned(queries, options.turns[options.longest - 1 - difference :], keys)
        _write_series(pair, options, queries, keys, values, difference, work, all_queries)
        _copy_diagonal(pair, all_queries, difference, out)


@either
def _write_series(
    pair: Pair,
    options: Standard,
    queries: FloatArray,
    keys: FloatArray,
    values: FloatArray,
    difference: int,  # With rotary positions, only this diagonal of `out` counts.
    work: FloatArray,
    out: FloatArray,
) -> None:
    write_first_orders(pair.by, keys, values, work[1:], out)
    order, spare, base, power, factors = work[1], work[2], work[3], work[4], work[5]
    for n in range(1, _count_terms(pair, options, queries, base) + 1):
        if n > 1 and len(options.turns):
            _multiply(power, base, power)
            for k in range(len(out)):
                write_diagonal(
                    pair.by, power[k], pair.panel.positions, difference, spare[0], order[k]
                )
        elif n > 1:
            write_next_order(pair.by, work[1:])
        _add_term(pair, n, options.variance, queries, order, factors, spare[0, 0], out)


@either
def write_first_orders(
    by: MeanWeights, keys: FloatArray, values: FloatArray, work: FloatArray, out: FloatArray
) -> None:
    """Write W V W'^T, and O_1 into ``work[0]``. With under 10 to `work` in, S must be V.

    ``work[2]`` is left with the centred S, and ``work[3]`` with that times the centred V.
    """
    order, spare, base, power, left, right = work[0], work[1], work[2], work[3], work[4], work[5]
    if len(work) < 10:
        _write_averages(by, values, left, right, out, base)
        of_keys, centred = (left, right, out), base
    else:
        _write_averages(by, values, left, right, out, power)
        of_keys, centred = (work[6], work[7], work[8]), power
        _write_averages(by, keys, work[6], work[7], work[8], base)
    _multiply(base, centred, power)

    # The first order is centred for each pair of queries, which takes four products.
    _multiply(keys, values, order)
    _multiply(of_keys[0], left, left)
    _multiply(of_keys[1], right, right)
    for k in range(len(out)):
        over_columns(by, order[k], spare[k])
        over_rows(by, spare[k], order[k])
        over_columns(by, left[k], spare[k])
        over_rows(by, right[k], left[k])
    _multiply(of_keys[2], out, right)
    _write_centred(order, spare, left, right, order)


@either
def write_next_order(by: MeanWeights, work: FloatArray) -> None:
    order, spare, base, power = work[0], work[1, 0], work[2], work[3]
    _multiply(power, base, power)
    for k in range(len(order)):
        over_columns(by, power[k], spare)
        over_rows(by, spare, order[k])


@either
def _write_averages(
    by: MeanWeights,
    matrix: FloatArray,
    left: FloatArray,
    right: FloatArray,
    both: FloatArray,
    centred: FloatArray,
) -> None:
    """Write W M, M W'^T, W M W'^T and (I - W) M (I - W')^T."""
    for k in range(len(matrix)):
        over_rows(by, matrix[k], left[k])
        over_columns(by, matrix[k], right[k])
        over_rows(by, right[k], both[k])
    _write_centred(matrix, left, right, both, centred)


@jit
def _write_centred(
    whole: FloatArray, left: FloatArray, right: FloatArray, both: FloatArray, out: FloatArray
) -> None:
    for at in range(0, out.size, LANES):
        halves = load(left, 0, 0, at) + load(right, 0, 0, at)
        store(out, 0, 0, at, load(whole, 0, 0, at) + load(both, 0, 0, at) - halves)


@jit
def _multiply(a: FloatArray, b: FloatArray, out: FloatArray) -> None:
    """Multiply entry by entry, with the product rule."""
    for at in range(0, out[0].size, LANES):
        left, right = load(a, 0, 0, at), load(b, 0, 0, at)
        if len(out) == 2:
            store(out, 1, 0, at, fma(left, load(b, 1, 0, at), load(a, 1, 0, at) * right))
        store(out, 0, 0, at, left * right)


@jit
def _add_term(
    pair: Pair,
    n: int,
    variance: float,
    queries: FloatArray,
    order: FloatArray,
    factors: FloatArray,
    by_slot: FloatArray,
    out: FloatArray,
) -> None:
    """Take the `factors` of the term n - 1 to those of the term n, and add that term."""
    column, excess = _DAMPING + 2 * pair.mask, n**EXPONENT - (n - 1) ** EXPONENT - 1
    for slot in range(0, len(by_slot), LANES):
        ratio = exp2(load(pair.slots, column + 1, slot) * excess) * (variance / n)
        store(by_slot, slot, load(pair.slots, column, slot) * ratio)
    for row in range(out.shape[1]):
        by_row = pair.table[row, column] * np.exp2(pair.table[row, column + 1] * excess)
        for slot in range(0, len(by_slot), LANES):
            ratio, query = load(by_slot, slot) * by_row, load(queries, 0, row, slot)
            before = ratio * load(factors, 0, row, slot) if n > 1 else ratio
            factor, term = before * query, load(order, 0, row, slot)
            store(factors, 0, row, slot, factor)
            store(out, 0, row, slot, fma(factor, term, load(out, 0, row, slot)))
            if len(out) == 2:  # Only Q^n moves the factor.
                change = before * load(queries, 1, row, slot) * term
                sums = fma(factor, load(order, 1, row, slot), load(out, 1, row, slot))
                store(out, 1, row, slot, fma(change, n, sums))


@jit
def _count_terms(pair: Pair, options: Standard, queries: FloatArray, base: FloatArray) -> int:
    """How many terms there are before a bound on their size is negligible."""
    column, own = _DAMPING + 2 * pair.mask, 0.0
    for row in range(len(pair.table)):
        own = max(own, pair.table[row, column])
    damping = own * _peak(pair.slots[column : column + 1])
    size, query = options.variance * _peak(base[0]), _peak(queries[0])
    growth = size * query
    if len(base) == 1:  # A term's derivative has one factor of Q fewer.
        size *= query
    for n in range(1, options.terms + 1):
        if size * damping ** (n**EXPONENT) < _NEGLIGIBLE:
            return n - 1
        size *= growth / (n + 1)
    return options.terms


@jit
def _peak(matrix: FloatArray) -> float:
    peak = filled(matrix, 0.0)
    for at in range(0, matrix.size, LANES):
        peak = maximum(peak, absolute(load(matrix, 0, at)))
    return largest(peak)  # type: ignore[no-any-return]


@jit
def _write_turned(matrix: FloatArray, turns: FloatArray, out: FloatArray) -> None:
    for k in range(len(out)):
        for at in range(0, out[0].size, LANES):
            store(out, k, 0, at, load(matrix, k, 0, at) * load(turns, 0, at))


@jit
def _copy_diagonal(pair: Pair, matrix: FloatArray, difference: int, out: FloatArray) -> None:
    """Copy the entries whose row's position is that of their slot plus `difference`."""
    for slot in range(out.shape[2]):
        row = pair.panel.positions[slot] + difference
        if 0 <= row < out.shape[1]:
            for k in range(len(out)):
                out[k, row, slot] = matrix[k, row, slot]


STANDARD = loop_of(_standard_branch)
