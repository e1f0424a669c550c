"""Many queries on the same keys, as matrix products: the third power of the length, not the fourth.

If a term is t times the sum of a_l a'_l (s t)^l, for query cosine s and key cosine t, then the
matrix over two sequences' queries is the sum over l of

    S^l * (A_l T^(l + 1) A'_l^T)

with powers entry by entry. A_l has a row for each query, with the weighted a_l of its pairs.
"""

from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.parts import offsets_of
from rfkernels._kernels.attention.geometry import AllPairs
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import multiply, padded_zeros
from rfkernels._simd.vectors import LANES, fma, load, store

_FLOOR = 1e-70  # Of a power or a coefficient, so that a product of four is not denormal.


class Runs(NamedTuple):
    """Consecutive queries, cut into runs that attend to one sequence."""

    queries: IntArray  # (runs + 1,): bounds.
    keys: IntArray  # (runs + 1,): bounds in `rows`, of all that a run's queries see.
    rows: IntArray  # Of the batch's keys.

    @classmethod
    def of(cls, geometry: AllPairs, queries: slice) -> Self:
        starts, counts = geometry.starts[queries], np.diff(geometry.bounds)[queries]
        bounds = np.flatnonzero(np.diff(starts, prepend=-1, append=-1))
        keys = offsets_of(np.maximum.reduceat(counts, bounds[:-1]))
        rows = np.arange(keys[-1]) + np.repeat(starts[bounds[:-1]] - keys[:-1], np.diff(keys))
        return cls(bounds, keys, rows)

    def cost_against(self, lanes: "Runs") -> float:
        """Multiply-adds for one term of the series. The queries of `lanes` fill vectors."""
        widths, own = _padded(np.diff(lanes.queries)), np.diff(self.queries) @ np.diff(self.keys)
        powers = 4 * (
            self.keys[-1] * _padded(np.diff(lanes.keys)).sum() + self.queries[-1] * widths.sum()
        )
        calls = 2000 * (len(self.keys) - 1) * len(widths)
        return float(
            self.keys[-1] * (np.diff(lanes.keys) @ widths) + own * widths.sum() + powers + calls
        )


def beyond_reach(
    x: Runs, y: Runs, queries: FloatArray, keys: FloatArray, reach: float
) -> BoolArray:
    """Which pairs of queries may have a |rho| above `reach`, given all the cosines."""
    tops = np.maximum.reduceat(np.maximum.reduceat(np.abs(keys), x.keys[:-1]), y.keys[:-1], axis=1)
    tops = tops.repeat(np.diff(x.queries), axis=0).repeat(np.diff(y.queries), axis=1)
    return np.asarray(np.abs(queries) * tops > reach)


class Operands(NamedTuple):
    """The A_l of some runs, end to end."""

    runs: Runs
    length: int  # Of the series.
    values: FloatArray  # Each run's (terms, queries, keys); in lanes (terms, keys, padded queries).
    starts: IntArray

    @classmethod
    def of(
        cls, runs: Runs, bounds: IntArray, weights: FloatArray, terms: FloatArray, in_lanes: bool
    ) -> Self:
        """Arrange the weighted coefficients. Query q has the pairs bounds[q]:bounds[q + 1]."""
        n_queries = _padded(np.diff(runs.queries)) if in_lanes else np.diff(runs.queries)
        starts = offsets_of(terms.shape[1] * n_queries * np.diff(runs.keys))
        values = padded_zeros(weights, 1, starts[-1])[0]
        operands = cls(runs, terms.shape[1], values, starts)
        _arrange(operands, bounds, weights, terms, in_lanes)
        return operands


def series_sums(x: Operands, y: Operands, queries: FloatArray, keys: FloatArray) -> FloatArray:
    """The matrix over the queries of x and y, from their cosines and those of their keys."""
    sums = np.empty(queries.shape)
    for run in range(len(y.starts) - 1):
        checkpoint()
        _sum_series(x, y, run, queries, keys, sums)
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
        for query in range(first, out.runs.queries[run + 1]):
            for degree in range(out.length):
                at = (query - first) * by_query
                for pair in range(np.uint64(bounds[query]), np.uint64(bounds[query + 1])):
                    value = weights[pair] * terms[pair, degree]
                    matrices[degree, np.uint64(at)] = value if abs(value) > _FLOOR else 0.0
                    at += by_key


@jit
def _sum_series(
    x: Operands, y: Operands, run: int, queries: FloatArray, keys: FloatArray, out: FloatArray
) -> None:
    """Fill the columns of one run of y."""
    left, right = y.runs.queries[run], y.runs.queries[run + 1]
    own_keys = slice(y.runs.keys[run], y.runs.keys[run + 1])
    n_columns = own_keys.stop - own_keys.start
    columns = y.values[y.starts[run] : y.starts[run + 1]].reshape(y.length, n_columns, -1)
    for i in range(len(x.starts) - 1):
        top, bottom = x.runs.queries[i], x.runs.queries[i + 1]
        rows = x.values[x.starts[i] : x.starts[i + 1]].reshape(x.length, bottom - top, -1)
        t = _flat(keys[x.runs.keys[i] : x.runs.keys[i + 1], own_keys], n_columns)
        s = _flat(queries[top:bottom, left:right], columns.shape[2])
        powers, sums = t.copy(), padded_zeros(out, bottom - top, right - left)
        key_powers = powers[: rows.shape[2] * n_columns].reshape(-1, n_columns)
        halfway, whole = padded_zeros(out, rows.shape[2], right - left), np.empty_like(sums)
        query_powers = np.ones(len(s))
        for degree in range(x.length):
            multiply(key_powers, columns[degree], halfway)
            multiply(rows[degree], halfway, whole)
            for at in range(0, len(s), LANES):
                store(
                    sums, 0, at, fma(load(whole, 0, at), load(query_powers, at), load(sums, 0, at))
                )
            _raise(powers, t)
            _raise(query_powers, s)
        for row in range(bottom - top):
            for column in range(right - left):
                out[top + row, left + column] = sums[row, column]


@jit
def _flat(matrix: FloatArray, width: int) -> FloatArray:
    """A copy with rows of this `width`, end to end and padded to whole vectors."""
    flat = np.zeros(-(-len(matrix) * width // LANES) * LANES)
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            flat[row * width + column] = matrix[row, column]
    return flat


@inlined
def _raise(powers: FloatArray, base: FloatArray) -> None:
    for at in range(0, len(powers), LANES):
        store(powers, at, fma(load(powers, at), load(base, at), _FLOOR))
