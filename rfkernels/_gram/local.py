"""The solvers' operator on this machine."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._gram.batch import Batch
from rfkernels._gram.cache import cached_gram
from rfkernels._gram.matrix import gram_diagonal, gram_matrix
from rfkernels._io.files import PathLike
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.progress import progress_bar
from rfkernels._solvers.matrix import MatrixOperator
from rfkernels._solvers.operator import Summary

_BLOCK_ENTRIES = 2**24


@dataclass
class LocalOperator:
    """Evaluates entries on threads, and stores them in memory or under `cache_dir`."""

    batch: Batch
    n_jobs: int | None
    cache_dir: PathLike | None = None
    source: tuple[object, ...] = ()  # The kernel and the sequences, which name the file.

    def __len__(self) -> int:
        return len(self.batch)

    def diagonal(self) -> FloatArray:
        return gram_diagonal(self.batch, self.n_jobs)

    def block(self, rows: IntArray, columns: IntArray) -> FloatArray:
        x = self.batch if len(rows) == len(self) else self.batch[rows]
        y = None if np.array_equal(rows, columns) else self.batch[columns]
        return gram_matrix(x, y, n_jobs=self.n_jobs, progress="auto")

    def sum_over_rows(
        self, summary: Summary, rows: IntArray, columns: IntArray, data: FloatArray
    ) -> FloatArray:
        total: FloatArray | float = 0.0
        others = self.batch[columns]
        with progress_bar(self.batch.loads[rows].sum() * others.loads.sum(), "auto") as advance:
            for part in row_parts(len(rows), len(columns), _BLOCK_ENTRIES):
                these = self.batch[rows[part]]
                block = gram_matrix(these, others, n_jobs=self.n_jobs, progress=advance)
                total += summary(block, data[rows[part]])
        return np.asarray(total)

    def store(self) -> MatrixOperator:
        if self.cache_dir is not None:
            matrix = cached_gram(self.batch, Path(self.cache_dir), self.source, self.n_jobs)
            return MatrixOperator(matrix)
        require_memory(
            8 * len(self) ** 2,
            f"The Gram matrix of {len(self):,} samples",
            "Set cache_dir to keep it on disk or client to spread it over a cluster, "
            'or approximate it with solver="nystrom".',
        )
        everything = np.arange(len(self))
        return MatrixOperator(self.block(everything, everything))
