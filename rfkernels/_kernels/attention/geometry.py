"""The directions and sizes of queries and keys. No weights or activation enter here."""

from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, IntArray, RealArray
from rfkernels._base.parts import Selection, offsets_of, select_rows
from rfkernels._kernels.attention.tokens import QueriesAndKeys
from rfkernels._simd.norms import normalise


class Pairs(NamedTuple):
    """(query, key) pairs of unit or zero tokens, as the loops take them."""

    queries: RealArray  # (queries, d + 1)
    bounds: IntArray  # (queries + 1,): query q is in the pairs bounds[q]:bounds[q + 1].
    owners: IntArray  # (queries,): the sequence that each belongs to.
    keys: RealArray  # (pairs, d + 1)

    def astype(self, dtype: FloatType) -> Self:
        queries, keys = self.queries.astype(dtype, copy=False), self.keys.astype(dtype, copy=False)
        return self._replace(queries=queries, keys=keys)


class PairSizes(NamedTuple):
    """What `Pairs` leaves out."""

    log_query_norms: FloatArray  # (queries,)
    log_key_norms: FloatArray  # (pairs,)
    counts: IntArray  # (queries,): the number of pairs in the whole of each one's sequence.


class Directions(NamedTuple):
    """Packed tokens as unit vectors and log norms. A zero token stays zero, with -inf."""

    units: FloatArray
    log_norms: FloatArray
    offsets: IntArray

    @classmethod
    def of(cls, tokens: FloatArray, offsets: IntArray) -> Self:
        """Take over `tokens`, which are overwritten."""
        with np.errstate(all="ignore"):  # The kernel reports overflow.
            return cls(tokens, np.log(normalise(tokens)), offsets)


def one_query_pairs(tokens: QueriesAndKeys) -> tuple[Pairs, PairSizes]:
    """All the pairs of sequences with one query each. `tokens` are overwritten."""
    queries = Directions.of(tokens.queries, tokens.query_offsets)
    keys = Directions.of(tokens.keys, tokens.key_offsets)
    pairs = Pairs(queries.units, keys.offsets, queries.offsets[:-1], keys.units)
    return pairs, PairSizes(queries.log_norms, keys.log_norms, keys.offsets[1:] - keys.offsets[:-1])


class AllPairs:
    """The pairs of sequences in which every token is both a query and a key."""

    def __init__(self, tokens: Directions) -> None:
        lengths = np.diff(tokens.offsets)
        self.tokens, self._owners = tokens, np.repeat(np.arange(len(lengths)), lengths)
        self.bounds = offsets_of(lengths[self._owners])  # As in `Pairs`.

    def select(self, selection: Selection) -> Self:
        rows, offsets = select_rows(self.tokens.offsets, selection)
        return type(self)(Directions(self.tokens.units[rows], self.tokens.log_norms[rows], offsets))

    def between(self, start: int, stop: int) -> tuple[Pairs, PairSizes]:
        units, log_norms, offsets = self.tokens
        queries, bounds = clip_bounds(self.bounds, start, stop)
        owners = self._owners[queries]
        # A query's first pair has its sequence's first token as the key, and so on.
        pair_to_key = offsets[owners] - self.bounds[queries]
        keys = np.arange(start, stop) + np.repeat(pair_to_key, np.diff(bounds))
        counts = (offsets[owners + 1] - offsets[owners]) ** 2
        # Copied, because the loops would be compiled anew for a read-only view.
        pairs = Pairs(units[queries].copy(), bounds, owners.copy(), units[keys])
        return pairs, PairSizes(log_norms[queries], log_norms[keys], counts)


def clip_bounds(bounds: IntArray, start: int, stop: int) -> tuple[slice, IntArray]:
    """Find the queries of the pairs start:stop, and their bounds within those pairs."""
    first, end = bounds.searchsorted(start, side="right") - 1, bounds.searchsorted(stop)
    clipped = bounds[first : end + 1] - start
    clipped[0], clipped[-1] = 0, stop - start
    return slice(first, end), clipped
