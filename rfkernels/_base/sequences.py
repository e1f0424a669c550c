"""`Sequences`: the validated, packed form of any accepted input, with its columns' names."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rfkernels._base.checks import (
    FloatArray,
    IntArray,
    bad_input,
    first_non_finite,
    holds_objects,
    is_table,
    numeric_array,
    spell,
    unwrap,
    unwrap_batch,
)
from rfkernels._base.columns import Columns, column_order, columns_of
from rfkernels._base.ids import Ids, index_of
from rfkernels._base.lookup import Lookup, Vectors
from rfkernels._base.messages import compose, sample_name
from rfkernels._base.padding import Padding, Unpadded, find_padding, has_zeros, masking
from rfkernels._base.parts import Selection, along_samples, offsets_of, owners_of, select_rows
from rfkernels.exceptions import InputError, UnsupportedError

Packed = TypeVar("Packed", bound="Sequences")

_TOKEN_IDS = " If they are token ids, pass rk.Tokens({})."
# Where one-hot symbols need coordinates, their ids or ASCII codes serve. No batch then sets d.
_ONE_HOT_WIDTH = 128


class Sequences:
    """An immutable batch of token sequences, of any lengths.

    Everything that takes sequences also takes plain arrays and lists. This class is for padded
    input with a mask, for zero tokens that only look like padding, and for validating a batch once.
    An integer index gives one sequence's tokens, and a slice, list or mask gives `Sequences`.

    Parameters
    ----------
    X : array of shape (n, tokens, d), or list of n arrays of shape (tokens_i, d)
        The tokens, all of which are real, zeros included. They are copied.

    Attributes
    ----------
    offsets : ndarray of shape (n + 1,)
        Sequence ``i`` is ``tokens[offsets[i]:offsets[i + 1]]``.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> X = rk.Sequences([np.ones((2, 3)), np.ones((5, 3))])
    >>> X.shape, X.lengths.tolist(), X[1].shape
    ((2, 5, 3), [2, 5], (5, 3))
    """

    offsets: IntArray
    _rows: Vectors
    _columns: Columns  # The names of the tokens' coordinates, if they came from data frames.
    _ids: Ids | None
    _padding: Padding | None  # What `as_sequences` has yet to judge.

    def __init__(self, X: object) -> None:
        packed = pack(X)
        vars(self).update(vars(with_rows(packed, packed.tokens)), _padding=None)

    @classmethod
    def from_padded(cls, tokens: ArrayLike, mask: ArrayLike) -> Sequences:
        """Keep the real tokens of a padded batch.

        Parameters
        ----------
        tokens : array of shape (n, tokens, d)
            The padding may hold anything, NaN included.
        mask : array of shape (n, tokens)
            True (or 1) at real tokens, wherever in a row they stand.

        Returns
        -------
        Sequences
            The n sequences, each with a copy of its real tokens in order.

        Examples
        --------
        >>> import numpy as np
        >>> import rfkernels as rk
        >>> rk.Sequences.from_padded(np.ones((2, 3, 4)), [[1, 1, 0], [1, 1, 1]]).lengths.tolist()
        [2, 3]
        """
        padded, flags = numeric_array(tokens, "tokens"), numeric_array(mask, "mask")
        if padded.ndim != 3:
            raise bad_input("tokens", f"must have shape (n, tokens, d), got {padded.shape}.")
        if flags.shape != padded.shape[:2]:
            raise bad_input("mask", f"must have shape {padded.shape[:2]}, got {flags.shape}.")
        if not np.isin(flags, (0, 1)).all():
            raise bad_input("mask", "must hold only True and False, or 1 and 0.")
        real = flags.astype(bool)
        kept = padded[real]
        if (position := first_non_finite(kept)) is not None:
            sequence, token = np.argwhere(real)[position[0]]
            raise _not_finite("tokens", sequence, token, position[1], kept[position])
        return from_packed(kept, real.sum(axis=1), "tokens")

    @property
    def tokens(self) -> FloatArray:
        """Every token's vector in order, as read-only float64 of shape (total, d)."""
        return _dense(self._rows) if isinstance(self._rows, Lookup) else self._rows

    @property
    def lengths(self) -> IntArray:
        """The number of tokens in each sequence, of shape (n,)."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape the batch would have if padded: (n, longest length, d)."""
        return len(self), int(self.lengths.max(initial=0)), self._rows.shape[1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[FloatArray]:
        return (self.tokens[start:stop] for start, stop in pairwise(self.offsets))

    @overload
    def __getitem__(self, key: int) -> FloatArray: ...
    @overload
    def __getitem__(self, key: Selection | tuple[Any, ...]) -> Self: ...
    def __getitem__(self, key: Any) -> FloatArray | Self:
        key = along_samples(key, "Sequences are indexed by sequence only; use X[i][j] for tokens.")
        if isinstance(key, int):
            index = range(len(self))[key]
            return self.tokens[self.offsets[index] : self.offsets[index + 1]]
        rows, offsets = select_rows(self.offsets, key)
        ids = self._ids and self._ids.select(key)
        return wrap_packed(self._rows[rows], offsets, self._columns, ids, self._padding, type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap_packed, (self._rows, self.offsets, self._columns, self._ids, self._padding)

    def __repr__(self) -> str:
        n, _, d = self.shape
        return f"<Sequences: n={n}, d={d}, {len(self._rows)} tokens in all>"


def as_sequences(X: object, name: str = "X", *, held_zeros: bool | None = None) -> Sequences:
    """`pack` X for use, which refuses padding. `held_zeros` is as `remember_input` sets it."""
    sequences = pack(X, name)
    if sequences._padding is None:
        return sequences
    sequences._padding.refuse(held_zeros)
    return Sequences(sequences)


def pack(X: object, name: str = "X", *, rows_are_sequences: bool = False) -> Sequences:
    """Validate and copy any accepted input. A 2-D array is refused unless `rows_are_sequences`."""
    if isinstance(X, Sequences):
        return X
    items = unwrap_batch(unwrap(X))
    if holds_objects(items) and not is_table(items):
        sequences = _pack_list(list(items), name)
    else:
        sequences = _pack_array(items, name, rows_are_sequences)
    n, length, d = sequences.shape
    if len(sequences.tokens) == n * length and not isinstance(X, Unpadded):
        sequences._padding = find_padding(sequences.tokens.reshape(n, length, d), name)
    sequences._ids = index_of(X)
    return sequences


def from_packed(
    tokens: NDArray[Any], lengths: NDArray[Any], name: str = "X", columns: Columns = None
) -> Sequences:
    """Validate (total, d) tokens, taking ownership of them. `lengths` must sum to the total."""
    offsets = offsets_of(lengths)
    if len(lengths) and lengths.min() < 1:
        raise bad_input(sample_name(np.argmin(lengths), name, "Sequence"), "has no tokens.")
    if len(lengths) and tokens.shape[1] == 0:
        raise bad_input(name, "has tokens with no coordinates: d must be at least 1.")
    tokens = np.ascontiguousarray(tokens, dtype=np.float64)
    if (position := first_non_finite(tokens)) is not None:
        sequence = int(owners_of(offsets, np.array(position[0])))
        token = position[0] - offsets[sequence]
        error = _not_finite(name, sequence, token, position[1], tokens[position])
        if np.isnan(tokens[position[0]]).all():
            remedy = masking(name, f"~np.isnan({name}).all(axis=2)")
            raise InputError(compose("{} If that is padding, {}.", error, remedy))
        raise error
    return wrap_packed(tokens, offsets, columns)


def wrap_packed(
    rows: Vectors,
    offsets: IntArray,
    columns: Columns = None,
    ids: Ids | None = None,
    padding: Padding | None = None,
    kind: type[Packed] = Sequences,  # type: ignore[assignment]
) -> Packed:
    """`Sequences` of tokens that have been validated already."""
    sequences = object.__new__(kind)
    sequences._columns, sequences._ids, sequences._padding = columns, ids, padding
    sequences._rows = rows if isinstance(rows, Lookup) else _read_only(rows)
    sequences.offsets = _read_only(offsets)
    return sequences


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


def rows_of(sequences: Sequences) -> Vectors:
    """The tokens as they are held. Unlike ``sequences.tokens``, this never makes them dense."""
    return sequences._rows


def with_rows(X: Sequences, rows: Vectors) -> Sequences:
    """Plain `Sequences` like X, with its tokens in another form."""
    return wrap_packed(rows, X.offsets, X._columns, X._ids, X._padding)


def _dense(lookup: Lookup) -> FloatArray:
    if not lookup.is_one_hot:
        return _read_only(lookup.coordinates())
    symbols = lookup.compacted().symbols
    codes = np.arange(_ONE_HOT_WIDTH, dtype=np.int32)
    alphabet = codes if symbols.dtype.kind == "i" else codes.view("U1")
    if len(others := np.setdiff1d(symbols, alphabet)):
        raise UnsupportedError(
            "Sampled networks and the transformers of tokens need coordinates, which one-hot "
            f"Tokens have only for ASCII characters and ids below {_ONE_HOT_WIDTH}, and not for "
            f"{others.tolist()[0]!r}. Give Tokens embeddings, such as np.eye(k) for k ids, or "
            "dict(zip(symbols, np.eye(k))) for text."
        )
    return _read_only(np.hstack([lookup.in_alphabet(alphabet).toarray(), lookup.coordinates()]))


def _pack_array(X: object, name: str, rows_are_sequences: bool) -> Sequences:
    array = numeric_array(X, name)
    if array.ndim == 2 and rows_are_sequences:
        array = array[:, np.newaxis]
    if array.ndim == 2:
        raise bad_input(
            name,
            f"has shape {array.shape}, which is ambiguous. Write {name}[:, :, None] for "
            f"{len(array)} series of numbers, {name}[None] for one sequence of {len(array)} "
            f"tokens, or {name}[:, None] for {len(array)} sequences of one token."
            + _TOKEN_IDS.format(name)
            * (array.dtype.kind in "iu"),
        )
    if array.ndim != 3:
        raise bad_input(
            name,
            f"must have shape (n, tokens, d), or be a list of (tokens, d) arrays; got shape "
            f"{array.shape}. Reshape your data.",
        )
    n, length, d = array.shape
    tokens = np.array(array, dtype=np.float64, order="C").reshape(n * length, d)
    return from_packed(tokens, np.full(n, length), name, columns_of(X))


def _pack_list(items: list[object], name: str) -> Sequences:
    arrays: list[NDArray[Any]] = []
    try:
        for item in items:
            own = f"Sequence {len(arrays)} of {name}"
            arrays.append(_read_sequence(item, own, name, arrays[0].shape[1] if arrays else None))
    except InputError as error:
        error.argument, error.sample = name, len(arrays)
        raise
    names = [columns_of(item) for item in items]
    columns = next(filter(None, names), None)
    orders = {
        each: column_order(each, columns, f"A frame of {name}", "the first")
        for each in dict.fromkeys(names)
    }
    for i, each in enumerate(names):
        if orders[each] is not None:
            arrays[i] = arrays[i][:, orders[each]]
    tokens = np.concatenate(arrays, dtype=np.float64) if arrays else np.empty((0, 0))
    lengths = np.array([len(array) for array in arrays], dtype=np.int64)
    return from_packed(tokens, lengths, name, columns)


def _read_sequence(item: object, name: str, batch: str, d: int | None) -> NDArray[Any]:
    array = numeric_array(item, name)
    if array.ndim > 0 and len(array) == 0:
        raise bad_input(name, "has no tokens.")
    if array.ndim != 2:
        fault = f"must have shape (tokens, d), got {array.shape}."
        hint = f" For series of single numbers, pass [np.reshape(x, (-1, 1)) for x in {batch}]."
        hint += _TOKEN_IDS.format(batch) * (array.dtype.kind in "iu")
        raise bad_input(name, fault + hint * (array.ndim == 1))
    if d not in (None, array.shape[1]):
        raise bad_input(
            name, f"has tokens of dimension d={array.shape[1]}, but sequence 0 has d={d}."
        )
    return array


def _not_finite(name: str, sequence: int, token: int, coordinate: int, value: float) -> InputError:
    found = f"{name}[{sequence}, {token}, {coordinate}] is {spell(value)}"
    template = "{} ({}, token {}); every value must be finite."
    return InputError(compose(template, found, sample_name(sequence), token), argument=name)


def column_names(sequences: Sequences) -> Columns:
    return sequences._columns


def with_columns(sequences: Sequences, wanted: Columns, name: str, other: str) -> Sequences:
    """Put the tokens' coordinates in the order of `wanted`, the names that `other` has."""
    order = column_order(sequences._columns, wanted, name, other)
    if order is None:
        return sequences
    tokens = sequences.tokens.take(order, axis=1)
    return wrap_packed(tokens, sequences.offsets, wanted, sequences._ids, sequences._padding)


def ids_of(X: object) -> Ids | None:
    return X._ids if isinstance(X, Sequences) else index_of(X)


def with_ids(X: Packed, ids: Ids | None) -> Packed:
    return wrap_packed(X._rows, X.offsets, X._columns, ids, X._padding, type(X))


def remember_input(estimator: object, sequences: Sequences) -> None:
    """Note whether training data held zero tokens, and set or clear `feature_names_in_`."""
    rows = sequences._rows
    vars(estimator)["_held_zeros"] = not isinstance(rows, Lookup) and has_zeros(rows)
    vars(estimator).pop("feature_names_in_", None)
    if sequences._columns is not None:
        vars(estimator)["feature_names_in_"] = np.array(sequences._columns, dtype=object)
