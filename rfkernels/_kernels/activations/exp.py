"""Attention with exp scores."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatArray, real_array
from rfkernels._base.messages import compose, worded
from rfkernels._gram.batch import RESCALE
from rfkernels._kernels.attention.activation import Activation
from rfkernels._kernels.attention.head_loop import head_loop
from rfkernels._kernels.attention.kernel import AttentionBase
from rfkernels._kernels.attention.pair_loop import Strip, pair_loop
from rfkernels._kernels.attention.terms import PairWeights, Scores
from rfkernels._kernels.parameters import parameter
from rfkernels._simd.functions import LOG2_E, exp2
from rfkernels._simd.jit import inlined
from rfkernels._simd.vectors import Vector, filled, fma, load, minimum, where

_WIDEST_SERIES = 300  # A variance. Beyond it the first coefficients would be lost as too small.


@inlined
def vector_exp(scores: Vector) -> Vector:
    powers = scores * LOG2_E
    return where(filled(powers, 1023.0) > powers, exp2(powers), math.inf)  # NaN fails the test.


@head_loop
def exponential(scores: Vector) -> Vector:
    return vector_exp(scores)


@pair_loop
def add_exp_terms(strip: Strip, query_cosines: Vector) -> Vector:
    return _strip_sum(strip, query_cosines, False)


@pair_loop
def add_exp_tangents(strip: Strip, query_cosines: Vector) -> Vector:
    return _strip_sum(strip, query_cosines, True)


@inlined
def _strip_sum(strip: Strip, query_cosines: Vector, tangent: bool) -> Vector:
    """Sum the terms t 2^(u u' s t - u^2/2 - u'^2/2), at most 1. The table holds u and -u^2/2.

    The tangent kernel's is that times 1 + u u' s t log(2).
    """
    slopes = query_cosines * load(strip.column_table, 0, strip.column)
    heights = load(strip.column_table, 1, strip.column)
    sums = filled(query_cosines, 0.0)
    for row in range(len(strip.weights)):
        cosines = load(strip.key_cosines, row, strip.column)
        rates, u = cosines * slopes, strip.row_table[row, 0]
        exponents = fma(rates, u, heights + strip.row_table[row, 1])
        # Rounding could lift the exponent of a huge u past overflow.
        terms = exp2(minimum(exponents, 1.0))
        if tangent:
            terms = terms * fma(rates, u * math.log(2), 1.0)
        sums = fma(cosines * strip.weights[row], terms, sums)
    return sums


class Exp(Activation):
    compiled, loops = staticmethod(exponential), (add_exp_terms, add_exp_tangents)
    slope = np.exp
    advice = Activation.advice._replace(
        overflow=compose(
            "it grows as exp(2 * weight_variance * norm^4) in the token norm. Scale the tokens "
            "down,{} or lower weight_variance or bias",
            worded(" as preprocessing.UnitTokens does,", ""),
        ),
        nearly_diagonal=compose("Lower weight_variance, or {}.", RESCALE),
    )

    def __call__(self, scores: FloatArray) -> FloatArray:
        return np.exp(scores)

    def weigh(self, scores: Scores) -> PairWeights:
        sigmas = np.exp(scores.log_sigmas)
        in_base_two = sigmas * math.sqrt(LOG2_E)
        table = np.column_stack([in_base_two, -(in_base_two**2) / 2])
        reaches = np.hypot(1.0, sigmas) if self.tangent else None
        return PairWeights(sigmas * (scores.shifts + sigmas), table, reaches)

    def series_tails(self, table: FloatArray) -> tuple[FloatArray, float]:
        """The squared coefficients are Poisson, of mean sigma^2."""
        mean = float(table[:, 0].max(initial=0)) ** 2 / LOG2_E
        if mean > _WIDEST_SERIES:
            return np.empty(0), 1.0
        counts = np.arange(1.0, 2 * _WIDEST_SERIES)  # The rest add up to less than 1e-50.
        squares = np.cumprod(np.append(math.exp(-mean), mean / counts[:-1]))
        tails = np.cumsum((squares * counts if self.tangent else squares)[::-1])[::-1]
        # Terms at rho = 0 are exp(-mean) of the largest. Stopping early must not cost their digits.
        return np.sqrt(np.where(tails > 1e-14, tails * math.exp(mean), tails)), 1.0

    def coefficients(self, table: FloatArray) -> Iterator[FloatArray]:
        sigmas, terms = table[:, 0] / math.sqrt(LOG2_E), np.exp2(table[:, 1])
        for n in count(1):
            yield terms * math.sqrt(n) if self.tangent else terms
            terms = terms * sigmas * (1 / math.sqrt(n))

    def heavy_tail(self, sigma: float, width: int, head_dim: int | None) -> str | None:
        remedy = "Scale the tokens down, or lower weight_variance or offset."
        least = 16 * sigma**2  # The variance is a mean of exp(4 * score).
        if head_dim is not None and head_dim <= least * (1 + 1e-9):
            return f"their variance is infinite unless head_dim exceeds {least:.3g}. {remedy}"
        # Half of that mean comes from scores more than 4 * sigma standard deviations out.
        if width * math.erfc(4 * sigma / math.sqrt(2)) / 2 < 1:
            return (
                f"scores have a standard deviation of up to {sigma:.3g}, so their variance comes "
                f"from heads too rare to be among {width:,}. {remedy}"
            )
        return None


class ExpAttentionKernel(AttentionBase):
    """The infinite-width kernel of attention with exp scores and no normalisation (ERFA).

    A head draws W with independent N(W0, v) entries, and maps a sequence to the mean over its
    (query, key) pairs of ``exp(q @ W @ k) * k``. With ``h = q @ W0 @ k`` and
    ``s^2 = v |q|^2 |k|^2``, the kernel is the mean over pairs from each sequence of::

        exp(h + h' + (s^2 + s'^2) / 2 + v <q, q'> <k, k'>) <k, k'>

    With the defaults it overflows from token norm 6.1 (3.5 in float32), which is an error.

    Parameters
    ----------
    bias : float, or array of shape (d, d) or (d + 1, d + 1)
        The mean W0, as for `BiasedAttentionKernel`.
    weight_variance, offset, query, causal
        As for `AttentionKernel`. The query "all" costs the third power of the length.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(2, n_keys=1, d=3)
    >>> rk.ExpAttentionKernel().diag(X).round(4).tolist()  # 2 e^2
    [14.7781, 14.7781]
    """

    bias: ArrayLike = parameter(default=0.0, check=real_array)

    _activation = Exp()
