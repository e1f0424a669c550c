"""The batch of sequences whose tokens are all queries: by series if that pays, or by the loop."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, FloatType, IntArray
from rfkernels._base.parts import Selection, cut, offsets_of, positions_of, row_parts, select_rows
from rfkernels._kernels.attention.geometry import AllPairs, Pairs, QueriesAndKeys, relative_weights
from rfkernels._kernels.attention.pair_batches import (
    PANEL_PAIRS,
    PairBatch,
    Side,
    parts_of,
    working_type,
)
from rfkernels._kernels.attention.pair_loop import Cosines, Factors
from rfkernels._kernels.attention.products import Operands, Runs, plan_series, series_sums
from rfkernels._kernels.attention.terms import Extent, Output, Summand
from rfkernels._kernels.base import FLOAT64
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.lookups import dot_products

_SERIES_NUMBERS = 2**21  # The coefficients of one side that are held at once.
_TRUNCATION = {4: 2e-7, 8: 2e-14}  # What a series may leave out, by the size of a number.
_TINY = 1e-300  # Stands for the weight of a zero token.
_SERIES_TOKENS = 512  # On one side of a tile, and of a panel.
_SHORTEST_FOR_SERIES, _LONGEST_FOR_SERIES = 10, 2048  # Keys. Their cosines are held whole.
# In multiply-adds of the loop over pairs, as measured:
_COST_OF_PRODUCTS = 1.0  # One of a matrix product.
_COST_OF_ARRANGING = 100  # A coefficient.
_COST_OF_PICKING = 3  # One in a pair of queries that is picked out from the others.
_COST_OF_CALLING = 1e6  # The loop, for one query and those picked for it.
_WORTH_PLANNING = 1500  # For each cosine. A cheaper series gains less than its plan costs.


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
        gap = sums[0].summand.series_gap / np.diff(geometry.bounds).max(initial=1)
        near = cosines > 1 + 1e-9 - gap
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
        if other._runs.cost_against(self._runs).sum() < self._runs.cost_against(other._runs).sum():
            return other._by_panels(self).T
        return self._by_panels(other)

    @cached_property
    def _runs(self) -> Runs:
        return Runs.of(self.geometry, slice(None))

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
        runs = self._runs
        numbers = np.diff(self.geometry.bounds) * max(summand.expanded_width, 32)
        loads, firsts = np.maximum(numbers / _SERIES_NUMBERS, 1 / _SERIES_TOKENS), runs.queries[:-1]
        # A run's first query brings its keys, and the whole run if that fits in a panel.
        totals = np.add.reduceat(loads, firsts)
        brought = np.where(totals <= 1, totals, loads[firsts])
        loads *= (totals > 1).repeat(np.diff(runs.queries))
        loads[firsts] = np.maximum(brought, np.diff(runs.keys) / _LONGEST_FOR_SERIES)
        for queries in cut(loads, 1.0, len(loads)):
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
        x, y = self._tokens, other._tokens
        keys = dot_products(x.keys[self.runs.rows], y.keys[other.runs.rows])
        queries = dot_products(x.queries[self.queries], y.queries[other.queries])
        if (plan := self._plan(other, cosines := Cosines(queries, keys))) is None:
            self.batch.add_pairs(self._pairs, other.batch, other._pairs, out[np.newaxis])
            return
        lengths, hard = plan
        widest = max(len(self._pairs), len(other._pairs))
        parts = row_parts(lengths.max(), widest, _SERIES_NUMBERS // 2)
        operands = zip(self._operands(parts, False), other._operands(parts, True), strict=True)
        sums = series_sums(operands, lengths, queries, keys)
        sums[hard] = 0
        self._add_picked(other, hard, cosines, out)
        (x_pairs, x_factors), (y_pairs, y_factors) = self._side, other._side
        roots = np.outer(x_factors.roots, y_factors.roots)
        rows, columns = (np.flatnonzero(np.diff(p.owners, prepend=-1)) for p in (x_pairs, y_pairs))
        totals = np.add.reduceat(np.add.reduceat(sums * roots * roots, columns, axis=1), rows)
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
        table = self.summand.expand(factors.table)
        return pairs.without_tokens(FLOAT64), factors._replace(table=table)

    @cached_property
    def _keys(self) -> IntArray:
        """Each pair's key, as its place in the runs' rows."""
        return positions_of(self._side[0].bounds) + self.runs.keys[:-1].repeat(self.runs.pairs)

    @cached_property
    def _tails(self) -> tuple[FloatArray, FloatArray | float]:
        return self.summand.series_tails(self._side[1].table)

    @cached_property
    def _shares(self) -> tuple[FloatArray, FloatArray]:
        """Factors by query and by key that bound a pair's tail, as a share of its sample."""
        (_, bounds, owners, _), (roots, weights, _) = self._side
        samples, heights = owners - owners[0], weights * self._tails[1]
        scales = relative_weights(2 * np.log(roots + _TINY), offsets_of(np.bincount(samples)))[0]
        totals = np.bincount(samples, scales * np.add.reduceat(weights, bounds[:-1]))
        peaks = np.maximum.reduceat(heights, bounds[:-1]) + _TINY
        by_key = np.zeros(len(self.runs.rows))
        np.maximum.at(by_key, self._keys, heights / peaks.repeat(np.diff(bounds)))
        return scales * peaks / np.maximum(totals, 1)[samples], by_key

    def _plan(self, other: Self, cosines: Cosines) -> tuple[IntArray, BoolArray] | None:
        """The series' lengths and the pairs of queries beyond them, unless the loop is cheaper."""
        x, y, working = self.runs, other.runs, working_type(self.batch.sums, self.batch.dtype)
        loop = np.outer(x.pairs, y.pairs) * (self.summand.loop_cost + self._tokens.keys.shape[1])
        direct = loop.sum() * working.itemsize / 8
        products = x.cost_against(y) * _COST_OF_PRODUCTS
        arranging = _COST_OF_ARRANGING * (len(self._pairs) + len(other._pairs))
        if direct < 8 * (products.sum() + arranging):  # Before any table is made.
            return None
        own, theirs = self._tails[0], other._tails[0]
        tails = own[: len(theirs)] * theirs[: len(own)] / _TRUNCATION[working.itemsize]
        whole = _COST_OF_PICKING * loop
        enough = np.flatnonzero(tails[2:] <= 1)[:1] + 2  # The length that serves any rho.
        if (enough * products.sum() < _WORTH_PLANNING * sum(map(np.size, cosines))).any():
            lengths, hard = np.full(loop.shape, enough[0]), np.zeros(cosines.queries.shape, bool)
        else:
            pick = whole / np.outer(np.diff(x.queries), np.diff(y.queries)) + _COST_OF_CALLING
            costs = np.array([products + arranging / loop.size, pick, whole])
            shares = Cosines(*map(np.outer, self._shares, other._shares))
            lengths, hard = plan_series(x, y, cosines, shares, tails, costs)
        picking = whole.sum() * np.count_nonzero(hard) / hard.size
        calling = _COST_OF_CALLING * hard.any(axis=1).sum()
        cost = (products * lengths).sum() + arranging * lengths.max() + picking + calling
        return (lengths, hard) if cost < direct else None

    def _operands(self, parts: list[slice], in_lanes: bool) -> Iterator[Operands]:
        pairs, (_, weights, table) = self._side
        coefficients = self.summand.coefficients(table)
        for part in parts:
            terms = np.fromiter(coefficients, (float, (len(table),)), part.stop - part.start)
            yield Operands.of(self.runs, pairs.bounds, weights, terms, in_lanes)

    def _add_picked(self, other: Self, hard: BoolArray, cosines: Cosines, out: FloatArray) -> None:
        """Take the pairs of queries that are beyond the series through the loop."""
        for query in np.flatnonzero(hard.any(axis=1)).tolist():
            own_keys, rows = self._pick(own := slice(query, query + 1))
            picked, by_key = np.flatnonzero(hard[query]), cosines.keys[own_keys]
            for part in row_parts(len(picked), len(own_keys) * np.diff(other.runs.keys).max()):
                checkpoint()
                their_keys, columns = other._pick(picked[part])
                shared = cosines.queries[own].take(picked[part], 1), by_key.take(their_keys, 1)
                self.summand.loop(*rows, *columns, Cosines(*shared), out)

    def _pick(self, queries: Selection) -> tuple[IntArray, tuple[Pairs, Factors]]:
        """These queries' keys, and their side of a loop."""
        (units, all_bounds, owners, keys), (roots, weights, table) = self._side
        rows, bounds = select_rows(all_bounds, queries)
        pairs = Pairs(units[queries], bounds, owners[queries], keys[rows])
        return self._keys[rows], (pairs, Factors(roots[queries], weights[rows], table[rows]))
