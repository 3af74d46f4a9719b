"""How each sort of value is written to an archive, and checked on its way in and out.

A shape is a string of lengths, such as ``"n+1 rank"``. A name takes its value from the first array
that has it, and all later ones must agree. Kernels index these arrays without looking, so a file
whose shapes or codes disagree must never load.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array
from bmdp_fast._support.arguments import check_range
from bmdp_fast.persistence.archive import Archive
from bmdp_fast.tables import ids as vocabulary


class Field(Protocol):
    """Turns a value into JSON and members of the archive, and back. `name` says where it is."""

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        """Check and write a value."""

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        """Read and check a value."""


def match_shape(shape: tuple[int, ...], pattern: str, sizes: dict[str, int], name: str) -> None:
    """Raise unless `shape` fits `pattern`, noting any length that is new."""
    wanted = []
    for term, length in zip(pattern.split(), shape, strict=False):
        product, _, extra = term.partition("+")
        if product.isalpha():
            sizes.setdefault(product, max(length - int(extra or 0), 0))
        factors = (int(word) if word.isdigit() else sizes[word] for word in product.split("*"))
        wanted.append(math.prod(factors) + int(extra or 0))
    if len(shape) != len(pattern.split()) or tuple(wanted) != shape:
        raise ValueError(f"{name} has shape {shape}, which does not fit ({pattern}) = {wanted}")


@dataclass(frozen=True)
class Scalar:
    """A bool, int, float or str. A number lies between `low` and `high`; `size` names it."""

    kind: type
    low: float = -math.inf
    high: float = math.inf
    size: str | None = None

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        return self.load(self.kind(value), archive, name)

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        value: Any = stored
        if type(stored) is not self.kind or (
            self.kind is not str and (value < self.low or value > self.high)
        ):
            raise ValueError(f"{name} cannot be {value!r:.60}")
        if self.size:
            match_shape((value,), self.size, archive.sizes, name)
        return value


@dataclass(frozen=True)
class Numbers:
    """An array. Its entries are finite, at least `low` and, if they are codes, `below` a length."""

    dtype: type
    shape: str
    low: float | None = None
    below: str | None = None
    finite: bool = True

    def dump(self, value: Any, archive: Archive, name: str) -> str:
        array: Array = np.asarray(value).astype(self.dtype, casting="safe", copy=False)
        return archive.write_array(self._checked(array, archive, name), name)

    def load(self, stored: Any, archive: Archive, name: str) -> Array:
        return self._checked(archive.read_array(stored), archive, name)

    def _checked(self, array: Array, archive: Archive, name: str) -> Array:
        if array.dtype != self.dtype:
            raise ValueError(f"{name} holds {array.dtype}, not {np.dtype(self.dtype)}")
        # "n | h n" allows either number of axes.
        patterns = {len(pattern.split()): pattern for pattern in self.shape.split("|")}
        match_shape(array.shape, patterns.get(array.ndim, self.shape), archive.sizes, name)
        if self.below:
            check_range(name, array, archive.sizes[self.below], low=int(self.low or 0))
        elif self.low is not None and (array < self.low).any():
            raise ValueError(f"{name} has values below {self.low}")
        if self.finite and array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{name} has values that are not finite")
        return array


@dataclass(frozen=True)
class Rows:
    """An array of numbers as the user gave it. Only the length of its first axis is set."""

    size: str

    def dump(self, value: Any, archive: Archive, name: str) -> str:
        match_shape(value.shape[:1], self.size, archive.sizes, name)
        return archive.write_array(value, name)

    def load(self, stored: Any, archive: Archive, name: str) -> Array:
        array = archive.read_array(stored)
        match_shape(array.shape[:1], self.size, archive.sizes, name)
        return array


@dataclass(frozen=True)
class Shape:
    """The shape of an observation, whose product `size` names."""

    size: str

    def dump(self, value: Any, archive: Archive, name: str) -> list[int]:
        return list(self.load(list(value), archive, name))

    def load(self, stored: Any, archive: Archive, name: str) -> tuple[int, ...]:
        shape = tuple(Scalar(int, 1).load(length, archive, name) for length in stored)
        match_shape((math.prod(shape),), self.size, archive.sizes, name)
        return shape


@dataclass(frozen=True)
class Ids:
    """Integer or text ids: a sorted vocabulary, or just a list."""

    size: str
    vocabulary: bool = True

    def dump(self, value: Any, archive: Archive, name: str) -> str:
        return archive.write_array(self._checked(np.asarray(value), archive, name), name)

    def load(self, stored: Any, archive: Archive, name: str) -> Array:
        return self._checked(archive.read_array(stored), archive, name)

    def _checked(self, array: Array, archive: Archive, name: str) -> Array:
        match_shape(array.shape, self.size, archive.sizes, name)
        if not len(array) and vocabulary.is_text(array):
            return array
        return (vocabulary.check_vocabulary if self.vocabulary else vocabulary.as_ids)(name, array)


@dataclass(frozen=True)
class Maybe:
    """Another field, or None."""

    field: Field

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        return None if value is None else self.field.dump(value, archive, name)

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        return None if stored is None else self.field.load(stored, archive, name)


@dataclass(frozen=True)
class Added:
    """A field that files have from format `since` on. In older ones it reads as `default`."""

    since: int
    field: Field
    default: Any = None

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        return self.field.dump(value, archive, name)

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        return self.field.load(stored, archive, name)


@dataclass(frozen=True)
class Dropped:
    """A field that files lack from format `since` on. In older ones it is checked and ignored."""

    since: int
    field: Field

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        raise NotImplementedError(f"{name} is no longer written")

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        return self.field.load(stored, archive, name)


@dataclass(frozen=True)
class Record:
    """An object with fixed fields, each stored under its attribute's name less any underscores.

    Attributes
    ----------
    owner : type
        Its class, which may be `dict`.
    fields : dict
        By attribute, in an order that names each length before a code refers to it.
    build : callable, optional
        Makes the object from its class and fields. The default passes them as keywords.
    parts : callable, optional
        Returns the fields that are not simply attributes.
    """

    owner: type
    fields: Mapping[str, Field]
    build: Callable[[Any, dict[str, Any]], Any] | None = None
    parts: Callable[[Any], Mapping[str, Any]] | None = None

    def holds(self, value: Any) -> bool:
        """Tell whether `value` is of this very class. A subclass may have state of its own."""
        return type(value) is self.owner

    def dump(self, value: Any, archive: Archive, name: str) -> dict[str, Any]:
        parts = self.parts(value) if self.parts else {}
        stored = {}
        for attribute, field in self.fields.items():
            if isinstance(field, Dropped):
                continue
            part = parts[attribute] if attribute in parts else getattr(value, attribute)
            key = attribute.strip("_")
            stored[key] = field.dump(part, archive, f"{name}.{key}")
        return stored

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        absent = {
            attribute: field.default
            for attribute, field in self.fields.items()
            if isinstance(field, Added) and field.since > archive.format
        }
        dropped = {key: field for key, field in self.fields.items() if isinstance(field, Dropped)}
        lacking = absent.keys() | {
            key for key, field in dropped.items() if field.since <= archive.format
        }
        keys = {field: field.strip("_") for field in self.fields if field not in lacking}
        if not isinstance(stored, dict):
            raise ValueError(f"{name} cannot be {stored!r:.60}")
        if odd := stored.keys() ^ set(keys.values()):
            raise ValueError(f"{name} lacks or should not have {', '.join(sorted(odd))}")
        values = absent | {
            attribute: self.fields[attribute].load(stored[key], archive, f"{name}.{key}")
            for attribute, key in keys.items()
        }
        values = {key: value for key, value in values.items() if key not in dropped}
        return self.build(self.owner, values) if self.build else self.owner(**values)


@dataclass(frozen=True)
class Either:
    """One of two records, of which the `other` has fields that the `usual` lacks."""

    usual: Record
    other: Record

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        return (self.other if self.other.holds(value) else self.usual).dump(value, archive, name)

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        telling = self.other.fields.keys() - self.usual.fields.keys()
        other = isinstance(stored, dict) and not telling.isdisjoint(stored)
        return (self.other if other else self.usual).load(stored, archive, name)


def frame(columns: Mapping[str, Field]) -> Record:
    """Return the field for a DataFrame with fixed columns."""
    return Record(
        pd.DataFrame,
        columns,
        build=lambda owner, values: owner(values),
        parts=lambda table: {column: table[column].to_numpy() for column in columns},
    )


FLAG, REAL, TEXT = Scalar(bool), Scalar(float), Scalar(str)
COUNT, POSITIVE = Scalar(int, 0, 2**63 - 1), Scalar(float, 5e-324)


def floats(shape: str, **limits: Any) -> Numbers:
    """Return the field for an array of doubles."""
    return Numbers(np.float64, shape, **limits)


def codes(shape: str, below: str) -> Numbers:
    """Return the field for an array of codes."""
    return Numbers(np.int32, shape, below=below)


def counts(shape: str) -> Numbers:
    """Return the field for an array of counts."""
    return Numbers(np.int64, shape, low=0)
