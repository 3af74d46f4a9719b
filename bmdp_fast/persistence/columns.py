"""The stored fields of a table's schema, and of the design that is made from its columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._support.arguments import check_choice, check_range
from bmdp_fast.persistence.archive import Archive
from bmdp_fast.persistence.fields import (
    REAL,
    TEXT,
    Field,
    Numbers,
    Record,
    Scalar,
    codes,
    floats,
)
from bmdp_fast.regression.design import TERM, Design
from bmdp_fast.tables.schema import WANTED, Column, Schema

_PLAIN = (str, int, float, bool)


@dataclass(frozen=True)
class Apart:
    """A field whose named lengths are its own, so that one archive can hold several."""

    field: Field

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        outer, archive.sizes = archive.sizes, {}
        stored = self.field.dump(value, archive, name)
        archive.sizes = outer
        return stored

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        outer, archive.sizes = archive.sizes, {}
        value = self.field.load(stored, archive, name)
        archive.sizes = outer
        return value


@dataclass(frozen=True)
class Each:
    """A tuple of any length, whose items are all one field."""

    field: Field

    def dump(self, value: Any, archive: Archive, name: str) -> list[Any]:
        return [self.field.dump(item, archive, f"{name}.{at}") for at, item in enumerate(value)]

    def load(self, stored: Any, archive: Archive, name: str) -> tuple[Any, ...]:
        if not isinstance(stored, list):
            raise ValueError(f"{name} cannot be {stored!r:.60}")
        items = enumerate(stored)
        return tuple(self.field.load(item, archive, f"{name}.{at}") for at, item in items)


class _Label:
    """A name or a level. One that JSON lacks, such as an interval, is stored as its text.

    Levels are matched by their text, so a table is encoded after loading as it was before.
    """

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        return value if type(value) in _PLAIN else str(value)

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        if type(stored) not in _PLAIN:
            raise ValueError(f"{name} cannot be {stored!r:.60}")
        return stored


def _build_column(owner: Any, values: dict[str, Any]) -> Any:
    check_choice("a column's kind", values["kind"], WANTED)
    if values["dtype"] != "ordered":
        pd.api.types.pandas_dtype(values["dtype"])
    if len(set(values["levels"])) < len(values["levels"]):
        raise ValueError(f"the column {values['name']!r} has a level twice")
    if not -1 <= values["blank"] < len(values["levels"]):
        raise ValueError(f"the column {values['name']!r} has no level for its empty cells")
    return owner(**values)


def _build_schema(owner: Any, values: dict[str, Any]) -> Any:
    check_choice("the schema's library", values["library"], ("pandas", "polars"))
    return owner(**values)


_COLUMN = Record(
    Column,
    {
        "name": _Label(),
        "kind": TEXT,
        "dtype": TEXT,
        "levels": Each(_Label()),
        "markers": Each(REAL),
        "blank": Scalar(int),
    },
    _build_column,
)
SCHEMA = Record(Schema, {"columns": Each(_COLUMN), "library": TEXT}, _build_schema)


def _build_design(owner: Any, values: dict[str, Any]) -> Any:
    check_range("the design's roles", values["roles"], TERM + 1)
    return owner(**values)


DESIGN = Apart(
    Record(
        Design,
        {
            "n_columns": Scalar(int, 0, size="columns"),
            "sources": codes("outputs", "columns"),
            "roles": Numbers(np.int32, "outputs"),
            **dict.fromkeys(("lows", "highs", "centres"), floats("outputs")),
            "scales": floats("outputs", low=5e-324),
            "term_codes": floats("marks"),
            "term_outputs": codes("marks", "outputs"),
        },
        _build_design,
    )
)
