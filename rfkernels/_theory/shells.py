"""How far a weighted sum of closed-form energies must be carried.

A shell is the sum's part in which the larger of the two harmonic degrees has one value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._targets import sums
from rfkernels._targets.factors import Degrees
from rfkernels._targets.wide import ZERO, from_log, total
from rfkernels._theory.quadrature import is_quadrature, is_rough
from rfkernels._theory.zonal import Separated, zonal_energies

Shares = dict[Degrees, Decimal]

DEGREES_TRIED = (128, 256, 512, 1024)

# The doubt that is accepted in a sum from quadrature.
SMOOTH_DOUBT, ROUGH_DOUBT = Decimal("1e-6"), Decimal("1e-3")


@dataclass(frozen=True)
class Weighting:
    """Weights w_ab for the energies e_ab."""

    name: str  # Of their sum, for errors.
    d: int
    log_weights: Callable[[IntArray, IntArray], FloatArray]  # Of the degrees a and b.
    # A series that converges on the sphere has energies that fall geometrically, so only weights
    # that grow as fast can make the sum diverge.
    can_diverge: bool = False
    is_bounded: bool = False  # Then the caller adds what rough functions have in higher degrees.

    def weigh(self, energies: Shares) -> Shares:
        pairs = [pair for pair, energy in energies.items() if energy]
        logs = self.log_weights(*np.array(pairs).T) if pairs else np.empty(0)
        return {pair: energies[pair] * from_log(log) for pair, log in zip(pairs, logs, strict=True)}

    def shells(self, forms: list[Separated]) -> list[Decimal]:
        """Those of the infinite series among `forms`, as far as they matter."""
        infinite = [form for form in forms if form.g.infinite or form.h.infinite]
        series = [form.g if form.g.infinite else form.h for form in infinite]
        deepest = DEGREES_TRIED[-1]
        known = min([deepest, *(each.known or 0 for each in series if not is_quadrature(each))])
        if any(map(is_rough, series)) and self.is_bounded:
            return self._of_rough_functions(infinite)
        if any(map(is_quadrature, series)):
            return self._of_smooth_functions(infinite, known)
        return self._of_series(infinite, known) if infinite else []

    def undecided(self, so_far: Decimal, doubt: Decimal) -> ValueError:
        return sums.UndecidedError(
            f"Cannot decide {self.name}: the harmonics that are known sum to {so_far:.6g}, which "
            f"rounding and the higher ones may change by {doubt:.1g}. Quadrature falls short where "
            "g is unbounded, spans many orders of magnitude, or has a jump or a kink and is "
            "multiplied by a function of another argument."
        )

    def _of_series(self, forms: list[Separated], known: int) -> list[Decimal]:
        # A divergent part can lie hidden under a larger one for many degrees, so look at them all.
        if self.can_diverge and self._diverges(self._trusted(forms, known)):
            raise sums.DivergenceError
        for count in DEGREES_TRIED:
            shells = self._trusted(forms, min(count, known))
            if self.can_diverge and self._diverges(shells):
                raise sums.DivergenceError
            last_try = len(shells) < count or count == DEGREES_TRIED[-1]
            allowed = sums.TOLERABLE if last_try else sums.NEGLIGIBLE
            if sums.tail(shells) <= total(shells) * allowed:
                return shells
            if last_try:
                break
        raise sums.undecided(self.name, len(shells))

    def _of_smooth_functions(self, forms: list[Separated], known: int) -> list[Decimal]:
        """Go on until the shells are negligible, or four in a row are lost in the rounding."""
        for count in (min(each, known) for each in DEGREES_TRIED):
            shells, doubts = self._with_doubts(forms, count)
            stop = next((k + 1 for k in reversed(range(count)) if shells[k] > 10 * doubts[k]), 0)
            is_last = stop + 4 <= count
            tail = 11 * total(doubts[stop : stop + 4]) if is_last else sums.tail(shells)
            so_far, doubt = total(shells[:stop]), total(doubts[:stop]) + tail
            if is_last or count == known or tail <= so_far * sums.NEGLIGIBLE:
                break
        if doubt > so_far * SMOOTH_DOUBT:
            raise self.undecided(so_far, doubt)
        return shells[:stop]

    def _of_rough_functions(self, forms: list[Separated]) -> list[Decimal]:
        shells, doubts = self._with_doubts(forms, DEGREES_TRIED[-1])
        if total(doubts) > total(shells) * ROUGH_DOUBT:
            raise self.undecided(total(shells), total(doubts))
        return shells

    def _diverges(self, shells: list[Decimal]) -> bool:
        return sums.diverges(shells, settled_from=2 * self.d)

    def _with_doubts(self, forms: list[Separated], count: int) -> tuple[list[Decimal], ...]:
        energies, errors = zonal_energies(forms, self.d, count - 1)
        shells, doubts = [ZERO] * count, [ZERO] * count
        for pair, doubt in self.weigh({p: e for p, e in errors.items() if max(p) < count}).items():
            doubts[max(pair)] += doubt
            shells[max(pair)] += doubt / errors[pair] * energies[pair]
        return shells, doubts

    def _trusted(self, forms: list[Separated], count: int) -> list[Decimal]:
        """The first `count` shells, or fewer if the errors of the coefficients take over."""
        shells, doubts = self._with_doubts(forms, count)
        # A shell must be good enough to show the law of the terms, and to be added to the rest.
        nearby = [max(shells[max(k - 4, 0) : k + 5]) for k in range(count)]
        count = next((k for k in range(count) if doubts[k] > nearby[k].scaleb(-4) > 0), count)
        allowed = total(shells[:count]).scaleb(-8)
        return shells[: next((k for k in range(count) if doubts[k] > allowed > 0), count)]
