"""Small operations on arrays, which the solvers share."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg

from rfkernels._base.checks import BoolArray, FloatArray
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


# How large the samples are in the kernel's space, judged so that a few cannot speak for all.
#
# One long sequence can hold nearly all of a Gram matrix's trace. Ridges and rounding levels that
# followed the trace would then bury every other sample.

_ROUNDING = 64 * float(np.finfo(np.float64).eps)
_OVER_HALF = 1e6
_GAP, _APART = 4.0, 50.0  # Between two groups' nearest values, and between their medians.
_ROOM = 100.0  # The factor by which large samples may raise the rounding level: two digits.


def outlying(values: FloatArray, ratio: float | None = None) -> BoolArray:
    """Which values are `ratio` times nine tenths of the other positive ones, or far from half."""
    rising = np.sort(values[values > 0])
    if (n := len(rising)) == 0:
        return np.zeros(len(values), dtype=bool)
    # One sample starts to steer the ridge at about n / 20. Few samples spread widely by chance.
    ratio = ratio or min(max(n / 20, 1000 / n, 20), 100)
    middle = (n - 1) // 2
    kept, before = int(np.sum(rising / _OVER_HALF <= rising[middle])), n + 1
    # More than a tenth stand out if a gap sets them apart, as it does a batch in other units.
    for last in middle + np.flatnonzero(rising[middle + 1 :] / _GAP > rising[middle:-1]):
        if last < 0.9 * n and rising[(last + n + 1) // 2] / max(ratio, _APART) > rising[last // 2]:
            kept = min(kept, int(last) + 1)
    while kept < before:  # The largest can hide the next.
        most = rising[max(9 * (kept - 1) // 10, middle)]
        kept, before = int(np.sum(rising[:kept] / ratio <= most)), kept
    return values > float(rising[kept - 1])


def rounding_level(trace: float) -> float:
    """The size below which an eigenvalue of a matrix of this trace cannot be told from zero."""
    return _ROUNDING * (trace or 1.0)


@dataclass(frozen=True)
class Scaling:
    """What the diagonal of SKS tells a solver.

    A *heavy* sample is too large to share a sum with the others. Solvers on features keep its row
    apart. Those on the Gram matrix scale its row by a smaller weight, and its ridge by the same
    factor, which leaves the solution as it is.
    """

    level: float  # The mean over the ordinary samples.
    factors: FloatArray  # (n,): that factor, which is 1 unless the sample is heavy.
    trace: float  # With it applied.

    @classmethod
    def of(cls, diagonal: FloatArray, weights: FloatArray, ridge: float = 0.0) -> Self:
        """No sample is scaled below `ridge`, since the others' ridges would then bury it."""
        sizes = weights * np.abs(diagonal)
        ordinary = sizes[(weights > 0) & ~outlying(sizes)]
        level = float(ordinary.mean()) or 1 / len(ordinary)
        rising, allowed = np.sort(sizes), max(level, ridge)
        with np.errstate(over="ignore"):
            heavy = sizes > rising[rising.cumsum() / _ROOM <= allowed * len(ordinary)][-1]
        factors = np.ones(len(sizes))
        factors[heavy] = np.maximum(allowed / sizes[heavy], np.finfo(np.float64).tiny)
        return cls(level, factors, float(factors @ sizes))

    @property
    def heavy(self) -> BoolArray:
        return self.factors < 1

    @property
    def cutoff(self) -> float:
        return rounding_level(self.trace)

    def ridges(self, alpha: FloatArray) -> FloatArray:
        """Each sample's ridge, (n, k). Equal heavy samples need theirs to stay above rounding."""
        return np.maximum(np.outer(self.factors, alpha), np.minimum(alpha, 2 * self.cutoff))
