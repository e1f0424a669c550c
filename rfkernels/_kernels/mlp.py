"""The kernel of a flat ReLU layer, which attention is compared with."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, RealArray
from rfkernels._base.parts import Selection, row_parts
from rfkernels._base.samples import Samples, sequences_of
from rfkernels._gram.batch import Advice, Batch, RowBatch, log_scales_for, require_in_range
from rfkernels._kernels.base import Request, Traits
from rfkernels._kernels.combined import Combinable
from rfkernels._kernels.sampling import layer
from rfkernels._kernels.sampling.layer import Factored, HeadSizes, Layer
from rfkernels._kernels.sampling.seeds import standard_normals
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.coefficients import KAPPA_32, OUTER_KAPPA, OUTER_TANGENT
from rfkernels._simd.functions import four_kappa, four_tangent
from rfkernels._simd.jit import jit
from rfkernels._simd.products import dot_products, normalise
from rfkernels._simd.vectors import VECTOR_BYTES, by_precision, lanes, load, store

_KAPPA_64, _TANGENT_64 = OUTER_KAPPA[-1][1], OUTER_TANGENT[-1][1]


class MLPKernel(Combinable):
    """The infinite-width kernel of a random ReLU layer on the flattened sequence (RFMLP).

    A sequence of T tokens becomes one vector z, with a 1 appended, and a unit is ``relu(w @ z)``
    with w ~ N(0, I / (T + 1)). With kappa as in `AttentionKernel`, the kernel is::

        |z| |z'| kappa(cos(z, z')) / (T + 1)

    All sequences need the same length. An array of shape (n, d) is n sequences of one token.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(2, n_keys=4, d=3)
    >>> rk.MLPKernel().diag(X).round(10).tolist()
    [0.5, 0.5]
    """

    traits = Traits(flat=True, tangent=True, finite_options=("width", "seed"))

    def prepare(self, samples: Samples, request: Request) -> Batch:
        sequences, dtype, draw = sequences_of(samples), request.dtype, request.draw
        n, length, d = sequences.shape
        flat = np.empty((n, size := length * d + 1))
        flat[:, :-1], flat[:, -1] = sequences.tokens.reshape(n, length * d), 1.0
        variance = 1 / (length + 1)
        if draw is not None and request.tangent:
            return TangentUnits(draw, HeadSizes(size + 1, size + 1, 2), flat, variance, dtype=dtype)
        if draw is not None:
            return SampledUnits(draw, HeadSizes(size, size, 1), flat, variance, dtype=dtype)
        sizes = normalise(flat) / np.sqrt(length + 1)
        scales = None
        if request.rescalable:
            sizes /= np.exp(scales := log_scales_for(np.log(sizes)))
        require_in_range(sizes, dtype, request.name, Advice().overflow)
        units = flat if request.tangent else flat.astype(dtype, copy=False)
        entries = partial(_entries, request.tangent)
        return FlatSequences(
            (units, sizes), entries, request.tangent, dtype=dtype, log_scales=scales
        )


@dataclass
class FlatSequences(RowBatch):
    """Sequences as single vectors: their directions, and their norms times the weights' scale."""

    tangent: bool

    def diagonal(self) -> FloatArray:
        return np.square(self.arrays[1]) / (1 if self.tangent else 2)


def _entries(tangent: bool, x: tuple[RealArray, ...], y: tuple[RealArray, ...]) -> FloatArray:
    (x_units, x_sizes), (y_units, y_sizes) = x, y
    shape, count = (len(x_units), len(y_units)), len(x_units) * len(y_units)
    padded = np.empty(count + VECTOR_BYTES, x_units.dtype)
    padded[count:] = 0
    cosines = dot_products(x_units, y_units, out=padded[:count].reshape(shape))
    block = cosines if cosines.dtype == np.float64 else np.empty(shape)
    _weigh_kappas(padded, x_sizes, y_sizes, tangent, block)
    return block


@jit
def _weigh_kappas(
    cosines: RealArray,
    row_sizes: FloatArray,
    column_sizes: FloatArray,
    tangent: bool,
    out: FloatArray,
) -> None:
    """Write sizes times kappa to `out`, which may overlay the flat, padded `cosines`."""
    whole = by_precision(cosines, _KAPPA_64, KAPPA_32)
    for row in range(len(row_sizes)):
        first = row * len(column_sizes)
        # A vector may run on into the next row, which then starts after it.
        start = -(-first // lanes(cosines)) * lanes(cosines)
        for place in range(start, first + len(column_sizes), lanes(cosines)):
            rho = load(cosines, place)
            terms = four_tangent(rho, _TANGENT_64) if tangent else four_kappa(rho, whole)
            store(cosines, place, terms)
        kappas, size = cosines[first:], row_sizes[row] / 4
        for column in range(len(column_sizes)):
            out[row, column] = kappas[column] * size * column_sizes[column]


@dataclass
class SampledUnits(Layer):
    """The batch of a flat ReLU layer of finite width."""

    inputs: FloatArray
    weight_variance: float

    @property
    def input_size(self) -> int:
        return self.inputs.size

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, selection: Selection, /) -> Self:
        return replace(self, inputs=self.inputs[selection])

    def weights(self, heads: range) -> FloatArray:
        # ReLU is homogeneous, so the weights can carry the division by the root of the width.
        scale: float = (self.weight_variance / self.width) ** 0.5
        return scale * standard_normals(self.draw.seed, heads, self.head.normals)

    def apply(self, arranged: FloatArray, n_heads: int, out: FloatArray, column: int) -> bool:
        for rows in row_parts(len(self), arranged.size, layer.MULTIPLY_ADDS_BETWEEN_CHECKPOINTS):
            checkpoint()
            features = out[rows, column : column + n_heads]
            np.matmul(self.inputs[rows], arranged.T, out=features)
            if not np.isfinite(np.maximum(features, 0, out=features).max()):
                return False
        return True


class TangentUnits(SampledUnits, Factored):
    """The gradients of sampled units: the input, times the outgoing weight if a unit is active."""

    @property
    def left_factors(self) -> FloatArray:
        return self.inputs

    def apply(self, arranged: FloatArray, n_heads: int, out: FloatArray, column: int) -> bool:
        # Each unit's outgoing weight is drawn last, and its scale is that of the gradient.
        incoming, outgoing = arranged[:, :-1], arranged[:, -1]
        for rows in row_parts(len(self), n_heads):
            outputs = np.empty((rows.stop - rows.start, n_heads))
            if not SampledUnits.apply(self[rows], incoming, n_heads, outputs, 0):
                return False
            features = out[rows, column : column + 2 * n_heads]
            features[:, ::2], features[:, 1::2] = outputs, (outputs > 0) * outgoing
        return True
