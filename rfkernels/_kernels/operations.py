"""The table of operations on kernels, and their formulas on the entries of Gram matrices."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray, check_count
from rfkernels._base.messages import compose, sample_name
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.parameters import (
    NO_DEFAULT,
    Parameter,
    non_negative,
    positive,
    positive_integer,
)
from rfkernels._kernels.sampling.seeds import LARGEST_HEAD_DIM, LARGEST_WIDTH, check_seed
from rfkernels.exceptions import AccuracyWarning, ParameterError

_LARGEST_COSINE = 1.001
_LARGEST_EXPONENT = 1e9  # Rounding then moves a readout by about a millionth.

READOUT_ADVICE = {
    "nearly_diagonal": "Lower the readout's gamma, or read out kernel.normalized().",
    "nearly_constant": "Raise the readout's gamma.",
}


class Values(NamedTuple):
    """A block of a Gram matrix, and the kernel's value of each row and column with itself."""

    block: FloatArray
    rows: FloatArray
    columns: FloatArray
    warning: Warning | None = None  # That the step which gave these has lost its accuracy.


def added(a: Values, b: Values) -> Values:
    return Values(a.block + b.block, a.rows + b.rows, a.columns + b.columns)


def multiplied(a: Values, b: Values) -> Values:
    return Values(a.block * b.block, a.rows * b.rows, a.columns * b.columns)


def scaled(a: Values, *, factor: float) -> Values:
    return Values(factor * a.block, factor * a.rows, factor * a.columns)


def normalised(a: Values) -> Values:
    """The cosines between features. A sample whose features are zero keeps them."""
    rows, columns = (np.sqrt(np.where(each > 0, each, np.inf)) for each in (a.rows, a.columns))
    cosines, warning = a.block / rows[:, np.newaxis] / columns, None
    if np.abs(cosines).max(initial=0) > _LARGEST_COSINE:
        warning = AccuracyWarning(
            "Under normalized(), some samples' kernel values are mostly rounding, as when all "
            "their scores lie far below zero. Bring the bias nearer to 0, or raise offset."
        )
    rows, columns = ((each > 0).astype(np.float64) for each in (a.rows, a.columns))
    return Values(np.clip(cosines, -1, 1), rows, columns, warning)


def rbf(a: Values, *, gamma: float) -> Values:
    """The Gaussian kernel of the distances between features."""
    warning = None
    # Diagonals alone come once for a batch, and blocks once for each tile.
    if not len(a.columns) and gamma * a.rows.max(initial=0) > _LARGEST_EXPONENT:
        message = compose(
            "Under the readout, gamma times the kernel's value of {} with itself is {:.1g}, so its "
            "distances to its like are lost to rounding. Lower gamma, or read out "
            "kernel.normalized().",
            *(sample_name(a.rows.argmax(), word="sample"), gamma * a.rows.max()),
        )
        warning = AccuracyWarning(message)
    with np.errstate(over="ignore"):
        distances = (a.rows[:, np.newaxis] - a.block) + (a.columns - a.block)
        block = np.exp(-gamma * np.maximum(distances, 0))
    return Values(block, np.ones_like(a.rows), np.ones_like(a.columns), warning)


Step = tuple[Callable[..., Values] | None, int]  # A function and its arity; None for a leaf.


def _warn(values: Values) -> None:
    if values.warning is not None:
        warnings.warn(values.warning, stacklevel=2)


class Formula(NamedTuple):
    """A function of some kernels' entries, in postfix order."""

    steps: list[Step]

    def of(self, leaves: Iterator[Values], check: Callable[[Values], None] = _warn) -> Values:
        """Evaluate it. `check` sees the result of every function, before the next one does."""
        stack: list[Values] = []
        for function, arity in self.steps:
            if function is None:
                stack.append(next(leaves))
            else:
                stack[-arity:] = [function(*stack[-arity:])]
                check(stack[-1])
        return stack[0]


class Operation(NamedTuple):
    """A way to make a kernel of others."""

    name: str  # In model files, and so final.
    parameters: tuple[Parameter, ...]
    template: str  # Of its `repr`.
    formula: Callable[..., Values] | None = None  # Of its parts' entries.
    is_linear: bool = False
    precedence: tuple[int, ...] = (2, 2)  # Its own, and the least of each part without brackets.

    @property
    def parts(self) -> list[str]:
        """The names of the parameters that are kernels."""
        return [each.name for each in self.parameters if each.check is check_part]


def check_part(value: object, name: str) -> Kernel:
    if not isinstance(value, Kernel):
        raise ParameterError(f"{name} must be a kernel, got {value!r}.", argument=name)
    return value


_KERNEL, _K1, _K2 = (Parameter(name, check=check_part) for name in ("kernel", "k1", "k2"))
_FACTOR, _GAMMA = Parameter("factor", check=non_negative), Parameter("gamma", check=positive)
_DRAW = (
    Parameter("width", NO_DEFAULT, positive_integer, LARGEST_WIDTH),
    Parameter("seed", 0, check_seed),
    Parameter("heads", None, check_count, LARGEST_HEAD_DIM),
    Parameter("head_dim", None, check_count, LARGEST_HEAD_DIM),
)

SUM = Operation("SumKernel", (_K1, _K2), "{k1} + {k2}", added, True, (0, 0, 1))
PRODUCT = Operation("ProductKernel", (_K1, _K2), "{k1} * {k2}", multiplied, False, (1, 1, 2))
SCALED = Operation("ScaledKernel", (_KERNEL, _FACTOR), "{factor} * {kernel}", scaled, True, (1, 2))
NORMALIZED = Operation("NormalizedKernel", (_KERNEL,), "{kernel}.normalized()", normalised)
READOUT = Operation("ReadoutKernel", (_KERNEL, _GAMMA), "{kernel}.readout({gamma})", rbf)
# These two have no formula. They ask their part for another form of itself.
TANGENT = Operation("TangentKernel", (_KERNEL,), "{kernel}.ntk()")
FINITE = Operation("FiniteKernel", (_KERNEL, *_DRAW), "{kernel}.finite({width}{options})")

OPERATIONS = {
    each.name: each for each in (SUM, PRODUCT, SCALED, NORMALIZED, READOUT, TANGENT, FINITE)
}
