"""Sampled heads in NumPy: for activations that are not compiled, and for gradients.

Arrays have the axes (sequences, queries, heads, keys or coordinates), or some of them.
"""

from collections.abc import Iterator

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._kernels.attention.heads import SampledHeads
from rfkernels._kernels.sampling.factored import Factored
from rfkernels._kernels.sampling.layer import HeadSizes, Layer
from rfkernels._runtime.threads import checkpoint

_NUMBERS_HELD = 2**17


class ArrayHeads(SampledHeads):
    def arrange(self, weights: FloatArray) -> FloatArray:
        """As (rows of W, heads, coordinates), so that one product gives every head's probe."""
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
                for part in row_parts(
                    len(alike), max(for_queries, n_keys * keys.shape[1]), _NUMBERS_HELD
                ):
                    rows = alike[part]
                    own = queries[query_offsets[rows, np.newaxis] + np.arange(n_queries)]
                    yield heads, rows, own, keys[starts[rows, np.newaxis] + np.arange(n_keys)]

    def _pieces(
        self, queries: FloatArray, keys: FloatArray, n_heads: int
    ) -> list[tuple[FloatArray, FloatArray]]:
        """A few queries at a time, with the keys that they all see."""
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
    """With no variance every head is the bias, and no gradient flows to its random part."""

    all_alike = True

    @staticmethod
    def sizes(plain: HeadSizes) -> HeadSizes:
        return plain._replace(normals=1, weights=plain.features)

    def weights(self, heads: range) -> FloatArray:
        return np.zeros((len(heads), self.head.weights))

    def _probes(self, arranged: FloatArray, queries: FloatArray) -> FloatArray:
        return self.law.times_mean(queries)


class TangentHeads(ArrayHeads):
    """A head's features are the gradients of its output in its values, and then in its weights."""

    @staticmethod
    def sizes(plain: HeadSizes) -> HeadSizes:
        count = plain.weights + plain.features
        return plain._replace(weights=count, features=count)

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
    """The gradient in W is the outer product of the query and the gradient in its probe."""

    @staticmethod
    def sizes(plain: HeadSizes) -> HeadSizes:
        return TangentHeads.sizes(plain)._replace(features=2 * plain.features)

    @property
    def carriers(self) -> FloatArray:
        return self.tokens.queries

    def against(self, other: Layer) -> Layer:
        if isinstance(other, Factored):
            return self
        return TangentHeads.of(self.tokens, self.law, self.rule, self.draw, self.dtype)

    def _by_weights(self, queries: FloatArray, by_probe: FloatArray) -> FloatArray:
        return by_probe[:, 0]
