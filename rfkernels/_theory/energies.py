"""Weighted sums of a target's energies, carried to convergence.

The energy e_ab is the mean square of the component of F(x_0, x_i) of harmonic degrees (a, b). The
RKHS norms, the infimum of the complexity and the target's own mean square are sums of e_ab w_ab.
"""

from dataclasses import replace
from decimal import Decimal
from itertools import accumulate

import numpy as np

from rfkernels._targets import sums
from rfkernels._targets.factors import Correlation, Factor, Projection, degrees_of
from rfkernels._targets.series import HORIZON, Series
from rfkernels._targets.terms import AnalyticTerm, SeriesTerm, leaves_of
from rfkernels._targets.wide import INFINITY, total
from rfkernels._theory import axial
from rfkernels._theory.assumptions import USE_LOWER_BOUND
from rfkernels._theory.polynomials import Polynomials
from rfkernels._theory.quadrature import is_quadrature, is_rough, low_pass
from rfkernels._theory.shells import ROUGH_DOUBT, SMOOTH_DOUBT, Shares, Weighting
from rfkernels._theory.summands import checked_shares
from rfkernels._theory.zonal import Separated, separate, zonal_energies

_LAST_GENERAL_DEGREE = 120
_AXIAL_DEGREES = (8, 16, 24, 36, 54, 80, 120)


class EnergySum(Weighting):
    """The sum of e_ab w_ab, for one choice of weights."""

    def shares(self, terms: list[AnalyticTerm]) -> Shares:
        """Each non-zero e_ab w_ab. Raises DivergenceError if their sum is infinite."""
        for term in terms:
            for leaf in leaves_of(term):
                _check_defined(*leaf)
        return checked_shares(self._shares, terms, self.name, can_hide=not self.is_bounded)

    def _shares(self, terms: list[AnalyticTerm]) -> Shares:
        if not all(map(separate, terms)) and (form := axial.axial_form(terms)) is not None:
            return self._axial_shares(form)
        series = [term for term in terms if isinstance(term, SeriesTerm)]
        if len(series) < len(terms):
            raise ValueError(
                "An infinite series of <beta, x> may be multiplied only by functions of <x_0, x_i> "
                f"and of the same beta, in a target with no other direction. {USE_LOWER_BOUND}"
            )
        return self._series_shares(series)

    def _series_shares(self, terms: list[SeriesTerm]) -> Shares:
        closed = [(term, form) for term in terms if (form := separate(term)) is not None]
        general = [term for term in terms if separate(term) is None]
        forms = [form for _, form in closed]
        if general and any(is_rough(term.series) for term in terms):
            raise ValueError(
                "A function with a kink or a jump cannot be combined with a matrix S, or with a "
                f"tensor or product in several directions. {USE_LOWER_BOUND}"
            )
        energies, _ = zonal_energies(forms, self.d, len(self.shells(forms)) - 1)
        polynomials = Polynomials(self.d)

        def cut_at(degree: int) -> Shares:
            cut = [_cut(term, self.d, degree) for term in general]
            return self.weigh(energies | _joint_energies(cut, closed, polynomials, self.d))

        infinite = [term for term in general if term.series.infinite]
        if not infinite:
            return cut_at(0)
        first = max(map(self._first_cut, infinite))
        polynomials.require_room({degrees_of(term.product(first + 4)) for term in infinite})
        before = total(cut_at(first).values())
        for degree in range(first + 2, _LAST_GENERAL_DEGREE, 2):
            shares = cut_at(degree)
            now = total(shares.values())
            if abs(now - before) <= now * sums.TOLERABLE:
                return shares
            before = now
        raise sums.undecided(self.name, _LAST_GENERAL_DEGREE)

    def _axial_shares(self, form: list[list[axial.Axial]]) -> Shares:
        def cut_at(degree: int, doubt: int = 0) -> Shares:
            top = degree + axial.polynomial_degree(form)
            roots = np.hypot.reduce(axial.expand(form, self.d, top, doubt=doubt), axis=2)
            return self.weigh({pair: Decimal(root) ** 2 for pair, root in np.ndenumerate(roots)})

        infinite = [factor for term in form for factor in term if factor.series.infinite]
        if not infinite:
            return cut_at(0)
        if self.can_diverge:
            raise sums.UndecidedError(f"Cannot decide whether {self.name} of a product is finite.")
        # Series may start late, or hide under others, so each alone must have come to its end.
        needed = [self._first_degree(factor) for factor in infinite]
        allowed = ROUGH_DOUBT if any(is_rough(x.series) for x in infinite) else SMOOTH_DOUBT
        before = INFINITY
        for degree in _AXIAL_DEGREES:
            shares = cut_at(degree)
            now = total(shares.values())
            if (doubt := abs(now - before)) <= now * allowed and degree > max(needed):
                if (doubt := abs(total(cut_at(degree, 1).values()) - now)) <= now * allowed:
                    return shares
                break
            before = now
        raise self.undecided(now, doubt)

    def _first_degree(self, factor: axial.Axial) -> int:
        """The degree up to which a function has most of its mean square."""
        plain = Weighting(self.name, self.d, lambda a, _: np.zeros(len(a)), is_bounded=True)
        return _most(plain.shells([Separated(factor.series)]))

    def _first_cut(self, term: SeriesTerm) -> int:
        """Where to start cutting a series with no closed form, judged by the plain correlation."""
        try:
            return _most(self.shells([Separated(term.series.stretched(_reach(term.argument)))]))
        except sums.DivergenceError:
            raise sums.UndecidedError(
                f"Cannot decide {self.name}: it diverges for this series in ‖S‖ <x_0, x_i>, but "
                "has no closed form for this S or G. Pass a list of coefficients to cut the series."
            ) from None


def _most(shells: list[Decimal]) -> int:
    most = total(shells) * Decimal("0.999")
    return next((k for k, so_far in enumerate(accumulate(shells)) if so_far >= most), 0)


def _check_defined(series: Series, argument: Factor) -> None:
    if is_quadrature(series):
        return
    if (degree := series.degree) > HORIZON:
        raise ValueError(
            f"Harmonics are computed up to degree {HORIZON:,}, but the target has degree "
            f"{degree:,}. The complexity as written, and rkhs_norm_lower_bound, have no such limit."
        )
    if series.infinite and sums.diverges(series.stretched(_reach(argument)).magnitudes()):
        raise ValueError(
            "The target's power series does not converge on all unit tokens, so it defines no "
            "function there. Scale beta or S down, or pass a list of coefficients to cut it."
        )


def _reach(argument: Factor) -> Decimal:
    """Its largest value on unit tokens."""
    matrix = argument.matrix if isinstance(argument, Correlation) else None
    return Decimal(1.0 if matrix is None else float(np.linalg.norm(matrix, 2)))


def _cut(term: SeriesTerm, d: int, degree: int) -> SeriesTerm:
    if not term.series.infinite:
        return term
    # Cutting harmonics instead of powers reaches the same accuracy at a far lower degree.
    reach = _reach(term.argument)
    series = low_pass(term.series.stretched(reach), d, degree)
    return replace(term, series=series.stretched(1 / reach))


def _joint_energies(
    general: list[SeriesTerm],
    closed: list[tuple[SeriesTerm, Separated]],
    polynomials: Polynomials,
    d: int,
) -> Shares:
    """The whole target's energies up to the degrees of its general polynomials."""
    monomials = [monomial for term in general for monomial in term.monomials()]
    if not monomials:
        return {}
    r, s = np.max([degrees_of(product) for _, product in monomials], axis=0).tolist()
    for term, form in closed:
        monomials += _low_part(term, form, d, r, s).monomials()
    return {(a, b): e for (a, b), e in polynomials.energies(monomials).items() if a <= r and b <= s}


def _low_part(term: SeriesTerm, form: Separated, d: int, r: int, s: int) -> SeriesTerm:
    """A polynomial with the same components up to degrees (r, s) as a closed-form term."""
    if isinstance(term.argument, Projection):
        return replace(term, series=low_pass(term.series, d, r if form.on_query else s))
    if not isinstance(term.argument, Correlation):
        return term
    cofactor = tuple(item for item in term.cofactor if item[0] is form.factor)
    return SeriesTerm(low_pass(form.g, d, s if form.on_query else r), term.argument, cofactor)
