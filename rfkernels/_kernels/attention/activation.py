"""An activation: the one object in which attention kernels differ."""

from rfkernels._base.checks import FloatType
from rfkernels._gram.batch import RESCALE, Advice, Batch
from rfkernels._kernels.attention.head_loop import HeadLoop
from rfkernels._kernels.attention.pair_batches import bind_pairs
from rfkernels._kernels.attention.terms import Output, Summand
from rfkernels._kernels.attention.tokens import QueriesAndKeys
from rfkernels._kernels.attention.weights import WeightLaw


class Activation(Summand):
    """As a summand, E[act(score) act(score')] <k, k'>. For sampled heads, `function` itself.

    Loops belong to the class and not to an instance, so that a pickle carries only their name,
    and a worker finds them in its own cache.
    """

    function: HeadLoop
    advice = Advice(
        "scale the tokens down, or lower weight_variance",
        nearly_diagonal=f"Raise offset, or {RESCALE}.",
        nearly_constant=f"Bring offset nearer to 0, or {RESCALE}.",
    )

    def bind(self, tokens: QueriesAndKeys, law: WeightLaw, name: str, dtype: FloatType) -> Batch:
        """The exact kernel's batch. Override this where the sum over pairs has a shortcut."""
        return bind_pairs(tokens, [Output(self, law)], self.advice, name, dtype)

    def heavy_tail(self, sigma: float, width: int, head_dim: int | None) -> str | None:
        """Why `width` heads misjudge their own variance, if scores deviate by up to `sigma`."""
        return None
