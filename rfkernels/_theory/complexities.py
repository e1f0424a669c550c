"""The paper's complexity B(f) under each of its models."""

import math
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, logsumexp

from rfkernels._base.checks import FloatArray, IntArray, check_integer
from rfkernels._kernels.base import Kernel
from rfkernels._targets import sums
from rfkernels._targets.factors import Degrees, Monomial, TaylorTensors, degrees_of, is_dot_product
from rfkernels._targets.sums import (
    ZERO,
    DivergenceError,
    expanded_square,
    from_log,
    high_precision,
    to_float,
    total,
    unit_dot,
)
from rfkernels._targets.target import Target
from rfkernels._targets.terms import HermiteTerm, SeriesTerm, has_infinite_series
from rfkernels._theory import assumptions
from rfkernels._theory.assumptions import USE_LOWER_BOUND, Family
from rfkernels._theory.energies import EnergySum, checked_shares
from rfkernels._theory.gegenbauer import log_power_coefficient
from rfkernels.exceptions import ParameterError, UnsupportedError

_HIGHEST_DEGREES = (2, 3)  # Of G in (16), in the query and in the key.


@high_precision()
def complexity(
    f: Target,
    kernel: Kernel,
    *,
    n_keys: int | None = None,
    order: int | None = None,
    infimum: bool = False,
) -> float:
    """Compute the paper's complexity B(f) of a target on unit tokens.

    B drops constant factors, so it does not bound the squared `rkhs_norm`, except in (75).

    Parameters
    ----------
    f : Target
    kernel : kernel
        `AttentionKernel` gives the paper's (10), `ExpAttentionKernel` (65) and `MLPKernel` the
        measure of its section B.4.1. `BiasedAttentionKernel` gives (18), or (75) for a Hermite
        target. Each must have its default parameters.
    n_keys : int, optional
        The number of keys. Only `MLPKernel` needs it.
    order : int, optional
        The L of (18), at least 1. No other complexity has one.
    infimum : bool
        Take the least B over all power series that equal `f` on unit tokens, instead of B for `f`
        as it is written. The biased kernel has no such form.

    Returns
    -------
    float
        It is ``inf`` if the sum diverges.

    Raises
    ------
    ValueError
        If an assumption fails, or a series neither converges nor clearly diverges.
    OverflowError
        If B is finite but beyond the range of floats. The message gives its value.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> f = rk.targets.key_power(np.eye(16)[0], 2)
    >>> round(rk.complexity(f, rk.AttentionKernel()), 2)
    362.04
    >>> round(rk.complexity(f, rk.AttentionKernel(), infimum=True), 2)
    319.17
    """
    try:
        shares = _shares(f, kernel, n_keys, order, infimum)
    except DivergenceError:
        return math.inf
    return to_float(total(shares.values()), "The complexity")


@high_precision()
def complexity_by_degree(
    f: Target,
    kernel: Kernel,
    *,
    n_keys: int | None = None,
    order: int | None = None,
    infimum: bool = False,
) -> dict[int, float]:
    """Split `complexity` into the share of each degree.

    The degree is ``max(r, s)``, or ``r + s`` for the MLP; with `infimum`, r and s are harmonic
    degrees. Since (18) is the square of a sum over the degrees of F, it is split in proportion to
    the terms of that sum.

    Parameters
    ----------
    f, kernel, n_keys, order, infimum
        As for `complexity`. A divergent sum has no shares, and raises a ValueError.

    Returns
    -------
    dict from degree to float
        By rising degree, adding up to `complexity`. An infinite series leaves out the shares that
        are too small to change that sum.

    Examples
    --------
    >>> import rfkernels as rk
    >>> f = rk.targets.key_series([1, 0], [3, 1, 0, 0, 0.5])
    >>> shares = rk.complexity_by_degree(f, rk.AttentionKernel())
    >>> {degree: round(share) for degree, share in shares.items()}
    {0: 9, 1: 4, 4: 32768}
    """
    try:
        shares = _shares(f, kernel, n_keys, order, infimum)
    except DivergenceError:
        raise UnsupportedError(
            "The complexity is infinite, so it has no shares. To see how they grow, cut the series "
            "by passing a list of coefficients."
        ) from None
    polynomial = not has_infinite_series(*f._terms)
    floor = 0 if polynomial else total(shares.values()).scaleb(-18)
    return {k: to_float(shares[k], "The complexity") for k in sorted(shares) if shares[k] > floor}


def _shares(
    f: Target, kernel: Kernel, n_keys: int | None, order: int | None, infimum: bool
) -> dict[int, Decimal]:
    d = assumptions.dimension_of(f, minimum=2 if infimum else 1)
    family = assumptions.family_of(kernel, d, "complexity")
    keys = assumptions.check_keys(n_keys, family)
    if family == "biased" and infimum:
        raise UnsupportedError(f"infimum=True assumes a kernel without bias. {USE_LOWER_BOUND}")
    hermite = [term for term in f._terms if isinstance(term, HermiteTerm)]
    is_hermite = family == "biased" and 0 < len(hermite) == len(f._terms)
    if order is not None and (family != "biased" or is_hermite):
        raise ParameterError(
            "order is the L of the paper's (18), for a power series under "
            "BiasedAttentionKernel(1.0). This complexity has none: leave it out.",
            argument="order",
        )
    what = "the root of the complexity"
    if is_hermite:
        return checked_shares(_hermite_shares, hermite, what)
    terms = assumptions.series_terms(f, "This complexity")
    if family == "biased":
        checked = check_integer(order, "Under the biased kernel, order", minimum=1)
        return checked_shares(lambda some: CorrelationForm(some, d).shares(checked), terms, what)
    model = _TaylorComplexity(family, d, keys)
    return model.infimum(terms) if infimum else checked_shares(model.as_written, terms, what)


@dataclass(frozen=True)
class _TaylorComplexity:
    """The complexity Σ C_k ‖f_rs‖² of the attention, exp or MLP model, split by degree k."""

    family: Family
    d: int
    n_keys: int

    def as_written(self, terms: list[SeriesTerm]) -> dict[int, Decimal]:
        tensors = TaylorTensors(self.d)
        # Polynomials do not affect convergence, and would distort the fit of the other terms.
        if infinite := [term for term in terms if term.series.infinite]:
            shares = self._shares(infinite, tensors)
            known = min(
                self._degree(degrees_of(((term.argument, term.series.known or 0),)))
                for term in infinite
            )
            sums.require_convergence([shares.get(k, ZERO) for k in range(known)], "the complexity")
        return self._shares(terms, tensors)

    def infimum(self, terms: list[SeriesTerm]) -> dict[int, Decimal]:
        """The infimum is an RKHS norm, whose kernel is Σ ⟨x_0, x_0'⟩^r ⟨x_i, x_i'⟩^s / C_k."""
        norm = EnergySum("the complexity's infimum", self.d, self._log_weights, can_diverge=True)
        shares: dict[int, Decimal] = defaultdict(Decimal)
        for pair, share in norm.shares([*terms]).items():
            shares[self._degree(pair)] += share
        return shares

    def _degree(self, degrees: Degrees) -> int:
        return sum(degrees) if self.family == "mlp" else max(degrees)

    def _log_constant(self, degree: ArrayLike) -> FloatArray:
        """log C_k."""
        k = np.asarray(degree, dtype=np.float64)
        log_k = np.log(np.maximum(k, 1))
        if self.family == "mlp":
            return np.asarray(3.5 * log_k + 2 * k * math.log(self.n_keys + 2))
        growth = gammaln(k + 1) + 2 * log_k if self.family == "exp" else 4.5 * log_k
        return np.asarray(growth + k * math.log(4))

    def _shares(self, terms: list[SeriesTerm], tensors: TaylorTensors) -> dict[int, Decimal]:
        groups: dict[Degrees, list[Monomial]] = defaultdict(list)
        for term in terms:
            for monomial in term.monomials():
                groups[degrees_of(monomial.product)].append(monomial)
        shares: dict[int, Decimal] = defaultdict(Decimal)
        for degrees, monomials in groups.items():
            k = self._degree(degrees)
            shares[k] += from_log(float(self._log_constant(k))) * tensors.squared_norm(monomials)
        return shares

    def _log_weights(self, a: IntArray, b: IntArray) -> FloatArray:
        return -np.array([self._log_eigenvalue(*pair) for pair in zip(a, b, strict=True)])

    def _log_eigenvalue(self, a: int, b: int) -> float:
        # C_k grows at least as 4^k, so powers far above the degrees add nothing.
        spare = 60 + max(a, b) // 8
        if self.family == "mlp":
            r, s = np.arange(a, a + spare, 2)[:, None], np.arange(b, b + spare, 2)
            harmonics = log_power_coefficient(a, r, self.d) + log_power_coefficient(b, s, self.d)
            return float(logsumexp(harmonics - self._log_constant(r + s)))
        k = np.arange(max(a, b) + spare)
        query, key = log_power_coefficient([[a], [b]], k, self.d)
        # The pairs with max(r, s) = k are those with r = k ≥ s, and those with s = k > r.
        key_up_to = np.logaddexp.accumulate(key)
        query_below = np.concatenate([[-np.inf], np.logaddexp.accumulate(query)[:-1]])
        by_degree = np.logaddexp(query + key_up_to, key + query_below)
        return float(logsumexp(by_degree - self._log_constant(k)))


def _hermite_shares(terms: list[HermiteTerm]) -> dict[int, Decimal]:
    """The terms l! 4^l ‖D_l‖² of the paper's (75), for each degree l."""
    products: dict[int, list[Decimal]] = defaultdict(list)
    for x in terms:
        for y in (y for y in terms if y.degree == x.degree):
            overlap = unit_dot(x.entries, y.entries)
            products[x.degree].append(x.coefficient * y.coefficient * overlap)
    return {k: math.factorial(k) * 4**k * expanded_square(products[k]) for k in products}


class CorrelationForm:
    """A target factored as F(⟨x_0, x_i⟩) G(x_0, x_i), the paper's (16)."""

    def __init__(self, terms: list[SeriesTerm], d: int) -> None:
        tensors = TaylorTensors(d)
        cofactors = _by_power(terms, split=True)
        if not _is_one_product(cofactors, tensors):
            cofactors = _by_power(terms, split=False)  # All of it may be G, with F = 1.
            if not _is_one_product(cofactors, tensors):
                raise UnsupportedError(
                    "The complexity under the biased kernel assumes a target of the form "
                    "F(<x_0, x_i>) G(x_0, x_i), with G of degree at most 2 in the query and 3 in "
                    f"the key, or else a Hermite target. {USE_LOWER_BOUND}"
                )
        self._sizes = {k: tensors.squared_norm(G).sqrt() for k, G in cofactors.items()}  # |a_k| ‖A‖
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
    """The polynomial that multiplies each power of ⟨x_0, x_i⟩. Unless `split`, all is power 0."""
    cofactors: dict[int, list[Monomial]] = defaultdict(list)
    for term in terms:
        if split and is_dot_product(term.argument):
            for k, a in term.series.coefficients.items():
                cofactors[k].append(Monomial(a, term.cofactor))
        else:
            cofactors[0] += term.monomials()
    return cofactors


def _is_one_product(cofactors: dict[int, list[Monomial]], tensors: TaylorTensors) -> bool:
    """Whether every power multiplies a multiple of one G, of low enough degrees."""
    degrees = {degrees_of(product) for G in cofactors.values() for _, product in G}
    if any(r > _HIGHEST_DEGREES[0] or s > _HIGHEST_DEGREES[1] for r, s in degrees):
        return False
    norms = {k: norm for k, G in cofactors.items() if (norm := tensors.squared_norm(G))}
    first = min(norms, default=0)
    return all(
        total(tensors.inner(cofactors[first], cofactors[k])) ** 2
        >= norms[first] * norm * Decimal(1 - 1e-12)
        for k, norm in norms.items()
    )
