"""Standard softmax attention, as a damped Hermite series about its mean weights W.

With Q the queries' covariance, S the keys' and V the values', the branch is

    W V W'^T + sum over n >= 1 of  Q^n / n! (gamma gamma')^(n^1.25) O_n

docs/networks.md defines the orders O_n. Every matrix here has its derivative below it if the
tangent is wanted, so the same lines give both kernels.
"""

from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._kernels.network.branches import (
    SIZE,
    Pair,
    loop_of,
    over_columns,
    over_rows,
    write_sized,
)
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.functions import exp2
from rfkernels._simd.jit import either, jit
from rfkernels._simd.vectors import LANES, absolute, filled, fma, largest, load, maximum, store

_DAMPING = SIZE + 1  # From this column on, gamma and its logarithm for each mask.
SPARES = 7  # Or twice that, if the keys' matrix is not the values'.

_EXPONENT = 1.25  # Fitted to sampled attention, and not derived.
_NEGLIGIBLE = 1e-13
_MOST_TERMS = _MOST_SWEEPS = 200
_LOG_NOTHING = -230.0  # Products of two smaller numbers could be denormal.


class Standard(NamedTuple):
    variance: float  # Of a score between tokens of size 1.
    turns: FloatArray  # A `turn_table`, or empty.
    longest: int  # The row of `turns` with no shift is the one before this.


def softmax(logits: FloatArray) -> FloatArray:
    """Over the last axis. Only a logit of -inf gives a weight of 0."""
    logits = logits - logits.max(axis=-1, keepdims=True)
    weights: FloatArray = np.exp(np.maximum(logits, _LOG_NOTHING))
    weights *= logits > -np.inf
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def mean_weights(
    log_mask: FloatArray, keys: FloatArray, values: FloatArray, queries: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Iterate to the fixed point of W and gamma, which comes with its logarithm.

    `keys` and `values` are S and V of each sequence with itself, and `queries` the diagonal of Q.
    """
    weights, damping = np.tile(softmax(log_mask), (len(keys), 1, 1)), np.ones_like(queries)
    key_sizes, value_sizes = (each.diagonal(0, 1, 2)[:, np.newaxis] for each in (keys, values))
    products, moved = keys * values, 1.0

    def mean(matrix: FloatArray) -> FloatArray:
        return np.asarray(np.einsum("nti,nti->nt", weights, matrix))

    def centred(matrix: FloatArray, by_rows: FloatArray) -> FloatArray:
        half = (matrix - by_rows).swapaxes(1, 2)
        return np.asarray(half - weights @ half)

    for _ in range(_MOST_SWEEPS):
        checkpoint()
        by_keys = weights @ keys
        by_values = by_keys if values is keys else weights @ values
        key_mean, value_mean, size = mean(by_keys), mean(by_values), mean(value_sizes)
        # Where all visible values are equal, the output is not random, and the series is 0.
        varies = size - value_mean > 1e-12 * size
        spread = np.where(varies, size - value_mean, np.inf)

        base = centred(keys, by_keys)
        power = base * (base if values is keys else centred(values, by_values))
        order = mean(weights @ products - 2 * by_keys * by_values) + key_mean * value_mean
        factors, log_damping = queries / spread, np.log(damping)
        excess, slope = damping - 1, np.ones_like(damping)
        for n in range(1, _MOST_TERMS):
            terms = factors * order * np.exp(2 * n**_EXPONENT * log_damping)
            excess, slope = excess + terms, slope + terms * (2 * n**_EXPONENT) / damping
            # Odd orders are sums of squares, so they vanish only if all later ones do.
            if n % 2 and np.abs(terms).max() < max(moved * 1e-2, _NEGLIGIBLE):
                break
            checkpoint()
            power *= base
            factors, order = factors * queries / (n + 1), mean(weights @ power)
        step = excess / slope  # Newton's.
        damping -= step

        pull = (queries * damping * varies / 2)[..., np.newaxis]
        change = softmax(log_mask + pull * (key_sizes - 2 * by_keys)) - weights
        # A whole step would overshoot, by a factor of at most twice this.
        weights += change / (1 + pull * (mean(key_sizes) - key_mean)[..., np.newaxis])
        moved = max(np.abs(change).max(), np.abs(step / np.where(varies, size / spread, 1)).max())
        if moved < _NEGLIGIBLE:
            break
    return weights, np.stack([damping * varies, np.log2(damping)], axis=-1)


@either
def _standard_branch(pair: Pair, options: Standard, work: FloatArray, out: FloatArray) -> None:
    queries = values = work[0]
    write_sized(pair, 1.0, queries)
    if len(out) == 2:
        values = work[-1]
        write_sized(pair, 0.0, values)
    if not len(options.turns):
        _write_series(pair, options.variance, queries, queries, values, work, out)
        return
    # Rotary keys depend on the difference of the queries' positions, so each has a pass.
    keys, all_queries = work[-2], work[-3]
    for difference in range(2 * options.longest - 1 - len(options.turns), out.shape[1]):
        _write_turned(queries, options.turns[options.longest - 1 - difference :], keys)
        _write_series(pair, options.variance, queries, keys, values, work, all_queries)
        _copy_diagonal(pair, all_queries, difference, out)


@either
def _write_series(
    pair: Pair,
    variance: float,
    queries: FloatArray,
    keys: FloatArray,
    values: FloatArray,
    work: FloatArray,
    out: FloatArray,
) -> None:
    order, spare, of_values, of_keys = work[1], work[2], work[3:SPARES], work[3:SPARES]
    _write_averages(pair, values, of_values)
    if len(work) > SPARES:
        of_keys = work[SPARES : SPARES + 4]
        _write_averages(pair, keys, of_keys)
    _copy(of_values[2], out)

    # The first order is centred for each pair of queries, so it takes four products.
    _multiply(keys, values, order)
    _sandwich(pair, order, spare, order)
    for k in range(3):
        _multiply(of_keys[k], of_values[k], of_keys[k])
    for k in range(len(out)):
        over_columns(pair, of_keys[0, k], spare[k])
        over_rows(pair, of_keys[1, k], of_keys[0, k])
    _write_centred(order, spare, of_keys[0], of_keys[2], order)

    factors, power, base = of_keys[0], of_keys[1], of_keys[3]
    _add_term(pair, 1, variance, queries, order, factors, spare[0, 0], out)
    _multiply(base, of_values[3], power)
    for n in range(2, _count_terms(pair, variance, queries, base)):
        _multiply(power, base, power)
        _sandwich(pair, power, spare, order)
        _add_term(pair, n, variance, queries, order, factors, spare[0, 0], out)


@either
def _sandwich(pair: Pair, matrix: FloatArray, spare: FloatArray, out: FloatArray) -> None:
    for k in range(len(out)):
        over_columns(pair, matrix[k], spare[0])
        over_rows(pair, spare[0], out[k])


@either
def _write_averages(pair: Pair, matrix: FloatArray, out: FloatArray) -> None:
    """Write W M, M W'^T, W M W'^T and (I - W) M (I - W')^T."""
    for k in range(len(matrix)):
        over_rows(pair, matrix[k], out[0, k])
        over_columns(pair, matrix[k], out[1, k])
        over_rows(pair, out[1, k], out[2, k])
    _write_centred(matrix, out[0], out[1], out[2], out[3])


@jit
def _write_centred(
    whole: FloatArray, left: FloatArray, right: FloatArray, both: FloatArray, out: FloatArray
) -> None:
    for at in range(0, out.size, LANES):
        halves = load(left, 0, 0, at) + load(right, 0, 0, at)
        store(out, 0, 0, at, load(whole, 0, 0, at) + load(both, 0, 0, at) - halves)


@jit
def _copy(matrix: FloatArray, out: FloatArray) -> None:
    for at in range(0, out.size, LANES):
        store(out, 0, 0, at, load(matrix, 0, 0, at))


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
    column, excess = _DAMPING + 2 * pair.mask, n**_EXPONENT - (n - 1) ** _EXPONENT - 1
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
def _count_terms(pair: Pair, variance: float, queries: FloatArray, base: FloatArray) -> int:
    """The first term that is negligible beside the values, by a bound on its size."""
    column, own = _DAMPING + 2 * pair.mask, 0.0
    for row in range(len(pair.table)):
        own = max(own, pair.table[row, column])
    damping = own * _peak(pair.slots[column : column + 1])
    growth = variance * _peak(base[0]) * _peak(queries[0])
    # A term's derivative has one small factor fewer.
    size, n = growth if len(base) == 1 else variance * _peak(base[0]), 1
    while size * damping ** (n**_EXPONENT) > _NEGLIGIBLE and n < _MOST_TERMS:
        n += 1
        size *= growth / n
    return n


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
