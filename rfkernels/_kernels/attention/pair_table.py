"""One layer over a small vocabulary: counts of (query, key) pairs, times one table of their terms.

With a row of A for each sample and a column for each distinct pair, the kernel is ``A F A'^T``.
F is the same kernel between single pairs, so the cost does not depend on the sequences' length.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import scipy  # Its sparse arrays load on first use.

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.lookup import Vectors
from rfkernels._base.parts import Selection, row_parts
from rfkernels._gram.batch import Batch
from rfkernels._kernels.attention.activation import Activation
from rfkernels._kernels.attention.geometry import QueriesAndKeys
from rfkernels._kernels.attention.pair_batches import PairBatch
from rfkernels._kernels.attention.repeats import distinct
from rfkernels._kernels.attention.terms import WeightLaw
from rfkernels._kernels.base import Request
from rfkernels._simd.jit import jit

_MOST_PAIRS, _MOST_COMBINATIONS = 2**13, 2**16  # That occur, and of any query with any key.
_FEW_PAIRS = 1024  # Their table takes milliseconds, whatever else it saves.
_TILE_SIDE = 512
# In multiply-adds, as measured: a term of the table beyond its loop, and one of a sparse product.
_COST_OF_A_TERM, _COST_OF_SPARSE = 350, 10


@dataclass
class CountedPairs(Batch):
    """Samples as counts of their distinct pairs. It also meets batches that have no table."""

    labels: QueriesAndKeys  # With each token's row of `vocabulary` in its place.
    vocabulary: tuple[Vectors, Vectors]  # The distinct queries, and keys.
    columns: IntArray  # (queries, keys): the number in `pairs` of each that occurs.
    pairs: Batch  # Each is a sample.
    prepare: Callable[[QueriesAndKeys], Batch]  # Without a table.

    meets_any = True

    @property
    def loads(self) -> FloatArray:
        return np.full(len(self), 1 / _TILE_SIDE)

    def __len__(self) -> int:
        return len(self.labels.query_offsets) - 1

    def __getitem__(self, selection: Selection) -> Self:
        return replace(self, labels=self.labels.select(selection))

    def diagonal(self) -> FloatArray:
        parts = (self[part] for part in row_parts(len(self), 1, _TILE_SIDE))
        return np.concatenate([np.empty(0), *(part.block(part).diagonal() for part in parts)])

    def block(self, other: Batch) -> FloatArray:
        if not isinstance(other, CountedPairs | PairBatch):
            queries, keys = self.vocabulary
            own = self.labels._replace(keys=keys[self.labels.keys])
            is_both = self.labels.queries is self.labels.keys
            own = own._replace(queries=own.keys if is_both else queries[self.labels.queries])
            return self.prepare(own).block(other)
        (counts, pairs), theirs = self._counts(), None
        if isinstance(other, CountedPairs):
            theirs, other = (counts, pairs) if other is self else other._counts()
        out = 0.0
        for part in row_parts(len(pairs), len(other), 2**21):
            table = pairs[part].block(other)
            out = out + counts[:, part] @ (table if theirs is None else (theirs @ table.T).T)
        return np.asarray(out)

    def _counts(self) -> tuple[Any, Batch]:
        """The matrix A, and the pairs of its columns."""
        counts = _count(self.labels, self.labels.query_offsets, self.columns)
        used = np.flatnonzero(counts.any(axis=0))
        counts = counts if len(used) == counts.shape[1] else counts.take(used, axis=1)
        if len(used) > _FEW_PAIRS and _COST_OF_SPARSE * np.count_nonzero(counts) < counts.size:
            counts = scipy.sparse.csc_array(counts)
        return counts, self.pairs[used]


def count_pairs(
    activation: Activation, tokens: QueriesAndKeys, law: WeightLaw, request: Request
) -> CountedPairs | None:
    """The batch with a table, if tokens repeat enough for that to be the cheapest route."""
    query_firsts, queries = distinct(tokens.queries)
    if len(query_firsts) == len(queries) and not tokens.shares_keys:  # No two samples share a pair.
        return None
    is_both = tokens.queries is tokens.keys
    key_firsts, keys = (query_firsts, queries) if is_both else distinct(tokens.keys)
    shape = len(query_firsts), len(key_firsts)
    if shape[1] > min(len(keys) / 2, _MOST_PAIRS) or not 0 < math.prod(shape) <= _MOST_COMBINATIONS:
        return None
    labels, everything = tokens._replace(queries=queries, keys=keys), np.array([0, len(queries)])
    occurs = _count(labels, everything, np.arange(shape[0] * shape[1]).reshape(shape))[0] > 0
    if not _pays(labels, activation, len(key_firsts), int(occurs.sum())):
        return None

    vocabulary = tokens.queries[query_firsts], tokens.keys[key_firsts]
    (rows, columns), each = occurs.reshape(shape).nonzero(), np.arange(np.count_nonzero(occurs) + 1)
    alone = QueriesAndKeys(vocabulary[0][rows], each, vocabulary[1][columns], each)
    try:
        pairs = activation.prepare(alone, law, request)
    except ValueError:  # This names a pair. The other route names a sample, if it fails too.
        return None
    if pairs.log_scales is not None and pairs.log_scales.any():
        return None
    prepare = partial(activation.prepare, law=law, request=request._replace(rescalable=False))
    numbers = np.maximum(np.cumsum(occurs) - 1, 0).reshape(shape)
    shared = {name: getattr(pairs, name) for name in ("dtype", "advice", "warnings", "resolution")}
    return CountedPairs(labels, vocabulary, numbers, pairs, prepare, **shared)


def _pays(labels: QueriesAndKeys, activation: Activation, n_keys: int, n_pairs: int) -> bool:
    """Compare the costs of a tile by the two routes."""
    n = len(labels.query_offsets) - 1
    keys = float(np.diff(labels.spans()).mean())
    keys = keys if labels.shares_keys else min(keys, n_keys)  # A loop merges these repeats itself.
    pairs, side = keys * len(labels.queries) / n, min(n, _TILE_SIDE)
    if n_pairs > _MOST_PAIRS or n * pairs < 2 * n_pairs:
        return False
    if n_pairs <= _FEW_PAIRS and n < _TILE_SIDE // 8 and n * pairs > 4 * n_pairs:
        return True  # A small batch is likely to meet a large one, which has a table.
    table = n_pairs**2 * (activation.loop_cost + _COST_OF_A_TERM)
    products = side * (n_pairs + side) * min(n_pairs, _COST_OF_SPARSE * pairs)
    return table + products < side**2 * activation.entry_cost(labels, pairs)


def _count(labels: QueriesAndKeys, offsets: IntArray, columns: IntArray) -> FloatArray:
    """Each pair's weight in the mean over the queries offsets[i]:offsets[i + 1]."""
    out = np.zeros((len(offsets) - 1, columns.max() + 1))
    # Arrays that have crossed a process may be read-only, which Numba would compile anew for.
    arrays: Any = labels.queries, offsets, labels.keys, labels.spans(), columns, out
    _add_counts(*[np.require(each, None, ["C", "W"]) for each in arrays])
    return out


@jit
def _add_counts(
    queries: IntArray,
    offsets: IntArray,
    keys: IntArray,
    spans: IntArray,
    columns: IntArray,
    out: FloatArray,
) -> None:
    seen, start, stop = np.zeros(columns.shape[1]), -1, -1  # Counts of the keys start:stop.
    for sample in range(len(out)):
        for query in range(offsets[sample], offsets[sample + 1]):
            if spans[query, 0] != start or spans[query, 1] < stop:
                start = stop = spans[query, 0]
                for symbol in range(len(seen)):
                    seen[symbol] = 0.0
            for key in range(stop, spans[query, 1]):
                seen[keys[key]] += 1.0
            stop = spans[query, 1]
            share = 1 / ((stop - start) * (offsets[sample + 1] - offsets[sample]))
            for symbol in range(len(seen)):
                out[sample, np.uint64(columns[queries[query], symbol])] += share * seen[symbol]
