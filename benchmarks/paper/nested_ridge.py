"""Ridge regression on every leading part of a training set, from one factor a ridge.

The Cholesky factor of a leading block of K + αI is the leading block of its factor L, and the
same holds for L⁻¹. So L gives the fits for every n and every target, and L⁻¹ their exact
leave-one-out errors, for about a tenth of the time of one eigendecomposition.
"""

from collections.abc import Sequence

import numpy as np
from scipy import linalg


def ridge_errors(
    gram: np.ndarray, labels: np.ndarray, sizes: Sequence[int], alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the test and leave-one-out mean squared errors, each of shape (sizes, targets).

    Each size n trains on the first n samples, without an intercept; the samples past the
    largest size are the test set. The work is done in the type of `gram`.
    """
    largest = max(sizes)
    train_labels, test_labels = labels[:largest].astype(gram.dtype), labels[largest:]
    used = np.arange(largest)[:, None] < np.asarray(sizes)
    if np.isinf(alpha):
        predictions = np.zeros((len(test_labels), len(sizes), 1))
        residuals = used[:, :, None] * train_labels[:, None]
    else:
        shifted = gram[:largest, :largest].copy().T  # Column order, for LAPACK to work in place.
        shifted[np.diag_indices(largest)] += alpha
        factor = linalg.cholesky(shifted, lower=True, overwrite_a=True, check_finite=False)
        solve = {"lower": True, "check_finite": False}
        halfway = linalg.solve_triangular(factor, train_labels, **solve)
        # Zeros past row n stay zeros in the back substitution, which leaves the fit on n samples.
        halfway = (used[:, :, None] * halfway[:, None]).reshape(largest, -1)
        coefficients = linalg.solve_triangular(factor, halfway, trans="T", **solve)
        shape = (-1, len(sizes), labels.shape[1])
        predictions = (gram[largest:, :largest] @ coefficients).reshape(shape)

        inverse, _ = linalg.get_lapack_funcs("trtri", [factor])(factor, lower=1, overwrite_c=1)
        precisions = np.square(inverse, out=inverse).T @ used.astype(gram.dtype)
        residuals = coefficients.reshape(shape) / np.where(used, precisions, 1)[:, :, None]
    test = np.mean((predictions - test_labels[:, None]) ** 2, axis=0)
    return test, np.sum(residuals.astype(float) ** 2, axis=0) / np.asarray(sizes)[:, None]
