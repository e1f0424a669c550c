"""The Hermite series of J(a, b, rho) = E[relu(Z + a) relu(Z' + b)]: sum of A_l(a) A_l(b) rho^l."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from rfkernels._base.checks import FloatArray, RealArray
from rfkernels._kernels.attention.pair_loop import Strip, pair_loop
from rfkernels._kernels.attention.terms import PairWeights, Scores, Summand
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.vectors import Vector, absolute, by_precision, filled, fma, load

# The columns of a table: a, the normal density and distribution function at a, and A_0, A_1, ...
SHIFT, DENSITY, DISTRIBUTION, COEFFICIENTS = range(4)


def weigh_shifts(scores: Scores) -> PairWeights:
    """Weigh each pair by its sigma, and keep its shift a for `tabulate`."""
    shifts = scores.shifts
    return PairWeights(scores.log_sigmas, shifts[:, np.newaxis], np.hypot(1.0, shifts))


def from_degree_two(shifts: FloatArray, density: FloatArray) -> Iterator[FloatArray]:
    """A_2, A_3, ... at these shifts, in NumPy. `density` is the normal one there."""
    previous, current = np.zeros(len(shifts)), density / math.sqrt(2)
    for n in count(3):
        yield current
        following = shifts * current + previous * ((n - 3) / math.sqrt(n - 1))
        previous, current = current, following * (-1 / math.sqrt(n))


@jit
def tabulate(shifts: RealArray, terms: int) -> RealArray:
    """Tabulate at least two coefficients for each shift a, working in float64."""
    table = np.zeros((len(shifts), COEFFICIENTS + max(terms, 2)), shifts.dtype)
    # Anything smaller would make denormal products, which are slow, and cannot matter.
    negligible = by_precision(shifts, 1e-140, 1e-15)
    previous, current = np.zeros(len(shifts)), np.zeros(len(shifts))
    for pair in range(len(shifts)):
        a = np.float64(shifts[pair])
        density = math.exp(-0.5 * a * a) / math.sqrt(2 * math.pi)
        distribution = 0.5 * math.erfc(-a / math.sqrt(2))
        if density < negligible:
            density, distribution = 0.0, 1.0 if a > 0 else 0.0
        table[pair, SHIFT], table[pair, DENSITY] = a, density
        table[pair, COEFFICIENTS] = a * distribution + density
        table[pair, DISTRIBUTION] = table[pair, COEFFICIENTS + 1] = distribution
        current[pair] = density
    # A few pairs at a time: enough to fill vectors, while their rows stay in cache.
    for first in range(0, len(shifts), 32):
        few = slice(first, first + 32)
        _recur(shifts[few], previous[few], current[few], table[few, COEFFICIENTS + 2 :])
    return table


@inlined
def _recur(shifts: RealArray, previous: FloatArray, current: FloatArray, out: RealArray) -> None:
    for n in range(out.shape[1]):
        # `current` is density * He_n(-a) / sqrt(n!), which Cramer's inequality keeps below 1.
        scale = 1 / math.sqrt((n + 1) * (n + 2))
        forward, backward = 1 / math.sqrt(n + 1), math.sqrt(n / (n + 1))
        for pair in range(len(shifts)):
            out[pair, n] = current[pair] * scale
            following = -shifts[pair] * forward * current[pair] - backward * previous[pair]
            previous[pair], current[pair] = current[pair], following


@inlined
def hermite_series(strip: Strip, row: int, rho: Vector, terms: int) -> Vector:
    value = filled(rho, 0.0)
    for done in range(terms):  # Counting up lets LLVM unroll it.
        index = np.uint64(COEFFICIENTS + terms - 1 - done)
        products = load(strip.column_table, index, strip.column) * strip.row_table[row, index]
        value = fma(value, rho, products)
    return value


@pair_loop
def add_series_terms(strip: Strip, query_cosines: Vector) -> Vector:
    """Sum t times the Hermite series at rho = s t, cut where the table ends."""
    terms = strip.row_table.shape[1] - COEFFICIENTS
    sums = filled(query_cosines, 0.0)
    for row in range(len(strip.weights)):
        cosines = load(strip.key_cosines, row, strip.column)
        series = hermite_series(strip, row, cosines * query_cosines, terms)
        sums = fma(cosines * strip.weights[row], series, sums)
    return sums


@pair_loop
def add_series_bounds(strip: Strip, query_cosines: Vector) -> Vector:
    """Sum the tail bounds |t| |s t|^L sqrt(T(a) T(b)). The table holds sqrt(T) and L."""
    sums = filled(query_cosines, 0.0)
    for row in range(len(strip.weights)):
        cosines = absolute(load(strip.key_cosines, row, strip.column))
        term, square = cosines, cosines * absolute(query_cosines)
        exponent = int(strip.row_table[row, 1])
        while exponent:
            if exponent % 2:
                term = term * square
            square, exponent = square * square, exponent // 2
        sums = fma(term, strip.weights[row] * strip.row_table[row, 0], sums)
    return sums * load(strip.column_table, 0, strip.column)


@dataclass
class CutSeries(Summand):
    """The first `terms` terms of the series."""

    terms: int
    loops, weigh = (add_series_terms,), staticmethod(weigh_shifts)

    def __post_init__(self) -> None:
        self.expanded_width = self.terms

    def expand(self, table: RealArray) -> RealArray:
        whole = tabulate(table.ravel(), self.terms)
        return np.ascontiguousarray(whole[:, : COEFFICIENTS + self.terms])


class SeriesBound(CutSeries):
    """A bound on the terms of the series after the first `terms`."""

    loops = (add_series_bounds,)

    def expand(self, table: RealArray) -> RealArray:
        """Tabulate sqrt(T(a)), where T(a) = J(a, a, 1) less the squared coefficients kept."""
        # From two terms on T is even, and at -|a| the subtraction does not cancel.
        a = -np.abs(table.ravel())
        kept = tabulate(a, self.terms)
        whole = (a * a + 1) * kept[:, DISTRIBUTION] + a * kept[:, DENSITY]
        tails = np.maximum(whole - np.sum(kept[:, COEFFICIENTS:] ** 2, axis=1), 0.0)
        if self.terms == 1:
            tails += tabulate(table.ravel(), 1)[:, DISTRIBUTION] ** 2
        return np.column_stack([np.sqrt(tails), np.full(len(a), float(self.terms))])
