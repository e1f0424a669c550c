"""Read ``.safetensors`` files, as `read_arrays` reads NumPy's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._io.arrays import Arrays, Headers
from rfkernels._io.npy import Header

_TYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}"
    for kind in "FIU"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("F", 8)
}


def read_safetensors(path: str, check: Callable[[Headers], object]) -> Arrays:
    """Return every tensor, in no particular order. `check` first sees their headers."""
    import safetensors

    library: Any = safetensors  # Its stubs lack annotations.
    try:
        with library.safe_open(path, "numpy") as file:
            names = file.keys()
            headers = {name: _header(name, file.get_slice(name)) for name in names}
        check(headers)
        # Its own loader for NumPy refuses bfloat16.
        tensors = library.deserialize(Path(path).read_bytes())
    except library.SafetensorError as error:
        raise ValueError(f"damaged .safetensors file ({str(error)[:150]})") from None
    return {name: _array(tensor) for name, tensor in tensors}


def _header(name: str, tensor: Any) -> Header:
    if (kind := tensor.get_dtype()) not in _TYPES:
        raise ValueError(f"{name[:40]!r} has the type {kind}. Save it as float32")
    return Header(tuple(tensor.get_shape()), "C", np.dtype(_TYPES[kind]), data_start=0)


def _array(tensor: dict[str, Any]) -> NDArray[Any]:
    array = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]])
    if tensor["dtype"] == "BF16":  # The upper half of a float32.
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.reshape(tensor["shape"])
