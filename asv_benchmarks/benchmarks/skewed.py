"""Completing counts and revenue, beside a constant and boosting."""

from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

import bmdp_fast as bf

from .completion import relative_error
from .sizing import cpu_time, sizes

LOGS = {"100x20": (100, 20, 2000), "400x60": (400, 60, 20_000), "2000x100": (2000, 100, 200_000)}


class SkewedRewards:
    """The log means have offsets and rank 2. Errors are relative, over the whole table's means.

    Lognormal rewards have a log deviation of one. Mostly-zero ones are such amounts, paid about one
    time in ten. Boosting reads each id's cross-fitted mean reward, and has the gamma loss on
    lognormal rewards and the Poisson loss on the others.
    """

    params = (sizes("100x20", "400x60", "2000x100"), ("Poisson", "lognormal", "mostly zero"))
    param_names = ("table", "rewards")
    timeout = 300

    def setup(self, name: str, kind: str) -> None:
        rng, (n_contexts, n_actions, size) = np.random.default_rng(0), LOGS[name]
        logs = 0.45 * rng.normal(size=(n_contexts, 2)) @ rng.normal(size=(2, n_actions))
        logs += 0.4 * (rng.normal(size=(n_contexts, 1)) + rng.normal(size=n_actions))
        true = np.exp(logs) / (10 + np.exp(logs)) if kind == "mostly zero" else np.exp(logs)
        self.X = rng.integers(true.shape, size=(size, 2))
        means, amounts = true[*self.X.T], rng.lognormal(-0.5, 1, size)
        self.y = {
            "Poisson": 1.0 * rng.poisson(means),
            "lognormal": means * amounts,
            "mostly zero": (rng.random(size) < means) * amounts,
        }[kind]
        self.cells, self.true = np.argwhere(np.ones(true.shape)), true.ravel()
        bf.RewardCompleter(random_state=0).fit(self.X[:500], self.y[:500])  # Compile the kernels.

    def fit(self, likelihood: str = "auto") -> Any:
        return bf.RewardCompleter(likelihood=likelihood, random_state=0).fit(self.X, self.y)

    def track_error(self, name: str, kind: str) -> float:
        return relative_error(self.fit().predict(self.cells), self.true)

    def track_error_of_a_constant(self, name: str, kind: str) -> float:
        return relative_error(self.y.mean(), self.true)

    def track_error_of_boosting(self, name: str, kind: str) -> float:
        loss = "gamma" if kind == "lognormal" else "poisson"
        boosting = make_pipeline(
            TargetEncoder(target_type="continuous", cv=KFold(shuffle=True, random_state=0)),
            HistGradientBoostingRegressor(loss=loss, early_stopping=True, random_state=0),
        )
        return relative_error(boosting.fit(self.X, self.y).predict(self.cells), self.true)

    def track_mean_over_the_logs(self, name: str, kind: str) -> float:
        return float(self.fit().predict(self.cells).mean() / self.y.mean())

    def track_time_over_gaussian(self, name: str, kind: str) -> float:
        return cpu_time(self.fit) / cpu_time(lambda: self.fit("gaussian"))
