"""The batches of a sampled network: its last hidden layer, and its gradients."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray, RealArray
from rfkernels._base.parts import Selection, owners_of, row_parts, select_rows
from rfkernels._base.samples import Samples, densified
from rfkernels._gram.batch import Features, Route, RowBatch, overflow
from rfkernels._kernels.base import Request
from rfkernels._kernels.network.architecture import Architecture
from rfkernels._kernels.network.attention import head_shape
from rfkernels._kernels.network.finite import Network, Tape
from rfkernels._kernels.sampling.seeds import Draw
from rfkernels._kernels.tokenwise.batch import PackedBatch
from rfkernels._runtime.memory import allocate, require_memory
from rfkernels._runtime.progress import Progress, progress_bar
from rfkernels._runtime.threads import checkpoint, run_tasks
from rfkernels.exceptions import NumericalError

_NUMBERS_HELD = 2**23
_TOKENS_AT_ONCE = 512


class _Group(NamedTuple):
    """Sequences of one length, and the samples that are read from them."""

    tokens: FloatArray  # (sequences, tokens, d + 1)
    samples: IntArray
    sequences: IntArray  # (samples,): in `tokens`.
    positions: IntArray | None  # (samples,). With None, the samples are means.


@dataclass
class _NetworkBatch(PackedBatch):
    """Samples fed to a sampled network. It is its own `Features`."""

    tokens: FloatArray
    network: Network

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def _write(self, group: _Group, out: FloatArray) -> None:
        """Write the features of the group's samples into their rows."""

    @property
    def features(self) -> Features:
        return self

    def _of_sequences(self, selection: Selection) -> Self:
        rows, offsets = select_rows(self.offsets, selection)
        return replace(self, tokens=self.tokens[rows], offsets=offsets)

    def rows(self, selection: Selection, n_threads: int, progress: Progress = False) -> FloatArray:
        chosen = self[selection]
        features = allocate(chosen.shape, "feature matrix", "Pass fewer sequences at a time.")

        def write(group: _Group) -> None:
            with np.errstate(all="ignore"):
                chosen._write(group, features)

        with progress_bar(len(chosen), progress) as advance:
            run_tasks(write, chosen._groups(), n_threads, lambda done: advance(len(done.samples)))
        return self._finite(features)

    def pieces(self, n_threads: int) -> Iterator[tuple[slice, slice, FloatArray]]:
        for rows in row_parts(*self.shape, _NUMBERS_HELD):
            yield rows, slice(0, self.shape[1]), self.rows(rows, n_threads)

    def block(self, other: Self) -> FloatArray:
        rows = self.rows(slice(None), 1)
        with np.errstate(over="ignore"):
            return self._finite(rows @ (rows if other is self else other.rows(slice(None), 1)).T)

    def plan(self, other: Self | None) -> Route[Any]:
        sides = [self] if other is None else [self, other]
        held = sum(math.prod(side.shape) for side in sides)
        fits = held <= max(4 * _NUMBERS_HELD, len(self) * len(sides[-1]))
        return (_ByFeatures if fits else Route)(self, other)

    def _owners(self) -> IntArray:
        return np.arange(len(self)) if self.places is None else owners_of(self.offsets, self.places)

    def _groups(self) -> list[_Group]:
        offsets, places, owners = self.offsets, self.places, self._owners()
        lengths, groups = np.diff(offsets), []
        for length in np.unique(lengths):
            alike = np.flatnonzero(lengths == length)
            for part in row_parts(len(alike), length, _TOKENS_AT_ONCE):
                samples = np.flatnonzero(np.isin(owners, alike[part]))
                tokens = self.tokens[offsets[alike[part], np.newaxis] + np.arange(length)]
                sequences = alike[part].searchsorted(owners[samples])
                positions = None if places is None else places[samples] - offsets[owners[samples]]
                groups.append(_Group(tokens, samples, sequences, positions))
        return groups

    def _finite(self, values: FloatArray) -> FloatArray:
        if not max(values.max(initial=0), -values.min(initial=0)) < np.finfo(self.dtype).max:
            raise overflow(self.dtype, self.advice.overflow)
        return values


class _ByFeatures(Route[_NetworkBatch]):
    """The route that computes each sample's features once, and holds them all."""

    def fill(self, out: RealArray, n_threads: int, progress: Progress) -> None:
        def in_memory(batch: _NetworkBatch) -> RowBatch:
            features = batch.rows(slice(None), n_threads, progress)
            return RowBatch((features,), lambda x, y: x[0] @ y[0].T, dtype=batch.dtype)

        route = Route(in_memory(self.x), None if self.y is None else in_memory(self.y))
        with np.errstate(over="ignore"):
            route.fill_tiles(out, n_threads, progress=False)
        self.x._finite(out)


class HiddenBatch(_NetworkBatch):
    """The batch whose features are the last hidden layer. The readout is averaged out."""

    @property
    def width(self) -> int:
        return self.network.draw.width

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def _write(self, group: _Group, out: FloatArray) -> None:
        hidden = self.network.hidden(group.tokens) / math.sqrt(self.width)
        if group.positions is None:
            out[group.samples] = hidden.mean(axis=1)
        else:
            out[group.samples] = hidden[group.sequences, group.positions]


class GradientBatch(_NetworkBatch):
    """The batch whose features are the gradients, which a Gram matrix need not write out."""

    width = 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), sum(matrix.size for matrix in self.network.matrices.values())

    @property
    def loads(self) -> FloatArray:
        for_token = sum(sum(matrix.shape) for matrix in self.network.matrices.values())
        lengths = np.diff(self.offsets)[self._owners()]
        return np.asarray(np.maximum(lengths * for_token / _NUMBERS_HELD, 1 / 512))

    def block(self, other: Self) -> FloatArray:
        # Unless sequences are short beside the width, their gradients are no larger than a tape.
        if max(math.prod(side.shape) for side in (self, other)) <= 2 * _NUMBERS_HELD:
            return super().block(other)
        out = np.empty((len(self), len(other)))
        with np.errstate(all="ignore"):
            own = [tape for group in self._groups() for tape in self._tapes(group)]
            theirs = own if other is self else [t for g in other._groups() for t in other._tapes(g)]
            for (rows, x), (columns, y) in product(own, theirs):
                checkpoint()
                terms = sum(_products(x[m][0], y[m][0]) * _products(x[m][1], y[m][1]) for m in x)
                out[np.ix_(rows, columns)] = np.sum(terms, axis=(1, 3))
        return self._finite(out)

    def _tapes(self, group: _Group) -> Iterator[tuple[IntArray, Tape]]:
        """Run a backward pass for each sample, even for those that share a sequence."""
        length = group.tokens.shape[1]
        for part in row_parts(len(group.samples), length, _TOKENS_AT_ONCE):
            tokens = group.tokens[group.sequences[part]]
            pooling = np.full(tokens.shape[:2], 1 / length)
            if group.positions is not None:
                pooling = 1.0 * (group.positions[part, np.newaxis] == np.arange(length))
            yield group.samples[part], self.network.gradients(tokens, pooling)

    def _write(self, group: _Group, out: FloatArray) -> None:
        for samples, tape in self._tapes(group):
            left = 0
            for number, matrix in self.network.matrices.items():
                for sample, outputs, inputs in zip(samples, *tape[number], strict=True):
                    out[sample, left : left + matrix.size] = (outputs.T @ inputs).ravel()
                left += matrix.size


def sample_network(
    architecture: Architecture, samples: Samples, draw: Draw, request: Request
) -> HiddenBatch | GradientBatch:
    """The batch of one sampled network, or of its tangent kernel."""
    offsets, places, tokens = architecture.read(densified(samples), request.name)
    tokens *= architecture.scale
    # The network's norms square its stream, which starts at the size of the tokens.
    peaks = np.abs(tokens).max(axis=1)
    if (odd := np.flatnonzero(((peaks > 0) & (peaks < 1e-150)) | (peaks > 1e150))).size:
        raise NumericalError(
            f"A sampled network {'overflows' if peaks[odd[0]] > 1 else 'underflows'} on a "
            f"token of {request.name} whose size, with the offset, is {peaks[odd[0]]:.1g}. Scale "
            "the tokens to between 1e-150 and 1e150, or use the exact kernel.",
            argument=request.name,
        )
    network = Network(architecture.layers, tokens.shape[1], draw)
    longest, (heads, head_dim) = int(np.diff(offsets).max(initial=0)), head_shape(draw)
    for_layer = longest * (2 * longest * heads + 10 * max(draw.width, heads * head_dim))
    require_memory(
        8 * for_layer * (4 + request.tangent * len(architecture.layers)),
        f"A sampled network on a sequence of {longest:,} tokens",
        "Cut the sequences shorter, or use fewer heads.",
    )
    kind = GradientBatch if request.tangent else HiddenBatch
    advice = architecture.advice(samples)
    return kind(offsets, places, tokens, network, dtype=request.dtype, advice=advice)


def _products(x: FloatArray, y: FloatArray) -> FloatArray:
    """Dot products between all tokens, as (x's sequences, tokens, y's sequences, tokens)."""
    return np.tensordot(x, y, axes=(2, 2))
