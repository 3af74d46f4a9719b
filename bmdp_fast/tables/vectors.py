"""Reading logs whose observations are vectors, or rows of features.

Each observation is replaced by a number, so that the rows are ordered, linked and ended exactly as
in a log of ids. The observations are put back afterwards. Where each of their parts has a column,
those may be of any kind, and a `Schema` encodes them. Arrays in one column stay as they are.
"""

import logging
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.arguments import as_pandas, check_choice, is_arrow_table
from bmdp_fast.tables import schema as features
from bmdp_fast.tables.columns import (
    USUAL_NAMES,
    ReadOptions,
    TableSpec,
    date_beside,
    is_index,
    next_column,
    numbered_series,
    option,
    plain,
    unsure,
)
from bmdp_fast.tables.rows import FlatLog, flat_log
from bmdp_fast.tables.sources import whole_log
from bmdp_fast.tables.spelling import NULLS, are_words
from bmdp_fast.tables.table import FILE_SHIFT, Coded, Table
from bmdp_fast.tables.times import feature_dates

# A column of single values is the whole observation only under these names. Under another, such as
# "state" or "activity", it is one feature among the rest.
_WHOLE = ("context", "observation obs")


def vector_fields(source: Any, options: ReadOptions) -> tuple[dict[str, Any], FlatLog]:
    """Return the flat arrays of a log of vectors by name, and the log of their stand-ins."""
    check_choice("layout", options.layout, ("auto", "bandit", "lines"))
    if options.layout == "lines" and not str(source).lower().endswith(".npz"):
        raise ValueError('For vectors, layout="lines" is only for the arrays of a .npz file.')
    choices = {field.name: getattr(options, field.name) for field in fields(options)}
    options = replace(_VectorOptions(**choices), terminal_contexts=[])
    source = source if hasattr(source, "select") else as_pandas(source)
    columns = options.columns
    table = whole_log(source, options)
    if "count" in table:
        raise ValueError(
            f"A log of vectors takes no counts. Repeat its rows, or pass {option('count', None)}."
        )
    if _is_one_feature(table) and "context" not in (columns or {}):
        table = whole_log(source, replace(options, whole_names=_WHOLE))
    schema, n = None, len(table)
    roles = [role for role in ("context", "next_context") if role in table]
    if any(_holds_arrays(table, name) for name in table.parts(*roles)):
        observations = _arrays(table, roles)
        absent = _have_gaps(observations)
    else:
        schema, observations = _features(table, roles, source)
        absent = _blank(observations, n, options.gaps)
    seen = _stand_in(absent, _first_equal(observations) if len(roles) > 1 else np.arange(n))
    stand_ins = {"context": seen[:n]} | ({"next_context": seen[n:]} if len(seen) > n else {})
    if (actions := _vector_actions(table)) is not None:
        stand_ins["action"] = _stand_in(_have_gaps(actions), np.arange(n))
    table = replace(table, columns={**table.without(*stand_ins).columns, **stand_ins})
    flat = flat_log(table, options)
    log = flat.fields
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
    return {"observations": observations[rows], "actions": taken, "schema": schema, **steps}, flat


@dataclass(frozen=True)
class _VectorOptions(ReadOptions):
    whole_names: tuple[str, ...] = USUAL_NAMES["context"]

    @cached_property
    def spec(self) -> TableSpec:
        usual = USUAL_NAMES | {"context": self.whole_names}
        return self.describe(_VectorSpec, usual=usual, vectors=True)


class _VectorSpec(TableSpec):
    def candidates(self, header: Sequence[Any]) -> dict[str, list[int]]:
        """Return the positions for each role, where a vector may have many."""
        found = super().candidates(header)
        names = [plain(name) for name in header]
        for role in {"context", "action"} - found.keys() - self.chosen.keys():
            if series := numbered_series(header, role):
                found[role] = series
        # Sensors are often called s1 and s2, and then do not stand for the other features.
        parts = [] if "context" in self.chosen else found.get("context", [])
        if parts and all(re.fullmatch(r"s\d+", names[at]) for at in parts):
            del found["context"]
        taken = {at for positions in found.values() for at in positions}
        taken |= set(date_beside(header, found["step"][0]) if "step" in found else ())
        spare = [at for at, name in enumerate(header) if at not in taken and not is_index(name)]
        # With no role at all, a line of numbers is data and not a header.
        headed = found or not any(re.match(r"[-+.]?\d", str(name)) for name in header)
        unnamed = headed and "context" not in found and "context" not in self.chosen
        own = spare if unnamed else found.get("context", [])
        positions = {names[at]: at for at in spare}
        later = {at: next_column(names[at], positions) for at in own}
        if "next_context" not in self.chosen and not found.get("next_context"):
            found["next_context"] = [at for at in later.values() if at is not None]
        paired = set(later.values())
        found["context"] = [at for at in own if at not in paired]
        return {role: positions for role, positions in found.items() if positions}

    def match(self, header: Sequence[Any], origin: str) -> dict[str, int]:
        """Refuse to guess whether the a of a, b, c is an action, or the r of r, g, b a reward."""
        roles = super().match(header, origin)
        found = {"action", "reward"} & roles.keys()
        if len(found) == 1 and "context 2" in roles and not {"context", *found} & {*self.chosen}:
            (role,) = found
            if re.fullmatch(r"[ar]\d*", plain(name := header[roles[role]])):
                raise unsure(origin, role, name)
        return roles


def _holds_arrays(table: Table, name: str) -> bool:
    return isinstance(column := table.columns[name], np.ndarray) and column.ndim > 1


def _is_one_feature(table: Table) -> bool:
    """Tell whether one column was taken for the observation by a name that features have too."""
    if "context 2" in table or _holds_arrays(table, "context"):
        return False
    others = tuple(names for names in USUAL_NAMES["context"] if names not in _WHOLE)
    return bool(TableSpec({"context": others}, ()).candidates([table.names["context"]]))


def _features(table: Table, roles: list[str], source: Any) -> tuple[features.Schema, Floats]:
    """Return the schema of the features, and the observations above any next ones."""
    own, *later = (table.parts(role) for role in roles)
    if later and len(later[0]) != len(own):
        names = ([table.names[name] for name in parts] for parts in (own, later[0]))
        raise ValueError(
            "The observations have the columns {!s:.200}, but the next ones have {!s:.200}. Give "
            "each its next, or name those to use with columns=.".format(*names)
        )
    header, cells = [], []
    for pair in zip(own, *later, strict=True):
        halves = [_cells(table, name, source) for name in pair]
        column = pd.concat(halves, ignore_index=True) if later else halves[0]
        if len(table) and column.isna().all():
            warnings.warn(
                f"The column {table.names[pair[0]]!r} is empty, and is left out.", stacklevel=4
            )
        else:
            header.append(table.names[pair[0]])
            cells.append(column)
    frame = pd.DataFrame(dict(enumerate(cells)), copy=False).set_axis(header, axis=1)
    learned = list(features.Schema.of(frame).columns)
    for at, own_column in enumerate(learned):
        if own_column.kind == "number":
            markers = table.markers.in_feature("context", own_column.encode(cells[at]))
            if markers:
                note = "In the column %r, %s is read as missing."
                logging.getLogger(__name__).info(
                    note, own_column.name, ", ".join(map("{:g}".format, markers))
                )
                learned[at] = replace(own_column, markers=markers)
    schema = features.Schema(learned, features.library_of(source))
    return schema, schema.encode(frame)


def _cells(table: Table, name: str, given: Any) -> pd.Series:
    """Return a feature with the type that it has in a frame, or that a text file spells."""
    declared = isinstance(given, pd.DataFrame)
    if is_arrow_table(given):
        given = as_pandas(given.select([table.names[name]]))
    if isinstance(given, pd.DataFrame) and len(given) >= len(table):
        cells = given.get(table.names[name])
        # A cell that holds a whole episode, as a list, has been spread over the table's rows.
        if isinstance(cells, pd.Series) and not any(map(pd.api.types.is_list_like, cells[:1])):
            cells = cells.iloc[table.places].reset_index(drop=True)
            if table.markers.values(name):
                cells = cells.mask(table.missing(name)).infer_objects()
            return cells if declared else features.with_sorted_levels(cells)
    column = table.columns[name]
    if not isinstance(column, Coded):
        return pd.Series(column)
    column = column.compact()
    values = column.values
    if table.spelled and values.dtype == object:
        texts = [str(value) for value in values]
        filled = [text for text in texts if text not in NULLS]
        if (dates := feature_dates(table, name, filled)) is not None:
            known = pd.DatetimeIndex([dates.get(text) for text in texts])
            return pd.Series(known.take(column.codes, fill_value=pd.NaT))
        bare = _without_unit(filled)
        # As numbers, "yes", "no" and the "F" of female would pass for truth values.
        if re.search(r"\d", "".join(filled)) and not _are_labels(list(bare.values())):
            column = Coded(column.codes, np.array([bare.get(text, "") for text in texts], object))
            problem = f"is no number, unlike the rest of the column {table.names[name]!r}."
            table = replace(table, columns={"feature": column})
            return pd.Series(table.numbers("feature", f"{problem} Correct it, or empty the cell."))
        truths = {text: text.lower() == "true" for text in filled}
        boolean = all(text.lower() in ("true", "false") for text in filled)
        read = truths if boolean else {text: text for text in filled}
        values = np.array([read.get(text) for text in texts], object)
    return pd.Series(pd.api.extensions.take(values, column.codes, allow_fill=True))


def _without_unit(texts: list[str]) -> dict[str, str]:
    """Return each text without the sign of a currency, if all are amounts of one."""
    for sign in "$€£¥":
        if all(sign in text for text in texts):
            return {text: text.replace(sign, "").strip() for text in texts}
    return {text: text for text in texts}


def _are_labels(texts: list[str]) -> bool:
    """Tell text from numbers. One word among a few numerals, as in 1, 2 and 3+, makes all text.

    Beside a fraction or a spreadsheet's error, the word is a slip.
    """
    measured = any(re.fullmatch(r"-?\d*[.,]\d+|#.*[!?]", text) for text in texts)
    if measured or len(texts) > features.MOST_NUMERALS:
        return are_words(texts)
    return any(are_words([text]) for text in texts)


def _blank(observations: Floats, n: int, gaps: str) -> Bools:
    """Flag the rows of features that stand for no observation at all.

    Empty cells are missing values. A next observation with nothing else marks the end of an
    episode, unless the row after it shows that all the features were missing.
    """
    blank = np.asarray(np.isnan(observations).all(axis=1))
    if gaps != "split":
        if len(blank) > n:
            blank[n:-1] &= ~blank[1:n]
        blank[:n] = False
    return blank


def _arrays(table: Table, roles: list[str]) -> Array:
    """Return the observations above any next ones."""
    observations, *later = (_vectors(table, role) for role in roles)
    if later and later[0].shape != observations.shape:
        raise ValueError(
            f"The observations have shape {observations.shape[1:]}, but the next ones have "
            f"{later[0].shape[1:]}."
        )
    return np.concatenate([observations, *later]) if later else observations


def _vectors(table: Table, role: str) -> Array:
    """Return a role's columns side by side, with NaN for an empty cell."""
    parts = []
    for name in table.parts(role):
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
    if "action 2" in table or _holds_arrays(table, "action"):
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


def _have_gaps(vectors: Array) -> Bools:
    return np.asarray(np.isnan(vectors).any(axis=tuple(range(1, vectors.ndim))))


def _stand_in(absent: Bools, codes: Ints) -> Coded:
    """Return a column of numbers in place of vectors, empty where one is absent."""
    return Coded(np.where(absent, -1, codes).astype(np.int32), np.arange(len(codes)))


def source_rows(log: FlatLog) -> pd.DataFrame:
    """Say where each observation came from, in the source's order and indexed by its position.

    The episodes and steps are the source's own where it has them, even if episodes were cut.
    """
    table, positions = log.sources()
    episodes = np.searchsorted(log.fields["offsets"], positions, side="right") - 1
    columns = {"episode": episodes, "step": positions - log.fields["offsets"][episodes]}
    for role in columns.keys() - table.made:
        cells = table.columns[role]
        columns[role] = cells.values[cells.codes] if isinstance(cells, Coded) else cells
    files, numbers = np.divmod(table.places, 1 << FILE_SHIFT)
    words = {file: origin.rpartition(", ") for file, origin in table.origins.items()}
    if len(words) > 1:
        columns["file"] = pd.Series(files).map({file: w[0] for file, w in words.items()}).to_numpy()
    columns[next(iter(words.values()))[2]] = numbers
    return pd.DataFrame(columns, index=positions).iloc[np.argsort(table.places, kind="stable")]
