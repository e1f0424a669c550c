"""Sampled attention heads: their weights, features and gradients."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import Selection, row_parts
from rfkernels._kernels.attention.activation import Activation, HeadRule
from rfkernels._kernels.attention.geometry import QueriesAndKeys
from rfkernels._kernels.attention.head_loop import Attending, Heads
from rfkernels._kernels.attention.terms import WeightLaw
from rfkernels._kernels.base import Request
from rfkernels._kernels.sampling import layer
from rfkernels._kernels.sampling.layer import Factored, HeadSizes, Layer, NoHeadsError
from rfkernels._kernels.sampling.seeds import Draw, standard_normals
from rfkernels._runtime.threads import checkpoint
from rfkernels._simd.products import padded_zeros
from rfkernels._simd.vectors import LANES
from rfkernels.exceptions import UnsupportedError

_NUMBERS_HELD = 2**17


@dataclass
class SampledHeads(Layer):
    """The batch of a finite attention layer. A subclass applies the weights drawn here."""

    tokens: QueriesAndKeys
    law: WeightLaw
    rule: HeadRule

    @property
    def input_size(self) -> int:
        return int(self.tokens.keys.size)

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
    """Heads by their rule's compiled loop, side by side in vector lanes."""

    def arrange(self, weights: FloatArray) -> FloatArray:
        size, n_vectors = self.head.features, -(-len(weights) // LANES)
        vectors = padded_zeros(weights, n_vectors * size**2, LANES).reshape(n_vectors, -1, LANES)
        for vector, heads in zip(vectors, row_parts(len(weights), 1, LANES), strict=True):
            vector[:, : heads.stop - heads.start] = weights[heads].T
        return vectors.reshape(n_vectors, size, size * LANES)

    def apply(self, arranged: FloatArray, n_heads: int, out: FloatArray, column: int) -> bool:
        assert self.rule.compiled is not None
        # Arrays that have crossed a process may be read-only, which Numba would compile anew for.
        arrays = *self.tokens[:3], self.tokens.spans()
        tokens = Attending._make(np.require(each, None, ["C", "W"]) for each in arrays)
        heads, size = Heads(arranged, n_heads, self.width**-0.5, column), self.head.features
        longest = int(np.diff(self.tokens.key_offsets).max(initial=0))
        query_cost = len(arranged) * LANES * size * (size + 2 * longest)
        budget = layer.MULTIPLY_ADDS_BETWEEN_CHECKPOINTS
        for queries in row_parts(len(tokens.queries), query_cost, budget):
            checkpoint()
            if not self.rule.compiled(tokens, queries.start, queries.stop, heads, out):
                return False
        return True


class ArrayHeads(SampledHeads):
    """Heads in NumPy: for activations that are not compiled, and for gradients.

    Arrays have the axes (sequences, queries, heads, keys or coordinates), or some of them.
    """

    def arrange(self, weights: FloatArray) -> FloatArray:
        """Transpose to (rows of W, heads, coordinates), so one product gives all probes."""
        size = self.tokens.keys.shape[1]
        return np.ascontiguousarray(weights.reshape(len(weights), -1, size).swapaxes(0, 1))

    def apply(self, arranged: FloatArray, n_heads: int, out: FloatArray, column: int) -> bool:
        features = out[:, column : column + n_heads * self.head.features]
        for heads, rows, queries, keys in self._parts(n_heads):
            weights = arranged[:, heads]
            pieces = self._pieces(queries, keys, weights.shape[1])
            total = sum(self._features(weights, *piece) for piece in pieces)
            scale = queries.shape[1] * self.width**0.5
            place = slice(heads.start * self.head.features, heads.stop * self.head.features)
            features[rows, place] = np.reshape(total, (len(rows), -1)) / scale
        return bool(np.isfinite(features).all())

    def _parts(self, n_heads: int) -> Iterator[tuple[slice, IntArray, FloatArray, FloatArray]]:
        """Yield some heads, and some samples of one length with their queries and their keys."""
        queries, query_offsets, keys = self.tokens[:3]
        starts, stops = self.tokens.spans()[query_offsets[1:] - 1].T
        lengths = np.column_stack([np.diff(query_offsets), stops - starts])
        for n_queries, n_keys in np.unique(lengths, axis=0):
            alike = np.flatnonzero((lengths == (n_queries, n_keys)).all(axis=1))
            for heads in row_parts(n_heads, n_keys + keys.shape[1], _NUMBERS_HELD):
                for_queries = n_queries * (heads.stop - heads.start) * (n_keys + keys.shape[1])
                for_sample = max(for_queries, n_keys * keys.shape[1])
                for part in row_parts(len(alike), for_sample, _NUMBERS_HELD):
                    rows = alike[part]
                    own = queries[query_offsets[rows, np.newaxis] + np.arange(n_queries)]
                    yield heads, rows, own, keys[starts[rows, np.newaxis] + np.arange(n_keys)]

    def _pieces(
        self, queries: FloatArray, keys: FloatArray, n_heads: int
    ) -> list[tuple[FloatArray, FloatArray]]:
        """Split the queries into small groups, each with the keys that it sees."""
        _, n_queries, size = queries.shape
        if self.tokens.causal and n_queries > 1:
            return [(queries[:, t : t + 1], keys[:, : t + 1]) for t in range(n_queries)]
        for_query = n_heads * (keys.shape[1] + size)
        return [(queries[:, few], keys) for few in row_parts(n_queries, for_query, _NUMBERS_HELD)]

    def _features(self, arranged: FloatArray, queries: FloatArray, keys: FloatArray) -> FloatArray:
        """The sum of the features over these queries, (sequences, heads, features)."""
        return self._outputs(self._scores(arranged, queries, keys), keys)

    def _probes(self, arranged: FloatArray, queries: FloatArray) -> FloatArray:
        size = queries.shape[1]
        return queries @ arranged[:size].reshape(size, -1)

    def _scores(self, arranged: FloatArray, queries: FloatArray, keys: FloatArray) -> FloatArray:
        checkpoint()
        n, n_queries, size = queries.shape
        probes = self._probes(arranged, queries.reshape(-1, size)).reshape(n, -1, size)
        return (probes @ keys.swapaxes(1, 2)).reshape(n, n_queries, -1, keys.shape[1])

    def _outputs(self, scores: FloatArray, keys: FloatArray) -> FloatArray:
        return np.asarray(self.rule.attention(scores).sum(axis=1) @ keys)


class FixedHead(ArrayHeads):
    """Heads without variance: each is the bias, with no gradient in its random part."""

    all_alike = True

    def weights(self, heads: range) -> FloatArray:
        return np.zeros((len(heads), self.head.weights))

    def _probes(self, arranged: FloatArray, queries: FloatArray) -> FloatArray:
        return self.law.times_mean(queries)


class TangentHeads(ArrayHeads):
    """Heads whose features are their output's gradients, in the values and then in W."""

    def weights(self, heads: range) -> FloatArray:
        weights, values = self.matrices(heads)  # The values go below W, as one more row.
        return np.hstack([weights.reshape(len(heads), -1), values])

    def _features(self, arranged: FloatArray, queries: FloatArray, keys: FloatArray) -> FloatArray:
        scores = self._scores(arranged, queries, keys)
        values = (self.law.variance**0.5 * arranged[-1]) @ keys.swapaxes(1, 2)
        by_probe = self.rule.gradient(scores, values[:, np.newaxis]) @ keys[:, np.newaxis]
        return np.concatenate([self._outputs(scores, keys), self._by_weights(queries, by_probe)], 2)

    def _by_weights(self, queries: FloatArray, by_probe: FloatArray) -> FloatArray:
        """The gradient in W, row by row, from that in each query's probe."""
        n, n_queries, n_heads, size = by_probe.shape
        products = queries.swapaxes(1, 2) @ by_probe.reshape(n, n_queries, -1)
        return products.reshape(n, size, n_heads, size).swapaxes(1, 2).reshape(n, n_heads, -1)


class OneQueryTangentHeads(TangentHeads, Factored):
    """Gradients for one query, in which that in W is the query times that in its probe."""

    @property
    def left_factors(self) -> FloatArray:
        return np.asarray(self.tokens.queries)

    def against(self, other: Layer) -> Layer:
        if isinstance(other, Factored):
            return self
        head = self.head._replace(features=self.head.weights)
        return TangentHeads(self.draw, head, self.tokens, self.law, self.rule, dtype=self.dtype)

    def _by_weights(self, queries: FloatArray, by_probe: FloatArray) -> FloatArray:
        return by_probe[:, 0]


def sample_heads(
    tokens: QueriesAndKeys, law: WeightLaw, rule: HeadRule, draw: Draw, request: Request
) -> SampledHeads:
    """The batch of a finite layer, or of its tangent kernel."""
    if request.tangent and draw.head_dim is not None:
        raise UnsupportedError(
            "There is no tangent kernel with head_dim: it would train separate query and key "
            "matrices, whose limit is another kernel. Leave head_dim out.",
            argument="head_dim",
        )
    if request.tangent and isinstance(rule, Activation) and rule.slope is None:
        raise NoHeadsError(
            "The tangent kernel of sampled heads needs the activation's slope, which is not "
            "known for a function of your own. Use the exact kernel.ntk(), or a named one."
        )
    size = tokens.keys.shape[1]
    normals, trained = _normals_in_w(size, draw) + size, size**2 + size  # W, and the values.
    kind: type[SampledHeads]
    if law.variance == 0:
        kind, head = FixedHead, HeadSizes(1, size, size)
    elif request.tangent and tokens.has_several_queries:
        kind, head = TangentHeads, HeadSizes(normals, trained, trained)
    elif request.tangent:
        kind, head = OneQueryTangentHeads, HeadSizes(normals, trained, 2 * size)
    elif rule.compiled is None:
        kind, head = ArrayHeads, HeadSizes(normals, size**2, size)
    else:
        kind, head = CompiledHeads, HeadSizes(normals, size**2, size, LANES)
    return kind(draw, head, tokens, law, rule, dtype=request.dtype, advice=rule.advice)
