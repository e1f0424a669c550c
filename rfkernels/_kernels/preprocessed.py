"""The scaling and the position codes that a chosen kernel applies to raw tokens."""

import json

import numpy as np

from rfkernels._base.checks import FloatArray, bad_input, first_non_finite
from rfkernels._base.samples import Samples, as_given, in_column_order
from rfkernels._base.sequences import wrap_packed
from rfkernels._gram.batch import overflow
from rfkernels._simd.products import normalise
from rfkernels.exceptions import ParameterError

SCALINGS = ("given", "standardised", "unit", "bounded")
# One cosine and one sine of this wavelength tell a token from its neighbours, and left from right.
SHORTEST_WAVELENGTH = 4.0
_FREQUENCIES = 4


def position_codes(length: int, n_frequencies: int, longest_wavelength: float) -> FloatArray:
    """A unit row for each position. The inner product of two depends only on their distance."""
    frequencies = 2 * np.pi / np.geomspace(longest_wavelength, SHORTEST_WAVELENGTH, n_frequencies)
    angles = np.outer(np.arange(length), frequencies)
    return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) / n_frequencies**0.5)


def preprocess(
    samples: Samples,
    name: str,
    *,
    tokens: str,
    positions: float,
    centre: FloatArray,
    scale: FloatArray,
    wavelength: float,
    columns: str,
) -> Samples:
    """Scale the tokens, and append codes of length `positions`. `columns` are names, in JSON.

    A "bounded" token is the "unit" one, with a further coordinate that tells its length.
    """
    names = json.loads(columns)
    if centre.ndim > 1 or scale.shape != centre.shape or not isinstance(names, list):
        raise ParameterError(
            "centre and scale must be two numbers or two vectors, and columns a list."
        )
    d = samples.shape[-1] or centre.size  # An empty list has no d.
    if centre.shape not in ((), (d,)):
        raise bad_input(name, f"has tokens of dimension d={d}, but the kernel has d={len(centre)}.")
    known = tuple(map(str, names)) or None
    contexts = as_given(in_column_order(samples, known, name, "the training data"))
    new, offsets = contexts.sequences.tokens.reshape(-1, d), contexts.sequences.offsets
    if tokens != "given":
        with np.errstate(all="ignore"):
            new = (new - centre) / scale
        if first_non_finite(new) is not None:
            raise overflow(new.dtype, "give the tokens in the units of the training data")
    if tokens in ("unit", "bounded"):
        lengths = normalise(new)
        new = new if tokens == "unit" else np.column_stack([new, 1 / np.hypot(1, lengths)])
    if positions:
        codes = position_codes(contexts.sequences.shape[1], _FREQUENCIES, wavelength)
        new = np.hstack([new, positions * codes[contexts.positions()]])
    return contexts._replace(sequences=wrap_packed(new, offsets)).samples()
