"""The solvers' operator for a kernel on this machine."""

import errno
from pathlib import Path
from time import sleep
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels import __version__
from rfkernels._checks import FloatArray, IntArray
from rfkernels._estimators.reference import Reference
from rfkernels._files import PathLike
from rfkernels._gram_file import fingerprint_of, write_gram
from rfkernels._memory import require_memory
from rfkernels._progress import progress_bar
from rfkernels._solvers.arrays import row_parts
from rfkernels._solvers.matrix import MatrixOperator
from rfkernels._solvers.operator import Summary

_BLOCK_ENTRIES = 2**24
_SECONDS_BETWEEN_TRIES = 0.2


class KernelOperator:
    """Evaluates entries on threads, and stores them in memory or under `cache_dir`."""

    def __init__(
        self, data: Reference, n_jobs: int | None, cache_dir: PathLike | None = None
    ) -> None:
        self.data, self.n_jobs, self.cache_dir = data, n_jobs, cache_dir
        self.kernel, self.prepared = data.kernel, data.prepared

    def __len__(self) -> int:
        return len(self.prepared)

    def diagonal(self) -> FloatArray:
        return self.kernel._tiled_diagonal(self.prepared, self.n_jobs)

    def block(self, rows: IntArray, columns: IntArray) -> FloatArray:
        x = self.prepared if len(rows) == len(self) else self.prepared[rows]
        y = None if np.array_equal(rows, columns) else self.prepared[columns]
        return self.kernel._gram(x, y, n_jobs=self.n_jobs, progress="auto" if y is None else False)

    def sum_over_rows(
        self, summary: Summary, rows: IntArray, columns: IntArray, data: FloatArray
    ) -> FloatArray:
        total: Any = 0.0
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

    def _cached_file(self, folder: Path) -> NDArray[Any]:
        """The file is named by its data and kernel, so that any later fit on them finds it."""
        sequences = self.data.sequences
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"gram-{fingerprint_of(__version__, self.kernel, sequences).hex()[:32]}.npy"
        while (matrix := self._finished(path)) is None:
            try:
                return write_gram(
                    self.kernel, sequences, None, path, n_jobs=self.n_jobs, progress="auto"
                )
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                sleep(_SECONDS_BETWEEN_TRIES)  # A parallel fit is writing this very matrix.
        return matrix

    def _finished(self, path: Path) -> NDArray[Any] | None:
        try:
            matrix: NDArray[Any] = np.load(path, mmap_mode="r")
        except (FileNotFoundError, ValueError, EOFError):  # Absent, or cut short by someone.
            return None
        return matrix if matrix.shape == (len(self),) * 2 else None
