"""Weighted sums of a target's energies, carried to convergence.

The energy e_ab is the mean square of the component of F(x_0, x_i) of harmonic degrees (a, b). The
RKHS norms, the infimum of the complexity and the target's own mean square are sums of e_ab w_ab.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

import numpy as np

from rfkernels._checks import FloatArray, IntArray
from rfkernels._targets import sums
from rfkernels._targets.factors import Correlation, Degrees, Projection, degrees_of
from rfkernels._targets.terms import SeriesTerm
from rfkernels._targets.wide import ZERO, from_log, total
from rfkernels._theory.polynomials import Polynomials
from rfkernels._theory.sphere import low_pass
from rfkernels._theory.zonal import Separated, separate, zonal_energies

Shares = dict[Degrees, Decimal]
LogWeights = Callable[[IntArray, IntArray], FloatArray]  # Of the degrees a and b.

_DEGREES_TRIED = (128, 256, 512, 1024)
_LAST_DENSE_DEGREE = 120


def weighted_energies(
    terms: list[SeriesTerm], d: int, log_weights: LogWeights, what: str
) -> Shares | None:
    """Each e_ab w_ab, or None if their sum diverges. `what` names the sum in errors."""
    for term in terms:
        _check_defined(term)
    closed = {term: form for term in terms if (form := separate(term)) is not None}
    forms = [closed[term] for term in terms if term in closed]
    general = [term for term in terms if term not in closed]

    max_degree = _last_degree(forms, d, log_weights, what)
    if max_degree is None:
        return None
    closed_energies, _ = zonal_energies(forms, d, max_degree)
    polynomials = Polynomials(d)

    def shares(cut: list[SeriesTerm]) -> Shares:
        monomials = [monomial for term in cut for monomial in term.monomials()]
        if not monomials:
            return _weigh(closed_energies, log_weights)
        # Up to the general terms' degrees all terms interact, so all are written out that far.
        r, s = np.max([degrees_of(product) for _, product in monomials], axis=0).tolist()
        for term in filter(closed.__contains__, terms):
            monomials += _low_part(term, closed[term], d, r, s).monomials()
        low = {(a, b): e for (a, b), e in polynomials.energies(monomials).items() if a <= r}
        low = {(a, b): e for (a, b), e in low.items() if b <= s}
        return _weigh(closed_energies | low, log_weights)

    infinite = [term for term in general if term.series.infinite]
    if not infinite:
        return shares(general)
    first = max(_first_cut(term, d, log_weights, what) for term in infinite)
    polynomials.require_room({degrees_of(term.product(first + 4)) for term in infinite})
    before = None
    for degree in range(first, _LAST_DENSE_DEGREE, 4):
        found = shares([_cut(term, d, degree) for term in general])
        now = total(found.values())
        if before is not None and abs(now - before) <= now * sums.TOLERABLE:
            return found
        before = now
    raise sums.undecided(what, _LAST_DENSE_DEGREE)


def _check_defined(term: SeriesTerm) -> None:
    if term.series.infinite and sums.diverges(term.series.stretched(_reach(term)).magnitudes()):
        raise ValueError(
            "The target's power series does not converge on all unit tokens, so it defines no "
            "function there. Scale beta or S down, or pass a list of coefficients to cut it."
        )


def _reach(term: SeriesTerm) -> Decimal:
    """The largest argument that a term's series meets on unit tokens."""
    matrix = term.argument.matrix if isinstance(term.argument, Correlation) else None
    return Decimal(1.0 if matrix is None else float(np.linalg.norm(matrix, 2)))


def _weigh(energies: Shares, log_weights: LogWeights) -> Shares:
    pairs = [pair for pair, energy in energies.items() if energy]
    if not pairs:
        return {}
    logs = log_weights(*np.array(pairs).T)
    return {pair: energies[pair] * from_log(log) for pair, log in zip(pairs, logs, strict=True)}


def _last_degree(forms: list[Separated], d: int, log_weights: LogWeights, what: str) -> int | None:
    """Where the infinite series among `forms` may be cut, or None if the sum diverges."""
    infinite = [form for form in forms if form.g.infinite or form.h.infinite]
    if not infinite:
        return 0
    known = min(form.g.known or form.h.known or 0 for form in infinite)
    for degree in _DEGREES_TRIED:
        shells = _trusted_shells(infinite, d, log_weights, min(degree, known))
        if sums.diverges(shells, settled_from=2 * d):
            return None
        last_try = len(shells) < degree or degree == _DEGREES_TRIED[-1]
        if sums.tail(shells) <= total(shells) * (sums.TOLERABLE if last_try else sums.NEGLIGIBLE):
            return len(shells) - 1
        if last_try:
            break
    raise sums.undecided(what, len(shells))


def _trusted_shells(
    forms: list[Separated], d: int, log_weights: LogWeights, count: int
) -> list[Decimal]:
    """The sum's terms by max(a, b), up to where the coefficients' errors take over."""
    energies, errors = zonal_energies(forms, d, count - 1)
    shells, doubts = [ZERO] * count, [ZERO] * count
    inside = {pair: error for pair, error in errors.items() if max(pair) < count}
    for pair, doubt in _weigh(inside, log_weights).items():
        doubts[max(pair)] += doubt
        shells[max(pair)] += doubt / errors[pair] * energies[pair]
    for k, size in enumerate(itertools.accumulate(shells)):
        nearby = max(shells[max(k - 4, 0) : k + 5])
        if nearby and doubts[k] > min(nearby.scaleb(-4), max(size, nearby).scaleb(-8)):
            return shells[:k]
    return shells


def _low_part(term: SeriesTerm, form: Separated, d: int, r: int, s: int) -> SeriesTerm:
    """A polynomial with the same components up to degrees (r, s) as a closed-form term."""
    if isinstance(term.argument, Projection):
        return replace(term, series=low_pass(term.series, d, r if form.on_query else s))
    if not isinstance(term.argument, Correlation):
        return term
    cofactor = tuple(item for item in term.cofactor if item[0] is form.factor)
    return SeriesTerm(low_pass(form.g, d, s if form.on_query else r), term.argument, cofactor)


def _first_cut(term: SeriesTerm, d: int, log_weights: LogWeights, what: str) -> int:
    """The degree at which to cut a general series, judged by that of the plain correlation."""
    plain = [Separated(term.series.stretched(_reach(term)))]
    last = _last_degree(plain, d, log_weights, what)
    if last is None:
        raise ValueError(
            f"Cannot decide {what}: it diverges for the same series in the plain correlation, but "
            "has no closed form for this S or G. Pass a list of coefficients to cut the series."
        )
    shells = _trusted_shells(plain, d, log_weights, last + 1)
    enough = total(shells) * (1 - sums.TOLERABLE)
    return next(k for k, size in enumerate(itertools.accumulate(shells)) if size >= enough)


def _cut(term: SeriesTerm, d: int, degree: int) -> SeriesTerm:
    if not term.series.infinite:
        return term
    # Cutting harmonics instead of powers reaches the same accuracy at a far lower degree.
    reach = _reach(term)
    return replace(
        term, series=low_pass(term.series.stretched(reach), d, degree).stretched(1 / reach)
    )
