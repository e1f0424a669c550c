"""The kernels. Other layers reach them through the functions of `base`."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

# The kernels that a model file or the command line may name. No other is ever built for them.
#
# They are given as text, so that ``rfkernels --help`` loads none of them.

if TYPE_CHECKING:
    from rfkernels._kernels.base import Kernel

# By their name on the command line. A model file holds the name of the class, which is thus final.
NAMED = {
    "attention": "activations.relu:AttentionKernel",
    "biased": "activations.biased:BiasedAttentionKernel",
    "exp": "activations.exp:ExpAttentionKernel",
    "smooth": "activations.smooth:SmoothAttentionKernel",
    "softmax": "activations.softmax:SoftmaxAttentionKernel",
    "set": "sets:SetKernel",
    "mlp": "mlp:MLPKernel",
    "transformer": "transformer.kernel:TransformerKernel",
}
_DERIVED = [
    "sampling.finite:FiniteKernel",
    "tangent:TangentKernel",
    "activations.softmax:SampledTangent",
    "transformer.kernel:TransformerTangent",
    "transformer.kernel:FiniteTransformer",
    *(f"combined:{kind}Kernel" for kind in ("Sum", "Product", "Scaled", "Normalized", "Readout")),
]


def class_named(name: str) -> type[Kernel] | None:
    homes = (home for home in (*NAMED.values(), *_DERIVED) if home.partition(":")[2] == name)
    return next(map(resolve, homes), None)


def resolve(home: str) -> type[Kernel]:
    kind: type[Kernel] = pkgutil.resolve_name(f"{__package__}.{home}")
    return kind
