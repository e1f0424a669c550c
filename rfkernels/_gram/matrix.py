"""Gram matrices and their diagonals, in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, IntArray, RealArray
from rfkernels._base.parts import cut
from rfkernels._gram.batch import Batch, gram_shape
from rfkernels._runtime.memory import allocate
from rfkernels._runtime.progress import Progress, is_shown, progress_bar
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


# Tiles grow with the matrix: small ones waste less on the diagonal and balance threads better,
# large ones write longer rows. These bound the growth, and so each thread's workspace.
_TILES_A_SIDE = 32
_LARGEST_LOAD = 4.0
_LONGEST_SIDE = 1024
_LONGEST_THIN_SIDE = 8192

Rows = TypeVar("Rows", bound=Batch)


class Tile(NamedTuple):
    rows: slice
    columns: slice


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


def fill_tiles(
    x: Batch,
    y: Batch | None,
    out: RealArray,
    tiles: Sequence[Tile],
    n_threads: int,
    progress: Progress,
    on_done: Callable[[Tile], object] = lambda tile: None,
) -> None:
    """Write `tiles` into `out`, and their mirror images too if `y` is None."""

    def fill(tile: Tile) -> None:
        rows = x[tile.rows]
        if y is None:
            columns = rows if tile.rows == tile.columns else x[tile.columns]
            write_mirrored(out, tile, rows.block(columns))
        else:
            out[..., tile.rows, tile.columns] = rows.block(y[tile.columns])

    if not is_shown(progress):
        run_tasks(fill, tiles, n_threads, on_done)
        return
    row_loads, column_loads = x.loads, (x if y is None else y).loads

    def work(tile: Tile) -> float:
        return float(row_loads[tile.rows].sum() * column_loads[tile.columns].sum())

    with progress_bar(sum(map(work, tiles)), progress) as advance:
        run_tasks(fill, tiles, n_threads, lambda tile: (advance(work(tile)), on_done(tile)))


def fill_in_order(
    x: Rows,
    y: Rows | None,
    order_of: Callable[[Rows], IntArray | None],
    out: RealArray,
    n_threads: int,
    progress: Progress,
) -> bool:
    """Fill `out` by the tiles of reordered samples, or return False if no order is given."""
    orders = [order_of(side) for side in ([x] if y is None else [x, y])]
    if all(order is None for order in orders):
        return False
    rows, columns = (
        np.arange(size) if order is None else order
        for order, size in zip((orders[0], orders[-1]), out.shape, strict=True)
    )
    x, y = x[rows], None if y is None else y[columns]
    target = cast(RealArray, _Reordered(out, rows, columns))
    fill_tiles(x, y, target, plan_tiles(x, y), n_threads, progress)
    return True


@dataclass
class _Reordered:
    """Takes tiles for a matrix whose rows and columns stand in another order."""

    matrix: RealArray
    rows: IntArray
    columns: IntArray

    def __setitem__(self, key: tuple[object, slice, slice], values: RealArray) -> None:
        self.matrix[np.ix_(self.rows[key[1]], self.columns[key[2]])] = values


def write_mirrored(out: RealArray, tile: Tile, values: RealArray) -> None:
    """Write a tile of the upper triangle and its mirror image, so that they agree exactly."""
    mirrored = values.swapaxes(-2, -1)
    if tile.rows == tile.columns:
        values = np.where(np.tri(values.shape[-1], dtype=bool), mirrored, values)
    else:
        out[..., tile.columns, tile.rows] = mirrored
    out[..., tile.rows, tile.columns] = values
