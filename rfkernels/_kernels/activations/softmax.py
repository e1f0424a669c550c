"""Softmax attention. Its limit has no closed form, so its heads are sampled."""

import math
from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatArray, check_count, real_array
from rfkernels._base.samples import Samples
from rfkernels._gram.batch import Batch
from rfkernels._kernels.activations.exp import vector_exp
from rfkernels._kernels.attention.activation import HeadRule
from rfkernels._kernels.attention.head_loop import Activate, head_loop
from rfkernels._kernels.attention.kernel import AttentionBase
from rfkernels._kernels.base import Request, Traits
from rfkernels._kernels.combined import SampledWrapper
from rfkernels._kernels.parameters import non_negative, parameter, positive_integer
from rfkernels._kernels.sampling.sampled import SampledKernel
from rfkernels._kernels.sampling.seeds import LARGEST_HEAD_DIM, LARGEST_WIDTH, Draw, check_seed
from rfkernels._simd.jit import inlined
from rfkernels._simd.products import two_rows
from rfkernels._simd.vectors import LANES, Vector, filled, fma, load, maximum, store, where


def _exp_or_zero(scores: Vector) -> Vector:
    """Exp that is exactly 0 far down, where a floor would let a huge key through."""
    return where(scores < -340.0, 0.0, vector_exp(scores))


@inlined
def _find_softmax(
    activate: Activate,
    keys: FloatArray,
    probes: FloatArray,
    share: float,
    scores: FloatArray,
    attention: FloatArray,
) -> None:
    """Give each key the sum of its softmax weights, scaled as `share` scales a mean over keys."""
    size = keys.shape[1]
    for probe in range(len(probes)):
        peak, total = filled(keys, -math.inf), filled(keys, 0.0)
        for top in range(0, len(keys), 2):
            bottom = min(top + 1, len(keys) - 1)
            upper, lower = two_rows(keys, top, bottom, size, probes, probe * size * LANES, LANES)
            store(scores, top, 0, upper)
            store(scores, bottom, 0, lower)
            peak = maximum(peak, maximum(upper, lower))
        for key in range(len(keys)):
            weight = activate(load(scores, key, 0) - peak)
            store(scores, key, 0, weight)
            total = total + weight
        scale = share * len(keys) / total
        for key in range(len(keys)):
            earlier = load(attention, key, 0) if probe > 0 else filled(keys, 0.0)
            store(attention, key, 0, fma(load(scores, key, 0), scale, earlier))


class Softmax(HeadRule):
    compiled = staticmethod(head_loop(_exp_or_zero, _find_softmax))

    def attention(self, scores: FloatArray) -> FloatArray:
        weights: FloatArray = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        return weights

    def gradient(self, scores: FloatArray, values: FloatArray) -> FloatArray:
        weights = self.attention(scores)
        return np.asarray(weights * (values - np.sum(weights * values, axis=-1, keepdims=True)))


class SoftmaxAttentionKernel(AttentionBase, SampledKernel):
    """The kernel of `width` **sampled** softmax heads: an estimate of their infinite-width limit.

    A head draws W with independent N(W0, v) entries, and maps a sequence to the mean over its
    queries of ``softmax(q @ W @ keys.T) @ keys``. The kernel is the mean over heads of the inner
    product of two such features. Its limit has no closed form: entries are off by about
    `standard_error`, which falls as the square root of the width. With ``weight_variance=0`` all
    heads are the same, and the kernel is exact at the cost of one.

    Parameters
    ----------
    bias : float, or array of shape (d, d) or (d + 1, d + 1)
        The mean W0, as for `BiasedAttentionKernel`.
    width : int
        The number of heads.
    seed : int
        Names the same heads for good; a smaller width is a prefix of a larger one.
    head_dim : int, optional
        Draw separate query and key matrices of this inner dimension, instead of one full matrix.
    weight_variance : float
        The variance v of each weight. It may be 0. Scores are not divided by sqrt(d).
    offset, query, causal
        As for `AttentionKernel`.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
    >>> kernel = rk.SoftmaxAttentionKernel(width=1000)
    >>> kernel(X).shape, bool(kernel.standard_error(X).max() < 0.02)
    ((5, 5), True)
    """

    bias: ArrayLike = parameter(default=0.0, check=real_array)
    _: KW_ONLY
    width: int = parameter(default=4096, check=positive_integer, largest_saved=LARGEST_WIDTH)
    seed: int = parameter(default=0, check=check_seed)
    head_dim: int | None = parameter(
        default=None, check=check_count, largest_saved=LARGEST_HEAD_DIM
    )
    weight_variance: float = parameter(default=0.25, check=non_negative)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(mean_over_keys=False, finite=True)

    def prepare(self, samples: Samples, request: Request) -> Batch:
        own = self._checked()
        draw = request.draw or Draw(own.width, own.seed, None, own.head_dim)
        return super().prepare(samples, request._replace(draw=draw))

    def finite(  # type: ignore[override]
        self, width: int, *, seed: int | None = None, head_dim: int | None = None
    ) -> SampledWrapper:
        """Sample another number of the same kind of heads.

        Parameters
        ----------
        width : int
            The number of heads.
        seed, head_dim : int, optional
            By default this kernel's own.

        Returns
        -------
        kernel

        Examples
        --------
        >>> import rfkernels as rk
        >>> rk.SoftmaxAttentionKernel(seed=3).finite(10).seed
        3
        """
        seed = self.seed if seed is None else seed
        head_dim = self.head_dim if head_dim is None else head_dim
        return super().finite(width, seed=seed, head_dim=head_dim)

    def _rule(self, request: Request) -> HeadRule:
        return Softmax()
