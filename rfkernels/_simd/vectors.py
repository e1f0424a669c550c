"""Explicit SIMD vectors for Numba, as portable LLVM vector types.

A vector is 128 bytes: 16 float64 or 32 float32 lanes. LLVM splits it over the machine's registers,
four on AVX2, which also gives each operation enough independent work to hide its latency.
Arithmetic and comparisons work lane by lane, and a scalar operand is broadcast in the vector's own
precision. The functions here exist only in compiled code.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

Vector: TypeAlias = Any

VECTOR_BYTES = 128
LANES = VECTOR_BYTES // 8  # In float64.

# With AVX-512 a vector is only two registers, so a loop needs twice the sums in flight to hide
# their latency, and has room for them.
HAS_WIDE_REGISTERS = False
with suppress(RuntimeError):  # LLVM cannot read every processor's features.
    HAS_WIDE_REGISTERS = bool(binding.get_host_cpu_features().get("avx512f"))


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({count} x {dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.count))


# What the cache must watch: the definition of each function here. Under None stands all that
# compiled code uses without naming it, such as operators.
DEFINITIONS: dict[object, list[object]] = {None: [_VectorModel]}


def _vector_of(argument: Any) -> _VectorType:
    return _VectorType(argument.dtype, VECTOR_BYTES * 8 // argument.dtype.bitwidth)


def register(key: Any, result: Callable[..., Any], emit: Callable[..., Any], *kinds: Any) -> None:
    """Teach Numba a function: `result` maps argument types to a type, and `emit` writes IR."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, keywords: Any) -> Any:
            returned = result(*arguments)
            return None if returned is None else returned(*arguments)

    Template.key = key
    infer_global(key, types.Function(Template))
    lower_builtin(key, *kinds or [types.VarArg(types.Any)])(emit)


def define(result: Callable[..., Any], emit: Callable[..., Any], in_python: Any = None) -> Any:
    """Make an intrinsic. Outside compiled code it is the function `in_python`, if there is one."""

    def refuse(*arguments: object) -> NoReturn:
        raise RuntimeError(
            "The kernels' loops run only compiled, but Numba's compiler is off. "
            "Unset NUMBA_DISABLE_JIT."
        )

    key = in_python or refuse
    DEFINITIONS[key] = [result, emit]
    register(key, result, emit)
    return key


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, vector: _VectorType) -> Any:
    if isinstance(kind, _VectorType):
        return value
    empty = context.get_value_type(vector)(ir.Undefined)
    lane = context.cast(builder, value, kind, vector.dtype)
    first = builder.insert_element(empty, lane, cgutils.int32_t(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(cgutils.int32_t, vector.count)(None))


def _float_vector(kinds: Any) -> _VectorType | None:
    vectors = (kind for kind in kinds if isinstance(kind, _VectorType))
    return next((vector for vector in vectors if vector.dtype != types.boolean), None)


def _lanewise(build: Callable[..., Any], key: Any = None, *, compares: bool = False) -> Any:
    """Define an operation on vectors and scalars from `build(builder, *llvm_vectors)`."""

    def result(*kinds: Any) -> Any:
        vector = _float_vector(kinds)
        return _VectorType(types.boolean, vector.count) if vector and compares else vector

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _float_vector(signature.args)
        assert vector is not None
        operands = zip(values, signature.args, strict=True)
        return build(builder, *(_broadcast(context, builder, *pair, vector) for pair in operands))

    if key is None:
        return define(result, emit)
    DEFINITIONS[None] += [key, result, emit]
    register(key, result, emit, _VectorType, _VectorType)
    register(key, result, emit, _VectorType, types.Number)
    register(key, result, emit, types.Number, _VectorType)
    return key


def _bits(vector: Any) -> int:
    return 64 if vector.type.element == ir.DoubleType() else 32


def _llvm(name: str) -> Callable[..., Any]:
    def build(builder: Any, *operands: Any) -> Any:
        kind = operands[0].type
        full_name = f"llvm.{name}.v{kind.count}f{_bits(operands[0])}"
        signature = ir.FunctionType(kind, [kind] * len(operands))
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, full_name), operands
        )

    return build


def _choose(relation: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(relation, a, b), a, b)


def _add_to_exponent(builder: Any, vector: Any, source: Any) -> Any:
    integers = ir.VectorType(ir.IntType(_bits(vector)), vector.type.count)
    mantissa_bits = integers([52 if _bits(vector) == 64 else 23] * integers.count)
    shifted = builder.shl(builder.bitcast(source, integers), mantissa_bits)
    return builder.bitcast(builder.add(builder.bitcast(vector, integers), shifted), vector.type)


for _operator, _build in [
    (operator.add, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
]:
    _lanewise(_build, _operator)
_lanewise(lambda builder, a, b: builder.fcmp_ordered(">", a, b), operator.gt, compares=True)
_lanewise(lambda builder, a, b: builder.fcmp_ordered("<", a, b), operator.lt, compares=True)

fma = _lanewise(_llvm("fmuladd"))  # a * b + c
sqrt = _lanewise(_llvm("sqrt"))
absolute = _lanewise(_llvm("fabs"))
minimum = _lanewise(_choose("<"))
maximum = _lanewise(_choose(">"))
where = _lanewise(ir.IRBuilder.select)
add_to_exponent = _lanewise(_add_to_exponent)  # The first times 2 to the second's lowest bits.


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (vector,) = values
        while (half := vector.type.count // 2) > 0:
            indices = ir.VectorType(cgutils.int32_t, half)
            low, high = (
                builder.shuffle_vector(vector, vector, indices(list(range(start, start + half))))
                for start in (0, half)
            )
            vector = combine(builder, low, high)
        return builder.extract_element(vector, cgutils.int32_t(0))

    return define(lambda vector: vector.dtype, emit)


def _emit_anywhere(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    bits = builder.bitcast(values[0], ir.IntType(signature.args[0].count))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(_choose(">"))
smallest = _reduction(_choose("<"))
anywhere = define(lambda mask: types.boolean, _emit_anywhere)


def _address(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    """Point at the vector that starts at array[indices]. Nothing checks the bounds."""
    array = context.make_array(kinds[0])(context, builder, values[0])
    indices = [
        context.cast(builder, index, kind, types.intp)
        for index, kind in zip(values[1:], kinds[1:], strict=True)
    ]
    pointer = cgutils.get_item_pointer(context, builder, kinds[0], array, indices)
    return builder.bitcast(pointer, context.get_value_type(_vector_of(kinds[0])).as_pointer())


def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_address(context, builder, signature.args, values), align=4)


def _emit_store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    builder.store(values[-1], _address(context, builder, signature.args[:-1], values[:-1]), align=4)
    return context.get_dummy_value()


def _emit_span(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    size: Any = cgutils.intp_t(1)
    for length in cgutils.unpack_tuple(builder, array.shape)[1:]:
        size = builder.mul(size, length)
    count = builder.sub(values[2], values[1])
    array.data = builder.gep(array.data, [builder.mul(values[1], size)])
    array.shape, array.nitems = (
        builder.insert_value(array.shape, count, 0),
        builder.mul(count, size),
    )
    return impl_ret_borrowed(context, builder, signature.return_type, array._getvalue())


def _emit_filled(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _broadcast(context, builder, values[1], signature.args[1], signature.return_type)


# load(array, *indices) and store(array, *indices, vector) run along the last axis.
load = define(lambda array, *_: _vector_of(array) if array.layout == "C" else None, _emit_load)
store = define(lambda array, *_: types.none if array.layout == "C" else None, _emit_store)
# span(array, start, stop) is array[start:stop] for int64 bounds: unchecked, and quick to compile.
span = define(lambda array, *_: array if array.layout == "C" else None, _emit_span)
# filled(like, value) has `value` in every lane, in the precision of an array or vector.
filled = define(lambda like, value: _vector_of(like), _emit_filled)
# lanes(like) is the number of lanes in that precision.
lanes = define(
    lambda like: types.intp,
    lambda context, builder, signature, values: cgutils.intp_t(_vector_of(signature.args[0]).count),
)
# by_precision(like, for_float64, for_float32) picks one of two values as the code is compiled.
by_precision = define(
    lambda like, *options: options[like.dtype == types.float32],
    lambda context, builder, signature, values: values[
        1 + (signature.args[0].dtype == types.float32)
    ],
)


def _check_call(address: Any, *kinds: Any) -> Any:
    forms = {(getattr(kind, "dtype", kind), getattr(kind, "layout", "C")) for kind in kinds}
    return types.none if forms == {(kinds[0].dtype, "C")} else None


def _emit_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    convention, kinds = context.call_conv, signature.args[1:]
    pointer = convention.get_function_type(types.none, kinds).as_pointer()
    function = builder.inttoptr(values[0], pointer)
    status, nothing = convention.call_function(builder, function, types.none, kinds, values[1:])
    with builder.if_then(status.is_error, likely=False):
        convention.return_status_propagate(builder, status)
    return nothing


# call(address_of(...), *arguments) passes contiguous arrays and numbers, all of one precision.
call = define(_check_call, _emit_call)


def _emit_opaque(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    identity = ir.FunctionType(values[0].type, [values[0].type])
    return builder.asm(identity, "", "=r,0", values, side_effect=False)


# opaque(n) is the integer n, which the optimiser can no longer tell.
opaque = define(lambda n: types.unliteral(n), _emit_opaque)
