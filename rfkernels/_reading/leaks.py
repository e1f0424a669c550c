"""Tell from its name and values whether a column of numbers would leak the labels."""

import re
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import positions_of
from rfkernels._reading import cells
from rfkernels._reading.request import said

_LEAST = 12  # Among fewer values, a measurement may look like a counter by chance.
_CHANCE = 0.01  # That a column which is unrelated to the labels is asked about.
_COUNTER = re.compile(
    r"(?i)(^|[\W_])(#|[ijkn]|no|nr|num|number|row(num)?|line|index|idx|counter|obs|rec(ord)?|serial"
    r"|seq|token|pos(ition)?|step|sample|case|subject)\W*$"
)
_OUTCOMES = {"label", "class", "target", "outcome"}

# What cannot be told from a feature.
OUTCOME = "goes with the labels, and may be a feature, a second label or a running number"
_COUNT = "takes each whole number of a range once, and may be a feature or a running number"
_STAMP = said("may be a feature, or Unix times or dates, which `order` would name")
DOUBTS = OUTCOME, _COUNT, _STAMP


class Leaks:
    """Tells what a column is, if it may be no feature.

    `rows` are the table's, in the order of the tokens. `owners` are the sequences of the table's
    rows, and `samples` their places in `y`, which comes from the column that is named `label`.
    """

    def __init__(
        self, rows: IntArray, owners: IntArray, samples: IntArray, y: Any, label: str, ids: Any
    ) -> None:
        begins = np.diff(owners[rows], prepend=-1) != 0
        self._within = ~begins[1:]
        if y is not None and len(y) == len(rows):  # For windows, a run of one label is a sequence.
            begins[1:] |= (ordered := y[samples[rows]])[1:] != ordered[:-1]
        self._is_series = bool((begins[1:] & self._within).any())
        self._starts, self._places = np.flatnonzero(begins), np.empty_like(rows)
        self._places[rows] = np.arange(len(rows))
        self._y: Any = None if y is None else y[samples[rows[begins]]]
        self._ids = None if ids is None else ids[owners[rows[begins]]]
        self._outcomes = {*_OUTCOMES, label.lower()}

    def find(self, name: str, values: FloatArray) -> str:
        """Why to leave out a column of the tokens, or one of the `DOUBTS`, or nothing."""
        starts, some = self._starts, self._starts[:100]
        if cells.are_stamps(values[:1000]) and cells.are_stamps(values) and np.ptp(values):
            return "a time or step" if cells.TIMELY.search(name) else _STAMP
        head = values[: some[-1] + 1]  # It clears most features, and quickly.
        is_suspect = not (head % 1).any() or 3 * np.sum(np.diff(head) == 0) > len(head)
        is_suspect |= _are_apart(head, some) or _is_monotone(values[self._places[:1000]])
        if len(values) < _LEAST or not (is_suspect or self._is_series) or np.ptp(values) == 0:
            return ""
        values, places = values.copy(), positions_of(np.append(starts, len(values)))
        firsts, is_static = values[starts], not np.diff(values)[places[1:] > 0].any()
        if (values == np.rint(values)).all():
            gaps = np.diff(np.sort(firsts if is_static else values))
            share = 0.9 if is_static else 0.5  # The ages of a few people are often consecutive.
            counts_all = len(gaps) + 1 >= _LEAST and gaps.all() and np.mean(gaps == 1) > share
            counts_each = any((values == places + first).all() for first in (0, 1))
            # A dose may count too, but it does not run on from one sequence into the next.
            runs_on = counts_all and not is_static and len(starts) > 1
            if runs_on or ((counts_all or counts_each) and _COUNTER.search(name)):
                return "a counter"
            if is_static and self._ids is not None and all(map(_is_in, firsts, self._ids)):
                return "the id"
            if counts_all and is_static:
                return _COUNT
        return "" if self._y is None else self._against_labels(name, values, is_static)

    def _against_labels(self, name: str, values: FloatArray, is_static: bool) -> str:
        starts, has_classes = self._starts, self._has_classes
        if self._is_series and has_classes and (np.diff(values)[self._within] > 0).all():
            return OUTCOME  # A clock tells the class, since classes come in runs.
        lows, peaks = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        is_monotone = _is_monotone(values[self._places])
        if not (is_monotone or _are_apart(values, starts)):
            # An outcome may have a stray cell, or be a flag in one row.
            is_constant = (lows == peaks)[np.diff(starts, append=len(values)) > 1]
            is_flag = np.isin(values, (0, 1)).all() and self._is_copy(peaks)
            is_outcome = is_constant.mean() > 0.9 or is_flag
            return OUTCOME if is_outcome and self._relation(peaks)[0] else ""
        is_copy, (is_related, is_close) = self._is_copy(peaks), self._relation(peaks)
        if is_copy and is_static:
            return "the label" if is_related else OUTCOME
        # A measurement may rise through a table, and predict a number that rises with it.
        is_running = is_monotone and (has_classes or is_copy)
        # Where a row is a sample, every feature is constant in it, so an outcome needs more signs.
        is_outcome = len(starts) < len(values) and (has_classes or not self._is_series)
        is_outcome |= is_close or not self._outcomes.isdisjoint(re.split(r"[\W_]", name.lower()))
        return OUTCOME if is_related and (is_running or is_outcome) else ""

    @cached_property
    def _codes(self) -> IntArray:
        return np.unique(self._y, return_inverse=True)[1]

    @cached_property
    def _has_classes(self) -> bool:
        return self._y.dtype.kind not in "iuf" or self._codes.max() < min(len(self._y) // 2 + 1, 20)

    def _is_copy(self, values: FloatArray) -> bool:
        """Whether each sample's value follows from its label."""
        ranked = values[np.argsort(self._codes)]
        is_function = not np.diff(ranked)[np.diff(np.sort(self._codes)) == 0].any()
        return is_function and (self._has_classes or _is_monotone(ranked))

    def _relation(self, values: FloatArray) -> tuple[bool, bool]:
        """Whether they go with the labels beyond chance, and whether they nearly restate them."""
        from scipy import stats  # It is slow to load, and seldom needed.

        codes, n_values = self._codes, len(np.unique(values))
        firsts = np.flatnonzero(np.diff(np.sort(codes), prepend=-1))
        # Among few samples, not even a column that splits the classes would pass the test.
        can_split = len(codes) >= 3 * len(firsts) > 3 and n_values > 2
        if can_split and _are_apart(ranked := values[np.argsort(codes)], firsts):
            medians = [*map(np.median, np.split(ranked, firsts[1:]))]
            if np.ptp(medians):  # A feature that is nearly always zero splits nothing.
                return True, True
        labels = codes if self._has_classes else _binned(self._y)
        counts = stats.contingency.crosstab(_binned(values), labels).count
        if stats.chi2_contingency(counts, correction=False).pvalue >= _CHANCE:
            return False, False
        if self._has_classes:
            return True, n_values <= len(firsts) and stats.contingency.association(counts) > 0.6
        return True, abs(stats.spearmanr(values, codes).statistic) > 0.995


def _are_apart(values: FloatArray, starts: IntArray) -> bool:
    """Whether no two sequences' ranges overlap, as with a second label or a running number."""
    lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    ranked = np.lexsort([highs, lows])
    return bool((highs[ranked][:-1] <= lows[ranked][1:]).all())


def _is_in(number: float, name: object) -> bool:
    return number in map(float, re.findall(r"\d+", str(name)))


def _binned(values: NDArray[Any]) -> NDArray[Any]:
    """A few values as they are, and more by their quartile."""
    if len(np.unique(values)) <= 10:
        return values
    return np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)


def _is_monotone(values: FloatArray) -> bool:
    return bool((np.diff(values) >= 0).all() or (np.diff(values) <= 0).all())
