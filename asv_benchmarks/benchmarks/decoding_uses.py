"""What the decoder's features, restarts and scores cost, each as a ratio in one run."""

import warnings
from functools import partial

import numpy as np

import bmdp_fast as bf
from bmdp_fast.decoding.core import fit_states

from .decoding import fit, warm_up
from .decoding_logs import blocks, real_like
from .sizing import cpu_time, sizes


class Features:
    """Twenty features, eight of which hint at the eight states."""

    params = (sizes(3000, 1_000_000),)
    param_names = ("n_contexts",)
    timeout = 1200

    def setup(self, n_contexts: int) -> None:
        warm_up()
        self.log, states = blocks(n_contexts)
        self.features = np.random.default_rng(0).standard_normal((n_contexts, 20))
        self.features[np.arange(n_contexts), states] += 1.5

    def track_time_over_ids_alone(self, n_contexts: int) -> float:
        both = cpu_time(partial(fit, self.log, context_features=self.features), 1)
        return both / cpu_time(partial(fit, self.log), 1)


class Restarts:
    """The public fit, beside one that makes no restarts."""

    params = (("clean", "like a real one"),)
    param_names = ("log",)

    def setup(self, kind: str) -> None:
        warm_up()
        self.log = blocks(3000)[0] if kind == "clean" else real_like(700, 4)[0]

    def track_time_over_one_search(self, kind: str) -> float:
        decoder = bf.LatentStateDecoder(random_state=0)
        with warnings.catch_warnings(action="ignore"):
            honest = cpu_time(partial(decoder.fit, self.log), 3)
        return honest / cpu_time(partial(fit_states, decoder, self.log), 3)


class Scores:
    """Episodes of 21 steps among 500 contexts, beside a table of bigrams that is already made."""

    params = (sizes(1000, 100_000),)
    param_names = ("n_episodes",)

    def setup(self, n_episodes: int) -> None:
        model = bf.generators.dirichlet_mdp(500, 8, 1, concentration=0.5, random_state=0)
        self.log = model.simulate(n_episodes, 21, random_state=0)
        self.decoder = fit(self.log)
        self.decoder.score_samples(self.log[:1])
        counts = self.decoder.counts_.matrices[0].toarray() + 0.5
        self.table = np.log(counts / counts.sum(axis=1, keepdims=True))

    def bigram(self) -> np.ndarray:
        sources, _, targets = self.log.transitions()
        firsts = self.log.offsets[:-1] - np.arange(len(self.log))
        return np.add.reduceat(self.table[sources, targets], firsts) / (self.log.lengths - 1)

    def track_time_over_a_numpy_bigram(self, n_episodes: int) -> float:
        own = cpu_time(partial(self.decoder.score_samples, self.log), 3)
        return own / cpu_time(self.bigram, 3)
