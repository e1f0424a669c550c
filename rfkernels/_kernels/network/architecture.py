"""The checked parameters of a network, and its input as both kinds of kernel take it."""

from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import IntArray, bad_input
from rfkernels._base.lookup import Vectors, appended
from rfkernels._base.messages import compose, option, sample_name, worded
from rfkernels._base.parts import owners_of, positions_of
from rfkernels._base.samples import PerToken, Samples, sequences_of, unpacked
from rfkernels._base.sequences import rows_of
from rfkernels._gram.batch import Advice
from rfkernels._kernels.attention.geometry import with_offset
from rfkernels._kernels.network.layer import NetworkLayer
from rfkernels._simd.lookups import normalise
from rfkernels.exceptions import InputError


class Architecture(NamedTuple):
    """A network, with the remedies that name its kernel's own parameters."""

    layers: tuple[NetworkLayer, ...]
    scale: float
    offset: float
    positions: int | None
    pooling: str
    remedies: Advice

    def advice(self, samples: Samples) -> Advice:
        is_causal = all(layer._is_causal for layer in self.layers)
        if is_causal and self.pooling == "first" and not isinstance(samples, PerToken):
            template = "With {} the first token sees no other: use {}."
            blind = compose(template, option("causal", True), option("pooling", "last"))
            return self.remedies._replace(nearly_constant=blind)
        return self.remedies

    def read(self, samples: Samples, name: str) -> tuple[IntArray, IntArray | None, Vectors]:
        """The `offsets` and `places` of a `PackedBatch`, and a copy of the tokens as they enter."""
        self._check(samples, name)
        sequences, places, _ = unpacked(samples)
        tokens, offsets = with_offset(rows_of(sequences), self.offset), sequences.offsets.copy()
        if self.positions:
            codes = np.eye(np.diff(offsets).max(initial=1), self.positions)
            tokens = appended(tokens, codes, positions_of(offsets))
        if places is None and self.pooling != "mean":
            places = offsets[:-1] if self.pooling == "first" else offsets[1:] - 1
        return offsets, places, tokens

    def _check(self, samples: Samples, name: str) -> None:
        given = sequences_of(samples)
        if self.positions and len(late := np.flatnonzero(given.lengths > self.positions)):
            fault = f"has {given.lengths[late[0]]:,} tokens, but the network has only "
            sequence = sample_name(late[0], name, "Sequence")
            raise bad_input(sequence, f"{fault}{self.positions:,} positions.", late[0])
        if self.offset or self.positions or not (self.layers and self.layers[0]._normalises):
            return
        if len(zero := np.flatnonzero(normalise(rows_of(given).copy()) == 0)):
            sequence = owners_of(given.offsets, zero)[0]
            message = compose(
                "Token {} of {} is zero, so with {} a network cannot normalise it. "
                "Use another offset, or if it is padding, {}.",
                *(zero[0] - given.offsets[sequence], sample_name(sequence, name)),
                option("offset", 0),
                worded("Sequences.from_padded", "leave it out"),
            )
            raise InputError(message)
