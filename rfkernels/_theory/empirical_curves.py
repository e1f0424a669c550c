"""The learning curve of any kernel on a given sample, from one eigendecomposition.

Training on a random share p of the samples acts as training on all of them with larger ridges:
k_i = (α + (1 − p) v_i) / p, where v_i is the posterior variance of sample i given the others.
With A = (K + diag k)⁻¹, the error of a sample that is held out is then

    E_i = ((A y)_i / A_ii)² + (1 − p) / p · Σ_(j≠i) (A_ij / A_ii)² E_j.

If all samples are alike and p is small, this is the formula of `predict_test_error`. But under a
bias their sizes differ a hundredfold, and one ridge for all can be out by a factor of two.

Identical samples are one point, of which a binomial number of copies is drawn. With D of them, the
fit there moves from what the others predict by the gain g = D v / (D v + α) towards their mean
label. In general k = v E[1 − g] / E[g], and the factor before the sum is Var[g] / E[g]².
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, stats
from scipy.sparse.linalg import LinearOperator, cg, gmres

from rfkernels._base.checks import FloatArray, IntArray, bad_input, check_real, real_array
from rfkernels._base.parts import offsets_of, owners_of, positions_of
from rfkernels._kernels.base import Kernel
from rfkernels._solvers.arrays import cholesky, eigh, inner_products
from rfkernels._targets.target import Target
from rfkernels._theory.empirical import GramSource, require_room, require_semidefinite
from rfkernels._theory.spectra import effective_ridge
from rfkernels.exceptions import ParameterError

_UNLEARNED = 0.05  # Modes this far below the ridges act only through their diagonal.
_MOST_ROUNDS = 60


def empirical_learning_curve(
    kernel: Kernel | str, X: object, y: ArrayLike | Target, sizes: ArrayLike, *, alpha: float
) -> FloatArray:
    """Predict the test error of ridge regression at each training size, without training.

    The model is ``KernelRidge(kernel, alpha=alpha, fit_intercept=False)``, trained on samples
    drawn at random from `X` and tested on the others. The result approximates the mean over
    such draws. With a tiny `alpha` it is unreliable if the data have few dimensions, or many
    samples that are nearly identical. Those that are exactly so are allowed for.

    Parameters
    ----------
    kernel : any kernel, or "precomputed"
    X : array of shape (m, tokens, d), list of (tokens_i, d) arrays, or a batch
        With "precomputed", the Gram matrix, of shape (m, m).
    y : array of shape (m,) or (m, targets), or a function of X
        Centre it, to stand in for an intercept. Its noise counts as error.
    sizes : number, or array of them
        The numbers of training samples, from 1 to m - 1.
    alpha : float
        The ridge, as in ``(K + alpha * I) a = y``. It may be 0.

    Returns
    -------
    ndarray shaped like `sizes`
        The mean squared error, averaged over the targets. It is ``inf`` at a peak too high to
        estimate, as with no ridge and as many samples as the kernel has features.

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
        raise ParameterError(
            f"Each size must be from 1 to {m - 1:,}, to leave some of the {m:,} samples for "
            f"testing; got {counts[wrong].flat[0]:g}.",
            argument="sizes",
        )
    require_room(m, 6)
    subsets = _Subsets(data.gram(), targets.reshape(m, -1), ridge, data.roundings[0])
    return np.reshape([subsets.error(n / m) for n in counts.flat], counts.shape)


class _Subsets:
    """The mean test error of training on a random subset. Identical samples form one point."""

    def __init__(self, gram: FloatArray, labels: FloatArray, ridge: float, rounding: float) -> None:
        unit = float(np.abs(gram.diagonal()).max()) or 1.0
        gram /= unit
        sums = np.add.outer(gram.diagonal(), gram.diagonal())
        firsts = (np.abs(sums - 2 * gram) <= 10 * rounding * np.abs(sums)).argmax(axis=1)
        points, owners, self._counts = np.unique(firsts, return_inverse=True, return_counts=True)
        self._gram = gram[np.ix_(points, points)]
        self._targets = np.array([np.bincount(owners, y) / self._counts for y in labels.T])
        scatter = np.mean((labels - self._targets.T[owners]) ** 2, axis=1)
        self._label_variance = np.bincount(owners, scatter) / self._counts

        # A smaller ridge is lost in the rounding, and with a larger one the kernel is.
        least = max(1e-13 * float(np.median(gram.diagonal())), 1e-100)
        self._ridge = min(max(ridge / unit, least), 1e30)
        # Scaled to a unit diagonal, small samples have their modes near the top too.
        self._diagonal = np.abs(self._gram.diagonal()) + self._ridge
        roots = np.sqrt(self._diagonal)[:, np.newaxis]
        values, self._modes = eigh((self._gram / roots / roots.T).T)
        require_semidefinite(values)
        self._values = np.maximum(values, 0)
        self._modes *= roots * np.sqrt(self._values)  # The Gram matrix is modes @ modes.T.

    def error(self, share: float) -> float:
        draws = _Draws(self._counts, share, self._ridge)
        # Start from ridges that are one multiple of the points' diagonal entries.
        seen = float(np.mean(1 - (1 - share) ** self._counts))
        ridge = float(np.mean(self._ridge / self._diagonal / self._counts))
        equal = np.full(len(self._values), 1 / len(self._values))
        level = max(effective_ridge(self._values, equal, ridge, seen), 1e-13)
        first = int(np.searchsorted(self._values, _UNLEARNED * level))
        modes, rest = self._modes[:, first:], self._modes[:, :first]
        unlearned, new = np.einsum("ij,ij->i", rest, rest), level * self._diagonal
        for _ in range(_MOST_ROUNDS):
            ridges = new
            inverse = _Woodbury(modes, ridges + unlearned)
            variances = np.maximum(1 / inverse.diagonal - ridges, 1e-30 * self._diagonal)
            new = np.maximum(draws.ridges(variances), 1e-13 * self._diagonal)
            if np.abs(np.log(new / ridges)).mean() < 1e-3:
                break

        residuals = [self._solve(ridges, inverse, y) / inverse.diagonal for y in self._targets]
        gain_variance, label_noise = draws.fluctuations(variances)
        errors = np.mean(np.square(residuals), axis=0)
        errors += inverse.spread(label_noise * self._label_variance)
        if unit := np.abs(errors * inverse.diagonal).mean():
            # In these units no sample's equation outweighs the others, however large it is.
            units = unit / inverse.diagonal
            weights = gain_variance * units
            spread = _operator(lambda E: E - inverse.spread(weights * E) / units, len(units))
            relative, failed = gmres(spread, errors / units, atol=0, maxiter=10)
            if failed or relative.mean() < 0:
                return math.inf
            errors = units * relative
        kept, label_noise = draws.held_out(variances)
        errors = kept * errors + label_noise * self._label_variance
        return float(np.average(errors, weights=self._counts))

    def _solve(self, ridges: FloatArray, preconditioner: "_Woodbury", y: FloatArray) -> FloatArray:
        system = _operator(lambda x: self._gram @ x + ridges * x, len(y))
        x, inverse = np.zeros(len(y)), _operator(preconditioner, len(y))
        for _ in range(2):  # Each gains five digits.
            x += cg(system, y - system @ x, atol=0, maxiter=100, M=inverse)[0]
        return x


class _Draws:
    """Expectations over the binomial number of copies of each point in the training set."""

    def __init__(self, counts: IntArray, share: float, ridge: float) -> None:
        offsets = offsets_of(counts + 1)
        self._owners = owners_of(offsets, np.arange(offsets[-1]))
        self._drawn, counts = positions_of(offsets), counts[self._owners]
        self._ridge, self._others = ridge, np.maximum(counts - 1, 1)
        self._pmf = stats.binom.pmf(self._drawn, counts, share)
        self._pmf_of_others = stats.binom.pmf(self._drawn, counts - 1, share)
        # The variance of the mean of the labels drawn, over that of the labels.
        self._noise = (counts - self._drawn) / (np.maximum(self._drawn, 1) * self._others)

    def ridges(self, variances: FloatArray) -> FloatArray:
        gains, complements = self._gains(variances)
        return variances * self._mean(complements) / self._mean(gains)

    def fluctuations(self, variances: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The variance that each point adds to the others: from its error, and from its labels."""
        gains, _ = self._gains(variances)
        gains /= self._mean(gains)[self._owners]
        return self._mean((gains - 1) ** 2), self._mean(gains**2 * self._noise)

    def held_out(self, variances: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The weights of a point's error and of its label variance in a held-out copy's error."""
        gains, complements = self._gains(variances)
        parts = complements**2, 1 + 2 * gains / self._others + gains**2 * self._noise
        kept, noise = (np.bincount(self._owners, self._pmf_of_others * x) for x in parts)
        return np.asarray(kept, dtype=float), np.asarray(noise, dtype=float)

    def _gains(self, variances: FloatArray) -> tuple[FloatArray, FloatArray]:
        evidence = self._drawn * variances[self._owners]
        return evidence / (evidence + self._ridge), self._ridge / (evidence + self._ridge)

    def _mean(self, values: FloatArray) -> FloatArray:
        return np.asarray(np.bincount(self._owners, self._pmf * values), dtype=float)


class _Woodbury:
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
