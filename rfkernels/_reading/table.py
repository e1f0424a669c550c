"""A table of Arrow columns, which are found by name or by number."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rfkernels._base.checks import BoolArray, IntArray
from rfkernels._base.columns import normalise_name
from rfkernels._reading import cells
from rfkernels._reading.request import listing, quote, refusal, said
from rfkernels.exceptions import ParameterError


@dataclass
class Table:
    names: list[str]
    columns: list[cells.Column]
    numbers: IntArray  # Of the rows, as their owner counts them.
    row: str = "row {}"
    has_header: bool = True
    n_indexes: int = 0  # The last columns may be pandas' index, and have no number.
    notation: cells.Notation = cells.POINT
    delimiter: str = ""

    def title(self, at: int) -> str | int:
        return self.names[at] if self.has_header and self.names[at] else at

    def check(self, at: int, is_bad: BoolArray, fault: str = "") -> None:
        """Refuse the first bad cell of a column. By default, its fault is to be no number."""
        if is_bad.any():
            row = int(is_bad.argmax())
            place = f"{self.row.format(self.numbers[row])}, column {self.title(at)!r}"
            is_edge = is_bad.sum() == 1 < len(is_bad) and row in (0, len(is_bad) - 1)
            hint = f". If this is a row of {'totals' if row else 'units'}, delete it"
            fault = fault or cells.fault(self.columns[at][row].as_py())
            raise refusal("{}: {}{}", place, fault, hint if is_edge and self.delimiter else "")

    def to_numbers(self, at: int) -> cells.Column:
        content = cells.content_of(column := self.columns[at])
        if content not in ("numbers", "nothing") and not cells.is_text(column):
            raise refusal("column {!r} holds {}, not numbers", self.title(at), quote(column.type))
        if content == "flags":
            flags = [cells.matches(column, f"(?i:{word})") for word in ("true", "false")]
            column = pa.chunked_array([np.select(flags, [1.0, 0.0], np.nan)])
        elif column.type != pa.float64():
            column = pa.chunked_array([cells.to_numbers(column, self.notation)])
        if column.null_count or not np.isfinite(pc.sum(column).as_py()):  # The sum is quick.
            self.check(at, ~np.isfinite(np.asarray(column)))
        self.columns[at] = column  # So it is held once.
        return column

    def read_lists(self, at: int) -> None:
        """Turn text into lists, if that is what it spells. SMILES such as [13C].[2H] do not."""
        some = self.columns[at][:100]
        if cells.matches(some, r"""\[[\s\[]*[-\d'"](?s:.*)\]""").mean() < 0.5:
            return
        lists = [*map(cells.read_list, cells.trimmed(self.columns[at]).to_pylist())]
        kinds = [str(each.type).replace("int64", "double") for each in lists]
        usual, is_spaced = mode(kinds), cells.matches(some, r"(?s:.*[,\s].*)").any()
        if usual == "null" and is_spaced:
            self.check(at, np.array(kinds) == usual, "the list is damaged or abridged")
        if is_spaced or "null" not in kinds:  # A bad cell matters only if the column is used.
            pairs = zip(lists, kinds, strict=True)
            self.columns[at] = pa.chunked_array(
                [[x.as_py() if k == usual else None for x, k in pairs]]
            )

    def to_lists(self, at: int, like: int | None) -> Any:
        """An array for each row: as long as in the column `like`, or else all of one length."""
        if cells.content_of(column := self.columns[at]) != "lists":
            raise refusal("column {!r} holds no lists, as the other `columns` do", self.title(at))
        lengths = np.asarray(pc.list_value_length(column).fill_null(0))
        wanted = lengths[0] if like is None else pc.list_value_length(self.columns[like]).to_numpy()
        other = "the first" if like is None else f"that in {self.title(like)!r}"
        self.check(at, lengths == 0, "the list is empty, missing or damaged")
        self.check(at, lengths != wanted, f"the list is not as long as {other}")
        return np.asarray(column)

    def encoded(self, at: int) -> tuple[cells.Column, IntArray]:
        if self.columns[at].type.num_fields:
            raise refusal("column {!r} holds lists, not single values", self.title(at))
        return cells.encoded(self.columns[at])

    def find(self, keys: Any, asker: str) -> list[int]:
        """The columns that a key, or a list of keys, names. A key may be "a,b", "a..b" or "2-9"."""
        if keys is None or keys is False:
            return []
        if np.iterable(keys) and not isinstance(keys, str):
            return [at for key in keys for at in self.find(key, asker)]
        if not isinstance(keys, str | Integral):
            raise refusal(asker + " takes a name or number, not {}", keys, kind=ParameterError)
        text, width = str(keys), len(self.names) - self.n_indexes
        if found := self._places.get(text) or self._places.get(f" {normalise_name(text)}"):
            if len(found) > 1:
                raise refusal("{} columns are named {}. Rename the others", len(found), quote(text))
            return found[:]
        # Among columns named 0, 1, 2, a number that is no name must not count places.
        counts = "-" in text or not {"0", "1"} & self._places.keys()
        if re.fullmatch(r" *-?\d{1,9} *", text) and counts and -width <= int(text) < width:
            return [int(text) % width]
        if "," in text:
            return self.find(filter(str.strip, text.split(",")), asker)
        if ends := re.fullmatch(r"(.+)\.\.(.+)", text) or re.fullmatch(r" *(\d+)-(\d+) *", text):
            start, *_, stop = self.find(ends.groups(), asker)
            if start <= stop:
                return list(range(start, stop + 1))
        fault = "runs backwards" if ends else said("is not there. {}", self.offer())
        template = asker + " needs the column {}, which {}"
        raise refusal(template, quote(text), fault, kind=ParameterError)

    def offer(self) -> str:
        if not self.has_header:
            return (
                f"No header was found, so the columns go by number, from 0 to {len(self.names) - 1}"
            )
        may_be_miscut = self.delimiter and re.search("[,;:|\t]", "".join(self.names))
        hint = said(". To cut them elsewhere, give `delimiter`") if may_be_miscut else ""
        return said("The columns are {}{}", listing(self.names), hint)

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        """By exact name, and after a space by loose name."""
        places = defaultdict(list)
        for at, name in enumerate(self.names):
            places[name].append(at)
            places[f" {normalise_name(name)}"].append(at)
        return places
