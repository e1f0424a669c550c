"""ReLU attention with centred weights."""

from dataclasses import KW_ONLY

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._gram.batch import Batch
from rfkernels._kernels.activations.relu_self_attention import ReLUSelfAttention
from rfkernels._kernels.attention.activation import Activation
from rfkernels._kernels.attention.geometry import QueriesAndKeys
from rfkernels._kernels.attention.head_loop import head_loop
from rfkernels._kernels.attention.kernel import AttentionBase
from rfkernels._kernels.attention.pair_loop import Strip, pair_loop
from rfkernels._kernels.attention.terms import PairWeights, Scores, WeightLaw
from rfkernels._kernels.base import Request
from rfkernels._kernels.parameters import parameter, positive
from rfkernels._simd.coefficients import (
    CENTRAL_KAPPA,
    CENTRAL_TANGENT,
    KAPPA_32,
    OUTER_KAPPA,
    OUTER_TANGENT,
)
from rfkernels._simd.functions import four_kappa, four_tangent, polynomial
from rfkernels._simd.jit import inlined
from rfkernels._simd.vectors import (
    Vector,
    absolute,
    by_precision,
    filled,
    fma,
    largest,
    load,
    maximum,
    minimum,
    smallest,
)


def _by_hundredths(ladder: tuple[tuple[float, FloatArray], ...]) -> tuple[FloatArray, IntArray]:
    """Concatenate polynomial fits, and index the shortest that covers each hundredth."""
    reaches = [round(100 * reach) for reach, _ in ladder]
    ends = np.cumsum([0] + [len(coefficients) for _, coefficients in ladder])
    fits = np.searchsorted(reaches, np.arange(reaches[-1]), side="right")
    return np.concatenate([fit for _, fit in ladder]), np.column_stack([ends[fits], ends[fits + 1]])


_CENTRAL, _CENTRAL_SPANS = _by_hundredths(CENTRAL_KAPPA)
_OUTER, _OUTER_SPANS = _by_hundredths(OUTER_KAPPA)
_CENTRAL_TANGENT, _CENTRAL_TANGENT_SPANS = _by_hundredths(CENTRAL_TANGENT)
_OUTER_TANGENT, _OUTER_TANGENT_SPANS = _by_hundredths(OUTER_TANGENT)
_COST_OF_POWERS = 100  # Multiply-adds for a pair of tokens in self-attention.


@pair_loop
def add_relu_terms(strip: Strip, query_cosines: Vector) -> Vector:
    """Sum the ReLU kernel's terms t kappa(s t), for query cosine s and key cosine t.

    A strip takes the shortest polynomial that covers its range of |rho|: one about 0 if |s|, which
    bounds |rho|, allows it, and else one about 1. In float32 the longest is short enough.
    """
    hundredths = int(100 * largest(absolute(query_cosines)))
    sums = filled(query_cosines, 0.0)
    if by_precision(sums, True, False) and hundredths < len(_CENTRAL_SPANS):
        central = _CENTRAL[_CENTRAL_SPANS[hundredths, 0] : _CENTRAL_SPANS[hundredths, 1]]
        for row in range(len(strip.weights)):
            cosines = load(strip.key_cosines, row, strip.column)
            rho = cosines * query_cosines
            sums = fma(cosines * strip.weights[row], polynomial(rho * rho, central) + rho, sums)
    else:
        gap = _widest_gap(strip, query_cosines)
        outer = by_precision(sums, _OUTER[_OUTER_SPANS[gap, 0] : _OUTER_SPANS[gap, 1]], KAPPA_32)
        for row in range(len(strip.weights)):
            cosines = load(strip.key_cosines, row, strip.column)
            kappas = four_kappa(cosines * query_cosines, outer)
            sums = fma(cosines * strip.weights[row], kappas, sums)
    return sums * 0.25


@pair_loop
def add_relu_tangents(strip: Strip, query_cosines: Vector) -> Vector:
    """Sum the NTK's terms t (kappa + rho kappa') at rho = s t, with polynomials as above."""
    hundredths = int(100 * largest(absolute(query_cosines)))
    sums = filled(query_cosines, 0.0)
    if hundredths < len(_CENTRAL_TANGENT_SPANS):
        span = _CENTRAL_TANGENT_SPANS[hundredths]
        central = _CENTRAL_TANGENT[span[0] : span[1]]
        for row in range(len(strip.weights)):
            cosines = load(strip.key_cosines, row, strip.column)
            rho = cosines * query_cosines
            tangents = fma(rho, 2.0, polynomial(rho * rho, central))
            sums = fma(cosines * strip.weights[row], tangents, sums)
    else:
        span = _OUTER_TANGENT_SPANS[_widest_gap(strip, query_cosines)]
        outer = _OUTER_TANGENT[span[0] : span[1]]
        for row in range(len(strip.weights)):
            cosines = load(strip.key_cosines, row, strip.column)
            tangents = four_tangent(cosines * query_cosines, outer)
            sums = fma(cosines * strip.weights[row], tangents, sums)
    return sums * 0.25


@inlined
def _widest_gap(strip: Strip, query_cosines: Vector) -> int:
    """Bound 1 - |rho| in hundredths. A negative key cosine simply asks for the whole range."""
    least = filled(query_cosines, 1.0)
    for row in range(len(strip.weights)):
        least = minimum(least, load(strip.key_cosines, row, strip.column))
    return min(int(100 - 100 * smallest(least * absolute(query_cosines))), 99)


@head_loop
def relu(scores: Vector) -> Vector:
    return maximum(0.0, scores)  # In this order, NaN stays NaN.


class ReLU(Activation):
    """ReLU, with the exact terms of weights without a bias."""

    compiled, loops = staticmethod(relu), (add_relu_terms, add_relu_tangents)

    def __call__(self, scores: FloatArray) -> FloatArray:
        return np.maximum(scores, 0.0)

    @staticmethod
    def slope(scores: FloatArray) -> FloatArray:
        return (scores > 0).astype(np.float64)

    def weigh(self, scores: Scores) -> PairWeights:
        return PairWeights(scores.log_sigmas)

    def prepare(self, tokens: QueriesAndKeys, law: WeightLaw, request: Request) -> Batch:
        assert not law.bias.any(), "A bias needs ShiftedReLU."
        if tokens.cross or not tokens.shares_keys:
            return super().prepare(tokens, law, request)
        return ReLUSelfAttention.of(tokens, law.variance, self.advice, request)

    def entry_cost(self, tokens: QueriesAndKeys, pairs: float) -> float:
        if tokens.cross or not tokens.shares_keys:
            return super().entry_cost(tokens, pairs)
        return _COST_OF_POWERS * (len(tokens.keys) / (len(tokens.query_offsets) - 1)) ** 2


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
        The variance v of each weight. With ReLU and no bias it only scales the kernel.
    offset : float
        The constant appended to every token.
    query : {"first", "last", "mean", "all"}
        "first", "last": that token is the query, and the others are keys. "mean": the mean token
        is the query, and all tokens are keys. "all": self-attention, averaged over the queries,
        or with one sample for each query if the input is a `PerToken`.
    causal : bool
        With ``query="all"``, each token attends only to itself and to those before it.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)  # Shape (5, 1 + 4, 3).
    >>> rk.AttentionKernel()(X).shape
    (5, 5)
    """

    # Declared again for a constructor of its own, which a TypeError then names.
    _: KW_ONLY
    weight_variance: float = parameter(default=0.25, check=positive)

    _activation = ReLU()
