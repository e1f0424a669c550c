"""What the attention kernels share: their parameters, and the sum over pairs of keys."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from rfkernels._checks import FloatArray, check_choice, check_real, real_array
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.pairs import EveryQuery, OneQuery, Scores, Terms, make_pairs
from rfkernels._kernels.scales import require_in_range
from rfkernels._kernels.tokens import Settings, split_tokens
from rfkernels._sequences import Sequences

if TYPE_CHECKING:
    from rfkernels._kernels.finite import FiniteKernel


class AttentionBase(Kernel):
    """The kernel of a head with features ``mean(activation(q @ W @ k) * k)``."""

    _activation: ClassVar[str]
    _overflow_remedy: ClassVar[str] = "scale the tokens down, or lower weight_variance"

    weight_variance: float
    offset: float
    query: str

    def finite(self, width: int, *, seed: int = 0, head_dim: int | None = None) -> FiniteKernel:
        """Sample the attention layer whose limit this kernel is.

        Parameters
        ----------
        width : int
            The number of heads.
        seed : int
            Names the same heads for good; a smaller width is a prefix of a larger one.
        head_dim : int, optional
            Draw separate query and key matrices of this inner dimension, instead of one full
            matrix. The limit is this kernel only as `head_dim` grows too.

        Returns
        -------
        kernel
            A kernel like any other, which also has ``features(X)``.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> rk.AttentionKernel().finite(100).features(X).shape
        (5, 400)
        """
        from rfkernels._kernels.finite import FiniteKernel

        return FiniteKernel(self, width, seed=seed, head_dim=head_dim)

    @staticmethod
    @abstractmethod
    def _weigh(scores: Scores) -> Terms:
        """Turn the law of each pair's score into what this kernel's loop reads."""

    def _prepare(self, sequences: Sequences, dtype: DTypeLike = np.float64, name: str = "X") -> Any:
        settings, dtype = self._settings(sequences.tokens.shape[1]), np.dtype(dtype)
        split = split_tokens(sequences, settings, name)
        prepared: OneQuery | EveryQuery
        if settings.query == "all":
            prepared = EveryQuery(split.keys, split.key_offsets, settings, self._weigh, dtype)
            sizes = prepared.sizes()
        else:
            owners, counts = np.arange(len(sequences)), np.diff(split.key_offsets)
            pairs, sizes = make_pairs(split, owners, counts, settings, self._weigh, dtype)
            prepared = OneQuery(pairs)
        require_in_range(sizes, dtype, name, self._overflow_remedy)
        return prepared

    def _settings(self, d: int) -> Settings:
        return Settings(
            check_real(self.weight_variance, "weight_variance", minimum=0, exclusive=True),
            check_real(self.offset, "offset"),
            check_choice(self.query, "query", ("first", "mean", "all")),
            _mean_weights(getattr(self, "bias", 0.0), d),
        )


def _mean_weights(bias: object, d: int) -> FloatArray | None:
    """Expand `bias` to W0, or to None if that is zero."""
    given = real_array(bias, "bias")
    if not (given.any() or given.ndim) or d == 0:  # An empty list has no d.
        return None
    if given.ndim == 0:
        given = given * np.eye(d)
    if given.shape not in ((d, d), (d + 1, d + 1)):
        raise ValueError(
            f"bias must be a number or, for tokens of dimension d={d}, a matrix of shape "
            f"{(d, d)} or {(d + 1, d + 1)}; got shape {given.shape}."
        )
    mean = np.zeros((d + 1, d + 1))
    mean[: len(given), : len(given)] = given
    return mean if mean.any() else None
