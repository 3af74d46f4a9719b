"""Complete a table of rewards from the cells that were observed, with intervals."""

import argparse
from pathlib import Path
from typing import Any

from bmdp_fast.cli.logs import add_table_arguments, table_options
from bmdp_fast.cli.outputs import add_run_arguments

MANY_ROWS = 500_000
MEGABYTE = 1e6
FLOAT_BYTES = 19  # In text, with its separator.


def _rank(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number or auto, got {text!r}")
    return text if text == "auto" else int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    add = parser.add_argument
    add("table", metavar="TABLE", help="columns context, action, reward and optionally propensity")
    add_table_arguments(parser, "context, action, reward, propensity, action_probability or count")
    add(
        "--layout",
        choices=("auto", "matrix"),
        default="auto",
        help="matrix is a grid of contexts by actions",
    )
    add("--rank", metavar="R", type=_rank, default="auto", help="the most factors (default: auto)")
    add("--context-features", metavar="FILE", help="a table of an id and its features")
    add("--action-features", metavar="FILE", help="a table of an id and its features")
    add("--weight-power", metavar="P", type=float, help="from 0 to 1 (default: chosen)")
    add("--no-robust", action="store_true", help="treat no reward as an outlier")
    add("--coverage", metavar="C", type=float, default=0.9, help="of intervals (default: 0.9)")
    add("--no-intervals", action="store_true", help="skip the intervals, which cost extra fits")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--top", metavar="N", type=int, help="write only each context's N best actions")
    either("--unrevealed", action="store_true", help="write only the rows with an empty reward")
    add("--unobserved", action="store_true", help="leave out the cells that have a reward")
    add("--cautious", action="store_true", help="with --top, rank by a lower bound")
    add("--audit", action="store_true", help="also check that completion suits the data")
    add_run_arguments(parser, "completed.csv")
    add("--outliers", metavar="FILE", help="also write the outliers")


def run(args: argparse.Namespace) -> None:
    """Complete the table, write it and print a summary."""
    import bmdp_fast as bf
    from bmdp_fast._support.arguments import check_integer, check_number
    from bmdp_fast.completion.completer import describe_completer
    from bmdp_fast.io.readers import read_feature_table, read_reward_table
    from bmdp_fast.io.writers import write_table

    def features(path: str | None) -> Any:
        return path and read_feature_table(
            path, encoding=args.encoding, missing=table_options(args)["missing"]
        )

    check_number("--coverage", args.coverage, 0, 1, ends="()")
    if args.top is not None:
        check_integer("--top", args.top)
    elif args.cautious:
        raise ValueError("--cautious changes the order of --top. Give --top too, or leave it out.")
    table = read_reward_table(args.table, layout=args.layout, **table_options(args))
    seen, unseen = table[table["reward"].notna()], table[table["reward"].isna()]
    if seen.empty:
        raise ValueError(f"{args.table} holds no reward, so there is nothing to complete.")
    if args.unrevealed and unseen.empty:
        raise ValueError(f"{args.table} has no row with an empty reward. Leave out --unrevealed.")
    completer = bf.RewardCompleter(
        args.rank,
        weight_power="auto" if args.weight_power is None else args.weight_power,
        robust=False if args.no_robust else "auto",
        calibration_size=0 if args.no_intervals else 0.25,
        context_features=features(args.context_features),
        action_features=features(args.action_features),
        random_state=args.seed,
        n_jobs=args.jobs,
        progress=args.progress,
    )
    if not args.unrevealed:
        _announce_size(args, seen, completer)
    role = "propensity" if "propensity" in seen else "action_probability"
    logged: Any = {role: seen.get(role)}
    completer.fit(seen, seen["reward"], **logged)
    if args.top:
        by: Any = "at_least" if args.cautious else "reward"
        completed = completer.top(
            args.top, unobserved=args.unobserved, by=by, coverage=args.coverage
        )
    else:
        completed = completer.to_frame(unseen if args.unrevealed else None, coverage=args.coverage)
        if args.unobserved:
            completed = completed[completed["count"] == 0]
    write_table(completed, args.output)
    if args.outliers:
        write_table(completer.outliers_, args.outliers)
    if args.save:
        bf.save(completer, args.save)
    print(f"Rewards: {len(seen):,}. {describe_completer(completer)}")
    print(f"Wrote {len(completed):,} cells to {args.output}.", flush=True)
    audit = None
    if args.audit:
        audit = bf.audit_rewards(
            seen,
            seen["reward"],
            **logged,
            completer=completer,
            coverage=args.coverage,
            random_state=args.seed,
        )
        print(f"\n{audit}")
    if args.plot:
        bf.plotting.completion_report(completer, audit, args.plot)


def _announce_size(args: argparse.Namespace, seen: Any, completer: Any) -> None:
    """Say how large a large output will be, and refuse one too large, before the fit."""
    from bmdp_fast.completion.pairs import check_table_size

    sides = ("context", completer.context_features), ("action", completer.action_features)
    contexts, actions = (seen[role].unique() if own is None else own.index for role, own in sides)
    width = min(args.top or len(actions), len(actions))
    if not args.top:
        check_table_size(len(contexts), width)
    if (n_rows := len(contexts) * width) < MANY_ROWS:
        return
    row = sum(sum(len(str(id_)) for id_ in ids) / len(ids) + 1 for ids in (contexts, actions))
    observed = min(len(seen) / len(contexts) / len(actions), 1)
    row += FLOAT_BYTES * ((1 if args.no_intervals else 3) + observed) + len("0,,")
    form = "" if Path(args.output).suffix.lower() in (".csv", ".tsv") else " as plain CSV"
    print(
        f"The output will have {'up to ' * args.unobserved}{n_rows:,} rows, about "
        f"{n_rows * row / MEGABYTE:,.0f} MB{form}.{' For fewer, use --top N.' * (not args.top)}",
        flush=True,
    )
