"""`RidgeBase`: all that the ridge regressor and the ridge classifier share."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from rfkernels._base.checks import FloatArray, check_flag, check_gram, is_precomputed, items_of
from rfkernels._base.labels import by_rows
from rfkernels._base.messages import compose, restated, worded
from rfkernels._base.samples import (
    CrossSequences,
    PerToken,
    Samples,
    is_cross,
    sequences_of,
    unpacked,
)
from rfkernels._base.sequences import Sequences
from rfkernels._base.tokens import Tokens
from rfkernels._estimators import inputs
from rfkernels._estimators.conventions import KernelEstimator, all_or_nothing
from rfkernels._estimators.fitted import Fitted, TrainingSet
from rfkernels._estimators.fitting import Data, Options, class_numbers, solve, solver_for
from rfkernels._estimators.model_file import record_of, write_record
from rfkernels._estimators.related import related_groups
from rfkernels._estimators.review import Report, warn
from rfkernels._estimators.search import choose_kernel
from rfkernels._io.files import PathLike
from rfkernels._kernels.activations.relu import AttentionKernel
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.shares import FittedFunction, key_shares, require_mean_over_keys
from rfkernels._runtime.threads import blas_threads
from rfkernels._solvers.arrays import capped
from rfkernels._solvers.held_out import HeldOut
from rfkernels._solvers.problem import Task
from rfkernels.exceptions import NumericalError, PerformanceWarning, UnsupportedError

_LOST_CLIENT = (
    "This model's client stayed behind when it was pickled or deep-copied, as n_jobs in a search "
    "or cross-validation does, so it is fitted locally. Leave that n_jobs at 1, or set client "
    "again."
)


class Labels(NamedTuple):
    """The arguments of `fit` beside X, as they were given."""

    y: object
    sample_weight: object
    groups: object


class RidgeBase(KernelEstimator, ABC):
    """Ridge regression on the targets that a subclass makes of y."""

    candidates_: list[Any]  # If the kernel was chosen.
    loo_error_: float | None
    holdout_error_: float | None

    # With metadata routing, groups go to the splitter alone until the model requests them.
    __metadata_request__fit: ClassVar = {"groups": False}

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        *,
        alpha: float | str | ArrayLike = "auto",
        alphas: ArrayLike | None = None,
        fit_intercept: bool = True,
        solver: str = "auto",
        rank: int | None = None,
        tol: float = 1e-8,
        max_iter: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = None,
        cache_dir: PathLike | None = None,
        client: Any = None,
    ) -> None:
        self.kernel = kernel
        self.alpha = alpha
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.rank = rank
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.cache_dir = cache_dir
        self.client = client

    def fit(
        self,
        X: object,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch
            With ``kernel="precomputed"``, the Gram matrix, of shape (n, n).
        y : array of shape (n,), or (n, targets) for regression
            With a `PerToken` it may also be a list with an array for each sequence, and so may
            `sample_weight` and `groups`.
        sample_weight : array of shape (n,), optional
            Each sample's weight in the squared loss and in the choice of the ridge.
        groups : array of shape (n,), optional
            Samples with the same label depend on each other, so they are held out together. So are
            copies, overlapping windows and other samples that share rare tokens, and the tokens of
            a sequence, unless every sample has a label of its own.

        Returns
        -------
        self
        """
        self._fit(X, Labels(y, sample_weight, groups))
        return self

    def _fit(
        self,
        X: object,
        labels: Labels,
        report: Report = warn,
        gram: FloatArray | None = None,
        causal: bool = True,
    ) -> float:
        """Fit, and return the loss that compares kernels. `gram` is the matrix of X, if known."""
        options = replace(Options.of(self), gram=gram)
        if self.client is None and vars(self).get("_lost_client"):
            report(PerformanceWarning(_LOST_CLIENT, argument="client"))
        is_chosen = self.kernel is None or (isinstance(self.kernel, str) and self.kernel == "auto")
        with all_or_nothing(self):
            self.__dict__.pop("candidates_", None)
            inputs.require_y(self, labels.y)
            data = self._read_training(X, is_chosen, lazy=is_chosen or gram is not None)
            task, weights, flat = self._read_task(X, data, labels)
            self._check_solver(solver := solver_for(data, task, options))
            if is_chosen and isinstance(data, TrainingSet):
                data = self._with_chosen_kernel(data.samples, task, options, causal)
            solution, held = solve(solver, data, task, options, None if is_chosen else report)
            for warning in solution.warnings:
                report(warning)
            training = data if isinstance(data, TrainingSet) else None
            if training is not None and len(solution.support) < len(training):
                training = training.subset(solution.support)
            fitted = Fitted(solver, solution, task.weights, task.fit_intercept, flat, training)
            if held is not None:
                fitted.errors = held.squared_errors()
                self._assess(fitted, held, task, weights)
            self._set_fitted(fitted)
        if held is None:
            return np.inf
        return float(np.average(held.losses(task.has_classes), weights=capped(held.weights)))

    def _read_training(self, X: object, is_chosen: bool, *, lazy: bool) -> Data:
        if is_precomputed(self.kernel):
            return inputs.read_table(self, X, reset=True)
        if is_chosen:  # Until then, one that takes this kind of batch.
            has_queries = isinstance(X, CrossSequences | PerToken) and is_cross(X)
            kernel: Kernel = AttentionKernel(query="first" if has_queries else "all")
        else:
            accepted = "an rfkernels kernel, None, 'auto' or 'precomputed'"
            kernel = inputs.copy_kernel(self.kernel, accepted)
        return TrainingSet(kernel, inputs.read_samples(self, kernel, X, reset=True), lazy=lazy)

    def _read_task(self, X: object, data: Data, labels: Labels) -> tuple[Task, FloatArray, bool]:
        """The task, the weights before any class's, and whether the targets have one axis."""
        intercept = check_flag(self.fit_intercept, "fit_intercept")
        X = data.samples if isinstance(data, TrainingSet) else X
        y, weight, groups = (by_rows(each, X, name) for name, each in labels._asdict().items())
        given = inputs.read_weights(weight, len(data))
        try:
            targets, weights = self._encode(y, given, isinstance(X, PerToken))
        except ValueError as error:
            if not _are_token_labels(y, data):
                raise
            remedy = worded("pass rk.PerToken(X)", "fit in Python, with rk.PerToken(X)")
            raise restated(error, compose("{} To label each token, {}.", error, remedy)) from None
        if isinstance(data, np.ndarray):  # After the labels, as scikit-learn's checks expect.
            check_gram(data)
        columns = targets.reshape(len(data), -1)
        alpha = inputs.read_alpha(self.alpha, columns.shape[1])
        ridges = alpha, inputs.read_alphas(self.alphas)
        groups = inputs.read_groups(groups, weights, choosing=alpha is None)
        classes = class_numbers(columns) if is_classifier(self) else None
        samples = data if isinstance(data, np.ndarray) else data.samples
        groups = related_groups(samples, weights, groups, classes)
        task = Task(columns, weights, intercept, *ridges, groups, is_classifier(self))
        return task, given, targets.ndim == 1

    def _with_chosen_kernel(
        self, samples: Samples, task: Task, options: Options, causal: bool
    ) -> TrainingSet:
        widely, failures = self.kernel is not None, []
        kernels, self.candidates_ = choose_kernel(samples, task, options, widely, causal)
        for kernel in kernels:
            try:
                return TrainingSet(kernel, samples)
            except NumericalError as failure:  # On a sample that the search did not see.
                failures.append(failure)
        raise failures[0]

    def explain(self, X: object) -> list[Any]:
        """Split each prediction exactly into the shares of its keys.

        The kernel must be a mean over keys: one layer without softmax, its tangent kernel or a
        finite width of those, a `SetKernel`, or sums and multiples of these.

        Parameters
        ----------
        X : as for `predict`

        Returns
        -------
        list of ndarrays of shape (keys,) or (keys, targets)
            One for each sample. Its sum over keys, plus `intercept_`, is the prediction, or for a
            classifier `decision_function`. A token that is only a query has no entry.
            For `Tokens` each is a pandas Series or frame, with the keys' symbols as its index.

        Examples
        --------
        >>> import numpy as np
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(50, n_keys=4, d=3)
        >>> model = rk.KernelRidge().fit(X, X[:, 1:, 0].mean(axis=1))
        >>> shares = model.explain(X[:1])[0]
        >>> shares.shape, np.allclose(shares.sum() + model.intercept_, model.predict(X[:1]))
        ((4,), True)
        """
        check_is_fitted(self)
        if (training := self._fitted.training) is None:
            raise UnsupportedError("explain needs the keys, which a precomputed matrix lacks.")
        require_mean_over_keys(training.kernel)
        new = training.matched(inputs.read_samples(self, training.kernel, X, reset=False))
        solution = self._fitted.solution
        f = FittedFunction(training.samples, solution.coef, solution.feature_coef)
        with blas_threads(self.n_jobs):
            shares = key_shares(training.kernel, training.batch.resolution, f, new, self.n_jobs)
        if not isinstance(sequences_of(new), Tokens):
            return [self._shaped(values) for _, values in shares]
        import pandas as pd

        contexts, classes = unpacked(new), getattr(self, "classes_", None)
        symbols = list(contexts.keys())
        frame: Any = pd.Series if self._fitted.flat else partial(pd.DataFrame, columns=classes)
        return [
            frame(self._shaped(values), symbols[owner][places])
            for owner, (places, values) in zip(contexts.owners(), shares, strict=True)
        ]

    def save(self, path: PathLike) -> None:
        """Write the fitted model to one ``.npz`` file, without pickle. `load` reads it back.

        Parameters
        ----------
        path : str or path
            Used as it is. An existing file is replaced only once the new one is complete.
        """
        check_is_fitted(self)
        if RidgeBase not in (kind := type(self)).__bases__:
            raise UnsupportedError(f"Subclasses like {kind.__name__} cannot be saved. Use pickle.")
        Options.of(self)  # Never write what `load` would refuse.
        write_record(path, record_of(self))

    def __sklearn_clone__(self) -> Self:
        # A connection to a cluster can be shared, but not copied.
        unconnected = copy.copy(self)
        twin: Self = super(RidgeBase, unconnected).__sklearn_clone__()
        twin.client = self.client
        if vars(self).get("_lost_client"):
            twin._lost_client = True
        return twin

    def __getstate__(self) -> dict[str, Any]:
        lost = {} if self.client is None else {"client": None, "_lost_client": True}
        return {**super().__getstate__(), **lost}

    @abstractmethod
    def _encode(
        self, y: object, weights: FloatArray, per_token: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Turn y into regression targets, of shape (n,) or (n, targets), and their weights."""

    def _check_solver(self, solver: str) -> None:
        """Refuse a solver that cannot give what the settings ask for."""

    def _assess(self, fitted: Fitted, held: HeldOut, task: Task, weights: FloatArray) -> None:
        """Learn more from the held-out samples. `weights` are those before any class's."""

    def _read_new(self, X: object) -> Samples | NDArray[Any]:
        check_is_fitted(self)
        if (training := self._fitted.training) is None:
            return inputs.read_table(self, X, reset=False)
        return inputs.read_samples(self, training.kernel, X, reset=False)

    def _values(self, X: object) -> FloatArray:
        new = self._read_new(X)
        with blas_threads(self.n_jobs):
            return self._shaped(self._fitted.values(new, self.n_jobs))

    def _shaped(self, values: FloatArray) -> FloatArray:
        return values[..., 0] if self._fitted.flat else values

    def _set_fitted(self, fitted: Fitted) -> None:
        """Set the public attributes, after a fit or from a file."""
        solution = fitted.solution

        def by_target(values: FloatArray) -> float | FloatArray:
            return float(values[0]) if fitted.flat else values

        self._fitted = fitted
        self.kernel_ = "precomputed" if fitted.training is None else fitted.training.kernel
        self.solver_ = fitted.solver
        is_one = len(solution.alpha) == 1 or (is_classifier(self) and np.ptp(solution.alpha) == 0)
        self.alpha_ = float(solution.alpha[0]) if is_one else solution.alpha
        coef = np.zeros((len(fitted.weights), len(solution.alpha)))
        coef[solution.support] = solution.coef
        self.dual_coef_ = self._shaped(coef)
        self.intercept_ = by_target(solution.intercept)
        self.rkhs_norm_ = by_target(solution.unit * np.sqrt(np.maximum(solution.squared_norm, 0)))
        errors = (each and each * solution.unit**2 for each in fitted.errors)
        error, self.loo_standard_error_, self.baseline_error_ = errors
        is_exact = fitted.solver in ("direct", "primal")
        self.loo_error_, self.holdout_error_ = (error, None) if is_exact else (None, error)
        self.residual_ = solution.residual
        self.trace_left_out_ = solution.trace_left_out
        self.n_iter_ = solution.n_iter


def _are_token_labels(y: object, data: Data) -> bool:
    """Whether labels that were refused are likely those of the tokens."""
    if not isinstance(data, TrainingSet) or not isinstance(samples := data.samples, Sequences):
        return False
    if len(items := items_of(y) or []) != len(samples):
        return data.kernel.traits.per_token and len(items) == samples.offsets[-1]
    lengths = [len(items_of(item) or ()) for item in items]
    return data.kernel.traits.per_token and np.array_equal(lengths, samples.lengths)
