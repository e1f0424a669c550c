"""Turn every accepted input into one validated, packed form."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rfkernels._base.checks import FloatArray, IntArray, first_non_finite, numeric_array, spell
from rfkernels._base.containers import holds_objects, is_table
from rfkernels._base.parts import Selection, offsets_of, select_rows


class Sequences:
    """An immutable batch of token sequences, of any lengths.

    Everything that takes sequences also takes plain arrays and lists. This class is for padded
    input with a mask, and for validating a batch once.

    Parameters
    ----------
    X : array of shape (n, tokens, d), or list of n arrays of shape (tokens_i, d)
        The tokens. They are copied.

    Attributes
    ----------
    tokens : ndarray of shape (total, d)
        Every token in order, as read-only float64.
    offsets : ndarray of shape (n + 1,)
        Sequence ``i`` is ``tokens[offsets[i]:offsets[i + 1]]``.

    Examples
    --------
    >>> import numpy as np
    >>> X = Sequences([np.ones((2, 3)), np.ones((5, 3))])
    >>> X.shape, X.lengths.tolist(), X[1].shape
    ((2, 5, 3), [2, 5], (5, 3))
    """

    tokens: FloatArray
    offsets: IntArray

    def __init__(self, X: object) -> None:
        packed = as_sequences(X)
        self.tokens, self.offsets = packed.tokens, packed.offsets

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

        Examples
        --------
        >>> import numpy as np
        >>> Sequences.from_padded(np.ones((2, 3, 4)), [[1, 1, 0], [1, 1, 1]]).lengths.tolist()
        [2, 3]
        """
        padded, flags = numeric_array(tokens, "tokens"), numeric_array(mask, "mask")
        if padded.ndim != 3:
            raise ValueError(f"tokens must have shape (n, tokens, d), got {padded.shape}.")
        if flags.shape != padded.shape[:2]:
            raise ValueError(f"mask must have shape {padded.shape[:2]}, got {flags.shape}.")
        if not np.isin(flags, (0, 1)).all():
            raise ValueError("mask must hold only True and False, or 1 and 0.")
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
        if isinstance(key, tuple):  # scikit-learn splits data with X[indices, ...].
            if len(key) != 2 or key[1] is not Ellipsis:
                raise IndexError("Sequences are indexed by sequence only; use X[i][j] for tokens.")
            key = key[0]
        if isinstance(key, int | np.integer):
            index = range(len(self))[operator.index(key)]
            return self.tokens[self.offsets[index] : self.offsets[index + 1]]
        rows, offsets = select_rows(self.offsets, key)
        return _wrap(self.tokens[rows], offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        return _wrap, (self.tokens, self.offsets)

    def __repr__(self) -> str:
        n, _, d = self.shape
        return f"<Sequences: n={n}, d={d}, {len(self.tokens)} tokens in all>"


def as_sequences(X: object, name: str = "X", *, rows_are_sequences: bool = False) -> Sequences:
    """Validate and copy any accepted input. A 2-D array is refused unless `rows_are_sequences`."""
    if isinstance(X, Sequences):
        return X
    if holds_objects(X) and not is_table(X):
        return _pack_list(list(X), name)  # type: ignore[call-overload]
    array = numeric_array(X, name)
    if array.ndim == 2 and rows_are_sequences:
        array = array[:, np.newaxis]
    if array.ndim == 2:
        raise ValueError(
            f"{name} has shape {array.shape}, which is ambiguous. Write {name}[None] for one "
            f"sequence of {len(array)} tokens, or {name}[:, None] for {len(array)} sequences of "
            "one token."
        )
    if array.ndim != 3:
        raise ValueError(
            f"{name} must have shape (n, tokens, d), or be a list of (tokens, d) arrays; got shape "
            f"{array.shape}. Reshape your data."
        )
    n, length, d = array.shape
    tokens = np.array(array, dtype=np.float64, order="C").reshape(n * length, d)
    return from_packed(tokens, np.full(n, length), name)


def from_packed(tokens: NDArray[Any], lengths: NDArray[Any], name: str = "X") -> Sequences:
    """Validate (total, d) tokens, taking ownership of them. `lengths` must sum to the total."""
    offsets = offsets_of(lengths)
    if len(lengths) and lengths.min() < 1:
        raise ValueError(f"Sequence {np.argmin(lengths)} of {name} has no tokens.")
    if len(lengths) and tokens.shape[1] == 0:
        raise ValueError(f"The tokens of {name} have no coordinates: d must be at least 1.")
    tokens = np.ascontiguousarray(tokens, dtype=np.float64)
    if (position := first_non_finite(tokens)) is not None:
        sequence = int(np.searchsorted(offsets, position[0], side="right")) - 1
        token = position[0] - offsets[sequence]
        raise _not_finite(name, sequence, token, position[1], tokens[position])
    return _wrap(tokens, offsets)


def _wrap(tokens: FloatArray, offsets: IntArray) -> Sequences:
    sequences = object.__new__(Sequences)
    sequences.tokens, sequences.offsets = tokens.view(), offsets.view()
    sequences.tokens.flags.writeable = sequences.offsets.flags.writeable = False
    return sequences


def _pack_list(items: list[object], name: str) -> Sequences:
    arrays = [numeric_array(item, f"Sequence {i} of {name}") for i, item in enumerate(items)]
    for i, array in enumerate(arrays):
        if array.ndim > 0 and len(array) == 0:
            raise ValueError(f"Sequence {i} of {name} has no tokens.")
        if array.ndim != 2:
            raise ValueError(
                f"Sequence {i} of {name} must have shape (tokens, d), got {array.shape}."
            )
        if array.shape[1] != arrays[0].shape[1]:
            raise ValueError(
                f"Sequence {i} of {name} has tokens of dimension d={array.shape[1]}, "
                f"but sequence 0 has d={arrays[0].shape[1]}."
            )
    tokens = np.concatenate(arrays, dtype=np.float64) if arrays else np.empty((0, 0))
    return from_packed(tokens, np.array([len(array) for array in arrays], dtype=np.int64), name)


def _not_finite(name: str, sequence: int, token: int, coordinate: int, value: float) -> ValueError:
    return ValueError(
        f"{name}[{sequence}, {token}, {coordinate}] is {spell(value)} "
        f"(sequence {sequence}, token {token}); every value must be finite."
    )
