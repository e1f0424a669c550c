"""Dense linear algebra that the solvers share, and the scaling of very large samples."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg

from rfkernels._base.checks import BoolArray, FloatArray
from rfkernels._base.parts import row_parts
from rfkernels.exceptions import AccuracyWarning

# OpenBLAS's threaded syrk overruns its buffer, from about 15,000 columns on two threads. It lies
# behind Cholesky factors and products of a matrix with its own transpose, so those go in blocks.
_LONGEST_SYRK = 4096
LARGEST_EIGH = 32_766  # Beyond it the eigensolver's workspace size overflows 32 bits.

_ROUNDING = 64 * float(np.finfo(np.float64).eps)
_MOST_OVER_MEDIAN = 1e6
_GAP, _APART = 4.0, 50.0  # Ratios between two clusters' nearest values, and between their medians.
_ROOM = 100.0  # The factor by which large samples may raise the rounding level: two digits.


class RoundingWarning(AccuracyWarning, linalg.LinAlgWarning):  # type: ignore[misc]
    """A matrix is so ill-conditioned that rounding shapes the result."""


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


def outlying(values: FloatArray, ratio: float | None = None) -> BoolArray:
    """Mark outliers: values over `ratio` times the others' 90th percentile, or 1e6 medians."""
    ordered = np.sort(values[values > 0])
    if (n := len(ordered)) == 0:
        return np.zeros(len(values), dtype=bool)
    # One sample starts to decide the ridge at about n / 20. Few samples spread widely by chance.
    ratio = ratio or min(max(n / 20, 1000 / n, 20), 100)
    middle = (n - 1) // 2
    kept, before = int(np.sum(ordered / _MOST_OVER_MEDIAN <= ordered[middle])), n + 1
    # Over a tenth can be outliers if a gap separates them, as it does a batch in other units.
    for last in middle + np.flatnonzero(ordered[middle + 1 :] / _GAP > ordered[middle:-1]):
        if (
            last < 0.9 * n
            and ordered[(last + n + 1) // 2] / max(ratio, _APART) > ordered[last // 2]
        ):
            kept = min(kept, int(last) + 1)
    while kept < before:  # Removing outliers lowers the percentile, so repeat.
        most = ordered[max(9 * (kept - 1) // 10, middle)]
        kept, before = int(np.sum(ordered[:kept] / ratio <= most)), kept
    return values > float(ordered[kept - 1])


def rounding_level(trace: float) -> float:
    """The size below which an eigenvalue of a matrix of this trace cannot be told from zero."""
    return _ROUNDING * (trace or 1.0)


@dataclass(frozen=True)
class Scaling:
    """A diagonal scaling of the weighted Gram matrix that shrinks its largest samples.

    One long sequence can hold nearly all of the trace. Such a sample is *heavy*: in a sum, its
    rounding would swamp the others. Solvers on features keep its row apart. Those on the Gram
    matrix multiply its weight and its ridge by one factor, which leaves the solution as it is.
    """

    level: float  # The mean diagonal entry, without outliers.
    factors: FloatArray  # (n,): that factor, which is 1 unless the sample is heavy.
    trace: float  # After scaling.

    @classmethod
    def of(cls, diagonal: FloatArray, weights: FloatArray, ridge: float = 0.0) -> Self:
        """Scale heavy samples to the mean, but not below `ridge`, which would swamp them."""
        sizes = weights * np.abs(diagonal)
        ordinary = sizes[(weights > 0) & ~outlying(sizes)]
        level = float(ordinary.mean()) or 1 / len(ordinary)
        ordered, allowed = np.sort(sizes), max(level, ridge)
        with np.errstate(over="ignore"):
            heavy = sizes > ordered[ordered.cumsum() / _ROOM <= allowed * len(ordinary)][-1]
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
