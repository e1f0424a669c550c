"""Lay sequences out in vector lanes, so that running sums along them need no shuffles.

Token matrices have a row for each token of some sequences, and a column for each *slot* of a
stack. The 16 slots of one vector hold the same position of 16 short sequences, or else of 16
consecutive pieces of one long sequence.
"""

from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.parts import offsets_of
from rfkernels._simd.functions import PARALLEL_GAP
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import dot_products
from rfkernels._simd.vectors import LANES, VECTOR_BYTES, Vector, load, store, where

_LONGEST_STACKED = 96  # Two such sequences' matrix, 16 times over, still fits in cache.
_COST_OF_SPLITTING = 3  # Of a vector of a short sequence's pieces, against one of a full stack.


class Stack(NamedTuple):
    members: IntArray  # The numbers of its sequences.
    tokens: IntArray  # (slots,): rows of the packed tokens. Padding repeats a real one.
    real: BoolArray  # (slots,)
    is_split: bool  # Whether the lanes hold pieces of one sequence.

    def lay(self, values: FloatArray) -> FloatArray:
        """Put each token's values in its slot, and zeros in the padding."""
        laid = values[self.tokens]
        laid[~self.real] = 0
        return laid

    def alone(self, offsets: IntArray) -> "Stack":
        """The same stack in a batch of only its members, in their order."""
        starts = offsets[self.members]
        shifts = offsets_of(offsets[self.members + 1] - starts)[:-1] - starts
        tokens = (self.tokens.reshape(-1, LANES) + np.resize(shifts, LANES)).ravel()
        return self._replace(members=np.arange(len(starts)), tokens=tokens)

    def slots(self, n_tokens: int) -> IntArray:
        """The slot of each of the packed tokens, or -1."""
        slots = np.full(n_tokens, -1)
        slots[self.tokens[self.real]] = np.flatnonzero(self.real)
        return slots


def stacks_of(offsets: IntArray) -> list[Stack]:
    """Stack sequences of like length, and split those that are long or have too few like them."""
    lengths, stacks = np.diff(offsets), []
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        members, longest = waiting[:LANES], int(lengths[waiting[0]])
        pieces = -(-lengths[members] // LANES)
        if is_split := bool(longest > min(_LONGEST_STACKED, _COST_OF_SPLITTING * pieces.sum())):
            members = members[:1]
            positions = np.arange(LANES * pieces[0]).reshape(LANES, -1).T
        else:
            positions = np.arange(longest)[:, np.newaxis]
        owners = np.resize(members, LANES)
        real = (positions < lengths[owners]) & (is_split | (np.arange(LANES) < len(members)))
        tokens = offsets[owners] + positions * real
        stacks.append(Stack(members, tokens.ravel(), real.ravel(), is_split))
        waiting = waiting[len(members) :]
    return stacks


def token_matrices(count: int, n_rows: int, stack: Stack) -> FloatArray:
    """Empty matrices whose vectors do not straddle cache lines.

    They come in one piece, which malloc keeps for the next time. Several would go back to the
    system, and faulting them in again can take as long as the work.
    """
    size = count * n_rows * len(stack.tokens)
    flat = np.empty(size + LANES)
    skip = -flat.__array_interface__["data"][0] % VECTOR_BYTES // flat.itemsize
    return flat[skip : skip + size].reshape(count, n_rows, -1)


# Without a slope's singularity only rounding is removed, which depth would otherwise magnify.
_ROUNDING_GAP = 1e-14


def gap_for(tangent: bool) -> float:
    """How near a cosine must be to +-1 to count as that."""
    return PARALLEL_GAP if tangent else _ROUNDING_GAP


def write_cosines(rows: FloatArray, laid: FloatArray, gap: float, out: FloatArray) -> None:
    """Fill the token matrix of some unit tokens against those `laid` in a stack."""
    _snap_all(dot_products(rows, laid, out).reshape(-1), gap)


@inlined
def snapped(cosines: Vector, gap: float) -> Vector:
    return where(cosines > 1 - gap, 1.0, where(cosines < gap - 1, -1.0, cosines))


@jit
def _snap_all(cosines: FloatArray, gap: float) -> None:
    for at in range(0, len(cosines), LANES):
        store(cosines, at, snapped(load(cosines, at), gap))
