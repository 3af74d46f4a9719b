"""Reading logs, tables of rewards and tables of features from files."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bmdp_fast._support.arguments import as_pandas, check_choice, check_integer, is_arrow_table
from bmdp_fast._support.progress import progress_bar
from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.data.episodes import Episodes, episodes_from_table
from bmdp_fast.data.trajectories import Trajectories, trajectories_from_rows
from bmdp_fast.io.matrices import labelled_rows, read_grid, read_matrices
from bmdp_fast.io.tallies import (
    RepeatedEpisodesError,
    add_all,
    are_loose,
    finish,
    tally_piece,
    with_one_kind_of_id,
    with_terminals,
)
from bmdp_fast.tables.columns import REWARD_NAMES, Columns, ReadOptions, TableSpec, plain
from bmdp_fast.tables.formats.files import list_files, whole_table
from bmdp_fast.tables.markers import Markers, Missing
from bmdp_fast.tables.shapes import MatrixError
from bmdp_fast.tables.sources import CHUNK_SIZE, is_in_memory, joined_log, log_tables, whole_log
from bmdp_fast.tables.table import Table, repeated
from bmdp_fast.tables.vectors import vector_fields

Location = str | os.PathLike[str]


def read_episodes(
    path: Location | Iterable[Location],
    *,
    columns: Columns = None,
    layout: str = "auto",
    gaps: str = "error",
    lag: int = 1,
    terminal_contexts: Any = None,
    terminated: bool = False,
    names: Sequence[str] | None = None,
    encoding: str | None = None,
    missing: Missing = None,
    sheets: Sequence[str] | None = None,
) -> Episodes:
    r"""Read a log of episodes.

    Parameters
    ----------
    path : path, folder or list of paths
        CSV, TSV, text or JSON Lines, compressed or not; Excel; Parquet, Feather or ORC; or NumPy.
        A table has a row per context, with the columns episode, context and, if present, step,
        action and reward; or a row per transition, with next_context as well.
    columns : dict, optional
        The name of the column for a role, as in ``{"context": "word"}``, where it is not one of the
        usual names. None leaves a role out, and a list makes one id of several columns.
    layout : {"auto", "lines", "sequence", "paths", "wide", "bandit"}
        For a file without a header: an episode per line, or one episode with an id per line.
        For a table with an episode per row: text such as "a > b", a column per step, or
        a single decision.
    gaps : {"error", "split", "join"}
        What to do where an episode skips a step or lacks a context or an action: refuse, or cut
        the episode there. "join" takes the steps as an order only, so that they may skip.
    lag : int
        Pair each context with the one `lag` steps later, by dealing each episode into `lag`
        interleaved ones. Only for logs without actions and rewards.
    terminal_contexts : collection of ids, optional
        Contexts that end an episode for good. By default they are those in which all episodes
        that reach them are flagged as terminated. The flags hold either way.
    terminated : bool
        Whether every episode ended for good, so that an action and a reward on its last row count.
    names : list of str, optional
        The names of the columns of a file that has no header, in order.
    encoding : str, optional
        The encoding of text that is not UTF-8, UTF-16, UTF-32 or Windows-1252, such as "cp1251".
    missing : list or dict, optional
        Values such as "NA" or -999 that mark a context as missing. Episodes are cut at them, and a
        word counts among actions and episodes too. A dict gives them by role, as in
        ``{"reward": [-999]}``. By default a likely marker is refused, and an empty list says that
        there are none.
    sheets : list of str, optional
        The sheets of a workbook to read, where more than one holds a table.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     log = pathlib.Path(folder, "log.csv")
    ...     _ = log.write_text("Trajectory;t;State\n1;0;home\n1;1;NA\n2;0;NA\n2;1;007\n")
    ...     read_episodes(log).context_ids
    array(['007', 'NA', 'home'], dtype=object)
    """
    options = ReadOptions(
        columns, layout, gaps, lag, terminal_contexts, terminated, names, encoding, missing, sheets
    )
    return episodes_from_table(whole_log(path, options), options)


def read_trajectories(
    path: Location | Iterable[Location],
    *,
    columns: Columns = None,
    layout: str = "auto",
    gaps: str = "error",
    terminated: bool = False,
    names: Sequence[str] | None = None,
    encoding: str | None = None,
    missing: Missing = None,
    sheets: Sequence[str] | None = None,
) -> Trajectories:
    r"""Read a log whose observations are rows of features, vectors or images.

    The observation is a column of lists or arrays, or a series of columns such as obs_0 and obs_1.
    Failing those, it is every column that has no other role. Such columns may hold numbers, text,
    categories, booleans, dates and missing values. An action may be a series too.

    Parameters
    ----------
    path : path, folder or list of paths
        In any format that `read_episodes` reads. A frame or a D4RL-style dict may stand in for it.
    columns : dict, optional
        As in `read_episodes`. The context, the next context and the action may each be a list of
        names, as in ``{"context": ["angle", "speed"]}``.
    layout : {"auto", "bandit", "lines"}
        "bandit" takes each row as an episode, and "lines" each array of a .npz file.
    gaps, terminated, names, encoding, missing, sheets
        As in `read_episodes`. ``gaps="split"`` also cuts at a row whose features are all empty.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     log = pathlib.Path(folder, "log.csv")
    ...     _ = log.write_text("episode,angle,speed,action\n1,0.5,0,left\n1,0.4,-0.1,\n")
    ...     read_trajectories(log)
    Trajectories(1 episodes, 1 transitions, observations of shape (2,))
    """
    options = ReadOptions(
        columns, layout, gaps, 1, None, terminated, names, encoding, missing, sheets
    )
    return trajectories_from_rows(**vector_fields(path, options)[0])


def read_counts(
    path: Location | Iterable[Location],
    *,
    columns: Columns = None,
    layout: str = "auto",
    gaps: str = "error",
    lag: int = 1,
    terminal_contexts: Any = None,
    terminated: bool = False,
    names: Sequence[str] | None = None,
    encoding: str | None = None,
    missing: Missing = None,
    sheets: Sequence[str] | None = None,
    chunk_size: int = CHUNK_SIZE,
    progress: bool = False,
) -> TransitionCounts:
    r"""Count the transitions of a log that need not fit in memory.

    It holds one chunk, the counts so far, and two rows for each stretch of consecutive steps. An
    episode may straddle chunks and, if there is a step column, files.

    Parameters
    ----------
    path : path, folder or list of paths
        What `read_episodes` reads; a table of context, action, next_context and count; or a square
        matrix of counts: labelled, from `scipy.sparse.save_npz` or in Matrix Market format. A frame
        or a sparse matrix may stand in for the path.
    columns, layout, gaps, lag, terminal_contexts, terminated, names, encoding, missing, sheets
        As in `read_episodes`. With a lag, the contexts are read whole. ``layout="matrix"`` says
        that a table is a matrix of counts, where its labels do not show it.
    chunk_size : int
        About how many rows to hold at a time. The counts do not depend on it.
    progress : bool
        Show the rows read so far.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     log = pathlib.Path(folder, "counts.csv")
    ...     _ = log.write_text("state,next_state,count\na,b,3\nb,a,4\n")
    ...     read_counts(log)
    TransitionCounts(7 transitions, 2 contexts, 1 actions)
    """
    options = ReadOptions(
        columns,
        layout,
        gaps,
        lag,
        terminal_contexts,
        terminated,
        names,
        encoding,
        missing,
        sheets,
        counting=True,
    )
    chunk_size = check_integer("chunk_size", chunk_size)
    source = path if is_in_memory(path) or sp.issparse(path) else list_files(path, sheets)
    try:
        return _count(source, options, chunk_size, progress)
    except MatrixError:
        if lag != 1:
            raise ValueError(
                f"lag is {lag}, but a matrix of counts has no steps to skip."
            ) from None
    counts = read_matrices(as_pandas(source), options.spec)
    return with_terminals(counts, terminal_contexts, options.spec.markers)


def _count(source: Any, options: ReadOptions, chunk_size: int, progress: bool) -> TransitionCounts:
    def count(text: frozenset[str]) -> TransitionCounts:
        with progress_bar(progress, "Counting", unit="rows") as advance:

            def tables() -> Iterator[Table]:
                for table in log_tables(source, options, chunk_size):
                    yield replace(table, text=text)
                    advance(len(table))

            total = add_all(tally_piece(table, options) for table in tables())
        return finish(total, options)

    if options.lag == 1:
        with suppress(RepeatedEpisodesError):
            return with_one_kind_of_id(count)
    return TransitionCounts.from_episodes(episodes_from_table(joined_log(source, options), options))


def as_counts(data: Any, *, n_jobs: int | None = 1) -> TransitionCounts:
    """Return the counts of episodes, of a frame of steps or of a sparse matrix."""
    if isinstance(data, TransitionCounts):
        return data
    if isinstance(data, pd.DataFrame) or is_arrow_table(data):
        return read_counts(data)
    if sp.issparse(data):
        return TransitionCounts.from_matrices(data)
    if not isinstance(data, Episodes):
        raise TypeError(
            f"X must be Episodes, TransitionCounts or a DataFrame, got {type(data).__name__}. "
            "Use Episodes.from_arrays for sequences, read_episodes for a file, and the encode "
            "of a TemporalEncoder for vectors."
        )
    return TransitionCounts.from_episodes(data, n_jobs=n_jobs)


def holds_episodes(path: Any, **choices: Any) -> bool:
    """Tell a log of episodes from a matrix of counts or a table of loose transitions."""
    options = ReadOptions(**choices)
    try:
        with warnings.catch_warnings(action="ignore"):  # Reading the log will give them.
            return not are_loose(next(log_tables(list_files(path, options.sheets), options, 1000)))
    except MatrixError:
        return False


def read_reward_table(
    path: Location,
    *,
    columns: Columns = None,
    layout: str = "auto",
    names: Sequence[str] | None = None,
    encoding: str | None = None,
    missing: Missing = None,
    sheets: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Read observed rewards into the columns context, action and reward.

    The columns propensity and action_probability are kept too, if present.
    The formats and the options are those of `read_episodes`; user, item and rating are known names
    too. An empty reward is kept as NaN. A row with neither action nor reward, such as the last one
    of an episode, is left out. With ``layout="matrix"`` the table is a grid, with contexts down and
    actions across.
    """
    check_choice("layout", layout, ("auto", "matrix"))
    markers, files = Markers.of(missing), list_files(path, sheets)
    required = "context", "action", "reward"
    spec = TableSpec(
        REWARD_NAMES, required, columns or {}, names=names, encoding=encoding, markers=markers
    )
    if layout == "matrix":
        return read_grid(files, spec)
    table = whole_table(files, spec)
    table.refuse_weights()
    table.refuse_subtotals()
    table = table.without_marked("context", "action")
    table = table.take(repeated(table.repeats())) if "count" in table else table
    markers.check_amounts("reward", rewards := table.numbers("reward"))
    if "rating" in plain(table.names["reward"]):
        markers.check_ratings(rewards)
    ended = table.missing("action") & ~(np.abs(rewards) > 0)
    table, rewards = table.take(~ended), rewards[~ended]
    coded = {role: table.required_ids(role) for role in ("context", "action")}
    markers.check_log(coded["context"][0], coded["action"][0])
    frame = pd.DataFrame({role: ids[codes] for role, (ids, codes) in coded.items()})
    frame["reward"] = rewards
    for role in ("propensity", "action_probability"):
        if role in table:
            frame[role] = table.numbers(role)
    return frame


def read_feature_table(
    path: Location, *, encoding: str | None = None, missing: Missing = None
) -> pd.DataFrame:
    """Read a table whose first column holds ids and whose others hold numbers or text."""
    spec = TableSpec({}, (), encoding=encoding, markers=Markers.of(missing))
    table, index = labelled_rows(list_files(path), spec)
    columns = {}
    for role in list(table.columns)[1:]:
        name = role.removeprefix("feature ")
        if (text := table.text_cells(role)) is not None:
            logging.getLogger(__name__).info("The feature %s is read as text.", name)
            columns[name] = text
            continue
        numbers = table.numbers(role)
        for marker in spec.markers.in_feature(role, numbers):
            logging.getLogger(__name__).info("In the feature %s, %g is missing.", name, marker)
            numbers = np.where(numbers == marker, np.nan, numbers)
        columns[name] = numbers
    return pd.DataFrame(columns, index=index)
