"""The base of values that never change."""

from typing import Any, NoReturn, TypeVar

import numpy as np

from bmdp_fast._kernels.types import Array


def read_only(array: Array) -> Array:
    """Return a view that cannot be written through."""
    view = array.view()
    view.flags.writeable = False
    return view


class Frozen:
    """Attributes are set once, through `_set`, and arrays stay read-only, even across pickling."""

    def _set(self, **attributes: Any) -> None:
        for name, value in attributes.items():
            self.__dict__[name] = read_only(value) if isinstance(value, np.ndarray) else value

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable; build a new one to set {name}.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(**state)


Value = TypeVar("Value", bound=Frozen)


def replaced(value: Value, **changes: Any) -> Value:
    """Return a copy with some attributes replaced, unchecked. It shares the others."""
    result = object.__new__(type(value))
    result._set(**(vars(value) | changes))
    return result
