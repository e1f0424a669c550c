"""What a layer's compiled step works on, and the update that all residual layers share.

The *state* of some sequences against a stack has the shape (1 or 2, rows, slots). It holds the
tokens' covariance C and perhaps their tangent P, both divided by the tokens' standard deviations.
So a residual layer makes a weighted sum of the state and its branch.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.parts import offsets_of, owners_of
from rfkernels._kernels.tokenwise.batch import Stack, round_parallel
from rfkernels._simd.coefficients import ANGLE_64, OUTER_KAPPA
from rfkernels._simd.functions import four_kappa, polynomial
from rfkernels._simd.jit import inlined
from rfkernels._simd.vectors import LANES, Vector, absolute, fma, load, sqrt, store, where

# The columns of a table: a token's factors for the state and for the branch, its standard
# deviation after the layer, and then the layer's own. Padding has zeros.
SKIP, ADD, DEVIATION, OWN = range(4)

_KAPPA = OUTER_KAPPA[-1][1]


class LayerSide(NamedTuple):
    """What a layer needs of the sequences on one side, each of which decides it alone.

    In a stack the shapes are (stacks, columns, slots) and (masks, stacks, *, slots). There is one
    stack for all rows, or else one for each of their sequences.
    """

    table: FloatArray  # (tokens, columns)
    weights: FloatArray  # (masks, cells): the attention weights W, packed end to end.

    def select(self, rows: slice | IntArray, cells: slice | IntArray) -> Self:
        # An array that has crossed a process may be read-only, which Numba would compile anew for.
        parts = self.table[rows], self.weights[:, cells]
        return type(self)(*(each if each.flags.carray else each.copy() for each in parts))


class Panel(NamedTuple):
    """The state of the sequences in the rows bounds[i]:bounds[i + 1]."""

    state: FloatArray
    bounds: IntArray
    positions: IntArray  # (slots,): of each slot's token in its sequence.
    is_split: bool
    gap: float  # A cosine this near to +-1 is rounded to that.


def square_offsets(offsets: IntArray) -> IntArray:
    """Where each sequence's W starts."""
    return offsets_of(np.diff(offsets) ** 2)


@dataclass
class Columns:
    """A stack of all the sequences between `offsets`."""

    stack: Stack
    offsets: IntArray

    @cached_property
    def positions(self) -> IntArray:
        return self.stack.tokens - self.offsets[owners_of(self.offsets, self.stack.tokens)]

    @cached_property
    def _cells(self) -> tuple[IntArray, BoolArray]:
        """Where W goes: (keys, queries) if it is split, and else (queries, keys x lanes)."""
        owners, real = owners_of(self.offsets, self.stack.tokens), self.stack.real
        rows = square_offsets(self.offsets)[owners] + self.positions * np.diff(self.offsets)[owners]
        if self.stack.is_split:
            return rows + self.positions[:, np.newaxis], real[:, np.newaxis]
        cells = rows.reshape(-1, 1, LANES) + self.positions.reshape(-1, LANES)
        return cells.reshape(len(cells), -1), real

    def stacked(self, side: LayerSide) -> LayerSide:
        """Lay out `side`. If it holds several runs of such sequences, each gets a stack."""
        tables = side.table.reshape(-1, self.offsets[-1], side.table.shape[1]).swapaxes(1, 2)
        tables = np.multiply(tables.take(self.stack.tokens, 2), self.stack.real, order="C")
        if not len(side.weights):
            return LayerSide(tables, np.empty((0, 0, 0, 0)))
        cells, real = self._cells
        weights = side.weights.reshape(len(side.weights), len(tables), -1).take(cells, 2)
        weights *= real
        return LayerSide(tables, weights)


@inlined
def add_branch(
    panel: Panel,
    row: int,
    slot: int,
    factors: FloatArray,
    slots: FloatArray,
    covariance: Vector,
    tangent: Vector,
) -> None:
    """Update one vector of the state. `factors` are the row's table, and `slots` the stack's."""
    state = panel.state
    skip, add = load(slots, SKIP, slot) * factors[SKIP], load(slots, ADD, slot) * factors[ADD]
    cosines = fma(covariance, add, load(state, 0, row, slot) * skip)
    store(state, 0, row, slot, round_parallel(cosines, panel.gap))
    if len(state) == 2:
        store(state, 1, row, slot, fma(tangent, add, load(state, 1, row, slot) * skip))


@inlined
def relu_moment(rho: Vector) -> Vector:
    """E[relu(Z) relu(Z')] for standard normals of correlation rho."""
    return four_kappa(rho, _KAPPA) * 0.25


@inlined
def relu_slope(rho: Vector) -> Vector:
    """Its derivative, (pi - arccos rho) / (2 pi)."""
    gap = absolute(1.0 - absolute(rho))
    turn = sqrt(gap) * polynomial(gap, ANGLE_64)
    return where(rho > 0.0, 0.5 - turn, turn)
