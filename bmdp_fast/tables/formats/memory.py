"""Sources whose values have types: frames, dicts of arrays, and the files that load as those."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast._support.arguments import as_pandas, is_arrow_table
from bmdp_fast.tables.columns import (
    FLAGS,
    ID_ROLES,
    ColumnChoice,
    TableSpec,
    VectorError,
    role_of,
)
from bmdp_fast.tables.formats.blocks import EXCEL, extension
from bmdp_fast.tables.labels import is_unlabelled
from bmdp_fast.tables.markers import TOTAL
from bmdp_fast.tables.sequences import unmasked_lengths
from bmdp_fast.tables.shapes import SAMPLE_ROWS, MatrixError, may_have_shape, reshaped, with_shape
from bmdp_fast.tables.spelling import AS_VECTORS, UNCALCULATED
from bmdp_fast.tables.table import (
    FILE_SHIFT,
    Cells,
    Coded,
    Source,
    Table,
    as_column,
    padded,
    spread,
)


def memory_table(data: Any, spec: TableSpec, source: Source = Source("frame")) -> Table:  # noqa: B008
    """Take a frame or a mapping of columns. Rows are named by position, from 0."""
    data = data if hasattr(data, "select") else as_pandas(data)
    if is_arrow_table(data):  # Columns that are not read may be of types that pandas lacks.
        names = column_names(data)
        heads = zip(*(data[name][:SAMPLE_ROWS] for name in names), strict=True)
        spec = _shaped(spec, names, heads, source)
        return typed_table(
            names, lambda at: as_pandas(data.select([names[at]])).iloc[:, 0], spec, source
        )
    if isinstance(data, pd.DataFrame):
        labelled = not is_unlabelled(data.index)
        header = [data.index.name or "", *data.columns] if labelled else list(data.columns)
        heads = data.iloc[:SAMPLE_ROWS].itertuples(index=labelled, name=None)
        spec = _shaped(spec, header, heads, source)
        levels = spec.with_index(list(data.columns), data.index.names)
        frame = data.reset_index(levels) if levels else data
        tail = range(max(len(data) - SAMPLE_ROWS, 0), len(data) if data.shape[1] else 0)
        last = data.iloc[tail.start :]
        named = data.index.dtype.kind == "O" or not data.shape[1]
        return typed_table(
            list(frame.columns),
            lambda at: frame.iloc[:, at],
            spec,
            source,
            labels=dict(zip(tail, last.index if named else last.iloc[:, 0], strict=False)),
        )
    if isinstance(data, Mapping):
        keys = list(data)
        if all(isinstance(cells, list) for cells in data.values()):
            heads = zip(*(cells[:SAMPLE_ROWS] for cells in data.values()), strict=False)
            spec = _shaped(spec, keys, heads, source)
        return typed_table(keys, lambda at: data[keys[at]], spec, source)
    raise TypeError(
        f"{source.path} must be a pandas, polars or Arrow table or a dict of arrays, got "
        f"{type(data).__name__}. Use Episodes.from_arrays for sequences, read_episodes for files."
    )


def column_names(table: Any) -> list[str]:
    """Return the names of the columns of a polars or Arrow table."""
    return list(table.column_names if hasattr(table, "column_names") else table.columns)


def _shaped(spec: TableSpec, header: list[Any], rows: Iterable[Any], source: Source) -> TableSpec:
    if header and may_have_shape(spec, header):
        spec = with_shape(spec, header, [list(map(str, row)) for row in rows])
    if spec.layout == "matrix":
        raise MatrixError(source.path)
    return spec


def typed_table(
    header: Sequence[Any],
    fetch: Callable[[int], Any],
    spec: TableSpec,
    source: Source,
    rows: int | Ints = 0,
    unit: str = "row",
    *,
    labels: Mapping[int, Any] | None = None,
) -> Table:
    """Choose among the columns that `fetch` returns, and build a table of them."""
    chosen = spec.select(header, str(source.path), source.keys)
    return make_table(chosen, lambda _, at: _as_array(fetch(at)), source, rows, unit, labels=labels)


def make_table(
    chosen: ColumnChoice,
    fetch: Callable[[str, int], Any],
    source: Source,
    rows: int | Ints,
    unit: str,
    *,
    spelled: bool = False,
    labels: Mapping[int, Any] | None = None,
) -> Table:
    """Build a table from the columns that `fetch` returns. `rows` numbers them, or the first.

    `labels` has the first cell of the last few rows, by their numbers, even if it is not read.
    """
    names = {role: chosen.header[at] for role, at in chosen.roles.items()}
    arrays = {role: fetch(role, at) for role, at in chosen.roles.items() if at < chosen.n_own}
    size = len(next(iter(arrays.values()), ()))
    for role, array in arrays.items():
        if len(array) != size:
            raise ValueError(
                f"{source.path} has {len(array)} values of {names[role]!r}, but {size} of "
                f"{names[next(iter(arrays))]!r}. Each row needs one of each."
            )
    places = source.places(rows)
    places = np.arange(places, places + size) if isinstance(rows, int) else places
    table = Table(
        {},
        places,
        source.origins(unit),
        spelled,
        names=names,
        spare=chosen.spare,
        weights=chosen.weights,
        markers=chosen.spec.markers,
    )
    nested = not spelled and chosen.spec.is_log and _is_nested(arrays.get("context"))
    vectors = () if spelled else chosen.spec.vector_roles
    if nested and _holds_episodes(arrays, bool(vectors)):
        table = _unnest(table, arrays, vectors)
    elif vectors:
        table = replace(table, columns={r: _column(r, a, vectors) for r, a in arrays.items()})
        table = _without_totals(table, chosen, labels or {})
    else:
        # Beside a single action or step, a list is the parts of one context.
        for role in {"context", "next_context"} & arrays.keys() if nested else ():
            arrays[role] = _as_tuples(table, role, arrays[role])
        columns = arrays if spelled else {r: _flat_column(r, cells) for r, cells in arrays.items()}
        table = _without_remarks(replace(table, columns=columns), chosen)
        table = _without_totals(table, chosen, labels or {})
    keys = {}
    for role in names.keys() - arrays.keys():
        codes, values = pd.factorize(np.array([source.keys[names[role]]]))
        values = values.astype(object) if values.dtype.kind == "U" else values
        keys[role] = Coded(codes.astype(np.int32).repeat(len(table)), values)
    table = replace(table, columns={**table.columns, **keys}, made=table.made - keys.keys())
    for name in table.columns if spelled and extension(source.path) in EXCEL else ():
        for row in np.flatnonzero(table.holds(name, UNCALCULATED.__eq__))[:1]:
            table.refuse(
                row,
                f"the {role_of(name)} is a formula with no stored result. Open the workbook in a "
                "spreadsheet program, and save it.",
            )
    return reshaped(table, chosen.spec)


def _without_remarks(table: Table, chosen: ColumnChoice) -> Table:
    """Drop blank rows, comments, and headers left by joining files."""
    if len(table.columns) < 2 or not len(table):
        return table
    first, *others = sorted(table.columns, key=chosen.roles.__getitem__)
    blank, repeated = table.missing(first), np.zeros(len(table), dtype=bool)
    if table.spelled:
        repeated = table.holds(first, table.names[first].__eq__)
        blank = blank | table.holds(first, lambda text: text.startswith(("#", "```")))
    if blank.any() or repeated.any():
        for role in others:
            blank = blank & table.missing(role)
            repeated = repeated & table.holds(role, str(table.names[role]).__eq__)
        table = table.take(~(blank | repeated))
    return table


def _without_totals(table: Table, chosen: ColumnChoice, labels: Mapping[int, Any]) -> Table:
    """Leave out the last rows of totals, or refuse one that could be data."""
    if len(table) < 2:
        return table
    first = min(table.columns, key=chosen.roles.__getitem__)
    word, role = table.show(first, -1), role_of(first)
    if TOTAL.fullmatch(word):
        if table.holds(first, word.__eq__).sum() > 1:
            return table
    else:
        word, first = str(labels.get(int(table.places[-1]) % (1 << FILE_SHIFT))), ""
        if not TOTAL.fullmatch(word) or list(map(str, labels.values())).count(word) > 1:
            return table
    markers = table.markers
    if any(word in values for values in markers.declared.values()):
        return _without_totals(table.take(slice(-1)), chosen, labels)
    if markers.trusts("context") or markers.trusts(role):
        return table
    ids = [name for name in table.parts(*ID_ROLES) if name != first]
    if not ids or not all(table.missing(name)[-1] for name in ids):
        table.refuse(
            -1,
            f"this looks like a row of totals. If it is, pass {markers.option('context', [word])} "
            f"to leave it out. If it is data, pass {markers.option('context', [])}.",
        )
    warnings.warn(f"{table.where(-1)} looks like a row of totals, and is left out.", stacklevel=2)
    return _without_totals(table.take(slice(-1)), chosen, labels)


def _as_array(values: Any) -> Any:
    if isinstance(values, pd.Series):
        lists = isinstance(values.dtype, pd.ArrowDtype) and values.dtype.type is list
        return _as_array(values.tolist()) if lists else values
    if isinstance(values, list | tuple):
        return np.fromiter(values, dtype=object, count=len(values))
    array = np.atleast_1d(values)
    return array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array


def _as_tuples(rows: Table, role: str, values: Any) -> Array:
    lengths = _lengths(rows, role, values)
    for row in np.flatnonzero(lengths != lengths[0])[:1]:
        rows.refuse(row, f"the {role} is a list of another length, beside a single action or step.")
    parts = np.array(list(values)).reshape(len(values), -1)
    if parts.dtype.kind == "f":
        for row in np.flatnonzero((parts != np.floor(parts)).any(axis=1))[:1]:
            raise VectorError(f"{rows.where(row)}: the {role} is continuous.")
    return np.fromiter(map(tuple, parts.tolist()), dtype=object, count=len(parts))


def _flat_column(role: str, values: Any) -> Cells:
    if values.ndim != 1:
        raise VectorError(
            f"The {role} column must hold one value per row, got shape {values.shape}."
        )
    return as_column(role, values)


def _column(role: str, values: Any, vectors: Sequence[str]) -> Cells:
    """Take a column which, if its role is among `vectors`, may have an array in each row."""
    if role_of(role) not in vectors or not _is_nested(values):
        return _flat_column(role, values)
    filled = np.ones(len(values), dtype=bool)
    if values.ndim == 1:
        filled = np.array([isinstance(cell, list | np.ndarray) for cell in values])
        try:
            values = np.array(list(np.asarray(values)[filled]))
            values = values.astype(float) if values.dtype == object else values
        except (ValueError, TypeError):
            raise ValueError(
                f"The {role} column must hold numbers in lists of one shape."
            ) from None
    if values.dtype.kind not in "biuf":
        raise TypeError(f"The {role} column must hold real numbers, got {values.dtype}.")
    return padded(values, filled)


def _holds_episodes(arrays: Mapping[str, Any], vectors: bool) -> bool:
    """Tell rows that each hold an episode from rows that each hold a context with parts."""
    if not vectors:
        return all(_is_nested(arrays[role]) for role in {"action", "step"} & arrays.keys())
    if "reward" in arrays or "step" in arrays:
        return _is_nested(arrays.get("reward", arrays.get("step")))
    ids, first = arrays.get("episode", ()), np.asarray(arrays["context"])[0]
    listed = all(_is_nested(cells) for role, cells in arrays.items() if role != "episode")
    return listed and np.ndim(first) > 1 and len(ids) == len(set(ids))


def _is_nested(values: Any) -> bool:
    if values is None:
        return False
    if values.ndim != 1 or values.dtype != object or not len(values):
        return bool(values.ndim > 1)
    return isinstance(np.asarray(values)[0], list | np.ndarray)


def _unnest(rows: Table, arrays: Mapping[str, Any], vectors: Sequence[str]) -> Table:
    """Spread rows that each hold an episode, as lists, into a row per context."""
    lengths = _lengths(rows, "context", arrays["context"])
    parent, steps = spread(lengths)
    last = steps == lengths[parent] - 1
    columns: dict[str, Cells] = {}
    for role, values in arrays.items():
        if role_of(role) in ("episode", "count") and not _is_nested(values):
            columns[role] = as_column(role, values)[parent]
            continue
        if role_of(role) in FLAGS and not _is_nested(values):
            columns[role] = padded(as_column(role, values)[lengths > 0], last)
            continue
        sizes = _lengths(rows, role, values)
        if (wrong := (sizes != lengths) & (sizes != lengths - 1)).any():
            row = wrong.argmax()
            rows.refuse(
                row,
                f"the episode has {lengths[row]} contexts and {sizes[row]} of {role}; it needs "
                "one fewer than contexts.",
            )
        if values.ndim > 1:
            flat = _column(role, values.reshape(sizes.sum(), *values.shape[2:]), vectors)
        elif _is_nested(cells := np.fromiter(chain.from_iterable(values), dtype=object)):
            if role not in vectors:
                raise VectorError(f"{rows.where(0)}: each {role} is a list.")
            flat = _column(role, cells, vectors)
        else:
            flat = as_column(role, cells)
        filled = steps < sizes[parent]
        if role_of(role) in FLAGS:  # The last transition's flag moves to the last context.
            filled = (steps < sizes[parent] - 1) | (last & (sizes[parent] > 0))
        columns[role] = padded(flat, filled)
    table = replace(rows, columns=columns, places=rows.places[parent], spare=())
    if np.ma.is_masked(arrays["context"]):  # Masked cells after an episode's end are padding.
        kept = (steps < unmasked_lengths(arrays["context"])[parent]).nonzero()[0]
        table, steps = table.take(kept), steps[kept]
    table = table if "episode" in table else table.adding(episode=table.places)
    return table if "step" in table else table.adding(step=steps)


def _lengths(rows: Table, role: str, values: Any) -> Ints:
    if values.ndim > 1:
        return np.full(len(values), values.shape[1])
    for row, cell in enumerate(values):
        if not isinstance(cell, list | np.ndarray):
            rows.refuse(
                row,
                f"a list of contexts is read as an episode, but the {role} here is not a list. "
                f"If the contexts are vectors, use {AS_VECTORS}.",
            )
    return np.array([len(cell) for cell in values], dtype=np.int64)
