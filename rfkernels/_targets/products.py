"""Multiply terms, keeping to the forms that have exact norms wherever that can be done."""

import itertools
from collections.abc import Sequence

import numpy as np

from rfkernels._targets.factors import (
    Correlation,
    Factor,
    Product,
    Projection,
    Tensor,
    degrees_of,
    dense,
)
from rfkernels._targets.function import combined, lacks_series
from rfkernels._targets.series import Series
from rfkernels._targets.terms import (
    AnalyticTerm,
    ProductTerm,
    SeriesTerm,
    Term,
    factors_of,
    leaves_of,
)


def multiply(first: Term, second: Term, d: int | None) -> list[Term]:
    if (joint := _as_one_function(np.multiply, first, second)) is not None:
        return [joint]
    # A series of the correlation can take any polynomial as its cofactor.
    host, guest = sorted((first, second), key=lambda term: (_is_polynomial(term), _rank(term)))
    if not (isinstance(guest, SeriesTerm) and _is_polynomial(guest)):
        return [ProductTerm(factors_of(host) + factors_of(guest))]
    monomials = list(guest.monomials())
    if not any(product for _, product in monomials):
        return [host.scaled(a) for a, _ in monomials]
    if isinstance(host, SeriesTerm) and isinstance(host.argument, Correlation):
        hosts = [host]
    elif isinstance(host, SeriesTerm) and _is_polynomial(host):
        hosts = [SeriesTerm(Series({0: a}), Correlation(None), own) for a, own in host.monomials()]
    else:
        return [ProductTerm((*factors_of(host), guest))]
    terms: list[Term] = []
    for each, (a, product) in itertools.product(hosts, monomials):
        factors = each.cofactor + product if host is first else product + each.cofactor
        terms.append(SeriesTerm(each.series.scaled(a), each.argument, _joined(factors, d or 1)))
    return terms


def gathered(terms: Sequence[AnalyticTerm]) -> list[AnalyticTerm]:
    """Add up functions of one argument, whose high harmonics are otherwise not known to cancel."""
    kept: list[AnalyticTerm] = []
    for term in terms:
        for place, other in enumerate(kept):
            is_pair = all(lacks_series(leaves_of(each)[0][0]) for each in (term, other))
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
    return all(isinstance(each, Correlation) and each.matrix is None for each in (first, second))


def _is_polynomial(term: Term) -> bool:
    return isinstance(term, SeriesTerm) and not term.series.infinite


def _rank(term: Term) -> int:
    if not isinstance(term, SeriesTerm):
        return 0
    is_constant = not (term.series.degree or term.cofactor)
    return 2 if is_constant else 0 if isinstance(term.argument, Correlation) else 1


def _joined(product: Product, d: int) -> Product:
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
