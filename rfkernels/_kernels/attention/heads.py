"""Sampled attention heads."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType
from rfkernels._base.parts import Selection, row_parts
from rfkernels._kernels.attention.activation import Activation
from rfkernels._kernels.attention.head_loop import LANES, Heads
from rfkernels._kernels.attention.tokens import QueriesAndKeys
from rfkernels._kernels.attention.weights import WeightLaw
from rfkernels._kernels.sampling import layer
from rfkernels._kernels.sampling.layer import Draw, HeadSizes, Layer
from rfkernels._kernels.sampling.seeds import standard_normals
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.products import padded_zeros


@dataclass
class SampledHeads(Layer):
    tokens: QueriesAndKeys
    law: WeightLaw
    activation: Activation

    @classmethod
    def of(
        cls, tokens: QueriesAndKeys, law: WeightLaw, act: Activation, draw: Draw, dtype: FloatType
    ) -> Self:
        size = tokens.keys.shape[1]
        normals = size * (size if draw.head_dim is None else 2 * draw.head_dim)
        head = HeadSizes(normals, size**2, size, LANES)
        return cls(draw, head, dtype, act.advice, tokens, law, act)

    @property
    def input_size(self) -> int:
        return self.tokens.keys.size

    def __len__(self) -> int:
        return len(self.tokens.key_offsets) - 1

    def __getitem__(self, selection: Selection, /) -> Self:
        return replace(self, tokens=self.tokens.select(selection))

    def weights(self, heads: range) -> FloatArray:
        size, head_dim = self.head.features, self.draw.head_dim
        normals = standard_normals(self.draw.seed, heads, self.head.normals)
        if head_dim is None:
            weights = normals.reshape(-1, size, size) * self.law.variance**0.5
        else:
            query, key = normals.reshape(-1, 2, size, head_dim).swapaxes(0, 1)
            weights = query @ key.swapaxes(1, 2)
            weights *= (self.law.variance / head_dim) ** 0.5
        self.law.add_mean(weights)
        return np.reshape(weights, (len(heads), -1))

    def arrange(self, weights: FloatArray) -> FloatArray:
        size, n_vectors = self.head.features, -(-len(weights) // LANES)
        vectors = padded_zeros(weights, n_vectors * size**2, LANES).reshape(n_vectors, -1, LANES)
        for vector, heads in zip(vectors, row_parts(len(weights), 1, LANES), strict=True):
            vector[:, : heads.stop - heads.start] = weights[heads].T
        return vectors.reshape(n_vectors, size, size * LANES)

    def apply(self, arranged: FloatArray, n_heads: int, out: FloatArray, column: int) -> bool:
        # Arrays that have crossed a process may be read-only, which Numba would compile anew for.
        tokens = QueriesAndKeys._make(np.require(each, None, ["C", "W"]) for each in self.tokens)
        heads, size = Heads(arranged, n_heads, self.width**-0.5, column), self.head.features
        longest = int(np.diff(tokens.key_offsets).max(initial=0))
        query_cost = len(arranged) * LANES * size * (size + 2 * longest)
        budget = layer.MULTIPLY_ADDS_BETWEEN_CHECKPOINTS
        for queries in row_parts(len(tokens.queries), query_cost, budget):
            checkpoint()
            if not self.activation.function(tokens, queries.start, queries.stop, heads, out):
                return False
        return True

    def heavy_tail(self) -> str | None:
        queries, query_offsets, keys, key_offsets = self.tokens
        query_norms = np.maximum.reduceat(np.linalg.norm(queries, axis=1), query_offsets[:-1])
        key_norms = np.maximum.reduceat(np.linalg.norm(keys, axis=1), key_offsets[:-1])
        sigma = float(self.law.variance**0.5 * (query_norms * key_norms).max())
        return self.activation.heavy_tail(sigma, self.width, self.draw.head_dim)
