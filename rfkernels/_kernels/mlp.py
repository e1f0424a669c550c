"""The kernel of a flat ReLU layer, which attention is compared with."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, RealArray
from rfkernels._base.lookup import Lookup, Vectors
from rfkernels._base.parts import Selection, row_parts, select_rows
from rfkernels._base.samples import Samples, sequences_of
from rfkernels._base.sequences import rows_of
from rfkernels._gram.batch import Advice, Batch, log_scales_for, require_in_range
from rfkernels._kernels.attention.geometry import with_offset
from rfkernels._kernels.base import FLOAT64, Request, Traits
from rfkernels._kernels.combined import Combinable
from rfkernels._kernels.sampling import layer
from rfkernels._kernels.sampling.layer import Factored, HeadSizes, Layer
from rfkernels._kernels.sampling.seeds import standard_normals
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.coefficients import KAPPA_32, OUTER_KAPPA, OUTER_TANGENT
from rfkernels._simd.functions import four_kappa, four_tangent
from rfkernels._simd.jit import jit
from rfkernels._simd.lookups import dot_products, normalise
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
        (n, length, _), tokens = sequences.shape, rows_of(sequences)
        if draw is None and isinstance(tokens, Lookup):
            shares = with_offset(normalise(units := tokens.copy()).reshape(n, length), 1.0)
            norms = normalise(shares)
            units, constants = units.scaled(shares[:, :-1].ravel()), shares[:, -1]
        else:
            units = with_offset(sequences.tokens.reshape(n, -1 if n else 0), 1.0)
            if draw is not None:
                kind = TangentUnits if request.tangent else SampledUnits
                size = units.shape[1] + request.tangent  # With the outgoing weight.
                head = HeadSizes(size, size, 1 + request.tangent)
                return kind(draw, head, units, 1 / (length + 1), dtype=dtype)
            norms, constants = normalise(units), units[:, -1].copy()
        sizes, scales = norms / np.sqrt(length + 1), None
        if request.rescalable:
            sizes /= np.exp(scales := log_scales_for(np.log(sizes)))
        require_in_range(sizes, dtype, request.name, Advice().overflow)
        working = FLOAT64 if request.tangent else dtype
        fields = units.astype(working, copy=False), constants, sizes, length, request.tangent
        return FlatSequences(*fields, dtype=dtype, log_scales=scales)


@dataclass
class FlatSequences(Batch):
    """Sequences as single vectors."""

    units: Vectors  # Their directions. A `Lookup` has a row for each token, and no constant.
    constants: FloatArray  # The last coordinate of each direction.
    sizes: FloatArray  # Their norms, times the weights' scale.
    length: int
    tangent: bool

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, selection: Selection, /) -> Self:
        if isinstance(self.units, Lookup):
            rows, _ = select_rows(np.arange(len(self) + 1) * self.length, selection)
            units: Vectors = self.units[rows]
        else:
            units = np.ascontiguousarray(self.units[selection])
        sizes = np.ascontiguousarray(self.sizes[selection])
        return replace(self, units=units, constants=self.constants[selection], sizes=sizes)

    def diagonal(self) -> FloatArray:
        return np.square(self.sizes) / (1 if self.tangent else 2)

    def block(self, other: Self) -> FloatArray:
        shape, count = (len(self), len(other)), len(self) * len(other)
        is_dense = not isinstance(self.units, Lookup) and not isinstance(other.units, Lookup)
        padded = np.empty(count + VECTOR_BYTES, self.units.dtype if is_dense else FLOAT64)
        padded[count:], cosines = 0, padded[:count].reshape(shape)
        if is_dense:
            dot_products(self.units, other.units, cosines)
        else:
            np.outer(self.constants, other.constants, cosines)
            for position in range(self.length):
                checkpoint()
                cosines += dot_products(self._tokens_at(position), other._tokens_at(position))
        block = cosines if cosines.dtype == np.float64 else np.empty(shape)
        _weigh_kappas(padded, self.sizes, other.sizes, self.tangent, block)
        return block

    def _tokens_at(self, position: int) -> Vectors:
        if isinstance(self.units, Lookup):
            return self.units[position :: self.length]
        return np.split(self.units[:, :-1], self.length, axis=1)[position]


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
