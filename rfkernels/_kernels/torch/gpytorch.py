"""The kernels for GPyTorch."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import gpytorch
import torch
from torch import Tensor

from rfkernels._base.checks import bad_input, check_integer, must_be
from rfkernels._kernels import base
from rfkernels._kernels.torch.module import Kernel
from rfkernels.exceptions import UnsupportedError

_PAIRS_AT_ONCE = 32


class GPyTorchKernel(gpytorch.kernels.Kernel):  # type: ignore[misc]
    """A kernel for GPyTorch's exact and variational models. Each row of x is a flattened sequence.

    Parameters
    ----------
    kernel, learn
        As for `Kernel`, which is this one's attribute ``module``. All the models of a batch share
        the learned parameters, which are in PyTorch's default type.
    shape : (tokens, d)
        Of each sequence. Every token is real, even if it is zero.
    **options
        GPyTorch's ``active_dims`` and ``batch_shape``.

    Examples
    --------
    >>> import torch
    >>> import rfkernels as rk
    >>> x = torch.tensor(rk.datasets.sphere_sequences(5, n_keys=4, d=3)).flatten(1)
    >>> kernel = rk.torch.GPyTorchKernel(rk.BiasedAttentionKernel(), (5, 3), learn=["bias"])
    >>> x = x.float()
    >>> kernel(x).to_dense().shape, kernel(x, diag=True).shape
    (torch.Size([5, 5]), torch.Size([5]))
    """

    def __init__(
        self, kernel: base.Kernel, shape: Sequence[int], learn: Iterable[str] = (), **options: Any
    ) -> None:
        super().__init__(**options)
        if not isinstance(shape, Sequence) or len(shape) != 2:
            raise must_be("shape", "a pair (tokens, d)", shape)
        self.shape = tuple(check_integer(each, "shape", minimum=1) for each in shape)
        self.module = Kernel(kernel, learn).to(torch.get_default_dtype())

    @property
    def dtype(self) -> torch.dtype:
        """The type of its parameters, and of the tensors that it should get."""
        return self.module._like.dtype

    @property
    def device(self) -> torch.device:
        """Their device."""
        return self.module._like.device

    def to_kernel(self) -> base.Kernel:
        """Return a plain kernel with the learned values."""
        return self.module.to_kernel()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        """Compute the matrices, or with `diag` their diagonals. GPyTorch calls this."""
        if options.get("last_dim_is_batch"):
            raise UnsupportedError("A sequence is one sample, so last_dim_is_batch has no meaning.")
        for x in (x1, x2):
            if x.shape[-1] != math.prod(self.shape):
                fault = f"has {x.shape[-1]} columns, but the shape is {self.shape}."
                raise bad_input("x", f"{fault} Pass sequences as x.flatten(-2).")
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2], self.batch_shape)  # type: ignore[no-untyped-call]
        rows, columns = (
            x.expand(*batch, -1, -1).reshape(math.prod(batch), x.shape[-2], *self.shape)
            for x in (x1, x2)
        )
        both = zip(rows, rows if x1 is x2 else columns, strict=True)
        results = torch.stack([self._entries(x, None if x1 is x2 else y, diag) for x, y in both])
        return results.reshape(*batch, *results.shape[1:])

    def _entries(self, x: Tensor, y: Tensor | None, diag: bool) -> Tensor:
        def real(tokens: Tensor) -> Tensor:
            return tokens.new_ones(tokens.shape[:2], dtype=torch.bool)

        if y is None:
            return (self.module.diag if diag else self.module)(x, mask=real(x))
        if not diag:
            return self.module.forward(x, y, mask=real(x), mask_y=real(y))
        parts = zip(x.split(_PAIRS_AT_ONCE), y.split(_PAIRS_AT_ONCE), strict=True)  # type: ignore[no-untyped-call]
        return torch.cat([self._entries(a, b, False).diagonal() for a, b in parts])
