"""Routes to a Gram matrix. The plain one cuts it into tiles, and fills them on threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar, cast

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray, RealArray
from rfkernels._base.parts import Selection, cut
from rfkernels._runtime.progress import Progress, is_shown, progress_bar
from rfkernels._runtime.threads import run_tasks

# Tiles grow with the matrix: small ones waste less on the diagonal and balance threads better,
# large ones write longer rows. These bound the growth, and so each thread's workspace.
_TILES_A_SIDE = 32
_LARGEST_LOAD = 4.0
_LONGEST_SIDE = 1024
_LONGEST_THIN_SIDE = 8192


class Tileable(Protocol):
    """The part of a `Batch` that tiles need."""

    @property
    def loads(self) -> FloatArray: ...
    def __len__(self) -> int: ...
    def __getitem__(self, selection: Selection, /) -> Self: ...
    def block(self, other: Any) -> FloatArray: ...


Rows = TypeVar("Rows", bound=Tileable)


class Tile(NamedTuple):
    rows: slice
    columns: slice


@dataclass
class Route(Generic[Rows]):
    """How to compute the entries between two batches. Without `y`, the matrix is symmetric.

    A subclass overrides `block` if it has a cheaper way to a tile, and `fill` if it has one to a
    whole matrix in memory.
    """

    x: Rows
    y: Rows | None

    def block(self, tile: Tile) -> FloatArray:
        rows = self.x[tile.rows]
        if self.y is not None:
            return rows.block(self.y[tile.columns])
        return rows.block(rows if tile.rows == tile.columns else self.x[tile.columns])

    def fill(self, out: RealArray, n_threads: int, progress: Progress) -> None:
        self.fill_tiles(out, n_threads, progress)

    def fill_tiles(
        self,
        out: RealArray,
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
        target = cast(RealArray, _Permuted(out, self.row_order, self.column_order))
        Route(self.x[self.row_order], y).fill_tiles(target, n_threads, progress)


@dataclass
class _Permuted:
    """A view that writes tiles into a matrix whose rows and columns are in another order."""

    matrix: RealArray
    rows: IntArray
    columns: IntArray

    def __setitem__(self, key: tuple[object, slice, slice], values: RealArray) -> None:
        self.matrix[np.ix_(self.rows[key[1]], self.columns[key[2]])] = values


def plan_tiles(x: Tileable, y: Tileable | None = None) -> list[Tile]:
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


def write_mirrored(out: RealArray, tile: Tile, values: RealArray) -> None:
    """Write a tile of the upper triangle and its mirror image, so that they agree exactly."""
    mirrored = values.swapaxes(-2, -1)
    if tile.rows == tile.columns:
        values = np.where(np.tri(values.shape[-1], dtype=bool), mirrored, values)
    else:
        out[..., tile.columns, tile.rows] = mirrored
    out[..., tile.rows, tile.columns] = values
