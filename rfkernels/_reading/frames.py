"""Data frames and Parquet files, as tables."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rfkernels._reading.cells import Column, Rows, Table, check_width
from rfkernels._reading.long_table import read_long_table
from rfkernels._reading.request import LabelledSequences, ReadOptions
from rfkernels.exceptions import FileError, InputError

_BLOCK_CELLS = 2**20


def read_frame(frame: Any, request: ReadOptions) -> LabelledSequences:
    indexes: tuple[str, ...] = ()
    if hasattr(frame, "iloc"):
        indexes = tuple(str(name) for name in frame.index.names if name not in (None, *frame))
        frame = _from_pandas(frame, indexes)
    elif hasattr(type(frame), "collect"):
        frame = frame.collect()
    if hasattr(frame, "to_arrow"):
        try:
            frame = frame.to_arrow()
        except pa.ArrowException as error:
            raise InputError(f"The frame has a type that Arrow lacks ({error}).") from None
    if not isinstance(frame, pa.Table):
        raise InputError(f"A {type(frame).__name__} is no pandas, Polars or Arrow table.")
    names, size = frame.column_names, _rows_in_block(frame.num_columns)
    parts = (frame.slice(start, size) for start in range(0, len(frame), size))
    return read_long_table(_table(names, parts, len(frame), indexes), request)


def read_parquet(path: str, request: ReadOptions) -> LabelledSequences:
    import pyarrow.parquet

    with open(path, "rb") as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
            names, n_rows = file.schema_arrow.names, file.metadata.num_rows
            parts = file.iter_batches(_rows_in_block(len(names)), use_threads=False)
            table = _table(names, parts, n_rows, _pandas_indexes(file.schema_arrow))
            return read_long_table(table, request)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise FileError(
                f"damaged or unusual Parquet file ({str(error)[:150].strip()})"
            ) from None


def _pandas_indexes(schema: Any) -> tuple[str, ...]:
    try:
        return tuple(
            name for name in schema.pandas_metadata["index_columns"] if name in schema.names
        )
    except (TypeError, KeyError, ValueError):  # Another library wrote it.
        return ()


def _from_pandas(frame: Any, indexes: tuple[str, ...]) -> Any:
    levels = [name for name in frame.index.names if str(name) in indexes]
    columns = [*(each for _, each in frame.items()), *map(frame.index.get_level_values, levels)]
    return pa.table(list(map(_to_arrow, columns)), names=[*map(str, frame.columns), *indexes])


def _to_arrow(column: Any) -> Column:
    with suppress(pa.ArrowException, TypeError, OverflowError):  # Such as a word among numbers.
        array = pa.array(column, from_pandas=True)
        if "extension" not in str(array.type):  # Periods and intervals, whose text says more.
            return array
    return pa.array(list(map(str, column)), pa.string(), mask=np.asarray(column.isna()))


def _rows_in_block(width: int) -> int:
    check_width(width)
    return _BLOCK_CELLS // max(width, 1)


def _table(names: list[str], parts: Iterable[Any], n_rows: int, indexes: tuple[str, ...]) -> Table:
    def blocks() -> Iterator[Rows]:
        done = 0
        for part in parts:
            yield Rows(list(map(_plain, part.columns)), np.arange(done, done + len(part)))
            done += len(part)
        if done != n_rows:
            raise FileError(f"it is damaged: it declares {n_rows:,} rows, and holds {done:,}")

    names = [name.strip() for name in names]
    return Table(names, blocks(), n_rows, indexes=indexes, counting=" (counting from 0)")


def _plain(column: Column) -> Column:
    """One array, of a type that every function of Arrow takes."""
    if isinstance(column, pa.ChunkedArray):
        column = pa.concat_arrays(column.chunks)
    column.validate(full=True)
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _plain(column.dictionary).take(column.indices)
    if pa.types.is_float16(kind):
        return pa.array(column.to_numpy(zero_copy_only=False).astype(np.float64))
    is_other_text = re.match(r"decimal|null|string_view|timestamp.*tz=|(\w*_)?binary", str(kind))
    if is_other_text:
        with suppress(pa.ArrowException):  # Bytes need not be text.
            return column.cast(pa.string())
    if is_other_text or isinstance(kind, pa.BaseExtensionType):
        cells = [None if cell is None else str(cell) for cell in column.to_pylist()]
        return pa.array(cells, pa.string())
    return column
