"""Read ``.npy``, ``.npz`` and ``.safetensors`` files that may be damaged, and write ``.npz``.

``np.load`` allocates whatever a header declares. Here a header is first checked against the size of
its file, and nothing is ever unpickled.
"""

import io
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rfkernels._io.files import PathLike, atomic_write, regular_size
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import filtering
from rfkernels.exceptions import FileError

Arrays = dict[str, NDArray[Any]]
Headers = dict[str, "Header"]

UNNAMED = ""  # The name of a .npy file's only array.

_LONGEST_HEADER = 10_000  # NumPy's own limit
_OBJECTS = (
    ", and nothing is ever unpickled. Save sequences of different lengths with "
    "np.savez(file, *sequences), and text as np.array(text, dtype=str)"
)
_DEFLATE_RATIO = 1032  # The most that the algorithm can achieve.
# What zipfile raises on a damaged file. RuntimeError stands for encryption and unknown features,
# OSError for an impossible offset.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, OverflowError)
_TENSOR_TYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}"
    for kind in "FIU"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("F", 8)
}


class Header(NamedTuple):
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    dtype: np.dtype[Any]
    data_start: int


def read_header(stream: IO[bytes], size: int, kinds: str) -> Header:
    """Read the header of an array of one of these dtype `kinds`, in a stream of `size` bytes."""
    stream.seek(0)
    start = io.BytesIO(stream.read(_LONGEST_HEADER))
    if not start.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
        raise FileError("not a NumPy array file (.npy or .npz)")
    version = np.lib.format.read_magic(start)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise FileError(f".npy format {version[0]}.{version[1]} is not one of 1.0, 2.0 and 3.0")
    # 3.0 differs from 2.0 only in the encoding of field names, which numbers lack.
    read = getattr(np.lib.format, f"read_array_header_{min(version[0], 2)}_0")
    try:
        with filtering("ignore"):
            fields = read(start)
    except Exception:  # the header is Python source, so any of the parser's errors can come
        raise FileError("damaged .npy header") from None

    header = Header(fields[0], "F" if fields[1] else "C", fields[2], data_start=start.tell())
    if header.dtype.kind not in kinds:
        note = _OBJECTS if header.dtype.hasobject else ""
        raise FileError(f"expected real numbers, found values of type {header.dtype.name}{note}")
    if not all(type(n) is int and 0 <= n < 2**63 for n in header.shape):
        raise FileError("damaged .npy header: the shape is impossible")
    declared, stored = math.prod(header.shape) * header.dtype.itemsize, size - header.data_start
    if declared != stored:
        raise FileError(
            f"truncated or damaged: shape {header.shape} takes {declared:,} bytes "
            f"and there are {stored:,}"
        )
    return header


def _read_data(stream: IO[bytes]) -> NDArray[Any]:
    """Read from the very start to the very end, which makes zipfile verify its checksum."""
    stream.seek(0)
    with filtering("ignore"):
        array = np.lib.format.read_array(stream, allow_pickle=False)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.kind == "U" and array.ravel().view(np.uint32).max(initial=0) > 0x10FFFF:
        raise FileError("it holds text that is not Unicode")
    return array


def map_array(path: PathLike, kinds: str) -> NDArray[Any]:
    """A read-only memory map of a .npy file."""
    with open(path, "rb") as file:
        header = read_header(file, os.fstat(file.fileno()).st_size, kinds)
        return np.memmap(file, header.dtype, "r", header.data_start, header.shape, header.order)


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
    """Return every array in the order saved, or raise a FileError that says what is wrong.

    There may be `most` arrays, of the dtype `kinds`. `check` sees their headers before any data
    is read, and is to refuse what does not fit in memory.
    """
    size = regular_size(path)
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            check({UNNAMED: read_header(file, size, kinds)})
            return {UNNAMED: _read_data(file)}
        # The archive's own index is read first, and can be as long as the file.
        require_memory(size, "Reading this file", "Free some memory, or split it.")
        try:
            with zipfile.ZipFile(file) as archive:
                members = _members(archive, size, compressed, most)

                def read(name: str, part: Callable[..., Any], *arguments: object) -> Any:
                    with archive.open(members[name]) as stream:
                        try:
                            return part(stream, *arguments)
                        except ValueError as error:
                            raise FileError(f"{name[:40]!r}: {error}") from None

                sizes = {name: member.file_size for name, member in members.items()}
                check({name: read(name, read_header, sizes[name], kinds) for name in members})
                return {name: read(name, _read_data) for name in members}
        except _ZIP_ERRORS as error:
            cause = str(error)[:100] or "it ends too soon"
            raise FileError(f"damaged .npz file ({cause})") from None


def _members(
    archive: zipfile.ZipFile, size: int, compressed: bool, most: int
) -> dict[str, zipfile.ZipInfo]:
    listed = archive.infolist()
    if len(listed) > most:
        raise FileError(f"it holds {len(listed):,} arrays, and the limit is {most:,}")
    methods = {member.compress_type for member in listed} - {zipfile.ZIP_STORED}
    if methods and not compressed:
        raise FileError("it is compressed, which model files never are")
    if methods - {zipfile.ZIP_DEFLATED}:  # zipfile does not bound how far the others expand.
        raise FileError("it is compressed by a method that NumPy does not write")
    if sum(member.file_size for member in listed) > size * (_DEFLATE_RATIO if methods else 1):
        raise zipfile.BadZipFile("it declares more data than it can hold")
    members = {member.filename.removesuffix(".npy"): member for member in listed}
    # NumPy writes no comments. One that comes from a damaged length hides the next member.
    if any(member.comment for member in listed) or len(members) < len(listed) or UNNAMED in members:
        raise zipfile.BadZipFile("its index is not one that NumPy writes")
    return members


def read_safetensors(path: str, check: Callable[[Headers], object]) -> Arrays:
    """Return every tensor, by the numbers in their names. `check` first sees their headers."""
    import safetensors

    library: Any = safetensors  # Its stubs lack annotations.
    try:
        with library.safe_open(path, "numpy") as file:
            names = file.keys()
            headers = {name: _tensor_header(name, file.get_slice(name)) for name in names}
        check(headers)
        # Its own loader for NumPy refuses bfloat16.
        tensors = library.deserialize(Path(path).read_bytes())
    except library.SafetensorError as error:
        raise FileError(f"damaged .safetensors file ({str(error)[:150]})") from None
    tensors.sort(key=lambda item: re.sub(r"\d+", lambda number: number[0].zfill(20), item[0]))
    return {name: _tensor_array(tensor) for name, tensor in tensors}


def _tensor_header(name: str, tensor: Any) -> Header:
    if (kind := tensor.get_dtype()) not in _TENSOR_TYPES:
        raise FileError(f"{name[:40]!r} has the type {kind}. Save it as float32")
    return Header(tuple(tensor.get_shape()), "C", np.dtype(_TENSOR_TYPES[kind]), data_start=0)


def _tensor_array(tensor: dict[str, Any]) -> NDArray[Any]:
    array = np.frombuffer(tensor["data"], _TENSOR_TYPES[tensor["dtype"]])
    if tensor["dtype"] == "BF16":  # The upper half of a float32.
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.reshape(tensor["shape"])
