"""The steps of a block that treat each pair of tokens alone: adding its two branches.

The residual stream is held divided by each token's standard deviation, so adding a branch makes a
weighted sum. A token has four factors for that in each block, and padding has zeros.
"""

from rfkernels._base.checks import FloatArray
from rfkernels._kernels.tokenwise.cosines import snapped
from rfkernels._simd.coefficients import ANGLE_64, OUTER_KAPPA
from rfkernels._simd.functions import four_kappa, polynomial
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.vectors import LANES, Vector, absolute, fma, load, sqrt, store, where

_KAPPA = OUTER_KAPPA[-1][1]
_NEARLY_ZERO = 1e-30

# The share that the stream keeps and the one that a branch gets, for attention and for the MLP.
_KEPT, _ATTENDED, _KEPT_AGAIN, _FROM_MLP, N_FACTORS = range(5)


@jit
def finish_block(
    cosines: FloatArray, attended: FloatArray, rows: FloatArray, slots: FloatArray, gap: float
) -> None:
    """Update `cosines`. The factors have the shapes (rows, 4) and (4, slots)."""
    for row in range(len(cosines)):
        for slot in range(0, cosines.shape[1], LANES):
            kept, added, kept_again, from_mlp = _factors(rows, row, slots, slot)
            c = snapped(fma(load(attended, row, slot), added, load(cosines, row, slot) * kept), gap)
            c = fma(four_kappa(c, _KAPPA), from_mlp * 0.5, c * kept_again)
            store(cosines, row, slot, snapped(c, gap))


@jit
def advance_tangents(
    tangents: FloatArray,
    cosines: FloatArray,
    attended: FloatArray,
    branch: FloatArray,
    rows: FloatArray,
    slots: FloatArray,
    gap: float,
) -> None:
    """Call before `finish_block`. The branch's own is `branch` + 2 `attended`."""
    for row in range(len(cosines)):
        for slot in range(0, cosines.shape[1], LANES):
            kept, added, kept_again, from_mlp = _factors(rows, row, slots, slot)
            a = load(attended, row, slot)
            c = snapped(fma(a, added, load(cosines, row, slot) * kept), gap)
            p = fma(fma(a, 2.0, load(branch, row, slot)), added, load(tangents, row, slot) * kept)
            mlp = fma(_kappa_slope(c), c + p, four_kappa(c, _KAPPA) * 0.25)
            store(tangents, row, slot, fma(mlp, from_mlp * 2.0, p * kept_again))


@jit
def avoid_zeros(cosines: FloatArray) -> None:
    """Move zeros by far less than rounding, so that `add_score_terms` can divide by them."""
    for at in range(0, len(cosines), LANES):
        c = load(cosines, at)
        store(cosines, at, where(absolute(c) < _NEARLY_ZERO, _NEARLY_ZERO, c))


@jit
def add_score_terms(
    branch: FloatArray, slopes: FloatArray, cosines: FloatArray, tangents: FloatArray
) -> None:
    """Add the terms of the query and key matrices, and of the query's own past. All are flat."""
    for at in range(0, len(branch), LANES):
        factor = load(tangents, at) / load(cosines, at) + 2.0
        store(branch, at, fma(load(slopes, at), factor, load(branch, at)))


@inlined
def _factors(
    rows: FloatArray, row: int, slots: FloatArray, slot: int
) -> tuple[Vector, Vector, Vector, Vector]:
    return (
        load(slots, _KEPT, slot) * rows[row, _KEPT],
        load(slots, _ATTENDED, slot) * rows[row, _ATTENDED],
        load(slots, _KEPT_AGAIN, slot) * rows[row, _KEPT_AGAIN],
        load(slots, _FROM_MLP, slot) * rows[row, _FROM_MLP],
    )


@inlined
def _kappa_slope(rho: Vector) -> Vector:
    """(pi - arccos rho) / (2 pi)."""
    gap = absolute(1.0 - absolute(rho))
    turn = sqrt(gap) * polynomial(gap, ANGLE_64)
    return where(rho > 0.0, 0.5 - turn, turn)
