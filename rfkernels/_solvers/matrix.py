"""The operator of a matrix that is already in memory, or mapped from a file."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._solvers.operator import Summary


class MatrixOperator:
    """Reads a symmetric matrix by rows, a bounded part at a time, and never changes it."""

    def __init__(self, matrix: NDArray[Any]) -> None:
        self.matrix = np.asarray(matrix)

    def __len__(self) -> int:
        return len(self.matrix)

    def diagonal(self) -> FloatArray:
        return self.matrix.diagonal().astype(np.float64)

    def block(self, rows: IntArray, columns: IntArray) -> FloatArray:
        # A column is scattered over every page of a file, but by symmetry a row will do.
        return self.matrix[np.ix_(columns, rows)].T.astype(np.float64, copy=False)

    def product(self, vectors: FloatArray) -> FloatArray:
        image = np.empty(vectors.shape)
        for part in row_parts(len(self), len(self)):
            image[part] = self.matrix[part] @ vectors
        return image

    def sum_over_rows(
        self, summary: Summary, rows: IntArray, columns: IntArray, data: FloatArray
    ) -> FloatArray:
        parts = (rows[part] for part in row_parts(len(rows), len(columns)))
        return np.asarray(sum(summary(self.block(part, columns), data[part]) for part in parts))

    def store(self) -> Self:
        return self
