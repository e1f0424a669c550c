"""Recognise the kernel and the data that a stored matrix came from."""

import hashlib
import numbers
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

import numpy as np

from rfkernels._base.checks import RealArray, numeric_array
from rfkernels._base.cross import CrossSequences
from rfkernels._base.per_token import PerToken
from rfkernels._base.samples import unpacked
from rfkernels._base.sequences import Sequences


def fingerprint_of(*values: object) -> bytes:
    """Hash kernels, sequences, arrays and plain values, the same way in every process."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Sequences):
            content = fingerprint_of(value.tokens, value.offsets)
        elif isinstance(value, PerToken | CrossSequences):
            content = fingerprint_of(*unpacked(value))
        elif hasattr(value, "get_params"):
            parameters = sorted(value.get_params(deep=False).items())
            content = fingerprint_of(type(value).__name__, *chain.from_iterable(parameters))
        elif callable(value):
            content = b"".join(_trace(value))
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


def _trace(function: Callable[..., object]) -> Iterator[bytes]:
    """A function is known by its values, since its name and its code say too little."""
    for reach in np.geomspace(1e-3, 1e4, 8):
        # It need only work on the scores that it meets.
        with suppress(Exception), np.errstate(all="ignore"):
            yield numeric_array(function(np.linspace(-reach, reach, 1000)), "A value").tobytes()


def still_agrees(stored: RealArray, fresh: RealArray) -> bool:
    """Whether a file's entries are those that the kernel gives now, each row in its own scale."""
    tolerance = 1e-9 if fresh.dtype == np.float64 else 1e-4
    return bool(np.all(np.abs(stored - fresh) <= tolerance * np.abs(fresh).max(-1, keepdims=True)))
