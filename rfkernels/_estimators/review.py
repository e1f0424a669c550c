"""The warning that a Gram matrix leaves a model little to learn from."""

import warnings
from collections.abc import Callable

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.messages import compose
from rfkernels._gram.batch import Advice
from rfkernels._solvers.operator import Entries
from rfkernels.exceptions import DegenerateKernelWarning

Report = Callable[[Warning], object]

_SAMPLE_SIZE = 256
_FEWEST_SAMPLES = 5
_NEARLY_DIAGONAL = 0.01  # The typical sample's cosine with its nearest neighbour.
_NEARLY_CONSTANT = 0.001  # The share of the diagonal that centring leaves.
_CLEARLY_NEGATIVE = 1e-4  # An eigenvalue over the largest; leaves room for float32.

_FOR_PRECOMPUTED = Advice(
    nearly_diagonal="Use a wider kernel, or rescale its input.",
    nearly_constant="Use a narrower kernel, or rescale its input.",
)


def warn(warning: Warning) -> None:
    warnings.warn(warning, stacklevel=3)


def review_matrix(
    entries: Entries, advice: Advice | None, report: Report = warn, rows: IntArray | None = None
) -> None:
    """Check some of the `rows` of a Gram matrix. One without `advice` is precomputed."""
    rows = np.arange(len(entries)) if rows is None else rows
    rows = rows[:: -(-len(rows) // _SAMPLE_SIZE)]
    if found := _fault(entries.block(rows, rows), advice):
        report(DegenerateKernelWarning(compose("The Gram matrix is {}. {}", *found)))


def _fault(matrix: FloatArray, advice: Advice | None) -> tuple[str, str] | None:
    """What is wrong with the matrix, and the remedy."""
    matrix = matrix / (np.abs(matrix).max() or 1.0)
    if advice is None:
        advice, values = _FOR_PRECOMPUTED, np.linalg.eigvalsh(matrix)
        if values[0] < -_CLEARLY_NEGATIVE * values[-1]:
            remedy = "If it holds distances D, pass np.exp(-gamma * D**2)."
            return "not positive semidefinite, so it is no kernel", remedy
    if len(matrix) < _FEWEST_SAMPLES:
        return None
    diagonal = np.abs(matrix.diagonal())
    varying = abs(1 - matrix.mean() / diagonal.mean()) if diagonal.any() else 0.0
    if varying < _NEARLY_CONSTANT:
        fault = f"only {varying:.1g} of its trace varies between samples, so they all look alike"
        return f"nearly constant: {fault}", advice.nearly_constant
    norms = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    cosines = np.abs(matrix) / norms / norms[:, np.newaxis]
    np.fill_diagonal(cosines, 0)
    if (nearest := np.median(cosines.max(axis=1))) < _NEARLY_DIAGONAL:
        fault = f"a typical sample has cosine {nearest:.1g} with its nearest neighbour"
        return f"nearly diagonal: {fault}, so a model can only memorise", advice.nearly_diagonal
    return None
