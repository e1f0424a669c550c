"""The loop that applies an attention branch, for any kind of scores.

A branch writes its covariance A, and below it the tangent less the 2 A of the value and output
matrices. It works on one sequence against a stack at a time, which stays in cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._kernels.network.panel import OWN, LayerSide, Panel, add_branch
from rfkernels._kernels.network.products import (
    LONGEST_COMPILED,
    MeanWeights,
    over_columns,
    over_rows,
)
from rfkernels._kernels.tokenwise.batch import aligned_empty
from rfkernels._simd.jit import either, jit
from rfkernels._simd.vectors import LANES, fma, load, store

SIZE = OWN  # The column that turns a token's cosines into what its branch works on.


class Pair(NamedTuple):
    """One sequence against a stack, under one of the layer's masks."""

    panel: Panel
    top: int  # The sequence's first row in the state.
    table: FloatArray
    slots: FloatArray
    by: MeanWeights
    mask: int


class Loop(NamedTuple):
    """A way to apply one kind of branch."""

    compiled: Callable[..., None]
    interpreted: Callable[..., None]

    def run(
        self,
        panel: Panel,
        x: LayerSide,
        y: LayerSide,
        causal: bool,
        options: Any,
        spares: int,
        cost: float,
    ) -> None:
        """Give the branch `spares` matrices like its result. `cost` is that of one entry."""
        (depth, _, slots), longest = panel.state.shape, np.diff(panel.bounds).max()
        room = aligned_empty(2 + (len(x.weights) > 1) + spares, depth * longest * slots)
        is_long = panel.state.size * cost > LONGEST_COMPILED
        (self.interpreted if is_long else self.compiled)(panel, x, y, causal, options, room)


def loop_of(branch: Callable[[Pair, Any, FloatArray, FloatArray], None]) -> Loop:
    def loop(
        panel: Panel, x: LayerSide, y: LayerSide, causal: bool, options: Any, room: FloatArray
    ) -> None:
        (depth, _, slots), masks, cell = panel.state.shape, len(x.weights), 0
        for i in range(len(panel.bounds) - 1):
            top, length = panel.bounds[i], panel.bounds[i + 1] - panel.bounds[i]
            flat = room.ravel()[: len(room) * depth * length * slots]
            work, stack = flat.reshape(len(room), depth, length, slots), min(i, len(y.table) - 1)
            tables = x.table[top : top + length], y.table[stack]
            for mask in range(max(masks, 1)):
                weights = stacked = tables[0]  # Unused, by a branch that has no weights.
                if masks:
                    weights = x.weights[mask][cell : cell + length**2].reshape(length, length)
                    stacked = y.weights[mask, stack]
                by = MeanWeights(
                    weights, stacked, panel.is_split, causal, work[0, 0].reshape(-1, LANES)
                )
                pair = Pair(panel, top, tables[0], tables[1], by, mask)
                branch(pair, options, work[2 + (masks > 1) :], work[1 + min(mask, 1)])
                if mask:
                    _add(work[2], work[1])
            _add_attention(panel, top, tables[0], tables[1], work[1])
            cell += length**2

    return Loop(jit(loop, branch), loop)


@jit
def _add(terms: FloatArray, sums: FloatArray) -> None:
    for at in range(0, sums.size, LANES):
        store(sums, 0, 0, at, load(sums, 0, 0, at) + load(terms, 0, 0, at))


@jit
def _add_attention(
    panel: Panel, top: int, table: FloatArray, slots: FloatArray, sums: FloatArray
) -> None:
    for row in range(len(table)):
        own = table[row]
        for slot in range(0, sums.shape[2], LANES):
            a = load(sums, 0, row, slot)
            tangent = fma(a, 2.0, load(sums, len(sums) - 1, row, slot))
            add_branch(panel, top + row, slot, own, slots, a, tangent)


@jit
def write_sized(pair: Pair, share: float, out: FloatArray) -> None:
    """Write C and ``P + share * C``, times the tokens' sizes."""
    state = pair.panel.state
    for row in range(out.shape[1]):
        for slot in range(0, out.shape[2], LANES):
            size = load(pair.slots, SIZE, slot) * pair.table[row, SIZE]
            c = load(state, 0, pair.top + row, slot) * size
            store(out, 0, row, slot, c)
            if len(out) == 2:
                store(out, 1, row, slot, fma(load(state, 1, pair.top + row, slot), size, c * share))


def turn_table(rotations: Callable[[IntArray], FloatArray], panel: Panel) -> FloatArray:
    """r(position + shift) for every slot, with shifts that fall from the longest row's end."""
    longest, last = np.diff(panel.bounds).max(), panel.positions.max()
    shifts = np.arange(longest - 1, -longest - last, -1)[:, np.newaxis]
    return rotations(np.arange(longest + last))[np.abs(panel.positions + shifts)]


@either
def _tied_branch(pair: Pair, options: None, work: FloatArray, out: FloatArray) -> None:
    """W M W'^T, for softmax whose weights are not random."""
    for k in range(len(out)):
        over_columns(pair.by, pair.panel.state[k, pair.top : pair.top + out.shape[1]], work[0, 0])
        over_rows(pair.by, work[0, 0], out[k])


TIED = loop_of(_tied_branch)
