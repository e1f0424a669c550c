"""Index arithmetic: blocks of bounded size, and the rows of packed sequences."""

import operator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, IntArray

Selection = slice | NDArray[Any] | list[int]

_BLOCK_ENTRIES = 2**22


def along_samples(key: Any, refusal: str) -> int | Selection:
    """The index along a batch's one axis. Any other index raises `refusal`."""
    if isinstance(key, tuple) and len(key) == 2 and key[1] is Ellipsis:
        key = key[0]  # scikit-learn splits data with X[indices, ...].
    if key is None or isinstance(key, tuple):
        raise IndexError(refusal)
    is_one = isinstance(key, int) or getattr(key, "ndim", None) == 0
    return operator.index(key) if is_one else cast(Selection, key)


def row_parts(n_rows: int, n_columns: int, entries: int | None = None) -> list[slice]:
    """Cut the rows of a matrix into parts of bounded size."""
    step = max((entries or _BLOCK_ENTRIES) // max(n_columns, 1), 1)
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def cut(loads: FloatArray, capacity: float, longest: int) -> list[slice]:
    """Group consecutive items, at least one to a group, without passing either limit.

    An item of no load shares the work of the one before it, and so stays with it in any case.
    """
    ends = loads.cumsum()
    groups, start = [], 0
    while start < len(loads):
        limit = ends[start] - loads[start] + capacity * (1 + 1e-9)
        stop = min(max(int(ends.searchsorted(limit, side="right")), start + 1), start + longest)
        stop = int(ends.searchsorted(ends[stop - 1], side="right"))
        groups.append(slice(start, stop))
        start = stop
    return groups


def offsets_of(lengths: NDArray[Any]) -> IntArray:
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def select_rows(offsets: IntArray, selection: Selection) -> tuple[slice | IntArray, IntArray]:
    """Find the rows of a packed array that hold the selected sequences, and their new offsets."""
    if isinstance(selection, slice) and selection.step in (None, 1):
        start, stop, _ = selection.indices(len(offsets) - 1)
        kept = offsets[start : max(start, stop) + 1]
        return slice(kept[0], kept[-1]), kept - kept[0]
    starts = offsets[:-1][selection]
    lengths = offsets[1:][selection] - starts
    kept = offsets_of(lengths)
    return np.arange(kept[-1]) + np.repeat(starts - kept[:-1], lengths), kept


def owners_of(offsets: IntArray, rows: IntArray) -> IntArray:
    """The sequence that holds each of these rows of a packed array."""
    return np.asarray(offsets.searchsorted(rows, side="right") - 1, dtype=np.int64)


def positions_of(offsets: IntArray) -> IntArray:
    """The place of every packed row within its sequence."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def select_contexts(offsets: IntArray, places: IntArray) -> tuple[IntArray, IntArray]:
    """Find the sequences that hold the rows `places`, and where those rows are in them alone."""
    owners = owners_of(offsets, places)
    kept, numbers = np.unique(owners, return_inverse=True)
    starts = offsets_of(offsets[kept + 1] - offsets[kept])
    return kept, places - offsets[owners] + starts[numbers]
