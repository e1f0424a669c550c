"""Small matrix products, whose inner dimension is too short for BLAS to pay off."""

import math

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, RealArray
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.vectors import (
    HAS_WIDE_REGISTERS,
    VECTOR_BYTES,
    Vector,
    filled,
    fma,
    lanes,
    load,
    store,
)

# Up to this inner dimension a vector of columns stays in the first-level cache, with no packing.
BLAS_DEPTH = 160
# Equal products all round one way. In float32 that would cost the promised accuracy, and in float64
# it would hide from a tangent kernel that two tokens are parallel.
_LONGEST_SUM = {4: 200, 8: 1100}  # By the size of a number.


@jit
def padded_zeros(like: RealArray, rows: int, columns: int) -> RealArray:
    """A zero matrix of the type of `like`, aligned, with its rows padded to whole vectors."""
    step = lanes(like)
    width = -(-columns // step) * step
    flat = np.zeros(rows * width + step, like.dtype)
    skip = -np.int64(flat.ctypes.data) % VECTOR_BYTES // flat.itemsize
    return flat[skip : skip + rows * width].reshape(rows, width)


@jit
def padded_transpose(matrix: RealArray) -> RealArray:
    transposed = padded_zeros(matrix, matrix.shape[1], len(matrix))
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            transposed[column, row] = matrix[row, column]
    return transposed


@jit
def multiply(left: RealArray, right: RealArray, out: RealArray) -> None:
    """Write left @ right into the first rows of `out`. `right` and `out` are padded alike."""
    if left.shape[1] > BLAS_DEPTH:
        np.dot(left, right, out[: len(left)])
    else:
        _multiply_in_registers(left, right, out)


@inlined
def _multiply_in_registers(left: RealArray, right: RealArray, out: RealArray) -> None:
    depth, width = right.shape
    for column in range(0, width, lanes(right)):  # Outermost, to fetch each vector only once.
        by_fours = len(left) - len(left) % 4 if HAS_WIDE_REGISTERS else 0
        for top in range(0, by_fours, 4):
            a = b = c = d = filled(right, 0.0)
            for k in range(depth):
                factor = load(right, 0, column + k * width)
                a, b = fma(left[top, k], factor, a), fma(left[top + 1, k], factor, b)
                c, d = fma(left[top + 2, k], factor, c), fma(left[top + 3, k], factor, d)
            store(out, top, column, a)
            store(out, top + 1, column, b)
            store(out, top + 2, column, c)
            store(out, top + 3, column, d)
        for top in range(by_fours, len(left), 2):
            bottom = min(top + 1, len(left) - 1)
            upper, lower = two_rows(left, top, bottom, depth, right, column, width)
            store(out, top, column, upper)
            store(out, bottom, column, lower)


@inlined
def two_rows(
    left: RealArray, top: int, bottom: int, depth: int, right: RealArray, first: int, step: int
) -> tuple[Vector, Vector]:
    """Two rows of `left` times the `depth` vectors at right.flat[first], [first + step], ...

    Two rows share each load. Callers do an odd last row twice.
    """
    upper = lower = filled(right, 0.0)
    for k in range(depth):
        factor = load(right, 0, first + k * step)
        upper = fma(left[top, k], factor, upper)
        lower = fma(left[bottom, k], factor, lower)
    return upper, lower


def dot_products(x: RealArray, y: RealArray, out: RealArray | None = None) -> RealArray:
    """``x @ y.T``, outside the loops. Long sums go by halves, to keep their accuracy."""
    if not is_too_long(x.shape[1], x.dtype):
        return np.matmul(x, y.T, out=out)
    half = x.shape[1] // 2
    products = dot_products(x[:, :half], y[:, :half], out)
    products += dot_products(x[:, half:], y[:, half:])
    return products


def is_too_long(depth: int, dtype: FloatType) -> bool:
    """Whether a plain sum of `depth` products could lose more than the promised accuracy."""
    return depth > _LONGEST_SUM[dtype.itemsize]


_BLOCK = 512  # A longer plain sum could leave a vector's cosine with itself too far from 1.


@jit
def normalise(vectors: FloatArray) -> FloatArray:
    """Scale each row to unit length in place, and return the norms. A zero row stays zero."""
    norms = np.empty(len(vectors))
    for row in range(len(vectors)):
        peak = 0.0
        for k in range(vectors.shape[1]):
            peak = max(peak, abs(vectors[row, k]))
        # Scaling by an exact power of two keeps the squares in range.
        scale = 2.0**600 if peak < 1e-100 else 2.0**-600 if peak > 1e100 else 1.0
        squares = lost = 0.0
        for start in range(0, vectors.shape[1], _BLOCK):  # Kahan's sum of blocks.
            block = -lost
            for k in range(start, min(start + _BLOCK, vectors.shape[1])):
                block += (vectors[row, k] * scale) ** 2
            squares, lost = squares + block, (squares + block) - squares - block
        length = math.sqrt(squares)
        inverse = 1 / length if length else 0.0
        for k in range(vectors.shape[1]):
            vectors[row, k] = vectors[row, k] * scale * inverse
        norms[row] = length / scale
    return norms
