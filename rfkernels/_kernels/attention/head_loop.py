"""The features of sampled attention heads, as three small products for each vector of heads.

A query times a head's weights is a probe; keys times probes are scores; and the activated scores
times the keys are the features. Heads lie side by side in vector lanes, which keeps the lanes full
for any number of keys.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._simd.functions import group_of
from rfkernels._simd.jit import address_of, callee, inlined, jit
from rfkernels._simd.products import BLAS_DEPTH, multiply_address, padded_zeros, two_rows
from rfkernels._simd.vectors import LANES, Vector, call, filled, fma, load, store, total


class Attending(NamedTuple):
    """Queries and keys, as the loop takes them."""

    queries: FloatArray
    query_offsets: IntArray  # By sample.
    keys: FloatArray
    spans: IntArray  # (queries, 2): the start and the stop of the keys that each one sees.


class Heads(NamedTuple):
    weights: FloatArray  # Entry (a, j) of head LANES * v + lane is at [v, a, LANES * j + lane].
    number: int
    scale: float  # Of the features.
    column: int  # Where the features start.


class _HeadVector(NamedTuple):
    """Up to one head for each lane, and their workspace."""

    n_heads: int
    scale: float
    column: int
    probes: FloatArray  # (queries, (d + 1) * LANES)
    attention: FloatArray  # (keys, LANES)
    spare: FloatArray  # (keys, or at least 2, LANES)


Activate = Callable[[Vector], Vector]
Attend = Callable[[Activate, FloatArray, FloatArray, float, FloatArray, FloatArray], None]
HeadLoop = Callable[[Attending, int, int, Heads, FloatArray], bool]


def head_loop(activate: Activate, attend: Attend | None = None) -> HeadLoop:
    """Make the loop that writes the share of the queries start:stop in the features of `heads`.

    `activate` must not turn a score of NaN into a number. A sample's first query overwrites its
    row of `out`, and the others add to it. The loop returns whether every feature is finite.
    `attend` replaces `_find_attention`, if a key's weight depends on the other keys' scores.
    """
    find_attention = attend or _find_attention

    def attend_to(
        keys: FloatArray, probes: FloatArray, share: float, spare: FloatArray, out: FloatArray
    ) -> None:
        find_attention(activate, keys, probes, share, spare, out)

    compiled = callee(attend_to, named_after=inlined(activate))

    @wraps(activate)
    def loop(tokens: Attending, *others: Any) -> bool:
        dtype, size = tokens.keys.dtype, tokens.keys.shape[1]
        addresses = multiply_address(dtype, size), address_of(compiled, dtype, 2, 2, 0, 2, 2)
        return _write_features(*addresses, tokens, *others)

    return loop


@jit
def _write_features(
    multiply: int, attend: int, x: Attending, start: int, stop: int, heads: Heads, out: FloatArray
) -> bool:
    queries, _, _, spans = x
    size, longest = queries.shape[1], 2
    for query in range(start, stop):
        longest = max(longest, spans[query, 1] - spans[query, 0])

    # The probes in hand are to stay in cache, unless BLAS wants more at once.
    height = min(256 if size > BLAS_DEPTH else 12, stop - start)
    workspace = padded_zeros(queries, height, size * LANES)
    attention, spare = padded_zeros(queries, longest, LANES), padded_zeros(queries, longest, LANES)
    finite = True
    for top in range(start, stop, height):
        probes = workspace[: stop - top]
        for v in range(len(heads.weights)):
            call(multiply, queries[top : top + len(probes)], heads.weights[v], probes)
            count, left = min(heads.number - v * LANES, LANES), heads.column + v * LANES * size
            vector = _HeadVector(count, heads.scale, left, probes, attention, spare)
            finite &= _use_probes(attend, x, top, vector, out)
    return finite


@inlined
def _use_probes(attend: int, x: Attending, top: int, heads: _HeadVector, out: FloatArray) -> bool:
    """Go through the samples that own the probes, the first of which is that of query `top`."""
    _, query_offsets, all_keys, spans = x
    sample = group_of(query_offsets, top)
    query, bottom, finite = top, top + len(heads.probes), True
    while query < bottom:
        own_start, own_stop = query_offsets[sample], query_offsets[sample + 1]
        keys = all_keys[spans[query, 0] : spans[query, 1]]
        # Queries that see the same keys go together, and causal ones alone.
        end = min(own_stop, bottom) if spans[query, 1] == spans[own_stop - 1, 1] else query + 1
        share = heads.scale / (len(keys) * (own_stop - own_start))
        probes = heads.probes[query - top : end - top]
        call(attend, keys, probes, share, heads.spare, heads.attention)
        finite &= _weigh_keys(keys, heads, query > own_start, out[sample, heads.column :])
        query, sample = end, sample + (end == own_stop)
    return finite


@inlined
def _find_attention(
    activate: Activate, keys: FloatArray, probes: FloatArray, share: float, _: Any, out: FloatArray
) -> None:
    """Give each key `share` times the sum of its activated scores."""
    size = keys.shape[1]
    for probe in range(len(probes)):
        for top in range(0, len(keys), 2):
            bottom = min(top + 1, len(keys) - 1)
            upper, lower = two_rows(keys, top, bottom, size, probes, probe * size * LANES, LANES)
            upper, lower = activate(upper) * share, activate(lower) * share
            if probe > 0:
                upper, lower = upper + load(out, top, 0), lower + load(out, bottom, 0)
            store(out, top, 0, upper)
            store(out, bottom, 0, lower)


@inlined
def _weigh_keys(keys: FloatArray, heads: _HeadVector, add: bool, out: FloatArray) -> bool:
    """Write attention.T @ keys to `out`, head after head, and tell whether it is finite."""
    n_keys, size = keys.shape
    whole = size - size % LANES
    zeros = filled(keys, 0.0)  # Times 0, an infinity becomes NaN.

    # Whole vectors of a head's coordinates go straight to their place.
    for top in range(0, heads.n_heads, 2):
        bottom = min(top + 1, heads.n_heads - 1)
        for column in range(0, whole, LANES):
            upper, lower = two_rows(heads.attention.T, top, bottom, n_keys, keys, column, size)
            above, below = top * size + column, bottom * size + column
            if add:
                upper, lower = upper + load(out, above), lower + load(out, below)
            store(out, above, upper)
            store(out, below, lower)
            zeros = fma(upper + lower, 0.0, zeros)

    # The coordinates left over would not fill a vector, so heads do, and are then dealt out.
    for top in range(whole, size, 2):
        bottom = min(top + 1, size - 1)
        upper, lower = two_rows(keys.T, top, bottom, n_keys, heads.attention, 0, LANES)
        store(heads.spare, 0, 0, upper)
        store(heads.spare, 1, 0, lower)
        zeros = fma(upper + lower, 0.0, zeros)
        for j in range(top, bottom + 1):
            values, places = heads.spare[j - top], out[j:]
            for head in range(heads.n_heads):
                place = np.uint64(head * size)  # Unsigned, to skip the test for a negative index.
                places[place] = values[head] + (places[place] if add else 0.0)
    finite: bool = total(zeros) == 0
    return finite
