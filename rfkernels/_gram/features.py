"""Products with a feature matrix that is never held whole."""

import math
from collections.abc import Iterator

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._gram.batch import Features
from rfkernels._runtime.blas import single_threaded_blas
from rfkernels._runtime.progress import progress_bar
from rfkernels._runtime.threads import thread_count


def times(features: Features, coef: FloatArray, n_jobs: int | None) -> FloatArray:
    """``F @ coef``."""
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
