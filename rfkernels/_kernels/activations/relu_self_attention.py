"""ReLU self-attention and its NTK, at the cost of pairs of tokens instead of quadruples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import Selection, owners_of, row_parts, select_rows
from rfkernels._gram.batch import Advice, log_scales_for, require_in_range
from rfkernels._kernels.attention.geometry import QueriesAndKeys
from rfkernels._kernels.base import Request
from rfkernels._kernels.tokenwise import sums
from rfkernels._kernels.tokenwise.batch import (
    Part,
    Stack,
    TokenBatch,
    aligned_empty,
    parallel_gap,
    stacks_of,
    visible_counts,
    write_cosines,
)
from rfkernels._kernels.tokenwise.sums import RELU, PowerSum
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.jit import jit
from rfkernels._simd.lookups import dot_products, normalise
from rfkernels._simd.vectors import LANES, load, store

_ENTRIES_HELD = 2**21  # Beyond this, the matrix of two sequences goes by a few rows at a time.
_POOLED_PANEL = 2**16  # Cosines at a time, which stay in cache.


@dataclass
class ReLUSelfAttention(TokenBatch):
    """Sequences bound to ReLU attention in which every token is a query.

    Two queries of cosine s give |q| |q'| times the mean of kappa(s c) c |k|^2 |k'|^2 over the
    pairs of keys that they see, of cosine c.
    """

    # Times variance^(1/6). If pooled, also over length^(2/3), which makes both sums into means.
    norms: FloatArray
    causal: bool
    tangent: bool

    @classmethod
    def of(cls, tokens: QueriesAndKeys, variance: float, advice: Advice, request: Request) -> Self:
        """The batch of the kernel or its NTK. `tokens` are overwritten."""
        units, offsets = tokens.keys, tokens.key_offsets
        scales, rows = (
            None,
            slice(None) if tokens.places is None else owners_of(offsets, tokens.places),
        )
        with np.errstate(over="ignore", invalid="ignore"):  # Reported below.
            norms = normalise(units) * variance ** (1 / 6)
            if request.rescalable:
                scales = _rescale(norms, offsets, by_token=tokens.places is not None)[rows]
            if tokens.causal or tokens.places is not None:
                sizes = np.maximum.reduceat(norms, offsets[:-1]) ** 3
            else:
                norms /= visible_counts(offsets, False) ** (2 / 3)
                sizes = np.add.reduceat([norms, norms**2], offsets[:-1], axis=1).prod(axis=0)
        require_in_range(sizes[rows], request.dtype, tokens.counted(request.name), advice.overflow)
        fields = offsets, tokens.places, units, norms, tokens.causal, request.tangent
        return cls(*fields, dtype=request.dtype, advice=advice, log_scales=scales)

    @property
    def _series(self) -> PowerSum:
        return RELU.tangent if self.tangent else RELU.plain

    @property
    def _is_pooled(self) -> bool:
        """Whether all of a sample's queries see the same keys, so that totals of powers suffice."""
        return self.places is None and not self.causal

    def _of_sequences(self, selection: Selection) -> Self:
        rows, offsets = select_rows(self.offsets, selection)
        return replace(self, units=self.units[rows], offsets=offsets, norms=self.norms[rows])

    def _token_scales(self) -> FloatArray:
        return self.norms / visible_counts(self.offsets, self.causal)

    def block(self, other: Self) -> FloatArray:
        if not self._is_pooled:
            return super().block(other)
        # Each stack has a fixed cost, so the smaller side is stacked.
        return other._pooled(self).T if len(self.units) < len(other.units) else self._pooled(other)

    def diagonal(self) -> FloatArray:
        if not self._is_pooled:
            return super().diagonal()
        diagonal, entries = np.empty(len(self)), np.empty((1, LANES))
        work = aligned_empty(4, self._series.truncations[0].size * LANES)
        for stack in stacks_of(self.offsets):
            if stack.is_split:
                entries[:] = (one := self[stack.members])._pooled(one)
            else:  # Each lane holds one sequence against itself.
                units, norms = stack.gather(self.units), stack.gather(self.norms)
                lanes = [dot_products(units[i::LANES], units[i::LANES]) for i in range(LANES)]
                cosines = np.stack(lanes, axis=-1).reshape(-1, len(units))
                layout = np.array([0, len(cosines)]), self._series, False
                sums.pool(cosines, norms.reshape(-1, LANES), norms, *layout, work, entries)
            diagonal[stack.members] = entries[0, : len(stack.members)]
        return diagonal

    def _pooled(self, other: Self) -> FloatArray:
        """A block of pooled entries, in one pass over the cosines against each stack of `other`."""
        out, entries = np.empty((len(self), len(other))), np.empty((len(self), LANES))
        work = aligned_empty(4, self._series.truncations[0].size * LANES)
        by_row = self.norms[:, np.newaxis].repeat(LANES, axis=1)
        for stack in stacks_of(other.offsets, pooled=True):
            stacked, by_slot = stack.gather(other.units), stack.gather(other.norms)
            # A product of wide or looked-up tokens needs many rows to be fast.
            height = min(stacked.shape[1], 256) if isinstance(stacked, np.ndarray) else 1024
            entries_held = max(_POOLED_PANEL, min(height * len(stacked), 4 * _ENTRIES_HELD))
            parts = row_parts(len(by_row), len(stacked), entries_held)
            panel = aligned_empty(parts[0].stop, len(stacked))
            for rows in parts:
                checkpoint()
                cosines = dot_products(self.units[rows], stacked, panel[: rows.stop - rows.start])
                layout = self.offsets - rows.start, self._series, stack.is_split
                sums.pool(cosines, by_row[rows], by_slot, *layout, work, entries)
            out[:, stack.members] = entries[:, : len(stack.members)]
        return out

    def _matrices(self, other: Self, stack: Stack) -> Iterator[Part]:
        by_row, by_slot = self._token_scales(), stack.gather(other._token_scales())
        for top, rows in self._sums(other, stack):
            yield Part(top, rows[np.newaxis], by_row[top : top + len(rows)], by_slot)

    def _sums(self, other: Self, stack: Stack) -> Iterator[tuple[int, FloatArray]]:
        stacked, squares = stack.gather(other.units), stack.gather(other.norms**2)

        def cosines_and_values(rows: slice) -> tuple[FloatArray, FloatArray]:
            checkpoint()
            cosines, values = aligned_empty(2, rows.stop - rows.start, len(stacked))
            write_cosines(self.units[rows], stacked, parallel_gap(self.tangent), cosines)
            _scale(cosines, self.norms[rows] ** 2, squares, values)
            return cosines, values

        work = self._series.workspace(len(stacked), self.causal)
        for panel in self._panels(stack):
            top, bottom = int(self.offsets[panel.start]), int(self.offsets[panel.stop])
            if panel.stop - panel.start == 1 and (bottom - top) * len(stacked) > _ENTRIES_HELD:
                yield from self._in_parts(cosines_and_values, top, bottom, stack)
                continue
            cosines, values = cosines_and_values(slice(top, bottom))
            bounds = self.offsets[panel.start : panel.stop + 1] - top
            layout = bounds, self._series, self.causal, stack.is_split
            sums.attend(cosines, values, *layout, work, values)
            yield top, values

    def _in_parts(
        self,
        compute: Callable[[slice], tuple[FloatArray, FloatArray]],
        top: int,
        bottom: int,
        stack: Stack,
    ) -> Iterator[tuple[int, FloatArray]]:
        """As `sums.attend`, for one sequence whose cosines are computed anew in each pass."""
        parts = row_parts(bottom - top, len(stack.tokens), _ENTRIES_HELD // 8)
        parts = [slice(top + part.start, top + part.stop) for part in parts]
        below_one = max(sums.largest_cosines(compute(rows)[0])[1] for rows in parts)
        terms = sums.truncated(self._series, below_one)
        totals = np.zeros(terms.size * (len(stack.tokens) if self.causal else LANES))
        spare = aligned_empty(terms.size * LANES)
        for rows in () if self.causal else parts:
            sums.add_totals(*compute(rows), True, totals, spare)
        for rows in parts:
            cosines, values = compute(rows)
            arguments = terms, True, stack.is_split, totals, spare, values
            if self.causal:
                sums.write_causal(cosines, values, *arguments)
            else:
                sums.write_unmasked(cosines, *arguments)
            yield rows.start, values


def _rescale(norms: FloatArray, offsets: IntArray, by_token: bool) -> FloatArray:
    """Bring each sequence's `norms` into range, and return the log of its features' divisor."""
    with np.errstate(divide="ignore"):
        logs = np.log(norms)
    levels = np.maximum.reduceat(logs, offsets[:-1])
    if by_token:  # Midway, so that no row underflows unless another overflows, which is refused.
        levels = (levels + np.minimum.reduceat(np.where(norms, logs, np.inf), offsets[:-1])) / 2
    scales = log_scales_for(3 * levels)
    norms /= np.repeat(np.exp(scales / 3), np.diff(offsets))
    return scales


@jit
def _scale(matrix: FloatArray, by_row: FloatArray, by_slot: FloatArray, out: FloatArray) -> None:
    """Write the matrix times the outer product of two vectors."""
    for row in range(len(matrix)):
        for slot in range(0, len(by_slot), LANES):
            store(out, row, slot, load(matrix, row, slot) * load(by_slot, slot) * by_row[row])
