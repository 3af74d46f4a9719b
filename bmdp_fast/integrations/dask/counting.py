"""Counting a log on a Dask cluster.

Each partition or file is counted where it lies, and the counts are merged in a tree. Only the
total, and two rows for each stretch of consecutive steps, come back to the caller.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.extras import require
from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.integrations.dask.tasks import compute, task, tree
from bmdp_fast.io.tallies import Tally, add_all, finish, tally_piece, with_one_kind_of_id
from bmdp_fast.tables.columns import ReadOptions
from bmdp_fast.tables.formats.files import list_files, no_rows
from bmdp_fast.tables.formats.memory import memory_table
from bmdp_fast.tables.markers import Missing
from bmdp_fast.tables.rows import number_rows
from bmdp_fast.tables.sources import CHUNK_SIZE, numbered_tables
from bmdp_fast.tables.table import FILE_SHIFT, Source, Table

_PRINTED = re.compile(r"[(\[]([-\d'].*|np\..*)[)\]]")


def count_transitions(
    source: Any,
    *,
    columns: Mapping[str, Hashable] | None = None,
    layout: str = "auto",
    gaps: str = "error",
    terminal_contexts: Any = None,
    terminated: bool = False,
    names: Sequence[str] | None = None,
    encoding: str | None = None,
    missing: Missing = None,
    sheets: Sequence[str] | None = None,
    chunk_size: int = CHUNK_SIZE,
) -> TransitionCounts:
    """Count transitions on the current Dask client or scheduler, as one process would.

    Parameters
    ----------
    source : Dask DataFrame, folder or list of files
        A table of steps or of transitions. Episodes may straddle partitions and, if there is a
        step column, files. Every worker must see the files under the same absolute path; for
        other storage, pass ``dask.dataframe.read_parquet(url)``.
    columns, layout, gaps, terminal_contexts, terminated, names, encoding, missing, sheets
        As in `bmdp_fast.read_episodes`.
    chunk_size : int
        As in `bmdp_fast.read_counts`.

    Examples
    --------
    >>> import dask.dataframe as dd
    >>> frame = pd.DataFrame({"episode": [0, 0, 0, 1, 1], "context": [3, 4, 3, 4, 4]})
    >>> count_transitions(dd.from_pandas(frame, npartitions=3))
    TransitionCounts(3 transitions, 2 contexts, 1 actions)
    """
    options = ReadOptions(
        columns,
        layout,
        gaps,
        1,
        terminal_contexts,
        terminated,
        names,
        encoding,
        missing,
        sheets,
        counting=True,
    )
    chunk_size = check_integer("chunk_size", chunk_size)
    if (files := files_of(source, sheets)) is None:
        return finish(_tally_frame(source, options), options)

    def count(text: frozenset[str]) -> TransitionCounts:
        choices = {"options": options, "chunk_size": chunk_size, "text": text}
        tasks = [task(tally_file, file=file, **choices) for file in files]
        if (total := tree(_merge, tasks).compute()) is None:
            raise no_rows(files)
        return finish(total, options)

    return with_one_kind_of_id(count)


def files_of(source: Any, sheets: Sequence[str] | None) -> list[Source] | None:
    """Return the files that a source stands for, or None for a Dask frame."""
    if isinstance(source, pd.DataFrame):
        raise TypeError("source is a pandas frame. Use read_counts, or dask.dataframe.from_pandas.")
    if not require("dask", "dask").is_dask_collection(source):
        return [file._replace(path=file.path.absolute()) for file in list_files(source, sheets)]
    if not hasattr(source, "columns"):
        raise TypeError(f"source must be a Dask DataFrame or files, got {type(source).__name__}.")
    return None


def partition_name(number: int, files: list[Source] | None) -> str:
    """Name a partition in a message."""
    return f"partition {number}" + (f" ({files[number].path})" if files else "")


def tally_file(
    file: Source, options: ReadOptions, chunk_size: int, text: frozenset[str]
) -> Tally | None:
    """Count one file, on a worker."""
    if not file.path.exists():
        raise FileNotFoundError(
            f"A worker cannot find partition {file.number} ({file.path}). Every worker must see "
            "the files under the same path."
        )
    tables = numbered_tables(file, options, chunk_size)
    if (first := next(tables, None)) is None:
        return None
    return add_all(
        tally_piece(replace(table, text=text), options) for table in chain([first], tables)
    )


def _merge(*tallies: Tally | None) -> Tally | None:
    present = [item for item in tallies if item is not None]
    return add_all(present) if present else None


class Shape(NamedTuple):
    """A partition's number of rows, and the roles that were numbered from their order."""

    n_rows: int
    lacked: frozenset[str]


def tally_partition(
    frame: pd.DataFrame, number: int, options: ReadOptions
) -> tuple[Tally | None, Shape]:
    """Count one partition of a frame."""
    table = memory_table(frame, options.spec, Source(partition_name(number, None), number))
    _refuse_printed_tuples(table, frame)
    numbered = number_rows(table, options)
    shape = Shape(len(table) if "episode" in table else len(frame), numbered.made - table.made)
    return tally_piece(numbered, options) if len(table) else None, shape


def _refuse_printed_tuples(table: Table, frame: pd.DataFrame) -> None:
    """Refuse ids that Dask has probably turned into text, as it does any Python object."""
    for role, name in table.names.items():
        if getattr(frame.dtypes.get(name), "name", None) == "string":
            for row in np.flatnonzero(table.holds(role, _PRINTED.fullmatch))[:1]:
                table.refuse(
                    row,
                    f"the {role} {table.show(role, row)} is text that Dask may have made of a "
                    "tuple or a list. To keep cells as they are, build and read the frame inside "
                    'dask.config.set({"dataframe.convert-string": False}).',
                )


def continued(ends: Table, shape: Shape, first: int) -> Table:
    """Renumber a partition's rows from `first`, since partitions are not files of their own."""
    if "episode" in shape.lacked:
        ends = ends.adding(episode=np.zeros(len(ends), np.int64))
    if "step" in shape.lacked:
        steps = np.asarray(ends.columns["step"])
        ends = ends.adding(step=steps - (ends.places >> FILE_SHIFT << FILE_SHIFT) + first)
    return ends


def _tally_frame(frame: Any, options: ReadOptions) -> Tally:
    parts = [
        task(tally_partition, partition, number=number, options=options)
        for number, partition in enumerate(frame.to_delayed())
    ]
    total, *shapes = compute([tree(_merge, [p[0] for p in parts]), *(p[1] for p in parts)])
    if total is None:
        raise ValueError("source has no rows.")
    firsts = np.cumsum([0, *(shape.n_rows for shape in shapes)])

    def renumbered(ends: Table) -> Table:
        number = int(ends.places[0]) >> FILE_SHIFT
        return continued(ends, shapes[number], firsts[number])

    return replace(
        total, ends=tuple(renumbered(ends) if len(ends) else ends for ends in total.ends)
    )
