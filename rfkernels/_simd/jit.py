"""Numba's options, and a disk cache of compiled code that is keyed by all that the code uses."""

import gc
import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching, codegen, compiler, cpu, serialize, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import is_jitted, overload, register_jitable

from rfkernels._simd.vectors import DEFINITIONS, register

Function = TypeVar("Function", bound=Callable[..., Any])

# A private option, without which the loops are only slower.
_UNCOUNTED = {"_nrt": False} if hasattr(getattr(cpu, "CPUTargetOptions", None), "_nrt") else {}
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_PIECE_FLAGS = {"no_compile": True, "no_cpython_wrapper": True, "forceinline": True, "nrt": False}
_TWINS: dict[object, object] = {}  # What compiled code calls in place of a Python function.
_LIBRARIES = {"numba", "numpy", "llvmlite", *sys.stdlib_module_names}


def jit(function: Function, named_after: Any = None, **options: bool) -> Function:
    """Compile an entry point on first use: without the GIL, and cached where a folder allows.

    Each closure of one function needs a function to be `named_after`, or they evict each other.
    """
    compiled = numba.njit(function, nogil=True, **_OPTIONS, **options)
    if is_jitted(compiled):  # Not so under NUMBA_DISABLE_JIT.
        compiled._cache = _Cache(compiled, named_after or function)
        compiled.compile = global_compiler_lock(_without_collection()(compiled.compile))
    return cast(Function, compiled)


def callee(function: Function, named_after: Any = None) -> Function:
    """As `jit`, for a function that Python must never call, and that does not allocate."""
    return jit(function, named_after, no_cpython_wrapper=True, **_UNCOUNTED)


def inlined(function: Function) -> Function:
    """Mark a piece of a loop. It takes positional arguments only, and may not allocate."""

    @cache
    def translate(*kinds: Any) -> Any:
        flags, target = compiler.Flags(), cpu_target.target_context
        for name, value in (_OPTIONS | _PIECE_FLAGS).items():
            setattr(flags, name, value)
        library = _Unassembled(target.codegen(), function.__name__)
        typing = cpu_target.typing_context
        return compiler.compile_extra(typing, target, function, kinds, None, flags, {}, library)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        piece = translate(*signature.args)
        context.add_linking_libs([piece.library])
        return context.call_internal(builder, piece.fndesc, signature, values)

    register(function, lambda *kinds: translate(*kinds).signature.return_type, emit)
    return function


def either(function: Function) -> Function:
    """Mark a function that compiled code may call, and that Python runs as it is."""
    return cast(Function, register_jitable(error_model="numpy")(function))


def compiled_as(twin: Callable[..., Any]) -> Callable[[Function], Function]:
    """Mark a Python function, in whose place compiled code calls `twin`."""

    def mark(function: Function) -> Function:
        _TWINS[function] = twin
        overload(function)(lambda *arguments: lambda *arguments: twin(*arguments))
        return function

    return mark


@cache
def address_of(function: Any, dtype: np.dtype[Any], *dimensions: int) -> int:
    """Compile `function` for arrays of these `dimensions` (0: a number), to be passed to `call`.

    A loop that calls its parts by address is compiled once, whichever parts it is given.
    """
    if not is_jitted(function):
        return 0
    number = numba.from_dtype(dtype)
    kinds = tuple(types.Array(number, ndim, "C") if ndim else number for ndim in dimensions)
    function.compile(kinds)
    result = function.overloads[kinds]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


class _Unassembled(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Numba would optimise and assemble each piece alone, and then again in every caller."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, whose sweeps slow a compilation down."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Cache(caching.NullCache):  # type: ignore[misc]
    """One checksummed file for each signature. Any failure costs a compilation, and no more.

    Numba's own cache misses changes to callees and constants in other files, and trusts its files.
    """

    def __init__(self, compiled: Any, namesake: Any) -> None:
        self._compiled, self._function = compiled, compiled.py_func
        self._name = f"{namesake.__module__.rpartition('.')[2]}.{namesake.__name__}"

    @cached_property
    def _numba(self) -> Any:
        """Numba's choice of a writable folder, and its conversion of machine code."""
        return caching.FunctionCache(self._function)._impl

    @cached_property
    def _version(self) -> str:
        tools = numba.__version__, np.__version__, _PIECE_FLAGS
        return _digest(self._compiled, DEFINITIONS[None], tools)

    def _path(self, signature: Any, codegen: Any) -> Path:
        machine = _digest(sys.implementation.cache_tag, codegen.magic_tuple())
        name = f"{self._name}-{machine}-{self._version}-{_digest(signature)}.nbc"
        return Path(self._numba.locator.get_cache_path(), name)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with suppress(Exception):
            # Closures compiled by different processes must not share a symbol.
            self._function.__qualname__ = f"{self._name}_{self._version}"
            path = self._path(signature, context.codegen())
            checksum, _, content = path.read_bytes().partition(b"\n")
            if checksum == _checksum(path, content):
                return self._numba.rebuild(context, pickle.loads(content))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            if not self._numba.check_cachable(result):
                return
            self._numba.locator.ensure_cache_path()
            path = self._path(signature, result.codegen)
            content = serialize.dumps(self._numba.reduce(result))
            path.write_bytes(_checksum(path, content) + b"\n" + content)
            for other in path.parent.glob(path.name.partition(self._version)[0] + "*"):
                if self._version not in other.name:
                    other.unlink()


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).hexdigest().encode()


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(list(_describe(values, {}))).encode()).hexdigest()[:16]


def _describe(value: Any, seen: dict[object, int]) -> Iterator[object]:
    """Yield all in `value` that can affect machine code: no docstring, line number or address."""
    parts: Any = ()
    if is_jitted(value):
        parts = [value.py_func, *value.targetoptions.items()]
    elif isinstance(value, FunctionType) and value in _TWINS:
        parts = [_TWINS[value]]
    elif isinstance(value, FunctionType | type):
        if value in seen:
            yield seen[value]
            return
        seen[value] = len(seen)
        if value.__module__.partition(".")[0] in _LIBRARIES:
            yield value.__module__, value.__qualname__
        elif isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [cells, value.__defaults__, DEFINITIONS.get(value)]
            parts += _code_parts(value.__code__, value)
        elif issubclass(value, tuple):
            parts = [value.__name__, vars(value).get("_fields"), vars(value).get("_field_defaults")]
        else:
            parts = [method for method in vars(value).values() if isinstance(method, FunctionType)]
    elif isinstance(value, numba.types.BaseTuple):
        parts = [getattr(value, "instance_class", None), *value]
    elif isinstance(value, tuple | list):
        parts = [type(value), *value]
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.strides, hashlib.sha256(value.tobytes()).digest()
    else:
        yield value.__name__ if isinstance(value, ModuleType) else (type(value), value)
    yield len(parts)
    for part in parts:
        yield from _describe(part, seen)


def _code_parts(code: CodeType, function: FunctionType) -> list[object]:
    """The instructions of `code`, which lies in `function`, with their constants and globals."""
    parts: list[object] = [code.co_code, code.co_names, code.co_varnames[: code.co_argcount]]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            parts += _code_parts(constant, function)
        else:
            parts.append(None if constant is function.__doc__ else constant)
    for value in map(function.__globals__.get, code.co_names):
        parts.append(value)
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _LIBRARIES:
            parts += map(vars(value).get, code.co_names)
    return parts
