"""Warn when a Gram matrix can teach a model next to nothing."""

import warnings

import numpy as np

from rfkernels._checks import FloatArray, IntArray
from rfkernels._kernels.attention import AttentionBase
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.finite import exact_kernel

_SAMPLE_SIZE = 256
_FEWEST_SAMPLES = 5
_NEARLY_DIAGONAL = 0.01  # The typical sample's cosine with its nearest neighbour.
_NEARLY_CONSTANT = 0.001  # The share of the diagonal that centring leaves.


def sample_of(rows: IntArray) -> IntArray:
    """Enough evenly spread rows to judge a matrix by."""
    return rows[:: -(-len(rows) // _SAMPLE_SIZE)]


def warn_if_degenerate(matrix: FloatArray, kernel: Kernel | None) -> None:
    """Judge the Gram matrix of a sample. `kernel` is None if it was precomputed."""
    if len(matrix) < _FEWEST_SAMPLES:
        return
    matrix = matrix / (np.abs(matrix).max() or 1.0)
    diagonal = np.abs(matrix.diagonal())
    varying = 1 - matrix.mean() / diagonal.mean() if diagonal.any() else 0.0
    norms = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    cosines = np.abs(matrix) / norms / norms[:, np.newaxis]
    np.fill_diagonal(cosines, 0)
    nearest = float(np.median(cosines.max(axis=1)))

    if abs(varying) < _NEARLY_CONSTANT:
        message = (
            f"The Gram matrix is nearly constant: only {abs(varying):.1g} of its trace varies "
            f"between samples, so they all look alike. {_advice(kernel, diagonal=False)}"
        )
    elif nearest < _NEARLY_DIAGONAL:
        message = (
            f"The Gram matrix is nearly diagonal: a typical sample has cosine {nearest:.1g} with "
            "its nearest neighbour, so a model can only memorise. " + _advice(kernel, diagonal=True)
        )
    else:
        return
    warnings.warn(message, UserWarning, stacklevel=2)


def _advice(kernel: Kernel | None, *, diagonal: bool) -> str:
    if kernel is None:
        return f"Use a {'wider' if diagonal else 'narrower'} kernel, or rescale its input."
    exact = exact_kernel(kernel)
    rescale = "centre and scale the tokens with rk.preprocessing.UnitTokens"
    if not isinstance(exact, AttentionBase):
        return f"To mend it, {rescale}."
    if not diagonal:
        return f"Bring offset nearer to 0, or {rescale}."
    if exact._activation == "exp":
        return f"Lower weight_variance, or {rescale}."
    return f"Raise offset, or {rescale}."
