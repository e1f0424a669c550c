"""Cosines between tokens, in which rounding never hides that two tokens are parallel."""

from rfkernels._base.checks import FloatArray
from rfkernels._simd.functions import PARALLEL_GAP
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import dot_products
from rfkernels._simd.vectors import LANES, Vector, load, store, where

# Without a slope's singularity only rounding is removed, which depth would otherwise magnify.
_ROUNDING_GAP = 1e-14


def gap_for(tangent: bool) -> float:
    """How near a cosine must be to +-1 to count as that."""
    return PARALLEL_GAP if tangent else _ROUNDING_GAP


def write_cosines(rows: FloatArray, laid: FloatArray, gap: float, out: FloatArray) -> None:
    """Fill the token matrix of some unit tokens against those `laid` in a stack."""
    _snap_all(dot_products(rows, laid, out).reshape(-1), gap)


@inlined
def snapped(cosines: Vector, gap: float) -> Vector:
    return where(cosines > 1 - gap, 1.0, where(cosines < gap - 1, -1.0, cosines))


@jit
def _snap_all(cosines: FloatArray, gap: float) -> None:
    for at in range(0, len(cosines), LANES):
        store(cosines, at, snapped(load(cosines, at), gap))
