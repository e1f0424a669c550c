"""Gradients that are outer products, and so need not be written out for a Gram matrix."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, RealArray
from rfkernels._base.parts import Selection, row_parts
from rfkernels._gram.batch import Features
from rfkernels._gram.tiles import Tile
from rfkernels._kernels.sampling.layer import Layer, refuse_overflow
from rfkernels._runtime.memory import allocate


class Factored(Layer):
    """A head gives two halves, p and u, which stand for p and the outer product of c and u.

    The *carrier* c of a sequence is the same for every head: its one query, or an MLP's input.
    """

    @property
    @abstractmethod
    def carriers(self) -> FloatArray:
        """One row for each sequence."""

    @property
    def features(self) -> Features:
        return _WrittenOut(self)

    def inner(self, other: Self, tile: Tile, rows: RealArray, columns: RealArray) -> RealArray:
        (p, u), (other_p, other_u) = self.halves(rows), other.halves(columns)
        carried = self.carriers[tile.rows] @ other.carriers[tile.columns].T
        products: RealArray = p @ other_p.swapaxes(-2, -1) + u @ other_u.swapaxes(-2, -1) * carried
        return products

    def squared_norms(self, features: FloatArray) -> FloatArray:
        p, u, c = map(super().squared_norms, (*self.halves(features), self.carriers))
        return p + u * c

    def halves(self, features: RealArray) -> tuple[RealArray, RealArray]:
        *leading, count = features.shape
        both = features.reshape(*leading, count // self.head.features, 2, self.head.features // 2)
        p, u = (np.ascontiguousarray(both[..., half, :]) for half in (0, 1))
        return p.reshape(*leading, count // 2), u.reshape(*leading, count // 2)


class _WrittenOut(NamedTuple):
    layer: Factored

    @property
    def width(self) -> int:
        return self.layer.width

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.layer), self._place(self.layer.shape[1])

    def rows(self, selection: Selection, n_threads: int) -> FloatArray:
        halves = self.layer.rows(selection, n_threads)
        return self._multiplied(halves, self.layer.carriers[selection])

    def pieces(self, n_threads: int) -> Iterator[tuple[slice, slice, FloatArray]]:
        for rows, columns, halves in self.layer.pieces(n_threads):
            wide = slice(self._place(columns.start), self._place(columns.stop))
            for part in row_parts(len(halves), wide.stop - wide.start):
                few = slice(rows.start + part.start, rows.start + part.stop)
                yield few, wide, self._multiplied(halves[part], self.layer.carriers[few])

    def _place(self, column: int) -> int:
        """Where the head that starts at the layer's `column` starts here."""
        return column // 2 * (1 + int(self.layer.carriers.shape[1]))

    def _multiplied(self, halves: FloatArray, carriers: FloatArray) -> FloatArray:
        (n, count), size = halves.shape, self.layer.head.features // 2
        remedy = "Pass fewer sequences at a time, or ask for the Gram matrix, which never holds it."
        features = allocate((n, self._place(count)), "matrix of gradients", remedy)
        heads = features.reshape(n, count // (2 * size), 1 + carriers.shape[1], size)
        both = halves.reshape(n, count // (2 * size), 2, size)
        heads[:, :, 0] = both[:, :, 0]
        with np.errstate(over="ignore"):
            np.multiply(carriers[:, None, :, None], both[:, :, 1:], out=heads[:, :, 1:])
        refuse_overflow(features)
        return features
