"""Measure how fast a finite width approaches the exact kernel."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray, check_integer
from rfkernels._kernels.base import Kernel, read
from rfkernels._kernels.sampling.finite import FiniteKernel, sampled_layer
from rfkernels._kernels.sampling.layer import by_heads
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import thread_count
from rfkernels._solvers.arrays import inner_products

# The variance across heads is estimated from at least this many, however small the widths.
_FEWEST_HEADS = 512


@dataclass(frozen=True, eq=False)
class Convergence:
    """The error of the finite-width Gram matrix at each width.

    Attributes
    ----------
    widths : ndarray of shape (n_widths,)
    errors : ndarray of shape (n_widths,)
        The Frobenius norm of ``K_M - K``, relative to that of the exact matrix ``K``.
    expected_errors : ndarray of shape (n_widths,)
        The root mean square of that error over seeds, estimated from the variance across heads.
    """

    widths: IntArray
    errors: FloatArray
    expected_errors: FloatArray

    @property
    def slope(self) -> float:
        """The least-squares slope of log error against log width; -1/2 in theory."""
        if len(set(self.widths)) < 2 or not self.errors.all():
            raise ValueError("A slope needs two different widths, and errors above zero.")
        return float(np.polyfit(np.log(self.widths), np.log(self.errors), 1)[0])


def convergence(
    kernel: Kernel, X: object, widths: Iterable[int], *, seed: int = 0, head_dim: int | None = None
) -> Convergence:
    """Compare ``kernel.finite(width)(X)`` with ``kernel(X)`` at several widths.

    The widths share their heads, so all of them together cost as much as the largest.

    Parameters
    ----------
    kernel : kernel
        An exact kernel.
    X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
    widths : iterable of int
    seed : int
        Names the heads, as in ``kernel.finite``.
    head_dim : int, optional
        As in ``kernel.finite``. The errors then level off at the distance between this layer's own
        limit and the exact kernel, which `expected_errors` leaves out.

    Returns
    -------
    result
        With the arrays ``widths``, ``errors`` (relative, in Frobenius norm) and ``expected_errors``
        (from the variance across heads), and the fitted log-log ``slope``.

    Warns
    -----
    RuntimeWarning
        When the features are too heavy-tailed for `expected_errors` to be trusted.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(30, n_keys=4, d=8)
    >>> result = rk.convergence(rk.AttentionKernel(), X, [10, 100, 1000])
    >>> result.expected_errors.round(2).tolist(), round(result.slope, 1)
    ([0.6, 0.19, 0.06], -0.5)
    """
    checked = _check_widths(widths)
    finite = FiniteKernel(kernel, max(*checked, _FEWEST_HEADS), seed=seed, head_dim=head_dim)
    sequences = read(finite, X)
    layer, n = sampled_layer(finite, sequences), len(sequences)
    require_memory(3 * 8 * n**2, f"Comparing {n:,} x {n:,} matrices", "Pass fewer sequences.")
    exact = kernel(sequences)
    largest = float(exact.max(initial=0))
    if largest == 0:
        raise ValueError(
            "The exact Gram matrix of X is empty or zero, so no error is relative to it."
        )
    exact /= largest  # Fourth powers of the features must neither overflow nor underflow.

    total = np.zeros_like(exact)  # The sum of the Gram matrices of the heads seen so far.
    distances, squares, seen = {}, [], 0
    for group in by_heads([layer], thread_count(None)):
        group *= (layer.width / largest) ** 0.5
        heads = group.reshape(n, -1, layer.head.features)
        squares.append(_squared_gram_norms(heads))
        first, last = seen, seen + heads.shape[1]
        for stop in sorted({width for width in checked if first < width < last} | {last}):
            features = heads[:, seen - first : stop - first].reshape(n, -1)
            total += inner_products(features.T)
            seen = stop
            if seen in checked:
                distances[seen] = np.linalg.norm(total / seen - exact)

    head_squares = np.concatenate(squares)
    variance = max(head_squares.sum() - np.vdot(total, total) / seen, 0.0) / (seen - 1)
    if reason := layer.heavy_tail() or _rests_on_few(head_squares):
        warnings.warn(
            f"The features are heavy-tailed, so expected_errors cannot be trusted: {reason}",
            RuntimeWarning,
            stacklevel=2,
        )
    norm, widths_array = np.linalg.norm(exact), np.array(checked, dtype=np.int64)
    errors = np.array([distances[width] for width in checked]) / norm
    return Convergence(widths_array, errors, np.sqrt(variance / widths_array) / norm)


def _check_widths(widths: object) -> list[int]:
    listed = list(widths) if isinstance(widths, Iterable) else []
    if not listed:
        raise ValueError(f"widths must be a list of at least one integer, got {widths!r}.")
    return [check_integer(width, f"widths[{i}]", minimum=1) for i, width in enumerate(listed)]


def _squared_gram_norms(heads: FloatArray) -> FloatArray:
    """The squared Frobenius norm of each head's Gram matrix, from (n, heads, features) values."""
    # F F' and F' F have the same norm, so form the smaller.
    n, _, size = heads.shape
    features = heads.transpose(1, 0, 2) if n < size else heads.transpose(1, 2, 0)
    grams = features @ features.swapaxes(1, 2)
    squares: FloatArray = np.einsum("hij,hij->h", grams, grams)
    return squares


def _rests_on_few(head_squares: FloatArray) -> str | None:
    if np.count_nonzero(head_squares) < 10 or 2 * head_squares.max() >= head_squares.sum():
        return (
            f"it rests on at most a few of {len(head_squares):,} heads. "
            "Use a larger width, or a bias that silences fewer heads."
        )
    return None
