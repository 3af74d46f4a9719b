"""Learn a policy from a log, and say how far to trust it."""

import argparse

from bmdp_fast.cli.decode import states_argument
from bmdp_fast.cli.logs import add_log_arguments, read_log
from bmdp_fast.cli.outputs import add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    add_log_arguments(parser)
    add = parser.add_argument
    add("--states", metavar="S", type=states_argument, default="auto", help="(default: auto)")
    add(
        "--model",
        choices=("auto", "block"),
        default="auto",
        help="auto pools a state's contexts as far as they are alike; block pools them fully",
    )
    add("--horizon", metavar="H", type=int, help="plan this many decisions, a policy for each")
    add(
        "--discount",
        type=float,
        help="(default without --horizon: 1 if every episode ends for good, 0.999 if some do, "
        "and otherwise 1 - 1 / mean episode length)",
    )
    add(
        "--pessimism",
        type=float,
        default=1.0,
        help="standard errors by which each action's value is lowered (default: 1)",
    )
    add(
        "--min-count",
        metavar="N",
        type=int,
        default=1,
        help="bar actions with fewer logged transitions (default: 1)",
    )
    add("--penalty", type=float, default=0.0, help="cost of an action, over sqrt(1 + times seen)")
    add(
        "--test-size",
        metavar="SHARE",
        type=float,
        default=0.2,
        help="of the episodes in each fold that checks the plan (default: 0.2)",
    )
    add_run_arguments(parser, "policy.csv")


def run(args: argparse.Namespace) -> None:
    """Learn, write the policy and print the report."""
    import bmdp_fast as bf
    from bmdp_fast.io.writers import write_table
    from bmdp_fast.learning.offline.experience import acting_rows

    log, sources = read_log(args)
    result = bf.learn_policy(
        log,
        n_states=args.states,
        model=args.model,
        pessimism=args.pessimism,
        horizon=args.horizon,
        discount=args.discount,
        min_count=args.min_count,
        penalty=args.penalty,
        test_size=args.test_size,
        progress=args.progress,
        random_state=args.seed,
        n_jobs=args.jobs,
    )
    on_features = result.encoder is not None and args.model == "auto"
    table = result.to_frame(log if on_features else None)
    if on_features and sources is not None:
        steps = table.drop(columns=["episode", "step"]).set_axis(acting_rows(log))
        table = sources.join(steps, how="inner")
    write_table(table, args.output)
    if args.save:
        bf.save(result, args.save)
    parts = [result, result.explain()] if on_features else [result]
    rows = ", with the policy's action at each logged step" * on_features
    print(*parts, f"Wrote {args.output}{rows}.", sep="\n\n", flush=True)
    if args.save:
        print(f"Saved the policy in {args.save}.")
    elif result.encoder is not None:
        print("To act on new observations, add --save FILE.")
    if args.plot:
        bf.plotting.planning_report(result, args.plot)
