"""Write a log drawn from a random Block MDP."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", default="episodes.csv", help="the log")
    add("--truth", metavar="FILE", help="also write each context's true state")
    add(
        "--model",
        choices=("dirichlet", "regular", "symmetric"),
        default="dirichlet",
        help="symmetric is the paper's instance, which has 2 states and 3 actions",
    )
    add("--contexts", metavar="N", type=int, default=1000, help="observed contexts")
    add("--states", metavar="S", type=int, help="latent states; None is 5")
    add("--actions", metavar="A", type=int, help="actions; None is 3")
    add("--episodes", metavar="T", type=int, default=2000, help="episodes")
    add("--length", metavar="H", type=int, default=21, help="contexts in an episode")
    add("--eta", type=float, help="regularity of regular and symmetric models; None is 4")
    add("--zipf", type=float, help="tail exponent of a dirichlet model's emissions; None is 0")
    add("--seed", type=int, default=0, help="for the model and the episodes")


def run(args: argparse.Namespace) -> None:
    """Simulate and write the log."""
    import bmdp_fast as bf
    from bmdp_fast._support.seeds import as_generator
    from bmdp_fast.data.writers import write_table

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
    rng = as_generator(args.seed)
    model = getattr(bf.generators, f"{args.model}_mdp")(args.contexts, **options, random_state=rng)
    episodes = model.simulate(args.episodes, args.length, random_state=rng)
    write_table(episodes.to_frame(), args.output)
    if args.truth:
        write_table(model.to_frame(), args.truth)
    print(f"Wrote {episodes.n_transitions:,} transitions of a {model} to {args.output}.")
