"""The decoder beside other packages, all told the true number of states."""

import warnings
from importlib.util import find_spec

import numpy as np
from asv_runner.benchmarks.mark import SkipNotImplemented

import bmdp_fast as bf

from .baselines import DECODERS, own_decode
from .decoding import SEEDS, warm_up
from .sizing import LEVEL, best_time, sizes

# Actions, the emissions' Zipf exponent, and transitions a context. Two peers take no actions.
LOGS = {"chain": (1, 0.8, 40), "four actions": (4, 0.0, 40), "four actions, scant": (4, 0.0, 8)}


class Peers:
    """2,000 contexts in eight states."""

    params = (sizes(*LOGS), list(DECODERS)[: 2 if LEVEL == "smoke" else None])
    param_names = ("log", "package")

    def setup(self, log: str, package: str) -> None:
        n_actions, zipf, rate = LOGS[log]
        if not find_spec(package) or (
            n_actions > 1 and package in ("hmmlearn", "brown_clustering")
        ):
            raise SkipNotImplemented
        self.cases = []
        for seed in SEEDS:
            model = bf.generators.dirichlet_mdp(
                2000, 8, n_actions, concentration=0.5, zipf=zipf, random_state=seed
            )
            self.cases.append((model, model.simulate(100 * rate, 21, random_state=seed)))
        self.decode = DECODERS[package]
        warm_up()
        with warnings.catch_warnings(action="ignore"):
            self.decode(self.cases[0][1][:20], 8)

    def track_error(self, log: str, package: str) -> float:
        return np.mean(
            [bf.misclassification_rate(m.decoding, self.decode(e, 8)) for m, e in self.cases]
        )

    def track_time_over_ours(self, log: str, package: str) -> float:
        theirs = best_time(lambda: [self.decode(episodes, 8) for _, episodes in self.cases], 1)
        return theirs / best_time(
            lambda: [own_decode(episodes, 8) for _, episodes in self.cases], 1
        )
