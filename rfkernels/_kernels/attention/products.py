"""Many queries on the same keys, as matrix products: the third power of the length, not the fourth.

If a term is t times the sum of a_l a'_l (s t)^l, for query cosine s and key cosine t, then the
matrix over two sequences' queries is the sum over l of

    S^l * (A_l T^(l + 1) A'_l^T)

with powers entry by entry. A_l has a row for each query, with the weighted a_l of its pairs.

By Cauchy and Schwarz, L terms leave out at most |s t|^L times the roots of two tails of a_l^2.
Summed with the pairs' weights, that bound factorises too, and gives each two sequences a length.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.parts import offsets_of
from rfkernels._kernels.attention.geometry import AllPairs
from rfkernels._kernels.attention.pair_loop import Cosines
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import multiply, padded_zeros
from rfkernels._simd.vectors import LANES, filled, fma, load, store, total, where

_FLOOR = 1e-70  # Of a power or a coefficient, so that a product of four is not denormal.


class Runs(NamedTuple):
    """Consecutive queries, cut into runs that attend to one sequence."""

    queries: IntArray  # (runs + 1,): bounds.
    keys: IntArray  # (runs + 1,): bounds in `rows`, of all that a run's queries see.
    rows: IntArray  # Of the batch's keys.
    pairs: IntArray  # (runs,): their number.

    @classmethod
    def of(cls, geometry: AllPairs, queries: slice) -> Self:
        starts, counts = geometry.starts[queries], np.diff(geometry.bounds)[queries]
        bounds = np.flatnonzero(np.diff(starts, prepend=-1, append=-1))
        keys = offsets_of(np.maximum.reduceat(counts, bounds[:-1]))
        rows = np.arange(keys[-1]) + np.repeat(starts[bounds[:-1]] - keys[:-1], np.diff(keys))
        return cls(bounds, keys, rows, np.add.reduceat(counts, bounds[:-1]))

    def cost_against(self, lanes: "Runs") -> FloatArray:
        """Multiply-adds for one term, by pair of runs. The queries of `lanes` fill vectors."""
        queries, keys = np.diff(self.queries), np.diff(self.keys)
        widths, depths = _padded(np.diff(lanes.queries)), np.diff(lanes.keys)
        products = np.outer(keys, depths * widths) + np.outer(queries * keys, widths)
        powers = np.outer(keys, _padded(depths)) + np.outer(queries, widths)
        return np.asarray(products + 4 * powers + 2000.0)


@jit
def plan_series(
    x: Runs, y: Runs, cosines: Cosines, shares: Cosines, tails: FloatArray, costs: FloatArray
) -> tuple[IntArray, BoolArray]:
    """The cheapest length for each pair of runs, and the pairs of queries that it leaves out.

    A term's share of its entry is at most the product of two `shares`. `tails` is in units of the
    error allowed. `costs` are those of a term, of leaving out one pair, and of leaving out all.
    """
    lengths, hard = np.zeros(costs.shape[1:], np.int64), np.empty(cosines.queries.shape, np.bool_)
    for i, j in np.ndindex(lengths.shape):
        queries = slice(x.queries[i], x.queries[i + 1]), slice(y.queries[j], y.queries[j + 1])
        keys = slice(x.keys[i], x.keys[i + 1]), slice(y.keys[j], y.keys[j + 1])
        s = _power(_flat(cosines.queries[queries], 0), 4)
        t = _power(_flat(cosines.keys[keys], 0), 4)
        query_powers, key_powers = _flat(shares.queries[queries], 0), _flat(shares.keys[keys], 0)
        marks, best = np.empty(len(s)), np.ones(len(s))
        term, pick, least, length, step = costs[0, i, j], costs[1, i, j], costs[2, i, j], 0, 4
        while length * term < least:
            if length == 16 * step:  # Eight lengths are tried to each doubling.
                _raise(s, s)
                _raise(t, t)
                step *= 2
            length += step
            if length >= len(tails):
                break
            _raise(query_powers, s)
            allowed = 1 / (tails[length] * _raise(key_powers, t) + _FLOOR)
            cost = length * term + pick * _mark_largest(query_powers, allowed, marks)
            if cost < least:
                least, lengths[i, j], best, marks = cost, length, marks, best
        own = hard[queries]
        for row, column in np.ndindex(own.shape):
            own[row, column] = best[row * own.shape[1] + column] > 0
    return lengths, hard


@inlined
def _mark_largest(errors: FloatArray, allowed: float, marks: FloatArray) -> float:
    """Mark errors until the others add up to no more than is `allowed`, and count the marks."""
    limit = allowed
    while True:
        count = rest = zero = filled(load(errors, 0), 0.0)
        for at in range(0, len(errors), LANES):
            mark = where(load(errors, at) > limit, 1.0, zero)
            store(marks, at, mark)
            count, rest = count + mark, fma(1.0 - mark, load(errors, at), rest)
        if not total(rest) > allowed:
            return float(total(count))
        limit /= 4


class Operands(NamedTuple):
    """Some consecutive A_l of some runs, end to end."""

    runs: Runs
    length: int  # Their number.
    values: FloatArray  # Each run's (terms, queries, keys); in lanes (terms, keys, padded queries).
    starts: IntArray

    @classmethod
    def of(
        cls, runs: Runs, bounds: IntArray, weights: FloatArray, terms: FloatArray, in_lanes: bool
    ) -> Self:
        """Arrange the weighted coefficients. Query q has the pairs bounds[q]:bounds[q + 1]."""
        n_queries = _padded(np.diff(runs.queries)) if in_lanes else np.diff(runs.queries)
        starts = offsets_of(len(terms) * n_queries * np.diff(runs.keys))
        values = padded_zeros(weights, 1, starts[-1])[0]
        operands = cls(runs, len(terms), values, starts)
        _arrange(operands, bounds, weights, terms, in_lanes)
        return operands


def series_sums(
    parts: Iterator[tuple[Operands, Operands]],
    lengths: IntArray,
    queries: FloatArray,
    keys: FloatArray,
) -> FloatArray:
    """The matrix over the queries of x and y, from their cosines and those of their keys."""
    sums, done = np.zeros(queries.shape), 0
    for x, y in parts:
        for run in range(len(y.starts) - 1):
            checkpoint()
            _sum_series(x, y, run, done, lengths, queries, keys, sums)
        done += x.length
    return sums


def _padded(counts: IntArray) -> IntArray:
    return -(-counts // LANES) * LANES


@jit
def _arrange(
    out: Operands, bounds: IntArray, weights: FloatArray, terms: FloatArray, in_lanes: bool
) -> None:
    for run in range(len(out.starts) - 1):
        first, n_keys = out.runs.queries[run], out.runs.keys[run + 1] - out.runs.keys[run]
        matrices = out.values[out.starts[run] : out.starts[run + 1]].reshape(out.length, -1)
        by_query, by_key = (1, matrices.shape[1] // n_keys) if in_lanes else (n_keys, 1)
        for degree in range(out.length):
            for query in range(first, out.runs.queries[run + 1]):
                at = (query - first) * by_query
                for pair in range(np.uint64(bounds[query]), np.uint64(bounds[query + 1])):
                    value = weights[pair] * terms[degree, pair]
                    matrices[degree, np.uint64(at)] = value if abs(value) > _FLOOR else 0.0
                    at += by_key


@jit
def _sum_series(
    x: Operands,
    y: Operands,
    run: int,
    done: int,
    lengths: IntArray,
    queries: FloatArray,
    keys: FloatArray,
    out: FloatArray,
) -> None:
    """Add the terms from degree `done` on to the columns of one run of y."""
    left, right = y.runs.queries[run], y.runs.queries[run + 1]
    own_keys = slice(y.runs.keys[run], y.runs.keys[run + 1])
    n_columns = own_keys.stop - own_keys.start
    columns = y.values[y.starts[run] : y.starts[run + 1]].reshape(y.length, n_columns, -1)
    for i in range(len(x.starts) - 1):
        if lengths[i, run] <= done:
            continue
        top, bottom = x.runs.queries[i], x.runs.queries[i + 1]
        rows = x.values[x.starts[i] : x.starts[i + 1]].reshape(x.length, bottom - top, -1)
        t = _flat(keys[x.runs.keys[i] : x.runs.keys[i + 1], own_keys], 0)
        s = _flat(queries[top:bottom, left:right], columns.shape[2])
        powers, sums = _power(t, done + 1), padded_zeros(out, bottom - top, right - left)
        key_powers = powers[: rows.shape[2] * n_columns].reshape(-1, n_columns)
        halfway, whole = padded_zeros(out, rows.shape[2], right - left), np.empty_like(sums)
        query_powers = _power(s, done)
        for degree in range(min(x.length, lengths[i, run] - done)):
            multiply(key_powers, columns[degree], halfway)
            multiply(rows[degree], halfway, whole)
            for at in range(0, len(s), LANES):
                power = load(query_powers, at)
                store(sums, 0, at, fma(load(whole, 0, at), power, load(sums, 0, at)))
                store(query_powers, at, fma(power, load(s, at), _FLOOR))
            _raise(powers, t)
        for row in range(bottom - top):
            for column in range(right - left):
                out[top + row, np.uint64(left + column)] += sums[row, column]


@jit
def _flat(matrix: FloatArray, least_width: int) -> FloatArray:
    """A copy with its rows end to end, padded to whole vectors."""
    width = max(matrix.shape[1], least_width)
    flat = np.zeros(-(-len(matrix) * width // LANES) * LANES)
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            flat[np.uint64(row * width + column)] = matrix[row, column]
    return flat


@jit
def _power(base: FloatArray, exponent: int) -> FloatArray:
    powers = base.copy() if exponent else np.ones(len(base))
    for bit in range(int(np.log2(max(exponent, 1))) - 1, -1, -1):
        _raise(powers, powers)
        if exponent >> bit & 1:
            _raise(powers, base)
    return powers


@inlined
def _raise(powers: FloatArray, base: FloatArray) -> float:
    """Multiply `powers` by `base`, and return their sum."""
    sums = filled(load(base, 0), 0.0)
    for at in range(0, len(powers), LANES):
        raised = fma(load(powers, at), load(base, at), _FLOOR)
        store(powers, at, raised)
        sums = sums + raised
    return float(total(sums))
