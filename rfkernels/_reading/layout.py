"""Tell from the first lines of a text file how its table is laid out."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rfkernels._base.columns import loosely
from rfkernels._reading.cells import looks_like_number, looks_missing
from rfkernels._reading.request import Request, quote, warn
from rfkernels._reading.table import MOST_COLUMNS, check_width

# Of delimiters that do equally well, the first wins. Spaces also stand within cells.
_DELIMITERS = {"\t": 1.5, ";": 1.5, ",": 1.5, "|": 1.5, " ": 1.0}
_MOST_RECORDS = 200
_MOST_CELLS = 5 * MOST_COLUMNS


class Layout(NamedTuple):
    delimiter: str
    names: list[str] | None
    widths: tuple[int, int]  # The table's, and that of rows which go on with empty cells.
    start: int  # The number of lines before the first row of data.


class _Line(NamedTuple):
    start: int
    stop: int  # A quoted cell may span lines.
    cells: list[str]


def split_cells(lines: Iterable[str], delimiter: str, *, strict: bool) -> Any:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    ended = (f"{line}\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=strict)


def find_layout(lines: list[str], request: Request) -> Layout:
    names = (request.by, request.label, *(request.columns or request.known_columns or ()))
    asked = {loosely(name) for name in names if isinstance(name, str)} - {""}
    asked = {name for name in asked if not looks_like_number(name)}
    delimiters = _DELIMITERS
    if stated := re.fullmatch(r'"?sep=([^"\n\r])"?[,;\t]*', lines[0]):  # As Excel reads it.
        delimiters, lines = {stated[1] if stated[1].isascii() else ",": 1}, ["", *lines[1:]]
    if request.delimiter:
        delimiters = {request.delimiter: 1}
    split = {delimiter: list(_records(lines, delimiter)) for delimiter in delimiters}
    delimiter = max(split, key=lambda each: _merit(split[each], asked, delimiters[each]))
    if not (records := split[delimiter]):
        raise ValueError("it holds no table")
    width = _usual_width(records)
    check_width(width)

    header, start = _find_header(records, width, asked, request.header)
    if header is None:
        return Layout(delimiter, None, (width, width), start)
    below = [record for record in records if record.start >= start]
    width = _usual_width(below or [header])
    body = [record.cells for record in below if len(record.cells) == width]
    columns = list(header.cells)
    while len(columns) > width and not columns[-1]:
        columns.pop()
    # R writes no name above its row names.
    is_one_short = len(columns) == width - 1 and any(cells[-1] for cells in body)
    if is_one_short and len({cells[0] for cells in body}) == len(body) > 1:
        columns.insert(0, "")
    check_width(len(columns))
    return Layout(delimiter, columns, (len(columns), max(width, len(columns))), start)


def _records(lines: list[str], delimiter: str) -> Iterator[_Line]:
    # np.savetxt writes its header as a comment.
    bare = (re.sub(r"^#+ *(?=\w)", "", line) for line in lines)
    reader, start, n_records, n_cells = split_cells(bare, delimiter, strict=False), 0, 0, 0
    with suppress(csv.Error):  # The reading proper tells where.
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield _Line(start, reader.line_num, cells)
                n_records, n_cells = n_records + 1, n_cells + len(cells)
            if n_records >= _MOST_RECORDS or (n_records > 20 and n_cells > _MOST_CELLS):
                return
            start = reader.line_num


def _usual_width(records: list[_Line]) -> int:
    """That which holds most cells, so that a long title does not outvote a short table."""
    votes = Counter[int]()
    for record in reversed(records):
        votes[len(record.cells)] += 1 + 2 * any(map(looks_like_number, record.cells[1:]))
    return votes.most_common(1)[0][0] if votes else 0


def _merit(records: list[_Line], asked: set[str], weight: float) -> tuple[bool, float]:
    width = _usual_width(records)
    rows = [record.cells for record in records if len(record.cells) == width]
    has_name = width > 1 and any(
        len(record.cells) >= width - 1 and _count_asked(record, asked) for record in records
    )
    numbers = sum(looks_like_number(cell) for cells in rows for cell in cells)
    return has_name, weight * (numbers + 0.01 * len(rows) * width) / max(len(records), 1)


def _count_asked(record: _Line, asked: set[str]) -> int:
    return len(asked.intersection(map(loosely, record.cells))) if asked else 0


def _find_header(
    records: list[_Line], width: int, asked: set[str], has_header: bool | None
) -> tuple[_Line | None, int]:
    """The header, if there is one, and the line at which the data start."""
    full = [record for record in records if len(record.cells) == width]
    lower = [record.cells for record in full[len(full) // 2 :]]
    numeric = [
        position
        for position, cells in enumerate(zip(*lower, strict=True))
        if 2 * sum(map(looks_like_number, cells)) > len(cells)
    ]

    def count_numbers(record: _Line) -> int:
        cells = record.cells
        return sum(looks_like_number(cells[at]) for at in numeric) if len(cells) == width else 0

    def is_wide(record: _Line) -> bool:
        words = [cell for cell in record.cells if not looks_missing(cell)]
        return 2 * len(words) > width or len(words) >= max(len(numeric) + 1, 2)

    first = next((each for each in full if 2 * count_numbers(each) > len(numeric)), records[-1])
    above = records[: records.index(first)]
    header = max(records, key=lambda each: (_count_asked(each, asked), is_wide(each)))
    if has_header is False or not _count_asked(header, asked) or _recurs(header, full, asked):
        named = [each for each in above if is_wide(each) and not count_numbers(each)]
        fitting = [each for each in named if abs(len(each.cells) - width) <= 1]
        if not numeric:  # Then the first line is all that there is to go by.
            first, fitting = full[0], full[:1]
        if has_header is False or not (fitting or has_header):
            if has_header is None:
                _refuse_if_header(first, numeric)
            return None, _start_without_header(above, first, count_numbers)
        mixed = [each for each in above if len(each.cells) == width and is_wide(each)]
        header = (fitting or mixed or [first])[-1]
    if skipped := [each for each in records[: records.index(header)] if count_numbers(each) > 1]:
        warn(f"Skipped row {skipped[0].start + 1}, which has numbers but stands above the header.")
    return header, header.stop


def _recurs(header: _Line, full: list[_Line], asked: set[str]) -> bool:
    """Whether the names that were asked for are mere values, in a row of data."""
    return any(map(looks_like_number, header.cells)) and all(
        any(row.cells != header.cells and row.cells[at : at + 1] == [cell] for row in full)
        for at, cell in enumerate(header.cells)
        if loosely(cell) in asked
    )


def _refuse_if_header(first: _Line, numeric: list[int]) -> None:
    numbers = [cell for cell in first.cells if looks_like_number(cell)]
    counts_up = len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]
    cells = [first.cells[at] for at in numeric if at < len(first.cells)]
    words = [cell for cell in cells if not (looks_like_number(cell) or looks_missing(cell))]
    if counts_up or words:
        sign = "counts up from 0" if counts_up else f"has {quote(words[0])} above numbers"
        raise ValueError(
            f"row {first.start + 1} {sign}, so it may be a header or data. Say `header=True` or "
            "`header=False`"
        )


def _start_without_header(above: list[_Line], first: _Line, count_numbers: Any) -> int:
    first = next((each for each in above if count_numbers(each)), first)
    if skipped := [each for each in above if each.start < first.start]:
        warn(
            f"Found no header. The table is read from row {first.start + 1}, without what stands "
            f"above it, such as {quote(' '.join(skipped[-1].cells).strip())}."
        )
    return first.start
