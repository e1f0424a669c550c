"""The terms of a target, each a function of one query and one key, and their products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TypeGuard

import numpy as np
from scipy import special

from rfkernels._base.checks import FloatArray
from rfkernels._targets.factors import (
    Correlation,
    Factor,
    Monomial,
    Product,
    Projection,
    Tensor,
    contract,
    degrees_of,
    dense,
    is_dot_product,
)
from rfkernels._targets.function import combined, lacks_series
from rfkernels._targets.series import Series
from rfkernels._targets.sums import ONE


@dataclass(frozen=True, eq=False)
class SeriesTerm:
    """``series(argument) * cofactor``. Only a correlation has a cofactor."""

    series: Series
    argument: Factor
    cofactor: Product = ()

    def __call__(self, queries: FloatArray, keys: FloatArray) -> FloatArray:
        z = self.argument(queries, keys)
        if not np.isfinite(z).all():
            return z  # The target reports the overflow, naming the sequence.
        values = self.series(z)
        for factor, power in self.cofactor:
            values = values * factor(queries, keys) ** power
        return values

    @property
    def size(self) -> Decimal:
        return self.series.size

    def __str__(self) -> str:
        return f"{self.series}{' G' * bool(self.cofactor)} at z = {self.argument}"

    def scaled(self, factor: Decimal) -> SeriesTerm:
        return replace(self, series=self.series.scaled(factor))

    def product(self, k: int) -> Product:
        """The factors of the monomial of degree k in the argument."""
        return ((self.argument, k), *self.cofactor) if k else self.cofactor

    def monomials(self) -> Iterator[Monomial]:
        return (Monomial(a, self.product(k)) for k, a in self.series.coefficients.items())


@dataclass(frozen=True, eq=False)
class HermiteTerm:
    """``coefficient * ⟨u_degree, entries⟩``, with u as in the paper's (71)."""

    coefficient: Decimal
    degree: int
    entries: FloatArray

    def __call__(self, queries: FloatArray, keys: FloatArray) -> FloatArray:
        h = np.einsum("ij,ij->i", queries, keys)
        density = np.exp(-h * h / 2) / math.sqrt(2 * math.pi)
        if self.degree == 0:
            weight = h * special.ndtr(h) + density
        elif self.degree == 1:
            weight = special.ndtr(h)
        else:
            weight = density * special.eval_hermitenorm(self.degree - 2, h)
        query, key = (np.column_stack([x, np.ones(len(x))]) for x in (queries, keys))
        projection = contract(self.entries, [query, key] * self.degree + [key])
        return np.asarray(float(self.coefficient) * weight * projection)

    @property
    def size(self) -> Decimal:
        return abs(self.coefficient)

    def __str__(self) -> str:
        return f"{float(self.coefficient):.3g} <u_{self.degree}, D>"

    def scaled(self, factor: Decimal) -> HermiteTerm:
        return replace(self, coefficient=self.coefficient * factor)


@dataclass(frozen=True, eq=False)
class ProductTerm:
    """A product that is no `SeriesTerm`, such as that of two infinite series."""

    factors: tuple[Term, ...]

    def __call__(self, queries: FloatArray, keys: FloatArray) -> FloatArray:
        return np.asarray(np.prod([factor(queries, keys) for factor in self.factors], axis=0))

    @property
    def size(self) -> Decimal:
        return math.prod((factor.size for factor in self.factors), start=ONE)

    def __str__(self) -> str:
        return " times ".join(f"[{factor}]" for factor in self.factors)

    def scaled(self, factor: Decimal) -> ProductTerm:
        return ProductTerm((self.factors[0].scaled(factor), *self.factors[1:]))


Term = SeriesTerm | HermiteTerm | ProductTerm
AnalyticTerm = SeriesTerm | ProductTerm  # With no Hermite factor either.


def constant_term(value: Decimal) -> SeriesTerm:
    return SeriesTerm(Series({0: ONE}).scaled(value), Correlation(None))


def series_factors(term: Term) -> list[tuple[Series, Factor]]:
    """The term as a product of series, each with its argument. Hermite factors are left out."""
    if isinstance(term, ProductTerm):
        return [leaf for factor in term.factors for leaf in series_factors(factor)]
    if isinstance(term, HermiteTerm):
        return []
    powers = [(Series({power: ONE}), factor) for factor, power in term.cofactor]
    return [(term.series, term.argument), *powers]


def factors_of(term: Term) -> tuple[Term, ...]:
    return term.factors if isinstance(term, ProductTerm) else (term,)


def has_infinite_series(*terms: Term) -> bool:
    return any(series.infinite for term in terms for series, _ in series_factors(term))


def multiply(first: Term, second: Term, d: int | None) -> list[Term]:
    """The terms of the product. They are `SeriesTerm`s where possible, which have exact norms."""
    if (joint := _as_one_function(np.multiply, first, second)) is not None:
        return [joint]
    # A series of the correlation can take any polynomial as its cofactor.
    base, multiplier = sorted((first, second), key=_rank)
    if not is_polynomial(multiplier):
        return [ProductTerm(factors_of(base) + factors_of(multiplier))]
    monomials = list(multiplier.monomials())
    if not any(product for _, product in monomials):
        return [base.scaled(a) for a, _ in monomials]
    if isinstance(base, SeriesTerm) and isinstance(base.argument, Correlation):
        bases = [base]
    elif is_polynomial(base):
        bases = [SeriesTerm(Series({0: a}), Correlation(None), own) for a, own in base.monomials()]
    else:
        return [ProductTerm((*factors_of(base), multiplier))]
    terms: list[Term] = []
    for each, (a, product) in itertools.product(bases, monomials):
        factors = each.cofactor + product if base is first else product + each.cofactor
        terms.append(SeriesTerm(each.series.scaled(a), each.argument, _canonical(factors, d or 1)))
    return terms


def merge_functions(terms: Sequence[AnalyticTerm]) -> list[AnalyticTerm]:
    """Add up functions of one argument, whose high harmonics are otherwise not known to cancel."""
    kept: list[AnalyticTerm] = []
    for term in terms:
        for place, other in enumerate(kept):
            is_pair = all(lacks_series(series_factors(each)[0][0]) for each in (term, other))
            if is_pair and (joint := _as_one_function(np.add, other, term)) is not None:
                kept[place] = joint
                break
        else:
            kept.append(term)
    return kept


def _as_one_function(operation: np.ufunc, first: Term, second: Term) -> SeriesTerm | None:
    if not (isinstance(first, SeriesTerm) and isinstance(second, SeriesTerm)):
        return None
    is_plain = _is_same(first.argument, second.argument) and not first.cofactor + second.cofactor
    if is_plain and (lacks_series(first.series) or lacks_series(second.series)):
        return SeriesTerm(combined(operation, first.series, second.series), first.argument)
    return None


def _is_same(first: Factor, second: Factor) -> bool:
    if isinstance(first, Projection) and isinstance(second, Projection):
        return first.side == second.side and np.array_equal(first.direction, second.direction)
    return is_dot_product(first) and is_dot_product(second)


def is_polynomial(term: Term) -> TypeGuard[SeriesTerm]:
    return isinstance(term, SeriesTerm) and not term.series.infinite


def _rank(term: Term) -> tuple[bool, int]:
    """Of two terms, the one that ranks higher is multiplied into the other."""
    if not isinstance(term, SeriesTerm):
        return False, 0
    is_constant = not (term.series.degree or term.cofactor)
    kind = 2 if is_constant else 0 if isinstance(term.argument, Correlation) else 1
    return not term.series.infinite, kind


def _canonical(product: Product, d: int) -> Product:
    """Put factors in the order that `Product` demands."""
    correlations = tuple(item for item in product if isinstance(item[0], Correlation))
    others = tuple(item for item in product if not isinstance(item[0], Correlation))
    if len(others) > 1 and any(isinstance(factor, Tensor) for factor, _ in others):
        degrees = degrees_of(others)
        return (*correlations, (Tensor(dense(others, d).reshape((d,) * sum(degrees)), degrees), 1))
    joined: list[tuple[Factor, int]] = []
    for factor, power in sorted(others, key=lambda item: item[0].degrees[1]):
        if joined and _is_same(joined[-1][0], factor):
            power += joined.pop()[1]
        joined.append((factor, power))
    return (*correlations, *joined)
