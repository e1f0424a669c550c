"""The one reader of ``.npy`` and ``.npz`` files, which trusts nothing in them, and a writer."""

import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._io.files import PathLike, atomic_write, regular_size
from rfkernels._io.npy import Header, read_data, read_header
from rfkernels._runtime.memory import require_memory

Arrays = dict[str, NDArray[Any]]
Headers = dict[str, Header]
_Members = dict[str, zipfile.ZipInfo]

UNNAMED = ""  # The name of a .npy file's only array.

_DEFLATE_RATIO = 1032  # The most that the algorithm can achieve.
# What zipfile raises on a damaged file. RuntimeError stands for encryption and unknown features,
# OSError for an impossible offset.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, OverflowError)


def write_arrays(path: PathLike, arrays: Arrays) -> None:
    # Not np.savez, which in older NumPy leaves its archive open when the disk fills.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def read_arrays(
    path: PathLike,
    kinds: str,
    check: Callable[[Headers], object],
    *,
    compressed: bool = True,
    most: int = 1_000_000,
) -> Arrays:
    """Return every array in the order saved, or raise a ValueError that says what is wrong.

    There may be `most` arrays, of the dtype `kinds`. `check` sees their headers before any data
    is read, and is to refuse what does not fit in memory.
    """
    size = regular_size(path)
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            header = read_header(file, size, kinds)
            check({UNNAMED: header})
            return {UNNAMED: read_data(file, header)}
        # The archive's own index is read first, and can be as long as the file.
        require_memory(size, "Reading this file", "Free some memory, or split it.")
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive, _members(archive, size, compressed, most), kinds, check)
        except _ZIP_ERRORS as error:
            cause = str(error)[:100] or "it ends too soon"
            raise ValueError(f"damaged .npz file ({cause})") from None


def _read(
    archive: zipfile.ZipFile, members: _Members, kinds: str, check: Callable[[Headers], object]
) -> Arrays:
    headers, arrays = {}, {}
    for name, member in members.items():
        with archive.open(member) as stream:
            try:
                headers[name] = read_header(stream, member.file_size, kinds)
            except ValueError as error:
                raise ValueError(f"{name[:40]!r}: {error}") from None
    check(headers)
    for name, member in members.items():
        with archive.open(member) as stream:
            arrays[name] = read_data(stream, headers[name])
    return arrays


def _members(archive: zipfile.ZipFile, size: int, compressed: bool, most: int) -> _Members:
    listed = archive.infolist()
    if len(listed) > most:
        raise ValueError(f"it holds {len(listed):,} arrays, and the limit is {most:,}")
    methods = {member.compress_type for member in listed} - {zipfile.ZIP_STORED}
    if methods and not compressed:
        raise ValueError("it is compressed, which model files never are")
    if methods - {zipfile.ZIP_DEFLATED}:  # zipfile does not bound how far the others expand.
        raise ValueError("it is compressed by a method that NumPy does not write")
    if sum(member.file_size for member in listed) > size * (_DEFLATE_RATIO if methods else 1):
        raise zipfile.BadZipFile("it declares more data than it can hold")
    members = {member.filename.removesuffix(".npy"): member for member in listed}
    # NumPy writes no comments. One that comes from a damaged length hides the next member.
    if any(member.comment for member in listed) or len(members) < len(listed) or UNNAMED in members:
        raise zipfile.BadZipFile("its index is not one that NumPy writes")
    return members
