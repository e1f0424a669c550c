"""The ReLU kernel with every token as a query, by sums over pairs of tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rfkernels._checks import FloatArray, IntArray
from rfkernels._kernels.scales import directions, relative_weights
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
        with np.errstate(all="ignore"):  # The caller reports overflow.
            units, norms = directions(tokens)
            weights, log_peaks = relative_weights(np.log(norms), offsets)
            roots = np.exp(1.5 * log_peaks + np.log(weight_variance) / 4) / np.diff(offsets)
        weights[weights < 1e-40] = 0  # Their products would be denormal.
        return cls(units, weights, offsets, roots)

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
            for row_units, *row_layout in row_pieces:
                for column_units, *column_layout in column_pieces:
                    checkpoint()
                    add_moments(row_units @ column_units.T, *row_layout, *column_layout, moments)
            out[rows, columns] = combine_moments(moments)
    roots = np.outer(x.roots, y.roots)
    return out * roots * roots


def _groups(x: WeightedTokens) -> Iterator[tuple[slice, list[tuple[Any, Any, Any]]]]:
    """Yield groups of sequences as (units, bounds, weights). A long sequence comes in pieces."""
    for group in cut(np.diff(x.offsets) / _GROUP_TOKENS, 1.0, _GROUP_SEQUENCES):
        bounds = x.offsets[group.start : group.stop + 1]
        pieces = []
        for start in range(bounds[0], bounds[-1], _GROUP_TOKENS):
            stop = min(start + _GROUP_TOKENS, bounds[-1])
            pieces.append(
                (x.units[start:stop], bounds.clip(start, stop) - start, x.weights[start:stop])
            )
        yield group, pieces
