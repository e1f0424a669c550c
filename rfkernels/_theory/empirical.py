"""What one Gram matrix tells about any kernel, on any data."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from rfkernels._base.checks import (
    FloatArray,
    check_gram,
    check_real,
    is_precomputed,
    numeric_array,
    real_array,
)
from rfkernels._base.samples import by_rows
from rfkernels._kernels.base import Kernel, check_kernel, read
from rfkernels._solvers.arrays import Scaling, cholesky
from rfkernels._targets.target import Target
from rfkernels._theory.decompositions import graded_eigenvalues, require_room, require_semidefinite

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
    sizes = Scaling.of(diagonal, np.ones(len(y)))
    for share in data.roundings:
        factor = gram.copy().T
        np.fill_diagonal(factor, diagonal + share * sizes.trace / sizes.factors)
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
    return _eigenvalues(data)[0] / max(len(data), 1)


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

    Warns
    -----
    LinAlgWarning
        When `alpha` is so small that rounding errors count as directions.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(1, n_keys=1, d=3)
    >>> round(rk.effective_dimension(rk.AttentionKernel(), X, alpha=3.0), 6)
    0.25
    """
    ridge = check_real(alpha, "alpha", minimum=0, exclusive=True)
    eigenvalues, noise = _eigenvalues(read_data(kernel, X))
    fitted = eigenvalues / (eigenvalues + ridge)
    dimension, certain = float(fitted.sum()), float(fitted[eigenvalues > noise].sum())
    if certain < 0.99 * dimension:
        warnings.warn(
            f"Digits are lost: at alpha={ridge:g}, eigenvalues below {noise:.1g} count, and those "
            f"may be rounding errors. The others give {certain:.4g}. Use a larger alpha.",
            linalg.LinAlgWarning,
            stacklevel=2,
        )
    return dimension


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
    require_room(len(data), 2, _LARGEST_MATRIX)
    if data.kernel is None and len(data):
        check_gram(real_array(data.samples, "X"))
    return data


def _eigenvalues(data: GramSource) -> tuple[FloatArray, float]:
    """Those of the Gram matrix, falling, and the size that rounding alone can give one."""
    if not (n := len(data)):
        return np.empty(0), 0.0
    gram = data.gram()
    sizes = Scaling.of(gram.diagonal(), np.ones(n))
    # The entries' errors add up as a random matrix's do, and the solver has its own.
    noise = sizes.trace * (2 * data.roundings[0] / math.sqrt(n) + 1e-15)
    if sizes.heavy.any():
        return graded_eigenvalues(gram), noise
    # The transpose is the same matrix in the order in which LAPACK can overwrite it.
    rising = linalg.eigvalsh(gram.T, overwrite_a=True, check_finite=False)
    require_semidefinite(rising)
    return np.maximum(rising[::-1], 0), noise
