"""The layers of a `NetworkKernel`."""

from rfkernels._kernels.network.attention import Attention
from rfkernels._kernels.network.layer import Norm
from rfkernels._kernels.network.mlp import MLP

__all__ = ["MLP", "Attention", "Norm"]
