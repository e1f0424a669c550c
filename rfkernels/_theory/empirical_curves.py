"""The learning curve of any kernel on a given sample, from one eigendecomposition."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from rfkernels._base.checks import FloatArray, check_real, real_array
from rfkernels._kernels.base import Kernel
from rfkernels._runtime.memory import require_memory
from rfkernels._solvers.arrays import LARGEST_EIGH, eigh
from rfkernels._theory.empirical import read_data, read_values, require_semidefinite


def empirical_learning_curve(
    kernel: Kernel | str, X: object, y: ArrayLike, sizes: ArrayLike, *, alpha: float
) -> FloatArray:
    """Predict the test error of ridge regression at each training size, without training.

    The model is ``KernelRidge(kernel, alpha=alpha, fit_intercept=False)``, trained on samples
    drawn at random from `X` and tested on the others. The formula is an approximation, which
    `predict_test_error` makes too, and is too low where that one is.

    Parameters
    ----------
    kernel : any kernel, or "precomputed"
    X : array of shape (m, tokens, d), list of (tokens_i, d) arrays, or a batch
        With "precomputed", the Gram matrix, of shape (m, m).
    y : array of shape (m,) or (m, targets)
        Centre it, to stand in for an intercept. Its noise counts as error.
    sizes : array of numbers from 1 to m - 1
    alpha : float
        The ridge, as in ``(K + alpha * I) a = y``. It may be 0.

    Returns
    -------
    ndarray shaped like `sizes`
        The mean squared error, averaged over the targets.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(1000, n_keys=4, d=8)
    >>> y = (X[:, 1:, 0] ** 2).mean(axis=1)
    >>> y = (y - y.mean()) / y.std()
    >>> kernel = rk.BiasedAttentionKernel(1.0)
    >>> rk.empirical_learning_curve(kernel, X, y, [25, 100], alpha=1e-3).round(1).tolist()
    [1.1, 0.7]
    """
    ridge, counts = check_real(alpha, "alpha", minimum=0), real_array(sizes, "sizes")
    data = read_data(kernel, X)
    m, targets = len(data), read_values(y, X, len(data), "y", most_axes=2)
    if (wrong := (counts < 1) | (counts > m - 1)).any():
        raise ValueError(
            f"Each size must be from 1 to {m - 1:,}, to leave some of the {m:,} samples for "
            f"testing; got {counts[wrong].flat[0]:g}."
        )
    if m > LARGEST_EIGH:
        raise ValueError(f"X has {m:,} samples, but LAPACK takes {LARGEST_EIGH:,}. Use fewer.")
    require_memory(3 * 8 * m * m, f"Decomposing a {m:,} x {m:,} Gram matrix", "Use a subsample.")
    values, vectors = eigh(data.gram().T)
    require_semidefinite(values)
    energies = np.mean(np.square(vectors.T @ targets.reshape(m, -1)), axis=1)
    values = np.maximum(values, 0)
    ridge = max(ridge, 1e-15 * values.max(initial=0)) or 1.0  # Less is lost in the rounding.
    errors = [_held_out_error(values, energies, n / m, ridge) for n in counts.flat]
    return np.reshape(errors, counts.shape)


def _held_out_error(values: FloatArray, energies: FloatArray, share: float, ridge: float) -> float:
    """The deterministic equivalent, for a `share` of the samples drawn without replacement.

    Training on them acts as training on all with a larger ridge k. As the share tends to 0 this is
    the formula of `predict_test_error`, and as it tends to 1, generalised cross-validation.
    """

    def excess(log_k: float) -> float:
        learned = np.mean(values / (values + math.exp(log_k)))
        return float(share - learned - (1 - share) * ridge / (math.exp(log_k) - ridge))

    # At the lower end the last term alone outweighs the share; at the upper, each is below half.
    lowest = ridge * (1 + (1 - share) / 2)
    highest = ridge + 4 * (values.mean() + ridge) / share
    k = math.exp(brentq(excess, math.log(lowest), math.log(highest), xtol=1e-13))
    missed = k / (values + k)
    spare = missed.mean() ** 2 - (1 - share) / share * missed.var()
    return float(np.mean(energies * missed**2) / spare)
