"""An activation: the one object in which attention kernels differ."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType
from rfkernels._gram.batch import RESCALE, Advice, Batch
from rfkernels._kernels.attention.binding import bind_pairs
from rfkernels._kernels.attention.head_loop import HeadLoop
from rfkernels._kernels.attention.terms import Output, Summand, WeightLaw
from rfkernels._kernels.attention.tokens import QueriesAndKeys

Elementwise = Callable[[FloatArray], FloatArray]


class HeadRule(ABC):
    """How a sampled head turns one query's scores, along the last axis, into weights of keys.

    Loops belong to the class and not to an instance, so that a pickle carries only their name,
    and a worker finds them in its own cache.
    """

    function: HeadLoop | None = None  # The whole head, compiled. Without it, `attention` serves.
    advice = Advice(
        "scale the tokens down, or lower weight_variance",
        nearly_diagonal=f"Raise offset, or {RESCALE}.",
        nearly_constant=f"Bring offset nearer to 0, or {RESCALE}.",
    )

    @abstractmethod
    def attention(self, scores: FloatArray) -> FloatArray: ...

    @abstractmethod
    def gradient(self, scores: FloatArray, values: FloatArray) -> FloatArray:
        """The gradient in the scores of ``sum(attention(scores) * values)``."""

    @property
    def has_gradient(self) -> bool:
        return True

    def heavy_tail(self, sigma: float, width: int, head_dim: int | None) -> str | None:
        """Why `width` heads misjudge their own variance, if scores deviate by up to `sigma`."""
        return None


class Activation(HeadRule, Summand):
    """A function of each score alone. As a summand, E[act(score) act(score')] <k, k'>."""

    # These three give it a tangent kernel: the function and its derivative in NumPy, and the
    # summand with G + rho dG/drho in the place of G.
    value: Elementwise
    slope: Elementwise | None = None
    tangent: Summand | None = None

    def bind(self, tokens: QueriesAndKeys, law: WeightLaw, name: str, dtype: FloatType) -> Batch:
        """The exact kernel's batch. Override this where the sum over pairs has a shortcut."""
        return bind_pairs(tokens, [Output(self, law)], self.advice, name, dtype)

    def bind_tangent(
        self, tokens: QueriesAndKeys, law: WeightLaw, name: str, dtype: FloatType
    ) -> Batch:
        if self.tangent is None:
            raise ValueError(f"The activation {type(self).__name__} has no tangent kernel.")
        return bind_pairs(tokens, [Output(self.tangent, law)], self.advice, name, dtype)

    def attention(self, scores: FloatArray) -> FloatArray:
        return np.asarray(self.value(scores) / scores.shape[-1])

    @property
    def has_gradient(self) -> bool:
        return self.slope is not None

    def gradient(self, scores: FloatArray, values: FloatArray) -> FloatArray:
        assert self.slope is not None
        return np.asarray(self.slope(scores) * (values / scores.shape[-1]))
