"""Gram matrices on disk, resumable after any kind of stop.

The matrix grows in a draft beside its destination, ``NAME.partial``::

    blank space for the .npy header | the matrix | fingerprint | one checksum a tile

NumPy cannot load a draft, since the header is written last. The fingerprint ties the draft to
its data and parameters. A tile counts as finished only if it still matches its checksum, so it
does not matter in which order pages reached the disk before a crash, and nothing needs flushing
on the way.
"""

import errno
import io
import math
import os
import shutil
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rfkernels import __version__
from rfkernels._base.checks import FloatType
from rfkernels._gram.batch import Batch, gram_shape
from rfkernels._gram.fingerprint import fingerprint_of
from rfkernels._gram.tiles import Tile, fill_tiles, plan_tiles
from rfkernels._io.files import PathLike, blamed_on, output_path, publish
from rfkernels._runtime.memory import format_bytes, format_shape
from rfkernels._runtime.progress import Progress, check_progress
from rfkernels._runtime.threads import thread_count

Matrix = np.memmap[tuple[int, ...], FloatType]

_CHECKSUM = np.dtype("<u8")


def write_gram(
    x: Batch,
    y: Batch | None,
    path: PathLike,
    *,
    source: tuple[object, ...],
    n_jobs: int | None = None,
    progress: Progress = False,
) -> Matrix:
    """Write a Gram matrix to a ``.npy`` file, and map it read-only.

    `source` is the kernel and the sequences behind x and y. A draft of the same source is resumed.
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

    with blamed_on(path), _open_alone(draft_path) as file:
        draft = _Draft(file, x, y, tiles)
        try:
            draft.start_or_resume(fingerprint)
            out, unfinished = np.asarray(draft.matrix), draft.unfinished_tiles()
            fill_tiles(x, y, out, unfinished, n_threads, progress, draft.record)
        except BaseException:
            if not draft.holds_work:
                draft_path.unlink(missing_ok=True)
            raise
        return draft.finish(target)


class _Draft:
    """An open, locked draft; the module's docstring gives its layout."""

    def __init__(self, file: BinaryIO, x: Batch, y: Batch | None, tiles: list[Tile]) -> None:
        self._file, self._tiles, self._mirrored = file, tiles, y is None
        self._shape, self._dtype = shape, dtype = gram_shape(x, y), x.dtype
        self._slots = {(tile.rows.start, tile.columns.start): i for i, tile in enumerate(tiles)}
        self._header = _npy_header(shape, dtype)
        self._matrix_end = len(self._header) + math.prod(shape) * dtype.itemsize
        self.holds_work = os.fstat(file.fileno()).st_size > 0

    def start_or_resume(self, fingerprint: bytes) -> None:
        """Map the file, emptying it first unless it was begun with the same fingerprint."""
        descriptor = self._file.fileno()
        checksums_start = self._matrix_end + len(fingerprint)
        size = checksums_start + len(self._tiles) * _CHECKSUM.itemsize
        if os.pread(descriptor, len(fingerprint), self._matrix_end) != fingerprint:
            if self.holds_work:
                warnings.warn(
                    f"{self._file.name} was not begun with these data and parameters, "
                    "so the matrix starts from the beginning",
                    stacklevel=4,
                )
            os.ftruncate(descriptor, 0)
            self.holds_work = False
        _reserve(descriptor, size)
        os.pwrite(descriptor, fingerprint, self._matrix_end)
        self.matrix = np.memmap(self._file, self._dtype, "r+", len(self._header), self._shape)
        self._checksums = np.memmap(self._file, np.uint8, "r+")[checksums_start:size].view(
            _CHECKSUM
        )

    def unfinished_tiles(self) -> list[Tile]:
        return [
            tile
            for tile, recorded in zip(self._tiles, self._checksums.tolist(), strict=True)
            if not recorded or recorded != self._checksum(tile)
        ]

    def record(self, tile: Tile) -> None:
        self._checksums[self._slots[tile.rows.start, tile.columns.start]] = self._checksum(tile)
        self.holds_work = True

    def finish(self, target: Path) -> Matrix:
        """Turn the draft into the finished file. A stop between any two steps loses nothing."""
        descriptor = self._file.fileno()
        self.matrix.flush()
        os.pwrite(descriptor, self._header, 0)
        os.fsync(descriptor)
        publish(Path(self._file.name), target)
        os.ftruncate(descriptor, self._matrix_end)
        # Map our own file: by now another writer may have put a new one under that name.
        matrix = np.memmap(self._file, self._dtype, "r", len(self._header), self._shape)
        matrix.filename = os.fspath(target)
        return matrix

    def _checksum(self, tile: Tile) -> int:
        matrix = np.asarray(self.matrix)
        checksum = zlib.crc32(matrix[..., tile.rows, tile.columns].copy().data)
        if self._mirrored:
            checksum = zlib.crc32(matrix[..., tile.columns, tile.rows].copy().data, checksum)
        return checksum + 1  # 0 stands for a tile not yet computed


@contextmanager
def _open_alone(path: Path) -> Iterator[BinaryIO]:
    """Open a file that no other process or thread is writing. The lock ends with its process."""
    import fcntl  # POSIX only; the rest of the package does not need it

    def keep_contents(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_CREAT | os.O_NOFOLLOW, 0o666)

    busy = OSError(errno.EBUSY, "Another run is writing this matrix")
    with open(path, "r+b", opener=keep_contents) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        try:
            # The other run may have finished, and renamed this very file, since we opened it.
            if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                raise busy
            yield file
        finally:
            # Closing is not enough: a memory map or a forked child shares the lock.
            fcntl.flock(file, fcntl.LOCK_UN)


def _require_space(draft_path: Path, shape: tuple[int, ...], dtype: FloatType) -> None:
    needed = math.prod(shape) * dtype.itemsize
    free = shutil.disk_usage(draft_path.parent).free
    with suppress(FileNotFoundError):
        free += draft_path.stat().st_blocks * 512
    if needed > free:
        remedy = "another disk" if dtype == np.float32 else "another disk or dtype float32"
        raise OSError(
            errno.ENOSPC,
            f"A {format_shape(shape)} matrix needs {format_bytes(needed)} of disk space "
            f"and {format_bytes(free)} is free; use {remedy}",
        )


def _reserve(descriptor: int, size: int) -> None:
    """Claim the space now: a write to a memory map on a full disk kills the process."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # a file system without it
                raise
    os.ftruncate(descriptor, size)


def _npy_header(shape: tuple[int, ...], dtype: FloatType) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()
