"""Choose the kernel for ``kernel=None`` and ``"auto"``, by held-out error on a subset."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.samples import PerToken, Samples, is_cross, sequences_of, tokens_of, unpacked
from rfkernels._estimators.candidates import KernelBuilder, KernelSpec, Preprocessing
from rfkernels._estimators.fitted import TrainingSet, require_direct
from rfkernels._estimators.fitting import Options, class_numbers, solve
from rfkernels._gram.matrix import gram_matrix
from rfkernels._kernels.base import Kernel, Request
from rfkernels._kernels.combined import formula_of, leaves_of
from rfkernels._kernels.operations import Values
from rfkernels._solvers.arrays import capped
from rfkernels._solvers.held_out import mean_and_error
from rfkernels._solvers.problem import Task
from rfkernels.exceptions import NumericalError

# The first round is small. The second has as many samples as its budget of entries allows.
_FIRST_ROUND, _FEWEST_SAMPLES, _WIDE_SEARCH = 400, 200, 1000
_LEAST_ENTRIES, _MOST_ENTRIES = 4e6, 12e6
_MULTIPLY_ADDS = 1e11  # For one matrix, which limits a round of long sequences.
_MATRICES_KEPT = 6
# A gain is clear beyond this many standard errors, if it is also a share of the targets' variance
# or of the error.
_MARGIN, _LEAST_GAIN, _LEAST_SHARE = 2.0, 0.005, 0.1
_CLEAR_RATIO = 2.0
_LUCK = 4.0  # The standard errors by which the best of many kernels can beat a constant on noise.
_HOPELESS = 1.3  # A family that starts with this many times the best error is not searched.
_LEAST_STEP = 0.005  # The share of the error that is worth a further step.

_STEPS: dict[str, tuple[Any, ...]] = {
    "tokens": ("given", "standardised", "unit", "bounded"),
    "positions": (0.0, 0.5, 1.0, 2.0),
    "sharpness": (0.125, 0.5, 1, 2, 4, 8, 32),
    "strength": (-4, -2, -1, -0.5, 0, 0.5, 1, 2, 4),
    "offset": (0, 0.25, 1, 2, 4, 16),
    "depth": (1, 2, 4),
    "mirrored": (False, True),
    "normalised": (False, True),
    "readout": (0, 0.25, 0.5, 1, 2),
}
_FIELDS = {
    "set": ("tokens", "sharpness", "positions", "normalised", "readout"),
    "relu": ("offset", "strength", "mirrored", "normalised", "readout", "positions"),
    "exp": ("sharpness", "strength", "offset", "readout", "positions"),
    "transformer": ("depth", "offset", "readout", "positions"),
}

Trial = KernelSpec | Kernel


class Candidate(NamedTuple):
    """A kernel that was tried. If it could not be fitted, it has no ridge and an infinite error."""

    kernel: Kernel
    alpha: float | FloatArray | None
    error: float


def choose_kernel(
    samples: Samples, task: Task, options: Options, widely: bool, causal: bool
) -> tuple[list[Kernel], list[Candidate]]:
    """Return kernels to fit, the chosen one first, and all that the last round tried."""
    order = _sample_order(task)
    preprocessing = Preprocessing(samples if task.weights.all() else samples[np.sort(order)])
    n, queries = len(order), _queries_for(samples, widely)
    causal = causal and queries == ["all"]

    def round_of(size: float) -> _Round:
        rows = np.sort(order[: int(min(size, _affordable(samples)))])
        return _Round(samples, task, rows, options, preprocessing, causal)

    specs = [KernelSpec(*each) for each in product(queries[:2], preprocessing.scalings, (0.0, 1.0))]
    plain, trials = specs[0], round_of(n if n < 1.5 * _FIRST_ROUND else _FIRST_ROUND)
    best = min(specs, key=trials.loss)
    # Positions need more samples to pay, so they get a second chance.
    twin = best._replace(positions=1.0)
    specs = [each for each in specs if each == twin or not trials.clearly_beats(best, each)]
    size = (np.clip(1.5 * n**2, _LEAST_ENTRIES, _MOST_ENTRIES) / len(specs)) ** 0.5
    if len(specs) > 1 or widely:
        larger = round_of(_WIDE_SEARCH if widely else min(size, max(n / 2, _WIDE_SEARCH)))
        trials = larger if len(larger) > len(trials) else trials
    best = min(specs, key=trials.loss)
    # The specs are in order of preference, and the very first gets the benefit of any doubt.
    choice = next(s for s in specs if not trials.clearly_beats(best, s, _MARGIN * (s == plain)))
    other = _explore(trials, choice, queries) if widely else choice
    is_better = trials.clearly_beats(other, choice, 1) and trials.clearly_beats(other, None, _LUCK)
    chosen = other if is_better else choice
    return [trials.kernel(chosen), *trials.ranking], trials.candidates


def _explore(trials: "_Round", start: KernelSpec, queries: list[str]) -> Trial:
    """The best of other kernels: a start for each family, a local search, and combinations."""
    relu = min((start._replace(family="relu", strength=s) for s in (0.5, -0.5)), key=trials.loss)
    relu = min([relu, *(relu._replace(query=query) for query in queries[::2])], key=trials.loss)
    exp = relu._replace(family="exp", strength=0, normalised=True)
    other = start._replace(family="transformer" if queries == ["all"] else "set")
    first, second = sorted([min(relu, exp, key=trials.loss), other], key=trials.loss)
    is_hopeless = trials.loss(second) > _HOPELESS * trials.loss(first)
    finalists: list[Trial] = [_descend(first, trials)]
    finalists.append(second if is_hopeless else _descend(second, trials))
    with suppress(ValueError, ArithmeticError):
        a, b = map(trials.kernel, finalists)
        finalists += [trials.builder.balanced_sum(a, b), a * b]
    return min(finalists, key=trials.loss)


def _descend(best: KernelSpec, trials: "_Round") -> KernelSpec:
    """Move each setting in turn along its steps, while the error falls."""
    for field in _FIELDS[best.family]:
        steps, start = _STEPS[field], best
        place = steps.index(getattr(best, field))
        for values in (steps[place + 1 :], steps[:place][::-1]):
            for value in values:
                other = best._replace(**{field: value})
                if not trials.loss(other) < trials.loss(best) * (1 - _LEAST_STEP):
                    break
                best = other
            if best != start:
                break
    return best


class _Round:
    """Fits kernels to some rows of the samples, and keeps each one's held-out losses."""

    def __init__(
        self,
        samples: Samples,
        task: Task,
        rows: IntArray,
        options: Options,
        preprocessing: Preprocessing,
        causal: bool,
    ) -> None:
        self._samples, self._task = unpacked(samples[rows]).samples(), task.of_rows(rows)
        require_direct("direct", len(rows))
        self._options = options
        self.builder = KernelBuilder(self._samples, preprocessing, causal, self._gram)
        self._weights = capped(self._task.weights)
        self._baseline = np.zeros(len(rows))  # Until a fit has found it.
        self._built = cache(self.builder.kernel)
        self._leaves: dict[str, Kernel] = {}
        self._leaf_gram = lru_cache(_MATRICES_KEPT)(self._compute)
        self._trials: dict[str, tuple[Candidate, FloatArray]] = {}

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for candidate, _ in self._trials.values()]

    @property
    def ranking(self) -> list[Kernel]:
        return sorted((candidate.kernel for candidate in self.candidates), key=self.loss)

    def kernel(self, spec: Trial) -> Any:
        return self._built(spec) if isinstance(spec, KernelSpec) else spec

    def loss(self, spec: Trial | None) -> float:
        return float(np.average(self._losses(spec), weights=self._weights))

    def clearly_beats(self, winner: Trial, loser: Trial | None, margin: float = _MARGIN) -> bool:
        # With few groups, one that goes badly wrong makes the standard error as large as the gain.
        if self.loss(winner) == np.inf or _CLEAR_RATIO * self.loss(winner) < self.loss(loser):
            return self.loss(winner) < np.inf
        gains = self._losses(loser) - self._losses(winner)
        gain, error = mean_and_error(gains, self._weights, self._task.groups)
        return gain > max(margin * error, min(_LEAST_GAIN, _LEAST_SHARE * self.loss(loser)))

    def _losses(self, spec: Trial | None) -> FloatArray:
        """Each sample's held-out loss. None stands for a constant guess."""
        if spec is None:
            return self._baseline
        losses = np.full(len(self), np.inf)
        with suppress(ValueError, ArithmeticError):  # Then its scale cannot even be measured.
            if (name := repr(kernel := self.kernel(spec))) not in self._trials:
                self._trials[name] = Candidate(kernel, None, np.inf), losses
                self._trials[name] = self._try(kernel)
            return self._trials[name][1]
        return losses

    def _try(self, kernel: Kernel) -> tuple[Candidate, FloatArray]:
        options = replace(self._options, gram=self._gram(kernel))
        data = TrainingSet(kernel, self._samples, lazy=True)
        solution, held = solve("direct", data, self._task, options, None)
        assert held is not None
        guessed = held._replace(residuals=held.targets - held.guesses)
        self._baseline = guessed.losses(self._task.has_classes)
        alpha = solution.alpha if np.ptp(solution.alpha) else float(solution.alpha[0])
        error = held.squared_errors()[0] * solution.unit**2
        return Candidate(kernel, alpha, error), held.losses(self._task.has_classes)

    def _gram(self, kernel: Kernel) -> FloatArray:
        """A kernel's matrix, from those of its parts. One that warns of its accuracy fails."""
        leaves = leaves_of(kernel)
        self._leaves |= {repr(leaf): leaf for leaf in leaves}
        if leaves != [kernel] and kernel.prepare(self._samples, Request()).warnings:
            raise NumericalError(f"{kernel!r} is inaccurate.")
        matrices = (self._leaf_gram(repr(leaf)) for leaf in leaves)
        values = (Values(each, each.diagonal(), each.diagonal()) for each in matrices)
        gram = formula_of(kernel).of(values, _require_accuracy).block
        return np.asarray(gram / 2 + gram.T / 2)

    def _compute(self, name: str) -> FloatArray:
        if (batch := self._leaves[name].prepare(self._samples, Request())).warnings:
            raise NumericalError(f"{name} is inaccurate.")
        return gram_matrix(batch, n_jobs=self._options.n_jobs)


def _require_accuracy(values: Values) -> None:
    if values.warning is not None:
        raise NumericalError(str(values.warning))


def _queries_for(samples: Samples, widely: bool) -> list[str]:
    """The queries to try, of which the first is preferred and any third is for a wide search."""
    if is_cross(samples):
        return ["first"]
    if isinstance(samples, PerToken):
        return ["all"]
    if (lengths := sequences_of(samples).lengths).min() > 1:
        return ["first", "mean", "last"]
    # Single tokens throughout are likely a swap of axes, which the first query's error names.
    return ["mean"] if widely or lengths.max() > 1 else ["first"]


def _sample_order(task: Task) -> IntArray:
    """The weighted rows in a random order, in which every prefix has its share of each class."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(task.weights))
    turns = np.arange(len(rows)) / len(rows)
    if task.has_classes:
        classes = class_numbers(task.targets[rows])
        for number, count in enumerate(np.bincount(classes)):
            turns[classes == number] = np.arange(count) / count
    return rows[np.argsort(turns, kind="stable")]


def _affordable(samples: Samples) -> float:
    """The most samples for one round."""
    contexts = unpacked(samples)
    lengths = contexts.keys().lengths[contexts.owners()]
    if contexts.n_queries is not None and contexts.places is None:
        lengths = lengths * contexts.n_queries
    entry = lengths.mean() ** 2 * (tokens_of(samples).shape[1] + 64) / 2
    return max(float(np.sqrt(_MULTIPLY_ADDS / entry)), _FEWEST_SAMPLES)
