"""Dot products and norms of tokens in either form: an array, or a `Lookup` in tables."""

from typing import Any, NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray, RealArray
from rfkernels._base.lookup import Lookup, Vectors, is_one_hot, jointly_dense
from rfkernels._simd import products
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import padded_zeros
from rfkernels._simd.vectors import LANES, filled, fma, load, store, total

LOOKUP_COST = 32  # Of a looked-up dot product, in multiply-adds of a matrix product.
_MOST_CANCELLATION = 4.0  # A dot product from tables loses the square of this in accuracy.
_COLUMNS = 15 * LANES  # Whose products with the distinct rows stay in cache.


class _Codes(NamedTuple):
    """The arrays of a sparse matrix in CSR form."""

    bounds: IntArray
    columns: IntArray
    weights: FloatArray

    @classmethod
    def of(cls, codes: Any) -> Self:
        return cls(codes.indptr.astype(np.int64), codes.indices.astype(np.int64), codes.data.copy())


class Tabulated(NamedTuple):
    """The dot products of x and y, as ``x @ table.T @ y.T`` with their sparse codes."""

    x: _Codes
    y: _Codes
    table: FloatArray  # (distinct rows of y, those of x), padded to whole vectors.


def tabulate(x: Vectors, y: Vectors) -> Tabulated | None:
    """The products of the distinct rows that x and y use, unless those are too many to pay."""
    x, y = Lookup.of(x), Lookup.of(y)
    (columns, x_codes), (rows, y_codes) = x.used, y.used
    share = 0.5 if x.is_one_hot else 1 - LOOKUP_COST / x.depth
    if x.products is None and len(rows) * len(columns) >= share * len(x) * len(y):
        return None
    table = padded_zeros(np.empty(0), len(rows), len(columns))
    if x.products is not None:
        _extract(x.products, rows.astype(np.int64), columns.astype(np.uint64), table)
    else:
        x, y = x.compacted(), y.compacted()
        vectors = table[y.n_symbols :, x.n_symbols : len(columns)]
        products.dot_products(y.directions(), x.directions(), vectors)
        if x.is_one_hot:
            table[np.intersect1d(y.symbols, x.symbols, True, return_indices=True)[1:]] = 1
    return Tabulated(_Codes.of(x_codes), _Codes.of(y_codes), table)


def dot_products(x: Vectors, y: Vectors, out: RealArray | None = None) -> RealArray:
    """``x @ y.T``, by the cheapest way."""
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
        return products.dot_products(x, y, out)
    out = np.empty((len(x), len(y))) if out is None else out
    if (tabulated := tabulate(x, y)) is not None:
        _write_products(tabulated, out)
    elif is_one_hot(x):
        products.dot_products(x.coordinates(), y.coordinates(), out)
        alphabet = x.compacted().symbols
        equal = (x.in_alphabet(alphabet) @ y.in_alphabet(alphabet).T).tocoo()
        out[equal.row, equal.col] += equal.data
    else:
        own, theirs = (each.astype(out.dtype, copy=False) for each in jointly_dense(x, y))
        products.dot_products(own, theirs, out)
    return out


@jit
def _extract(matrix: FloatArray, rows: IntArray, columns: RealArray, out: FloatArray) -> None:
    for i in range(len(rows)):
        source = matrix[rows[i]]
        for j in range(len(columns)):
            out[i, j] = source[columns[j]]


@jit
def _write_products(both: Tabulated, out: RealArray) -> None:
    distinct, rows = both.table.shape[1], padded_zeros(both.table, 1, _COLUMNS)
    spare, columns = padded_zeros(rows, LANES, distinct), padded_zeros(rows, distinct, _COLUMNS)
    for left in range(0, out.shape[1], _COLUMNS):
        width = min(_COLUMNS, out.shape[1] - left)
        expand_columns(both, left, width, spare, columns)
        for row in range(len(out)):
            combine_rows(both.x, row, row + 1, columns, rows)
            entries = out[row, left:]
            for column in range(width):
                entries[column] = rows[0, column]


@inlined
def expand_columns(
    both: Tabulated, left: int, width: int, spare: FloatArray, out: FloatArray
) -> None:
    """Write the products of the distinct rows of x with `width` tokens of y, from `left` on."""
    for start in range(0, width, LANES):
        count = min(LANES, width - start)
        combine_rows(both.y, left + start, left + start + count, both.table, spare)
        for row in range(len(out)):
            entries = out[row, start:]
            for column in range(count):
                entries[column] = spare[column, row]


@inlined
def combine_rows(codes: _Codes, top: int, bottom: int, matrix: FloatArray, out: FloatArray) -> None:
    """Write ``codes[top:bottom] @ matrix``. Both matrices are padded alike."""
    bounds, columns, weights = codes
    for row in range(top, bottom):
        entries = range(np.uint64(bounds[row]), np.uint64(bounds[row + 1]))
        for at in range(0, matrix.shape[1], LANES):
            sums = filled(matrix, 0.0)
            for entry in entries:
                sums = fma(load(matrix, columns[entry], at), weights[entry], sums)
            store(out, row - top, at, sums)


def normalise(tokens: Vectors) -> FloatArray:
    """Scale each token to unit length in place, and return the norms. A zero token stays zero."""
    if not isinstance(tokens, Lookup):
        return products.normalise(tokens)
    with np.errstate(all="ignore"):  # The kernel reports overflow.
        norms, is_sound = np.empty(len(tokens)), True
        for rows, part in tokens.parts():
            ones, codes = part.codes[:, : part.n_symbols], part.codes[:, part.n_symbols :]
            directions = part.directions(LANES)
            sizes = products.normalise(directions)
            codes.data *= sizes[codes.indices]
            _write_norms(_Codes.of(codes), directions, norms[rows])
            norms[rows] = np.hypot(norms[rows], (ones * ones).sum(axis=1) ** 0.5)
            is_sound &= bool((np.abs(np.log10(sizes[sizes > 0])) < 100).all())
            is_sound &= bool((abs(codes).sum(axis=1) <= _MOST_CANCELLATION * norms[rows]).all())
        if is_sound or tokens.is_one_hot:
            units = tokens.scaled(1 / np.where(norms, norms, np.inf))
        else:  # Each token becomes a row of its own.
            norms = products.normalise(dense := tokens.coordinates())
            units = Lookup.of(dense)
    tokens.__dict__ = vars(units)
    return norms


@jit
def _write_norms(codes: _Codes, units: FloatArray, out: FloatArray) -> None:
    """Those of the rows of ``codes @ units``, whose squares may be out of range."""
    bounds, columns, weights = codes
    for row in range(len(out)):
        entries, peak, squares = range(bounds[row], bounds[row + 1]), 1e-300, filled(out, 0.0)
        for entry in entries:
            peak = max(peak, abs(weights[entry]))
        for at in range(0, units.shape[1], LANES):
            sums = filled(out, 0.0)
            for entry in entries:
                sums = fma(load(units, columns[entry], at), weights[entry] * (1 / peak), sums)
            squares = fma(sums, sums, squares)
        out[row] = peak * np.sqrt(total(squares))
