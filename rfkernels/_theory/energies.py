"""Weighted sums of a target's energies, summed to convergence.

The energy e_ab is the mean square of the component of F(x_0, x_i) of harmonic degrees (a, b). The
RKHS norms, the infimum of the complexity and the target's own mean square are sums of e_ab w_ab.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import accumulate
from typing import TypeVar

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._targets import sums
from rfkernels._targets.factors import Correlation, Degrees, Factor, Projection, degrees_of
from rfkernels._targets.series import MAX_TERMS, Series
from rfkernels._targets.sums import INFINITY, ONE, ZERO, DivergenceError, UndecidedError, total
from rfkernels._targets.terms import (
    AnalyticTerm,
    SeriesTerm,
    Term,
    has_infinite_series,
    series_factors,
)
from rfkernels._theory import axial
from rfkernels._theory.assumptions import USE_LOWER_BOUND
from rfkernels._theory.gegenbauer import energy_beyond, is_rough, needs_quadrature, truncated
from rfkernels._theory.polynomials import Polynomials
from rfkernels._theory.spectra import log_averaging
from rfkernels._theory.zonal import Separated, separate, zonal_energies
from rfkernels.exceptions import UnsupportedError

Shares = dict[Degrees, Decimal]  # The terms e_ab w_ab.
Kind = TypeVar("Kind", bound=Term)
Key = TypeVar("Key")

# Where sums are truncated: those in closed form, those about one axis, and general polynomials.
DEGREES_TRIED = (128, 256, 512, 1024)
_AXIAL_DEGREES = (8, 16, 24, 36, 54, 80, 120)
_LAST_GENERAL_DEGREE = 120
# The relative error that is accepted in a sum from quadrature.
_SMOOTH_TOL, _ROUGH_TOL = Decimal("1e-6"), Decimal("1e-3")


def checked_shares(
    shares_of: Callable[[list[Kind]], dict[Key, Decimal]],
    terms: Sequence[Kind],
    what: str,
    *,
    is_bounded: bool = False,
) -> dict[Key, Decimal]:
    """``shares_of(terms)``, which add up to a squared norm, checked term by term.

    A large term of finite norm can hide a small divergent one, and large terms can cancel.
    """

    def norm(term: Kind) -> Decimal:
        with suppress(DivergenceError, UndecidedError):
            return total(shares_of([term]).values()).sqrt()
        return INFINITY

    infinite = [term for term in terms if has_infinite_series(term)]
    if len(infinite) > 1 and not is_bounded:
        divergent = [term for term in infinite if norm(term) == INFINITY]
        if 0 < len(divergent) < len(infinite):
            shares_of(divergent)  # This raises, unless they cancel each other.
    shares = shares_of(list(terms))
    # Each factor has norm 1, so only a large coefficient can magnify rounding errors.
    may_cancel = len(terms) > 1 and any(term.size > sums.LARGE_COEFFICIENT for term in terms)
    if may_cancel and (parts := total(map(norm, terms))) < INFINITY:
        sums.require_digits(total(shares.values()).sqrt(), parts, what)
    return shares


@dataclass(frozen=True)
class EnergySum:
    """The sum of e_ab w_ab, for one choice of weights."""

    name: str  # For error messages.
    d: int
    log_weights: Callable[[IntArray, IntArray], FloatArray]  # Of the degrees a and b.
    # A series that converges on the sphere has energies that fall geometrically, so only weights
    # that grow as fast can make the sum diverge.
    can_diverge: bool = False
    is_bounded: bool = False  # Then the caller adds what rough functions have in higher degrees.

    def shares(self, terms: list[AnalyticTerm]) -> Shares:
        """Each non-zero e_ab w_ab. Raises DivergenceError if their sum is infinite."""
        for term in terms:
            for series, argument in series_factors(term):
                _check_defined(series, argument)
        return checked_shares(self._shares, terms, self.name, is_bounded=self.is_bounded)

    def _shares(self, terms: list[AnalyticTerm]) -> Shares:
        if not all(map(separate, terms)) and (form := axial.axial_form(terms)) is not None:
            return self._axial_shares(form)
        series = [term for term in terms if isinstance(term, SeriesTerm)]
        if len(series) < len(terms):
            raise UnsupportedError(
                "An infinite series of <beta, x> may be multiplied only by functions of <x_0, x_i> "
                f"and of the same beta, in a target with no other direction. {USE_LOWER_BOUND}"
            )
        return self._series_shares(series)

    def _series_shares(self, terms: list[SeriesTerm]) -> Shares:
        closed = [(term, form) for term in terms if (form := separate(term)) is not None]
        general = [term for term in terms if separate(term) is None]
        forms = [form for _, form in closed]
        if general and any(is_rough(term.series) for term in terms):
            raise UnsupportedError(
                "A function with a kink or a jump cannot be combined with a matrix S, or with a "
                f"tensor or product in several directions. {USE_LOWER_BOUND}"
            )
        energies, _ = zonal_energies(forms, self.d, len(self._by_degree(forms)) - 1)
        polynomials = Polynomials(self.d)

        def up_to(degree: int) -> Shares:
            cut = [_truncated_term(term, self.d, degree) for term in general]
            return self._weigh(energies | _joint_energies(cut, closed, polynomials, self.d))

        infinite = [term for term in general if term.series.infinite]
        if not infinite:
            return up_to(0)
        try:  # Judge where to start by the same series in the dot product.
            first = max(self._bulk_degree(_on_unit_interval(term)) for term in infinite)
        except DivergenceError:
            raise UndecidedError(
                f"Cannot decide {self.name}: it diverges for this series in ‖S‖ <x_0, x_i>, but "
                "has no closed form for this S or G. Pass a list of coefficients to cut the series."
            ) from None
        polynomials.require_room({degrees_of(term.product(first + 4)) for term in infinite})
        before = INFINITY
        for degree in range(first, _LAST_GENERAL_DEGREE, 2):
            shares = up_to(degree)
            now = total(shares.values())
            if abs(now - before) <= now * sums.TOLERABLE:
                return shares
            before = now
        raise sums.undecided(self.name, _LAST_GENERAL_DEGREE)

    def _axial_shares(self, form: list[list[axial.Axial]]) -> Shares:
        def up_to(degree: int, perturbed: bool = False) -> Shares:
            top = degree + axial.polynomial_degree(form)
            roots = np.hypot.reduce(axial.expand(form, self.d, top, perturbed=perturbed), axis=2)
            return self._weigh({pair: Decimal(root) ** 2 for pair, root in np.ndenumerate(roots)})

        infinite = [factor.series for term in form for factor in term if factor.series.infinite]
        if not infinite:
            return up_to(0)
        if self.can_diverge:
            raise UndecidedError(f"Cannot decide whether {self.name} of a product is finite.")
        # A series may start late, or be small beside others, so each must have converged alone.
        unweighted = EnergySum(self.name, self.d, lambda a, _: np.zeros(len(a)), is_bounded=True)
        needed = max(map(unweighted._bulk_degree, infinite))
        tol, before = _ROUGH_TOL if any(map(is_rough, infinite)) else _SMOOTH_TOL, INFINITY
        for degree in _AXIAL_DEGREES:
            shares = up_to(degree)
            now = total(shares.values())
            if (error := abs(now - before)) <= now * tol and degree > needed:
                if (error := abs(total(up_to(degree, perturbed=True).values()) - now)) <= now * tol:
                    return shares
                break
            before = now
        raise self._undecided(now, error)

    def _weigh(self, energies: Shares) -> Shares:
        pairs = [pair for pair, energy in energies.items() if energy]
        logs = self.log_weights(*np.array(pairs).T) if pairs else np.empty(0)
        return {p: energies[p] * sums.from_log(log) for p, log in zip(pairs, logs, strict=True)}

    def _bulk_degree(self, series: Series) -> int:
        """The degree up to which a function of the dot product has 99.9% of its sum."""
        terms = self._by_degree([Separated(series)])
        bulk = total(terms) * Decimal("0.999")
        return next((k for k, so_far in enumerate(accumulate(terms)) if so_far >= bulk), 0)

    def _by_degree(self, forms: list[Separated]) -> list[Decimal]:
        """The sum for the infinite series among `forms`, split by max(a, b), until it converges."""
        forms = [form for form in forms if form.g.infinite or form.h.infinite]
        series = [form.g if form.g.infinite else form.h for form in forms]
        limits = (each.known or 0 for each in series if not needs_quadrature(each))
        known = min([DEGREES_TRIED[-1], *limits])
        if any(map(is_rough, series)) and self.is_bounded:
            terms, errors = self._with_errors(forms, DEGREES_TRIED[-1])
            if total(errors) > total(terms) * _ROUGH_TOL:
                raise self._undecided(total(terms), total(errors))
            return terms
        if any(map(needs_quadrature, series)):
            return self._of_smooth_functions(forms, known)
        return self._of_series(forms, known) if forms else []

    def _of_series(self, forms: list[Separated], known: int) -> list[Decimal]:
        def accurate_terms(count: int) -> list[Decimal]:
            terms = _while_accurate(*self._with_errors(forms, count))
            if self.can_diverge and sums.diverges(terms, asymptotic_from=2 * self.d):
                raise DivergenceError
            return terms

        if self.can_diverge:  # A divergent part can stay below a larger one for many degrees.
            accurate_terms(known)
        for count in DEGREES_TRIED:
            terms = accurate_terms(min(count, known))
            is_last = len(terms) < count or count == DEGREES_TRIED[-1]
            if sums.tail(terms) <= total(terms) * (sums.TOLERABLE if is_last else sums.NEGLIGIBLE):
                return terms
            if is_last:
                break
        raise sums.undecided(self.name, len(terms))

    def _of_smooth_functions(self, forms: list[Separated], known: int) -> list[Decimal]:
        """Go on until the terms are negligible, or four in a row are lost in the rounding."""
        for count in (min(each, known) for each in DEGREES_TRIED):
            terms, errors = self._with_errors(forms, count)
            stop = next((k + 1 for k in reversed(range(count)) if terms[k] > 10 * errors[k]), 0)
            is_last = stop + 4 <= count
            tail = 11 * total(errors[stop : stop + 4]) if is_last else sums.tail(terms)
            so_far, error = total(terms[:stop]), total(errors[:stop]) + tail
            if is_last or count == known or tail <= so_far * sums.NEGLIGIBLE:
                break
        if error > so_far * _SMOOTH_TOL:
            raise self._undecided(so_far, error)
        return terms[:stop]

    def _with_errors(self, forms: list[Separated], count: int) -> tuple[list[Decimal], ...]:
        """The sum split by max(a, b), for degrees below `count`, and the error of each part."""
        energies, bounds = zonal_energies(forms, self.d, count - 1)
        terms, errors = [ZERO] * count, [ZERO] * count
        for pair, error in self._weigh({p: e for p, e in bounds.items() if max(p) < count}).items():
            errors[max(pair)] += error
            terms[max(pair)] += error / bounds[pair] * energies[pair]
        return terms, errors

    def _undecided(self, so_far: Decimal, error: Decimal) -> UndecidedError:
        return UndecidedError(
            f"Cannot decide {self.name}: the harmonics that are known sum to {so_far:.6g}, which "
            f"rounding and the higher ones may change by {error:.1g}. Quadrature falls short where "
            "g is unbounded, spans many orders of magnitude, or has a jump or a kink and is "
            "multiplied by a function of another argument."
        )


class MeanSquare:
    """A target's mean square on independent uniform tokens, split by harmonic degrees."""

    def __init__(self, terms: list[AnalyticTerm], d: int, n_keys: int) -> None:
        name = "the target's mean square"
        weighted = EnergySum(name, d, lambda _, b: log_averaging(b, n_keys), is_bounded=True)
        self.energies = weighted.shares(terms)
        # Only in closed form do rough functions leave a tail, in degrees too high to list.
        forms = [form for term in terms if (form := separate(term))]
        tails = [_tail(form, d, n_keys) for form in forms if len(forms) == len(terms)]
        self.tail = total(tails)
        self.tail_error = max(total(each.sqrt() for each in tails) ** 2 - self.tail, ZERO)

    @property
    def total(self) -> Decimal:
        return total(self.energies.values()) + self.tail


def _tail(form: Separated, d: int, n_keys: int) -> Decimal:
    top = DEGREES_TRIED[-1] - 1
    if is_rough(form.h):
        return energy_beyond(form.h, d, top) / (1 if form.on_query else n_keys)
    if not is_rough(form.g):
        return ZERO
    # The correlation is independent of either token.
    cofactor, _ = zonal_energies([form._replace(g=Series({0: ONE}))], d, 0)
    return energy_beyond(form.g, d, top) * total(cofactor.values()) / n_keys


def _while_accurate(terms: list[Decimal], errors: list[Decimal]) -> list[Decimal]:
    """The first terms, as long as each is accurate beside its neighbours and beside the sum."""
    nearby = [max(terms[max(k - 4, 0) : k + 5]) for k in range(len(terms))]
    count = next((k for k, e in enumerate(errors) if e > nearby[k].scaleb(-4) > 0), len(terms))
    allowed = total(terms[:count]).scaleb(-8)
    return terms[: next((k for k in range(count) if errors[k] > allowed > 0), count)]


def _check_defined(series: Series, argument: Factor) -> None:
    if needs_quadrature(series):
        return
    if (degree := series.degree) > MAX_TERMS:
        raise UnsupportedError(
            f"Harmonics are computed up to degree {MAX_TERMS:,}, but the target has degree "
            f"{degree:,}. The complexity as written, and rkhs_norm_lower_bound, have no such limit."
        )
    if series.infinite and sums.diverges(series.stretched(_sup_norm(argument)).magnitudes()):
        raise UnsupportedError(
            "The target's power series does not converge on all unit tokens, so it defines no "
            "function there. Scale beta or S down, or pass a list of coefficients to cut it."
        )


def _sup_norm(argument: Factor) -> Decimal:
    """The largest value of a series' argument on unit tokens."""
    matrix = argument.matrix if isinstance(argument, Correlation) else None
    return Decimal(1.0 if matrix is None else float(np.linalg.norm(matrix, 2)))


def _on_unit_interval(term: SeriesTerm) -> Series:
    return term.series.stretched(_sup_norm(term.argument))


def _truncated_term(term: SeriesTerm, d: int, degree: int) -> SeriesTerm:
    if not term.series.infinite:
        return term
    # The Gegenbauer expansion reaches the Taylor series' accuracy at a far lower degree.
    series = truncated(_on_unit_interval(term), d, degree)
    return replace(term, series=series.stretched(1 / _sup_norm(term.argument)))


def _joint_energies(
    general: list[SeriesTerm],
    closed: list[tuple[SeriesTerm, Separated]],
    polynomials: Polynomials,
    d: int,
) -> Shares:
    """The whole target's energies up to the degrees (r, s) of its general polynomials."""
    monomials = [monomial for term in general for monomial in term.monomials()]
    if not monomials:
        return {}
    r, s = np.max([degrees_of(product) for _, product in monomials], axis=0).tolist()
    # Each closed-form term joins as a polynomial with the same components up to those degrees.
    for term, form in closed:
        if isinstance(term.argument, Projection):
            term = replace(term, series=truncated(term.series, d, r if form.on_query else s))
        elif isinstance(term.argument, Correlation):
            cofactor = tuple(item for item in term.cofactor if item[0] is form.factor)
            series = truncated(form.g, d, s if form.on_query else r)
            term = SeriesTerm(series, term.argument, cofactor)
        monomials += term.monomials()
    return {(a, b): e for (a, b), e in polynomials.energies(monomials).items() if a <= r and b <= s}
