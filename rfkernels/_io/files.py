"""Files that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces ``path`` only if the block ends without an error."""
    target = output_path(path)
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with blamed_on(path), open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        publish(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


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


def publish(draft: Path, target: Path) -> None:
    """Rename a finished draft to ``target``, keeping the permissions of a file it replaces."""
    with suppress(FileNotFoundError):
        shutil.copymode(target, draft)
    os.replace(draft, target)


@contextmanager
def blamed_on(path: PathLike) -> Iterator[None]:
    """Make the system's errors name the file the user asked for, and not a draft of it."""
    try:
        yield
    except OSError as error:
        if error.errno is not None:
            error.filename = os.fspath(path)
        raise
