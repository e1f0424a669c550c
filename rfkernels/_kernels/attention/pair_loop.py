"""The loop that every exact attention kernel shares: a sum over pairs of (query, key) pairs.

The pairs of `x` are rows and the pairs of `y` are columns. Columns lie side by side in vector
lanes whichever sequence they belong to, so lanes stay full for short and ragged sequences alike.
A kernel supplies only its `strip_sum`, the sum down some rows of one vector of columns.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, IntArray, RealArray
from rfkernels._kernels.attention.geometry import Pairs
from rfkernels._simd.functions import group_of
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import (
    BLAS_DEPTH,
    dot_products,
    multiply,
    padded_transpose,
    padded_zeros,
)
from rfkernels._simd.vectors import Vector, lanes, load, store

# A longer sum in float32 would lose accuracy; sums of these sums are float64.
_LONGEST_STRIP = 64
SPARE_VECTORS = 32


class Factors(NamedTuple):
    """What one output makes of `Pairs`."""

    roots: FloatArray  # (queries,): the full weight of a pair is roots[query]**2 * weights[pair].
    weights: RealArray  # (pairs,), at most 1.
    table: RealArray  # (pairs, any): what else the kernel needs to know of each pair.


class Cosines(NamedTuple):
    """All the dot products of a panel, taken outside the loops."""

    queries: RealArray
    keys: RealArray

    @classmethod
    def between(cls, x: Pairs, y: Pairs) -> Self:
        return cls(dot_products(x.queries, y.queries), dot_products(x.keys, y.keys))


class Strip(NamedTuple):
    """Some rows that share a query, against the vector of columns that starts at `column`."""

    key_cosines: RealArray  # (rows, columns)
    weights: RealArray  # (rows,)
    row_table: RealArray  # (rows, any)
    column_table: RealArray  # (any, columns)
    column: int
    spare: RealArray  # (SPARE_VECTORS, lanes), for the kernel's own use.


class _Columns(NamedTuple):
    """Some pairs laid out along the last axis, and padded with zeros to whole vectors."""

    queries: RealArray  # (d + 1, queries)
    keys: RealArray  # (d + 1, columns)
    weights: RealArray  # (columns,)
    table: RealArray  # (any, columns)
    query_of: NDArray[np.uint32]  # (columns,)
    bounds: NDArray[np.uint32]  # (queries + 1,)
    owners: IntArray  # (queries,)
    roots: FloatArray  # (queries,)


PairLoop = Callable[[Pairs, Factors, Pairs, Factors, Cosines | None, FloatArray], None]


def pair_loop(strip_sum: Callable[[Strip, Vector], Vector]) -> PairLoop:
    """Make the loop that adds the weighted terms of a panel to their owners' entries in `out`.

    ``strip_sum(strip, query_cosines)`` returns the sum over rows of weight times term.
    """
    inlined(strip_sum)

    def loop(
        x: Pairs,
        x_factors: Factors,
        y: Pairs,
        y_factors: Factors,
        shared: Cosines | None,
        out: FloatArray,
    ) -> None:
        # The cosines in hand are to stay in cache, unless BLAS wants more at once. An odd number
        # of vectors keeps their rows from competing for the same cache sets.
        height, vectors = (256, 33) if x.keys.shape[1] > BLAS_DEPTH else (64, 15)
        step = lanes(y.keys)
        spare = padded_zeros(y.keys, SPARE_VECTORS, step)
        workspace = padded_zeros(y.keys, 1, height * min(vectors * step, len(y.keys) + step))[0]
        for left in range(0, len(y.keys), vectors * step):
            columns = _lay_out(y, y_factors, left, min(left + vectors * step, len(y.keys)))
            width = len(columns.weights)
            key_cosines = workspace[: height * width].reshape(height, width)
            query_cosines = padded_zeros(y.keys, height, len(columns.owners))
            scratch = padded_zeros(y.keys, 1, width)[0]
            for top in range(0, len(x.keys), height):
                bottom = min(top + height, len(x.keys))
                first, end = group_of(x.bounds, top), group_of(x.bounds, bottom - 1) + 1
                if shared is None:
                    multiply(x.keys[top:bottom], columns.keys, key_cosines)
                    multiply(x.queries[first:end], columns.queries, query_cosines)
                else:
                    _copy(shared.keys[top:bottom], left, key_cosines)
                    _copy(shared.queries[first:end], group_of(y.bounds, left), query_cosines)
                query, start = first, top
                while start < bottom:
                    stop = min(x.bounds[query + 1], bottom, start + _LONGEST_STRIP)
                    _spread(query_cosines, query - first, columns.query_of, scratch)
                    cosines = key_cosines[start - top : stop - top]
                    weights, table = x_factors.weights[start:stop], x_factors.table[start:stop]
                    for column in range(0, width, step):
                        strip = Strip(cosines, weights, table, columns.table, column, spare)
                        sums = strip_sum(strip, load(scratch, column))
                        store(scratch, column, sums * load(columns.weights, column))
                    _collect(scratch, columns, x_factors.roots[query], out, x.owners[query])
                    query += stop == x.bounds[query + 1]
                    start = stop

    return jit(loop, named_after=strip_sum)


@jit
def _lay_out(pairs: Pairs, factors: Factors, start: int, stop: int) -> _Columns:
    first, end = group_of(pairs.bounds, start), group_of(pairs.bounds, stop - 1) + 1
    weights = padded_zeros(pairs.keys, 1, stop - start)[0]
    # Unsigned indices spare the inner loops Numba's test for negative ones.
    query_of, bounds = np.zeros(len(weights), np.uint32), np.zeros(end - first + 1, np.uint32)
    for query in range(end - first):
        bounds[query + 1] = min(pairs.bounds[first + query + 1], stop) - start
        for column in range(bounds[query], bounds[query + 1]):
            query_of[column], weights[column] = query, factors.weights[start + column]
    return _Columns(
        padded_transpose(pairs.queries[first:end]),
        padded_transpose(pairs.keys[start:stop]),
        weights,
        padded_transpose(factors.table[start:stop]),
        query_of,
        bounds,
        pairs.owners[first:end],
        factors.roots[first:end],
    )


@inlined
def _copy(rows: RealArray, left: int, out: RealArray) -> None:
    for row in range(len(rows)):
        source = rows[row, left:]
        for column in range(min(len(source), out.shape[1])):
            out[row, column] = source[column]


@inlined
def _spread(by_query: RealArray, row: int, query_of: NDArray[np.uint32], out: RealArray) -> None:
    for column in range(len(query_of)):
        out[column] = by_query[row, query_of[column]]


@inlined
def _collect(
    sums: RealArray, columns: _Columns, row_root: float, out: FloatArray, row: int
) -> None:
    for query in range(len(columns.owners)):
        total = 0.0
        for column in range(columns.bounds[query], columns.bounds[query + 1]):
            total += sums[column]
        # Two half-size factors stay in range even if one sequence's whole scale would not.
        root = row_root * columns.roots[query]
        out[row, np.uint64(columns.owners[query])] += total * root * root
