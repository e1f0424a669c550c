"""A target's mean square on independent uniform tokens, split by harmonic degrees."""

import math
from decimal import Decimal
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._targets.series import Series
from rfkernels._targets.terms import AnalyticTerm
from rfkernels._targets.wide import ONE, ZERO, total
from rfkernels._theory import quadrature
from rfkernels._theory.energies import EnergySum
from rfkernels._theory.shells import DEGREES_TRIED, Shares
from rfkernels._theory.zonal import Separated, separate, zonal_energies


def log_averaging(b: IntArray, n_keys: int) -> FloatArray:
    """Averaging over the keys shrinks whatever varies with the key."""
    return np.where(b > 0, -math.log(n_keys), 0.0)


class MeanSquare(NamedTuple):
    energies: Shares
    beyond: Decimal  # In degrees too high to list, where a function has a kink or a jump.
    doubt: Decimal  # Of that, since it is known only for each term on its own.

    @classmethod
    def of(cls, terms: list[AnalyticTerm], d: int, n_keys: int) -> Self:
        name = "the target's mean square"
        weighted = EnergySum(name, d, lambda _, b: log_averaging(b, n_keys), is_bounded=True)
        energies, forms = (
            weighted.shares(terms),
            [form for term in terms if (form := separate(term))],
        )
        # With any other term, the energies are cut lower, and settle on their own.
        roots = (
            [_beyond(form, d, n_keys).sqrt() for form in forms] if len(forms) == len(terms) else []
        )
        beyond = total(root * root for root in roots)
        return cls(energies, beyond, max(total(roots) ** 2 - beyond, ZERO))

    @property
    def total(self) -> Decimal:
        return total(self.energies.values()) + self.beyond


def _beyond(form: Separated, d: int, n_keys: int) -> Decimal:
    top = DEGREES_TRIED[-1] - 1
    if quadrature.is_rough(form.h):
        return quadrature.energy_beyond(form.h, d, top) / (1 if form.on_query else n_keys)
    if not quadrature.is_rough(form.g):
        return ZERO
    # The correlation is independent of either token.
    cofactor, _ = zonal_energies([form._replace(g=Series({0: ONE}))], d, 0)
    return quadrature.energy_beyond(form.g, d, top) * total(cofactor.values()) / n_keys
