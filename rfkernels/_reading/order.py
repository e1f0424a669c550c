"""Put the rows of each sequence in order, by the columns given or by one that clearly is a time."""

import re

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._reading import cells
from rfkernels._reading.request import ReadOptions, listing, refusal, said
from rfkernels._reading.table import Table

_UNIT = r"([ _(\[]+(s|ms|sec|seconds|min|minutes|h|hours|utc)\W*)?"
_TIME = re.compile(rf"(?i)(date|date.?time|time|time.?stamp){_UNIT}")
# These are steps only if they count. A capital T is a temperature.
_STEP = re.compile(r"t|(?i:(time.?)?step|time.?i\w*x|frame|pos(ition)?|order|visit|year|.*_date)")
_CALENDAR = ("year", "quarter", "month", "day", "date", "hour", "time", "minute", "second")
_CALENDAR_STARTS = ["year", "quarter"], ["year", "month"], ["date", "hour"], ["date", "time"]
_NO_TIME = said("it is no number or date to order the rows by. Mend it, or say `order=False`")


class Order:
    """The order of a table's rows. `owners` are their sequences."""

    def __init__(self, table: Table, request: ReadOptions, owners: IntArray) -> None:
        self._table, self._request, self._owners = table, request, owners
        self._rows = np.argsort(owners, kind="stable")
        self._within = np.diff(owners[self._rows]) == 0

    def find(self, contents: dict[int, str]) -> tuple[list[str], list[int], IntArray]:
        """The names of the columns that order the rows, those of all times, and the rows."""
        table = self._table
        order = times = table.find(self._request.order, "`order`")
        if self._request.order is None and self._within.any():
            times = [at for at in contents if self._is_time(at, contents[at])]
            parts = self._calendar(contents)
            order = parts if parts and {*times} <= {*parts} else self._choose(times)
        readings = [self._keys(at) for at in order]
        if self._request.order is None and len(order) == 1 and all(map(self._rises, readings[0])):
            return [table.names[order[0]]], times, self._rows
        for at, each in zip(order, readings, strict=True):
            table.check(at, np.isnan(each[0]), _NO_TIME)
        ways = ([each[way] for each in readings[::-1]] for way in (0, -1))
        rows, other = (np.lexsort([*keys, self._owners]) if keys else self._rows for keys in ways)
        if (rows != other).any():
            template = "the dates in {} read two ways. Say `dayfirst=True` or `dayfirst=False`"
            raise refusal(template, listing(map(table.title, order)))
        return [table.names[at] for at in order], times, rows

    def _calendar(self, contents: dict[int, str]) -> list[int]:
        """The parts of one time, such as a year and a month, or a date and a time of day."""
        usable = (at for at in contents if contents[at] in ("numbers", "dates"))
        known = {self._table.names[at].lower(): at for at in usable}
        parts = [name for name in _CALENDAR if name in known]
        is_clock = "time" not in known or contents[known["time"]] == "dates"
        return [known[name] for name in parts] if is_clock and parts[:2] in _CALENDAR_STARTS else []

    def _choose(self, times: list[int]) -> list[int]:
        for at in times:
            if all(map(self._rises, self._keys(at))):
                return [at]
        if len(times) > 1 or any(map(self._is_doubtful, times)):
            template = "the rows are not in the order of {}. Give `order`, or say `order=False`"
            raise refusal(template, listing(map(self._table.title, times)))
        return times

    def _keys(self, at: int) -> list[FloatArray]:
        if cells.content_of(column := self._table.columns[at]) == "numbers":
            return [cells.to_numbers(column, self._table.notation)]
        return cells.to_times(column, self._request.dayfirst)

    def _rises(self, key: FloatArray) -> bool:
        falls = np.diff(key[self._rows])[self._within] < 0
        return bool(np.isfinite(key).mean() > 0.5 and not falls.any())

    def _steps(self, key: FloatArray) -> FloatArray:
        """From each value to the next larger one of its sequence."""
        return np.asarray(np.diff(key[np.lexsort([key, self._owners])])[self._within])

    def _is_time(self, at: int, content: str) -> bool:
        name, column = self._table.names[at], self._table.columns[at]
        is_named = _TIME.fullmatch(name)
        if content == "dates" or (is_named and content == "text"):
            varies = np.diff(self._table.encoded(at)[1][self._rows])[self._within].any()
            return bool(
                varies and (content == "dates" or cells.matches(column, r".*\d\D+\d.*").any())
            )
        if content != "numbers" or not (is_named or _STEP.fullmatch(name)):
            return False
        steps = self._steps(key := self._keys(at)[0])
        if is_named:
            return bool(np.mean(steps == 0) <= 0.5)
        is_count = steps.all() and not (key % 1).any() and (self._rises(key) or _are_days(key))
        return bool(is_count or _are_even(steps))

    def _is_doubtful(self, at: int) -> bool:
        """Whether sorting could spoil a right order."""
        if cells.content_of(column := self._table.columns[at]) == "numbers":
            # A "time" with no grid may be a measurement, and a "date" may start with its day.
            [key], name = self._keys(at), self._table.names[at].lower()
            is_stamp = "stamp" in name or key.min() > 1e9 or ("date" in name and key.max() < 1e5)
            is_shared = 2 * len(np.unique(key)) <= len(key) and "date" not in name
            return not (is_stamp or is_shared or _are_days(key) or _are_even(self._steps(key)))
        # A time of day may pass midnight, a short year may come first, and zones may change.
        texts = "\n".join(map(str, self._table.encoded(at)[0][:1000].to_pylist()))
        short = re.findall(r"(?m)^(\d\d?)[-/.]\d\d?[-/.](\d\d)\b", texts)
        may_be_year_first = short and len({a for a, _ in short}) <= len({b for _, b in short})
        zones = {*re.findall(r"(?m) [A-Z]{2,3}T$", texts)}
        is_clock = cells.matches(column[:10], cells.CLOCK).any()
        return bool(is_clock or may_be_year_first or len(zones) > 1)


def _are_even(steps: FloatArray) -> bool:
    """Whether most steps are equal, and none is far longer."""
    usual = np.sort(steps)[len(steps) // 2]
    return bool(usual > 0 and np.isclose(steps, usual).mean() > 0.5 and steps.max() <= 10 * usual)


def _are_days(key: FloatArray) -> bool:
    """Whether they are dates such as 20240131."""
    return bool(((key > 18e6) & (key < 22e6) & (key // 100 % 100 <= 12) & (key % 100 <= 31)).all())
