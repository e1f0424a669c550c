"""Classification by kernel ridge regression, and the calibration of its probabilities."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from rfkernels._base.checks import (
    BoolArray,
    FloatArray,
    IntArray,
    bad_input,
    check_flag,
    check_real,
    must_be,
)
from rfkernels._base.labels import by_rows
from rfkernels._base.messages import compose, worded
from rfkernels._estimators.base import RidgeBase
from rfkernels._estimators.fitted import Fitted
from rfkernels._estimators.inputs import complete_labels, read_labels, read_weights, score_weights
from rfkernels._gram.matrix import gram_diagonal
from rfkernels._io.files import PathLike
from rfkernels._kernels.base import Kernel
from rfkernels._runtime.threads import blas_threads
from rfkernels._solvers.arrays import ordinary_limit, shrinkage
from rfkernels._solvers.held_out import HeldOut, mean_and_error
from rfkernels._solvers.problem import Task
from rfkernels.exceptions import NumericalError, ParameterError, UnsupportedError

_PRIOR_VARIANCE = 25.0  # Of a class's further bias for large samples, of which there may be few.
_SPELT_MISSING = {"", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "missing"}


def _gives_probabilities(model: "KernelRidgeClassifier") -> bool:
    if not model.probability:
        raise AttributeError("predict_proba needs probability=True.")
    return True


class KernelRidgeClassifier(ClassifierMixin, RidgeBase):
    """Classification by ridge regression on targets of +1 for a sample's class and -1 for others.

    The other parameters and attributes are those of `KernelRidge`. There is one target a class,
    or a single one for two classes. They share one ridge, and `loo_error_` is their squared error.

    Parameters
    ----------
    class_weight : dict, "balanced" or None
        Multiplies the weights of each class's samples. "balanced" gives all classes one total.
        A label such as "NA" is taken for a missing one and refused, unless this names it.
    probability : bool
        Calibrate `predict_proba` on the leave-one-out scores. It needs the direct solver.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The labels, sorted as the columns of scores and probabilities are.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(300, n_keys=4, d=3)
    >>> y = np.where(X[:, 1:, 0].mean(axis=1) > 0, "east", "west")
    >>> model = rk.KernelRidgeClassifier().fit(X[:200], y[:200])
    >>> model.score(X[200:], y[200:]) > 0.9
    True
    """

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
        class_weight: Mapping[Any, float] | str | None = None,
        probability: bool = False,
    ) -> None:
        super().__init__(
            kernel,
            alpha=alpha,
            alphas=alphas,
            fit_intercept=fit_intercept,
            solver=solver,
            rank=rank,
            tol=tol,
            max_iter=max_iter,
            random_state=random_state,
            n_jobs=n_jobs,
            cache_dir=cache_dir,
            client=client,
        )
        self.class_weight = class_weight
        self.probability = probability

    def decision_function(self, X: object) -> FloatArray:
        """Return each class's score.

        Parameters
        ----------
        X : array of shape (m, tokens, d), list of (tokens_i, d) arrays, or a batch
            With ``kernel="precomputed"``, the kernel against the training set, of shape (m, n).

        Returns
        -------
        ndarray of shape (m, classes), or (m,) for two classes
            With two classes, a positive score means the second.
        """
        return self._values(X)

    def predict(self, X: object) -> NDArray[Any]:
        """Return the class with the highest score.

        Parameters
        ----------
        X : as for `decision_function`

        Returns
        -------
        ndarray of shape (m,)
        """
        best = _by_class(self.decision_function(X)).argmax(axis=1)
        return np.asarray(self.classes_[best])

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: object) -> FloatArray:
        """Return each class's probability, if ``probability=True``.

        They follow the classes' frequencies in the training data, whatever positive weights
        `class_weight` gives. So the most probable class need not be that of `predict`, which they
        do not change.

        Parameters
        ----------
        X : as for `decision_function`

        Returns
        -------
        ndarray of shape (m, classes)
        """
        check_is_fitted(self)
        if (calibration := self._fitted.calibration) is None:
            raise NotFittedError("This model was fitted with probability=False. Fit it again.")
        new, training = self._read_new(X), self._fitted.training
        with blas_threads(self.n_jobs):
            scores, factors = _by_class(self._fitted.values(new, self.n_jobs)), np.ones(len(new))
        if training is not None and not isinstance(new, np.ndarray):
            factors = shrinkage(gram_diagonal(training.bind(new), self.n_jobs), calibration[-1])
        return np.asarray(softmax(_logits(calibration[:-1], scores, factors), axis=1))

    def score(self, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the weighted share of correct predictions. A missing label is refused.

        Parameters
        ----------
        X : as for `decision_function`
        y : array of shape (m,)
        sample_weight : array of shape (m,), optional

        Returns
        -------
        float
        """
        predicted, labels = self.predict(X), complete_labels(by_rows(y, X, "y"), "y")
        weights = score_weights(sample_weight, X, len(predicted))
        return float(accuracy_score(labels, predicted, sample_weight=weights))

    def _encode(
        self, y: object, weights: FloatArray, per_token: bool
    ) -> tuple[FloatArray, FloatArray]:
        classes, codes = np.unique(read_labels(y, len(weights)), return_inverse=True)
        _refuse_markers(classes, self.class_weight, per_token)
        weights = weights * _class_weights(self.class_weight, classes, codes, weights)[codes]
        if (count := len(np.unique(codes[weights > 0]))) < 2:
            raise bad_input(
                "y", f"has {count} class among the weighted samples; a classifier needs two."
            )
        self.classes_: NDArray[Any] = classes
        targets = np.where(codes[:, np.newaxis] == np.arange(len(classes)), 1.0, -1.0)
        return targets[:, 1] if len(classes) == 2 else targets, read_weights(weights, len(weights))

    def _check_solver(self, solver: str) -> None:
        if check_flag(self.probability, "probability") and solver in ("cg", "nystrom"):
            raise UnsupportedError(
                f'probability=True needs the leave-one-out scores of solver="direct", but this fit '
                f'takes "{solver}". Use scikit-learn\'s CalibratedClassifierCV instead.'
            )

    def _assess(self, fitted: Fitted, held: HeldOut, task: Task, weights: FloatArray) -> None:
        targets, shares = task.targets[held.rows], weights[held.rows] / weights[held.rows].max()
        scores, members = _by_class(targets - held.residuals), _by_class(targets) > 0
        # Leaving a class's samples out moves the mean against it, which no new sample does.
        shifts = np.average(held.targets, 0, held.weights) - held.guesses
        votes = (scores + _by_class(shifts) * task.fit_intercept).argmax(axis=1)
        missed = ~members[np.arange(len(votes)), votes]
        guessing = 1 - (shares @ members).max() / shares.sum()
        rate, error = mean_and_error(1.0 * missed, shares, held.groups)
        # Two samples predict each other, which doubles the variance when luck alone decides.
        luck = rate / guessing if rate < guessing else 1.0
        fitted.error_rates = rate, error * (1 + luck) ** 0.5, guessing
        if not self.probability:
            return
        if not (known := np.isfinite(scores).all(axis=1)).any():
            raise NumericalError(
                "probability=True needs leave-one-out scores, but no sample has one. Raise alpha, "
                "or give more groups."
            )
        ordinary = ordinary_limit(held.diagonal, held.weights)
        factors = shrinkage(held.diagonal, ordinary)
        if fitted.training is None:  # New samples will come without their K(x, x).
            scores, factors = scores * factors[:, np.newaxis], np.ones(len(factors))
        calibration = _fit_softmax(scores[known], factors[known], members[known], shares[known])
        fitted.calibration = np.append(calibration, ordinary)


def _refuse_markers(classes: NDArray[Any], class_weight: object, per_token: bool) -> None:
    for name in classes.tolist():
        text = name.decode("latin-1") if isinstance(name, bytes) else str(name)
        # -100 is PyTorch's label for a token to ignore, and "none" goes with "mild" and "severe".
        is_marker = text.strip().lower() in _SPELT_MISSING or (per_token and name == -100)
        is_marker &= not (per_token and text.isspace())  # The next character may be a space.
        is_named = isinstance(class_weight, Mapping) and name in class_weight
        if is_marker and text != "none" and not is_named:
            keep = worded(f"rename it, or pass class_weight={{{name!r}: 1}}", "rename it")
            template = "has the label {!r}, which looks like a missing one. Drop such samples"
            raise bad_input("y", compose(template + ". If it is a class, {}.", name, keep))


def _class_weights(
    class_weight: object, classes: NDArray[Any], codes: IntArray, weights: FloatArray
) -> FloatArray:
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(codes, weights)
        return np.asarray(totals[totals > 0].mean() / np.where(totals > 0, totals, 1.0))
    if not isinstance(class_weight, Mapping):
        raise must_be("class_weight", "a dict, 'balanced' or None", class_weight)
    names = classes.tolist()
    # A fold may lack a class. But if some class has no weight too, a name is likely misspelt.
    unknown = [name for name in class_weight if name not in names]
    if unknown and not all(name in class_weight for name in names):
        raise ParameterError(
            f"class_weight has {unknown[0]!r}, which is not among {names!r:.200}. If a fold may "
            "lack that class, give a weight for every class.",
            argument="class_weight",
        )
    given = {f"class_weight[{name!r}]": class_weight.get(name, 1) for name in names}
    return np.array([check_real(weight, name, minimum=0) for name, weight in given.items()])


def _logits(calibration: FloatArray, scores: FloatArray, factors: FloatArray) -> FloatArray:
    """A large sample's scores say little, so they shrink, and its size speaks instead."""
    (biases, if_large), factors = calibration[1:].reshape(2, -1), factors[:, np.newaxis]
    return np.asarray(calibration[0] * factors * scores + biases + (1 - factors) * if_large)


def _fit_softmax(
    scores: FloatArray, factors: FloatArray, members: BoolArray, shares: FloatArray
) -> FloatArray:
    """Platt scaling for any number of classes. Returns the parameters of `_logits`."""
    shares, n_classes = shares / shares.sum(), members.shape[1]
    # Platt's label smoothing, without which separable classes would get an infinite slope.
    smoothing = 1 / (members @ members.sum(axis=0)[:, np.newaxis] + 2)
    wanted = np.where(members, 1 - smoothing, smoothing / (n_classes - 1))
    # Under a large ridge the scores hardly vary, and the slope has to make up for that.
    centre = shares @ (shrunk := scores * factors[:, np.newaxis])
    spread = float(np.sqrt(shares @ np.mean((shrunk - centre) ** 2, axis=1))) or 1.0
    standard, penalty = (shrunk - centre) / spread, shares @ shares / _PRIOR_VARIANCE

    def loss(calibration: FloatArray) -> tuple[float, FloatArray]:
        logs = log_softmax(_logits(calibration, standard / factors[:, np.newaxis], factors), axis=1)
        misses, if_large = shares[:, np.newaxis] * (np.exp(logs) - wanted), calibration[-n_classes:]
        by_size = (1 - factors) @ misses + penalty * if_large
        value = penalty * if_large @ if_large / 2 - shares @ np.sum(wanted * logs, axis=1)
        return float(value), np.r_[np.sum(misses * standard), misses.sum(axis=0), by_size]

    # Leaving a sample out moves the intercept against its class; a negative slope would learn it.
    bounds = [(0, None)] + [(None, None)] * 2 * n_classes
    options = {"ftol": 1e-14, "gtol": 1e-10}
    best = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options).x
    best[0] /= spread
    best[1 : 1 + n_classes] -= best[0] * centre
    return np.asarray(best)


def _by_class(scores: FloatArray) -> FloatArray:
    """A column for each class. Two classes come as one."""
    return np.column_stack([-scores, scores]) if scores.shape[1:] in ((), (1,)) else scores
