"""The loops of the unbiased ReLU kernels."""

from rfkernels._loops.functions import four_kappa
from rfkernels._loops.jit import jit
from rfkernels._loops.pairs import Strip, pair_loop
from rfkernels._loops.products import Array
from rfkernels._loops.vectors import Vector, filled, fma, lanes, load, store


@pair_loop
def add_relu_terms(strip: Strip, query_cosines: Vector) -> Vector:
    """The term is t kappa(s t), for query cosine s and key cosine t."""
    sums = filled(query_cosines, 0.0)
    for row in range(len(strip.weights)):
        cosines = load(strip.key_cosines, row, strip.column)
        sums = fma(cosines * strip.weights[row], four_kappa(cosines * query_cosines), sums)
    return sums * 0.25


@jit
def apply_kappa(cosines: Array) -> None:
    """Replace each cosine by its kappa, in a flat array padded to whole vectors."""
    for start in range(0, len(cosines), lanes(cosines)):
        store(cosines, start, four_kappa(load(cosines, start)) * 0.25)
