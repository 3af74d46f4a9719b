"""The decoder beside other packages."""

import warnings
from importlib.util import find_spec

import numpy as np
from asv_runner.benchmarks.mark import SkipNotImplemented

import bmdp_fast as bf

from .baselines import DECODERS, own_decode
from .decoding import SEEDS, warm_up
from .decoding_logs import real_like
from .sizing import LEVEL, best_time, sizes

# Actions, the emissions' Zipf exponent, and transitions per context.
LOGS = {"chain": (1, 0.8, 40), "four actions": (4, 0.0, 40), "four actions, scant": (4, 0.0, 8)}
NO_ACTIONS = "hmmlearn", "brown_clustering", "graph_tool"


def skip_unless_able(package: str, n_actions: int) -> None:
    if not find_spec(package) or (n_actions > 1 and package in NO_ACTIONS):
        raise SkipNotImplemented


class Peers:
    """2,000 contexts in eight states. All are told the number of states."""

    params = (sizes(*LOGS), list(DECODERS)[: 2 if LEVEL == "smoke" else None])
    param_names = ("log", "package")

    def setup(self, log: str, package: str) -> None:
        n_actions, zipf, rate = LOGS[log]
        skip_unless_able(package, n_actions)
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


class DefaultPath:
    """What ``bmdp-fast decode`` does with no options, on 700 contexts like a real log's."""

    params = (sizes(1, 25),)
    param_names = ("n_actions",)

    def setup(self, n_actions: int) -> None:
        warm_up()
        log, self.kernels = real_like(100 if LEVEL == "smoke" else 700, n_actions)
        self.train, self.test = log[len(log) // 5 :], log[: len(log) // 5]
        self.decoder = self.fit_and_check()

    def fit_and_check(self) -> bf.LatentStateDecoder:
        with warnings.catch_warnings(action="ignore"):
            decoder = bf.LatentStateDecoder(random_state=0).fit(self.train)
        decoder.check(self.train)
        return decoder

    def loss(self, decoder: bf.LatentStateDecoder) -> float:
        """Held-out nats per transition lost beside the true kernels."""
        x, a, y = self.test.transitions()
        return np.log(self.kernels[a, x, y]).mean() - decoder.score(self.test)

    def time_fit_and_check(self, n_actions: int) -> None:
        self.fit_and_check()

    def track_loss(self, n_actions: int) -> float:
        return self.loss(self.decoder)


class DefaultPathPeers:
    """The same beside the peers, which are told our number of states and check nothing."""

    params = (sizes(1, 25), list(DECODERS)[1 : 2 if LEVEL == "smoke" else None])
    param_names = ("n_actions", "package")
    timeout = 900

    def setup(self, n_actions: int, package: str) -> None:
        skip_unless_able(package, n_actions)
        self.ours = DefaultPath()
        self.ours.setup(n_actions)
        with warnings.catch_warnings(action="ignore"):
            DECODERS[package](self.ours.train[:20], 2)

    def decode(self, package: str) -> np.ndarray:
        return DECODERS[package](self.ours.train, self.ours.decoder.n_states_)

    def track_time_over_ours(self, n_actions: int, package: str) -> float:
        return best_time(lambda: self.decode(package), 1) / best_time(self.ours.fit_and_check)

    def track_nats_behind_ours(self, n_actions: int, package: str) -> float:
        """Both labellings are scored as plain block models, with no lingering."""
        x, a, y = self.ours.test.transitions()
        scores = []
        for labels in (self.ours.decoder.labels_, self.decode(package)):
            states = np.unique(np.maximum(labels, 0), return_inverse=True)[1]
            model = bf.spectral.estimate_model(self.ours.train, states)
            f = model.decoding
            scores.append(np.log(model.transitions[a, f[x], f[y]] * model.emissions[y]).mean())
        return scores[0] - scores[1]
