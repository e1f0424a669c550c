"""What the kinds of batch have in common: packed sequences, and the part that each token plays."""

from typing import NamedTuple, TypeAlias

import numpy as np

from rfkernels._base.checks import IntArray
from rfkernels._base.columns import Columns
from rfkernels._base.cross import CrossSequences, crossed
from rfkernels._base.parts import owners_of, positions_of, select_contexts
from rfkernels._base.per_token import PerToken, tokens_at
from rfkernels._base.sequences import Sequences, as_sequences, with_columns

Samples: TypeAlias = Sequences | CrossSequences | PerToken


class Contexts(NamedTuple):
    """Any kind of batch, taken apart."""

    sequences: Sequences
    places: IntArray | None = None  # If the samples are single tokens, their rows.
    n_queries: IntArray | None = None  # If queries are separate, how many lead each sequence.

    def samples(self) -> Samples:
        if self.places is not None:
            return tokens_at(self.sequences, self.places, self.n_queries)
        return self.sequences if self.n_queries is None else crossed(self.sequences, self.n_queries)

    def owners(self) -> IntArray:
        """The sequence of each sample."""
        if self.places is None:
            return np.arange(len(self.sequences))
        return owners_of(self.sequences.offsets, self.places)

    def positions(self) -> IntArray:
        """Each token's place in its sequence. Separate queries have no order, and are all at 0."""
        positions = positions_of(self.sequences.offsets)
        if self.n_queries is None:
            return positions
        return np.maximum(positions - np.repeat(self.n_queries, self.sequences.lengths), 0)

    def keys(self) -> Sequences:
        """The sequences without their separate queries."""
        if self.n_queries is None:
            return self.sequences
        return crossed(self.sequences, self.n_queries).keys


def as_samples(X: object, name: str = "X", *, rows_are_sequences: bool = False) -> Samples:
    if isinstance(X, PerToken | CrossSequences):
        return X
    return as_sequences(X, name, rows_are_sequences=rows_are_sequences)


def as_given(samples: Samples) -> Contexts:
    """The parts of a batch, among whose sequences some may hold no sample."""
    if isinstance(samples, Sequences):
        return Contexts(samples)
    places = samples._places if isinstance(samples, PerToken) else None
    return Contexts(samples._sequences, places, samples._n_queries)


def unpacked(samples: Samples) -> Contexts:
    """The parts of a batch, with only the sequences that its samples need."""
    sequences, places, n_queries = given = as_given(samples)
    if places is None:
        return given
    kept, places = select_contexts(sequences.offsets, places)
    sequences = sequences if len(kept) == len(sequences) else sequences[kept]
    return Contexts(sequences, places, None if n_queries is None else n_queries[kept])


def sequences_of(samples: Samples) -> Sequences:
    return as_given(samples).sequences


def is_cross(samples: Samples) -> bool:
    """Whether its queries are separate from its keys."""
    return as_given(samples).n_queries is not None


def kind_of(samples: Samples) -> str:
    if isinstance(samples, PerToken):
        return "single queries of CrossSequences" if is_cross(samples) else "single tokens"
    return "CrossSequences" if is_cross(samples) else "whole sequences"


def with_sequences(samples: Samples, sequences: Sequences) -> Samples:
    """The same samples of other sequences, which have the same lengths."""
    return as_given(samples)._replace(sequences=sequences).samples()


def in_column_order(samples: Samples, wanted: Columns, name: str, other: str) -> Samples:
    return with_sequences(samples, with_columns(sequences_of(samples), wanted, name, other))
