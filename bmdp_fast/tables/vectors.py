"""Reading logs whose observations are vectors.

Each vector is replaced by a number, so that the rows are ordered, linked and ended exactly as in a
log of ids. The vectors are put back afterwards.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast._support.arguments import as_pandas, check_choice
from bmdp_fast.tables.columns import (
    USUAL_NAMES,
    Columns,
    ReadOptions,
    Schema,
    is_index,
    next_names,
    numbered_series,
    plain,
    role_of,
)
from bmdp_fast.tables.rows import log_fields
from bmdp_fast.tables.sources import whole_log
from bmdp_fast.tables.table import Coded, Table


def vector_fields(
    source: Any,
    *,
    columns: Columns = None,
    layout: str = "auto",
    gaps: str = "error",
    terminated: bool = False,
    names: Sequence[str] | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Return the flat arrays of a log of vectors, by name; see `bmdp_fast.read_trajectories`."""
    check_choice("layout", layout, ("auto", "bandit"))
    options = _VectorOptions(columns, layout, gaps, 1, [], terminated, names, encoding)
    table = whole_log(as_pandas(source), options)
    observations, n = _vectors(table, "context"), len(table)
    headers = [str(table.names[name]) for name in table.columns if role_of(name) == "context"]
    named = np.array(headers, object) if observations.shape[1:] == (len(headers),) else None
    codes: Ints = np.arange(n)
    if "next_context" in table:
        if (later := _vectors(table, "next_context")).shape != observations.shape:
            raise ValueError(
                f"The observations have shape {observations.shape[1:]}, but the next ones have "
                f"{later.shape[1:]}."
            )
        observations = np.concatenate([observations, later])
        codes = _first_equal(observations)
    seen = _stand_in(observations, codes)
    stand_ins = {"context": seen[:n]} | ({"next_context": seen[n:]} if len(seen) > n else {})
    if (actions := _vector_actions(table)) is not None:
        stand_ins["action"] = _stand_in(actions, np.arange(n))
    table = replace(table, columns={**table.without(*stand_ins).columns, **stand_ins})
    log = log_fields(table, options)
    rows = log["context_ids"][log["contexts"]]
    # An episode that ended with no observation after its last action repeats the one before.
    ends = np.flatnonzero(np.isin(rows, log["terminal_contexts"]))
    rows[ends] = rows[ends - 1]
    taken: Any = log["action_ids"][log["actions"]] if "actions" in log else None
    if actions is not None:
        taken = actions[taken]
        if "action 2" in table.names and not (taken % 1).any():
            taken = taken.astype(np.int64)
    shared = ("offsets", "rewards", "action_probabilities", "terminated", "episode_ids")
    steps = {name: log.get(name) for name in shared}
    return {"observations": observations[rows], "actions": taken, "columns": named, **steps}


class _VectorOptions(ReadOptions):
    @cached_property
    def schema(self) -> Schema:
        chosen = {} if self.columns is None else self.columns
        return _Schema(USUAL_NAMES, ("context",), chosen, (), "vectors", self.names, self.encoding)


class _Schema(Schema):
    def candidates(self, header: Sequence[Any]) -> dict[str, list[int]]:
        """Return the positions for each role, where a vector may have many."""
        found = super().candidates(header)
        names = [plain(name) for name in header]
        for role in {"context", "action"} - found.keys() - self.chosen.keys():
            if series := numbered_series(header, role):
                found[role] = series
        taken = {at for positions in found.values() for at in positions}
        spare = [at for at, name in enumerate(header) if at not in taken and not is_index(name)]
        # With no role at all, a line of numbers is data and not a header.
        headed = found or not any(re.match(r"[-+.]?\d", str(name)) for name in header)
        unnamed = headed and "context" not in found and "context" not in self.chosen
        own = spare if unnamed else found.get("context", [])
        positions = {names[at]: at for at in spare}
        later = {at: _next_column(names[at], positions) for at in own}
        if "next_context" not in self.chosen and not found.get("next_context"):
            found["next_context"] = [at for at in later.values() if at is not None]
        found["context"] = [at for at in own if at not in later.values()]
        return {role: positions for role, positions in found.items() if positions}


def _next_column(name: str, positions: dict[str, int]) -> int | None:
    """Return the position of next_obs_0 or obs_0_next for obs_0, if there is one."""
    stem = name.rstrip("0123456789")
    spellings = [word + name[len(stem) :] for word in next_names(stem).split()] + [f"{name}next"]
    return next(
        (positions[word] for word in spellings if word in positions and "next" in word), None
    )


def _vectors(table: Table, role: str) -> Array:
    """Return a role's columns side by side, with NaN for an empty cell."""
    names = [name for name in table.columns if role_of(name) == role]
    parts = []
    for name in names:
        if isinstance(column := table.columns[name], np.ndarray) and column.ndim > 1:
            parts.append(column)
        else:
            problem = (
                f"is no number, in the column {table.names[name]!r}. If that is no part of the "
                f"vector, name those that are: columns={{{role!r}: [...]}} (--column {role}=NAME, "
                "once for each)."
            )
            parts.append(table.numbers(name, problem)[:, None])
    if len(parts) == 1:
        return parts[0]
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def _vector_actions(table: Table) -> Array | None:
    """Return the actions unless they are one column of ids."""
    if "action" not in table:
        return None
    column = table.columns["action"]
    if "action 2" in table or (isinstance(column, np.ndarray) and column.ndim > 1):
        return _vectors(table, "action")
    try:
        numbers = table.numbers("action")
    except ValueError:
        return None
    return numbers if (numbers % 1 > 0).any() else None


def _first_equal(vectors: Array) -> Ints:
    """Return the position of the first vector that equals each."""
    rows = np.ascontiguousarray(vectors.reshape(len(vectors), -1))
    whole = rows.view((np.void, rows.shape[1] * rows.itemsize)).ravel()
    _, firsts, kinds = np.unique(whole, return_index=True, return_inverse=True)
    return firsts[kinds]


def _stand_in(vectors: Array, codes: Ints) -> Coded:
    """Return a column of numbers in place of vectors, empty where one has a NaN."""
    absent = np.isnan(vectors.reshape(len(vectors), -1)).any(axis=1)
    return Coded(np.where(absent, -1, codes).astype(np.int32), np.arange(len(vectors)))
