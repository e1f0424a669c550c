"""The public faces of the transformer: its exact kernels, and those of a sampled network."""

from __future__ import annotations

import math
from typing import NoReturn

from rfkernels._base.checks import FloatArray, FloatType, check_count, check_integer
from rfkernels._base.samples import Samples
from rfkernels._gram.batch import Batch
from rfkernels._kernels.base import Kernel, bind
from rfkernels._kernels.combined import Combinable
from rfkernels._kernels.sampling.finite import SampledWhole
from rfkernels._kernels.sampling.seeds import check_seed
from rfkernels._kernels.transformer.architecture import Architecture
from rfkernels._kernels.transformer.network import Blueprint, network_for
from rfkernels._kernels.transformer.recursion import TransformerBatch
from rfkernels._kernels.transformer.sampled import bind_network, require_squarable
from rfkernels._runtime.threads import thread_count


class _ExactTransformer(SampledWhole):
    """Either exact kernel."""

    def finite(
        self, width: int, *, seed: int = 0, heads: int | None = None, head_dim: int | None = None
    ) -> FiniteTransformer:
        """Sample a real network, of which this kernel is the limit.

        Its errors are of order ``1 / sqrt(heads)``, with a bias of order
        ``1 / heads + 1 / head_dim``.

        Parameters
        ----------
        width : int
            The size of the residual stream. The MLPs are four times as wide.
        seed : int
            Names the same weights for good, in a network of the same sizes.
        heads, head_dim : int, optional
            Both are ``ceil(sqrt(width))`` by default.

        Returns
        -------
        kernel
            A kernel like any other, which also has ``features(X)``.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> rk.TransformerKernel(2).finite(64).features(X).shape
        (5, 64)
        """
        return FiniteTransformer(self, width, seed=seed, heads=heads, head_dim=head_dim)

    def _has_token_outputs(self) -> bool:
        return True


class TransformerKernel(_ExactTransformer):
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
    """

    def __init__(
        self,
        depth: int = 1,
        *,
        attention: str = "relu",
        score_scale: float = 1.0,
        attention_gain: float = 1.0,
        mlp_gain: float = 1.0,
        offset: float = 1.0,
        causal: bool = False,
        pooling: str = "mean",
    ) -> None:
        self.depth = depth
        self.attention = attention
        self.score_scale = score_scale
        self.attention_gain = attention_gain
        self.mlp_gain = mlp_gain
        self.offset = offset
        self.causal = causal
        self.pooling = pooling

    def ntk(self) -> TransformerTangent:
        """Return the neural tangent kernel, for which every matrix is trained.

        Returns
        -------
        kernel
            A kernel like any other. Its ``finite`` takes the gradients of a sampled network.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(1, n_keys=4, d=3)
        >>> bare = rk.TransformerKernel(attention_gain=0, mlp_gain=0, pooling="first")
        >>> bare.ntk()(X).round(10).tolist()  # The embedding and the readout bring 1 each.
        [[2.0]]
        """
        return TransformerTangent(self)

    def _bind(self, samples: Samples, name: str, dtype: FloatType) -> Batch:
        return TransformerBatch.of(Architecture.of(self), samples, name, dtype, tangent=False)


class TransformerTangent(_ExactTransformer):
    """The neural tangent kernel of a `TransformerKernel`. Build one with ``kernel.ntk()``.

    Parameters
    ----------
    kernel : TransformerKernel
        It is held and not copied, so the two share their parameters.

    Examples
    --------
    >>> import rfkernels as rk
    >>> rk.TransformerKernel().ntk().set_params(kernel__depth=4)
    TransformerKernel(depth=4).ntk()
    """

    def __init__(self, kernel: TransformerKernel) -> None:
        self.kernel = kernel

    def __repr__(self) -> str:
        return f"{self.kernel!r}.ntk()"

    def _bind(self, samples: Samples, name: str, dtype: FloatType) -> Batch:
        return TransformerBatch.of(_architecture(self.kernel), samples, name, dtype, tangent=True)


class FiniteTransformer(Combinable):
    """The kernel of one sampled transformer. Build one with ``kernel.finite(width)``.

    Parameters
    ----------
    kernel : kernel
        A `TransformerKernel`, or its ``ntk()``.
    width, seed, heads, head_dim : int
        As for ``kernel.finite``.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
    >>> rk.TransformerKernel().ntk().finite(32, heads=8)(X).shape
    (5, 5)
    """

    def __init__(
        self,
        kernel: Kernel,
        width: int,
        *,
        seed: int = 0,
        heads: int | None = None,
        head_dim: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.width = width
        self.seed = seed
        self.heads = heads
        self.head_dim = head_dim

    def features(self, X: object) -> FloatArray:
        """Compute the features F, for which ``F @ F.T`` is this kernel's Gram matrix.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, Sequences or PerToken

        Returns
        -------
        ndarray of shape (n, width), or (n, number of weights) for the tangent kernel
            What the readout sees, over the square root of the width; or the output's gradient.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> rk.TransformerKernel().finite(16).features(rk.PerToken(X)).shape
        (25, 16)
        """
        features = bind(self, X).features
        assert features is not None
        return features.rows(slice(None), thread_count(None))

    def ntk(self) -> FiniteTransformer:
        """Return the tangent kernel of this very network, as ``kernel.ntk().finite`` does.

        Returns
        -------
        kernel

        Examples
        --------
        >>> import rfkernels as rk
        >>> rk.TransformerKernel().finite(100).ntk().kernel
        TransformerKernel().ntk()
        """
        if not isinstance(self.kernel, TransformerKernel):
            raise ValueError(f"{self.kernel!r} has no tangent kernel.")
        return self.kernel.ntk().finite(
            self.width, seed=self.seed, heads=self.heads, head_dim=self.head_dim
        )

    def standard_error(self, X: object, Y: object = None) -> NoReturn:
        """Refuse, since the heads of a deep network depend on each other.

        Raises
        ------
        ValueError
            Always. Compare several seeds instead, as `convergence` does.
        """
        raise ValueError(
            "The heads of a transformer depend on each other, so their spread gives no standard "
            "error. Compare several seeds, as rk.convergence does."
        )

    def _has_token_outputs(self) -> bool:
        return True

    def _bind(self, samples: Samples, name: str, dtype: FloatType) -> Batch:
        plain = self.kernel.kernel if isinstance(self.kernel, TransformerTangent) else self.kernel
        architecture, width = _architecture(plain), check_integer(self.width, "width", minimum=1)
        root = math.isqrt(width - 1) + 1
        heads, head_dim = check_count(self.heads, "heads"), check_count(self.head_dim, "head_dim")
        inputs = architecture.read(samples, name)
        require_squarable(inputs, name)
        sizes = inputs.tokens.shape[1], width, heads or root, head_dim or root
        network = network_for(Blueprint(architecture, *sizes, check_seed(self.seed)))
        advice = architecture.advice(samples)
        return bind_network(network, inputs, dtype, advice, tangent=plain is not self.kernel)


def _architecture(kernel: object) -> Architecture:
    # A subclass may be another kernel, of which nothing here is the limit or the tangent.
    if type(kernel) is not TransformerKernel:
        raise ValueError(f"Only a TransformerKernel has this form, not {kernel!r}.")
    return Architecture.of(kernel)
