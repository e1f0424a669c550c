"""Prepare the (query, key) pairs of sequences, and hand them to the loops a panel at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rfkernels._checks import FloatArray, IntArray
from rfkernels._kernels.scales import relative_weights
from rfkernels._kernels.tokens import Settings, SplitTokens
from rfkernels._loops.norms import normalise
from rfkernels._loops.pairs import PairLoop, Pairs
from rfkernels._loops.products import Array
from rfkernels._sequences import Selection, offsets_of, select_rows
from rfkernels._threads import checkpoint

# One call of a loop covers about this many pairs a side: enough to hide the cost of Python, and
# few enough to bound the workspace and the wait for Ctrl-C.
_PANEL_PAIRS = 2048
_PANEL_NUMBERS = 2**20


class Scores(NamedTuple):
    """The normal law of each pair's score q @ W @ k, with standard deviation sigma."""

    log_sigmas: FloatArray
    shifts: FloatArray  # The mean, in units of sigma.


class Terms(NamedTuple):
    """What a kernel makes of each pair's score."""

    log_weights: FloatArray
    table: FloatArray  # (pairs, any)
    reach: FloatArray | float = 1.0  # A term is at most the product of two pairs' reaches.


Weigh = Callable[[Scores], Terms]


def make_pairs(
    runs: SplitTokens,
    owners: IntArray,
    counts: IntArray,
    settings: Settings,
    weigh: Weigh,
    dtype: Any,
) -> tuple[Pairs, FloatArray]:
    """Prepare runs of keys with one query each, and bound each run's share of its sequence's size.

    Run g belongs to sequence ``owners[g]``, which has ``counts[g]`` pairs in all. The tokens of
    `runs` are overwritten.
    """
    queries, keys, bounds = runs.queries, runs.keys, runs.key_offsets
    lengths = bounds[1:] - bounds[:-1]
    # A zero token has a log norm of -inf, which is right; the caller reports overflow.
    with np.errstate(all="ignore"):
        log_key_norms = np.log(normalise(keys))
        log_queries = np.log(normalise(queries)) + np.log(settings.weight_variance) / 2
        if settings.mean is None:
            shifts = np.zeros(len(keys))
        else:
            turned = queries @ settings.mean / np.sqrt(settings.weight_variance)
            shifts = np.einsum("ij,ij->i", np.repeat(turned, lengths, axis=0), keys)
        terms = weigh(Scores(np.repeat(log_queries, lengths) + log_key_norms, shifts))
        weights, log_peaks = relative_weights(terms.log_weights + log_key_norms, bounds)
        roots = np.exp(log_peaks / 2) / np.sqrt(counts)
        reaches = np.add.reduceat(weights * terms.reach, bounds[:-1])
        weights[weights < np.sqrt(np.finfo(dtype).tiny)] = 0  # Their products would be denormal.
        queries, keys, weights, table = (
            array.astype(dtype, copy=False) for array in (queries, keys, weights, terms.table)
        )
        sizes = reaches * roots**2
        if np.ndim(terms.reach):  # The loop's own sums come before the roots, and must fit too.
            sizes = np.maximum(sizes, 16 * np.maximum.reduceat(terms.reach, bounds[:-1]))
    return Pairs(queries, bounds, owners, roots, keys, weights, table), sizes


@dataclass(frozen=True)
class OneQuery:
    """Sequences with one query each. Their pairs are prepared once, and panels are views."""

    pairs: Pairs

    @property
    def loads(self) -> FloatArray:
        # Short sequences count as longer ones, so that a tile's entries stay in cache.
        return np.maximum(np.diff(self.pairs.bounds), 8) / _PANEL_PAIRS

    @property
    def shape(self) -> tuple[int, int]:
        """The number of pairs, and of coordinates."""
        return len(self.pairs.keys), self.pairs.keys.shape[1]

    def __len__(self) -> int:
        return len(self.pairs.queries)

    def __getitem__(self, selection: Selection) -> OneQuery:
        rows, bounds = select_rows(self.pairs.bounds, selection)
        return OneQuery(self._part(selection, rows, bounds, np.arange(len(bounds) - 1)))

    def panel(self, start: int, stop: int) -> Pairs:
        if stop - start == len(self.pairs.keys):
            return self.pairs
        runs, bounds = clip_runs(self.pairs.bounds, start, stop)
        return self._part(runs, slice(start, stop), bounds, self.pairs.owners[runs])

    def _part(self, runs: Selection, rows: Selection, bounds: IntArray, owners: IntArray) -> Pairs:
        whole = self.pairs
        queries, roots = (np.ascontiguousarray(a[runs]) for a in (whole.queries, whole.roots))
        return Pairs(
            queries, bounds, owners, roots, whole.keys[rows], whole.weights[rows], whole.table[rows]
        )


@dataclass(frozen=True)
class EveryQuery:
    """Sequences whose tokens are all queries. Pairs are too many to keep, so are made on demand."""

    tokens: FloatArray
    offsets: IntArray
    settings: Settings
    weigh: Weigh
    dtype: np.dtype[Any]

    @property
    def loads(self) -> FloatArray:
        return np.square(np.diff(self.offsets)) / _PANEL_PAIRS

    @property
    def shape(self) -> tuple[int, int]:
        """The number of pairs, and of coordinates."""
        return int(np.sum(np.diff(self.offsets) ** 2)), self.tokens.shape[1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, selection: Selection) -> EveryQuery:
        rows, offsets = select_rows(self.offsets, selection)
        return replace(self, tokens=self.tokens[rows], offsets=offsets)

    def panel(self, start: int, stop: int) -> Pairs:
        return self._make(offsets_of(np.diff(self.offsets) ** 2), start, stop)[0]

    def sizes(self) -> FloatArray:
        sizes, pair_offsets = np.zeros(len(self)), offsets_of(np.diff(self.offsets) ** 2)
        for start, stop in _panels(self.shape, 16 * _PANEL_PAIRS):
            pairs, shares = self._make(pair_offsets, start, stop)
            np.add.at(sizes, pairs.owners, np.minimum(shares, 1e200))
        return sizes

    def _make(self, pair_offsets: IntArray, start: int, stop: int) -> tuple[Pairs, FloatArray]:
        places = np.arange(start, stop)
        owners = pair_offsets.searchsorted(places, side="right") - 1
        firsts = self.offsets[owners]
        lengths = self.offsets[owners + 1] - firsts
        queries, keys = firsts + np.array(np.divmod(places - pair_offsets[owners], lengths))
        heads = np.flatnonzero(np.diff(queries, prepend=-1))
        runs = SplitTokens(
            self.tokens[queries[heads]],
            np.arange(len(heads) + 1),
            self.tokens[keys],
            np.append(heads, len(keys)),
        )
        return make_pairs(
            runs, owners[heads], lengths[heads] ** 2, self.settings, self.weigh, self.dtype
        )


def sum_pairs(
    loop: PairLoop,
    x: OneQuery | EveryQuery,
    y: OneQuery | EveryQuery,
    expand: Callable[[Array], Array] | None = None,
    expanded_width: int = 0,
) -> FloatArray:
    """Run `loop` over all pairs of x and y. `expand` widens the tables, a panel at a time."""

    def panels(source: OneQuery | EveryQuery, most: int) -> Iterator[Pairs]:
        count, depth = source.shape
        for start, stop in _panels((count, depth + expanded_width), most):
            pairs = source.panel(start, stop)
            yield pairs if expand is None else pairs._replace(table=expand(pairs.table))

    out = np.zeros((len(x), len(y)))
    for columns in panels(y, _PANEL_PAIRS):
        for rows in panels(x, _PANEL_PAIRS**2 // len(columns.keys)):
            checkpoint()
            loop(rows, columns, out)
    return out


def clip_runs(bounds: IntArray, start: int, stop: int) -> tuple[slice, IntArray]:
    """Find the runs that meet the items start:stop, and their bounds within those items."""
    first, end = bounds.searchsorted(start, side="right") - 1, bounds.searchsorted(stop)
    clipped = bounds[first : end + 1] - start
    clipped[0], clipped[-1] = 0, stop - start
    return slice(first, end), clipped


def _panels(shape: tuple[int, int], most: int) -> Iterator[tuple[int, int]]:
    count, width = shape
    size = max(min(most, _PANEL_NUMBERS // width), 32)
    return ((start, min(start + size, count)) for start in range(0, count, size))
