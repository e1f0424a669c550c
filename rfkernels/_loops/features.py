"""The features of sampled attention heads, as three small products a block of heads.

A query times a head's weights is a probe; keys times probes are scores; and the activated scores
times the keys are the features. Heads lie side by side in vector lanes, which keeps the lanes full
for any number of keys.
"""

import math
from typing import NamedTuple

import numpy as np

from rfkernels._checks import FloatArray, IntArray
from rfkernels._loops.functions import exp2
from rfkernels._loops.jit import inlined, jit
from rfkernels._loops.products import BLAS_DEPTH, padded_zeros
from rfkernels._loops.vectors import (
    VECTOR_BYTES,
    Vector,
    filled,
    fma,
    load,
    maximum,
    store,
    total,
    where,
)

LANES = VECTOR_BYTES // 8

_LOG2_E = math.log2(math.e)

# Queries, the offsets of each sequence's queries, and the same for keys.
Tokens = tuple[FloatArray, IntArray, FloatArray, IntArray]


class _Block(NamedTuple):
    """How to treat a block of heads, and the workspace for it."""

    n_heads: int
    exponential: bool
    scale: float
    column: int  # Where its features start.
    attention: FloatArray  # (keys, LANES)
    spare: FloatArray  # (2, LANES)


@jit
def attend(
    tokens: Tokens,
    start: int,
    stop: int,
    weights: FloatArray,
    n_heads: int,
    exponential: bool,
    scale: float,
    out: FloatArray,
    column: int,
) -> bool:
    """Write the share of queries start:stop in `scale` times the features, from `column` on.

    A sequence's first query overwrites its row of `out`, and the others add to it. Entry (a, j) of
    head ``LANES * b + lane`` is ``weights[b, a, LANES * j + lane]``. Returns whether every
    feature is finite.
    """
    queries, query_offsets, _, key_offsets = tokens
    size = queries.shape[1]
    longest = 0
    for sequence in range(_owner(query_offsets, start), _owner(query_offsets, stop - 1) + 1):
        longest = max(longest, key_offsets[sequence + 1] - key_offsets[sequence])

    # A batch of probes is to stay in cache, unless BLAS wants a larger one.
    batch = min(256 if size > BLAS_DEPTH else 12, stop - start)
    workspace = padded_zeros(queries, batch, size * LANES)
    attention, spare = padded_zeros(queries, longest, LANES), padded_zeros(queries, 2, LANES)
    finite = True
    for top in range(start, stop, batch):
        probes = workspace[: stop - top]
        first = _owner(query_offsets, top)
        for b in range(len(weights)):
            if size > BLAS_DEPTH:
                np.dot(queries[top : top + len(probes)], weights[b], probes)
            else:
                _find_probes(queries[top : top + len(probes)], weights[b], probes)
            heads, left = min(n_heads - b * LANES, LANES), column + b * LANES * size
            block = _Block(heads, exponential, scale, left, attention, spare)
            finite &= _use_probes(tokens, first, top, probes, block, out)
    return finite


@jit
def _owner(query_offsets: IntArray, query: int) -> int:
    return int(np.searchsorted(query_offsets, query, "right")) - 1


@inlined
def _two_rows(
    left: FloatArray, top: int, bottom: int, depth: int, right: FloatArray, first: int, step: int
) -> tuple[Vector, Vector]:
    """Two rows of `left` times the `depth` vectors at right.flat[first], [first + step], ...

    Two rows share each load. Callers do an odd last row twice.
    """
    upper = lower = filled(right, 0.0)
    for k in range(depth):
        factor = load(right, 0, first + k * step)
        upper = fma(left[top, k], factor, upper)
        lower = fma(left[bottom, k], factor, lower)
    return upper, lower


@inlined
def _find_probes(queries: FloatArray, weights: FloatArray, probes: FloatArray) -> None:
    size, width = weights.shape
    for column in range(0, width, LANES):  # Outermost, to fetch each weight once for the batch.
        for top in range(0, len(queries), 2):
            bottom = min(top + 1, len(queries) - 1)
            upper, lower = _two_rows(queries, top, bottom, size, weights, column, width)
            store(probes, top, column, upper)
            store(probes, bottom, column, lower)


@inlined
def _use_probes(
    tokens: Tokens, sequence: int, top: int, probes: FloatArray, block: _Block, out: FloatArray
) -> bool:
    """Go through the sequences that own the probes, the first of which is that of query `top`."""
    _, query_offsets, all_keys, key_offsets = tokens
    query, bottom, finite = top, top + len(probes), True
    while query < bottom:
        own_start, own_stop = query_offsets[sequence], query_offsets[sequence + 1]
        keys = all_keys[key_offsets[sequence] : key_offsets[sequence + 1]]
        end, share = min(own_stop, bottom), block.scale / (len(keys) * (own_stop - own_start))
        _find_attention(keys, probes[query - top : end - top], share, block)
        finite &= _weigh_keys(keys, block, query > own_start, out[sequence, block.column :])
        query, sequence = end, sequence + 1
    return finite


@inlined
def _find_attention(keys: FloatArray, probes: FloatArray, share: float, block: _Block) -> None:
    """Give each key `share` times the sum of its activated scores."""
    size, attention = keys.shape[1], block.attention
    for probe in range(len(probes)):
        for top in range(0, len(keys), 2):
            bottom = min(top + 1, len(keys) - 1)
            upper, lower = _two_rows(keys, top, bottom, size, probes, probe * size * LANES, LANES)
            upper = _activate(upper, block.exponential) * share
            lower = _activate(lower, block.exponential) * share
            if probe > 0:
                upper, lower = upper + load(attention, top, 0), lower + load(attention, bottom, 0)
            store(attention, top, 0, upper)
            store(attention, bottom, 0, lower)


@inlined
def _activate(scores: Vector, exponential: bool) -> Vector:
    # The order of the operands keeps a score of NaN from turning into a number.
    if exponential:
        powers = scores * _LOG2_E
        return where(filled(powers, 1023.0) > powers, exp2(powers), math.inf)
    return maximum(0.0, scores)


@inlined
def _weigh_keys(keys: FloatArray, block: _Block, add: bool, out: FloatArray) -> bool:
    """Write attention.T @ keys to `out`, head after head, and tell whether it is finite."""
    n_keys, size = keys.shape
    whole = size - size % LANES
    zeros = filled(keys, 0.0)  # Times 0, an infinity becomes NaN.

    # Whole vectors of a head's coordinates go straight to their place.
    for top in range(0, block.n_heads, 2):
        bottom = min(top + 1, block.n_heads - 1)
        for column in range(0, whole, LANES):
            upper, lower = _two_rows(block.attention.T, top, bottom, n_keys, keys, column, size)
            above, below = top * size + column, bottom * size + column
            if add:
                upper, lower = upper + load(out, above), lower + load(out, below)
            store(out, above, upper)
            store(out, below, lower)
            zeros = fma(upper + lower, 0.0, zeros)

    # The coordinates left over would not fill a vector, so heads do, and are then dealt out.
    for top in range(whole, size, 2):
        bottom = min(top + 1, size - 1)
        upper, lower = _two_rows(keys.T, top, bottom, n_keys, block.attention, 0, LANES)
        store(block.spare, 0, 0, upper)
        store(block.spare, 1, 0, lower)
        zeros = fma(upper + lower, 0.0, zeros)
        for j in range(top, bottom + 1):
            values, places = block.spare[j - top], out[j:]
            for head in range(block.n_heads):
                place = np.uint64(head * size)  # Unsigned, to skip the test for a negative index.
                places[place] = values[head] + (places[place] if add else 0.0)
    return bool(total(zeros) == 0)
