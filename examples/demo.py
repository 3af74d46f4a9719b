"""From a log to a policy on two of Gymnasium's tasks, beside the table that one might write."""

import argparse
from typing import Any

import gymnasium
import numpy as np

import bmdp_fast as bf
from bmdp_fast.integrations.gym import collect_episodes

DISCOUNT = 0.99
UP, RIGHT, DOWN = 0, 1, 2


def table_policy(log: bf.Episodes) -> Any:
    """Return the best action code per context, if the log's frequencies and means were exact."""
    contexts, actions, _ = log.transitions()
    totals, counts = np.zeros((2, log.n_contexts, log.n_actions))
    np.add.at(totals, (contexts, actions), log.rewards)
    np.add.at(counts, (contexts, actions), 1)
    model, rewards = bf.TabularMDP.from_counts(log), totals / counts.clip(1)
    return bf.plan(model, rewards, discount=DISCOUNT, counts=log, min_count=1).policy


def mean_return(log: Any) -> float:
    return log.rewards.sum() / len(log)


def play(env: Any, policy: Any) -> float:
    return mean_return(collect_episodes(env, 30, policy=policy, max_steps=500, random_state=99))


def cliff(seed: int) -> tuple[Any, list[float]]:
    """Learn from 50 episodes of a walker who keeps to the far edge, with 30% of blunders."""
    env, rng = gymnasium.make("CliffWalking-v1", is_slippery=True), np.random.default_rng(seed)

    def walker(cell: int) -> int:
        row, column = divmod(cell, 12)
        habit = DOWN if column == 11 else RIGHT if row == 0 else UP
        return int(rng.integers(4)) if rng.random() < 0.3 else habit

    log = collect_episodes(env, 50, policy=walker, max_steps=500, random_state=seed)
    learned = bf.learn_policy(log, discount=DISCOUNT, random_state=0)
    return learned, [mean_return(log), play(env, table_policy(log).item), play(env, learned)]


def pole(seed: int) -> tuple[Any, list[float]]:
    """Learn from 1,000 random episodes, whose four sensors are mixed with twelve of noise."""
    rng = np.random.default_rng(seed)
    mixing = np.linalg.qr(rng.normal(size=(16, 16)))[0]
    env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"),
        lambda sensors: np.append(sensors, rng.normal(size=12)) @ mixing,
        gymnasium.spaces.Box(-np.inf, np.inf, (16,), np.float64),
    )
    log = collect_episodes(env, 1000, random_state=seed)
    learned = bf.learn_policy(log, discount=DISCOUNT, random_state=0)

    cells = bf.KMeansDiscretizer(128, random_state=0).fit(log.observations)
    coded = np.split(cells(log.observations), log.offsets[1:-1])
    for codes, fell in zip(coded, log.terminated, strict=True):
        codes[-1] = cells.n_codes_ if fell else codes[-1]  # One more context, for a fallen pole.
    actions = np.split(log.actions, np.cumsum(log.lengths - 1)[:-1])
    episodes = bf.Episodes.from_arrays(coded, actions, terminal_contexts=[cells.n_codes_])
    table = table_policy(episodes.with_rewards(log.rewards))
    policies = (lambda seen: table[cells([seen])[0]], learned)
    return learned, [mean_return(log), *(play(env, policy) for policy in policies)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=3, help="logs of each task (default: 3)")
    n_logs = parser.parse_args().logs
    print("Learning. A first run also compiles the kernels.\n", flush=True)
    rows = {}
    for name, task in (("Slippery CliffWalking", cliff), ("CartPole among noise", pole)):
        policies, returns = zip(*map(task, range(n_logs)), strict=True)
        rows[name] = np.mean(returns, axis=0)
        print(f"{name}: the report on the first log\n\n{policies[0]}\n", flush=True)
    print(f"Return per episode in the true task, as a mean over {n_logs} logs")
    print(f"{'':<24}{'the log':>10}{'a table':>10}{'bmdp_fast':>11}")
    for name, (logged, table, learned) in rows.items():
        print(f"{name:<24}{logged:>10.0f}{table:>10.0f}{learned:>11.0f}")


if __name__ == "__main__":
    main()
