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

from rfkernels._base.checks import (
    BoolArray,
    FloatArray,
    IntArray,
    bad_input,
    check_flag,
    check_real,
    must_be,
)
from rfkernels._base.samples import by_rows
from rfkernels._estimators.base import RidgeBase
from rfkernels._estimators.fitted import Fitted
from rfkernels._estimators.inputs import complete_labels, read_labels, read_weights, score_weights
from rfkernels._estimators.review import Review
from rfkernels._io.files import PathLike
from rfkernels._kernels.base import Kernel
from rfkernels.exceptions import NumericalError, ParameterError


def _gives_probabilities(model: "KernelRidgeClassifier") -> bool:
    if not model.probability:
        raise AttributeError("predict_proba needs probability=True.")
    return True


class KernelRidgeClassifier(ClassifierMixin, RidgeBase):
    """Classification by ridge regression on targets of +1 for a sample's class and -1 for others.

    The other parameters and attributes are those of `KernelRidge`. There is one target a class,
    or a single one for two classes, and `loo_error_` is the squared error on these targets.

    Parameters
    ----------
    class_weight : dict, "balanced" or None
        Multiplies the weights of each class's samples. "balanced" gives all classes one total.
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
        self._require_fitted()
        if (calibration := self._fitted.calibration) is None:
            raise NotFittedError("This model was fitted with probability=False. Fit it again.")
        logits = calibration[0] * _by_class(self.decision_function(X)) + calibration[1:]
        return np.asarray(softmax(logits, axis=1))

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
        self, y: object, weights: FloatArray, review: Review
    ) -> tuple[FloatArray, FloatArray]:
        classes, codes = np.unique(read_labels(y, len(weights)), return_inverse=True)
        weights = weights * _class_weights(self.class_weight, classes, codes, weights)[codes]
        if (count := len(np.unique(codes[weights > 0]))) < 2:
            raise bad_input(
                "y", f"has {count} class among the weighted samples; a classifier needs two."
            )
        review.classes(classes)
        self.classes_: NDArray[Any] = classes
        targets = np.where(codes[:, np.newaxis] == np.arange(len(classes)), 1.0, -1.0)
        return targets[:, 1] if len(classes) == 2 else targets, read_weights(weights, len(weights))

    def _calibrates(self) -> bool:
        return check_flag(self.probability, "probability")

    def _calibrate(
        self, fitted: Fitted, scores: FloatArray, targets: FloatArray, weights: FloatArray
    ) -> None:
        if not (known := np.isfinite(scores).all(axis=1)).any():
            raise NumericalError(
                "probability=True needs leave-one-out scores, but no sample has one. Raise alpha, "
                "or give more groups."
            )
        scores, members = _by_class(scores[known]), _by_class(targets[known]) > 0
        shares = weights[known] / weights[known].max()
        fitted.calibration = _fit_softmax(scores, members, shares)
        missed = scores.argmax(axis=1) != members.argmax(axis=1)
        fitted.misclassified = float(np.average(missed, weights=shares))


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


def _fit_softmax(scores: FloatArray, members: BoolArray, shares: FloatArray) -> FloatArray:
    """Platt scaling for any number of classes. Returns one slope, then each class's bias."""
    shares = shares / shares.sum()
    # Platt's label smoothing, without which separable classes would get an infinite slope.
    smoothing = 1 / (members @ members.sum(axis=0)[:, np.newaxis] + 2)
    wanted = np.where(members, 1 - smoothing, smoothing / (members.shape[1] - 1))
    # Under a large ridge the scores hardly vary, and the slope has to make up for that.
    centre = shares @ scores
    spread = float(np.sqrt(shares @ np.mean((scores - centre) ** 2, axis=1))) or 1.0
    standard = (scores - centre) / spread

    def loss(calibration: FloatArray) -> tuple[float, FloatArray]:
        logs = log_softmax(calibration[0] * standard + calibration[1:], axis=1)
        misses = shares[:, np.newaxis] * (np.exp(logs) - wanted)
        gradient = np.append(np.sum(misses * standard), misses.sum(axis=0))
        return -float(shares @ np.sum(wanted * logs, axis=1)), gradient

    # Leaving a sample out moves the intercept against its class; a negative slope would learn it.
    bounds = [(0, None)] + [(None, None)] * members.shape[1]
    options = {"ftol": 1e-14, "gtol": 1e-10}
    best = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options).x
    return np.append(best[0] / spread, best[1:] - best[0] / spread * centre)


def _by_class(scores: FloatArray) -> FloatArray:
    """A column for each class. Two classes come as one."""
    return np.column_stack([-scores, scores]) if scores.shape[1:] in ((), (1,)) else scores
