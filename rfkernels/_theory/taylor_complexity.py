"""The complexities Σ C_k ‖f_rs‖² of the attention, exp and MLP models, and their infima."""

import math
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, logsumexp

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._targets import sums
from rfkernels._targets.factors import Degrees, Monomial, TaylorTensors, degrees_of
from rfkernels._targets.terms import SeriesTerm
from rfkernels._targets.wide import ZERO, from_log
from rfkernels._theory.assumptions import Family
from rfkernels._theory.energies import EnergySum
from rfkernels._theory.sphere import log_power_harmonic


@dataclass(frozen=True)
class TaylorComplexity:
    """One model's complexity. Its shares are by degree k."""

    family: Family
    d: int
    n_keys: int

    def as_written(self, terms: list[SeriesTerm]) -> dict[int, Decimal]:
        tensors = TaylorTensors(self.d)
        # Polynomials have no say in convergence, and would hide the law of the other terms.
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
            harmonics = log_power_harmonic(a, r, self.d) + log_power_harmonic(b, s, self.d)
            return float(logsumexp(harmonics - self._log_constant(r + s)))
        k = np.arange(max(a, b) + spare)
        query, key = log_power_harmonic([[a], [b]], k, self.d)
        # The pairs with max(r, s) = k are those with r = k ≥ s, and those with s = k > r.
        key_up_to = np.logaddexp.accumulate(key)
        query_below = np.concatenate([[-np.inf], np.logaddexp.accumulate(query)[:-1]])
        shells = np.logaddexp(query + key_up_to, key + query_below)
        return float(logsumexp(shells - self._log_constant(k)))
