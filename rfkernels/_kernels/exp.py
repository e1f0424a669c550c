"""The kernel of exponential attention."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._checks import FloatArray
from rfkernels._kernels.attention import AttentionBase
from rfkernels._kernels.pairs import Scores, Terms, sum_pairs
from rfkernels._loops.exp import add_exp_terms


class ExpAttentionKernel(AttentionBase):
    """The infinite-width kernel of attention with exp scores and no normalisation (ERFA).

    A head draws W with independent N(W0, v) entries, and maps a sequence to the mean over its
    (query, key) pairs of ``exp(q @ W @ k) * k``. With h = q @ W0 @ k and s^2 = v |q|^2 |k|^2, the
    kernel is the mean over pairs from each sequence of::

        exp(h + h' + (s^2 + s'^2) / 2 + v <q, q'> <k, k'>) <k, k'>

    With the defaults it overflows from token norm 6.1 (3.5 in float32), which is an error.

    Parameters
    ----------
    bias : float, or array of shape (d, d) or (d + 1, d + 1)
        The mean W0, as for `BiasedAttentionKernel`.
    weight_variance : float
        The variance v of each weight.
    offset : float
        The constant appended to every token.
    query : {"first", "mean", "all"}
        As for `AttentionKernel`. "all" costs the fourth power of the length.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(2, n_keys=1, d=3)
    >>> rk.ExpAttentionKernel().diag(X).round(4).tolist()  # 2 e^2
    [14.7781, 14.7781]
    """

    _activation = "exp"
    _overflow_remedy = (
        "it grows as exp(2 * weight_variance * norm^4) in the token norm. Scale the tokens down, "
        "as preprocessing.UnitTokens does, or lower weight_variance or bias"
    )

    def __init__(
        self,
        bias: ArrayLike = 0.0,
        *,
        weight_variance: float = 0.25,
        offset: float = 1.0,
        query: str = "first",
    ) -> None:
        self.bias = bias
        self.weight_variance = weight_variance
        self.offset = offset
        self.query = query

    @staticmethod
    def _weigh(scores: Scores) -> Terms:
        sigmas = np.exp(scores.log_sigmas)
        in_base_two = sigmas * math.sqrt(math.log2(math.e))
        table = np.column_stack([in_base_two, -(in_base_two**2) / 2])
        return Terms(sigmas * (scores.shifts + sigmas), table)

    def _block(self, x: Any, y: Any) -> FloatArray:
        return sum_pairs(add_exp_terms, x, y)
