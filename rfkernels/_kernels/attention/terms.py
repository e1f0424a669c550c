"""The law of each pair's score, and the term that an exact kernel sums over pairs of pairs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, RealArray, real_array
from rfkernels._base.lookup import jointly_dense
from rfkernels._base.parts import row_parts
from rfkernels._kernels.attention.geometry import Pairs, PairSizes, clip_bounds, relative_weights
from rfkernels._kernels.attention.pair_loop import Factors, PairLoop
from rfkernels.exceptions import ParameterError

_DENSE_PAIRS = 1024  # Looked-up tokens are written out this many at a time.


class Scores(NamedTuple):
    """The normal law of each pair's score, with standard deviation sigma."""

    log_sigmas: FloatArray
    shifts: FloatArray  # The mean, in units of sigma.


class WeightLaw(NamedTuple):
    """The distribution of W: independent normal entries, whose mean is the bias."""

    variance: float
    bias: FloatArray  # Of shape (), standing for that times I_d; or (d, d); or (d + 1, d + 1).

    def add_mean(self, weights: FloatArray) -> None:
        """Add W0 to each of `weights`, of shape (heads, d + 1, d + 1)."""
        if self.bias.ndim:
            weights[:, : len(self.bias), : len(self.bias)] += self.bias
        elif self.bias:
            np.einsum("hii->hi", weights[:, :-1, :-1])[:] += self.bias

    def times_mean(self, queries: FloatArray) -> FloatArray:
        """``queries @ W0``, whose rows and columns past the bias are 0."""
        probes, size = np.zeros_like(queries), len(self.bias) if self.bias.ndim else -1
        probes[:, :size] = np.dot(queries[:, :size], self.bias)
        return probes

    def scores(self, pairs: Pairs, sizes: PairSizes) -> Scores:
        n_keys = pairs.bounds[1:] - pairs.bounds[:-1]
        log_queries = sizes.log_query_norms + np.log(self.variance) / 2
        log_sigmas = np.repeat(log_queries, n_keys) + sizes.log_key_norms
        if not self.bias.any():
            return Scores(log_sigmas, np.zeros(len(log_sigmas)))
        shifts = np.empty(len(log_sigmas))
        for part in row_parts(len(shifts), 1, _DENSE_PAIRS if pairs.is_looked_up else len(shifts)):
            rows, bounds = clip_bounds(pairs.bounds, part.start, part.stop)
            queries, keys = jointly_dense(pairs.queries[rows], pairs.keys[part])
            probes = self.times_mean(queries) / np.sqrt(self.variance)
            shifts[part] = np.einsum("ij,ij->i", np.repeat(probes, np.diff(bounds), axis=0), keys)
        return Scores(log_sigmas, shifts)


def checked_bias(bias: object, d: int) -> FloatArray:
    mean = real_array(bias, "bias")
    if d and mean.shape not in ((), (d, d), (d + 1, d + 1)):  # An empty list has no d.
        raise ParameterError(
            f"bias must be a number or, for tokens of dimension d={d}, a matrix of shape "
            f"{(d, d)} or {(d + 1, d + 1)}; got shape {mean.shape}.",
            argument="bias",
        )
    return mean.copy() if d else np.zeros(())


class PairWeights(NamedTuple):
    """Each pair's factor outside the loop, besides its key's norm, and its data for the loop."""

    log_weights: FloatArray
    table: FloatArray | None = None  # (pairs, any): what else the loop needs to know.
    reaches: FloatArray | None = None  # The loop's term is at most two pairs' reaches, or else 1.


@dataclass
class Summand(ABC):
    """A term for two pairs: the product of their weights, times what a loop makes of them."""

    tangent: bool = field(default=False, kw_only=True)  # Then G + rho dG/drho stands for G.

    # The kernel's loop, and then the tangent kernel's if it has one. They belong to the class, so
    # that a pickle carries only their name, and a worker finds them in its own cache.
    loops: ClassVar[tuple[PairLoop, ...]]
    expanded_width = 0  # The most columns that `expand` gives.
    series_gap = 0.0  # The series pays if most 1 - |cosine| exceed this over the number of keys.
    loop_cost = 14  # The loop's multiply-adds for a term, roughly, without its dot product.

    @property
    def loop(self) -> PairLoop:
        return self.loops[self.tangent]

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would miss the promised accuracy, so that a result is only rounded."""
        return self.tangent

    @abstractmethod
    def weigh(self, scores: Scores) -> PairWeights: ...

    def fitted(self, parts: Iterable[tuple[Pairs, PairSizes]], law: WeightLaw, name: str) -> Self:
        """The summand with a series as long as this batch's pairs need."""
        return self

    @property
    def resolution(self) -> tuple[int, ...]:
        """The length and grid of its series, as `fitted` chose them."""
        return ()

    def against(self, other: Self) -> Self:
        """The summand to use between this one's batch and that of `other`."""
        return self

    def expand(self, table: RealArray) -> RealArray:
        """Widen a part of the table just before the loop, if all of it would be too large."""
        return table

    def series_tails(self, table: FloatArray) -> tuple[FloatArray, FloatArray | float]:
        """Bound the root of the sum of a_l^2 over l >= L, as factors by L and by pair (up to 1)."""
        return np.empty(0), 1.0  # There is no series.

    def coefficients(self, table: FloatArray) -> Iterator[FloatArray]:
        """From an expanded table, the a_l for which the term is t times sum of a_l a'_l rho^l."""
        raise NotImplementedError

    def true_sizes(self, table: RealArray) -> FloatArray | None:
        """Each pair's true size as a share of its weight, where that can be far below 1."""
        return None


class Extent(NamedTuple):
    """Bounds on the sizes of some pairs' terms."""

    ceilings: FloatArray  # (queries,): each one's share of what `require_in_range` takes.
    largest_weight: float  # The largest full weight of a pair, which sets the size of the errors.
    largest_size: float  # The largest of those weights times its share in `true_sizes`.
    log_peaks: FloatArray  # Of the largest weight that goes with each ceiling, before any scale.


class Output(NamedTuple):
    """One kernel's summand and weight distribution. Several may share their cosines."""

    summand: Summand
    law: WeightLaw

    def factors(
        self, pairs: Pairs, sizes: PairSizes, dtype: FloatType, log_scales: FloatArray
    ) -> tuple[Factors, Extent]:
        """The factors of a loop in `dtype`, over each sample's scale, and their extent."""
        starts = pairs.bounds[:-1]
        with np.errstate(all="ignore"):  # The caller reports overflow.
            log_weights, table, reaches = self.summand.weigh(self.law.scores(pairs, sizes))
            weights, log_peaks = relative_weights(log_weights + sizes.log_values, pairs.bounds)
            roots = np.exp((log_peaks - log_scales[pairs.owners]) / 2) / np.sqrt(sizes.counts)
            if reaches is None:
                shares = np.add.reduceat(weights, starts) * roots**2
            else:  # The loop's own sums come before the roots, and must fit too.
                shares = np.add.reduceat(weights * reaches, starts) * roots**2
                shares = np.maximum(shares, 16 * np.maximum.reduceat(reaches, starts))
            weights[weights < np.sqrt(np.finfo(dtype).tiny)] = 0  # Products would be denormal.
            table = np.empty((len(weights), 0)) if table is None else table
            cast = (array.astype(dtype, copy=False) for array in (weights, table))
            largest_size = largest_weight = float(np.max(roots, initial=0) ** 2)
            if (true_sizes := self.summand.true_sizes(table)) is not None:
                peaks = np.maximum.reduceat(weights * true_sizes, starts)
                largest_size = float(np.max(peaks * roots**2, initial=0))
            return Factors(roots, *cast), Extent(shares, largest_weight, largest_size, log_peaks)
