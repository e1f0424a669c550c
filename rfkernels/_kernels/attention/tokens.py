"""Split sequences into the queries and keys that an attention head sees."""

from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import Selection, select_rows
from rfkernels._base.sequences import Sequences

QUERY_MODES = ("first", "last", "mean", "all")


class QueriesAndKeys(NamedTuple):
    """Packed tokens, each with the offset as its last coordinate.

    Every query of a sequence meets every key of that sequence. In self-attention, `split_tokens`
    gives one array as both.
    """

    queries: FloatArray
    query_offsets: IntArray
    keys: FloatArray
    key_offsets: IntArray

    def select(self, selection: Selection) -> Self:
        queries, query_offsets = select_rows(self.query_offsets, selection)
        keys, key_offsets = select_rows(self.key_offsets, selection)
        return type(self)(self.queries[queries], query_offsets, self.keys[keys], key_offsets)


def split_tokens(sequences: Sequences, query: str, offset: float, name: str) -> QueriesAndKeys:
    offsets, starts = sequences.offsets.copy(), sequences.offsets[:-1]
    tokens = np.empty((len(sequences.tokens), sequences.tokens.shape[1] + 1))
    tokens[:, :-1], tokens[:, -1] = sequences.tokens, offset
    if query == "all":
        return QueriesAndKeys(tokens, offsets, tokens, offsets)

    one_each = np.arange(len(sequences) + 1)
    if query == "mean":
        with np.errstate(over="ignore", invalid="ignore"):  # The kernel reports overflow.
            queries = np.add.reduceat(tokens, starts) / sequences.lengths[:, np.newaxis]
        queries[:, -1] = offset
        return QueriesAndKeys(queries, one_each, tokens, offsets)

    if (lonely := np.flatnonzero(sequences.lengths == 1)).size:
        raise ValueError(
            f"Sequence {lonely[0]} of {name} has one token, so with {query=} it has no keys. "
            "Add a token, or use query='mean' or query='all'."
        )
    places = starts if query == "first" else offsets[1:] - 1
    is_key = np.ones(len(tokens), dtype=bool)
    is_key[places] = False
    return QueriesAndKeys(tokens[places], one_each, tokens[is_key], offsets - one_each)
