"""Sampled attention heads: their weights, and their features by the compiled loop."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType
from rfkernels._base.parts import Selection, row_parts
from rfkernels._kernels.attention.activation import HeadRule
from rfkernels._kernels.attention.head_loop import Attending, Heads
from rfkernels._kernels.attention.tokens import QueriesAndKeys
from rfkernels._kernels.attention.weights import WeightLaw
from rfkernels._kernels.sampling import layer
from rfkernels._kernels.sampling.layer import Draw, HeadSizes, Layer
from rfkernels._kernels.sampling.seeds import standard_normals
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.products import padded_zeros
from rfkernels._simd.vectors import LANES


@dataclass
class SampledHeads(Layer):
    tokens: QueriesAndKeys
    law: WeightLaw
    rule: HeadRule

    @classmethod
    def of(
        cls, tokens: QueriesAndKeys, law: WeightLaw, rule: HeadRule, draw: Draw, dtype: FloatType
    ) -> Self:
        size = tokens.keys.shape[1]
        head = cls.sizes(HeadSizes(_normals_in_w(size, draw) + size, size**2, size))
        return cls(draw, head, dtype, rule.advice, tokens, law, rule)

    @staticmethod
    def sizes(plain: HeadSizes) -> HeadSizes:
        """What this class makes of the sizes of a head that holds W and gives its output."""
        return plain

    @property
    def input_size(self) -> int:
        return self.tokens.keys.size

    def __len__(self) -> int:
        return len(self.tokens.query_offsets) - 1

    def __getitem__(self, selection: Selection, /) -> Self:
        return replace(self, tokens=self.tokens.select(selection))

    def matrices(self, heads: range) -> tuple[FloatArray, FloatArray]:
        size, head_dim = self.tokens.keys.shape[1], self.draw.head_dim
        normals = standard_normals(self.draw.seed, heads, _normals_in_w(size, self.draw) + size)
        if head_dim is None:
            weights = normals[:, :-size].reshape(-1, size, size) * self.law.variance**0.5
        else:
            query, key = normals[:, :-size].reshape(-1, 2, size, head_dim).swapaxes(0, 1)
            weights = query @ key.swapaxes(1, 2)
            weights *= (self.law.variance / head_dim) ** 0.5
        self.law.add_mean(weights)
        return weights, normals[:, -size:]

    def weights(self, heads: range) -> FloatArray:
        return self.matrices(heads)[0].reshape(len(heads), -1)

    def heavy_tail(self) -> str | None:
        query_norms = np.linalg.norm(self.tokens.queries, axis=1)
        norms = np.append(np.linalg.norm(self.tokens.keys, axis=1), 0.0)
        key_norms = np.maximum.reduceat(norms, self.tokens.spans().ravel())[::2]
        sigma = float(self.law.variance**0.5 * (query_norms * key_norms).max())
        return self.rule.heavy_tail(sigma, self.width, self.draw.head_dim)


def _normals_in_w(size: int, draw: Draw) -> int:
    return size * (size if draw.head_dim is None else 2 * draw.head_dim)


class CompiledHeads(SampledHeads):
    @staticmethod
    def sizes(plain: HeadSizes) -> HeadSizes:
        return plain._replace(lanes=LANES)

    def arrange(self, weights: FloatArray) -> FloatArray:
        size, n_vectors = self.head.features, -(-len(weights) // LANES)
        vectors = padded_zeros(weights, n_vectors * size**2, LANES).reshape(n_vectors, -1, LANES)
        for vector, heads in zip(vectors, row_parts(len(weights), 1, LANES), strict=True):
            vector[:, : heads.stop - heads.start] = weights[heads].T
        return vectors.reshape(n_vectors, size, size * LANES)

    def apply(self, arranged: FloatArray, n_heads: int, out: FloatArray, column: int) -> bool:
        assert self.rule.function is not None
        # Arrays that have crossed a process may be read-only, which Numba would compile anew for.
        arrays = (
            self.tokens.queries,
            self.tokens.query_offsets,
            self.tokens.keys,
            self.tokens.spans(),
        )
        tokens = Attending._make(np.require(each, None, ["C", "W"]) for each in arrays)
        heads, size = Heads(arranged, n_heads, self.width**-0.5, column), self.head.features
        longest = int(np.diff(self.tokens.key_offsets).max(initial=0))
        query_cost = len(arranged) * LANES * size * (size + 2 * longest)
        budget = layer.MULTIPLY_ADDS_BETWEEN_CHECKPOINTS
        for queries in row_parts(len(tokens.queries), query_cost, budget):
            checkpoint()
            if not self.rule.function(tokens, queries.start, queries.stop, heads, out):
                return False
        return True
