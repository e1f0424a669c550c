"""Model files: one uncompressed ``.npz`` of plain arrays, with a JSON header among them.

Every name in quotes here is part of the format.
"""

import json
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rfkernels import __version__
from rfkernels._base.checks import FloatArray, check_integer, real_array
from rfkernels._base.sequences import Columns
from rfkernels._io.arrays import Arrays, read_arrays, write_arrays
from rfkernels._io.files import PathLike
from rfkernels._runtime.memory import require_memory

FORMAT = "rfkernels-model"
VERSION = 2

PLAIN_KINDS = "biufSU"

_LONGEST_HEADER = 2**16
_MOST_ARRAYS = 1024
_COPIES = 3  # The array as read, in this machine's byte order, and what validating it takes.


class Record(NamedTuple):
    """What a file holds of one estimator. Each array is checked as it is taken."""

    header: dict[str, Any]
    arrays: Arrays

    def take(self, name: str, kinds: str, *shape: int | None) -> NDArray[Any]:
        """An array of the expected type and shape, in which None is any positive length."""
        if (array := self.arrays.get(name)) is None:
            raise ValueError(f"it lacks the array {name!r}")
        fits = array.ndim == len(shape) and all(
            found == wanted if wanted else found > 0
            for found, wanted in zip(array.shape, shape, strict=True)
        )
        if not fits or array.dtype.kind not in kinds:
            raise ValueError(f"its array {name!r} has type {array.dtype} and shape {array.shape}")
        return array

    def finite(self, name: str, *shape: int | None) -> FloatArray:
        return real_array(self.take(name, "f", *shape), name)

    def columns(self, count: int) -> Columns:
        if "feature_names_in" not in self.arrays:
            return None
        return tuple(self.take("feature_names_in", "U", count).tolist())


def write_record(path: PathLike, record: Record, version: int) -> None:
    envelope = {"format": FORMAT, "version": version, "written_by": __version__}
    header = json.dumps(envelope | record.header | {"arrays": sorted(record.arrays)}).encode()
    if len(header) > _LONGEST_HEADER or len(record.arrays) >= _MOST_ARRAYS:
        raise ValueError(
            f"A model file holds at most {_MOST_ARRAYS:,} arrays and {_LONGEST_HEADER:,} bytes of "
            "settings, and this model has more. Use pickle."
        )
    write_arrays(path, record.arrays | {"header": np.array(header)})


def read_record(path: str) -> Record:
    def require_room(headers: object) -> None:
        require_memory(_COPIES * os.path.getsize(path), f"Loading {path}", "Free some memory.")

    # Without compression, the size of the file bounds the memory taken.
    arrays = read_arrays(path, PLAIN_KINDS, require_room, compressed=False, most=_MOST_ARRAYS)
    return Record(_header(arrays), arrays)


def present(values: dict[str, Any]) -> Arrays:
    return {name: np.asarray(value) for name, value in values.items() if value is not None}


def plain(labels: NDArray[Any] | None, name: str) -> NDArray[Any] | None:
    """An array of labels or names, which may hold objects, as one that needs no pickle."""
    if labels is None:
        return None
    array = np.array(labels.tolist()) if labels.dtype == object else labels
    if array.dtype.kind not in PLAIN_KINDS or array.tolist() != labels.tolist():
        raise ValueError(f"Only numbers or text can be saved as {name}_. Use pickle.")
    return array


def _header(arrays: Arrays) -> dict[str, Any]:
    text = arrays.get("header")
    header = None
    if text is not None and text.dtype.kind == "S" and text.shape == ():
        if text.nbytes > _LONGEST_HEADER:
            raise ValueError(f"its header is longer than the limit of {_LONGEST_HEADER:,} bytes")
        try:
            header = json.loads(text.item())
        except ValueError:
            raise ValueError("its header is damaged") from None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError("it is not an rfkernels model file")
    version = check_integer(header.get("version"), "its format version", minimum=1)
    if version > VERSION:
        raise ValueError(
            f"it is in format version {version}, and rfkernels {__version__} reads up to version "
            f"{VERSION}. Upgrade rfkernels"
        )
    # A zip file's index has no checksum, so damage there can hide an optional array.
    if header.get("arrays") != sorted(arrays.keys() - {"header"}):
        raise ValueError("it does not hold the arrays that its header lists")
    return header
