"""The loop of the biased kernel, for J(a, b, rho) = E[relu(Z + a) relu(Z' + b)].

J has two expansions, and each converges fast where the other does not: the Hermite series about
rho = 0, and one about rho = +-1. Every vector of key pairs takes whichever its lanes need, and
only as many terms. The tangent kernel's J + rho dJ/drho goes the same way.
"""

import math
from collections.abc import Callable
from itertools import count

import numpy as np

from rfkernels._base.checks import IntArray, RealArray
from rfkernels._kernels.activations.hermite import (
    COEFFICIENTS,
    DENSITY,
    DISTRIBUTION,
    SHIFT,
    hermite_series,
)
from rfkernels._kernels.attention.pair_loop import SPARE_VECTORS, Strip, pair_loop
from rfkernels._simd.coefficients import MOMENT_32, MOMENT_64
from rfkernels._simd.functions import PARALLEL_GAP, exp2, polynomial
from rfkernels._simd.jit import inlined
from rfkernels._simd.vectors import (
    Vector,
    absolute,
    anywhere,
    by_precision,
    filled,
    fma,
    largest,
    load,
    maximum,
    minimum,
    smallest,
    sqrt,
    store,
    where,
)

# The two ranges of |rho| overlap, so that most vectors lie wholly inside one.
_BINS = 128
_SERIES_REACH = 90 / _BINS
_ENDPOINT_REACH = 58 / _BINS
_FLOAT64, _FLOAT32, _TANGENT = range(3)  # The variants of the loop.
_TRUNCATION = (5e-14, 5e-7, 1e-12)


def _series_error(size: float, terms: int, tangent: bool) -> float:
    """Bound the Hermite tail: by Cramer's inequality, A_l(a)^2 <= 1 / (2 pi l (l - 1))."""
    factor = terms + 1 if tangent else 1
    return factor * size**terms / (2 * math.pi * terms * (terms - 1) * (1 - size))


def _endpoint_error(size: float, terms: int, tangent: bool) -> float:
    """Bound the first term left out of `_endpoint_remainder`; the terms alternate."""
    u = (1 - size) / (1 + size)
    share = 1 if tangent else u / (terms + 1.5)  # What the factor t - 2r, or t - r, leaves.
    return float(share * u ** (terms + 0.5) * (terms + 1) / (math.pi * (terms + 0.5)))


def _terms_needed(error: Callable[[float, int, bool], float], sizes: list[float]) -> IntArray:
    def fewest(size: float, variant: int) -> int:
        limit, tangent = _TRUNCATION[variant], variant == _TANGENT
        return next(terms for terms in count(2) if error(size, terms, tangent) < limit)

    return np.array([[fewest(size, variant) for size in sizes] for variant in range(3)])


# By variant and by bin of |rho|, each bin judged at its worse end.
_SERIES_TERMS = _terms_needed(
    _series_error, [min((index + 1) / _BINS, _SERIES_REACH) for index in range(_BINS + 1)]
)
_ENDPOINT_TERMS = _terms_needed(
    _endpoint_error, [max(index / _BINS, _ENDPOINT_REACH) for index in range(_BINS + 1)]
)
assert _ENDPOINT_TERMS.max() <= SPARE_VECTORS
_RECIPROCALS = np.array([[1 / (k + 1), 1 / (k + 1.5)] for k in range(_ENDPOINT_TERMS.max())])
TABLE_TERMS = {
    np.dtype(np.float64): _SERIES_TERMS[_FLOAT64, -1],
    np.dtype(np.float32): _SERIES_TERMS[_FLOAT32, -1],
}
TANGENT_TERMS = int(_SERIES_TERMS[_TANGENT, -1])


@pair_loop
def add_biased_terms(strip: Strip, query_cosines: Vector) -> Vector:
    """The term is t J(a, b, s t), for query cosine s and key cosine t."""
    return _strip_sum(strip, query_cosines, by_precision(query_cosines, _FLOAT64, _FLOAT32))


@pair_loop
def add_biased_tangents(strip: Strip, query_cosines: Vector) -> Vector:
    """The term is t (J + rho dJ/drho). The table's A_l have a factor sqrt(1 + l)."""
    return _strip_sum(strip, query_cosines, _TANGENT)


@inlined
def _strip_sum(strip: Strip, query_cosines: Vector, variant: int) -> Vector:
    # One length for the whole strip lets the processor run ahead into the next row.
    top = sums = filled(query_cosines, 0.0)
    for row in range(len(strip.weights)):
        size = absolute(load(strip.key_cosines, row, strip.column) * query_cosines)
        top = maximum(top, where(size > _SERIES_REACH, 0.0, size))
    series_terms = _SERIES_TERMS[variant, _bin(largest(top))]

    for row in range(len(strip.weights)):
        cosines = load(strip.key_cosines, row, strip.column)
        rho = cosines * query_cosines
        size = absolute(rho)
        hard = size > _SERIES_REACH
        if not anywhere(hard):
            value = hermite_series(strip, row, rho, series_terms)
        else:
            mixed = anywhere(size < _ENDPOINT_REACH)
            size = minimum(where(hard, size, 1.0) if mixed else size, 1.0)
            terms = _ENDPOINT_TERMS[variant, _bin(smallest(size))]
            value = _from_endpoint(strip, row, rho, size, terms, variant == _TANGENT)
            if mixed:
                value = where(hard, value, hermite_series(strip, row, rho, series_terms))
        sums = fma(cosines * strip.weights[row], value, sums)
    return sums


@inlined
def bivariate_distribution(strip: Strip, row: int, rho: Vector) -> Vector:
    """dJ/drho, from a plain table of more than `TANGENT_TERMS` terms."""
    size, value = absolute(rho), filled(rho, 0.0)
    hard = size > _SERIES_REACH
    if anywhere(size < _SERIES_REACH + 1e-9):
        terms = _SERIES_TERMS[_TANGENT, _bin(largest(where(hard, 0.0, size)))]
        for n in range(terms, 0, -1):
            index = np.uint64(COEFFICIENTS + n)
            own = strip.row_table[row, index] * n
            value = fma(value, rho, load(strip.column_table, index, strip.column) * own)
    if anywhere(hard):
        size = where(hard, size, 1.0)
        terms, difference = _ENDPOINT_TERMS[_TANGENT, _bin(smallest(size))], filled(rho, 0.0)
        for tangent in range(2):
            difference = _from_endpoint(strip, row, rho, size, terms, tangent == 1) - difference
        value = where(hard, difference / rho, value)
    return value


@inlined
def _bin(size: float) -> np.uint32:
    return np.uint32(size * _BINS)


@inlined
def _from_endpoint(
    strip: Strip, row: int, rho: Vector, size: Vector, terms: int, tangent: bool
) -> Vector:
    """J as the line that touches it at the nearer of rho = +-1, plus the remainder."""
    a, b = strip.row_table[row, SHIFT], load(strip.column_table, SHIFT, strip.column)
    pdf_a, pdf_b = strip.row_table[row, DENSITY], load(strip.column_table, DENSITY, strip.column)
    cdf_a = strip.row_table[row, DISTRIBUTION]
    cdf_b = load(strip.column_table, DISTRIBUTION, strip.column)

    product = fma(b, a, rho + rho if tangent else rho)
    at_one = fma(product, minimum(cdf_b, cdf_a), where(b > a, b * pdf_a, pdf_b * a))
    at_minus_one = fma(product, cdf_b + cdf_a - 1.0, fma(b, pdf_a, pdf_b * a))
    positive = rho > 0.0
    line = where(positive, at_one, where(b > -a, at_minus_one, 0.0))
    near, far = where(positive, b - a, b + a), where(positive, b + a, b - a)
    return line + _endpoint_remainder(near, far, size, terms, tangent, strip.spare)


@inlined
def _endpoint_remainder(
    near: Vector, far: Vector, size: Vector, terms: int, tangent: bool, moments: RealArray
) -> Vector:
    """The integral from r = `size` to 1 of (t - r) J''(t), where J'' is the bivariate density.

    Put u = (1 - r) / (1 + r), x = near^2 / 8u, q = far^2 / 8 and (1 - t) / (1 + t) = u v:

        u^(3/2) e^(-q - u x) / (pi (1 + u)) * integral over 0 < v < 1 of (1 - v) s(v) g(v),

    where s = v^(-1/2) e^(-x/v) is singular, and g = e^(-q u v) / (1 + u v)^2 is smooth. So expand
    g in powers of v, and take the moments of s from their recurrence. That amplifies rounding by
    no more than the e^(-x - q) in front damps it.

    The tangent kernel has t - 2r for t - r, and so (3u - 1 - v u (3 - u)) / 2u for 1 - v.
    """
    # The floor moves the result by its power 3/2, and keeps the powers of u clear of denormals.
    gap = maximum(1.0 - size, PARALLEL_GAP if tangent else by_precision(size, 1e-11, 1e-5))
    total = 2.0 - gap
    inverse = 1.0 / sqrt(gap * total)
    root_u = gap * inverse
    u = root_u * root_u
    # Beyond these caps the remainder is below e^-49.
    z = minimum(absolute(near) * total * inverse * math.sqrt(1 / 8), 7.0)
    q = minimum(far * far * (1 / 8), 49.0)
    x = z * z

    # Three short loops, because the state of one would not fit in the registers of AVX2.
    minus_x = 0.0 - x
    moment = polynomial((3.0 - z) / (3.0 + z), by_precision(size, MOMENT_64, MOMENT_32))
    for k in range(terms):
        following = fma(minus_x * _RECIPROCALS[k, 1], moment, _RECIPROCALS[k, 1])
        if tangent:
            store(moments, k, 0, fma(u, 3.0, -1.0) * moment - u * (3.0 - u) * following)
        else:
            store(moments, k, 0, moment - following)  # That of (1 - v) v^k s(v).
        moment = following

    # Going down, each division by (1 + u v) is one running sum, and e^(-q u v) is Horner's rule.
    minus_u = 0.0 - u
    once = twice = integral = filled(size, 0.0)
    for k in range(terms - 1, -1, -1):
        once = fma(minus_u, once, load(moments, k, 0))
        twice = fma(minus_u, twice, once)
        store(moments, k, 0, twice)
    rate = q * minus_u
    for k in range(terms - 1, -1, -1):
        integral = fma(rate * _RECIPROCALS[np.uint64(k), 0], integral, load(moments, k, 0))
    damping = exp2((fma(u, x, x) + q) * -math.log2(math.e))
    front = where(gap > PARALLEL_GAP, total * 0.5, 0.0) if tangent else gap
    return integral * damping * (front * root_u * (1 / (2 * math.pi)))
