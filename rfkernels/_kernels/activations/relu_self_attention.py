"""The ReLU kernel with every token as a query, by sums over pairs of tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, IntArray
from rfkernels._base.parts import Selection, cut, select_rows
from rfkernels._gram.batch import Advice, Batch
from rfkernels._kernels.attention.geometry import Directions
from rfkernels._kernels.attention.tokens import QueriesAndKeys
from rfkernels._kernels.scales import relative_weights, require_in_range
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.coefficients import EVEN_KAPPA, EVEN_TANGENT
from rfkernels._simd.functions import PARALLEL_GAP
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.products import dot_products, padded_zeros
from rfkernels._simd.vectors import filled, fma, lanes, largest, load, maximum, store, total, where

# Self-attention with the ReLU kernel, at the cost of pairs of tokens instead of quadruples.
#
# An entry is the sum over query pairs (cosine s, weight u) and key pairs (cosine t, weight u^2) of
# t kappa(s t). Writing kappa(rho) = rho/4 + sum of c_p rho^(2p) turns that into products of single
# sums of powers: sum of u s^(2p), times sum of u^2 t^(2p + 1). The tangent kernel has other
# coefficients, and more of them.

# The rows of the workspace. With w the squared cosine, the last three hold w^4, w^5 and w^6,
# and then their repeated squares.
_QUERY, _KEY, _W, _LOW, _CHAINS = 0, 1, 2, 3, (4, 5, 6)
_ROWS = 7

# Each step (p, row, left, right) makes w^p in `row` as the product of two other rows.
_STEPS = np.array(
    [(2, _LOW, _W, _W), (3, _LOW, _LOW, _W)]
    + [(4 + i, row, row - 1, _W) for i, row in enumerate(_CHAINS)]
    + [(7, _LOW, _CHAINS[-1], _W)]
    + [((4 + i) * 2**k, row, row, row) for k in range(1, 44) for i, row in enumerate(_CHAINS)]
)

# The slots of an array of sums: the parallel pairs, the term in rho, p = 0, p = 1, and the steps.
_PARALLEL, _LINEAR, _ZEROTH, _FIRST, _STEPPED = range(5)
# The coefficient of each slot.
KAPPA_POWERS, TANGENT_POWERS = np.r_[0, 1 / 4, EVEN_KAPPA], np.r_[0, 1 / 2, EVEN_TANGENT]

_NEGLIGIBLE = 1e-13
_CHUNK = 384  # Token pairs at a time, so that the workspace stays in the first-level cache.


class Piece(NamedTuple):
    """Unit tokens, with their norms relative to the largest in their sequence."""

    units: FloatArray
    weights: FloatArray
    offsets: IntArray


@jit
def add_power_sums(cosines: FloatArray, x: Piece, y: Piece, sums: FloatArray) -> None:
    """Add these tokens' share to `sums`, of shape (x sequences, y sequences, slots, 2)."""
    (_, x_weights, x_bounds), (_, y_weights, y_bounds) = x, y
    work = padded_zeros(cosines, _ROWS, max(_CHUNK, len(y_weights)) + lanes(cosines))
    for i in range(len(x_bounds) - 1):
        for j in range(len(y_bounds) - 1):
            left, right = y_bounds[j], y_bounds[j + 1]
            count = 0
            for row in range(x_bounds[i], x_bounds[i + 1]):
                for k in range(np.uint64(right - left)):
                    place, column = np.uint64(count + k), np.uint64(left + k)
                    work[_W, place] = cosines[row, column]
                    work[_QUERY, place] = x_weights[row] * y_weights[column]
                count += right - left
                if count + right - left > _CHUNK or row + 1 == x_bounds[i + 1]:
                    _add_chunk(work, count, sums[i, j])
                    count = 0


@inlined
def _add_chunk(work: FloatArray, count: int, sums: FloatArray) -> None:
    zero = filled(work, 0.0)
    store(work, _QUERY, count, zero)
    store(work, _W, count, zero)
    top = _add_lowest_sums(work, count, sums)
    # Once the largest w has died out, so have all the later sums.
    last_exponent = math.log(_NEGLIGIBLE) / math.log(max(top, _NEGLIGIBLE))
    for step in range(len(sums) - _STEPPED):
        if _STEPS[step, 0] > last_exponent:
            break
        row, left, right = _STEPS[step, 1], _STEPS[step, 2], _STEPS[step, 3]
        queries = keys = zero
        for k in range(0, count, lanes(work)):
            power = maximum(load(work, left, k) * load(work, right, k), 1e-100)  # No denormals.
            store(work, row, k, power)
            queries = fma(load(work, _QUERY, k), power, queries)
            keys = fma(load(work, _KEY, k), power, keys)
        sums[_STEPPED + step, 0] += total(queries)
        sums[_STEPPED + step, 1] += total(keys)


@inlined
def _add_lowest_sums(work: FloatArray, count: int, sums: FloatArray) -> float:
    """Turn cosines into w and key weights, and return the largest w that is left.

    Parallel tokens have w = 1 at every power. They are summed once and dropped, so that a
    repeated word does not keep its whole chunk running through all the steps.
    """
    top = filled(work, 0.0)
    queries_0 = keys_0 = queries_1 = keys_1 = top
    queries_linear = keys_linear = queries_parallel = keys_parallel = top
    for k in range(0, count, lanes(work)):
        cosines, queries = load(work, _W, k), load(work, _QUERY, k)
        weighted = queries * cosines
        keys, w = queries * weighted, cosines * cosines
        queries_linear, keys_linear = queries_linear + weighted, fma(keys, cosines, keys_linear)
        parallel = w > 1 - PARALLEL_GAP
        queries_parallel = queries_parallel + where(parallel, queries, 0.0)
        keys_parallel = keys_parallel + where(parallel, keys, 0.0)
        w = where(parallel, 0.0, w)
        queries_0, keys_0 = queries_0 + queries, keys_0 + keys
        queries_1, keys_1 = fma(queries, w, queries_1), fma(keys, w, keys_1)
        top = maximum(top, w)
        store(work, _W, k, w)
        store(work, _KEY, k, keys)
    for slot, queries, keys in (
        (_ZEROTH, queries_0, keys_0),
        (_FIRST, queries_1, keys_1),
        (_LINEAR, queries_linear, keys_linear),
        (_PARALLEL, queries_parallel, keys_parallel),
    ):
        sums[slot, 0] += total(queries)
        sums[slot, 1] += total(keys)
    return largest(top)  # type: ignore[no-any-return]


@jit
def combine_sums(sums: FloatArray, coefficients: FloatArray) -> FloatArray:
    """The entries, of shape (x sequences, y sequences), from their finished sums."""
    entries = np.empty(sums.shape[:2])
    for i in range(sums.shape[0]):
        for j in range(sums.shape[1]):
            own = sums[i, j]
            entry = 0.0
            for slot in (_LINEAR, _ZEROTH):
                entry += coefficients[slot] * own[slot, 0] * own[slot, 1]
            for slot in range(_FIRST, len(coefficients)):
                queries, keys = own[slot, 0] + own[_PARALLEL, 0], own[slot, 1] + own[_PARALLEL, 1]
                entry += coefficients[slot] * queries * keys
            entries[i, j] = entry
    return entries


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
