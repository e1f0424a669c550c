"""A transformer of finite width in NumPy, with its gradients. It knows nothing of the recursion.

Each layer returns its output, and the function that takes a gradient back through it.
"""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._kernels.sampling.seeds import standard_normals
from rfkernels._kernels.transformer.architecture import Architecture
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import checkpoint

Back = Callable[[FloatArray], FloatArray]
# By the number of a matrix: for each token, the gradient in the matrix's output, and its input.
# The gradient in the matrix is the sum over tokens of their outer products.
Tape = dict[int, tuple[FloatArray, FloatArray]]

# The numbers of the matrices name their random streams, and so may never change.
_EMBEDDING, _READOUT, _FIRST_BLOCK = range(3)
_QUERY, _KEY, _VALUE, _OUTPUT, _UP, _DOWN, _IN_A_BLOCK = range(7)
_MLP_RATIO = 4


class Blueprint(NamedTuple):
    architecture: Architecture
    n_inputs: int  # d + 1
    width: int
    heads: int
    head_dim: int
    seed: int

    @property
    def shapes(self) -> dict[int, tuple[int, int]]:
        """The outputs and the inputs of each matrix."""
        width, inner, hidden = self.width, self.heads * self.head_dim, _MLP_RATIO * self.width
        block = dict.fromkeys((_QUERY, _KEY, _VALUE), (inner, width))
        block |= {_OUTPUT: (width, inner), _UP: (hidden, width), _DOWN: (width, hidden)}
        if self.architecture.attention == "softmax":
            del block[_KEY]
        return {_EMBEDDING: (width, self.n_inputs), _READOUT: (1, width)} | {
            first + role: shape for first in self.blocks for role, shape in block.items()
        }

    @property
    def blocks(self) -> range:
        """The number of each block's first matrix."""
        stop = _FIRST_BLOCK + _IN_A_BLOCK * self.architecture.depth
        return range(_FIRST_BLOCK, stop, _IN_A_BLOCK)


class Network:
    """A sampled transformer, on tokens with the axes (sequences, tokens, coordinates)."""

    def __init__(self, plan: Blueprint) -> None:
        self.plan, sizes = plan, [math.prod(shape) for shape in plan.shapes.values()]
        require_memory(
            8 * (sum(sizes) + max(sizes)),
            f"A transformer of {sum(sizes):,} weights",
            "Lower width or depth, or use the exact kernel.",
        )
        self.matrices = {
            number: standard_normals(plan.seed, range(number, number + 1), size).reshape(shape)
            for (number, shape), size in zip(plan.shapes.items(), sizes, strict=True)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return network_for, (self.plan,)

    def hidden(self, tokens: FloatArray) -> FloatArray:
        """The last hidden layer of each token, which the readout sees."""
        return self._forward(tokens, None)[0]

    def gradients(self, tokens: FloatArray, pooling: FloatArray) -> Tape:
        """The gradients of each sequence's output, pooled over tokens by `pooling`."""
        tape: Tape = {}
        hidden, backs = self._forward(tokens, tape)
        gradient = self._linear(_READOUT, hidden, tape)[1](pooling[..., np.newaxis])
        while backs:
            gradient = backs.pop()(gradient)
        return tape

    def _forward(self, tokens: FloatArray, tape: Tape | None) -> tuple[FloatArray, list[Back]]:
        z, back = self._linear(_EMBEDDING, tokens, tape)
        backs, architecture = [back], self.plan.architecture
        branches = (
            (self._attention, architecture.attention_gain),
            (self._mlp, architecture.mlp_gain),
        )
        for first in self.plan.blocks:
            for branch, gain in branches:
                normal, to_stream = _normalised(z)
                update, to_normal = branch(first, normal, tape)
                z = z + gain * update
                if tape is not None:  # Otherwise what a branch holds can go.
                    backs.append(partial(_through_residual, gain, to_normal, to_stream))
        hidden, back = _normalised(z)
        return hidden, [*backs, back]

    def _linear(self, number: int, x: FloatArray, tape: Tape | None) -> tuple[FloatArray, Back]:
        checkpoint()
        matrix = self.matrices[number]
        scale = 1.0 if number == _EMBEDDING else matrix.shape[1] ** -0.5

        def back(gradient: FloatArray) -> FloatArray:
            assert tape is not None
            checkpoint()
            tape[number] = gradient, scale * x
            return scale * _times(gradient, matrix)

        return scale * _times(x, matrix.T), back

    def _mlp(self, first: int, x: FloatArray, tape: Tape | None) -> tuple[FloatArray, Back]:
        wide, to_input = self._linear(first + _UP, x, tape)
        slopes = math.sqrt(2) * (wide > 0)
        output, to_active = self._linear(first + _DOWN, slopes * wide, tape)
        return output, lambda gradient: to_input(slopes * to_active(gradient))

    def _attention(self, first: int, x: FloatArray, tape: Tape | None) -> tuple[FloatArray, Back]:
        architecture, head_dim = self.plan.architecture, self.plan.head_dim
        is_shared = architecture.attention == "softmax"
        scale = architecture.score_scale / (head_dim if is_shared else math.sqrt(head_dim))

        def by_head(z: FloatArray) -> FloatArray:
            return z.reshape(*z.shape[:2], -1, head_dim).swapaxes(1, 2)

        def joined(z: FloatArray) -> FloatArray:
            return z.swapaxes(1, 2).reshape(*x.shape[:2], -1)

        q, from_q = self._linear(first + _QUERY, x, tape)
        k, from_k = (q, from_q) if is_shared else self._linear(first + _KEY, x, tape)
        v, from_v = self._linear(first + _VALUE, x, tape)
        q, k, v = map(by_head, (q, k, v))
        weights, to_scores = _weights(architecture, scale * q @ k.swapaxes(2, 3))
        output, to_heads = self._linear(first + _OUTPUT, joined(weights @ v), tape)

        def back(gradient: FloatArray) -> FloatArray:
            in_heads = by_head(to_heads(gradient))
            in_scores = scale * to_scores(in_heads @ v.swapaxes(2, 3))
            in_q, in_k = joined(in_scores @ k), joined(in_scores.swapaxes(2, 3) @ q)
            by_scores = from_q(in_q + in_k) if is_shared else from_q(in_q) + from_k(in_k)
            return by_scores + from_v(joined(weights.swapaxes(2, 3) @ in_heads))

        return output, back


# Batches of one kernel share their weights, which go when the last of them does.
_in_use: weakref.WeakValueDictionary[Blueprint, Network] = weakref.WeakValueDictionary()


def network_for(plan: Blueprint) -> Network:
    return _in_use.get(plan) or _in_use.setdefault(plan, Network(plan))


def _weights(architecture: Architecture, scores: FloatArray) -> tuple[FloatArray, Back]:
    """The weight of each key, along the last axis."""
    length = scores.shape[-1]
    visible = np.tri(length, dtype=bool) | (not architecture.causal)
    if architecture.attention == "softmax":
        scores = np.where(visible, scores, -np.inf)
        p = np.exp(scores - scores.max(axis=-1, keepdims=True))
        p /= p.sum(axis=-1, keepdims=True)
        return p, lambda gradient: p * (gradient - np.sum(p * gradient, axis=-1, keepdims=True))
    slopes = visible / visible.sum(axis=1, keepdims=True)
    if architecture.attention == "exp":
        weights = slopes = slopes * np.exp(scores * visible)
    else:
        slopes = slopes * (scores > 0) if architecture.attention == "relu" else slopes
        weights = slopes * scores
    return weights, lambda gradient: slopes * gradient


def _normalised(z: FloatArray) -> tuple[FloatArray, Back]:
    size = np.sqrt(np.mean(z * z, axis=-1, keepdims=True))
    n = z / np.where(size < np.inf, size, np.nan)  # Lest an overflow pass as zeros.
    return n, lambda gradient: (gradient - n * np.mean(gradient * n, axis=-1, keepdims=True)) / size


def _through_residual(gain: float, branch: Back, norm: Back, gradient: FloatArray) -> FloatArray:
    return gradient + norm(branch(gain * gradient))


def _times(x: FloatArray, matrix: FloatArray) -> FloatArray:
    """``x @ matrix`` as one product, and not one for each sequence."""
    return (x.reshape(-1, len(matrix)) @ matrix).reshape(*x.shape[:-1], -1)
