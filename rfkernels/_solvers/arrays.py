"""Small operations on arrays, which the solvers share."""

import numpy as np
from scipy import linalg

from rfkernels._base.checks import FloatArray


def eigh(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Increasing eigenvalues and their vectors, from the lower triangle. Overwrites `matrix`."""
    if len(matrix) < 2:  # Older SciPy fails on these.
        return matrix.diagonal().copy(), np.eye(len(matrix))
    values, vectors = linalg.eigh(matrix, overwrite_a=True, check_finite=False, driver="evd")
    return values, vectors


def pseudo_inverse(eigenvalues: FloatArray, cutoff: float) -> FloatArray:
    inverse = np.zeros_like(eigenvalues)
    np.divide(1.0, eigenvalues, out=inverse, where=np.abs(eigenvalues) > cutoff)
    return inverse


def column_dots(a: FloatArray, b: FloatArray) -> FloatArray:
    dots: FloatArray = np.einsum("ij,ij->j", a, b)
    return dots
