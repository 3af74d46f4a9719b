"""The base of values that never change."""

from typing import Any, NoReturn

import numpy as np


class Frozen:
    """Attributes are set once, through `_set`, and arrays stay read-only, even across pickling."""

    def _set(self, **attributes: Any) -> None:
        for name, value in attributes.items():
            if isinstance(value, np.ndarray):
                value = value.view()
                value.flags.writeable = False
            self.__dict__[name] = value

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable; build a new one to set {name}.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(**state)
