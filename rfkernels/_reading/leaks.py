"""Tell from its values whether a column would leak the labels."""

import re
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import positions_of

_LEAST = 12  # Among fewer values, a measurement may look like a counter by chance.
_CHANCE = 0.01  # That a column which is unrelated to the labels is asked about.


class Leaks:
    """Tells what a column is, if it may be no feature. `rows` is the order of the table's rows."""

    def __init__(self, rows: IntArray, owners: IntArray, labels: Any, ids: Any) -> None:
        begins = np.diff(owners[rows], prepend=-1) != 0
        self._within = ~begins[1:]
        if labels is not None:  # For windows, each run of one label counts as a sequence.
            begins[1:] |= (ordered := labels[rows])[1:] != ordered[:-1]
        self._is_series = bool((begins[1:] & self._within).any())
        self._rows, self._starts = rows, np.flatnonzero(begins)
        self._y = None if labels is None else labels[rows[begins]]
        self._ids = None if ids is None else ids[owners[rows[begins]]]

    def find(self, column: FloatArray) -> str:
        rows, starts, some = self._rows, self._starts, self._starts[:100]
        head = column[rows[: some[-1] + 1]]  # It clears most features, and quickly.
        is_suspect = _are_whole(head) or _are_apart(head, some) or _is_monotone(column[:1000])
        is_suspect |= self._is_series or 3 * np.sum(np.diff(head) == 0) > len(head)
        if len(rows) < _LEAST or not is_suspect or np.ptp(column) == 0:
            return ""
        values, places = column[rows], positions_of(np.append(starts, len(rows)))
        firsts, is_static = values[starts], not np.diff(values)[places[1:] > 0].any()
        if _are_whole(values):
            gaps = np.diff(np.sort(firsts if is_static else values))
            share = 0.9 if is_static else 0.5  # The ages of a few people are often consecutive.
            counts_all = len(gaps) + 1 >= _LEAST and gaps.all() and np.mean(gaps == 1) > share
            if counts_all or any((values == places + first).all() for first in (0, 1)):
                return "a counter"
            if is_static and self._ids is not None and all(map(_is_in, firsts, self._ids)):
                return "the id"
        return "" if self._y is None else self._against_labels(column, is_static)

    def _against_labels(self, column: FloatArray, is_static: bool) -> str:
        values, starts, y = column[self._rows], self._starts, cast(NDArray[Any], self._y)
        has_classes = self._has_classes
        has_rows = len(starts) < len(values)  # Otherwise every feature is constant in a sample.
        if self._is_series and has_classes and (np.diff(values)[self._within] > 0).all():
            return "unclear"  # A clock tells the class, since classes come in runs.
        lows, peaks = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        if not (_is_monotone(column) or _are_apart(values, starts)):
            # An outcome may have a stray cell, or be a flag in one row.
            if (is_constant := lows == peaks).mean() > 0.9:
                is_outcome = _compare(peaks[is_constant], y[is_constant], has_classes)[1]
                return "unclear" if is_outcome else ""
            is_flag = np.isin(values, (0, 1)).all()
            return "unclear" if is_flag and all(_compare(peaks, y, has_classes)) else ""
        is_copy, is_related = _compare(peaks, y, has_classes)
        if is_copy and is_static:
            return "the label" if is_related else "unclear"
        # A measurement may rise through a table, and predict a number that rises with it.
        is_running = _is_monotone(column) and (has_classes or is_copy)
        is_outcome = has_rows and (has_classes or not self._is_series)
        return "unclear" if is_related and (is_running or is_outcome) else ""

    @cached_property
    def _has_classes(self) -> bool:
        y = cast(NDArray[Any], self._y)
        return y.dtype.kind not in "iuf" or len(np.unique(y)) <= min(len(y) / 2 + 1, 20)


def _are_apart(values: FloatArray, starts: IntArray) -> bool:
    """Whether no two sequences' ranges overlap, as with a second label or a running number."""
    lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    ranked = np.lexsort([highs, lows])
    return bool((highs[ranked][:-1] <= lows[ranked][1:]).all())


def _compare(values: FloatArray, y: NDArray[Any], has_classes: bool) -> tuple[bool, bool]:
    """Whether the values follow from the labels, and whether they go with them beyond chance."""
    from scipy.stats import contingency  # It is slow to load, and seldom needed.

    codes = np.unique(y, return_inverse=True)[1]
    ranked = values[np.argsort(codes)]
    is_copy = not np.diff(ranked)[np.diff(np.sort(codes)) == 0].any()
    is_copy &= has_classes or _is_monotone(ranked)
    counts = contingency.crosstab(_binned(values), codes if has_classes else _binned(y)).count
    # Among few sequences no test reaches that level, not even for a column that splits the classes.
    firsts = np.flatnonzero(np.diff(np.sort(codes), prepend=-1))
    if len(y) >= 3 * len(firsts) > 3 and len({*values}) > 2 and _are_apart(ranked, firsts):
        return is_copy, True
    return is_copy, contingency.chi2_contingency(counts, correction=False).pvalue < _CHANCE


def _is_in(number: float, name: object) -> bool:
    return number in map(float, re.findall(r"\d+", str(name)))


def _binned(values: NDArray[Any]) -> NDArray[Any]:
    """A few values as they are, and more by their quartile."""
    if len(np.unique(values)) <= 10:
        return values
    return np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)


def _is_monotone(values: FloatArray) -> bool:
    return bool((np.diff(values) >= 0).all() or (np.diff(values) <= 0).all())


def _are_whole(values: FloatArray) -> bool:
    return bool((values == np.rint(values)).all())
