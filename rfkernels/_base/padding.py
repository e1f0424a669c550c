"""Notice padding that comes without a mask, and would be taken for tokens."""

import warnings

import numpy as np

from rfkernels._base.checks import FloatArray

_LEAST_ODDS = 1000  # Against as many zero tokens lying all at one end by chance.
_MOST = 0.9  # The other zero tokens may be unknown words.


def warn_if_padded(tokens: FloatArray, name: str) -> None:
    """Judge an array of shape (n, tokens, d). Scattered blank tokens are data."""
    if tokens.size == 0 or (tokens[:, 0].any(axis=1) & tokens[:, -1].any(axis=1)).all():
        return
    real = np.asarray(tokens.any(axis=2))
    real = real[real.any(axis=1)]
    # A blank query throughout, first or last, is a design.
    real = real[:, 0 if real[:, 0].any() else 1 : None if real[:, -1].any() else -1]
    at_ends = [np.sum(~np.logical_or.accumulate(each, axis=1)) for each in (real, real[:, ::-1])]
    at_one_end = max(at_ends) > _MOST * np.count_nonzero(~real)
    if at_one_end and max(at_ends) * np.log(real.shape[1]) > np.log(_LEAST_ODDS):
        warnings.warn(
            f"{np.count_nonzero(~real.all(axis=1)):,} of the sequences of {name} look padded with "
            "zeros, which count as tokens. To leave them out, pass "
            f"Sequences.from_padded({name}, {name}.any(axis=2)). If they are data, a mask that is "
            "true everywhere says so.",
            stacklevel=2,
        )
