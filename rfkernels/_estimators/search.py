"""The search of ``select_kernel(kernels="auto")``: coordinate descent over a few coarse grids."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.samples import PerToken, Samples, is_cross, sequences_of, unpacked
from rfkernels._estimators.fitted import TrainingSet
from rfkernels._estimators.fitting import Options, Task, solve
from rfkernels._estimators.review import Review, ignore
from rfkernels._kernels.activations.biased import BiasedAttentionKernel
from rfkernels._kernels.activations.exp import ExpAttentionKernel
from rfkernels._kernels.activations.relu import AttentionKernel
from rfkernels._kernels.attention.geometry import split_tokens
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.combined import Combinable, formula_of, leaves_of
from rfkernels._kernels.operations import Values
from rfkernels._kernels.sets import SetKernel
from rfkernels._kernels.transformer.kernel import TransformerKernel
from rfkernels._runtime.threads import filtering
from rfkernels.exceptions import AccuracyWarning, NumericalError

_FEW = 400  # Tokens or samples, from which a typical size is taken.
_MATRICES_KEPT = 16
_MOST_SAMPLES, _FEWEST_SAMPLES = 1500, 200
_MULTIPLY_ADDS = 1e11  # For a matrix, between those limits.
_LEAST_GAIN = 0.002  # The share of the error that is worth a step.

_STEPS: dict[str, tuple[Any, ...]] = {
    "sharpness": tuple(2.0 ** np.arange(-3, 7)),
    "strength": (-4, -2, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2, 4),
    "offset": (0, 0.125, 0.25, 0.5, 1, 2, 4, 8, 16),
    "depth": (1, 2, 4),
    "mirrored": (False, True),
    "normalised": (False, True),
    "readout": (0, 0.125, 0.25, 0.5, 1, 2, 4),
}
_FIELDS = {
    "set": ("sharpness", "normalised", "readout"),
    "relu": ("readout", "normalised", "offset", "strength", "mirrored"),
    "exp": ("sharpness", "offset", "strength", "readout", "mirrored"),
    "transformer": ("depth", "offset", "readout"),
}


class KernelSpec(NamedTuple):
    """A kernel's settings, in units of the data."""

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


class KernelBuilder:
    """Makes kernels for some samples, and their Gram matrices from cached ones of their parts."""

    def __init__(self, samples: Samples, causal: bool, n_jobs: int | None) -> None:
        self._samples, self._causal = samples, causal
        self._leaves: dict[str, Kernel] = {}
        self._sizes: Callable[[str], _Sizes] = cache(self._measure)
        self._matrix = lru_cache(_MATRICES_KEPT)(
            lambda name: self._leaves[name](samples, n_jobs=n_jobs, progress=False)
        )
        keys = _few(unpacked(samples).keys().tokens)
        self._distance = _typical(pdist(keys, "sqeuclidean"))

    def kernel(self, spec: KernelSpec) -> Combinable:
        kernel = self._layer(spec)
        if spec.mirrored and spec.strength:
            kernel += self._layer(spec._replace(strength=-spec.strength))
        if spec.normalised:
            kernel = kernel.normalized()
        if spec.readout:
            kernel = kernel.readout(_rounded(spec.readout / self.spread(kernel)))
        return kernel

    def gram(self, kernel: Kernel) -> FloatArray:
        leaves = leaves_of(kernel)
        self._leaves |= {repr(leaf): leaf for leaf in leaves}
        matrices = (self._matrix(repr(leaf)) for leaf in leaves)
        values = (Values(each, each.diagonal(), each.diagonal()) for each in matrices)
        with np.errstate(over="ignore", invalid="ignore"):
            gram = formula_of(kernel).of(values).block
        if not np.isfinite(gram).all():
            raise NumericalError(f"{kernel!r} overflows.")
        return np.asarray(gram / 2 + gram.T / 2)

    def spread(self, kernel: Kernel) -> float:
        """The typical squared distance between two samples' features."""
        gram = _few(_few(self.gram(kernel)).T)
        distances = gram.diagonal() + gram.diagonal()[:, np.newaxis] - 2 * gram
        return _typical(distances[distances > 1e-9 * gram.diagonal()])

    def _layer(self, spec: KernelSpec) -> Combinable:
        if spec.family == "set":
            return SetKernel(_rounded(spec.sharpness / self._distance))
        query, key, score = self._sizes(spec.query)
        offset = _rounded(spec.offset * query**0.5 * key**0.5)
        if spec.family == "transformer":
            return TransformerKernel(spec.depth, offset=offset, causal=self._causal)
        shared = {"offset": offset, "query": spec.query, "causal": self._causal}
        if spec.family == "exp":
            variance = _rounded(2 * spec.sharpness / self._distance / (query**2 + offset**2))
            bias = _rounded(spec.strength / score)
            return ExpAttentionKernel(bias, weight_variance=variance, **shared)  # type: ignore[arg-type]
        if not spec.strength:
            return AttentionKernel(**shared)  # type: ignore[arg-type]
        sigma = 0.5 * np.hypot(query, offset) * np.hypot(key, offset)
        return BiasedAttentionKernel(_rounded(spec.strength * sigma / score), **shared)  # type: ignore[arg-type]

    def _measure(self, query: str) -> _Sizes:
        tokens = split_tokens(self._samples, query, self._causal, 0.0, "X")
        queries, (starts, stops) = _few(tokens.queries), _few(tokens.spans()).T
        keys = tokens.keys[np.random.default_rng(0).integers(starts, stops, (8, len(starts)))]
        scores = np.sqrt(np.mean(np.sum(queries * keys, axis=2) ** 2, axis=0))
        norms = (np.linalg.norm(each, axis=-1) for each in (queries, keys))
        return _Sizes(*map(_typical, (*norms, scores)))


def _rounded(value: float) -> float:
    """Three significant digits, so that a kernel is easy to read and to type."""
    return float(f"{value:.3g}")


def _few(rows: NDArray[Any]) -> NDArray[Any]:
    """A random subset, since a stride could meet the same position of every sequence."""
    return rows[np.random.default_rng(0).permutation(len(rows))[:_FEW]]


def _typical(sizes: FloatArray) -> float:
    positive = sizes[(sizes > 0) & np.isfinite(sizes)]
    return float(np.median(positive)) if positive.size else 1.0


class Candidate(NamedTuple):
    """A kernel that was tried. If it could not be fitted, it has no ridge and an infinite error."""

    kernel: Kernel
    alpha: float | FloatArray | None
    error: float


def subsample(samples: Samples, task: Task, is_classified: bool) -> IntArray:
    """The rows to search on: fewer for long sequences, and some of every class."""
    contexts, rows = unpacked(samples), np.flatnonzero(task.weights)
    lengths = contexts.keys().lengths[contexts.owners()]
    if contexts.n_queries is not None and contexts.places is None:
        lengths = lengths * contexts.n_queries
    entry = lengths.mean() ** 2 * (samples.shape[-1] + 64) / 2
    size = int(np.clip(np.sqrt(_MULTIPLY_ADDS / entry), _FEWEST_SAMPLES, _MOST_SAMPLES))
    rows = np.random.default_rng(0).permutation(rows)
    turns = np.arange(len(rows)) / len(rows)
    if is_classified:
        classes = np.unique(task.targets[rows], axis=0, return_inverse=True)[1].ravel()
        for number, count in enumerate(np.bincount(classes)):
            turns[classes == number] = np.arange(count) / count
    return np.sort(rows[np.argsort(turns, kind="stable")[:size]])


class Search:
    """Tries kernels on some rows of X, and keeps each one's result."""

    def __init__(self, X: Samples, task: Task, rows: IntArray, options: Options, causal: bool):
        self._samples = unpacked(X[rows]).samples()
        self._task = task.of_rows(rows)._replace(keeps_left_out=False)
        self._options = replace(options, solver="direct", client=None, cache_dir=None)
        self._builder = KernelBuilder(self._samples, causal, options.n_jobs)
        self._trials: dict[str, tuple[float, Candidate]] = {}

    @property
    def candidates(self) -> list[Candidate]:
        """The kernels that were tried, in that order."""
        return [candidate for _, candidate in self._trials.values()]

    @property
    def ranking(self) -> list[Candidate]:
        return [candidate for _, candidate in sorted(self._trials.values(), key=lambda t: t[0])]

    def explore(self, queries: list[str]) -> None:
        """Try every kernel that is worth it. The first of the `queries` is preferred."""
        builder, error = self._builder, self._error
        if queries == ["all"]:
            other_family = _descend(KernelSpec("transformer", "all"), error)
        else:
            other_family = _descend(KernelSpec("set", sharpness=2), error)
        relu = _descend(self.best_start(queries), error)
        offset = min(relu.offset, 2)  # Exp attention overflows at large ones.
        start = KernelSpec(
            "exp", relu.query, 2, offset=offset, normalised=True, readout=relu.readout
        )
        exp = _descend(min([start, start._replace(query=queries[0], readout=0)], key=error), error)
        with suppress(ValueError, ArithmeticError):
            a, b = builder.kernel(min(relu, exp, key=error)), builder.kernel(other_family)
            for share in (0.25, 1, 4):
                self._try(a + _rounded(share * builder.spread(a) / builder.spread(b)) * b)
            self._try(a * b)

    def best_start(self, queries: list[str]) -> KernelSpec:
        starts = [
            KernelSpec("relu", each, strength=sign) for each in queries for sign in (0.5, -0.5)
        ]
        return min(starts, key=self._error)

    def _error(self, spec: KernelSpec) -> float:
        try:
            with _failing_if_inaccurate():
                kernel = self._builder.kernel(spec)
        except (ValueError, ArithmeticError):  # Its scale could not even be measured.
            return np.inf
        return self._try(kernel)

    def _try(self, kernel: Kernel) -> float:
        if (name := repr(kernel)) not in self._trials:
            self._trials[name] = np.inf, Candidate(kernel, None, np.inf)
            with suppress(ValueError):
                with _failing_if_inaccurate():
                    data = TrainingSet(kernel, self._samples)
                    options = replace(self._options, gram=self._builder.gram(kernel))
                _, found, error = solve(data, self._task, options, Review(data, ignore))
                alpha = found.alpha if np.ptp(found.alpha) else float(found.alpha[0])
                candidate = Candidate(kernel, alpha, (found.loo_error or 0.0) * found.unit**2)
                self._trials[name] = error * self._penalty(kernel), candidate
        return self._trials[name][0]

    def _penalty(self, kernel: Kernel) -> float:
        """A factor on the error, so that a first or last query must win by more than chance."""
        queries = {leaf.traits.query for leaf in leaves_of(kernel)}
        is_special = not is_cross(self._samples) and queries & {"first", "last"}
        return 1 + len(self._samples) ** -0.5 if is_special else 1.0


@contextmanager
def _failing_if_inaccurate() -> Iterator[None]:
    """Fail for a kernel that warns of its own accuracy. Other threads' warnings pass through."""
    caught, thread = list[Warning | str](), threading.current_thread()

    def catch(message: Warning | str, category: type[Warning], *where: Any, **named: Any) -> None:
        if threading.current_thread() is not thread:
            show(message, category, *where, **named)
        elif issubclass(category, AccuracyWarning):
            caught.append(message)

    with filtering("always", AccuracyWarning):
        show, warnings.showwarning = warnings.showwarning, catch
        yield
    if caught:
        raise NumericalError(str(caught[0]))


def queries_for(samples: Samples) -> list[str]:
    if is_cross(samples):
        return ["first"]
    if isinstance(samples, PerToken):
        return ["all"]
    return ["mean", "first", "last"] if sequences_of(samples).lengths.min() > 1 else ["mean"]


def _descend(best: KernelSpec, error: Callable[[KernelSpec], float]) -> KernelSpec:
    for _ in range(2):
        for field in _FIELDS[best.family]:
            steps = _STEPS[field]
            for direction in (1, -1):
                place = steps.index(getattr(best, field)) + direction
                while 0 <= place < len(steps):
                    other = best._replace(**{field: steps[place]})
                    if not error(other) < error(best) * (1 - _LEAST_GAIN):
                        break
                    best, place = other, place + direction
    return best
