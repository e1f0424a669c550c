"""Declared parameters, and walks over the kernels that a kernel holds.

The walks use no recursion, since ``sum(kernels)`` nests as deeply as it is long.
"""

import copy
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, TypeGuard, TypeVar, dataclass_transform

import numpy as np

from rfkernels._base.checks import check_choice, check_integer, check_real
from rfkernels.exceptions import ParameterError

Check = Callable[[Any, str], Any]  # From a value and its name to the clean value, or an error.
Node = TypeVar("Node", bound="Parametrised")
Result = TypeVar("Result")

NO_DEFAULT = inspect.Parameter.empty
_DEEPEST = 100_000

positive = partial(check_real, minimum=0, exclusive=True)
non_negative = partial(check_real, minimum=0)
positive_integer = partial(check_integer, minimum=1)


def one_of(*choices: str) -> Check:
    return partial(check_choice, choices=choices)


class Parameter(NamedTuple):
    """A kernel's argument. Constructors only store it, and `check` runs on use."""

    name: str
    default: Any = NO_DEFAULT
    check: Check = lambda value, name: value
    largest_saved: int | None = None  # For a count that costs far more than the file it stands in.


def parameter(*, default: Any, check: Check, largest_saved: int | None = None) -> Any:
    """Declare an argument in a kernel's class body, as `dataclasses.field` does."""
    return dataclasses.field(
        default=dataclasses.MISSING if default is NO_DEFAULT else default,
        metadata={"check": check, "largest_saved": largest_saved},
    )


@dataclass_transform(eq_default=False, field_specifiers=(parameter,))
class Parametrised:
    """A class whose constructor and `parameters` follow from its `parameter` declarations."""

    parameters: tuple[Parameter, ...] = ()
    _declared: ClassVar[dict[str, Any]] = {}  # By name, the arguments of `parameter`.

    def __init_subclass__(cls) -> None:
        own = [name for name, value in vars(cls).items() if isinstance(value, dataclasses.Field)]
        if own:
            fields = dataclasses.fields(dataclasses.dataclass(eq=False, repr=False)(cls))  # type: ignore[arg-type]
            cls._declared = {each.name: each.metadata for each in fields}
        if own or "__init__" in vars(cls):
            # A constructor that is written out may have further arguments, which go unchecked.
            arguments = inspect.signature(cls).parameters
            names = [name for name in dict.fromkeys([*own, *arguments]) if name in arguments]
            cls.parameters = tuple(
                Parameter(name, arguments[name].default, **cls._declared.get(name, {}))
                for name in names
            )

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name, as scikit-learn estimators do.

        Parameters
        ----------
        deep : bool
            Add those of the kernels that this one holds, under names such as ``kernel__bias``, and
            those of its layers, as in ``layers__0__scale``.

        Returns
        -------
        dict
        """
        if not deep:
            return {each.name: getattr(self, each.name) for each in self.parameters}
        walk(self)  # Refuses a kernel that holds itself.
        params, waiting = dict[str, Any](), [("", self)]
        while waiting:
            prefix, kernel = waiting.pop()
            params |= {prefix + name: value for name, value in kernel.get_params(False).items()}
            parts = reversed((kernel._parts() | kernel._layers()).items())
            waiting += [(f"{prefix}{name}__", part) for name, part in parts]
        return params

    def set_params(self, **params: Any) -> Self:
        """Change the constructor's arguments by name, as scikit-learn estimators do.

        Parameters
        ----------
        **params
            New values for any of the names in `get_params`. They are checked on use.

        Returns
        -------
        kernel
            This one.
        """
        # Short paths go first, so that `kernel__bias` reaches a `kernel` set in the same call.
        for key in sorted(params, key=lambda key: key.count("__")):
            *path, name = re.split(r"__(?!\d)", key)
            holder: Parametrised | None = self
            for step in path:
                holder = holder and (holder._parts().get(step) or holder._own_layer(step))
            if holder is None or name not in holder.get_params(deep=False):
                known = brief(sorted(self.get_params(), key=lambda key: (key.count("__"), key)))
                message = f"{self._name} has no parameter {key!r}; its parameters are {known}."
                raise ParameterError(message, argument=key)
            setattr(holder, name, params[key])
        return self

    def __repr__(self) -> str:
        shown = [f"{name}={text}" for name, text in self._changed(self.get_params(False)).items()]
        return f"{self._name}({', '.join(shown)})"

    @property
    def _name(self) -> str:
        """Its name in messages, fingerprints and model files."""
        return type(self).__name__

    def _parts(self) -> dict[str, Any]:
        """The kernels that it holds directly, by parameter."""
        values = self.get_params(deep=False)
        return {name: value for name, value in values.items() if isinstance(value, Parametrised)}

    def _layers(self) -> dict[str, Any]:
        """The layers in its lists, under names such as ``layers__0``."""
        lists = (item for item in self.get_params(deep=False).items() if are_layers(item[1]))
        return {f"{name}__{i}": each for name, layers in lists for i, each in enumerate(layers)}

    def _own_layer(self, key: str) -> "Parametrised | None":
        """Put a copy in a layer's place and return it, since ``[layer] * 2`` holds one twice."""
        if (layer := copy.copy(self._layers().get(key))) is not None:
            name, place = key.split("__")
            setattr(self, name, layers := list(getattr(self, name)))
            layers[int(place)] = layer
        return layer

    def _changed(self, values: dict[str, Any]) -> dict[str, str]:
        """The text of each of these values that is not its parameter's default."""
        defaults = {each.name: repr(each.default) for each in self.parameters}
        texts = {
            name: f"<array of shape {value.shape}>"
            if isinstance(value, np.ndarray) and value.ndim
            else repr(value)
            for name, value in values.items()
        }
        return {name: text for name, text in texts.items() if text != defaults[name]}

    def _checked(self) -> Self:
        """A shallow copy with clean values."""
        twin = copy.copy(self)
        for name, declared in self._declared.items():
            setattr(twin, name, declared["check"](getattr(self, name), name))
        return twin


def are_layers(value: object) -> TypeGuard[Sequence[Parametrised]]:
    return isinstance(value, list | tuple) and all(isinstance(v, Parametrised) for v in value)


def brief(value: object) -> str:
    """A `repr` for a message, cut short if it is that of a long sum."""
    return textwrap.shorten(repr(value), 400, placeholder=" ...")


def step_of(kernel: Parametrised) -> tuple[str, dict[str, Any]]:
    """A kernel's name, and its parameters that are no kernels."""
    parts = kernel._parts()
    return kernel._name, {k: v for k, v in kernel.get_params(deep=False).items() if k not in parts}


def walk(kernel: Node, enter: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """`kernel` and all that it holds, in postfix order. Only those that pass `enter` are opened."""
    nodes, waiting = [], [(kernel, 0)]
    while waiting:
        node, depth = waiting.pop()
        if depth > _DEEPEST:
            raise ParameterError(f"A {kernel._name} holds itself as a parameter.")
        nodes.append(node)
        if enter(node):
            waiting += [(part, depth + 1) for part in node._parts().values()]
    return nodes[::-1]


def fold(
    kernel: Node,
    combine: Callable[[Node, dict[str, Result]], Result],
    enter: Callable[[Node], bool] = lambda node: True,
) -> Result:
    """Compute a result for each kernel of the `walk`, from those of its parts."""
    results: list[Result] = []
    for node in walk(kernel, enter):
        names = list(node._parts()) if enter(node) else []
        start = len(results) - len(names)
        results[start:] = [combine(node, dict(zip(names, results[start:], strict=True)))]
    return results[0]
