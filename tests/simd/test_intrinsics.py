"""The intrinsics that stand in for allocation, slicing and calls."""

import numba
import numpy as np
import pytest

from rfkernels._simd.products import multiply_address, padded_zeros
from rfkernels._simd.vectors import VECTOR_BYTES, call, span


@pytest.mark.parametrize(("dtype", "widths"), [("f8", [0, 16, 32, 48]), ("f4", [0, 32, 32, 64])])
def test_padded_zeros_in_python_and_compiled(dtype, widths):
    compiled = numba.njit(lambda like, rows, columns: padded_zeros(like, rows, columns))
    for allocate in (padded_zeros, compiled):
        for columns, width in zip([0, 1, 32, 33], widths, strict=True):
            zeros = allocate(np.ones(1, dtype), 3, columns)
            np.testing.assert_array_equal(zeros, np.zeros((3, width), dtype), strict=True)
            assert width == 0 or zeros.ctypes.data % VECTOR_BYTES == 0
            zeros.fill(1)  # The next one may get this memory.


def test_a_span_is_a_slice(rng):
    matrix = rng.normal(size=(5, 3))
    np.testing.assert_array_equal(numba.njit(lambda a: span(a, 1, 4))(matrix), matrix[1:4])


def test_a_call_by_address_refuses_what_it_would_misread(rng):
    multiply = numba.njit(lambda address, left, right, out: call(address, left, right, out))
    left, right, out = rng.normal(size=(5, 3)), rng.normal(size=(3, 16)), np.empty((5, 16))
    address = multiply_address(left.dtype, 3)
    multiply(address, left, right, out)
    np.testing.assert_allclose(out, left @ right, rtol=0, atol=1e-14)
    for wrong in (left.astype(np.float32), np.asfortranarray(left)):
        with pytest.raises(numba.TypingError):
            multiply(address, wrong, right, out)
