"""The loops of the unbiased ReLU kernels."""

import numpy as np

from rfkernels._checks import FloatArray
from rfkernels._loops.coefficients import CENTRAL_KAPPA
from rfkernels._loops.functions import four_kappa, polynomial
from rfkernels._loops.jit import jit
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
    store,
)

# All the central polynomials end to end, and for each hundredth of |rho| where its own lies.
_CENTRAL = np.concatenate([coefficients for _, coefficients in CENTRAL_KAPPA])
_ENDS = np.cumsum([0] + [len(coefficients) for _, coefficients in CENTRAL_KAPPA])
_REACHES = [round(100 * reach) for reach, _ in CENTRAL_KAPPA]
_FITS = np.searchsorted(_REACHES, np.arange(_REACHES[-1]), side="right")
_SPANS = np.column_stack([_ENDS[_FITS], _ENDS[_FITS + 1]])


@pair_loop
def add_relu_terms(strip: Strip, query_cosines: Vector) -> Vector:
    """The term is t kappa(s t), for query cosine s and key cosine t."""
    # |s| bounds |rho| for the whole strip. Away from 1, kappa needs no square root and fewer
    # coefficients; in float32 there are too few to save any.
    hundredths = int(100 * largest(absolute(query_cosines)))
    sums = filled(query_cosines, 0.0)
    if by_precision(sums, True, False) and hundredths < len(_SPANS):
        coefficients = _CENTRAL[_SPANS[hundredths, 0] : _SPANS[hundredths, 1]]
        for row in range(len(strip.weights)):
            cosines = load(strip.key_cosines, row, strip.column)
            rho = cosines * query_cosines
            sums = fma(
                cosines * strip.weights[row], polynomial(rho * rho, coefficients) + rho, sums
            )
    else:
        for row in range(len(strip.weights)):
            cosines = load(strip.key_cosines, row, strip.column)
            sums = fma(cosines * strip.weights[row], four_kappa(cosines * query_cosines), sums)
    return sums * 0.25


@jit
def weigh_kappas(
    cosines: Array, row_sizes: FloatArray, column_sizes: FloatArray, out: FloatArray
) -> None:
    """Write sizes times kappa to `out`, which may overlay the flat, padded `cosines`."""
    for row in range(len(row_sizes)):
        first = row * len(column_sizes)
        # A vector may run on into the next row, which then starts after it.
        start = -(-first // lanes(cosines)) * lanes(cosines)
        for place in range(start, first + len(column_sizes), lanes(cosines)):
            store(cosines, place, four_kappa(load(cosines, place)))
        kappas, size = cosines[first:], row_sizes[row] / 4
        for column in range(len(column_sizes)):
            out[row, column] = kappas[column] * size * column_sizes[column]
