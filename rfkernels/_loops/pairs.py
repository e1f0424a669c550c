"""The loop that every attention kernel shares: a sum over pairs of (query, key) pairs.

The pairs of `x` are rows and the pairs of `y` are columns. Columns lie side by side in vector
lanes whichever sequence they belong to, so lanes stay full for short and ragged sequences alike.
A kernel supplies only its `strip_sum`, the sum down some rows of one vector of columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rfkernels._checks import FloatArray, IntArray
from rfkernels._loops.jit import inlined, jit
from rfkernels._loops.products import BLAS_DEPTH, Array, multiply, padded_transpose, padded_zeros
from rfkernels._loops.vectors import Vector, lanes, load, store

# A longer sum in float32 would lose accuracy; sums of these sums are float64.
_LONGEST_STRIP = 64
SPARE_VECTORS = 32


class Pairs(NamedTuple):
    """(query, key) pairs, in runs that share a query."""

    queries: Array  # (runs, d + 1), unit length or zero.
    bounds: IntArray  # (runs + 1,): run g holds the pairs bounds[g]:bounds[g + 1].
    owners: IntArray  # (runs,): the sequence that each run belongs to.
    roots: FloatArray  # (runs,): a pair's full weight is roots[g]**2 * weights[p].
    keys: Array  # (pairs, d + 1), unit length or zero.
    weights: Array  # (pairs,), at most 1.
    table: Array  # (pairs, any): what else the kernel needs to know of each pair.


class Strip(NamedTuple):
    """Some rows that share a query, against the vector of columns that starts at `column`."""

    key_cosines: Array  # (rows, columns)
    weights: Array  # (rows,)
    row_table: Array  # (rows, any)
    column_table: Array  # (any, columns)
    column: int
    spare: Array  # (SPARE_VECTORS, lanes), for the kernel's own use.


class _Sheet(NamedTuple):
    """Some pairs laid out as columns, and padded with zeros to whole vectors."""

    queries: Array  # (d + 1, runs)
    keys: Array  # (d + 1, columns)
    weights: Array  # (columns,)
    table: Array  # (any, columns)
    runs: Array  # (columns,): the run of each column.
    bounds: Array  # (runs + 1,)
    owners: Array  # (runs,)
    roots: FloatArray  # (runs,)


PairLoop = Callable[[Pairs, Pairs, FloatArray], None]


def pair_loop(strip_sum: Callable[[Strip, Vector], Vector]) -> PairLoop:
    """Make ``loop(x, y, out)``, which adds the weighted terms of x and y to their owners' entries.

    ``strip_sum(strip, query_cosines)`` returns the sum over rows of weight times term.
    """
    inlined(strip_sum)

    def loop(x: Pairs, y: Pairs, out: FloatArray) -> None:
        # A patch of cosines is to stay in cache, unless BLAS wants a larger one. An odd number
        # of vectors keeps its rows from competing for the same cache sets.
        height, vectors = (256, 33) if x.keys.shape[1] > BLAS_DEPTH else (64, 15)
        step = lanes(y.keys)
        spare = padded_zeros(y.keys, SPARE_VECTORS, step)
        for left in range(0, len(y.keys), vectors * step):
            sheet = _lay_out(y, left, min(left + vectors * step, len(y.keys)))
            width = len(sheet.weights)
            key_cosines = padded_zeros(y.keys, height, width)
            query_cosines = padded_zeros(y.keys, height, len(sheet.owners))
            scratch = padded_zeros(y.keys, 1, width)[0]
            for top in range(0, len(x.keys), height):
                bottom = min(top + height, len(x.keys))
                first_run, last_run = _run_of(x.bounds, top), _run_of(x.bounds, bottom - 1)
                multiply(x.keys[top:bottom], sheet.keys, key_cosines)
                multiply(x.queries[first_run : last_run + 1], sheet.queries, query_cosines)
                run, start = first_run, top
                while start < bottom:
                    stop = min(x.bounds[run + 1], bottom, start + _LONGEST_STRIP)
                    _spread(query_cosines, run - first_run, sheet.runs, scratch)
                    cosines = key_cosines[start - top : stop - top]
                    weights, table = x.weights[start:stop], x.table[start:stop]
                    for column in range(0, width, step):
                        strip = Strip(cosines, weights, table, sheet.table, column, spare)
                        sums = strip_sum(strip, load(scratch, column))
                        store(scratch, column, sums * load(sheet.weights, column))
                    _collect(scratch, sheet, x.roots[run], out, x.owners[run])
                    run += stop == x.bounds[run + 1]
                    start = stop

    # Numba's cache tells closures apart by name.
    loop.__qualname__ = strip_sum.__name__
    return jit(loop)


@jit
def _lay_out(pairs: Pairs, start: int, stop: int) -> _Sheet:
    first, end = _run_of(pairs.bounds, start), _run_of(pairs.bounds, stop - 1) + 1
    weights = padded_zeros(pairs.keys, 1, stop - start)[0]
    # Unsigned indices spare the inner loops Numba's test for negative ones.
    runs, bounds = np.zeros(len(weights), np.uint32), np.zeros(end - first + 1, np.uint32)
    for run in range(end - first):
        bounds[run + 1] = min(pairs.bounds[first + run + 1], stop) - start
        for column in range(bounds[run], bounds[run + 1]):
            runs[column], weights[column] = run, pairs.weights[start + column]
    return _Sheet(
        padded_transpose(pairs.queries[first:end]),
        padded_transpose(pairs.keys[start:stop]),
        weights,
        padded_transpose(pairs.table[start:stop]),
        runs,
        bounds,
        pairs.owners[first:end],
        pairs.roots[first:end],
    )


@inlined
def _run_of(bounds: IntArray, pair: int) -> int:
    low, high = 0, len(bounds) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if bounds[middle] <= pair else (low, middle)
    return low


@inlined
def _spread(by_run: Array, row: int, runs: Array, by_column: Array) -> None:
    for column in range(len(runs)):
        by_column[column] = by_run[row, runs[column]]


@inlined
def _collect(sums: Array, sheet: _Sheet, row_root: float, out: FloatArray, row: int) -> None:
    for run in range(len(sheet.owners)):
        total = 0.0
        for column in range(sheet.bounds[run], sheet.bounds[run + 1]):
            total += sums[column]
        # Two half-size factors stay in range even if one sequence's whole scale would not.
        root = row_root * sheet.roots[run]
        out[row, np.uint64(sheet.owners[run])] += total * root * root
