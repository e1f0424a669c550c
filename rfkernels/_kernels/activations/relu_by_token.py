"""Self-attention with the ReLU kernel, if it is causal or its samples are single tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType
from rfkernels._base.parts import Selection, row_parts, select_rows
from rfkernels._gram.batch import Advice
from rfkernels._kernels.attention.tokens import QueriesAndKeys
from rfkernels._kernels.scales import require_in_range
from rfkernels._kernels.tokenwise import sums
from rfkernels._kernels.tokenwise.batch import TokenBatch, visible_counts
from rfkernels._kernels.tokenwise.stacks import Stack, gap_for, token_matrices, write_cosines
from rfkernels._kernels.tokenwise.sums import RELU, PowerSum
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.jit import jit
from rfkernels._simd.products import normalise
from rfkernels._simd.vectors import LANES, load, store

_ENTRIES_HELD = 2**21  # Beyond this, the matrix of two sequences goes by a few rows at a time.


@dataclass
class ReLUByToken(TokenBatch):
    """An entry is |q| |q'| times the mean over visible keys of kappa(s c) c |k|^2 |k'|^2."""

    norms: FloatArray  # With the weights' variance shared out among them.
    causal: bool
    tangent: bool

    @classmethod
    def of(
        cls,
        tokens: QueriesAndKeys,
        variance: float,
        tangent: bool,
        advice: Advice,
        name: str,
        dtype: FloatType,
    ) -> Self:
        """Take over `tokens`, which are overwritten."""
        units, offsets = tokens.keys, tokens.key_offsets
        with np.errstate(over="ignore"):
            norms = normalise(units) * variance ** (1 / 6)
            sizes = np.maximum.reduceat(norms, offsets[:-1]) ** 3
        if tokens.places is not None:
            sizes = np.repeat(sizes, np.diff(offsets))[tokens.places]
        require_in_range(sizes, dtype, tokens.counted(name), advice.overflow)
        return cls(units, offsets, tokens.places, dtype, advice, norms, tokens.causal, tangent)

    @property
    def _series(self) -> PowerSum:
        return RELU.tangent if self.tangent else RELU.plain

    def _of_sequences(self, selection: Selection) -> Self:
        rows, offsets = select_rows(self.offsets, selection)
        return replace(self, units=self.units[rows], offsets=offsets, norms=self.norms[rows])

    def _token_scales(self) -> FloatArray:
        return self.norms / visible_counts(self.offsets, self.causal)

    def _matrices(self, other: Self, stack: Stack) -> Iterator[tuple[int, FloatArray]]:
        laid, squares = stack.lay(other.units), stack.lay(other.norms**2)

        def cosines_and_values(rows: slice) -> tuple[FloatArray, FloatArray]:
            checkpoint()
            cosines, values = token_matrices(2, rows.stop - rows.start, stack)
            write_cosines(self.units[rows], laid, gap_for(self.tangent), cosines)
            _scale(cosines, self.norms[rows] ** 2, squares, values)
            return cosines, values

        for panel in self._panels(stack):
            top, bottom = int(self.offsets[panel.start]), int(self.offsets[panel.stop])
            if panel.stop - panel.start == 1 and (bottom - top) * len(laid) > _ENTRIES_HELD:
                yield from self._in_parts(cosines_and_values, top, bottom, stack)
                continue
            cosines, values = cosines_and_values(slice(top, bottom))
            bounds = self.offsets[panel.start : panel.stop + 1] - top
            sums.attend(cosines, values, bounds, self._series, self.causal, stack.is_split, values)
            yield top, values

    def _in_parts(
        self,
        take: Callable[[slice], tuple[FloatArray, FloatArray]],
        top: int,
        bottom: int,
        stack: Stack,
    ) -> Iterator[tuple[int, FloatArray]]:
        """As `sums.attend`, for one sequence whose cosines are taken anew in each pass."""
        parts = row_parts(bottom - top, len(stack.tokens), _ENTRIES_HELD // 8)
        parts = [slice(top + part.start, top + part.stop) for part in parts]
        # The root covers a product of cosines from two different parts.
        reach = max(sums.reach_of(take(rows)[0]) for rows in parts) ** 0.5
        terms = sums.terms_needed(self._series, reach)
        totals = np.zeros(terms.size * (len(stack.tokens) if self.causal else LANES))
        for rows in () if self.causal else parts:
            sums.add_totals(*take(rows), True, totals)
        for rows in parts:
            cosines, values = take(rows)
            if self.causal:
                sums.run_down(cosines, values, terms, True, stack.is_split, totals, values)
            else:
                sums.use_totals(cosines, terms, True, stack.is_split, totals, values)
            yield rows.start, values


@jit
def _scale(matrix: FloatArray, by_row: FloatArray, by_slot: FloatArray, out: FloatArray) -> None:
    for row in range(len(matrix)):
        for slot in range(0, len(by_slot), LANES):
            store(out, row, slot, load(matrix, row, slot) * load(by_slot, slot) * by_row[row])
