"""The recursion of each sequence against itself, which gives every layer its `LayerSide`."""

from collections.abc import Iterator

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._base.lookup import Vectors
from rfkernels._base.parts import row_parts
from rfkernels._kernels.network.layer import Group, Names, NetworkLayer
from rfkernels._kernels.network.panel import ADD, DEVIATION, SKIP, Columns, LayerSide, Panel
from rfkernels._kernels.tokenwise.batch import (
    aligned_empty,
    parallel_gap,
    round_all_parallel,
    stacks_of,
)
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.lookups import dot_products

_TOKENS_AT_ONCE = 128


def own_pass(
    layers: tuple[NetworkLayer, ...],
    units: Vectors,
    deviations: FloatArray,
    tangent: bool,
    names: Names,
) -> Iterator[LayerSide]:
    """Yield each layer's side of sequences of one length. `deviations` has a row for each.

    Every sequence has a stack to itself. The steps are those of two different sequences, so that
    equal tokens come out with a cosine of 1.
    """
    count, length = deviations.shape
    bounds = np.arange(count + 1) * length
    columns = Columns(stack := stacks_of(bounds[:2])[0], bounds[:2])
    state, slots = aligned_empty(count, length, len(stack.tokens)), stack.slots(length)
    for part in row_parts(count, length, _TOKENS_AT_ONCE):
        some, own = units[bounds[part.start] : bounds[part.stop]], state[part]
        products = dot_products(some, some).reshape(len(own), length, len(own), length)
        np.multiply(np.einsum("itiu->itu", products).take(stack.tokens, 2), stack.real, out=own)
    # A step must not round here, since its factors are only guesses until the variances are known.
    rows = state.reshape(1, len(units), -1)
    panel = Panel(rows, bounds, columns.positions, stack.is_split, gap=-np.inf)

    def cosines() -> FloatArray:
        return state.take(slots, 2)

    for depth, layer in enumerate(layers):
        checkpoint()
        round_all_parallel(rows[0], parallel_gap(tangent))
        group = Group(cosines, deviations, tangent, depth, names)
        with np.errstate(all="ignore"):
            skips, branch = layer._alone(group)
            guesses = np.hypot(skips, branch.sizes)
            group.require_in_range(np.isfinite(guesses))
            table = np.dstack(
                [_over(skips, guesses), _over(branch.sizes, guesses), guesses, *branch.columns]
            )
            weights = np.reshape(branch.weights, (len(branch.weights), count * length**2))
            side = LayerSide(table.reshape(len(units), -1), weights)
            layer._step(panel, side, columns.stacked(side))
            # A variance is negative only by rounding.
            roots = np.sqrt(np.maximum(state[:, np.arange(length), slots], 0))
            deviations, factors = guesses * roots, _over(1.0, roots)
            group.require_in_range(np.isfinite(deviations))
        table[..., SKIP] *= factors
        table[..., ADD] *= factors
        table[..., DEVIATION] = deviations
        yield side
        np.multiply(state, factors[..., np.newaxis], out=state)
        np.multiply(state, factors.take(stack.tokens, 1)[:, np.newaxis], out=state)


def _over(numerators: FloatArray | float, denominators: FloatArray) -> FloatArray:
    """The quotients, with 0 for a token that is zero."""
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.inf))
