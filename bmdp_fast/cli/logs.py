"""The arguments that say how to read a log, shared by the commands that take one."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bmdp_fast.data.counts import TransitionCounts
    from bmdp_fast.data.episodes import Episodes
    from bmdp_fast.data.trajectories import Trajectories

LARGE_LOG_BYTES = 250_000_000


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
        help=f"the column that holds the {roles}; an empty NAME leaves it out; may be repeated",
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


def table_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments that every reader takes."""
    columns: dict[str, Any] = dict(args.columns)
    for role in columns:  # A role that is named more than once is a vector.
        names = list(dict.fromkeys(name for given, name in args.columns if given == role))
        if len(names) > 1 and None not in names and hasattr(args, "vectors"):
            columns[role] = names
    return {"columns": columns, "names": args.names, "encoding": args.encoding}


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
        choices=("auto", "lines", "sequence", "wide", "bandit", "matrix"),
        default="auto",
        help="for a file without a header: an episode per line (lines) or an id per line "
        "(sequence); for a table with an episode per row: a column per step (wide) or "
        "one decision (bandit); for a table of counts: matrix",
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


def read_log(args: argparse.Namespace) -> "Episodes | Trajectories":
    """Read the log as episodes or, if it holds vectors, as trajectories."""
    return _read(args, counting=False)


def read_log_counts(args: argparse.Namespace) -> "Episodes | Trajectories | TransitionCounts":
    """Read the log for decoding, which needs only the counts of a log of ids."""
    return _read(args, counting=True)


def _read(args: argparse.Namespace, *, counting: bool) -> Any:
    from bmdp_fast.io.readers import read_episodes
    from bmdp_fast.tables.columns import VectorError
    from bmdp_fast.tables.formats.files import as_path, is_minari

    if is_minari(as_path(args.log)):
        from bmdp_fast.integrations.minari import read_minari

        if args.columns or args.names or args.terminated or args.lag != 1:
            raise ValueError(
                f"{args.log} is a Minari data set, whose only options are --terminal and --vectors."
            )
        return read_minari(as_path(args.log), terminal_contexts=args.terminal, vectors=args.vectors)
    if not args.vectors:
        try:
            return _read_counts(args) if counting else read_episodes(args.log, **log_options(args))
        except VectorError:
            if Path(args.log).is_fifo():  # It cannot be read again.
                raise
    return _read_vectors(args)


def _read_vectors(args: argparse.Namespace) -> "Trajectories":
    from bmdp_fast.io.readers import read_trajectories

    options = log_options(args)
    if options.pop("lag") != 1 or options.pop("terminal_contexts") is not None:
        raise ValueError(f"{args.log} holds vectors, and --lag and --terminal are only for ids.")
    return read_trajectories(args.log, **options)


def _read_counts(args: argparse.Namespace) -> "Episodes | TransitionCounts":
    """Read the log without its rewards: as episodes if it has them and is small, else as counts."""
    from bmdp_fast.io.readers import holds_episodes, read_counts, read_episodes
    from bmdp_fast.tables.formats.files import list_files

    options = log_options(args)
    options["columns"] |= {"reward": None, "arrival_reward": None}
    small = sum(file.path.stat().st_size for file in list_files(args.log)) <= LARGE_LOG_BYTES
    # A pipe can be read only once, so it is not looked into first.
    if Path(args.log).is_fifo() or (small and holds_episodes(args.log, **options)):
        return read_episodes(args.log, **options)
    return read_counts(args.log, **options)
