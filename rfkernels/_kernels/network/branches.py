"""The loop that applies an attention branch, and the products with attention weights.

A branch writes its covariance A, and below it the tangent less the 2 A of the value and output
matrices. It works on one sequence against a stack at a time, which stays in cache.

Functions marked `either` only call compiled ones. On long sequences they run as plain Python,
which lets Ctrl-C in between the calls.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._kernels.network.panel import OWN, LayerSide, Panel, add_branch
from rfkernels._kernels.sampling.layer import MULTIPLY_ADDS_BETWEEN_CHECKPOINTS
from rfkernels._kernels.tokenwise.batch import aligned_empty
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.jit import compiled_as, either, jit
from rfkernels._simd.products import BLAS_DEPTH, multiply, two_rows
from rfkernels._simd.vectors import LANES, filled, fma, load, store

SIZE = OWN  # The column that turns a token's cosines into what its branch works on.

_LONGEST_COMPILED = 2**33  # Multiply-adds, or about a third of a second.


class Pair(NamedTuple):
    """One sequence against a stack, under one of the layer's masks."""

    panel: Panel
    top: int  # The sequence's first row in the state.
    table: FloatArray
    slots: FloatArray
    weights: FloatArray  # W
    stacked: FloatArray  # W'
    mask: int
    causal: bool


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
        room = aligned_empty(1 + (len(x.weights) > 1) + spares, depth * longest * slots)
        is_long = panel.state.size * cost > _LONGEST_COMPILED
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
                pair = Pair(panel, top, tables[0], tables[1], weights, stacked, mask, causal)
                branch(pair, options, work[1 + (masks > 1) :], work[min(mask, 1)])
                if mask:
                    _add(work[1], work[0])
            _add_attention(panel, top, tables[0], tables[1], work[0])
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
        over_columns(pair, pair.panel.state[k, pair.top : pair.top + out.shape[1]], work[0, 0])
        over_rows(pair, work[0, 0], out[k])


TIED = loop_of(_tied_branch)


@either
def over_rows(pair: Pair, matrix: FloatArray, out: FloatArray) -> None:
    """Write W M."""
    if pair.causal and len(matrix) <= BLAS_DEPTH:
        _lower_product(pair.weights, matrix, out)
    else:
        _product(pair.weights, matrix, out)


@either
def over_columns(pair: Pair, matrix: FloatArray, out: FloatArray) -> None:
    """Write M W'^T."""
    allow_interrupt()
    if pair.panel.is_split:
        _product(matrix, pair.stacked, out)
    else:
        _product_by_lanes(matrix, pair.stacked, pair.causal, out)


@compiled_as(multiply)
def _product(left: FloatArray, right: FloatArray, out: FloatArray) -> None:
    for rows in row_parts(len(left), right.size, MULTIPLY_ADDS_BETWEEN_CHECKPOINTS):
        checkpoint()
        multiply(left[rows], right, out[rows])


@compiled_as(either(lambda: None))
def allow_interrupt() -> None:
    checkpoint()


@jit
def _lower_product(left: FloatArray, right: FloatArray, out: FloatArray) -> None:
    """Write left @ right, where `left` is zero above its diagonal."""
    for column in range(0, right.shape[1], LANES):
        for top in range(0, len(left), 2):
            bottom = min(top + 1, len(left) - 1)
            upper, lower = two_rows(left, top, bottom, bottom + 1, right, column, right.shape[1])
            store(out, top, column, upper)
            store(out, bottom, column, lower)


@jit
def _product_by_lanes(
    matrix: FloatArray, stacked: FloatArray, causal: bool, out: FloatArray
) -> None:
    """Write M W'^T, where each lane has a W' of its own."""
    # Two rows and two queries share their loads. An odd last one is done twice.
    for left in range(0, len(stacked), 2):
        right = min(left + 1, len(stacked) - 1)
        seen = (right + 1) * LANES if causal else matrix.shape[1]
        for top in range(0, len(matrix), 2):
            bottom = min(top + 1, len(matrix) - 1)
            a = b = c = d = filled(matrix, 0.0)
            for key in range(0, seen, LANES):
                upper, lower = load(matrix, top, key), load(matrix, bottom, key)
                first, second = load(stacked, left, key), load(stacked, right, key)
                a, b = fma(upper, first, a), fma(upper, second, b)
                c, d = fma(lower, first, c), fma(lower, second, d)
            store(out, top, left * LANES, a)
            store(out, top, right * LANES, b)
            store(out, bottom, left * LANES, c)
            store(out, bottom, right * LANES, d)
