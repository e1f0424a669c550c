"""Tell what an argument holds from its outside, and open the containers that NumPy cannot."""

from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np


def opened(X: Any) -> Any:
    """X as a list or an array, if it is another library's container of sequences."""
    if isinstance(X, np.ndarray | list | tuple | str | bytes) or hasattr(X, "columns"):
        return X
    if hasattr(X, "detach") and hasattr(X, "double"):
        if getattr(X, "is_nested", False):
            return list(X.unbind())
        # NumPy reads no tensor that tracks gradients, is in bfloat16 or lies on a GPU. Apple's has
        # no float64, so the move comes first.
        tensor = X.detach().cpu()
        return tensor if tensor.is_complex() else tensor.double()
    if hasattr(X, "to_list") or hasattr(X, "to_pylist"):  # A column, or a ragged array.
        with suppress(TypeError, ValueError):
            return np.asarray(X)
        return X.to_list() if hasattr(X, "to_list") else X.to_pylist()
    is_array = hasattr(X, "__array__") or hasattr(X, "shape")
    in_order = isinstance(X, Iterable) and not isinstance(X, Iterator | Mapping | Set)
    return list(X) if in_order and not is_array else X


def holds_objects(X: object) -> bool:
    """Whether X is a list, or a column, of separate objects that may differ in shape."""
    is_column = getattr(X, "ndim", None) == 1 and getattr(X, "dtype", None) == np.dtype(object)
    return is_column or isinstance(X, list | tuple)


def is_table(X: Any) -> bool:
    """Whether X, once `opened`, has fewer than three axes and no rows of different lengths."""
    if _has_axes(X, 3):
        return False
    return not (holds_objects(X) and len({len(row) for row in X if _has_axes(row, 1)}) > 1)


def is_missing(value: object) -> bool:
    """Whether `value` is None, NaN, or pandas' NA or NaT."""
    if value is None or type(value).__name__ == "NAType":  # That one refuses to be compared.
        return True
    return not hasattr(value, "__len__") and bool(value != value)


def _has_axes(X: Any, count: int) -> bool:
    if count and holds_objects(X):  # The first item speaks for all. An empty list fits any shape.
        return len(X) == 0 or _has_axes(opened(next(iter(X))), count - 1)
    return getattr(X, "ndim", len(getattr(X, "shape", ()))) >= count
