"""What the attention kernels share: their parameters, and their two kinds of batch."""

from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatType, check_choice, check_real
from rfkernels._base.sequences import Sequences
from rfkernels._gram.batch import Batch
from rfkernels._kernels.attention.activation import Activation
from rfkernels._kernels.attention.heads import SampledHeads
from rfkernels._kernels.attention.tokens import QUERY_MODES, QueriesAndKeys, split_tokens
from rfkernels._kernels.attention.weights import WeightLaw, checked_bias
from rfkernels._kernels.sampling.finite import FiniteKernel, Samplable
from rfkernels._kernels.sampling.layer import Draw, Layer


class AttentionBase(Samplable):
    """The kernel of a head with features ``mean(activation(q @ W @ k) * k)``."""

    _activation: Activation

    def __init__(
        self,
        bias: ArrayLike = 0.0,
        *,
        weight_variance: float = 0.25,
        offset: float = 1.0,
        query: str = "first",
    ) -> None:
        self.bias = bias
        self.weight_variance = weight_variance
        self.offset = offset
        self.query = query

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

    def _bind(self, sequences: Sequences, name: str, dtype: FloatType) -> Batch:
        return self._activation.bind(*self._inputs(sequences, name), name, dtype)

    def _sample(self, sequences: Sequences, name: str, dtype: FloatType, draw: Draw) -> Layer:
        return SampledHeads.of(*self._inputs(sequences, name), self._activation, draw, dtype)

    def _inputs(self, sequences: Sequences, name: str) -> tuple[QueriesAndKeys, WeightLaw]:
        variance = check_real(self.weight_variance, "weight_variance", minimum=0, exclusive=True)
        offset = check_real(self.offset, "offset")
        query = check_choice(self.query, "query", QUERY_MODES)
        bias = checked_bias(getattr(self, "bias", 0.0), sequences.tokens.shape[1])
        return split_tokens(sequences, query, offset, name), WeightLaw(variance, bias)
