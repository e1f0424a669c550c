"""The kernel of a layer with finitely many random heads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rfkernels._checks import FloatArray, check_integer
from rfkernels._kernels.attention import AttentionBase
from rfkernels._kernels.base import Kernel, result_array
from rfkernels._kernels.finite_layers import ACTIVATIONS, AttentionLayer, Layer, MLPLayer
from rfkernels._kernels.finite_panels import (
    add_up_panels,
    fits_in_panels,
    refuse_overflow,
    squared_norms,
    write_features,
)
from rfkernels._kernels.heads import check_seed
from rfkernels._kernels.mlp import MLPKernel
from rfkernels._kernels.tokens import split_tokens
from rfkernels._memory import require_memory
from rfkernels._progress import Progress, progress_bar
from rfkernels._sequences import Sequences
from rfkernels._threads import thread_count


class FiniteKernel(Kernel):
    """The mean over `width` sampled heads, of which an exact kernel is the limit.

    Build one with ``kernel.finite(width)``.

    Parameters
    ----------
    kernel : kernel
        The exact kernel, whose parameters give the distribution of the weights.
    width : int
        The number of heads, or of hidden units for `MLPKernel`.
    seed : int
        Names the same heads for good; a smaller width is a prefix of a larger one.
    head_dim : int, optional
        The inner dimension of separate query and key matrices. Attention kernels only.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
    >>> rk.AttentionKernel().finite(100, seed=1)(X).shape
    (5, 5)
    """

    def __init__(
        self, kernel: Kernel, width: int, *, seed: int = 0, head_dim: int | None = None
    ) -> None:
        self.kernel = kernel
        self.width = width
        self.seed = seed
        self.head_dim = head_dim

    def features(self, X: object) -> FloatArray:
        """Compute the random features F, for which ``F @ F.T`` is this kernel's Gram matrix.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences

        Returns
        -------
        ndarray of shape (n, width * (d + 1)), or (n, width) for `MLPKernel`
            The heads' outputs side by side, divided by the square root of the width.

        Examples
        --------
        >>> import numpy as np
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> finite = rk.AttentionKernel().finite(100)
        >>> F = finite.features(X)
        >>> F.shape, np.allclose(F @ F.T, finite(X))
        ((5, 400), True)
        """
        return self._features(self._prepare(self._read(X)), thread_count(None))

    def _exact(self) -> Kernel:
        if not isinstance(self.kernel, Kernel) or isinstance(self.kernel, FiniteKernel):
            raise ValueError(f"Only an exact kernel has finite widths, got {self.kernel!r}.")
        return self.kernel

    def _read(self, X: object, name: str = "X") -> Sequences:
        return self._exact()._read(X, name)

    def _check_match(self, X: Sequences, Y: Sequences, names: tuple[str, str] = ("X", "Y")) -> None:
        self._exact()._check_match(X, Y, names)

    def _prepare(
        self, sequences: Sequences, dtype: DTypeLike = np.float64, name: str = "X"
    ) -> Layer:
        kernel = self._exact()
        width, seed = check_integer(self.width, "width", minimum=1), check_seed(self.seed)
        n, length, d = sequences.shape
        dtype = np.dtype(dtype)
        if isinstance(kernel, AttentionBase) and kernel._activation in ACTIVATIONS:
            head_dim = self.head_dim
            if head_dim is not None:
                head_dim = check_integer(head_dim, "head_dim", minimum=1)
            settings = kernel._settings(d)
            tokens = split_tokens(sequences, settings, name)
            return AttentionLayer(
                width, seed, tokens, settings, kernel._activation, head_dim, dtype=dtype
            )

        if not isinstance(kernel, MLPKernel):
            raise ValueError(f"{type(kernel).__name__} has no finite-width features.")
        if self.head_dim is not None:
            raise ValueError(f"head_dim is for attention kernels; {kernel!r} has no heads.")
        inputs = np.column_stack([sequences.tokens.reshape(n, length * d), np.ones(n)])
        return MLPLayer(width, seed, inputs, 1 / (length + 1), dtype=dtype)

    def _feature_count(self, x: Layer) -> int:
        return x.width * x.features_per_head

    def _features(self, x: Layer, n_threads: int = 1) -> FloatArray:
        shape = len(x), self._feature_count(x)
        require_memory(
            8 * shape[0] * shape[1],
            f"A {shape[0]:,} x {shape[1]:,} feature matrix",
            "Pass fewer sequences at a time, or ask for the Gram matrix, which never holds it.",
        )
        features = np.empty(shape)
        write_features([x], range(x.width), features, n_threads)
        return features

    def _block(self, x: Layer, y: Layer) -> FloatArray:
        block = np.empty((len(x), len(y)))
        add_up_panels(x, None if y is x else y, block, n_threads=1)
        with np.errstate(over="ignore"):
            refuse_overflow(block.astype(x.dtype, copy=False))
        return block

    def _diagonal(self, x: Layer) -> FloatArray:
        return squared_norms(x)

    def _gram(
        self,
        x: Layer,
        y: Layer | None = None,
        *,
        dtype: DTypeLike = np.float64,
        n_jobs: int | None = None,
        progress: Progress = False,
        out: NDArray[Any] | None = None,
        block: Callable[[Layer, Layer], FloatArray] | None = None,
    ) -> NDArray[Any]:
        # Tiles compute a sequence's features again and again, but touch each entry only once and
        # need no workspace that grows with n.
        if block or isinstance(out, np.memmap) or not fits_in_panels([x] if y is None else [x, y]):
            return super()._gram(
                x, y, dtype=dtype, n_jobs=n_jobs, progress=progress, out=out, block=block
            )
        out = result_array(out, (len(x), len(x if y is None else y)), np.dtype(dtype))
        with progress_bar(x.width * out.size, progress) as advance:
            add_up_panels(x, y, out, thread_count(n_jobs), advance)
        return out


def exact_kernel(kernel: object) -> object:
    """The kernel that a finite one samples. Anything else is returned as it is."""
    return kernel.kernel if isinstance(kernel, FiniteKernel) else kernel
