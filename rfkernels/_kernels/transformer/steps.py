"""The compiled loops for one transformer block of the NNGP and NTK recursion.

The *state* of some sequences against a stack has the shape (1 or 2, rows, slots): the tokens'
covariance and perhaps their tangent, both divided by the tokens' standard deviations. Adding a
branch thus makes a weighted sum. A token has four factors for that in each block, and padding has
zeros. The attention's *sums* have the same shape: the branch's covariance A, and its tangent less
the 2 A of the value and output matrices.

Softmax attention has fixed weights W, and its branch of a token matrix M is W M W'^T. The square
matrices W of some sequences are packed end to end, row by row.
"""

import math
from itertools import pairwise

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import offsets_of, owners_of, row_parts
from rfkernels._kernels.sampling.layer import MULTIPLY_ADDS_BETWEEN_CHECKPOINTS
from rfkernels._kernels.tokenwise.batch import Stack, round_parallel
from rfkernels._kernels.tokenwise.sums import Moments, attend
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.coefficients import ANGLE_64, OUTER_KAPPA
from rfkernels._simd.functions import four_kappa, polynomial
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import multiply
from rfkernels._simd.vectors import LANES, Vector, absolute, filled, fma, load, sqrt, store, where

_KAPPA = OUTER_KAPPA[-1][1]
_NEARLY_ZERO = 1e-30
_MIN_LOG_WEIGHT = -230.0  # Products of two smaller weights could be denormal.

# A token's factors for the skip connection and the branch, of attention and then of the MLP.
_SKIP, _ATTENTION, _MLP_SKIP, _MLP, N_FACTORS = range(5)


@jit
def random_block(
    state: FloatArray,
    bounds: IntArray,
    moments: Moments,
    causal: bool,
    is_split: bool,
    rows: FloatArray,
    slots: FloatArray,
    gap: float,
    sums: FloatArray,
    work: FloatArray,
) -> None:
    """Apply a block with random attention, one sequence at a time so that it stays in cache."""
    for i in range(len(bounds) - 1):
        top, bottom, one = bounds[i], bounds[i + 1], bounds[i : i + 2]
        if len(state) == 2:
            _avoid_zeros(state[0, top:bottom])
        attend(state[0], state[0], one, moments.plain, causal, is_split, work, sums[0])
        if len(state) == 2:
            attend(state[0], state[1], one, moments.tangent, causal, is_split, work, sums[1])
            if not moments.is_linear:
                attend(state[0], state[0], one, moments.slope, causal, is_split, work, sums[2])
            branch, slopes = sums[1, : bottom - top], sums[0 if moments.is_linear else 2]
            _add_score_terms(branch, slopes, state[0, top:], state[1, top:])
        add_branches(state, top, bottom, sums, rows, slots, gap)


@jit
def softmax_block(
    state: FloatArray,
    bounds: IntArray,
    weights: FloatArray,
    stacked: FloatArray,
    rows: FloatArray,
    slots: FloatArray,
    gap: float,
    sums: FloatArray,
) -> None:
    """Apply a block with softmax attention, against a stack that is not split."""
    at = 0
    for i in range(len(bounds) - 1):
        top, bottom = bounds[i], bounds[i + 1]
        square = weights[at : at + (bottom - top) ** 2].reshape(bottom - top, -1)
        for k in range(len(state)):
            unsplit_softmax_branch(
                square, state[k, top:bottom], stacked, sums[-1, : len(square)], sums[k]
            )
        add_branches(state, top, bottom, sums, rows, slots, gap)
        at += square.size


@jit
def add_branches(
    state: FloatArray,
    top: int,
    bottom: int,
    sums: FloatArray,
    rows: FloatArray,
    slots: FloatArray,
    gap: float,
) -> None:
    """Add the attention branch in `sums`, and then the MLP, to the state's rows top:bottom.

    The factors have the shapes (rows, 4) and (4, slots).
    """
    for row in range(top, bottom):
        factors = rows[row]
        for slot in range(0, state.shape[2], LANES):
            skip = load(slots, _SKIP, slot) * factors[_SKIP]
            added = load(slots, _ATTENTION, slot) * factors[_ATTENTION]
            mlp_skip = load(slots, _MLP_SKIP, slot) * factors[_MLP_SKIP]
            from_mlp = load(slots, _MLP, slot) * (factors[_MLP] / 2)

            a = load(sums, 0, row - top, slot)
            c = round_parallel(fma(a, added, load(state, 0, row, slot) * skip), gap)
            mlp = four_kappa(c, _KAPPA)
            if len(state) == 2:
                branch = fma(a, 2.0, load(sums, 1, row - top, slot))
                p = fma(branch, added, load(state, 1, row, slot) * skip)
                through_mlp = fma(_four_kappa_slope(c), c + p, mlp)
                store(state, 1, row, slot, fma(through_mlp, from_mlp, p * mlp_skip))
            store(state, 0, row, slot, round_parallel(fma(mlp, from_mlp, c * mlp_skip), gap))


@inlined
def _avoid_zeros(cosines: FloatArray) -> None:
    """Move zeros by far less than rounding, so that `_add_score_terms` can divide by them."""
    for at in range(0, cosines.size, LANES):
        c = load(cosines, 0, at)
        store(cosines, 0, at, where(absolute(c) < _NEARLY_ZERO, _NEARLY_ZERO, c))


@inlined
def _add_score_terms(
    branch: FloatArray, slopes: FloatArray, cosines: FloatArray, tangents: FloatArray
) -> None:
    """Add the terms of the query and key matrices, and of the query's own tangent."""
    for at in range(0, branch.size, LANES):
        factor = load(tangents, 0, at) / load(cosines, 0, at) + 2.0
        store(branch, 0, at, fma(load(slopes, 0, at), factor, load(branch, 0, at)))


@inlined
def _four_kappa_slope(rho: Vector) -> Vector:
    """4 (pi - arccos rho) / (2 pi)."""
    gap = absolute(1.0 - absolute(rho))
    turn = sqrt(gap) * polynomial(gap, ANGLE_64) * 4.0
    return where(rho > 0.0, 2.0 - turn, turn)


def square_offsets(offsets: IntArray) -> IntArray:
    """Where each sequence's W starts."""
    return offsets_of(np.diff(offsets) ** 2)


@jit
def softmax_weights(
    cosines: FloatArray,
    bounds: IntArray,
    slots: IntArray,
    scale: float,
    causal: bool,
    weights: FloatArray,
) -> None:
    """Write into zeros the W of the sequences in the rows, whose tokens are also in `slots`."""
    at = 0
    for i in range(len(bounds) - 1):
        start, stop = bounds[i], bounds[i + 1]
        for row in range(start, stop):
            count, total = (row + 1 if causal else stop) - start, 0.0
            for key in range(count):  # The largest cosine is the token's own 1.
                exponent = scale * (cosines[row, slots[start + key]] - 1)
                weights[at + key] = math.exp(max(exponent, _MIN_LOG_WEIGHT))
                total += weights[at + key]
            for key in range(count):
                weights[at + key] /= total
            at += stop - start


def gather_weights(weights: FloatArray, offsets: IntArray, stack: Stack) -> FloatArray:
    """A stack's W: (slots, slots) if it is split, and else (queries, keys x lanes)."""
    if not weights.size:  # Random attention has none.
        return weights
    owners = owners_of(offsets, stack.tokens)
    positions = stack.tokens - offsets[owners]
    starts = square_offsets(offsets)[owners] + positions * np.diff(offsets)[owners]
    lanes = 1 if stack.is_split else LANES
    places = starts.reshape(-1, 1, lanes) + positions.reshape(-1, lanes)
    stacked: FloatArray = weights[places.reshape(len(places), -1)]
    return stacked


def softmax_branch(
    matrix: FloatArray,
    bounds: IntArray,
    weights: FloatArray,
    stacked: FloatArray,
    is_split: bool,
    out: FloatArray,
) -> None:
    """Write W M W'^T, from the packed `weights` of the rows and the `stacked` ones."""
    by_slots = np.empty_like(matrix)
    if is_split:
        _long_product(matrix, stacked.T, by_slots)
    for start, (top, bottom) in zip(square_offsets(bounds), pairwise(bounds), strict=False):
        square = weights[start : start + (bottom - top) ** 2].reshape(bottom - top, -1)
        rows = slice(top, bottom)
        if is_split:
            _long_product(square, by_slots[rows], out[rows])
        else:
            unsplit_softmax_branch(square, matrix[rows], stacked, by_slots[rows], out[rows])


def _long_product(left: FloatArray, right: FloatArray, out: FloatArray) -> None:
    for rows in row_parts(len(left), right.size, MULTIPLY_ADDS_BETWEEN_CHECKPOINTS):
        checkpoint()
        np.matmul(left[rows], right, out=out[rows])


@jit
def unsplit_softmax_branch(
    weights: FloatArray, matrix: FloatArray, stacked: FloatArray, spare: FloatArray, out: FloatArray
) -> None:
    """Write W M W'^T for one sequence, against a stack that is not split."""
    # Two rows and two queries share their loads. An odd last one is done twice.
    for left in range(0, len(stacked), 2):
        right = min(left + 1, len(stacked) - 1)
        for top in range(0, len(matrix), 2):
            bottom = min(top + 1, len(matrix) - 1)
            a = b = c = d = filled(matrix, 0.0)
            for key in range(0, matrix.shape[1], LANES):
                upper, lower = load(matrix, top, key), load(matrix, bottom, key)
                first, second = load(stacked, left, key), load(stacked, right, key)
                a, b = fma(upper, first, a), fma(upper, second, b)
                c, d = fma(lower, first, c), fma(lower, second, d)
            store(spare, top, left * LANES, a)
            store(spare, top, right * LANES, b)
            store(spare, bottom, left * LANES, c)
            store(spare, bottom, right * LANES, d)
    multiply(weights, spare, out)
