"""Gram matrices that the user has computed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.parts import row_parts

_ASYMMETRY = 1e-4  # Relative to the largest entry; leaves room for float32.
_SIDE_OF_A_TILE = 256


def is_precomputed(kernel: object) -> bool:
    return isinstance(kernel, str) and kernel == "precomputed"


def check_gram(matrix: NDArray[Any]) -> None:
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"A precomputed Gram matrix must be square, got shape {matrix.shape}.")
    tolerance = _ASYMMETRY * max(matrix.max(), -matrix.min())
    parts = row_parts(len(matrix), 1, _SIDE_OF_A_TILE)
    for k, rows in enumerate(parts):
        for columns in parts[k:]:
            unequal = np.abs(matrix[rows, columns] - matrix[columns, rows].T) > tolerance
            if unequal.any():
                i, j = np.argwhere(unequal)[0] + (rows.start, columns.start)
                raise ValueError(
                    f"A precomputed Gram matrix must be symmetric, but X[{i}, {j}] is "
                    f"{matrix[i, j]:g} and X[{j}, {i}] is {matrix[j, i]:g}."
                )
