"""Arithmetic on four doubles at once, for loops too short for the compiler to vectorise well.

A vectorised loop of unknown length starts with tests for aliasing and ends with a scalar
remainder, which cost more than a dozen multiplications do. Rows padded to a multiple of `LANES`
need neither. Positions are flat indices into C-contiguous float64 arrays.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bmdp_fast._kernels.types import Floats
from bmdp_fast._kernels.vectors import vector_pointer

LANES = 4  # The doubles in a 256-bit register.
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_FLAGS = ("contract",)  # Lets LLVM fuse a product with a sum, and reorder nothing.


def aligned_zeros(n_rows: int, width: int) -> Floats:
    """Return zeros that start on a cache line, so that no group of lanes straddles two."""
    store = np.zeros(n_rows * width + 7)
    skip = -store.__array_interface__["data"][0] % 64 // 8
    return store[skip : skip + n_rows * width].reshape(n_rows, width)


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any, position: int) -> Any:
    """Point at the lanes named by an array argument and the index that follows it."""
    array, index = ((signature.args[at], arguments[at]) for at in (position, position + 1))
    return vector_pointer(context, builder, array, index, _VECTOR)


def _are_flat_doubles(*arrays: Any) -> bool:
    return all(array.layout == "C" and array.dtype == types.float64 for array in arrays)


def _accumulate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Add scaled lanes to an array. Its (array, index) is followed by (array, index, scale)s."""
    target = _pointer(context, builder, signature, arguments, 0)
    total = builder.load(target, align=8)
    for position in range(2, len(arguments), 3):
        factor = ir.Constant(_VECTOR, ir.Undefined)
        for lane in range(LANES):
            factor = builder.insert_element(factor, arguments[position + 2], ir.IntType(32)(lane))
        origin = _pointer(context, builder, signature, arguments, position)
        product = builder.fmul(factor, builder.load(origin, align=8), flags=_FLAGS)
        total = builder.fadd(total, product, flags=_FLAGS)
    builder.store(total, target, align=8)


@intrinsic  # type: ignore[untyped-decorator]
def add_scaled(_: Any, out: Any, at: Any, source: Any, start: Any, scale: Any) -> Any:
    """``out.flat[at : at + 4] += scale * source.flat[start : start + 4]``."""
    signature = types.void(out, types.intp, source, types.intp, types.float64)
    return (signature, _accumulate) if _are_flat_doubles(out, source) else None


@intrinsic  # type: ignore[untyped-decorator]
def add_two(
    _: Any, out: Any, at: Any, first: Any, i: Any, a: Any, second: Any, j: Any, b: Any
) -> Any:
    """Do two calls of `add_scaled` with one load and one store of `out`."""
    terms = first, types.intp, types.float64, second, types.intp, types.float64
    signature = types.void(out, types.intp, *terms)
    return (signature, _accumulate) if _are_flat_doubles(out, first, second) else None


@intrinsic  # type: ignore[untyped-decorator]
def dot(_: Any, first: Any, at: Any, second: Any, start: Any) -> Any:
    """``first.flat[at : at + 4] @ second.flat[start : start + 4]``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = (_pointer(context, builder, signature, arguments, i) for i in (0, 2))
        left, right = (builder.load(pointer, align=8) for pointer in pointers)
        product = builder.fmul(left, right)
        a, b, c, d = (builder.extract_element(product, ir.IntType(32)(i)) for i in range(LANES))
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    signature = types.float64(first, types.intp, second, types.intp)
    return (signature, generate) if _are_flat_doubles(first, second) else None
