"""Split sequences into the queries and keys that an attention head sees."""

from typing import NamedTuple

import numpy as np

from rfkernels._checks import FloatArray, IntArray
from rfkernels._sequences import Sequences


class Settings(NamedTuple):
    """An attention kernel's parameters, validated for tokens of one dimension."""

    weight_variance: float
    offset: float
    query: str
    mean: FloatArray | None  # W0, of shape (d + 1, d + 1); None when it is zero.


class SplitTokens(NamedTuple):
    """Packed queries and keys, each with the offset as its last coordinate.

    Every query of a sequence meets every key of that sequence.
    """

    queries: FloatArray
    query_offsets: IntArray
    keys: FloatArray
    key_offsets: IntArray


def split_tokens(sequences: Sequences, settings: Settings, name: str = "X") -> SplitTokens:
    offsets, starts = sequences.offsets.copy(), sequences.offsets[:-1]
    tokens = np.empty((len(sequences.tokens), sequences.tokens.shape[1] + 1))
    tokens[:, :-1], tokens[:, -1] = sequences.tokens, settings.offset
    if settings.query == "all":
        return SplitTokens(tokens, offsets, tokens, offsets)

    one_each = np.arange(len(sequences) + 1)
    if settings.query == "mean":
        with np.errstate(over="ignore", invalid="ignore"):  # The kernel reports overflow.
            queries = np.add.reduceat(tokens, starts) / sequences.lengths[:, np.newaxis]
        queries[:, -1] = settings.offset
        return SplitTokens(queries, one_each, tokens, offsets)

    if (lonely := np.flatnonzero(sequences.lengths == 1)).size:
        raise ValueError(
            f"Sequence {lonely[0]} of {name} has one token, so with query='first' it has no keys. "
            "Add a token, or use query='mean' or query='all'."
        )
    is_key = np.ones(len(tokens), dtype=bool)
    is_key[starts] = False
    return SplitTokens(tokens[starts], one_each, tokens[is_key], offsets - one_each)
