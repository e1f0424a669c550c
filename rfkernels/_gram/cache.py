"""Gram matrices that fits share through a folder, and that are checked before they are trusted.

A file is named ``gram-SOURCE-CHECKSUM.npy``. The checksum shows damage. Entries that are computed
afresh show a kernel that has changed behind its name and parameters, as an edited subclass does.
"""

import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from rfkernels import __version__
from rfkernels._base.checks import RealArray
from rfkernels._base.parts import row_parts
from rfkernels._gram.batch import Batch
from rfkernels._gram.file import write_gram
from rfkernels._gram.fingerprint import fingerprint_of, still_agrees
from rfkernels._gram.matrix import gram_matrix
from rfkernels._io.files import blamed_on, locked
from rfkernels._io.npy import map_array

_ROWS_CHECKED = 4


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
