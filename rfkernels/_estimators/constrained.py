"""Regression with bounds on the value vectors of a finite layer, as in the paper's theorems."""

import copy
import math
import warnings
from typing import Any, Self

from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, column_or_1d

from rfkernels._base.checks import FloatArray, check_choice, check_integer, check_real, must_be
from rfkernels._base.labels import by_rows
from rfkernels._estimators.conventions import Regressor, all_or_nothing
from rfkernels._estimators.fitted import TrainingSet
from rfkernels._estimators.inputs import read_samples, read_targets, require_y
from rfkernels._estimators.review import review_matrix
from rfkernels._gram.local import LocalOperator
from rfkernels._gram.matrix import times
from rfkernels._kernels.base import Kernel, traits_of
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import thread_count
from rfkernels._solvers.cg import IterationWarning
from rfkernels._solvers.constrained import Balls, Loss, solve_constrained

_LOSSES = {"absolute": Loss(smoothing=0.0), "huber": Loss(smoothing=1.0)}


class ConstrainedRegressor(Regressor, BaseEstimator):
    """Empirical risk minimisation over the value vectors of a finite attention layer.

    The model is ``f(x) = Σ_m ⟨v_m, ψ_m(x)⟩``, where ``ψ_m`` is the output of head m, with no
    intercept. Fitting minimises the mean loss subject to ``Σ|v_m| ≤ k1`` and ``Σ|v_m|² ≤ k2 / M``:
    equations (11) and (12) of Fu, Guo, Bai and Mei (2023).

    Parameters
    ----------
    finite : kernel
        A finite-width kernel, from ``kernel.finite(M)``.
    k1, k2 : float
        The positive bounds. Since ``(Σ|v_m|)² ≤ M Σ|v_m|²``, `k1` matters only below ``√k2``.
    loss : "absolute" or "huber"
        Huber's loss of a residual r is ``r²/2`` up to ``|r| = 1``, and ``|r| − 1/2`` beyond.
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
        The iterations that were used.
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
        finite: Kernel,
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
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch
        y : array of shape (n,)
            With a `PerToken` it may also be a list with an array for each sequence.

        Returns
        -------
        self
        """
        if not traits_of(self.finite).finite:
            wanted = "a kernel of finite width, such as AttentionKernel().finite(100)"
            raise must_be("finite", wanted, self.finite)
        k1 = check_real(self.k1, "k1", minimum=0, exclusive=True)
        k2 = check_real(self.k2, "k2", minimum=0, exclusive=True)
        loss = _LOSSES[check_choice(self.loss, "loss", list(_LOSSES))]
        tol = check_real(self.tol, "tol", minimum=0, exclusive=True)
        max_iter = check_integer(self.max_iter, "max_iter", minimum=1)
        require_y(self, y)

        with all_or_nothing(self):
            finite = copy.deepcopy(self.finite)
            sequences = read_samples(self, finite, X, reset=True)
            n = len(sequences)
            labels = column_or_1d(read_targets(by_rows(y, X, "y"), n), warn=True)
            training = TrainingSet(finite, sequences)
            batch = training.batch
            width, count = batch.features.width, batch.features.shape[1]
            require_memory(
                8 * (3 * n * count + 5 * min(n, count) ** 2),  # With the decomposition's workspace.
                f"Fitting {count:,} features to {n:,} sequences",
                "Use a smaller width, or KernelRidge, which streams the features.",
            )
            heads = batch.features.rows(slice(None), thread_count(None)).reshape(n, width, -1)
            review_matrix(LocalOperator(batch, None), batch.advice)
            heads *= math.sqrt(width)
            balls = Balls(total=k1, radius=math.sqrt(k2 / width))
            solution = solve_constrained(heads, labels, balls, loss, tol=tol, max_iter=max_iter)

            self.finite_, self._training = finite, TrainingSet(finite, sequences[[0]])
            self.values_, self.loss_, self.duality_gap_, self.n_iter_, converged = solution
        if not converged:
            warnings.warn(
                f"ConstrainedRegressor did not converge in {max_iter:,} iterations: its training "
                f"loss, {self.loss_:.6g}, may be {self.duality_gap_:.3g} above the minimum. "
                "Raise max_iter or tol.",
                IterationWarning,
                stacklevel=2,
            )
        return self

    def predict(self, X: object) -> FloatArray:
        """Evaluate the fitted layer.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch

        Returns
        -------
        ndarray of shape (n,)
        """
        check_is_fitted(self)
        new = self._training.bind(read_samples(self, self.finite_, X, reset=False)).features
        return times(new, self.values_.reshape(-1, 1) * math.sqrt(new.width), n_jobs=None)[:, 0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = traits_of(self.finite).flat
        tags.input_tags.three_d_array = True
        return tags
