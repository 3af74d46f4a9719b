"""Reading matrices of counts, and other tables with a row per id."""

import io
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.tables.columns import TableSpec
from bmdp_fast.tables.formats.blocks import extension, parsing, text_blocks
from bmdp_fast.tables.formats.files import whole_table
from bmdp_fast.tables.labels import is_unlabelled, without_totals
from bmdp_fast.tables.markers import TOTAL, Markers
from bmdp_fast.tables.spelling import as_integers, unescape
from bmdp_fast.tables.table import Source, Table

# Each context costs memory even if it has no count, so few counts cannot justify more than this.
MAX_EMPTY_CONTEXTS = 10**7


def labelled_rows(files: list[Source], spec: TableSpec) -> tuple[Table, pd.Index]:
    """Read a table with a row per id, and the ids, which stand in its first column."""
    table = whole_table(files, TableSpec({}, (), encoding=spec.encoding, markers=spec.markers))
    ids, codes = table.required_ids("id")
    index = pd.Index(ids[codes], name="id")
    for row in np.flatnonzero(index.duplicated())[:1]:
        table.refuse(row, f"the id {table.show('id', row)} has a row already. Delete one of them.")
    return table, index


def read_grid(files: list[Source], spec: TableSpec) -> pd.DataFrame:
    """Return a grid of rewards, with contexts down and actions across, as a row per cell."""
    markers = spec.markers
    cells = Markers({"feature": markers.values("reward")})
    table, index = labelled_rows(files, replace(spec, markers=cells))
    columns = {r.removeprefix("feature "): table.numbers(r) for r in list(table.columns)[1:]}
    grid = without_totals(pd.DataFrame(columns, index=index))
    for axis, role in enumerate(("context", "action")):
        grid = grid.drop(grid.axes[axis][markers.flag(role, grid.axes[axis].to_numpy())], axis=axis)
        if TOTAL.fullmatch(label := str(grid.axes[axis][-1])) and not markers.trusts(role):
            markers.refuse(role, [label], "at the edge of the grid")
        texts = [unescape(str(label)) for label in grid.axes[axis]]
        integers = as_integers(texts)
        grid = grid.set_axis(texts if integers is None else integers, axis=axis)
    markers.check_amounts("reward", rewards := grid.to_numpy().ravel())
    markers.check_ratings(rewards)
    contexts, actions = grid.index.repeat(grid.shape[1]), np.tile(grid.columns, len(grid))
    return pd.DataFrame({"context": contexts, "action": actions, "reward": rewards})


def read_matrices(source: Any, spec: TableSpec) -> TransitionCounts:
    """Return the counts of a matrix in memory, or the sum of those in some files."""
    if isinstance(source, list):
        return reduce(add, (TransitionCounts.from_matrices(_load(file, spec)) for file in source))
    unlabelled = isinstance(source, pd.DataFrame) and is_unlabelled(source.index)
    if unlabelled and not str(source.columns[0]).isdecimal():
        source = source.set_index(source.columns[0])
    if isinstance(source, pd.DataFrame):
        source = _without_marked(source, spec.markers)
    return TransitionCounts.from_matrices(source)


def _without_marked(frame: pd.DataFrame, markers: Markers) -> pd.DataFrame:
    """Leave out the row and the column of each declared marker."""
    if not markers.values("context"):
        return frame
    rows, columns = (~markers.flag("context", axis.to_numpy(object)) for axis in frame.axes)
    return frame.loc[rows, columns]


def _load(file: Source, spec: TableSpec) -> Any:
    from scipy.io import mminfo, mmread

    path, kind = file.path, extension(file.path)
    if kind not in (".mtx", ".npz", ".npy"):
        table, index = labelled_rows([file], spec)
        roles = list(table.columns)[1:]
        columns = {role.removeprefix("feature "): table.numbers(role) for role in roles}
        frame = without_totals(pd.DataFrame(columns, index=index).fillna(0))
        frame = _without_marked(frame, spec.markers)
        if frame.columns.intersection(frame.index.astype(str)).empty:
            raise ValueError(f"{path} must have the contexts in its header and its first column.")
        labels = as_integers(list(map(str, frame.index)))
        return frame.set_axis(frame.index if labels is None else labels).rename(columns=unescape)
    # SciPy's parser crashes on a NUL, and on stray text that no line end follows.
    text = b"".join([*text_blocks(path, 2**24, None), b"\n"]) if kind == ".mtx" else b""
    with parsing(path, "a matrix of counts"):
        if kind == ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        if kind == ".mtx" and (b"\0" in text or mminfo(io.BytesIO(text))[2] > 2 * len(text)):
            raise ValueError("it does not hold the entries that it claims.")
        matrix = mmread(io.BytesIO(text), spmatrix=False) if text else sp.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format()
    if max(matrix.shape) > MAX_EMPTY_CONTEXTS + 2 * matrix.size:
        raise ValueError(
            f"{path} claims {max(matrix.shape):,} contexts, but has only {matrix.size:,} counts. "
            "Save it as a table of context, next_context and count."
        )
    return matrix
