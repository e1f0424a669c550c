"""Tell from their values which column orders the rows, and which would leak the labels."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import positions_of
from rfkernels._reading import cells
from rfkernels._reading.request import ReadOptions, listing, refusal, said
from rfkernels._reading.table import Table

# Hours, days and months are not among these, since they start again.
_TIME = re.compile(r"(date|date.?time|time|time.?stamp)([ _(\[]+(s|ms|sec|min|h|utc)\W*)?", re.I)
_STEP = re.compile(r"t|(time.?)?step|frame|pos|position|order|visit|year", re.I)
_NO_TIME = said("it is no number or date to order the rows by. Mend it, or say `order=False`")
_LEAST = 12  # Among fewer values, a measurement may look like a counter by chance.
_CHANCE = 0.01  # That a column which is unrelated to the labels is asked about.


def find_order(
    table: Table, request: ReadOptions, contents: dict[int, str], owners: IntArray
) -> tuple[list[str], list[int], IntArray]:
    """The names of the columns that order the rows, those of all times, and the ordered rows."""
    rows, order = np.argsort(owners, kind="stable"), table.find(request.order, "`order`")
    within, times = np.diff(owners[rows]) == 0, order

    def keys(at: int) -> list[FloatArray]:
        if cells.content_of(column := table.columns[at]) == "numbers":
            return [cells.to_numbers(column, table.notation)]
        return cells.to_times(column, request.dayfirst)

    def is_time(at: int) -> bool:
        named, is_step = (each.fullmatch(table.names[at]) for each in (_TIME, _STEP))
        if contents[at] == "dates" or (named and contents[at] == "text"):
            return bool(np.diff(table.encoded(at)[1][rows])[within].any())
        if contents[at] != "numbers" or not (named or (is_step and _are_whole(keys(at)[0]))):
            return False
        [values] = keys(at)
        ties = np.mean(np.diff(values[np.lexsort([values, owners])])[within] == 0)
        return bool(ties <= (0.5 if named else 0))

    def is_sorted(key: FloatArray) -> bool:
        return np.isfinite(key).mean() > 0.5 and not (np.diff(key[rows])[within] < 0).any()

    def is_doubtful(at: int) -> bool:
        """A time of day may pass midnight, and a "time" with no grid may be a measurement."""
        if contents[at] != "numbers":
            return bool(cells.matches(table.columns[at][:10], cells.CLOCK).any())
        has_grid = _are_whole(key := keys(at)[0]) or 2 * len(np.unique(key)) <= len(key)
        return not (has_grid or re.search("(?i)date|stamp", table.names[at]))

    if request.order is None and within.any():
        order = times = list(filter(is_time, contents))
        for at in times:
            if all(map(is_sorted, keys(at))):
                return [table.names[at]], times, rows
        if len(times) > 1 or any(map(is_doubtful, times)):
            template = "the rows are not in the order of {}. Give `order`, or say `order=False`"
            raise refusal(template, listing(map(table.title, times)))
    readings = [keys(at) for at in order]
    for at, each in zip(order, readings, strict=True):
        table.check(at, np.isnan(each[0]), _NO_TIME)
    if order:
        rows, other = (np.lexsort([*(k[way] for k in readings[::-1]), owners]) for way in (0, -1))
        if (rows != other).any():
            template = "the dates in {} read two ways. Say `dayfirst=True` or `dayfirst=False`"
            raise refusal(template, listing(map(table.title, order)))
    return [table.names[at] for at in order], times, rows


class Leaks:
    """Tells what a column is, if it may be no feature. `rows` is the order of the table's rows."""

    def __init__(self, rows: IntArray, owners: IntArray, labels: Any, ids: Any) -> None:
        begins = np.diff(owners[rows], prepend=-1) != 0
        if labels is not None:  # For windows, each run of one label counts as a sequence.
            begins[1:] |= (ordered := labels[rows])[1:] != ordered[:-1]
        self._rows, self._starts = rows, np.flatnonzero(begins)
        self._y = None if labels is None else labels[rows[begins]]
        self._ids = None if ids is None else ids[owners[rows[begins]]]

    def find(self, column: FloatArray) -> str:
        rows, starts, some = self._rows, self._starts, self._starts[:100]
        head = column[rows[: some[-1] + 1]]  # It clears most features, and quickly.
        is_suspect = _are_whole(head) or _are_apart(head, some) or _is_monotone(column[:1000])
        if len(rows) < _LEAST or not is_suspect or np.ptp(column) == 0:
            return ""
        values, places = column[rows], positions_of(np.append(starts, len(rows)))
        firsts, is_static = values[starts], not np.diff(values)[places[1:] > 0].any()
        if _are_whole(values):
            gaps = np.diff(np.sort(firsts if is_static else values))
            counts_all = len(gaps) + 1 >= _LEAST and gaps.all() and np.median(gaps) == 1
            if counts_all or any((values == places + first).all() for first in (0, 1)):
                return "a counter"
            if is_static and self._ids is not None and all(map(_is_in, firsts, self._ids)):
                return "the id"
        if self._y is None or 2 * len(starts) < _LEAST:
            return ""
        if not (_is_monotone(column) or _are_apart(values, starts)):
            return ""
        is_copy, is_related = _compare(firsts, self._y)
        if is_copy and is_static:
            return "the label" if is_related else "unclear"
        # Where a row is a sample, every feature is constant within it, so that is no sign.
        return "unclear" if is_related and (places.any() or _is_monotone(column)) else ""


def _are_apart(values: FloatArray, starts: IntArray) -> bool:
    """Whether no two sequences' ranges overlap, as with a second label or a running number."""
    lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    ranked = np.lexsort([highs, lows])
    return bool((highs[ranked][:-1] <= lows[ranked][1:]).all())


def _compare(values: FloatArray, y: NDArray[Any]) -> tuple[bool, bool]:
    """Whether the values follow from the labels, and whether they go with them beyond chance."""
    from scipy.stats import contingency  # It is slow to load, and seldom needed.

    codes = np.unique(y, return_inverse=True)[1]
    has_classes = y.dtype.kind not in "iuf" or codes.max() < min(len(y) // 2, 20)
    ranked = values[np.argsort(codes)]
    is_copy = not np.diff(ranked)[np.diff(np.sort(codes)) == 0].any()
    is_copy &= has_classes or _is_monotone(ranked)
    counts = contingency.crosstab(_binned(values), codes if has_classes else _binned(y)).count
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
