"""The paper's two complexities under the biased kernel: (18), and (75) for Hermite targets."""

import math
from collections import defaultdict
from decimal import Decimal

from rfkernels._targets import sums
from rfkernels._targets.factors import Correlation, Monomial, TaylorTensors, degrees_of
from rfkernels._targets.terms import HermiteTerm, SeriesTerm
from rfkernels._targets.wide import ZERO, expanded_square, from_log, total, unit_dot

_HIGHEST_DEGREES = (2, 3)  # Of G in (16), in the query and in the key.


def hermite_shares(terms: list[HermiteTerm]) -> dict[int, Decimal]:
    """l! 4^l ‖D_l‖² for each degree l."""
    products: dict[int, list[Decimal]] = defaultdict(list)
    for x in terms:
        for y in (y for y in terms if y.degree == x.degree):
            overlap = unit_dot(x.entries, y.entries)
            products[x.degree].append(x.coefficient * y.coefficient * overlap)
    return {k: math.factorial(k) * 4**k * expanded_square(products[k]) for k in products}


class CorrelationForm:
    """A target read as F(⟨x_0, x_i⟩) G(x_0, x_i), the paper's (16)."""

    def __init__(self, terms: list[SeriesTerm], d: int) -> None:
        tensors = TaylorTensors(d)
        reading = _by_power(terms, split=True)
        if not _is_one_product(reading, tensors):
            reading = _by_power(terms, split=False)  # All of it may be G, with F = 1.
            if not _is_one_product(reading, tensors):
                raise ValueError(
                    "The complexity under the biased kernel assumes a target of the form "
                    "F(<x_0, x_i>) G(x_0, x_i), with G of degree at most 2 in the query and 3 in "
                    "the key, or else a Hermite target. rkhs_norm_lower_bound(f, kernel, X) works "
                    "for any target."
                )
        self._sizes = {k: tensors.squared_norm(G).sqrt() for k, G in reading.items()}  # |a_k| ‖A‖
        self._known = min((term.series.known for term in terms if term.series.known), default=0)

    def shares(self, order: int) -> dict[int, Decimal]:
        """Split B(f, order) in proportion to the terms of its sum."""
        roots = {
            k: size
            * from_log((k + 3) / 2 * math.log(2 * order + k) + (order + k / 2) * math.log(8))
            for k, size in self._sizes.items()
        }
        if series := [roots.get(k, ZERO) for k in range(self._known)]:
            sums.require_convergence(series, "the complexity")
        root = total(roots.values())
        return {k: share * root for k, share in roots.items()}


def _by_power(terms: list[SeriesTerm], *, split: bool) -> dict[int, list[Monomial]]:
    """What each power of the plain correlation multiplies. Unless `split`, it all goes to 0."""
    reading: dict[int, list[Monomial]] = defaultdict(list)
    for term in terms:
        if split and isinstance(term.argument, Correlation) and term.argument.matrix is None:
            for k, a in term.series.coefficients.items():
                reading[k].append(Monomial(a, term.cofactor))
        else:
            reading[0] += term.monomials()
    return reading


def _is_one_product(reading: dict[int, list[Monomial]], tensors: TaylorTensors) -> bool:
    """Whether every power multiplies a multiple of one G, of low enough degrees."""
    degrees = {degrees_of(product) for G in reading.values() for _, product in G}
    if any(r > _HIGHEST_DEGREES[0] or s > _HIGHEST_DEGREES[1] for r, s in degrees):
        return False
    norms = {k: norm for k, G in reading.items() if (norm := tensors.squared_norm(G))}
    first = min(norms, default=0)
    return all(
        total(tensors.inner(reading[first], reading[k])) ** 2
        >= norms[first] * norm * Decimal(1 - 1e-12)
        for k, norm in norms.items()
    )
