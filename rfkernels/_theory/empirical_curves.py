"""The learning curve of any kernel on a given sample, from one eigendecomposition.

Training on a random share p of the samples acts as training on all of them with larger ridges:
k_i = (α + (1 − p) v_i) / p, where v_i is the posterior variance of sample i given the others.
With A = (K + diag k)⁻¹, the error of a sample that is held out is then

    E_i = ((A y)_i / A_ii)² + (1 − p) / p · Σ_(j≠i) (A_ij / A_ii)² E_j.

If all samples are alike and p is small, this is the formula of `predict_test_error`. But under a
bias their sizes differ a hundredfold, and one ridge for all can be out by a factor of two.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg
from scipy.optimize import brentq
from scipy.sparse.linalg import LinearOperator, cg, gmres

from rfkernels._base.checks import FloatArray, check_real, real_array
from rfkernels._kernels.base import Kernel
from rfkernels._runtime.memory import require_memory
from rfkernels._solvers.arrays import LARGEST_EIGH, cholesky, eigh, inner_products
from rfkernels._theory.empirical import read_data, read_values, require_semidefinite

_HARDLY_LEARNED = 0.05  # Modes this far below the ridges act only through their diagonal.
_MOST_ROUNDS = 60


def empirical_learning_curve(
    kernel: Kernel | str, X: object, y: ArrayLike, sizes: ArrayLike, *, alpha: float
) -> FloatArray:
    """Predict the test error of ridge regression at each training size, without training.

    The model is ``KernelRidge(kernel, alpha=alpha, fit_intercept=False)``, trained on samples
    drawn at random from `X` and tested on the others. The result approximates the mean over
    such draws. It can be too low if `alpha` is tiny and the data have few dimensions.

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
    [1.3, 0.7]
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
    require_memory(6 * 8 * m * m, f"Decomposing a {m:,} x {m:,} Gram matrix", "Use a subsample.")
    subsets = _Subsets(data.gram(), targets.reshape(m, -1), ridge)
    return np.reshape([subsets.error(n / m) for n in counts.flat], counts.shape)


class _Subsets:
    def __init__(self, gram: FloatArray, targets: FloatArray, ridge: float) -> None:
        self._gram, self._targets = gram, targets
        # A smaller ridge is lost in the rounding.
        self._ridge = max(ridge, 1e-13 * float(np.median(gram.diagonal())), 1e-150)
        # On one scale, small samples have their modes near the top too.
        self._sizes = np.abs(gram.diagonal()) + self._ridge
        roots = np.sqrt(self._sizes)[:, np.newaxis]
        values, self._modes = eigh((gram / roots / roots.T).T)
        require_semidefinite(values)
        self._values = np.maximum(values, 0)
        self._modes *= roots * np.sqrt(self._values)  # The Gram matrix is modes @ modes.T.

    def error(self, share: float) -> float:
        level = self._common_level(share)
        first = int(np.searchsorted(self._values, _HARDLY_LEARNED * level))
        modes, rest = self._modes[:, first:], self._modes[:, :first]
        unlearned, ridges = np.einsum("ij,ij->i", rest, rest), level * self._sizes
        for _ in range(_MOST_ROUNDS):
            inverse = _Inverse(modes, ridges + unlearned)
            variances = np.maximum(1 / inverse.diagonal - ridges, 0)
            new = (self._ridge + (1 - share) * variances) / share
            if np.abs(np.log(new / ridges)).mean() < 1e-3:
                break
            ridges = np.maximum(new, 1e-13 * self._sizes)

        residuals = [self._solve(ridges, inverse, y) / inverse.diagonal for y in self._targets.T]
        biases = np.mean(np.square(residuals), axis=0)
        if not (unit := biases.mean()):
            return 0.0
        spread = _operator(lambda E: E - (1 - share) / share * inverse.spread(E), len(biases))
        errors, failed = gmres(spread, biases / unit, atol=0, maxiter=10)
        # With as many samples as features and no ridge, the mean error is infinite.
        return math.inf if failed or errors.mean() < 0 else float(unit * errors.mean())

    def _common_level(self, share: float) -> float:
        """The ridges if they were one multiple of the samples' sizes."""
        own = np.mean(self._ridge / self._sizes)

        def excess(log_k: float) -> float:
            k = math.exp(log_k)
            return float(np.mean(self._values / (self._values + k)) + own / k - share)

        return max(math.exp(brentq(excess, math.log(own) - 1, math.log(4 / share))), 1e-13)

    def _solve(self, ridges: FloatArray, rough: "_Inverse", y: FloatArray) -> FloatArray:
        system = _operator(lambda x: self._gram @ x + ridges * x, len(y))
        x = np.zeros(len(y))
        for _ in range(2):  # Each gains five digits.
            x += cg(system, y - system @ x, atol=0, maxiter=100, M=_operator(rough, len(y)))[0]
        return x


class _Inverse:
    """A, the inverse of ``modes @ modes.T + diag(ridges)``: a diagonal minus a low rank."""

    def __init__(self, modes: FloatArray, ridges: FloatArray) -> None:
        scaled = modes / np.sqrt(ridges)[:, np.newaxis]
        core = (inner_products(scaled) + np.eye(modes.shape[1])).T
        cholesky(core)
        if modes.size:
            scaled = linalg.solve_triangular(core, scaled.T, trans="T").T
        self._ridges, self._factor = ridges, scaled / np.sqrt(ridges)[:, np.newaxis]
        self._squares = np.einsum("ij,ij->i", self._factor, self._factor)
        self.diagonal = np.maximum(1 / ridges - self._squares, 1e-15 / ridges)

    def __call__(self, x: FloatArray) -> FloatArray:
        return np.asarray(x / self._ridges - self._factor @ (x @ self._factor))

    def spread(self, errors: FloatArray) -> FloatArray:
        """The sum over j ≠ i of (A_ij / A_ii)² errors_j."""
        inner = self._factor.T @ (errors[:, np.newaxis] * self._factor)
        sums = np.einsum("ij,ij->i", self._factor @ inner, self._factor)
        return np.asarray((sums - self._squares**2 * errors) / self.diagonal**2)


def _operator(function: Callable[[FloatArray], FloatArray], size: int) -> Any:
    return LinearOperator((size, size), function, dtype=np.float64)
