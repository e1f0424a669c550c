"""The other kinds of batch, `CrossSequences` and `PerToken`, and what all kinds share."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple, NoReturn, TypeAlias, cast

import numpy as np

from rfkernels._base.checks import BoolArray, IntArray, unwrap_batch
from rfkernels._base.columns import Columns
from rfkernels._base.lookup import Vectors
from rfkernels._base.parts import (
    Selection,
    along_samples,
    offsets_of,
    owners_of,
    positions_of,
    select_contexts,
)
from rfkernels._base.queries import join_queries
from rfkernels._base.sequences import (
    Sequences,
    as_sequences,
    ids_of,
    pack,
    rows_of,
    with_columns,
    with_ids,
    with_rows,
    wrap_packed,
)
from rfkernels._base.symbols import is_text
from rfkernels._base.tokens import Spelling, Tokens, read_tokens
from rfkernels.exceptions import InputError, PerformanceWarning

_MOST_PIECES = 3  # Into which an average sequence's rows may fall. Work grows with their square.


class CrossSequences:
    """Samples in which some queries attend to a separate set of keys. It goes wherever X does.

    A sample is the mean over its queries; `PerToken` makes each query a sample of its own. It needs
    a one-layer attention kernel with the default `query`, or a `SetKernel`, which sees only keys.

    Parameters
    ----------
    queries : array of shape (n, d) or (n, m, d), list of (d,) or (m_i, d) arrays, or Sequences
        One query for each sample, or several. They are copied.
    keys : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
        What each sample's queries attend to. They are copied. If both are data frames, their
        columns are matched by name. If both have ids, the queries are put in the keys' order.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
    >>> cross = rk.CrossSequences(X[:, 0], X[:, 1:])
    >>> np.allclose(rk.AttentionKernel()(cross), rk.AttentionKernel()(X))
    True
    """

    _sequences: Sequences  # Each sample's queries, and then its keys.
    _places = None
    _n_queries: IntArray

    def __init__(self, queries: object, keys: object) -> None:
        self._sequences, self._n_queries = join_queries(queries, _packed_sequences(keys, "keys"))

    @property
    def queries(self) -> Sequences:
        """A copy of each sample's queries, as n `Sequences`."""
        return self._part(as_given(self).are_queries(), self._n_queries)

    @property
    def keys(self) -> Sequences:
        """A copy of each sample's keys, as n `Sequences`."""
        return self._part(~as_given(self).are_queries(), self._n_keys)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape that the keys would have if padded: (n, most keys, d)."""
        return len(self), int(self._n_keys.max(initial=0)), self._sequences.shape[2]

    def __len__(self) -> int:
        return len(self._n_queries)

    def __getitem__(self, key: int | Selection | tuple[Any, ...]) -> CrossSequences:
        refusal = "CrossSequences are indexed by sample only; see .queries and .keys."
        key = along_samples(key, refusal)
        rows = [key] if isinstance(key, int) else key
        return crossed(self._sequences[rows], self._n_queries[rows])

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise InputError(
            "CrossSequences are no array, and only kernels, their models and the transformers of "
            "tokens take them. Pass their .queries or .keys."
        )

    def __repr__(self) -> str:
        counts = f"{self._n_queries.sum()} queries and {self._n_keys.sum()} keys in all"
        return f"<CrossSequences: n={len(self)}, d={self.shape[2]}, {counts}>"

    @property
    def _n_keys(self) -> IntArray:
        return self._sequences.lengths - self._n_queries

    def _part(self, rows: BoolArray, lengths: IntArray) -> Sequences:
        whole = self._sequences
        parts = rows_of(whole)[rows], offsets_of(lengths), whole._columns, whole._ids
        return wrap_packed(*parts, kind=type(whole))


def crossed(sequences: Sequences, n_queries: IntArray) -> CrossSequences:
    """The batch whose queries are the first tokens of `sequences`."""
    return cast(CrossSequences, Contexts(sequences, None, n_queries).samples())


class PerToken:
    """One sample for each token, for tagging and next-token tasks. It goes wherever X does.

    The rows run through the tokens in order. Indexing takes some rows, which keep their whole
    sequences as context. The kernel must have ``query="all"``, or be a `TransformerKernel`.
    Of `CrossSequences`, each query is a sample, and no keys are copied.

    Parameters
    ----------
    X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, Sequences or CrossSequences
        The sequences. Arrays are copied.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> tokens = rk.PerToken([np.eye(3), np.ones((2, 3))])
    >>> len(tokens), tokens.groups.tolist()
    (5, [0, 0, 0, 1, 1])
    >>> rk.AttentionKernel(query="all", causal=True)(tokens, tokens[3:]).shape
    (5, 2)
    """

    _sequences: Sequences
    _places: IntArray  # Each sample's row of the packed tokens.
    _n_queries: IntArray | None  # As in `CrossSequences`.

    def __init__(self, X: object) -> None:
        self._sequences, places, self._n_queries = given = _packed(X)
        self._places = np.flatnonzero(given.are_queries()) if places is None else places

    @property
    def groups(self) -> IntArray:
        """The number in X of each row's sequence, of shape (rows,), as `GroupKFold` takes it."""
        return owners_of(self._sequences.offsets, self._places)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and the dimension d of the tokens."""
        return len(self), self._sequences.shape[2]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, key: int | Selection | tuple[Any, ...]) -> PerToken:
        key = along_samples(key, "PerToken is indexed by rows only, as in tokens[mask.ravel()].")
        if isinstance(key, list | np.ndarray) and len(key) and np.ndim(key[0]):
            raise IndexError(
                "PerToken is indexed by a flat list or mask of rows. For one mask a sequence, "
                "write tokens[np.concatenate(masks)]."
            )
        places = np.array(self._places[key], ndmin=1)
        return cast(PerToken, Contexts(self._sequences, places, self._n_queries).samples())

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise InputError(
            "a PerToken is no array, and only kernels, their models and the transformers of "
            "tokens take one. Pass the sequences themselves."
        )

    def __repr__(self) -> str:
        n_sequences = len(np.unique(self.groups))
        rows = "tokens" if self._n_queries is None else "queries"
        return f"<PerToken: {len(self)} {rows} of {n_sequences} sequences, d={self.shape[1]}>"


def gathering_order(samples: object) -> IntArray | None:
    """An order that brings each sequence's rows together, or None if they are so already."""
    if not isinstance(samples, PerToken) or _pieces(samples) <= 1:
        return None
    return np.argsort(samples._places, kind="stable")


def warn_if_scattered(samples: object, name: str) -> None:
    """Warn if a matrix that is computed in the order of its rows would repeat work."""
    if isinstance(samples, PerToken) and _pieces(samples) > _MOST_PIECES:
        warnings.warn(
            f"The rows of each sequence lie apart in {name}, so on disk or in Dask they cannot "
            f"share their work. Pass {name}[np.argsort({name}.groups)] to save time.",
            PerformanceWarning,
            stacklevel=3,
        )


def _pieces(tokens: PerToken) -> float:
    """The mean number of runs into which a sequence's rows fall."""
    groups = tokens.groups
    return np.count_nonzero(np.diff(groups, prepend=-1)) / max(len(np.unique(groups)), 1)


Samples: TypeAlias = Sequences | CrossSequences | PerToken


class Contexts(NamedTuple):
    """The parts of any kind of batch: its sequences, and which tokens are samples or queries."""

    sequences: Sequences
    places: IntArray | None = None  # If the samples are single tokens, their rows.
    n_queries: IntArray | None = None  # If queries are separate, how many lead each sequence.

    def samples(self) -> Samples:
        if self.places is None and self.n_queries is None:
            return self.sequences
        samples: Any = object.__new__(CrossSequences if self.places is None else PerToken)
        samples._sequences, samples._places, samples._n_queries = self
        return cast(Samples, samples)

    def are_queries(self) -> BoolArray:
        """Which of the packed tokens may be queries: the separate ones, or else all."""
        if self.n_queries is None:
            return np.ones(self.sequences.offsets[-1], dtype=bool)
        return positions_of(self.sequences.offsets) < self.n_queries.repeat(self.sequences.lengths)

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


def as_samples(
    X: object, name: str = "X", *, rows_are_sequences: bool = False, held_zeros: bool | None = None
) -> Samples:
    """Like `as_sequences`, for any kind of batch."""
    given = _packed(X, name, rows_are_sequences)
    # A kernel that takes one length only leaves its user no other way than to pad.
    sequences = as_sequences(given.sequences, held_zeros=rows_are_sequences or held_zeros)
    return given._replace(sequences=sequences).samples()


def _packed(X: object, name: str = "X", rows_are_sequences: bool = False) -> Contexts:
    if isinstance(X, PerToken | CrossSequences):
        return as_given(X)
    return Contexts(_packed_sequences(X, name, rows_are_sequences))


def _packed_sequences(X: object, name: str, rows_are_sequences: bool = False) -> Sequences:
    if not isinstance(X, Sequences) and is_text(X := unwrap_batch(X), name):
        return read_tokens(X, name)
    return pack(X, name, rows_are_sequences=rows_are_sequences)


def as_given(samples: Samples) -> Contexts:
    """The parts of a batch, among whose sequences some may hold no sample."""
    if isinstance(samples, Sequences):
        return Contexts(samples)
    return Contexts(samples._sequences, samples._places, samples._n_queries)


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


def tokens_of(samples: Samples) -> Vectors:
    return rows_of(sequences_of(samples))


def with_tokens(samples: Samples, tokens: Vectors) -> Samples:
    """The same samples, with their tokens in another form."""
    given = as_given(samples)
    return given._replace(sequences=with_rows(given.sequences, tokens)).samples()


def densified(samples: Samples) -> Samples:
    """The same samples with their tokens in an array."""
    return with_tokens(samples, sequences_of(samples).tokens)


def with_tables_of(known: Samples, new: Samples) -> Samples:
    """If both are `Tokens`, give `new` the embeddings and positions that only `known` has."""
    given, theirs = as_given(new), sequences_of(known)
    if not (isinstance(given.sequences, Tokens) and isinstance(theirs, Tokens)):
        return new
    own, model = Spelling.of(given.sequences), Spelling.of(theirs[:1])
    offsets = given.sequences.offsets
    if model.positions:
        # Separate queries and keys each count from 0, and one of the two may have no positions.
        skips = 0 if given.n_queries is None else np.repeat(given.n_queries, np.diff(offsets))
        is_key = (places := positions_of(offsets)) >= skips
        places = np.where(model.places[-1 * is_key] < 0, own.places, places - skips * is_key)
        own = own._replace(places=places, positions=own.positions or model.positions)
    if model.embeddings and not own.embeddings:
        own = own._replace(embeddings=model.embeddings, columns=model.columns)
    tokens = own.tokens(offsets, "X")
    return given._replace(sequences=with_ids(tokens, ids_of(given.sequences))).samples()


def is_cross(samples: Samples) -> bool:
    """Whether its queries are separate from its keys."""
    return as_given(samples).n_queries is not None


def kind_of(samples: Samples) -> str:
    if isinstance(samples, PerToken):
        return "single queries of CrossSequences" if is_cross(samples) else "single tokens"
    return "CrossSequences" if is_cross(samples) else "whole sequences"


def in_column_order(samples: Samples, wanted: Columns, name: str, other: str) -> Samples:
    """The same samples with their coordinates in the order of `wanted`, which `other` has."""
    given = as_given(samples)
    return given._replace(sequences=with_columns(given.sequences, wanted, name, other)).samples()
