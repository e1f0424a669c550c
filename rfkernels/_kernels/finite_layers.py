"""Sequences fed to a sampled layer: its weights, and the features they give.

Nothing here knows the formula of an exact kernel, so each can be checked against the other.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from rfkernels._checks import FloatArray
from rfkernels._kernels.heads import LARGEST_KEPT_DRAW, standard_normals
from rfkernels._kernels.tokens import Settings, SplitTokens
from rfkernels._loops.features import LANES, attend
from rfkernels._loops.products import padded_zeros
from rfkernels._sequences import Selection, select_rows
from rfkernels._threads import checkpoint

ACTIVATIONS = ("relu", "exp")  # Those that `attend` computes.

# From this many sequences on a side, a matrix product runs at full speed.
_TILE_SIDE = 512
_MULTIPLY_ADDS_BETWEEN_CHECKPOINTS = 2**31


@dataclass(frozen=True)
class Layer(ABC):
    """The prepared input of a finite kernel. A hidden unit of an MLP counts as a head."""

    width: int
    seed: int
    dtype: np.dtype[Any] = field(kw_only=True)  # The Gram matrix's. Features are float64.

    @property
    def loads(self) -> FloatArray:
        return np.full(len(self), 1 / _TILE_SIDE)

    @property
    def heads_per_draw(self) -> int:
        """A power of two, so that different groupings of the heads ask for the same draws."""
        fitting = min(max(LARGEST_KEPT_DRAW // self.normals_per_head, 1), 64)
        return 1 << (fitting.bit_length() - 1)

    @property
    def fewest_heads(self) -> int:
        """Heads are best taken in multiples of this."""
        return self.heads_per_draw

    @property
    def normals_per_head(self) -> int:
        return self.weights_per_head

    @property
    @abstractmethod
    def weights_per_head(self) -> int: ...

    @property
    @abstractmethod
    def features_per_head(self) -> int: ...

    @property
    @abstractmethod
    def input_size(self) -> int:
        """How many numbers the sequences hold."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, selection: Selection, /) -> Self: ...

    @abstractmethod
    def draw(self, heads: range) -> FloatArray:
        """The weights of these heads, one row each."""

    def arrange(self, weights: FloatArray) -> FloatArray:
        """Lay drawn weights out for `apply`."""
        return weights

    @abstractmethod
    def apply(self, arranged: FloatArray, n_heads: int, out: FloatArray, column: int) -> bool:
        """Write the features into `out`, from `column` on, and tell whether they are finite."""


@dataclass(frozen=True)
class AttentionLayer(Layer):
    tokens: SplitTokens
    settings: Settings
    activation: str
    head_dim: int | None

    @property
    def fewest_heads(self) -> int:
        return max(self.heads_per_draw, LANES)

    @property
    def normals_per_head(self) -> int:
        size = self.features_per_head
        return size * (size if self.head_dim is None else 2 * self.head_dim)

    @property
    def weights_per_head(self) -> int:
        return self.features_per_head**2

    @property
    def features_per_head(self) -> int:
        return int(self.tokens.keys.shape[1])

    @property
    def input_size(self) -> int:
        return self.tokens.keys.size

    def __len__(self) -> int:
        return len(self.tokens.key_offsets) - 1

    def __getitem__(self, selection: Selection, /) -> Self:
        queries, query_offsets = select_rows(self.tokens.query_offsets, selection)
        keys, key_offsets = select_rows(self.tokens.key_offsets, selection)
        tokens = SplitTokens(
            self.tokens.queries[queries], query_offsets, self.tokens.keys[keys], key_offsets
        )
        return replace(self, tokens=tokens)

    def draw(self, heads: range) -> FloatArray:
        size = self.features_per_head
        normals = standard_normals(self.seed, heads, self.normals_per_head)
        if self.head_dim is None:
            weights = normals.reshape(-1, size, size) * self.settings.weight_variance**0.5
        else:
            query, key = normals.reshape(-1, 2, size, self.head_dim).swapaxes(0, 1)
            weights = query @ key.swapaxes(1, 2)
            weights *= (self.settings.weight_variance / self.head_dim) ** 0.5
        if self.settings.mean is not None:
            weights += self.settings.mean
        return np.reshape(weights, (len(heads), -1))

    def arrange(self, weights: FloatArray) -> FloatArray:
        size, n_blocks = self.features_per_head, -(-len(weights) // LANES)
        blocks = padded_zeros(weights, n_blocks * size**2, LANES).reshape(n_blocks, -1, LANES)
        for block, first in zip(blocks, range(0, len(weights), LANES), strict=True):
            heads = weights[first : first + LANES]
            block[:, : len(heads)] = heads.T
        return blocks.reshape(n_blocks, size, size * LANES)

    def apply(self, arranged: FloatArray, n_heads: int, out: FloatArray, column: int) -> bool:
        # Arrays that have crossed a process may be read-only, which Numba would compile anew for.
        tokens: Any = tuple(np.require(array, requirements=["C", "W"]) for array in self.tokens)
        size, n_queries = self.features_per_head, len(self.tokens.queries)
        longest = int(np.diff(self.tokens.key_offsets).max(initial=0))
        query_cost = len(arranged) * LANES * size * (size + 2 * longest)
        step = max(_MULTIPLY_ADDS_BETWEEN_CHECKPOINTS // query_cost, 1)
        exponential, scale = self.activation == "exp", self.width**-0.5
        for start in range(0, n_queries, step):
            checkpoint()
            stop = min(start + step, n_queries)
            if not attend(tokens, start, stop, arranged, n_heads, exponential, scale, out, column):
                return False
        return True


@dataclass(frozen=True)
class MLPLayer(Layer):
    inputs: FloatArray  # One row a sequence: its tokens end to end, then a 1.
    weight_variance: float

    @property
    def weights_per_head(self) -> int:
        return int(self.inputs.shape[1])

    @property
    def features_per_head(self) -> int:
        return 1

    @property
    def input_size(self) -> int:
        return self.inputs.size

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, selection: Selection, /) -> Self:
        return replace(self, inputs=self.inputs[selection])

    def draw(self, heads: range) -> FloatArray:
        # ReLU is homogeneous, so the weights can carry the division by the root of the width.
        scale: float = (self.weight_variance / self.width) ** 0.5
        return scale * standard_normals(self.seed, heads, self.weights_per_head)

    def apply(self, arranged: FloatArray, n_heads: int, out: FloatArray, column: int) -> bool:
        step = max(_MULTIPLY_ADDS_BETWEEN_CHECKPOINTS // arranged.size, 1)
        for top in range(0, len(self), step):
            checkpoint()
            features = out[top : top + step, column : column + n_heads]
            np.matmul(self.inputs[top : top + step], arranged.T, out=features)
            if not np.isfinite(np.maximum(features, 0, out=features).max()):
                return False
        return True
