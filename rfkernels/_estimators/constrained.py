"""The estimator that the paper's theorems are about."""

import copy
import math
import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, column_or_1d

from rfkernels._checks import FloatArray, check_choice, check_integer, check_real
from rfkernels._estimators.base import all_or_nothing
from rfkernels._estimators.diagnostics import sample_of, warn_if_degenerate
from rfkernels._estimators.inputs import read_sequences, read_targets, takes_tables
from rfkernels._estimators.reference import Reference, feature_blocks
from rfkernels._kernels.finite import FiniteKernel
from rfkernels._memory import require_memory
from rfkernels._solvers.constrained import Balls, Loss, solve_constrained
from rfkernels._threads import thread_count

_LOSSES = {"absolute": Loss(smoothing=0.0), "huber": Loss(smoothing=1.0)}


class ConstrainedRegressor(RegressorMixin, BaseEstimator):
    """Empirical risk minimisation over the value vectors of a finite attention layer.

    The model is f(x) = Σ_m ⟨v_m, ψ_m(x)⟩, where ψ_m is the output of head m, with no intercept.
    Fitting minimises the mean loss subject to Σ|v_m| ≤ `k1` and Σ|v_m|² ≤ `k2` / M: equations
    (11) and (12) of Fu, Guo, Bai and Mei (2023).

    Parameters
    ----------
    finite : kernel
        A finite-width kernel, from ``kernel.finite(M)``.
    k1, k2 : float
        The positive bounds. Since (Σ|v_m|)² ≤ M Σ|v_m|², `k1` matters only below √`k2`.
    loss : "absolute" or "huber"
        Huber's loss of a residual r is r²/2 up to |r| = 1, and |r| − 1/2 beyond.
    tol : float
        Fitting stops once `duality_gap_` is at most `tol` times the loss of predicting zero.
    max_iter : int
        A `ConvergenceWarning` says when these iterations were not enough.

    Attributes
    ----------
    values_ : ndarray of shape (M, d + 1), or (M, 1) for `MLPKernel`
        The value vectors. They meet both constraints, converged or not.
    loss_ : float
        The mean loss on the training set.
    duality_gap_ : float
        A proven bound on how far `loss_` is above the minimum.
    n_iter_ : int
    finite_ : kernel
        A copy of `finite`.
    n_features_in_ : int
        The tokens' dimension d.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(100, n_keys=4, d=3)
    >>> y = X[:, 1:, 0].mean(axis=1)
    >>> model = rk.ConstrainedRegressor(rk.AttentionKernel().finite(20), k1=2, k2=10).fit(X, y)
    >>> model.values_.shape, float(np.linalg.norm(model.values_, axis=1).sum().round(3))
    ((20, 4), 2.0)
    >>> model.predict(X[:3]).shape
    (3,)
    """

    def __init__(
        self,
        finite: FiniteKernel,
        *,
        k1: float,
        k2: float,
        loss: str = "absolute",
        tol: float = 1e-6,
        max_iter: int = 20_000,
    ) -> None:
        self.finite = finite
        self.k1 = k1
        self.k2 = k2
        self.loss = loss
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: object, y: ArrayLike) -> Self:
        """Find the value vectors.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
        y : array of shape (n,)

        Returns
        -------
        self
        """
        if not isinstance(self.finite, FiniteKernel):
            raise ValueError(
                "finite must have a finite width, as AttentionKernel().finite(100) does; "
                f"got {self.finite!r}."
            )
        k1 = check_real(self.k1, "k1", minimum=0, exclusive=True)
        k2 = check_real(self.k2, "k2", minimum=0, exclusive=True)
        loss = _LOSSES[check_choice(self.loss, "loss", list(_LOSSES))]
        tol = check_real(self.tol, "tol", minimum=0, exclusive=True)
        max_iter = check_integer(self.max_iter, "max_iter", minimum=1)

        with all_or_nothing(self):
            finite = copy.deepcopy(self.finite)
            sequences = read_sequences(self, finite, X, reset=True)
            if y is None:
                raise ValueError(
                    "ConstrainedRegressor requires y to be passed, but the target y is None."
                )
            n = len(sequences)
            labels = column_or_1d(read_targets(y, n), warn=True)
            prepared = finite._prepare(sequences)
            count = finite._feature_count(prepared)
            require_memory(
                8 * (3 * n * count + 5 * min(n, count) ** 2),  # With the decomposition's workspace.
                f"Fitting {count:,} features to {n:,} sequences",
                "Use a smaller width, or KernelRidge, which streams the features.",
            )
            heads = finite._features(prepared, thread_count(None)).reshape(n, finite.width, -1)
            sample = heads.reshape(n, -1)[sample_of(np.arange(n))]
            sample /= np.abs(sample).max() or 1.0  # Its squares could overflow.
            warn_if_degenerate(sample @ sample.T, finite)
            heads *= math.sqrt(finite.width)
            balls = Balls(total=k1, radius=math.sqrt(k2 / finite.width))
            solution = solve_constrained(heads, labels, balls, loss, tol=tol, max_iter=max_iter)

            self.finite_, self._reference = finite, Reference(finite, sequences[[0]])
            self.values_, self.loss_, self.duality_gap_, self.n_iter_, converged = solution
        if not converged:
            warnings.warn(
                f"ConstrainedRegressor did not converge in {max_iter:,} iterations: its training "
                f"loss, {self.loss_:.6g}, may be {self.duality_gap_:.3g} above the minimum. "
                "Raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def predict(self, X: object) -> FloatArray:
        """Evaluate the fitted layer.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences

        Returns
        -------
        ndarray of shape (n,)
        """
        check_is_fitted(self)
        new = self._reference.prepare(read_sequences(self, self.finite_, X, reset=False))
        weights = self.values_.ravel() * math.sqrt(self.finite_.width)
        predictions = np.empty(len(new))
        for part, features in feature_blocks(self.finite_, new, n_jobs=None):
            predictions[part] = features @ weights
        return predictions

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = takes_tables(self.finite)
        tags.input_tags.three_d_array = True
        return tags
