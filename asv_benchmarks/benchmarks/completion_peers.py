"""Completion beside Surprise and cmfrec on numbers, and beside myFM and implicit on clicks."""

import contextlib
import io
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from asv_runner.benchmarks.mark import SkipNotImplemented
from sklearn.metrics import r2_score, roc_auc_score

import bmdp_fast as bf

from .completion import QUICK, Table, peer_module, relative_error, warm_up
from .feedback import Impressions
from .sizing import cpu_time, sizes

Predict = Callable[[np.ndarray], np.ndarray]
Fit = Callable[[], Predict]  # Its data are in the package's own form already, so that is not timed.


def ours(data: Any, X: np.ndarray, y: np.ndarray) -> Fit:
    return lambda: bf.RewardCompleter(data.rank, **QUICK).fit(X, y).predict


def surprise(data: Any, X: np.ndarray, y: np.ndarray, **options: float) -> Fit:
    module = peer_module("surprise")
    frame = pd.DataFrame({"row": X[:, 0], "column": X[:, 1], "y": y})
    reader = module.Reader(rating_scale=(-20, 20))
    ratings = module.Dataset.load_from_df(frame, reader).build_full_trainset()

    def fit() -> Predict:
        model = module.SVD(data.rank, biased=False, random_state=0, **options).fit(ratings)
        return lambda cells: np.array([model.predict(*cell).est for cell in cells.tolist()])

    return fit


def cmfrec(data: Any, X: np.ndarray, y: np.ndarray, **options: float) -> Fit:
    matrix = sp.coo_matrix((y, X.T), shape=data.shape)
    options |= dict.fromkeys(("user_bias", "item_bias", "precompute_for_predictions"), False)

    def fit() -> Predict:
        model = peer_module("cmfrec").CMF(k=data.rank, nthreads=1, verbose=False, **options)
        model.fit(matrix)
        return lambda cells: model.predict(*cells.T)

    return fit


def myfm(data: Any, X: np.ndarray, y: np.ndarray) -> Fit:
    def indicators(cells: np.ndarray) -> Any:
        columns, starts = (
            (cells + np.array([0, data.shape[0]])).ravel(),
            2 * np.arange(len(cells) + 1),
        )
        return sp.csr_matrix((np.ones(cells.size), columns, starts), (len(cells), sum(data.shape)))

    design = indicators(X)

    def fit() -> Predict:
        model = peer_module("myfm").MyFMClassifier(rank=data.rank)
        with contextlib.redirect_stderr(io.StringIO()):
            model.fit(design, y, group_shapes=list(data.shape))
        return lambda cells: model.predict_proba(indicators(cells))

    return fit


def implicit(data: Any, X: np.ndarray, y: np.ndarray, **options: float) -> Fit:
    clicks = sp.csr_matrix((y[y > 0], X[y > 0].T), shape=data.shape)

    def fit() -> Predict:
        model = peer_module("implicit.cpu.als").AlternatingLeastSquares(
            data.rank + 1, num_threads=1, random_state=0, **options
        )
        model.fit(clicks, show_progress=False)
        left, right = model.user_factors, model.item_factors
        return lambda cells: (left[cells[:, 0]] * right[cells[:, 1]]).sum(axis=1)

    return fit


def tuned(package: Callable[..., Fit], data: Any, grid: dict[str, list[float]], score: Any) -> Fit:
    """Return the fit whose options do best on a tenth of the data, which comes in no order."""
    cut = len(data.y) // 10

    def held_out(options: dict[str, float]) -> float:
        predict = package(data, data.X[cut:], data.y[cut:], **options)()
        return score(data.y[:cut], np.nan_to_num(predict(data.X[:cut])))

    trials = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    best = trials[0] if len(trials) == 1 else max(trials, key=held_out)
    return package(data, data.X, data.y, **best)


class CompletionPeers:
    """All are told the rank, and use one thread. The peers have no model of outliers."""

    params = (
        sizes("300x60", "2000x500", full=["100000x1000"]),
        sizes("bmdp_fast", "surprise", "cmfrec"),
    )
    param_names = ("table", "package")
    timeout = 1800
    outlying = 0.02
    grids: Any = {"surprise": {"n_epochs": [100]}, "cmfrec": {"lambda_": [5.0]}}  # noqa: RUF012

    def setup(self, name: str, package: str) -> None:
        peer_module(package)
        warm_up()
        self.table = table = Table(name, self.outlying)
        self.ours = ours(table, table.X, table.y)
        fit = {"bmdp_fast": ours, "surprise": surprise, "cmfrec": cmfrec}[package]
        self.fit = tuned(fit, table, self.grids.get(package, {}), r2_score)

    def track_time_over_ours(self, name: str, package: str) -> float:
        timed = partial(cpu_time, repeats=1 if len(self.table.y) > 10**6 else 3)
        return timed(self.fit) / timed(self.ours)

    def track_error(self, name: str, package: str) -> float:
        return relative_error(self.fit()(self.table.test), self.table.true)


class TunedPeers(CompletionPeers):
    """The same with no outliers. Held-out rewards tune the peers, and that is not timed."""

    params = (sizes("300x60", "2000x500"), CompletionPeers.params[1])
    outlying = 0.0
    grids: Any = {  # noqa: RUF012
        "surprise": {
            "n_epochs": [20, 100],
            "lr_all": [0.005, 0.02],
            "reg_all": [0.0002, 0.002, 0.02],
        },
        "cmfrec": {"niter": [10, 30], "lambda_": [0.01, 0.1, 1.0, 10.0]},
    }


class HighRank:
    """The point estimate at a high rank, which is given, with no outliers.

    implicit's ALS fits another model, to which cells are only present or absent. So it is a measure
    of time alone: its 15 sweeps, on the same cells and with as many factors.
    """

    params = (sizes("400x200, rank 16", "4000x2000, rank 32"),)
    param_names = ("table",)
    timeout = 600

    def setup(self, name: str) -> None:
        Table("400x200, rank 16", 0).fit()
        self.table = Table(name, 0)

    def time_fit(self, name: str) -> None:
        self.table.fit()

    def track_error(self, name: str) -> float:
        return relative_error(self.table.fit().predict(self.table.test), self.table.true)

    def track_time_of_implicit_over_ours(self, name: str) -> float:
        peer_module("implicit")
        theirs = implicit(self.table, self.table.X, np.ones(len(self.table.y)))
        return cpu_time(theirs, 1) / cpu_time(self.table.fit, 1)


class ClickPeers:
    """All are told the rank. myFM samples its own penalties, and held-out clicks tune implicit's.

    implicit ranks actions from the clicks alone, and gives no rates.
    """

    params = (sizes("100x20", "1000x50"), sizes("bmdp_fast", "myfm", "implicit"))
    param_names = ("table", "package")
    timeout = 900

    def setup(self, name: str, package: str) -> None:
        peer_module(package)
        self.log = log = Impressions(name)
        self.ours = ours(log, log.X, log.y)
        self.ours()
        grid = {"regularization": [0.1, 1, 10, 100], "alpha": [0.3, 1, 3, 10]}
        fit = {"bmdp_fast": ours, "myfm": myfm, "implicit": implicit}[package]
        self.fit = tuned(fit, log, grid if package == "implicit" else {}, roc_auc_score)

    def track_time_over_ours(self, name: str, package: str) -> float:
        return cpu_time(self.fit) / cpu_time(self.ours)

    def track_loss(self, name: str, package: str) -> float:
        if package == "implicit":
            raise SkipNotImplemented("implicit gives no rates")
        return self.log.divergence(self.fit())

    def track_regret(self, name: str, package: str) -> float:
        return self.log.regret(self.fit())
