"""Write a log drawn from a random Block MDP."""

import argparse

from bmdp_fast.cli.outputs import add_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    add = parser.add_argument
    add_output(parser, "episodes.csv")
    add("--truth", metavar="FILE", help="also write each context's true state")
    add(
        "--model",
        choices=("dirichlet", "regular", "symmetric"),
        default="dirichlet",
        help="symmetric is the paper's, with 2 states and 3 actions (default: dirichlet)",
    )
    add("--contexts", metavar="N", type=int, default=1000, help="(default: 1000)")
    add("--states", metavar="S", type=int, help="(default: 5)")
    add("--actions", metavar="A", type=int, help="(default: 3)")
    add("--episodes", metavar="T", type=int, default=2000, help="(default: 2000)")
    add("--length", metavar="H", type=int, default=21, help="contexts per episode (default: 21)")
    add("--eta", type=float, help="regularity of regular and symmetric models (default: 4)")
    add("--zipf", type=float, help="tail exponent of a dirichlet model's emissions (default: 0)")
    add(
        "--reveal",
        metavar="SHARE",
        type=float,
        default=0.1,
        help="of the steps that show a reward, which is uniform in [0, 1] for each state and "
        "action, plus noise of 0.1 (default: 0.1)",
    )
    add("--seed", type=int, default=0, help="(default: 0)")


def run(args: argparse.Namespace) -> None:
    """Simulate and write the log."""
    import numpy as np

    import bmdp_fast as bf
    from bmdp_fast._support.arguments import check_number
    from bmdp_fast._support.seeds import as_generator
    from bmdp_fast.io.writers import write_table

    defaults = {
        "dirichlet": {"states": 5, "actions": 3, "zipf": 0.0},
        "regular": {"states": 5, "actions": 3, "eta": 4.0},
        "symmetric": {"eta": 4.0},
    }[args.model]
    given = {name: getattr(args, name) for name in ("states", "actions", "eta", "zipf")}
    given = {name: value for name, value in given.items() if value is not None}
    if unused := given.keys() - defaults.keys():
        raise ValueError(f"--{min(unused)} does not apply to --model {args.model}.")
    names = {"states": "n_states", "actions": "n_actions"}
    options = {names.get(name, name): value for name, value in (defaults | given).items()}
    reveal, rng = check_number("--reveal", args.reveal, 0, 1), as_generator(args.seed)
    model = getattr(bf.generators, f"{args.model}_mdp")(args.contexts, **options, random_state=rng)
    episodes = model.simulate(args.episodes, args.length, random_state=rng)
    if reveal:
        contexts, actions, _ = episodes.transitions()
        means = rng.random((model.n_states, model.n_actions))[model.decoding[contexts], actions]
        shown = rng.random(len(means)) < reveal
        episodes = episodes.with_rewards(np.where(shown, rng.normal(means, 0.1).round(3), np.nan))
    write_table(episodes.to_frame(), args.output)
    if args.truth:
        write_table(model.to_frame(), args.truth)
    print(f"Wrote {episodes.n_transitions:,} transitions of a {model} to {args.output}.")
