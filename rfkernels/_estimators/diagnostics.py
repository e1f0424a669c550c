"""Warn when a Gram matrix can teach a model next to nothing."""

import warnings

import numpy as np

from rfkernels._base.checks import IntArray
from rfkernels._gram.batch import Advice
from rfkernels._solvers.operator import Entries

SAMPLE_SIZE = 256
_FEWEST_SAMPLES = 5
_NEARLY_DIAGONAL = 0.01  # The typical sample's cosine with its nearest neighbour.
_NEARLY_CONSTANT = 0.001  # The share of the diagonal that centring leaves.

FOR_PRECOMPUTED = Advice(
    nearly_diagonal="Use a wider kernel, or rescale its input.",
    nearly_constant="Use a narrower kernel, or rescale its input.",
)


def warn_if_degenerate(entries: Entries, rows: IntArray, advice: Advice) -> None:
    """Judge a Gram matrix by some of `rows`, evenly spread."""
    sample = rows[:: -(-len(rows) // SAMPLE_SIZE)]
    matrix = entries.block(sample, sample)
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
            f"between samples, so they all look alike. {advice.nearly_constant}"
        )
    elif nearest < _NEARLY_DIAGONAL:
        message = (
            f"The Gram matrix is nearly diagonal: a typical sample has cosine {nearest:.1g} with "
            f"its nearest neighbour, so a model can only memorise. {advice.nearly_diagonal}"
        )
    else:
        return
    warnings.warn(message, UserWarning, stacklevel=2)
