"""Tell from the first lines of a text file its delimiter, its header and where its data start."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from rfkernels._base.columns import normalise_name
from rfkernels._base.messages import compose
from rfkernels._reading.cells import (
    MOST_COLUMNS,
    check_width,
    looks_like_number,
    looks_like_value,
    looks_missing,
)
from rfkernels._reading.request import ReadOptions, keyword, quote, warn
from rfkernels.exceptions import FileError

# Of delimiters that do equally well, the first wins. Spaces also stand within cells.
_DELIMITERS = {"\t": 1.5, ";": 1.5, ",": 1.5, "|": 1.5, " ": 1.0}
_MOST_RECORDS = 200
_MOST_CELLS = 5 * MOST_COLUMNS


class _Line(NamedTuple):
    start: int
    stop: int  # A quoted cell may span lines.
    cells: list[str]

    def count_of(self, names: set[str]) -> int:
        return len(names.intersection(map(normalise_name, self.cells))) if names else 0


def _names_in(header: _Line, body: list[_Line], width: int) -> list[str]:
    names, rows = list(header.cells), [row.cells for row in body if len(row.cells) == width]
    while len(names) > width and not names[-1]:
        names.pop()
    # R writes no name above its row names.
    is_one_short = len(names) == width - 1 and any(cells[-1] for cells in rows)
    has_row_names = is_one_short and len({cells[0] for cells in rows}) == len(rows) > 1
    return ["", *names] if has_row_names else names


class _Sample:
    """The first rows that are not empty, of a table with `width` columns."""

    def __init__(self, rows: list[_Line], width: int) -> None:
        self._rows, self._width = rows, width
        self._full = [row for row in rows if len(row.cells) == width]
        lower = [row.cells for row in self._full[len(self._full) // 2 :]]
        self._numeric = [
            position
            for position, cells in enumerate(zip(*lower, strict=True))
            if 2 * sum(map(looks_like_number, cells)) > len(cells)
        ]
        data = (row for row in self._full if 2 * self._count_values(row) > len(self._numeric))
        self._first = next(data, self._full[0])  # The first that looks like data.
        self._above = rows[: rows.index(self._first)]

    def find_header(self, asked: set[str], has_header: bool | None) -> _Line | None:
        """`asked` are the names of columns that the caller expects."""
        if has_header is False:
            return None
        header = self._with_names(asked) or self._with_words()
        if header is None and not has_header:
            self._refuse_if_header(self._first)
            return None
        mixed = [row for row in self._above if self._fits(row)]
        header = header or (mixed or [self._first])[-1]
        for row in self._rows[: self._rows.index(header)]:
            if self._count_values(row) > 1:
                warn(f"Skipped row {row.start + 1}, which has numbers but stands above the header.")
                break
        return header

    def start_without_header(self) -> int:
        first = next(filter(self._count_values, self._above), self._first)
        if skipped := [row for row in self._above if row.start < first.start]:
            warn(
                f"Found no header. The table is read from row {first.start + 1}, without what "
                f"stands above it, such as {quote(' '.join(skipped[-1].cells).strip())}."
            )
        return first.start

    def _with_names(self, asked: set[str]) -> _Line | None:
        """A title may have the names too, so of equals above the data the last one wins."""

        def merit(row: _Line) -> tuple[int, bool]:
            return row.count_of(asked), self._fits(row)

        best = max([*reversed(self._above), *self._rows[len(self._above) :]], key=merit)
        are_values = any(map(looks_like_number, best.cells)) and all(
            self._recurs(best, at)
            for at, cell in enumerate(best.cells)
            if normalise_name(cell) in asked
        )
        return best if best.count_of(asked) and not are_values else None

    def _with_words(self) -> _Line | None:
        if not self._numeric:  # Then the first row is all that there is to go by.
            return self._first
        words = (row for row in reversed(self._above) if not self._count_values(row))
        return next(filter(self._fits, words), None)

    def _fits(self, row: _Line) -> bool:
        """Whether it has a name for most columns, and no name besides."""
        names = _names_in(row, self._rows[len(self._above) :], self._width)
        if len(names) > self._width or any(self._full[-1].cells[len(names) :]):
            return False
        count = sum(not looks_missing(name) for name in names)
        return 2 * count > self._width or count > max(len(self._numeric), 1)

    def _count_values(self, row: _Line) -> int:
        if len(row.cells) != self._width:
            return 0
        return sum(looks_like_value(row.cells[at]) for at in self._numeric)

    def _recurs(self, row: _Line, at: int) -> bool:
        others = (other.cells for other in self._full if other.cells != row.cells)
        return any(cells[at : at + 1] == [row.cells[at]] for cells in others)

    def _refuse_if_header(self, row: _Line) -> None:
        """Columns may be named by numbers: by their places, or by years or wavelengths."""
        numbers = [cell for cell in row.cells if looks_like_number(cell)]
        texts = [at for at, cell in enumerate(row.cells) if cell and not looks_like_value(cell)]
        stands_out = texts and not any(self._recurs(row, at) for at in texts)
        if words := [row.cells[at] for at in texts if at in self._numeric]:
            sign = f"has {quote(words[0])} above numbers"
        elif len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]:
            sign = "counts up from 0"
        elif stands_out and self._is_scale(row):
            sign = "has numbers that rise or fall steadily"
        else:
            return
        template = "row {} {}, so it may be a header or data. Say {} or {}"
        answers = keyword("header", True), keyword("header", False)
        raise FileError(compose(template, row.start + 1, sign, *answers))

    def _is_scale(self, row: _Line) -> bool:
        try:
            numbers = [float(row.cells[at].replace(",", ".")) for at in self._numeric]
        except ValueError:
            return False
        steps = [after - before for before, after in pairwise(numbers)]
        is_even = len(steps) > 1 and 0 < max(steps) <= min(steps) * 1.001
        return is_even or (len(steps) > 7 and (min(steps) > 0 or max(steps) < 0))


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

    sample = _Sample(records, width)
    if (header := sample.find_header(asked, request.header)) is None:
        return Layout(delimiter, None, (width, width), sample.start_without_header())
    body = [record for record in records if record.start >= header.stop]
    width = _usual_width(body or [header])
    columns = _names_in(header, body, width)
    if len(columns) > len(header.cells):
        warn(
            "The header has one cell fewer than the rows, so their first cell is taken for a row "
            "name, as R writes them. If it is none, complete the header."
        )
    check_width(len(columns))
    return Layout(delimiter, columns, (len(columns), max(width, len(columns))), header.stop)


def _records(lines: list[str], delimiter: str) -> Iterator[_Line]:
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
                yield _Line(start, reader.line_num, cells)
                n_records, n_cells = n_records + 1, n_cells + len(cells)
            if n_records >= _MOST_RECORDS or (n_records > 20 and n_cells > _MOST_CELLS):
                return
            start = reader.line_num


def _usual_width(records: list[_Line]) -> int:
    """Rows with numbers count more, so that a long preamble does not outvote a short table."""
    votes = Counter[int]()
    for record in reversed(records):
        votes[len(record.cells)] += 1 + 2 * any(map(looks_like_number, record.cells[1:]))
    return votes.most_common(1)[0][0] if votes else 0


def _merit(records: list[_Line], asked: set[str], weight: float) -> tuple[bool, float]:
    width = _usual_width(records)
    rows = [record.cells for record in records if len(record.cells) == width]
    has_name = width > 1 and any(
        len(record.cells) >= width - 1 and record.count_of(asked) for record in records
    )
    numbers = sum(looks_like_number(cell) for cells in rows for cell in cells)
    return has_name, weight * (numbers + 0.01 * len(rows) * width) / max(len(records), 1)


def _warn_of_rivals(split: dict[str, list[_Line]], chosen: str) -> None:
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
