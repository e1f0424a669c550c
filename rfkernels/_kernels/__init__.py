"""The kernels, and the table of those that a model file or the command line may name.

No other is ever built for them. The table is text, so that ``rfkernels --help`` loads none.
"""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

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
    "transformer": "network.kernel:TransformerKernel",
}
# A model file may hold these too.
_UNNAMED = (
    "network.kernel:NetworkKernel",
    "network.module_kernel:ModuleKernel",
    "network.attention:Attention",
    "network.mlp:MLP",
    "network.layer:Norm",
)


def class_named(name: str) -> type[Kernel] | None:
    homes = (home for home in (*NAMED.values(), *_UNNAMED) if home.partition(":")[2] == name)
    return next(map(resolve, homes), None)


def resolve(home: str) -> type[Kernel]:
    kind: type[Kernel] = pkgutil.resolve_name(f"{__package__}.{home}")
    return kind
