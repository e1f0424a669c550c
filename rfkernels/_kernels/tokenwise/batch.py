"""Batches whose entries are single cells, or means, of token matrices, and the layout of those.

A token matrix has a row for each token of some sequences, and a column for each *slot* of a
stack. The 16 slots of one vector hold the same position of 16 short sequences, or else of 16
consecutive pieces of one long sequence. So running sums need no shuffles.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.lookup import Lookup, Vectors
from rfkernels._base.parts import (
    Selection,
    cut,
    offsets_of,
    owners_of,
    positions_of,
    select_contexts,
)
from rfkernels._gram.batch import Batch, Reordered, Route
from rfkernels._simd.functions import PARALLEL_GAP
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.lookups import dot_products
from rfkernels._simd.vectors import LANES, VECTOR_BYTES, Vector, filled, fma, load, store, where

_LONGEST_STACKED = 96  # Two such sequences' matrix, 16 times over, still fits in cache.
_COST_OF_SPLITTING = 3  # Of a vector of a short sequence's pieces, against one of a full stack.
_TILE_TOKENS = 1024
_LONGEST_RUN = 2048  # A tile takes a sequence's rows together, up to this many.
_PANEL_ENTRIES = 2**18


class Stack(NamedTuple):
    """Up to 16 short sequences side by side in the lanes, or one long one in 16 pieces."""

    members: IntArray  # The numbers of its sequences.
    tokens: IntArray  # (slots,): rows of the packed tokens. Padding repeats a real one.
    real: BoolArray  # (slots,)
    is_split: bool  # Whether the lanes hold pieces of one sequence.

    def gather(self, values: Vectors) -> Vectors:
        """Put each token's values in its slot, and zeros in the padding."""
        stacked = values[self.tokens]
        if isinstance(stacked, Lookup):
            return stacked.scaled(self.real.astype(np.float64))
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


def write_cosines(rows: Vectors, stacked: Vectors, gap: float, out: FloatArray) -> None:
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


class Pooling(NamedTuple):
    """Samples as weighted sums of tokens: a sparse matrix's entries, sorted by token."""

    samples: IntArray
    tokens: IntArray
    weights: FloatArray

    def between(self, start: int, stop: int) -> Self:
        """The terms of the tokens start:stop, numbered from `start`."""
        terms = slice(*self.tokens.searchsorted((start, stop)))
        return type(self)(self.samples[terms], self.tokens[terms] - start, self.weights[terms])

    def in_stack(self, stack: Stack, n_tokens: int) -> Self:
        """The terms of a stack's tokens, numbered by slot."""
        slots = stack.slots(n_tokens)[self.tokens]
        return type(self)(self.samples[slots >= 0], slots[slots >= 0], self.weights[slots >= 0])


class Part(NamedTuple):
    """Some rows of a token matrix: the sum of `terms`, times a factor for each row and slot."""

    top: int  # Its first row.
    terms: FloatArray  # (k, rows, slots)
    by_row: FloatArray
    by_slot: FloatArray
    output: int = 0


@dataclass
class PackedBatch(Batch):
    """Samples that are read from packed sequences, of which a subclass holds the tokens."""

    offsets: IntArray
    places: IntArray | None  # The token that each sample is. With None, a sequence's mean.

    @abstractmethod
    def _of_sequences(self, selection: Selection) -> Self:
        """The batch of some sequences, with `places` left as they are."""

    def __len__(self) -> int:
        return len(self.offsets) - 1 if self.places is None else len(self.places)

    def __getitem__(self, selection: Selection) -> Self:
        if self.places is None:
            return self._of_sequences(selection)
        kept, places = select_contexts(self.offsets, self.places[selection])
        return replace(self._of_sequences(_as_slice(kept)), places=places)


@dataclass
class TokenBatch(PackedBatch):
    """A batch whose subclass computes token matrices, in float64 whatever the result's type."""

    units: Vectors  # The packed tokens' directions.

    @abstractmethod
    def _matrices(self, other: Self, stack: Stack) -> Iterator[Part]:
        """Yield the token matrix against a stack of `other`, for every output."""

    @property
    def loads(self) -> FloatArray:
        # In powers of two, so that a tile of equal sequences makes full stacks.
        loads = np.exp2(np.log2(np.maximum(np.diff(self.offsets), 4)).round()) / _TILE_TOKENS
        if self.places is None or not len(self.places):
            return np.asarray(loads)
        # The first of a run of rows pays for their whole sequence.
        owners = owners_of(self.offsets, self.places)
        runs = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))
        return np.where(positions_of(runs) % _LONGEST_RUN == 0, loads[owners], 0.0)

    def plan(self, other: Self | None) -> Route[Any]:
        if other is not None and other.meets_any:
            return Route(self, other)
        sides = [self] if other is None else [self, other]
        orders = [side._order() for side in sides]
        if all(order is None for order in orders):
            return Route(self, other)
        full = [np.arange(len(x)) if o is None else o for x, o in zip(sides, orders, strict=True)]
        return Reordered(self, other, full[0], full[-1])

    def block(self, other: Self) -> FloatArray:
        own, theirs = stacks_of(self.offsets), stacks_of(other.offsets)
        if _n_slots(own) * len(other.units) < _n_slots(theirs) * len(self.units):
            return other._against(self, own).swapaxes(-2, -1)
        return self._against(other, theirs)

    def _order(self) -> IntArray | None:
        """A better order for tiles: each sequence's rows together, and like lengths too."""
        lengths = np.diff(self.offsets)
        if self.places is None:
            return np.argsort(lengths, kind="stable") if np.diff(lengths).any() else None
        owners = owners_of(self.offsets, self.places)
        if len(self.places) > len(lengths) and (np.diff(owners) >= 0).all():
            return None  # These entries are too cheap to be worth moving.
        return np.lexsort((self.places, lengths[owners]))

    def _against(self, other: Self, stacks: list[Stack]) -> FloatArray:
        """The block with `other` in the columns, laid out in these stacks."""
        out = np.zeros((math.prod(self.outputs), len(self), len(other)))
        rows, columns = self._pooling(), other._pooling()
        for stack in stacks:
            slots = columns.in_stack(stack, len(other.units))
            sums = aligned_empty(len(stack.tokens))
            for top, terms, by_row, by_slot, output in self._matrices(other, stack):
                own = rows.between(top, top + len(by_row))
                _add_to_entries(terms, by_row, by_slot, own, slots, sums, out[output])
                del terms  # So that the next can take its place.
        return out.reshape(*self.outputs, *out.shape[1:])

    def _panels(self, stack: Stack) -> list[slice]:
        """Runs of sequences whose matrices against `stack` stay in cache together."""
        return cut(np.diff(self.offsets) * len(stack.tokens) / _PANEL_ENTRIES, 1.0, len(self.units))

    def _pooling(self) -> Pooling:
        if self.places is not None:
            samples = np.argsort(self.places, kind="stable")
            return Pooling(samples, self.places[samples], np.ones(len(samples)))
        lengths = np.diff(self.offsets)
        samples = np.repeat(np.arange(len(lengths)), lengths)
        return Pooling(samples, np.arange(len(samples)), 1 / lengths[samples])


def visible_counts(offsets: IntArray, causal: bool) -> IntArray:
    """How many keys each token sees as a query."""
    lengths = np.diff(offsets)
    return positions_of(offsets) + 1 if causal else np.repeat(lengths, lengths)


def _as_slice(rising: IntArray) -> Selection:
    """The indices as a slice if they are consecutive, which saves a copy."""
    is_run = len(rising) and rising[-1] - rising[0] == len(rising) - 1
    return slice(int(rising[0]), int(rising[-1]) + 1) if is_run else rising


def _n_slots(stacks: list[Stack]) -> int:
    return sum(len(stack.tokens) for stack in stacks)


@jit
def _add_to_entries(
    terms: FloatArray,
    by_row: FloatArray,
    by_slot: FloatArray,
    rows: Pooling,
    columns: Pooling,
    sums: FloatArray,
    out: FloatArray,
) -> None:
    """Add a `Part`'s share to the entries in `out`. `sums` is room for one row."""
    clear(sums)
    for term in range(len(rows.samples)):
        sample, row = rows.samples[term], rows.tokens[term]
        weight = rows.weights[term] * by_row[row]
        for k in range(len(terms)):
            for slot in range(0, len(sums), LANES):
                store(sums, slot, fma(load(terms, k, row, slot), weight, load(sums, slot)))
        if term + 1 < len(rows.samples) and rows.samples[term + 1] == sample:
            continue
        for slot in range(0, len(sums), LANES):
            store(sums, slot, load(sums, slot) * load(by_slot, slot))
        entries = out[sample]
        for k in range(len(columns.samples)):  # Unsigned, to skip the test for a negative index.
            share = columns.weights[k] * sums[np.uint64(columns.tokens[k])]
            entries[np.uint64(columns.samples[k])] += share
        clear(sums)
