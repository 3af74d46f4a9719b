"""A table of features with a row for each id, such as a catalogue, as a matrix of numbers."""

import re
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.arguments import as_pandas, check_floats
from bmdp_fast.regression.design import MISSING, VALUE, Design
from bmdp_fast.tables.ids import encode, is_text, lookup, preview
from bmdp_fast.tables.schema import Schema

MOST_TERMS = 200  # Per column of text. A fit's time and memory grow with them.
# Of the ids, for a column to be theirs. No measurement matches so many, yet a row may be lacking.
MOST_IDS = 0.9
HIGH = " high"
DATE_SPELLINGS = ("ISO8601", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%b-%Y")


def align_features(
    name: str, table: Any, observed_ids: Array, id_name: str | None = None
) -> tuple[Array, Floats]:
    """Return the sorted ids of a table of features, and its rows in that order, as numbers.

    A frame's ids are in its column `id_name`, or else in a first column that lists the observed
    ids, or else in its index. Row i of an array belongs to id i.
    """
    return named_features(name, table, observed_ids, id_name)[:2]


def named_features(
    name: str, table: Any, observed_ids: Array, id_name: str | None = None
) -> tuple[Array, Floats, list[str] | None]:
    """Do as `align_features`, and add what each column of numbers means. An array's have no names.

    The name of a column that holds a measurement ends in `HIGH`.
    """
    meanings = None
    if isinstance(frame := as_pandas(table), pd.DataFrame):
        if id_name in frame.columns:
            frame = frame.set_index(id_name)
        elif _starts_with_ids(frame, observed_ids):
            frame = frame.set_index(frame.columns[0])
        else:
            frame = as_pandas(table, indexed=True)
        _check_shape(name, frame.shape)
        ids, codes = encode(f"{name}.index", frame.index)
        if len(ids) < len(codes):
            twice = preview(ids[np.bincount(codes) > 1])
            raise ValueError(f"{name} has more than one row for {twice}. Keep one row per id.")
        values, meanings = _as_numbers(name, frame)
        values = values[np.argsort(codes)]
    else:
        values = check_floats(name, table.toarray() if sp.issparse(table) else table)
        _check_shape(name, values.shape)
        if is_text(observed_ids):
            raise ValueError(f"{name} must be a DataFrame indexed by id, since the ids are text.")
        ids = np.arange(len(values))
    if (missing := lookup(ids, name, observed_ids) < 0).any():
        raise ValueError(
            f"{name} has no row for the observed id {preview(observed_ids[missing])}. "
            "Add the row; in a plain array, row i belongs to id i."
        )
    return ids, values, meanings


def _check_shape(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"{name} must have a row per id and some columns, got {shape}.")


def _starts_with_ids(frame: pd.DataFrame, observed_ids: Array) -> bool:
    if frame.shape[1] < 2 or frame.index.name is not None:
        return False
    first = frame.iloc[:, 0]
    if first.dtype.kind not in "iuO" or first.nunique() <= MOST_IDS * len(first):
        return False
    return bool(pd.Index(observed_ids).isin(first).mean() > MOST_IDS)


def _as_numbers(name: str, frame: pd.DataFrame) -> tuple[Floats, list[str]]:
    """Return standardised values and indicators, and their meanings. Or one constant column."""
    columns = frame.reset_index(drop=True).apply(_with_dates)
    try:
        schema = Schema.of(columns)
        encoded = schema.encode(columns)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} cannot be read. {error}") from None
    design = Design.fit(encoded, schema.categorical, levels=schema.levels, max_levels=MOST_TERMS)
    if not design.n_outputs:
        return np.zeros((len(frame), 1)), ["constant"]
    return design.transform(encoded), [
        _meaning(schema, design, at) for at in range(design.n_outputs)
    ]


def _meaning(schema: Schema, design: Design, output: int) -> str:
    column = schema.columns[design.sources[output]]
    if design.roles[output] == MISSING:
        return f"no {column.name}"
    if design.roles[output] == VALUE:
        return f"{column.name}{HIGH}"
    codes = design.term_codes[design.term_outputs == output]
    levels = [str(column.levels[int(code)]) for code in codes]
    if len(levels) == 1:
        return f"{column.name}={levels[0]}"
    words = [re.findall(r"[^\W_]+", level.casefold()) for level in levels]
    shared = set.intersection(*map(set, words))
    return f"{column.name}={' '.join(word for word in words[0] if word in shared)}"


def _with_dates(column: pd.Series) -> pd.Series:
    """Return a column as dates if it is text that spells them all in one way, else as it is."""
    if pd.api.types.infer_dtype(column) != "string" or (texts := column.dropna()).empty:
        return column
    if texts.iloc[0].isdecimal():  # A code such as 2040 would pass for a year.
        return column
    for spelling in DATE_SPELLINGS:
        dates = pd.to_datetime(column, format=spelling, errors="coerce", utc=True)
        if dates.count() == len(texts):
            return dates
    return column
