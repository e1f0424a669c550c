"""Gram matrices, their diagonals and products with features, in memory."""

import math
from collections.abc import Iterator

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, RealArray, must_be
from rfkernels._base.parts import cut
from rfkernels._gram.batch import Batch, Features, gram_shape
from rfkernels._runtime.memory import allocate
from rfkernels._runtime.progress import Progress, progress_bar
from rfkernels._runtime.threads import run_tasks, single_threaded_blas, thread_count
from rfkernels.exceptions import ParameterError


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
    route = x.plan(y)
    # Tiles touch each entry only once, which is what a file needs.
    fill = route.fill_tiles if isinstance(matrix, np.memmap) else route.fill
    fill(matrix, n_threads, progress)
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
        raise must_be("out", "a NumPy array or a path", type(out))
    if out.shape != shape or out.dtype != dtype:
        raise ParameterError(
            f"out must have shape {shape} and dtype={dtype}, got {out.shape} and {out.dtype}.",
            argument="out",
        )
    if not out.flags.writeable:
        raise ParameterError("out is read-only.", argument="out")
    return out


def times(features: Features, coef: FloatArray, n_jobs: int | None) -> FloatArray:
    """``F @ coef``, without holding F whole."""
    product = np.zeros((features.shape[0], coef.shape[1]))
    for rows, columns, values in _pieces(features, n_jobs):
        product[rows] += values @ coef[columns]
    return product


def transposed_times(features: Features, coef: FloatArray, n_jobs: int | None) -> FloatArray:
    """``F.T @ coef``."""
    product = np.zeros((features.shape[1], coef.shape[1]))
    for rows, columns, values in _pieces(features, n_jobs):
        product[columns] += values.T @ coef[rows]
    return product


def _pieces(features: Features, n_jobs: int | None) -> Iterator[tuple[slice, slice, FloatArray]]:
    # BLAS's threads spin after each product, and would take the cores from the next piece.
    with single_threaded_blas(), progress_bar(math.prod(features.shape), "auto") as advance:
        for piece in features.pieces(thread_count(n_jobs)):
            yield piece
            advance(piece[2].size)
