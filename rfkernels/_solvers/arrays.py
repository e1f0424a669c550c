"""Small operations on arrays, which the solvers share."""

import numpy as np
from scipy import linalg

from rfkernels._base.checks import FloatArray
from rfkernels._base.parts import row_parts

# OpenBLAS's threaded syrk overruns its buffer, from about 15,000 columns on two threads. It lies
# behind Cholesky factors and products of a matrix with its own transpose, so those go in blocks.
_LONGEST_SYRK = 4096
LARGEST_EIGH = 32_766  # Beyond it the eigensolver's workspace size overflows 32 bits.


def eigh(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Increasing eigenvalues and their vectors, from the lower triangle. Overwrites `matrix`."""
    if len(matrix) < 2:  # Older SciPy fails on these.
        return matrix.diagonal().copy(), np.eye(len(matrix))
    values, vectors = linalg.eigh(matrix, overwrite_a=True, check_finite=False, driver="evd")
    return values, vectors


def cholesky(matrix: FloatArray) -> None:
    """Overwrite a symmetric matrix in Fortran order with U, for which it is UᵀU."""
    for part in row_parts(len(matrix), 1, _LONGEST_SYRK):
        done, rest = slice(part.start), slice(part.stop, None)
        if part.start:
            matrix[part, part.start :] -= matrix[done, part].T @ matrix[done, part.start :]
        corner = linalg.cholesky(matrix[part, part], overwrite_a=True, check_finite=False)
        matrix[part, part], matrix[rest, part] = corner, 0
        if part.stop < len(matrix):
            matrix[part, rest] = linalg.solve_triangular(
                corner, matrix[part, rest], trans="T", check_finite=False
            )


def inner_products(columns: FloatArray) -> FloatArray:
    """``columns.T @ columns``."""
    products = np.empty((columns.shape[1],) * 2)
    for part in row_parts(len(products), 1, _LONGEST_SYRK):
        rest = slice(part.stop, None)
        np.matmul(columns[:, part].T, columns[:, part], out=products[part, part])
        np.matmul(columns[:, part].T, columns[:, rest], out=products[part, rest])
        products[rest, part] = products[part, rest].T
    return products


def pseudo_inverse(eigenvalues: FloatArray, cutoff: float) -> FloatArray:
    inverse = np.zeros_like(eigenvalues)
    np.divide(1.0, eigenvalues, out=inverse, where=np.abs(eigenvalues) > cutoff)
    return inverse


def column_dots(a: FloatArray, b: FloatArray) -> FloatArray:
    dots: FloatArray = np.einsum("ij,ij->j", a, b)
    return dots
