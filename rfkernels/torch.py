"""The kernels as PyTorch modules, with gradients and on any device (the extra ``torch``)."""

import importlib
from typing import TYPE_CHECKING, Any

from rfkernels._base.checks import require

if TYPE_CHECKING:
    from rfkernels._kernels.torch.gpytorch import GPyTorchKernel
    from rfkernels._kernels.torch.module import Kernel

__all__ = ["GPyTorchKernel", "Kernel"]

_HOMES = {"Kernel": ("torch", "module"), "GPyTorchKernel": ("gpytorch", "gpytorch")}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    library, home = _HOMES[name]
    require(library, "torch")
    return getattr(importlib.import_module(f"rfkernels._kernels.torch.{home}"), name)


def __dir__() -> list[str]:
    return __all__
