"""Reward completion, and robust PCA beside rpca and pyrpca."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import scipy.sparse as sp
from asv_runner.benchmarks.mark import SkipNotImplemented

import bmdp_fast as bf

from .sizing import best_time, sizes

QUICK = {"weight_power": 0, "calibration_size": 0, "random_state": 0}
TABLES = {
    "300x60": (300, 60, 3, 20),
    "2000x500": (2000, 500, 5, 75),
    "100000x1000": (100_000, 1000, 10, 50),
    "8000x1000": (8000, 1000, 5, 50),
    "400x200, rank 16": (400, 200, 16, 100),
    "4000x2000, rank 32": (4000, 2000, 32, 250),
}


def peer_module(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise SkipNotImplemented(f"{name} is not installed") from None


def outliers(rng: np.random.Generator, shape: Any, share: float) -> np.ndarray:
    return (rng.random(shape) < share) * rng.uniform(5, 10, shape) * rng.choice([-1, 1], shape)


def relative_error(found: np.ndarray, true: np.ndarray) -> float:
    return float(np.linalg.norm(found - true) / np.linalg.norm(true))


class Table:
    """Low-rank rewards of unit variance, with noise of 0.1 and some outliers, in no order."""

    def __init__(self, name: str, outlying: float = 0.02) -> None:
        n_contexts, n_actions, self.rank, each = TABLES[name]
        self.shape, rng = (n_contexts, n_actions), np.random.default_rng(0)
        left = rng.standard_normal((n_contexts, self.rank))
        right = rng.standard_normal((n_actions, self.rank)) / np.sqrt(self.rank)
        self.X = np.empty((n_contexts * each, 2), dtype=np.int32)
        self.y = np.empty(len(self.X))
        # A block at a time, so that making the data does not set the peak memory.
        for places, rows in zip(
            np.split(rng.permutation(len(self.X)), 20),
            np.split(np.arange(n_contexts), 20),
            strict=True,
        ):
            cells = rng.choice(len(rows) * n_actions, len(places), replace=False)
            self.X[places] = np.column_stack([rows[cells // n_actions], cells % n_actions])
            errors = 0.1 * rng.standard_normal(len(cells)) + outliers(rng, len(cells), outlying)
            self.y[places] = (left[rows] @ right.T).ravel()[cells] + errors
        self.test = rng.integers(self.shape, size=(20_000, 2))
        self.true = (left[self.test[:, 0]] * right[self.test[:, 1]]).sum(axis=1)

    def fit(self, **options: Any) -> Any:
        return bf.RewardCompleter(self.rank, **QUICK | options).fit(self.X, self.y)


def warm_up() -> None:
    table = Table("300x60")
    table.fit(solver="admm", calibration_size=0.25).predict_gated(table.test)


class RobustPCA:
    """A square matrix of rank 10 with 5% outliers. Only rpca is told the rank."""

    params = (sizes(150, 1000), ("bmdp_fast", "rpca", "pyrpca"))
    param_names = ("side", "package")
    timeout = 300

    def setup(self, side: int, package: str) -> None:
        rng = np.random.default_rng(0)
        self.true = rng.standard_normal((side, 10)) @ rng.standard_normal((10, side)) / np.sqrt(10)
        self.values = self.true + outliers(rng, self.true.shape, 0.05)
        self.module = peer_module(package)
        bf.robust_pca(self.values)

    def solve(self, package: str) -> np.ndarray:
        if package == "bmdp_fast":
            found = bf.robust_pca(self.values)
            return found.left @ found.right.T
        with contextlib.redirect_stdout(io.StringIO()):
            if package == "rpca":
                fit = self.module.RobustPCA(11, tol=1e-7, verbose=False).fit(self.values)
                return fit.low_rank_ + fit.mean_
            return self.module.rpca_pcp_ialm(self.values, len(self.values) ** -0.5)[0]

    def track_time_over_ours(self, side: int, package: str) -> float:
        return best_time(lambda: self.solve(package)) / best_time(lambda: self.solve("bmdp_fast"))

    def track_error(self, side: int, package: str) -> float:
        return relative_error(self.solve(package), self.true)


class NoisyRobustPCA:
    """The noisy programme on a sparse matrix, with every default."""

    params = (sizes("300x60", "2000x500", "8000x1000"),)
    param_names = ("table",)
    timeout = 300

    def setup(self, name: str) -> None:
        self.table = table = Table(name)
        self.values = sp.csr_array((table.y, table.X.T), shape=table.shape)
        warm_up()

    def time_solve(self, name: str) -> None:
        bf.robust_pca(self.values)

    def track_error(self, name: str) -> float:
        found, (rows, columns) = bf.robust_pca(self.values), self.table.test.T
        return relative_error((found.left[rows] * found.right[columns]).sum(1), self.table.true)


class SmallCompletions:
    """Default fits, intervals included, of 600 rewards in 50 x 20 cells of rank 3."""

    params = (sizes(2, 20),)
    param_names = ("n_tables",)

    def setup(self, n_tables: int) -> None:
        self.tables = []
        for rng in np.random.default_rng(0).spawn(n_tables):
            true = rng.standard_normal((50, 3)) @ rng.standard_normal((3, 20)) / np.sqrt(3)
            seen = rng.permutation(true.size).reshape(true.shape) < 600
            self.tables.append((true, seen, true[seen] + 0.1 * rng.standard_normal(600)))
        self.fits()

    def fits(self) -> list[Any]:
        return [
            bf.RewardCompleter(random_state=0).fit(np.argwhere(seen), rewards)
            for _, seen, rewards in self.tables
        ]

    def time_fits(self, n_tables: int) -> None:
        self.fits()

    def track_error(self, n_tables: int) -> float:
        errors = [
            relative_error(fit.predict(np.argwhere(~seen)), true[~seen])
            for fit, (true, seen, _) in zip(self.fits(), self.tables, strict=True)
        ]
        return float(np.mean(errors))


class FirstCompletion:
    """A small default fit in a new process, with the kernels in the cache or still to compile."""

    params = (sizes("cached", "not compiled"),)
    param_names = ("kernels",)
    timeout = 300
    script = (
        "import numpy as np, bmdp_fast as bf; rng = np.random.default_rng(0); "
        "bf.RewardCompleter().fit(rng.integers(30, size=(600, 2)), rng.normal(size=600))"
    )

    def track_seconds(self, kernels: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | ({} if kernels == "cached" else {"NUMBA_CACHE_DIR": folder})
            command = [sys.executable, "-c", self.script]
            run = partial(subprocess.run, command, env=environment, check=True)
            return best_time(run, 3 if kernels == "cached" else 1)


class Completion:
    """The point estimate at a given rank, and the default fit with its intervals."""

    params = (sizes("300x60", "2000x500", full=["100000x1000"]),)
    param_names = ("table",)
    timeout = 900

    def setup(self, name: str) -> None:
        warm_up()
        self.table = Table(name)

    def time_fit(self, name: str) -> None:
        self.table.fit()

    def peakmem_fit(self, name: str) -> None:
        self.table.fit()

    def time_default_fit(self, name: str) -> None:
        bf.RewardCompleter(random_state=0).fit(self.table.X, self.table.y)

    def peakmem_default_fit(self, name: str) -> None:
        bf.RewardCompleter(random_state=0).fit(self.table.X, self.table.y)

    def track_two_threads(self, name: str) -> float:
        return best_time(self.table.fit) / best_time(lambda: self.table.fit(n_jobs=2))


class Intervals:
    """A policy that favours high rewards, with rare cells noisier. The nominal coverage is 0.9."""

    params = (sizes(1, 12),)
    param_names = ("n_tables",)

    def setup(self, n_tables: int) -> None:
        warm_up()
        self.tables = []
        for rng in np.random.default_rng(0).spawn(n_tables):
            true = rng.standard_normal((400, 3)) @ rng.standard_normal((3, 100)) / np.sqrt(3)
            odds = np.exp(true + 0.75 * rng.standard_normal((400, 1)))
            chance = (0.17 * odds / odds.mean()).clip(0.005, 0.95)
            rewards = true + 0.04 / np.sqrt(chance) * rng.standard_normal(true.shape)
            self.tables.append((rewards, chance, rng.random(true.shape) < chance))

    def coverage(self, method: str = "weighted", *, given: bool, rarest: float = 1.0) -> float:
        shares = []
        for rewards, chance, seen in self.tables:
            known, unknown = (chance[seen], chance[~seen]) if given else (None, None)
            fit = bf.RewardCompleter(random_state=0)
            fit.fit(np.argwhere(seen), rewards[seen], propensity=known)
            low, high = fit.predict_interval(
                np.argwhere(~seen), propensity=unknown, method=method
            ).T
            inside = (low <= rewards[~seen]) & (rewards[~seen] <= high)
            shares.append(inside[chance[~seen] <= np.quantile(chance[~seen], rarest)].mean())
        return float(np.mean(shares))

    def track_coverage(self, n_tables: int) -> float:
        return self.coverage(given=True)

    def track_coverage_with_estimated_propensities(self, n_tables: int) -> float:
        return self.coverage(given=False)

    def track_coverage_of_the_rarest_tenth(self, n_tables: int) -> float:
        return self.coverage(given=False, rarest=0.1)

    def track_split_conformal_coverage(self, n_tables: int) -> float:
        return self.coverage("split", given=True)

    def time_audit_with_features(self, n_tables: int) -> None:
        rewards, chance, seen = self.tables[0]
        completer = bf.RewardCompleter(context_features=np.log(chance[:, :4]))
        bf.audit_rewards(np.argwhere(seen), rewards[seen], completer=completer, random_state=0)
