"""The loop that every exact attention kernel shares: a sum over pairs of (query, key) pairs.

The pairs of `x` are rows and the pairs of `y` are columns. Columns lie side by side in vector
lanes whichever sequence they belong to, so lanes stay full for short and ragged sequences alike.
A kernel supplies only its `strip_sum`, the sum down some rows of one vector of columns.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, FloatType, IntArray, RealArray
from rfkernels._kernels.attention.geometry import Pairs
from rfkernels._simd.functions import group_of
from rfkernels._simd.jit import address_of, callee, inlined, jit
from rfkernels._simd.lookups import Tabulated, combine_rows, dot_products, expand_columns, tabulate
from rfkernels._simd.products import BLAS_DEPTH, multiply_address, padded_zeros
from rfkernels._simd.vectors import LANES, Vector, call, lanes, load, span, store

# A longer sum in float32 would lose accuracy; sums of these sums are float64.
_LONGEST_STRIP = 64
SPARE_VECTORS = 32
_UNSIGNED = np.zeros(0, np.uint32)  # Such indices spare the loops Numba's test for negative ones.


class Factors(NamedTuple):
    """The weights and tabulated values of `Pairs`, for one output."""

    roots: FloatArray  # (queries,): the full weight of a pair is roots[query]**2 * weights[pair].
    weights: RealArray  # (pairs,), at most 1.
    table: RealArray  # (pairs, any): what else the kernel needs to know of each pair.


class Cosines(NamedTuple):
    """All the dot products of a panel, taken outside the loops."""

    queries: RealArray
    keys: RealArray

    @classmethod
    def between(cls, x: Pairs, y: Pairs, dtype: FloatType) -> Self:
        both = (x.queries, y.queries), (x.keys, y.keys)
        return cls(*(dot_products(a, b, np.empty((len(a), len(b)), dtype)) for a, b in both))


class Strip(NamedTuple):
    """Some rows that share a query, against the vector of columns that starts at `column`."""

    key_cosines: RealArray  # (rows, columns)
    weights: RealArray  # (rows,)
    row_table: RealArray  # (rows, any)
    column_table: RealArray  # (any, columns)
    column: int
    spare: RealArray  # (SPARE_VECTORS, lanes), for the kernel's own use.


class _Columns(NamedTuple):
    """Some pairs laid out along the last axis and padded to whole vectors, with a workspace."""

    queries: RealArray  # (d + 1, queries)
    keys: RealArray  # (d + 1, columns)
    table: RealArray  # (any, columns)
    query_of: NDArray[Any]  # (columns,)
    bounds: NDArray[Any]  # (queries + 1,)
    owners: IntArray  # (queries,)
    roots: FloatArray  # (queries,)
    query_cosines: RealArray  # (rows, queries)
    key_cosines: RealArray  # (rows, columns)
    sums: RealArray  # (2, columns): query cosines, then the sums in their place; and the weights.
    spare: RealArray


PairLoop = Callable[[Pairs, Factors, Pairs, Factors, Cosines | None, FloatArray], None]


def pair_loop(strip_sum: Callable[[Strip, Vector], Vector]) -> PairLoop:
    """Make the loop that adds the weighted terms of a panel to their owners' entries in `out`.

    ``strip_sum(strip, query_cosines)`` returns the sum over rows of weight times term. The loop
    needs contiguous tokens, weights and tables, all of one precision.
    """

    def sum_strips(
        cosines: RealArray,
        weights: RealArray,
        row_table: RealArray,
        column_table: RealArray,
        spare: RealArray,
        sums: RealArray,
    ) -> None:
        for column in range(0, sums.shape[1], lanes(sums)):
            strip = Strip(cosines, weights, row_table, column_table, column, spare)
            store(sums, 0, column, strip_sum(strip, load(sums, 0, column)) * load(sums, 1, column))

    compiled = callee(sum_strips, named_after=inlined(strip_sum))

    @wraps(strip_sum)
    def loop(
        x: Pairs, own: Factors, y: Pairs, theirs: Factors, shared: Cosines | None, out: FloatArray
    ) -> None:
        dtype, tabulated = own.weights.dtype, None
        if x.is_looked_up or y.is_looked_up:
            if shared is None and dtype == np.float64 and (tabulated := tabulate(x.keys, y.keys)):
                shared = Cosines(dot_products(x.queries, y.queries), np.empty((0, 0)))
            shared = shared or Cosines.between(x, y, dtype)
            x, y = x.without_tokens(dtype), y.without_tokens(dtype)
        multiply = multiply_address(dtype, x.keys.shape[1])
        strips = address_of(compiled, dtype, 2, 1, 2, 2, 2, 2)
        _add_panel(multiply, strips, x, own, y, theirs, shared, tabulated, out)

    return loop


@jit
def _add_panel(
    multiply: int,
    sum_strips: int,
    x: Pairs,
    x_factors: Factors,
    y: Pairs,
    y_factors: Factors,
    shared: Cosines | None,
    tabulated: Tabulated | None,  # In place of the shared cosines of the keys.
    out: FloatArray,
) -> None:
    # The cosines in hand are to stay in cache, unless BLAS wants more at once. An odd number
    # of vectors keeps their rows from competing for the same cache sets.
    like, (n_rows, depth) = x.keys, x.keys.shape
    height, vectors = (256, 33) if depth > BLAS_DEPTH else (64, 15)
    for left in range(0, len(y.keys), vectors * lanes(like)):
        width = min(vectors * lanes(like), len(y.keys) - left)
        first, end = group_of(y.bounds, left), group_of(y.bounds, left + width - 1) + 1
        columns = _Columns(
            padded_zeros(like, depth, end - first),
            padded_zeros(like, depth, width),
            padded_zeros(like, y_factors.table.shape[1], width),
            padded_zeros(_UNSIGNED, 1, width)[0],
            padded_zeros(_UNSIGNED, 1, end - first + 1)[0],
            span(y.owners, first, end),
            span(y_factors.roots, first, end),
            padded_zeros(like, min(height, len(x.queries)), end - first),
            padded_zeros(like, min(height, n_rows), width),
            padded_zeros(like, 2, width),
            padded_zeros(like, SPARE_VECTORS, 1),
        )
        _lay_out(y, y_factors, first, left, width, columns)
        if tabulated is not None:
            distinct = padded_zeros(like, tabulated.table.shape[1], width)
            spare = padded_zeros(like, LANES, len(distinct))
            expand_columns(tabulated, left, width, spare, distinct)
        for top in range(0, n_rows, height):
            bottom = min(top + height, n_rows)
            start, stop = group_of(x.bounds, top), group_of(x.bounds, bottom - 1) + 1
            if shared is None:
                call(multiply, span(x.keys, top, bottom), columns.keys, columns.key_cosines)
                call(multiply, span(x.queries, start, stop), columns.queries, columns.query_cosines)
            else:
                _copy(shared.keys[top:bottom], left, columns.key_cosines)
                _copy(shared.queries[start:stop], first, columns.query_cosines)
            if tabulated is not None:
                combine_rows(tabulated.x, top, bottom, distinct, columns.key_cosines)
            _add_rows(sum_strips, x, x_factors, top, bottom, columns, out)


@inlined
def _lay_out(y: Pairs, factors: Factors, first: int, left: int, width: int, out: _Columns) -> None:
    """Fill `out` with `width` pairs from `left` on, which belongs to the query `first`."""
    _transpose(y.queries, first, len(out.owners), out.queries)
    _transpose(y.keys, left, width, out.keys)
    _transpose(factors.table, left, width, out.table)
    query_of, bounds, sums = out.query_of, out.bounds, out.sums
    for query in range(len(out.owners)):
        bounds[query + 1] = min(y.bounds[first + query + 1] - left, width)
        for column in range(bounds[query], bounds[query + 1]):
            query_of[column], sums[1, column] = query, factors.weights[left + column]


@inlined
def _add_rows(
    sum_strips: int,
    x: Pairs,
    factors: Factors,
    top: int,
    bottom: int,
    y: _Columns,
    out: FloatArray,
) -> None:
    """Add the terms of the pairs top:bottom, whose cosines are in `y`, a strip at a time."""
    query_of, bounds, sums = y.query_of, y.bounds, y.sums
    first = group_of(x.bounds, top)
    query, start = first, top
    while start < bottom:
        stop = min(x.bounds[query + 1], min(bottom, start + _LONGEST_STRIP))
        by_query, entries = y.query_cosines[query - first], out[x.owners[query]]
        for column in range(sums.shape[1]):
            sums[0, column] = by_query[query_of[column]]
        cosines = span(y.key_cosines, start - top, stop - top)
        weights, table = span(factors.weights, start, stop), span(factors.table, start, stop)
        call(sum_strips, cosines, weights, table, y.table, y.spare, sums)
        row_root = factors.roots[query]
        for other in range(len(y.owners)):
            total = 0.0
            for column in range(bounds[other], bounds[other + 1]):
                total += sums[0, column]
            # Two half-size factors stay in range even if one sequence's whole scale would not.
            root = row_root * y.roots[other]
            entries[np.uint64(y.owners[other])] += total * root * root
        query += stop == x.bounds[query + 1]
        start = stop


@inlined
def _transpose(matrix: RealArray, start: int, count: int, out: RealArray) -> None:
    for row in range(count):
        for column in range(matrix.shape[1]):
            out[column, row] = matrix[start + row, column]


@inlined
def _copy(rows: RealArray, left: int, out: RealArray) -> None:
    for row in range(len(rows)):
        source = rows[row, left:]
        for column in range(min(len(source), out.shape[1])):
            out[row, column] = source[column]
