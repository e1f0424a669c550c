"""Build features and Gram matrices from panels: the features of some heads, for all sequences.

Going through the heads once draws each weight and computes each feature once, and leaves the rest
to large matrix products. Only one panel is ever held.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._checks import FloatArray
from rfkernels._kernels.finite_layers import Layer
from rfkernels._memory import require_memory
from rfkernels._threads import run_tasks
from rfkernels._tiling import Tile, plan_tiles

# How many numbers are held at once, unless the fewest heads worth taking need more.
_WEIGHTS_HELD = 2**19
_FEATURES_HELD = 2**23
_WIDEST_PANEL = 8192  # Keeps a tile's product short enough for Ctrl-C.


def write_features(batches: Sequence[Layer], heads: range, out: FloatArray, n_threads: int) -> None:
    """Fill `out`, which is contiguous, with the features of `heads`, one batch below another."""
    if len(out) == 0:
        return
    layer, parts = batches[0], []
    n_parts = 1 if n_threads == 1 else 4 * n_threads  # Spare parts even out ragged input.
    for batch, top in zip(batches, accumulate(map(len, batches), initial=0), strict=False):
        for rows in _split(range(len(batch)), -(-len(batch) // n_parts)):
            parts.append((batch[rows.start : rows.stop], out[top + rows.start : top + rows.stop]))

    def apply(arranged: FloatArray, group: range, part: tuple[Layer, FloatArray]) -> None:
        sequences, rows = part
        column = (group.start - heads.start) * layer.features_per_head
        with np.errstate(over="ignore", invalid="ignore"):
            if not sequences.apply(arranged, len(group), rows, column):
                raise _overflow(out.dtype)

    for group in _split(heads, _heads_within(layer, _WEIGHTS_HELD // layer.weights_per_head)):
        run_tasks(partial(apply, _sample(layer, group, n_threads), group), parts, n_threads)


def _sample(layer: Layer, heads: range, n_threads: int) -> FloatArray:
    held = 2 * max(len(heads), layer.fewest_heads) * layer.weights_per_head
    require_memory(
        8 * (held + 2 * n_threads * layer.heads_per_draw * layer.normals_per_head),
        f"Drawing heads of {layer.normals_per_head:,} random numbers each",
        "Use the exact kernel, tokens of a smaller dimension, or a smaller head_dim.",
    )
    weights = np.empty((len(heads), layer.weights_per_head))

    def draw(some: range) -> None:
        weights[some.start - heads.start : some.stop - heads.start] = layer.draw(some)

    run_tasks(draw, _split(heads, layer.heads_per_draw), n_threads)
    return layer.arrange(weights)


def _split(items: range, size: int) -> list[range]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _heads_within(layer: Layer, limit: int) -> int:
    return max(limit // layer.fewest_heads, 1) * layer.fewest_heads


def panels(batches: Sequence[Layer], n_threads: int) -> Iterator[FloatArray]:
    """Yield every head's features in order. Each panel overwrites the one before."""
    layer, n_rows = batches[0], sum(map(len, batches))
    size = layer.features_per_head
    step = _heads_within(layer, min(_FEATURES_HELD // max(n_rows, 1), _WIDEST_PANEL) // size)
    storage = np.empty(n_rows * min(step, layer.width) * size)
    for first in range(0, layer.width, step):
        heads = range(first, min(first + step, layer.width))
        panel = storage[: n_rows * len(heads) * size].reshape(n_rows, len(heads) * size)
        write_features(batches, heads, panel, n_threads)
        yield panel


def fits_in_panels(batches: Sequence[Layer]) -> bool:
    """Whether the narrowest panel is small, or at least not much larger than the input."""
    layer, n_rows = batches[0], sum(map(len, batches))
    narrowest = n_rows * min(layer.fewest_heads, layer.width) * layer.features_per_head
    return narrowest <= 2 * max(_FEATURES_HELD, sum(batch.input_size for batch in batches))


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
        raise _overflow(values.dtype)


def _overflow(dtype: np.dtype[Any]) -> ValueError:
    wider = ", or use dtype=float64" if dtype == np.float32 else ""
    return ValueError(
        f"The finite-width kernel overflows {dtype}: scale the tokens down, or lower the "
        f"weight_variance, offset or bias of an attention kernel{wider}."
    )
