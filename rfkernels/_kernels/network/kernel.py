"""The public kernels of networks: any list of layers, and a transformer as a preset."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np

from rfkernels._base.checks import FloatArray, check_count, check_flag, check_real, must_be
from rfkernels._base.messages import compose, restated
from rfkernels._base.samples import Samples
from rfkernels._gram.batch import RESCALE, Advice, Batch
from rfkernels._kernels.base import Request, Traits, grams_by_layer
from rfkernels._kernels.combined import Combinable
from rfkernels._kernels.network.architecture import Architecture
from rfkernels._kernels.network.attention import SCORES, Attention
from rfkernels._kernels.network.layer import NetworkLayer, Norm
from rfkernels._kernels.network.mlp import MLP
from rfkernels._kernels.network.recursion import NetworkBatch
from rfkernels._kernels.network.sampled import sample_network
from rfkernels._kernels.parameters import (
    NO_DEFAULT,
    non_negative,
    one_of,
    parameter,
    positive,
    positive_integer,
)
from rfkernels._kernels.sampling.seeds import Draw
from rfkernels.exceptions import ParameterError

_MOST_POSITIONS = 2**15
_POOLINGS = one_of("mean", "first", "last")
_TRAITS = Traits(per_token=True, tangent=True, finite_options=Draw._fields, deep=True)


def _remedies(scale: str) -> Advice:
    """`scale` is the kernel's word for that of its scores."""
    return Advice(
        overflow=f"lower {scale}, the gains or depth",
        nearly_diagonal=compose("Raise offset or lower {}, or {}.", scale, RESCALE),
        nearly_constant=compose(
            "Lower depth or the gains, bring offset nearer to 0, or {}.", RESCALE
        ),
        uneven=f"Drop them, or lower {scale} or depth.",
    )


def _check_positions(value: object, name: str) -> int | None:
    if ((count := check_count(value, name)) or 0) > _MOST_POSITIONS:
        raise must_be(name, f"at most {_MOST_POSITIONS:,}, since each is a coordinate", value)
    return count


def _check_layers(value: object, name: str) -> tuple[NetworkLayer, ...]:
    if not isinstance(value, list | tuple):
        raise must_be(name, "a list such as [rk.layers.Attention(), rk.layers.MLP()]", value)
    layers = []
    for place, layer in enumerate(value):
        if not isinstance(layer, NetworkLayer):
            raise must_be(f"{name}[{place}]", "a layer such as rk.layers.Norm()", layer)
        try:
            layers.append(layer._checked())
        except ValueError as error:
            message = compose("In {}[{}], {}", name, place, error)
            raise restated(error, message, ParameterError) from None
    return tuple(layers)


class _Layered(Combinable):
    """The kernel of the network that a subclass describes."""

    @abstractmethod
    def _architecture(self) -> Architecture:
        """Called on a copy whose parameters are checked."""

    def prepare(self, samples: Samples, request: Request) -> Batch:
        architecture = self._checked()._architecture()
        if request.draw is not None:
            return sample_network(architecture, samples, request.draw, request)
        return NetworkBatch.of(architecture, samples, request)

    def by_layer(
        self,
        X: object,
        Y: object = None,
        *,
        n_jobs: int | None = None,
        progress: bool | str = "auto",
    ) -> FloatArray:
        """Compute the kernel of the network's input, and after every layer, in one pass.

        Parameters
        ----------
        X, Y, n_jobs, progress
            As for calling the kernel. With a `PerToken`, the entries are those of single tokens.

        Returns
        -------
        ndarray of shape (layers + 1, n, m)
            Matrix i is the kernel of the first i layers. A transformer has two layers for each
            block, and a last that normalises.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> kernel = rk.TransformerKernel(depth=3)
        >>> kernel.by_layer(X).shape, kernel.ntk().by_layer(X, X[:2]).shape
        ((8, 5, 5), (8, 5, 2))
        """
        return grams_by_layer(self, X, Y, n_jobs, progress)


class NetworkKernel(_Layered):
    """The kernel of an infinitely wide network of these layers, at initialisation (its NNGP).

    A token x enters as ``scale * E @ [x, offset]``, with E standard normal. The output is a random
    linear function of the pooled last layer. `ntk` is for training every matrix.

    Parameters
    ----------
    layers : list of rfkernels.layers.Attention, MLP and Norm
        Every place in the list has weights of its own, even if a layer is repeated. To change one,
        use ``set_params(layers__0__scale=...)``.
    scale : float
        The standard deviation of the embedding's weights.
    offset : float
        The constant appended to every token.
    pooling : {"mean", "first", "last"}
        The tokens that the output reads. With a `PerToken`, every token has its own output.
    positions : int, optional
        The number of learned position embeddings, and so the longest sequence. Each token gets its
        one-hot position appended.

    Examples
    --------
    >>> import rfkernels as rk
    >>> from rfkernels.layers import MLP, Attention, Norm
    >>> block = [Attention(scale=0.3, causal=True), MLP("gelu")]
    >>> kernel = rk.NetworkKernel(block * 2 + [Norm()], pooling="last", positions=64)
    >>> kernel.diag(rk.Tokens([[5, 1, 5], [2, 7]])).tolist()
    [1.0, 1.0]
    """

    layers: Sequence[NetworkLayer] = parameter(default=NO_DEFAULT, check=_check_layers)
    _: KW_ONLY
    scale: float = parameter(default=1.0, check=positive)
    offset: float = parameter(default=0.0, check=check_real)
    pooling: str = parameter(default="mean", check=_POOLINGS)
    positions: int | None = parameter(default=None, check=_check_positions)

    @property
    def traits(self) -> Traits:
        layers = _check_layers(self.layers, "layers")
        return _TRAITS._replace(causal=all(layer._is_causal for layer in layers))

    def _architecture(self) -> Architecture:
        inputs = self.scale, self.offset, self.positions
        return Architecture(tuple(self.layers), *inputs, self.pooling, _remedies("the scales"))


class TransformerKernel(_Layered):
    """The kernel of a whole transformer of infinite width: a preset of `NetworkKernel`.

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
    attention : {"relu", "exp", "identity", "softmax", "standard"}
        The `scores` of ``layers.Attention``. "standard" is the softmax that people train, and
        "softmax" one whose keys are tied to its queries.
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
    attention: str = parameter(default="relu", check=one_of(*SCORES))
    score_scale: float = parameter(default=1.0, check=non_negative)
    attention_gain: float = parameter(default=1.0, check=non_negative)
    mlp_gain: float = parameter(default=1.0, check=non_negative)
    offset: float = parameter(default=1.0, check=check_real)
    causal: bool = parameter(default=False, check=check_flag)
    pooling: str = parameter(default="mean", check=_POOLINGS)

    @property
    def traits(self) -> Traits:
        is_flag = isinstance(self.causal, bool | np.bool_)  # It may be anything, until checked.
        return _TRAITS._replace(causal=is_flag and bool(self.causal))

    def _architecture(self) -> Architecture:
        settings = {"scale": self.score_scale, "gain": self.attention_gain, "causal": self.causal}
        block = Attention(self.attention, **settings), MLP(gain=self.mlp_gain * math.sqrt(2))  # type: ignore[arg-type]
        inputs = 1.0, self.offset, None
        layers = (*block * self.depth, Norm())
        return Architecture(layers, *inputs, self.pooling, _remedies("score_scale"))
