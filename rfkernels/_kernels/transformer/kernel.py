"""The public kernel of a whole transformer."""

from dataclasses import KW_ONLY
from operator import attrgetter

import numpy as np

from rfkernels._base.checks import check_flag, check_real
from rfkernels._base.samples import Samples
from rfkernels._gram.batch import Batch
from rfkernels._kernels.base import Request, Traits
from rfkernels._kernels.combined import Combinable
from rfkernels._kernels.parameters import non_negative, one_of, parameter, positive_integer
from rfkernels._kernels.sampling.seeds import Draw
from rfkernels._kernels.transformer.architecture import Architecture
from rfkernels._kernels.transformer.recursion import TransformerBatch
from rfkernels._kernels.transformer.sampled import sample_network


class TransformerKernel(Combinable):
    """The exact kernel of a whole transformer of infinite width, at initialisation (its NNGP).

    Tokens are embedded by a random matrix, and each block then does::

        z = z + attention_gain * attention(norm(z))
        z = z + mlp_gain * sqrt(2) * mlp(norm(z))

    The output is a linear function of ``pool(norm(z))``, where norm divides by the root mean
    square. So each token's output has variance 1. There is no positional encoding: add one to the
    tokens. A pair of sequences costs time and memory as the product of their lengths.

    Parameters
    ----------
    depth : int
        The number of blocks.
    attention : {"relu", "exp", "identity", "softmax"}
        The first three weigh a key by that function of ``score_scale * <Q z, K z'> / sqrt(r)``,
        over the number of keys. Softmax takes ``score_scale * <Q z, Q z'> / r``: with one matrix
        for queries and keys, its weights are not random in the limit.
    score_scale, attention_gain, mlp_gain : float
        At least 0.
    offset : float
        The constant appended to every token. With 0, no token may be zero.
    causal : bool
        Each token attends only to itself and to those before it.
    pooling : {"mean", "first", "last"}
        The tokens that the output reads. With a `PerToken`, every token has its own output.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
    >>> kernel = rk.TransformerKernel(3, causal=True, pooling="last")
    >>> kernel.diag(X).round(10).tolist()
    [1.0, 1.0, 1.0, 1.0, 1.0]
    >>> kernel.ntk()(rk.PerToken(X)).shape
    (25, 25)
    >>> bare = rk.TransformerKernel(attention_gain=0, mlp_gain=0, pooling="first")
    >>> bare.ntk()(X[:1]).round(10).tolist()  # The embedding and the readout bring 1 each.
    [[2.0]]
    """

    depth: int = parameter(default=1, check=positive_integer, largest_saved=2**12)
    _: KW_ONLY
    attention: str = parameter(default="relu", check=one_of("relu", "exp", "identity", "softmax"))
    score_scale: float = parameter(default=1.0, check=non_negative)
    attention_gain: float = parameter(default=1.0, check=non_negative)
    mlp_gain: float = parameter(default=1.0, check=non_negative)
    offset: float = parameter(default=1.0, check=check_real)
    causal: bool = parameter(default=False, check=check_flag)
    pooling: str = parameter(default="mean", check=one_of("mean", "first", "last"))

    @property
    def traits(self) -> Traits:
        return Traits(
            per_token=True,
            causal=isinstance(self.causal, bool | np.bool_)
            and bool(self.causal),  # It may be anything, until it is checked.
            tangent=True,
            finite_options=Draw._fields,
            deep=True,
        )

    def prepare(self, samples: Samples, request: Request) -> Batch:
        architecture = Architecture(*attrgetter(*Architecture._fields)(self._checked()))
        if request.draw is not None:
            return sample_network(architecture, samples, request.draw, request)
        return TransformerBatch.of(architecture, samples, request)
