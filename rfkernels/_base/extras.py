"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module_name: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ImportError(
            f"This needs {module_name.partition('.')[0]}, from the {extra!r} extra of rfkernels. "
            f'In a clone of rfkernels, run: pip install ".[{extra}]"'
        ) from error
