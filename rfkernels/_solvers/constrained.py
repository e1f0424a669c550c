"""Minimise a 1-Lipschitz loss of a linear model over the intersection of two norm balls.

The problem is min Σ ℓ(z − y) over v in the balls, with z = Av. Peaceman–Rachford splitting
alternates between the loss and balls, which have simple proximal maps, and the graph z = Av,
which one singular value decomposition handles however badly A is conditioned. Halpern's anchor
makes that iteration converge; restarts, which also rescale the two blocks, make it quick.
It stops on the duality gap, which bounds the error.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from rfkernels._base.checks import FloatArray

_STEPS_BETWEEN_CHECKS = 20


@dataclass(frozen=True)
class Balls:
    """The matrices whose rows have Σ|v_m| ≤ `total` and Σ|v_m|² ≤ `radius`²."""

    total: float
    radius: float

    def project(self, v: FloatArray) -> FloatArray:
        """The nearest point: soft-threshold the rows' norms, then scale the whole."""
        norms = np.linalg.norm(v, axis=1)

        def shortened(cut: float) -> FloatArray:
            left: FloatArray = np.maximum(norms - cut, 0.0)
            return left * (self.radius / max(self.radius, math.sqrt(left @ left)))

        def excess(cut: float) -> float:
            return float(shortened(cut).sum() - self.total)

        new_norms = shortened(0.0)
        if new_norms.sum() > self.total:
            top = norms.max()
            new_norms = shortened(optimize.brentq(excess, 0.0, top, xtol=1e-15 * top, disp=False))
            new_norms *= self.total / max(self.total, new_norms.sum())  # The root is rounded.
        projected: FloatArray = v * (new_norms / np.where(norms > 0, norms, 1.0))[:, None]
        return projected

    def support(self, direction: FloatArray) -> float:
        """The support function, max ⟨direction, v⟩, as the least of its dual bounds."""
        norms = np.linalg.norm(direction, axis=1)
        top = float(norms.max())

        def bound(share: float) -> float:
            left = np.maximum(norms - share * top, 0.0)
            return self.total * share * top + self.radius * math.sqrt(left @ left)

        inner = optimize.minimize_scalar(bound, bounds=(0, 1), options={"xatol": 1e-12})
        return min(float(inner.fun), bound(0.0), bound(1.0))


@dataclass(frozen=True)
class Loss:
    """ℓ(r) = max over |u| ≤ 1 of ur − smoothing·u²/2: absolute at smoothing 0, Huber's at 1."""

    smoothing: float

    def total(self, residuals: FloatArray) -> float:
        if self.smoothing == 0:
            return float(np.abs(residuals).sum())
        slopes = np.clip(residuals / self.smoothing, -1.0, 1.0)
        return self.lower_bound(residuals, slopes)

    def lower_bound(self, residuals: FloatArray, slopes: FloatArray) -> float:
        return float(slopes @ (residuals - self.smoothing * slopes / 2))

    def proximal_slopes(self, residuals: FloatArray, penalty: float) -> FloatArray:
        """ℓ'(r) at the r that minimises ℓ(r) + penalty·(r − residuals)²/2."""
        return np.clip(residuals / (self.smoothing + 1 / penalty), -1.0, 1.0)


class Minimum(NamedTuple):
    values: FloatArray  # (rows, columns), always inside the balls.
    loss: float  # The mean loss of `values`.
    gap: float  # How far `loss` can be above the least possible.
    n_iter: int
    converged: bool


class _Point(NamedTuple):
    """A primal point and its multipliers. The optimum has z = Av and Aᵀ·slopes + normal = 0."""

    v: FloatArray
    z: FloatArray
    normal: FloatArray
    slopes: FloatArray


class _Splitting:
    def __init__(self, design: FloatArray, y: FloatArray, balls: Balls, loss: Loss) -> None:
        self.shape = design.shape[1:]
        self.y, self.balls, self.loss = y, balls, loss
        self.left, self.singular, self.right = linalg.svd(
            design.reshape(len(y), -1), full_matrices=False, check_finite=False
        )
        # Each penalty is the size of a multiplier over the size of its variable.
        z_penalty = 1 / max(float(np.abs(y).mean()), loss.smoothing)
        self.first_penalties = z_penalty * np.array([np.mean(self.singular**2), 1.0])
        self.penalties = self.first_penalties

    def state(self, point: _Point) -> FloatArray:
        v_penalty, z_penalty = self.penalties
        return np.hstack([point.v + point.normal / v_penalty, point.z + point.slopes / z_penalty])

    def step(self, state: FloatArray) -> tuple[FloatArray, _Point, _Point]:
        """Reflect in the loss and balls, then in the graph. Also return the two mirror points."""
        v_penalty, z_penalty = self.penalties
        a, b = state[: -len(self.y)], state[-len(self.y) :]
        v = self.balls.project(a.reshape(self.shape)).ravel()
        slopes = self.loss.proximal_slopes(b - self.y, z_penalty)
        feasible = _Point(v, b - slopes / z_penalty, v_penalty * (a - v), slopes)

        a, b = 2 * v - a, 2 * feasible.z - b
        along = self.right @ a
        move = (b @ self.left - self.singular * along) * self.singular
        move /= self.singular**2 + v_penalty / z_penalty
        v, z = a + move @ self.right, self.left @ (self.singular * (along + move))
        on_graph = _Point(v, z, v_penalty * (v - a), z_penalty * (z - b))
        return np.r_[2 * v - a, 2 * z - b], feasible, on_graph

    def distance(self, change: FloatArray) -> float:
        a, b = change[: -len(self.y)], change[-len(self.y) :]
        return math.sqrt(self.penalties @ [a @ a, b @ b])

    def rescale(self, old: _Point, new: _Point) -> None:
        """Move each penalty towards the ratio of its multiplier's change to its variable's."""
        moves = np.array([np.linalg.norm(now - then) for then, now in zip(old, new, strict=True)])
        ratios = np.divide(moves[2:], moves[:2], out=self.penalties * 100, where=moves[:2] > 0)
        ratios = np.clip(ratios, self.penalties / 100, self.penalties * 100)
        wanted = np.sqrt(self.penalties * ratios)
        self.penalties = np.clip(wanted, self.first_penalties / 1e12, self.first_penalties * 1e12)

    def upper_bound(self, v: FloatArray) -> float:
        return self.loss.total(self.left @ (self.singular * (self.right @ v)) - self.y)

    def lower_bound(self, slopes: FloatArray) -> float:
        slopes = slopes / max(1.0, np.abs(slopes).max())
        gradient = (self.singular * (slopes @ self.left)) @ self.right
        reach = self.balls.support(gradient.reshape(self.shape))
        return self.loss.lower_bound(-self.y, slopes) - reach


def solve_constrained(
    design: FloatArray, y: FloatArray, balls: Balls, loss: Loss, *, tol: float, max_iter: int
) -> Minimum:
    """Minimise the mean of ℓ(⟨design[j], v⟩ − y[j]) over v in `balls`.

    `design` has shape (n, rows, columns). The run stops when the gap is at most `tol` times the
    loss of v = 0.
    """
    n, best = len(y), np.zeros(design[0].size)
    upper, lower = loss.total(y), 0.0
    if upper == 0 or not design.any():
        return Minimum(best.reshape(design.shape[1:]), upper / n, 0.0, 0, True)
    allowed = tol * upper

    splitting = _Splitting(design, y, balls, loss)
    origin = _Point(best, np.zeros(n), best, np.zeros(n))
    anchor = state = splitting.state(origin)
    age, first_distance = 0, math.inf
    for n_iter in range(1, max_iter + 1):
        reflected, feasible, on_graph = splitting.step(state)
        age += 1
        distance = splitting.distance(reflected - state)
        first_distance = distance if age == 1 else first_distance
        state = (anchor + age * reflected) / (age + 1)
        if n_iter % _STEPS_BETWEEN_CHECKS and n_iter < max_iter:
            continue

        if (value := splitting.upper_bound(feasible.v)) < upper:
            best, upper = feasible.v, value
        lower = max(lower, *(splitting.lower_bound(p.slopes) for p in (feasible, on_graph)))
        if upper - lower <= allowed:
            break
        if distance < 0.2 * first_distance or age > 0.2 * n_iter:
            splitting.rescale(origin, feasible)
            origin, age = feasible, 0
            anchor = state = splitting.state(origin)
    gap = max(upper - lower, 0.0)
    return Minimum(best.reshape(design.shape[1:]), upper / n, gap / n, n_iter, gap <= allowed)
