"""The PyTorch module of a kernel: its learned parameters, and formulas of other kernels."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rfkernels._base.checks import check_real, must_be, real_array
from rfkernels._kernels import base, operations
from rfkernels._kernels.activations.biased import BiasedAttentionKernel
from rfkernels._kernels.activations.exp import ExpAttentionKernel
from rfkernels._kernels.activations.relu import AttentionKernel
from rfkernels._kernels.activations.smooth import SmoothAttentionKernel
from rfkernels._kernels.combined import Wrapper, is_made_by, leaves_of
from rfkernels._kernels.mlp import MLPKernel
from rfkernels._kernels.network.attention import check_numbers
from rfkernels._kernels.network.kernel import NetworkKernel, TransformerKernel
from rfkernels._kernels.network.module_kernel import ModuleKernel
from rfkernels._kernels.parameters import brief, fold, non_negative, positive, walk
from rfkernels._kernels.sets import SetKernel
from rfkernels._kernels.torch import one_layer
from rfkernels._kernels.torch.inputs import Padded, read_padded
from rfkernels._kernels.torch.networks import Recursion
from rfkernels._kernels.torch.tiles import Gram, TorchFormula, require_finite
from rfkernels.exceptions import InputError, ParameterError, UnsupportedError

_FORMULAS: dict[type, Callable[[Any, bool], TorchFormula]] = {
    AttentionKernel: lambda kernel, tangent: (
        one_layer.ReLUPowers if kernel.query == "all" else one_layer.ReLUPairs
    )(kernel, tangent),
    BiasedAttentionKernel: one_layer.BiasedPairs,
    ExpAttentionKernel: one_layer.ExpPairs,
    SmoothAttentionKernel: one_layer.SmoothPairs,
    MLPKernel: one_layer.FlatReLU,
    SetKernel: one_layer.SetMeans,
    NetworkKernel: Recursion,
    TransformerKernel: Recursion,
    ModuleKernel: Recursion,
}
# The checks of the parameters that can be learned, and whether they are learned as logarithms.
_IS_POSITIVE = {positive: True, non_negative: True, check_numbers: True}
_IS_POSITIVE |= {check_real: False, real_array: False}


class TorchValues(NamedTuple):
    """A matrix, and the kernel of its rows and columns with themselves. They broadcast."""

    block: Tensor
    rows: Tensor
    columns: Tensor


def _normalised(a: TorchValues) -> TorchValues:
    rows, columns = (each.where(each > 0, 1.0).rsqrt() * (each > 0) for each in a[1:])
    return TorchValues(a.block * rows * columns, *((each > 0).to(each) for each in a[1:]))


def _readout(a: TorchValues, gamma: Tensor) -> TorchValues:
    distances = (a.rows - a.block) + (a.columns - a.block)
    rounding = distances.detach().clamp(max=0)  # Clamping it all would lose gradients.
    return TorchValues(torch.exp(gamma * (rounding - distances)), *map(torch.ones_like, a[1:]))


_OPERATIONS: dict[str, Callable[..., TorchValues]] = {
    operations.SUM.name: lambda a, b: TorchValues(*map(torch.add, a, b)),
    operations.PRODUCT.name: lambda a, b: TorchValues(*map(torch.mul, a, b)),
    operations.SCALED.name: lambda a, factor: TorchValues(*(factor * each for each in a)),
    operations.NORMALIZED.name: _normalised,
    operations.READOUT.name: _readout,
}


class Kernel(torch.nn.Module):
    """A kernel as a PyTorch module, whose matrices are differentiable once.

    On the CPU its values come from the compiled loops. On other devices it runs in tiles of
    PyTorch's operations. The backward pass keeps only the tokens.

    Parameters
    ----------
    kernel : kernel
        An exact kernel, its `ntk`, or sums, products, `normalized` and `readout` of those. It is
        copied. Finite widths, softmax of one layer and activations of your own are refused.
    learn : list of str
        Names from ``kernel.get_params()``, such as "bias" or "layers__0__gain". They become the
        module's parameters, in float64 unless you convert it. One that cannot be negative is held
        as its logarithm, and must start above 0.

    Examples
    --------
    >>> import torch
    >>> import rfkernels as rk
    >>> X = torch.tensor(rk.datasets.sphere_sequences(5, n_keys=4, d=3), requires_grad=True)
    >>> module = rk.torch.Kernel(rk.BiasedAttentionKernel(0.5), learn=["bias"])
    >>> module(X).sum().backward()
    >>> X.grad.shape, module.learned["bias"].grad.shape
    (torch.Size([5, 5, 3]), torch.Size([]))
    >>> module.to_kernel()
    BiasedAttentionKernel(bias=0.5)
    """

    _like: Tensor

    def __init__(self, kernel: base.Kernel, learn: Iterable[str] = ()) -> None:
        super().__init__()
        self._kernel = copy.deepcopy(base.check_kernel(kernel))
        for leaf in leaves_of(self._kernel):
            _plain(leaf)
        self.learned, self._is_positive = torch.nn.ParameterDict(), dict[str, bool]()
        for name in [learn] if isinstance(learn, str) else learn or ():
            value, self._is_positive[name] = _learnable(self._kernel, name)
            start = value.log() if self._is_positive[name] else value
            self.learned[name] = torch.nn.Parameter(start)
        # It follows the module's type and device, for Tokens whose tables are no tensors.
        self.register_buffer("_like", torch.empty(0, dtype=torch.float64), persistent=False)

    def forward(self, X: Any, Y: Any = None, *, mask: Any = None, mask_y: Any = None) -> Tensor:
        """Compute the Gram matrix.

        Parameters
        ----------
        X : tensor of shape (n, tokens, d), or Tokens
            In float32 or float64. The embeddings and positions of `Tokens` may be tensors.
        Y : as X, optional
            Of m sequences. Without it, the result is exactly symmetric and takes half the time.
        mask, mask_y : tensors of shape (n, tokens) and (m, tokens), optional
            True (or 1) at real tokens. The padding may hold anything, and gets a gradient of 0.

        Returns
        -------
        tensor of shape (n, m)
            Of the type of X, on its device.
        """
        if Y is None and mask_y is not None:
            raise InputError("mask_y is given, but Y is not.", argument="mask_y")
        is_alone = Y is None or (Y is X and mask_y is mask)
        return self._entries({"X": (X, mask)} | ({} if is_alone else {"Y": (Y, mask_y)}), False)

    def diag(self, X: Any, *, mask: Any = None) -> Tensor:
        """Compute the diagonal of ``module(X, mask=mask)``, of shape (n,)."""
        return self._entries({"X": (X, mask)}, True)

    def to_kernel(self) -> base.Kernel:
        """Return a plain kernel with the learned values, for the solvers and for `save`."""
        arrays = {k: np.array(value.tolist()) for k, value in self._values().items()}
        values = {name: each if each.ndim else float(each) for name, each in arrays.items()}
        return copy.deepcopy(self._kernel).set_params(**values)

    def extra_repr(self) -> str:
        """Show the kernel as it is now."""
        return brief(self.to_kernel())

    def _values(self) -> dict[str, Tensor]:
        values = dict(self.learned.items())
        for name in filter(self._is_positive.get, values):
            values[name] = values[name].clamp(-80, 80).exp()  # In float32 too, neither 0 nor inf.
        return values

    def _entries(self, batches: dict[str, tuple[Any, Any]], is_diagonal: bool) -> Tensor:
        both = read_padded(batches, self._like, flat := self._kernel.traits.flat)
        sides, like = dict(zip(batches, both, strict=True)), both[0].tokens
        if flat and both[0].mask.shape[1] != both[-1].mask.shape[1]:
            raise InputError("MLPKernel needs sequences of one length, but X and Y differ.")
        values = {name: value.to(like) for name, value in self._values().items()}
        for name in values:
            if not values[name].isfinite().all():
                raise ParameterError(f"The learned {name} is not finite.", argument=name)
        kernel = copy.deepcopy(self._kernel).set_params(**values)
        is_matrix = any(np.ndim(value) == 2 for value in self._kernel.get_params().values())
        if is_matrix and both[0].ids:
            raise UnsupportedError("A matrix as bias needs coordinates: give Tokens embeddings.")
        needs_diagonals = any(
            is_made_by(node, operations.NORMALIZED) or is_made_by(node, operations.READOUT)
            for node in walk(kernel)
        )
        originals = iter(leaves_of(self._kernel))

        def entries_of(node: Any, parts: dict[str, TorchValues]) -> TorchValues:
            if parts:
                settings = {k: v for k, v in node.get_params(deep=False).items() if k not in parts}
                return _OPERATIONS[node.operation.name](*parts.values(), **settings)
            gram = _gram_of(next(originals), node)
            block = gram(sides, is_diagonal)
            if is_diagonal or not needs_diagonals:
                return TorchValues(block, *[block if is_diagonal else block.new_ones(())] * 2)
            if len(sides) == 1:
                return TorchValues(block, block.diagonal()[:, None], block.diagonal())
            rows, columns = (gram({name: side}, True) for name, side in sides.items())
            return TorchValues(block, rows[:, None], columns)

        block = fold(kernel, entries_of, _has_operation).block
        is_symmetric = needs_diagonals and len(sides) == 1 and not is_diagonal
        return require_finite((block + block.T) / 2 if is_symmetric else block)


def _has_operation(kernel: base.Kernel) -> bool:
    return isinstance(kernel, Wrapper) and kernel.operation.name in _OPERATIONS


def _plain(leaf: Any) -> Any:
    """A checked copy of the kernel that this is, or is the tangent kernel of."""
    inner = leaf.kernel if is_made_by(leaf, operations.TANGENT) else leaf
    if type(inner) not in _FORMULAS or not isinstance(getattr(inner, "activation", ""), str):
        raise UnsupportedError(
            f"{brief(leaf)} has no PyTorch form. The exact kernels with built-in activations have "
            "one, as do their ntk(), sums, products, normalized() and readout().",
            argument="kernel",
        )
    return inner._checked()


def _gram_of(leaf: Any, live: Any) -> Callable[[dict[str, Padded], bool], Tensor]:
    """The function that gives a leaf's entries. `live` is the leaf with its learned tensors."""
    kernel, tangent = _plain(leaf), is_made_by(leaf, operations.TANGENT)
    values = (live.kernel if tangent else live).get_params()
    values = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def entries(sides: dict[str, Padded], is_diagonal: bool) -> Tensor:
        plain, tokens = kernel, [side.tokens for side in sides.values()]
        if isinstance(kernel, ModuleKernel):
            for name, side in sides.items():
                kernel._as_read(side.ids or side.on_host(), name)
            plain = kernel._as_network()
            tokens = [x - x.mean(2, keepdim=True) if kernel.d_model else x for x in tokens]
        masks = {name: side.mask for name, side in sides.items()}
        gram = Gram(plain, _FORMULAS[type(plain)], tangent, [*values], masks, is_diagonal)
        return gram(*tokens, *values.values())

    return entries


def _learnable(kernel: base.Kernel, name: str) -> tuple[Tensor, bool]:
    """A parameter's value, and whether it must stay positive."""
    params, checks = kernel.get_params(), dict[str, Any]()
    waiting = [("", kernel)]
    while waiting:
        prefix, holder = waiting.pop()
        checks |= {prefix + each.name: each.check for each in holder.parameters}
        waiting += [(f"{prefix}{k}__", v) for k, v in (holder._parts() | holder._layers()).items()]
    known = [key for key in params if checks[key] in _IS_POSITIVE and params[key] is not None]
    if name not in known:
        raise must_be("learn", f"a list of names among {brief(known)}", name)
    value = torch.tensor(np.array(checks[name](params[name], name), dtype=np.float64))
    if _IS_POSITIVE[checks[name]] and not (value > 0).all():
        raise must_be(name, "above 0 if it is learned", params[name])
    return value, _IS_POSITIVE[checks[name]]
