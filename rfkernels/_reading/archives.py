"""Find the tokens, mask, labels and ids among the arrays of a file."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import real_array
from rfkernels._base.ids import Ids
from rfkernels._base.padding import padding_id
from rfkernels._base.sequences import Sequences, pack, with_ids
from rfkernels._base.tokens import Tokens, read_tokens
from rfkernels._io.arrays import UNNAMED, Arrays, Headers
from rfkernels._reading.request import Reading, ReadOptions, listing, quote, refusal
from rfkernels._runtime.memory import require_memory
from rfkernels.exceptions import FileError, InputError, ParameterError

# The array as stored, its float64 copy, and the kernel's queries, keys and their temporaries.
_BYTES_A_NUMBER = 40
_BYTES_A_TOKEN = 80

NAMES = {
    "tokens": ("tokens", "x", "embeddings", "last_hidden_state", "token_embeddings"),
    "mask": ("mask", "attention_mask"),
    "lengths": ("lengths",),
    "labels": ("y", "labels", "label", "targets", "target"),
    "ids": ("ids", "id"),
    "input_ids": ("input_ids",),
}
_ROLES = {name: role for role, names in NAMES.items() for name in names}
# What Hugging Face's tokenizers and models give besides.
UNUSED = (
    *("token_type_ids", "position_ids", "special_tokens_mask", "offset_mapping"),
    *("pooler_output", "sentence_embedding"),
)
COMPANIONS = (*UNUSED, *NAMES["mask"])  # Of a column of sequences.


def check_sizes(headers: Headers) -> None:
    needed = 0
    for header in headers.values():
        if len(header.shape) > 3:
            raise FileError(f"expected at most the axes (n, tokens, d), found {header.shape}")
        # An empty axis counts as one: shape (10**12, 0, 1) holds nothing, yet has 10**12 lengths.
        *axes, d = [max(n, 1) for n in header.shape] or [1]
        each = max(_BYTES_A_NUMBER, 5 * header.dtype.itemsize * (header.dtype.kind in "US"))
        needed += math.prod(axes) * (d * each + _BYTES_A_TOKEN)
    require_memory(needed, "Working on this input", "Split it into parts.")


def read_archive(arrays: Arrays, request: ReadOptions, *, is_in_order: bool) -> Reading:
    for name in ("columns", "window", "query_rows"):
        if getattr(request, name):
            raise refusal(f"`{name}` is for tables, not arrays", kind=ParameterError)
    found, rest, left_out = _assign_roles(arrays, request)
    if "tokens" not in found and (batch := _find_tokens(found, rest, request)) is not None:
        found["tokens"] = rest.pop(batch)
        if list(rest) == ["arr_1"] and _are_labels(rest["arr_1"], found):
            found["labels"] = rest.pop("arr_1")

    has_tokens, masks = {"tokens", "input_ids"} & {*found}, {"mask", "lengths"} & {*found}
    are_separate = all(a.ndim == 2 or a.shape[:-2] == (1,) for a in rest.values())
    if has_tokens and rest:  # Skipping a misspelt mask would pass padding off as tokens.
        template = "the role of {} is unknown. Call it 'mask' or 'lengths', or give `label` or `by`"
        raise refusal(template, listing(rest, 3), kind=FileError)
    if has_tokens and len(masks) < 2:
        X = _from_batch(found, request)
    elif rest and are_separate and not masks:
        X = _from_separate(rest, found, request, is_in_order)
        if not all(re.fullmatch(r"arr_\d+", name) for name in rest):  # As np.savez numbers them.
            found.setdefault("ids", np.array(list(rest)))
    else:
        template = (
            "expected 'tokens', alone or with 'mask' or 'lengths', or one (tokens, d) array for "
            "each sequence; found {}. `label` and `by` can name arrays of labels and ids"
        )
        raise refusal(template, listing(arrays, 4) or "nothing", kind=FileError)
    y, ids, groups = (_one_each(found, role, len(X)) for role in ("labels", "ids", "groups"))
    if y is not None and request.task == "regression":
        real_array(y, "labels")
    X, ids = (X, np.arange(len(X))) if ids is None else (with_ids(X, Ids(ids)), ids)
    return Reading(X, y, {"id": ids}, groups, left_out)


def _assign_roles(arrays: Arrays, request: ReadOptions) -> tuple[Arrays, Arrays, list[str]]:
    """The arrays whose names tell their role, by role; the others, by name; and the unused."""
    found, rest, left_out = {}, dict(arrays), []
    for role, argument in {"labels": "label", "ids": "by", "groups": "groups"}.items():
        given = getattr(request, argument)
        for name in given if isinstance(given, tuple) else [given] * (given is not None):
            if name not in arrays or role in found:
                template = f"`{argument}` is {{}}, but must be one of the arrays {{}}"
                raise refusal(template, quote(name), listing(arrays, 4), kind=ParameterError)
            found[role] = rest.pop(name, arrays[name])
    named = set(found)
    for name, array in list(rest.items()):
        role, is_text = _ROLES.get(name.lower(), ""), array.dtype.kind in "US" and name != "arr_1"
        if role in named or name in UNUSED:
            del rest[name]
        elif (is_text or array.ndim == 0) and role in ("", "tokens") and len(rest) + len(found) > 1:
            left_out.append(f"{quote(name)} (text or a single value)")
            del rest[name]
        elif role and role not in found:
            found[role] = rest.pop(name)
    return found, rest, left_out


def _find_tokens(found: Arrays, rest: Arrays, request: ReadOptions) -> str | None:
    """The name of the array that holds every sequence, if one does."""
    batches = [name for name, array in rest.items() if array.ndim == 3]
    if len(rest) != 1:
        return batches[0] if len(batches) == 1 else None
    [(name, array)] = rest.items()
    if name in (UNNAMED, "arr_0") or found.keys() & {"mask", "lengths"}:
        return name
    return name if (len(array) > 1 if batches else request.flat) else None


def _are_labels(array: NDArray[Any], found: Arrays) -> bool:
    """Whether the second array of ``np.savez(file, X, array)`` can be nothing else."""
    n, length = found["tokens"].shape[:2]
    fits = "labels" not in found and array.shape in ((n,), (n, 1))
    if fits and array.dtype.kind in "iu" and ((array >= 1) & (array <= length)).all():
        raise refusal("'arr_1' may hold labels or lengths. Say `label=arr_1`, or name it 'lengths'")
    return fits


def _from_separate(arrays: Arrays, found: Arrays, request: ReadOptions, is_in_order: bool) -> Any:
    try:
        X = pack([array.reshape(array.shape[-2:]) for array in arrays.values()], "arrays")
    except InputError as error:
        name = quote(list(arrays)[error.sample or 0])
        raise refusal("{} That is the array {}.", error, name) from None
    y = found.get("labels", np.empty(0))
    if request.label is None and y.dtype.kind == "f" and y.shape[1:] == X.shape[2:] != (1,):
        raise refusal("the labels look like one more sequence. If not, name them in `label`")
    parts = [re.fullmatch(r"(.*?)(\d+)(\D*)", name) for name in arrays]
    patterns = {part and (part[1], part[3], int(part[2]) - i) for i, part in enumerate(parts)}
    are_numbered = len(patterns) == 1 and all(each and each[2] in (0, 1) for each in patterns)
    if found and not (is_in_order or are_numbered):
        raise FileError(
            "a .safetensors file does not keep the order of its tensors, so the sequences "
            "cannot be paired with their labels or ids. Number them from 0, or use np.savez"
        )
    return X


def _from_batch(found: Arrays, request: ReadOptions) -> Sequences:
    ids, mask, lengths = map(found.get, ("input_ids", "mask", "lengths"))
    are_ids, tokens = "tokens" not in found, found["tokens" if "tokens" in found else "input_ids"]
    if tokens.dtype.kind in "US":
        raise FileError("expected real numbers as tokens, found text")
    if lengths is not None:
        is_padded = tokens.ndim + are_ids == 3
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or tokens.ndim + are_ids < 2:
            raise FileError("lengths must be integers, and the tokens (n, tokens, d) or (total, d)")
        longest = tokens.shape[is_padded]
        for at in np.flatnonzero((lengths < 1) | (lengths > longest)):
            raise FileError(f"lengths[{at}] is {lengths[at]}, not from 1 to {longest}")
        lengths = lengths.astype(np.int64)
        if not is_padded:
            if lengths.sum() != longest:
                raise FileError(f"lengths sum to {lengths.sum()}, but there are {longest} tokens")
            parts = np.split(tokens, lengths.cumsum()[:-1])
            return read_tokens(parts, "input_ids") if are_ids else Sequences(parts)
        if len(lengths) != len(tokens):
            raise FileError(f"there are {len(lengths)} lengths for {len(tokens)} sequences")
        mask = np.arange(longest) < lengths[:, np.newaxis]
        marks = ids if ids is not None and ids.shape == mask.shape else tokens
        mask = max(mask, mask[:, ::-1], key=lambda real: _blankness(marks[~real]))
    if mask is not None:
        return (Tokens if are_ids else Sequences).from_padded(tokens, mask)
    if ids is not None and ids.ndim == 2:
        refuse_padded_ids(ids)
    if are_ids:
        return read_tokens(tokens, "input_ids")
    return pack(tokens, "tokens", rows_are_sequences=request.flat)


def _blankness(values: NDArray[Any]) -> tuple[bool, bool]:
    """How much these look like padding, which is zero or NaN, or at least all one value."""
    return not np.nan_to_num(values).any(), values.size > 1 and (values == values.flat[0]).all()


def refuse_padded_ids(ids: NDArray[Any]) -> None:
    if (pad := padding_id(ids)) is not None:
        raise FileError(
            f"the input_ids look padded with {pad}. Save the 'attention_mask' with them, which is "
            "1 at real tokens"
        )


def _one_each(found: Arrays, role: str, n: int) -> Any:
    if (array := found.get(role)) is None:
        return None
    array = array[:, 0] if array.shape == (n, 1) else array
    if array.shape[:1] != (n,) or array.ndim > 1 + (role == "labels"):
        raise FileError(f"there are {n:,} sequences, but the {role} have shape {array.shape}")
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
