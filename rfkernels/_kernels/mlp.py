"""The kernel of a flat ReLU layer, which attention is compared with."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, RealArray
from rfkernels._base.parts import Selection, row_parts
from rfkernels._base.samples import Samples, sequences_of
from rfkernels._base.sequences import Sequences
from rfkernels._gram.batch import Advice, Batch
from rfkernels._kernels.sampling import layer
from rfkernels._kernels.sampling.layer import Draw, Factored, HeadSizes, Layer
from rfkernels._kernels.sampling.seeds import standard_normals
from rfkernels._kernels.scales import require_in_range
from rfkernels._kernels.tangent import Trainable
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.coefficients import KAPPA_32, OUTER_KAPPA, OUTER_TANGENT
from rfkernels._simd.functions import four_kappa, four_tangent
from rfkernels._simd.jit import jit
from rfkernels._simd.products import dot_products, normalise
from rfkernels._simd.vectors import VECTOR_BYTES, by_precision, lanes, load, store

_KAPPA_64, _TANGENT_64 = OUTER_KAPPA[-1][1], OUTER_TANGENT[-1][1]


class MLPKernel(Trainable, sampled=True):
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

    def __init__(self) -> None:
        """There is nothing to set."""

    def _flattens(self) -> bool:
        return True

    def _bind(self, samples: Samples, name: str, dtype: FloatType) -> Batch:
        return FlatSequences.of(sequences_of(samples), name, dtype, tangent=False)

    def _bind_tangent(self, samples: Samples, name: str, dtype: FloatType) -> Batch:
        return FlatSequences.of(sequences_of(samples), name, dtype, tangent=True)

    def _sample(self, samples: Samples, name: str, dtype: FloatType, draw: Draw) -> Layer:
        if draw.head_dim is not None:
            raise ValueError(f"head_dim is for attention kernels; {self!r} has no heads.")
        flat, fan_in = _flatten(sequences_of(samples))
        size = flat.shape[1]
        if draw.tangent:
            head = HeadSizes(size + 1, size + 1, 2)
            return TangentUnits(draw, head, dtype, Advice(), flat, 1 / fan_in)
        return SampledUnits(draw, HeadSizes(size, size, 1), dtype, Advice(), flat, 1 / fan_in)


def _flatten(sequences: Sequences) -> tuple[FloatArray, int]:
    """One row for each sequence, with its T tokens end to end and then a 1; and T + 1."""
    n, length, d = sequences.shape
    flat = np.empty((n, length * d + 1))
    flat[:, :-1], flat[:, -1] = sequences.tokens.reshape(n, length * d), 1.0
    return flat, length + 1


@dataclass
class FlatSequences(Batch):
    """Sequences as single vectors: their directions, and their norms times the weights' scale."""

    units: RealArray
    sizes: FloatArray
    dtype: FloatType
    tangent: bool
    advice = Advice()

    @classmethod
    def of(cls, sequences: Sequences, name: str, dtype: FloatType, tangent: bool) -> Self:
        flat, fan_in = _flatten(sequences)
        sizes = normalise(flat) / np.sqrt(fan_in)
        require_in_range(sizes, dtype, name, cls.advice.overflow)
        return cls(flat if tangent else flat.astype(dtype, copy=False), sizes, dtype, tangent)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, selection: Selection) -> Self:
        sizes = np.ascontiguousarray(self.sizes[selection])
        return replace(self, units=self.units[selection], sizes=sizes)

    def block(self, other: Self) -> FloatArray:
        shape, count = (len(self), len(other)), len(self) * len(other)
        padded = np.empty(count + VECTOR_BYTES, self.units.dtype)
        padded[count:] = 0
        cosines = dot_products(self.units, other.units, out=padded[:count].reshape(shape))
        block = cosines if cosines.dtype == np.float64 else np.empty(shape)
        _weigh_kappas(padded, self.sizes, other.sizes, self.tangent, block)
        return block

    def diagonal(self) -> FloatArray:
        return self.sizes**2 / (1 if self.tangent else 2)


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
    """The gradient in a unit's weights is the input, times its outgoing weight if it is active."""

    @property
    def carriers(self) -> FloatArray:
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
