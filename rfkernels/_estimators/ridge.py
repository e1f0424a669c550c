"""Kernel ridge regression."""

from typing import Literal, overload

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_is_fitted

from rfkernels._base.checks import FloatArray, check_flag
from rfkernels._estimators.base import RidgeBase
from rfkernels._estimators.conventions import Regressor
from rfkernels._estimators.inputs import read_targets
from rfkernels._runtime.threads import blas_threads
from rfkernels.exceptions import NumericalError, ParameterError, UnsupportedError

_Both = tuple[FloatArray, FloatArray]


class KernelRidge(MultiOutputMixin, Regressor, RidgeBase):
    """Kernel ridge regression on sequences.

    Minimises ``sum(w * (y - b - f(X))**2) + alpha * |f|**2`` over the intercept ``b`` and the
    function ``f`` in the kernel's Hilbert space.

    Parameters
    ----------
    kernel : kernel, None, "auto" or "precomputed"
        None is `AttentionKernel`, for which the held-out error chooses how to scale the tokens,
        whether to add positions, and the query. "auto" then tries other kernels too. For a
        `PerToken`, both choose among causal kernels.
    alpha : float, array of shape (targets,) or "auto"
        The ridge. "auto" is the best of `alphas` for each target: by exact leave-one-out with the
        direct solver, and by a hold-out otherwise.
    alphas : array of shape (k,), optional
        By default 25 values, from 1e-9 to 1e3 times the mean of the Gram matrix's weighted
        diagonal, in which no entry counts for more than 25 medians.
    fit_intercept : bool
        The intercept is not penalised.
    solver : "auto", "direct", "cg" or "nystrom"
        "direct" and "cg" (conjugate gradients) are exact. "auto" is "direct" up to 20,000 samples
        if memory allows and neither `cache_dir` nor `client` is set, and "cg" otherwise. A finite
        kernel with fewer features than samples counts its features, and `cache_dir` does not
        turn it to "cg".
    rank : int, optional
        The landmarks of "nystrom" (default 1,000), or the rank of the preconditioner of "cg"
        (default n / 8, kept between 100 and 2,000).
    tol : float
        The relative residual at which "cg" stops.
    max_iter : int, optional
        The most iterations of one "cg" solve (default 1,000).
    random_state : int, RandomState or None
        Draws the landmarks, the preconditioner and the hold-out.
    n_jobs : int, optional
        Threads. None follows CPU affinity, CPU quota and OMP_NUM_THREADS; -1 is all cores.
    cache_dir : path, optional
        The folder in which "cg" keeps the Gram matrix, instead of memory. The file stays, and
        later fits on the same sequences and kernel use it.
    client : dask.distributed.Client, optional
        Runs the fit of "cg" or "nystrom" on a cluster. It is left out of pickles and files.

    Attributes
    ----------
    kernel_ : kernel or "precomputed"
        The model's own copy of the kernel, or the one that it chose. It takes the same X.
    solver_ : "direct", "primal", "cg" or "nystrom"
        "primal" is the direct solver on a finite kernel with fewer features than samples.
    alpha_ : float or ndarray of shape (targets,)
        The ridge of each target.
    dual_coef_ : ndarray of shape (n,) or (n, targets)
        Predictions are ``kernel_(X, X_train) @ dual_coef_ + intercept_``. With "nystrom", only
        the landmarks' coefficients are not zero.
    intercept_ : float or ndarray of shape (targets,)
        The intercept ``b``.
    rkhs_norm_ : float or ndarray of shape (targets,)
        The norm of ``f``.
    loo_error_ : float or None
        The direct solver's weighted mean squared leave-one-out error, averaged over targets.
        Groups and related samples are left out whole.
    holdout_error_ : float or None
        The same on the hold-out, when "cg" or "nystrom" chose the ridge.
    loo_standard_error_ : float or None
        The standard error of whichever of those two the solver gave.
    baseline_error_ : float or None
        The error, on the same samples, of predicting the mean of the other groups.
    residual_ : float or None
        The relative residual that "cg" reached, for the worst target.
    n_iter_ : int
        The iterations of the final "cg" solve; 1 for the other solvers.
    trace_left_out_ : float or None
        The share of the Gram matrix's trace that the landmarks of "nystrom" miss.
    candidates_ : list of (kernel, alpha, error)
        What was tried, if the kernel was chosen. It is not saved.
    n_features_in_ : int
        The dimension of the tokens, or n with a precomputed kernel.
    feature_names_in_ : ndarray of shape (d,)
        The names of the columns, if the training data had any.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(300, n_keys=4, d=3)
    >>> y = (X[:, 1:, 0] ** 2).mean(axis=1)
    >>> model = rk.KernelRidge().fit(X[:200], y[:200])
    >>> model.score(X[200:], y[200:]) > 0.99
    True
    """

    @overload
    def predict(
        self, X: object, return_std: Literal[False] = False, return_cov: Literal[False] = False
    ) -> FloatArray: ...
    @overload
    def predict(self, X: object, return_std: Literal[True], *, noise: bool = False) -> _Both: ...
    @overload
    def predict(self, X: object, *, return_cov: Literal[True], noise: bool = False) -> _Both: ...
    def predict(
        self, X: object, return_std: bool = False, return_cov: bool = False, noise: bool = False
    ) -> FloatArray | _Both:
        """Predict. Only `return_cov` holds the whole test-by-train matrix.

        Parameters
        ----------
        X : array of shape (m, tokens, d), list of (tokens_i, d) arrays, or a batch
            With ``kernel="precomputed"``, the kernel against the training set, of shape (m, n).
        return_std : bool
            Also return the Gaussian process's standard deviation, on the scale of y. It needs the
            direct solver, and a kernel that is not precomputed. The first such call computes and
            factors the training Gram matrix again, and keeps the factor.
        return_cov : bool
            Instead, return the covariance between the predictions, on the same terms.
        noise : bool
            Give the spread of a new observation, of the training samples' mean weight, and not
            that of the function alone.

        Returns
        -------
        values : ndarray of shape (m,) or (m, targets)
        std : ndarray of shape (m,) or (m, targets)
            Only with `return_std`.
        covariance : ndarray of shape (m, m) or (m, m, targets)
            Only with `return_cov`.
        """
        if not (return_std or return_cov):
            if noise:
                raise ParameterError("noise needs return_std or return_cov.", argument="noise")
            return self._values(X)
        if return_std and return_cov:
            raise ParameterError("Set return_std or return_cov, not both.")
        new, what = self._read_new(X), "return_std" if return_std else "return_cov"
        self._require_direct(what)
        if isinstance(new, np.ndarray):
            raise UnsupportedError(
                f"{what} needs each new sample's kernel value with itself, which a "
                "precomputed matrix lacks. Fit with the kernel instead."
            )
        noises = self._fitted.noise_deviations() * check_flag(noise, "noise")
        with blas_threads(self.n_jobs):
            if return_std:
                values, spread = self._fitted.values_and_std(new, self.n_jobs)
                spread = np.hypot(spread, noises)
            else:
                spread = self._fitted.covariance(new, self.n_jobs)
                spread[np.diag_indices(len(spread))] += noises**2
                values = self._fitted.values(new, self.n_jobs)
        return self._shaped(values), self._shaped(spread)

    def log_marginal_likelihood(self) -> float:
        """Return the log density of the training targets under the Gaussian process.

        Its mean is the intercept and its covariance ``s2 * (K + alpha / w)``, with the amplitude
        ``s2`` at its most likely value for each target. Targets add up. It needs the direct solver.

        Returns
        -------
        float
        """
        check_is_fitted(self)
        self._require_direct("log_marginal_likelihood")
        if (log_likelihood := self._fitted.solution.log_likelihood) is None:
            raise NumericalError(
                "There is no marginal likelihood, because K + alpha is not positive definite. "
                "Fit with a larger alpha."
            )
        return log_likelihood

    def _require_direct(self, what: str) -> None:
        if self.solver_ in ("cg", "nystrom"):
            raise UnsupportedError(
                f'{what} needs solver="direct", but this model was fitted by "{self.solver_}".'
            )

    def _encode(self, y: object, weights: FloatArray, per_token: bool) -> _Both:
        return read_targets(y, len(weights)), weights
