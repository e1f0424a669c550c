"""Tell what an argument holds from its outside, before any of it is converted."""

from typing import Any

import numpy as np


def holds_objects(X: object) -> bool:
    """Whether X is a list, or a column, of separate objects that may differ in shape."""
    is_column = getattr(X, "ndim", None) == 1 and getattr(X, "dtype", None) == np.dtype(object)
    return is_column or isinstance(X, list | tuple)


def is_table(X: object) -> bool:
    """Whether X has fewer than the three axes of a batch of sequences."""
    return not _has_axes(X, 3)


def _has_axes(X: Any, count: int) -> bool:
    if count and holds_objects(X):  # The first item speaks for all. An empty list fits any shape.
        return len(X) == 0 or _has_axes(next(iter(X)), count - 1)
    return getattr(X, "ndim", len(getattr(X, "shape", ()))) >= count
