"""Checks of arguments, with errors that name the argument, the value and the mend."""

import math
import re
import warnings
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Array, Floats, Ints

# Wide enough for float32 and for five printed decimals; rows within it are renormalised.
SUM_TOLERANCE = 1e-4
_ID_NAME = re.compile(r"(?i:id|context|action|user|item|.*[_ ]id)|.*[a-z]I[dD]")


def check_integer(name: str, value: Any, *, at_least: int = 1, at_most: float = 2**63 - 1) -> int:
    """Return `value` as an int within the bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if not at_least <= int(value) <= at_most:
        bound = f"at least {at_least}" if int(value) < at_least else f"at most {at_most}"
        raise ValueError(f"{name} must be {bound}, got {value}.")
    return int(value)


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, ends: str = "[]"
) -> float:
    """Return `value` as a finite float in an interval; `ends` is "[]", "()", "[)" or "(]"."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    number = float(value)
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below and math.isfinite(number)):
        raise ValueError(
            f"{name} must be a finite number in {ends[0]}{low:g}, {high:g}{ends[1]}, got {value}."
        )
    return number


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def first_offender(name: str, values: Array, bad: Array) -> str:
    """Describe the first flagged entry, as in ``"rewards[3, 1] is inf"``."""
    where = np.unravel_index(np.argmax(bad), bad.shape)
    index = f"[{', '.join(map(str, where))}]" if where else ""
    return f"{name}{index} is {values[where]}"


def is_arrow_table(table: Any) -> bool:
    """Tell a polars or Arrow table."""
    is_table = hasattr(type(table), "__arrow_c_stream__") and hasattr(type(table), "schema")
    return is_table and not isinstance(table, pd.DataFrame)


def as_pandas(table: Any, *, indexed: bool = False) -> Any:
    """Return a polars or Arrow table as a pandas frame, and anything else as it is.

    Such tables have no index. With `indexed`, a first column of text or named as ids becomes one.
    """
    if not is_arrow_table(table):
        return table
    import pyarrow as pa

    table = pa.table(table)
    # Integers with gaps would become floats, which cannot hold every id.
    exact = [pa.types.is_integer(cells.type) and cells.null_count for cells in table.columns]
    columns = {
        at: cells.to_pandas(types_mapper=pd.ArrowDtype if exact[at] else None)
        for at, cells in enumerate(table.columns)
    }
    frame = pd.DataFrame(columns, copy=False).set_axis(table.column_names, axis=1)
    if indexed and frame.shape[1] > 1:
        first = frame.columns[0]
        if frame[first].dtype.kind == "O" or _ID_NAME.fullmatch(first):
            return frame.set_index(first)
    return frame


def as_array(values: Any, dtype: Any = None) -> Array:
    """Do what `numpy.asarray` does, but with NaN for each masked or null value."""
    values = as_pandas(values)
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values[:1000])):
        values = [as_array(row) for row in values]
    if np.ma.is_masked(values):
        values = values.astype(None if values.dtype.kind == "f" else object).filled(np.nan)
    elif isinstance(values, pd.DataFrame) or getattr(values, "dtype", None) == np.dtype(object):
        values = np.asarray(values)
        if values.dtype == object and dtype is np.float64:
            values = np.where(pd.isna(values), np.nan, values)
    return np.asarray(values, dtype=dtype)


def check_floats(name: str, values: ArrayLike, *, allow_nan: bool = False) -> Floats:
    """Return `values` as finite float64, without copying where it already is."""
    try:
        if np.iscomplexobj(values):
            raise TypeError("they are complex")
        array = as_array(values, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}.") from None
    bad = np.isinf(array) if allow_nan else ~np.isfinite(array)
    if bad.any():
        wanted = "finite or NaN" if allow_nan else "finite"
        gaps = "masked entries" if np.ma.is_masked(values) else "NaN entries"
        mend = f" Leave out the {gaps}." if np.isnan(array[bad]).any() else ""
        raise ValueError(f"{name} must be {wanted}, but {first_offender(name, array, bad)}.{mend}")
    return array


def check_probabilities(name: str, values: ArrayLike) -> Floats:
    """Return `values` as finite, non-negative floats."""
    array = check_floats(name, values)
    if (negative := array < 0).any():
        raise ValueError(
            f"{name} must hold probabilities, but {first_offender(name, array, negative)}."
        )
    return array


def divisors(totals: Floats) -> Floats:
    """Return totals as divisors, ignoring rounding error so that a second check changes nothing."""
    return np.where(np.abs(totals - 1) < 1e-12, 1.0, totals)


def check_distributions(name: str, values: ArrayLike) -> Floats:
    """Return a copy of `values` whose last axis holds distributions."""
    array = check_probabilities(name, values)
    totals = array.sum(axis=-1)
    if (off := np.abs(totals - 1) > SUM_TOLERANCE).any():
        raise ValueError(
            f"{name} must sum to one along its last axis, but the sum of "
            f"{first_offender(name, np.asarray(totals), np.asarray(off))}. Divide it by its sum."
        )
    return np.ascontiguousarray(array / divisors(totals)[..., None])


def check_codes(name: str, values: ArrayLike, size: int, *, low: int = 0) -> Ints:
    """Return an int32 copy of `values`, all of which lie in ``low .. size - 1``."""
    array = as_array(values)
    if array.dtype == object and all(isinstance(n, Real) for n in array[~pd.isna(array)]):
        array = as_array(array, np.float64)
    if array.dtype.kind == "f":
        if (bad := ~np.isfinite(array) | (array != np.floor(array))).any():
            raise ValueError(f"{name} must be integers, but {first_offender(name, array, bad)}.")
    elif array.dtype.kind not in "iub":
        raise TypeError(f"{name} must be integers from {low} to {size - 1}, got {array.dtype}.")
    check_range(name, array, size, low=low)
    return array.astype(np.int32, order="C")


def check_range(name: str, array: Array, size: int, *, low: int = 0) -> None:
    """Raise unless every entry lies in ``low .. size - 1``."""
    if array.size and (array.min() < low or array.max() >= size):
        offender = first_offender(name, array, (array < low) | (array >= size))
        raise ValueError(f"{name} must lie in {low} .. {size - 1}, but {offender}.")


def check_shape(name: str, array: Array, *shapes: tuple[int, ...], meaning: str) -> None:
    """Raise unless `array` has one of `shapes`, which `meaning` explains."""
    if array.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {wanted} ({meaning}), got {array.shape}.")


def warn_not_converged(message: str) -> None:
    """Issue scikit-learn's ConvergenceWarning, importing it only when it is needed."""
    from sklearn.exceptions import ConvergenceWarning

    warnings.warn(message, ConvergenceWarning, stacklevel=3)
