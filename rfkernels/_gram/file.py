"""Gram matrices on disk, resumable after any kind of stop.

The matrix grows in a draft beside its destination, ``NAME.partial``::

    blank space for the .npy header | the matrix | fingerprint | one checksum a tile

NumPy cannot load a draft, since the header is written last. The fingerprint ties the draft to
its data and parameters. A tile counts as finished only if it still matches its checksum, so it
does not matter in which order pages reached the disk before a crash, and nothing needs flushing
on the way.
"""

import errno
import hashlib
import io
import math
import numbers
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import compress, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rfkernels import __version__
from rfkernels._base.checks import FloatType, RealArray, numeric_array
from rfkernels._base.lookup import Lookup
from rfkernels._base.samples import CrossSequences, PerToken, unpacked
from rfkernels._base.sequences import Sequences, rows_of
from rfkernels._gram.batch import Batch, Tile, block_between, gram_shape, plan_tiles
from rfkernels._io.arrays import map_array
from rfkernels._io.files import PathLike, blamed_on, locked, output_path, publish
from rfkernels._runtime.memory import format_bytes, format_shape
from rfkernels._runtime.progress import Progress, check_progress
from rfkernels._runtime.threads import thread_count
from rfkernels.exceptions import PerformanceWarning

_CHECKSUM = np.dtype("<u8")


def write_gram(
    x: Batch,
    y: Batch | None,
    path: PathLike,
    *,
    source: tuple[object, ...],
    n_jobs: int | None = None,
    progress: Progress = False,
) -> RealArray:
    """Write a Gram matrix to a ``.npy`` file, and map it read-only.

    `source` identifies the kernel and the samples. A draft of the same source is resumed.
    """
    target = output_path(path)
    draft_path = target.with_name(target.name + ".partial")
    # Everything that can be refused is refused before an earlier draft is touched.
    n_threads = thread_count(n_jobs)
    check_progress(progress)
    with blamed_on(path):
        _require_space(draft_path, gram_shape(x, y), x.dtype)
    tiles = plan_tiles(x, y)
    corners = [(rows.start, rows.stop, columns.start, columns.stop) for rows, columns in tiles]
    fingerprint = fingerprint_of(__version__, *source, x.dtype.str, np.array(corners, np.int64))

    with blamed_on(path), locked(draft_path, wait=False):
        draft = _Draft(draft_path, x, y, tiles)
        try:
            with open(draft_path, "r+b", buffering=0, opener=_keeping_contents) as file:
                draft.complete(file, fingerprint, n_threads, progress)
        except BaseException:
            if not draft.holds_work:
                with suppress(OSError):
                    draft_path.unlink()
            raise
        # Windows renames and cuts no file that is open or mapped.
        publish(draft_path, target, draft.matrix_end)
        return map_array(target, "f")


class _Draft:
    """An unfinished Gram file, locked. The module's docstring gives its layout."""

    def __init__(self, path: Path, x: Batch, y: Batch | None, tiles: list[Tile]) -> None:
        self._x, self._y, self._tiles, self._shape = x, y, tiles, gram_shape(x, y)
        self._header = _npy_header(self._shape, x.dtype)
        self.matrix_end = len(self._header) + math.prod(self._shape) * x.dtype.itemsize
        self.holds_work = os.path.lexists(path) and path.lstat().st_size > 0

    def complete(
        self, file: BinaryIO, fingerprint: bytes, n_threads: int, progress: Progress
    ) -> None:
        """Compute the missing tiles, and then write the header. A stop anywhere loses nothing."""
        start = self.matrix_end + len(fingerprint)
        places = {
            (rows.start, columns.start): start + i * _CHECKSUM.itemsize
            for i, (rows, columns) in enumerate(self._tiles)
        }
        unfinished = self._unfinished(file, fingerprint) if self.holds_work else None
        if unfinished is None:
            if self.holds_work:
                warnings.warn(
                    f"{file.name} was not begun with these data and this kernel, "
                    "so the matrix starts from the beginning",
                    PerformanceWarning,
                    stacklevel=4,
                )
            file.truncate(0)
            unfinished, self.holds_work = self._tiles, False
        _reserve(file, start + len(self._tiles) * _CHECKSUM.itemsize)
        _write_at(file, self.matrix_end, fingerprint)
        matrix = np.memmap(file, self._x.dtype, "r+", len(self._header), self._shape)

        def record(tile: Tile) -> None:
            checksum = np.array(self._checksum(matrix, tile), _CHECKSUM)
            _write_at(file, places[tile.rows.start, tile.columns.start], checksum.tobytes())
            self.holds_work = True

        route = self._x.plan(self._y)
        route.fill_tiles(np.asarray(matrix), n_threads, progress, unfinished, record)
        matrix.flush()
        _write_at(file, 0, self._header)
        os.fsync(file.fileno())

    def _unfinished(self, file: BinaryIO, fingerprint: bytes) -> list[Tile] | None:
        """The tiles that are still to do, or None if the draft is of another matrix."""
        file.seek(self.matrix_end)
        if file.read(len(fingerprint)) != fingerprint:
            return None
        size = len(self._tiles) * _CHECKSUM.itemsize
        checksums = np.frombuffer(file.read(size).ljust(size, b"\0"), _CHECKSUM).tolist()
        matrix = np.memmap(file, self._x.dtype, "r", len(self._header), self._shape)
        done = [
            recorded and recorded == self._checksum(matrix, tile)
            for tile, recorded in zip(self._tiles, checksums, strict=True)
        ]
        # A kernel's code can change behind its name and parameters.
        for rows, columns in islice(compress(self._tiles, done), 1):
            row = slice(rows.start, rows.start + 1)
            fresh = block_between(self._x[row], (self._x if self._y is None else self._y)[columns])
            if not still_agrees(matrix[..., row, columns], fresh.astype(self._x.dtype)):
                return None
        return [tile for tile, is_done in zip(self._tiles, done, strict=True) if not is_done]

    def _checksum(self, matrix: RealArray, tile: Tile) -> int:
        checksum = zlib.crc32(np.array(matrix[..., tile.rows, tile.columns], order="C").data)
        if self._y is None:
            mirrored = np.array(matrix[..., tile.columns, tile.rows], order="C")
            checksum = zlib.crc32(mirrored.data, checksum)
        return checksum + 1  # 0 stands for a tile not yet computed


def _keeping_contents(name: str, flags: int) -> int:
    return os.open(name, flags | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)


def _write_at(file: BinaryIO, place: int, content: bytes) -> None:
    file.seek(place)
    file.write(content)


def _require_space(draft_path: Path, shape: tuple[int, ...], dtype: FloatType) -> None:
    needed = math.prod(shape) * dtype.itemsize
    free = shutil.disk_usage(draft_path.parent).free
    with suppress(FileNotFoundError):
        status = draft_path.stat()
        free += status.st_blocks * 512 if hasattr(status, "st_blocks") else status.st_size
    if needed > free:
        remedy = "another disk" if dtype == np.float32 else "another disk or dtype float32"
        raise OSError(
            errno.ENOSPC,
            f"A {format_shape(shape)} matrix needs {format_bytes(needed)} of disk space "
            f"and {format_bytes(free)} is free; use {remedy}",
        )


def _reserve(file: BinaryIO, size: int) -> None:
    """Allocate the disk space now, since a mapped write to a full disk kills the process."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # a file system without it
                raise
    file.truncate(size)


def _npy_header(shape: tuple[int, ...], dtype: FloatType) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def fingerprint_of(*values: object) -> bytes:
    """Hash batches, arrays, functions and plain values, the same way in every process."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Sequences):
            content = fingerprint_of(rows_of(value), value.offsets)
        elif isinstance(value, Lookup):
            small = value.compacted()
            codes, names = small.codes, repr(small.symbols.tolist())
            tables = (each for table in small.tables for each in table[:2])
            content = fingerprint_of(names, codes.indptr, codes.indices, codes.data, *tables)
        elif isinstance(value, PerToken | CrossSequences):
            content = fingerprint_of(*unpacked(value))
        elif callable(value):
            content = b"".join(_trace(value))
        elif value is None or isinstance(value, str):
            content = repr(value).encode()
        elif isinstance(value, numbers.Real):  # 4 is 4.0, but a large seed keeps every digit
            number = int(value) if isinstance(value, numbers.Integral) else float(value)
            content = repr(number.as_integer_ratio()).encode()
        else:  # never by repr, which rounds and abridges arrays
            array = np.ascontiguousarray(numeric_array(value, "A parameter"))
            content = f"{array.dtype}{array.shape}".encode() + hashlib.sha256(array.data).digest()
        digest.update(hashlib.sha256(content).digest())
    return digest.digest()


def _trace(function: Callable[..., object]) -> Iterator[bytes]:
    """A function's values on some grids, which identify it better than its name or code."""
    for reach in np.geomspace(1e-3, 1e4, 8):
        # It need only work on the scores that it meets.
        with suppress(Exception), np.errstate(all="ignore"):
            yield numeric_array(function(np.linspace(-reach, reach, 1000)), "A value").tobytes()


def still_agrees(stored: RealArray, fresh: RealArray) -> bool:
    """Whether a file's entries are those that the kernel gives now, each row in its own scale."""
    tolerance = 1e-9 if fresh.dtype == np.float64 else 1e-4
    return bool(np.all(np.abs(stored - fresh) <= tolerance * np.abs(fresh).max(-1, keepdims=True)))
