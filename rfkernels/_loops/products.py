"""Small matrix products, whose inner dimension is too short for BLAS to pay off."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rfkernels._loops.jit import inlined, jit
from rfkernels._loops.vectors import VECTOR_BYTES, filled, fma, lanes, load, store

Array: TypeAlias = NDArray[Any]

# Up to this inner dimension a vector of columns stays in the first-level cache, with no packing.
BLAS_DEPTH = 160


@jit
def padded_zeros(like: Array, rows: int, columns: int) -> Array:
    """A zero matrix of the type of `like`, aligned, with its rows padded to whole vectors."""
    step = lanes(like)
    width = -(-columns // step) * step
    flat = np.zeros(rows * width + step, like.dtype)
    skip = -np.int64(flat.ctypes.data) % VECTOR_BYTES // flat.itemsize
    return flat[skip : skip + rows * width].reshape(rows, width)


@jit
def padded_transpose(matrix: Array) -> Array:
    transposed = padded_zeros(matrix, matrix.shape[1], len(matrix))
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            transposed[column, row] = matrix[row, column]
    return transposed


@jit
def multiply(left: Array, right: Array, out: Array) -> None:
    """Write left @ right into the first rows of `out`. `right` and `out` are padded alike."""
    if left.shape[1] > BLAS_DEPTH:
        np.dot(left, right, out[: len(left)])
    else:
        _multiply_in_registers(left, right, out)


@inlined
def _multiply_in_registers(left: Array, right: Array, out: Array) -> None:
    for column in range(0, right.shape[1], lanes(right)):
        for top in range(0, len(left), 2):
            bottom = min(top + 1, len(left) - 1)  # An odd last row is done twice.
            upper = lower = filled(right, 0.0)
            for k in range(left.shape[1]):
                factor = load(right, k, column)
                upper = fma(left[top, k], factor, upper)
                lower = fma(left[bottom, k], factor, lower)
            store(out, top, column, upper)
            store(out, bottom, column, lower)
