"""The covariance and the tangent of two sequences' tokens, from one block to the next.

Both are kept divided by the tokens' own standard deviations. Those, and softmax's weights, come
from a pass of each sequence against itself.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import offsets_of, select_rows
from rfkernels._kernels.scales import overflow
from rfkernels._kernels.tokenwise.batch import visible_counts
from rfkernels._kernels.tokenwise.cosines import cosines_between, gap_for
from rfkernels._kernels.tokenwise.series import IDENTITY, RELU, Moments, PowerSum, exp_moments
from rfkernels._kernels.tokenwise.stacks import Stack, stacks_of, token_matrix
from rfkernels._kernels.tokenwise.sums import attend
from rfkernels._kernels.transformer import softmax, steps
from rfkernels._kernels.transformer.architecture import Architecture
from rfkernels._runtime.threads import checkpoint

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
        weights = softmax.lay_weights(self.weights, offsets, stack)
        return type(self)(stack.lay(self.factors).T.copy(), weights)


class Meeting:
    """Some sequences in the rows against a stack, on their way through the blocks."""

    def __init__(
        self,
        recursion: Recursion,
        units: FloatArray,
        bounds: IntArray,
        stack: Stack,
        laid: FloatArray,
    ) -> None:
        self.recursion, self.bounds, self.stack = recursion, bounds, stack
        self.gap = gap_for(recursion.tangent)
        self.cosines = cosines_between(units, laid, stack, self.gap)
        self.tangents: FloatArray | None = None

    def track_tangents(self) -> None:
        self.tangents = token_matrix(len(self.cosines), self.stack)
        self.tangents[:] = self.cosines

    def attend(self, row_weights: FloatArray, slot_weights: FloatArray) -> tuple[FloatArray, ...]:
        """The sums over keys: for the covariance, and then for the tangent if that is tracked."""
        cosines, tangents, moments = self.cosines, self.tangents, self.recursion.moments
        if moments is None:
            both = [cosines] if tangents is None else [cosines, tangents]
            return tuple(
                softmax.mixed(each, self.bounds, row_weights, slot_weights, self.stack)
                for each in both
            )
        if tangents is None:
            return (self._sum(moments.plain, cosines),)
        steps.avoid_zeros(cosines.ravel())
        branch, slopes = self._sum(moments.tangent, tangents), self._sum(moments.slope, cosines)
        steps.add_score_terms(*(each.ravel() for each in (branch, slopes, cosines, tangents)))
        return self._sum(moments.plain, cosines, slopes), branch

    def finish(self, sums: tuple[FloatArray, ...], rows: FloatArray, slots: FloatArray) -> None:
        checkpoint()
        # Copied, because the loops would be compiled anew for a read-only view.
        rest = rows.copy(), slots, self.gap
        if self.tangents is not None:
            steps.advance_tangents(self.tangents, self.cosines, sums[0], sums[1], *rest)
        steps.finish_block(self.cosines, sums[0], *rest)

    def output(self) -> FloatArray:
        if self.tangents is not None:
            self.cosines += self.tangents
        return self.cosines

    def _sum(
        self, series: PowerSum, values: FloatArray, out: FloatArray | None = None
    ) -> FloatArray:
        checkpoint()
        out = token_matrix(len(values), self.stack) if out is None else out
        causal = self.recursion.network.causal
        attend(self.cosines, values, self.bounds, series, causal, self.stack.is_split, out)
        return out


def own_blocks(
    recursion: Recursion, units: FloatArray, norms: FloatArray, offsets: IntArray
) -> Iterator[Own]:
    """Take each sequence against itself, and yield what it brings to one block after another."""
    squares = softmax.square_offsets(offsets) * (recursion.moments is None)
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
    network, slots = recursion.network, stack.slots(len(units))
    meeting = Meeting(recursion, units, bounds, stack, stack.lay(units))
    gains, weights = np.full(len(units), recursion.gain), np.empty(0)
    if recursion.moments is not None:
        gains /= visible_counts(bounds, network.causal)
    while True:
        if recursion.moments is None:
            weights = softmax.softmax_weights(
                meeting.cosines, bounds, slots, network.score_scale, network.causal
            )
        sums = meeting.attend(weights, softmax.lay_weights(weights, bounds, stack))
        # A branch's variance is negative only by rounding.
        variances = np.maximum(sums[0][np.arange(len(units)), slots], 0)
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
        meeting.finish(sums, factors, stack.lay(factors).T.copy())
