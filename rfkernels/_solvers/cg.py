"""The exact solution by conjugate gradients, preconditioned by randomly pivoted Cholesky."""

from typing import NamedTuple

import numpy as np
from numpy.random import RandomState
from sklearn.exceptions import ConvergenceWarning

from rfkernels._base.checks import BoolArray, FloatArray
from rfkernels._base.messages import compose, worded
from rfkernels._base.parts import row_parts
from rfkernels._solvers.arrays import column_dots
from rfkernels._solvers.nystrom import LowRank, pivoted_cholesky
from rfkernels._solvers.operator import StoredOperator
from rfkernels._solvers.primal import NormalEquations, Sums, cross_products
from rfkernels._solvers.problem import Choice, Problem, Solution, hold_out, singular
from rfkernels.exceptions import AccuracyWarning

_DEFAULT_MAX_ITER = 1000
_LARGEST_DEFAULT_RANK = 2000
_LARGEST_DEFAULT_FACTOR = 2**28  # Entries.

# Scoring a ridge takes few digits, and a pass over the matrix costs about the same for one
# right-hand side as for several.
_SEARCH_TOL = 1e-4
_RIDGES_A_PASS = 9
_CLEAR_RISE = 1.1
_CLEAR_FALL = 0.999  # A near tie goes to the larger ridge, whose system is better conditioned.

# Woodbury's formula subtracts numbers of the size of the trace, and divides by the shift.
_LEAST_SHIFT = 1e-12
# Stands in for a zero ridge on a singular matrix, relative to the typical diagonal. It balances the
# bias, which grows with it, against rounding, which grows with its inverse.
_VANISHING_RIDGE = 1e-8
_VANISHING_TOL = 1e-6  # Coefficients of order 1e8 leave no more digits in a residual.


class IterationWarning(AccuracyWarning, ConvergenceWarning):  # type: ignore[misc]
    """An iteration stopped short of its tolerance."""


def preconditioner_rank(n: int, rank: int | None) -> int:
    default = min(max(n // 8, 100), _LARGEST_DEFAULT_RANK, _LARGEST_DEFAULT_FACTOR // n)
    return min(rank or default, n)


class _Result(NamedTuple):
    coef: FloatArray  # (n, k): a = Sc
    residuals: FloatArray  # (k,), relative
    n_iter: int


class _System:
    """SKS + αI, orthogonally to √w if there is an intercept. Each column has its own α.

    A sample of weight zero keeps a zero coefficient, which is how samples are held out.
    """

    def __init__(
        self, matrix: StoredOperator, low_rank: LowRank, problem: Problem, kept: BoolArray | bool
    ) -> None:
        self.matrix, self.factor, self.scaling = matrix, low_rank.factor, problem.scaling
        self.weights = weights = problem.weights * problem.scaling.factors * kept
        self.fit_intercept = problem.fit_intercept
        self.scale = np.sqrt(weights)[:, np.newaxis]
        self.unit = self.scale / np.sqrt(weights.sum()) * self.fit_intercept
        products = cross_products(self.factor, weights[:, np.newaxis])
        self.equations = NormalEquations(Sums(products, products[:0]), self.fit_intercept)
        # What the factor leaves out acts like a further ridge, of about its mean diagonal.
        self.shift = weights @ low_rank.unexplained / np.count_nonzero(weights)
        self.shift += _LEAST_SHIFT * (self.equations.trace or 1.0)

    def intercept(self, residuals: FloatArray, coef: FloatArray, alpha: FloatArray) -> FloatArray:
        """The intercepts b, from y − Ka. But for heavy samples' ridges, Σ w (y − Ka − b) = 0."""
        excess = column_dots(self.scaling.ridges(alpha) - alpha, coef)
        mean: FloatArray = (self.weights @ residuals - excess) / self.weights.sum()
        return mean * self.fit_intercept

    def solve(
        self, targets: FloatArray, alpha: FloatArray, start: FloatArray, tol: float, max_iter: int
    ) -> _Result:
        """Iterate from the coefficients `start`, restarting while the true residual improves."""
        # Projecting a constant target would leave rounding noise, which no iteration can fit.
        targets = targets - self.fit_intercept * targets[self.weights.argmax()]
        wanted = self._project(self.scale * targets)
        norms = np.linalg.norm(wanted, axis=0)
        norms[norms == 0] = 1
        solution = np.divide(start, self.scale, out=np.zeros_like(start), where=self.scale > 0)
        previous, n_iter = np.full(len(alpha), np.inf), 0
        while True:
            solution = self._project(solution)  # The residual is blind to any drift along √w.
            residual = wanted - self._apply(solution, alpha) if solution.any() else wanted
            relative = np.linalg.norm(residual, axis=0) / norms
            unsolved = (relative > tol) & (relative < previous / 2)
            if n_iter == max_iter or not unsolved.any():
                return _Result(self.scale * solution, relative, n_iter)
            step, used = self._iterate(
                residual[:, unsolved], alpha[unsolved], tol * norms[unsolved], max_iter - n_iter
            )
            solution[:, unsolved] += step
            previous, n_iter = relative, n_iter + used

    def _iterate(
        self, residual: FloatArray, alpha: FloatArray, goal: FloatArray, max_iter: int
    ) -> tuple[FloatArray, int]:
        """Conjugate gradients on each column, from zero. A column leaves when it is done."""
        solution = np.zeros_like(residual)
        active = np.arange(len(alpha))
        direction, previous = np.zeros_like(residual), np.ones(len(alpha))
        n_iter = 0
        while len(active) and n_iter < max_iter:
            n_iter += 1
            preconditioned = self._precondition(residual, alpha[active])
            progress = column_dots(residual, preconditioned)
            direction = preconditioned + progress / previous * direction
            image = self._apply(direction, alpha[active])
            curvature = column_dots(direction, image)
            # A flat or concave direction means a singular or indefinite matrix.
            curved = curvature > column_dots(self.equations.cutoff * direction, direction)
            length = np.divide(progress, curvature, out=np.zeros_like(progress), where=curved)
            solution[:, active] += length * direction
            residual = residual - length * image
            going = curved & (progress > 0) & (np.linalg.norm(residual, axis=0) > goal[active])
            active, previous = active[going], progress[going]
            residual, direction = residual[:, going], direction[:, going]
        return solution, n_iter

    def _project(self, vectors: FloatArray) -> FloatArray:
        along: FloatArray = self.unit * (self.unit.T @ vectors)
        return vectors - along

    def _apply(self, vectors: FloatArray, alpha: FloatArray) -> FloatArray:
        image = self.scale * self.matrix.product(self.scale * vectors)
        return self._project(image + self.scaling.ridges(alpha) * vectors)

    def _precondition(self, vectors: FloatArray, alpha: FloatArray) -> FloatArray:
        shift, basis = alpha + self.shift, self.equations.vectors
        inner = basis.T @ (self.factor.T @ (self.scale * vectors))
        inner = basis @ (self.equations.gains(shift) * inner)
        return self._project(vectors - self.scale * (self.factor @ inner)) / shift


def solve_cg(
    matrix: StoredOperator,
    problem: Problem,
    rank: int,
    tol: float,
    max_iter: int | None,
    rng: RandomState,
) -> Solution:
    n, max_iter = len(matrix), max_iter or _DEFAULT_MAX_ITER
    targets, scaling = problem.targets, problem.scaling
    weights = problem.weights * scaling.factors
    low_rank = pivoted_cholesky(matrix, np.arange(n), problem.diagonal, weights, rank, rng)

    choice, start, left_out = Choice(problem.candidates()[0]), np.zeros_like(targets), None
    if len(problem.candidates()) > 1:
        held = hold_out(problem.groups, problem.weights, rng)
        choice, start, left_out = _choose(matrix, low_rank, problem, held, max_iter)

    system, (alpha, warnings) = _System(matrix, low_rank, problem, True), choice
    result = system.solve(targets, alpha, start, tol, max_iter)
    if (is_singular := (result.residuals > tol) & (alpha <= scaling.cutoff)).any():
        vanishing = _VANISHING_RIDGE * scaling.level
        ridge = worded(f"alpha={vanishing:.3g}", f"--alpha {vanishing:.3g}")
        warnings += (singular(compose("the least-squares solution as approached by {}", ridge)),)
        alpha, tol = np.where(is_singular, vanishing, alpha), max(tol, _VANISHING_TOL)
        result = system.solve(targets, alpha, np.zeros_like(targets), tol, max_iter)
    residual = float(result.residuals.max())
    if residual > tol:
        warnings += (_not_converged(residual, tol, result.n_iter, max_iter),)

    fitted = matrix.product(result.coef)
    support = np.flatnonzero(weights)
    return Solution(
        support,
        result.coef[support],
        system.intercept(targets - fitted, result.coef, alpha),
        alpha,
        column_dots(result.coef, fitted),
        left_out=left_out,
        residual=residual,
        n_iter=max(result.n_iter, 1),
        warnings=warnings,
    )


def _choose(
    matrix: StoredOperator, low_rank: LowRank, problem: Problem, held: BoolArray, max_iter: int
) -> tuple[Choice, FloatArray, FloatArray]:
    """Choose the ridges on a hold-out. Also return a warm start, and the held-out residuals."""
    system, targets = _System(matrix, low_rank, problem, ~held), problem.targets
    rows, fits = np.flatnonzero(held), list[FloatArray]()

    def errors_of(candidates: FloatArray) -> FloatArray:
        """Each target's error at every candidate that beats the larger ones, and inf elsewhere."""
        errors, coef = np.full_like(candidates, np.inf), np.zeros_like(targets)
        fits.append(best := np.stack([coef, coef + np.inf]))
        for part in row_parts(len(candidates), 1, _RIDGES_A_PASS):
            ridges = candidates[part]
            repeated, start = np.tile(targets, len(ridges)), np.tile(coef, len(ridges))
            result = system.solve(repeated, ridges.ravel(), start, _SEARCH_TOL, max_iter)
            residuals = repeated - matrix.product(result.coef)
            residuals -= system.intercept(residuals, result.coef, ridges.ravel())
            for i, columns in enumerate(np.arange(ridges.size).reshape(ridges.shape), part.start):
                coef, own = result.coef[:, columns], residuals[:, columns]
                error = problem.errors(own[rows], rows)
                falls = error < _CLEAR_FALL * errors.min(axis=0)
                errors[i, falls], best[..., falls] = error[falls], (coef[:, falls], own[:, falls])
            # Small ridges are the slow ones, so stop once the errors have clearly risen.
            has_risen = (error > _CLEAR_RISE * errors.min(axis=0)).all()
            if has_risen or result.residuals.max() > _SEARCH_TOL:
                break
        return errors

    choice = problem.choose(errors_of)
    coef, residuals = fits[0]
    return choice, coef, np.where(held[:, np.newaxis], residuals, np.nan)


def _not_converged(residual: float, tol: float, n_iter: int, max_iter: int) -> Warning:
    # The command line's --tol is the smooth kernel's, and it has no --max-iter or --rank.
    advice = worded("Raise max_iter, rank or alpha.", "Raise --alpha.")
    if n_iter < max_iter:
        advice = compose(
            "The residual had stopped falling: the matrix is not positive definite, "
            "or rounding allows no more digits. {}",
            worded("Raise alpha or tol.", "Raise --alpha."),
        )
    message = compose(
        "Conjugate gradients did not converge: the relative residual is {:.2g} after {} "
        "iterations, above {}{:g}. {}",
        *(residual, n_iter, worded("tol=", ""), tol, advice),
    )
    return IterationWarning(message)
