"""Gram matrices on disk, resumable after any kind of stop.

The matrix grows in a draft beside its destination, ``NAME.partial``::

    blank space for the .npy header | the matrix | fingerprint | one checksum a tile

NumPy cannot load a draft, since the header is written last. The fingerprint ties the draft to
its data and parameters. A tile counts as finished only if it still matches its checksum, so it
does not matter in which order pages reached the disk before a crash, and nothing needs flushing
on the way.
"""

from __future__ import annotations

import errno
import hashlib
import io
import numbers
import os
import shutil
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from rfkernels import __version__
from rfkernels._checks import check_dtype, numeric_array
from rfkernels._files import PathLike, blamed_on, output_path, publish
from rfkernels._memory import format_bytes
from rfkernels._progress import Progress, check_progress
from rfkernels._sequences import Sequences
from rfkernels._threads import thread_count
from rfkernels._tiling import Tile, fill_tiles, plan_tiles

if TYPE_CHECKING:
    from rfkernels._kernels.base import Kernel

Matrix = np.memmap[Any, np.dtype[Any]]

_CHECKSUM = np.dtype("<u8")


def write_gram(
    kernel: Kernel,
    X: Sequences,
    Y: Sequences | None,
    path: PathLike,
    *,
    dtype: DTypeLike = np.float64,
    n_jobs: int | None = None,
    progress: Progress = False,
) -> Matrix:
    """Write ``kernel(X, Y)`` to a ``.npy`` file, resuming if possible, and map it read-only."""
    target = output_path(path)
    draft_path = target.with_name(target.name + ".partial")
    dtype = check_dtype(dtype)
    shape = (len(X), len(X if Y is None else Y))
    # Everything that can be refused is refused before an earlier draft is touched.
    thread_count(n_jobs)
    check_progress(progress)
    with blamed_on(path):
        _require_space(draft_path, shape, dtype)
    x = kernel._prepare(X, dtype, "X")
    y = None if Y is None else kernel._prepare(Y, dtype, "Y")
    tiles = plan_tiles(x, y)
    fingerprint = fingerprint_of(__version__, kernel, X, Y, dtype.str, _corners(tiles))

    with blamed_on(path), _open_alone(draft_path) as file:
        draft = _Draft(file, shape, dtype, tiles, mirrored=Y is None)
        try:
            draft.start_or_resume(fingerprint)
            fill_tiles(
                kernel._block,
                x,
                y,
                np.asarray(draft.matrix),
                draft.unfinished_tiles(),
                n_jobs=n_jobs,
                progress=progress,
                on_done=draft.record,
            )
        except BaseException:
            if not draft.holds_work:
                draft_path.unlink(missing_ok=True)
            raise
        return draft.finish(target)


class _Draft:
    """An open, locked draft; the module's docstring gives its layout."""

    def __init__(
        self,
        file: BinaryIO,
        shape: tuple[int, int],
        dtype: np.dtype[Any],
        tiles: list[Tile],
        *,
        mirrored: bool,
    ) -> None:
        self._file, self._shape, self._dtype = file, shape, dtype
        self._tiles, self._mirrored = tiles, mirrored
        self._slots = {(tile.rows.start, tile.columns.start): i for i, tile in enumerate(tiles)}
        self._header = _npy_header(shape, dtype)
        self._matrix_end = len(self._header) + shape[0] * shape[1] * dtype.itemsize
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
        checksum = zlib.crc32(matrix[tile.rows, tile.columns].copy().data)
        if self._mirrored:
            checksum = zlib.crc32(matrix[tile.columns, tile.rows].copy().data, checksum)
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


def _require_space(draft_path: Path, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
    needed = shape[0] * shape[1] * dtype.itemsize
    free = shutil.disk_usage(draft_path.parent).free
    with suppress(FileNotFoundError):
        free += draft_path.stat().st_blocks * 512
    if needed > free:
        remedy = "another disk" if dtype == np.float32 else "another disk or dtype float32"
        raise OSError(
            errno.ENOSPC,
            f"A {shape[0]:,} x {shape[1]:,} matrix needs {format_bytes(needed)} of disk space "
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


def _npy_header(shape: tuple[int, int], dtype: np.dtype[Any]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def _corners(tiles: list[Tile]) -> np.ndarray[Any, np.dtype[np.int64]]:
    return np.array(
        [(rows.start, rows.stop, columns.start, columns.stop) for rows, columns in tiles], np.int64
    )


def fingerprint_of(*values: object) -> bytes:
    """Hash everything the draft's contents depend on, the same way in every process."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Sequences):
            content = fingerprint_of(value.tokens, value.offsets)
        elif hasattr(value, "get_params"):
            parameters = sorted(value.get_params(deep=False).items())
            content = fingerprint_of(type(value).__name__, *chain.from_iterable(parameters))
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
