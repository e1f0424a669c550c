"""The checked parameters of a transformer, and its input as both kinds of kernel take it."""

from typing import Any, NamedTuple, Self

import numpy as np

from rfkernels._base.checks import (
    FloatArray,
    IntArray,
    check_choice,
    check_flag,
    check_integer,
    check_real,
)
from rfkernels._base.parts import owners_of
from rfkernels._base.samples import PerToken, Samples, sequences_of, unpacked
from rfkernels._gram.batch import RESCALE, Advice
from rfkernels._kernels.attention.tokens import with_offset

ADVICE = Advice(
    overflow="lower score_scale, the gains or depth",
    nearly_diagonal=f"Raise offset or lower score_scale, or {RESCALE}.",
    nearly_constant=f"Lower depth or the gains, bring offset nearer to 0, or {RESCALE}.",
    uneven="Drop them, or lower score_scale or depth.",
)


class NetworkInput(NamedTuple):
    """Packed tokens with their offset, and where the outputs are read."""

    tokens: FloatArray
    offsets: IntArray
    places: IntArray | None  # The token that each sample is. With None, a sequence's mean.


class Architecture(NamedTuple):
    depth: int
    attention: str
    score_scale: float
    attention_gain: float
    mlp_gain: float
    offset: float
    causal: bool
    pooling: str

    @classmethod
    def of(cls, kernel: Any) -> Self:
        return cls(
            check_integer(kernel.depth, "depth", minimum=1),
            check_choice(kernel.attention, "attention", ("relu", "exp", "identity", "softmax")),
            check_real(kernel.score_scale, "score_scale", minimum=0),
            check_real(kernel.attention_gain, "attention_gain", minimum=0),
            check_real(kernel.mlp_gain, "mlp_gain", minimum=0),
            check_real(kernel.offset, "offset"),
            check_flag(kernel.causal, "causal"),
            check_choice(kernel.pooling, "pooling", ("mean", "first", "last")),
        )

    def advice(self, samples: Samples) -> Advice:
        if self.causal and self.pooling == "first" and not isinstance(samples, PerToken):
            blind = "With causal=True the first token sees no other: use pooling='last'."
            return ADVICE._replace(nearly_constant=blind)
        return ADVICE

    def read(self, samples: Samples, name: str) -> NetworkInput:
        given = sequences_of(samples)
        if self.offset == 0 and (zero := np.flatnonzero(~given.tokens.any(axis=1))).size:
            sequence = owners_of(given.offsets, zero)[0]
            raise ValueError(
                f"Token {zero[0] - given.offsets[sequence]} of sequence {sequence} of {name} is "
                "zero, so with offset=0 a transformer cannot normalise it. Use another offset, or "
                "if it is padding, Sequences.from_padded."
            )
        sequences, places, _ = unpacked(samples)
        tokens, offsets = with_offset(sequences.tokens, self.offset), sequences.offsets.copy()
        if places is None and self.pooling != "mean":
            places = offsets[:-1] if self.pooling == "first" else offsets[1:] - 1
        return NetworkInput(tokens, offsets, places)
