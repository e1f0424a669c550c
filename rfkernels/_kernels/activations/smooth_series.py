"""Any smooth activation by its Hermite series, as long as a tolerance needs.

With g = act(h + sigma z) sqrt(density(z)), the coefficients are the inner products of g with the
Hermite functions. The trapezoid rule takes those to rounding if act is smooth, and by Parseval the
norm of g says what a cut series leaves out. Nothing here needs the derivative of act.
"""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import scipy  # Its sparse arrays load on first use.

from rfkernels._base.checks import FloatArray, IntArray, RealArray
from rfkernels._base.messages import compose, option, sample_name
from rfkernels._base.parts import row_parts
from rfkernels._gram.batch import overflow
from rfkernels._kernels.activations.hermite import COEFFICIENTS, hermite_series
from rfkernels._kernels.attention.activation import Activation, Elementwise
from rfkernels._kernels.attention.geometry import Pairs, PairSizes, clip_bounds, relative_weights
from rfkernels._kernels.attention.pair_loop import Strip, pair_loop
from rfkernels._kernels.attention.terms import PairWeights, Scores, WeightLaw
from rfkernels._runtime.memory import allocate
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.products import normalise
from rfkernels._simd.vectors import Vector, absolute, filled, fma, largest, load, maximum
from rfkernels.exceptions import NumericalError, ParameterError

_NUMBERS_HELD = 2**19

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
        """Validate the numbers that a model file holds."""
        limits = range(2, _MOST_TERMS + 1), range(_FINEST_LEVEL + 1), range(1, _WIDEST_REACH + 1)
        if len(numbers) != len(limits) or not all(map(operator.contains, limits, numbers)):
            raise ParameterError(f"{numbers} is no resolution of a Hermite series.")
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


# From the fewest terms to the most, each with the grid that resolves it.
DOUBLINGS = [Resolution(_FEWEST_TERMS << level, level) for level in range(7)]


class Normals(NamedTuple):
    """The means and standard deviations of some normal scores."""

    means: FloatArray
    sigmas: FloatArray

    def distinct(self) -> tuple[Self, IntArray]:
        """Each law once, and where each of these is among them. Unit tokens have only a few."""
        laws, places = np.unique(self.means + 1j * self.sigmas, return_inverse=True)
        return type(self)(laws.real, laws.imag), places

    def take(self, part: slice) -> Self:
        return type(self)(self.means[part], self.sigmas[part])


class Expansion(NamedTuple):
    """The root of E[act^2] for each score, and the Hermite expansion divided by it."""

    norms: FloatArray
    samples: FloatArray  # (laws, nodes), of g.
    coefficients: FloatArray  # (laws, terms)


def expand(act: Elementwise, laws: Normals, at: Resolution, tangent: bool) -> Expansion:
    """Hermite coefficients by quadrature. The NTK's of degree l has a factor sqrt(1 + l)."""
    scores = laws.means[:, np.newaxis] + laws.sigmas[:, np.newaxis] * at.nodes
    samples = np.multiply(act(scores), at.roots, order="C")
    norms = normalise(samples)
    coefficients = samples @ hermite_functions(at).T
    if tangent:
        coefficients *= np.sqrt(1 + np.arange(at.terms))
    return Expansion(norms, samples, coefficients)


@functools.lru_cache(maxsize=8)
def hermite_functions(at: Resolution) -> FloatArray:
    z = at.nodes
    functions = np.empty((at.terms, len(z)))
    functions[0], functions[1] = at.roots, z * at.roots
    for n in range(1, at.terms - 1):
        functions[n + 1] = (z * functions[n] - math.sqrt(n) * functions[n - 1]) / math.sqrt(n + 1)
    return functions


class SeriesErrors(NamedTuple):
    """The errors from truncation, from the grid's step and from its range, by query."""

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


def series_errors(
    act: Elementwise,
    laws: Normals,
    log_key_norms: FloatArray,
    bounds: IntArray,
    at: Resolution,
    tangent: bool,
) -> SeriesErrors:
    """Estimate the errors of the resolution `at`, for queries whose pairs lie between `bounds`.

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
    return SeriesErrors(2.5 * cut, 4 * step.ravel(), 20 * reach.ravel())


def _slopes(samples: FloatArray, at: Resolution) -> FloatArray:
    """The samples of sigma act', which is dg/dz + z g / 2, by Fourier transform."""
    frequencies = 2j * np.pi * np.fft.rfftfreq(len(at.nodes), at.step)
    derivatives = np.fft.irfft(np.fft.rfft(samples) * frequencies, len(at.nodes))
    return derivatives + samples * (at.nodes / 2)


# The columns of a table: the score's law, the root of E[act^2], the coefficients divided by it,
# and for each bin of |rho| the number of terms that rounding does not hide.
_MEAN, _SIGMA, _NORM = range(COEFFICIENTS)
_BINS = 16

LOOSEST_TOL = 0.1
_REMEDY = "scale the tokens down, or lower weight_variance or bias"


@pair_loop
def add_smooth_terms(strip: Strip, query_cosines: Vector) -> Vector:
    """Sum t times the series at rho = s t, as far as any pair of the strip needs it."""
    top = sums = filled(query_cosines, 0.0)
    for row in range(len(strip.weights)):
        top = maximum(top, absolute(load(strip.key_cosines, row, strip.column)))
    size = largest(top * absolute(query_cosines))
    place = strip.row_table.shape[1] - _BINS + min(int(size * _BINS), _BINS - 1)
    terms = largest(load(strip.column_table, place, strip.column))
    for row in range(len(strip.weights)):
        terms = max(terms, strip.row_table[row, np.uint64(place)])

    for row in range(len(strip.weights)):
        cosines = load(strip.key_cosines, row, strip.column)
        series = hermite_series(strip, row, cosines * query_cosines, int(terms))
        sums = fma(cosines * strip.weights[row], series, sums)
    return sums


@dataclass
class Smooth(Activation):
    """Any activation, by its Hermite series. Its sampled heads run in NumPy.

    All the pairs of a block share one resolution, so that a cut series is a kernel too.
    """

    function: Elementwise
    tol: float
    slope: Elementwise | None = None
    at: Resolution = field(default_factory=Resolution)
    settled: bool = False  # Whether a fit has fixed the number of terms. The grid may still grow.
    stale: bool = False  # Whether the batch's table is of a lower resolution.

    loops, needs_float64 = (add_smooth_terms, add_smooth_terms), True

    def __post_init__(self) -> None:
        self.expanded_width = COEFFICIENTS + self.at.terms + _BINS
        self.loop_cost = self.at.terms

    def __call__(self, scores: FloatArray) -> FloatArray:
        return self.function(scores)

    def fitted(self, parts: Iterable[tuple[Pairs, PairSizes]], law: WeightLaw, name: str) -> Self:
        search = _Search(self)
        with np.errstate(all="ignore"):
            for pairs, sizes in parts:
                laws = _normals(law.scores(pairs, sizes))
                fits = np.abs(laws.means) + laws.sigmas < 1e300  # False at NaN too.
                if not fits.all():
                    owner = np.repeat(pairs.owners, np.diff(pairs.bounds))[fits.argmin()]
                    raise overflow(np.dtype(np.float64), _REMEDY, name, owner)
                search.cover(laws, sizes.log_values, pairs)
        if search.tol > self.tol:
            raise search.refusal(name)
        if self.settled:
            return replace(self, at=search.at)
        # Rounding up makes batches that are alike agree, and so keep their tables.
        return replace(self, at=search.at._replace(terms=-(-search.terms // 8) * 8))

    @property
    def resolution(self) -> tuple[int, ...]:
        return tuple(self.at)

    def against(self, other: Self) -> Self:
        if self.at.terms >= other.at.terms:
            return self
        # A short series will not do against a long one: its tail meets large coefficients.
        return replace(self, at=self.at.joined(other.at), stale=True)

    def weigh(self, scores: Scores) -> PairWeights:
        table = self._tabulate(_normals(scores))
        coefficients = table[:, COEFFICIENTS:-_BINS]
        reaches = np.sqrt(np.einsum("ij,ij->i", coefficients, coefficients))
        return PairWeights(np.log(table[:, _NORM]), table, reaches)

    def expand(self, table: RealArray) -> RealArray:
        if not self.stale:
            return table
        with np.errstate(all="ignore"):
            finer = self._tabulate(Normals(table[:, _MEAN], table[:, _SIGMA]))
            # The pairs' weights still hold the old norms.
            changes = np.where(table[:, _NORM] > 0, finer[:, _NORM] / table[:, _NORM], 0.0)
        finer[:, COEFFICIENTS:-_BINS] *= changes[:, np.newaxis]
        return finer

    def series_tails(self, table: FloatArray) -> tuple[FloatArray, float]:
        squares = np.maximum(table.max(axis=0), -table.min(axis=0))[COEFFICIENTS:-_BINS] ** 2
        squares *= max(1e-12 / self.tol, 1)  # A tighter `tol` than usual must hold too.
        return np.append(squares[::-1].cumsum()[::-1], 0.0) ** 0.5, 1.0

    def coefficients(self, table: FloatArray) -> Iterator[FloatArray]:
        return iter(table[:, COEFFICIENTS:-_BINS].T)

    def _tabulate(self, laws: Normals) -> FloatArray:
        at, remedy = self.at, "Raise tol, scale the tokens down, or pass fewer sequences."
        table = allocate((len(laws.means), self.expanded_width), "table of coefficients", remedy)
        sizes = np.arange(1, _BINS + 1)[:, np.newaxis] / _BINS
        hidden = min(self.tol, 1e-12) / 10 / sizes ** np.arange(at.terms)  # Tails, for each bin.
        for part in row_parts(len(table), at.terms + len(at.nodes), _NUMBERS_HELD):
            checkpoint()
            few, places = laws.take(part).distinct()
            norms, _, coefficients = expand(self.function, few, at, self.tangent)
            tails = np.cumsum(coefficients[:, ::-1] ** 2, axis=1)[:, ::-1]
            needs = [np.count_nonzero(tails > limits, axis=1) for limits in hidden]
            rows = np.column_stack([*few, norms, coefficients, *needs])
            rows.take(places, axis=0, out=table[part], mode="clip")  # Unbuffered in this mode.
        return table


def _normals(scores: Scores) -> Normals:
    sigmas = np.exp(scores.log_sigmas)
    return Normals(scores.shifts * sigmas, sigmas)


class _Search:
    """The search for the least resolution that meets `tol`, or else for the least `tol`."""

    def __init__(self, series: Smooth) -> None:
        self.series, self.tol, self.at, self.terms = series, series.tol, series.at, 1
        self.worst_sequence = 0, 0.0  # The sequence that last raised `tol`, and its largest sigma.

    def cover(self, laws: Normals, log_key_norms: FloatArray, pairs: Pairs) -> None:
        for part in self._parts(pairs.bounds):
            queries, bounds = clip_bounds(pairs.bounds, part.start, part.stop)
            some = self.series.function, laws.take(part), log_key_norms[part], bounds
            while True:
                errors = series_errors(*some, self.at, self.series.tangent)
                if self.series.settled:
                    errors.cut[:] = 0
                if errors.worst.max() <= self.tol:
                    break
                if (improved := errors.improved(self.at, self.tol)) is None:
                    query = errors.worst.argmax()
                    sigma = laws.sigmas[part][bounds[query] : bounds[query + 1]].max()
                    self.tol = float(errors.worst[query])
                    self.worst_sequence = pairs.owners[queries][query], sigma
                    break
                self.at = improved
            self.terms = max(self.terms, 1 + int(np.argmax(errors.cut.max(axis=0) <= self.tol)))

    def _parts(self, bounds: IntArray) -> Iterator[slice]:
        """Cut the pairs into parts of whole queries, small while the resolution may grow."""
        start = 0
        while start < bounds[-1]:
            most = _NUMBERS_HELD // (self.at.terms + len(self.at.nodes))
            limit = start + min(most, 256 + 8 * start)
            stop = int(bounds[bounds.searchsorted(limit, side="right") - 1])
            stop = stop if stop > start else limit
            yield slice(start, stop)
            start = stop

    def refusal(self, name: str) -> NumericalError:
        sequence, sigma = self.worst_sequence
        possible = float(f"{2 * self.tol:.0e}") if self.tol < 1 else np.inf
        by_whom = ", by a model that is fitted with it" if self.series.settled else ""
        offer = compose("{} can be met on {}{}. Or", option("tol", possible), name, by_whom)
        message = compose(
            "The activation's series cannot meet {} on {}: the function is too "
            "rough or works in float32, or its scores, whose standard deviation is up to {:.3g}, "
            "are too wide. {} {}.",
            *(option("tol", self.series.tol), sample_name(sequence, name), sigma),
            *(offer if possible <= LOOSEST_TOL else "No tol helps:", _REMEDY),
        )
        return NumericalError(message)
