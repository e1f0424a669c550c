"""The ReLU kernel with every token as a query, by sums over pairs of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType
from rfkernels._base.parts import Selection, cut, select_rows
from rfkernels._gram.batch import Advice, Batch
from rfkernels._kernels.activations.relu_powers import Piece, add_power_sums, combine_sums
from rfkernels._kernels.attention.geometry import Directions
from rfkernels._kernels.attention.tokens import QueriesAndKeys
from rfkernels._kernels.scales import relative_weights, require_in_range
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.products import dot_products

# The cosines of two groups, and their power sums, stay in cache.
_GROUP_TOKENS = 256
_GROUP_SEQUENCES = 16
_TILE_TOKENS = 1024


@dataclass
class SelfAttention(Batch):
    """It works in float64, whatever the type of the result."""

    tokens: Piece
    roots: FloatArray  # The square root of each sequence's scale.
    coefficients: FloatArray  # Of the powers.
    dtype: FloatType
    advice: Advice

    @classmethod
    def of(
        cls,
        tokens: QueriesAndKeys,
        variance: float,
        coefficients: FloatArray,
        advice: Advice,
        name: str,
        dtype: FloatType,
    ) -> Self:
        """Take over `tokens`, which are overwritten."""
        units, log_norms, offsets = Directions.of(tokens.keys, tokens.key_offsets)
        with np.errstate(all="ignore"):  # Overflow is reported below.
            weights, log_peaks = relative_weights(log_norms, offsets)
            weights[weights < 1e-40] = 0  # Their products would be denormal.
            roots = np.exp(1.5 * log_peaks + np.log(variance) / 4) / np.diff(offsets)
            as_queries, as_keys = (np.add.reduceat(weights**p, offsets[:-1]) for p in (1, 2))
            require_in_range(roots**2 * as_queries * as_keys, dtype, name, advice.overflow)
        return cls(Piece(units, weights, offsets), roots, coefficients, dtype, advice)

    @property
    def loads(self) -> FloatArray:
        return np.diff(self.tokens.offsets) / _TILE_TOKENS

    def __len__(self) -> int:
        return len(self.roots)

    def __getitem__(self, selection: Selection) -> Self:
        rows, offsets = select_rows(self.tokens.offsets, selection)
        tokens = Piece(self.tokens.units[rows], self.tokens.weights[rows], offsets)
        return replace(self, tokens=tokens, roots=self.roots[selection])

    def block(self, other: Self) -> FloatArray:
        out, groups = np.empty((len(self), len(other))), product(self._groups(), other._groups())
        for (rows, row_pieces), (columns, column_pieces) in groups:
            sums = np.zeros((*out[rows, columns].shape, len(self.coefficients), 2))
            for a, b in product(row_pieces, column_pieces):
                checkpoint()
                add_power_sums(dot_products(a.units, b.units), a, b, sums)
            out[rows, columns] = combine_sums(sums, self.coefficients)
        roots = np.outer(self.roots, other.roots)
        return out * roots * roots

    def _groups(self) -> Iterator[tuple[slice, list[Piece]]]:
        """Yield small groups of sequences with their tokens. A long sequence comes in pieces."""
        units, weights, offsets = self.tokens
        for group in cut(np.diff(offsets) / _GROUP_TOKENS, 1.0, _GROUP_SEQUENCES):
            bounds, pieces = offsets[group.start : group.stop + 1], []
            for start in range(bounds[0], bounds[-1], _GROUP_TOKENS):
                part = slice(start, min(start + _GROUP_TOKENS, bounds[-1]))
                within = bounds.clip(start, part.stop) - start
                pieces.append(Piece(units[part], weights[part], within))
            yield group, pieces
