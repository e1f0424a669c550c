"""What the kernels of one attention layer share: their parameters, traits and batches."""

from dataclasses import KW_ONLY
from typing import ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import check_flag, check_real
from rfkernels._base.lookup import is_one_hot
from rfkernels._base.messages import compose, option
from rfkernels._base.samples import Samples, densified, tokens_of
from rfkernels._gram.batch import Batch
from rfkernels._kernels.attention.activation import Activation, HeadRule
from rfkernels._kernels.attention.geometry import QUERY_MODES, QueriesAndKeys, split_tokens
from rfkernels._kernels.attention.heads import sample_heads
from rfkernels._kernels.attention.offsets import NARROWEST_SHARED, PairTerm
from rfkernels._kernels.attention.pair_table import count_pairs
from rfkernels._kernels.attention.repeats import in_cheapest_form
from rfkernels._kernels.attention.terms import Output, WeightLaw, checked_bias
from rfkernels._kernels.base import Request, Traits
from rfkernels._kernels.combined import Combinable
from rfkernels._kernels.parameters import one_of, parameter, positive
from rfkernels.exceptions import ParameterError, UnsupportedError


class AttentionBase(Combinable):
    """The kernel of a head with features ``mean(activation(q @ W @ k) * k)``."""

    _activation: ClassVar[Activation]
    bias = cast(ArrayLike, 0.0)  # Unless a subclass declares it.

    _: KW_ONLY
    weight_variance: float = parameter(default=0.25, check=positive)
    offset: float = parameter(default=1.0, check=check_real)
    query: str = parameter(default="first", check=one_of(*QUERY_MODES))
    causal: bool = parameter(default=False, check=check_flag)

    @property
    def traits(self) -> Traits:
        query = str(self.query)  # It may be anything, until it is checked.
        return Traits(
            per_token=query == "all",
            cross=query == "first",
            query=query,
            causal=isinstance(self.causal, bool | np.bool_) and bool(self.causal),
            mean_over_keys=True,
            tangent=True,
            finite_options=("width", "seed", "head_dim"),
        )

    def prepare(self, samples: Samples, request: Request) -> Batch:
        kernel = self._checked()
        rule = kernel._rule(request)
        if request.draw is not None:
            tokens, law = kernel._inputs(densified(samples), request.name)
            return sample_heads(tokens, law, rule, request.draw, request)
        activation = cast(Activation, rule)
        tokens, law = kernel._inputs(in_cheapest_form(samples, kernel.query == "all"), request.name)
        counted = count_pairs(activation, tokens, law, request)
        return counted or activation.prepare(tokens, law, request)

    def shared_term(self, d: int, request: Request) -> PairTerm | None:
        if d < NARROWEST_SHARED or not self.traits.mean_over_keys or self.traits.per_token:
            return None
        kernel = self._checked()
        activation = cast(Activation, kernel._rule(request))
        if activation.tangent >= len(activation.loops):
            return None
        output = Output(activation, kernel._law(d))
        return PairTerm(kernel.query, kernel.offset, output, activation.advice)

    def _checked(self) -> Self:
        kernel = super()._checked()
        if kernel.causal and kernel.query != "all":
            template = (
                "{} needs {}, got {}. With {} the one query sees only earlier tokens as it is."
            )
            modes = (option("query", each) for each in ("all", kernel.query, "last"))
            message = compose(template, option("causal", True), *modes)
            raise ParameterError(message, argument="causal")
        return kernel

    def _for_separate_queries(self) -> Self:
        kernel = self._checked()
        kernel.query, kernel.causal = "first", False
        return kernel

    def _rule(self, request: Request) -> HeadRule:
        return self._activation.as_requested(request)

    def _law(self, d: int) -> WeightLaw:
        return WeightLaw(self.weight_variance, checked_bias(self.bias, d))

    def _inputs(self, samples: Samples, name: str) -> tuple[QueriesAndKeys, WeightLaw]:
        if np.ndim(self.bias) and is_one_hot(tokens_of(samples)):
            raise UnsupportedError(
                "A matrix as bias needs coordinates, and one-hot Tokens do not say how many they "
                "have. Give Tokens embeddings, such as np.eye(k) for k ids, or "
                "dict(zip(symbols, np.eye(k))) for text.",
                argument="bias",
            )
        law = self._law(tokens_of(samples).shape[1])
        return split_tokens(samples, self.query, self.causal, self.offset, name), law
