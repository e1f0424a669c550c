"""The kernel of a layer with finitely many random heads."""

from __future__ import annotations

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, check_count, check_integer
from rfkernels._base.sequences import Sequences
from rfkernels._kernels.base import Kernel, read, takes_tables
from rfkernels._kernels.sampling.layer import Draw, Layer
from rfkernels._kernels.sampling.seeds import check_seed
from rfkernels._runtime.threads import thread_count


class Samplable(Kernel):
    """A kernel that has ``finite``.

    A class opts in with ``sampled=True``, which says that it is the limit of the layer that its
    `_sample` gives. That is not inherited, since a subclass may be another kernel.
    """

    _sampled = False

    def __init_subclass__(cls, *, sampled: bool = False) -> None:
        cls._sampled = sampled

    def _sample(self, sequences: Sequences, name: str, dtype: FloatType, draw: Draw) -> Layer:
        raise NotImplementedError

    def finite(self, width: int, *, seed: int = 0) -> FiniteKernel:
        """Sample the random features whose limit this kernel is.

        Parameters
        ----------
        width : int
            The number of hidden units.
        seed : int
            Names the same units for good; a smaller width is a prefix of a larger one.

        Returns
        -------
        kernel
            A kernel like any other, which also has ``features(X)``.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> rk.MLPKernel().finite(100).features(X).shape
        (5, 100)
        """
        return FiniteKernel(self, width, seed=seed)


class FiniteKernel(Samplable):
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
        return sampled_layer(self, X).rows(slice(None), thread_count(None))

    def _flattens(self) -> bool:
        return takes_tables(self.kernel)

    def _bind(self, sequences: Sequences, name: str, dtype: FloatType) -> Layer:
        if not (isinstance(self.kernel, Samplable) and self.kernel._sampled):
            raise ValueError(
                f"{self.kernel!r} has no finite-width features. Only an exact kernel has them, "
                "if its own class is declared with sampled=True."
            )
        width = check_integer(self.width, "width", minimum=1)
        draw = Draw(width, check_seed(self.seed), check_count(self.head_dim, "head_dim"))
        return self.kernel._sample(sequences, name, dtype, draw)


def sampled_layer(finite: FiniteKernel, X: object) -> Layer:
    """What `bind` gives for a finite kernel, with its heads in view."""
    return finite._bind(read(finite, X), "X", np.dtype(np.float64))
