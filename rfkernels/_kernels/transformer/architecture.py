"""The checked parameters of a transformer, and its input as both kinds of kernel take it."""

from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import IntArray
from rfkernels._base.lookup import Vectors
from rfkernels._base.messages import compose, option, sample_name, worded
from rfkernels._base.parts import owners_of
from rfkernels._base.samples import PerToken, Samples, sequences_of, unpacked
from rfkernels._base.sequences import rows_of
from rfkernels._gram.batch import RESCALE, Advice
from rfkernels._kernels.attention.geometry import with_offset
from rfkernels._simd.lookups import normalise
from rfkernels.exceptions import InputError

ADVICE = Advice(
    overflow="lower score_scale, the gains or depth",
    nearly_diagonal=compose("Raise offset or lower score_scale, or {}.", RESCALE),
    nearly_constant=compose("Lower depth or the gains, bring offset nearer to 0, or {}.", RESCALE),
    uneven="Drop them, or lower score_scale or depth.",
)


class Architecture(NamedTuple):
    """The checked parameters of a `TransformerKernel`."""

    depth: int
    attention: str
    score_scale: float
    attention_gain: float
    mlp_gain: float
    offset: float
    causal: bool
    pooling: str

    def advice(self, samples: Samples) -> Advice:
        if self.causal and self.pooling == "first" and not isinstance(samples, PerToken):
            template = "With {} the first token sees no other: use {}."
            blind = compose(template, option("causal", True), option("pooling", "last"))
            return ADVICE._replace(nearly_constant=blind)
        return ADVICE

    def read(self, samples: Samples, name: str) -> tuple[IntArray, IntArray | None, Vectors]:
        """The `offsets` and `places` of a `PackedBatch`, and the tokens with their offset."""
        given = sequences_of(samples)
        if (
            self.offset == 0
            and (zero := np.flatnonzero(normalise(rows_of(given).copy()) == 0)).size
        ):
            sequence = owners_of(given.offsets, zero)[0]
            message = compose(
                "Token {} of {} is zero, so with {} a transformer cannot normalise it. "
                "Use another offset, or if it is padding, {}.",
                *(zero[0] - given.offsets[sequence], sample_name(sequence, name)),
                option("offset", 0),
                worded("Sequences.from_padded", "leave it out"),
            )
            raise InputError(message)
        sequences, places, _ = unpacked(samples)
        tokens, offsets = with_offset(rows_of(sequences), self.offset), sequences.offsets.copy()
        if places is None and self.pooling != "mean":
            places = offsets[:-1] if self.pooling == "first" else offsets[1:] - 1
        return offsets, places, tokens
