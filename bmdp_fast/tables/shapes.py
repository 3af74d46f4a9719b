"""Tables that do not have a row per step and a column per role.

Wide tables and columns of paths have a row per episode, matrices have no episodes, and an id may be
spread over several columns. `with_shape` recognises them, and `reshaped` gives them the usual form.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Ints
from bmdp_fast.tables.columns import (
    ID_ROLES,
    TableSpec,
    VectorError,
    is_index,
    is_weight,
    option,
    plain,
    role_of,
    step_series,
)
from bmdp_fast.tables.spelling import NULLS, as_integers
from bmdp_fast.tables.table import (
    Cells,
    Coded,
    Table,
    as_coded,
    coded_text,
    join_columns,
    padded,
    spread,
)

# A table's shape is told from this many rows: enough to see ids recur, and quick at any width.
SAMPLE_ROWS = 20
# Of lines that each hold an episode, at least this share has several ids: many may have only one.
SEVERAL_IDS = 0.25
PATH_NAME = re.compile(r".*(path|journey|route|sequence|trace)s?")
_ARROW = re.compile(r"-{0,2}>+|=>|→|»")
# A lone sign without spaces, as in age>30, is no evidence of a path.
_PLAIN_ARROW = re.compile(r"\S (?:>+|»|=>) \S|->|→|\w>[^\W\d]|[^>]>[^>]{1,200}>")
_FRACTION = re.compile(r"-?[0-9]*[.,][0-9]+([eE][-+]?[0-9]+)?")


class MatrixError(ValueError):
    """A source holds a matrix of counts, which only `read_counts` reads."""

    def __str__(self) -> str:
        return f"{self.args[0]} holds a matrix, not episodes. Read it with read_counts."


def may_have_shape(spec: TableSpec, header: Sequence[Any]) -> bool:
    """Tell whether `with_shape` needs to see a table's first rows."""
    if not spec.is_id_log or spec.layout not in ("auto", "paths"):
        return False
    found = spec.candidates(header).keys()
    return not ({"episode", "context"} <= found and found & {"action", "next_context"})


def with_shape(
    spec: TableSpec, header: Sequence[Any], rows: list[list[str]], *, tabular: bool = True
) -> TableSpec:
    """Return the spec with the layout that a header and the first rows below it show."""
    if not may_have_shape(spec, header):
        return spec
    if (paths := _as_paths(spec, header, rows)) is not None:
        return paths
    shape = spec.layout == "auto" and guess_shape(spec, header, rows, tabular=tabular)
    return replace(spec, layout=shape) if shape else spec


def are_paths(texts: Sequence[str]) -> bool:
    """Tell texts such as "a > b > c"."""
    arrows = [text for text in texts if _ARROW.search(text) and "<" not in text]
    return len(arrows) >= SEVERAL_IDS * len(texts) and any(map(_PLAIN_ARROW.search, arrows))


def split_path(text: str) -> list[str]:
    """Return the ids along a path. An arrow at its end leads nowhere."""
    ids = [part.strip() for part in _ARROW.split(text)]
    return ids if ids[-1] or len(ids) == 1 else ids[:-1]


def _as_paths(spec: TableSpec, header: Sequence[Any], rows: list[list[str]]) -> TableSpec | None:
    """Return a spec for the table's column of paths, if it has one and a row per episode."""

    def cells(at: int) -> list[str]:
        return [row[at] for row in rows if at < len(row) and row[at]]

    columns = spec.candidates(header).get("context") or range(len(header))
    arrowed = [at for at in columns if are_paths(cells(at))]
    if len(arrowed) != 1:
        return None
    name = str(header[arrowed[0]])
    if _ARROW.search(name) or any(name in split_path(cell) for cell in cells(arrowed[0])):
        return None  # The first line is a path too, and no header.
    paths = replace(spec, layout="paths", chosen={**spec.chosen, "context": header[arrowed[0]]})
    found = paths.candidates(header)
    # Otherwise such text may be one id, as the trail to a page is.
    keys = [at for at in found.get("episode", []) if not is_weight(header[at])]
    ids = list(zip(*map(cells, keys), strict=False))
    stepless = "step" not in found or PATH_NAME.fullmatch(plain(name))
    apart = len(set(ids)) == len(ids) and spec.chosen.get("episode", "") is not None
    plain_table = stepless and apart and not {"action", "next_context"} & found.keys()
    return paths if spec.layout == "paths" or plain_table else None


def guess_shape(
    spec: TableSpec, header: Sequence[Any], rows: list[list[str]], *, tabular: bool = True
) -> str | None:
    """Return "matrix" or "wide" where a header and the first rows below it leave no doubt.

    Unless the source is known to be `tabular`, the header might be an episode, and must name ids.
    """
    found, names = spec.candidates(header), [str(name) for name in header]
    labels = [row[0] for row in rows if row]
    shared = sum(map(set(names[1:]).__contains__, labels))
    counts = all(
        cell[:1].isdigit() or cell in ("", "nan", "None") for row in rows for cell in row[1:]
    )
    # pandas numbers the rows and the columns of any table like this.
    numbered = is_index(names[0]) and names[1:] == list(map(str, range(len(names) - 1)))
    distinct = len(set(labels)) == len(labels) and len(set(names)) == len(names)
    square = counts and distinct and 2 * shared > len(labels) > 1 and not names[0].isdigit()
    if (
        square
        and (tabular or not names[0])
        and not numbered
        and not {"episode", "step", "next_context"} & found.keys()
    ):
        return "matrix"
    series = {names[at] for at in step_series(header)}
    cells = {cell for row in rows for cell in row}
    if len(series) < 3 or series & cells or found.keys() - {"episode", "count"}:
        return None
    has_ids = "episode" in found or is_index(names[0]) or plain(names[0]) == "id"
    forms = [{re.sub(r"\d+", "#", text) for text in texts} for texts in (series, cells)]
    unlike = tabular and not forms[0] & forms[1] and not names[0].isdigit()
    return "wide" if (has_ids or unlike) and max(map(len, rows), default=0) <= len(names) else None


def reshaped(table: Table, spec: TableSpec) -> Table:
    """Return a table with a row per step, a column per role, and its declared markers emptied."""
    if spec.layout == "paths":
        table = _split_paths(table)
    table = table.marked(spec.markers)
    if spec.layout == "wide":
        table = _unfold(table)
    for role in ID_ROLES:
        if f"{role} 2" in table and role not in spec.vector_roles:
            table = _combine(table, role)
    return table


def _split_paths(table: Table) -> Table:
    """Spread a column of paths into a row per context."""
    for name in table.without("context", "episode", "step", "count").columns:
        raise ValueError(
            f"A path is a whole episode, so the {role_of(name)} in {table.names[name]!r} belongs "
            f"to none of its steps. Leave it out with {option(role_of(name), None)}."
        )
    table.require("context")
    column = as_coded(table.columns["context"])
    paths = [split_path(str(text)) for text in column.values]
    sizes = np.array([len(path) for path in paths], dtype=np.int64)
    ids = np.fromiter(chain.from_iterable(paths), dtype=object)
    rows, steps = spread(sizes[column.codes])
    cells = coded_text(*pd.factorize(ids), trim=False)
    contexts = cells[(np.cumsum(sizes) - sizes)[column.codes][rows] + steps]
    return _as_episodes(table.without("step"), rows, steps, contexts)


def _as_episodes(table: Table, rows: Ints, steps: Ints, contexts: Cells) -> Table:
    """Return a row for each of the contexts, which came from `rows` that each hold an episode."""
    table = table.without("context").take(rows)
    table = replace(table, columns={**table.columns, "context": contexts}, spare=())
    table = table.adding(step=steps)
    return table if "episode" in table else table.adding(episode=table.places)


def _combine(table: Table, role: str) -> Table:
    """Join the columns of a role into one id, spelled as a tuple is. It is empty if any part is."""
    names = table.parts(role)
    filled = ~np.any([table.missing(name) for name in names], axis=0)
    words, parts, codes = [], [], np.zeros(np.count_nonzero(filled), np.int64)
    for name in names:
        column = as_coded(table.columns[name][filled])
        words.append([_word(table, name, value) for value in column.values])
        # Only a chunk of the column may be here, so a -1 cannot be told from other negative ids.
        numbers = as_integers(words[-1])
        ids = np.array(words[-1], dtype=object) if numbers is None else numbers[numbers != -1]
        table.markers.check(role, np.unique(ids))
        parts.append(column.codes)
        codes = pd.factorize(codes * len(column.values) + column.codes)[0]
    firsts = np.unique(codes, return_index=True)[1]
    spelled = [np.array(own, object)[part[firsts]] for own, part in zip(words, parts, strict=True)]
    ids = np.array([shlex.join(row) for row in zip(*spelled, strict=True)], dtype=object)
    combined = padded(Coded(codes.astype(np.int32), ids), filled)
    return replace(table, columns={**table.without(role).columns, role: combined})


def _word(table: Table, name: str, value: Any) -> str:
    """Spell one part of an id, with 3.0 as 3. A fraction is part of a vector."""
    text = str(int(value) if isinstance(value, bool | np.bool_) else value)
    if (table.spelled or not isinstance(value, str)) and _FRACTION.fullmatch(text):
        if (whole := as_integers([text])) is not None:
            return str(whole[0])
        if role_of(name) != "episode":
            raise VectorError(f"The column {table.names[name]!r} has {text}, which is no id.")
    return text


def _unfold(table: Table) -> Table:
    """Spread a wide table into a row per context. Empty cells at a row's ends are padding."""
    names = table.parts("context")
    absent = np.stack([table.missing(n) | table.holds(n, NULLS.__contains__) for n in names], 1)
    begun, unfinished = np.cumsum(~absent, axis=1), np.cumsum(~absent[:, ::-1], axis=1)[:, ::-1]
    rows, steps = np.nonzero((begun > 0) & (unfinished > 0))
    cells = join_columns([table.columns[name] for name in names], spelled=table.spelled)
    cells = cells[steps * len(table) + rows]
    if (holes := absent[rows, steps]).any():
        cells = padded(cells[~holes], ~holes)
    return _as_episodes(table, rows, steps, cells)
