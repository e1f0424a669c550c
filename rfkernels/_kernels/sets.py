"""The set kernel: the baseline that compares tokens as attention does, but has no query."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.lookup import Vectors, jointly_dense
from rfkernels._base.messages import compose
from rfkernels._base.parts import Selection, row_parts, select_rows
from rfkernels._base.samples import Samples, unpacked
from rfkernels._base.sequences import rows_of
from rfkernels._gram.batch import RESCALE, Advice, Batch
from rfkernels._kernels.attention.geometry import Pairs, clip_bounds
from rfkernels._kernels.attention.pair_batches import PANEL_NUMBERS, PANEL_PAIRS
from rfkernels._kernels.attention.pair_loop import Factors, Strip, pair_loop
from rfkernels._kernels.attention.repeats import count_repeats, in_cheapest_form
from rfkernels._kernels.base import Request, Traits
from rfkernels._kernels.combined import Combinable
from rfkernels._kernels.parameters import parameter, positive
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.functions import exp2
from rfkernels._simd.jit import jit
from rfkernels._simd.lookups import normalise
from rfkernels._simd.vectors import Vector, filled, fma, load, minimum

_ADVICE = Advice(
    nearly_diagonal=compose("Lower gamma, or {}.", RESCALE),
    nearly_constant=compose("Raise gamma, or {}.", RESCALE),
)
# Of gamma |s|^2. Beyond it, a distance from dot products would lose more than 1e-12 of a term.
_FARTHEST = 300.0


@pair_loop
def add_set_terms(strip: Strip, unused: Vector) -> Vector:
    """Sum the terms 2^(<s, t> - |s|^2/2 - |t|^2/2) of scaled keys. The table holds -|s|^2/2."""
    heights, sums = load(strip.column_table, 0, strip.column), filled(unused, 0.0)
    for row in range(len(strip.weights)):
        exponents = load(strip.key_cosines, row, strip.column) + heights + strip.row_table[row, 0]
        sums = fma(exp2(minimum(exponents, 0.0)), strip.weights[row], sums)
    return sums


@jit
def _add_by_differences(
    x: Pairs, x_weights: FloatArray, y: Pairs, y_weights: FloatArray, gamma: float, out: FloatArray
) -> None:
    for i in range(len(x.owners)):
        for j in range(len(y.owners)):
            for s in range(x.bounds[i], x.bounds[i + 1]):
                total = 0.0
                for t in range(y.bounds[j], y.bounds[j + 1]):
                    distance = 0.0
                    for k in range(x.keys.shape[1]):
                        distance += (x.keys[s, k] - y.keys[t, k]) ** 2
                    total += y_weights[t] * math.exp(-gamma * distance)
                out[x.owners[i], y.owners[j]] += x_weights[s] * total


@dataclass
class TokenSets(Batch):
    """The batch of the set kernel. It works in float64, whatever the type of the result."""

    tokens: Vectors  # The distinct ones of each set.
    weights: FloatArray
    offsets: IntArray
    sets: IntArray  # That of each sample. Single queries share theirs.
    gamma: float

    @property
    def loads(self) -> FloatArray:
        sizes = np.diff(self.offsets)[self.sets] * (np.diff(self.sets, prepend=-1) != 0)
        return np.asarray(np.maximum(sizes, 8) / PANEL_PAIRS)

    def __len__(self) -> int:
        return len(self.sets)

    def __getitem__(self, selection: Selection) -> Self:
        kept, sets = np.unique(self.sets[selection], return_inverse=True)
        rows, offsets = select_rows(self.offsets, kept)
        tokens, weights = self.tokens[rows], self.weights[rows]
        return replace(self, tokens=tokens, weights=weights, offsets=offsets, sets=sets)

    def block(self, other: Self) -> FloatArray:
        out = np.zeros((len(self.offsets) - 1, len(other.offsets) - 1))
        columns = other._panels()
        for x, x_weights in self._panels():
            self._add_rows(x, x_weights, columns, out)
        return out[np.ix_(self.sets, other.sets)]

    def _add_rows(
        self, x: Pairs, weights: FloatArray, panels: list[tuple[Pairs, FloatArray]], out: FloatArray
    ) -> None:
        centre = None
        if not (x.is_looked_up or any(y.is_looked_up for y, _ in panels)):
            # Only differences count, and about their middle the tokens' squares are least.
            with np.errstate(over="ignore"):  # `_centred` then declines.
                centre = np.median(x.keys[:: len(x.keys) // 32 + 1], axis=0)
        rows = self._centred(centre, x, weights)
        for y, y_weights in panels:
            checkpoint()
            if rows and (columns := self._centred(centre, y, y_weights)):
                add_set_terms(*rows, *columns, None, out)
            elif centre is None:
                own, theirs = jointly_dense(x.keys, y.keys)
                dense = [(y._replace(keys=theirs), y_weights)]
                self._add_rows(x._replace(keys=own), weights, dense, out)
            else:
                _add_by_differences(x, weights, y, y_weights, self.gamma, out)

    def _panels(self) -> list[tuple[Pairs, FloatArray]]:
        panels, side = [], min(PANEL_PAIRS, max(PANEL_NUMBERS // max(self.tokens.shape[1], 1), 32))
        for part in row_parts(len(self.tokens), 1, side):
            sets, bounds = clip_bounds(self.offsets, part.start, part.stop)
            owners = np.arange(sets.start, sets.stop)
            pairs = Pairs(np.zeros((len(owners), 1)), bounds, owners, self.tokens[part].copy())
            panels.append((pairs, self.weights[part].copy()))
        return panels

    def _centred(
        self, centre: FloatArray | None, pairs: Pairs, weights: FloatArray
    ) -> tuple[Pairs, Factors] | None:
        """Tokens centred and scaled for the loop, or None if some lie too far out."""
        with np.errstate(over="ignore", invalid="ignore"):
            scale = math.sqrt(2 * self.gamma / math.log(2))
            if pairs.is_looked_up:
                norms = scale * normalise(units := pairs.keys.copy())
                keys, halves = units.scaled(norms), norms[:, np.newaxis] ** 2 / 2
            else:
                keys = (pairs.keys if centre is None else pairs.keys - centre) * scale
                halves = np.einsum("ij,ij->i", keys, keys)[:, np.newaxis] / 2
        if not halves.max() * math.log(2) <= _FARTHEST:
            return None
        return pairs._replace(keys=keys), Factors(np.ones(len(pairs.owners)), weights, -halves)


class SetKernel(Combinable):
    """The mean of ``exp(-gamma |s - t|^2)`` over the tokens s and t of two sequences.

    It has no query, and ignores the order of the tokens. Of `CrossSequences` it sees the keys.

    Parameters
    ----------
    gamma : float
        Positive. Start from 1 over the typical squared distance between tokens.

    Examples
    --------
    >>> import rfkernels as rk
    >>> rk.SetKernel(0.5)([[[0.0], [2.0]]]).round(4).tolist()  # (1 + e^-2) / 2
    [[0.5677]]
    """

    gamma: float = parameter(default=1.0, check=positive)

    traits = Traits(cross=True, mean_over_keys=True)

    def prepare(self, samples: Samples, request: Request) -> Batch:
        gamma = self._checked().gamma
        contexts = unpacked(in_cheapest_form(samples))
        keys = contexts.keys()
        repeats = count_repeats(rows_of(keys), keys.offsets)
        firsts = np.flatnonzero(repeats)
        weights = (repeats / np.repeat(keys.lengths, keys.lengths))[firsts]
        offsets = firsts.searchsorted(keys.offsets)
        sets = rows_of(keys)[firsts], weights, offsets, contexts.owners()
        return TokenSets(*sets, gamma, dtype=request.dtype, advice=_ADVICE)
