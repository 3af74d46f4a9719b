"""Types for annotations, and the casts that kernels use."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bools = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]

# An unsigned index spares Numba its test for negative ones. Arithmetic that mixes the two kinds
# gives a float, so cast back before doing any.
signed: Callable[[Any], int] = np.int64  # type: ignore[assignment]
unsigned: Callable[[Any], int] = np.uint64  # type: ignore[assignment]
