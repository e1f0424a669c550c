"""Find the delimiter and the header of a table in text, and have Arrow parse its rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rfkernels._base.columns import normalise_name
from rfkernels._reading import cells
from rfkernels._reading.request import ReadOptions, quote, refusal, warn
from rfkernels._reading.table import Table
from rfkernels.exceptions import FileError

# Of delimiters that do equally well, the first wins. Spaces also stand within cells.
_DELIMITERS = {"\t": 1.5, ";": 1.5, ",": 1.5, "|": 1.5, " ": 1.0}
_BLOCK = 2**20  # In bytes. The first four decide the layout.
_is_number = re.compile(cells.NUMBER_LIKE).fullmatch
_is_value = re.compile(f"{cells.NUMBER_LIKE}|(?i:[+-]?inf)|(?=.){cells.MISSING}").fullmatch


class _Row(NamedTuple):
    number: int  # Of its first line, from 1.
    cells: list[str]
    is_comment: bool


def read_delimited(data: bytes, request: ReadOptions) -> Table:
    keys = [request.by, request.label, request.columns or request.known_columns]
    keys = [key for each in keys for key in (each if isinstance(each, tuple) else [each])]
    asked = {normalise_name(key) for key in keys if isinstance(key, str) and not _is_number(key)}
    stated = re.match(rb'(?:\xef\xbb\xbf)?"?sep=([ -~\t])', data)  # As Excel reads it.
    given = request.delimiter or (stated and stated[1].decode())
    samples = {each: _sample(data, each, bool(stated)) for each in given or _DELIMITERS}
    delimiter = max(samples, key=lambda each: _merit(samples[each], asked, each))
    _warn_of_rivals(samples, delimiter, asked)
    rows, limit = samples[delimiter], csv.field_size_limit()
    header, body = _split_at_header(rows, asked - {""}, request.header) if rows else (None, [])
    if not body:
        too_long = f", or a cell of over {limit:,} characters" * (len(data) > limit)
        raise FileError(f"it holds no table with rows of data{too_long}")
    width = _usual_width(body)
    names = header.cells[:] if header else [f"column {at} of {width}" for at in range(width)]
    while len(names) > width and not names[-1]:
        names.pop()
    are_distinct = len({row.cells[0] for row in body}) == len(body)
    if len(names) == width - 1 and are_distinct and any(row.cells[-1] for row in body):
        names.insert(0, "")  # R writes no name above its row names.
    table = Table(names, [], np.arange(0), has_header=header is not None)

    some = [row.cells for row in body if len(row.cells) == width and not row.is_comment]
    columns = [pa.chunked_array([each], pa.large_string()) for each in zip(*some, strict=True)]
    ids = table.find(request.by, "`by`") + table.find(request.groups, "`groups`")
    usual = "," if delimiter == ";" else "."
    table.notation = cells.find_notation(columns, ids, request.decimal, usual)
    fraction = rf"-?\d*[{table.notation.decimal}]\d+([eE][+-]?\d+)?"
    floats = {at for at, each in enumerate(columns) if cells.matches(each, fraction).mean() > 0.5}
    for typed in floats - {*ids, *table.find(request.label, "`label`")}, set():
        with suppress(pa.ArrowInvalid):
            if _parse_tidy(data, delimiter, body[0].number, table, typed):
                return table
    _parse_untidy(_rows(data, delimiter, strict=True), body[0].number, table, delimiter)
    return table


def _parse_tidy(data: bytes, delimiter: str, start: int, table: Table, floats: set[int]) -> bool:
    """Fill `table` at Arrow's speed, if each line is one row of data."""
    types = {str(at): pa.large_string() for at in range(len(table.names))}
    types |= {str(at): pa.float64() for at in floats}
    parsed = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(column_names=[*types], skip_rows=start - 1, block_size=_BLOCK),
        pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(column_types=types, decimal_point=table.notation.decimal),
    )
    untidy = rf'^(#|% |\s+"|\x{{feff}})|[\r\n\x1a]|^\s*{re.escape(table.names[0] or chr(26))}\s*$'
    texts = filter(cells.is_text, parsed.columns)
    if any(pc.any(pc.match_substring_regex(each, untidy)).as_py() for each in texts):
        return False
    table.columns, table.numbers = parsed.columns, start + np.arange(len(parsed))
    return True


def _parse_untidy(rows: Iterator[_Row], start: int, table: Table, delimiter: str) -> None:
    """Fill `table` row by row, without comments and the headers of files that were joined."""
    width, numbers, blocks, doubts = len(table.names), [], [], dict[str, int]()

    def data() -> Iterator[list[str]]:
        for number, row, is_comment in rows:
            if number >= start and is_comment and len(row) == width > 1:
                doubts.setdefault("Row {} is skipped as a comment. To keep it, quote it.", number)
            if number < start or is_comment or row[:width] == table.names:
                continue
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                doubts.setdefault("A quotation mark joins row {} with those below it.", number)
            if len(row) >= width and not any(row[width:]):
                numbers.append(number)
                yield row[:width]
            elif len(row) > 1 or not row[0].startswith(("#", "```")):
                raise FileError(
                    f"row {number} has {len(row)} cells, but the table has {width} columns, with "
                    f"{delimiter!r} between them. If it holds no data, start it with '# '"
                )

    remaining = data()
    while block := list(islice(remaining, 1 + 2**20 // width)):
        blocks.append([pa.array(each, pa.large_string()) for each in zip(*block, strict=True)])
    table.columns = list(map(pa.chunked_array, zip(*blocks, strict=True)))
    table.numbers = np.array(numbers)
    if blocks and 0 < (hashed := cells.matches(table.columns[0], r"#\S.*")).sum() < len(numbers):
        doubts["Row {} is read as data. A comment starts with '# '."] = numbers[hashed.argmax()]
    for template, number in doubts.items():
        warn(template, number)


def _rows(data: bytes, delimiter: str, *, strict: bool) -> Iterator[_Row]:
    """The rows that are not empty. A comment is cut too, since NumPy writes its header as one."""
    start, comments = 1, set()

    def lines() -> Iterator[str]:
        for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), "utf-8", "ignore"), 1):
            line = line.replace("\ufeff", "").replace("\x1a", "")
            if number == start and line.startswith(("# ", "% ")):
                comments.add(number)
                line = line[2:].replace('"', "").strip()
                if delimiter == " " or delimiter not in line:
                    line = delimiter.join(re.split(r"[\s,;]+", line))
            yield line.replace("\t", " ").strip() + "\n" if delimiter == " " else line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if any(row := [cell.strip() for cell in row]):
                yield _Row(start, row, start in comments)
            start = reader.line_num + 1
    except csv.Error as error:
        if strict:
            fault = "a quotation mark that is stray or never closed, or a cell that is too long"
            raise FileError(f"row {start} has {fault} ({error})") from None


def _sample(data: bytes, delimiter: str, skip: int) -> list[_Row]:
    rows = _rows(data[: 4 * _BLOCK], delimiter, strict=False)
    first = list(islice(rows, skip, 20))
    if (width := _usual_width(first)) > 20_000:
        raise FileError(f"it has {width:,} columns, and the limit is 20,000")
    return first + list(islice(rows, min(1000, 20_000 // width)))


def _usual_width(rows: list[_Row]) -> int:
    """Rows with numbers count more, so that a long preamble does not outvote a short table."""
    votes = Counter[int]()
    for row in reversed(rows):
        votes[len(row.cells)] += 1 + 2 * any(map(_is_number, row.cells[1:]))
    return votes.most_common(1)[0][0] if votes else 1


def _merit(rows: list[_Row], asked: set[str], delimiter: str) -> tuple[bool, float]:
    """A delimiter should set apart the names that were asked for, and then many numbers."""
    width = _usual_width(rows)
    has_name = any(len(row.cells) >= width - 1 and _names(row, asked) for row in rows[:100])
    full = [cell for row in rows if len(row.cells) == width > 1 for cell in row.cells]
    score = (sum(map(bool, map(_is_number, full))) + 0.01 * len(full)) / max(len(rows), 1)
    return has_name and width > 1, _DELIMITERS.get(delimiter, 1) * score


def _warn_of_rivals(samples: dict[str, list[_Row]], chosen: str, asked: set[str]) -> None:
    """Where no name settles it, an id such as "3 May 2020" can outvote the true delimiter."""
    numbers = "".join(cell for row in samples[chosen] for cell in row.cells if _is_number(cell))
    for rival in samples.keys() - {chosen, " ", *numbers}:
        if _merit(samples[rival], asked, rival)[1] > 1 > _merit(samples[chosen], asked, chosen)[0]:
            template = "Rows are cut at {!r}, but {!r} gives numbers too. `delimiter` says which."
            warn(template, chosen, rival)


def _names(row: _Row, asked: set[str]) -> list[int]:
    return [at for at, cell in enumerate(row.cells) if asked and normalise_name(cell) in asked]


def _split_at_header(rows: list[_Row], asked: set[str], has_header: Any) -> tuple[Any, list[_Row]]:
    """The header or None, and the rows from the first of data."""
    width = _usual_width(rows)
    full = [row for row in rows if len(row.cells) == width]
    lower = enumerate(zip(*(row.cells for row in full[len(full) // 2 :]), strict=True))
    numeric = [at for at, each in lower if 2 * sum(map(bool, map(_is_number, each))) > len(each)]

    def values(row: _Row) -> int:
        return sum(bool(_is_value(row.cells[at])) for at in numeric if len(row.cells) == width)

    def fits(row: _Row) -> bool:
        """Whether it has a name for most columns, and none besides."""
        is_short = len(row.cells) < width - (not row.is_comment) and any(full[-1].cells[-1:])
        is_filled = 2 * sum(map(bool, row.cells)) > min(width, 2 * width - 2)
        return is_filled and not (is_short or any(row.cells[width:]))

    def recurs(row: _Row, at: int) -> bool:
        later = (each for each in full if each.number > row.number and each.cells != row.cells)
        return any(each.cells[at : at + 1] == [row.cells[at]] for each in later)

    first = next((row for row in full if 2 * values(row) > len(numeric)), full[0])
    above = rows[: rows.index(first)]
    # A title may have the names too, so of equals above the data the last one wins.
    ranked = [*above[::-1], *rows[len(above) : len(above) + 100]]
    header = max(ranked, key=lambda row: (len(_names(row, asked)), fits(row)))
    if all(values(header) and recurs(header, at) for at in _names(header, asked)):
        words = [row for row in above if fits(row) and not values(row)] if numeric else [first]
        header = (words or [row for row in above if fits(row)] or [first])[-1]
        if not (words or has_header is not None):
            _refuse_if_header(first, full, numeric)
        has_header = bool(words) if has_header is None else has_header
    if has_header is not False:
        for row in [row for row in rows[: rows.index(header)] if values(row) > 1][:1]:
            warn("Skipped row {}, which has numbers but stands above the header.", row.number)
        return header, rows[rows.index(header) + 1 :]
    if start := rows.index(next(filter(values, above), first)):
        warn("Found no header, and skipped {} above the table.", quote(" ".join(rows[0].cells)))
    return None, rows[start:]


def _refuse_if_header(row: _Row, full: list[_Row], numeric: list[int]) -> None:
    """Columns may be named by numbers: by their places, or by years or wavelengths."""
    words = {at for at, cell in enumerate(row.cells) if cell and not _is_value(cell)}
    texts = [cell.replace(",", ".") for cell in row.cells]
    numbers = [float(text) for text in texts if re.fullmatch(cells.PLAIN, text)]
    steps = np.diff(numbers)
    is_steady = len(steps) > 1 and 0 < steps.max() <= 1.001 * steps.min()
    is_steady |= len(steps) > 7 and abs(np.sign(steps).sum()) == len(steps)
    counts = len(steps) and [*filter(_is_number, texts)] == [*map(str, range(len(numbers)))]
    below = {at: [each.cells[at] for each in full if each.cells != row.cells] for at in words}
    are_new = words and all(row.cells[at] not in below[at] for at in words)
    repeat = sum(2 * len({*each}) <= len(each) for each in below.values())  # As ids and classes do.
    if words & {*numeric} or counts or (are_new and (is_steady or repeat > 1)):
        template = "row {} may be a header or data. Say `header=True` or `header=False`"
        raise refusal(template, row.number, kind=FileError)
