"""Find the header among the first rows of a text file, and the row where the data start."""

from itertools import pairwise
from typing import NamedTuple

from rfkernels._base.messages import compose
from rfkernels._base.sequences import normalise_name
from rfkernels._reading.cells import looks_like_number, looks_like_value, looks_missing
from rfkernels._reading.request import keyword, quote, warn
from rfkernels.exceptions import FileError


class Line(NamedTuple):
    start: int
    stop: int  # A quoted cell may span lines.
    cells: list[str]

    def count_of(self, names: set[str]) -> int:
        return len(names.intersection(map(normalise_name, self.cells))) if names else 0


def names_in(header: Line, body: list[Line], width: int) -> list[str]:
    names, rows = list(header.cells), [row.cells for row in body if len(row.cells) == width]
    while len(names) > width and not names[-1]:
        names.pop()
    # R writes no name above its row names.
    is_one_short = len(names) == width - 1 and any(cells[-1] for cells in rows)
    has_row_names = is_one_short and len({cells[0] for cells in rows}) == len(rows) > 1
    return ["", *names] if has_row_names else names


class Sample:
    """The first rows that are not empty, of a table with `width` columns."""

    def __init__(self, rows: list[Line], width: int) -> None:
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

    def find_header(self, asked: set[str], has_header: bool | None) -> Line | None:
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

    def _with_names(self, asked: set[str]) -> Line | None:
        """A title may have the names too, so of equals above the data the last one wins."""

        def merit(row: Line) -> tuple[int, bool]:
            return row.count_of(asked), self._fits(row)

        best = max([*reversed(self._above), *self._rows[len(self._above) :]], key=merit)
        are_values = any(map(looks_like_number, best.cells)) and all(
            self._recurs(best, at)
            for at, cell in enumerate(best.cells)
            if normalise_name(cell) in asked
        )
        return best if best.count_of(asked) and not are_values else None

    def _with_words(self) -> Line | None:
        if not self._numeric:  # Then the first row is all that there is to go by.
            return self._first
        words = (row for row in reversed(self._above) if not self._count_values(row))
        return next(filter(self._fits, words), None)

    def _fits(self, row: Line) -> bool:
        """Whether it has a name for most columns, and no name besides."""
        names = names_in(row, self._rows[len(self._above) :], self._width)
        if len(names) > self._width or any(self._full[-1].cells[len(names) :]):
            return False
        count = sum(not looks_missing(name) for name in names)
        return 2 * count > self._width or count > max(len(self._numeric), 1)

    def _count_values(self, row: Line) -> int:
        if len(row.cells) != self._width:
            return 0
        return sum(looks_like_value(row.cells[at]) for at in self._numeric)

    def _recurs(self, row: Line, at: int) -> bool:
        others = (other.cells for other in self._full if other.cells != row.cells)
        return any(cells[at : at + 1] == [row.cells[at]] for cells in others)

    def _refuse_if_header(self, row: Line) -> None:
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

    def _is_scale(self, row: Line) -> bool:
        try:
            numbers = [float(row.cells[at].replace(",", ".")) for at in self._numeric]
        except ValueError:
            return False
        steps = [after - before for before, after in pairwise(numbers)]
        is_even = len(steps) > 1 and 0 < max(steps) <= min(steps) * 1.001
        return is_even or (len(steps) > 7 and (min(steps) > 0 or max(steps) < 0))
