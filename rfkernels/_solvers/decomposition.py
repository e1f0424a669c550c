"""The inverse of the ridge system, for fits, leave-one-out residuals and posterior variances."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError, blas, lapack

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._solvers.arrays import Scaling, cholesky, eigh, pseudo_inverse, rounding_level

# A sample lies partly in the null space if its squared component there is more than rounding.
_NULL_SHARE = 1e-12


class Inverse:
    """The inverse of M = SKS + diag(ridges), orthogonally to √w if there is an intercept.

    The inverse of M + shift·I is B diag(g) Bᵀ, where B holds eigenvectors and g = 1/(λ + shift).
    With `factor`, B is an inverse Cholesky factor instead, at a tenth of the cost; then g = 1, and
    the only shift is 0. `matrix` is overwritten.
    """

    def __init__(
        self,
        matrix: FloatArray,
        weights: FloatArray,
        fit_intercept: bool,
        ridges: FloatArray | float = 0.0,
        *,
        factor: bool = False,
    ) -> None:
        self.fit_intercept, self.factored, self.shift = fit_intercept, factor, 0.0
        self.total_weight = float(weights.sum())
        self.scale = np.sqrt(weights)[:, np.newaxis]
        # By symmetry, either layout gives LAPACK's without a copy.
        matrix = np.asfortranarray(matrix.T if matrix.flags.c_contiguous else matrix)
        matrix *= self.scale
        matrix *= self.scale.T
        trace = float(np.abs(matrix.diagonal()).sum())
        self.size, self.cutoff = trace or 1.0, 0.0 if factor else rounding_level(trace)
        np.fill_diagonal(matrix, matrix.diagonal() + ridges)

        # Centring leaves √w an eigenvector. Lifting its eigenvalue above all others keeps it
        # from mixing with a null space, and makes it the last.
        self.unit = np.sqrt(weights / self.total_weight)
        self.unit_image = matrix @ self.unit
        lift = 2 * max(self.size, blas.dnrm2(matrix.ravel(order="F")))
        if fit_intercept:
            half = self.unit_image - (self.unit @ self.unit_image + lift) / 2 * self.unit
            _subtract_outer(matrix, self.unit, half)
            _subtract_outer(matrix, half, self.unit)

        self._log_det = -float(np.log(weights).sum())  # The part that no shift changes.
        if factor:
            cholesky(matrix)
            self._log_det += 2 * np.log(matrix.diagonal()).sum() - fit_intercept * np.log(lift)
            self.basis: FloatArray = lapack.dtrtri(matrix, overwrite_c=True)[0]
            self.values = np.ones(len(matrix))
            if fit_intercept:
                _subtract_outer(self.basis, self.unit, self.unit @ self.basis)
        else:
            values, vectors = eigh(matrix)
            kept = slice(len(values) - fit_intercept)
            self.values, self.basis = values[kept], vectors[:, kept]

    def shifted(self, shift: float) -> Self:
        """The inverse of M + shift·I, which shares this decomposition."""
        other = copy.copy(self)
        other.shift = shift
        return other

    @property
    def gains(self) -> FloatArray:
        """g, which is 0 in the null space."""
        return pseudo_inverse(self.values + self.shift, self.cutoff)

    def project(self, targets: FloatArray) -> FloatArray:
        """BᵀSy."""
        return self.basis.T @ (self.scale * targets)

    def log_determinant(self) -> float:
        """log det(K + α/w), or NaN unless that matrix is positive definite."""
        gains, schur = self.gains, 1.0
        if self.fit_intercept:  # The Schur complement in the direction √w.
            schur = float(self.unit @ self.unit_image - self._quadratic_form(self.unit_image))
            schur += self.shift
        if (gains <= 0).any() or schur <= 0:
            return np.nan
        return float(self._log_det - np.log(gains).sum() + np.log(schur))

    def variance(self, cross: FloatArray, diagonal: FloatArray) -> FloatArray:
        """The posterior variance at unit amplitude, from K(train, new) and K(new, new)."""
        cross, with_mean, of_mean = self._centred(cross)
        return diagonal - 2 * with_mean + of_mean - self._quadratic_form(cross.T)

    def covariance(self, cross: FloatArray, prior: FloatArray) -> FloatArray:
        """The posterior covariance at unit amplitude, from the whole of K(new, new)."""
        cross, with_mean, of_mean = self._centred(cross)
        prior = prior - with_mean - with_mean[:, np.newaxis] + of_mean
        projected = cross.T @ self.basis
        return np.asarray(prior - (projected * self.gains) @ projected.T)

    def left_out(
        self, projected: FloatArray, groups: Iterable[IntArray], squares: FloatArray | None
    ) -> FloatArray:
        """Leave-one-group-out residuals, from BᵀSy, and from B² if that has been computed.

        With G the inverse and c = GSy, the scaled residuals r of a group solve G[g, g] r = c[g].
        """
        basis, gains = self.basis, self.gains

        def system(gains: FloatArray, members: IntArray, diagonal: FloatArray | None) -> FloatArray:
            if diagonal is not None and members.shape[1] == 1:
                return diagonal[members, np.newaxis]
            rows = basis[members]
            return (rows * gains) @ rows.swapaxes(1, 2)

        coef = basis @ (gains[:, np.newaxis] * projected)
        null = (gains == 0).astype(np.float64)
        null_coef = basis @ (null[:, np.newaxis] * projected) if null.any() else None
        diagonal = None if squares is None else squares @ gains
        if self.factored:
            diagonal = np.einsum("ij,ij->i", basis, basis)
        residuals = np.zeros_like(coef)
        for members in groups:
            left, right = system(gains, members, diagonal), coef[members]
            if null_coef is not None:  # As α → 0 the null space, where g grows as 1/α, takes over.
                null_left = system(null, members, None)
                shares, directions = np.linalg.eigh(null_left)
                kept = directions * (shares > _NULL_SHARE)[:, None]
                projector = kept @ directions.swapaxes(1, 2)
                left = left - projector @ left + projector @ null_left
                right = right - projector @ right + projector @ null_coef[members]
            try:
                residuals[members] = np.linalg.solve(left, right)
            except LinAlgError:  # The others cannot predict these at all.
                residuals[members] = np.inf
        return residuals / self.scale

    def _centred(self, cross: FloatArray) -> tuple[FloatArray, FloatArray, float]:
        """With ȳ the weighted mean if there is an intercept: Cov(Sy, f − ȳ), Cov(f, ȳ), Var(ȳ)."""
        cross, root = self.scale * cross, np.sqrt(self.total_weight)
        if not self.fit_intercept:
            return cross, np.zeros(cross.shape[1]), 0.0
        with_mean = self.unit @ cross / root
        cross -= self.unit_image[:, np.newaxis] / root
        return cross, with_mean, float(self.unit @ self.unit_image + self.shift) / self.total_weight

    def _quadratic_form(self, rows: FloatArray) -> FloatArray:
        """kᵀ B diag(g) Bᵀ k for each row k, scaled so that an exp kernel's squares stay finite."""
        return np.asarray((rows @ self.basis / np.sqrt(self.size)) ** 2 @ (self.size * self.gains))


class Inverses:
    """The inverses of one system at the ridges that are asked for. Takes over `matrix`.

    One eigendecomposition serves them all, unless a sample is heavy: then its ridge differs from
    the others', and each α needs a Cholesky factor of its own. So does a lone α, to save time.
    """

    def __init__(
        self,
        matrix: FloatArray,
        weights: FloatArray,
        scaling: Scaling,
        fit_intercept: bool,
        alphas: FloatArray,
    ) -> None:
        self._settings, self._scaling = (weights * scaling.factors, fit_intercept), scaling
        self.matrix: FloatArray | None = matrix
        self._shared = None
        if not scaling.heavy.any() and (np.ptp(alphas) > 0 or alphas.max() <= scaling.cutoff):
            self.matrix, self._shared = None, Inverse(matrix, *self._settings)
        self._last: dict[float, Inverse] = {}
        self._kept: dict[float, Inverse] = {}

    def at(self, alpha: float) -> Inverse:
        if self._shared is not None:
            return self._shared.shifted(alpha)
        if alpha in self._kept:
            return self._kept[alpha]
        if alpha not in self._last:
            self._last.clear()
            self._last[alpha] = self._factorise(alpha)
        return self._last[alpha]

    def keep_last(self) -> None:
        """Hold the newest factor while others are tried, in place of any that was held."""
        self._kept, self._last = self._last, {}

    def _factorise(self, alpha: float) -> Inverse:
        assert self.matrix is not None
        settings = *self._settings, self._scaling.ridges(np.array([alpha]))[:, 0]
        if alpha > self._scaling.cutoff:
            with suppress(LinAlgError):  # The matrix is indefinite.
                return Inverse(self.matrix.copy("K"), *settings, factor=True)
        return Inverse(self.matrix.copy("K"), *settings)


def _subtract_outer(matrix: FloatArray, left: FloatArray, right: FloatArray) -> None:
    blas.dger(-1.0, left, right, a=matrix, overwrite_a=True)
