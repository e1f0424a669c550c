"""The kernel of ReLU attention with centred weights."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rfkernels._checks import FloatArray
from rfkernels._kernels.attention import AttentionBase
from rfkernels._kernels.pairs import Scores, Terms, sum_pairs
from rfkernels._kernels.scales import require_in_range
from rfkernels._kernels.self_attention import WeightedTokens, self_attention_block
from rfkernels._kernels.tokens import split_tokens
from rfkernels._loops.relu import add_relu_terms
from rfkernels._sequences import Sequences


class AttentionKernel(AttentionBase):
    """The infinite-width kernel of ReLU attention with random query-key weights (RFA).

    A head draws W with independent N(0, v) entries, and maps a sequence to the mean over its
    (query, key) pairs of ``relu(q @ W @ k) * k``. The kernel is the expected inner product of two
    such features: the mean over pairs from each sequence of::

        v |q| |k| |q'| |k'| kappa(cos(q, q') cos(k, k')) <k, k'>
        kappa(r) = (r (pi - arccos r) + sqrt(1 - r^2)) / (2 pi)

    Parameters
    ----------
    weight_variance : float
        The variance v of each weight. Here it only scales the kernel.
    offset : float
        The constant appended to every token.
    query : {"first", "mean", "all"}
        "first": token 0 is the query, and the others are keys. "mean": the mean token is the
        query, and all tokens are keys. "all": self-attention, averaged over the queries.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)  # Shape (5, 1 + 4, 3).
    >>> rk.AttentionKernel()(X).shape
    (5, 5)
    """

    _activation = "relu"

    def __init__(
        self, *, weight_variance: float = 0.25, offset: float = 1.0, query: str = "first"
    ) -> None:
        self.weight_variance = weight_variance
        self.offset = offset
        self.query = query

    @staticmethod
    def _weigh(scores: Scores) -> Terms:
        return Terms(scores.log_sigmas, np.empty((len(scores.shifts), 0)))

    def _prepare(self, sequences: Sequences, dtype: DTypeLike = np.float64, name: str = "X") -> Any:
        settings = self._settings(sequences.tokens.shape[1])
        if settings.query != "all":
            return super()._prepare(sequences, dtype, name)
        split = split_tokens(sequences, settings, name)
        tokens = WeightedTokens.of(split.keys, split.key_offsets, settings.weight_variance)
        require_in_range(tokens.sizes(), np.dtype(dtype), name, self._overflow_remedy)
        return tokens

    def _block(self, x: Any, y: Any) -> FloatArray:
        if isinstance(x, WeightedTokens):
            return self_attention_block(x, y)
        return sum_pairs(add_relu_terms, x, y)
