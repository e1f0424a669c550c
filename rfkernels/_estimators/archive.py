"""Write an ``.npz`` file, and read one that may be damaged or foreign.

Members must be uncompressed, so that the size of the file bounds the memory taken.
"""

import io
import os
import stat
import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._files import PathLike, atomic_write
from rfkernels._memory import require_memory
from rfkernels._npy import ARCHIVE_ERRORS, read_data, read_header

Arrays = dict[str, NDArray[Any]]

PLAIN_KINDS = "biufSU"
_MOST_ARRAYS = 64
_COPIES = 3  # The bytes as read, the aligned array, and what validating it takes.


def write_arrays(path: PathLike, arrays: Arrays) -> None:
    # Not np.savez, which in older NumPy leaves its archive open when the disk fills.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def read_arrays(path: PathLike) -> Arrays:
    """Return every array, or raise a ValueError that says what is wrong with the file."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe could wait for ever.
        raise ValueError("it is not a regular file")
    require_memory(_COPIES * status.st_size, f"Loading {os.fspath(path)}", "Free some memory.")
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                _check_members(members, status.st_size)
                return {
                    member.filename.removesuffix(".npy"): _array(archive.read(member))
                    for member in members
                }
        except ARCHIVE_ERRORS as error:
            cause = str(error) or "it ends too soon"
            raise ValueError(f"it is damaged, or is no .npz file ({cause})") from None


def _check_members(members: list[zipfile.ZipInfo], file_size: int) -> None:
    if len(members) > _MOST_ARRAYS:
        raise ValueError(f"it holds {len(members):,} arrays, and the limit is {_MOST_ARRAYS}")
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it is compressed, which model files never are")
    if sum(max(member.file_size, member.compress_size) for member in members) > file_size:
        raise ValueError("it declares more data than it holds")


def _array(content: bytes) -> NDArray[Any]:
    stream = io.BytesIO(content)
    array = read_data(stream, read_header(stream, len(content), PLAIN_KINDS))
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.kind == "U" and array.ravel().view(np.uint32).max(initial=0) > 0x10FFFF:
        raise ValueError("it holds text that is not Unicode")
    return array
