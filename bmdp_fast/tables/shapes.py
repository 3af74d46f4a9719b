"""Tables that are not a row per step: wide tables of sequences, and matrices of counts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bmdp_fast.tables.columns import Schema, is_index, plain, role_of, step_series
from bmdp_fast.tables.spelling import NULLS
from bmdp_fast.tables.table import Table, join_columns, padded


class MatrixError(ValueError):
    """A source holds a matrix of counts, which only `read_counts` reads."""

    def __str__(self) -> str:
        return f"{self.args[0]} holds a matrix, not episodes. Read it with read_counts."


def guess_shape(
    schema: Schema, header: Sequence[Any], rows: list[list[str]], *, tabular: bool = True
) -> str | None:
    """Return "matrix" or "wide" where a header and the first rows below it leave no doubt.

    Unless the source is known to be `tabular`, the header might be an episode, and must name ids.
    """
    found, names = schema.candidates(header), [str(name) for name in header]
    labels = [row[0] for row in rows if row]
    shared = sum(label in names[1:] for label in labels)
    counts = all(cell[:1].isdigit() or cell in ("", "nan") for row in rows for cell in row[1:])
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
    series, cells = (
        {names[at] for at in step_series(header)},
        {cell for row in rows for cell in row},
    )
    if len(series) < 3 or series & cells or found.keys() - {"episode"}:
        return None
    has_ids = "episode" in found or is_index(names[0]) or plain(names[0]) == "id"
    forms = [{re.sub(r"\d+", "#", text) for text in texts} for texts in (series, cells)]
    unlike = tabular and not forms[0] & forms[1] and not names[0].isdigit()
    return "wide" if (has_ids or unlike) and max(map(len, rows), default=0) <= len(names) else None


def unfold(table: Table) -> Table:
    """Spread a wide table into a row per context. Empty cells at a row's ends are padding."""
    names = [name for name in table.columns if role_of(name) == "context"]
    absent = np.stack([table.missing(n) | table.holds(n, NULLS.__contains__) for n in names], 1)
    begun, unfinished = np.cumsum(~absent, axis=1), np.cumsum(~absent[:, ::-1], axis=1)[:, ::-1]
    rows, steps = np.nonzero((begun > 0) & (unfinished > 0))
    cells = join_columns([table.columns[name] for name in names], spelled=table.spelled)
    columns = {"context": cells[steps * len(table) + rows]}
    if (holes := absent[rows, steps]).any():
        columns["context"] = padded(columns["context"][~holes], ~holes)
    table = table.without("context").take(rows)
    table = replace(table, columns={**table.columns, **columns}, spare=()).adding(step=steps)
    return table if "episode" in table else table.adding(episode=table.places)
