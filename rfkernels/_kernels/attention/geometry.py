"""The queries and keys of sequences, as directions and sizes. No weights or activation enter."""

from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, IntArray
from rfkernels._base.lookup import Lookup, Vectors, appended, is_one_hot, jointly_dense
from rfkernels._base.messages import compose, option, sample_name, token_rows
from rfkernels._base.parts import Selection, offsets_of, owners_of, select_contexts, select_rows
from rfkernels._base.samples import Samples, unpacked
from rfkernels._base.sequences import rows_of
from rfkernels._kernels.attention.repeats import count_repeats
from rfkernels._simd.lookups import normalise
from rfkernels.exceptions import InputError

QUERY_MODES = ("first", "last", "mean", "all")


class QueriesAndKeys(NamedTuple):
    """Packed tokens, each with the offset as its last coordinate.

    A sample is the mean over its queries, which attend to the keys of their sequence. In pooled
    self-attention one array is both.
    """

    queries: Vectors
    query_offsets: IntArray  # By sample.
    keys: Vectors
    key_offsets: IntArray  # By sequence.
    places: IntArray | None = None  # If the samples are tokens, the row of `keys` that each is.
    causal: bool = False
    cross: bool = False  # Queries are no keys. `places` are then any row among a sample's keys.

    @property
    def shares_keys(self) -> bool:
        """Whether a sequence may have several queries."""
        return self.has_several_queries or self.places is not None

    @property
    def has_several_queries(self) -> bool:
        """Whether a sample may have several queries."""
        return self.queries is self.keys or len(self.queries) >= len(self.query_offsets)

    def counted(self, name: str) -> str:
        """The batch's `name` for a message that numbers its samples as sequences."""
        return name if self.places is None else token_rows(name)

    def select(self, selection: Selection) -> Self:
        queries, query_offsets = select_rows(self.query_offsets, selection)
        places = None
        if self.places is not None:
            selection, places = select_contexts(self.key_offsets, self.places[selection])
        keys, key_offsets = select_rows(self.key_offsets, selection)
        own_keys = self.keys[keys]
        own_queries = own_keys if self.queries is self.keys else self.queries[queries]
        parts = own_queries, query_offsets, own_keys, key_offsets, places
        return type(self)(*parts, self.causal, self.cross)

    def spans(self) -> IntArray:
        """For each query, the start and the stop of the keys that it sees."""
        rows = np.arange(len(self.queries)) if self.places is None else self.places
        owners = owners_of(self.query_offsets if self.places is None else self.key_offsets, rows)
        stops = rows + 1 if self.causal else self.key_offsets[owners + 1]
        return np.column_stack([self.key_offsets[owners], stops])


def with_offset(tokens: Vectors, offset: float | None) -> Vectors:
    """A copy of the tokens with one more coordinate, or with None the tokens themselves."""
    return tokens if offset is None else appended(tokens, np.ones((1, 1)), weights=offset)


def split_tokens(
    samples: Samples, query: str, causal: bool, offset: float | None, name: str
) -> QueriesAndKeys:
    sequences, places, n_queries = contexts = unpacked(samples)
    offsets = sequences.offsets.copy()
    tokens = with_offset(rows_of(sequences), offset)
    if n_queries is not None:
        is_query, key_offsets = contexts.are_queries(), offsets - offsets_of(n_queries)
        if places is None:
            queries, query_offsets = tokens[is_query], offsets_of(n_queries)
        else:
            queries, query_offsets = tokens[places], np.arange(len(places) + 1)
            places = key_offsets[contexts.owners()]
        keys = tokens[~is_query]
        return QueriesAndKeys(queries, query_offsets, keys, key_offsets, places, cross=True)
    if places is not None:
        one_each = np.arange(len(places) + 1)
        return QueriesAndKeys(tokens[places], one_each, tokens, offsets, places, causal)
    if query == "all":
        return QueriesAndKeys(tokens, offsets, tokens, offsets, None, causal)

    one_each = np.arange(len(sequences) + 1)
    if query == "mean":
        queries = with_offset(_means(rows_of(sequences), offsets), offset)
        return QueriesAndKeys(queries, one_each, tokens, offsets)

    if (lonely := np.flatnonzero(sequences.lengths == 1)).size:
        template = "{} has one token, so with {} it has no keys. Add a token, or use {} or {}."
        is_dense = isinstance(tokens, np.ndarray)
        if is_dense and len(lonely) == len(sequences) and sequences.shape[2] > 1:
            template += (
                " If each is a series of numbers, in shape (n, 1, T), swap the last two axes."
            )
        modes = (option("query", each) for each in (query, "mean", "all"))
        raise InputError(compose(template, sample_name(lonely[0], name, "Sequence"), *modes))
    places = offsets[:-1] if query == "first" else offsets[1:] - 1
    is_key = np.ones(len(tokens), dtype=bool)
    is_key[places] = False
    return QueriesAndKeys(tokens[places], one_each, tokens[is_key], offsets - one_each)


def _means(tokens: Vectors, offsets: IntArray) -> Vectors:
    if isinstance(tokens, Lookup):
        return tokens.means(offsets)
    with np.errstate(over="ignore", invalid="ignore"):  # The kernel reports overflow.
        return np.add.reduceat(tokens, offsets[:-1]) / np.diff(offsets)[:, np.newaxis]


class Pairs(NamedTuple):
    """(query, key) pairs of unit or zero tokens, as the loops take them."""

    queries: Vectors  # (queries, d + 1)
    bounds: IntArray  # (queries + 1,): query q is in the pairs bounds[q]:bounds[q + 1].
    owners: IntArray  # (queries,): the sample that each belongs to.
    keys: Vectors  # (pairs, d + 1)

    def astype(self, dtype: FloatType) -> Self:
        queries, keys = self.queries.astype(dtype, copy=False), self.keys.astype(dtype, copy=False)
        return self._replace(queries=queries, keys=keys)

    def without_tokens(self, dtype: FloatType) -> Self:
        """For a loop that is given its cosines."""
        queries, keys = (np.empty((len(each), 0), dtype) for each in (self.queries, self.keys))
        return self._replace(queries=queries, keys=keys)

    @property
    def is_looked_up(self) -> bool:
        return isinstance(self.keys, Lookup)


class PairSizes(NamedTuple):
    """The norms and multiplicities of the tokens in `Pairs`."""

    log_query_norms: FloatArray  # (queries,)
    log_key_norms: FloatArray  # (pairs,)
    log_values: FloatArray  # (pairs,): of the key's norm, times how often it occurs.
    counts: IntArray  # (queries,): the number of its keys, times that of its sample's queries.


def _log_normalise(tokens: Vectors) -> FloatArray:
    """Scale `tokens` to unit length, and return their log norms. A zero token gets -inf."""
    with np.errstate(all="ignore"):  # The kernel reports overflow.
        return np.log(normalise(tokens))


def one_query_pairs(tokens: QueriesAndKeys) -> tuple[Pairs, PairSizes]:
    """The distinct pairs of sequences with one query each. `tokens` are overwritten."""
    keys, bounds = tokens.keys, tokens.key_offsets
    if not (repeats := count_repeats(keys, bounds)).all():
        firsts = np.flatnonzero(repeats)
        keys, bounds, repeats = keys[firsts], firsts.searchsorted(bounds), repeats[firsts]
    queries = tokens.queries if is_one_hot(keys) else jointly_dense(tokens.queries)[0]  # Few.
    log_queries, log_keys = _log_normalise(queries), _log_normalise(keys)
    log_values = log_keys + np.log(repeats)
    sizes = PairSizes(log_queries, log_keys, log_values, np.diff(tokens.key_offsets))
    return Pairs(queries, bounds, tokens.query_offsets[:-1], keys), sizes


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
        log_keys = _log_normalise(tokens.keys)
        log_queries = log_keys if tokens.queries is tokens.keys else _log_normalise(tokens.queries)
        return cls(tokens, log_queries, log_keys)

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
