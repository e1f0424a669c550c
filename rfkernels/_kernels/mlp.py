"""The kernel of a flat ReLU layer, which attention is compared with."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from rfkernels._checks import FloatArray
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.scales import require_in_range
from rfkernels._loops.norms import normalise
from rfkernels._loops.products import Array
from rfkernels._loops.relu import weigh_kappas
from rfkernels._loops.vectors import VECTOR_BYTES
from rfkernels._sequences import Selection, Sequences, as_sequences

_TILE_SEQUENCES = 512


@dataclass(frozen=True)
class FlatSequences:
    """Sequences as single vectors: their directions, and their norms times the weights' scale."""

    units: Array
    sizes: FloatArray

    @property
    def loads(self) -> FloatArray:
        return np.full(len(self), 1 / _TILE_SEQUENCES)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, selection: Selection) -> FlatSequences:
        return FlatSequences(self.units[selection], np.ascontiguousarray(self.sizes[selection]))


class MLPKernel(Kernel):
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

    def _read(self, X: object, name: str = "X") -> Sequences:
        sequences = as_sequences(X, name, rows_are_sequences=True)
        lengths = sequences.lengths
        if (odd := np.flatnonzero(lengths != lengths[:1])).size:
            raise ValueError(
                f"MLPKernel needs sequences of one length, but sequence {odd[0]} of {name} has "
                f"{lengths[odd[0]]} tokens and sequence 0 has {lengths[0]}."
            )
        return sequences

    def _check_match(self, X: Sequences, Y: Sequences, names: tuple[str, str] = ("X", "Y")) -> None:
        super()._check_match(X, Y, names)
        if len(X) and len(Y) and len(X[0]) != len(Y[0]):
            raise ValueError(
                f"MLPKernel needs sequences of one length, but those of {names[0]} have "
                f"{len(X[0])} tokens and those of {names[1]} have {len(Y[0])}."
            )

    def _prepare(
        self, sequences: Sequences, dtype: DTypeLike = np.float64, name: str = "X"
    ) -> FlatSequences:
        n, length, d = sequences.shape
        flat = np.empty((n, length * d + 1))
        flat[:, :-1], flat[:, -1] = sequences.tokens.reshape(n, length * d), 1.0
        sizes = normalise(flat) / np.sqrt(length + 1)
        require_in_range(sizes, np.dtype(dtype), name, "scale the tokens down")
        return FlatSequences(flat.astype(dtype, copy=False), sizes)

    def _block(self, x: FlatSequences, y: FlatSequences) -> FloatArray:
        count = len(x) * len(y)
        padded = np.empty(count + VECTOR_BYTES, x.units.dtype)
        padded[count:] = 0
        cosines = np.matmul(x.units, y.units.T, out=padded[:count].reshape(len(x), len(y)))
        block = cosines if cosines.dtype == np.float64 else np.empty(cosines.shape)
        weigh_kappas(padded, x.sizes, y.sizes, block)
        return block

    def _diagonal(self, x: FlatSequences) -> FloatArray:
        return x.sizes**2 / 2
