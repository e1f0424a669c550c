"""Batches, which are the samples that a kernel has prepared, and routes to their Gram matrices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, IntArray, RealArray
from rfkernels._base.messages import compose, sample_name, worded
from rfkernels._base.parts import Selection, cut
from rfkernels._runtime.progress import Progress, is_shown, progress_bar
from rfkernels._runtime.threads import run_tasks
from rfkernels.exceptions import NumericalError, UnsupportedError

Rows = TypeVar("Rows", bound="Batch")

_TILE_SIDE = 512  # From this many samples on a side, a matrix product runs at full speed.
# Tiles grow with the matrix: small ones waste less on the diagonal and balance threads better,
# large ones write longer rows. These bound the growth, and so each thread's workspace.
_TILES_A_SIDE = 32
_LARGEST_LOAD = 4.0
_LONGEST_SIDE = 1024
_LONGEST_THIN_SIDE = 8192
_LARGEST_LOG_SIZE = 150  # A product of two entries, and so of four sizes, is then in range.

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
    # Only on request, of shape (*outputs, samples): the kernel is exp(s + s') times the entries.
    # Read them before any selection, which may leave them as they are.
    log_scales: FloatArray | None = None

    # Whether its `block` takes the kernel's other kinds of batch, whose own `block` cannot take it.
    meets_any: ClassVar[bool] = False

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


def block_between(x: Batch, y: Batch) -> FloatArray:
    """One tile's entries, for batches that were prepared apart."""
    return y.block(x).swapaxes(-2, -1) if y.meets_any and not x.meets_any else x.block(y)


def log_scales_for(log_sizes: FloatArray) -> FloatArray:
    """The logs of what to divide samples by: their sizes if those are extreme, and else 1."""
    return np.where(np.isfinite(log_sizes) & (np.abs(log_sizes) > _LARGEST_LOG_SIZE), log_sizes, 0)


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


class Tile(NamedTuple):
    rows: slice
    columns: slice


@dataclass
class Route(Generic[Rows]):
    """How to compute the entries between two batches. Without `y`, the matrix is symmetric.

    This one fills tiles on threads. A subclass overrides `fill` if it has a cheaper way to a whole
    matrix in memory.
    """

    x: Rows
    y: Rows | None

    def block(self, tile: Tile) -> FloatArray:
        rows = self.x[tile.rows]
        if self.y is not None:
            return block_between(rows, self.y[tile.columns])
        return rows.block(rows if tile.rows == tile.columns else self.x[tile.columns])

    def fill(self, out: RealArray, n_threads: int, progress: Progress) -> None:
        self.fill_tiles(out, n_threads, progress)

    def fill_tiles(
        self,
        out: RealArray | Scattered,
        n_threads: int,
        progress: Progress,
        tiles: Sequence[Tile] | None = None,
        on_done: Callable[[Tile], object] = lambda tile: None,
    ) -> None:
        """Write all or some tiles into `out`, each entry only once."""
        x, y = self.x, self.y
        tiles = plan_tiles(x, y) if tiles is None else tiles

        def fill(tile: Tile) -> None:
            if y is None:
                write_mirrored(out, tile, self.block(tile))
            else:
                out[..., tile.rows, tile.columns] = self.block(tile)

        if not is_shown(progress):
            run_tasks(fill, tiles, n_threads, on_done)
            return
        row_loads, column_loads = x.loads, (x if y is None else y).loads

        def work(tile: Tile) -> float:
            return float(row_loads[tile.rows].sum() * column_loads[tile.columns].sum())

        with progress_bar(sum(map(work, tiles)), progress) as advance:
            run_tasks(fill, tiles, n_threads, lambda tile: (advance(work(tile)), on_done(tile)))


@dataclass
class Reordered(Route[Rows]):
    """The route that sorts the samples, so that their tiles cost less."""

    row_order: IntArray
    column_order: IntArray

    def fill(self, out: RealArray, n_threads: int, progress: Progress) -> None:
        y = None if self.y is None else self.y[self.column_order]
        target = Scattered(
            out, lambda i, j: (..., *np.ix_(self.row_order[i], self.column_order[j]))
        )
        Route(self.x[self.row_order], y).fill_tiles(target, n_threads, progress)


@dataclass
class Scattered:
    """A view that writes a tile to the index of `matrix` that `place(rows, columns)` gives."""

    matrix: RealArray
    place: Callable[[slice, slice], Any]

    def __setitem__(self, key: tuple[object, slice, slice], values: RealArray) -> None:
        self.matrix[self.place(key[1], key[2])] = values


def plan_tiles(x: Batch, y: Batch | None = None) -> list[Tile]:
    """Cover the matrix, or only its upper triangle if `y` is None. Threads play no part."""
    if len(x) == 0 or (y is not None and len(y) == 0):
        return []
    row_loads = x.loads
    column_loads = row_loads if y is None else y.loads
    height, width = float(row_loads.sum()), float(column_loads.sum())
    side = min(max((height * width) ** 0.5 / _TILES_A_SIDE, 1.0), _LARGEST_LOAD)
    if y is None:
        cuts = cut(row_loads, side, _LONGEST_SIDE)
        return [Tile(rows, columns) for i, rows in enumerate(cuts) for columns in cuts[i:]]

    def cut_against(loads: FloatArray, other_load: float, other_count: int) -> list[slice]:
        # A thin matrix gets longer tiles, yet enough of them that one column can use threads.
        longest = min(max(_LONGEST_SIDE**2 // other_count, _LONGEST_SIDE), _LONGEST_THIN_SIDE)
        return cut(loads, side * max(side / other_load / 8, 1.0), longest)

    column_cuts = cut_against(column_loads, height, len(x))
    return [
        Tile(rows, columns)
        for rows in cut_against(row_loads, width, len(y))
        for columns in column_cuts
    ]


def write_mirrored(out: RealArray | Scattered, tile: Tile, values: RealArray) -> None:
    """Write a tile of the upper triangle and its mirror image, so that they agree exactly."""
    mirrored = values.swapaxes(-2, -1)
    if tile.rows == tile.columns:
        values = np.where(np.tri(values.shape[-1], dtype=bool), mirrored, values)
    else:
        out[..., tile.columns, tile.rows] = mirrored
    out[..., tile.rows, tile.columns] = values
