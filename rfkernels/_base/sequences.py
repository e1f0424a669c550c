"""`Sequences`: the validated, packed form of any accepted input, with its columns' names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, overload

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
from rfkernels._base.ids import Ids, index_of
from rfkernels._base.messages import compose, sample_name
from rfkernels._base.padding import Padding, Unpadded, find_padding, has_zeros, masking
from rfkernels._base.parts import Selection, along_samples, offsets_of, owners_of, select_rows
from rfkernels.exceptions import InputError

Columns = tuple[str, ...] | None

_TOKEN_IDS = " If they are token ids, look them up in a table of embeddings, as in np.eye(k)[{}]."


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
    tokens : ndarray of shape (total, d)
        Every token in order, as read-only float64.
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

    tokens: FloatArray
    offsets: IntArray
    _columns: Columns  # The names of the tokens' coordinates, if they came from data frames.
    _ids: Ids | None
    _padding: Padding | None  # What `as_sequences` has yet to judge.

    def __init__(self, X: object) -> None:
        vars(self).update(vars(pack(X)), _padding=None)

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
    def lengths(self) -> IntArray:
        """The number of tokens in each sequence, of shape (n,)."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape the batch would have if padded: (n, longest length, d)."""
        return len(self), int(self.lengths.max(initial=0)), self.tokens.shape[1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[FloatArray]:
        return (self.tokens[start:stop] for start, stop in pairwise(self.offsets))

    @overload
    def __getitem__(self, key: int) -> FloatArray: ...
    @overload
    def __getitem__(self, key: Selection | tuple[Any, ...]) -> Sequences: ...
    def __getitem__(self, key: Any) -> FloatArray | Sequences:
        key = along_samples(key, "Sequences are indexed by sequence only; use X[i][j] for tokens.")
        if isinstance(key, int):
            index = range(len(self))[key]
            return self.tokens[self.offsets[index] : self.offsets[index + 1]]
        rows, offsets = select_rows(self.offsets, key)
        ids = self._ids and self._ids.select(key)
        return wrap_packed(self.tokens[rows], offsets, self._columns, ids, self._padding)

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap_packed, (self.tokens, self.offsets, self._columns, self._ids, self._padding)

    def __repr__(self) -> str:
        n, _, d = self.shape
        return f"<Sequences: n={n}, d={d}, {len(self.tokens)} tokens in all>"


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


def as_queries(queries: object) -> Sequences:
    """Like `pack`, but a single vector is a sequence of one query."""
    items, ids = unwrap(queries), ids_of(queries)
    if holds_objects(items):
        items = list(items)
        for i, item in enumerate(items):
            array = numeric_array(item, sample_name(i, "queries", "Sample"))
            if array.ndim == 1:  # A row of a pandas frame keeps the names of its columns.
                items[i] = item.to_frame().T if hasattr(item, "iloc") else array[np.newaxis]
    elif not isinstance(items, Sequences) and (array := numeric_array(items, "queries")).ndim < 3:
        if array.ndim != 2:
            raise bad_input(
                "queries",
                f"must have shape (n, d) or (n, m, d), got {array.shape}. For one sample, "
                "write CrossSequences([query], [keys]); for one query in all, repeat it n times.",
            )
        rows = np.array(array, dtype=np.float64, order="C")
        items = from_packed(rows, np.ones(len(rows), np.int64), "queries", columns_of(items))
    return with_ids(pack(items, "queries"), ids)


def from_packed(
    tokens: NDArray[Any], lengths: NDArray[Any], name: str = "X", columns: Columns = None
) -> Sequences:
    """Validate (total, d) tokens, taking ownership of them. `lengths` must sum to the total."""
    offsets = offsets_of(lengths)
    if len(lengths) and lengths.min() < 1:
        raise bad_input(sample_name(np.argmin(lengths), name, "Sequence"), "has no tokens.")
    if len(lengths) and tokens.shape[1] == 0:
        raise InputError(
            f"The tokens of {name} have no coordinates: d must be at least 1.", argument=name
        )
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
    tokens: FloatArray,
    offsets: IntArray,
    columns: Columns = None,
    ids: Ids | None = None,
    padding: Padding | None = None,
) -> Sequences:
    """`Sequences` of tokens that have been validated already."""
    sequences = object.__new__(Sequences)
    sequences._columns, sequences._ids, sequences._padding = columns, ids, padding
    sequences.tokens, sequences.offsets = tokens.view(), offsets.view()
    sequences.tokens.flags.writeable = sequences.offsets.flags.writeable = False
    return sequences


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
        each: _column_order(each, columns, f"A frame of {name}", "the first")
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
        hint += _TOKEN_IDS.format("x") * (array.dtype.kind in "iu")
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


def columns_of(frame: object) -> Columns:
    names = getattr(frame, "column_names", None) or getattr(frame, "columns", None)
    return None if names is None else tuple(map(str, names))


def normalise_name(name: str) -> str:
    """A column's name without its letter case, extra spaces or leading #."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().lstrip("#").split())


def _column_order(found: Columns, wanted: Columns, name: str, other: str) -> list[int] | None:
    """The positions in `found` of the `wanted` columns, or None to take them as they are."""
    if found is None or wanted is None or found == wanted or len(found) != len(wanted):
        return None
    for spelling in (str, normalise_name):
        places = {spelling(column): place for place, column in enumerate(found)}
        if sorted(places) == sorted(map(spelling, wanted)):
            return [places[spelling(column)] for column in wanted]
    moved = any(a != b and (a in wanted or b in found) for a, b in zip(found, wanted, strict=True))
    if not moved and (_are_made_up(found) or _are_made_up(wanted)):
        return None
    raise InputError(
        f"{name} has the columns {_few(found, wanted)}, but {other} has {_few(wanted, found)}. "
        "Give them the same names, or pass plain arrays to match them by position."
    )


def _are_made_up(names: tuple[str, ...]) -> bool:
    """Whether they are what pandas, Polars or `read_sequences` calls columns without a name."""
    return all(re.fullmatch(rf"(column_)?{i}|column \d+ of \d+", x) for i, x in enumerate(names))


def _few(names: tuple[str, ...], others: tuple[str, ...]) -> str:
    shown = names if len(names) <= 8 else sorted(names, key=set(others).__contains__)[:8]
    return f"[{', '.join(map(repr, shown))}{', ...' * (len(names) > 8)}]"


def column_names(sequences: Sequences) -> Columns:
    return sequences._columns


def with_columns(sequences: Sequences, wanted: Columns, name: str, other: str) -> Sequences:
    """Put the tokens' coordinates in the order of `wanted`, the names that `other` has."""
    order = _column_order(sequences._columns, wanted, name, other)
    if order is None:
        return sequences
    tokens = sequences.tokens.take(order, axis=1)
    return wrap_packed(tokens, sequences.offsets, wanted, sequences._ids, sequences._padding)


def ids_of(X: object) -> Ids | None:
    return X._ids if isinstance(X, Sequences) else index_of(X)


def with_ids(X: Sequences, ids: Ids | None) -> Sequences:
    return wrap_packed(X.tokens, X.offsets, X._columns, ids, X._padding)


def remember_input(estimator: object, sequences: Sequences) -> None:
    """Note whether training data held zero tokens, and set or clear `feature_names_in_`."""
    vars(estimator)["_held_zeros"] = has_zeros(sequences.tokens)
    vars(estimator).pop("feature_names_in_", None)
    if sequences._columns is not None:
        vars(estimator)["feature_names_in_"] = np.array(sequences._columns, dtype=object)
