"""A short staged search for a kernel. Each stage walks downhill along a few coarse scales."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from rfkernels._base.checks import IntArray
from rfkernels._base.per_token import PerToken
from rfkernels._base.samples import Samples, is_cross, sequences_of, unpacked
from rfkernels._estimators.fitting import Task
from rfkernels._estimators.recipes import Kitchen, Recipe, rounded
from rfkernels._kernels.base import Kernel

_MOST_SAMPLES, _FEWEST_SAMPLES = 1500, 200
_MULTIPLY_ADDS = 1e11  # For a matrix, between those limits.
_LEAST_GAIN = 0.002  # The share of the error that is worth a step.

_STEPS: dict[str, tuple[Any, ...]] = {
    "sharpness": tuple(2.0 ** np.arange(-3, 7)),
    "strength": (-4, -2, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2, 4),
    "offset": (0, 0.25, 0.5, 1, 2, 4),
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


def explore(samples: Samples, kitchen: Kitchen, error_of: Callable[[Kernel], float]) -> None:
    """Call `error_of` with every kernel worth trying. It is infinite for one that fails."""

    def error(recipe: Recipe) -> float:
        try:
            return error_of(kitchen.kernel(recipe))
        except (ValueError, ArithmeticError):  # Its scale could not even be measured.
            return np.inf

    queries = _queries_for(samples)
    if queries == ["all"]:
        rival = _descend(Recipe("transformer", "all"), error)
    else:
        rival = _descend(Recipe("set", sharpness=2), error)
    starts = [Recipe("relu", query, strength=sign) for query in queries for sign in (0.5, -0.5)]
    relu = _descend(min(starts, key=error), error)
    start = relu._replace(family="exp", sharpness=2, strength=0, normalised=True, mirrored=False)
    exp = _descend(min([start, start._replace(query=queries[0], readout=0)], key=error), error)
    with suppress(ValueError, ArithmeticError):
        a, b = kitchen.kernel(min(relu, exp, key=error)), kitchen.kernel(rival)
        for share in (0.25, 1, 4):
            error_of(a + rounded(share * kitchen.spread(a) / kitchen.spread(b)) * b)
        error_of(a * b)


def _queries_for(samples: Samples) -> list[str]:
    """The first is preferred."""
    if is_cross(samples):
        return ["first"]
    if isinstance(samples, PerToken):
        return ["all"]
    return ["mean", "first", "last"] if sequences_of(samples).lengths.min() > 1 else ["mean"]


def _descend(best: Recipe, error: Callable[[Recipe], float]) -> Recipe:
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
