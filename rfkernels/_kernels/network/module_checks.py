"""Checks that a PyTorch module is as its constructor left it, with independent weights."""

import itertools
import math
import re
from typing import Any

import numpy as np

from rfkernels._base.checks import (
    FloatArray,
)
from rfkernels.exceptions import UnsupportedError

CHANCE = 7.0  # Standard errors, beyond which a statistic is no accident.
_CORNER = 256  # Rows and columns of a matrix that are tested for independence.
_HARMLESS = "^_|^p$|dropout|training|inplace|checkpointing|affine"  # Of a module's attributes.


def expressible(condition: object, what: str, remedy: str = "") -> None:
    if not condition:
        message = f"from_torch cannot express {what}. {remedy}".strip()
        raise UnsupportedError(message, argument="module_or_config")


def check_parts(model: Any, fresh: Any, remedy: str = "") -> None:
    """Refuse parts, settings and hooks that a newly built model does not have."""
    found, built = (dict(each.named_modules(remove_duplicate=False)) for each in (model, fresh))
    for name in sorted(found.keys() | built.keys()):
        expressible(name in found, f"a model without {name}", remedy)
        part, twin, where = found[name], built.get(name), name or "the model"
        is_same = type(part) is type(twin) or (not name and type(twin).__name__ == "ModuleDict")
        expressible(is_same, f"a {type(part).__name__} as {where}", remedy)
        for key, value in vars(twin).items():
            if isinstance(value, int | float | tuple | None) and not re.search(_HARMLESS, key):
                expressible(
                    getattr(part, key, None) == value, f"a changed {key} in {where}", remedy
                )
        hooks = [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
        is_hooked = not all(str(hook.__module__).startswith("transformers.") for hook in hooks)
        expressible(
            not is_hooked and "forward" not in vars(part), f"a hook on {where}", "Remove it."
        )


def deviations(model: Any, remedy: str) -> dict[str, tuple[float, int]]:
    """The standard deviation and size of each matrix, all checked to look newly drawn."""
    found, heads = dict[str, tuple[float, int]](), dict[str, FloatArray]()
    for name, weight in model.named_parameters(remove_duplicate=False):
        weight, owner = weight.detach().float(), model.get_submodule(name.rpartition(".")[0])
        expressible(weight.dim() <= 2, f"{name}, an extra key or value")
        if name.endswith(("linear1.bias", "linear2.bias")):  # Drawn like one more column.
            limit = owner.weight.detach().float().square().mean() * (4 + owner.in_features / 100)
            expressible(weight.square().mean() <= limit, f"{name}, which is too large", remedy)
        elif weight.dim() == 1:
            start = float(name.endswith("weight"))
            expressible((weight == start).all(), f"{name}, which has moved from {start:g}", remedy)
        else:
            if (padding := getattr(owner, "padding_idx", None)) is not None:
                weight = weight[np.arange(len(weight)) != padding]
            labels = [f"{name}[{x}]" for x in "qkv"] if "in_proj" in name else [name]
            for label, matrix in zip(labels, weight.chunk(len(labels)), strict=True):
                squares = [matrix.norm(dim=axis).cpu().double().numpy() ** 2 for axis in (0, 1)]
                found[label] = (std := math.sqrt(squares[0].sum() / matrix.numel())), matrix.numel()
                if std != 0:
                    corner = matrix[:_CORNER, :_CORNER].cpu().double().numpy() / std
                    is_drawn = _looks_drawn(corner, [each / std**2 for each in squares])
                    expressible(
                        is_drawn, f"{label}, whose entries are no independent draws", remedy
                    )
                    heads[label] = corner.ravel()[:1024]
    for (a, x), (b, y) in itertools.combinations(heads.items(), 2):
        if len(x) == len(y) > 8:
            is_copy = abs(x @ y) > min(CHANCE / len(x) ** 0.5, 0.9999) * (x @ x * (y @ y)) ** 0.5
            expressible(not is_copy, f"{b}, which is a copy of {a} and so not independent", remedy)
    return found


def _looks_drawn(corner: FloatArray, squares: list[FloatArray]) -> bool:
    """Test the mean, the spread of singular values, and the squared norms of columns and rows."""
    (rows, columns), gram = corner.shape, corner @ corner.T
    overlaps = (np.sum(gram**2) - np.sum(gram.diagonal() ** 2)) / columns
    spread = (overlaps + 1) / (rows * (rows - 1) + 1) / np.mean(corner**2) ** 2
    are_even = (
        np.abs(np.cbrt(each / len(other)) - 1).max() < (CHANCE + 1) * math.sqrt(2 / 9 / len(other))
        for each, other in itertools.permutations(squares)  # Cube roots of these are about normal.
    )
    is_centred = abs(corner.mean()) * math.sqrt(corner.size) < CHANCE
    return bool(is_centred and abs(spread - 1) < 4 * CHANCE / min(rows, columns) and all(are_even))
