"""The directions and sizes of queries and keys. No weights or activation enter here."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, FloatType, IntArray, RealArray
from rfkernels._base.parts import Selection, offsets_of
from rfkernels._kernels.attention.tokens import QueriesAndKeys
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import normalise


class Pairs(NamedTuple):
    """(query, key) pairs of unit or zero tokens, as the loops take them."""

    queries: RealArray  # (queries, d + 1)
    bounds: IntArray  # (queries + 1,): query q is in the pairs bounds[q]:bounds[q + 1].
    owners: IntArray  # (queries,): the sample that each belongs to.
    keys: RealArray  # (pairs, d + 1)

    def astype(self, dtype: FloatType) -> Self:
        queries, keys = self.queries.astype(dtype, copy=False), self.keys.astype(dtype, copy=False)
        return self._replace(queries=queries, keys=keys)


class PairSizes(NamedTuple):
    """The norms and multiplicities of the tokens in `Pairs`."""

    log_query_norms: FloatArray  # (queries,)
    log_key_norms: FloatArray  # (pairs,)
    log_values: FloatArray  # (pairs,): of the key's norm, times how often it occurs.
    counts: IntArray  # (queries,): the number of its keys, times that of its sample's queries.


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
    """The distinct pairs of sequences with one query each. `tokens` are overwritten."""
    queries = Directions.of(tokens.queries, tokens.query_offsets)
    distinct, offsets = tokens.keys, tokens.key_offsets
    if not (repeats := count_repeats(distinct, offsets)).all():
        firsts = np.flatnonzero(repeats)
        distinct, offsets, repeats = distinct[firsts], firsts.searchsorted(offsets), repeats[firsts]
    keys = Directions.of(distinct, offsets)
    pairs = Pairs(queries.units, keys.offsets, queries.offsets[:-1], keys.units)
    log_values = keys.log_norms + np.log(repeats)
    return pairs, PairSizes(
        queries.log_norms, keys.log_norms, log_values, np.diff(tokens.key_offsets)
    )


class AllPairs:
    """The pairs of sequences that have several queries each."""

    def __init__(
        self, tokens: QueriesAndKeys, log_query_norms: FloatArray, log_key_norms: FloatArray
    ) -> None:
        self.tokens, self._log_norms = tokens, (log_query_norms, log_key_norms)
        self.starts, stops = tokens.spans().T
        n_queries, n_keys = np.diff(tokens.query_offsets), stops - self.starts
        self._owners = np.repeat(np.arange(len(n_queries)), n_queries)
        self._counts = n_queries[self._owners] * n_keys
        self.bounds = offsets_of(n_keys)  # As in `Pairs`.

    @classmethod
    def of(cls, tokens: QueriesAndKeys) -> Self:
        """Take over `tokens`, which are overwritten."""
        keys = queries = Directions.of(tokens.keys, tokens.key_offsets)
        if tokens.queries is not tokens.keys:
            queries = Directions.of(tokens.queries, tokens.query_offsets)
        return cls(tokens, queries.log_norms, keys.log_norms)

    def select(self, selection: Selection) -> Self:
        queries, keys = self._log_norms
        norms = self.tokens._replace(queries=queries, keys=keys).select(selection)
        return type(self)(self.tokens.select(selection), norms.queries, norms.keys)

    def between(self, start: int, stop: int) -> tuple[Pairs, PairSizes]:
        queries, bounds = clip_bounds(self.bounds, start, stop)
        # A query's first pair has the first key that it sees, and so on.
        pair_to_key = self.starts[queries] - self.bounds[queries]
        keys = np.arange(start, stop) + np.repeat(pair_to_key, np.diff(bounds))
        # Copied, because the loops would be compiled anew for a read-only view.
        own = self.tokens.queries[queries].copy()
        pairs = Pairs(own, bounds, self._owners[queries].copy(), self.tokens.keys[keys])
        log_queries, log_keys = self._log_norms[0][queries], self._log_norms[1][keys]
        return pairs, PairSizes(log_queries, log_keys, log_keys, self._counts[queries])


def relative_weights(log_weights: FloatArray, bounds: IntArray) -> tuple[FloatArray, FloatArray]:
    """Split weights into their share of the largest in their group, and the log of that one."""
    log_peaks = np.maximum.reduceat(log_weights, bounds[:-1])
    divisors = np.where(log_peaks == -np.inf, 0.0, log_peaks)
    weights = np.exp(log_weights - np.repeat(divisors, bounds[1:] - bounds[:-1]))
    return weights, log_peaks


def clip_bounds(bounds: IntArray, start: int, stop: int) -> tuple[slice, IntArray]:
    """Find the queries of the pairs start:stop, and their bounds within those pairs."""
    first, end = bounds.searchsorted(start, side="right") - 1, bounds.searchsorted(stop)
    clipped = bounds[first : end + 1] - start
    clipped[0], clipped[-1] = 0, stop - start
    return slice(first, end), clipped


_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Spreads every bit of a number over the upper ones.
_HALF = np.uint64(32)


def count_repeats(keys: FloatArray, offsets: IntArray) -> IntArray:
    """How often each key stands in its sequence, bit for bit. All but its first place get 0."""
    bits = keys.view(np.uint64)
    if np.diff(np.sort(bits[:, :1], axis=None)).all():  # Continuous data need no compiled code.
        return np.ones(len(keys), np.int64)
    counts = np.zeros(len(keys), np.int64)
    _count_repeats(bits, offsets, np.full(2 * np.diff(offsets).max(), -1), counts)
    return counts


@jit
def _count_repeats(
    bits: NDArray[np.uint64], offsets: IntArray, firsts: IntArray, counts: IntArray
) -> None:
    """Count in the hash table `firsts`, at most half full. Earlier sequences' keys are gaps."""
    for i in range(len(offsets) - 1):
        for key in range(offsets[i], offsets[i + 1]):
            slot = _hash(bits[key]) * len(firsts) >> 31
            while firsts[slot] >= offsets[i] and not _equal(bits, key, firsts[slot]):
                slot = (slot + 1) % len(firsts)
            if firsts[slot] < offsets[i]:
                firsts[slot] = key
            counts[firsts[slot]] += 1


@inlined
def _hash(bits: NDArray[np.uint64]) -> np.int64:
    """A number below 2**31."""
    # Everything wraps on purpose. Uncompiled, the operators would warn of it; ufuncs do not.
    total, factor = np.uint64(0), _GOLDEN
    for k in range(len(bits)):
        total = np.add(total, np.multiply(bits[k] ^ (bits[k] >> _HALF), factor))
        factor = np.add(factor, np.add(_GOLDEN, _GOLDEN))
    return np.int64(np.multiply(total ^ (total >> _HALF), _GOLDEN) >> _HALF) >> 1


@inlined
def _equal(bits: NDArray[np.uint64], a: int, b: int) -> bool:
    differences = np.uint64(0)
    for k in range(bits.shape[1]):
        differences |= bits[a, k] ^ bits[b, k]
    return not differences
