"""A table as blocks of Arrow columns, and what its cells hold: numbers, flags, text or nothing."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.messages import compose
from rfkernels._reading.request import keyword, quote
from rfkernels.exceptions import UnsupportedError

Column = Any  # A pyarrow.Array.
Content = Literal["numbers", "flags", "text", "nothing"]

MOST_COLUMNS = 20_000

# These patterns are read by both `re` and Arrow. In all but the last two, the decimal is a point.
_SPACES = " '\u2019\u00a0\u202f\u2009"
_MINUS = "\u2212"
_EXPONENT = r"([eE][+-]?\d+)?"
_PLAIN = rf"[+-]?(\d+\.?\d*|\.\d+){_EXPONENT}"
_GROUPED = rf"[+-]?[1-9]\d{{0,2}}(([,{_SPACES}]\d{{3}})+|(,\d\d)+,\d{{3}})(\.\d*)?"
_EITHER = r"[+-]?[1-9]\d{0,2},\d{3}"  # A thousand and more, or a few with three decimals.
_NUMBER_LIKE = rf"[-+{_MINUS}]?[.,]?\d([\d.,]|[{_SPACES}]\d\d\d)*{_EXPONENT}"
_MISSING = r"(?i:|n/?a|[+-]?nan|null|none|missing|<na>|#n/a|#[a-z/0]+[!?]|[-?.])"

_SWAPPED_MARKS = bytes.maketrans(b".,", b",.")


class Rows(NamedTuple):
    columns: list[Column]
    numbers: IntArray  # As the table's owner counts them.


@dataclass(frozen=True)
class Table:
    names: list[str]  # Those of `numbered`, if there is no header.
    blocks: Iterator[Rows]
    n_rows: int  # For a text file, an estimate.
    has_header: bool = True
    indexes: tuple[str, ...] = ()  # The last columns, if they label the rows and are no features.
    usual_decimal: str = "."  # What to expect if the cells do not tell.
    counting: str = ""  # What to say after a row's number.

    def column(self, position: int) -> str:
        is_named = self.has_header and self.names[position]
        return f"column {quote(self.names[position]) if is_named else position}"

    def cell(self, row: int, position: int) -> str:
        return f"row {row}{self.counting}, {self.column(position)}"


def numbered(width: int) -> list[str]:
    """Names that match between two tables without a header only if they are equally wide."""
    return [f"column {position} of {width}" for position in range(width)]


def check_width(width: int) -> None:
    if width > MOST_COLUMNS:
        raise UnsupportedError(f"it has {width:,} columns, and the limit is {MOST_COLUMNS:,}")


class Notation(NamedTuple):
    decimal: str
    is_stated: bool  # Only then is 1,234 taken for a thousand and more.


def looks_like_number(cell: str) -> bool:
    return re.fullmatch(_NUMBER_LIKE, cell) is not None


def looks_missing(cell: str) -> bool:
    return re.fullmatch(_MISSING, cell) is not None


def looks_like_value(cell: str) -> bool:
    """Whether it may stand in a column of numbers, rightly or not, and so is no name."""
    is_infinite = cell.lower().lstrip("+-") == "inf"
    return looks_like_number(cell) or is_infinite or (cell != "" and looks_missing(cell))


def is_text(column: Column) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def trimmed(column: Column) -> Column:
    return pc.utf8_trim_whitespace(column.fill_null("")) if is_text(column) else column


def matches(column: Column, pattern: str) -> BoolArray:
    found = pc.match_substring_regex(column, f"^({pattern})$")
    return np.asarray(found.to_numpy(zero_copy_only=False), dtype=bool)


def is_blank(column: Column) -> BoolArray:
    blank = pc.equal(trimmed(column), "") if is_text(column) else column.is_null(nan_is_null=True)
    return np.asarray(blank.to_numpy(zero_copy_only=False), dtype=bool)


def is_missing(column: Column) -> BoolArray:
    return matches(trimmed(column), _MISSING) if is_text(column) else is_blank(column)


def content_of(column: Column) -> Content:
    """Judge by the majority, so that a bad cell does not turn its column into text."""
    present = np.count_nonzero(~is_missing(column))
    if not present:
        return "nothing"
    if not is_text(column):
        kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
        return "numbers" if any(is_kind(column.type) for is_kind in kinds) else "text"
    cells = trimmed(column)
    amount = f"[$€£]? ?({_PLAIN}|{_GROUPED}) ?[%$€£]?|(?i:[+-]?inf)"
    cells = pc.replace_substring(cells, _MINUS, "-")
    if 2 * np.sum(matches(cells, amount) | matches(_swap_marks(cells), amount)) >= present:
        return "numbers"
    return "flags" if 2 * matches(cells, "(?i:true|false)").sum() >= present else "text"


def find_notation(columns: Iterable[Column], usual: str) -> Notation:
    """Go by the cells that can be read in one way only."""
    texts = [trimmed(column[:1000]).cast(pa.string()) for column in columns if is_text(column)]
    cells = pa.concat_arrays([pa.array([], pa.string()), *texts])
    point, comma = (
        np.isfinite(to_numbers(cells, Notation(mark, is_stated=True))).sum() for mark in ".,"
    )
    return Notation(usual if point == comma else "." if point > comma else ",", is_stated=False)


def to_numbers(column: Column, notation: Notation) -> FloatArray:
    """The value of each cell, which is not finite if the cell is no finite number."""
    if not is_text(column):
        return np.asarray(column.to_numpy(zero_copy_only=False), dtype=np.float64)
    if notation.decimal == ",":
        column = _swap_marks(column)
    with suppress(pa.ArrowInvalid):
        return _cast(column)
    column = trimmed(column)
    with suppress(pa.ArrowInvalid):
        return _cast(column)
    column = pc.replace_substring(column, _MINUS, "-")
    valid = matches(column, f"{_PLAIN}|{_GROUPED}")
    if not notation.is_stated:
        valid &= ~matches(column, _EITHER)
    digits = pc.replace_substring_regex(column, f"[,{_SPACES}]|^\\+", "")
    return _cast(pc.if_else(pa.array(valid), digits, "nan"))


def to_flags(column: Column) -> FloatArray:
    cells = trimmed(column)
    return np.select([matches(cells, "(?i:true)"), matches(cells, "(?i:false)")], [1, 0], np.nan)


def fault(cell: object) -> str:
    """Say why a cell is not a number."""
    if cell is None:
        return "the value is missing"
    text = str(cell).strip()
    if looks_missing(text):
        return f"the value is missing ({quote(text)})" if text else "the cell is empty"
    if re.fullmatch(_EITHER, text.replace(".", ",")):
        template = "the mark in {} may set off decimals or thousands. Give the decimal mark as {}"
        return compose(template, quote(text), keyword("decimal"))
    if looks_like_number(text) and re.search("[.,]", text) and not re.search("[eE]", text):
        template = "{} is not a number with the table's decimal mark, which {} sets"
        return compose(template, quote(text), keyword("decimal"))
    if re.search("[%$€£]", text):
        template = "{} is not a finite number. Remove the unit, or leave it out of {}"
        return compose(template, quote(text), keyword("columns"))
    return f"{quote(text)} is not a finite number"


def _cast(column: Column) -> FloatArray:
    return np.asarray(column.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _swap_marks(column: Column) -> Column:
    """Exchange points and commas, in one pass over the column's bytes."""
    if column.offset:  # Its buffer may be that of a far longer column.
        column = pa.concat_arrays([column])
    valid, offsets, data = column.buffers()
    swapped = pa.py_buffer(bytes(data or b"").translate(_SWAPPED_MARKS))
    return pa.Array.from_buffers(column.type, len(column), [valid, offsets, swapped])
