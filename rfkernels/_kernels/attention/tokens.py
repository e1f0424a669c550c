"""Split sequences into the queries and keys that an attention head sees."""

from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.messages import compose, option, sample_name, token_rows
from rfkernels._base.parts import Selection, offsets_of, owners_of, select_contexts, select_rows
from rfkernels._base.samples import Samples, are_queries, unpacked
from rfkernels.exceptions import (
    InputError,
)

QUERY_MODES = ("first", "last", "mean", "all")


class QueriesAndKeys(NamedTuple):
    """Packed tokens, each with the offset as its last coordinate.

    A sample is the mean over its queries, which attend to the keys of their sequence. In pooled
    self-attention one array is both.
    """

    queries: FloatArray
    query_offsets: IntArray  # By sample.
    keys: FloatArray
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


def with_offset(tokens: FloatArray, offset: float) -> FloatArray:
    extended = np.empty((len(tokens), tokens.shape[1] + 1))
    extended[:, :-1], extended[:, -1] = tokens, offset
    return extended


def split_tokens(
    samples: Samples, query: str, causal: bool, offset: float, name: str
) -> QueriesAndKeys:
    sequences, places, n_queries = contexts = unpacked(samples)
    offsets, starts = sequences.offsets.copy(), sequences.offsets[:-1]
    tokens = with_offset(sequences.tokens, offset)
    if n_queries is not None:
        is_query, key_offsets = are_queries(sequences, n_queries), offsets - offsets_of(n_queries)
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
        with np.errstate(over="ignore", invalid="ignore"):  # The kernel reports overflow.
            queries = np.add.reduceat(tokens, starts) / sequences.lengths[:, np.newaxis]
        queries[:, -1] = offset
        return QueriesAndKeys(queries, one_each, tokens, offsets)

    if (lonely := np.flatnonzero(sequences.lengths == 1)).size:
        template = "{} has one token, so with {} it has no keys. Add a token, or use {} or {}."
        modes = (option("query", each) for each in (query, "mean", "all"))
        raise InputError(compose(template, sample_name(lonely[0], name, "Sequence"), *modes))
    places = starts if query == "first" else offsets[1:] - 1
    is_key = np.ones(len(tokens), dtype=bool)
    is_key[places] = False
    return QueriesAndKeys(tokens[places], one_each, tokens[is_key], offsets - one_each)
