"""Redraw Figures 1 and 3 of the decoding paper. Run it again to resume."""

import argparse
from pathlib import Path

from bmdp_fast.cli.outputs import Default, refuse_foreign, stamping


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add = parser.add_argument
    add("-o", "--output", metavar="FOLDER", default=Default("reproduction"), help="for results")
    add("--repeats", metavar="N", type=int, default=1000, help="of each of the 58 settings")
    add("--jobs", metavar="N", type=int, default=1, help="processes; -1 is one per core")
    add("--seed", type=int, default=0, help="for the whole sweep")


def run(args: argparse.Namespace) -> None:
    """Run the sweep, and write its table and its figure."""
    from bmdp_fast._support.extras import require
    from bmdp_fast.experiments import reproduce
    from bmdp_fast.io.writers import write_table

    require("matplotlib", "plot")  # Before the work, not after it.
    folder = Path(args.output)
    errors, figures = folder / "errors.csv", folder / "figures.png"
    for path in (errors, figures) if isinstance(args.output, Default) else ():
        refuse_foreign(path, f"--output {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    table = reproduce.run(
        args.repeats,
        journal=folder / "journal.jsonl",
        progress=True,
        random_state=args.seed,
        n_jobs=args.jobs,
    )
    with stamping([errors, figures], "result"):
        write_table(table, errors)
        reproduce.draw(table, figures)
    means = table.pivot_table("error", "panel", "method", sort=False)
    print(f"Mean share of contexts mislabelled:\n{means.round(4)}")
    print(f"Wrote errors.csv and figures.png in {args.output}.")
