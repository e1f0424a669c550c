"""Arguments of estimators and kernels as JSON, with their arrays kept beside it."""

import inspect
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from rfkernels._base.checks import real_array
from rfkernels._io.arrays import Arrays
from rfkernels._kernels import class_named
from rfkernels._kernels.base import Kernel


def encode(value: object, name: str, arrays: Arrays) -> object:
    """Return the JSON form of `value`, adding any arrays in it to `arrays` under `name`."""
    if isinstance(value, np.generic):
        return float(value) if isinstance(value, np.floating) else value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):  # JSON would turn its keys into text.
        items = [[np.asarray(each).tolist() for each in item] for item in value.items()]
        if not all(map(_is_plain_pair, items)):
            raise ValueError(f"Only numbers or text can be saved in {name}. Use pickle.")
        return {"items": items}
    if callable(value) and not isinstance(value, Kernel):
        raise ValueError(
            f"A model file holds no code, so a kernel whose {name.rpartition('.')[2]} is a "
            "function of your own cannot be saved. Name a built-in one, or use pickle."
        )
    if not isinstance(value, Kernel):
        arrays[name] = real_array(value, name)
        return {"array": name}
    if type(value) is not class_named(type(value).__name__):
        raise ValueError(
            f"Only the built-in kernels can be saved, not {type(value).__name__}. Use pickle."
        )
    params = encode_all(value.get_params(deep=False), name, arrays)
    return {"kernel": type(value).__name__, "params": params}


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
        case {"kernel": str(name), "params": params} if kind := class_named(name):
            return construct(kind, params, arrays)
    raise ValueError(f"it holds a parameter that this version cannot read: {value!r:.80}")


def _is_plain_pair(item: object) -> bool:
    is_pair = isinstance(item, list) and len(item) == 2
    return is_pair and all(isinstance(each, int | float | str) for each in cast(list[object], item))


def construct(kind: type[Any], params: object, arrays: Arrays) -> Any:
    """Call `kind` with decoded arguments. Those that a file lacks keep their defaults."""
    if not isinstance(params, dict):
        raise ValueError(f"it lacks the parameters of its {kind.__name__}")
    try:
        inspect.signature(kind).bind(**params)
    except TypeError as error:
        raise ValueError(f"its {kind.__name__} has the wrong parameters ({error})") from None
    return kind(**{name: decode(value, arrays) for name, value in params.items()})
