"""The scaling and the position codes that a chosen kernel applies to raw tokens."""

import json

import numpy as np

from rfkernels._base.checks import FloatArray, bad_input, first_non_finite
from rfkernels._base.lookup import Embedding, Lookup, Vectors, appended
from rfkernels._base.samples import Samples, as_given, in_column_order, tokens_of
from rfkernels._base.sequences import rows_of, wrap_packed
from rfkernels._gram.batch import overflow
from rfkernels._simd.lookups import normalise
from rfkernels.exceptions import InputError, ParameterError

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
    d = tokens_of(samples).shape[1] or centre.size  # An empty list has no d.
    if centre.shape not in ((), (d,)):
        raise bad_input(name, f"has tokens of dimension d={d}, but the kernel has d={len(centre)}.")
    known = tuple(map(str, names)) or None
    contexts = as_given(in_column_order(samples, known, name, "the training data"))
    new = rows_of(contexts.sequences)
    new = new if isinstance(new, Lookup) else new.reshape(-1, d)
    if tokens != "given":
        new = _standardised(new, centre, scale)
    if tokens in ("unit", "bounded"):
        lengths = normalise(new)
        if tokens == "bounded":
            new = appended(new, np.ones((1, 1)), weights=1 / np.hypot(1, lengths))
    if positions:
        codes = position_codes(contexts.sequences.shape[1], _FREQUENCIES, wavelength)
        new = appended(new, positions * codes, contexts.positions())
    return contexts._replace(sequences=wrap_packed(new, contexts.sequences.offsets)).samples()


def _standardised(tokens: Vectors, centre: FloatArray | float, scale: FloatArray) -> Vectors:
    if isinstance(tokens, Lookup):
        if tokens.is_one_hot:
            raise InputError("This kernel was chosen for vectors, and the Tokens are one-hot.")
        tokens = tokens.compacted()  # Each token has one embedding, which takes the centre.
        parts = zip(tokens.tables, (centre, 0.0), strict=False)
        tables = (Embedding(_standardised(table.vectors, own, scale)) for table, own in parts)
        return Lookup(tokens.codes, tuple(tables))
    with np.errstate(all="ignore"):
        new = np.subtract(tokens, centre, dtype=np.float64)
        new /= scale
    if first_non_finite(new) is not None:
        raise overflow(new.dtype, "give the tokens in the units of the training data")
    return new
