"""Write a table so that a spreadsheet runs none of its text as a formula."""

import csv
import io
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

from rfkernels._base.checks import require
from rfkernels._io.files import atomic_write

_OTHER_FORMATS = (
    ".parquet",
    ".pq",
    ".npy",
    ".npz",
    ".xls",
    ".ods",
    ".json",
    ".gz",
    ".zip",
    ".feather",
)
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_EXACT_IN_A_SHEET = 10**15


def check_format(path: str) -> None:
    if _suffix(path) in _OTHER_FORMATS:
        raise ValueError(f"{path}: predictions are written as .csv, .tsv or .xlsx")
    if _suffix(path) == ".xlsx":
        require("xlsxwriter", "tables")


def write_table(path: str | None, columns: dict[str, Any]) -> None:
    """Write arrays of one length under their names, to a file or else to standard output."""
    if path is None:
        sys.stdout.buffer.write(_as_text(columns, ",").encode())
        sys.stdout.buffer.flush()
        return
    with atomic_write(path) as file:
        if _suffix(path) == ".xlsx":
            _write_workbook(file, columns)
        else:
            file.write(_as_text(columns, "\t" if _suffix(path) == ".tsv" else ",").encode())


def _rows(columns: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    yield tuple(columns)
    lists = [(a.astype(str) if a.dtype.kind in "Mm" else a).tolist() for a in columns.values()]
    yield from zip(*lists, strict=True)


def _as_text(columns: dict[str, Any], delimiter: str) -> str:
    def guarded(cell: object) -> object:
        is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    plain = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    # Where spreadsheets split at semicolons, "a;=1" would end in a formula.
    quoted = csv.writer(
        text, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC
    )
    for row in _rows(columns):
        splits = any(isinstance(cell, str) and re.search("[;,\t\r]", cell) for cell in row)
        (quoted if splits else plain).writerow(map(guarded, row))
    return text.getvalue()


def _write_workbook(file: BinaryIO, columns: dict[str, Any]) -> None:
    content = io.BytesIO()
    with require("xlsxwriter", "tables").Workbook(content, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet("predictions")
        for i, row in enumerate(_rows(columns)):
            for j, cell in enumerate(row):
                is_exact = type(cell) is int and abs(cell) < _EXACT_IN_A_SHEET
                is_number = is_exact or isinstance(cell, float)
                if (
                    sheet.write_number(i, j, cell)
                    if is_number
                    else sheet.write_string(i, j, str(cell))
                ):
                    raise ValueError(
                        f"row {i + 1} is past the limits of a spreadsheet. Write a .csv"
                    )
    file.write(content.getvalue())


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()
