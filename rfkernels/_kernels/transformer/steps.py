"""One block of the recursion, compiled.

The *state* of some sequences against a stack has the shape (1 or 2, rows, slots): the tokens'
covariance and perhaps their tangent, both divided by the tokens' standard deviations. Adding a
branch thus makes a weighted sum. A token has four factors for that in each block, and padding has
zeros. The attention's *sums* have the same shape: the branch's covariance A, and its tangent less
the 2 A of the value and output matrices.
"""

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._kernels.tokenwise.cosines import snapped
from rfkernels._kernels.tokenwise.series import Moments
from rfkernels._kernels.tokenwise.sums import attend_one
from rfkernels._kernels.transformer.softmax import mix_short
from rfkernels._simd.coefficients import ANGLE_64, OUTER_KAPPA
from rfkernels._simd.functions import four_kappa, polynomial
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import padded_zeros
from rfkernels._simd.vectors import LANES, Vector, absolute, fma, load, sqrt, store, where

_KAPPA = OUTER_KAPPA[-1][1]
_NEARLY_ZERO = 1e-30

# The share that the stream keeps and the one that a branch gets, for attention and for the MLP.
_KEPT, _ATTENDED, _KEPT_AGAIN, _FROM_MLP, N_FACTORS = range(5)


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
) -> None:
    """Take one sequence after another through a block, while its matrices are in cache."""
    sums = _workspace(state, bounds, 2 * len(state) - 1)
    for i in range(len(bounds) - 1):
        top, bottom = bounds[i], bounds[i + 1]
        cosines, count = state[0, top:bottom], bottom - top
        if len(state) == 2:
            _avoid_zeros(cosines)
        attend_one(cosines, cosines, moments.plain, causal, is_split, sums[0, :count])
        if len(state) == 2:
            tangents, slopes = state[1, top:bottom], sums[0 if moments.is_linear else 2, :count]
            attend_one(cosines, tangents, moments.tangent, causal, is_split, sums[1, :count])
            if not moments.is_linear:
                attend_one(cosines, cosines, moments.slope, causal, is_split, slopes)
            _add_score_terms(sums[1, :count], slopes, cosines, tangents)
        add_branches(state, top, bottom, sums, rows, slots, gap)


@jit
def softmax_block(
    state: FloatArray,
    bounds: IntArray,
    weights: FloatArray,
    laid: FloatArray,
    rows: FloatArray,
    slots: FloatArray,
    gap: float,
) -> None:
    """As `random_block`, for a stack that is not split."""
    sums, at = _workspace(state, bounds, len(state) + 1), 0
    for i in range(len(bounds) - 1):
        top, bottom = bounds[i], bounds[i + 1]
        own = weights[at : at + (bottom - top) ** 2].reshape(bottom - top, -1)
        for k in range(len(state)):
            mix_short(own, state[k, top:bottom], laid, sums[-1, : len(own)], sums[k])
        add_branches(state, top, bottom, sums, rows, slots, gap)
        at += own.size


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
    """Finish the rows top:bottom, which `sums` holds. Factors are (rows, 4) and (4, slots)."""
    for row in range(top, bottom):
        own = rows[row]
        for slot in range(0, state.shape[2], LANES):
            kept = load(slots, _KEPT, slot) * own[_KEPT]
            added = load(slots, _ATTENDED, slot) * own[_ATTENDED]
            kept_again = load(slots, _KEPT_AGAIN, slot) * own[_KEPT_AGAIN]
            from_mlp = load(slots, _FROM_MLP, slot) * (own[_FROM_MLP] / 2)

            a = load(sums, 0, row - top, slot)
            c = snapped(fma(a, added, load(state, 0, row, slot) * kept), gap)
            mlp = four_kappa(c, _KAPPA)
            if len(state) == 2:
                branch = fma(a, 2.0, load(sums, 1, row - top, slot))
                p = fma(branch, added, load(state, 1, row, slot) * kept)
                through_mlp = fma(_four_kappa_slope(c), c + p, mlp)
                store(state, 1, row, slot, fma(through_mlp, from_mlp, p * kept_again))
            store(state, 0, row, slot, snapped(fma(mlp, from_mlp, c * kept_again), gap))


@jit
def _workspace(state: FloatArray, bounds: IntArray, count: int) -> FloatArray:
    longest = 0
    for i in range(len(bounds) - 1):
        longest = max(longest, bounds[i + 1] - bounds[i])
    return padded_zeros(state[0], count * longest, state.shape[2]).reshape(count, longest, -1)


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
    """Add the terms of the query and key matrices, and of the query's own past."""
    for at in range(0, branch.size, LANES):
        factor = load(tangents, 0, at) / load(cosines, 0, at) + 2.0
        store(branch, 0, at, fma(load(slopes, 0, at), factor, load(branch, 0, at)))


@inlined
def _four_kappa_slope(rho: Vector) -> Vector:
    """4 (pi - arccos rho) / (2 pi)."""
    gap = absolute(1.0 - absolute(rho))
    turn = sqrt(gap) * polynomial(gap, ANGLE_64) * 4.0
    return where(rho > 0.0, 2.0 - turn, turn)
