"""Checks on arguments. Each returns a clean value, or raises an error that names the argument."""

import importlib
import math
import numbers
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from types import ModuleType
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rfkernels._base.messages import compose
from rfkernels.exceptions import InputError, ParameterError

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
RealArray = NDArray[Any]  # float64 or float32, whichever the caller chose.
FloatType = np.dtype[np.floating[Any]]

_PLAIN = (np.ndarray, list, tuple, str, bytes)
_ASYMMETRY = 1e-4  # Relative to the largest entry; leaves room for float32.
_SIDE_OF_A_TILE = 256


def must_be(name: str, wanted: str, value: object) -> ParameterError:
    """The error for a setting that is not what is `wanted`."""
    message = compose("{} must be {}, got {!r:.200}.", name, wanted, value)
    return ParameterError(message, argument=_argument(name))


def bad_input(name: str, fault: str, sample: int | None = None) -> InputError:
    """The error for an array, or a sample of one, whose name is followed by its `fault`."""
    return InputError(compose("{} {}", name, fault), argument=_argument(name), sample=sample)


def _argument(name: str) -> str | None:
    """The argument in a name such as "y", "y[3]" or "n_jobs, unless None,"."""
    argument = re.split(r"[\[(,]", name)[0]
    return argument if argument.isidentifier() else None


def check_integer(value: object, name: str, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise must_be(name, f"an integer of at least {minimum}", value)
    return int(value)


def check_count(value: object, name: str) -> int | None:
    """A positive integer, or None for a default that the caller knows."""
    return None if value is None else check_integer(value, name, minimum=1)


def check_real(
    value: object, name: str, *, minimum: float | None = None, exclusive: bool = False
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise must_be(name, "a finite real number", value)
    number = float(value)
    if minimum is not None and (number < minimum or (exclusive and number == minimum)):
        raise must_be(name, f"{'greater than' if exclusive else 'at least'} {minimum:g}", value)
    return number


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise must_be(name, "True or False", value)
    return bool(value)


def check_choice(value: object, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise must_be(name, f"one of {', '.join(map(repr, choices))}", value)
    return value


def check_dtype(dtype: DTypeLike) -> FloatType:
    with suppress(TypeError):
        if (checked := np.dtype(dtype)) in (np.float64, np.float32):
            return cast(FloatType, checked)
    raise must_be("dtype", "float64 or float32", dtype)


def numeric_array(value: Any, name: str) -> NDArray[Any]:
    """View `value` as an array of real numbers of any type, finite or not. Missing is NaN."""
    if hasattr(value, "toarray"):
        raise bad_input(name, f"is sparse, which is not supported: pass {name}.toarray().")
    if isinstance(value, Iterator | Mapping):
        whole = f"{name}.values()" if isinstance(value, Mapping) else f"list({name})"
        raise bad_input(
            name, f"must hold real numbers, but is a {type(value).__name__}: pass {whole}."
        )
    if np.ma.is_masked(value):
        raise bad_input(
            name,
            "has masked entries, which would be read as data. Drop what is missing, "
            "or for padding use Sequences.from_padded(tokens, mask).",
        )
    value = unwrap(value)
    try:
        array = np.asarray(value)
        if holds_objects(array) and len(array) and np.ndim(array[0]):  # As Parquet's lists come.
            array = np.array(array.tolist())
    except (TypeError, ValueError) as error:
        raise bad_input(name, f"is not a rectangular array of numbers: {error}") from None
    if array.dtype == object and array.ndim:
        items = [np.nan if is_missing(item) else item for item in array.flat]
        if all(isinstance(item, numbers.Real) for item in items):
            return np.array(items, dtype=np.float64).reshape(array.shape)
    if array.dtype.kind == "c":
        raise InputError(compose("Complex data not supported: {} must hold real numbers.", name))
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float64):  # bfloat16, and the like.
        return array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        found = "text" if array.dtype.kind in "SUT" else f"values of type {array.dtype}"
        raise bad_input(name, f"must hold real numbers, but holds {found}.")
    return array


def real_array(value: object, name: str, *, rows_are_samples: bool = False) -> FloatArray:
    """Return `value` as a finite float64 array, which may share its memory."""
    array = numeric_array(value, name).astype(np.float64, copy=False)
    if (position := first_non_finite(array)) is not None:
        index = f"[{', '.join(map(str, position))}]" if position else ""
        found = spell(array[position]) + " or missing" * bool(np.isnan(array[position]))
        sample = position[0] if position and rows_are_samples else None
        raise bad_input(name + index, f"is {found}; every value must be finite.", sample)
    return array


def is_precomputed(kernel: object) -> bool:
    return isinstance(kernel, str) and kernel == "precomputed"


def check_gram(matrix: NDArray[Any]) -> None:
    """Refuse a precomputed matrix that is not symmetric. A memory map is read by tiles."""
    if matrix.shape[0] != matrix.shape[1]:
        raise bad_input("X", f"is a precomputed Gram matrix, so must be square: {matrix.shape}.")
    tolerance = _ASYMMETRY * max(matrix.max(), -matrix.min())
    parts = [slice(i, i + _SIDE_OF_A_TILE) for i in range(0, len(matrix), _SIDE_OF_A_TILE)]
    for k, rows in enumerate(parts):
        for columns in parts[k:]:
            unequal = np.abs(matrix[rows, columns] - matrix[columns, rows].T) > tolerance
            if unequal.any():
                i, j = np.argwhere(unequal)[0] + (rows.start, columns.start)
                raise InputError(
                    f"A precomputed Gram matrix must be symmetric, but X[{i}, {j}] is "
                    f"{matrix[i, j]:g} and X[{j}, {i}] is {matrix[j, i]:g}.",
                    argument="X",
                )


def first_non_finite(array: NDArray[Any]) -> tuple[int, ...] | None:
    finite = np.isfinite(array)
    if finite.all():
        return None
    return tuple(int(index) for index in np.unravel_index(np.argmin(finite), array.shape))


def spell(non_finite: float) -> str:
    return "NaN" if math.isnan(non_finite) else str(float(non_finite))


def unwrap(X: Any) -> Any:
    """X as a list or an array, if it is another library's container of sequences."""
    if isinstance(X, _PLAIN) or hasattr(X, "columns"):
        return X
    if hasattr(X, "detach") and hasattr(X, "double"):
        if getattr(X, "is_nested", False):
            return list(X.unbind())
        if getattr(X, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
            raise InputError(
                "A tensor requires a gradient, which NumPy's results would silently lack. For "
                "gradients use rk.torch.Kernel(kernel), with learn for its parameters. Otherwise "
                "pass tensor.detach() or embedding.weight.detach(), or use torch.no_grad()."
            )
        # NumPy reads no tensor that tracks gradients, is in bfloat16 or lies on a GPU. Apple's has
        # no float64, so the move comes first.
        tensor = X.detach().cpu()
        X = tensor if tensor.is_complex() else tensor.double()
        with suppress(TypeError, ValueError):
            return np.asarray(X)
    if hasattr(X, "to_list") or hasattr(X, "to_pylist"):  # A column, or a ragged array.
        with suppress(TypeError, ValueError):
            return np.asarray(X)
        return X.to_list() if hasattr(X, "to_list") else X.to_pylist()
    is_array = hasattr(X, "__array__") or hasattr(X, "shape")
    in_order = isinstance(X, Iterable) and not isinstance(X, Iterator | Mapping | Set)
    return list(X) if in_order and not is_array else X


def unwrap_batch(X: Any) -> Any:
    """Unwrap X and each sequence in it, after which looking at them converts nothing again."""
    if hasattr(X, "iloc"):  # It would lose its index.
        return X
    return [unwrap(item) for item in X] if isinstance(X := unwrap(X), list | tuple) else X


def items_of(values: Any) -> list[Any] | None:
    """The entries along the first axis, or None if `values` has none in an order."""
    if hasattr(values, "columns"):  # A frame, which would go by its columns.
        table = values.to_numpy()
        values = table[:, 0] if table.shape[1] == 1 and table.dtype == object else table
    values = unwrap(values)
    if isinstance(values, str | bytes | Mapping | Set) or getattr(values, "ndim", 1) == 0:
        return None
    return list(values) if hasattr(values, "__len__") else None


def holds_objects(X: object) -> bool:
    """Whether X is a list, or a column, of separate objects that may differ in shape."""
    is_column = getattr(X, "ndim", None) == 1 and getattr(X, "dtype", None) == np.dtype(object)
    return is_column or isinstance(X, list | tuple)


def is_table(X: Any) -> bool:
    """Whether X has fewer than three axes and no rows of different lengths."""
    if _has_axes(X := unwrap(X), 3):
        return False
    return not (holds_objects(X) and len({len(row) for row in X if _has_axes(row, 1)}) > 1)


def is_missing(value: object) -> bool:
    """Whether `value` is None, NaN, or pandas' NA or NaT."""
    if value is None or type(value).__name__ == "NAType":  # That one refuses to be compared.
        return True
    return not hasattr(value, "__len__") and bool(value != value)


def _has_axes(X: Any, count: int) -> bool:
    if count and holds_objects(X):  # The first item speaks for all. An empty list fits any shape.
        return len(X) == 0 or _has_axes(unwrap(next(iter(X))), count - 1)
    return getattr(X, "ndim", len(getattr(X, "shape", ()))) >= count


def require(module_name: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        package = module_name.partition(".")[0]
        wanted = '"dask[array,distributed]"' if extra == "dask" else package
        raise ImportError(
            f"This needs {package}, from the {extra!r} extra. Run: pip install {wanted}"
        ) from error
