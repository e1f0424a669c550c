"""Atomic writes, locks, and checks on paths."""

import errno
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rfkernels.exceptions import FileError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces ``path`` only if the block ends without an error."""
    target = output_path(path)
    prefix = f".{target.name[:40]}."
    _remove_dead_drafts(target.parent, prefix)
    draft = target.with_name(f"{prefix}{secrets.token_hex(6)}.tmp")
    with ExitStack() as stack:
        with suppress(OSError):  # Where there are no locks, no draft is taken for dead either.
            stack.enter_context(locked(draft, wait=True))
        try:
            with blamed_on(path), open(draft, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            publish(draft, target)
        finally:
            with suppress(OSError):
                draft.unlink()


def _remove_dead_drafts(folder: Path, prefix: str) -> None:
    """A writer holds its draft's lock throughout, so a draft that can be locked has no writer."""
    pattern = re.compile(rf"({re.escape(prefix)}[0-9a-f]{{12}}\.tmp)(\.lock)?")
    with suppress(OSError):  # A folder may allow writing, but no listing.
        for name in {match[1] for match in map(pattern.fullmatch, os.listdir(folder)) if match}:
            with suppress(OSError), locked(folder / name, wait=False):
                (folder / name).unlink()


def regular_size(path: PathLike) -> int:
    """The bytes in a file that is about to be read."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe could wait for ever.
        raise FileError("not a regular file")
    return status.st_size


def output_path(path: PathLike) -> Path:
    """Return the file that a write to ``path`` replaces, or say why there can be none."""
    target = Path(os.path.realpath(path))  # replace what a link points to, not the link
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a folder, not a file", os.fspath(path))
    if target.exists() and not target.is_file():  # a rename would destroy a device or a pipe
        raise OSError(errno.EINVAL, "Is not a regular file", os.fspath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", os.fspath(Path(path).parent))
    return target


def publish(draft: Path, target: Path, size: int | None = None) -> None:
    """Rename a closed draft to ``target`` and cut it to `size`, keeping the old file's mode."""
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None

    def allow(path: Path, extra: int) -> None:
        with suppress(OSError):  # Some network file systems have no modes to set.
            if mode is not None:
                path.chmod(mode | extra)

    allow(draft, stat.S_IWUSR)
    os.replace(draft, target)
    if size is not None:
        os.truncate(target, size)
    allow(target, 0)


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[None]:
    """Keep other threads and processes out, through ``path.lock``. It ends with its process."""
    import filelock  # Few calls write to disk, and the others need not wait for this.

    lock = filelock.FileLock(f"{path}.lock")
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise OSError(errno.EBUSY, "Another run is writing this file") from None
    try:
        yield
    finally:
        if isinstance(lock, filelock.UnixFileLock):  # The other kinds remove their file themselves.
            with suppress(OSError):
                os.unlink(lock.lock_file)
        lock.release()


@contextmanager
def blamed_on(path: PathLike) -> Iterator[None]:
    """Make the system's errors name the file the user asked for, and not a draft of it."""
    try:
        yield
    except OSError as error:
        if error.errno is not None:
            error.filename = os.fspath(path)
        raise
