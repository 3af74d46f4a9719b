"""The decorators that compile every kernel.

Kernels are serial and release the GIL; callers spread them over a thread pool. Numba's own
``prange`` is avoided because its threading layers abort under ``fork`` or concurrent callers.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def _compile(function: Function, **options: Any) -> Function:
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder is writable, as in a read-only install.
        return numba.njit(**options)(function)


def kernel(function: Function) -> Function:
    """Compile with IEEE arithmetic."""
    return _compile(function)


def fast_kernel(function: Function) -> Function:
    """Compile with sums free to be reordered, so they vectorise. NaN and infinity still work."""
    return _compile(function, fastmath={"reassoc", "contract", "nsz", "arcp"})


def inline(function: Function) -> Function:
    """Compile a helper that only kernels call, to be inlined into them."""
    return numba.njit(
        error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
    )(function)


def lean_kernel(function: Function) -> Function:
    """Compile without reference counting, for kernels that allocate nothing.

    Unpacking a tuple of arrays inside a loop is then free, and compilation is quicker.
    """
    return _compile(function, _nrt=False)


def lean_inline(function: Function) -> Function:
    """Compile a helper of lean kernels, to be inlined into them."""
    return numba.njit(
        error_model="numpy",
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=False,
    )(function)
