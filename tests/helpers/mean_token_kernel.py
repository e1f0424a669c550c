"""A new kernel is one class: here that of a layer of monomials on the mean token."""

from functools import partial

import numpy as np

from rfkernels._gram.batch import RowBatch
from rfkernels._kernels.base import Traits
from rfkernels._kernels.combined import Combinable
from rfkernels._kernels.parameters import parameter, positive_integer


class MeanTokenKernel(Combinable):
    """K = s^degree, for s = 1 + <mean token, mean token>. Its NTK is K + s dK/ds."""

    degree: int = parameter(default=2, check=positive_integer)

    traits = Traits(tangent=True)

    def prepare(self, samples, request):
        degree = self._checked().degree
        means = np.add.reduceat(samples.tokens, samples.offsets[:-1]) / samples.lengths[:, None]
        entries = partial(self.entries, degree, 1 + degree * request.tangent)
        return RowBatch((means,), entries, dtype=request.dtype)

    @staticmethod
    def entries(degree, factor, x, y):
        return factor * (1 + x[0] @ y[0].T) ** degree
