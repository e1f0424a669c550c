"""The one place that sets Numba's options."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import cpu
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba's cache watches only the file of the function it holds, not the files of its callees.
# Naming each entry after all the sources that hold loops keeps stale machine code out.
_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted([*_PACKAGE.glob("_simd/*.py"), *_PACKAGE.glob("_kernels/**/*.py")])
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]
# A private option, without which the loops are only slower.
_UNCOUNTED = {"_nrt": False} if hasattr(getattr(cpu, "CPUTargetOptions", None), "_nrt") else {}


def jit(function: Function, *, named_after: Callable[..., object] | None = None) -> Function:
    """Compile an entry point on first use: without the GIL, and cached where a folder allows.

    The cache tells the closures of one function apart only by what they are `named_after`.
    """
    function.__qualname__ = f"{(named_after or function).__qualname__}_{_DIGEST}"
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    enable_checked_cache(compiled)
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """Mark a piece of a loop. It may not allocate, so its arrays need no reference counts."""
    register_jitable(forceinline=True, error_model="numpy", **_UNCOUNTED)(function)
    return function


# Numba's cache on disk, made safe: whatever is wrong with it costs a compilation, and no more.
#
# Numba writes an index and then the code, and trusts both. A failed or racing write can so leave an
# index that points at other code. Here the code carries its own key and a checksum.


def enable_checked_cache(dispatcher: Any) -> None:
    """Give `dispatcher` a cache, if a folder allows and Numba's internals are as expected."""
    with suppress(Exception):
        from numba.core.caching import FunctionCache

        cache = FunctionCache(dispatcher.py_func)
        cache._cache_file = _CheckedFile(cache._cache_file)
        dispatcher._cache = _Forgiving(cache)


class _CheckedFile:
    def __init__(self, file: Any) -> None:
        self._file, self.flush = file, file.flush

    def load(self, key: object) -> object:
        checksum, content = self._file.load(key)
        if hashlib.sha256(content).digest() != checksum:
            return None
        saved_key, code = pickle.loads(content)
        return code if saved_key == key else None

    def save(self, key: object, code: object) -> None:
        from numba.core.serialize import dumps

        content = dumps((key, code))
        entry = hashlib.sha256(content).digest(), content
        try:
            self._file.save(key, entry)
        except Exception:  # The index may be damaged. An empty one is whole.
            self.flush()
            self._file.save(key, entry)


class _Forgiving:
    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, *arguments: object) -> object:
        with suppress(Exception):
            return self._cache.load_overload(*arguments)
        return None

    def save_overload(self, *arguments: object) -> None:
        with suppress(Exception):
            self._cache.save_overload(*arguments)
