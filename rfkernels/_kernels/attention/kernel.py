"""What the attention kernels share: their parameters, and their two kinds of batch."""

from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatType, check_choice, check_flag, check_real
from rfkernels._base.samples import Samples, sequences_of
from rfkernels._gram.batch import Batch
from rfkernels._kernels.attention.activation import Activation, HeadRule
from rfkernels._kernels.attention.heads import (
    ArrayHeads,
    CompiledHeads,
    FixedHead,
    OneQueryTangentHeads,
    SampledHeads,
    TangentHeads,
)
from rfkernels._kernels.attention.offsets import NARROWEST_SHARED, PairTerm
from rfkernels._kernels.attention.terms import Output, WeightLaw, checked_bias
from rfkernels._kernels.attention.tokens import QUERY_MODES, QueriesAndKeys, split_tokens
from rfkernels._kernels.sampling.finite import FiniteKernel
from rfkernels._kernels.sampling.layer import Draw, Layer, NoHeadsError
from rfkernels._kernels.tangent import Trainable


class AttentionBase(Trainable):
    """The kernel of a head with features ``mean(activation(q @ W @ k) * k)``."""

    _activation: Activation
    causal = False  # For a subclass whose constructor does not take it.
    _needs_variance = True  # The exact formulas divide by it.

    def __init__(
        self,
        bias: ArrayLike = 0.0,
        *,
        weight_variance: float = 0.25,
        offset: float = 1.0,
        query: str = "first",
        causal: bool = False,
    ) -> None:
        self.bias = bias
        self.weight_variance = weight_variance
        self.offset = offset
        self.query = query
        self.causal = causal

    def finite(self, width: int, *, seed: int = 0, head_dim: int | None = None) -> FiniteKernel:
        """Sample the attention layer whose limit this kernel is.

        Parameters
        ----------
        width : int
            The number of heads.
        seed : int
            Names the same heads for good; a smaller width is a prefix of a larger one.
        head_dim : int, optional
            Draw separate query and key matrices of this inner dimension, instead of one full
            matrix. The limit is this kernel only as `head_dim` grows too.

        Returns
        -------
        kernel
            A kernel like any other, which also has ``features(X)``.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> rk.AttentionKernel().finite(100).features(X).shape
        (5, 400)
        """
        return FiniteKernel(self, width, seed=seed, head_dim=head_dim)

    def _has_token_outputs(self) -> bool:
        return isinstance(self.query, str) and self.query == "all"

    def _takes_cross(self) -> bool:
        return isinstance(self.query, str) and self.query == "first"

    def _averages_keys(self) -> bool:
        return self._sampled and isinstance(self._rule(), Activation)

    def _term(self, d: int) -> PairTerm | None:
        return self._pair_term(d, tangent=False)

    def _tangent_term(self, d: int) -> PairTerm | None:
        return self._pair_term(d, tangent=True)

    def _pair_term(self, d: int, tangent: bool) -> PairTerm | None:
        if d < NARROWEST_SHARED or not self._averages_keys():  # A subclass may be any kernel.
            return None
        (query, _, offset, law), activation = self._settings(d), self._activation
        summand = activation.tangent if tangent else activation
        if query == "all" or summand is None:
            return None
        return PairTerm(query, offset, Output(summand, law), activation.advice)

    def _bind(self, samples: Samples, name: str, dtype: FloatType) -> Batch:
        return self._activation.bind(*self._inputs(samples, name), name, dtype)

    def _bind_tangent(self, samples: Samples, name: str, dtype: FloatType) -> Batch:
        return self._activation.bind_tangent(*self._inputs(samples, name), name, dtype)

    def _rule(self) -> HeadRule:
        return self._activation

    def _sample(self, samples: Samples, name: str, dtype: FloatType, draw: Draw) -> Layer:
        (tokens, law), rule = self._inputs(samples, name), self._rule()
        if draw.tangent and not rule.has_gradient:
            raise NoHeadsError(
                "The tangent kernel of sampled heads needs the activation's slope, which is not "
                "known for a function of your own. Use the exact kernel.ntk(), or a named one."
            )
        kind: type[SampledHeads]
        if law.variance == 0:
            kind = FixedHead
        elif draw.tangent:
            kind = TangentHeads if tokens.has_several_queries else OneQueryTangentHeads
        else:
            kind = ArrayHeads if rule.function is None else CompiledHeads
        return kind.of(tokens, law, rule, draw, dtype)

    def _inputs(self, samples: Samples, name: str) -> tuple[QueriesAndKeys, WeightLaw]:
        query, causal, offset, law = self._settings(sequences_of(samples).tokens.shape[1])
        return split_tokens(samples, query, causal, offset, name), law

    def _settings(self, d: int) -> tuple[str, bool, float, WeightLaw]:
        variance = check_real(
            self.weight_variance, "weight_variance", minimum=0, exclusive=self._needs_variance
        )
        offset = check_real(self.offset, "offset")
        query = check_choice(self.query, "query", QUERY_MODES)
        if (causal := check_flag(self.causal, "causal")) and query != "all":
            raise ValueError(
                f"causal=True needs query='all', got {query=}. With query='last' the one query "
                "sees only earlier tokens as it is."
            )
        bias = checked_bias(getattr(self, "bias", 0.0), d)
        return query, causal, offset, WeightLaw(variance, bias)
