"""Eight float32 values that kernels treat as one number.

The decoder's inner loops run over a handful of states. LLVM leaves loops that short scalar, and
cannot vectorise calls to ``log`` or ``exp`` at all, so rows are padded to a multiple of `WIDTH` and
handled as explicit vectors. LLVM lowers these to whatever registers the processor has.

`load` and `store` take a flat position in a C-contiguous float array of any shape, and check it
when Numba's bounds checking is on. `load` also reads int8. The operators + - * / work lane by lane.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8  # The float32 values in a 256-bit register.
Vector: TypeAlias = Any

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTS = ir.VectorType(ir.IntType(32), WIDTH)
_FUSE = ("contract",)  # Lets LLVM fuse a product with a sum, and reorder nothing.


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="bmdp_fast.Vector")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


register_model(_VectorType)(_VectorModel)
_VECTOR = _VectorType()


def padded(size: int) -> int:
    """Round up to a whole number of vectors."""
    return -(-size // WIDTH) * WIDTH


def _floats(value: float) -> Any:
    return ir.Constant(_FLOATS, [value] * WIDTH)


def _ints(value: int) -> Any:
    return ir.Constant(_INTS, [value] * WIDTH)


def vector_pointer(context: Any, builder: Any, array: Any, position: Any, vector: Any) -> Any:
    """Point at a `vector` in an array. `array` and `position` are (Numba type, value) pairs."""
    view = context.make_array(array[0])(context, builder, array[1])
    index = context.cast(builder, position[1], position[0], types.intp)
    if context.enable_boundscheck:
        for end in (index, builder.add(index, index.type(vector.count - 1))):
            cgutils.do_boundscheck(context, builder, end, view.nitems)
    return builder.bitcast(builder.gep(view.data, [index]), vector.as_pointer())


def _load(_: Any, array: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.VectorType(context.get_data_type(array.dtype), WIDTH)
        pointer = vector_pointer(context, builder, (array, args[0]), (position, args[1]), stored)
        if array.dtype == types.int8:
            return builder.sitofp(builder.load(pointer, align=1), _FLOATS)
        vector = builder.load(pointer, align=4)
        return vector if array.dtype == types.float32 else builder.fptrunc(vector, _FLOATS)

    fits = array.layout == "C" and (
        isinstance(array.dtype, types.Float) or array.dtype == types.int8
    )
    return (_VECTOR(array, position), generate) if fits else None


def _store(_: Any, array: Any, position: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = vector_pointer(context, builder, (array, args[0]), (position, args[1]), _FLOATS)
        builder.store(args[2], pointer, align=4)
        return context.get_dummy_value()

    fits = array.layout == "C" and array.dtype == types.float32 and array.mutable
    return (types.void(array, position, vector), generate) if fits else None


def _prefetch(_: Any, array: Any, position: Any) -> Any:
    """Ask for an entry to be brought to the cache. A position out of range does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(array)(context, builder, args[0])
        index = context.cast(builder, args[1], position, types.intp)
        pointer = builder.bitcast(builder.gep(view.data, [index]), cgutils.voidptr_t)
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [pointer, word(0), word(3), word(1)])  # Read, keep close, data.
        return context.get_dummy_value()

    return types.void(array, position), generate


def _splat(_: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = context.cast(builder, args[0], number, types.float32)
        first = builder.insert_element(_floats(0), value, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _ints(0))

    return _VECTOR(number), generate


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _maximum(_: Any, left: Any, right: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR), lambda context, builder, _, args: _larger(builder, *args)


def _polynomial(builder: Any, point: Any, coefficients: list[float]) -> Any:
    value = _floats(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        product = builder.fmul(value, point, flags=_FUSE)
        value = builder.fadd(product, _floats(coefficient), flags=_FUSE)
    return value


def _log(builder: Any, value: Any) -> Any:
    """For positive, normal x = m 2^e with m near one: log m = 2 atanh((m - 1) / (m + 1))."""
    bits = builder.bitcast(value, _INTS)
    exponent = builder.ashr(builder.sub(bits, _ints(0x3F3504F3)), _ints(23))  # Bits of 2^-0.5.
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, _ints(23))), _FLOATS)
    ratio = builder.fdiv(builder.fsub(mantissa, _floats(1)), builder.fadd(mantissa, _floats(1)))
    series = _polynomial(builder, builder.fmul(ratio, ratio), [2, 2 / 3, 2 / 5, 2 / 7])
    whole = builder.fmul(builder.sitofp(exponent, _FLOATS), _floats(math.log(2)))
    return builder.fadd(builder.fmul(ratio, series, flags=_FUSE), whole, flags=_FUSE)


def _exp(builder: Any, value: Any) -> Any:
    """For x in [-80, 0]: e^x = 2^k e^r with k whole and r small, by Taylor's series."""
    scaled = builder.fsub(builder.fmul(value, _floats(1 / math.log(2))), _floats(0.5))
    whole = builder.fptosi(scaled, _INTS)
    rest = builder.fsub(value, builder.fmul(builder.sitofp(whole, _FLOATS), _floats(math.log(2))))
    series = _polynomial(builder, rest, [1 / math.factorial(power) for power in range(7)])
    bits = builder.add(builder.bitcast(series, _INTS), builder.shl(whole, _ints(23)))
    return builder.bitcast(bits, _FLOATS)


def _unary(emit: Callable[[Any, Any], Any], result: Any = _VECTOR) -> Any:
    def typer(_: Any, vector: Any) -> Any:
        return result(_VECTOR), lambda context, builder, signature, args: emit(builder, *args)

    return intrinsic(typer)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        for distance in (4, 2, 1):
            partners = ir.Constant(_INTS, [lane ^ distance for lane in range(WIDTH)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return builder.extract_element(value, ir.IntType(32)(0))

    return _unary(emit, types.float32)


def _define(symbol: Any, instruction: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return _VECTOR if left == _VECTOR and right == _VECTOR else None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=_FUSE)

    type_callable(symbol)(lambda context: typer)
    lower_builtin(symbol, _VectorType, _VectorType)(generate)


load = intrinsic(_load)
store = intrinsic(_store)
prefetch = intrinsic(_prefetch)
splat = intrinsic(_splat)
log = _unary(_log)
exp = _unary(_exp)
maximum = intrinsic(_maximum)
total = _reduction(lambda builder, left, right: builder.fadd(left, right))
largest = _reduction(_larger)
_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
