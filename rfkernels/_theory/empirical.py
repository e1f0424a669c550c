"""Norm bounds, eigenvalues and effective dimensions from the Gram matrix of any kernel."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg
from scipy.linalg import lapack

from rfkernels._base.checks import (
    FloatArray,
    bad_input,
    check_gram,
    check_real,
    is_precomputed,
    numeric_array,
    real_array,
)
from rfkernels._base.labels import by_rows
from rfkernels._kernels.base import Kernel, check_kernel, read
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import blas_threads, thread_count
from rfkernels._solvers.arrays import (
    LARGEST_EIGH,
    RoundingWarning,
    Scaling,
    cholesky,
    eigh,
    rounding_level,
)
from rfkernels._targets.target import Target
from rfkernels.exceptions import InputError, NumericalError, UnsupportedError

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
    kernel, X
        As for `empirical_spectrum`. Use unit tokens to compare with `rkhs_norm`.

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
    data = GramSource(kernel, X)
    y = data.values(f, "f")
    if not y.any():
        return 0.0
    gram = data.gram()
    diagonal = gram.diagonal().copy()
    if not gram.any():
        return math.inf
    # A sample far larger than the others has larger rounding errors, and gets a larger ridge.
    scaling = Scaling.of(diagonal, np.ones(len(y)))
    for rounding in data.roundings:
        factor = gram.copy().T
        np.fill_diagonal(factor, diagonal + rounding * scaling.trace / scaling.factors)
        try:
            cholesky(factor)
        except linalg.LinAlgError:
            continue
        return float(linalg.norm(linalg.solve_triangular(factor, y, trans="T")))
    raise NumericalError(
        "The Gram matrix gives no bound: it is too inaccurate, or no kernel's. If it was computed "
        "in float32, pass it in that type."
    )


class TargetAlignment(NamedTuple):
    """The eigenvalues of a Gram matrix, and a target's share of energy on their eigenvectors."""

    eigenvalues: FloatArray
    alignment: FloatArray
    cumulative: FloatArray


def empirical_spectrum(
    kernel: Kernel | str,
    X: object,
    y: ArrayLike | Target | None = None,
    *,
    n_jobs: int | None = None,
) -> FloatArray | TargetAlignment:
    """Compute the eigenvalues of ``kernel(X) / n``, and how a target aligns with the eigenvectors.

    The eigenvalues estimate Mercer's. Ridge regression learns the leading eigenvectors first.

    Parameters
    ----------
    kernel : any kernel, or "precomputed"
    X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch
        With "precomputed", the Gram matrix, of shape (n, n).
    y : array of shape (n,) or (n, targets), or a function of X, optional
        It is not centred. With a `PerToken` it may be a list with an array for each sequence.
    n_jobs : int, optional
        As for calling a kernel.

    Returns
    -------
    eigenvalues : ndarray of shape (n,)
        In descending order. Those that rounding takes below zero are zero. Without `y` they come
        alone, and with it in a named tuple.
    alignment : ndarray of shape (n,) or (n, targets)
        ``(u @ y)**2 / (y @ y)`` for each eigenvector u. Of equal eigenvalues, only the sum of
        the shares is determined.
    cumulative : ndarray of shape (n,) or (n, targets)
        Its running sum, which ends at 1.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(200, n_keys=16, d=16)
    >>> rk.empirical_spectrum(rk.AttentionKernel(), X)[:2].round(2).tolist()
    [0.23, 0.01]
    >>> result = rk.empirical_spectrum(rk.AttentionKernel(), X, X[:, 0, 0])
    >>> result.cumulative[[0, 16]].round(1).tolist()  # The query's 16 modes follow the first.
    [0.0, 1.0]
    """
    data = GramSource(kernel, X, n_jobs)
    if y is None:
        return _decompose(data)[0] / max(len(data), 1)
    targets = data.values(y, "y", most_axes=2)
    if not (sizes := np.abs(targets).max(axis=0, initial=0)).all():
        raise bad_input("y", "has a target that is zero everywhere, and so has no energy to share.")
    targets = targets / sizes  # So that no square overflows or underflows.
    eigenvalues, vectors, _ = _decompose(data, vectors=True)
    energies = (vectors.T @ targets) ** 2
    alignment = energies / energies.sum(axis=0)
    return TargetAlignment(eigenvalues / len(data), alignment, alignment.cumsum(axis=0))


def effective_dimension(kernel: Kernel | str, X: object, *, alpha: float) -> float:
    """Count the directions that ridge regression fits: the trace of ``K @ inv(K + alpha * I)``.

    Parameters
    ----------
    kernel, X
        As for `empirical_spectrum`.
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
    eigenvalues, _, noise = _decompose(GramSource(kernel, X))
    fitted = eigenvalues / (eigenvalues + ridge)
    dimension, certain = float(fitted.sum()), float(fitted[eigenvalues > noise].sum())
    if certain < 0.99 * dimension:
        warnings.warn(
            f"Digits are lost: at alpha={ridge:g}, eigenvalues below {noise:.1g} count, and those "
            f"may be rounding errors. The others give {certain:.4g}. Use a larger alpha.",
            RoundingWarning,
            stacklevel=2,
        )
    return dimension


class GramSource:
    """A kernel with its validated samples, or else a precomputed matrix."""

    samples: Any

    def __init__(self, kernel: Kernel | str, X: object, n_jobs: int | None = None) -> None:
        self.n_jobs = thread_count(n_jobs)
        self.kernel, self.X = None if is_precomputed(kernel) else check_kernel(kernel), X
        self.samples = numeric_array(X, "X") if self.kernel is None else read(self.kernel, X)
        if self.kernel is None and self.samples.ndim != 2:
            raise bad_input("X", f"must have shape (n, n) if precomputed: {self.samples.shape}.")
        require_room(len(self), 2, _LARGEST_MATRIX)
        if self.kernel is None and len(self):
            check_gram(real_array(self.samples, "X"))
        # The typical relative error of an entry, and the worst that the kernels allow.
        is_single = self.kernel is None and self.samples.dtype == np.float32
        self.roundings = (1e-7, 1e-5) if is_single else (4e-15, 1e-12)

    def __len__(self) -> int:
        return len(self.samples)

    def gram(self) -> FloatArray:
        """The Gram matrix, which the caller may overwrite."""
        if self.kernel is None:
            return np.array(self.samples, dtype=np.float64, order="C")
        return self.kernel(self.samples, n_jobs=self.n_jobs)

    def values(self, given: Any, name: str, most_axes: int = 1) -> FloatArray:
        """Read a value for each sample, or call the function that gives them."""
        if callable(given) and self.kernel is None:
            raise bad_input(name, "must be the values on the samples of a precomputed matrix.")
        if callable(given):
            given, name = given(self.samples if isinstance(given, Target) else self.X), f"{name}(X)"
        array, n = real_array(by_rows(given, self.X, name), name), len(self)
        if array.shape == (n, 1) and most_axes == 1:
            return array[:, 0]
        if array.shape[:1] != (n,) or array.ndim > most_axes or 0 in array.shape[1:]:
            raise bad_input(name, f"must have a value for each of {n} samples, got {array.shape}.")
        return array


def _decompose(data: GramSource, vectors: bool = False) -> tuple[FloatArray, Any, float]:
    """Descending eigenvalues, their eigenvectors if asked for, and the values' rounding error."""
    if not (n := len(data)):
        return np.empty(0), None, 0.0
    if vectors:
        require_room(n, 4)
    gram = data.gram()
    scaling = Scaling.of(gram.diagonal(), np.ones(n))
    # The entries' errors add up as a random matrix's do, and the solver has its own.
    noise = scaling.trace * (2 * data.roundings[0] / math.sqrt(n) + 1e-15)
    with blas_threads(data.n_jobs):
        if scaling.heavy.any():
            values, basis, _ = graded_eigh(gram, vectors=vectors)
            whole = linalg.qr(basis)[0] if vectors else None  # With the null space.
            return np.pad(values, (0, n - len(values))), whole, noise
        # The transpose is the same matrix in the order in which LAPACK can overwrite it.
        if vectors:
            values, basis = eigh(gram.T)
        else:
            values = linalg.eigvalsh(gram.T, overwrite_a=True, check_finite=False)
    require_semidefinite(values)
    return np.maximum(values[::-1], 0), basis[:, ::-1] if vectors else None, noise


def require_room(n: int, copies: int, largest: int = LARGEST_EIGH) -> None:
    """Check that LAPACK and memory allow a decomposition with `copies` matrices of side `n`."""
    remedy = "Use a subsample of X."
    if n > largest:
        raise UnsupportedError(
            f"X has {n:,} samples, but LAPACK takes {largest:,}. {remedy}", argument="X"
        )
    require_memory(copies * 8 * n * n, f"Decomposing a {n:,} x {n:,} Gram matrix", remedy)


def require_semidefinite(ascending: FloatArray) -> None:
    if len(ascending) and ascending[0] < -1e-4 * ascending[-1]:
        raise InputError(
            f"The matrix is no kernel's: it has an eigenvalue of {ascending[0]:.3g}, where the "
            f"largest is {ascending[-1]:.3g}. It may hold distances, and not inner products."
        )


def graded_eigh(gram: FloatArray, *, vectors: bool) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The positive eigenvalues of a badly scaled matrix, to relative accuracy. Overwrites `gram`.

    They are the squared singular values of a factor, by Jacobi's method. With `vectors`, the
    eigenvectors follow twice: as they are, and in a form for products with kernel values, where a
    large sample would magnify the rounding of its row.
    """
    require_room(len(gram), 8 if vectors else 5)
    lengths = np.sqrt(np.abs(gram.diagonal()))[:, np.newaxis]
    lengths[lengths == 0] = lengths[lengths > 0].min()
    gram /= lengths
    gram /= lengths.T
    values, basis = eigh(gram.T)
    require_semidefinite(values)
    first = np.searchsorted(values, rounding_level(values[-1]))
    roots, basis, job = np.sqrt(values[first:]), basis[:, first:], 0 if vectors else 3
    singular, left, right, work, _, _ = lapack.dgejsv(
        lengths * basis * roots, joba=2, jobu=job, jobv=job, jobr=0, jobp=1
    )
    singular *= work[0] / work[1]
    return singular**2, left, (basis / lengths / roots) @ right * singular if vectors else right
