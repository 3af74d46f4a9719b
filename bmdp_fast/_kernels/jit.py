"""The decorators that compile every kernel.

Kernels are serial and release the GIL; callers spread them over a thread pool. Numba's own
``prange`` is avoided because its threading layers abort under ``fork`` or concurrent callers.
"""

import hashlib
import inspect
import pickle
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from bmdp_fast import __version__

Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def _stamp(source: Path) -> bytes:
    """Hash a file of kernels with all those that it imports, whose code is compiled into it."""
    text = source.read_bytes()
    helpers = re.findall(rb"^from bmdp_fast\._kernels\.(\w+) import", text, re.MULTILINE)
    stamps = [_stamp(Path(__file__).with_name(f"{name.decode()}.py")) for name in helpers]
    return hashlib.sha256(b"".join([text, *stamps])).digest()


class _Entries:
    """A kernel's compiled code: one file for each signature, headed by a hash of its sources.

    Numba's own store notices no change in a helper's file, and numbers its files in an index that
    two processes can overwrite. Here there is no index, a file appears whole or not at all, and
    one with another heading is a miss.
    """

    def __init__(self, prefix: Path, source: Path) -> None:
        self.prefix = prefix
        self.heading = _stamp(source) + f"{__version__} {numba.__version__}\n".encode()

    def _path(self, key: Any) -> Path:
        name = hashlib.sha256(repr((key, numba.config.BOUNDSCHECK)).encode()).hexdigest()[:24]
        return Path(f"{self.prefix}.{name}.nbc")

    def load(self, key: Any) -> Any:
        with self._path(key).open("rb") as file:
            return pickle.load(file) if file.read(len(self.heading)) == self.heading else None

    def save(self, key: Any, compiled: Any) -> None:
        draft = Path(f"{self.prefix}.{uuid.uuid4().hex}.tmp")
        try:
            draft.write_bytes(self.heading + dumps(compiled))
            draft.replace(self._path(key))
        finally:
            draft.unlink(missing_ok=True)


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """A cache in which a full disk or a damaged entry only costs a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        prefix = Path(self.cache_path, self._impl.filename_base)
        self._cache_file = _Entries(prefix, Path(inspect.getfile(function)))

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(Exception):  # Unpickling a damaged file can raise anything.
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)


def _compile(function: Function, **options: Any) -> Function:
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = numba.njit(**options)(function)
    with suppress(RuntimeError, OSError):  # No folder is writable, or the sources are not files.
        compiled._cache = _OptionalCache(function)
    return compiled


def kernel(function: Function) -> Function:
    """Compile with IEEE arithmetic."""
    return _compile(function)


def fast_kernel(function: Function) -> Function:
    """Compile with sums free to be reordered, so they vectorise. NaN and infinity still work."""
    return _compile(function, fastmath={"reassoc", "contract", "nsz", "arcp"})


def _helper(function: Function, **options: Any) -> Function:
    """Compile a helper once for each set of types.

    Numba gives each whole number in the source a type of its own, and would compile the helper
    again for every one that a caller passes, or that a counter starts from.
    """
    options |= {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(forceinline=True, **options)(function)
    if resolve := getattr(compiled, "get_call_template", None):  # Absent if the JIT is disabled.
        compiled.get_call_template = lambda types, named: resolve(
            tuple(map(numba.types.unliteral, types)), named
        )
    return compiled


def inline(function: Function) -> Function:
    """Compile a helper that only kernels call, to be inlined into them."""
    return _helper(function)


def lean_kernel(function: Function) -> Function:
    """Compile without reference counting, for kernels that allocate nothing.

    Unpacking a tuple of arrays inside a loop is then free, and compilation is quicker.
    """
    return _compile(function, _nrt=False)


def lean_inline(function: Function) -> Function:
    """Compile a helper of lean kernels, to be inlined into them."""
    return _helper(function, _nrt=False)
