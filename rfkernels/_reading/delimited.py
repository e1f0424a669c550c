"""Cut a text file into rows and cells."""

import csv
import json
import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import TextIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rfkernels._base.messages import compose, restated
from rfkernels._reading.cells import Rows, Table, numbered
from rfkernels._reading.layout import Layout, find_layout, split_cells
from rfkernels._reading.long_table import read_long_table
from rfkernels._reading.request import LabelledSequences, ReadOptions, keyword, warn
from rfkernels.exceptions import FileError

Item = TypeVar("Item")

# In characters. The first block decides the layout, and which columns hold numbers. The others
# grow with the columns, each of which has a fixed cost.
_FIRST_BLOCK = _BLOCK = 2**22
_BLOCK_A_COLUMN = 2**11
_LONGEST_LINE = 2**20
_COMMENTS = ("# ", "% ")


def read_text(path: str, request: ReadOptions) -> LabelledSequences:
    with open(path, "rb") as file:
        encoding = request.encoding or json.detect_encoding(file.read(4))  # Some kind of UTF.
    try:
        return _read(path, encoding, request)
    except UnicodeError:
        if encoding == "utf-8" and not request.encoding:
            with suppress(UnicodeError):
                return _read_as_windows(path, request)
    template = "it is not text in {}. If it is a table, give its {}"
    raise FileError(compose(template, encoding, keyword("encoding")))


def _read_as_windows(path: str, request: ReadOptions) -> LabelledSequences:
    template = "is not UTF-8, so it was read as Windows-1252. {} names another"
    guess = compose(template, keyword("encoding"))
    try:
        data = _read(path, "cp1252", request)
    except UnicodeError:
        raise
    except ValueError as error:
        raise restated(error, compose("{}. The file {}", error, guess), FileError) from None
    warn(compose("{} {}.", path, guess))
    return data


def _read(path: str, encoding: str, request: ReadOptions) -> LabelledSequences:
    # Decoding, cutting into cells and converting them overlap, since Arrow lets go of the GIL.
    with open(path, encoding=encoding) as file, ThreadPoolExecutor(2) as pool:
        head = _next_lines(file, _FIRST_BLOCK) or [""]
        head_bytes = len("\n".join([*head, ""]).encode(encoding, "replace"))
        n_rows = len(head) * os.path.getsize(path) // head_bytes
        layout = find_layout(head, request)
        size = max(_BLOCK, _BLOCK_A_COLUMN * layout.widths[0])
        rest = _ahead(iter(lambda: _next_lines(file, size), []), pool)
        table = Table(
            layout.names or numbered(layout.widths[0]),
            _ahead(_blocks(head, rest, layout), pool),
            n_rows,
            has_header=layout.names is not None,
            usual_decimal="," if layout.delimiter == ";" else ".",
        )
        return read_long_table(table, request)


def _ahead(items: Iterator[Item], pool: Executor) -> Iterator[Item]:
    """Make the next item while this one is in use."""
    coming = pool.submit(next, items, None)
    while (item := coming.result()) is not None:
        coming = pool.submit(next, items, None)
        yield item


def _next_lines(file: TextIO, size: int) -> list[str]:
    text = file.read(size) + file.readline(_LONGEST_LINE + 1)
    if "\0" in text:
        raise FileError("it is neither text nor a known kind of file of arrays, or it is damaged")
    # Files that were joined keep their byte-order marks, and the end-of-file mark of DOS.
    lines = text.replace("\ufeff", "").replace("\x1a", "").split("\n")
    if max(map(len, lines)) > _LONGEST_LINE:
        raise FileError(f"it has a line of more than {_LONGEST_LINE:,} characters, the limit")
    return lines if lines[-1] else lines[:-1]


def _blocks(head: list[str], rest: Iterator[list[str]], layout: Layout) -> Iterator[Rows]:
    # Files that were joined repeat their header too.
    header = head[layout.start - 1] if layout.names else ""
    done, has_warned = layout.start, False
    for lines in chain([head[layout.start :]], rest):
        rows = _split_at_once(lines, layout, header)
        if rows is None:
            rows = _split_one_by_one(lines, rest, layout, header, done)
        hashed = [number for number in rows.numbers.tolist() if lines[number].startswith("#")]
        if 0 < len(hashed) < len(rows.numbers) and not has_warned:
            warn(f"Row {done + hashed[0] + 1} is read as data. A comment starts with '# '.")
            has_warned = True
        yield Rows(rows.columns[: layout.widths[0]], rows.numbers + done + 1)
        done += len(lines)


def _split_at_once(lines: list[str], layout: Layout, header: str) -> Rows | None:
    """Use Arrow's parser, if every line is one whole row."""
    kept = [
        number
        for number, line in enumerate(lines)
        if line and line != header and not line.startswith(_COMMENTS)
    ]
    rows = [lines[number] for number in kept]
    if layout.delimiter == " ":
        rows = [" ".join(row.split()) for row in rows]
    text, (width, full_width) = "\n".join([*rows, ""]), layout.widths
    has_quotes = '"' in text
    if has_quotes and (layout.delimiter == " " or ' "' in text or rows[-1].count('"') % 2):
        return None
    names = [str(position) for position in range(full_width)]
    data = text.encode() or b"\n"
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data)),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    columns = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table]
    if len(table) != len(kept) or any(any(each.to_pylist()) for each in columns[width:]):
        return None
    return Rows(columns, np.array(kept, dtype=np.int64))


def _split_one_by_one(
    lines: list[str], rest: Iterator[list[str]], layout: Layout, header: str, done: int
) -> Rows:
    """Use Python's parser, which tells where a row is wrong."""

    def extended() -> Iterator[str]:
        yield from lines
        for more in rest:  # Only if a quoted cell runs on past the end.
            lines.extend(more)
            yield from more

    reader = split_cells(extended(), layout.delimiter, strict=True)
    width, rows, numbers = layout.widths[0], [], []
    while (start := reader.line_num) < len(lines):
        try:
            cells = next(reader)
        except csv.Error as error:
            raise FileError(
                f"row {done + start + 1} has a quotation mark that is stray or never closed, or a "
                f"cell that is too long ({error})"
            ) from None
        if (
            lines[start] == header
            or lines[start].startswith(_COMMENTS)
            or not any(map(str.strip, cells))
        ):
            continue
        if len(cells) in layout.widths and not "".join(cells[width:]).strip():
            rows.append(cells[:width])
            numbers.append(start)
        elif not lines[start].startswith("#") or layout.delimiter in lines[start].split(" ")[0]:
            raise FileError(
                f"row {done + start + 1} has {len(cells)} cells, but the table has {width} "
                f"columns, with {layout.delimiter!r} between them. If it holds no data, start it "
                "with '# '"
            )
    columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
    return Rows(columns, np.array(numbers, dtype=np.int64))
