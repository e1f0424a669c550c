"""`Tokens`: sequences of symbols, with the tables that turn them into vectors."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import IntArray, bad_input, items_of
from rfkernels._base.columns import Columns, columns_of
from rfkernels._base.ids import index_of
from rfkernels._base.lookup import Embedding, Lookup
from rfkernels._base.messages import sample_name
from rfkernels._base.padding import padding_id
from rfkernels._base.parts import along_samples, owners_of, positions_of
from rfkernels._base.sequences import Sequences, ids_of, with_ids, wrap_packed
from rfkernels._base.symbols import are_text, read_embedding, read_symbols, rows_in, sequences_in
from rfkernels.exceptions import InputError


class Tokens(Sequences):
    """An immutable batch of sequences of symbols: ids, letters or words. It goes wherever X does.

    Exact kernels give what they would on the dense vectors, without holding wide ones. An integer
    index gives one sequence's symbols, and a slice, list or mask gives `Tokens`.

    Parameters
    ----------
    ids : integer array of shape (n, tokens), or list of n strings, lists of ids or lists of words
        Each character of a string is a token. Ids are any whole numbers from 0. If they look
        padded they are refused: see `from_padded`.
    embeddings : array of shape (vocabulary, d), or mapping from symbol to vector, optional
        Text needs a mapping, or a pandas frame with the symbols as its index. Without embeddings
        the tokens are one-hot, and each symbol has the same direction in every batch.
    positions : array of shape (longest length, d), optional
        Row t is added to token t. Beside one-hot tokens the rows lie in directions of their own,
        and may have any width.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> X = rk.Tokens(["GATTACA", "CAT"])
    >>> X.lengths.tolist(), X[1].tolist()
    ([7, 3], ['C', 'A', 'T'])
    >>> ids, table = np.array([[0, 2, 2], [1, 0, 3]]), np.random.default_rng(0).normal(size=(4, 8))
    >>> kernel = rk.AttentionKernel(query="all")
    >>> np.allclose(kernel(rk.Tokens(ids, table)), kernel(table[ids]))
    True
    """

    _rows: Lookup

    def __init__(self, ids: object, embeddings: object = None, *, positions: object = None) -> None:
        vars(self).update(vars(read_tokens(ids, "ids", embeddings, positions)))
        if not isinstance(ids, Tokens):
            _refuse_padding(self)

    @classmethod
    def from_padded(
        cls, ids: object, mask: object, embeddings: object = None, *, positions: object = None
    ) -> Tokens:
        """Keep the real tokens of a padded batch, such as a Hugging Face tokenizer returns.

        Parameters
        ----------
        ids : integer array of shape (n, tokens), or list of n lists
            The padding may hold anything.
        mask : of the same shape
            True (or 1) at real tokens, wherever in a row they stand.
        embeddings, positions
            As for `Tokens`. Positions count the real tokens.

        Returns
        -------
        Tokens

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.Tokens.from_padded([[0, 7, 4], [5, 7, 4]], [[0, 1, 1], [1, 1, 1]])
        >>> [each.tolist() for each in X]
        [[7, 4], [5, 7, 4]]
        """
        rows, masks = sequences_in(ids, "ids"), items_of(mask)
        if masks is None or len(masks) != len(rows):
            raise bad_input("mask", f"must have a row for each of the {len(rows)} sequences.")
        for i, flags in enumerate(sequences_in(masks, "mask")):
            if len(flags) != len(rows[i]) or not np.isin(flags, (0, 1)).all():
                fault = f"must hold True or False, or 1 or 0, for each of {len(rows[i])} tokens."
                raise bad_input(f"mask[{i}]", fault, i)
            row = np.array(list(rows[i])) if isinstance(rows[i], str) else rows[i]
            rows[i] = row[flags.astype(bool)]
        return with_ids(read_tokens(rows, "ids", embeddings, positions), index_of(ids))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape that the vectors would have if padded: (n, longest length, d).

        For one-hot tokens, d counts the distinct symbols, and the width of any positions.
        """
        n_symbols = self._rows.used[0].searchsorted(self._rows.n_symbols)
        return *super().shape[:2], int(n_symbols) + self._rows.depth

    def __iter__(self) -> Iterator[NDArray[Any]]:
        symbols = Spelling.of(self).symbols
        return (symbols[start:stop] for start, stop in pairwise(self.offsets))

    def __getitem__(self, key: Any) -> Any:
        key = along_samples(key, "Tokens are indexed by sequence only; use X[i][j] for symbols.")
        if isinstance(key, int):
            return Spelling.of(super().__getitem__([key])).symbols
        return super().__getitem__(key)

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise InputError(
            "Tokens are no array. list(X) gives their symbols, and Sequences(X) their vectors."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (Spelling.of(self), self.offsets, self._ids)

    def __repr__(self) -> str:
        form = "one-hot" if self._rows.is_one_hot else f"d={self._rows.depth}"
        form += ", with positions" * (len(self._rows.tables) > 1)
        return f"<Tokens: n={len(self)}, {form}, {len(self._rows)} tokens in all>"


class Spelling(NamedTuple):
    """What `Tokens` are made of."""

    symbols: NDArray[Any]  # (tokens,)
    places: IntArray  # (tokens,): the row of `positions` that each has, or -1 for none.
    embeddings: Embedding | None = None
    positions: Embedding | None = None
    columns: Columns = None  # Of the embeddings.

    @classmethod
    def of(cls, tokens: Sequences) -> Spelling:
        codes, (vocabulary, *others) = tokens._rows.codes, tokens._rows.tables
        # A token's first code is that of its symbol, and any second one that of its position.
        rows, lasts = codes.indices[[codes.indptr[:-1], codes.indptr[1:] - 1]].astype(np.int64)
        symbols = rows if vocabulary.symbols is None else vocabulary.symbols[rows]
        places = np.maximum(lasts - len(vocabulary.vectors), -1)
        embeddings = None if tokens._rows.is_one_hot else vocabulary
        return cls(symbols, places, embeddings, others[0] if others else None, tokens._columns)

    def tokens(self, offsets: IntArray, name: str) -> Tokens:
        """Check that the tables serve every token, and make the batch."""
        symbols, places, table, positions, columns = self
        if table is None:
            alphabet, rows = np.unique(symbols, return_inverse=True)
            table = Embedding(np.empty((len(alphabet), 0)), 0, alphabet)
        else:
            rows = rows_in(table, symbols, offsets, name)
        lookup = Lookup.at(table, rows)
        if positions is not None:
            if table.stop not in (0, positions.stop):
                fault = f"must have the embeddings' width, {table.stop}, but has {positions.stop}."
                raise bad_input("positions", fault)
            if places.max(initial=0) >= (count := len(positions.vectors)):
                longest = int(owners_of(offsets, np.array(places.argmax())))
                fault = f"has {places.max() + 1} tokens, but positions has only {count} rows."
                raise bad_input(sample_name(longest, name, "Sequence"), fault, longest)
            lookup += Lookup.at(positions, places)
        return wrap_packed(lookup, offsets, columns, kind=Tokens)


def read_tokens(ids: object, name: str, embeddings: object = None, positions: Any = None) -> Tokens:
    if isinstance(ids, Tokens):
        spelling, offsets = Spelling.of(ids)._replace(places=positions_of(ids.offsets)), ids.offsets
    elif isinstance(ids, Sequences):
        raise bad_input(name, "holds vectors already, and no ids.")
    else:
        symbols, offsets = read_symbols(sequences_in(ids, name), name)
        spelling = Spelling(symbols, positions_of(offsets))
    if embeddings is not None:
        table = read_embedding(embeddings, "embeddings")
        spelling = spelling._replace(embeddings=table, columns=columns_of(embeddings))
    if positions is not None:
        positions = positions.to_numpy() if hasattr(positions, "iloc") else positions
        spelling = spelling._replace(positions=read_embedding(positions, "positions"))
    return with_ids(spelling.tokens(offsets, name), ids_of(ids))


def _refuse_padding(tokens: Tokens) -> None:
    symbols, _, embeddings, *_ = Spelling.of(tokens)
    if are_text(symbols) or not len(tokens) or np.ptp(tokens.lengths):
        return
    ids, remedy = symbols.reshape(len(tokens), -1), "Write Tokens.from_padded(ids, mask)"
    if embeddings and embeddings.vectors.shape == ids.shape and len(ids) > 1:
        flags = embeddings.vectors
        if np.isin(flags, (0, 1)).all() and (flags[:, 0].all() or flags[:, -1].all()):
            raise bad_input("embeddings", f"looks like a mask of the ids. {remedy}.")
    if (pad := padding_id(ids, if_evident=True)) is not None:
        fault = f"looks padded with the id {pad}. {remedy}"
        raise bad_input("ids", f"{fault}, with a mask that is true everywhere if it is real.")


def _unpickled(spelling: Spelling, offsets: IntArray, ids: Any) -> Tokens:
    return with_ids(spelling.tokens(offsets, "ids"), ids)


def form_of(sequences: Sequences) -> str:
    """Which tables `Tokens` have."""
    if not isinstance(sequences, Tokens):
        return "vectors"
    form = "one-hot Tokens" if sequences._rows.is_one_hot else "Tokens with embeddings"
    return form + ", with positions" * (len(sequences._rows.tables) > 1)


def nature_of(sequences: Sequences, with_positions: bool = True) -> str:
    """Tokens of different natures have no dot product."""
    if not isinstance(sequences, Tokens) or not sequences._rows.is_one_hot:
        return "vectors"
    nature = "one-hot text" if are_text(sequences._rows.symbols) else "one-hot ids"
    depth = sequences._rows.depth
    return f"{nature} with positions of width {depth}" if depth and with_positions else nature
