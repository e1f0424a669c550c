"""Tell from the first lines of a text file how its table is laid out."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rfkernels._base.messages import compose
from rfkernels._base.sequences import normalise_name
from rfkernels._reading.cells import looks_like_number
from rfkernels._reading.header import Line, Sample, names_in
from rfkernels._reading.request import ReadOptions, keyword, warn
from rfkernels._reading.table import MOST_COLUMNS, check_width
from rfkernels.exceptions import FileError

# Of delimiters that do equally well, the first wins. Spaces also stand within cells.
_DELIMITERS = {"\t": 1.5, ";": 1.5, ",": 1.5, "|": 1.5, " ": 1.0}
_MOST_RECORDS = 200
_MOST_CELLS = 5 * MOST_COLUMNS


class Layout(NamedTuple):
    delimiter: str
    names: list[str] | None
    widths: tuple[int, int]  # The table's, and that of rows which go on with empty cells.
    start: int  # The number of lines before the first row of data.


def split_cells(lines: Iterable[str], delimiter: str, *, strict: bool) -> Any:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    ended = (f"{line}\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=strict)


def find_layout(lines: list[str], request: ReadOptions) -> Layout:
    names = (request.by, request.label, *(request.columns or request.known_columns or ()))
    asked = {normalise_name(name) for name in names if isinstance(name, str)} - {""}
    asked = {name for name in asked if not looks_like_number(name)}
    delimiters = _DELIMITERS
    if stated := re.fullmatch(r'"?sep=([^"\n\r])"?[,;\t]*', lines[0]):  # As Excel reads it.
        delimiters, lines = {stated[1] if stated[1].isascii() else ",": 1}, ["", *lines[1:]]
    if request.delimiter:
        delimiters = {request.delimiter: 1}
    split = {delimiter: list(_records(lines, delimiter)) for delimiter in delimiters}
    delimiter = max(split, key=lambda each: _merit(split[each], asked, delimiters[each]))
    if not (records := split[delimiter]):
        raise FileError("it holds no table")
    width = _usual_width(records)
    check_width(width)
    if not any(record.count_of(asked) for record in records):
        _warn_of_rivals(split, delimiter)

    sample = Sample(records, width)
    if (header := sample.find_header(asked, request.header)) is None:
        return Layout(delimiter, None, (width, width), sample.start_without_header())
    body = [record for record in records if record.start >= header.stop]
    width = _usual_width(body or [header])
    columns = names_in(header, body, width)
    if len(columns) > len(header.cells):
        warn(
            "The header has one cell fewer than the rows, so their first cell is taken for a row "
            "name, as R writes them. If it is none, complete the header."
        )
    check_width(len(columns))
    return Layout(delimiter, columns, (len(columns), max(width, len(columns))), header.stop)


def _records(lines: list[str], delimiter: str) -> Iterator[Line]:
    def uncommented(line: str) -> str:
        """np.savetxt writes its header as a comment, with any delimiter that its user likes."""
        if (bare := re.sub(r"^(#+ *|% +)(?=\w)", "", line)) == line:
            return line
        is_foreign = '"' not in bare and (delimiter == " " or delimiter not in bare)
        return delimiter.join(re.split(r"[\s,;]+", bare.strip())) if is_foreign else bare

    reader = split_cells(map(uncommented, lines), delimiter, strict=False)
    start = n_records = n_cells = 0
    with suppress(csv.Error):  # The reading proper tells where.
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield Line(start, reader.line_num, cells)
                n_records, n_cells = n_records + 1, n_cells + len(cells)
            if n_records >= _MOST_RECORDS or (n_records > 20 and n_cells > _MOST_CELLS):
                return
            start = reader.line_num


def _usual_width(records: list[Line]) -> int:
    """Rows with numbers count more, so that a long preamble does not outvote a short table."""
    votes = Counter[int]()
    for record in reversed(records):
        votes[len(record.cells)] += 1 + 2 * any(map(looks_like_number, record.cells[1:]))
    return votes.most_common(1)[0][0] if votes else 0


def _merit(records: list[Line], asked: set[str], weight: float) -> tuple[bool, float]:
    width = _usual_width(records)
    rows = [record.cells for record in records if len(record.cells) == width]
    has_name = width > 1 and any(
        len(record.cells) >= width - 1 and record.count_of(asked) for record in records
    )
    numbers = sum(looks_like_number(cell) for cells in rows for cell in cells)
    return has_name, weight * (numbers + 0.01 * len(rows) * width) / max(len(records), 1)


def _warn_of_rivals(split: dict[str, list[Line]], chosen: str) -> None:
    """Where no name settles it, an id such as "3 May 2020" can outvote the true delimiter."""
    numbers = (cell for record in split[chosen] for cell in record.cells if looks_like_number(cell))
    within_cells = " ," if any("," in number for number in numbers) else " "
    for rival, records in split.items():
        if rival == chosen or rival in within_cells or (width := _usual_width(records)) < 2:
            continue
        rows = (record.cells for record in records if len(record.cells) == width)
        if 2 * sum(any(map(looks_like_number, cells)) for cells in rows) > len(records):
            template = (
                "The rows are cut at {!r}, but {!r} gives a table of numbers too. {} says which is "
                "meant."
            )
            warn(compose(template, chosen, rival, keyword("delimiter")))
            return
