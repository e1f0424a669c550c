"""The learning curve of any kernel on a given sample, from fits on random subsets.

One inverse of a group of n + 1 samples gives the error at each of a fit on the other n. A round
deals the samples into such groups, and so tests every sample once.
"""

import warnings

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from rfkernels._base.checks import FloatArray, bad_input, check_real, must_be, real_array
from rfkernels._base.parts import row_parts
from rfkernels._kernels.base import Kernel
from rfkernels._targets.target import Target
from rfkernels._theory.empirical import GramSource, require_room, require_semidefinite
from rfkernels.exceptions import AccuracyWarning

_GOAL, _TOO_ROUGH = 0.02, 0.15  # Standard errors, relative to the mean.
_WORK = 1e10  # Of one size's rounds, in units of m n². It takes a few seconds.


def empirical_learning_curve(
    kernel: Kernel | str, X: object, y: ArrayLike | Target, sizes: ArrayLike, *, alpha: float
) -> FloatArray:
    """Measure the mean test error of ridge regression at each training size.

    The model is ``KernelRidge(kernel, alpha=alpha, fit_intercept=False)``, trained on samples
    drawn at random from `X` and tested on the others. The result is the mean over enough such
    draws for a standard error of 2%, or over as many as a few seconds allow. It warns if that
    leaves more than 15%. The draws are the same in every call.

    Parameters
    ----------
    kernel : any kernel, or "precomputed"
    X : array of shape (m, tokens, d), list of (tokens_i, d) arrays, or a batch
        With "precomputed", the Gram matrix, of shape (m, m).
    y : array of shape (m,) or (m, targets), or a function of X
        Centre it, to stand in for an intercept. Its noise counts as error.
    sizes : number, or array of them
        The numbers of training samples, from 1 to m - 1. Fractions are rounded.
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
    [1.3, 0.7]
    """
    ridge, counts = check_real(alpha, "alpha", minimum=0), real_array(sizes, "sizes")
    data = GramSource(kernel, X)
    m, targets = len(data), data.values(y, "y", most_axes=2)
    if m < 2:
        raise bad_input("X", f"needs a sample to train on and one to test on, but has {m}.")
    if (wrong := (counts < 1) | (counts > m - 1)).any():
        wanted = f"from 1 to {m - 1:,}, to leave some of the {m:,} samples for testing"
        raise must_be("sizes", wanted, float(counts[wrong].flat[0]))
    require_room(m, 6)
    # On a unit diagonal, small samples are as accurate as large ones.
    gram = data.gram()
    sizes_squared = np.abs(gram.diagonal())
    least = 25 * data.roundings[0] * sizes_squared  # A smaller ridge is lost in the rounding.
    diagonal = sizes_squared + np.maximum(ridge, least)
    roots = np.sqrt(np.where(diagonal > 0, diagonal, diagonal.max() or 1.0))
    gram /= roots
    gram /= roots[:, np.newaxis]
    if data.kernel is None:
        require_semidefinite(linalg.eigvalsh(gram))
    np.fill_diagonal(gram, 1.0)
    errors = [_mean_error(gram, roots, targets.reshape(m, -1), round(n)) for n in counts.flat]
    return np.reshape(errors, counts.shape)


def _mean_error(gram: FloatArray, roots: FloatArray, targets: FloatArray, n: int) -> float:
    """Average over rounds until the standard error is small. `gram` is divided by the `roots`."""
    m, rng, errors = len(gram), np.random.default_rng(n), []
    most = int(np.clip(_WORK / (m * n**2), 16, 2000))
    # Rare draws can hold much of the mean, so a few quiet rounds prove little.
    fewest, negligible = max(most // 20, 3), 1e-20 * np.mean(targets**2)
    for rounds in range(1, most + 1):
        # The last group is filled up from the first, whose samples count only once.
        groups = np.resize(rng.permutation(m), (-(-m // (n + 1)), n + 1))
        misses = []
        for part in row_parts(len(groups), (n + 1) ** 2):
            rows = groups[part, :, np.newaxis]
            inverses = np.linalg.inv(gram[rows, rows.swapaxes(1, 2)])
            coefficients = inverses @ (targets[groups[part]] / roots[rows])
            misses.append(coefficients * roots[rows] / np.einsum("gii->gi", inverses)[..., None])
        errors.append(np.mean(np.concatenate(misses).reshape(groups.size, -1)[:m] ** 2))
        spread = np.std(np.divide(errors, np.mean(errors) + negligible or 1.0))
        roughness = spread / max(rounds - 1, 1) ** 0.5
        if n == m - 1 or (rounds >= fewest and roughness <= _GOAL):
            break
    if roughness > _TOO_ROUGH:
        message = (
            f"At size {n:,} a few rare training sets hold most of the error, so its mean has a "
            f"standard error of {roughness:.0%}, and may be far higher. A larger alpha steadies it."
        )
        warnings.warn(AccuracyWarning(message, argument="alpha"), stacklevel=3)
    return float(np.mean(errors))
