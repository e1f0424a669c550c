"""Energies in closed form, for sums of terms g(⟨x_0, x_i⟩) H(x), with x the query or the key.

Let x be the key. The part of g of degree a and the part of H of degree m combine only in components
(a, b) where a, b and m are the sides of a triangle, with mean square
n_a n_b E[P_a P_b P_m] · E[g P_a]² · E[H_m²], where n counts harmonics. For the query, exchange
a and b. Two terms, on either side, interact through the inner product of their parts H_m.
"""

import functools
import math
from collections import defaultdict
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from typing import NamedTuple

from rfkernels._base.checks import FloatArray
from rfkernels._targets.factors import Degrees, Factor, Projection, Tensor, is_dot_product
from rfkernels._targets.series import Series
from rfkernels._targets.sums import ONE, ZERO, dot, expanded_square, from_log, total, unit_dot
from rfkernels._targets.terms import AnalyticTerm, ProductTerm
from rfkernels._theory.gegenbauer import (
    Estimate,
    gegenbauer_coefficients,
    gegenbauer_values,
    harmonic_count,
    log_triple_product,
)
from rfkernels._theory.polynomials import Polynomials

_ONE = Series({0: ONE})
_SIX_DIGITS = Context(prec=6, Emin=MIN_EMIN, Emax=MAX_EMAX, traps=[])  # For error bounds.


class Separated(NamedTuple):
    """``g(⟨x_0, x_i⟩) * h(factor)``, with at most one of g and h an infinite series."""

    g: Series
    h: Series = _ONE
    factor: Factor | None = None

    @property
    def on_query(self) -> bool:
        return self.factor is not None and self.factor.degrees[0] > 0


def separate(term: AnalyticTerm) -> Separated | None:
    """Put a term in the form that has closed-form energies, if it has that form."""
    if isinstance(term, ProductTerm):
        return None
    if isinstance(term.argument, Projection):
        return Separated(_ONE, term.series, term.argument)
    if isinstance(term.argument, Tensor):
        one_sided = min(term.argument.degrees) == 0
        g = Series({0: term.series.coefficients.get(1, ZERO)})
        return Separated(g, Series({1: ONE}), term.argument) if one_sided else None
    if term.argument.matrix is not None:
        return None
    g = term.series
    for place, (factor, power) in enumerate(term.cofactor, start=1):
        if min(factor.degrees) == 0 and place == len(term.cofactor):
            return Separated(g, Series({power: ONE}), factor)
        if not is_dot_product(factor):
            return None
        g = g.shifted(power)
    return Separated(g)


def zonal_energies(
    terms: list[Separated], d: int, max_degree: int
) -> tuple[dict[Degrees, Decimal], dict[Degrees, Decimal]]:
    """The mean square of each component, and its error. Infinite series stop at `max_degree`."""
    polynomials = Polynomials(d)
    components = [_Components(term, polynomials, d, max_degree) for term in terms]
    contributions: dict[tuple[int, int, int], list[tuple[int, Estimate]]] = defaultdict(list)
    for index, term in enumerate(terms):
        for k, g in _coefficients(term.g, d, max_degree).items():
            for m, h in components[index].amplitudes.items():
                error = abs(g.value) * h.error + g.error * (abs(h.value) + h.error)
                for other in range(abs(k - m), k + m + 1, 2):
                    a, b = (other, k) if term.on_query else (k, other)
                    contributions[a, b, m].append((index, Estimate(g.value * h.value, error)))

    @functools.cache
    def cosine(i: int, j: int, m: int) -> Decimal:
        return components[i].cosine(components[j], m)

    count = functools.cache(lambda a: Decimal(harmonic_count(a, d)))
    energies: dict[Degrees, Decimal] = defaultdict(Decimal)
    errors: dict[Degrees, Decimal] = defaultdict(Decimal)
    for (a, b, m), parts in contributions.items():
        weight = from_log(log_triple_product(a, b, m, d)) * count(a) * count(b)
        square = expanded_square(
            [x.value * y.value * cosine(i, j, m) for i, x in parts for j, y in parts]
        )
        error = total(x.error for _, x in parts)
        energies[a, b] += weight * square
        errors[a, b] += weight * error * (2 * _SIX_DIGITS.sqrt(square) + error)
    return energies, errors


def _coefficients(series: Series, d: int, max_degree: int) -> dict[int, Estimate]:
    return gegenbauer_coefficients(series, d, max_degree if series.infinite else series.degree)


class _Components:
    """The harmonic components H_m of a function of one token: amplitudes times unit functions."""

    def __init__(self, term: Separated, polynomials: Polynomials, d: int, max_degree: int) -> None:
        self._factor, self._polynomials, self._d = term.factor, polynomials, d
        self._blocks: dict[int, FloatArray] = {}
        self.amplitudes: dict[int, Estimate] = {}
        self._cosines: dict[Projection, list[Decimal]] = {}
        if isinstance(tensor := term.factor, Tensor):
            polynomials.require_room({tensor.degrees})
            for m, part in polynomials.power_parts(tensor, 1):
                if size := polynomials.root_mean_square(part, (m, 0)):
                    sign = int(math.copysign(1, part[0, 0])) if m == 0 else 1
                    self.amplitudes[m], self._blocks[m] = Estimate(sign * size), part
        else:
            for m, (value, error) in _coefficients(term.h, d, max_degree).items():
                root = Decimal(harmonic_count(m, d)).sqrt()
                self.amplitudes[m] = Estimate(value * root, error * root)

    def cosine(self, other: "_Components", m: int) -> Decimal:
        """The inner product of the two unit functions of degree m."""
        if m == 0 or self is other:
            return ONE
        first, second = self._factor, other._factor
        if isinstance(first, Projection) and isinstance(second, Projection):
            if second not in self._cosines:
                t, top = dot(first.exact, second.exact), max(self.amplitudes)
                self._cosines[second] = gegenbauer_values(top, t, self._d)
            return self._cosines[second][m]
        return unit_dot(self._block(m), other._block(m))

    def _block(self, m: int) -> FloatArray:
        # A projection is expanded only for its product with a given tensor, which is no smaller.
        if m not in self._blocks and self._factor is not None:
            self._blocks[m] = next(self._polynomials.power_parts(self._factor, m))[1]
        return self._blocks[m]
