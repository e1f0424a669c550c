"""What one Gram matrix tells about any kernel, on any data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg
from scipy.linalg import lapack

from rfkernels._base.checks import FloatArray, check_real, numeric_array, real_array
from rfkernels._base.precomputed import check_gram, is_precomputed
from rfkernels._base.token_labels import by_rows
from rfkernels._kernels.base import Kernel, check_kernel, read
from rfkernels._runtime.memory import require_memory
from rfkernels._solvers.arrays import cholesky, eigh
from rfkernels._solvers.sizes import Sizes
from rfkernels._targets.target import Target

_LARGEST_MATRIX = 46_340  # Beyond this, the count of entries overflows LAPACK's 32-bit integers.


def rkhs_norm_lower_bound(
    f: Callable[[Any], ArrayLike] | ArrayLike, kernel: Kernel | str, X: object
) -> float:
    """Bound a target's RKHS norm from below, by the least norm that interpolates it on `X`.

    This is ``sqrt(y @ inv(K) @ y)`` for ``y = f(X)``. It rises to the norm as `X` fills the space,
    and without limit if the target is outside the RKHS. K gets a ridge the size of its rounding
    errors, which can only lower the result.

    Parameters
    ----------
    f : Target, any function of X, or its values, of shape (n,)
    kernel : any kernel, or "precomputed"
    X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch
        With "precomputed", the Gram matrix, of shape (n, n).
        Use unit tokens to compare with `rkhs_norm`.

    Returns
    -------
    float
        A bound on the norm, not on its square.

    Examples
    --------
    >>> import rfkernels as rk
    >>> f, kernel = rk.targets.key_power([1, 0, 0], 2), rk.AttentionKernel()
    >>> X = rk.datasets.sphere_sequences(512, n_keys=4, d=3)
    >>> round(rk.rkhs_norm_lower_bound(f, kernel, X), 2), round(rk.rkhs_norm(f, kernel), 2)
    (2.89, 2.89)
    """
    data = read_data(kernel, X)
    y = data.values(f, X, "f")
    if not y.any():
        return 0.0
    gram = data.gram()
    diagonal = gram.diagonal().copy()
    if not gram.any():
        return math.inf
    # A sample far larger than the others has rounding errors of its own, and keeps them to itself.
    sizes = Sizes.of(diagonal, np.ones(len(y)))
    for share in data.roundings:
        factor = gram.copy().T
        np.fill_diagonal(factor, diagonal + share * sizes.trace / sizes.relief)
        try:
            cholesky(factor)
        except linalg.LinAlgError:
            continue
        return float(linalg.norm(linalg.solve_triangular(factor, y, trans="T")))
    raise ValueError(
        "The Gram matrix gives no bound: it is too inaccurate, or no kernel's. If it was computed "
        "in float32, pass it in that type."
    )


def empirical_spectrum(kernel: Kernel | str, X: object) -> FloatArray:
    """Compute the eigenvalues of ``kernel(X) / n``, which estimate the Mercer eigenvalues.

    Parameters
    ----------
    kernel : any kernel, or "precomputed"
    X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch
        With "precomputed", the Gram matrix, of shape (n, n).

    Returns
    -------
    ndarray of shape (n,)
        In descending order. Those that rounding takes below zero are zero.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(200, n_keys=16, d=16)
    >>> rk.empirical_spectrum(rk.AttentionKernel(), X)[:2].round(2).tolist()
    [0.23, 0.01]
    """
    data = read_data(kernel, X)
    if not len(data):
        return np.empty(0)
    gram = data.gram()
    if Sizes.of(gram.diagonal(), np.ones(len(gram))).heavy.any():
        return _graded_eigenvalues(gram) / len(gram)
    # The transpose is the same matrix in the order in which LAPACK can overwrite it.
    rising = linalg.eigvalsh(gram.T, overwrite_a=True, check_finite=False)
    require_semidefinite(rising)
    return np.asarray(np.maximum(rising[::-1], 0) / len(gram))


def effective_dimension(kernel: Kernel | str, X: object, *, alpha: float) -> float:
    """Count the directions that ridge regression fits: the trace of ``K @ inv(K + alpha * I)``.

    Parameters
    ----------
    kernel : any kernel, or "precomputed"
    X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch
        With "precomputed", the Gram matrix, of shape (n, n).
    alpha : float
        The ridge, as `KernelRidge` takes it. It must be positive.

    Returns
    -------
    float
        Between 0 and n.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(1, n_keys=1, d=3)
    >>> round(rk.effective_dimension(rk.AttentionKernel(), X, alpha=3.0), 6)
    0.25
    """
    ridge = check_real(alpha, "alpha", minimum=0, exclusive=True)
    spectrum = empirical_spectrum(kernel, X)
    eigenvalues = spectrum * len(spectrum)
    return float(np.sum(eigenvalues / (eigenvalues + ridge)))


def _graded_eigenvalues(gram: FloatArray) -> FloatArray:
    """Falling eigenvalues, the small ones of which the usual routine would lose beside the large.

    They are the squared singular values of a factor, which Jacobi's method finds to relative
    accuracy however unequal its rows are.
    """
    n = len(gram)
    require_memory(5 * 8 * n * n, f"Decomposing {n:,} very unequal sequences", "Use a subsample.")
    lengths = np.sqrt(np.abs(gram.diagonal()))[:, np.newaxis]
    gram /= np.where(lengths > 0, lengths, 1.0)
    gram /= np.where(lengths > 0, lengths, 1.0).T
    values, vectors = eigh(gram.T)
    require_semidefinite(values)
    factor = lengths * vectors * np.sqrt(values * (values > np.finfo(float).eps * values[-1]))
    singular, _, _, work, _, _ = lapack.dgejsv(factor, joba=2, jobu=3, jobv=3, jobr=0, jobp=1)
    return np.asarray(np.sort(singular * (work[0] / work[1]))[::-1] ** 2)


@dataclass(frozen=True)
class GramSource:
    """A kernel with its samples, or else a matrix."""

    kernel: Kernel | None
    samples: Any

    def __len__(self) -> int:
        return len(self.samples)

    def gram(self) -> FloatArray:
        """A matrix that may be overwritten."""
        if self.kernel is None:
            return np.array(self.samples, dtype=np.float64, order="C")
        return self.kernel(self.samples)

    def values(self, given: Any, X: object, name: str, most_axes: int = 1) -> FloatArray:
        """Read a value for each sample, or call the function that gives them."""
        if callable(given) and self.kernel is None:
            raise ValueError(
                f"With a precomputed matrix, {name} must be the values on its samples."
            )
        if callable(given):
            given, name = given(self.samples if isinstance(given, Target) else X), f"{name}(X)"
        array, n = real_array(by_rows(given, X, name), name), len(self)
        if array.shape == (n, 1):
            return array[:, 0]
        if array.shape[:1] != (n,) or array.ndim > most_axes or 0 in array.shape[1:]:
            raise ValueError(
                f"{name} must have a value for each of {n} samples, got {array.shape}."
            )
        return array

    @property
    def roundings(self) -> tuple[float, float]:
        """The typical relative error of an entry, and the worst that the kernels allow."""
        is_single = self.kernel is None and self.samples.dtype == np.float32
        return (1e-7, 1e-5) if is_single else (4e-15, 1e-12)


def read_data(kernel: Kernel | str, X: object) -> GramSource:
    if is_precomputed(kernel):
        data = GramSource(None, numeric_array(X, "X"))
        if data.samples.ndim != 2:
            raise ValueError(f"A precomputed X must have shape (n, n), got {data.samples.shape}.")
    else:
        checked = check_kernel(kernel)
        data = GramSource(checked, read(checked, X))
    n, remedy = len(data), "Use a subsample of X."
    require_memory(2 * 8 * n * n, f"Decomposing a {n:,} x {n:,} Gram matrix", remedy)
    if n > _LARGEST_MATRIX:
        raise ValueError(f"X has {n:,} sequences, but LAPACK takes {_LARGEST_MATRIX:,}. {remedy}")
    if data.kernel is None and n:
        check_gram(real_array(data.samples, "X"))
    return data


def require_semidefinite(rising: FloatArray) -> None:
    if len(rising) and rising[0] < -1e-4 * rising[-1]:
        raise ValueError(
            f"The matrix is no kernel's: it has an eigenvalue of {rising[0]:.3g}, where the "
            f"largest is {rising[-1]:.3g}. It may hold distances, and not inner products."
        )
