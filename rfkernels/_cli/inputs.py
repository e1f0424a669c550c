"""Read the command line's files of tokens, and its matrix for the bias."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, real_array
from rfkernels._base.sequences import Sequences, as_sequences, from_packed
from rfkernels._io.arrays import UNNAMED, Headers, read_arrays
from rfkernels._runtime.memory import require_memory

# The array as stored, its float64 copy, and the kernel's queries, keys and their temporaries.
_BYTES_A_NUMBER = 40
_BYTES_A_TOKEN = 80

_NUMBERS = "biuf"
_LAYOUTS = ([UNNAMED], ["tokens"], ["mask", "tokens"], ["lengths", "tokens"])


def read_tokens(path: str, rows_are_sequences: bool = False) -> Sequences:
    """Read tokens, and a mask or lengths if the file has them."""
    with _naming(path):
        arrays = read_arrays(path, _NUMBERS, _check_headers)
        tokens = arrays[UNNAMED if UNNAMED in arrays else "tokens"]
        if "mask" in arrays:
            return Sequences.from_padded(tokens, arrays["mask"])
        if "lengths" in arrays:
            return _cut_to_lengths(tokens, arrays["lengths"])
        return as_sequences(tokens, "tokens", rows_are_sequences=rows_are_sequences)


def read_matrix(path: str) -> FloatArray:
    def check(headers: Headers) -> None:
        if UNNAMED not in headers:
            raise ValueError("expected a .npy file with one matrix, found a .npz file")
        _check_headers(headers)

    with _naming(path):
        return real_array(read_arrays(path, _NUMBERS, check)[UNNAMED], "bias")


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Put a file's name on whatever goes wrong."""
    try:
        # A long double too large for float64 becomes inf, and is refused as such.
        with np.errstate(over="ignore", invalid="ignore"):
            yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except MemoryError as error:
        raise MemoryError(f"{path}: {error}") from None


def _check_headers(headers: Headers) -> None:
    # Strict, since skipping a misspelt mask would pass padding off as tokens.
    if sorted(headers) not in _LAYOUTS:
        found = ", ".join(repr(name[:40]) for name in list(headers)[:5]) or "nothing"
        raise ValueError(f"expected 'tokens', alone or with 'mask' or 'lengths'; found {found}")
    needed = 0
    for header in headers.values():
        if len(header.shape) > 3:
            raise ValueError(f"expected at most the axes (n, tokens, d), found {len(header.shape)}")
        # An empty axis counts as one: shape (10**12, 0, 1) holds nothing, yet has 10**12 lengths.
        *axes, d = [max(n, 1) for n in header.shape] or [1]
        needed += math.prod(axes) * (d * _BYTES_A_NUMBER + _BYTES_A_TOKEN)
    require_memory(needed, "Working on this input", "Split it into parts.")


def _cut_to_lengths(tokens: NDArray[Any], lengths: NDArray[Any]) -> Sequences:
    """Apply `lengths` to tokens padded at the end, (n, tokens, d), or packed, (total, d)."""
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu":
        raise ValueError(
            f"lengths must be integers of shape (n,), got {lengths.dtype.name} {lengths.shape}"
        )
    if tokens.ndim not in (2, 3):
        raise ValueError(f"tokens must have shape (n, tokens, d) or (total, d), got {tokens.shape}")
    longest = tokens.shape[-2]
    if len(wrong := np.flatnonzero((lengths < 1) | (lengths > longest))):
        raise ValueError(f"lengths[{wrong[0]}] is {lengths[wrong[0]]}, not from 1 to {longest}")
    lengths = lengths.astype(np.int64)

    if tokens.ndim == 2:
        if lengths.sum() != len(tokens):
            raise ValueError(f"lengths sum to {lengths.sum()}, but there are {len(tokens)} tokens")
        return from_packed(tokens, lengths, "tokens")
    if len(lengths) != len(tokens):
        raise ValueError(f"there are {len(lengths)} lengths for {len(tokens)} sequences")
    return Sequences.from_padded(tokens, np.arange(longest) < lengths[:, np.newaxis])
