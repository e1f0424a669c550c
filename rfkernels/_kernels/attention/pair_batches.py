"""The batches that sum over pairs of (query, key) pairs, panel by panel."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, IntArray, RealArray
from rfkernels._base.lookup import Lookup
from rfkernels._base.parts import Selection, row_parts, select_rows
from rfkernels._gram.batch import Batch, Route, RowBatch
from rfkernels._gram.matrix import gram_matrix
from rfkernels._kernels.attention.geometry import AllPairs, Pairs, PairSizes, clip_bounds
from rfkernels._kernels.attention.pair_loop import Cosines, Factors
from rfkernels._kernels.attention.terms import Output, Summand
from rfkernels._kernels.base import FLOAT64
from rfkernels._runtime.progress import Progress
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.products import dot_products, is_too_long

# A panel has about this many pairs a side: enough to hide the cost of Python, and few enough to
# bound the workspace and the wait for Ctrl-C. Outputs that share cosines hold all of a panel's.
PANEL_PAIRS = 2048
_SHARED_PANEL_PAIRS = 1024
PANEL_NUMBERS = 2**20
# To save fewer multiply-adds than this, a loop does better to take its own cosines, in cache.
_LEAST_SAVING = 64
_PRODUCTS_HELD = 2**24


def working_type(sums: list[Output], dtype: FloatType) -> FloatType:
    """The type of the loops, for a result of type `dtype`."""
    return np.dtype(np.float64) if any(each.summand.needs_float64 for each in sums) else dtype


class Side(NamedTuple):
    """Some pairs, with their factors for each output."""

    pairs: Pairs
    factors: list[Factors]

    def part(self, queries: Selection, rows: Selection, bounds: IntArray, first_owner: int) -> Self:
        """Some pairs of sequences that have one query each."""
        packed, owners = np.ascontiguousarray, np.arange(first_owner, first_owner + len(bounds) - 1)
        pairs = Pairs(self.pairs.queries[queries].copy(), bounds, owners, self.pairs.keys[rows])
        factors = [
            Factors(packed(roots[queries]), weights[rows], table[rows])
            for roots, weights, table in self.factors
        ]
        return type(self)(pairs, factors)


@dataclass
class PairBatch(Batch):
    """The batch of one or several sums over pairs of (query, key) pairs."""

    sums: list[Output]

    @property
    def outputs(self) -> tuple[int, ...]:
        return (len(self.sums),) if len(self.sums) > 1 else ()

    @property
    @abstractmethod
    def _shape(self) -> tuple[int, int]:
        """The number of pairs, and of coordinates."""

    @abstractmethod
    def _between(self, start: int, stop: int) -> Side: ...

    def block(self, other: Self) -> FloatArray:
        out = np.zeros((len(self.sums), len(self), len(other)))
        self.add_pairs(range(self._shape[0]), other, range(other._shape[0]), out)
        return out if self.outputs else out[0]

    def add_pairs(self, rows: range, other: Self, columns: range, out: FloatArray) -> None:
        """Add the terms between some pairs of each batch to every output's entries."""
        depth, working = self._shape[1], working_type(self.sums, self.dtype)
        sharing = (len(self.sums) - 1) * depth >= _LEAST_SAVING or is_too_long(depth, working)
        side = _SHARED_PANEL_PAIRS if sharing else PANEL_PAIRS
        summands = self.against(other)
        for y in other._sides(columns, side, other.against(self)):
            for x in self._sides(rows, side**2 // len(y.pairs.keys), summands):
                shared = Cosines.between(x.pairs, y.pairs, working) if sharing else None
                for k, summand in enumerate(summands):
                    checkpoint()
                    summand.loop(x.pairs, x.factors[k], y.pairs, y.factors[k], shared, out[k])

    def against(self, other: Self) -> list[Summand]:
        both = zip(self.sums, other.sums, strict=True)
        return [own.summand.against(theirs.summand) for own, theirs in both]

    def _sides(self, within: range, most: int, summands: list[Summand]) -> Iterator[Side]:
        """Yield the rows, or the columns, of one panel after another."""
        width = self._shape[1] + sum(summand.expanded_width for summand in summands)
        for part in row_parts(len(within), 1, max(min(most, PANEL_NUMBERS // width), 32)):
            yield self.side(slice(within.start + part.start, within.start + part.stop), summands)

    def side(self, part: slice, summands: list[Summand]) -> Side:
        """Some pairs, as the loops of `summands` take them."""
        pairs, factors = self._between(part.start, part.stop)
        expanded = [
            Factors(roots, weights, summand.expand(table))
            for summand, (roots, weights, table) in zip(summands, factors, strict=True)
        ]
        return Side(pairs, expanded)


@dataclass
class OneQuery(PairBatch):
    """Sequences with one query each. Their factors are computed once, and panels are views."""

    whole: Side

    @property
    def loads(self) -> FloatArray:
        # Short sequences count as longer ones, so that a tile's entries stay in cache.
        return np.maximum(np.diff(self.whole.pairs.bounds), 8) / PANEL_PAIRS

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.whole.pairs.keys), self.whole.pairs.keys.shape[1]

    def __len__(self) -> int:
        return len(self.whole.pairs.queries)

    def __getitem__(self, selection: Selection) -> Self:
        whole = self.whole.part(selection, *select_rows(self.whole.pairs.bounds, selection), 0)
        return replace(self, whole=whole)

    def plan(self, other: Batch | None) -> Route[Any]:
        sides = [self] if other is None else [self, other]
        if all(isinstance(x, OneQuery) and x.whole.pairs.is_looked_up for x in sides):
            return _SharedProducts(self, cast(Self | None, other))
        return Route(self, other)

    def with_keys(self, keys: Lookup) -> Self:
        return replace(self, whole=self.whole._replace(pairs=self.whole.pairs._replace(keys=keys)))

    def _between(self, start: int, stop: int) -> Side:
        if stop - start == len(self.whole.pairs.keys):
            return self.whole
        queries, bounds = clip_bounds(self.whole.pairs.bounds, start, stop)
        return self.whole.part(queries, slice(start, stop), bounds, first_owner=queries.start)


class _SharedProducts(Route[OneQuery]):
    """The route that takes the dot products of a vocabulary once for all tiles, if they fit."""

    def fill(self, out: RealArray, n_threads: int, progress: Progress) -> None:
        x, y = self.x, self.y
        own, theirs = x.whole.pairs.keys, (x if y is None else y).whole.pairs.keys
        entries = len(own.used[0]) * len(theirs.used[0])
        if not own.is_one_hot and entries <= min(_PRODUCTS_HELD, len(own) * len(theirs) / 4):
            own, theirs = own.compacted(), theirs.compacted()
            sides = theirs.directions(), None if y is None else own.directions()
            x = x.with_keys(replace(own, products=_products_of(*sides, n_threads)))
            y = None if y is None else y.with_keys(theirs)
        Route(x, y).fill_tiles(out, n_threads, progress)


def _products_of(x: FloatArray, y: FloatArray | None, n_threads: int) -> FloatArray:
    def as_batch(rows: FloatArray) -> RowBatch:
        return RowBatch((rows,), lambda a, b: dot_products(a[0], b[0]), dtype=FLOAT64)

    return gram_matrix(as_batch(x), None if y is None else as_batch(y), n_jobs=n_threads)


def parts_of(geometry: AllPairs, table_width: int = 0) -> Iterator[tuple[Pairs, PairSizes]]:
    count, depth = int(geometry.bounds[-1]), geometry.tokens.keys.shape[1]
    for part in row_parts(count, depth + table_width, PANEL_NUMBERS // 2):
        yield geometry.between(part.start, part.stop)
