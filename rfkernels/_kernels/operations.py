"""The table of operations on kernels, and their formulas on the entries of Gram matrices."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, check_count, real_array
from rfkernels._base.messages import compose, sample_name
from rfkernels._gram.batch import log_scales_for
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.parameters import (
    NO_DEFAULT,
    Parameter,
    non_negative,
    one_of,
    positive,
    positive_integer,
)
from rfkernels._kernels.preprocessed import SCALINGS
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
    # Of the rows and then the columns, as in a `Batch`. With None, no step rescales.
    log_scales: FloatArray | None = None
    warning: Warning | None = None  # That the step which gave these has lost its accuracy.

    def log_sizes(self) -> FloatArray:
        """Of the features of the rows and the columns, whatever their scales."""
        with np.errstate(divide="ignore"):
            logs: FloatArray = np.log(np.abs(np.concatenate([self.rows, self.columns]))) / 2
        return logs if self.log_scales is None else logs + self.log_scales

    def rescaled(self, log_scales: FloatArray | float = 0.0) -> Self:
        """The same kernel over other scales. By default, its true values."""
        if self.log_scales is None or not (changes := self.log_scales - log_scales).any():
            return self
        # A finite factor leaves a zero as it is.
        left, right = np.split(np.exp(np.minimum(changes, 700)), [len(self.rows)])
        diagonals = self.rows * left * left, self.columns * right * right
        block = self.block * left[:, np.newaxis] * right
        return type(self)(block, *diagonals, np.zeros(len(changes)) + log_scales)


def added(a: Values, b: Values) -> Values:
    if a.log_scales is not None:
        scales = log_scales_for(np.maximum(a.log_sizes(), b.log_sizes()))
        a, b = a.rescaled(scales), b.rescaled(scales)
    return Values(a.block + b.block, a.rows + b.rows, a.columns + b.columns, a.log_scales)


def multiplied(a: Values, b: Values) -> Values:
    scales = None
    if a.log_scales is not None:
        own, theirs = log_scales_for(a.log_sizes()), log_scales_for(b.log_sizes())
        a, b, scales = a.rescaled(own), b.rescaled(theirs), own + theirs
    return Values(a.block * b.block, a.rows * b.rows, a.columns * b.columns, scales)


def scaled(a: Values, *, factor: float) -> Values:
    rows, columns = np.full_like(a.rows, factor), np.full_like(a.columns, factor)
    return multiplied(a, Values(np.array(factor), rows, columns, _no_scales(a)))


def _no_scales(like: Values) -> FloatArray | None:
    return None if like.log_scales is None else np.zeros_like(like.log_scales)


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
    return Values(np.clip(cosines, -1, 1), rows, columns, _no_scales(a), warning)


def rbf(a: Values, *, gamma: float) -> Values:
    """The Gaussian kernel of the distances between features."""
    a, warning = a.rescaled(), None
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
    rows = np.where(np.isfinite(a.rows), 1.0, np.inf)  # An overflow must stay in sight.
    return Values(block, rows, np.ones_like(a.columns), _no_scales(a), warning)


Step = tuple[Callable[..., Values] | None, int]  # A function and its arity; None for a leaf.


def _warn(values: Values) -> None:
    if values.warning is not None:
        warnings.warn(values.warning, stacklevel=2)


class Formula(NamedTuple):
    """A function of some kernels' entries, in postfix order."""

    steps: list[Step]
    normalises: bool  # Only then can a size that is out of range cancel, so scales are worth it.

    def of(self, leaves: Iterator[Values], check: Callable[[Values], None] = _warn) -> Values:
        """Evaluate it. `check` sees the result of every function, before the next one does."""
        stack: list[Values] = []
        for function, arity in self.steps:
            if function is None:
                leaf = next(leaves)
                stack.append(leaf if self.normalises else leaf._replace(log_scales=None))
            else:
                stack[-arity:] = [function(*stack[-arity:])]
                check(stack[-1])
        return stack[0].rescaled()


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
_PREPROCESSING = (
    Parameter("tokens", check=one_of(*SCALINGS)),
    Parameter("positions", check=non_negative),
    Parameter("centre", check=real_array),
    Parameter("scale", check=real_array),
    Parameter("wavelength", check=positive),
    Parameter("columns", check=lambda value, name: str(value)),
)

SUM = Operation("SumKernel", (_K1, _K2), "{k1} + {k2}", added, True, (0, 0, 1))
PRODUCT = Operation("ProductKernel", (_K1, _K2), "{k1} * {k2}", multiplied, False, (1, 1, 2))
SCALED = Operation("ScaledKernel", (_KERNEL, _FACTOR), "{factor} * {kernel}", scaled, True, (1, 2))
NORMALIZED = Operation("NormalizedKernel", (_KERNEL,), "{kernel}.normalized()", normalised)
READOUT = Operation("ReadoutKernel", (_KERNEL, _GAMMA), "{kernel}.readout({gamma})", rbf)
# These two have no formula. They ask their part for another form of itself.
TANGENT = Operation("TangentKernel", (_KERNEL,), "{kernel}.ntk()")
FINITE = Operation("FiniteKernel", (_KERNEL, *_DRAW), "{kernel}.finite({width}{options})")
# This one hands its part other tokens.
PREPROCESSED = Operation(
    "PreprocessedKernel",
    (_KERNEL, *_PREPROCESSING),
    "Preprocessed({kernel}, tokens={tokens}, positions={positions})",
    precedence=(2, 0),
)

OPERATIONS = {
    each.name: each
    for each in (SUM, PRODUCT, SCALED, NORMALIZED, READOUT, TANGENT, FINITE, PREPROCESSED)
}
