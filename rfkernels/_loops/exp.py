"""The loop of the exponential kernel."""

from rfkernels._loops.functions import exp2
from rfkernels._loops.pairs import Strip, pair_loop
from rfkernels._loops.vectors import Vector, filled, fma, load, minimum


@pair_loop
def add_exp_terms(strip: Strip, query_cosines: Vector) -> Vector:
    """The term is t 2^(u u' s t - u^2/2 - u'^2/2), never above 1. The table holds u and -u^2/2."""
    slopes = query_cosines * load(strip.column_table, 0, strip.column)
    heights = load(strip.column_table, 1, strip.column)
    sums = filled(query_cosines, 0.0)
    for row in range(len(strip.weights)):
        cosines = load(strip.key_cosines, row, strip.column)
        exponents = fma(
            cosines * slopes, strip.row_table[row, 0], heights + strip.row_table[row, 1]
        )
        # Rounding could lift the exponent of a huge u past overflow.
        sums = fma(cosines * strip.weights[row], exp2(minimum(exponents, 1.0)), sums)
    return sums
