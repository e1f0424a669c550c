"""What an exact kernel adds up over pairs of (query, key) pairs, given their geometry."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, RealArray
from rfkernels._kernels.attention.geometry import Pairs, PairSizes
from rfkernels._kernels.attention.pair_loop import Factors, PairLoop
from rfkernels._kernels.attention.weights import Scores, WeightLaw
from rfkernels._kernels.scales import relative_weights


class Weighing(NamedTuple):
    """What each pair brings to its terms, besides the norm of its key."""

    log_weights: FloatArray
    table: FloatArray | None = None  # (pairs, any): what else the loop needs to know.
    reaches: FloatArray | None = None  # The loop's term is at most two pairs' reaches, or else 1.


class Summand(ABC):
    """A term for two pairs: the product of their weights, times what `loop` makes of them."""

    loop: PairLoop
    expanded_width = 0  # The most columns that `expand` gives.

    @abstractmethod
    def weigh(self, scores: Scores) -> Weighing: ...

    def expand(self, table: RealArray) -> RealArray:
        """Widen a part of the table just before the loop, if all of it would be too large."""
        return table


class Output(NamedTuple):
    """One of the results that share a geometry."""

    summand: Summand
    law: WeightLaw

    def factors(
        self, pairs: Pairs, sizes: PairSizes, dtype: FloatType
    ) -> tuple[Factors, FloatArray]:
        """The loop's factors, and each query's share of the bound that `require_in_range` takes."""
        starts = pairs.bounds[:-1]
        with np.errstate(all="ignore"):  # The caller reports overflow.
            log_weights, table, reaches = self.summand.weigh(self.law.scores(pairs, sizes))
            weights, log_peaks = relative_weights(log_weights + sizes.log_key_norms, pairs.bounds)
            roots = np.exp(log_peaks / 2) / np.sqrt(sizes.counts)
            if reaches is None:
                shares = np.add.reduceat(weights, starts) * roots**2
            else:  # The loop's own sums come before the roots, and must fit too.
                shares = np.add.reduceat(weights * reaches, starts) * roots**2
                shares = np.maximum(shares, 16 * np.maximum.reduceat(reaches, starts))
            weights[weights < np.sqrt(np.finfo(dtype).tiny)] = 0  # Products would be denormal.
            table = np.empty((len(weights), 0)) if table is None else table
            cast = (array.astype(dtype, copy=False) for array in (weights, table))
            return Factors(roots, *cast), shares
