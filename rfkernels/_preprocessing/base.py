"""What scikit-learn needs to know of transformers whose samples are not rows of numbers."""

from typing import Any, Self

from sklearn.base import BaseEstimator, TransformerMixin


class SequenceTransformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags


class StatelessTransformer(SequenceTransformer):
    def fit(self, X: object, y: object = None) -> Self:
        """Do nothing, as there is nothing to learn. Parameters are checked by `transform`."""
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags
