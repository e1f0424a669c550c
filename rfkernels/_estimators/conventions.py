"""What the estimators and transformers owe to scikit-learn: parameters, tags and scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score

from rfkernels._base.checks import is_precomputed
from rfkernels._base.labels import by_rows
from rfkernels._estimators.inputs import copy_kernel, read_targets, score_weights
from rfkernels._kernels.base import traits_of


@contextmanager
def all_or_nothing(estimator: BaseEstimator) -> Iterator[None]:
    """Undo a fit that fails or is interrupted, so that an earlier one stays usable."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


class Regressor(RegressorMixin):
    """A regressor whose score checks labels and weights as `fit` does."""

    def score(self, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the weighted R² of the predictions, averaged over the targets.

        Parameters
        ----------
        X : as for `predict`
        y : as for `fit`
        sample_weight : array of shape (m,), optional

        Returns
        -------
        float
        """
        predicted = self.predict(X)
        targets = read_targets(by_rows(y, X, "y"), len(predicted))
        # The squares of tiny targets would vanish, which scores as a perfect fit.
        largest = max(np.abs(each).max(initial=0) for each in (targets, predicted))
        exponent = min(np.frexp(largest)[1], 0)
        targets, predicted = np.ldexp(targets, -exponent), np.ldexp(predicted, -exponent)
        weights = score_weights(sample_weight, X, len(predicted))
        return float(r2_score(targets, predicted, sample_weight=weights))


class KernelEstimator(BaseEstimator):
    """An estimator whose `kernel` argument decides what input it takes."""

    kernel: Any

    def set_params(self, **params: Any) -> Self:
        """Change arguments by name. ``kernel__offset`` works with ``kernel=None`` too."""
        is_nested = any(name.startswith("kernel__") for name in params)
        if is_nested and params.get("kernel", self.kernel) is None:
            params["kernel"] = copy_kernel(None)
        if "client" in params:
            self.__dict__.pop("_lost_client", None)
        super().set_params(**params)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = is_precomputed(self.kernel)
        tags.input_tags.two_d_array = traits_of(self.kernel).flat or tags.input_tags.pairwise
        tags.input_tags.three_d_array = not tags.input_tags.pairwise
        return tags
