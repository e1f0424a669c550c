"""The Hermite coefficients of any function of a normal score, and how many a tolerance needs.

With g = act(h + sigma z) sqrt(density(z)), they are the inner products of g with the Hermite
functions. The trapezoid rule takes those to rounding if act is smooth, and by Parseval the norm of
g says what a cut series leaves out. Nothing here needs the derivative of act.
"""

import functools
import math
import operator
from typing import NamedTuple, Self

import numpy as np
import scipy  # Its sparse arrays load on first use.

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._kernels.attention.activation import Elementwise
from rfkernels._kernels.scales import relative_weights
from rfkernels._simd.norms import normalise

NUMBERS_HELD = 2**19

_FEWEST_TERMS, _MOST_TERMS = 64, 4096
_FINEST_LEVEL = 10
_WIDEST_REACH = 48  # Soon after this the root of the density underflows.


class Resolution(NamedTuple):
    """A number of terms, and the grid that gives their coefficients."""

    terms: int = _FEWEST_TERMS
    level: int = 0  # Each halves the squared step, and so resolves twice the terms.
    reach: int = 12  # In standard deviations.

    @classmethod
    def checked(cls, numbers: tuple[int, ...]) -> Self:
        """From a model file."""
        limits = range(2, _MOST_TERMS + 1), range(_FINEST_LEVEL + 1), range(1, _WIDEST_REACH + 1)
        if len(numbers) != len(limits) or not all(map(operator.contains, limits, numbers)):
            raise ValueError(f"{numbers} is no resolution of a Hermite series.")
        return cls(*numbers)

    @property
    def step(self) -> float:
        return math.pi / 12 / math.sqrt(2) ** self.level

    @property
    def nodes(self) -> FloatArray:
        count = int(self.reach / self.step)
        return np.arange(-count, count + 1.0) * self.step

    @property
    def roots(self) -> FloatArray:
        """The square roots of the nodes' weights."""
        roots: FloatArray = np.exp(self.nodes**2 / -4)
        return roots * math.sqrt(self.step / math.sqrt(2 * math.pi))

    def joined(self, other: Self) -> Self:
        return type(self)(*map(max, self, other))


class Normals(NamedTuple):
    """The laws of some scores."""

    means: FloatArray
    sigmas: FloatArray

    def distinct(self) -> tuple[Self, IntArray]:
        """Each law once, and where each of these is among them. Unit tokens have only a few."""
        laws, places = np.unique(self.means + 1j * self.sigmas, return_inverse=True)
        return type(self)(laws.real, laws.imag), places

    def take(self, part: slice) -> Self:
        return type(self)(self.means[part], self.sigmas[part])


class Expansion(NamedTuple):
    """For each law, the root of E[act^2], and the rest divided by it."""

    norms: FloatArray
    samples: FloatArray  # (laws, nodes), of g.
    coefficients: FloatArray  # (laws, terms)


def expand(act: Elementwise, laws: Normals, at: Resolution, tangent: bool) -> Expansion:
    """For the tangent kernel, the coefficient of degree l has a factor sqrt(1 + l)."""
    scores = laws.means[:, np.newaxis] + laws.sigmas[:, np.newaxis] * at.nodes
    samples = np.multiply(act(scores), at.roots, order="C")
    norms = normalise(samples)
    coefficients = samples @ _hermite_functions(at).T
    if tangent:
        coefficients *= np.sqrt(1 + np.arange(at.terms))
    return Expansion(norms, samples, coefficients)


@functools.lru_cache(maxsize=4)
def _hermite_functions(at: Resolution) -> FloatArray:
    z = at.nodes
    functions = np.empty((at.terms, len(z)))
    functions[0], functions[1] = at.roots, z * at.roots
    for n in range(1, at.terms - 1):
        functions[n + 1] = (z * functions[n] - math.sqrt(n) * functions[n - 1]) / math.sqrt(n + 1)
    return functions


class Shortfall(NamedTuple):
    """The least tolerance that each source of error allows, for each of some queries."""

    cut: FloatArray  # (queries, terms): if the series is cut after 1, 2, ... terms.
    step: FloatArray  # (queries,): the distance from the coefficients of the next finer grid.
    reach: FloatArray  # (queries,): what lies at the ends of the grid.

    @property
    def worst(self) -> FloatArray:
        return np.maximum(self.cut[:, -1], np.maximum(self.step, self.reach))

    def improved(self, at: Resolution, tol: float) -> Resolution | None:
        """The resolution to try after `at`, or None if the largest error can shrink no further."""
        if self.reach.max() > tol and at.reach < _WIDEST_REACH:
            return at._replace(reach=2 * at.reach)
        if self.step.max() > self.cut[:, -1].max():
            return at._replace(level=at.level + 1) if at.level < _FINEST_LEVEL else None
        longer = Resolution(2 * at.terms, (at.terms // _FEWEST_TERMS).bit_length())
        return at.joined(longer) if at.terms < _MOST_TERMS else None


def shortfall(
    act: Elementwise,
    laws: Normals,
    log_key_norms: FloatArray,
    bounds: IntArray,
    at: Resolution,
    tangent: bool,
) -> Shortfall:
    """Judge `at` for some queries, the pairs of which lie between their `bounds`.

    A query's pairs count by their shares of its size, so that one whose activation is all but zero
    need not be accurate in its own scale.
    """
    laws, places = laws.distinct()
    # The two steps have an irrational ratio, so no oscillation can hide from both.
    finer = at._replace(level=at.level + 1)
    coarse, fine = expand(act, laws, at, tangent), expand(act, laws, finer, tangent)
    norms = np.maximum(coarse.norms, fine.norms)
    shares, _ = relative_weights(np.log(norms)[places] + log_key_norms, bounds)
    totals = np.add.reduceat(shares, bounds[:-1])
    shares /= np.repeat(np.maximum(totals, 1), np.diff(bounds))
    by_query = scipy.sparse.csr_array((shares, places, bounds), shape=(len(totals), len(norms)))

    whole = np.sum(fine.samples**2, axis=1, keepdims=True)
    if tangent:
        whole += np.sum(_slopes(fine.samples, finer) ** 2, axis=1, keepdims=True)
    tails = np.maximum(whole - np.cumsum(fine.coefficients**2, axis=1), 0)
    units = np.where(norms > 0, norms, 1.0)  # Each grid's coefficients are over its own norm.
    rough, refined = (each.coefficients * (each.norms / units)[:, None] for each in (coarse, fine))
    drifts = np.linalg.norm(rough - refined, axis=1, keepdims=True) * np.sqrt(whole + (whole == 0))
    ends = np.abs(fine.samples[:, [0, 1, -2, -1]]).max(axis=1, keepdims=True)
    # An entry errs by the product of two roots of tails, and by the drift of either side.
    cut, step, reach = (by_query @ np.sqrt(tails)) ** 2, by_query @ drifts, by_query @ ends
    return Shortfall(2.5 * cut, 4 * step.ravel(), 20 * reach.ravel())


def _slopes(samples: FloatArray, at: Resolution) -> FloatArray:
    """The samples of sigma act', which is dg/dz + z g / 2, by Fourier transform."""
    frequencies = 2j * np.pi * np.fft.rfftfreq(len(at.nodes), at.step)
    derivatives = np.fft.irfft(np.fft.rfft(samples) * frequencies, len(at.nodes))
    return derivatives + samples * (at.nodes / 2)
