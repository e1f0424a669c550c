"""The direct solver: one decomposition gives every ridge its fit and its leave-one-out error."""

import numpy as np
from scipy.linalg import blas, lapack

from rfkernels._base.checks import FloatArray
from rfkernels._solvers.arrays import column_dots, eigh, pseudo_inverse
from rfkernels._solvers.problem import (
    Problem,
    Solution,
    gaussian_log_likelihood,
    rounding_level,
    warn_singular,
)

# A sample lies partly in the null space if its squared component there is more than rounding.
_NULL_SHARE = 1e-12


class Decomposition:
    """The inverse of SKS + αI, orthogonally to √w if there is an intercept, as B diag(g) Bᵀ.

    B holds eigenvectors and g = 1/(λ + α). When only one α will be asked for, B is an inverse
    Cholesky factor instead, at a tenth of the cost, and g = 1. `matrix` is overwritten.
    """

    def __init__(
        self, matrix: FloatArray, weights: FloatArray, fit_intercept: bool, alphas: FloatArray
    ) -> None:
        self.fit_intercept = fit_intercept
        self.total_weight = float(weights.sum())
        self.scale = np.sqrt(weights)[:, np.newaxis]
        # By symmetry, either layout gives LAPACK's without a copy.
        matrix = np.asfortranarray(matrix.T if matrix.flags.c_contiguous else matrix)
        matrix *= self.scale
        matrix *= self.scale.T
        trace = float(np.abs(matrix.diagonal()).sum())
        self.size, self.cutoff = trace or 1.0, rounding_level(trace)

        # Centring leaves √w an eigenvector. Lifting its eigenvalue above all others keeps it
        # from mixing with a null space, and makes it the last.
        self.unit = np.sqrt(weights / self.total_weight)
        self.unit_image = matrix @ self.unit
        lift = 2 * max(self.size, blas.dnrm2(matrix.ravel(order="F")))
        if fit_intercept:
            half = self.unit_image - (self.unit @ self.unit_image + lift) / 2 * self.unit
            _subtract_outer(matrix, self.unit, half)
            _subtract_outer(matrix, half, self.unit)

        alpha = float(alphas.min())
        if alpha == alphas.max() and alpha > self.cutoff and _factor(matrix, alpha):
            self.log_det = 2 * float(np.log(matrix.diagonal()).sum())
            self.basis: FloatArray = lapack.dtrtri(matrix, overwrite_c=True)[0]
            self.values, self.built_in = np.ones(len(matrix)), alpha
            if fit_intercept:
                self.log_det -= np.log(lift + alpha)
                _subtract_outer(self.basis, self.unit, self.unit @ self.basis)
        else:
            values, vectors = eigh(matrix)
            kept = slice(len(values) - fit_intercept)
            self.values, self.basis = values[kept], vectors[:, kept]
            self.log_det = self.built_in = 0.0

    def eigenvalues(self, alpha: FloatArray) -> FloatArray:
        """1/g, with one column for each entry of `alpha`."""
        return self.values[:, np.newaxis] + (alpha - self.built_in)

    def gains(self, alpha: FloatArray) -> FloatArray:
        if self.built_in:
            return self.eigenvalues(alpha)
        return pseudo_inverse(self.eigenvalues(alpha), self.cutoff)

    def log_determinant(self, alpha: FloatArray) -> FloatArray | None:
        """log det(SKS + αI), or None unless the matrix is positive definite."""
        gains = self.gains(alpha)
        if (gains <= 0).any():
            return None
        log_det: FloatArray = self.log_det - np.log(gains).sum(axis=0)
        if not self.fit_intercept:
            return log_det
        explained = self._explained(self.unit_image, gains)
        complement = self.unit @ self.unit_image + alpha - explained
        return log_det + np.log(complement) if (complement > 0).all() else None

    def variance(self, cross: FloatArray, diagonal: FloatArray, alpha: FloatArray) -> FloatArray:
        """The posterior variance at unit amplitude, (m, t), from K(train, new) and K(new, new)."""
        cross = self.scale * cross
        prior = diagonal[:, np.newaxis]
        if self.fit_intercept:  # What is left to predict is f(x) minus the weighted mean of y.
            root = np.sqrt(self.total_weight)
            prior = prior - 2 * (self.unit @ cross)[:, np.newaxis] / root
            prior = prior + (self.unit @ self.unit_image + alpha) / self.total_weight
            cross -= self.unit_image[:, np.newaxis] / root
        return prior - self._explained(cross.T, self.gains(alpha))

    def _explained(self, rows: FloatArray, gains: FloatArray) -> FloatArray:
        """kᵀ B diag(g) Bᵀ k for each row k, scaled so that an exp kernel's squares stay finite."""
        values: FloatArray = (rows @ self.basis / np.sqrt(self.size)) ** 2 @ (self.size * gains)
        return values


def solve_direct(matrix: FloatArray, problem: Problem) -> Solution:
    """Solve, given the Gram matrix of the samples of positive weight, which is overwritten."""
    support = np.flatnonzero(problem.weights)
    weights = problem.weights[support]
    candidates = problem.candidates(float(weights @ np.abs(matrix.diagonal())))
    inverse = Decomposition(matrix, weights, problem.fit_intercept, candidates)
    targets = inverse.scale * problem.targets[support]
    projected = inverse.basis.T @ targets

    if len(support) > problem.fit_intercept:
        errors = _loo_errors(inverse, projected, candidates)
    else:  # Leaving out the only sample leaves nothing to fit the intercept to.
        errors = np.full(len(candidates), np.inf)
    best = int(errors.argmin())
    alpha = candidates[best]
    gains = inverse.gains(alpha)
    if not gains.all():
        warn_singular()

    coordinates = gains * projected
    coef = inverse.basis @ coordinates
    intercept = np.zeros(len(alpha))
    if problem.fit_intercept:
        root = np.sqrt(inverse.total_weight)
        intercept = (inverse.unit @ targets - inverse.unit_image @ coef) / root
    energy = column_dots(projected, coordinates)
    if inverse.built_in:
        squared_norm = energy - column_dots(alpha * coef, coef)
    else:
        squared_norm = column_dots(inverse.values[:, np.newaxis] * coordinates, coordinates)

    amplitude = np.maximum(energy, 0) / len(support)
    log_likelihood = None
    if (log_det := inverse.log_determinant(alpha)) is not None:
        log_det -= np.log(weights).sum()
        log_likelihood = gaussian_log_likelihood(amplitude, log_det, len(support))
    return Solution(
        support,
        inverse.scale * coef,
        intercept,
        alpha,
        squared_norm,
        amplitude=amplitude,
        log_likelihood=log_likelihood,
        loo_error=float(errors[best]),
    )


def _loo_errors(
    inverse: Decomposition, projected: FloatArray, candidates: FloatArray
) -> FloatArray:
    """The weighted mean squared leave-one-out residual of each candidate."""
    squares = inverse.basis**2
    errors = np.empty(len(candidates))
    for i, alpha in enumerate(candidates):
        gains = inverse.gains(alpha)
        coef, diagonal = inverse.basis @ (gains * projected), squares @ gains
        if not gains.all():  # As α → 0 the null space, where g grows as 1/α, takes over.
            null = (gains == 0).astype(np.float64)
            share = squares @ null
            coef = np.where(share > _NULL_SHARE, inverse.basis @ (null * projected), coef)
            diagonal = np.where(share > _NULL_SHARE, share, diagonal)
        residuals = np.divide(coef, diagonal, out=np.full_like(coef, np.inf), where=diagonal != 0)
        errors[i] = (residuals**2).sum(axis=0).mean() / inverse.total_weight
    return errors


def _factor(matrix: FloatArray, alpha: float) -> bool:
    """Overwrite with the upper Cholesky factor of matrix + αI, or spare the lower triangle."""
    diagonal = matrix.diagonal().copy()
    np.fill_diagonal(matrix, diagonal + alpha)
    if lapack.dpotrf(matrix, clean=False, overwrite_a=True)[1] != 0:
        np.fill_diagonal(matrix, diagonal)
        return False
    for column in range(len(matrix)):
        matrix[column + 1 :, column] = 0
    return True


def _subtract_outer(matrix: FloatArray, left: FloatArray, right: FloatArray) -> None:
    blas.dger(-1.0, left, right, a=matrix, overwrite_a=True)
