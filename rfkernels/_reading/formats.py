"""Turn data frames, and files of each format, into tables."""

import bz2
import csv
import gzip
import io
import lzma
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from decimal import Decimal
from typing import IO, Any

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from rfkernels._base.checks import require
from rfkernels._reading import cells
from rfkernels._reading.delimited import read_delimited
from rfkernels._reading.gather import read_table
from rfkernels._reading.records import FORMATS
from rfkernels._reading.request import Reading, ReadOptions, quote, refusal, warn
from rfkernels._reading.table import Table
from rfkernels._runtime.memory import format_bytes, require_memory
from rfkernels._runtime.threads import filtering
from rfkernels.exceptions import FileError, InputError

_COPIES = 6  # The bytes of memory that a byte of text takes while it is read.
_BYTES_A_CELL = 32
_PIECE = 2**24
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "cp1252"]  # Those that spreadsheets write.
_ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_FOREIGN = re.compile(rb"([\xa1-\xff])(?!\1)[\xa1-\xff]{3}")  # No Western word has such a run.
_PACKED: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_OTHER_FORMATS = {
    ".xls": rb"\xd0\xcf\x11\xe0",
    "OpenDocument": rb"(?s)PK.{28}mimetype",
    "HDF5 or MATLAB": rb"\x89HDF|MATLAB \d",
    "Arrow or Feather": rb"ARROW1|\xff{4}",
    "SQLite": rb"SQLite format",
    "tar": rb"(?s).{257}ustar",
    "XML or HTML": rb"\s*<(\?xml|!DOCTYPE|\w+[^>]*>\s*<)",
    "JSON without one object to a line": rb'\s*\[\s*[\[{]|\{"[^"]*":\{"0":',
    "FASTQ": rb"@.*\n[A-Za-z]+\r?\n\+",
    "GenBank or PDB": rb"LOCUS {7}|HEADER {4}",
    "LIBSVM": rb"\S+( \d+:[-\d.e]+){2}\s",
}
_OTHER_SUFFIXES = r"\.(?:tsf|ya?ml|sdf|mol2|cif|gff3?|vcf|sam|rds|rda|sav|dta|png|jpe?g|wav)$"


def read_file(path: str, start: bytes, request: ReadOptions) -> Reading:
    if start.startswith(b"PAR1\x15"):
        return read_table(_from_parquet(path, request), request)
    with _damage("compressed file or workbook"), open(path, "rb") as file:
        data, is_sheet = _unpacked(file, start, request)
    if is_sheet:
        return read_table(read_delimited(data, request._replace(delimiter=",")), request)
    others = [name for name, mark in _OTHER_FORMATS.items() if re.match(mark, data[:512])]
    for other in others + re.findall(_OTHER_SUFFIXES, path.lower()):
        raise FileError(f"its format, {other}, is not read. Save it as CSV, Parquet or JSON Lines")
    data = _as_utf8(data, request.encoding)
    first = re.sub(rb"(?<![^\r\n])[ \t]*([#%;]|//|```)[^\r\n]*", b"", data[: 2**20]).lstrip()
    if kind := next((kind for kind in FORMATS if re.search(FORMATS[kind][0], first)), None):
        with _damage(f"{kind} file"):
            rows, defaults = FORMATS[kind][1](data, request)
        unset = {name: each for name, each in defaults.items() if getattr(request, name) is None}
        request = request._replace(**unset)
        frame = _to_arrow([*pd.DataFrame(rows, dtype=object).items()], request).flatten()
        table = _from_arrow(frame, request, row="record {} (counting from 0)")
        del rows, frame
    else:
        table = read_delimited(data, request)
    del data
    return read_table(table, request)


@contextmanager
def _damage(kind: str) -> Iterator[None]:
    try:
        yield
    except (FileError, MemoryError, ImportError, Warning):
        raise
    except Exception as error:  # Parsers let errors of many kinds through.
        raise FileError(f"damaged or unusual {kind} ({str(error)[:150].strip()})") from None


def _require_room(size: float, what: str = "Reading {} of data") -> None:
    require_memory(_COPIES * size, what.format(format_bytes(size)), "Split it into parts.")


def _unpacked(file: IO[bytes], start: bytes, request: ReadOptions) -> tuple[bytes, bool]:
    """The contents, and whether they come from a workbook."""
    _require_room(size := os.fstat(file.fileno()).st_size)
    if start.startswith(b"PK\x03\x04") and start[30:38] != b"mimetype":
        with zipfile.ZipFile(file) as archive:
            _require_room(sum(member.file_size for member in archive.infolist()))
            if "xl/workbook.xml" in archive.namelist():
                return _sheet_as_csv(file, request), True
            names = [name for name in archive.namelist() if not re.search("^__MACOSX|/$", name)]
            if len(names) != 1:
                raise FileError(f"it is a zip file of {len(names)} files. Unpack the one to read")
            with archive.open(names[0]) as member:
                return member.read(archive.getinfo(names[0]).file_size), False
    if not (openers := [opener for mark, opener in _PACKED.items() if re.match(mark, start)]):
        return file.read(), False
    with openers[0](file) as stream, io.BytesIO() as data:
        while data.write(stream.read(_PIECE)) == _PIECE:  # The size is not stored, so foresee it.
            _require_room(data.tell() * size / file.tell(), "Unpacking an estimated {}")
        data.write(stream.read())
        return data.getvalue(), False


def _as_utf8(data: bytes, given: str | None) -> bytes:
    size = 2**16 if data.isascii() else len(data)  # The first accent may come late.
    found = chardet.detect(data, max_bytes=size, include_encodings=_ENCODINGS, compat_names=False)
    encoding = given or found["encoding"] or "utf-8"
    if encoding == "cp1252" and not given and _FOREIGN.search(data):
        raise refusal("it is neither UTF-8 nor Windows-1252. Give its `encoding`", kind=FileError)
    try:
        if given or found["encoding"] not in ("ascii", "utf-8"):
            data = data.decode(encoding).encode()
    except UnicodeError:
        data = b"\0"
    if b"\0" in data:
        template = "it is neither text in {} nor a known format. If it is text, give its `encoding`"
        raise refusal(template, given or "a usual encoding", kind=FileError)
    if encoding == "cp1252" and not given:
        warn("The file is not UTF-8, so it was read as Windows-1252. `encoding` names another.")
    # Joined files hold byte-order marks, old Macs end a line with CR, and DOS a file with ^Z.
    data = data.replace(b"\xef\xbb\xbf", b"") if b"\xef" in data else data
    data = re.sub(rb"\r(?!\n)", b"\n", data) if b"\r" in data else data
    return data.replace(b"\x1a", b"")


def _spelt(cell: object, request: ReadOptions) -> str:
    """A typed cell as text. A number gets the decimal mark with which it will be read."""
    if isinstance(cell, datetime):  # A spreadsheet has no type for a date alone.
        return str(cell).removesuffix(" 00:00:00")
    is_number = isinstance(cell, float | np.floating | Decimal)
    return str(cell).replace(".", request.decimal or ".") if is_number else str(cell)


def _sheet_as_csv(file: IO[bytes], request: ReadOptions) -> bytes:
    """A sheet has titles and empty rows as a text file does, so it is read as one."""
    with filtering("ignore"):  # It warns of styles that it does not know.
        book = require("openpyxl", "tables").load_workbook(file, read_only=True, data_only=True)
        sheet, *others = (each for each in book.worksheets if each.sheet_state == "visible")
        sheet.reset_dimensions()  # Some programs state them wrongly.
        rows = list(sheet.values)
    if any(any(row) for each in others for row in each.values):
        warn("Only the first sheet, {}, is read.", quote(sheet.title))
    width = max(map(len, rows), default=0)
    require_memory(_BYTES_A_CELL * len(rows) * width, "Reading this sheet", "Split it into parts.")
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL)  # So none is a comment.
    for row in rows:
        texts = ["" if cell is None else _spelt(cell, request) for cell in row]
        writer.writerow(texts + [""] * (width - len(row)))
    return text.getvalue().encode()


def _from_parquet(path: str, request: ReadOptions) -> Table:
    with _damage("Parquet file"), open(path, "rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        parts = [each.column(at) for each in groups for at in range(each.num_columns)]
        size = sum(_BYTES_A_CELL * part.num_values + part.total_uncompressed_size for part in parts)
        require_memory(size, "Reading this table", "Split it into parts.")
        (frame := file.read()).validate(full=True)
    if len(frame) != file.metadata.num_rows:
        raise FileError("it is damaged, and does not hold the rows that it declares")
    return _from_arrow(frame, request)


def read_frame(frame: Any, request: ReadOptions) -> Reading:
    for method in ("compute", "collect", "to_arrow"):  # Of Dask and Polars.
        frame = getattr(frame, method)() if hasattr(type(frame), method) else frame
    if hasattr(frame, "with_format"):  # A Hugging Face dataset.
        frame = frame.with_format("arrow")[:]
    if isinstance(frame, pa.Table):
        return read_table(_from_arrow(frame, request), request)
    if not hasattr(frame, "iloc"):
        raise InputError(f"A {type(frame).__name__} is no pandas, Polars, Dask or Arrow table.")
    levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
    levels = [each for each in levels if each.name not in frame]
    levels = [
        (each.name, each) for each in levels if each.name is not None or each.dtype.kind == "M"
    ]
    arrow = _to_arrow([*frame.items(), *levels], request)
    return read_table(_from_arrow(arrow, request, n_indexes=len(levels)), request)


def _to_arrow(named: list[Any], request: ReadOptions) -> Any:
    """A column of mixed types, as with a word among numbers, becomes text."""

    def converted(column: Any) -> Any:
        with suppress(pa.ArrowException, TypeError, OverflowError):
            if "extension<pandas" not in str((array := pa.array(column, from_pandas=True)).type):
                return array  # The text of periods and intervals says more.
        return pa.array([_spelt(cell, request) for cell in column], mask=np.asarray(column.isna()))

    return pa.table([converted(each) for _, each in named], names=[str(name) for name, _ in named])


def _from_arrow(
    frame: Any, request: ReadOptions, row: str = "row {} (counting from 0)", n_indexes: int = 0
) -> Table:
    with suppress(TypeError, KeyError, ValueError):  # Unless pandas made it.
        for index in frame.schema.pandas_metadata["index_columns"]:
            if isinstance(index, dict) and index["name"] not in (None, *frame.column_names):
                numbers = range(index["start"], index["stop"], index["step"])  # It is not stored.
                if len(numbers) == len(frame):
                    frame = frame.append_column(index := index["name"], [np.array(numbers)])
            n_indexes += index in frame.column_names
    names, columns = [*map(str.strip, frame.column_names)], [*map(cells.plain, frame.columns)]
    table = Table(names, columns, np.arange(len(frame)), row, n_indexes=n_indexes)
    table.notation = cells.find_notation(columns, table.find(request.by, "`by`"), request.decimal)
    return table
