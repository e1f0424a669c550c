"""Find the tokens, mask, labels and ids among the arrays of a file."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import real_array
from rfkernels._base.ids import Ids
from rfkernels._base.messages import compose
from rfkernels._base.sequences import Sequences, from_packed, pack, with_ids
from rfkernels._io.arrays import UNNAMED, Arrays, Headers, read_arrays, read_safetensors
from rfkernels._reading.request import LabelledSequences, ReadOptions, keyword, listing, quote, warn
from rfkernels._runtime.memory import require_memory
from rfkernels.exceptions import FileError, InputError, ParameterError

# The array as stored, its float64 copy, and the kernel's queries, keys and their temporaries.
_BYTES_A_NUMBER = 40
_BYTES_A_TOKEN = 80

_NAMES = {
    "tokens": ("tokens", "x", "embeddings", "last_hidden_state", "token_embeddings"),
    "mask": ("mask", "attention_mask"),
    "lengths": ("lengths",),
    "labels": ("y", "labels", "label", "targets", "target"),
    "ids": ("ids", "id"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
# What Hugging Face's tokenizers and models give besides.
_UNUSED = (
    *("input_ids", "token_type_ids", "position_ids", "special_tokens_mask", "offset_mapping"),
    *("pooler_output", "sentence_embedding"),
)
_BY_POSITION = re.compile(r"arr_\d+")  # As np.savez names what it is given without a name.


def read_numpy(path: str, request: ReadOptions) -> LabelledSequences:
    return _interpret(read_arrays(path, "biufUS", check_sizes), request, is_in_order=True)


def read_tensors(path: str, request: ReadOptions) -> LabelledSequences:
    # The format does not keep the order of saving. Numbers in the names do.
    arrays = read_safetensors(path, check_sizes)
    names = sorted(arrays, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    return _interpret({name: arrays[name] for name in names}, request, is_in_order=False)


def check_sizes(headers: Headers) -> None:
    needed = 0
    for name, header in headers.items():
        if len(header.shape) > 3:
            raise FileError(
                f"expected at most the axes (n, tokens, d), found {len(header.shape)}"
                + f" in {quote(name)}" * bool(name)
            )
        # An empty axis counts as one: shape (10**12, 0, 1) holds nothing, yet has 10**12 lengths.
        *axes, d = [max(n, 1) for n in header.shape] or [1]
        each = max(_BYTES_A_NUMBER, 5 * header.dtype.itemsize * (header.dtype.kind in "US"))
        needed += math.prod(axes) * (d * each + _BYTES_A_TOKEN)
    require_memory(needed, "Working on this input", "Split it into parts.")


def _interpret(arrays: Arrays, request: ReadOptions, *, is_in_order: bool) -> LabelledSequences:
    if request.columns is not None:
        raise ParameterError(
            compose("{} is for tables, and this is a file of arrays", keyword("columns"))
        )
    found, rest = _assign_roles(arrays, request)
    if "tokens" not in found and (name := _find_tokens(found, rest, request)) is not None:
        found["tokens"] = rest.pop(name)
        if name == "arr_0" and list(rest) == ["arr_1"] and _are_labels(rest["arr_1"], found):
            found["labels"] = rest.pop("arr_1")

    names: list[str] = []
    if "tokens" in found and not rest and not {"mask", "lengths"} <= found.keys():
        X = _from_batch(found, request)
    elif rest and not found.keys() & {"tokens", "mask", "lengths"} and _are_sequences(rest):
        X, names = _from_separate(rest), list(rest)
        if "labels" in found and request.label is None and _is_like(found["labels"], X):
            template = "the labels look like one more sequence. If not, name them as {}"
            raise FileError(compose(template, keyword("label")))
        if found and not (is_in_order or _are_numbered(names)):
            raise FileError(
                "a .safetensors file does not keep the order of its tensors, so the sequences "
                "cannot be paired with their labels or ids. Number them from 0, or use np.savez"
            )
    elif "tokens" in found and rest:  # Skipping a misspelt mask would pass padding off as tokens.
        template = (
            "the role of {} is unknown. Beside the tokens there may be 'mask' or 'lengths', and "
            "the arrays that {} and {} name. Save it without the others"
        )
        raise FileError(compose(template, listing(rest, 3), keyword("label"), keyword("by")))
    else:
        template = (
            "expected 'tokens', alone or with 'mask' or 'lengths', or one (tokens, d) array for "
            "each sequence; found {}. {} and {} can name arrays of labels and ids"
        )
        held = listing(arrays, 4) or "nothing"
        raise FileError(compose(template, held, keyword("label"), keyword("by")))
    is_named = names and not all(map(_BY_POSITION.fullmatch, names))
    ids = found.get("ids", np.array(names) if is_named else np.arange(len(X)))
    y = _one_each(found["labels"], "labels", len(X), most_axes=2) if "labels" in found else None
    if y is not None and request.task == "regression":
        real_array(y, "labels")
    ids = _one_each(ids, "ids", len(X), most_axes=1)
    return LabelledSequences(with_ids(X, Ids(ids)) if is_named or "ids" in found else X, y, ids)


def _assign_roles(arrays: Arrays, request: ReadOptions) -> tuple[Arrays, Arrays]:
    """The arrays whose names tell their role, by role, and the others, by name."""
    found: Arrays = {}
    rest = dict(arrays)
    for role, asker, name in (("labels", "label", request.label), ("ids", "by", request.by)):
        if name is not None and name not in rest:
            held = "one array" if UNNAMED in arrays else f"the arrays {listing(arrays, 4)}"
            template = "{} is {}, but the file holds only {}"
            raise ParameterError(compose(template, keyword(asker), quote(name), held))
        if name is not None:
            found[role] = rest.pop(str(name))
    chosen, left_out = set(found), []
    for name, array in list(rest.items()):
        role = _ROLES.get(name.lower(), "")
        is_text = array.dtype.kind in "US" and name != "arr_1"
        is_no_mask = (is_text or array.ndim == 0) and role in ("", "tokens")
        if role in chosen or name in _UNUSED:
            del rest[name]
        elif is_no_mask and len(rest) + len(found) > 1:
            left_out.append(name)
            del rest[name]
        elif role and role not in found:
            found[role] = rest.pop(name)
    if left_out:
        warn(f"Left out the arrays {listing(left_out)}, which hold text or a single value.")
    return found, rest


def _find_tokens(found: Arrays, rest: Arrays, request: ReadOptions) -> str | None:
    """The name of the array that holds every sequence, if one does."""
    batches = [name for name, array in rest.items() if array.ndim == 3]
    if len(rest) != 1:
        return batches[0] if len(batches) == 1 else None
    [(name, array)] = rest.items()
    if name in (UNNAMED, "arr_0") or found.keys() & {"mask", "lengths"}:
        return name
    is_one_sequence = len(array) == 1 if batches else not request.rows_are_sequences
    return None if is_one_sequence else name


def _are_labels(array: NDArray[Any], found: Arrays) -> bool:
    """Whether the second array of ``np.savez(file, X, array)`` can be nothing else."""
    n = len(found["tokens"])
    if "labels" in found or array.shape not in ((n,), (n, 1)):
        return False
    if array.dtype.kind in "iu" and ((array >= 1) & (array <= found["tokens"].shape[1])).all():
        template = "'arr_1' may hold labels or lengths. Say {}, or save it as 'lengths'"
        raise FileError(compose(template, keyword("label", "arr_1")))
    return True


def _are_sequences(arrays: Arrays) -> bool:
    return all(a.ndim == 2 or (a.ndim == 3 and len(a) == 1) for a in arrays.values())


def _is_like(array: NDArray[Any], X: Sequences) -> bool:
    return array.dtype.kind == "f" and array.ndim == 2 and array.shape[1] == X.shape[2] > 1


def _are_numbered(names: list[str]) -> bool:
    """Whether the names differ only in a number that counts them, from 0 or from 1."""
    parts = [re.fullmatch(r"(.*?)(\d+)(\D*)", name) for name in names]
    numbers = [int(part[2]) for part in parts if part]
    is_count = numbers in (list(range(len(names))), list(range(1, len(names) + 1)))
    return is_count and len({(part[1], part[3]) for part in parts if part}) == 1


def _from_separate(arrays: Arrays) -> Sequences:
    try:
        return pack([a[0] if a.ndim == 3 else a for a in arrays.values()], "arrays")
    except InputError as error:
        if error.sample is None:
            raise
        name = quote(list(arrays)[error.sample])
        raise InputError(compose("{} That is the array {}.", error, name)) from None


def _from_batch(found: Arrays, request: ReadOptions) -> Sequences:
    tokens = found["tokens"]
    if tokens.dtype.kind in "US":
        raise FileError("expected real numbers as tokens, found text")
    if "mask" in found:
        return Sequences.from_padded(tokens, found["mask"])
    if "lengths" in found:
        return _cut_to_lengths(tokens, found["lengths"])
    return pack(tokens, "tokens", rows_are_sequences=request.rows_are_sequences)


def _cut_to_lengths(tokens: NDArray[Any], lengths: NDArray[Any]) -> Sequences:
    """Apply `lengths` to tokens padded at the end, (n, tokens, d), or packed, (total, d)."""
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu":
        raise FileError(
            f"lengths must be integers of shape (n,), got {lengths.dtype.name} {lengths.shape}"
        )
    if tokens.ndim not in (2, 3):
        raise FileError(f"tokens must have shape (n, tokens, d) or (total, d), got {tokens.shape}")
    longest = tokens.shape[-2]
    if len(wrong := np.flatnonzero((lengths < 1) | (lengths > longest))):
        raise FileError(f"lengths[{wrong[0]}] is {lengths[wrong[0]]}, not from 1 to {longest}")
    lengths = lengths.astype(np.int64)

    if tokens.ndim == 2:
        if lengths.sum() != len(tokens):
            raise FileError(f"lengths sum to {lengths.sum()}, but there are {len(tokens)} tokens")
        return from_packed(tokens, lengths, "tokens")
    if len(lengths) != len(tokens):
        raise FileError(f"there are {len(lengths)} lengths for {len(tokens)} sequences")
    return Sequences.from_padded(tokens, np.arange(longest) < lengths[:, np.newaxis])


def _one_each(array: NDArray[Any], what: str, n: int, most_axes: int) -> NDArray[Any]:
    if array.shape == (n, 1):
        array = array[:, 0]
    if array.shape[:1] != (n,) or array.ndim > most_axes:
        raise FileError(f"there are {n:,} sequences, but the {what} have shape {array.shape}")
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
