"""Eigenvalues of Gram matrices: the limits on their size, and samples of very unequal sizes."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from rfkernels._base.checks import FloatArray
from rfkernels._runtime.memory import require_memory
from rfkernels._solvers.arrays import LARGEST_EIGH, eigh, rounding_level


class Modes(NamedTuple):
    """A Gram matrix's eigenvalues, with an eigenvector in each column."""

    values: FloatArray
    vectors: FloatArray
    readout: FloatArray  # Stands for `vectors` in a product with new samples' kernel values.


def require_room(n: int, copies: int, largest: int = LARGEST_EIGH) -> None:
    """Refuse at once a decomposition that holds `copies` matrices of side `n`."""
    remedy = "Use a subsample of X."
    if n > largest:
        raise ValueError(f"X has {n:,} samples, but LAPACK takes {largest:,}. {remedy}")
    require_memory(copies * 8 * n * n, f"Decomposing a {n:,} x {n:,} Gram matrix", remedy)


def require_semidefinite(rising: FloatArray) -> None:
    if len(rising) and rising[0] < -1e-4 * rising[-1]:
        raise ValueError(
            f"The matrix is no kernel's: it has an eigenvalue of {rising[0]:.3g}, where the "
            f"largest is {rising[-1]:.3g}. It may hold distances, and not inner products."
        )


def graded_eigenvalues(gram: FloatArray) -> FloatArray:
    """Falling eigenvalues, the small ones of which the usual routine would lose beside the large.

    They are the squared singular values of a factor, which Jacobi's method finds to relative
    accuracy however unequal its rows are. Overwrites `gram`.
    """
    require_room(len(gram), 5)
    lengths, roots, vectors = _balanced(gram)
    singular = _jacobi(lengths * vectors * roots, vectors=False)[0]
    return np.pad(singular**2, (0, len(gram) - len(singular)))


def graded_modes(gram: FloatArray) -> Modes:
    """The same with their vectors, but for the null space."""
    require_room(len(gram), 8)
    lengths, roots, vectors = _balanced(gram)
    singular, left, right = _jacobi(lengths * vectors * roots, vectors=True)
    # A large sample's kernel values would magnify the rounding of its row in `left`.
    return Modes(singular**2, left, (vectors / lengths / roots) @ right * singular)


def _balanced(gram: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The samples' lengths, and the roots of the eigenvalues and the vectors of their cosines."""
    lengths = np.sqrt(np.abs(gram.diagonal()))[:, np.newaxis]
    lengths[lengths == 0] = lengths[lengths > 0].min()
    gram /= lengths
    gram /= lengths.T
    values, vectors = eigh(gram.T)
    require_semidefinite(values)
    first = np.searchsorted(values, rounding_level(values[-1]))
    return lengths, np.sqrt(values[first:]), vectors[:, first:]


def _jacobi(factor: FloatArray, *, vectors: bool) -> tuple[FloatArray, FloatArray, FloatArray]:
    job = 0 if vectors else 3
    singular, left, right, work, _, _ = lapack.dgejsv(
        factor, joba=2, jobu=job, jobv=job, jobr=0, jobp=1
    )
    return singular * (work[0] / work[1]), left, right
