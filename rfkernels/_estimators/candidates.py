"""The kernels that a fit may choose among, with their settings in units of the data."""

import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist

from rfkernels._base.checks import FloatArray
from rfkernels._base.lookup import Lookup, jointly_dense
from rfkernels._base.samples import Samples, unpacked
from rfkernels._base.sequences import Sequences, column_names, rows_of
from rfkernels._kernels.activations.biased import BiasedAttentionKernel
from rfkernels._kernels.activations.exp import ExpAttentionKernel
from rfkernels._kernels.activations.relu import AttentionKernel
from rfkernels._kernels.attention.geometry import split_tokens
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.combined import Combinable, wrap
from rfkernels._kernels.network.kernel import TransformerKernel
from rfkernels._kernels.operations import PREPROCESSED
from rfkernels._kernels.preprocessed import SHORTEST_WAVELENGTH, preprocess
from rfkernels._kernels.sets import SetKernel
from rfkernels._preprocessing.tokens import StandardTokens
from rfkernels._solvers.arrays import column_dots

_FEW = 400  # Tokens or samples, from which a typical size is taken.
# In medians, the mean square of a sequence that is large, and of one that counts in no scale.
_UNEVEN, _FAR_OUT = 10.0, 100.0
_ORDINARY_UNITS = 10.0
_NUMBERS_SEEN = 2**23  # Of the vectors of `Tokens`, from which their statistics are taken.


class KernelSpec(NamedTuple):
    """A kernel's settings. The family "plain" is `AttentionKernel` with its defaults."""

    query: str
    tokens: str = "given"
    positions: float = 0.0
    family: str = "plain"  # Or "set", "relu", "exp" or "transformer".
    sharpness: float = 2.0  # For set and exp: the exponent that a typical distance of keys costs.
    strength: float = 0.0  # Of the bias: a typical score's mean; for ReLU, in its deviations.
    offset: float = 1.0  # In units of a typical norm, between that of queries and of keys.
    depth: int = 1
    mirrored: bool = False  # Whether the kernel of the opposite bias is added.
    normalised: bool = False
    readout: float = 0.0  # The exponent that a typical distance of samples costs; 0 for none.


class _Sizes(NamedTuple):
    query: float  # Norms,
    key: float
    score: float  # the dot product of a query and one of its keys,
    distance: float  # and the squared distance between two keys.


class Preprocessing:
    """The statistics of all training tokens, and the scalings that are worth trying on them."""

    def __init__(self, samples: Samples) -> None:
        given = unpacked(samples).sequences
        self._shared: dict[str, Any] = {
            "scale": np.ones(()),
            "wavelength": max(2.0 * given.shape[1], SHORTEST_WAVELENGTH),
            "columns": json.dumps(column_names(given) or []),
        }
        self._mean = self._median = np.zeros(())
        self.scalings = ["given"]  # The first is preferred. One-hot tokens need no other.
        if not isinstance(tokens := rows_of(given), Lookup):
            self._learn(given)
        elif not tokens.is_one_hot:
            count = math.ceil(len(given) * _NUMBERS_SEEN / math.prod(tokens.shape))
            rows = np.random.default_rng(0).permutation(len(given))[:count]
            self._learn(Sequences(given[np.sort(rows)]))

    def _learn(self, everything: Sequences) -> None:
        sequences = everything
        while True:  # One sequence in other units would leave the others no variance.
            scaler = StandardTokens(length=1).fit(sequences)
            standard = (sequences.tokens / 2 - scaler.mean_ / 2) / scaler.scale_
            squares = np.add.reduceat(column_dots(standard.T, standard.T), sequences.offsets[:-1])
            squares /= sequences.lengths
            if not (far := squares > _FAR_OUT * np.median(squares)).any():
                break
            sequences = sequences[~far]
        # The directions of the shortest tokens depend on the centre, so no noise may move it.
        tokens = sequences.tokens
        is_off_centre = np.abs(np.sign(tokens).sum(axis=0)) > 3 * len(tokens) ** 0.5
        self._mean, self._median = scaler.mean_, np.median(tokens, axis=0) * is_off_centre
        self._shared["scale"] = scaler.scale_
        # Tokens of extreme sizes have no claim to be kept as they are.
        self.scalings = ["given", "standardised", "unit"]
        sizes = np.hypot(scaler.mean_, scaler.scale_ / len(scaler.scale_) ** 0.5)
        if sizes.max() > _ORDINARY_UNITS or scaler.scale_.max() < 1 / _ORDINARY_UNITS:
            self.scalings[:2] = "standardised", "given"
        if sequences is not everything or squares.max() > _UNEVEN * np.median(squares):
            self.scalings.insert(3 if sequences is everything else 0, "bounded")

    def settings(self, tokens: str, positions: float) -> dict[str, Any]:
        """The arguments of `preprocess`."""
        centre = self._median if tokens in ("unit", "bounded") else self._mean
        return {"tokens": tokens, "positions": positions, "centre": centre, **self._shared}


class KernelBuilder:
    """Makes kernels for some samples, of which `gram` computes the matrices."""

    def __init__(
        self,
        samples: Samples,
        preprocessing: Preprocessing,
        causal: bool,
        gram: Callable[[Kernel], FloatArray],
    ) -> None:
        self._samples, self._preprocessing = samples, preprocessing
        self._causal, self._gram = causal, gram
        self._sizes: Callable[[str, str, float], _Sizes] = cache(self._measure)

    def kernel(self, spec: KernelSpec) -> Combinable:
        kernel = self._preprocessed(spec)
        if spec.mirrored and spec.strength:
            kernel += self._preprocessed(spec._replace(strength=-spec.strength))
        if spec.normalised:
            kernel = kernel.normalized()
        if spec.readout:
            kernel = kernel.readout(_rounded(spec.readout / self._spread(kernel)))
        return kernel

    def balanced_sum(self, a: Combinable, b: Combinable) -> Combinable:
        return a + _rounded(self._spread(a) / self._spread(b)) * b

    def _spread(self, kernel: Kernel) -> float:
        """The typical squared distance between two samples' features."""
        gram = _few(_few(self._gram(kernel)).T)
        distances = gram.diagonal() + gram.diagonal()[:, np.newaxis] - 2 * gram
        return _typical(distances[distances > 1e-9 * gram.diagonal()])

    def _preprocessed(self, spec: KernelSpec) -> Combinable:
        if spec.tokens == "given" and not spec.positions:
            return self._layer(spec)
        settings = self._preprocessing.settings(spec.tokens, spec.positions)
        return wrap(PREPROCESSED, kernel=self._layer(spec), **settings)

    def _layer(self, spec: KernelSpec) -> Combinable:
        shared: dict[str, Any] = {"query": spec.query, "causal": self._causal}
        if spec.family == "plain":
            return AttentionKernel(**shared)
        query, key, score, distance = self._sizes(spec.query, spec.tokens, spec.positions)
        shared["offset"] = offset = _rounded(spec.offset * query**0.5 * key**0.5)
        if spec.family == "set":
            return SetKernel(_rounded(spec.sharpness / distance))
        if spec.family == "transformer":
            return TransformerKernel(spec.depth, offset=offset, causal=self._causal)
        if spec.family == "exp":
            shared["weight_variance"] = _rounded(
                2 * spec.sharpness / distance / (query**2 + offset**2)
            )
            return ExpAttentionKernel(_rounded(spec.strength / score), **shared)
        if not spec.strength:
            return AttentionKernel(**shared)
        sigma = 0.5 * np.hypot(query, offset) * np.hypot(key, offset)
        return BiasedAttentionKernel(_rounded(spec.strength * sigma / score), **shared)

    def _measure(self, query: str, tokens: str, positions: float) -> _Sizes:
        seen = preprocess(self._samples, "X", **self._preprocessing.settings(tokens, positions))
        split = split_tokens(seen, query, self._causal, None, "X")
        starts, stops = _few(split.spans()).T
        chosen = np.random.default_rng(0).integers(starts, stops, (8, len(starts)))
        parts = _few(split.queries), split.keys[chosen.ravel()], _few(split.keys)
        queries, keys, others = jointly_dense(*parts)
        keys = keys.reshape(*chosen.shape, -1)
        scores = np.sqrt(np.mean(np.sum(queries * keys, axis=2) ** 2, axis=0))
        norms = (np.linalg.norm(each, axis=-1) for each in (queries, keys))
        return _Sizes(*map(_typical, (*norms, scores, pdist(others, "sqeuclidean"))))


def _rounded(value: float) -> float:
    """Three significant digits, so that a kernel is easy to read and to type."""
    return float(f"{value:.3g}")


def _few(rows: NDArray[Any]) -> NDArray[Any]:
    """A random subset, since a stride could meet the same position of every sequence."""
    return rows[np.random.default_rng(0).permutation(len(rows))[:_FEW]]


def _typical(sizes: FloatArray) -> float:
    positive = sizes[(sizes > 0) & np.isfinite(sizes)]
    return float(np.median(positive)) if positive.size else 1.0
