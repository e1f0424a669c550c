"""The layout of sequences in vector lanes, in which running sums need no shuffles.

Token matrices have a row for each token of some sequences, and a column for each *slot* of a
stack. The 16 slots of one vector hold the same position of 16 short sequences, or else of 16
consecutive pieces of one long sequence.
"""

import math
from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.parts import offsets_of
from rfkernels._simd.functions import PARALLEL_GAP
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import dot_products
from rfkernels._simd.vectors import LANES, VECTOR_BYTES, Vector, filled, load, store, where

_LONGEST_STACKED = 96  # Two such sequences' matrix, 16 times over, still fits in cache.
_COST_OF_SPLITTING = 3  # Of a vector of a short sequence's pieces, against one of a full stack.


class Stack(NamedTuple):
    """Up to 16 short sequences side by side in the lanes, or one long one in 16 pieces."""

    members: IntArray  # The numbers of its sequences.
    tokens: IntArray  # (slots,): rows of the packed tokens. Padding repeats a real one.
    real: BoolArray  # (slots,)
    is_split: bool  # Whether the lanes hold pieces of one sequence.

    def gather(self, values: FloatArray) -> FloatArray:
        """Put each token's values in its slot, and zeros in the padding."""
        stacked = values[self.tokens]
        stacked[~self.real] = 0
        return stacked

    def renumbered(self, offsets: IntArray) -> "Stack":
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


def stacks_of(offsets: IntArray, pooled: bool = False) -> list[Stack]:
    """Stack sequences of like length, and split those that are long or have too few like them."""
    lengths, stacks = np.diff(offsets), []
    cost = _COST_OF_SPLITTING / (2 if pooled else 1)  # Totals need no running sums over pieces.
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        members, longest = waiting[:LANES], int(lengths[waiting[0]])
        pieces = -(-lengths[members] // LANES)
        if is_split := bool(longest > min(_LONGEST_STACKED, cost * pieces.sum())):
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


def aligned_empty(*shape: int) -> FloatArray:
    """An uninitialised array whose vectors do not straddle cache lines.

    Ask for several matrices at once: malloc keeps one piece for the next time, while several would
    go back to the system, and faulting them in again can take as long as the work.
    """
    flat = np.empty(math.prod(shape) + LANES)
    skip = -flat.__array_interface__["data"][0] % VECTOR_BYTES // flat.itemsize
    return flat[skip : skip - LANES].reshape(shape)


@inlined
def clear(vectors: FloatArray) -> None:
    for at in range(0, len(vectors), LANES):
        store(vectors, at, filled(vectors, 0.0))


# An NNGP has no singularity at +-1, so this only removes rounding that depth would magnify.
_ROUNDING_GAP = 1e-14


def parallel_gap(tangent: bool) -> float:
    """How near a cosine must be to +-1 to count as that."""
    return PARALLEL_GAP if tangent else _ROUNDING_GAP


def write_cosines(rows: FloatArray, stacked: FloatArray, gap: float, out: FloatArray) -> None:
    """Fill the token matrix of some unit tokens against the `stacked` ones."""
    round_all_parallel(dot_products(rows, stacked, out), gap)


@inlined
def round_parallel(cosines: Vector, gap: float) -> Vector:
    """Round the cosines that are within `gap` of +-1 to exactly that."""
    return where(cosines > 1 - gap, 1.0, where(cosines < gap - 1, -1.0, cosines))


@jit
def round_all_parallel(cosines: FloatArray, gap: float) -> None:
    """`round_parallel` in place, on a token matrix."""
    for at in range(0, cosines.size, LANES):
        store(cosines, 0, at, round_parallel(load(cosines, 0, at), gap))
