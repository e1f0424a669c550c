"""Small functions for the loops. A library's special functions would be called lane by lane."""

import math

import numpy as np

from rfkernels._base.checks import IntArray, RealArray
from rfkernels._simd.coefficients import EXP2_32, EXP2_64
from rfkernels._simd.jit import inlined
from rfkernels._simd.vectors import (
    Vector,
    absolute,
    add_to_exponent,
    by_precision,
    filled,
    fma,
    maximum,
    opaque,
    sqrt,
    where,
)

# A slope's correlation has a square-root singularity at +-1, which would turn a rounding error of
# 1e-16 into 1e-8. So a correlation this near counts as +-1.
PARALLEL_GAP = 1e-13
LOG2_E = math.log2(math.e)  # For `exp2`.


@inlined
def polynomial(x: Vector, coefficients: RealArray) -> Vector:
    """Evaluate an even number of coefficients, top degree first, as two overlapping chains."""
    # Unrolled, a long polynomial has its constants hoisted and spilled, and runs slower.
    count = len(coefficients) if len(coefficients) <= 6 else opaque(len(coefficients))
    square = x * x
    odd, even = filled(x, coefficients[0]), filled(x, coefficients[1])
    for pair in range(1, count // 2):
        odd = fma(odd, square, coefficients[np.uint64(2 * pair)])
        even = fma(even, square, coefficients[np.uint64(2 * pair + 1)])
    return fma(odd, x, even)


@inlined
def four_kappa(rho: Vector, coefficients: RealArray) -> Vector:
    """4 E[relu(Z) relu(Z')] for standard normals of correlation `rho`, which may round past 1.

    The coefficients must reach as far as 1 - |rho|.
    """
    size = absolute(rho)
    gap = absolute(1.0 - size)
    excess = polynomial(gap, coefficients)
    return fma(gap * sqrt(gap), excess, rho + size)


@inlined
def four_tangent(rho: Vector, coefficients: RealArray) -> Vector:
    """As `four_kappa`, for kappa(rho) + rho kappa'(rho). In float64 only."""
    size = absolute(rho)
    gap = 1.0 - size
    gap = where(gap > PARALLEL_GAP, gap, 0.0)
    return fma(sqrt(gap), polynomial(gap, coefficients), (rho + size) * 2.0)


@inlined
def exp2(x: Vector) -> Vector:
    """2**x for x below overflow. Results stop at 2**-500 (float32: 2**-60), clear of denormals."""
    x = maximum(x, by_precision(x, -500.0, -60.0))
    # Adding this rounds x to an integer, and leaves that in the lowest bits.
    rounder = by_precision(x, 1.5 * 2.0**52, 1.5 * 2.0**23)
    rounded = x + rounder
    fraction = x - (rounded - rounder)
    return add_to_exponent(polynomial(fraction, by_precision(x, EXP2_64, EXP2_32)), rounded)


@inlined
def group_of(bounds: IntArray, item: int) -> int:
    """The g for which bounds[g] <= item < bounds[g + 1]."""
    low, high = 0, len(bounds) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if bounds[middle] <= item else (low, middle)
    return low
