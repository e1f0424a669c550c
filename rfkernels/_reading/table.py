"""A table of any origin, as blocks of Arrow columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rfkernels._base.checks import IntArray
from rfkernels._reading.request import quote
from rfkernels.exceptions import UnsupportedError

Column = Any  # A pyarrow.Array.

MOST_COLUMNS = 20_000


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
