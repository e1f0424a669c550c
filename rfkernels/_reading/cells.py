"""What the cells of an Arrow column hold: numbers, dates or names."""

import ast
import re
import unicodedata
from contextlib import suppress
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.ids import id_key
from rfkernels._reading.request import quote, said

Column = Any  # A pyarrow.ChunkedArray.

# These patterns are read by both `re` and Arrow.
_SPACES = " '\u2019\u00a0\u202f\u2009"
PLAIN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_GROUPED = rf"[+-]?[1-9]\d{{0,2}}(([,{_SPACES}]\d{{3}})+|(,\d\d)+,\d{{3}})(\.\d*)?"
_EITHER = r"[+-]?[1-9]\d{0,2},\d{3}"  # A thousand and more, or a few with three decimals.
NUMBER_LIKE = rf"[-+−]?[.,]?\d([\d.,]|[{_SPACES}]\d\d\d)*([eE][+-]?\d+)?"
MISSING = r"(?i:|n/?a|[+-]?nan|null|none|missing|<na>|#n/a|#[a-z/0]+[!?]|[-?.])"
CLOCK = r"\d\d?:\d\d[\d:.,]*(?i: ?[ap]m)?"
_MONTH = f"(?i:{'|'.join(chain(*dateutil.parser.parserinfo.MONTHS))})"
_DAY = r"\d\d?[-/.] ?\d\d?[-/.] ?\d\d(\d\d)?|\d{4}[-/.]\d\d?[-/.]\d\d?|(19|20)\d\d-[01]\d"
_LEAD = rf"(?i:{'|'.join(chain(*dateutil.parser.parserinfo.WEEKDAYS))}|{CLOCK}),? "
_DATE = rf"({_LEAD})?({_DAY})([ T,].*)?|(\w+,? )?(\d+\S*[ -])?{_MONTH}[-., ]+\d.*|{CLOCK}"
# Of a date that starts with no long year. A weekday or a time of day may stand before it.
_FIELDS = re.compile(r"(?:\D+|\d+:[\d:]+\D+)?(\d\d?)([-/. ]) ?(\d\d?)\2 ?(\d+)")
TIMELY = re.compile(r"(?i)time|date|stamp|epoch|unix|created|(^|[ _])(t|ts|dt|at|day|when)($|[ _])")

_FIFTY_YEARS = 50 * 365 * 86_400


class Notation(NamedTuple):
    decimal: str = "."
    is_certain: bool = False  # Only then is 1,234 taken for a thousand and more.
    is_unknown: bool = False  # Then 1.234 is not taken for a fraction either.


POINT = Notation()


def plain(column: Column) -> Column:
    """The column in a type that every function of Arrow takes."""
    if pa.types.is_dictionary(column.type):
        return plain(column.cast(column.type.value_type))
    if re.match(r"null|(\w*_)?(string|binary)|timestamp.*tz=", str(column.type)):
        with suppress(pa.ArrowException):  # Bytes need not be text.
            return column.cast(pa.large_string())
    if isinstance(column.type, pa.FixedShapeTensorType):
        return pa.chunked_array([column.combine_chunks().to_numpy_ndarray().tolist()])
    if re.match(r"extension<(?!.*Array)|(\w*_)?binary", str(column.type)):
        texts = [None if cell is None else str(cell) for cell in column.to_pylist()]
        return pa.chunked_array([texts], pa.large_string())
    if isinstance(column.type, pa.BaseExtensionType):  # Hugging Face's arrays are nested lists.
        return pa.chunked_array([chunk.storage for chunk in column.chunks])
    is_half = pa.types.is_float16(column.type)
    return pa.chunked_array([np.asarray(column).astype(float)]) if is_half else column


def read_list(text: str) -> Any:
    """A list or an array as pandas writes it to CSV, or a null."""
    text = text if "," in text else re.sub(r"""(?<=[\d.'"\]])\s+(?=[-\d'"\[])""", ",", text)
    with suppress(SyntaxError, ValueError, TypeError, OverflowError, RecursionError):
        return pa.scalar(ast.literal_eval(text))
    return pa.scalar(None)


def is_text(column: Column) -> bool:
    return bool(column.type == pa.large_string())


def trimmed(column: Column) -> Column:
    return pc.utf8_trim_whitespace(column.fill_null(""))


def matches(column: Column, pattern: str) -> BoolArray:
    """Whether each cell is such text. A cell of another type can only match as an empty one."""
    if not is_text(column):
        is_null: BoolArray = np.asarray(column.is_null(nan_is_null=True))
        return is_null & bool(re.fullmatch(pattern, ""))
    return np.array(pc.match_substring_regex(trimmed(column), f"^({pattern})$"))


def content_of(column: Column) -> str:
    """Judge by the majority, so that a bad cell does not turn its column into text."""
    if not len(some := column[:1000].filter(~matches(column[:1000], MISSING))):
        some = column.filter(~matches(column, MISSING))[:1000]
    if not len(some) or not is_text(column):
        kinds = {"numbers": "u?int|.*float$|double|decimal|bool", "dates": "date|time|duration"}
        kinds = {"lists": r"\w*list", "nothing": "" if not len(some) else "null", **kinds}
        return next((kind for kind in kinds if re.match(kinds[kind], str(column.type))), "other")
    numbers = rf"[$€£]? ?{NUMBER_LIKE} ?[%$€£]?|(?i:[+-]?inf)"
    kinds = {"dates": _DATE, "numbers": numbers, "flags": "(?i:true|false)"}
    return next((kind for kind in kinds if matches(some, kinds[kind]).mean() >= 0.5), "text")


def find_notation(columns: list[Column], ids: Any, stated: Any, delimiter: str = "") -> Notation:
    """Go by the cells that can be read in one way only."""
    texts = [each[:1000] for at, each in enumerate(columns) if is_text(each) and at not in ids]
    cells = pa.chunked_array([chunk for each in texts for chunk in each.chunks], pa.large_string())
    point, comma = (np.isfinite(to_numbers(cells, Notation(mark, True))) for mark in ".,")
    points, commas = np.sum(point & ~comma), np.sum(comma & ~point)
    if stated or points != commas:
        decimal = stated or ("." if points > commas else ",")
        return Notation(decimal, is_certain=bool(stated or 0 in (points, commas)))
    return Notation(",", is_unknown=True) if delimiter == ";" else POINT


def to_numbers(column: Column, notation: Notation) -> FloatArray:
    """The value of each cell, which is not finite if the cell is no finite number."""
    if pa.types.is_decimal(column.type):  # Arrow's direct cast is not correctly rounded.
        column = column.cast(pa.string())
    elif is_text(column) and notation.decimal == ",":
        if notation.is_unknown:
            column = pc.if_else(matches(column, _EITHER), "", column)
        for old, new in (".", "\0"), (",", "."), ("\0", ","):
            column = pc.replace_substring(column, old, new)
    with suppress(pa.ArrowInvalid):
        return np.asarray(column.cast(pa.float64(), safe=False))
    column = pc.replace_substring(trimmed(column), "−", "-")
    valid = matches(column, f"{PLAIN}|{_GROUPED}")
    valid &= notation.is_certain or ~matches(column, _EITHER)
    digits = pc.replace_substring_regex(column, f"[,{_SPACES}]|^\\+", "")
    return np.asarray(pc.if_else(valid, digits, "nan").cast(pa.float64()))


def to_times(column: Column, dayfirst: bool | None) -> list[FloatArray]:
    """The time of each cell, or NaN, for each order of day, month and year that the cells allow."""
    for kind in [pa.timestamp("us"), pa.timestamp("us", "UTC")] if is_text(column) else [None]:
        with suppress(pa.ArrowInvalid):  # It takes ISO 8601 alone, and is far quicker.
            ranks = pc.rank(times := column.cast(kind or column.type), tiebreaker="min")
            return [np.where(matches(times, ""), np.nan, np.asarray(ranks))]
    distinct, codes = encoded(column)
    texts = distinct.to_pylist()
    fields = [match.groups() for match in map(_FIELDS.match, texts) if match]
    first, second, third = (max((int(x[i]) for x in fields), default=0) for i in (0, 2, 3))
    is_dotted = dayfirst is None and any(x[1] == "." for x in fields)
    allowed = {
        "month": first <= 12 and not is_dotted,
        "day": first <= 31 and second <= 12 and bool(fields),
        "year": second <= 12 and 0 < third <= 31 and all(len(x[0]) == 2 for x in fields),
    }
    ways = [way for way in allowed if allowed[way]] or ["month", "day"]
    if dayfirst is not None:
        ways = ([way for way in ways if (way == "day") == dayfirst] or ways)[:1]

    def seconds(text: str, way: str) -> Any:
        text = re.sub(r"^([A-Za-z]+-\d\d)$", r"1-\1", text)  # Excel's Jan-24 has no day.
        text = re.sub(r"(?<=\d{4})[- ]?Q(?=[1-4]$)", "-0", text)  # Quarters sort as months do.
        order = {f"{way}first": True} if way != "month" and _FIELDS.match(text) else {}
        with suppress(ValueError, OverflowError):  # Times without a zone are read as UTC.
            return dateutil.parser.parse(
                text, default=datetime(2000, 1, 1), tzinfos=lambda _, at: at or 0, **order
            ).timestamp()
        return np.nan

    return [np.array([seconds(text, way) for text in texts])[codes] for way in ways]


def lack_of_times(column: Column, times: FloatArray) -> str:
    """What `to_times` had to assume, if the order may depend on it."""
    zoned = column.filter(matches(column, ".* [A-Z]{2,3}T")).to_pylist()
    if len({text.split()[-1] for text in zoned}) > 1:
        return "time zones"
    is_short = matches(column, r"\d\d?[-/. ]\w+[-/. ]\d\d\b.*").any()
    return "century" if is_short and np.ptp(times) > _FIFTY_YEARS else ""


def are_stamps(values: FloatArray) -> bool:
    """Whether all are Unix times from 1995 to 2039, in any unit, or dates such as 20240131."""
    low, high = values.min(), values.max()
    if 18e6 < low <= high < 22e6:
        return bool(((values // 100 % 100 <= 12) & (values % 100 <= 31)).all())
    return any(8e8 * unit < low <= high < 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9))


def encoded(column: Column) -> tuple[Column, IntArray]:
    """The distinct cells in order of appearance, whatever their spaces and Unicode form."""
    found = (
        (column.fill_null("") if is_text(column) else column)
        .combine_chunks()
        .dictionary_encode("encode")
    )
    distinct, codes = pa.chunked_array([found.dictionary]), np.asarray(found.indices, np.int64)
    # Printable ASCII without spaces has one spelling.
    if not is_text(column) or pc.all(pc.match_substring_regex(distinct, "^[!-~]+$")).as_py():
        return distinct, codes
    texts = [unicodedata.normalize("NFC", text) for text in trimmed(distinct).to_pylist()]
    merged = pa.array(map(id_key, texts), column.type).dictionary_encode()
    _, firsts, places = np.unique(merged.indices, return_index=True, return_inverse=True)
    return pa.chunked_array([texts], column.type).take(firsts), places[codes]


def fault(cell: object) -> str:
    """Say why a cell is not a number."""
    if re.fullmatch(MISSING, text := str(cell).strip()):
        return "the value is missing" if text else "the cell is empty"
    if re.fullmatch(_EITHER, text.replace(".", ",")):
        return said("the mark in {} may set off decimals or thousands. Give `decimal`", quote(text))
    if re.fullmatch(NUMBER_LIKE, text) and re.search("[.,]", text):
        return said("{} is not a number with the table's decimal mark. Give `decimal`", quote(text))
    return said("{} is not a finite number. Mend it, or name other `columns`", quote(text))
