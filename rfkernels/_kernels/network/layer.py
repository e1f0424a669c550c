"""The layer protocol, and the layer that only normalises.

A layer has two halves that share no formula: its step of the exact recursion, and its finite form
in NumPy. That returns its output, and the function that takes a gradient back through it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.messages import compose, sample_name, worded
from rfkernels._gram.batch import overflow
from rfkernels._kernels.network.panel import LayerSide, Panel
from rfkernels._kernels.parameters import Parametrised
from rfkernels._kernels.sampling.seeds import Draw
from rfkernels.exceptions import NumericalError

Back = Callable[[FloatArray], FloatArray]
Linear = Callable[[int, FloatArray], tuple[FloatArray, Back]]  # Applies the layer's k-th matrix.


class Names(NamedTuple):
    """For messages about some sequences."""

    numbers: IntArray
    batch: str
    remedy: str  # For an overflow.


class Group(NamedTuple):
    """Sequences of one length, each against itself, as they enter a layer."""

    cosines: Callable[[], FloatArray]  # (sequences, tokens, tokens)
    deviations: FloatArray  # (sequences, tokens)
    tangent: bool
    layer: int
    names: Names

    def require(self, values: FloatArray, limit: float, template: str) -> None:
        """Refuse values above `limit`.

        The template's fields are the place, the largest value, the limit, the layer, and the way
        to a finite width.
        """
        if values.max() > limit * (1 + 1e-9):
            sequence, token = np.unravel_index(values.argmax(), values.shape)
            sample = sample_name(self.names.numbers[sequence], self.names.batch)
            place = compose("in layer {}, at token {} of {}", self.layer, token, sample)
            finite = worded("kernel.finite(width)", "--width")
            raise NumericalError(compose(template, place, values.max(), limit, self.layer, finite))

    def require_in_range(self, fits: BoolArray) -> None:
        if not fits.all():
            sample = self.names.numbers[fits.all(axis=1).argmin()]
            raise overflow(np.dtype(np.float64), self.names.remedy, self.names.batch, sample)

    def normalised(self) -> "Group":
        template = "The stream is zero {}, and cannot be normalised. Use another offset or skip."
        self.require(1.0 * (self.deviations == 0), 0.0, template)
        return self._replace(deviations=np.ones_like(self.deviations))


class Branch(NamedTuple):
    """What each sequence of a `Group` decides alone. The first axes are (sequences, tokens)."""

    sizes: FloatArray  # The factors of each token that the compiled step leaves out.
    columns: Sequence[FloatArray] = ()  # The layer's own in the table, singly or several at once.
    weights: Sequence[FloatArray] = ()  # For each mask, with a last axis of keys.


class NetworkLayer(Parametrised, ABC):
    """A layer of a `NetworkKernel`."""

    @property
    def _is_causal(self) -> bool:
        return True

    @property
    def _normalises(self) -> bool:
        return True

    @property
    def _matrices_held(self) -> int:
        """About the most token matrices that a thread needs at once, for the NNGP."""
        return 5

    @abstractmethod
    def _alone(self, group: Group) -> tuple[FloatArray, Branch]:
        """The standard deviations of what skips the branch, and the branch."""

    @abstractmethod
    def _step(self, panel: Panel, x: LayerSide, y: LayerSide) -> None:
        """Take the state through the layer, in place."""

    @abstractmethod
    def _shapes(self, draw: Draw) -> list[tuple[int, int]]:
        """The outputs and inputs of each matrix. Their order names their random numbers."""

    @abstractmethod
    def _forward(self, z: FloatArray, linear: Linear, draw: Draw) -> tuple[FloatArray, Back]:
        """Apply the finite layer to tokens with the axes (sequences, tokens, coordinates)."""


class Residual(NetworkLayer):
    """``z = skip * z + gain * branch(norm(z) if norm else z)``. A subclass writes the branch."""

    gain: float
    skip: float
    norm: bool

    @property
    def _normalises(self) -> bool:
        return self.norm

    @abstractmethod
    def _exact_branch(self, group: Group) -> Branch: ...

    @abstractmethod
    def _finite_branch(
        self, x: FloatArray, linear: Linear, draw: Draw
    ) -> tuple[FloatArray, Back]: ...

    def _alone(self, group: Group) -> tuple[FloatArray, Branch]:
        branch = self._exact_branch(group.normalised() if self.norm else group)
        return self.skip * group.deviations, branch._replace(sizes=self.gain * branch.sizes)

    def _forward(self, z: FloatArray, linear: Linear, draw: Draw) -> tuple[FloatArray, Back]:
        x, to_stream = _normalised(z) if self.norm else (z, np.positive)
        update, to_input = self._finite_branch(x, linear, draw)

        def back(gradient: FloatArray) -> FloatArray:
            return self.skip * gradient + to_stream(to_input(self.gain * gradient))

        return self.skip * z + self.gain * update, back


class Norm(NetworkLayer):
    """Divide each token by its root mean square, with no trained gain.

    At infinite width this is both LayerNorm and RMSNorm. For post-norm, put it after a layer with
    ``norm=False``.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(2, n_keys=1, d=3)
    >>> layers = [rk.layers.MLP(norm=False), rk.layers.Norm()]
    >>> rk.NetworkKernel(layers).diag(rk.PerToken(X)).tolist()
    [1.0, 1.0, 1.0, 1.0]
    """

    def _alone(self, group: Group) -> tuple[FloatArray, Branch]:
        return group.normalised().deviations, Branch(np.zeros_like(group.deviations))

    def _step(self, panel: Panel, x: LayerSide, y: LayerSide) -> None:
        """The state is normalised already."""

    def _shapes(self, draw: Draw) -> list[tuple[int, int]]:
        return []

    def _forward(self, z: FloatArray, linear: Linear, draw: Draw) -> tuple[FloatArray, Back]:
        return _normalised(z)


def _normalised(z: FloatArray) -> tuple[FloatArray, Back]:
    size = np.sqrt(np.mean(z * z, axis=-1, keepdims=True))
    n = z / np.where(size < np.inf, size, np.nan)  # Lest an overflow pass as zeros.
    return n, lambda gradient: (gradient - n * np.mean(gradient * n, axis=-1, keepdims=True)) / size
