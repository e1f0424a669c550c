"""A new activation is one class: here the identity, whose G is h h' + sigma sigma' rho."""

import numpy as np

from rfkernels._kernels.attention.activation import Activation
from rfkernels._kernels.attention.pair_loop import pair_loop
from rfkernels._kernels.attention.terms import PairWeights
from rfkernels._simd.vectors import filled, fma, load


class Linear(Activation):
    def __call__(self, scores):
        return scores

    def slope(self, scores):
        return np.ones_like(scores)

    def weigh(self, scores):
        """The table holds the shift a = h / sigma, and rho's coefficient, which the NTK doubles."""
        table = np.column_stack([scores.shifts, np.full(len(scores.shifts), 1.0 + self.tangent)])
        return PairWeights(scores.log_sigmas, table, np.hypot(2, scores.shifts))

    @pair_loop
    def add_linear_terms(strip, query_cosines):
        shifts, sums = load(strip.column_table, 0, strip.column), filled(query_cosines, 0.0)
        for row in range(len(strip.weights)):
            cosines, own = load(strip.key_cosines, row, strip.column), strip.row_table[row]
            terms = fma(cosines * query_cosines, own[1], shifts * own[0])
            sums = fma(cosines * strip.weights[row], terms, sums)
        return sums

    loops = add_linear_terms, add_linear_terms
