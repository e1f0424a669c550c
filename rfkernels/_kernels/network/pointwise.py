"""The branches of attention that applies a function to each score: ReLU, exp or the identity.

If all the keys of a query count alike, each power of the correlation factorises, and an entry
costs the same at any length. Other masks, and rotary positions, take the sum over pairs of keys.
"""

from typing import NamedTuple

from rfkernels._base.checks import FloatArray
from rfkernels._kernels.network.branches import Pair, loop_of, write_sized
from rfkernels._kernels.network.panel import relu_moment, relu_slope
from rfkernels._kernels.network.products import allow_interrupt
from rfkernels._kernels.tokenwise.batch import round_parallel
from rfkernels._kernels.tokenwise.sums import Moments, attend_one
from rfkernels._simd.functions import LOG2_E, exp2
from rfkernels._simd.jit import either, inlined, jit
from rfkernels._simd.vectors import (
    LANES,
    Vector,
    absolute,
    anywhere,
    filled,
    fma,
    load,
    store,
    where,
)

RELU, EXP, IDENTITY = range(3)

_NEARLY_ZERO = 1e-30


class Factorised(NamedTuple):
    moments: Moments
    work: FloatArray  # For the series.
    is_sized: bool  # Whether the values have sizes.


class Direct(NamedTuple):
    function: int
    variance: float  # Of a score between tokens of size 1.
    reach: int  # How far from its query a key can be.
    turns: FloatArray  # A `turn_table`.
    longest: int  # The row of `turns` with no shift is the one before this.


@jit
def _factorised_branch(pair: Pair, options: Factorised, work: FloatArray, out: FloatArray) -> None:
    state, rows = pair.panel.state, slice(pair.top, pair.top + out.shape[1])
    cosines, tangents, (moments, room, is_sized) = state[0, rows], state[-1, rows], options
    if len(state) == 2:
        _avoid_zeros(cosines)
    values, changes = cosines, tangents
    if is_sized:
        write_sized(pair, 0.0, work[1])
        values, changes = work[1, 0], work[1, -1]
    layout = pair.by.causal, pair.panel.is_split, room
    attend_one(cosines, values, moments.plain, *layout, out[0])
    if len(state) == 2:
        attend_one(cosines, changes, moments.tangent, *layout, out[1])
        if not moments.is_linear:
            attend_one(cosines, values, moments.slope, *layout, work[0, 0])
        _add_score_terms(out[1], out[0] if moments.is_linear else work[0, 0], cosines, tangents)


@inlined
def _avoid_zeros(cosines: FloatArray) -> None:
    """Move zeros by far less than rounding, so that `_add_score_terms` can divide by them."""
    for at in range(0, cosines.size, LANES):
        c = load(cosines, 0, at)
        store(cosines, 0, at, where(absolute(c) < _NEARLY_ZERO, _NEARLY_ZERO, c))


@inlined
def _add_score_terms(
    branch: FloatArray, slopes: FloatArray, cosines: FloatArray, tangents: FloatArray
) -> None:
    """Add the terms of the query and key matrices, and of the query's own tangent."""
    for at in range(0, branch.size, LANES):
        factor = load(tangents, 0, at) / load(cosines, 0, at) + 2.0
        store(branch, 0, at, fma(load(slopes, 0, at), factor, load(branch, 0, at)))


@either
def _direct_branch(pair: Pair, options: Direct, work: FloatArray, out: FloatArray) -> None:
    write_sized(pair, 0.0, work[0])
    for query in range(out.shape[1]):
        allow_interrupt()
        _write_row(pair, options, work[0], query, out)


@jit
def _write_row(pair: Pair, options: Direct, sized: FloatArray, t: int, out: FloatArray) -> None:
    """Sum over the keys i of the query t, and the keys j of a vector of queries."""
    is_split, last = pair.panel.is_split, len(sized) - 1
    after = 0 if pair.by.causal else options.reach
    rows = range(max(t - options.reach, 0), min(t + after + 1, sized.shape[1]))
    for slot in range(0, sized.shape[2], LANES):
        query = load(sized, 0, t, slot) * options.variance
        query_change = fma(load(sized, last, t, slot), options.variance, query)
        sums = changes = filled(sized, 0.0)
        for j in range(0, sized.shape[2], 1 if is_split else LANES):
            if is_split:
                theirs = load(pair.by.columns, j, slot)
            else:
                theirs = load(pair.by.columns, slot // LANES, j)
            if not anywhere(theirs > 0.0):
                continue
            for i in rows:
                key = filled(sized, sized[0, i, j]) if is_split else load(sized, 0, i, j)
                shift = options.longest - 1 + t - i + pair.panel.positions[j]
                turn, weight = load(options.turns, shift, slot), theirs * pair.by.rows[t, i]
                moment, slope = _moments(options.function, query * key * turn, pair.panel.gap, last)
                sums = fma(moment * weight, key, sums)
                if last:
                    change = filled(sized, sized[1, i, j]) if is_split else load(sized, 1, i, j)
                    by_score = fma(query_change, key, query * (key + change)) * turn * slope
                    changes = fma(fma(by_score, key, moment * change), weight, changes)
        store(out, last, t, slot, changes)
        store(out, 0, t, slot, sums)


@inlined
def _moments(function: int, covariance: Vector, gap: float, tangent: int) -> tuple[Vector, Vector]:
    """E[f(u) f(u')] less the factors in the weights, and if `tangent` its derivative."""
    if function == IDENTITY:
        return covariance, filled(covariance, 1.0)
    if function == EXP:
        moment = exp2(covariance * LOG2_E)
        return moment, moment
    rho = round_parallel(covariance, max(gap, 0.0))
    return relu_moment(rho), relu_slope(rho) if tangent else rho


FACTORISED, DIRECT = loop_of(_factorised_branch), loop_of(_direct_branch)
