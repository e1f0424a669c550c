"""Put the rows of each sequence in order, by the columns given or by one that clearly is a time."""

import re

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._reading import cells
from rfkernels._reading.request import ReadOptions, listing, refusal, said
from rfkernels._reading.table import Table

_UNIT = r"([ _(\[]+(s|ms|us|ns|sec|seconds|min|minutes|h|hours|utc|gmt|local)\W*)?"
_TIME = re.compile(rf"(?i)(date|date.?time|time|time.?stamp){_UNIT}")
# These are steps only if they count. A capital T is a temperature.
_STEP = re.compile(r"t|(?i:(time.?)?step|time.?i\w*x|frame|pos(ition)?|order|visit|year|.*_date)")
# Names that say when a row came about, as birth_date and due do not. An index may have no name.
_OF_THE_ROW = re.compile(
    r"(?i)(date|time|stamp|day|week|month|quarter|year|period|t|ts|ds|dt|unix|epoch|when|at|on|of"
    r"|step|index|idx|frame|pos|position|order|visit|event|seen|obs|observ(ed|ation)|sampled?"
    r"|measure(d|ment)|collect(ed|ion)|recorded|logged|created|transaction|purchase|invoice|trade"
    rf"|datum|fecha|none|level_0|[ _.-])*{_UNIT}"
)
_CALENDAR = ("year", "quarter", "month", "day", "date", "hour", "time", "minute", "second")
_CALENDAR_STARTS = ["year", "quarter"], ["year", "month"], ["date", "hour"], ["date", "time"]
_NO_TIME = said("it is no number or date to order the rows by. Mend it, or say `order=False`")
_TWO_WAYS = (
    "the dates in {} read two ways. Say `dayfirst=True` or `dayfirst=False`, or write them as "
    "2024-01-31"
)


class Order:
    """The order of a table's rows. `owners` are their sequences."""

    def __init__(self, table: Table, request: ReadOptions, owners: IntArray) -> None:
        self._table, self._request, self._owners = table, request, owners
        self._rows = np.sort(owners * len(owners) + np.arange(len(owners))) % len(owners)
        self._within = np.diff(owners[self._rows]) == 0
        self._known: dict[int, list[FloatArray]] = {}

    def find(self, contents: dict[int, str]) -> tuple[list[str], list[int], IntArray]:
        """The names of the columns that order the rows, those of all times, and the rows."""
        table = self._table
        order = times = table.find(self._request.order, "`order`")
        if self._request.order is None and self._within.any():
            times = [at for at in contents if self._is_time(at, contents[at])]
            if not ((order := self._calendar(contents)) and {*times} <= {*order}):
                for at in filter(self._is_followed, order := times):
                    return [table.names[at]], times, self._rows
                if len(times) > 1 or any(map(self._is_doubtful, times)):
                    template = (
                        "the rows are not in the order of {}. Give `order`, or say `order=False`"
                    )
                    raise refusal(template, listing(map(table.title, times)))
        return [table.names[at] for at in order], times, self._sorted(order)

    def _sorted(self, order: list[int]) -> IntArray:
        table, readings = self._table, [self._keys(at) for at in order]
        for at, each in zip(order, readings, strict=True):
            is_number = cells.content_of(table.columns[at]) == "numbers"
            table.check(at, np.isnan(each[0]), "" if is_number else _NO_TIME)
        if not order or (len(order) == 1 and self._is_followed(order[0])):
            return self._rows
        n_ways = max(map(len, readings))
        ways = ([each[way % len(each)] for each in readings[::-1]] for way in range(n_ways))
        rows, *others = (np.lexsort([*keys, self._owners]) for keys in ways)
        if any((rows != other).any() for other in others):
            raise refusal(_TWO_WAYS, listing(map(table.title, order)))
        for at, each in zip(order, readings, strict=True):
            if lack := cells.lack_of_times(table.columns[at], each[0]):
                template = "the dates in {!r} do not tell their {}. Mend them, or say `order=False`"
                raise refusal(template, table.title(at), lack)
        return rows

    def _calendar(self, contents: dict[int, str]) -> list[int]:
        """The parts of one time, such as a year and a month, or a date and a time of day."""
        usable = (at for at in contents if contents[at] in ("numbers", "dates"))
        known = {self._table.names[at].lower(): at for at in usable}
        parts = [name for name in _CALENDAR if name in known]
        is_clock = "time" not in known or contents[known["time"]] == "dates"
        return [known[name] for name in parts] if is_clock and parts[:2] in _CALENDAR_STARTS else []

    def _keys(self, at: int) -> list[FloatArray]:
        if cells.content_of(column := self._table.columns[at]) == "numbers":
            return [cells.to_numbers(column, self._table.notation)]
        self._known[at] = self._known.get(at) or cells.to_times(column, self._request.dayfirst)
        return self._known[at]

    def _is_followed(self, at: int) -> bool:
        """Whether the rows are in its order. Many rows do not follow a wrong reading by chance."""
        rises = [
            np.isfinite(key).mean() > 0.5 and not (np.diff(key[self._rows])[self._within] < 0).any()
            for key in self._keys(at)
        ]
        return any(rises) if self._within.sum() >= 10 else all(rises)

    def _steps(self, key: FloatArray) -> FloatArray:
        """From each value to the next larger one of its sequence."""
        return np.asarray(np.diff(key[np.lexsort([key, self._owners])])[self._within])

    def _is_time(self, at: int, content: str) -> bool:
        name, column = self._table.names[at], self._table.columns[at]
        is_named = _TIME.fullmatch(name)
        if content == "dates" or (is_named and content == "text"):
            varies = np.diff(self._table.encoded(at)[1][self._rows])[self._within].any()
            return bool(
                varies and cells.matches(column, r".*\d\D+\d.*").any() | (content == "dates")
            )
        if content != "numbers" or not (_STEP.fullmatch(name) or cells.TIMELY.search(name)):
            return False
        steps = self._steps(key := self._keys(at)[0])
        if is_named or cells.are_stamps(key):
            return bool(np.mean(steps == 0) <= 0.5)
        is_count = steps.all() and not (key % 1).any() and self._is_followed(at)
        return bool(_STEP.fullmatch(name) and (is_count or _are_even(steps)))

    def _is_doubtful(self, at: int) -> bool:
        """Whether sorting could spoil a right order."""
        name, column = self._table.names[at].lower(), self._table.columns[at]
        if not _OF_THE_ROW.fullmatch(name):
            return True
        if cells.content_of(column) != "numbers":  # A time of day may pass midnight.
            return bool(cells.matches(column[:10], cells.CLOCK).any())
        # A "time" with no grid may be a measurement, and a "date" may start with its day.
        [key] = self._keys(at)
        is_stamp = "stamp" in name or cells.are_stamps(key) or ("date" in name and key.max() < 1e5)
        is_shared = 2 * len(np.unique(key)) <= len(key) and "date" not in name
        return not (is_stamp or is_shared or _are_even(self._steps(key)))


def _are_even(steps: FloatArray) -> bool:
    """Whether most steps are equal, and none is far longer."""
    usual = np.sort(steps)[len(steps) // 2]
    return bool(usual > 0 and np.isclose(steps, usual).mean() > 0.5 and steps.max() <= 10 * usual)
