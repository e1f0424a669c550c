"""The kernels that an automatic search may try, described in units of the data."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist

from rfkernels._base.checks import FloatArray
from rfkernels._base.samples import Samples, unpacked
from rfkernels._kernels.activations.biased import BiasedAttentionKernel
from rfkernels._kernels.activations.exp import ExpAttentionKernel
from rfkernels._kernels.activations.relu import AttentionKernel
from rfkernels._kernels.attention.tokens import split_tokens
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.combined import Combinable, formula_of, leaves_of
from rfkernels._kernels.formulas import Values
from rfkernels._kernels.sets import SetKernel
from rfkernels._kernels.transformer.kernel import TransformerKernel

_FEW = 400  # Tokens or samples, from which a typical size is taken.
_MATRICES_KEPT = 16


class Recipe(NamedTuple):
    family: str  # "set", "relu", "exp" or "transformer"
    query: str = "mean"
    sharpness: float = 1.0  # For set and exp: the exponent that a typical distance of keys costs.
    strength: float = 0.0  # Of the bias: a typical score's mean; for ReLU, in its deviations.
    offset: float = 1.0  # In units of a typical norm, between that of queries and of keys.
    depth: int = 1
    mirrored: bool = False  # Whether the kernel of the opposite bias is added.
    normalised: bool = False
    readout: float = 0.0  # The exponent that a typical distance of samples costs; 0 for none.


class _Sizes(NamedTuple):
    query: float  # Norms,
    key: float
    score: float  # and the dot product of a query and one of its keys.


class Kitchen:
    """Turns recipes into kernels for some samples, and makes their matrices from a few kept."""

    def __init__(self, samples: Samples, causal: bool, n_jobs: int | None) -> None:
        self._samples, self._causal = samples, causal
        self._leaves: dict[str, Kernel] = {}
        self._sizes: Callable[[str], _Sizes] = cache(self._measure)
        self._matrix = lru_cache(_MATRICES_KEPT)(
            lambda name: self._leaves[name](samples, n_jobs=n_jobs, progress=False)
        )
        keys = _few(unpacked(samples).keys().tokens)
        self._distance = _typical(pdist(keys, "sqeuclidean"))

    def kernel(self, recipe: Recipe) -> Combinable:
        kernel = self._layer(recipe)
        if recipe.mirrored and recipe.strength:
            kernel += self._layer(recipe._replace(strength=-recipe.strength))
        if recipe.normalised:
            kernel = kernel.normalized()
        if recipe.readout:
            kernel = kernel.readout(rounded(recipe.readout / self.spread(kernel)))
        return kernel

    def gram(self, kernel: Kernel) -> FloatArray:
        leaves = list(leaves_of(kernel))
        self._leaves |= {repr(leaf): leaf for leaf in leaves}
        matrices = (self._matrix(repr(leaf)) for leaf in leaves)
        values = (Values(each, each.diagonal(), each.diagonal()) for each in matrices)
        with np.errstate(over="ignore", invalid="ignore"):
            gram = formula_of(kernel).of(values).block
        if not np.isfinite(gram).all():
            raise ValueError(f"{kernel!r} overflows.")
        return np.asarray(gram / 2 + gram.T / 2)

    def spread(self, kernel: Kernel) -> float:
        """The typical squared distance between two samples' features."""
        gram = _few(_few(self.gram(kernel)).T)
        distances = gram.diagonal() + gram.diagonal()[:, np.newaxis] - 2 * gram
        return _typical(distances[distances > 1e-9 * gram.diagonal()])

    def _layer(self, recipe: Recipe) -> Combinable:
        if recipe.family == "set":
            return SetKernel(rounded(recipe.sharpness / self._distance))
        query, key, score = self._sizes(recipe.query)
        offset = rounded(recipe.offset * query**0.5 * key**0.5)
        if recipe.family == "transformer":
            return TransformerKernel(recipe.depth, offset=offset, causal=self._causal)
        shared = {"offset": offset, "query": recipe.query, "causal": self._causal}
        if recipe.family == "exp":
            variance = rounded(2 * recipe.sharpness / self._distance / (query**2 + offset**2))
            bias = rounded(recipe.strength / score)
            return ExpAttentionKernel(bias, weight_variance=variance, **shared)  # type: ignore[arg-type]
        if not recipe.strength:
            return AttentionKernel(**shared)  # type: ignore[arg-type]
        sigma = 0.5 * np.hypot(query, offset) * np.hypot(key, offset)
        return BiasedAttentionKernel(rounded(recipe.strength * sigma / score), **shared)  # type: ignore[arg-type]

    def _measure(self, query: str) -> _Sizes:
        tokens = split_tokens(self._samples, query, self._causal, 0.0, "X")
        queries, (starts, stops) = _few(tokens.queries), _few(tokens.spans()).T
        keys = tokens.keys[np.random.default_rng(0).integers(starts, stops, (8, len(starts)))]
        scores = np.sqrt(np.mean(np.sum(queries * keys, axis=2) ** 2, axis=0))
        norms = (np.linalg.norm(each, axis=-1) for each in (queries, keys))
        return _Sizes(*map(_typical, (*norms, scores)))


def rounded(value: float) -> float:
    """So that a kernel is easy to read, and to type."""
    return float(f"{value:.3g}")


def _few(rows: NDArray[Any]) -> NDArray[Any]:
    """At random, since a stride could meet the same position of every sequence."""
    return rows[np.random.default_rng(0).permutation(len(rows))[:_FEW]]


def _typical(sizes: FloatArray) -> float:
    positive = sizes[(sizes > 0) & np.isfinite(sizes)]
    return float(np.median(positive)) if positive.size else 1.0
