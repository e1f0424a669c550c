"""Tell padding, with zeros or with an id, from tokens that are data."""

from typing import Any, NamedTuple

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, RealArray
from rfkernels._base.messages import compose, worded
from rfkernels.exceptions import InputError

_LEAST_ODDS = 1000  # Against as many zero tokens lying all at one end by chance.
_SHARE_AT_ONE_END = 0.9  # The other zero tokens may be unknown words.


class Unpadded(np.ndarray[Any, np.dtype[np.float64]]):
    """A transformer's array, whose zero tokens the next step takes as data. So are its slices."""

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return array.view(Unpadded) if array.ndim == 3 else array[()]  # A sum is a plain number.


def has_zeros(tokens: FloatArray) -> bool:
    return not (tokens[..., :1].all() or tokens.any(axis=-1).all())  # The first is quick.


def unpadded(tokens: FloatArray) -> FloatArray:
    return tokens.view(Unpadded) if has_zeros(tokens) else tokens


class Padding(NamedTuple):
    """Zero tokens at one end of an array. Whatever uses the array decides whether they are data."""

    name: str
    is_evident: bool  # Even with no training data to compare with.

    def refuse(self, held_zeros: bool | None) -> None:
        """`held_zeros` is whether the training data had a zero token, or None if there are none."""
        if held_zeros is False or (held_zeros is None and self.is_evident):
            name = self.name
            message = compose(
                "The sequences of {} look padded with zeros{}. To leave the zeros out, {}. To take "
                "them as real tokens, {}.",
                name,
                ", and the training data had no zero token" * (held_zeros is False),
                masking(name, f"np.any({name}, axis=2)"),
                worded(f"pass Sequences({name})", "save a 'mask' that is true everywhere"),
            )
            raise InputError(message, argument=name)


def masking(name: str, mask: str) -> str:
    python = f"pass Sequences.from_padded({name}, {mask})"
    return worded(python, "save a 'mask' or 'lengths' with them")


def find_padding(tokens: FloatArray, name: str) -> Padding | None:
    """Look at an (n, tokens, d) array. One zero token, or scattered ones, are no padding."""
    if tokens.size == 0 or not (has_zeros(tokens[:, 0]) or has_zeros(tokens[:, -1])):
        return None
    real = np.asarray(tokens.any(axis=2))
    real = real[real.any(axis=1)]
    # A blank query throughout, first or last, may be a design.
    inner = real[:, 0 if real[:, 0].any() else 1 : None if real[:, -1].any() else -1]
    is_evident = inner.shape[1] ** min(_at_one_end(inner), 64) > _LEAST_ODDS
    return Padding(name, is_evident) if is_evident or _at_one_end(real) > 1 else None


def _at_one_end(real: BoolArray) -> int:
    """The number of zero tokens at one end, if that is nearly all of them, and else 0."""
    count = max(np.sum(~np.logical_or.accumulate(each, axis=1)) for each in (real, real[:, ::-1]))
    return int(count) if count > _SHARE_AT_ONE_END * np.count_nonzero(~real) else 0


def padding_id(ids: RealArray, *, if_evident: bool = False) -> int | None:
    """The id that stands in runs at one end of the rows of an array, and hardly elsewhere."""
    if not ids.size or (if_evident and any((np.diff(x) >= 0).all() for x in (ids, ids[:, ::-1]))):
        return None  # Sorted rows have such runs too.
    for each in ids, ids[:, ::-1]:
        ends, counts = np.unique(each[:, 0], return_counts=True)
        is_pad = each == (pad := ends[counts.argmax()])
        runs = np.logical_and.accumulate(is_pad, axis=1).sum(axis=1)
        if if_evident:
            has_runs = np.ptp(runs) > 0 and np.sum(runs > 1) > 2
        else:
            has_runs = runs.max() > 1 or pad == 0 == runs.min()  # Unlike a full stop.
        if has_runs and runs.sum() > _SHARE_AT_ONE_END * is_pad.sum():
            return int(pad)
    return None
