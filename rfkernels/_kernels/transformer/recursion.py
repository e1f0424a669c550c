"""The covariance and the tangent of two sequences' tokens, from one block to the next.

Both are kept divided by the tokens' own standard deviations. Those, and softmax's weights, come
from a pass of each sequence against itself.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, IntArray
from rfkernels._base.parts import Selection, cut, offsets_of, select_rows
from rfkernels._base.samples import Samples
from rfkernels._kernels.scales import overflow
from rfkernels._kernels.tokenwise.batch import TokenBatch, visible_counts
from rfkernels._kernels.tokenwise.stacks import (
    Stack,
    gap_for,
    stacks_of,
    token_matrices,
    write_cosines,
)
from rfkernels._kernels.tokenwise.sums import IDENTITY, RELU, Moments, attend, exp_moments
from rfkernels._kernels.transformer import steps
from rfkernels._kernels.transformer.architecture import Architecture
from rfkernels._kernels.transformer.steps import N_FACTORS, square_offsets
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import checkpoint, single_threaded_blas, thread_count
from rfkernels._simd.products import normalise
from rfkernels._simd.vectors import LANES

_LARGEST_EXP_SCALE = 25  # A branch has the size exp(score_scale^2).


class Recursion(NamedTuple):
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


class Own(NamedTuple):
    """What some sequences bring to one block, or along a first axis to every block."""

    factors: FloatArray  # (tokens, 4), as in `steps`. Laid in a stack, (4, slots).
    weights: FloatArray  # Softmax's, packed or laid. Empty for random attention.

    def laid(self, offsets: IntArray, stack: Stack) -> Self:
        weights = steps.lay_weights(self.weights, offsets, stack)
        return type(self)(stack.lay(self.factors).T.copy(), weights)


def through_blocks(
    recursion: Recursion,
    units: FloatArray,
    bounds: IntArray,
    stack: Stack,
    laid: FloatArray,
    blocks: Iterable[tuple[Own, Own]],
) -> FloatArray:
    """The kernel between some sequences' tokens and those `laid` in a stack."""
    state = token_matrices(1 + recursion.tangent, len(units), stack)
    gap = gap_for(recursion.tangent)
    write_cosines(units, laid, gap, state[0])
    state[1:] = state[0]
    for x, y in blocks:
        checkpoint()
        # An array that has crossed a process may be read-only, which Numba would compile anew for.
        factors, weights = (np.require(each, None, ["C", "W"]) for each in x)
        if recursion.moments is not None:
            layout = recursion.network.causal, stack.is_split
            steps.random_block(state, bounds, recursion.moments, *layout, factors, y.factors, gap)
        elif stack.is_split:
            sums = token_matrices(len(state), len(units), stack)
            for matrix, out in zip(state, sums, strict=True):
                steps.mixed(matrix, bounds, weights, y.weights, True, out)
            steps.add_branches(state, 0, len(units), sums, factors, y.factors, gap)
        else:
            steps.softmax_block(state, bounds, weights, y.weights, factors, y.factors, gap)
    output: FloatArray = state[0]
    if recursion.tangent:
        output += state[1]
    return output


def own_blocks(
    recursion: Recursion, units: FloatArray, norms: FloatArray, offsets: IntArray
) -> Iterator[Own]:
    """Take each sequence against itself, and yield what it brings to one block after another."""
    squares = steps.square_offsets(offsets) * (recursion.moments is None)
    passes = []
    for stack in stacks_of(offsets):
        rows, cells = (select_rows(each, stack.members)[0] for each in (offsets, squares))
        bounds = offsets_of(np.diff(offsets)[stack.members])
        blocks = _own_pass(recursion, units[rows], norms[rows], bounds, stack.alone(offsets))
        passes.append((rows, cells, blocks))
    for _ in range(recursion.network.depth):
        own = Own(np.empty((len(units), steps.N_FACTORS)), np.empty(squares[-1]))
        for rows, cells, blocks in passes:
            own.factors[rows], own.weights[cells] = next(blocks)
        yield own


def _own_pass(
    recursion: Recursion, units: FloatArray, deviations: FloatArray, bounds: IntArray, stack: Stack
) -> Iterator[Own]:
    """A stack's members meet it as any others would, so that their rounding is the same."""
    network, slots, gap = recursion.network, stack.slots(len(units)), gap_for(recursion.tangent)
    state, sums = np.split(token_matrices(2, len(units), stack), 2)
    write_cosines(units, stack.lay(units), gap, cosines := state[0])
    gains, weights = np.full(len(units), recursion.gain), np.empty(0)
    if recursion.moments is not None:
        gains /= visible_counts(bounds, network.causal)
    while True:
        checkpoint()
        if recursion.moments is None:
            scores = network.score_scale, network.causal
            weights = steps.softmax_weights(cosines, bounds, slots, *scores)
            laid = steps.lay_weights(weights, bounds, stack)
            steps.mixed(cosines, bounds, weights, laid, stack.is_split, sums[0])
        else:
            series = recursion.moments.plain
            attend(cosines, cosines, bounds, series, network.causal, stack.is_split, sums[0])
        # A branch's variance is negative only by rounding.
        variances = np.maximum(sums[0, np.arange(len(units)), slots], 0)
        with np.errstate(all="ignore"):  # The batch reports overflow.
            between = np.hypot(deviations, gains * np.sqrt(variances))
            after = np.hypot(between, network.mlp_gain)  # The MLP adds just that to a unit token.
            shares = (
                deviations / between,
                gains / between,
                between / after,
                network.mlp_gain / after,
            )
        factors, deviations = np.column_stack(shares), after
        yield Own(factors, weights)
        steps.add_branches(state, 0, len(units), sums, factors, stack.lay(factors).T.copy(), gap)


# A batch keeps its sequences' own passes if they take no more numbers than this, or than its
# tokens. Otherwise each tile does, or else they run again beside every pair of sequences.
_NUMBERS_KEPT = 2**22
_TOKENS_AT_ONCE = 1024
_MATRICES_HELD = {False: 5, True: 20}  # At most, by a thread; by whether it is softmax.


@dataclass
class TransformerBatch(TokenBatch):
    norms: FloatArray
    recursion: Recursion
    kept: Own | None = None

    @classmethod
    def of(
        cls, network: Architecture, samples: Samples, name: str, dtype: FloatType, tangent: bool
    ) -> Self:
        recursion, inputs = Recursion.of(network, tangent), network.read(samples, name)
        longest = int(np.diff(inputs.offsets).max(initial=0))
        if longest > _TOKENS_AT_ONCE:
            threads = min(thread_count(None), len(samples))
            require_memory(
                8 * longest**2 * _MATRICES_HELD[recursion.moments is None] * threads,
                f"A transformer on sequences of {longest:,} tokens, with {threads} threads,",
                "Cut the sequences shorter, or set OMP_NUM_THREADS lower.",
            )
        norms = normalise(inputs.tokens)
        return cls(*inputs, dtype, network.advice(samples), norms, recursion)._with_own_passes()

    def _of_sequences(self, selection: Selection) -> Self:
        (rows, offsets), kept = select_rows(self.offsets, selection), self.kept
        if kept is not None:
            cells = select_rows(self._squares(), selection)[0]
            kept = Own(kept.factors[:, rows], kept.weights[:, cells])
        return replace(
            self, units=self.units[rows], norms=self.norms[rows], offsets=offsets, kept=kept
        )

    def block(self, other: Self) -> FloatArray:
        x = self._with_own_passes()
        with np.errstate(over="ignore", invalid="ignore"):
            block = TokenBatch.block(x, x if other is self else other._with_own_passes())
            if not np.isfinite(block.astype(self.dtype, copy=False)).all():
                raise overflow(self.dtype, self.advice.overflow)
        return block

    def _matrices(self, other: Self, stack: Stack) -> Iterator[tuple[int, FloatArray]]:
        columns = other._of_sequences(stack.members)
        laid, own_stack = stack.lay(other.units), stack.alone(other.offsets)

        def slot_blocks() -> Iterator[Own]:
            return (own.laid(columns.offsets, own_stack) for own in columns._blocks())

        once = None if columns.kept is None else list(slot_blocks())
        for panel in self._panels(stack):
            rows = self if panel == slice(0, len(self.offsets) - 1) else self._of_sequences(panel)
            blocks = zip(rows._blocks(), once or slot_blocks(), strict=True)
            matrix = through_blocks(self.recursion, rows.units, rows.offsets, stack, laid, blocks)
            yield int(self.offsets[panel.start]), matrix

    def _squares(self) -> IntArray:
        return square_offsets(self.offsets) * (self.recursion.moments is None)

    def _blocks(self) -> Iterable[Own]:
        if self.kept is None:
            return own_blocks(self.recursion, self.units, self.norms, self.offsets)
        return map(Own, *self.kept)

    def _with_own_passes(self) -> Self:
        depth, squares = self.recursion.network.depth, self._squares()
        size = depth * (N_FACTORS * len(self.units) + int(squares[-1]))
        if self.kept is not None or size > max(_NUMBERS_KEPT, self.units.size):
            return self
        kept = Own(np.empty((depth, len(self.units), N_FACTORS)), np.empty((depth, squares[-1])))
        lengths = np.diff(self.offsets)
        by_length = np.argsort(lengths, kind="stable")
        with single_threaded_blas():
            for part in cut(lengths[by_length] / _TOKENS_AT_ONCE, 1.0, LANES):
                some = by_length[part]
                rows, cells = (select_rows(each, some)[0] for each in (self.offsets, squares))
                for block, own in enumerate(self._of_sequences(some)._blocks()):
                    kept.factors[block, rows], kept.weights[block, cells] = own
        return replace(self, kept=kept)
