"""A network of finite width in NumPy, with its gradients. It knows nothing of the recursion."""

import weakref
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._kernels.network.layer import Back, NetworkLayer
from rfkernels._kernels.sampling.seeds import Draw, standard_normals
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import checkpoint

# By the number of a matrix: for each token, the gradient in the matrix's output, and its input.
# The gradient in the matrix is the sum over tokens of their outer products.
Tape = dict[int, tuple[FloatArray, FloatArray]]

# The numbers of the matrices name their random streams, and so may never change.
_EMBEDDING, _READOUT, _FIRST_LAYER = range(3)


class _Matrices(dict[int, FloatArray]):
    """By their numbers. Unlike a plain dict, this can be held weakly."""


# Batches of one kernel share their weights, which go when the last of them does.
_in_use: weakref.WeakValueDictionary[object, _Matrices] = weakref.WeakValueDictionary()


class Network:
    """A sampled network, on tokens with the axes (sequences, tokens, coordinates)."""

    def __init__(self, layers: tuple[NetworkLayer, ...], n_inputs: int, draw: Draw) -> None:
        self.layers, self.n_inputs, self.draw = layers, n_inputs, draw
        by_layer = [layer._shapes(draw) for layer in layers]
        self._firsts = list(accumulate(map(len, by_layer), initial=_FIRST_LAYER))
        shapes = [(draw.width, n_inputs), (1, draw.width), *(s for own in by_layer for s in own)]
        key = draw.seed, *shapes
        self.matrices = _in_use.get(key) or _in_use.setdefault(key, _drawn(shapes, draw.seed))

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self.layers, self.n_inputs, self.draw)

    def hidden(self, tokens: FloatArray) -> FloatArray:
        """The last hidden layer of each token, which the readout sees."""
        return self._forward(tokens, None)[0]

    def gradients(self, tokens: FloatArray, pooling: FloatArray) -> Tape:
        """The gradients of each sequence's output, pooled over tokens by `pooling`."""
        tape: Tape = {}
        hidden, backs = self._forward(tokens, tape)
        gradient = self._linear(tape, 0, _READOUT, hidden)[1](pooling[..., np.newaxis])
        while backs:
            gradient = backs.pop()(gradient)
        return tape

    def _forward(self, tokens: FloatArray, tape: Tape | None) -> tuple[FloatArray, list[Back]]:
        z, back = self._linear(tape, 0, _EMBEDDING, tokens)
        backs = [back]
        for layer, first in zip(self.layers, self._firsts, strict=False):
            z, back = layer._forward(z, partial(self._linear, tape, first), self.draw)
            if tape is not None:  # Otherwise what a layer holds can go.
                backs.append(back)
        return z, backs

    def _linear(
        self, tape: Tape | None, first: int, place: int, x: FloatArray
    ) -> tuple[FloatArray, Back]:
        checkpoint()
        matrix = self.matrices[number := first + place]
        scale = 1.0 if number == _EMBEDDING else matrix.shape[1] ** -0.5

        def back(gradient: FloatArray) -> FloatArray:
            assert tape is not None
            checkpoint()
            tape[number] = gradient, scale * x
            return scale * _times(gradient, matrix)

        return scale * _times(x, matrix.T), back


def _drawn(shapes: list[tuple[int, int]], seed: int) -> _Matrices:
    sizes = [rows * columns for rows, columns in shapes]
    require_memory(
        8 * (sum(sizes) + max(sizes)),
        f"A network of {sum(sizes):,} weights",
        "Lower width or depth, or use the exact kernel.",
    )
    return _Matrices(
        (number, standard_normals(seed, range(number, number + 1), size).reshape(shapes[number]))
        for number, size in enumerate(sizes)
        if size
    )


def _times(x: FloatArray, matrix: FloatArray) -> FloatArray:
    """``x @ matrix`` as one product, and not one for each sequence."""
    return np.asarray(x.reshape(-1, len(matrix)) @ matrix).reshape(*x.shape[:-1], -1)
