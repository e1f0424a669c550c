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
from rfkernels._simd.functions import LOG2_E, PARALLEL_GAP, exp2, polynomial
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import BLAS_DEPTH, multiply, padded_zeros, two_rows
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
_PANEL_ROWS = 48
_BETWEEN_CHECKPOINTS = 2**27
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
        columns[0] = columns[0].reshape(-1, y[0].shape[1], LANES)
        patches, needs = [*layout.patches(_TILE_SIDE)], (x[1].requires_grad, y[1].requires_grad)
        # Each thread has its own tiles and sums, so that a result does not depend on their timing.
        threads = min(thread_count(None), len(patches))
        sums = [
            [
                [padded_zeros(a, 1, a.size)[0, : a.size].reshape(a.shape) for a in side]
                for side in (rows, columns)
            ]
            for _ in range(threads)
        ]

        def work(thread: int) -> None:
            in_x, in_y = sums[thread]
            for patch in patches[thread::threads]:
                weights = layout.take(gradient, patch).double().numpy()
                self._add_tile(rows, columns, patch, weights, in_x, in_y, needs)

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
        needs: tuple[bool, bool],
    ) -> None:
        queries, keys, row_weights, shifts = (each[patch.rows] for each in x)
        in_queries, in_keys, in_weights, in_shifts = (each[patch.rows] for each in in_x)
        (count, length, depth), width = keys.shape, y[1].shape[2]
        weights = np.pad(weights, ((0, 0), (0, -weights.shape[1] % LANES)))
        height = -(-(_PANEL_ROWS if depth <= BLAS_DEPTH else 256) // length) * length
        room, spare = aligned_empty(height, width), aligned_empty(SPARE_VECTORS, LANES)
        table, keys = self._table(shifts), keys.reshape(-1, depth)
        for left in range(0, weights.shape[1], LANES):
            at = (patch.columns.start + left) // LANES
            cosines, own = queries @ y[0][at], weights[:, left : left + LANES].copy()
            column_table = self._table(y[3][at]).T.copy()
            for part in row_parts(count, length * width * depth, _BETWEEN_CHECKPOINTS):
                checkpoint()
                rows = slice(part.start * length, part.stop * length)
                strip = Strip(room, row_weights[part].ravel(), table[rows], column_table, 0, spare)
                by_rows = (
                    keys[rows],
                    in_keys[part].reshape(-1, depth),
                    in_weights[part],
                    in_shifts[part],
                )
                by_columns = y[1][at], y[2][at], in_y[1][at], in_y[2][at], in_y[3][at]
                self.sweep(strip, cosines[part], own[part], by_rows, by_columns, needs)
            in_queries += cosines @ y[0][at].T
            in_y[0][at] += queries.T @ cosines

    def _table(self, shifts: FloatArray) -> FloatArray:
        if not self.has_shifts:
            return np.empty((shifts.size, 0))
        return hermite.tabulate(shifts.ravel(), TANGENT_TERMS + 1)


def _in_lanes(values: FloatArray) -> FloatArray:
    """From (items, keys, ...) to (items / 16, ..., keys x 16)."""
    padded = np.concatenate([values, np.zeros((-len(values) % LANES, *values.shape[1:]))])
    blocks = np.moveaxis(padded.reshape(-1, LANES, *values.shape[1:]), (2, 1), (-2, -1))
    out = aligned_empty(*blocks.shape)
    out[:] = blocks
    return out.reshape(*out.shape[:-2], -1)


def _from_lanes(values: FloatArray, shape: tuple[int, ...]) -> FloatArray:
    blocks = np.moveaxis(values.reshape(-1, *shape[2:], shape[1], LANES), (-2, -1), (2, 1))
    return blocks.reshape(-1, *shape[1:])[: shape[0]]


def _loop(partials: Callable[[Strip, int, Vector], Partials], has_shifts: bool) -> BackwardLoop:
    def sweep(
        strip: Strip,
        cosines: FloatArray,  # Of the queries. Their gradients take their place.
        gradients: FloatArray,
        by_rows: tuple[FloatArray, ...],
        by_columns: tuple[FloatArray, ...],
        needs: tuple[bool, bool],  # Whether each side's keys need a gradient.
    ) -> None:
        keys, in_keys, in_weights, in_shifts = by_rows
        other_keys, other_weights, in_other_keys, in_other_weights, in_other_shifts = by_columns
        products, length = strip.key_cosines, in_weights.shape[1]
        for top in range(0, len(keys), len(products)):
            bottom = min(top + len(products), len(keys))
            multiply(keys[top:bottom], other_keys, products)
            for item in range(top // length, bottom // length):
                s, in_s = load(cosines, item, 0), filled(cosines, 0.0)
                for key in range(length):
                    row, in_weight, in_a = item * length + key, filled(s, 0.0), filled(s, 0.0)
                    factor = load(gradients, item, 0) * strip.weights[row]
                    for at in range(0, products.shape[1], LANES):
                        t, weight = load(products, row - top, at), factor * load(other_weights, at)
                        here = Strip(*strip[:4], at, strip.spare)
                        moment, slope, by_a, by_b = partials(here, row, s * t)
                        store(products, row - top, at, fma(s * t, slope, moment) * weight)
                        weight = weight * t
                        in_s, term = fma(weight * t, slope, in_s), weight * moment
                        in_weight = in_weight + term
                        store(in_other_weights, at, load(in_other_weights, at) + term)
                        if has_shifts:
                            in_a = fma(weight, by_a, in_a)
                            store(in_other_shifts, at, fma(weight, by_b, load(in_other_shifts, at)))
                    in_weights[item, key] += total(in_weight)
                    in_shifts[item, key] += total(in_a)
                store(cosines, item, 0, in_s)
            if needs[0]:
                _add_to_rows(products[: bottom - top], other_keys, in_keys[top:bottom])
            if needs[1]:
                _add_to_columns(keys[top:bottom], products[: bottom - top], in_other_keys)

    return BackwardLoop(jit(sweep, inlined(partials)), has_shifts)


@jit
def _add_to_rows(left: FloatArray, right: FloatArray, out: FloatArray) -> None:
    """Add left @ right.T."""
    if len(right) > BLAS_DEPTH:
        out += left @ right.T
        return
    for top in range(0, len(left), 3):  # Three rows share their loads. The last may come again.
        middle, bottom = min(top + 1, len(left) - 1), min(top + 2, len(left) - 1)
        for k in range(len(right)):
            a = b = c = filled(left, 0.0)
            for at in range(0, left.shape[1], LANES):
                factor = load(right, k, at)
                a, b = fma(load(left, top, at), factor, a), fma(load(left, middle, at), factor, b)
                c = fma(load(left, bottom, at), factor, c)
            sums = out[top, k] + total(a), out[middle, k] + total(b), out[bottom, k] + total(c)
            out[top, k], out[middle, k], out[bottom, k] = sums


@jit
def _add_to_columns(left: FloatArray, right: FloatArray, out: FloatArray) -> None:
    """Add left.T @ right."""
    if len(out) > BLAS_DEPTH:
        out += left.T @ right
        return
    for at in range(0, right.shape[1], LANES):
        for top in range(0, len(out), 2):
            bottom = min(top + 1, len(out) - 1)
            upper, lower = two_rows(left.T, top, bottom, len(right), right, at, right.shape[1])
            upper, lower = upper + load(out, top, at), lower + load(out, bottom, at)
            store(out, top, at, upper)
            store(out, bottom, at, lower)


def _relu(strip: Strip, row: int, rho: Vector) -> Partials:
    slope, root = relu_slope(rho), sqrt(absolute((1.0 - rho) * (1.0 + rho)))
    return fma(rho, slope, root * (1 / (2 * math.pi))), slope, rho, rho


def _exp(strip: Strip, row: int, rho: Vector) -> Partials:
    moment = exp2(rho * LOG2_E)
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
    joint = exp2(fma(x, x, a * a) * (LOG2_E / -2)) * (1 / math.sqrt(2 * math.pi))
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
