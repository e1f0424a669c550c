"""The compiled backward pass of ReLU, biased and exp attention, in float64.

An entry is the sum over pairs of keys of w w' t F(s t, a, b). A panel's key products t are replaced
by their gradients in place, and two matrix products take those to the keys. The lanes hold the same
key of 16 items.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx
from torch import Tensor

from rfkernels._base.checks import FloatArray
from rfkernels._base.parts import row_parts
from rfkernels._kernels.activations import hermite
from rfkernels._kernels.activations.biased_loop import TANGENT_TERMS, bivariate_distribution
from rfkernels._kernels.attention.pair_loop import SPARE_VECTORS, Strip
from rfkernels._kernels.network.panel import relu_slope
from rfkernels._kernels.tokenwise.batch import aligned_empty, round_parallel
from rfkernels._kernels.torch.tiles import Items, Layout, Patch
from rfkernels._runtime.threads import checkpoint, run_tasks, thread_count
from rfkernels._simd.functions import PARALLEL_GAP, exp2, polynomial
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.vectors import (
    LANES,
    Vector,
    absolute,
    filled,
    fma,
    load,
    maximum,
    sqrt,
    store,
    total,
    where,
)

Partials = tuple[Vector, Vector, Vector, Vector]  # F, and its derivatives in s t, a and b.

_TILE_SIDE = 8 * LANES
_PANEL_ENTRIES = 2**16
_LOG2_E = math.log2(math.e)
# Half of erfcx(z), in (3 - z) / (3 + z), with the top degree first.
_HALF_ERFCX = (
    Chebyshev.interpolate(lambda v: erfcx(3 * (1 - v) / (1 + v)) / 2, 21)
    .convert(kind=Polynomial)
    .coef[::-1]
    .copy()
)


class BackwardLoop(NamedTuple):
    sweep: Callable[..., None]
    has_shifts: bool = False

    def pull_back(self, x: Items, y: Items, layout: Layout, gradient: Tensor) -> list[Items]:
        rows = [each.detach().double().numpy() for each in x]
        columns = [_in_lanes(each.detach().double().numpy()) for each in y]
        patches = [*layout.patches(_TILE_SIDE)]
        # Each thread has its own tiles and sums, so that a result does not depend on their timing.
        threads = min(thread_count(None), len(patches))
        sums = [
            [[np.zeros(a.shape) for a in side] for side in (rows, columns)] for _ in range(threads)
        ]

        def work(thread: int) -> None:
            for patch in patches[thread::threads]:
                weights = layout.take(gradient, patch).double().numpy()
                self._add_tile(rows, columns, patch, weights, *sums[thread])

        run_tasks(work, range(threads), threads)
        in_x, in_y = (
            [np.sum(each, axis=0) for each in zip(*side, strict=True)]
            for side in zip(*sums, strict=True)
        )
        in_y = [_from_lanes(each, own.shape) for each, own in zip(in_y, y, strict=True)]
        both = [[torch.from_numpy(each).to(gradient) for each in side] for side in (in_x, in_y)]
        for own, side in zip(both, (x, y), strict=True):  # The loop has those of the weights' logs.
            own[2] /= side[2].detach().where(side[2] != 0, 1.0)
        return both

    def _add_tile(
        self,
        x: list[FloatArray],
        y: list[FloatArray],
        patch: Patch,
        weights: FloatArray,
        in_x: list[FloatArray],
        in_y: list[FloatArray],
    ) -> None:
        queries, keys, row_weights, shifts = (each[patch.rows] for each in x)
        in_queries, in_keys, in_weights, in_shifts = (each[patch.rows] for each in in_x)
        (count, length, depth), width = keys.shape, y[1].shape[1]
        weights = np.pad(weights, ((0, 0), (0, -weights.shape[1] % LANES)))
        table, parts = self._table(shifts), row_parts(count, length * width, _PANEL_ENTRIES)
        room, spare = aligned_empty(parts[0].stop * length, width), np.empty((SPARE_VECTORS, LANES))
        for left in range(0, weights.shape[1], LANES):
            at = (patch.columns.start + left) // LANES
            cosines, own = (
                queries @ (theirs := y[0][at].reshape(depth, LANES)),
                weights[:, left : left + LANES].copy(),
            )
            column_table = self._table(y[3][at]).T.copy()
            for part in parts:
                checkpoint()
                some = keys[part].reshape(-1, depth)
                products = np.matmul(some, y[1][at].T, out=room[: len(some)])
                some_table = table[part.start * length : part.stop * length]
                strip = Strip(
                    products, row_weights[part].ravel(), some_table, column_table, 0, spare
                )
                sums = in_weights[part], in_shifts[part], in_y[2][at], in_y[3][at]
                self.sweep(strip, y[2][at], cosines[part], own[part], *sums)
                in_keys[part] += (products @ y[1][at]).reshape(-1, length, depth)
                in_y[1][at] += products.T @ some
            in_queries += cosines @ theirs.T
            in_y[0][at] += (queries.T @ cosines).ravel()

    def _table(self, shifts: FloatArray) -> FloatArray:
        if not self.has_shifts:
            return np.empty((shifts.size, 0))
        return hermite.tabulate(shifts.ravel(), TANGENT_TERMS + 1)


def _in_lanes(values: FloatArray) -> FloatArray:
    """From (items, keys, ...) to (items / 16, keys x 16, ...). For queries, read coordinates."""
    padded = np.concatenate([values, np.zeros((-len(values) % LANES, *values.shape[1:]))])
    blocks = padded.reshape(-1, LANES, *values.shape[1:]).swapaxes(1, 2)
    return np.ascontiguousarray(blocks).reshape(len(blocks), -1, *values.shape[2:])


def _from_lanes(values: FloatArray, shape: tuple[int, ...]) -> FloatArray:
    blocks = values.reshape(-1, shape[1], LANES, *shape[2:])
    return blocks.swapaxes(1, 2).reshape(-1, *shape[1:])[: shape[0]]


def _loop(partials: Callable[[Strip, int, Vector], Partials], has_shifts: bool) -> BackwardLoop:
    def sweep(
        panel: Strip,
        column_weights: FloatArray,
        cosines: FloatArray,  # Of the queries. Their gradients take their place.
        gradients: FloatArray,
        in_weights: FloatArray,
        in_shifts: FloatArray,
        in_column_weights: FloatArray,
        in_column_shifts: FloatArray,
    ) -> None:
        products, length = panel.key_cosines, in_weights.shape[1]
        for item in range(len(cosines)):
            s, in_s = load(cosines, item, 0), filled(cosines, 0.0)
            for key in range(length):
                row, in_weight, in_a = item * length + key, filled(s, 0.0), filled(s, 0.0)
                factor = load(gradients, item, 0) * panel.weights[row]
                for column in range(0, products.shape[1], LANES):
                    t, weight = load(products, row, column), factor * load(column_weights, column)
                    strip = Strip(*panel[:4], column, panel.spare)
                    moment, slope, by_a, by_b = partials(strip, row, s * t)
                    store(products, row, column, fma(s * t, slope, moment) * weight)
                    weight = weight * t
                    in_s, term = fma(weight * t, slope, in_s), weight * moment
                    in_weight = in_weight + term
                    store(in_column_weights, column, load(in_column_weights, column) + term)
                    if has_shifts:
                        in_a = fma(weight, by_a, in_a)
                        store(
                            in_column_shifts,
                            column,
                            fma(weight, by_b, load(in_column_shifts, column)),
                        )
                in_weights[item, key] += total(in_weight)
                in_shifts[item, key] += total(in_a)
            store(cosines, item, 0, in_s)

    return BackwardLoop(jit(sweep, inlined(partials)), has_shifts)


def _relu(strip: Strip, row: int, rho: Vector) -> Partials:
    slope, root = relu_slope(rho), sqrt(absolute((1.0 - rho) * (1.0 + rho)))
    return fma(rho, slope, root * (1 / (2 * math.pi))), slope, rho, rho


def _exp(strip: Strip, row: int, rho: Vector) -> Partials:
    moment = exp2(rho * _LOG2_E)
    return moment, moment, rho, rho


def _biased(strip: Strip, row: int, rho: Vector) -> Partials:
    """Closed forms in the bivariate distribution function, which the forward loop's series give."""
    rho = round_parallel(rho, PARALLEL_GAP)
    both = bivariate_distribution(strip, row, rho)
    own, theirs = strip.row_table[row], strip.column_table
    a, b = own[hermite.SHIFT], load(theirs, hermite.SHIFT, strip.column)
    root = sqrt((1.0 - rho) * (1.0 + rho))
    inverse = 1.0 / maximum(root, 1e-100)
    x, y = (b - rho * a) * inverse, (a - rho * b) * inverse
    # The density at a and x is that at b and y, so one exponential serves both.
    joint = exp2(fma(x, x, a * a) * (_LOG2_E / -2)) * (1 / math.sqrt(2 * math.pi))
    by_a = _times_distribution(x, filled(x, own[hermite.DENSITY]), joint)
    by_b = _times_distribution(y, load(theirs, hermite.DENSITY, strip.column), joint)
    in_a, in_b = fma(b, both, fma(rho, by_a, by_b)), fma(both, a, fma(rho, by_b, by_a))
    edge = root * joint * (1 / math.sqrt(2 * math.pi))
    return fma(fma(b, a, rho), both, fma(by_b, a, fma(b, by_a, edge))), both, in_a, in_b


@inlined
def _times_distribution(x: Vector, density: Vector, joint: Vector) -> Vector:
    """density Phi(x), given `joint`, which is density exp(-x^2 / 2)."""
    z = absolute(x) * math.sqrt(0.5)
    tail = polynomial((3.0 - z) / (3.0 + z), _HALF_ERFCX) * joint
    return where(x > 0.0, density - tail, tail)


RELU, EXP, BIASED = _loop(_relu, False), _loop(_exp, False), _loop(_biased, True)
