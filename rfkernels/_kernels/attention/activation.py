"""An activation, the one object in which attention kernels differ, and its exact batch."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._base.messages import compose, sample_name
from rfkernels._gram.batch import RESCALE, Advice, Batch, log_scales_for, require_in_range
from rfkernels._kernels.attention.every_query import EveryQuery
from rfkernels._kernels.attention.geometry import AllPairs, QueriesAndKeys, one_query_pairs
from rfkernels._kernels.attention.head_loop import HeadLoop
from rfkernels._kernels.attention.pair_batches import (
    OneQuery,
    PairBatch,
    Side,
    parts_of,
    working_type,
)
from rfkernels._kernels.attention.terms import Extent, Output, Summand, WeightLaw
from rfkernels._kernels.base import Request
from rfkernels._simd.lookups import LOOKUP_COST
from rfkernels.exceptions import AccuracyWarning, NumericalError, UnsupportedError

Elementwise = Callable[[FloatArray], FloatArray]

# That of a ReLU 6 deviations below zero. Beyond, a matrix is no longer semidefinite to 1e-9.
_LEAST_TRUE_SIZE = 1e-4
_COST_OF_SERIES = 300  # Multiply-adds in self-attention, over the cube of the length.
_LARGEST_LOG_SCALE = 1e9  # Rounding then moves an entry by about a millionth.


class HeadRule(ABC):
    """How a sampled head turns one query's scores, along the last axis, into weights of keys."""

    compiled: HeadLoop | None = None  # The whole head. Without it, `attention` serves.
    advice = Advice(
        "scale the tokens down, or lower weight_variance",
        nearly_diagonal=compose("Raise offset, or {}.", RESCALE),
        nearly_constant=compose("Bring offset nearer to 0, or {}.", RESCALE),
    )

    @abstractmethod
    def attention(self, scores: FloatArray) -> FloatArray: ...

    @abstractmethod
    def gradient(self, scores: FloatArray, values: FloatArray) -> FloatArray:
        """The gradient in the scores of ``sum(attention(scores) * values)``."""

    def heavy_tail(self, sigma: float, width: int, head_dim: int | None) -> str | None:
        """Why `width` heads misjudge their own variance, if scores deviate by up to `sigma`."""
        return None


class Activation(HeadRule, Summand):
    """A function of each score alone, with its kernel's term G <k, k'> and its tangent kernel's.

    G is E[act(score) act(score')].
    """

    slope: Elementwise | None = None  # The derivative, for the tangent kernel of sampled heads.

    @abstractmethod
    def __call__(self, scores: FloatArray) -> FloatArray:
        """The function itself, in NumPy."""

    def as_requested(self, request: Request) -> Self:
        """A copy that gives the terms of the kernel, or of its tangent kernel."""
        twin = copy.copy(self)
        twin.tangent = request.tangent
        return twin

    def prepare(self, tokens: QueriesAndKeys, law: WeightLaw, request: Request) -> Batch:
        """The exact kernel's batch. Override this where the sum over pairs has a shortcut."""
        if self.tangent >= len(self.loops):
            raise UnsupportedError(f"The activation {type(self).__name__} has no tangent kernel.")
        return prepare_pairs(tokens, [Output(self, law)], self.advice, request)

    def entry_cost(self, tokens: QueriesAndKeys, pairs: float) -> float:
        """The multiply-adds of an entry by `prepare`, roughly, if a sample has this many pairs."""
        by_series = _COST_OF_SERIES * pairs**1.5 if tokens.has_several_queries else np.inf
        return float(min(pairs**2 * (self.loop_cost + LOOKUP_COST), by_series))

    def attention(self, scores: FloatArray) -> FloatArray:
        return np.asarray(self(scores) / scores.shape[-1])

    def gradient(self, scores: FloatArray, values: FloatArray) -> FloatArray:
        assert self.slope is not None
        return np.asarray(self.slope(scores) * (values / scores.shape[-1]))


def prepare_pairs(
    tokens: QueriesAndKeys, sums: list[Output], advice: Advice, request: Request
) -> PairBatch:
    """The batch of sums over pairs of pairs, which share dot products. `tokens` are overwritten."""
    name, dtype = tokens.counted(request.name), request.dtype
    if tokens.shares_keys:
        geometry = AllPairs.of(tokens)
        sums = [Output(term.fitted(parts_of(geometry), law, name), law) for term, law in sums]
    else:
        pairs, sizes = one_query_pairs(tokens)
        sums = [Output(term.fitted([(pairs, sizes)], law, name), law) for term, law in sums]

    def divided_by(scales: FloatArray) -> tuple[PairBatch, Sequence[Extent]]:
        if tokens.shares_keys:
            batch = EveryQuery.of(sums, geometry, dtype, scales)
            return batch, list(batch.extents())
        working, both = working_type(sums, dtype), zip(sums, scales, strict=True)
        results = [each.factors(pairs, sizes, working, own) for each, own in both]
        factors, extents = zip(*results, strict=True)
        return OneQuery(sums, Side(pairs.astype(working), list(factors)), dtype=dtype), extents

    batch, extents = divided_by(np.zeros((len(sums), len(tokens.query_offsets) - 1)))
    if request.rescalable:
        scales = log_scales_for(np.array([extent.log_peaks for extent in extents]))
        if (lost := (np.abs(scales) > _LARGEST_LOG_SCALE).any(axis=0)).any():
            template = (
                "The exponents of the kernel on {} are beyond 1e9, so even under normalized() its "
                "values are lost to rounding. Scale the tokens down, or lower weight_variance or "
                "bias."
            )
            raise NumericalError(compose(template, sample_name(lost.argmax(), name)))
        if scales.any():
            batch, extents = divided_by(scales)
            batch = replace(batch, log_scales=scales if batch.outputs else scales[0])

    warnings = []
    for extent in extents:
        require_in_range(extent.ceilings, dtype, name, advice.overflow)
        if extent.largest_size < _LEAST_TRUE_SIZE * extent.largest_weight:
            template = (
                "The heads are all but silent on {}: every score lies so far below zero that the "
                "kernel's values may be smaller than their rounding errors. Bring the bias nearer "
                "to 0, or raise weight_variance."
            )
            warnings.append(AccuracyWarning(compose(template, name), argument=request.name))
    resolution = sum((each.summand.resolution for each in sums), ())
    return replace(batch, advice=advice, warnings=tuple(warnings), resolution=resolution)
