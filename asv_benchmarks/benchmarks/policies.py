"""Policies from tables of features, beside cloning and fitted Q iteration with scikit-learn."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import bmdp_fast as bf

from .sizing import LEVEL, best_time, sizes

Rng = np.random.Generator
Act = Callable[[pd.DataFrame], Any]
ROLES = ["episode", "step", "action", "reward", "terminal"]


class World(NamedTuple):
    """A task. `step` gives the next rows, the rewards and which episodes ended."""

    start: Callable[[Rng, int], pd.DataFrame]
    step: Callable[[Rng, pd.DataFrame, Any], tuple[pd.DataFrame, Any, Any]]
    behaviour: Callable[[Rng, pd.DataFrame], Any]
    length: int
    discount: float
    n_episodes: int

    def play(self, rng: Rng, n_episodes: int, act: Act | None = None) -> pd.DataFrame:
        """Return a log with a row per step, and a last row for each episode."""
        rows, parts = self.start(rng, n_episodes), []
        for step in range(self.length):
            actions = np.asarray(self.behaviour(rng, rows) if act is None else act(rows))
            following, rewards, ended = self.step(rng, rows, actions)
            parts.append(rows.assign(step=step, action=actions, reward=rewards, terminal=False))
            ended = np.broadcast_to(ended, len(rows))
            last = following.assign(step=step + 1, terminal=ended)
            parts.append(last[ended | (step == self.length - 1)])
            if (rows := following[~ended]).empty:
                break
        log = pd.concat(parts).rename_axis("episode").reset_index()
        return log.sort_values(["episode", "step"], ignore_index=True)

    def value(self, act: Act | None) -> float:
        """Return a policy's mean discounted return, played until the rest hardly counts."""
        longer, n = self._replace(length=int(4 / (1 - self.discount))), 3000
        log = longer.play(np.random.default_rng(1), n, act)
        return float((log.reward * self.discount**log.step).sum() / n)


def erring(rng: Rng, actions: Any, choices: Any, share: float) -> Any:
    return np.where(rng.random(len(actions)) < share, rng.choice(choices, len(actions)), actions)


def ward() -> World:
    """A fever breaks or turns fatal. The strong drug harms weak kidneys, unknown to the habit."""

    def start(rng: Rng, n: int) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "fever": rng.uniform(38, 40, n).round(1),
                "kidneys": rng.choice(["weak", "sound"], n, p=[0.3, 0.7]),
                "lactate": np.nan,
                "site": rng.choice(list("ABCD"), n),
                "age": rng.integers(20, 90, n),
            }
        )

    def step(rng: Rng, rows: pd.DataFrame, drug: Any) -> tuple[pd.DataFrame, Any, Any]:
        strong = np.where(rows.kidneys == "weak", 0.2, -0.3)
        drift = np.select([drug == "mild", drug == "strong"], [-0.05, strong], 0.15)
        fever = rng.normal(rows.fever + drift, 0.4).round(1)
        lactate = np.where(rng.random(len(rows)) < 0.3, np.nan, rng.normal(fever - 37))
        outcome = 1.0 * (fever < 37.3) - (fever > 40.5)
        return rows.assign(fever=fever, lactate=lactate), outcome, outcome != 0

    def behaviour(rng: Rng, rows: pd.DataFrame) -> Any:
        habit = np.where(rows.fever > 39.3, "strong", "mild")
        return erring(rng, habit, ["none", "mild", "strong"], 0.3)

    return World(start, step, behaviour, 30, 0.95, 1500)


def inventory() -> World:
    """Long episodes of restocking, by a habit that ignores a slowly moving demand."""

    def start(rng: Rng, n: int) -> pd.DataFrame:
        return pd.DataFrame({"stock": rng.integers(30, size=n), "demand": rng.uniform(2, 14, n)})

    def step(rng: Rng, rows: pd.DataFrame, order: Any) -> tuple[pd.DataFrame, Any, Any]:
        sold = np.minimum(rng.poisson(rows.demand), rows.stock)
        stock = np.minimum(rows.stock - sold + order, 60).astype(int)
        demand = rng.normal(8 + 0.97 * (rows.demand - 8), 1).clip(1, 20)
        profit = 3 * sold - order - 0.15 * stock - 3 * (order > 0)
        return rows.assign(stock=stock, demand=demand), profit, False

    def behaviour(rng: Rng, rows: pd.DataFrame) -> Any:
        return erring(rng, np.where(rows.stock < 6, 10, 0), [0, 5, 10, 20], 0.2)

    return World(start, step, behaviour, 150, 0.98, 130)


def dosing() -> World:
    """A continuous dose holds a level near its target. The habit ignores the patient's weight."""

    def start(rng: Rng, n: int) -> pd.DataFrame:
        return pd.DataFrame({"level": rng.uniform(4, 14, n), "weight": rng.integers(50, 120, n)})

    def step(rng: Rng, rows: pd.DataFrame, dose: Any) -> tuple[pd.DataFrame, Any, Any]:
        level = rng.normal(0.8 * rows.level + 3 - dose * 80 / rows.weight, 0.5)
        return rows.assign(level=level), -np.abs(level - 6), False

    def behaviour(rng: Rng, rows: pd.DataFrame) -> Any:
        return rng.normal(0.2 * rows.level, 0.6).clip(0, 5)

    return World(start, step, behaviour, 20, 0.9, 500)


def offers() -> World:
    """One of six offers is made to each customer, and each suits another kind."""
    tastes = np.random.default_rng(0).normal(size=(6, 8))

    def start(rng: Rng, n: int) -> pd.DataFrame:
        rows = pd.DataFrame(rng.normal(size=(n, 8))).add_prefix("score ")
        return rows.assign(region=rng.choice(list("NESW"), n))

    def step(rng: Rng, rows: pd.DataFrame, offer: Any) -> tuple[pd.DataFrame, Any, Any]:
        liking = (rows.filter(like="score") * tastes[offer.astype(int)]).sum(axis=1) / 2
        liking += 2 * ((rows.region == "N") & (offer == 5)) - 2
        return rows, 1.0 * (rng.logistic(size=len(rows)) < liking), True

    def behaviour(rng: Rng, rows: pd.DataFrame) -> Any:
        return erring(rng, np.where(rows["score 0"] > 0, 0, 1), np.arange(6), 0.5)

    return World(start, step, behaviour, 1, 0.5, 8000)


WORLDS = {make.__name__: make for make in (ward, inventory, dosing, offers)}


def plain_policy(log: pd.DataFrame, discount: float, method: str) -> Act:
    """Clone or run fitted Q iteration, with a continuous action cut into seven equal shares."""
    names = pd.get_dummies(log.drop(columns=ROLES)).columns

    def numbers(rows: pd.DataFrame) -> Any:
        return pd.get_dummies(rows).reindex(columns=names, fill_value=0).to_numpy(float)

    at = np.flatnonzero(log.action.notna())
    actions, table = log.action.iloc[at], numbers(log)
    if actions.nunique() > 20:
        actions = actions.groupby(pd.qcut(actions, 7, duplicates="drop")).transform("mean")
    codes, levels = pd.factorize(actions.to_numpy())
    options = {"max_iter": 30, "learning_rate": 0.2, "max_leaf_nodes": 16, "random_state": 0}
    if method == "cloning":
        clone = HistGradientBoostingClassifier(**options).fit(table[at], codes)
        return lambda rows: levels[clone.predict(numbers(rows))]
    marks, model = np.eye(len(levels)), HistGradientBoostingRegressor(**options)

    def values(rows: Any) -> Any:
        return np.transpose([model.predict(np.c_[rows, np.tile(m, (len(rows), 1))]) for m in marks])

    going, later = discount * ~log.terminal.to_numpy(bool)[at + 1], np.zeros(len(at))
    for _ in range(20 if going.any() else 1):
        model.fit(np.c_[table[at], marks[codes]], log.reward.to_numpy()[at] + going * later)
        later = values(table[at + 1]).max(axis=1)
    return lambda rows: levels[values(numbers(rows)).argmax(axis=1)]


def learn(log: pd.DataFrame, discount: float, n_jobs: int = 1) -> Any:
    steps = bf.Trajectories.from_frame(log)
    return bf.learn_policy(steps, discount=discount, n_jobs=n_jobs, random_state=0)


class TrueValues:
    """The mean true value of the policies from three logs."""

    params = (sizes(*WORLDS), ("behaviour", "learn_policy", "cloning", "fitted Q"))
    param_names = ("task", "method")
    timeout = 900

    def track_value(self, task: str, method: str) -> float:
        world, values = WORLDS[task](), []
        if method == "behaviour":
            return world.value(None)
        for seed in sizes(0, 1, 2):
            log = world.play(
                np.random.default_rng(seed), 100 if LEVEL == "smoke" else world.n_episodes
            )
            ours = method == "learn_policy"
            act = (
                learn(log, world.discount).act
                if ours
                else plain_policy(log, world.discount, method)
            )
            values.append(world.value(act))
        return float(np.mean(values))


class TableToPolicy:
    """From the ward's log to a checked and explained policy."""

    params = (sizes(1000, 20_000, full=[1_000_000]),)
    param_names = ("steps",)
    timeout = 900

    def setup(self, n_steps: int) -> None:
        world, rng = ward(), np.random.default_rng(0)
        learn(world.play(rng, 30), world.discount)
        self.log = world.play(rng, n_steps // 11)

    def track_cpu_seconds(self, n_steps: int) -> float:
        start = time.process_time()
        learn(self.log, 0.95)
        return time.process_time() - start

    def track_two_thread_speedup(self, n_steps: int) -> float:
        one, two = (best_time(partial(learn, self.log, 0.95, n_jobs), 1) for n_jobs in (1, 2))
        return one / two

    def peakmem_learn(self, n_steps: int) -> None:
        learn(self.log, 0.95)


class OneDecision:
    """`act` on a single row."""

    params = (("dict", "frame"),)
    param_names = ("row",)

    def setup(self, form: str) -> None:
        log = ward().play(np.random.default_rng(0), 300)
        self.policy, row = learn(log, 0.95), log.drop(columns=ROLES).head(1)
        self.row = row if form == "frame" else row.iloc[0].to_dict()

    def time_act(self, form: str) -> None:
        self.policy.act(self.row)
