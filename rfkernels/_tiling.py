"""Cut a Gram matrix into tiles, and fill them on threads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from rfkernels._checks import FloatArray
from rfkernels._progress import Progress, progress_bar
from rfkernels._sequences import Selection
from rfkernels._threads import run_tasks, thread_count

# Tiles grow with the matrix: small ones waste less on the diagonal and balance threads better,
# large ones write longer rows. These bound the growth, and so each thread's workspace.
_TILES_A_SIDE = 32
_LARGEST_LOAD = 4.0
_LONGEST_SIDE = 1024
_LONGEST_THIN_SIDE = 8192


class Prepared(Protocol):
    """Sequences with a kernel's per-token work done."""

    @property
    def loads(self) -> FloatArray:
        """Each sequence's share of one side of the smallest tile worth a thread's while."""

    def __len__(self) -> int: ...

    def __getitem__(self, selection: Selection, /) -> Self: ...


P = TypeVar("P", bound=Prepared)


class Tile(NamedTuple):
    rows: slice
    columns: slice

    @property
    def size(self) -> int:
        return int((self.rows.stop - self.rows.start) * (self.columns.stop - self.columns.start))


def plan_tiles(x: Prepared, y: Prepared | None = None) -> list[Tile]:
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


def cut(loads: FloatArray, capacity: float, longest: int) -> list[slice]:
    """Group consecutive items, at least one to a group, without passing either limit."""
    ends = np.cumsum(loads)
    groups, start = [], 0
    while start < len(loads):
        limit = ends[start] - loads[start] + capacity * (1 + 1e-9)
        stop = min(max(int(ends.searchsorted(limit, side="right")), start + 1), start + longest)
        groups.append(slice(start, stop))
        start = stop
    return groups


def fill_tiles(
    block: Callable[[P, P], FloatArray],
    x: P,
    y: P | None,
    out: NDArray[Any],
    tiles: Sequence[Tile],
    *,
    n_jobs: int | None,
    progress: Progress,
    on_done: Callable[[Tile], object] | None = None,
) -> None:
    """Write `tiles` into `out`, and their mirror images too if `y` is None."""

    def fill(tile: Tile) -> None:
        rows = x[tile.rows]
        if y is not None:
            out[tile] = block(rows, y[tile.columns])
        elif tile.rows == tile.columns:
            values = block(rows, rows)
            out[tile] = np.where(np.tri(len(rows), dtype=bool), values.T, values)
        else:
            out[tile] = values = block(rows, x[tile.columns])
            out[tile.columns, tile.rows] = values.T

    n_threads = thread_count(n_jobs)
    with progress_bar(sum(tile.size for tile in tiles), progress) as advance:

        def finish(tile: Tile) -> None:
            advance(tile.size)
            if on_done is not None:
                on_done(tile)

        run_tasks(fill, tiles, n_threads, finish)
