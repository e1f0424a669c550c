"""A network's NNGP and NTK between two sequences' tokens, layer by layer.

Each layer first needs its side of every sequence: the tokens' standard deviations, and perhaps
attention weights. Those come from running the recursion on each sequence against itself.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import Selection, row_parts, select_rows
from rfkernels._base.samples import Samples
from rfkernels._gram.batch import overflow
from rfkernels._kernels.attention.repeats import in_cheapest_form
from rfkernels._kernels.base import Request
from rfkernels._kernels.network.architecture import Architecture
from rfkernels._kernels.network.layer import Names, NetworkLayer, Norm, Residual
from rfkernels._kernels.network.own_pass import own_pass
from rfkernels._kernels.network.panel import (
    DEVIATION,
    Columns,
    LayerSide,
    Panel,
    square_offsets,
)
from rfkernels._kernels.tokenwise.batch import (
    Part,
    Stack,
    TokenBatch,
    aligned_empty,
    parallel_gap,
    write_cosines,
)
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import checkpoint, single_threaded_blas, thread_count
from rfkernels._simd.lookups import normalise
from rfkernels._simd.vectors import LANES

# A batch keeps its sides if they take no more numbers than this. Otherwise each side of a tile
# does, up to a quarter of it, or else they are computed again for every pair of sequences.
_NUMBERS_KEPT = 2**24
_GROUP_ENTRIES = 2**16
_ALWAYS_FITS = 1024  # Tokens.


@dataclass
class NetworkBatch(TokenBatch):
    """Sequences bound to an infinitely wide network's NNGP or NTK."""

    deviations: FloatArray  # Of the tokens, as they enter.
    layers: tuple[NetworkLayer, ...]
    request: Request
    sides: list[LayerSide] | None = None
    numbers: FloatArray | None = None  # How many each sequence's sides take.

    @classmethod
    def of(cls, network: Architecture, samples: Samples, request: Request) -> Self:
        samples = in_cheapest_form(samples, self_attention=True)
        offsets, places, tokens = network.read(samples, request.name)
        if (longest := int(np.diff(offsets).max(initial=0))) > _ALWAYS_FITS:
            threads = min(thread_count(None), len(samples))
            held = max((layer._matrices_held for layer in network.layers), default=1)
            require_memory(
                8 * longest**2 * held * (1 + request.tangent) * threads,
                f"A network on sequences of {longest:,} tokens",
                "Cut the sequences shorter"
                + (", or lower OMP_NUM_THREADS." if threads > 1 else "."),
            )
        deviations, advice = network.scale * normalise(tokens), network.advice(samples)
        fields = offsets, places, tokens, deviations, with_known_norms(network.layers), request
        return cls(*fields, dtype=request.dtype, advice=advice)._with_sides()

    @property
    def outputs(self) -> tuple[int, ...]:
        return (len(self.layers) + 1,) if self.request.by_layer else ()

    def _of_sequences(self, selection: Selection) -> Self:
        (rows, offsets), sides = select_rows(self.offsets, selection), self.sides
        if sides is not None:
            squares = square_offsets(self.offsets) * any(len(side.weights) for side in sides)
            cells = select_rows(squares, selection)[0]
            sides = [side.select(rows, cells) for side in sides]
        own = {"units": self.units[rows], "deviations": self.deviations[rows], "sides": sides}
        assert self.numbers is not None
        return replace(self, offsets=offsets, numbers=self.numbers[selection], **own)

    def block(self, other: Self) -> FloatArray:
        x = self._with_sides()
        with np.errstate(over="ignore", invalid="ignore"):
            block = TokenBatch.block(x, x if other is self else other._with_sides())
            if not np.isfinite(block.astype(self.dtype, copy=False)).all():
                raise overflow(self.dtype, self.advice.overflow)
        return block

    def _matrices(self, other: Self, stack: Stack) -> Iterator[Part]:
        theirs, units = other._of_sequences(stack.members), stack.gather(other.units)
        columns = Columns(stack.renumbered(other.offsets), theirs.offsets)
        runs = self._panels(stack)
        once = [*map(columns.stacked, theirs.sides or ())] if len(runs) > 1 else None
        deviations = stack.gather(other.deviations)
        gap, by_layer = parallel_gap(self.request.tangent), self.request.by_layer
        for run in runs:
            rows = (
                self if run.stop - run.start == len(self.offsets) - 1 else self._of_sequences(run)
            )
            state = aligned_empty(1 + self.request.tangent, len(rows.units), len(units))
            write_cosines(rows.units, units, gap, state[0])
            state[1:] = state[0]
            panel = Panel(state, rows.offsets, columns.positions, stack.is_split, gap)
            top, by_row, by_slot = self.offsets[run.start], rows.deviations, deviations
            sides = rows._sides(), once or map(columns.stacked, theirs._sides())
            for depth, (layer, x, y) in enumerate(zip(self.layers, *sides, strict=True)):
                if by_layer:
                    yield Part(top, state, by_row.copy(), by_slot, depth)
                checkpoint()
                layer._step(panel, x, y)
                by_row, by_slot = x.table[:, DEVIATION], y.table[0, DEVIATION]
            yield Part(top, state, by_row.copy(), by_slot, len(self.layers) * by_layer)

    def _sides(self) -> Iterable[LayerSide]:
        """Every layer's side of all the sequences, if need be one layer at a time."""
        if self.sides is not None:
            return self.sides
        groups = self._groups()
        return self._joined(groups, [*map(self._own_pass, groups)])

    def _with_sides(self) -> Self:
        """The batch with its sides, if they are small enough. The first call checks every layer."""
        if self.sides is not None or (self.numbers is not None and self._is_too_large(4)):
            return self
        batch = replace(self, numbers=(numbers := np.zeros(len(self.offsets) - 1)))
        groups, passes = self._groups(), list[list[LayerSide]]()
        with single_threaded_blas():
            for members in groups:
                passes.append([])
                for side in self._own_pass(members):
                    numbers[members] += (side.table.size + side.weights.size) / len(members)
                    passes[-1].append(side)
                    if batch._is_too_large():
                        passes = [[]]
        return (
            batch
            if batch._is_too_large()
            else replace(batch, sides=[*self._joined(groups, passes)])
        )

    def _is_too_large(self, sharing: int = 1) -> bool:
        return bool(sharing * np.sum(self.numbers) > _NUMBERS_KEPT)  # type: ignore[arg-type]

    def _groups(self) -> list[IntArray]:
        """The sequences by length, a few at a time."""
        lengths = np.diff(self.offsets)
        alike = (np.flatnonzero(lengths == length) for length in np.unique(lengths))
        return [
            members[part]
            for members in alike
            for part in row_parts(
                len(members), max(lengths[members[0]], LANES) ** 2, _GROUP_ENTRIES
            )
        ]

    def _joined(
        self, groups: list[IntArray], passes: Iterable[Iterable[LayerSide]]
    ) -> Iterator[LayerSide]:
        squares = square_offsets(self.offsets)
        for parts in zip(*passes, strict=True):
            if len(parts) == 1:
                yield parts[0]
                continue
            table = np.zeros((len(self.units), max(part.table.shape[1] for part in parts)))
            weights = np.empty((len(parts[0].weights), squares[-1]))
            for members, part in zip(groups, parts, strict=True):
                table[select_rows(self.offsets, members)[0], : part.table.shape[1]] = part.table
                if len(weights):
                    weights[:, select_rows(squares, members)[0]] = part.weights
            yield LayerSide(table, weights)

    def _own_pass(self, members: IntArray) -> Iterator[LayerSide]:
        rows = select_rows(self.offsets, members)[0]
        names = Names(members, self.request.name, self.advice.overflow)
        deviations = self.deviations[rows].reshape(len(members), -1)
        return own_pass(self.layers, self.units[rows], deviations, self.request.tangent, names)


def with_known_norms(layers: tuple[NetworkLayer, ...]) -> tuple[NetworkLayer, ...]:
    """After a `Norm`, a layer may as well normalise, which opens its faster loops."""
    known = list(layers[:1])
    for before, layer in pairwise(layers):
        if isinstance(before, Norm) and isinstance(layer, Residual):
            layer = copy.copy(layer).set_params(norm=True)
        known.append(layer)
    return tuple(known)
