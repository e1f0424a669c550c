"""The fitted side of a kernel method: the sequences that new ones are compared with."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._base.samples import Samples, in_column_order, sequences_of, unpacked
from rfkernels._base.sequences import column_names
from rfkernels._gram.batch import Batch, work_of
from rfkernels._gram.matrix import gram_matrix
from rfkernels._kernels.base import Kernel, bind, check_match
from rfkernels._runtime.progress import progress_bar

_BLOCK_ENTRIES = 2**22
_LONGEST_SIDE = 2**14


class Reference:
    """Keeps its samples bound, so that a single new one costs little beyond its entries."""

    def __init__(
        self,
        kernel: Kernel,
        samples: Samples,
        name: str = "X",
        choices: tuple[int, ...] = (),
        *,
        is_checked: bool = False,
    ) -> None:
        """Binding checks the samples. If that `is_checked` already, it waits until it is needed."""
        self.kernel, self.samples = kernel, unpacked(samples).samples()
        if not is_checked:
            self.batch = bind(kernel, samples, name, choices)

    @cached_property
    def batch(self) -> Batch:
        return bind(self.kernel, self.samples)

    def __reduce__(self) -> tuple[object, ...]:
        return Reference, (self.kernel, self.samples, "X", self.batch.choices)

    def subset(self, rows: IntArray) -> "Reference":
        return Reference(self.kernel, self.samples[rows], choices=self.batch.choices)

    def matched(self, new: Samples) -> Samples:
        """New samples with their columns in the order of these, if the two can be compared."""
        if len(new):  # An empty list has no d, and is of no kind.
            check_match(self.kernel, new, self.samples, "the training data")
        known = column_names(sequences_of(self.samples))
        return in_column_order(new, known, "X", "the training data")

    def bind(self, new: Samples) -> Batch:
        """Bind new samples to the same kernel."""
        if len(new) == 0:
            return self.batch[:0]
        return bind(self.kernel, self.matched(new), choices=self.batch.choices)

    def blocks(self, new: Batch, n_jobs: int | None) -> Iterator[tuple[slice, FloatArray]]:
        """Yield K(these, new) for a few of the new sequences at a time."""
        with progress_bar(work_of(self.batch, new), "auto") as advance:
            for part in row_parts(len(new), len(self.samples), _BLOCK_ENTRIES):
                yield part, gram_matrix(self.batch, new[part], n_jobs=n_jobs, progress=advance)

    def combine(self, new: Batch, coef: FloatArray, n_jobs: int | None) -> FloatArray:
        """K(new, these) @ coef, holding one block of bounded size at a time."""
        n = len(self.samples)
        if n * len(new) <= _BLOCK_ENTRIES:
            return gram_matrix(self.batch, new, n_jobs=n_jobs, progress="auto").T @ coef
        values = np.zeros((len(new), coef.shape[1]))
        with progress_bar(work_of(self.batch, new), "auto") as advance:
            for rows in row_parts(n, 1, _LONGEST_SIDE):
                these = self.batch[rows]
                for part in row_parts(len(new), len(these), _BLOCK_ENTRIES):
                    block = gram_matrix(these, new[part], n_jobs=n_jobs, progress=advance)
                    values[part] += block.T @ coef[rows]
        return values
