"""Write an ``.npz`` file, and read one that may be damaged or foreign.

``np.load`` allocates whatever a header declares. Here members must be uncompressed, so the size
of the file bounds the memory taken, and an array is only ever made of bytes that were read.
"""

import io
import os
import stat
import warnings
import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._files import PathLike, atomic_write
from rfkernels._memory import require_memory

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
        # RuntimeError stands for encryption and unknown features, OSError for an impossible offset.
        except (zipfile.BadZipFile, EOFError, RuntimeError, OSError, OverflowError) as error:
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
    try:
        with warnings.catch_warnings(action="ignore"):
            np.lib.format.read_magic(stream)
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    except Exception:  # The header is Python source, so any of the parser's errors can come.
        raise ValueError("one of its members is not a NumPy array") from None
    if dtype.kind not in PLAIN_KINDS:
        raise ValueError(f"it holds an array of type {dtype.name}, and nothing is ever unpickled")
    try:
        flat = np.frombuffer(content, dtype, offset=stream.tell())
        array = flat.reshape(shape, order="F" if fortran_order else "C")
    except (TypeError, ValueError):
        raise ValueError("an array's shape does not match its size") from None
    if dtype.kind == "U" and flat.view(f"{dtype.byteorder}u4").max(initial=0) > 0x10FFFF:
        raise ValueError("it holds text that is not Unicode")
    return array.astype(dtype.newbyteorder("="))
