"""A Gram matrix as one node of autograd's graph, whose backward pass goes tile by tile."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rfkernels._base.checks import FloatType
from rfkernels._base.parts import row_parts
from rfkernels._gram.batch import overflow
from rfkernels._kernels.combined import Combinable
from rfkernels._kernels.torch.inputs import Padded
from rfkernels._runtime.memory import require_memory
from rfkernels.exceptions import UnsupportedError

COMPILED_DEVICES = ("cpu",)

_NUMBERS_HELD = {"cpu": 2**23}  # By one tile. Other devices need larger ones, and have this:
_NUMBERS_ON_DEVICE = 2**27

Items = list[Tensor]  # With one first axis: a row for each sample, or the same number for each.


class Patch(NamedTuple):
    """A tile of items. In a symmetric matrix, one above the diagonal counts twice."""

    rows: slice
    columns: slice
    copies: int


class TorchFormula(ABC):
    """A kernel in PyTorch. Its checked parameters may be tensors."""

    def __init__(self, kernel: Any, tangent: bool) -> None:
        self.kernel, self.tangent = kernel, tangent

    @abstractmethod
    def prepare(self, sequences: Padded, name: str) -> Items:
        """Check the sequences, and do the work that each needs once."""

    @abstractmethod
    def block(self, x: Items, y: Items) -> Tensor:
        """What each pair of items adds to its samples' entry."""

    @abstractmethod
    def numbers_held(self, x: Items, y: Items) -> int:
        """About how many numbers autograd keeps for one pair of items."""

    def pull_back(self, x: Items, y: Items, layout: "Layout", gradient: Tensor) -> list[Items]:
        """The gradients in both sides. Those in parameters that `block` uses go to their grad."""
        sums = [[torch.zeros_like(each) for each in side] for side in (x, y)]
        for patch in layout.patches(self.side_of_tile(x, y)):
            parts = []
            for side, own, rows in zip((x, y), sums, patch[:2], strict=True):
                parts.append(
                    [each[rows].detach().requires_grad_(each.requires_grad) for each in side]
                )
                for part, total in zip(parts[-1], own, strict=True):
                    part.grad = total[rows] if part.requires_grad else None  # It adds in place.
            if (block := self.block(*parts)).requires_grad:
                block.backward(layout.take(gradient, patch), retain_graph=True)  # type: ignore[no-untyped-call]
        return sums

    def side_of_tile(self, x: Items, y: Items) -> int:
        device, numbers = x[0].device.type, self.numbers_held(x, y)
        if device == "cpu" and numbers > _NUMBERS_ON_DEVICE:
            require_memory(8 * numbers, "The gradient of one entry", "Cut the sequences shorter.")
        return max(math.isqrt(_NUMBERS_HELD.get(device, _NUMBERS_ON_DEVICE) // numbers), 1)


class Layout(NamedTuple):
    """Where the pairs of items lie in a matrix, or in its diagonal."""

    rows: Tensor  # The sample of each item.
    columns: Tensor
    is_symmetric: bool
    band: int | None  # For the diagonal alone: how many items a sample has.

    def patches(self, side: int) -> Iterator[Patch]:
        for rows in row_parts(len(self.rows), 1, side):
            first = rows.start * self.is_symmetric
            end = -(-rows.stop // self.band) * self.band if self.band else len(self.columns)
            for start in range(first, end, side):
                columns = slice(start, min(start + side, end))
                yield Patch(rows, columns, 1 + (self.is_symmetric and start > first))

    def add(self, block: Tensor, patch: Patch, out: Tensor) -> None:
        rows, columns = self.rows[patch.rows], self.columns[patch.columns]
        if self.band:
            out.index_add_(
                0, rows, block.where(rows[:, None] == columns, 0.0).sum(1) * patch.copies
            )
        else:
            out.index_put_((rows[:, None], columns), block * patch.copies, accumulate=True)

    def take(self, gradient: Tensor, patch: Patch) -> Tensor:
        """The adjoint of `add`, and of making the matrix symmetric."""
        rows, columns = self.rows[patch.rows, None], self.columns[patch.columns]
        if self.band:
            return gradient[rows] * (rows == columns) * patch.copies
        if self.is_symmetric:
            return (gradient[rows, columns] + gradient[columns, rows]) * (patch.copies / 2)
        return gradient[rows, columns]


@dataclass
class Gram:
    """A matrix or diagonal of one kernel, as a function of the tokens and its learned values."""

    kernel: Combinable  # Its parameters are checked, and none is a tensor.
    formula: Callable[[Any, bool], TorchFormula]
    tangent: bool
    names: list[str]  # Of the learned values.
    masks: dict[str, Tensor]  # Of X, and perhaps Y.
    is_diagonal: bool

    def __call__(self, *tensors: Tensor) -> Tensor:
        entries: Tensor = _Node.apply(self, *tensors)  # type: ignore[no-untyped-call]
        return entries

    def compiled(self, tensors: tuple[Tensor, ...]) -> Tensor:
        kernel = self._with(
            [each.detach().double().numpy()[()] for each in tensors[len(self.masks) :]]
        )
        kernel = kernel.ntk() if self.tangent else kernel
        sides = [
            Padded(*each).on_host() for each in zip(tensors, self.masks.values(), strict=False)
        ]
        if self.is_diagonal:
            return torch.from_numpy(kernel.diag(*sides)).to(tensors[0])
        return torch.from_numpy(kernel(*sides, dtype=_numpy_type(tensors[0]), progress=False))

    def in_tiles(self, tensors: tuple[Tensor, ...]) -> Tensor:
        shape = [len(mask) for mask in self.masks.values()]
        out = tensors[0].new_zeros(shape if self.is_diagonal else (shape[0], shape[-1]))
        if not out.numel():
            return out
        formula, x, y, layout = self._prepared(tensors)
        for patch in layout.patches(formula.side_of_tile(x, y)):
            parts = [each[patch.rows] for each in x], [each[patch.columns] for each in y]
            layout.add(formula.block(*parts), patch, out)
        return (out + out.T) / 2 if layout.is_symmetric and not layout.band else out

    def pull_back(self, leaves: tuple[Tensor, ...], gradient: Tensor) -> None:
        formula, x, y, layout = self._prepared(leaves)
        sums = formula.pull_back(x, y, layout, gradient)
        pairs = zip(x + y, sums[0] + sums[1], strict=True)
        if needed := [pair for pair in pairs if pair[0].requires_grad]:
            outputs, gradients = zip(*needed, strict=True)
            torch.autograd.backward(outputs, gradients)

    def _with(self, values: Any) -> Combinable:
        return copy.copy(self.kernel).set_params(**dict(zip(self.names, values, strict=True)))

    def _prepared(self, tensors: tuple[Tensor, ...]) -> tuple[TorchFormula, Items, Items, Layout]:
        formula = self.formula(self._with(tensors[len(self.masks) :]), self.tangent)
        sides, owners = [], []
        for tokens, (name, mask) in zip(tensors, self.masks.items(), strict=False):
            sides.append(formula.prepare(Padded(tokens, mask), name))
            each = len(sides[-1][0]) // len(mask)
            owners.append(torch.arange(len(mask), device=mask.device).repeat_interleave(each))
        layout = Layout(owners[0], owners[-1], len(sides) == 1, each if self.is_diagonal else None)
        return formula, sides[0], sides[-1], layout


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gram: Gram, *tensors: Tensor) -> Tensor:
        context.gram = gram
        context.save_for_backward(*tensors)
        is_compiled = tensors[0].device.type in COMPILED_DEVICES
        with torch.autocast(tensors[0].device.type, enabled=False):
            return require_finite(gram.compiled(tensors) if is_compiled else gram.in_tiles(tensors))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("The kernels have no second derivatives: drop create_graph.")
        (gradient,), device = gradients, gradients[0].device.type
        # In float32 the angles between nearly equal tokens are lost, so the CPU takes float64.
        dtype = torch.float64 if device in COMPILED_DEVICES else gradient.dtype
        both = zip(context.saved_tensors, context.needs_input_grad[1:], strict=True)
        leaves = tuple(each.detach().to(dtype).requires_grad_(needed) for each, needed in both)
        if gradient.numel():
            with torch.enable_grad(), torch.autocast(device, enabled=False):
                context.gram.pull_back(leaves, gradient.to(dtype))
        return None, *(each.grad for each in leaves)


def require_finite(values: Tensor) -> Tensor:
    # NaN spreads to both ends of the range, and no copy is made.
    if values.numel() and not torch.stack(values.detach().aminmax()).isfinite().all():
        raise overflow(_numpy_type(values), "scale the tokens or the weights down")
    return values


def _numpy_type(values: Tensor) -> FloatType:
    return np.dtype(f"f{values.element_size()}")
