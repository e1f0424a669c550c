"""Sequences fed to a sampled layer: the batch of a finite kernel.

Going through the heads once, a group at a time, draws each weight and computes each feature once,
and leaves the rest to large matrix products. Nothing here knows the formula of an exact kernel, so
each can be checked against the other.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, RealArray
from rfkernels._base.parts import Selection, row_parts
from rfkernels._gram.batch import (
    Batch,
    Features,
    Route,
    Tile,
    overflow,
    plan_tiles,
    work_of,
    write_mirrored,
)
from rfkernels._kernels.sampling.seeds import LARGEST_KEPT_DRAW, Draw
from rfkernels._runtime.memory import allocate, require_memory
from rfkernels._runtime.progress import Progress, progress_bar
from rfkernels._runtime.threads import run_tasks
from rfkernels.exceptions import UnsupportedError

MULTIPLY_ADDS_BETWEEN_CHECKPOINTS = 2**31

# How many numbers are held at once, unless the fewest heads worth taking need more.
_WEIGHTS_HELD = 2**19
_FEATURES_HELD = 2**23
_MOST_COLUMNS = 8192  # Keeps a tile's product short enough for Ctrl-C.

ONLY_ATTENTION_HEADS = "weights and values are those of attention heads; this kernel has none."
_FEWER = "Pass fewer sequences at a time, or ask for the Gram matrix, which never holds it."
_REMEDY = (
    "scale the tokens down, or lower the weight_variance, offset or bias of an attention kernel"
)


class NoHeadsError(UnsupportedError):
    """The library cannot sample this kernel's heads, though a user's sampler may."""


class HeadSizes(NamedTuple):
    """How many numbers one head draws, holds and gives."""

    normals: int
    weights: int
    features: int
    lanes: int = 1  # The heads that are computed side by side.

    @property
    def per_draw(self) -> int:
        """The heads to draw at once: a power of two, so that groupings share their draws."""
        return 1 << (min(max(LARGEST_KEPT_DRAW // self.normals, 1), 64).bit_length() - 1)

    @property
    def fewest(self) -> int:
        """The smallest efficient group of heads."""
        return max(self.per_draw, self.lanes)

    def group(self, limit: int) -> int:
        return max(limit // self.fewest, 1) * self.fewest


@dataclass
class Layer(Batch):
    """The batch of independent heads. A subclass draws and applies them, in float64."""

    draw: Draw
    head: HeadSizes
    all_alike: ClassVar[bool] = False  # Then one head is computed, and stands for all.

    @property
    @abstractmethod
    def input_size(self) -> int:
        """How many numbers the sequences hold."""

    @abstractmethod
    def weights(self, heads: range) -> FloatArray:
        """The weights of these heads, one row each."""

    def arrange(self, weights: FloatArray) -> FloatArray:
        """Lay drawn weights out for `apply`."""
        return weights

    @abstractmethod
    def apply(self, arranged: FloatArray, n_heads: int, out: FloatArray, column: int) -> bool:
        """Write the features into `out`, from `column` on, and tell whether they are finite."""

    def against(self, other: "Layer") -> "Layer":
        """This layer in the form that `other` has, if their samples chose different ones."""
        return self

    def heavy_tail(self) -> str | None:
        """Why the sample variance of these heads is unreliable, if that is known beforehand."""
        return None

    def matrices(self, heads: range) -> tuple[FloatArray, FloatArray]:
        """W and the initial value vector of each of these attention heads."""
        raise UnsupportedError(ONLY_ATTENTION_HEADS)

    def inner(self, other: Self, tile: Tile, rows: RealArray, columns: RealArray) -> RealArray:
        """The entries of `tile`, from the features of some heads along the last axis."""
        return np.asarray(rows @ columns.swapaxes(-2, -1))

    def squared_norms(self, features: FloatArray) -> FloatArray:
        """The diagonal of `inner`."""
        return np.asarray(np.einsum("ij,ij->i", features, features))

    @property
    def features(self) -> Features:
        return self

    @property
    def width(self) -> int:
        return 1 if self.all_alike else self.draw.width

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width * self.head.features

    def rows(self, selection: Selection, n_threads: int) -> FloatArray:
        chosen = self[selection]
        features = allocate(chosen.shape, "feature matrix", _FEWER)
        _write_features([chosen], range(self.width), features, n_threads)
        return features

    def pieces(self, n_threads: int) -> Iterator[tuple[slice, slice, FloatArray]]:
        # Many rows and few heads at a time, since every part of the rows draws the weights anew.
        for rows in row_parts(len(self), self.head.fewest * self.head.features, _FEATURES_HELD):
            left = 0
            for values in by_heads([self[rows]], n_threads):
                yield rows, slice(left, left + values.shape[1]), values
                left += values.shape[1]

    def block(self, other: Self) -> FloatArray:
        block = np.empty((len(self), len(other)))
        _add_up_products(self, None if other is self else other, block, n_threads=1)
        with np.errstate(over="ignore"):
            refuse_overflow(block.astype(self.dtype, copy=False))
        return block

    def diagonal(self) -> FloatArray:
        norms = np.zeros(len(self))
        for features in by_heads([self], n_threads=1):
            with np.errstate(over="ignore", invalid="ignore"):
                norms += self.squared_norms(features)
        refuse_overflow(norms)
        return norms

    def plan(self, other: Self | None) -> Route[Any]:
        # Tiles compute a sequence's features again and again, but need no workspace that grows
        # with n. So they take over once even the fewest heads are large beside the input.
        layers = [self] if other is None else [self, other]
        fewest = sum(map(len, layers)) * min(self.head.fewest, self.width) * self.head.features
        fits = fewest <= 2 * max(_FEATURES_HELD, sum(layer.input_size for layer in layers))
        return (_ByHeads if fits else Route)(self, other)


class _ByHeads(Route[Layer]):
    """The route that goes through the heads once, and adds up each group's products."""

    def fill(self, out: RealArray, n_threads: int, progress: Progress) -> None:
        work = work_of(self.x, self.y)
        with progress_bar(work, progress) as advance:
            _add_up_products(self.x, self.y, out, n_threads, lambda share: advance(share * work))


def by_heads(layers: list[Layer], n_threads: int) -> Iterator[FloatArray]:
    """Yield the features of one group of heads after another, each in the place of the last."""
    width, head, n_rows = layers[0].width, layers[0].head, sum(map(len, layers))
    step = head.group(min(_FEATURES_HELD // max(n_rows, 1), _MOST_COLUMNS) // head.features)
    storage = np.empty(n_rows * min(step, width) * head.features)
    for heads in _split(range(width), step):
        n_columns = len(heads) * head.features
        features = storage[: n_rows * n_columns].reshape(n_rows, n_columns)
        _write_features(layers, heads, features, n_threads)
        yield features


def _write_features(layers: list[Layer], heads: range, out: FloatArray, n_threads: int) -> None:
    """Fill `out`, which is contiguous, with the features of `heads`, one layer below another."""
    if len(out) == 0:
        return
    head, parts = layers[0].head, []
    n_parts = 1 if n_threads == 1 else 4 * n_threads  # Spare parts even out ragged input.
    for layer, top in zip(layers, accumulate(map(len, layers), initial=0), strict=False):
        for rows in row_parts(len(layer), 1, -(-len(layer) // n_parts)):
            parts.append((layer[rows], out[top + rows.start : top + rows.stop]))

    def apply(arranged: FloatArray, group: range, part: tuple[Layer, FloatArray]) -> None:
        sequences, rows = part
        column = (group.start - heads.start) * head.features
        with np.errstate(over="ignore", invalid="ignore"):
            if not sequences.apply(arranged, len(group), rows, column):
                raise overflow(out.dtype, _REMEDY)

    for group in _split(heads, head.group(_WEIGHTS_HELD // head.weights)):
        arranged = layers[0].arrange(_draw_weights(layers[0], group, n_threads))
        run_tasks(partial(apply, arranged, group), parts, n_threads)


def _draw_weights(layer: Layer, heads: range, n_threads: int) -> FloatArray:
    head = layer.head
    held = max(len(heads), head.fewest) * head.weights + n_threads * head.per_draw * head.normals
    require_memory(
        2 * 8 * held,
        f"Drawing heads of {head.normals:,} random numbers each",
        "Use the exact kernel, tokens of a smaller dimension, or a smaller head_dim.",
    )
    weights = np.empty((len(heads), head.weights))

    def draw(some: range) -> None:
        weights[some.start - heads.start : some.stop - heads.start] = layer.weights(some)

    run_tasks(draw, _split(heads, head.per_draw), n_threads)
    return weights


def _split(heads: range, size: int) -> list[range]:
    return [heads[part] for part in row_parts(len(heads), 1, size)]


def _add_up_products(
    x: Layer,
    y: Layer | None,
    out: RealArray,
    n_threads: int,
    advance: Callable[[float], object] = lambda amount: None,
) -> None:
    """Fill `out` with the Gram matrix. `advance` is told of each share that is done."""
    if not (tiles := plan_tiles(x, y)):
        return
    if y is not None:
        x, y = x.against(y), y.against(x)
    other = x if y is None else y

    def add(rows: RealArray, columns: RealArray, tile: Tile) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            out[tile] += x.inner(other, tile, rows[tile.rows], columns[tile.columns])

    def finish(tile: Tile) -> None:
        refuse_overflow(out[tile])
        if y is None:
            write_mirrored(out, tile, out[tile])

    run_tasks(lambda tile: out[tile].fill(0), tiles, n_threads)
    for features in by_heads([x] if y is None else [x, y], n_threads):
        with np.errstate(over="ignore"):
            cast = features.astype(out.dtype, copy=False)
        rows, columns = cast[: len(x)], cast[0 if y is None else len(x) :]
        run_tasks(partial(add, rows, columns), tiles, n_threads)
        advance(features.shape[1] / x.shape[1])
    run_tasks(finish, tiles, n_threads)


def refuse_overflow(values: RealArray) -> None:
    if not np.isfinite(values).all():
        raise overflow(values.dtype, _REMEDY)


class Factored(Layer):
    """Heads whose gradients are outer products, and need not be written out for a Gram matrix.

    A head gives two halves, p and u, which stand for p and the outer product of c and u. A
    sequence's left factor c is the same for every head: its one query, or an MLP's input.
    """

    @property
    @abstractmethod
    def left_factors(self) -> FloatArray:
        """Each sequence's left factor c, as rows."""

    @property
    def features(self) -> Features:
        return _WrittenOut(self)

    def inner(self, other: Self, tile: Tile, rows: RealArray, columns: RealArray) -> RealArray:
        (p, u), (other_p, other_u) = self.halves(rows), other.halves(columns)
        left_products = self.left_factors[tile.rows] @ other.left_factors[tile.columns].T
        by_values = p @ other_p.swapaxes(-2, -1)
        return np.asarray(by_values + u @ other_u.swapaxes(-2, -1) * left_products)

    def squared_norms(self, features: FloatArray) -> FloatArray:
        p, u, c = map(super().squared_norms, (*self.halves(features), self.left_factors))
        return p + u * c

    def halves(self, features: RealArray) -> tuple[RealArray, RealArray]:
        *leading, count = features.shape
        both = features.reshape(*leading, count // self.head.features, 2, self.head.features // 2)
        p, u = (np.ascontiguousarray(both[..., half, :]) for half in (0, 1))
        return p.reshape(*leading, count // 2), u.reshape(*leading, count // 2)


class _WrittenOut(NamedTuple):
    """The `Features` of a factored layer, with the outer products multiplied out."""

    layer: Factored

    @property
    def width(self) -> int:
        return self.layer.width

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.layer), self._place(self.layer.shape[1])

    def rows(self, selection: Selection, n_threads: int) -> FloatArray:
        halves = self.layer.rows(selection, n_threads)
        return self._multiplied(halves, self.layer.left_factors[selection])

    def pieces(self, n_threads: int) -> Iterator[tuple[slice, slice, FloatArray]]:
        for rows, columns, halves in self.layer.pieces(n_threads):
            wide = slice(self._place(columns.start), self._place(columns.stop))
            for part in row_parts(len(halves), wide.stop - wide.start):
                few = slice(rows.start + part.start, rows.start + part.stop)
                yield few, wide, self._multiplied(halves[part], self.layer.left_factors[few])

    def _place(self, column: int) -> int:
        """The column here of the head that starts at the layer's `column`."""
        return column // 2 * (1 + int(self.layer.left_factors.shape[1]))

    def _multiplied(self, halves: FloatArray, left_factors: FloatArray) -> FloatArray:
        (n, count), size = halves.shape, self.layer.head.features // 2
        features = allocate((n, self._place(count)), "matrix of gradients", _FEWER)
        heads = features.reshape(n, count // (2 * size), 1 + left_factors.shape[1], size)
        both = halves.reshape(n, count // (2 * size), 2, size)
        heads[:, :, 0] = both[:, :, 0]
        with np.errstate(over="ignore"):
            np.multiply(left_factors[:, None, :, None], both[:, :, 1:], out=heads[:, :, 1:])
        refuse_overflow(features)
        return features
