"""All that the rest of the library knows of a kernel: a batch of samples that is bound to it."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol, Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, RealArray
from rfkernels._base.parts import Selection, cut
from rfkernels._runtime.progress import Progress, progress_bar
from rfkernels._runtime.threads import single_threaded_blas, thread_count

_TILE_SIDE = 512  # From this many samples on a side, a matrix product runs at full speed.
RESCALE = "centre and scale the tokens with rk.preprocessing.UnitTokens"


class Advice(NamedTuple):
    """What a user should change, for each way in which a Gram matrix can be useless."""

    overflow: str = "scale the tokens down"
    nearly_diagonal: str = f"To mend it, {RESCALE}."
    nearly_constant: str = f"To mend it, {RESCALE}."
    uneven: str = f"Drop them, or {RESCALE}."


class Features(Protocol):
    """A matrix F with a row for each sample of a batch, whose Gram matrix is ``F @ F.T``."""

    @property
    def width(self) -> int:
        """The number of heads. Each has the same number of consecutive columns."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def rows(self, selection: Selection, n_threads: int) -> FloatArray:
        """Compute ``F[selection]``."""

    def pieces(self, n_threads: int) -> Iterator[tuple[slice, slice, FloatArray]]:
        """Yield rows, columns and ``F[rows, columns]``, in bounded pieces that cover F cheaply."""


class Batch(Protocol):
    """Samples with their kernel's own work on each of them done.

    A batch never changes, can be pickled, and may be used from several threads at once. It meets
    only batches of the same kernel and `dtype`. Subclass this to get the defaults.
    """

    dtype: FloatType  # Of the Gram matrix. No entry overflows it.
    advice: Advice

    @property
    def outputs(self) -> tuple[int, ...]:
        """The leading axes of a block, if several results come from one pass over the samples."""
        return ()

    @property
    def choices(self) -> tuple[int, ...]:
        """What these samples decided about the kernel, such as the length of its series."""
        return ()

    @property
    def features(self) -> Features | None:
        return None

    @property
    def loads(self) -> FloatArray:
        """Each sample's share of one side of the smallest tile that is worth a thread's while."""
        return np.full(len(self), 1 / _TILE_SIDE)

    @property
    def diagonal_loads(self) -> FloatArray:
        """As `loads`, but with no discount for work that only many samples share."""
        return self.loads

    def __len__(self) -> int: ...

    def __getitem__(self, selection: Selection, /) -> Self: ...

    def block(self, other: Self) -> FloatArray:
        """Compute one tile's entries on this thread, of shape (*outputs, len(self), len(other))."""

    def diagonal(self) -> FloatArray:
        """Compute the diagonal of ``self.block(self)``, of shape (*outputs, len(self))."""
        diagonal = np.empty((*self.outputs, len(self)))
        # Small blocks waste entries, but cost less than a call for every sample would.
        for part in cut(self.diagonal_loads, capacity=1 / 8, longest=64):
            few = self[part]
            diagonal[..., part] = few.block(few).diagonal(axis1=-2, axis2=-1)
        return diagonal

    def fill(self, other: Self | None, out: RealArray, n_threads: int, progress: Progress) -> bool:
        """Fill a whole matrix in memory by a better route than blocks, or return False."""
        return False


class Several(Batch, Protocol):
    """A batch with one output for each of several kernels."""

    @property
    def choices_by_output(self) -> list[tuple[int, ...]]: ...


def gram_shape(x: Batch, y: Batch | None) -> tuple[int, ...]:
    return *x.outputs, len(x), len(x if y is None else y)


def work_of(x: Batch, y: Batch | None = None) -> float:
    """The cost of every entry between x and y, in the units of all progress bars."""
    return float(x.loads.sum() * (x if y is None else y).loads.sum())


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
