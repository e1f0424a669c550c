"""The batches that sum over pairs of (query, key) pairs: by panels, or by series if that pays."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, FloatType, IntArray
from rfkernels._base.parts import Selection, cut, row_parts, select_rows
from rfkernels._gram.batch import Batch
from rfkernels._kernels.attention.geometry import (
    AllPairs,
    Pairs,
    PairSizes,
    QueriesAndKeys,
    clip_bounds,
)
from rfkernels._kernels.attention.pair_loop import Cosines, Factors
from rfkernels._kernels.attention.products import Operands, Runs, beyond_reach, series_sums
from rfkernels._kernels.attention.terms import Extent, Output, Summand
from rfkernels._kernels.base import FLOAT64
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.products import dot_products, is_too_long

# A panel has about this many pairs a side: enough to hide the cost of Python, and few enough to
# bound the workspace and the wait for Ctrl-C. Outputs that share cosines hold all of a panel's.
PANEL_PAIRS = 2048
_SHARED_PANEL_PAIRS = 1024
PANEL_NUMBERS = 2**20
# To save fewer multiply-adds than this, a loop does better to take its own cosines, in cache.
_LEAST_SAVING = 64

_SERIES_NUMBERS = 2**21  # The coefficients of one side that are held at once.
_SERIES_TOKENS = 512  # On one side of a tile, and of a panel.
_SHORTEST_FOR_SERIES, _LONGEST_FOR_SERIES = 10, 2048  # Keys. Their cosines are held whole.
# In multiply-adds of the loop over pairs, as measured:
_COST_OF_PRODUCTS = 1.5  # One of a matrix product.
_COST_OF_ARRANGING = 100  # A coefficient.
_COST_OF_PICKING = 3  # One in a pair of queries that is picked out from the others.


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
        pairs = Pairs(packed(self.pairs.queries[queries]), bounds, owners, self.pairs.keys[rows])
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
                shared = Cosines.between(x.pairs, y.pairs) if sharing else None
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

    def _between(self, start: int, stop: int) -> Side:
        if stop - start == len(self.whole.pairs.keys):
            return self.whole
        queries, bounds = clip_bounds(self.whole.pairs.bounds, start, stop)
        return self.whole.part(queries, slice(start, stop), bounds, first_owner=queries.start)


def parts_of(geometry: AllPairs, table_width: int = 0) -> Iterator[tuple[Pairs, PairSizes]]:
    count, depth = int(geometry.bounds[-1]), geometry.tokens.keys.shape[1]
    for part in row_parts(count, depth + table_width, PANEL_NUMBERS // 2):
        yield geometry.between(part.start, part.stop)


@dataclass
class EveryQuery(PairBatch):
    """Sequences whose tokens are all queries. Pairs are too many to keep, so are made on demand."""

    geometry: AllPairs
    suits_series: bool  # Few of its tokens are nearly parallel. Each panel decides too.
    scales: FloatArray  # (sums, samples): the logs of what the factors are divided by.

    @classmethod
    def of(
        cls, sums: list[Output], geometry: AllPairs, dtype: FloatType, scales: FloatArray
    ) -> Self:
        keys = geometry.tokens.keys
        few = keys[:: len(keys) // 64 + 1]
        cosines = np.abs(few @ few.T)[np.triu_indices(len(few), 1)]
        near = cosines > sums[0].summand.series_reach + 1e-9
        return cls(sums, geometry, bool(near.sum() <= len(near) / 4), scales, dtype=dtype)

    @property
    def loads(self) -> FloatArray:
        loads, queries = self.diagonal_loads, np.diff(self.geometry.tokens.query_offsets)
        return np.minimum(loads, queries / _SERIES_TOKENS) if self.suits_series else loads

    @property
    def diagonal_loads(self) -> FloatArray:
        return np.diff(self.geometry.bounds[self.geometry.tokens.query_offsets]) / PANEL_PAIRS

    @property
    def _shape(self) -> tuple[int, int]:
        return int(self.geometry.bounds[-1]), self.geometry.tokens.keys.shape[1]

    def __len__(self) -> int:
        return len(self.geometry.tokens.query_offsets) - 1

    def __getitem__(self, selection: Selection) -> Self:
        return replace(
            self, geometry=self.geometry.select(selection), scales=self.scales[:, selection]
        )

    def block(self, other: Self) -> FloatArray:
        # `CrossSequences` may have one query each on the other side.
        if self.outputs or type(other) is not type(self):
            return super().block(other)
        if not (self.suits_series or other.suits_series):
            return super().block(other)
        longest = [np.diff(each.geometry.bounds).max(initial=0) for each in (self, other)]
        if min(longest) < _SHORTEST_FOR_SERIES or max(longest) > _LONGEST_FOR_SERIES:
            return super().block(other)
        x, y = (Runs.of(each.geometry, slice(None)) for each in (self, other))
        if y.cost_against(x) < x.cost_against(y):
            return other._by_panels(self).T
        return self._by_panels(other)

    def _by_panels(self, other: Self) -> FloatArray:
        """The entries, panel by panel, with the queries of `other` in the vector lanes."""
        out = np.zeros((len(self), len(other)))
        (own,), (theirs,) = self.against(other), other.against(self)
        for y in other._panels(theirs):
            for x in self._panels(own):
                checkpoint()
                x.add_terms(y, out)
        return out

    def _panels(self, summand: Summand) -> Iterator["_Panel"]:
        geometry = self.geometry
        numbers = np.diff(geometry.bounds) * max(summand.expanded_width, 32) / _SERIES_NUMBERS
        # A query whose sequence is not that of the one before brings its own keys.
        keys = np.diff(geometry.bounds) * (np.diff(geometry.starts, prepend=-1) != 0)
        for queries in cut(np.maximum(numbers, keys / _LONGEST_FOR_SERIES), 1.0, _SERIES_TOKENS):
            yield _Panel(self, queries, summand)

    def _between(self, start: int, stop: int) -> Side:
        pairs, sizes = self.geometry.between(start, stop)
        working = working_type(self.sums, self.dtype)
        both = zip(self.sums, self.scales, strict=True)
        factors = [each.factors(pairs, sizes, working, scales)[0] for each, scales in both]
        return Side(pairs.astype(working), factors)

    def extents(self) -> Iterator[Extent]:
        """Bounds on each output's terms, with one ceiling for each sample."""
        working = working_type(self.sums, self.dtype)
        for output, scales in zip(self.sums, self.scales, strict=True):
            ceilings, weight, size = np.zeros(len(self)), 0.0, 0.0
            log_peaks = np.full(len(self), -np.inf)
            for pairs, sizes in parts_of(self.geometry, output.summand.expanded_width):
                extent = output.factors(pairs, sizes, working, scales)[1]
                np.fmax.at(log_peaks, pairs.owners, extent.log_peaks)
                np.add.at(ceilings, pairs.owners, np.minimum(extent.ceilings, 1e200))
                weight, size = max(weight, extent.largest_weight), max(size, extent.largest_size)
            yield Extent(ceilings, weight, size, log_peaks)


@dataclass
class _Panel:
    """Some whole queries of a batch, with their operands computed on demand."""

    batch: EveryQuery
    queries: slice
    summand: Summand

    def add_terms(self, other: Self, out: FloatArray) -> None:
        x, y, summand = self.runs, other.runs, self.summand
        keys = dot_products(self._tokens.keys[x.rows], other._tokens.keys[y.rows])
        queries = dot_products(
            self._tokens.queries[self.queries], other._tokens.queries[other.queries]
        )
        hard = None
        if summand.series_reach < 1:
            hard = beyond_reach(x, y, queries, keys, summand.series_reach)
        if not (length := self._series_length(other, 0.0 if hard is None else float(hard.mean()))):
            self.batch.add_pairs(self._pairs, other.batch, other._pairs, out[np.newaxis])
            return
        operands = self._operands(length, False), other._operands(length, True)
        sums = series_sums(*operands, queries, keys)
        if hard is not None:
            sums[hard] = 0
            self._add_picked(other, hard, out)
        (x_pairs, x_factors), (y_pairs, y_factors) = self._side, other._side
        roots = np.outer(x_factors.roots, y_factors.roots)
        rows, columns = (np.flatnonzero(np.diff(p.owners, prepend=-1)) for p in (x_pairs, y_pairs))
        totals = np.add.reduceat(np.add.reduceat(sums * roots * roots, rows), columns, axis=1)
        top, left = x_pairs.owners[0], y_pairs.owners[0]
        out[top : top + len(rows), left : left + len(columns)] += totals

    @cached_property
    def runs(self) -> Runs:
        return Runs.of(self.batch.geometry, self.queries)

    @property
    def _tokens(self) -> QueriesAndKeys:
        return self.batch.geometry.tokens

    @property
    def _pairs(self) -> range:
        bounds = self.batch.geometry.bounds
        return range(bounds[self.queries.start], bounds[self.queries.stop])

    @cached_property
    def _side(self) -> tuple[Pairs, Factors]:
        pairs, sizes = self.batch.geometry.between(self._pairs.start, self._pairs.stop)
        factors = self.batch.sums[0].factors(pairs, sizes, FLOAT64, self.batch.scales[0])[0]
        return pairs, factors._replace(table=self.summand.expand(factors.table))

    def _series_length(self, other: Self, hard_share: float) -> int:
        """The number of terms of the series, or 0 if the loop over pairs is cheaper."""
        sizes = len(self._pairs), len(other._pairs)
        direct = sizes[0] * sizes[1] * (self.summand.loop_cost + self._tokens.keys.shape[1])
        left = direct * (1 - _COST_OF_PICKING * hard_share)
        products = _COST_OF_PRODUCTS * self.runs.cost_against(other.runs)
        each = products + _COST_OF_ARRANGING * sum(sizes)
        if left < each * max(self.summand.expanded_width, 8):  # Before any table is made.
            return 0
        lengths = [panel.summand.series_length(panel._side[1].table) for panel in (self, other)]
        fits = max(lengths) * max(sizes) <= 4 * _SERIES_NUMBERS
        return max(lengths) if all(lengths) and fits and each * max(lengths) < left else 0

    def _operands(self, length: int, in_lanes: bool) -> Operands:
        pairs, (_, weights, table) = self._side
        terms = self.summand.coefficients(table, length)
        return Operands.of(self.runs, pairs.bounds, weights, terms, in_lanes)

    def _add_picked(self, other: Self, hard: BoolArray, out: FloatArray) -> None:
        """Take the pairs of queries that are beyond the series through the loop."""
        for query in np.flatnonzero(hard.any(axis=1)).tolist():
            checkpoint()
            columns = other._pick(np.flatnonzero(hard[query]))
            self.summand.loop(*self._pick(slice(query, query + 1)), *columns, None, out)

    def _pick(self, queries: Selection) -> tuple[Pairs, Factors]:
        (units, all_bounds, owners, keys), (roots, weights, table) = self._side
        rows, bounds = select_rows(all_bounds, queries)
        pairs = Pairs(units[queries], bounds, owners[queries], keys[rows])
        return pairs, Factors(roots[queries], weights[rows], table[rows])
