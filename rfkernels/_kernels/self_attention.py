"""The ReLU kernel with every token as a query, by sums over pairs of tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from rfkernels._checks import FloatArray, IntArray
from rfkernels._kernels.scales import relative_weights
from rfkernels._loops.norms import normalise
from rfkernels._loops.powers import N_MOMENTS, add_moments, combine_moments
from rfkernels._sequences import Selection, select_rows
from rfkernels._threads import checkpoint
from rfkernels._tiling import cut

# The cosines of two groups, and their moments, stay in cache.
_GROUP_TOKENS = 256
_GROUP_SEQUENCES = 16
_TILE_TOKENS = 1024


@dataclass(frozen=True)
class WeightedTokens:
    """Unit tokens, with their norms relative to the largest in their sequence."""

    units: FloatArray
    weights: FloatArray
    offsets: IntArray
    roots: FloatArray  # The square root of each sequence's scale.

    @classmethod
    def of(cls, tokens: FloatArray, offsets: IntArray, weight_variance: float) -> WeightedTokens:
        """Take over `tokens`, which are overwritten."""
        with np.errstate(all="ignore"):  # The caller reports overflow.
            weights, log_peaks = relative_weights(np.log(normalise(tokens)), offsets)
            roots = np.exp(1.5 * log_peaks + np.log(weight_variance) / 4) / np.diff(offsets)
        weights[weights < 1e-40] = 0  # Their products would be denormal.
        return cls(tokens, weights, offsets, roots)

    @property
    def loads(self) -> FloatArray:
        return np.diff(self.offsets) / _TILE_TOKENS

    def __len__(self) -> int:
        return len(self.roots)

    def __getitem__(self, selection: Selection) -> WeightedTokens:
        rows, offsets = select_rows(self.offsets, selection)
        return WeightedTokens(self.units[rows], self.weights[rows], offsets, self.roots[selection])

    def sizes(self) -> Any:
        """Bounds on the entries: entry (i, j) is at most ``sizes[i] * sizes[j]``."""
        queries, keys = (np.add.reduceat(self.weights**p, self.offsets[:-1]) for p in (1, 2))
        with np.errstate(all="ignore"):
            return self.roots**2 * queries * keys


def self_attention_block(x: WeightedTokens, y: WeightedTokens) -> FloatArray:
    out = np.empty((len(x), len(y)))
    column_groups = list(_groups(y))
    for rows, row_pieces in _groups(x):
        for columns, column_pieces in column_groups:
            moments = np.zeros((*out[rows, columns].shape, N_MOMENTS, 2))
            for a, b in product(row_pieces, column_pieces):
                checkpoint()
                add_moments(a.units @ b.units.T, a.bounds, a.weights, b.bounds, b.weights, moments)
            out[rows, columns] = combine_moments(moments)
    roots = np.outer(x.roots, y.roots)
    return out * roots * roots


class _Piece(NamedTuple):
    units: FloatArray
    weights: FloatArray
    bounds: IntArray


def _groups(x: WeightedTokens) -> Iterator[tuple[slice, list[_Piece]]]:
    """Yield small groups of sequences with their tokens. A long sequence comes in pieces."""
    for group in cut(np.diff(x.offsets) / _GROUP_TOKENS, 1.0, _GROUP_SEQUENCES):
        bounds = x.offsets[group.start : group.stop + 1]
        pieces = []
        for start in range(bounds[0], bounds[-1], _GROUP_TOKENS):
            part = slice(start, min(start + _GROUP_TOKENS, bounds[-1]))
            local_bounds = bounds.clip(start, part.stop) - start
            pieces.append(_Piece(x.units[part], x.weights[part], local_bounds))
        yield group, pieces
