"""What an encoder hands to the next step of a pipeline."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bmdp_fast.data.episodes import Episodes


class Embedded(np.ndarray[Any, Any]):
    """An array with a row per observation, which also knows the log that they came from.

    Most estimators see only the rows. A decoder needs the episodes and actions too, and a pipeline
    passes on nothing but this array.

    Attributes
    ----------
    encoded : function or None
        It returns the log with a code for each row. An array made from this one has None.
    """

    encoded: Callable[[], Episodes] | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Give plain arrays and numbers as the results of arithmetic."""
        return np.asarray(array)[()] if return_scalar else np.asarray(array)
