"""Kernels of several offsets from one set of dot products.

With its offset, a unit token is (a u, b), where u is the direction of the token itself. So a cosine
is a a' <u, u'> + b b'.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, RealArray
from rfkernels._base.lookup import Lookup
from rfkernels._base.parts import Selection, row_parts
from rfkernels._base.samples import Samples
from rfkernels._gram.batch import Advice, Batch
from rfkernels._kernels.attention.activation import prepare_pairs
from rfkernels._kernels.attention.geometry import one_query_pairs, split_tokens
from rfkernels._kernels.attention.pair_batches import PANEL_PAIRS, OneQuery, Side
from rfkernels._kernels.attention.pair_loop import Cosines
from rfkernels._kernels.attention.terms import Output
from rfkernels._kernels.base import Request
from rfkernels._kernels.several import log_scales_of, pack_resolutions
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.jit import jit

NARROWEST_SHARED = 48  # Below this d, a loop takes its own dot products faster than it reads them.
_SIDE = 1400  # A side. Two panels of cosines are held, of 16 MB each.


class PairTerm(NamedTuple):
    """A kernel that is a sum over the pairs of one query."""

    query: str
    offset: float
    output: Output
    advice: Advice

    @property
    def family(self) -> tuple[str, bool]:
        return self.query, self.output.summand.needs_float64

    @staticmethod
    def prepare_all(terms: list["PairTerm"], samples: Samples, request: Request) -> Batch:
        """The batch of all these kernels. Terms of one offset must be neighbours."""

        def prepare(alike: list[PairTerm]) -> Any:
            tokens = split_tokens(samples, alike[0].query, False, alike[0].offset, request.name)
            return prepare_pairs(tokens, [term.output for term in alike], alike[0].advice, request)

        bare = split_tokens(samples, terms[0].query, False, 0.0, request.name)
        if bare.shares_keys or isinstance(bare.keys, Lookup):
            members, directions = [prepare([term]) for term in terms], None
        else:
            by_offset = groupby(terms, lambda term: term.offset)
            members = [_without_directions(prepare(list(alike))) for _, alike in by_offset]
            pairs = one_query_pairs(bare)[0].astype(members[0].whole.pairs.keys.dtype)
            directions = OneQuery([], Side(pairs, []), dtype=request.dtype)
        batch = SeveralOffsets(directions, members, dtype=request.dtype)
        warnings = tuple(each for member in members for each in member.warnings)
        resolutions = [each.summand.resolution for member in members for each in member.sums]
        resolution = pack_resolutions(resolutions)
        if request.rescalable:
            batch = replace(batch, log_scales=np.vstack([log_scales_of(each) for each in members]))
        return replace(batch, advice=terms[0].advice, warnings=warnings, resolution=resolution)


def _without_directions(batch: OneQuery) -> OneQuery:
    """Reduce each unit token (a u, b) to (a, b)."""

    def parts(units: RealArray) -> RealArray:
        lengths = np.sqrt(np.einsum("ij,ij->i", units[:, :-1], units[:, :-1], dtype=np.float64))
        return np.column_stack([lengths, units[:, -1]]).astype(units.dtype)

    pairs, factors = batch.whole
    pairs = pairs._replace(queries=parts(pairs.queries), keys=parts(pairs.keys))
    return replace(batch, whole=Side(pairs, factors))


@dataclass
class SeveralOffsets(Batch):
    """Kernels that share dot products. Its outputs are those of its `members`, in order.

    `Tokens`, and several queries to a set of keys, share nothing: each member is then one kernel.
    """

    bare: OneQuery | None  # The shared tokens at offset 0, with no sums.
    members: list[OneQuery]  # If there is `bare`, as `_without_directions` leaves them.

    @property
    def outputs(self) -> tuple[int, ...]:
        return (sum(len(member.sums) for member in self.members),)

    @property
    def loads(self) -> FloatArray:
        return self.members[0].loads * (1 if self.bare is None else PANEL_PAIRS / _SIDE)

    def __len__(self) -> int:
        return len(self.members[0])

    def __getitem__(self, selection: Selection) -> Self:
        bare = None if self.bare is None else self.bare[selection]
        return replace(self, bare=bare, members=[member[selection] for member in self.members])

    def diagonal(self) -> FloatArray:
        if self.bare is None:
            return np.stack([member.diagonal() for member in self.members])
        return super().diagonal()

    def block(self, other: Self) -> FloatArray:
        if self.bare is None or other.bare is None:
            both = zip(self._apart(), other._apart(), strict=True)
            return np.stack([x.block(y) for x, y in both])
        out = np.zeros((*self.outputs, len(self), len(other)))
        for columns in row_parts(len(other.bare.whole.pairs.keys), 1, _SIDE):
            for rows in row_parts(len(self.bare.whole.pairs.keys), 1, _SIDE):
                x, y = self.bare.side(rows, []).pairs, other.bare.side(columns, []).pairs
                self._add_panel(rows, other, columns, Cosines.between(x, y, x.keys.dtype), out)
        return out

    def _apart(self) -> Iterator[OneQuery]:
        """A batch for each kernel, with whole tokens."""

        def restored(units: RealArray, parts: RealArray) -> RealArray:
            return np.column_stack([units[:, :-1] * parts[:, :1], parts[:, 1]])

        if self.bare is None:
            yield from self.members
            return
        bare = self.bare.whole.pairs
        for member in self.members:
            pairs, factors = member.whole
            queries, keys = restored(bare.queries, pairs.queries), restored(bare.keys, pairs.keys)
            for output, own in zip(member.sums, factors, strict=True):
                side = Side(pairs._replace(queries=queries, keys=keys), [own])
                yield OneQuery([output], side, dtype=self.dtype)

    def _add_panel(
        self, rows: slice, other: Self, columns: slice, bare: Cosines, out: FloatArray
    ) -> None:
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
