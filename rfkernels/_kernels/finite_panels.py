"""Build features and Gram matrices from panels: the features of some heads, for all sequences.

Going through the heads once draws each weight and computes each feature once, and leaves the rest
to large matrix products. Only one panel is ever held.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._checks import FloatArray
from rfkernels._kernels.finite_layers import Layer
from rfkernels._threads import run_tasks
from rfkernels._tiling import Tile, plan_tiles

_PANEL_VALUES = 2**23
_WIDEST_PANEL = 8192  # Keeps a tile's product short enough for Ctrl-C.
_MOST_PANEL_VALUES = 2**24


def write_features(
    batches: Sequence[Layer], chunks: Sequence[range], out: FloatArray, n_threads: int
) -> None:
    """Fill `out` with the features of consecutive `chunks`, one batch below another."""
    if len(out) == 0:
        return
    layer = batches[0]
    # Threads share out chunks. They share out rows, and so draw twice, only when chunks are few.
    n_parts = 1 if n_threads == 1 else math.ceil(4 * n_threads / len(chunks))

    def write(task: tuple[range, int]) -> None:
        heads, part = task
        first = (heads.start - chunks[0].start) * layer.features_per_head
        columns = out[:, first : first + len(heads) * layer.features_per_head]
        with np.errstate(over="ignore", invalid="ignore"):
            weights, top = layer.draw(heads), 0
            for batch in batches:
                start, stop = len(batch) * part // n_parts, len(batch) * (part + 1) // n_parts
                values = columns[top + start : top + stop]
                batch[start:stop].apply(weights, values)
                refuse_overflow(values)
                top += len(batch)

    run_tasks(write, [(heads, part) for heads in chunks for part in range(n_parts)], n_threads)


def panels(batches: Sequence[Layer], n_threads: int) -> Iterator[FloatArray]:
    """Yield every head's features in order. Each panel overwrites the one before."""
    layer, n_rows = batches[0], sum(map(len, batches))
    chunks = layer.chunks
    chunk_columns = len(chunks[0]) * layer.features_per_head
    step = max(min(_PANEL_VALUES // max(n_rows, 1), _WIDEST_PANEL) // chunk_columns, 1)
    storage = np.empty(n_rows * min(step, len(chunks)) * chunk_columns)
    for first in range(0, len(chunks), step):
        group = chunks[first : first + step]
        n_columns = sum(map(len, group)) * layer.features_per_head
        panel = storage[: n_rows * n_columns].reshape(n_rows, n_columns)
        write_features(batches, group, panel, n_threads)
        yield panel


def fits_in_panels(x: Layer, y: Layer | None) -> bool:
    """Whether the narrowest panel of these batches is a modest workspace."""
    n_rows = len(x) + (0 if y is None else len(y))
    return n_rows * min(x.chunk_size, x.width) * x.features_per_head <= _MOST_PANEL_VALUES


def add_up_panels(
    x: Layer,
    y: Layer | None,
    out: NDArray[Any],
    n_threads: int,
    advance: Callable[[float], object] = lambda amount: None,
) -> None:
    """Fill `out` with the Gram matrix. `advance` is told of entries times heads."""
    if out.size == 0:
        return
    tiles = plan_tiles(x, y)

    def add(rows: NDArray[Any], columns: NDArray[Any], tile: Tile) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            out[tile] += rows[tile.rows] @ columns[tile.columns].T

    def finish(tile: Tile) -> None:
        values = out[tile]
        refuse_overflow(values)
        if y is None and tile.rows == tile.columns:
            values[:] = np.where(np.tri(len(values), dtype=bool), values.T, values)
        elif y is None:
            out[tile.columns, tile.rows] = values.T

    run_tasks(lambda tile: out[tile].fill(0), tiles, n_threads)
    for panel in panels([x] if y is None else [x, y], n_threads):
        with np.errstate(over="ignore"):
            cast = panel.astype(out.dtype, copy=False)
        rows, columns = cast[: len(x)], cast[0 if y is None else len(x) :]
        run_tasks(partial(add, rows, columns), tiles, n_threads)
        advance(out.size * (panel.shape[1] // x.features_per_head))
    run_tasks(finish, tiles, n_threads)


def squared_norms(x: Layer) -> FloatArray:
    """The diagonal of the Gram matrix."""
    norms = np.zeros(len(x))
    for panel in panels([x], n_threads=1):
        with np.errstate(over="ignore"):
            norms += np.einsum("ij,ij->i", panel, panel)
    refuse_overflow(norms)
    return norms


def refuse_overflow(values: NDArray[Any]) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"The finite-width kernel overflows {values.dtype}: the tokens or the weights are too "
            "large. Scale the tokens down, for example with rk.preprocessing.UnitTokens, or lower "
            "weight_variance, offset or bias."
        )
