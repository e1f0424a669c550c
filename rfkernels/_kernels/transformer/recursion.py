"""The transformer's NNGP and NTK between two sequences' tokens, block by block.

Both are stored divided by the tokens' standard deviations. Those, and softmax's weights, come
from running the recursion on each sequence against itself.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.lookup import Vectors
from rfkernels._base.parts import Selection, cut, offsets_of, select_rows
from rfkernels._base.samples import Samples
from rfkernels._gram.batch import overflow
from rfkernels._kernels.attention.repeats import in_cheapest_form
from rfkernels._kernels.base import Request
from rfkernels._kernels.tokenwise.batch import (
    Stack,
    TokenBatch,
    aligned_empty,
    parallel_gap,
    stacks_of,
    visible_counts,
    write_cosines,
)
from rfkernels._kernels.tokenwise.sums import IDENTITY, RELU, Moments, attend, exp_moments
from rfkernels._kernels.transformer import steps
from rfkernels._kernels.transformer.architecture import Architecture
from rfkernels._kernels.transformer.steps import N_FACTORS, square_offsets
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import checkpoint, single_threaded_blas, thread_count
from rfkernels._simd.lookups import normalise
from rfkernels._simd.vectors import LANES

_LARGEST_EXP_SCALE = 25  # A branch has the size exp(score_scale^2).


class Recursion(NamedTuple):
    """The constants of the recursion for one architecture."""

    network: Architecture
    tangent: bool
    moments: Moments | None  # Of random attention.
    gain: float  # Of the attention branch, with the scale of the moments.

    @classmethod
    def of(cls, network: Architecture, tangent: bool) -> Self:
        scale, kind = network.score_scale, network.attention
        if kind == "exp" and scale > _LARGEST_EXP_SCALE:
            raise overflow(np.dtype(np.float64), f"keep score_scale at most {_LARGEST_EXP_SCALE}")
        if kind == "exp":
            moments, size = exp_moments(scale**2), math.exp(scale**2)
            return cls(network, tangent, moments, network.attention_gain * size)
        if kind == "softmax":
            return cls(network, tangent, None, network.attention_gain)
        moments = RELU if kind == "relu" else IDENTITY
        return cls(network, tangent, moments, network.attention_gain * scale)


class BlockWeights(NamedTuple):
    """A block's weights that depend on one sequence alone. Cached, a first axis is the block."""

    factors: FloatArray  # (tokens, 4), as in `steps`. In a stack, (4, slots).
    softmax: FloatArray  # Attention weights, packed or stacked. Empty for random attention.

    def in_stack(self, offsets: IntArray, stack: Stack) -> Self:
        weights = steps.gather_weights(self.softmax, offsets, stack)
        return type(self)(stack.gather(self.factors).T.copy(), weights)


def propagate(
    recursion: Recursion,
    units: Vectors,
    bounds: IntArray,
    stack: Stack,
    stacked: Vectors,
    blocks: Iterable[tuple[BlockWeights, BlockWeights]],
) -> FloatArray:
    """The kernel between some sequences' tokens and the `stacked` ones, after every block."""
    state = aligned_empty(1 + recursion.tangent, len(units), len(stacked))
    gap = parallel_gap(recursion.tangent)
    write_cosines(units, stacked, gap, state[0])
    state[1:] = state[0]
    moments, causal = recursion.moments, recursion.network.causal
    # Room for one sequence's sums and a spare, and for the tangent's series, which is the longest.
    longest = 0 if moments is None and stack.is_split else np.diff(bounds).max()
    sums = aligned_empty(len(state) + 1, longest, len(stacked))
    work = np.empty(0) if moments is None else moments.tangent.workspace(len(stacked), causal)
    for x, y in blocks:
        checkpoint()
        # An array that has crossed a process may be read-only, which Numba would compile anew for.
        factors, weights = (np.require(each, None, ["C", "W"]) for each in x)
        if moments is not None:
            layout = causal, stack.is_split
            steps.random_block(state, bounds, moments, *layout, factors, y.factors, gap, sums, work)
        elif stack.is_split:  # BLAS takes all the rows at once.
            sums = aligned_empty(*state.shape)
            for matrix, out in zip(state, sums, strict=True):
                steps.softmax_branch(matrix, bounds, weights, y.softmax, True, out)
            steps.add_branches(state, 0, len(units), sums, factors, y.factors, gap)
        else:
            steps.softmax_block(state, bounds, weights, y.softmax, factors, y.factors, gap, sums)
    output: FloatArray = state[0]
    if recursion.tangent:
        output += state[1]
    return output


def block_weights(
    recursion: Recursion, units: Vectors, norms: FloatArray, offsets: IntArray
) -> Iterator[BlockWeights]:
    """Yield the sequences' weights for one block after another."""
    squares = square_offsets(offsets) * (recursion.moments is None)
    passes = []
    for stack in stacks_of(offsets):
        rows, cells = (select_rows(each, stack.members)[0] for each in (offsets, squares))
        bounds = offsets_of(np.diff(offsets)[stack.members])
        own = stack.renumbered(offsets)
        blocks = _stack_weights(recursion, units[rows], norms[rows], bounds, own)
        passes.append((rows, cells, blocks))
    for _ in range(recursion.network.depth):
        weights = BlockWeights(np.empty((len(units), N_FACTORS)), np.empty(squares[-1]))
        for rows, cells, blocks in passes:
            weights.factors[rows], weights.softmax[cells] = next(blocks)
        yield weights


def _stack_weights(
    recursion: Recursion, units: Vectors, deviations: FloatArray, bounds: IntArray, stack: Stack
) -> Iterator[BlockWeights]:
    """As `block_weights`, for one stack. It uses the loops of `propagate`, to round alike."""
    network, gap = recursion.network, parallel_gap(recursion.tangent)
    slots = stack.slots(len(units))
    state, sums = np.split(aligned_empty(2, len(units), len(stack.tokens)), 2)
    write_cosines(units, stack.gather(units), gap, cosines := state[0])
    gains, weights = np.full(len(units), recursion.gain), np.empty(0)
    if recursion.moments is not None:
        gains /= visible_counts(bounds, network.causal)
    while True:
        checkpoint()
        if recursion.moments is None:
            scores = network.score_scale, network.causal
            weights = np.zeros(square_offsets(bounds)[-1])
            steps.softmax_weights(cosines, bounds, slots, *scores, weights)
            stacked = steps.gather_weights(weights, bounds, stack)
            steps.softmax_branch(cosines, bounds, weights, stacked, stack.is_split, sums[0])
        else:
            series = recursion.moments.plain
            work = series.workspace(len(stack.tokens), network.causal)
            attend(cosines, cosines, bounds, series, network.causal, stack.is_split, work, sums[0])
        # A branch's variance is negative only by rounding.
        variances = np.maximum(sums[0, np.arange(len(units)), slots], 0)
        with np.errstate(all="ignore"):  # The batch reports overflow.
            between = np.hypot(deviations, gains * np.sqrt(variances))
            after = np.hypot(between, network.mlp_gain)  # The MLP adds just that to a unit token.
            of_attention = deviations / between, gains / between
            of_mlp = between / after, network.mlp_gain / after
        factors, deviations = np.column_stack([*of_attention, *of_mlp]), after
        yield BlockWeights(factors, weights)
        steps.add_branches(state, 0, len(units), sums, factors, stack.gather(factors).T.copy(), gap)


# A batch caches its `BlockWeights` if they take no more numbers than this, or than its tokens.
# Otherwise each tile does, or else they are computed again for every pair of sequences.
_NUMBERS_CACHED = 2**22
_TOKENS_AT_ONCE = 1024
_MATRICES_HELD = {False: 5, True: 20}  # At most, by a thread; by whether it is softmax.


@dataclass
class TransformerBatch(TokenBatch):
    """Sequences bound to the infinite-width transformer's NNGP or NTK."""

    norms: FloatArray
    recursion: Recursion
    cached: BlockWeights | None = None

    @classmethod
    def of(cls, network: Architecture, samples: Samples, request: Request) -> Self:
        recursion = Recursion.of(network, request.tangent)
        offsets, places, tokens = network.read(
            in_cheapest_form(samples, self_attention=True), request.name
        )
        longest = int(np.diff(offsets).max(initial=0))
        if longest > _TOKENS_AT_ONCE:
            threads = min(thread_count(None), len(samples))
            require_memory(
                8 * longest**2 * _MATRICES_HELD[recursion.moments is None] * threads,
                f"A transformer on sequences of {longest:,} tokens, with {threads} threads,",
                "Cut the sequences shorter, or set OMP_NUM_THREADS lower.",
            )
        norms, advice = normalise(tokens), network.advice(samples)
        batch = cls(offsets, places, tokens, norms, recursion, dtype=request.dtype, advice=advice)
        return batch._with_cached_weights()

    def _of_sequences(self, selection: Selection) -> Self:
        (rows, offsets), cached = select_rows(self.offsets, selection), self.cached
        if cached is not None:
            cells = select_rows(self._softmax_offsets(), selection)[0]
            cached = BlockWeights(cached.factors[:, rows], cached.softmax[:, cells])
        return replace(
            self, units=self.units[rows], norms=self.norms[rows], offsets=offsets, cached=cached
        )

    def block(self, other: Self) -> FloatArray:
        x = self._with_cached_weights()
        with np.errstate(over="ignore", invalid="ignore"):
            block = TokenBatch.block(x, x if other is self else other._with_cached_weights())
            if not np.isfinite(block.astype(self.dtype, copy=False)).all():
                raise overflow(self.dtype, self.advice.overflow)
        return block

    def _matrices(self, other: Self, stack: Stack) -> Iterator[tuple[int, FloatArray]]:
        columns = other._of_sequences(stack.members)
        stacked, own_stack = stack.gather(other.units), stack.renumbered(other.offsets)

        def slot_blocks() -> Iterator[BlockWeights]:
            return (weights.in_stack(columns.offsets, own_stack) for weights in columns._blocks())

        once = None if columns.cached is None else list(slot_blocks())
        for panel in self._panels(stack):
            rows = self if panel == slice(0, len(self.offsets) - 1) else self._of_sequences(panel)
            blocks = zip(rows._blocks(), once or slot_blocks(), strict=True)
            matrix = propagate(self.recursion, rows.units, rows.offsets, stack, stacked, blocks)
            yield int(self.offsets[panel.start]), matrix

    def _softmax_offsets(self) -> IntArray:
        """Where each sequence's softmax weights start. Random attention has none."""
        return square_offsets(self.offsets) * (self.recursion.moments is None)

    def _blocks(self) -> Iterable[BlockWeights]:
        if self.cached is None:
            return block_weights(self.recursion, self.units, self.norms, self.offsets)
        return map(BlockWeights, *self.cached)

    def _with_cached_weights(self) -> Self:
        """The batch with its `BlockWeights` computed, if they are small enough to keep."""
        depth, squares = self.recursion.network.depth, self._softmax_offsets()
        size = depth * (N_FACTORS * len(self.units) + int(squares[-1]))
        if self.cached is not None or size > max(_NUMBERS_CACHED, math.prod(self.units.shape)):
            return self
        factors = np.empty((depth, len(self.units), N_FACTORS))
        cached = BlockWeights(factors, np.empty((depth, squares[-1])))
        lengths = np.diff(self.offsets)
        by_length = np.argsort(lengths, kind="stable")
        with single_threaded_blas():
            for part in cut(lengths[by_length] / _TOKENS_AT_ONCE, 1.0, LANES):
                some = by_length[part]
                rows, cells = (select_rows(each, some)[0] for each in (self.offsets, squares))
                for block, weights in enumerate(self._of_sequences(some)._blocks()):
                    cached.factors[block, rows], cached.softmax[block, cells] = weights
        return replace(self, cached=cached)
