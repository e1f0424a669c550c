"""Small matrix products, whose inner dimension is too short for BLAS to pay off."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from rfkernels._base.checks import FloatArray, FloatType, RealArray
from rfkernels._simd.jit import address_of, callee, inlined, jit
from rfkernels._simd.vectors import (
    HAS_WIDE_REGISTERS,
    VECTOR_BYTES,
    Vector,
    define,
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


def padded_zeros(like: RealArray, rows: int, columns: int) -> RealArray:
    """A zero matrix of the type of `like`, aligned, with its rows padded to whole vectors."""
    step = VECTOR_BYTES // like.itemsize
    width = -(-columns // step) * step
    flat = np.zeros(rows * width + step, like.dtype)
    skip = -flat.ctypes.data % VECTOR_BYTES // flat.itemsize
    return flat[skip : skip + rows * width].reshape(rows, width)


def _emit_zeros(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """The same as IR, because Numba takes long to compile `np.zeros` and `reshape`."""
    kind, number = signature.return_type, cgutils.intp_t
    sizes = zip(values[1:], signature.args[1:], strict=True)
    rows, columns = (context.cast(builder, *size, types.intp) for size in sizes)
    itemsize = number(kind.dtype.bitwidth // 8)
    unpadded = builder.mul(columns, itemsize)
    stride = builder.and_(builder.add(unpadded, number(VECTOR_BYTES - 1)), number(-VECTOR_BYTES))
    size, matrix = builder.mul(rows, stride), context.make_array(kind)(context, builder)
    memory = context.nrt.meminfo_alloc_aligned(builder, size, VECTOR_BYTES)
    data = builder.bitcast(context.nrt.meminfo_data(builder, memory), matrix.data.type)
    cgutils.memset(builder, data, size, 0)
    shape = [rows, builder.udiv(stride, itemsize)]
    populate_array(matrix, data, shape, [stride, itemsize], itemsize, memory)
    return matrix._getvalue()


define(lambda like, rows, columns: types.Array(like.dtype, 2, "C"), _emit_zeros, padded_zeros)


@jit
def multiply(left: RealArray, right: RealArray, out: RealArray) -> None:
    """Write left @ right into the first rows of `out`. `right` and `out` are padded alike."""
    if left.shape[1] > BLAS_DEPTH:
        np.dot(left, right, out[: len(left)])
    else:
        _multiply_in_registers(left, right, out)


def multiply_address(dtype: FloatType, depth: int) -> int:
    """The address of `multiply` for this inner dimension. A short one compiles no BLAS call."""
    return address_of(multiply if depth > BLAS_DEPTH else _multiply_in_registers, dtype, 2, 2, 2)


@callee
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


def normalise(vectors: FloatArray) -> FloatArray:
    """Scale each row to unit length in place, and return the norms. A zero row stays zero."""
    with np.errstate(all="ignore"):
        norms = lengths = np.sqrt(_sums_of_squares(vectors))
        # The squares of these rows may have left the range. A power of two scales them exactly.
        if len(extreme := ((norms < 1e-100) | (norms > 1e100)).nonzero()[0]):
            lengths = norms.copy()
            scales = np.where(norms[extreme] < 1, 2.0**600, 2.0**-600)
            vectors[extreme] *= scales[:, np.newaxis]
            scaled = np.sqrt(_sums_of_squares(vectors[extreme]))
            norms[extreme], lengths[extreme] = scaled / scales, np.where(scaled, scaled, 1.0)
        vectors *= (1 / lengths)[:, np.newaxis]
    return norms


def _sums_of_squares(vectors: FloatArray) -> FloatArray:
    if (half := vectors.shape[1] // 2) > _BLOCK // 2:
        return _sums_of_squares(vectors[:, :half]) + _sums_of_squares(vectors[:, half:])
    return np.asarray(np.einsum("ij,ij->i", vectors, vectors))
