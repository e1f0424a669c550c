"""`Lookup`: tokens as weighted sums of rows of tables, in place of their dense array."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import scipy  # Its sparse arrays are slow to load, and do so on first use.
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, IntArray, RealArray
from rfkernels._base.parts import cut, offsets_of

Vectors = Any  # An array of shape (tokens, d), or a `Lookup` that stands for one.

_NUMBERS_HELD = 2**21


class Embedding(NamedTuple):
    """Vectors that lie in a token's coordinates from `start` on.

    With no coordinates, it stands for one-hot symbols: a direction for each, shared with no other.
    """

    vectors: RealArray
    start: int = 0
    symbols: NDArray[Any] | None = None  # The names of the rows, sorted. By default their numbers.
    source: Any = None  # A tensor or nn.Embedding that may be trained. `vectors` are a past copy.

    @property
    def stop(self) -> int:
        return self.start + int(self.vectors.shape[1])

    @property
    def tensor(self) -> Any:
        """That of its `source`, if it has one."""
        return getattr(self.source, "weight", self.source)

    def select(self, rows: IntArray) -> Embedding:
        symbols = rows if self.symbols is None else self.symbols[rows]
        return Embedding(self.vectors[rows], self.start, symbols)


@dataclass(eq=False)
class Lookup:
    """Tokens as `codes` times the rows of all `tables`, of which only the first can be one-hot."""

    codes: scipy.sparse.csr_array  # (tokens, rows of the tables)
    tables: tuple[Embedding, ...]
    products: FloatArray | None = None  # Of the rows of the one `Lookup` it will meet, and these.

    @classmethod
    def of(cls, tokens: Vectors) -> Lookup:
        if isinstance(tokens, Lookup):
            return tokens
        return cls.at(Embedding(tokens), range(len(tokens)))

    @classmethod
    def at(cls, table: Embedding, rows: Any, weights: Any = 1.0) -> Lookup:
        """These rows of `table`, times their weights. A negative row gives a zero token."""
        rows = np.asarray(rows, dtype=np.int64)
        weights, kept = np.broadcast_to(np.asarray(weights, float), len(rows)), rows >= 0
        parts = weights[kept], rows[kept], offsets_of(kept)
        return cls(scipy.sparse.csr_array(parts, shape=(len(rows), len(table.vectors))), (table,))

    @property
    def is_one_hot(self) -> bool:
        return self.tables[0].stop == 0

    @property
    def symbols(self) -> NDArray[Any]:
        """The names of the one-hot directions."""
        return np.asarray(self.tables[0].symbols)

    @property
    def n_symbols(self) -> int:
        """The number of one-hot directions."""
        return len(self.tables[0].vectors) * self.is_one_hot

    @property
    def depth(self) -> int:
        """The number of coordinates beside the one-hot directions."""
        return max(table.stop for table in self.tables)

    @property
    def shape(self) -> tuple[int, int]:
        """All one-hot directions count as one coordinate, so that batches agree on it."""
        return len(self), self.depth + self.is_one_hot

    def __len__(self) -> int:
        return int(self.codes.shape[0])

    def __getitem__(self, rows: Any) -> Lookup:
        return replace(self, codes=self.codes[rows])

    def __add__(self, other: Lookup) -> Lookup:
        codes = scipy.sparse.hstack([self.codes, other.codes], "csr")
        return Lookup(codes, self.tables + other.tables)

    def means(self, offsets: IntArray) -> Lookup:
        """The mean token of each sequence."""
        parts = np.ones(len(self)), np.arange(len(self)), offsets
        sums = scipy.sparse.csr_array(parts, shape=(len(offsets) - 1, len(self))) @ self.codes
        return Lookup(sums.sorted_indices(), self.tables).scaled(1 / np.diff(offsets))

    def __reduce__(self) -> tuple[Any, ...]:
        small = self.compacted()  # A chunk goes to a worker without the whole vocabulary.
        return Lookup, (small.codes, small.tables)

    def copy(self) -> Lookup:
        return replace(self, codes=self.codes.copy())

    def astype(self, dtype: object, copy: bool = False) -> Lookup:
        return self  # Only its dot products are rounded.

    def scaled(self, factors: FloatArray) -> Lookup:
        """Each token times its factor."""
        twin = self.copy()
        twin.codes.data *= np.repeat(factors, np.diff(twin.codes.indptr))
        return twin

    @cached_property
    def used(self) -> tuple[IntArray, scipy.sparse.csr_array]:
        """The columns of `codes` that occur, and the codes with only those."""
        codes = self.codes
        columns, indices = np.unique(codes.indices, return_inverse=True)
        shape = len(self), len(columns)
        return columns, scipy.sparse.csr_array((codes.data, indices, codes.indptr), shape=shape)

    def compacted(self) -> Lookup:
        """The same tokens, with only the rows of the tables that they use."""
        columns, codes = self.used
        starts = offsets_of(np.array([len(table.vectors) for table in self.tables]))
        parts = np.split(columns, columns.searchsorted(starts[1:-1]))
        both = zip(self.tables, parts, starts, strict=False)
        return Lookup(codes, tuple(table.select(rows - start) for table, rows, start in both))

    def parts(self) -> Iterator[tuple[slice, Lookup]]:
        """Yield a few tokens at a time, compacted, so that their vectors take little room."""
        loads = np.maximum(np.diff(self.codes.indptr), 1) * self.shape[1] / _NUMBERS_HELD
        return ((rows, self[rows].compacted()) for rows in cut(loads, 1.0, len(self)))

    def directions(self, lanes: int = 1) -> FloatArray:
        """The rows of all tables but a one-hot one, of length `depth` padded to whole `lanes`."""
        tables = self.tables[self.is_one_hot :]
        starts = offsets_of(np.array([len(table.vectors) for table in tables], np.int64))
        rows = np.zeros((starts[-1], -(-self.depth // lanes) * lanes))
        for table, top in zip(tables, starts, strict=False):
            rows[top : top + len(table.vectors), table.start : table.stop] = table.vectors
        return rows

    def coordinates(self) -> FloatArray:
        """The dense tokens without their one-hot directions, of shape (tokens, depth)."""
        out = np.empty((len(self), self.depth))
        for rows, part in self.parts():
            out[rows] = part.codes[:, part.n_symbols :] @ part.directions()
        return out

    def in_alphabet(self, alphabet: NDArray[Any]) -> scipy.sparse.csr_array:
        """The one-hot directions, with a column for each of these sorted symbols."""
        own = self.codes[:, : self.n_symbols].tocoo()
        kind = np.result_type(alphabet, self.symbols)  # Characters may meet words.
        alphabet, symbols = alphabet.astype(kind), self.symbols[own.col].astype(kind)
        places = alphabet.searchsorted(symbols)
        known = np.flatnonzero(places < len(alphabet))
        known = known[alphabet[places[known]] == symbols[known]]
        entries = own.data[known], (own.row[known], places[known])
        return scipy.sparse.csr_array(entries, shape=(len(self), len(alphabet)))


def is_one_hot(tokens: Vectors) -> bool:
    return isinstance(tokens, Lookup) and tokens.is_one_hot


def appended(tokens: Vectors, vectors: FloatArray, rows: Any = 0, weights: Any = 1.0) -> Vectors:
    """A copy with further coordinates: for each token a row of `vectors`, times its weight."""
    if isinstance(tokens, Lookup):
        table = Embedding(vectors, tokens.depth)
        return tokens + Lookup.at(table, np.broadcast_to(rows, len(tokens)), weights)
    extended = np.empty((len(tokens), (d := tokens.shape[1]) + vectors.shape[1]))
    extended[:, :d], extended[:, d:] = tokens, vectors[rows] * np.reshape(weights, (-1, 1))
    return extended


def jointly_dense(*parts: Vectors) -> list[FloatArray]:
    """A few tokens as arrays, in coordinates that hold only among these `parts`."""
    if not is_one_hot(parts[0]):
        return [each.coordinates() if isinstance(each, Lookup) else each for each in parts]
    alphabet = reduce(np.union1d, (each.compacted().symbols for each in parts))
    return [np.hstack([each.in_alphabet(alphabet).toarray(), each.coordinates()]) for each in parts]


def stacked(first: Vectors, second: Vectors) -> Vectors:
    """The tokens of one and then the other. Two of `Lookup` must have the same tables."""
    if isinstance(first, Lookup):
        return Lookup(scipy.sparse.vstack([first.codes, second.codes], "csr"), first.tables)
    return np.concatenate([first, second])


def signatures(tokens: Vectors) -> FloatArray:
    """An array whose rows are equal where the tokens are."""
    if not isinstance(tokens, Lookup):
        return np.asarray(tokens)
    columns, codes = tokens.used
    return np.asarray(codes @ np.random.default_rng(0).normal(size=(len(columns), 3)))
