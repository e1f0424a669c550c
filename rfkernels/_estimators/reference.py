"""The fitted side of a kernel method: the sequences that new ones are compared with."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from rfkernels._checks import FloatArray
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.finite import FiniteKernel
from rfkernels._progress import progress_bar
from rfkernels._sequences import Sequences
from rfkernels._solvers.arrays import row_parts
from rfkernels._threads import thread_count

_BLOCK_ENTRIES = 2**22
_LONGEST_SIDE = 2**14
_FEATURE_ENTRIES = 2**24


class Reference:
    """Keeps its sequences prepared, so that a single new one costs little beyond its entries."""

    def __init__(self, kernel: Kernel, sequences: Sequences, prepared: Any = None) -> None:
        self.kernel, self.sequences = kernel, sequences
        self._first = sequences[:1]
        if prepared is not None:
            self.prepared = prepared

    def __reduce__(self) -> tuple[Any, ...]:
        return Reference, (self.kernel, self.sequences)

    @cached_property
    def prepared(self) -> Any:
        return self.kernel._prepare(self.sequences)

    def prepare(self, new: Sequences) -> Any:
        """Prepare new sequences, if they can be compared with these."""
        if len(new) == 0:  # An empty list has no d.
            return self.prepared[:0]
        self.kernel._check_match(new, self._first, ("X", "the training data"))
        return self.kernel._prepare(new)

    def blocks(self, new: Any, n_jobs: int | None) -> Iterator[tuple[slice, FloatArray]]:
        """Yield K(these, new) for a few of the new sequences at a time."""
        for part in row_parts(len(new), len(self.sequences), _BLOCK_ENTRIES):
            yield part, self.kernel._gram(self.prepared, new[part], n_jobs=n_jobs)

    def combine(self, new: Any, coef: FloatArray, n_jobs: int | None) -> FloatArray:
        """K(new, these) @ coef, holding one block of bounded size at a time."""
        n = len(self.sequences)
        if n * len(new) <= _BLOCK_ENTRIES:
            return np.asarray(self.kernel._gram(self.prepared, new, n_jobs=n_jobs).T @ coef)
        values = np.zeros((len(new), coef.shape[1]))
        with progress_bar(n * len(new), "auto") as advance:
            for rows in row_parts(n, 1, _LONGEST_SIDE):
                these = self.prepared[rows]
                for part in row_parts(len(new), len(these), _BLOCK_ENTRIES):
                    block = self.kernel._gram(these, new[part], n_jobs=n_jobs)
                    values[part] += block.T @ coef[rows]
                    advance(block.size)
        return values


def feature_blocks(
    kernel: FiniteKernel, prepared: Any, n_jobs: int | None
) -> Iterator[tuple[slice, FloatArray]]:
    """Yield the features of a few sequences at a time."""
    for part in row_parts(len(prepared), kernel._feature_count(prepared), _FEATURE_ENTRIES):
        yield part, kernel._features(prepared[part], thread_count(n_jobs))
