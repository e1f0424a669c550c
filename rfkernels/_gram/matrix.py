"""Gram matrices and their diagonals, in memory."""

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, RealArray
from rfkernels._base.parts import cut
from rfkernels._gram.batch import Batch, gram_shape
from rfkernels._gram.tiles import fill_tiles, plan_tiles
from rfkernels._runtime.memory import allocate
from rfkernels._runtime.progress import Progress, progress_bar
from rfkernels._runtime.threads import run_tasks, thread_count


def gram_matrix(
    x: Batch,
    y: Batch | None = None,
    *,
    n_jobs: int | None = None,
    progress: Progress = False,
    out: object = None,
) -> RealArray:
    """Every entry between x and y. Without y, one triangle is computed and then mirrored."""
    matrix = _result_array(out, gram_shape(x, y), x.dtype)
    n_threads = thread_count(n_jobs)
    # Tiles touch each entry only once, which is what a file needs.
    if isinstance(matrix, np.memmap) or not x.fill(y, matrix, n_threads, progress):
        fill_tiles(x, y, matrix, plan_tiles(x, y), n_threads, progress)
    return matrix


def gram_diagonal(x: Batch, n_jobs: int | None = None, progress: Progress = "auto") -> FloatArray:
    diagonal, loads = np.empty((*x.outputs, len(x))), x.loads

    def fill(part: slice) -> None:
        diagonal[..., part] = x[part].diagonal()

    parts = cut(loads, capacity=1.0, longest=len(x))
    with progress_bar(float(loads @ loads), progress) as advance:
        run_tasks(fill, parts, thread_count(n_jobs), lambda part: advance((loads[part] ** 2).sum()))
    return diagonal


def _result_array(out: object, shape: tuple[int, ...], dtype: FloatType) -> RealArray:
    if out is None:
        remedy = 'Pass fewer sequences, or write to disk with kernel(X, out="gram.npy").'
        return allocate(shape, "Gram matrix", remedy, dtype)
    if not isinstance(out, np.ndarray):
        raise ValueError(f"out must be a NumPy array or a path, got {type(out).__name__}.")
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(
            f"out must have shape {shape} and dtype={dtype}, got {out.shape} and {out.dtype}."
        )
    if not out.flags.writeable:
        raise ValueError("out is read-only.")
    return out
