"""The batches that sum over pairs of (query, key) pairs, a panel at a time."""

import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, IntArray
from rfkernels._base.parts import Selection, row_parts, select_rows
from rfkernels._gram.batch import Advice, Batch
from rfkernels._kernels.attention.geometry import (
    AllPairs,
    Pairs,
    PairSizes,
    clip_bounds,
    one_query_pairs,
)
from rfkernels._kernels.attention.pair_loop import Cosines, Factors
from rfkernels._kernels.attention.terms import Extent, Output, Summand
from rfkernels._kernels.attention.tokens import QueriesAndKeys
from rfkernels._kernels.scales import require_in_range
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.products import is_too_long

# A panel has about this many pairs a side: enough to hide the cost of Python, and few enough to
# bound the workspace and the wait for Ctrl-C. Outputs that share cosines hold all of a panel's.
_PANEL_PAIRS = 2048
_SHARED_PANEL_PAIRS = 1024
_PANEL_NUMBERS = 2**20
# To save fewer multiply-adds than this, a loop does better to take its own cosines, in cache.
_LEAST_SAVING = 64
# That of a ReLU 6 deviations below zero. Beyond, a matrix is no longer semidefinite to 1e-9.
_LEAST_LOUDNESS = 1e-4


def bind_pairs(
    tokens: QueriesAndKeys, sums: list[Output], advice: Advice, name: str, dtype: FloatType
) -> Batch:
    """Bind `tokens`, which are overwritten. Several `sums` share their dot products."""
    if tokens.shares_keys:
        geometry, name = AllPairs.of(tokens), tokens.counted(name)
        sums = [each.fitted(_parts(geometry), name) for each in sums]
        every = EveryQuery(sums, dtype, advice, geometry)
        _check_extents(every.extents(), advice, name, dtype)
        return every
    pairs, sizes = one_query_pairs(tokens)
    sums, working = [each.fitted([(pairs, sizes)], name) for each in sums], _working(sums, dtype)
    factors, extents = zip(*(each.factors(pairs, sizes, working) for each in sums), strict=True)
    _check_extents(extents, advice, name, dtype)
    return OneQuery(sums, dtype, advice, _Side(pairs.astype(working), list(factors)))


def _working(sums: list[Output], dtype: FloatType) -> FloatType:
    """The type of the loops, for a result of type `dtype`."""
    return np.dtype(np.float64) if any(each.summand.needs_float64 for each in sums) else dtype


def _parts(geometry: AllPairs, table_width: int = 0) -> Iterator[tuple[Pairs, PairSizes]]:
    count, depth = int(geometry.bounds[-1]), geometry.tokens.keys.shape[1]
    for part in row_parts(count, depth + table_width, _PANEL_NUMBERS // 2):
        yield geometry.between(part.start, part.stop)


def _check_extents(extents: Iterable[Extent], advice: Advice, name: str, dtype: FloatType) -> None:
    for ceilings, largest, loudest in extents:
        require_in_range(ceilings, dtype, name, advice.overflow)
        if loudest < _LEAST_LOUDNESS * largest:
            warnings.warn(
                f"The heads are all but silent on {name}: every score lies so far below zero that "
                "the kernel's values may be smaller than their rounding errors. Bring the bias "
                "nearer to 0, or raise weight_variance.",
                stacklevel=2,
            )


class _Side(NamedTuple):
    """Some pairs, with their factors for each output."""

    pairs: Pairs
    factors: list[Factors]

    def part(self, queries: Selection, rows: Selection, bounds: IntArray, first_owner: int) -> Self:
        """Some pairs of sequences that have one query each."""
        packed, owners = np.ascontiguousarray, np.arange(first_owner, first_owner + len(bounds) - 1)
        pairs = Pairs(packed(self.pairs.queries[queries]), bounds, owners, self.pairs.keys[rows])
        factors = [
            Factors(packed(roots[queries]), weights[rows], table[rows])
            for roots, weights, table in self.factors
        ]
        return type(self)(pairs, factors)


@dataclass
class _PairBatch(Batch):
    sums: list[Output]
    dtype: FloatType
    advice: Advice

    @property
    def outputs(self) -> tuple[int, ...]:
        return (len(self.sums),) if len(self.sums) > 1 else ()

    @property
    def choices(self) -> tuple[int, ...]:
        return sum((each.summand.choices for each in self.sums), ())

    @property
    @abstractmethod
    def _shape(self) -> tuple[int, int]:
        """The number of pairs, and of coordinates."""

    @abstractmethod
    def _between(self, start: int, stop: int) -> _Side: ...

    def block(self, other: Self) -> FloatArray:
        out = np.zeros((len(self.sums), len(self), len(other)))
        depth, working = self._shape[1], _working(self.sums, self.dtype)
        sharing = (len(self.sums) - 1) * depth >= _LEAST_SAVING or is_too_long(depth, working)
        side = _SHARED_PANEL_PAIRS if sharing else _PANEL_PAIRS
        summands = self._against(other)
        for y in other._sides(side, other._against(self)):
            for x in self._sides(side**2 // len(y.pairs.keys), summands):
                shared = Cosines.between(x.pairs, y.pairs) if sharing else None
                for k, summand in enumerate(summands):
                    checkpoint()
                    summand.loop(x.pairs, x.factors[k], y.pairs, y.factors[k], shared, out[k])
        return out if self.outputs else out[0]

    def _against(self, other: Self) -> list[Summand]:
        both = zip(self.sums, other.sums, strict=True)
        return [own.summand.against(theirs.summand) for own, theirs in both]

    def _sides(self, most: int, summands: list[Summand]) -> Iterator[_Side]:
        """Yield the rows, or the columns, of one panel after another."""
        count, depth = self._shape
        width = depth + sum(summand.expanded_width for summand in summands)
        for part in row_parts(count, 1, max(min(most, _PANEL_NUMBERS // width), 32)):
            pairs, factors = self._between(part.start, part.stop)
            expanded = [
                Factors(roots, weights, summand.expand(table))
                for summand, (roots, weights, table) in zip(summands, factors, strict=True)
            ]
            yield _Side(pairs, expanded)


@dataclass
class OneQuery(_PairBatch):
    """Sequences with one query each. Their factors are computed once, and panels are views."""

    whole: _Side

    @property
    def loads(self) -> FloatArray:
        # Short sequences count as longer ones, so that a tile's entries stay in cache.
        return np.maximum(np.diff(self.whole.pairs.bounds), 8) / _PANEL_PAIRS

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.whole.pairs.keys), self.whole.pairs.keys.shape[1]

    def __len__(self) -> int:
        return len(self.whole.pairs.queries)

    def __getitem__(self, selection: Selection) -> Self:
        whole = self.whole.part(selection, *select_rows(self.whole.pairs.bounds, selection), 0)
        return type(self)(self.sums, self.dtype, self.advice, whole)

    def _between(self, start: int, stop: int) -> _Side:
        if stop - start == len(self.whole.pairs.keys):
            return self.whole
        queries, bounds = clip_bounds(self.whole.pairs.bounds, start, stop)
        return self.whole.part(queries, slice(start, stop), bounds, first_owner=queries.start)


@dataclass
class EveryQuery(_PairBatch):
    """Sequences whose tokens are all queries. Pairs are too many to keep, so are made on demand."""

    geometry: AllPairs

    @property
    def loads(self) -> FloatArray:
        return np.diff(self.geometry.bounds[self.geometry.tokens.query_offsets]) / _PANEL_PAIRS

    @property
    def _shape(self) -> tuple[int, int]:
        return int(self.geometry.bounds[-1]), self.geometry.tokens.keys.shape[1]

    def __len__(self) -> int:
        return len(self.geometry.tokens.query_offsets) - 1

    def __getitem__(self, selection: Selection) -> Self:
        return replace(self, geometry=self.geometry.select(selection))

    def _between(self, start: int, stop: int) -> _Side:
        pairs, sizes = self.geometry.between(start, stop)
        working = _working(self.sums, self.dtype)
        factors = [each.factors(pairs, sizes, working)[0] for each in self.sums]
        return _Side(pairs.astype(working), factors)

    def extents(self) -> Iterator[Extent]:
        """For each output, with one ceiling for each sample."""
        for output in self.sums:
            ceilings, largest, loudest = np.zeros(len(self)), 0.0, 0.0
            for pairs, sizes in _parts(self.geometry, output.summand.expanded_width):
                extent = output.factors(pairs, sizes, _working(self.sums, self.dtype))[1]
                np.add.at(ceilings, pairs.owners, np.minimum(extent.ceilings, 1e200))
                largest, loudest = max(largest, extent.largest), max(loudest, extent.loudest)
            yield Extent(ceilings, largest, loudest)
