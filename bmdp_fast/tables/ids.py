"""Vocabularies: sorted arrays of the user's ids, in which an id's position is its code.

Ids are all integers (int64) or all text (an object array of str). Whole floats count as integers,
since that is what a column of integers with gaps turns into. A tuple of such values becomes text:
``(14, 10, 0)`` is ``"14 10 0"``.
"""

import shlex
import warnings
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast._support.arguments import as_array, first_offender

MAX_CODES = 2**31 - 1  # Codes are int32.
END = "~end"  # It sorts after letters and digits.


class MixedKindsError(TypeError):
    """Integer ids met text ids."""


def is_text(ids: Array) -> bool:
    """Tell text ids from integer ids."""
    return ids.dtype == object


def as_ids(name: str, values: Any) -> Array:
    """Return `values`, in their own shape, as int64 or as an object array of str."""
    # NumPy would turn a list of numbers and text into text, and large integers into floats.
    array = as_array(values, object if isinstance(values, list | tuple) else None)
    if array.dtype.kind in "UT":
        return array.astype(object)
    if array.size == 0:
        return array.astype(np.int64)
    if array.dtype.kind in "Of" and np.any(missing := pd.isna(array)):
        offender = first_offender(name, array, np.asarray(missing))
        raise ValueError(f"{name} must have no missing ids, but {offender}.")
    if array.dtype == object:
        kind = pd.api.types.infer_dtype(array.ravel(), skipna=False)
        if kind == "string":
            return array
        if all(isinstance(value, tuple | dict) for value in array.flat):
            return spell_tuples(name, array.ravel()).reshape(array.shape)
        if kind not in ("integer", "boolean", "floating", "mixed-integer-float"):
            found = ", ".join(sorted({type(value).__name__ for value in array.flat}))
            raise TypeError(
                f"{name} must be all integers or all text, got {found}. Convert them with str()."
            )
        if "float" in kind:
            array = array.astype(np.float64)
    if array.dtype.kind == "f":
        if (bad := (array != np.floor(array)) | (np.abs(array) > 2.0**53)).any():
            raise ValueError(
                f"{name} must be integers or text, but {first_offender(name, array, bad)}. "
                "Discretise continuous values first."
            )
    elif array.dtype.kind not in "iubO":
        raise TypeError(f"{name} must be integers or text, got {array.dtype}.")
    elif array.dtype.kind in "uO" and (array.max() >= 2**63 or array.min() < -(2**63)):
        raise ValueError(f"{name} has integers beyond 64 signed bits. Convert them with str().")
    return array.astype(np.int64, copy=False)


def spell_tuples(name: str, values: Array) -> Array:
    """Return the text id of each tuple in a flat array. A dict counts as its values, by key."""

    def words(value: Any) -> list[str]:
        if isinstance(value, dict):
            value = tuple(value[key] for key in sorted(value))
        if isinstance(value, tuple):
            return [word for part in value for word in words(part)]
        return [str(part) for part in as_ids(name, np.ravel(value)).tolist()]

    try:
        codes, distinct = pd.factorize(values)
    except TypeError:  # Dicts, and tuples that hold arrays, cannot be hashed.
        codes, distinct = np.arange(len(values)), values
    return np.array([shlex.join(words(value)) for value in distinct], dtype=object)[codes]


def as_contexts(ids: Array, name: str, values: Any) -> Array:
    """Return contexts as ids. Among text `ids`, a tuple or a row of numbers is one id."""
    if is_text(ids) and len(ids) and isinstance(values, tuple | dict):
        parts = _arrays_in(values)
        # A vector environment batches each part of a tuple or a dict on its own.
        sizes = {len(part) if part.ndim else 0 for part in parts}
        if len(sizes) == 1 and sum(part.size for part in parts) == max(sizes) * len(ids[0].split()):
            values = np.hstack([part.reshape(len(part), -1) for part in parts])
    if is_text(ids) and isinstance(values, tuple) and not all(isinstance(v, str) for v in values):
        nested = all(isinstance(value, tuple) for value in values)
        return as_contexts(ids, name, list(values) if nested else [values])[() if nested else 0]
    if is_text(ids) and isinstance(values, list | np.ndarray) and np.iterable(values):
        for first in values[:1]:
            if isinstance(first, tuple) or (
                np.ndim(first) >= 1 and np.asarray(first).dtype.kind in "iubf"
            ):
                spelled = spell_tuples(name, np.fromiter(map(tuple, values), dtype=object))
                if len(ids) and all(each.count(" ") != spelled[0].count(" ") for each in ids):
                    raise ValueError(
                        f"{name} has tuples of {len(first)} values, but the known ids are "
                        f"{preview(ids)}."
                    )
                return spelled
    return as_ids(name, values)


def _arrays_in(value: Any) -> list[Array]:
    """Return the leaves of nested tuples and dicts, in the order in which they are spelled."""
    if isinstance(value, dict):
        value = tuple(value[key] for key in sorted(value))
    if isinstance(value, tuple):
        return [array for part in value for array in _arrays_in(part)]
    return [np.asarray(value)]


def end_id(ids: Array) -> Array:
    """Return, as an array of one, an id that sorts after all others, for the end of an episode."""
    if is_text(ids):
        return np.array([END if ids[-1] < END else f"{ids[-1]} {END}"], dtype=object)
    if ids[-1] == 2**63 - 1:
        raise ValueError("No integer id is left for the end context. Convert the ids with str().")
    return ids[-1:] + 1


def encode(name: str, values: Any) -> tuple[Array, Ints]:
    """Return the vocabulary of `values`, and their int32 codes in the same shape."""
    array = as_ids(name, values)
    if not is_text(array) and array.size and array.min() >= 0 and array.max() < 2 * array.size:
        # Small integers index a table, which is several times faster than hashing them.
        present = np.zeros(array.max() + 1, dtype=bool)
        present[array] = True
        return np.flatnonzero(present), (np.cumsum(present, dtype=np.int32) - np.int32(1))[array]
    codes, ids = pd.factorize(array.ravel(), sort=True)
    return np.asarray(ids, dtype=array.dtype), codes.astype(np.int32).reshape(array.shape)


def lookup(ids: Array, name: str, values: Any) -> Ints:
    """Return the int32 codes of `values` in the vocabulary `ids`, with -1 for an unknown id."""
    array = as_ids(name, values)
    if not len(ids) or is_text(array) != is_text(ids):
        return np.full(array.shape, -1, dtype=np.int32)
    if not is_text(ids) and ids[0] == 0 and ids[-1] == len(ids) - 1:
        return np.where((array >= 0) & (array < len(ids)), array, -1).astype(np.int32)
    codes = pd.Index(ids, dtype=ids.dtype).get_indexer(pd.Index(array.ravel(), dtype=ids.dtype))
    return codes.astype(np.int32).reshape(array.shape)


def lookup_asked(ids: Array, name: str, values: Any) -> Ints:
    """Do a `lookup` for a user, who is warned if the ids are of the wrong kind to be known."""
    if hasattr(values, "context_ids"):
        raise TypeError(f"{name} must be ids, got {type(values).__name__}. Pass its context_ids.")
    array = as_ids(name, values)
    if array.size and is_text(array) != is_text(ids):
        kinds = "integers", "text"
        warnings.warn(
            f"{name} are {kinds[is_text(array)]}, but those fitted are {kinds[is_text(ids)]} "
            f"({preview(ids)}). So all are answered as unknown.",
            stacklevel=3,
        )
    return lookup(ids, name, array)


def lookup_known(ids: Array, name: str, values: Any) -> Ints:
    """Return the codes of `values`, all of which must be in the vocabulary."""
    array = as_ids(name, values)
    codes = lookup(ids, name, array)
    if (codes < 0).any():
        raise ValueError(
            f"{name} has the unknown id {array[codes < 0].tolist()[0]!r}. "
            f"The known ids are {preview(ids)}."
        )
    return codes


def union(name: str, first: Array, second: Array) -> Array:
    """Merge two vocabularies."""
    if not len(first) or not len(second):
        return first if len(first) else second
    if is_text(first) != is_text(second):
        raise MixedKindsError(
            f"Cannot merge integer and text {name} ids: {preview(first)} and {preview(second)}. "
            "Convert one side so that both are of one kind."
        )
    if np.array_equal(first, second):
        return first
    return encode(name, np.concatenate([first, second]))[0]


def check_vocabulary(name: str, ids: Any, size: int | None = None) -> Array:
    """Return a copy of sorted, distinct ids. None stands for ``0 .. size - 1``."""
    if ids is None and size is not None:
        return np.arange(size, dtype=np.int64)
    array = as_ids(name, ids)
    if array.ndim != 1 or size not in (None, len(array)):
        raise ValueError(f"{name} must be a list of {size or 'the'} ids, got shape {array.shape}.")
    if (unsorted := array[1:] <= array[:-1]).any():
        at = int(np.argmax(unsorted))
        raise ValueError(
            f"{name} must be sorted and distinct, but has {preview(array[at : at + 2])} in a row."
        )
    return array.copy()


def terminal_codes(context_ids: Array, terminal_contexts: Any) -> Ints:
    """Return the sorted codes of the declared terminal ids: None, one id or a collection."""
    if terminal_contexts is None or getattr(terminal_contexts, "shape", None) == (0,):
        return np.empty(0, dtype=np.int32)
    if isinstance(terminal_contexts, set | frozenset):
        terminal_contexts = list(terminal_contexts)
    named = as_contexts(context_ids, "terminal_contexts", terminal_contexts)
    return np.unique(lookup_known(context_ids, "terminal_contexts", named))


def preview(ids: Array, count: int = 4) -> str:
    """Show the first few ids in a message."""
    return ", ".join(map(repr, ids[:count].tolist())) + (", ..." if len(ids) > count else "")
