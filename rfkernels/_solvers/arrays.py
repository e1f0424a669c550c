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
_ROOM = 100.0  # The factor by which large samples may raise the rounding level: two digits.
_FEWEST_DECIDING, _WEIGHT_ROOM = 5, 10.0
_ORDINARY_MEDIANS = 25.0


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


def capped(weights: FloatArray) -> FloatArray:
    """The weights for making a choice, which a handful of samples must not decide alone."""
    largest = np.sort(weights[weights > 0])[-_FEWEST_DECIDING:]
    return np.minimum(weights, _WEIGHT_ROOM * float(largest[0]))


def typical(values: FloatArray, weights: FloatArray) -> float:
    """The weighted median of the sizes that are not zero, or 1 if none has any weight."""
    values = np.abs(values)
    order = np.argsort(values)
    totals = np.cumsum((capped(weights) * (values > 0))[order])
    return float(values[order[totals.searchsorted(totals[-1] / 2)]]) if totals[-1] else 1.0


def ordinary_limit(values: FloatArray, weights: FloatArray) -> float:
    """The size beyond which a sample is large, and counts as if it were only of this size."""
    return _ORDINARY_MEDIANS * typical(values, weights)


def shrinkage(diagonal: FloatArray, ordinary: float) -> FloatArray:
    """Errors grow as √K(x, x). This factor brings them to the scale of an `ordinary` K(x, x)."""
    return np.asarray(np.sqrt(ordinary / np.maximum(np.abs(diagonal), ordinary)))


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

    level: float  # The mean weighted diagonal entry, with none above its `ordinary_limit`.
    factors: FloatArray  # (n,): that factor, which is 1 unless the sample is heavy.
    trace: float  # After scaling.

    @classmethod
    def of(cls, diagonal: FloatArray, weights: FloatArray, ridge: float = 0.0) -> Self:
        """Scale heavy samples to `level`, but not below `ridge`, which would swamp them."""
        sizes = weights * np.abs(diagonal)
        n = np.count_nonzero(weights)
        level = float(np.minimum(sizes, ordinary_limit(sizes, weights)).sum() or 1.0) / n
        ordered, allowed = np.sort(sizes), max(level, ridge)
        with np.errstate(over="ignore"):
            heavy = sizes > ordered[ordered.cumsum() / _ROOM <= allowed * n][-1]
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
