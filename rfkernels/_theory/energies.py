"""Weighted sums of a target's energies, carried to convergence.

The energy e_ab is the mean square of the component of F(x_0, x_i) of harmonic degrees (a, b). The
RKHS norms, the infimum of the complexity and the target's own mean square are sums of e_ab w_ab.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import accumulate

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._targets import sums
from rfkernels._targets.factors import Correlation, Degrees, Projection, degrees_of
from rfkernels._targets.series import HORIZON
from rfkernels._targets.terms import SeriesTerm
from rfkernels._targets.wide import ZERO, from_log, total
from rfkernels._theory.polynomials import Polynomials
from rfkernels._theory.sphere import low_pass
from rfkernels._theory.summands import checked_shares
from rfkernels._theory.zonal import Separated, separate, zonal_energies

Shares = dict[Degrees, Decimal]

_DEGREES_TRIED = (128, 256, 512, 1024)
_LAST_GENERAL_DEGREE = 120


@dataclass(frozen=True)
class EnergySum:
    """The sum of e_ab w_ab, for one choice of weights."""

    name: str  # For errors.
    d: int
    log_weights: Callable[[IntArray, IntArray], FloatArray]  # Of the degrees a and b.
    # A series that converges on the sphere has energies that fall geometrically, so only weights
    # that grow as fast can make the sum diverge.
    can_diverge: bool = False

    def shares(self, terms: list[SeriesTerm]) -> Shares:
        """Each non-zero e_ab w_ab. Raises DivergenceError if their sum is infinite."""
        for term in terms:
            _check_defined(term)
        return checked_shares(self._shares, terms, self.name)

    def _shares(self, terms: list[SeriesTerm]) -> Shares:
        closed = [(term, form) for term in terms if (form := separate(term)) is not None]
        general = [term for term in terms if separate(term) is None]
        forms = [form for _, form in closed]
        energies, _ = zonal_energies(forms, self.d, len(self._shells(forms)) - 1)
        polynomials = Polynomials(self.d)

        def cut_at(degree: int) -> Shares:
            cut = [_cut(term, self.d, degree) for term in general]
            return self._weigh(energies | _joint_energies(cut, closed, polynomials, self.d))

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

    def _weigh(self, energies: Shares) -> Shares:
        pairs = [pair for pair, energy in energies.items() if energy]
        logs = self.log_weights(*np.array(pairs).T) if pairs else np.empty(0)
        return {pair: energies[pair] * from_log(log) for pair, log in zip(pairs, logs, strict=True)}

    def _shells(self, forms: list[Separated]) -> list[Decimal]:
        """The sum for the infinite series among `forms`, by max(a, b), as far as it matters."""
        infinite = [form for form in forms if form.g.infinite or form.h.infinite]
        if not infinite:
            return []
        known = min(form.g.known or form.h.known or 0 for form in infinite)
        # A divergent part can lie hidden under a larger one for many degrees, so look at them all.
        deepest = _DEGREES_TRIED[-1]
        if self.can_diverge and self._diverges(self._trusted_shells(infinite, min(deepest, known))):
            raise sums.DivergenceError
        for count in _DEGREES_TRIED:
            shells = self._trusted_shells(infinite, min(count, known))
            if self.can_diverge and self._diverges(shells):
                raise sums.DivergenceError
            last_try = len(shells) < count or count == _DEGREES_TRIED[-1]
            allowed = sums.TOLERABLE if last_try else sums.NEGLIGIBLE
            if sums.tail(shells) <= total(shells) * allowed:
                return shells
            if last_try:
                break
        raise sums.undecided(self.name, len(shells))

    def _diverges(self, shells: list[Decimal]) -> bool:
        return sums.diverges(shells, settled_from=2 * self.d)

    def _trusted_shells(self, forms: list[Separated], count: int) -> list[Decimal]:
        """The first `count` shells, or fewer if the errors of the coefficients take over."""
        energies, errors = zonal_energies(forms, self.d, count - 1)
        shells, doubts = [ZERO] * count, [ZERO] * count
        for pair, doubt in self._weigh({p: e for p, e in errors.items() if max(p) < count}).items():
            doubts[max(pair)] += doubt
            shells[max(pair)] += doubt / errors[pair] * energies[pair]
        # A shell must be good enough to show the law of the terms, and to be added to the rest.
        nearby = [max(shells[max(k - 4, 0) : k + 5]) for k in range(count)]
        count = next((k for k in range(count) if doubts[k] > nearby[k].scaleb(-4) > 0), count)
        allowed = total(shells[:count]).scaleb(-8)
        return shells[: next((k for k in range(count) if doubts[k] > allowed > 0), count)]

    def _first_cut(self, term: SeriesTerm) -> int:
        """Where to start cutting a series with no closed form, judged by the plain correlation."""
        try:
            shells = self._shells([Separated(term.series.stretched(_reach(term)))])
        except sums.DivergenceError:
            raise sums.UndecidedError(
                f"Cannot decide {self.name}: it diverges for this series in ‖S‖ <x_0, x_i>, but "
                "has no closed form for this S or G. Pass a list of coefficients to cut the series."
            ) from None
        most = total(shells) * Decimal("0.999")
        return next(k for k, so_far in enumerate(accumulate(shells)) if so_far >= most)


def _check_defined(term: SeriesTerm) -> None:
    if (degree := max(term.series.degree, *degrees_of(term.cofactor))) > HORIZON:
        raise ValueError(
            f"Harmonics are computed up to degree {HORIZON:,}, but the target has degree "
            f"{degree:,}. The complexity as written, and rkhs_norm_lower_bound, have no such limit."
        )
    if term.series.infinite and sums.diverges(term.series.stretched(_reach(term)).magnitudes()):
        raise ValueError(
            "The target's power series does not converge on all unit tokens, so it defines no "
            "function there. Scale beta or S down, or pass a list of coefficients to cut it."
        )


def _reach(term: SeriesTerm) -> Decimal:
    """The largest argument that a term's series meets on unit tokens."""
    matrix = term.argument.matrix if isinstance(term.argument, Correlation) else None
    return Decimal(1.0 if matrix is None else float(np.linalg.norm(matrix, 2)))


def _cut(term: SeriesTerm, d: int, degree: int) -> SeriesTerm:
    if not term.series.infinite:
        return term
    # Cutting harmonics instead of powers reaches the same accuracy at a far lower degree.
    reach = _reach(term)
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
