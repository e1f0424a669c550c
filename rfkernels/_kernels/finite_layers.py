"""Sequences fed to a sampled layer: its weights and its features, a chunk of heads at a time.

Nothing here knows the formula of an exact kernel, so each can be checked against the other.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rfkernels._checks import FloatArray
from rfkernels._kernels.heads import LARGEST_KEPT_DRAW, standard_normals
from rfkernels._kernels.tokens import Settings, SplitTokens
from rfkernels._sequences import Selection, select_rows
from rfkernels._threads import checkpoint

# From this many sequences on a side, a matrix product runs at full speed.
_TILE_SIDE = 512
# The most weights in a chunk, unless one head alone has more.
_LARGEST_CHUNK = 2**21


@dataclass(frozen=True)
class Layer(ABC):
    """The prepared input of a finite kernel. A hidden unit of an MLP counts as a head."""

    width: int
    seed: int

    @property
    def loads(self) -> FloatArray:
        return np.full(len(self), 1 / _TILE_SIDE)

    @property
    def chunks(self) -> list[range]:
        """The heads, in groups that are drawn and applied together."""
        heads, size = range(self.width), self.chunk_size
        return [heads[start : start + size] for start in heads[::size]]

    @property
    @abstractmethod
    def chunk_size(self) -> int: ...

    @property
    @abstractmethod
    def features_per_head(self) -> int: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, selection: Selection, /) -> Self: ...

    @abstractmethod
    def draw(self, heads: range) -> FloatArray:
        """The weights of these heads, laid out for `apply`."""

    @abstractmethod
    def apply(self, weights: FloatArray, out: FloatArray) -> None:
        """Write these heads' features, divided by the root of the width, into `out`."""


@dataclass(frozen=True)
class AttentionLayer(Layer):
    tokens: SplitTokens
    settings: Settings
    activation: str
    head_dim: int | None

    @property
    def chunk_size(self) -> int:
        return max(min(96, _LARGEST_CHUNK // self._normals_per_head), 1)

    @property
    def features_per_head(self) -> int:
        return int(self.tokens.keys.shape[1])

    @property
    def _normals_per_head(self) -> int:
        size = self.features_per_head
        return size * (size if self.head_dim is None else 2 * self.head_dim)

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
        normals = standard_normals(self.seed, heads, self._normals_per_head)
        if self.head_dim is None:
            weights = normals.reshape(-1, size, size) * self.settings.weight_variance**0.5
        else:
            query, key = normals.reshape(-1, 2, size, self.head_dim).swapaxes(0, 1)
            weights = query @ key.swapaxes(1, 2)
            weights *= (self.settings.weight_variance / self.head_dim) ** 0.5
        if self.settings.mean is not None:
            weights += self.settings.mean
        return weights

    def apply(self, weights: FloatArray, out: FloatArray) -> None:
        queries, query_offsets, keys, key_offsets = self.tokens
        for i in range(len(self)):
            checkpoint()
            q = queries[query_offsets[i] : query_offsets[i + 1]]
            k = keys[key_offsets[i] : key_offsets[i + 1]]
            scores = q @ weights @ k.T
            active = np.exp(scores) if self.activation == "exp" else np.maximum(scores, 0)
            out[i] = (active.mean(axis=1) @ k).ravel() / (len(k) * self.width**0.5)


@dataclass(frozen=True)
class MLPLayer(Layer):
    inputs: FloatArray  # One row a sequence: its tokens end to end, then a 1.
    weight_variance: float

    @property
    def chunk_size(self) -> int:
        size = int(self.inputs.shape[1])
        worth_a_product = min(128, _LARGEST_CHUNK // size)
        return max(min(512, LARGEST_KEPT_DRAW // size), worth_a_product, 1)

    @property
    def features_per_head(self) -> int:
        return 1

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, selection: Selection, /) -> Self:
        return replace(self, inputs=self.inputs[selection])

    def draw(self, heads: range) -> FloatArray:
        # ReLU is homogeneous, so the weights can carry the division by the root of the width.
        scale: float = (self.weight_variance / self.width) ** 0.5
        return scale * standard_normals(self.seed, heads, self.inputs.shape[1])

    def apply(self, weights: FloatArray, out: FloatArray) -> None:
        for start in range(0, len(self), _TILE_SIDE):
            checkpoint()
            rows = slice(start, start + _TILE_SIDE)
            np.maximum(self.inputs[rows] @ weights.T, 0, out=out[rows])
