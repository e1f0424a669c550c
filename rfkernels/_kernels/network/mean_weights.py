"""The mean weights W and the damping gamma of standard softmax, as each sequence's fixed point."""

import math

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._kernels.network.products import LONGEST_COMPILED, MeanWeights, over_rows
from rfkernels._kernels.network.standard import (
    EXPONENT,
    MOST_TERMS,
    SPARES,
    write_first_orders,
    write_next_order,
)
from rfkernels._kernels.tokenwise.batch import aligned_empty
from rfkernels._simd.jit import either, jit
from rfkernels._simd.vectors import LANES
from rfkernels.exceptions import NumericalError

UNSETTLED = "The mean weights of standard softmax do not settle. Lower its scale."

# Gamma is 1 - F / V, which is only rounding if V is. So it fades to 0 below this share of the
# values' size, where the output is not random and the series does not count.
LEAST_SPREAD = 1e-6
NEARLY_SETTLED = 1e-9  # Rounding can keep a sequence from doing better.
MOST_SWEEPS = 2000

_SETTLED = 1e-13
_LOG_NOTHING = -230.0  # Products of two smaller weights could be denormal.

# The rows of a sequence's table: each query's variance Q, its gamma and the log of that, the
# variance V of the values that it sees, the fading, and times fading / V: Q^n / n!, the series F
# and its derivative.
_QUERY, _DAMPING, _LOG_DAMPING, _SPREAD, _FADING, _FACTOR, _SERIES, _SLOPE, _N_ROWS = range(9)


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
    """W of some sequences, and each token's gamma beside its logarithm.

    `keys` and `values` are S and V of each sequence with itself, and `queries` the diagonal of Q.
    """
    count, length = queries.shape
    padded, weights = -(-length // LANES) * LANES, np.tile(softmax(log_mask), (count, 1, 1))
    matrices = np.zeros((count, 1 + (keys is not values), 1, length, padded))
    matrices[:, 0, 0, :, :length], matrices[:, -1, 0, :, :length] = keys, values
    tables = np.ones((count, _N_ROWS, length))
    tables[:, _QUERY] = queries
    work = aligned_empty(SPARES[keys is not values], 1, length, padded)
    room = np.zeros((padded, padded)), np.empty((length, LANES))
    is_long = weights.size * length * MOST_TERMS**2 > LONGEST_COMPILED * 10
    if (_settle if is_long else _compiled)(
        log_mask, matrices, weights, tables, work, *room
    ) > NEARLY_SETTLED:
        raise NumericalError(UNSETTLED)
    dampings = tables[:, _DAMPING]
    return weights, np.dstack([dampings * (dampings > 1e-16), np.log2(dampings)])


def _settle(
    log_mask: FloatArray,
    matrices: FloatArray,
    weights: FloatArray,
    tables: FloatArray,
    work: FloatArray,
    transposed: FloatArray,
    room: FloatArray,
) -> float:
    """Sweep until each sequence settles, and return the largest of their last moves."""
    worst = 0.0
    for i in range(len(weights)):
        by, own = MeanWeights(weights[i], transposed, True, False, room), matrices[i]
        limit, pace, moved = 1e-2, 1.0, np.inf
        for _ in range(MOST_SWEEPS):
            before = moved
            moved = _sweep(by, log_mask, own[0], own[-1], tables[i], work, limit, pace)
            if moved < _SETTLED or before <= moved < NEARLY_SETTLED:
                break
            pace = max(pace / 2, 0.02) if moved > 0.99 * before else pace
            # Early sweeps need few terms. If a later one took fewer again, they could cycle.
            limit = max(min(limit, moved / 100), _SETTLED)
        worst = max(worst, moved)
    return worst


_compiled = jit(_settle)


@either
def _sweep(
    by: MeanWeights,
    log_mask: FloatArray,
    keys: FloatArray,
    values: FloatArray,
    table: FloatArray,
    work: FloatArray,
    limit: float,  # The series ends with two terms below this, since every other one may be 0.
    pace: float,  # The share of its step that W takes.
) -> float:
    """Improve gamma and then W, and return how far they moved."""
    _transpose(by.rows, by.columns)
    write_first_orders(by, keys, values, work[1:], work[0])
    _start_series(by.rows, values[0], work[0, 0], table)
    term = np.inf
    for n in range(1, MOST_TERMS):
        term, previous = _add_order(n, work[1, 0], table), term
        if max(term, previous) < limit:
            break
        write_next_order(by, work[1:])
    over_rows(by, keys[0], work[0, 0])
    return max(
        _move_dampings(table), _move_weights(by.rows, log_mask, keys[0], work[0, 0], table, pace)
    )


@jit
def _transpose(matrix: FloatArray, out: FloatArray) -> None:
    for row in range(len(matrix)):
        for column in range(len(matrix)):
            out[column, row] = matrix[row, column]


@jit
def _start_series(
    weights: FloatArray, values: FloatArray, means: FloatArray, table: FloatArray
) -> None:
    for t in range(len(weights)):
        size = 0.0
        for i in range(len(weights)):
            size += weights[t, i] * values[i, i]
        table[_SPREAD, t] = spread = max(size - means[t, t], 0.0)
        table[_FACTOR, t] = spread / (spread**2 + (LEAST_SPREAD * size) ** 2 + 1e-300)
        table[_FADING, t] = spread * table[_FACTOR, t]
        table[_LOG_DAMPING, t] = math.log(table[_DAMPING, t])
        table[_SERIES, t] = table[_SLOPE, t] = 0.0


@jit
def _add_order(n: int, order: FloatArray, table: FloatArray) -> float:
    """Add a term to F and its derivative, and return the largest."""
    power, peak = 2 * n**EXPONENT, 0.0
    for t in range(len(order)):
        table[_FACTOR, t] *= table[_QUERY, t] / n
        term = table[_FACTOR, t] * math.exp(power * table[_LOG_DAMPING, t]) * order[t, t]
        table[_SERIES, t] += term
        table[_SLOPE, t] += term * power / table[_DAMPING, t]
        peak = max(peak, abs(term))
    return peak


@jit
def _move_dampings(table: FloatArray) -> float:
    """Take a step of Newton's method on gamma = fading (1 - F / V)."""
    moved = 0.0
    for t in range(table.shape[1]):
        residual = table[_DAMPING, t] - table[_FADING, t] + table[_SERIES, t]
        step = residual / (1 + table[_SLOPE, t])
        table[_DAMPING, t] = max(table[_DAMPING, t] - step, 1e-20)
        # It counts as far as the values spread, and is no more accurate than that.
        moved = max(moved, abs(residual) * table[_SPREAD, t] * table[_QUERY, t])
    return moved


@jit
def _move_weights(
    weights: FloatArray,
    log_mask: FloatArray,
    keys: FloatArray,
    means: FloatArray,
    table: FloatArray,
    pace: float,
) -> float:
    """Move W towards the mask times exp(Q gamma d / 2), where d is a key's squared deviation."""
    moved = 0.0
    for t in range(len(weights)):
        pull = table[_QUERY, t] * table[_DAMPING, t] / 2
        own, target, total, variance = weights[t], means[t], 0.0, 0.0
        for i in range(len(own)):
            if own[i]:
                variance += own[i] * (keys[i, i] - target[i])
                logit = log_mask[t, i] + pull * (keys[i, i] - 2 * target[i])
                target[i] = math.exp(max(logit, _LOG_NOTHING))
                total += target[i]
        # A whole step would overshoot, by up to twice this product.
        share = pace / (1 + pull * variance)
        for i in range(len(own)):
            if own[i]:
                change = target[i] / total - own[i]
                own[i] += change * share
                moved = max(moved, abs(change))
    return moved
