"""Harmonic expansions of targets that are symmetric about one axis β.

Such a target is a function of three unit vectors: the query, the key and β. It has one
coefficient for each triple (a, b, j) of their degrees that are the sides of a triangle with an
even sum, in an orthonormal basis. A function of one inner product has those in which the third
degree is 0, and multiplying by an inner product moves the other two degrees by one each.
"""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._runtime.memory import require_memory
from rfkernels._targets.factors import Projection, is_dot_product
from rfkernels._targets.series import Series
from rfkernels._targets.sums import ONE
from rfkernels._targets.terms import AnalyticTerm, series_factors
from rfkernels._theory.gegenbauer import gegenbauer_coefficients, harmonic_count, log_triple_product

_QUERY, _KEY, _BETA = range(3)
_Expansion = tuple[int, FloatArray]  # An `Axial`'s absent vector, and orthonormal coefficients.


class Axial(NamedTuple):
    """A function of the inner product of two of the vectors."""

    absent: int  # The third one.
    series: Series
    sign: int = 1  # It is -1 for a function of -β.


def axial_form(terms: Sequence[AnalyticTerm]) -> list[list[Axial]] | None:
    """The factors of each term, or None if there is a second direction, a matrix or a tensor."""
    beta, form = None, []
    for term in terms:
        factors = []
        for series, argument in series_factors(term):
            is_constant = not (series.degree or series.infinite)
            if is_constant or is_dot_product(argument):
                factors.append(Axial(_BETA, series))
                continue
            if not isinstance(argument, Projection):
                return None
            beta = argument.direction if beta is None else beta
            sign = 1 if argument.direction @ beta > 0 else -1
            if np.linalg.norm(argument.direction - sign * beta) > 1e-14:
                return None
            factors.append(Axial(_KEY if argument.side == "query" else _QUERY, series, sign))
        form.append(factors)
    return form


def expand(form: list[list[Axial]], d: int, top: int, *, perturbed: bool = False) -> FloatArray:
    """The coefficients at [a, b, j], up to the degree `top` or less if they end sooner.

    If `perturbed`, each factor's Gegenbauer coefficients are moved by their errors.
    """
    terms = [_expand_term(factors, d, top, perturbed) for factors in form]
    coefficients = np.zeros(np.max([(1, 1, 1), *(term.shape for term in terms)], axis=0))
    for term in terms:
        coefficients[tuple(map(slice, term.shape))] += term
    if not np.isfinite(coefficients).all():
        raise OverflowError("The target's harmonics are too large for floats. Scale it down.")
    return coefficients


def polynomial_degree(form: list[list[Axial]]) -> int:
    """A bound on each of a, b and j, if the infinite series were constants."""
    degrees = (sum(x.series.degree * (not x.series.infinite) for x in term) for term in form)
    return max(degrees, default=0)


def is_triangle(a: IntArray, b: IntArray, j: IntArray | int) -> BoolArray:
    return np.asarray((abs(a - b) <= j) & (j <= a + b) & ((a + b + j) % 2 == 0))


def couplings(a: IntArray, b: IntArray, j: IntArray | int, d: int) -> tuple[FloatArray, FloatArray]:
    """The matrix entries of multiplication by the inner product of the first two vectors.

    They take (a, b, j) to (a + 1, b ± 1, j), and are 6j symbols of the rotation group. The matrix
    is symmetric, and has no other entries.
    """
    h, s = max(d / 2 - 1, 1e-30), (a + b + j) // 2  # At d = 2 the formulas hold as limits.
    inside = is_triangle(a, b, j)
    shared = 4 * (a + h) * (a + 1 + h) * (b + h)
    with np.errstate(all="ignore"):
        up = (s + 2 * h) * (s + 1 + h) * (s - j + h) * (s - j + 1) / (shared * (b + 1 + h))
        down = (s - a) * (s - a - 1 + h) * (s - b + 1) * (s - b + h) / (shared * (b - 1 + h))
    return np.sqrt(np.where(inside, up, 0)), np.sqrt(np.where(inside & (s > a), down, 0))


def _expand_term(factors: list[Axial], d: int, top: int, perturbed: bool) -> FloatArray:
    expansions = [(x.absent, _orthonormal(x, d, top, perturbed)) for x in factors]
    expansions.sort(key=lambda each: -len(each[1]))
    shape = [
        min(sum(len(series) - 1 for absent, series in expansions if absent != axis), top) + 1
        for axis in range(3)
    ]
    require_memory(100 * math.prod(shape), "Expanding this product", "Lower its degrees.")
    # The two longest factors of different inner products multiply in closed form.
    first = expansions.pop(0)
    place = next((i for i, each in enumerate(expansions) if each[0] != first[0]), None)
    second = ((first[0] + 1) % 3, np.ones(1)) if place is None else expansions.pop(place)
    coefficients = _pair(first, second, shape, d)
    for absent, series in expansions:
        turned = _multiply(np.moveaxis(coefficients, absent, 2), series, d)
        coefficients = np.moveaxis(turned, 2, absent)
    return coefficients


def _orthonormal(factor: Axial, d: int, top: int, perturbed: bool) -> FloatArray:
    found = gegenbauer_coefficients(factor.series, d, top)
    series = np.zeros(max(found, default=0) + 1)
    for k, (value, error) in found.items():
        root = Decimal(harmonic_count(k, d)).sqrt()
        series[k] = (value + perturbed * error * ONE.copy_sign(value)) * root * factor.sign**k
    return series


def _pair(first: _Expansion, second: _Expansion, shape: list[int], d: int) -> FloatArray:
    """The product of functions of two different inner products, which share one vector."""
    (absent_f, f), (absent_g, g) = first, second
    shared = 3 - absent_f - absent_g
    a, b, j = np.indices(shape, sparse=True)
    degrees = np.array(np.nonzero(is_triangle(a, b, j)))
    # Each passes its degree to the vector that the other one lacks.
    degrees = degrees[:, (degrees[absent_g] < len(f)) & (degrees[absent_f] < len(g))]
    log_counts = np.array([math.log(harmonic_count(k, d)) for k in range(shape[shared])])
    logs = log_triple_product(degrees[0], degrees[1], degrees[2], d) + log_counts[degrees[shared]]
    coefficients = np.zeros(shape)
    coefficients[tuple(degrees)] = f[degrees[absent_g]] * g[degrees[absent_f]] * np.exp(logs / 2)
    return coefficients


def _multiply(coefficients: FloatArray, series: FloatArray, d: int) -> FloatArray:
    """Multiply by a function of the first two vectors, with the three-term recurrence."""
    a, b, j = np.ix_(*map(range, coefficients.shape))
    up, down = couplings(a, b, j, d)
    up, down = up[:-1, :-1], down[:-1, 1:]
    steps = couplings(np.arange(len(series)), np.arange(len(series)), 0, d)[0]
    before, now, result = np.zeros_like(coefficients), coefficients, series[0] * coefficients
    for k in range(1, len(series)):
        after = -steps[k - 2] * before
        after[1:, 1:] += up * now[:-1, :-1]
        after[:-1, :-1] += up * now[1:, 1:]
        after[1:, :-1] += down * now[:-1, 1:]
        after[:-1, 1:] += down * now[1:, :-1]
        before, now = now, after / steps[k - 1]
        result += series[k] * now
    return np.asarray(result)
