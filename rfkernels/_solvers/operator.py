"""The interfaces through which solvers read a Gram matrix K, wherever it is computed and kept.

K is symmetric, n by n and float64. Every array that a method returns is new, and the caller may
overwrite it. A solver calls from one thread, one method at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import row_parts

Summary = Callable[[FloatArray, FloatArray], FloatArray]


class Entries(Protocol):
    """A matrix that can be read in part, which is all that pivoted Cholesky needs."""

    def __len__(self) -> int: ...

    def diagonal(self) -> FloatArray: ...

    def block(self, rows: IntArray, columns: IntArray) -> FloatArray:
        """Return ``K[np.ix_(rows, columns)]``.

        Both are non-empty and free of repeats. ``rows`` is increasing and may be all of 0..n-1;
        ``columns`` is short and in any order.
        """


class StoredOperator(Entries, Protocol):
    """A matrix whose entries have all been evaluated, so that reading it again is cheap."""

    def product(self, vectors: FloatArray) -> FloatArray:
        """Return ``K @ vectors`` for ``vectors`` of shape (n, k)."""


class Operator(Entries, Protocol):
    """A matrix whose entries are evaluated when they are asked for."""

    def sum_over_rows(
        self, summary: Summary, rows: IntArray, columns: IntArray, data: FloatArray
    ) -> FloatArray:
        """Return the sum of ``summary(block(part, columns), data[part])`` over parts of ``rows``.

        The operator cuts ``rows`` as it likes, and runs ``summary`` where the block is, so that
        only sums travel. ``data`` has shape (n, k), one row for each row of K. ``summary`` is
        picklable, may overwrite the block, and returns a new array of one fixed shape. It and its
        result each hold about ``len(columns) ** 2`` numbers, so parts should be thousands of rows.
        """

    def store(self) -> StoredOperator:
        """Evaluate every entry once, and keep them for as long as this operator is open."""


class MatrixOperator:
    """A symmetric matrix in memory or mapped from a file. It is read by rows, and never changed."""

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
