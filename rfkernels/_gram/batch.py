"""The batch: samples that a kernel has prepared, which is all that Gram matrices need of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, RealArray
from rfkernels._base.messages import compose, sample_name, worded
from rfkernels._base.parts import Selection, cut
from rfkernels._gram.routes import Route
from rfkernels.exceptions import NumericalError, UnsupportedError

_TILE_SIDE = 512  # From this many samples on a side, a matrix product runs at full speed.
RESCALE = worded(
    "centre and scale the tokens with rk.preprocessing.UnitTokens", "centre and scale the features"
)


class Advice(NamedTuple):
    """What a user should change, for each way in which a Gram matrix can be useless."""

    overflow: str = "scale the tokens down"
    nearly_diagonal: str = compose("To mend it, {}.", RESCALE)
    nearly_constant: str = compose("To mend it, {}.", RESCALE)
    uneven: str = compose("Drop them, or {}.", RESCALE)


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


@dataclass
class Batch(ABC):
    """Samples that a kernel has prepared, with all the work done that each needs once.

    A batch never changes, can be pickled, and may be used from several threads at once. It meets
    only batches of the same kernel and `dtype`.
    """

    _: KW_ONLY
    dtype: FloatType  # Of the Gram matrix. No entry overflows it.
    advice: Advice = Advice()  # noqa: RUF009
    warnings: tuple[Warning, ...] = ()  # For whoever prepared it to issue.
    resolution: tuple[int, ...] = ()  # The length and grid of a series, as these samples need them.

    @property
    def outputs(self) -> tuple[int, ...]:
        """The leading axes of a block, if several results come from one pass over the samples."""
        return ()

    @property
    def features(self) -> Features:
        """The explicit features, if the kernel's traits say that it is finite."""
        raise UnsupportedError("Only a kernel of finite width has explicit features.")

    @property
    def loads(self) -> FloatArray:
        """Each sample's cost, as a share of one side of the smallest efficient tile."""
        return np.full(len(self), 1 / _TILE_SIDE)

    @property
    def diagonal_loads(self) -> FloatArray:
        """Each sample's cost on the diagonal, where samples share no work."""
        return self.loads

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, selection: Selection, /) -> Self: ...

    @abstractmethod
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

    def plan(self, other: Self | None) -> Route[Any]:
        """Pick the cheapest route to the matrix against `other`, or against itself."""
        return Route(self, other)


class Several(Batch):
    """A batch with one output for each of several kernels."""

    @property
    @abstractmethod
    def resolutions(self) -> list[tuple[int, ...]]:
        """The `resolution` of each output."""


@dataclass
class RowBatch(Batch):
    """The simplest batch: arrays with a row for each sample, and a function of two such tuples."""

    arrays: tuple[RealArray, ...]
    entries: Callable[[Any, Any], FloatArray]  # It must pickle, as a partial of a function does.

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, selection: Selection, /) -> Self:
        arrays = tuple(np.ascontiguousarray(each[selection]) for each in self.arrays)
        return replace(self, arrays=arrays)

    def block(self, other: Self) -> FloatArray:
        return self.entries(self.arrays, other.arrays)


def require_in_range(sizes: FloatArray, dtype: FloatType, name: str, remedy: str) -> None:
    """Refuse sequences whose entries, at most ``sizes[i] * sizes[j]``, could overflow."""
    fits = sizes < np.sqrt(np.finfo(dtype).max) * (1 - 1e-5)  # False at NaN too.
    if not fits.all():
        raise overflow(dtype, remedy, name, int(np.argmin(fits)))


def overflow(
    dtype: FloatType, remedy: str, name: str = "", sample: int | None = None
) -> NumericalError:
    """The error for a kernel that overflows, on this `sample` of `name` if that is known."""
    where = "" if sample is None else compose(" on {}", sample_name(sample, name))
    wider = compose(", or use {}", worded("dtype=float64", "--dtype float64"))
    parts = dtype, where, remedy, wider if dtype == np.float32 else ""
    return NumericalError(compose("The kernel overflows {}{}: {}{}.", *parts))


def gram_shape(x: Batch, y: Batch | None) -> tuple[int, ...]:
    return *x.outputs, len(x), len(x if y is None else y)


def work_of(x: Batch, y: Batch | None = None) -> float:
    """The cost of every entry between x and y, in the units of all progress bars."""
    return float(x.loads.sum() * (x if y is None else y).loads.sum())
