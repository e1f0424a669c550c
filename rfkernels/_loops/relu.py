"""The loops of the unbiased ReLU kernels."""

from collections.abc import Sequence

import numpy as np

from rfkernels._checks import FloatArray, IntArray
from rfkernels._loops.coefficients import CENTRAL_KAPPA, KAPPA_32, OUTER_KAPPA
from rfkernels._loops.functions import four_kappa, polynomial
from rfkernels._loops.jit import inlined, jit
from rfkernels._loops.pairs import Strip, pair_loop
from rfkernels._loops.products import Array
from rfkernels._loops.vectors import (
    Vector,
    absolute,
    by_precision,
    filled,
    fma,
    lanes,
    largest,
    load,
    minimum,
    smallest,
    store,
)


def _by_hundredths(ladder: Sequence[tuple[float, FloatArray]]) -> tuple[FloatArray, IntArray]:
    """Lay fits end to end, and note for each hundredth where the shortest that covers it lies."""
    reaches = [round(100 * reach) for reach, _ in ladder]
    ends = np.cumsum([0] + [len(coefficients) for _, coefficients in ladder])
    fits = np.searchsorted(reaches, np.arange(reaches[-1]), side="right")
    return np.concatenate([fit for _, fit in ladder]), np.column_stack([ends[fits], ends[fits + 1]])


_CENTRAL, _CENTRAL_SPANS = _by_hundredths(CENTRAL_KAPPA)
_OUTER, _OUTER_SPANS = _by_hundredths(OUTER_KAPPA)
_WHOLE_64 = OUTER_KAPPA[-1][1]


@pair_loop
def add_relu_terms(strip: Strip, query_cosines: Vector) -> Vector:
    """The term is t kappa(s t), for query cosine s and key cosine t.

    A strip takes the shortest polynomial that covers its range of |rho|: one about 0 if |s|, which
    bounds |rho|, allows it, and else one about 1. In float32 the longest is short enough.
    """
    hundredths = int(100 * largest(absolute(query_cosines)))
    sums = filled(query_cosines, 0.0)
    if by_precision(sums, True, False) and hundredths < len(_CENTRAL_SPANS):
        central = _CENTRAL[_CENTRAL_SPANS[hundredths, 0] : _CENTRAL_SPANS[hundredths, 1]]
        for row in range(len(strip.weights)):
            cosines = load(strip.key_cosines, row, strip.column)
            rho = cosines * query_cosines
            sums = fma(cosines * strip.weights[row], polynomial(rho * rho, central) + rho, sums)
    else:
        gap = _widest_gap(strip, query_cosines)
        outer = by_precision(sums, _OUTER[_OUTER_SPANS[gap, 0] : _OUTER_SPANS[gap, 1]], KAPPA_32)
        for row in range(len(strip.weights)):
            cosines = load(strip.key_cosines, row, strip.column)
            kappas = four_kappa(cosines * query_cosines, outer)
            sums = fma(cosines * strip.weights[row], kappas, sums)
    return sums * 0.25


@inlined
def _widest_gap(strip: Strip, query_cosines: Vector) -> int:
    """Bound 1 - |rho| in hundredths. A negative key cosine simply asks for the whole range."""
    least = filled(query_cosines, 1.0)
    for row in range(len(strip.weights)):
        least = minimum(least, load(strip.key_cosines, row, strip.column))
    return min(int(100 - 100 * smallest(least * absolute(query_cosines))), 99)


@jit
def weigh_kappas(
    cosines: Array, row_sizes: FloatArray, column_sizes: FloatArray, out: FloatArray
) -> None:
    """Write sizes times kappa to `out`, which may overlay the flat, padded `cosines`."""
    whole = by_precision(cosines, _WHOLE_64, KAPPA_32)
    for row in range(len(row_sizes)):
        first = row * len(column_sizes)
        # A vector may run on into the next row, which then starts after it.
        start = -(-first // lanes(cosines)) * lanes(cosines)
        for place in range(start, first + len(column_sizes), lanes(cosines)):
            store(cosines, place, four_kappa(load(cosines, place), whole))
        kappas, size = cosines[first:], row_sizes[row] / 4
        for column in range(len(column_sizes)):
            out[row, column] = kappas[column] * size * column_sizes[column]
