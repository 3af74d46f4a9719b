"""The intervals of `estimate_value` on logs of features, beside the two usual methods."""

from functools import cache
from typing import Any

import numpy as np

import bmdp_fast as bf
from bmdp_fast.regression.trees import boost_means

from .sizing import sizes

DISCOUNT, N_ACTIONS, RESAMPLES = 0.9, 4, 8
# How much of a gauge's reading is left after a step, and how often the log acts at random.
TASKS = {
    "quick, random log": (0.5, 1.0),
    "quick, habitual log": (0.5, 0.3),
    "slow, random log": (0.9, 1.0),
    "slow, habitual log": (0.9, 0.3),
}


def rule(gauges: Any) -> Any:
    """Push the further of the first two gauges back towards zero."""
    further = np.abs(gauges[:, :2]).argmax(axis=1)
    return 2 * further + (gauges[np.arange(len(gauges)), further] < 0)


def habit(gauges: Any) -> Any:
    """Mind only the first gauge."""
    return (gauges[:, 0] < 0).astype(int)


def play(
    policy: Any, task: tuple[float, float], shape: tuple[int, int, int], seed: int
) -> tuple[Any, Any, Any]:
    """Return gauges, actions and rewards. The first three gauges cost, and the rest are idle."""
    (memory, randomness), (n_episodes, length, width) = task, shape
    rng, pushes = np.random.default_rng(seed), np.zeros((N_ACTIONS, width))
    pushes[[0, 1, 2, 3], [0, 0, 1, 1]] = [-0.5, 0.5, -0.5, 0.5]
    gauges, actions = np.empty((n_episodes, length + 1, width)), np.empty(shape[:2], int)
    gauges[:, 0] = 1 + rng.normal(size=(n_episodes, width))
    for step in range(length):
        now, random = gauges[:, step], rng.random(n_episodes) < randomness
        actions[:, step] = np.where(random, rng.integers(N_ACTIONS, size=n_episodes), policy(now))
        gauges[:, step + 1] = (
            memory * now + pushes[actions[:, step]] + rng.normal(0, 0.5, now.shape)
        )
    costs = np.abs(gauges[:, :-1, :3]).sum(axis=2)
    return gauges, actions, rng.normal(-costs, 0.5)


@cache
def true_value(policy: Any, task: tuple[float, float]) -> float:
    return float(np.mean(play(policy, task, (20_000, 70, 3), 0)[2] @ DISCOUNT ** np.arange(70)))


def fitted_q(gauges: Any, actions: Any, rewards: Any) -> float:
    """Fitted Q evaluation by boosting, in 30 rounds that start from the mean reward for ever."""
    now, then = (part.reshape(actions.size, -1) for part in (gauges[:, :-1], gauges[:, 1:]))
    later = rewards.mean() / (1 - DISCOUNT)
    for _ in range(30):
        targets = rewards.ravel() + DISCOUNT * later
        trees = boost_means(np.column_stack([now, actions.ravel()]), targets, n_rounds=20, rate=0.3)
        later = trees.predict(np.column_stack([then, rule(then)]))[:, 0]
    return float(trees.predict(np.column_stack([gauges[:, 0], rule(gauges[:, 0])])).mean())


def importance_sampling(gauges: Any, actions: Any, rewards: Any, randomness: float) -> float:
    """Weighted per decision, with the true probabilities.

    Once no episode follows the rule, the last step that had one stands for the rest.
    """
    now = gauges[:, :-1].reshape(actions.size, -1)
    chances = randomness / N_ACTIONS + (1 - randomness) * (habit(now) == actions.ravel())
    weights = np.cumprod(((rule(now) == actions.ravel()) / chances).reshape(actions.shape), axis=1)
    followed = weights.any(axis=0)
    means = np.average(rewards[:, followed], axis=0, weights=weights[:, followed])
    tail = DISCOUNT ** len(means) / (1 - DISCOUNT) * means[-1]
    return float(means @ DISCOUNT ** np.arange(len(means)) + tail)


def interval(method: str, task: tuple[float, float], seed: int) -> tuple[float, float]:
    """Return a 95% interval. Those of the usual methods come from resampling the episodes."""
    log = play(habit, task, (200, 20, 6), seed)
    if method == "estimate_value":
        return bf.estimate_value(rule, bf.Trajectories(*log), discount=DISCOUNT).interval

    def estimate(episodes: Any) -> float:
        parts = [part[episodes] for part in log]
        return fitted_q(*parts) if method == "fitted Q" else importance_sampling(*parts, task[1])

    draws = np.random.default_rng(seed).integers(200, size=(RESAMPLES, 200))
    value, error = estimate(slice(None)), np.std([estimate(draw) for draw in draws], ddof=1)
    return value - 2.36 * error, value + 2.36 * error  # Student's t for eight resamples.


def misses_and_width(method: str, name: str) -> tuple[float, float]:
    """Return the share of intervals that miss, and their median width over the rule's gain."""
    task = TASKS[name]
    true = true_value(rule, (task[0], 0.0))
    low, high = np.transpose([interval(method, task, seed) for seed in sizes(*range(1, 11))])
    gain = abs(true - true_value(habit, task))
    return float(np.mean((true < low) | (high < true))), float(np.median(high - low) / gain)


class ValueIntervals:
    """Ten logs of 200 episodes of 20 steps, with six gauges and four actions."""

    params = (sizes(*TASKS), ("estimate_value", "fitted Q", "importance sampling"))
    param_names = ("task", "method")
    timeout = 600

    def track_error_share_missed(self, task: str, method: str) -> float:
        return misses_and_width(method, task)[0]

    def track_width(self, task: str, method: str) -> float:
        return misses_and_width(method, task)[1]


class EstimateValue:
    """Episodes of 40 steps with 20 features, and no logged probabilities."""

    params = (sizes(2000, 20_000, 1_000_000),)
    param_names = ("n_steps",)
    timeout = 600

    def setup(self, n_steps: int) -> None:
        task = TASKS["quick, habitual log"]
        self.log = bf.Trajectories(*play(habit, task, (n_steps // 40, 40, 20), 0))
        bf.estimate_value(rule, self.log[:10], discount=DISCOUNT)

    def time_estimate_value(self, n_steps: int) -> None:
        bf.estimate_value(rule, self.log, discount=DISCOUNT)

    def peakmem_estimate_value(self, n_steps: int) -> None:
        bf.estimate_value(rule, self.log, discount=DISCOUNT)
