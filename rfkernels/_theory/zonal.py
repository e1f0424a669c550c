"""Energies in closed form, for sums of terms g(⟨x_0, x_i⟩) H(x), with x the query or the key.

Let x be the key. The part of g of degree a and the part of H of degree m meet only in components
(a, b) where a, b and m are the sides of a triangle, with mean square
n_a n_b E[P_a P_b P_m] · E[g P_a]² · E[H_m²], where n counts harmonics. For the query, exchange
a and b. Two terms, on either side, interact through the inner product of their parts H_m.
"""

import functools
import math
from collections import defaultdict
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._targets.factors import Correlation, Degrees, Factor, Projection, Tensor
from rfkernels._targets.series import Series
from rfkernels._targets.terms import AnalyticTerm, ProductTerm
from rfkernels._targets.wide import ONE, ZERO, dot, expanded_square, from_log, total, unit_dot
from rfkernels._theory import quadrature, sphere
from rfkernels._theory.polynomials import Polynomials
from rfkernels._theory.sphere import Harmonic

_ONE = Series({0: ONE})
_ROUGH = Context(prec=6, Emin=MIN_EMIN, Emax=MAX_EMAX, traps=[])  # Enough for an error.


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
        if not isinstance(factor, Correlation) or factor.matrix is not None:
            return None
        g = g.shifted(power)
    return Separated(g)


def zonal_energies(
    terms: list[Separated], d: int, max_degree: int
) -> tuple[dict[Degrees, Decimal], dict[Degrees, Decimal]]:
    """The mean square of each component, and its error. Infinite series stop at `max_degree`."""
    polynomials = Polynomials(d)
    one_token = [_OneToken(term, polynomials, d, max_degree) for term in terms]
    meetings: dict[tuple[int, int, int], list[tuple[int, Harmonic]]] = defaultdict(list)
    for index, term in enumerate(terms):
        for k, g in _harmonics(term.g, d, max_degree).items():
            for m, h in one_token[index].amplitudes.items():
                error = abs(g.value) * h.error + g.error * (abs(h.value) + h.error)
                for other in range(abs(k - m), k + m + 1, 2):
                    a, b = (other, k) if term.on_query else (k, other)
                    meetings[a, b, m].append((index, Harmonic(g.value * h.value, error)))

    @functools.cache
    def cosine(i: int, j: int, m: int) -> Decimal:
        return one_token[i].cosine(one_token[j], m)

    count = functools.cache(lambda a: Decimal(sphere.harmonic_count(a, d)))
    energies: dict[Degrees, Decimal] = defaultdict(Decimal)
    errors: dict[Degrees, Decimal] = defaultdict(Decimal)
    for (a, b, m), parts in meetings.items():
        weight = from_log(sphere.log_triple_product(a, b, m, d)) * count(a) * count(b)
        square = expanded_square(
            [x.value * y.value * cosine(i, j, m) for i, x in parts for j, y in parts]
        )
        slack = total(x.error for _, x in parts)
        energies[a, b] += weight * square
        errors[a, b] += weight * slack * (2 * _ROUGH.sqrt(square) + slack)
    return energies, errors


def _harmonics(series: Series, d: int, max_degree: int) -> dict[int, Harmonic]:
    return quadrature.harmonics(series, d, max_degree if series.infinite else series.degree)


class _OneToken:
    """The parts H_m of a function of one token: a signed size times a function of norm 1."""

    def __init__(self, term: Separated, polynomials: Polynomials, d: int, max_degree: int) -> None:
        self._factor, self._polynomials, self._d = term.factor, polynomials, d
        self._blocks: dict[int, FloatArray] = {}
        self.amplitudes: dict[int, Harmonic] = {}
        self._cosines: dict[Projection, list[Decimal]] = {}
        if isinstance(term.factor, Tensor):
            self._split_tensor(term.factor)
            return
        for m, (value, error) in _harmonics(term.h, d, max_degree).items():
            root = Decimal(sphere.harmonic_count(m, d)).sqrt()
            self.amplitudes[m] = Harmonic(value * root, error * root)

    def cosine(self, other: "_OneToken", m: int) -> Decimal:
        """The inner product of two of the functions of norm 1."""
        if m == 0 or self is other:
            return ONE
        first, second = self._factor, other._factor
        if isinstance(first, Projection) and isinstance(second, Projection):
            if second not in self._cosines:
                t, top = dot(first.exact, second.exact), max(self.amplitudes)
                self._cosines[second] = sphere.gegenbauers(top, t, self._d)
            return self._cosines[second][m]
        return unit_dot(self._unit_block(m), other._unit_block(m))

    def _split_tensor(self, tensor: Tensor) -> None:
        self._polynomials.require_room({tensor.degrees})
        block = self._polynomials.block(((tensor, 1),)).reshape(-1, 1)
        for m, part in self._polynomials.harmonic_parts({max(tensor.degrees): block}):
            if size := self._polynomials.root_mean_square(part, (m, 0)):
                sign = int(math.copysign(1, part[0, 0])) if m == 0 else 1
                self.amplitudes[m] = Harmonic(sign * size)
                self._blocks[m] = part / np.linalg.norm(part)

    def _unit_block(self, m: int) -> FloatArray:
        # A projection is written out only to meet a given tensor, which is at least as large.
        if m not in self._blocks and self._factor is not None:
            block = self._polynomials.block(((self._factor, m),)).reshape(-1, 1)
            _, part = next(self._polynomials.harmonic_parts({m: block}))
            self._blocks[m] = part / np.linalg.norm(part)
        return self._blocks[m]
