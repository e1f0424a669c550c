"""The solvers' operator on this machine, and the folder through which fits share Gram matrices.

A file there is named ``gram-SOURCE-CHECKSUM.npy``. The checksum shows damage. Entries computed
afresh show a kernel that has changed behind its name and parameters, as an edited subclass does.
"""

import warnings
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rfkernels import __version__
from rfkernels._base.checks import FloatArray, IntArray, RealArray
from rfkernels._base.messages import worded
from rfkernels._base.parts import row_parts
from rfkernels._gram.batch import Batch
from rfkernels._gram.file import fingerprint_of, still_agrees, write_gram
from rfkernels._gram.matrix import gram_diagonal, gram_matrix
from rfkernels._io.arrays import map_array
from rfkernels._io.files import PathLike, blamed_on, locked
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.progress import progress_bar
from rfkernels._solvers.operator import MatrixOperator, Summary
from rfkernels.exceptions import PerformanceWarning

_BLOCK_ENTRIES = 2**24
_ROWS_CHECKED = 4


@dataclass
class LocalOperator:
    """Evaluates entries on threads, and stores them in memory or under `cache_dir`."""

    batch: Batch
    n_jobs: int | None
    cache_dir: PathLike | None = None
    source: tuple[object, ...] = ()  # Identifies the kernel and the samples, and so names the file.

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
            worded(
                "Set cache_dir to keep it on disk or client to spread it over a cluster, "
                'or approximate it with solver="nystrom".',
                "Approximate it with --solver nystrom.",
            ),
        )
        everything = np.arange(len(self))
        return MatrixOperator(self.block(everything, everything))


def cached_gram(
    batch: Batch, folder: Path, source: tuple[object, ...], n_jobs: int | None
) -> RealArray:
    """Map the Gram matrix of `batch`, whose kernel and sequences `source` holds."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"gram-{fingerprint_of(__version__, *source).hex()[:32]}"
    # A parallel fit may be writing this very matrix.
    with blamed_on(folder), locked(folder / stem, wait=True):
        for path in list(folder.glob(f"{stem}*.npy")):
            if _is_sound(path, path.stem.removeprefix(stem), batch, n_jobs):
                return map_array(path, "f")
            warnings.warn(
                f"{path} is damaged, or its kernel has changed, so it is computed again.",
                PerformanceWarning,
                stacklevel=2,
            )
            path.unlink()
        path = folder / f"{stem}.npy"
        write_gram(batch, None, path, source=(*source, None), n_jobs=n_jobs, progress="auto")
        return map_array(path.replace(path.with_stem(stem + _checksum(path))), "f")


def _is_sound(path: Path, checksum: str, batch: Batch, n_jobs: int | None) -> bool:
    with suppress(ValueError):
        matrix, n = map_array(path, "f"), len(batch)
        # A file has no checksum if its writer was stopped at the last moment, or was older.
        if matrix.shape == (n, n) and checksum in ("", _checksum(path)):
            few = np.unique(np.linspace(0, n - 1, _ROWS_CHECKED).astype(np.int64))
            fresh = gram_matrix(batch[few], batch, n_jobs=n_jobs, progress="auto")
            return still_agrees(matrix[few], fresh) and still_agrees(matrix[:, few].T, fresh)
    return False


def _checksum(path: Path) -> str:
    matrix, checksum = map_array(path, "f"), 0
    for part in row_parts(*matrix.shape):
        checksum = zlib.crc32(np.ascontiguousarray(matrix[part]).data, checksum)
    return f"-{checksum:08x}"
