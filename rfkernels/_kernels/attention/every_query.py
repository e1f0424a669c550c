"""The batch of sequences whose tokens are all queries: by series if that pays, or by the loop."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, FloatType
from rfkernels._base.parts import Selection, cut, select_rows
from rfkernels._kernels.attention.geometry import (
    AllPairs,
    Pairs,
    QueriesAndKeys,
)
from rfkernels._kernels.attention.pair_batches import (
    PANEL_PAIRS,
    PairBatch,
    Side,
    parts_of,
    working_type,
)
from rfkernels._kernels.attention.pair_loop import Factors
from rfkernels._kernels.attention.products import Operands, Runs, beyond_reach, series_sums
from rfkernels._kernels.attention.terms import Extent, Output, Summand
from rfkernels._kernels.base import FLOAT64
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.lookups import dot_products

_SERIES_NUMBERS = 2**21  # The coefficients of one side that are held at once.
_SERIES_TOKENS = 512  # On one side of a tile, and of a panel.
_SHORTEST_FOR_SERIES, _LONGEST_FOR_SERIES = 10, 2048  # Keys. Their cosines are held whole.
# In multiply-adds of the loop over pairs, as measured:
_COST_OF_PRODUCTS = 1.5  # One of a matrix product.
_COST_OF_ARRANGING = 100  # A coefficient.
_COST_OF_PICKING = 3  # One in a pair of queries that is picked out from the others.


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
        cosines = np.abs(dot_products(few, few))[np.triu_indices(len(few), 1)]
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
