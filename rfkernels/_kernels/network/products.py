"""Products of token matrices with the attention weights of their rows and columns.

Functions marked `either` only call compiled ones. On long sequences they run as plain Python,
which lets Ctrl-C in between the calls.
"""

from typing import NamedTuple

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._kernels.sampling.layer import MULTIPLY_ADDS_BETWEEN_CHECKPOINTS
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.jit import compiled_as, either, jit
from rfkernels._simd.products import BLAS_DEPTH, multiply, two_rows
from rfkernels._simd.vectors import LANES, filled, fma, load, store

LONGEST_COMPILED = 2**33  # Multiply-adds in one call, or about a third of a second.


class MeanWeights(NamedTuple):
    """The attention weights of one sequence, and of a stack."""

    rows: FloatArray  # W
    columns: FloatArray  # W', as `Columns` lays it out.
    is_split: bool
    causal: bool
    room: FloatArray  # For one vector of each row.


@compiled_as(either(lambda: None))
def allow_interrupt() -> None:
    checkpoint()


@either
def over_rows(by: MeanWeights, matrix: FloatArray, out: FloatArray) -> None:
    """Write W M."""
    _over_some_rows(by, matrix, 0, len(matrix), out)


@either
def _over_some_rows(
    by: MeanWeights, matrix: FloatArray, top: int, end: int, out: FloatArray
) -> None:
    if len(matrix) > BLAS_DEPTH:
        _long_product(by.rows[top:end], matrix, out[top:end])
    else:
        seen = top + 1 if by.causal else len(matrix)
        _short_product(by.rows[top:end], matrix, seen, by.room, out[top:end])


@either
def write_diagonal(
    by: MeanWeights,
    matrix: FloatArray,
    positions: IntArray,
    difference: int,
    spare: FloatArray,
    out: FloatArray,
) -> None:
    """Write W M W'^T, but only where the row is the slot's position plus `difference`."""
    allow_interrupt()
    end = min(positions.max() + difference + 1, len(matrix))
    _over_some_rows(by, matrix, max(difference, 0), end, spare)
    _write_dots(by, spare, positions, difference, out)


@either
def over_columns(by: MeanWeights, matrix: FloatArray, out: FloatArray) -> None:
    """Write M W'^T."""
    allow_interrupt()
    if by.is_split:
        _long_product(matrix, by.columns, out)
    else:
        _product_by_lanes(matrix, by.columns, by.causal, out)


@compiled_as(multiply)
def _long_product(left: FloatArray, right: FloatArray, out: FloatArray) -> None:
    for rows in row_parts(len(left), right.size, MULTIPLY_ADDS_BETWEEN_CHECKPOINTS):
        checkpoint()
        multiply(left[rows], right, out[rows])


@jit
def _short_product(
    left: FloatArray, right: FloatArray, seen: int, room: FloatArray, out: FloatArray
) -> None:
    """Write left @ right. Row i of `left` is zero from the column `seen` + i on."""
    for column in range(0, right.shape[1], LANES):
        for row in range(len(right)):  # In place, a column's vectors would evict each other.
            store(room, row, 0, load(right, row, column))
        for top in range(0, len(left), 2):
            bottom = min(top + 1, len(left) - 1)
            depth = min(seen + bottom, len(right))
            upper, lower = two_rows(left, top, bottom, depth, room, 0, LANES)
            store(out, top, column, upper)
            store(out, bottom, column, lower)


@jit
def _product_by_lanes(
    matrix: FloatArray, stacked: FloatArray, is_lower: bool, out: FloatArray
) -> None:
    """Write M W'^T, where each lane has a W' of its own."""
    for top in range(0, len(matrix), 3):  # Three rows share their loads. The last may come again.
        middle, bottom = min(top + 1, len(matrix) - 1), min(top + 2, len(matrix) - 1)
        for query in range(len(stacked)):
            a = b = c = filled(matrix, 0.0)
            for key in range(0, (query + 1) * LANES if is_lower else matrix.shape[1], LANES):
                weights = load(stacked, query, key)
                a = fma(load(matrix, top, key), weights, a)
                b = fma(load(matrix, middle, key), weights, b)
                c = fma(load(matrix, bottom, key), weights, c)
            store(out, top, query * LANES, a)
            store(out, middle, query * LANES, b)
            store(out, bottom, query * LANES, c)


@jit
def _write_dots(
    by: MeanWeights, matrix: FloatArray, positions: IntArray, difference: int, out: FloatArray
) -> None:
    for slot in range(0, len(positions), 1 if by.is_split else LANES):
        # An unsplit stack's first lane holds its longest sequence, and so is never padding.
        row = positions[slot] + difference
        if not 0 <= row < len(matrix):
            continue
        if by.is_split:
            dot = 0.0
            for key in range(len(positions)):
                dot += matrix[row, key] * by.columns[key, slot]
            out[row, slot] = dot
        else:
            dots = filled(matrix, 0.0)
            for key in range(0, len(positions), LANES):
                dots = fma(load(matrix, row, key), load(by.columns, slot // LANES, key), dots)
            store(out, row, slot, dots)
