"""The batch of a transformer's exact kernels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, IntArray
from rfkernels._base.parts import Selection, cut, select_rows
from rfkernels._base.samples import Samples
from rfkernels._kernels.scales import overflow
from rfkernels._kernels.tokenwise.batch import TokenBatch
from rfkernels._kernels.tokenwise.stacks import Stack
from rfkernels._kernels.transformer.architecture import Architecture
from rfkernels._kernels.transformer.recursion import Own, Recursion, own_blocks, through_blocks
from rfkernels._kernels.transformer.softmax import square_offsets
from rfkernels._kernels.transformer.steps import N_FACTORS
from rfkernels._runtime.blas import single_threaded_blas
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import thread_count
from rfkernels._simd.norms import normalise
from rfkernels._simd.vectors import LANES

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
