"""Read the command line's ``.npy`` and ``.npz`` files, trusting nothing in them.

Every header is held against the free memory before any data is read.
"""

from __future__ import annotations

import math
import os
import stat
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._checks import real_array
from rfkernels._memory import require_memory
from rfkernels._npy import ARCHIVE_ERRORS, Header, read_data, read_header
from rfkernels._sequences import Sequences, as_sequences, from_packed

# The array as stored, its float64 copy, and the kernel's queries, keys and their temporaries.
_BYTES_A_NUMBER = 40
_BYTES_A_TOKEN = 80
_DEFLATE_RATIO = 1032  # the most that the algorithm can achieve

_LAYOUTS = (["tokens"], ["mask", "tokens"], ["lengths", "tokens"])


def read_sequences(path: str, rows_are_sequences: bool = False) -> Sequences:
    """Read tokens, and a mask or lengths if the file has them."""
    with _opened(path) as (file, size):
        if file.read(2) == b"PK":
            arrays = _read_archive(file, size)
        else:
            arrays = {"tokens": _read_whole_file(file, size)}
        tokens = arrays["tokens"]
        if "mask" in arrays:
            return Sequences.from_padded(tokens, arrays["mask"])
        if "lengths" in arrays:
            return _cut_to_lengths(tokens, arrays["lengths"])
        return as_sequences(tokens, "tokens", rows_are_sequences=rows_are_sequences)


def read_matrix(path: str) -> NDArray[np.float64]:
    with _opened(path) as (file, size):
        return real_array(_read_whole_file(file, size), "bias")


@contextmanager
def _opened(path: str) -> Iterator[tuple[IO[bytes], int]]:
    """Yield a file and its size, and put its name on whatever goes wrong."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # opening a pipe could wait for ever
        raise ValueError(f"{path}: not a regular file")
    with open(path, "rb") as file:
        try:
            # A long double too large for float64 becomes inf, and is refused as such.
            with np.errstate(over="ignore", invalid="ignore"):
                yield file, status.st_size
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        except MemoryError as error:
            raise MemoryError(f"{path}: {error}") from None


def _read_whole_file(file: IO[bytes], size: int) -> NDArray[Any]:
    header = _read_header(file, size)
    _require_room([header])
    return read_data(file, header)


def _read_archive(file: IO[bytes], size: int) -> dict[str, NDArray[Any]]:
    # The archive's own index is read first, and can be as long as the file.
    require_memory(size, "Reading this file", "Split it into parts.")
    try:
        with zipfile.ZipFile(file) as archive:
            members = _list_members(archive, size)
            headers = {}
            for name, member in members.items():
                with archive.open(member) as stream:
                    headers[name] = _read_header(stream, member.file_size)
            _require_room(list(headers.values()))
            arrays = {}
            for name, member in members.items():
                with archive.open(member) as stream:
                    arrays[name] = read_data(stream, headers[name])
            return arrays
    except ARCHIVE_ERRORS as error:
        raise ValueError(f"damaged .npz file ({str(error)[:100] or 'it ends too soon'})") from None


def _list_members(archive: zipfile.ZipFile, size: int) -> dict[str, zipfile.ZipInfo]:
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    # Strict, since skipping a misspelt mask would pass padding off as tokens.
    if sorted(names) not in _LAYOUTS:
        found = ", ".join(repr(name[:40]) for name in names[:5]) or "nothing"
        raise ValueError(f"expected 'tokens', alone or with 'mask' or 'lengths'; found {found}")
    members = dict(zip(names, archive.infolist(), strict=True))
    for name, member in members.items():
        # zipfile puts no bound on how far the other methods expand in one read.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name!r} is compressed by a method that NumPy does not write")
        if member.file_size > size * _DEFLATE_RATIO:
            raise zipfile.BadZipFile(f"{name!r} declares more data than the file can hold")
        if member.comment:  # NumPy writes none; a damaged length hides the next member in one
            raise zipfile.BadZipFile(f"the index entry of {name!r} is too long")
    return members


def _read_header(stream: IO[bytes], size: int) -> Header:
    header = read_header(stream, size, kinds="biuf")
    if len(header.shape) > 3:
        raise ValueError(f"expected at most the axes (n, tokens, d), found {len(header.shape)}")
    return header


def _require_room(headers: list[Header]) -> None:
    needed = 0
    for header in headers:
        # An empty axis counts as one: shape (10**12, 0, 1) holds nothing, yet has 10**12 lengths.
        *axes, d = [max(n, 1) for n in header.shape] or [1]
        needed += math.prod(axes) * (d * _BYTES_A_NUMBER + _BYTES_A_TOKEN)
    require_memory(needed, "Working on this input", "Split it into parts.")


def _cut_to_lengths(tokens: NDArray[Any], lengths: NDArray[Any]) -> Sequences:
    """Apply `lengths` to tokens padded at the end, (n, tokens, d), or packed, (total, d)."""
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu":
        raise ValueError(
            f"lengths must be integers of shape (n,), got {lengths.dtype.name} {lengths.shape}"
        )
    if tokens.ndim not in (2, 3):
        raise ValueError(f"tokens must have shape (n, tokens, d) or (total, d), got {tokens.shape}")
    longest = tokens.shape[-2]
    if len(wrong := np.flatnonzero((lengths < 1) | (lengths > longest))):
        raise ValueError(f"lengths[{wrong[0]}] is {lengths[wrong[0]]}, not from 1 to {longest}")
    lengths = lengths.astype(np.int64)

    if tokens.ndim == 2:
        if lengths.sum() != len(tokens):
            raise ValueError(f"lengths sum to {lengths.sum()}, but there are {len(tokens)} tokens")
        return from_packed(tokens, lengths, "tokens")
    if len(lengths) != len(tokens):
        raise ValueError(f"there are {len(lengths)} lengths for {len(tokens)} sequences")
    return Sequences.from_padded(tokens, np.arange(longest) < lengths[:, np.newaxis])
