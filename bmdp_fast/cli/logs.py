"""The arguments that say how to read a log, shared by the commands that take one."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from bmdp_fast.data.counts import TransitionCounts
    from bmdp_fast.data.episodes import Episodes
    from bmdp_fast.data.trajectories import Trajectories

LARGE_LOG_BYTES = 250_000_000  # Of text. Read whole, a larger log would take gigabytes.


def _role_and_name(text: str) -> tuple[str, str | None]:
    role, equals, name = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected ROLE=NAME, as in context=word; got {text!r}")
    return role.strip().replace("-", "_"), name or None


def add_table_arguments(parser: Any, roles: str) -> None:
    """Add the options for reading any table, which `table_options` collects."""
    parser.add_argument(
        "--column",
        dest="columns",
        metavar="ROLE=NAME",
        type=_role_and_name,
        action="append",
        default=[],
        help=f"the column that holds the {roles}; an empty NAME leaves it out; repeat a ROLE for "
        "several columns",
    )
    parser.add_argument(
        "--names",
        metavar="A,B,C",
        type=lambda text: [name.strip() for name in text.split(",")],
        help="the columns of a file that has no header, in order",
    )
    parser.add_argument(
        "--encoding", help="of text that is not Unicode or Windows-1252, such as cp1251 or gbk"
    )
    parser.add_argument(
        "--missing",
        metavar="VALUE",
        nargs="*",
        action="extend",
        help="values such as NA or -999 that mark a missing context, or ROLE=VALUE for an action, "
        "episode, step, reward or feature; give none if there are none; put this after the file",
    )
    parser.add_argument(
        "--sheet",
        dest="sheets",
        metavar="NAME",
        action="append",
        help="of a workbook; may be repeated",
    )


def _markers(words: list[str] | None) -> Any:
    if not words:
        return words
    from bmdp_fast.tables.markers import Markers

    bare = [word for word in words if "=" not in word]
    markers = dict(Markers.of(bare or None).declared)
    for role, value in (_role_and_name(word) for word in words if "=" in word):
        markers[role] = (*markers.get(role, ()), *([value] if value else []))
    return markers


def table_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments that every reader takes."""
    columns: dict[str, Any] = dict(args.columns)
    for role in columns:  # A role that is named more than once has parts.
        names = list(dict.fromkeys(name for given, name in args.columns if given == role))
        if len(names) > 1 and None not in names:
            columns[role] = names
    return {
        "columns": columns,
        "names": args.names,
        "encoding": args.encoding,
        "missing": _markers(args.missing),
        "sheets": args.sheets,
    }


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the log and the options for reading it."""
    parser.add_argument(
        "log",
        metavar="LOG",
        help="a CSV, TSV, text, Excel, JSON Lines, Parquet or NumPy file, a folder of them, or "
        "the folder of a Minari data set",
    )
    group = parser.add_argument_group("reading the log")
    group.add_argument(
        "--terminal",
        metavar="ID",
        nargs="*",
        help="contexts that end an episode for good; put this after LOG",
    )
    group.add_argument(
        "--terminated",
        action="store_true",
        help="every episode ended for good, so the action and reward on its last row count",
    )
    add_table_arguments(
        group,
        "episode, step, context, action, reward, arrival_reward, action_probability, "
        "next_context, count, terminal, done or last",
    )
    group.add_argument(
        "--vectors",
        action="store_true",
        help="the observation is a vector: the columns given by --column context=NAME, or else all "
        "that have no role; not needed for obs_0, obs_1 or lists of fractions",
    )
    group.add_argument(
        "--layout",
        choices=("auto", "lines", "sequence", "paths", "wide", "bandit", "matrix"),
        default="auto",
        help="for a file without a header: an episode per line (lines) or an id per line "
        "(sequence); for a table with an episode per row: text such as a > b (paths), a column "
        "per step (wide) or one decision (bandit); for a table of counts: matrix",
    )
    group.add_argument(
        "--gaps",
        choices=("error", "split", "join"),
        default="error",
        help="at a skipped step or an empty cell: stop (default), cut the episode, or, for steps "
        "that only give an order, go on",
    )
    group.add_argument(
        "--lag",
        metavar="N",
        type=int,
        default=1,
        help="pair each context with the one N steps later (default: 1)",
    )


def log_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of the readers of logs."""
    return table_options(args) | {
        "layout": args.layout,
        "gaps": args.gaps,
        "lag": args.lag,
        "terminal_contexts": args.terminal,
        "terminated": args.terminated,
    }


def read_log(args: argparse.Namespace) -> "tuple[Episodes | Trajectories, pd.DataFrame | None]":
    """Read the log as episodes or, if it holds vectors or several features, as trajectories.

    Those come with the row that each observation was read from.
    """
    from bmdp_fast.io.readers import read_episodes

    several = isinstance(table_options(args)["columns"].get("context"), list)
    return _read(args, lambda: read_episodes(args.log, **log_options(args)), several)


def read_log_counts(
    args: argparse.Namespace,
) -> "tuple[Episodes | Trajectories | TransitionCounts, pd.DataFrame | None]":
    """Read the log for decoding, which needs only the counts of a log of ids.

    A table of vectors comes with the row that each observation was read from.
    """
    return _read(args, lambda: _read_counts(args), vectors=False)


def _read(args: argparse.Namespace, read_ids: Callable[[], Any], vectors: bool) -> tuple[Any, Any]:
    from bmdp_fast.data.trajectories import trajectories_from_rows
    from bmdp_fast.tables.columns import ReadOptions, VectorError
    from bmdp_fast.tables.formats.files import as_path, is_minari
    from bmdp_fast.tables.vectors import source_rows, vector_fields

    if is_minari(path := as_path(args.log)):
        from bmdp_fast.integrations.minari import read_minari

        if args.columns or args.names or args.terminated or args.missing or args.lag != 1:
            raise ValueError(
                f"{args.log} is a Minari data set, whose only options are --terminal and --vectors."
            )
        return read_minari(path, terminal_contexts=args.terminal, vectors=args.vectors), None
    if not (args.vectors or vectors):
        try:
            return read_ids(), None
        except VectorError:
            if path.is_fifo():  # It cannot be read again.
                raise
    if args.lag != 1 or args.terminal is not None:
        raise ValueError(f"{args.log} holds vectors, and --lag and --terminal are only for ids.")
    fields, flat = vector_fields(path, ReadOptions(**log_options(args)))
    return trajectories_from_rows(**fields), source_rows(flat)


def _read_counts(args: argparse.Namespace) -> "Episodes | TransitionCounts":
    """Read the log without its rewards: as episodes if it has them and is small, else as counts."""
    from bmdp_fast.io.readers import holds_episodes, read_counts, read_episodes
    from bmdp_fast.tables.formats.files import is_larger, list_files

    options = log_options(args)
    options["columns"] |= {"reward": None, "arrival_reward": None}
    small = not is_larger(list_files(args.log), LARGE_LOG_BYTES)
    # A pipe can be read only once, so it is not looked into first.
    if Path(args.log).is_fifo() or (small and holds_episodes(args.log, **options)):
        return read_episodes(args.log, **options)
    return read_counts(args.log, **options)
