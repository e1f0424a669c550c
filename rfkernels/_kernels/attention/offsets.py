"""Kernels of several offsets from one set of dot products.

With its offset, a unit token is (a u, b), where u is the direction of the token itself. So a cosine
is a a' <u, u'> + b b'.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, RealArray
from rfkernels._base.parts import Selection, row_parts
from rfkernels._gram.batch import Advice, Batch
from rfkernels._kernels.attention.geometry import Pairs
from rfkernels._kernels.attention.pair_batches import PANEL_PAIRS, OneQuery, Side
from rfkernels._kernels.attention.pair_loop import Cosines
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.jit import jit

_SIDE = 1400  # A side. Two panels of cosines are held, of 16 MB each.


def without_directions(batch: OneQuery) -> OneQuery:
    """Keep only the a and the b of each token."""

    def parts(units: RealArray) -> RealArray:
        lengths = np.sqrt(np.einsum("ij,ij->i", units[:, :-1], units[:, :-1], dtype=np.float64))
        return np.column_stack([lengths, units[:, -1]]).astype(units.dtype)

    pairs, factors = batch.whole
    pairs = pairs._replace(queries=parts(pairs.queries), keys=parts(pairs.keys))
    return OneQuery(batch.sums, batch.dtype, batch.advice, Side(pairs, factors))


@dataclass
class SeveralOffsets(Batch):
    """Its outputs are those of its `members`, one after another."""

    bare: OneQuery  # The tokens at offset 0, with no sums.
    members: list[OneQuery]  # As `without_directions` leaves them.
    dtype: FloatType
    advice: Advice

    @classmethod
    def of(cls, bare: Pairs, members: list[OneQuery]) -> Self:
        dtype, advice, working = members[0].dtype, Advice(), members[0].whole.pairs.keys.dtype
        return cls(
            OneQuery([], dtype, advice, Side(bare.astype(working), [])), members, dtype, advice
        )

    @property
    def outputs(self) -> tuple[int, ...]:
        return (sum(len(member.sums) for member in self.members),)

    @property
    def loads(self) -> FloatArray:
        return self.bare.loads * (PANEL_PAIRS / _SIDE)

    def __len__(self) -> int:
        return len(self.bare)

    def __getitem__(self, selection: Selection) -> Self:
        members = [member[selection] for member in self.members]
        return type(self)(self.bare[selection], members, self.dtype, self.advice)

    def block(self, other: Self) -> FloatArray:
        out = np.zeros((*self.outputs, len(self), len(other)))
        for columns in row_parts(len(other.bare.whole.pairs.keys), 1, _SIDE):
            for rows in row_parts(len(self.bare.whole.pairs.keys), 1, _SIDE):
                self._add_panel(rows, other, columns, out)
        return out

    def _add_panel(self, rows: slice, other: Self, columns: slice, out: FloatArray) -> None:
        bare = Cosines.between(self.bare.side(rows, []).pairs, other.bare.side(columns, []).pairs)
        shared, outputs = Cosines(*map(np.empty_like, bare)), iter(out)
        for own, theirs in zip(self.members, other.members, strict=True):
            summands = own.against(theirs)
            x, y = own.side(rows, summands), theirs.side(columns, theirs.against(own))
            _add_offset(bare.queries, x.pairs.queries, y.pairs.queries, shared.queries)
            _add_offset(bare.keys, x.pairs.keys, y.pairs.keys, shared.keys)
            for summand, x_factors, y_factors in zip(summands, x.factors, y.factors, strict=True):
                checkpoint()
                summand.loop(x.pairs, x_factors, y.pairs, y_factors, shared, next(outputs))


@jit
def _add_offset(bare: RealArray, rows: RealArray, columns: RealArray, out: RealArray) -> None:
    a, b = columns[:, 0].copy(), columns[:, 1].copy()
    for i in range(len(rows)):
        own_a, own_b = rows[i, 0], rows[i, 1]
        for j in range(len(a)):
            out[i, j] = own_a * a[j] * bare[i, j] + own_b * b[j]
