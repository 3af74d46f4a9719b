"""PAMC against per-cell averages in a tabular agent, with the paper's ablations.

Run it as ``python -m bmdp_fast.experiments.agent_study``. For each task both agents are tuned over
grids of one size, on seeds that the comparison does not use.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import ParameterGrid

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import check_choice, check_integer
from bmdp_fast.experiments.planning_agent import TASKS, TaskSize, step_limit, steps_to_target
from bmdp_fast.experiments.statistics import paired_comparisons
from bmdp_fast.experiments.sweep import sweep
from bmdp_fast.io.writers import write_table

AgentSettings = dict[str, Any]

FIRST_TUNING_SEED = 1_000_000
GRIDS: dict[str, AgentSettings] = {
    "tabular": {"optimism": [2, 4, 8], "prior": [0.1, 0.25]},
    "pamc": {"optimism": [4, 8, 16], "warm_up": [0, 3000]},
}
# Averages cannot follow a drift without forgetting.
DRIFT_GRID: AgentSettings = {
    "optimism": [2, 4],
    "prior": [0.1],
    "half_life": [10_000, 25_000, 60_000],
}
ABLATIONS: dict[str, dict[str, AgentSettings]] = {
    "rank 3": {
        "no weights": {"weight_power": 0},
        "no gate": {"gate": "none"},
        "paper's threshold": {"gate": "threshold"},
        "rank 1": {"rank": 1},
        "noisy propensities": {"propensity_noise": 1.0},
    },
    "full rank": {"no gate": {"gate": "none"}},
    "spikes": {"no sparse term": {"robust": False}, "no gate": {"gate": "none"}},
    "low overlap": {"no weights": {"weight_power": 0}},
    "drift": {"no drift detection": {"detect_drift": False}},
}


def agent_study(
    tasks: Sequence[str] = TASKS,
    *,
    n_seeds: int = 20,
    n_tuning_seeds: int = 4,
    ablations: bool = True,
    size: TaskSize | None = None,
    n_jobs: int = 1,
    progress: bool = False,
) -> pd.DataFrame:
    """Return a row for each task and variant of PAMC.

    Steps are geometric means over the seeds, and `speed_up` is the tabular agent's over PAMC's,
    with a 95% interval. `unfinished` counts PAMC's runs that never reached the target. The other
    columns are those of `paired_comparisons`, on the logarithms of the steps.
    """
    size = size or TaskSize()
    seeds = range(check_integer("n_seeds", n_seeds, at_least=2))
    tuning = [FIRST_TUNING_SEED + i for i in range(check_integer("n_tuning_seeds", n_tuning_seeds))]
    rows, pairs = [], []

    def log_steps(
        task: str, agent: str, settings: list[AgentSettings], seeds: Sequence[int]
    ) -> Floats:
        def run(setting: int, seed: int, random_state: int) -> float:
            # Every setting meets the same seeds, so that the comparisons are paired.
            return steps_to_target(task, agent, seed, size, **settings[setting])

        grid = {"setting": range(len(settings)), "seed": seeds}
        table = sweep(run, grid, progress=progress, n_jobs=n_jobs)
        return np.log(table["value"].to_numpy()).reshape(len(settings), -1)

    def tuned(task: str, agent: str) -> AgentSettings:
        grid = ParameterGrid(DRIFT_GRID if (task, agent) == ("drift", "tabular") else GRIDS[agent])
        return list(grid)[int(log_steps(task, agent, list(grid), tuning).mean(axis=1).argmin())]

    for task in [check_choice("tasks", task, TASKS) for task in tasks]:
        theirs, ours = tuned(task, "tabular"), tuned(task, "pamc")
        (baseline,) = log_steps(task, "tabular", [theirs], seeds)
        variants: dict[str, AgentSettings] = {"PAMC": {}, **(ABLATIONS[task] if ablations else {})}
        runs = log_steps(task, "pamc", [ours | changes for changes in variants.values()], seeds)
        for variant, own in zip(variants, runs, strict=True):
            pairs.append((baseline, own))
            unfinished = int((own >= np.log(step_limit(task, size))).sum())
            means = np.exp([baseline.mean(), own.mean()]).round().astype(int)
            rows.append((task, variant, *means, unfinished, str(theirs), str(ours)))
    names = ["task", "variant", "tabular_steps", "steps", "unfinished", "tabular_tuning", "tuning"]
    comparisons = paired_comparisons(pairs).rename(columns={"difference": "speed_up"})
    comparisons[["speed_up", "low", "high"]] = np.exp(comparisons[["speed_up", "low", "high"]])
    table = pd.DataFrame(rows, columns=names)
    return pd.concat([table[names[:5]], comparisons, table[names[5:]]], axis=1)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the study and print its table."""
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    add = parser.add_argument
    add("--task", action="append", choices=TASKS, help="may be repeated (default: all)")
    add("--seeds", type=int, default=20, help="(default: 20)")
    add("--tuning-seeds", type=int, default=4, help="(default: 4)")
    add("--contexts", type=int, default=200, help="(default: 200)")
    add("--actions", type=int, default=20, help="(default: 20)")
    add("--no-ablations", action="store_true")
    add("--jobs", type=int, default=1, help="processes (default: 1)")
    add("--progress", action="store_true", help="show a progress bar")
    add("-o", "--output", metavar="FILE", help="also write the table")
    args = parser.parse_args(argv)
    table = agent_study(
        args.task or TASKS,
        n_seeds=args.seeds,
        n_tuning_seeds=args.tuning_seeds,
        ablations=not args.no_ablations,
        size=TaskSize(args.contexts, args.actions),
        n_jobs=args.jobs,
        progress=args.progress,
    )
    if args.output:
        write_table(table, args.output)
    print(table.to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
