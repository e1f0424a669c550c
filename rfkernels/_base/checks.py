"""Checks on arguments. Each returns a clean value, or raises a ValueError that names it."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rfkernels._base.containers import holds_objects, is_missing, opened

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
RealArray = NDArray[Any]  # float64 or float32, whichever the caller chose.
FloatType = np.dtype[np.floating[Any]]


def check_integer(value: object, name: str, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def check_count(value: object, name: str) -> int | None:
    """A positive integer, or None for a default that the caller knows."""
    return None if value is None else check_integer(value, name, minimum=1)


def check_real(
    value: object, name: str, *, minimum: float | None = None, exclusive: bool = False
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite real number, got {value!r}.")
    number = float(value)
    if minimum is not None and (number < minimum or (exclusive and number == minimum)):
        relation = "greater than" if exclusive else "at least"
        raise ValueError(f"{name} must be {relation} {minimum:g}, got {value!r}.")
    return number


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_choice(value: object, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def check_dtype(dtype: DTypeLike) -> FloatType:
    with suppress(TypeError):
        if (checked := np.dtype(dtype)) in (np.float64, np.float32):
            return cast(FloatType, checked)
    raise ValueError(f"dtype must be float64 or float32, got {dtype!r}.")


def numeric_array(value: Any, name: str) -> NDArray[Any]:
    """View `value` as an array of real numbers of any type, finite or not. Missing is NaN."""
    if hasattr(value, "toarray"):
        raise ValueError(f"{name} is sparse, which is not supported: pass {name}.toarray().")
    if isinstance(value, Iterator | Mapping):
        whole = f"{name}.values()" if isinstance(value, Mapping) else f"list({name})"
        kind = type(value).__name__
        raise ValueError(f"{name} must hold real numbers, but is a {kind}: pass {whole}.")
    if np.ma.is_masked(value):
        raise ValueError(
            f"{name} has masked entries, which would be read as data. Drop what is missing, "
            "or for padding use Sequences.from_padded(tokens, mask)."
        )
    try:
        array = np.asarray(opened(value))
        if holds_objects(array) and len(array) and np.ndim(array[0]):  # As Parquet's lists come.
            array = np.array(array.tolist())
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype == object and array.ndim:
        items = [np.nan if is_missing(item) else item for item in array.flat]
        if all(isinstance(item, numbers.Real) for item in items):
            return np.array(items, dtype=np.float64).reshape(array.shape)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must hold real numbers.")
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float64):  # bfloat16, and the like.
        return array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        found = "text" if array.dtype.kind in "SUT" else f"values of type {array.dtype}"
        raise ValueError(f"{name} must hold real numbers, but holds {found}.")
    return array


def real_array(value: object, name: str) -> FloatArray:
    """Return `value` as a finite float64 array, which may share its memory."""
    array = numeric_array(value, name).astype(np.float64, copy=False)
    if (position := first_non_finite(array)) is not None:
        index = f"[{', '.join(map(str, position))}]" if position else ""
        missing = " or missing" if np.isnan(array[position]) else ""
        found = f"{name}{index} is {spell(array[position])}{missing}"
        raise ValueError(f"{found}; every value must be finite.")
    return array


def first_non_finite(array: NDArray[Any]) -> tuple[int, ...] | None:
    finite = np.isfinite(array)
    if finite.all():
        return None
    return tuple(int(index) for index in np.unravel_index(np.argmin(finite), array.shape))


def spell(non_finite: float) -> str:
    return "NaN" if math.isnan(non_finite) else str(float(non_finite))
