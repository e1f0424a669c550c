"""The format of model files: one uncompressed ``.npz`` of plain arrays, with a JSON header.

Every name in quotes here is part of the format, whatever the classes call their fields.
"""

import inspect
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from rfkernels import __version__
from rfkernels._base.checks import FloatArray, check_integer, real_array
from rfkernels._base.columns import Columns
from rfkernels._base.parts import offsets_of
from rfkernels._base.samples import unpacked
from rfkernels._base.sequences import Sequences, from_packed
from rfkernels._base.symbols import read_embedding, read_symbols, sequences_in
from rfkernels._base.tokens import Spelling, Tokens
from rfkernels._io.arrays import Arrays, read_arrays, write_arrays
from rfkernels._io.files import PathLike
from rfkernels._kernels import class_named
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.combined import Wrapper, assemble
from rfkernels._kernels.operations import OPERATIONS
from rfkernels._kernels.parameters import Parametrised, are_layers, step_of, walk
from rfkernels._runtime.memory import require_memory
from rfkernels.exceptions import FileError, UnsupportedError

FORMAT = "rfkernels-model"
VERSION = 3

PLAIN_KINDS = "biufSU"
# These belong to a machine, not to a model, so a file has no say in them.
MACHINE_SETTINGS = ("n_jobs", "cache_dir", "client")
# The fields of a `Solution` that are one number each, or None.
SCORES = ("log_likelihood", "residual", "trace_left_out")

_BY_TARGET = ("coef", "intercept", "alpha", "squared_norm", "feature_coef", "amplitude")
# The attributes that are saved, of any estimator that has them, without their outer underscores.
_LEARNED = (
    *("feature_names_in_", "classes_", "mean_", "scale_", "_rounding", "landmarks_"),
    *("_triangle", "trace_left_out_", "values_", "loss_", "duality_gap_", "n_iter_"),
)
# Classes that version 2 names, and that are now one operation with another.
_MERGED = {
    "SampledTangent": "TangentKernel",
    "TransformerTangent": "TangentKernel",
    "FiniteTransformer": "FiniteKernel",
}
_LONGEST_HEADER = 2**20
_MOST_ARRAYS = 1024
_COPIES = 3  # The array as read, in this machine's byte order, and what validating it takes.


class Record(NamedTuple):
    """What a file holds of one estimator. Each array is checked as it is taken."""

    header: dict[str, Any]
    arrays: Arrays

    def take(self, name: str, kinds: str, *shape: int | None) -> NDArray[Any]:
        """An array of the expected type and shape, in which None is any positive length."""
        if (array := self.arrays.get(name)) is None:
            raise FileError(f"it lacks the array {name!r}")
        fits = array.ndim == len(shape) and all(
            found == wanted if wanted else found > 0
            for found, wanted in zip(array.shape, shape, strict=True)
        )
        if not fits or array.dtype.kind not in kinds:
            raise FileError(f"its array {name!r} has type {array.dtype} and shape {array.shape}")
        return array

    def finite(self, name: str, *shape: int | None) -> FloatArray:
        return real_array(self.take(name, "f", *shape), name)

    def number(self, name: str) -> float | None:
        return float(self.take(name, "f")) if name in self.arrays else None

    def columns(self, count: int) -> Columns:
        if "feature_names_in" not in self.arrays:
            return None
        return tuple(self.take("feature_names_in", "U", count).tolist())


def record_of(estimator: Any) -> Record:
    """A fitted estimator's class, arguments and learned state."""
    state = vars(estimator)
    header: dict[str, Any] = {"estimator": type(estimator).__name__}
    header |= {"held_zeros": state.get("_held_zeros"), "form": state.get("_form")}
    values = {name.strip("_"): state.get(name) for name in _LEARNED}
    values["names"], training = state.get("_names_in") or None, state.get("_training")
    if fitted := state.get("_fitted"):
        solution, training = fitted.solution, fitted.training
        values |= {name: getattr(solution, name) for name in ("support", *_BY_TARGET, *SCORES)}
        values |= {"weights": fitted.weights, "calibration": fitted.calibration}
        values |= zip(error_names(fitted.solver), fitted.errors, strict=True)
        values["unit"] = None if solution.unit == 1 else solution.unit
        header |= {name: getattr(fitted, name) for name in ("solver", "fit_intercept", "flat")}
    if training:
        _check_limits(training.kernel)
        sequences, values["places"], values["n_queries"] = unpacked(training.samples)
        values |= _arrays_of(sequences)
        values["choices"] = training.batch.resolution or None
    arrays = {name: _plain(value, name) for name, value in values.items() if value is not None}

    params = estimator.get_params(deep=False)
    for name, value in params.items():
        if name in MACHINE_SETTINGS or isinstance(value, np.random.RandomState):
            params[name] = None
    header["params"] = encode_all(params, "params", arrays)
    if fitted or training:
        header["kernel"] = encode(training.kernel if training else "precomputed", "kernel", arrays)
    return Record(header, arrays)


def _arrays_of(sequences: Sequences) -> dict[str, Any]:
    if not isinstance(sequences, Tokens):
        return {"tokens": sequences.tokens, "lengths": sequences.lengths}
    symbols, places, embeddings, positions, _ = Spelling.of(sequences)
    # As JSON, since in an array of text every word would take the room of the longest.
    arrays: dict[str, Any] = {"lengths": sequences.lengths}
    arrays["symbols"] = json.dumps(symbols.tolist()).encode()
    if embeddings:
        arrays["embeddings"] = embeddings.vectors
        if embeddings.symbols is not None:
            arrays["vocabulary"] = json.dumps(embeddings.symbols.tolist()).encode()
    return arrays | ({"positions": positions.vectors, "position_rows": places} if positions else {})


def decode_sequences(record: Record, count: int | None) -> Sequences:
    """The training sequences, which must be `count` if that is given."""

    def symbols_in(name: str) -> NDArray[Any]:
        return read_symbols(sequences_in([json.loads(record.take(name, "S").item())], name), name)[
            0
        ]

    is_dense = "symbols" not in record.arrays
    tokens = record.take("tokens", "f", None, None) if is_dense else symbols_in("symbols")
    lengths = record.take("lengths", "i", count)
    if lengths.min() < 1 or lengths.max() > len(tokens) or lengths.sum() != len(tokens):
        raise FileError("its lengths do not add up to its tokens")
    if is_dense:
        return from_packed(tokens, lengths, "its tokens", record.columns(tokens.shape[1]))
    spelling = Spelling(tokens, np.full(len(tokens), -1))
    if "embeddings" in record.arrays:
        table: Any = record.take("embeddings", "f", None, None)
        spelling = spelling._replace(columns=record.columns(table.shape[1]))
        if "vocabulary" in record.arrays:
            table = dict(zip(symbols_in("vocabulary").tolist(), table, strict=True))
        spelling = spelling._replace(embeddings=read_embedding(table, "its embeddings"))
    if "positions" in record.arrays:
        table = read_embedding(record.take("positions", "f", None, None), "its positions")
        places = record.take("position_rows", "i", len(tokens))
        spelling = spelling._replace(places=places, positions=table)
    return spelling.tokens(offsets_of(lengths), "its symbols")


def error_names(solver: str) -> tuple[str, ...]:
    own = "loo_error" if solver in ("direct", "primal") else "holdout_error"
    return own, "standard_error", "baseline_error"


def _plain(value: object, name: str) -> NDArray[Any]:
    """An array that needs no pickle. Labels and names may come as objects."""
    given = np.asarray(value)
    array = np.array(given.tolist()) if given.dtype == object else given
    is_changed = array is not given and array.tolist() != given.tolist()
    if array.dtype.kind not in PLAIN_KINDS or is_changed:
        raise UnsupportedError(f"Only numbers or text can be saved as {name}_. Use pickle.")
    return array


def write_record(path: PathLike, record: Record) -> None:
    envelope = {"format": FORMAT, "version": VERSION, "written_by": __version__}
    header = json.dumps(envelope | record.header | {"arrays": sorted(record.arrays)}).encode()
    if len(header) > _LONGEST_HEADER or len(record.arrays) >= _MOST_ARRAYS:
        raise UnsupportedError(
            f"A model file holds at most {_MOST_ARRAYS:,} arrays and {_LONGEST_HEADER:,} bytes of "
            "settings, and this model has more. Use pickle."
        )
    write_arrays(path, record.arrays | {"header": np.array(header)})


def read_record(path: str) -> Record:
    def require_room(headers: object) -> None:
        require_memory(_COPIES * os.path.getsize(path), f"Loading {path}", "Free some memory.")

    # Without compression, the size of the file bounds the memory taken.
    arrays = read_arrays(path, PLAIN_KINDS, require_room, compressed=False, most=_MOST_ARRAYS)
    return Record(_header(arrays), arrays)


def _header(arrays: Arrays) -> dict[str, Any]:
    text = arrays.get("header")
    header = None
    if text is not None and text.dtype.kind == "S" and text.shape == ():
        if text.nbytes > _LONGEST_HEADER:
            raise FileError(f"its header is longer than the limit of {_LONGEST_HEADER:,} bytes")
        try:
            header = json.loads(text.item())
        except ValueError:
            raise FileError("its header is damaged") from None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise FileError("it is not an rfkernels model file")
    version = check_integer(header.get("version"), "its format version", minimum=1)
    if version > VERSION:
        raise FileError(
            f"it is in format version {version}, and rfkernels {__version__} reads up to version "
            f"{VERSION}. Upgrade rfkernels"
        )
    # A zip file's index has no checksum, so damage there can hide an optional array.
    if header.get("arrays") != sorted(arrays.keys() - {"header"}):
        raise FileError("it does not hold the arrays that its header lists")
    return header


def encode(value: object, name: str, arrays: Arrays) -> object:
    """Return the JSON form of `value`, adding any arrays in it to `arrays` under `name`."""
    if isinstance(value, np.generic):
        return float(value) if isinstance(value, np.floating) else value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):  # JSON would turn its keys into text.
        items = [[np.asarray(each).tolist() for each in item] for item in value.items()]
        if not all(map(_is_plain_pair, items)):
            raise UnsupportedError(f"Only numbers or text can be saved in {name}. Use pickle.")
        return {"items": items}
    if callable(value) and not isinstance(value, Kernel):
        raise UnsupportedError(
            f"A model file holds no code, so a kernel whose {name.rpartition('.')[2]} is a "
            "function of your own cannot be saved. Name a built-in one, or use pickle."
        )
    if are_layers(value):
        return {"layers": [_encode_step(v, f"{name}.{i}", arrays) for i, v in enumerate(value)]}
    if not isinstance(value, Kernel):
        arrays[name] = real_array(value, name)
        return {"array": name}
    # In postfix order, since the nested form of a long sum would be too deep for JSON.
    steps = [_encode_step(node, f"{name}.{i}", arrays) for i, node in enumerate(walk(value))]
    return steps[0] if len(steps) == 1 else {"postfix": steps}


def _encode_step(kernel: Parametrised, prefix: str, arrays: Arrays) -> object:
    name, settings = step_of(kernel)
    if not isinstance(kernel, Wrapper) and type(kernel) is not class_named(name):
        raise UnsupportedError(
            f"Only the built-in kernels and layers can be saved, not {name}. Use pickle."
        )
    return {"kernel": name, "params": encode_all(settings, prefix, arrays)}


def encode_all(params: dict[str, Any], prefix: str, arrays: Arrays) -> dict[str, object]:
    return {name: encode(value, f"{prefix}.{name}", arrays) for name, value in params.items()}


def decode(value: object, arrays: Arrays) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case {"array": str(name)} if name in arrays:
            return real_array(arrays[name], name)
        case {"items": list(items)} if all(map(_is_plain_pair, items)):
            return dict(items)
        case {"layers": list(steps)}:
            return [_decode_step(step, arrays) for step in steps]
        case {"postfix": list(steps)}:
            return assemble(_decode_step(step, arrays) for step in steps)
    return assemble([_decode_step(value, arrays)])


def _decode_step(step: object, arrays: Arrays) -> Kernel | tuple[str, dict[str, Any]]:
    """A kernel, or an operation. Before version 3, an operation's parameters held its parts."""
    match step:
        case {"kernel": str(name), "params": params} if kind := class_named(name):
            return cast(Kernel, construct(kind, params, arrays))
        case {"kernel": str(name), "params": dict(params)} if name in OPERATIONS | _MERGED:
            return _MERGED.get(name, name), {k: decode(v, arrays) for k, v in params.items()}
    raise FileError(f"it holds a parameter that this version cannot read: {step!r:.80}")


def _is_plain_pair(item: object) -> bool:
    is_pair = isinstance(item, list) and len(item) == 2
    return is_pair and all(isinstance(each, int | float | str) for each in cast(list[object], item))


def construct(kind: type[Any], params: object, arrays: Arrays) -> Any:
    """Call `kind` with decoded arguments. Those that a file lacks keep their defaults."""
    if not isinstance(params, dict):
        raise FileError(f"it lacks the parameters of its {kind.__name__}")
    try:
        inspect.signature(kind).bind(**params)
    except TypeError as error:
        raise FileError(f"its {kind.__name__} has the wrong parameters ({error})") from None
    return kind(**{name: decode(value, arrays) for name, value in params.items()})


def decode_kernel(record: Record) -> Kernel:
    if not isinstance(kernel := decode(record.header.get("kernel"), record.arrays), Kernel):
        raise FileError("it names no kernel")
    _check_limits(kernel)
    return kernel


def _check_limits(kernel: Kernel) -> None:
    for node in walk(kernel):
        for name, _, check, limit in node.parameters:
            if limit and (value := check(getattr(node, name), name) or 0) > limit:
                message = f"a model file allows a {name} of at most {limit:,}, not {value:,}"
                raise UnsupportedError(message, argument=name)
