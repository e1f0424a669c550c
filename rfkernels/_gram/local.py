"""The solvers' operator on this machine."""

import errno
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import sleep

import numpy as np

from rfkernels import __version__
from rfkernels._base.checks import FloatArray, IntArray, RealArray
from rfkernels._base.parts import row_parts
from rfkernels._gram.batch import Batch
from rfkernels._gram.file import write_gram
from rfkernels._gram.fingerprint import fingerprint_of
from rfkernels._gram.matrix import gram_diagonal, gram_matrix
from rfkernels._io.files import PathLike
from rfkernels._io.npy import map_array
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.progress import progress_bar
from rfkernels._solvers.matrix import MatrixOperator
from rfkernels._solvers.operator import Summary

_BLOCK_ENTRIES = 2**24
_SECONDS_BETWEEN_TRIES = 0.2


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
        return gram_matrix(x, y, n_jobs=self.n_jobs, progress="auto" if y is None else False)

    def sum_over_rows(
        self, summary: Summary, rows: IntArray, columns: IntArray, data: FloatArray
    ) -> FloatArray:
        total: FloatArray | float = 0.0
        with progress_bar(len(rows), "auto") as advance:
            for part in row_parts(len(rows), len(columns), _BLOCK_ENTRIES):
                total += summary(self.block(rows[part], columns), data[rows[part]])
                advance(part.stop - part.start)
        return np.asarray(total)

    def store(self) -> MatrixOperator:
        if self.cache_dir is not None:
            return MatrixOperator(self._cached_file(Path(self.cache_dir)))
        require_memory(
            8 * len(self) ** 2,
            f"The Gram matrix of {len(self):,} samples",
            "Set cache_dir to keep it on disk or client to spread it over a cluster, "
            'or approximate it with solver="nystrom".',
        )
        everything = np.arange(len(self))
        return MatrixOperator(self.block(everything, everything))

    def _cached_file(self, folder: Path) -> RealArray:
        """The file is named by its source, so that any later fit on the same finds it."""
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"gram-{fingerprint_of(__version__, *self.source).hex()[:32]}.npy"
        source = (*self.source, None)
        while True:
            with suppress(FileNotFoundError, ValueError):  # Absent, or cut short by someone.
                if (matrix := map_array(path, kinds="f")).shape == (len(self),) * 2:
                    return matrix
            try:
                return write_gram(
                    self.batch, None, path, source=source, n_jobs=self.n_jobs, progress="auto"
                )
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                sleep(_SECONDS_BETWEEN_TRIES)  # A parallel fit is writing this very matrix.
