"""Find the best ridge of a grid from the errors of a few, each of which costs a factorisation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._solvers.decomposition import Decomposition
from rfkernels._solvers.problem import Problem

_PROBES, _KRYLOV_STEPS = 4, 16
_RESOLVED = 0.98  # Those steps tell apart eigenvalues down to about a fiftieth of the ridge.
_MOST_TRIED = 8  # Beyond this, one eigendecomposition is cheaper.
_FLAT, _NEAR = 5e-4, 9e-4  # Shares of the error. A flat tail gains under twice its first step.
_BUMP = 0.01
# The guide takes all leverages for equal. Where exact errors stray from its shape by these shares,
# they are not, and another valley may lie anywhere.
_MISFIT_IF_WHOLE, _MISFIT = 0.03, 0.01


class Guide(NamedTuple):
    """The generalised cross-validation error of every ridge, estimated from the factor of one."""

    errors: FloatArray  # Up to a common factor.
    is_whole: bool  # Whether it can be trusted down to a ridge of 0.


def guide_from(factor: Decomposition, problem: Problem, shifts: FloatArray) -> Guide:
    """With G the inverse that `factor` holds, a ridge larger by s has the inverse G / (1 + s G).

    That is taken on a Krylov space of the targets, and of random probes that give its trace.
    """
    rng, (n, t) = np.random.default_rng(0), problem.targets.shape
    targets = problem.targets @ (rng.normal(size=(t, _PROBES)) if t > _PROBES else np.eye(t))
    starts = np.column_stack([factor.scale * targets, rng.choice([-1.0, 1.0], (n, _PROBES))])
    sums = np.zeros((problem.groups.max() + 1, starts.shape[1]))
    np.add.at(sums, problem.groups, starts)  # Copies must not seem to predict each other.
    starts = sums[problem.groups] / np.bincount(problem.groups)[problem.groups, np.newaxis]

    space, block, halves = np.empty((n, 0)), starts, []
    for _ in range(_KRYLOV_STEPS):
        for _ in range(2):
            block = np.linalg.qr(block - space @ (space.T @ block))[0]
        space = np.column_stack([space, block])
        halves.append(block.T @ factor.basis)
        block = factor.basis @ halves[-1].T
    half = np.concatenate(halves)
    values, vectors = np.linalg.eigh(half @ half.T)
    shares = np.square(vectors.T @ (space.T @ starts))
    gains = values / np.maximum(1 + np.outer(shifts, values), np.finfo(float).eps)
    of_targets, of_probes = shares[:, :-_PROBES].sum(axis=1), shares[:, -_PROBES:].sum(axis=1)
    errors = gains**2 @ of_targets / (gains @ of_probes) ** 2
    return Guide(errors, bool(-shifts.min() * values[-1] < _RESOLVED))


def descend(guide: Guide, errors: dict[int, float], error_of: Callable[[int], float]) -> int | None:
    """Walk downhill from the guide's best ridge. Ridges fall, and some have known `errors`.

    Returns None where that cannot be trusted: if there is a second valley, the errors do not have
    the guide's shape, or the walk is long.
    """
    if not np.isfinite(guide.errors).all() or _has_two_valleys(guide.errors):
        return None
    last, errors = len(guide.errors) - 1, dict(errors)
    wanted = [int(np.argmax(guide.errors <= guide.errors.min() * (1 + _FLAT)))]
    while wanted:
        if len(errors) == _MOST_TRIED:
            return None
        if wanted[0] not in errors:
            errors[wanted[0]] = error_of(wanted[0])
        if not _follow(guide, errors):
            return None
        least = min(errors.values())
        knee = min(index for index, error in errors.items() if error <= least * (1 + _FLAT))
        wanted = [i for i in (knee + 1, knee - 1) if 0 <= i <= last and i not in errors]
    if not guide.is_whole and last not in errors:
        errors[last] = error_of(last)
        if not _follow(guide, errors) or errors[last] < least * (1 - _NEAR):
            return None
    return min(sorted(errors), key=errors.__getitem__)


def _follow(guide: Guide, errors: dict[int, float]) -> bool:
    with np.errstate(divide="ignore", invalid="ignore"):
        misfit = np.ptp(np.log([*errors.values()]) - np.log(guide.errors[[*errors]]))
    return bool(misfit < (_MISFIT_IF_WHOLE if guide.is_whole else _MISFIT))


def _has_two_valleys(errors: FloatArray) -> bool:
    best = int(errors.argmin())
    sides = errors[: best + 1], errors[best:][::-1]
    return any((side > np.minimum.accumulate(side) * (1 + _BUMP)).any() for side in sides)
