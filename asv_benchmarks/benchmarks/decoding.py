"""The decoder: its kernels, whole fits, and how they scale."""

import time
import tracemalloc
import warnings
from functools import partial
from typing import ClassVar

import numpy as np

import bmdp_fast as bf
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.decoding.graphs import local_search
from bmdp_fast.decoding.graphs.graph import Ascent, Graph, best_states
from bmdp_fast.decoding.search import propagation, starts
from bmdp_fast.decoding.search.hierarchy import agglomerate
from bmdp_fast.decoding.search.starts import joint_matrix
from bmdp_fast.linalg.svd import truncated_svd

from . import episodes
from .baselines import scipy_decode
from .decoding_logs import blocks, mostly_unique, near_threshold
from .sizing import LEVEL, best_time, sizes

SEEDS = range(1 if LEVEL == "smoke" else 5)


def fit(
    log: bf.Episodes, n_states: int | str = 8, seed: int = 0, **options: object
) -> LatentStateDecoder:
    return LatentStateDecoder(n_states, random_state=seed, **options).fit(log)


def warm_up() -> None:
    """Compile or load every kernel of the decoder."""
    log = bf.generators.symmetric_mdp(200, random_state=0).simulate(10, 100, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        fit(log, "auto", method="spectral")
        fit(blocks(3000)[0])


def mean_time(log: bf.Episodes, n_states: int | str = 8, **options: object) -> float:
    """Average over seeds, since the time depends on how many proposals are needed."""
    return np.mean([best_time(lambda s=s: fit(log, n_states, s, **options), 1) for s in SEEDS])


class Kernels(episodes.Workload):
    params = (sizes(1000, 20_000),)

    def setup(self, n_contexts: int) -> None:
        super().setup(n_contexts)
        warm_up()
        self.counts = bf.TransitionCounts.from_episodes(self.log)
        self.graph = Graph(self.counts)
        self.labels = self.graph.labels(self.model.decoding)
        self.flows = self.graph.flows(self.labels, 8)
        self.matrix = joint_matrix(self.graph)
        self.rows = np.random.default_rng(0).random((n_contexts, 64)) + np.eye(8, 64)[self.labels]
        self.many_flows = np.random.default_rng(0).poisson(20.0, (4, 64, 64)).astype(float)

    def time_svd_arpack(self, n_contexts: int) -> None:
        truncated_svd(self.matrix, 8, solver="arpack", tol=1e-2, random_state=0)

    def time_svd_propack(self, n_contexts: int) -> None:
        truncated_svd(self.matrix, 8, solver="propack", tol=1e-2, random_state=0)

    def peakmem_svd(self, n_contexts: int) -> None:
        truncated_svd(self.matrix, 8, tol=1e-2, random_state=0)

    def track_svd_error(self, n_contexts: int) -> float:
        """Of the singular values at the start's loose tolerance, beside a tight one."""
        loose, tight = (truncated_svd(self.matrix, 8, tol=t, random_state=0) for t in (1e-2, 1e-8))
        return np.abs(loose.values / tight.values - 1).max()

    def time_k_medians(self, n_contexts: int) -> None:
        bf.spectral.k_medians(self.rows, 8, random_state=0)

    def time_reassignment(self, n_contexts: int) -> None:
        bf.spectral.improve(self.graph, self.labels, 8, 1, 1)

    def time_exact_moves(self, n_contexts: int) -> None:
        Ascent(self.graph, self.labels, 8, 1).exact_sweeper()(self.graph.free)

    def time_merge_64_states(self, n_contexts: int) -> None:
        agglomerate(self.many_flows, 0, 32)

    def time_propagation(self, n_contexts: int) -> None:
        start = propagation.sure_of(self.graph, self.labels, 8, self.flows)
        propagation.propagate(self.graph, start, max_sweeps=4)

    def time_probe(self, n_contexts: int) -> None:
        starts.probe(self.graph, 1, np.random.default_rng(0))


class WholeFit(episodes.Workload):
    def setup(self, n_contexts: int) -> None:
        super().setup(n_contexts)
        warm_up()

    def time_default(self, n_contexts: int) -> None:
        fit(self.log)

    def peakmem_default(self, n_contexts: int) -> None:
        fit(self.log)

    def time_spectral(self, n_contexts: int) -> None:
        fit(self.log, method="spectral")

    def time_fit_update_and_check(self, n_contexts: int) -> None:
        fit(self.log).partial_fit(self.log[:100]).check()

    def track_error(self, n_contexts: int) -> float:
        return bf.misclassification_rate(self.model.decoding, fit(self.log).labels_)

    def track_error_of_spectral(self, n_contexts: int) -> float:
        labels = fit(self.log, method="spectral").labels_
        return bf.misclassification_rate(self.model.decoding, labels)

    def track_speed_over_scipy(self, n_contexts: int) -> float:
        return best_time(lambda: scipy_decode(self.log, 8), 2) / mean_time(self.log)

    def track_time_over_floor(self, n_contexts: int) -> float:
        """The floor is our own sort of the transitions, both ways, and seven quick sweeps."""
        sort = best_time(lambda: Graph(bf.TransitionCounts.from_episodes(self.log)))
        graph = Graph(bf.TransitionCounts.from_episodes(self.log))
        labels, scores = graph.labels(self.model.decoding), np.empty((n_contexts, 8), np.float32)
        table = local_search.score_table(graph.flows(labels, 8))
        sweep = best_time(lambda: best_states(graph, [graph.free], labels, table, scores, 1))
        return mean_time(self.log) / (sort + 7 * sweep)

    def track_cost_of_choosing_the_states(self, n_contexts: int) -> float:
        return mean_time(self.log, "auto") / mean_time(self.log)

    def track_two_thread_speedup(self, n_contexts: int) -> float:
        return mean_time(self.log) / mean_time(self.log, n_jobs=2)


class ManyStarts:
    """Thirty states decoded as twelve: as on a real log, no start explains the data."""

    params = (sizes(100, 2000),)
    param_names = ("n_contexts",)

    def setup(self, n_contexts: int) -> None:
        warm_up()
        model = bf.generators.dirichlet_mdp(
            n_contexts, 30, 4, concentration=0.1, zipf=0.5, random_state=0
        )
        self.log = model.simulate(4 * n_contexts, 21, random_state=0)

    def time_fit(self, n_contexts: int) -> None:
        fit(self.log, 12)


class HardScaling:
    """The default fit of a hard log, beside one of a tenth of the contexts and transitions."""

    LOGS: ClassVar = {
        "Zipf": lambda scale: blocks(100 * scale, zipf=0.8)[0],
        "near the threshold": lambda scale: near_threshold(30 * scale),
        "mostly unique": lambda scale: mostly_unique(100 * scale),
    }
    params = (list(LOGS), sizes(10, 1000))
    param_names = ("log", "scale")
    timeout = 900

    def setup(self, log: str, scale: int) -> None:
        warm_up()
        self.large, self.tenth = self.LOGS[log](scale), self.LOGS[log](scale // 10)

    def track_time_for_ten_times_the_data(self, log: str, scale: int) -> float:
        with warnings.catch_warnings(action="ignore"):
            return mean_time(self.large, "auto") / mean_time(self.tenth, "auto")


class PapersInstance:
    """Simulating and fitting 30 episodes of 100 steps among 100 contexts."""

    params = (["auto", "spectral"],)
    param_names = ("method",)

    def setup(self, method: str) -> None:
        warm_up()
        self.model = bf.generators.symmetric_mdp(random_state=0)

    def time_twenty_runs(self, method: str) -> None:
        for seed in range(20):
            fit(self.model.simulate(30, 100, random_state=seed), 2, seed, method=method)

    def time_twenty_runs_as_a_sweep(self, method: str) -> None:
        def trial(random_state: int) -> float:
            log = self.model.simulate(30, 100, random_state=random_state)
            return fit(log, 2, random_state, method=method).expected_error_

        bf.sweep(trial, {}, repeats=20, random_state=0)


def small_trial(n_contexts: int, per_context: int, random_state: int) -> dict[str, float]:
    model = bf.generators.dirichlet_mdp(
        n_contexts, 4, 3, concentration=0.5, random_state=random_state
    )
    log = model.simulate(n_contexts * per_context // 20, 21, random_state=random_state)
    with warnings.catch_warnings(action="ignore"):
        labels = fit(log, 4, random_state).labels_
    return {"error": bf.misclassification_rate(model.decoding, labels)}


class ManyTrials:
    """A sweep that simulates and decodes 100 or 300 contexts, at 4 or 40 transitions each."""

    params = (sizes(8, 2000), sizes(1, 2))
    param_names = ("n_trials", "n_jobs")
    timeout = 300

    def setup(self, n_trials: int, n_jobs: int) -> None:
        self.run(8, n_jobs)

    def run(self, n_trials: int, n_jobs: int) -> float:
        grid = {"n_contexts": [100, 300], "per_context": [4, 40]}
        table = bf.sweep(small_trial, grid, repeats=n_trials // 4, n_jobs=n_jobs, random_state=0)
        return float(table.error.mean())

    def track_trials_per_second(self, n_trials: int, n_jobs: int) -> float:
        return n_trials / best_time(partial(self.run, n_trials, n_jobs), 1)

    def track_error(self, n_trials: int, n_jobs: int) -> float:
        return self.run(n_trials // 2, n_jobs)


class LongTail:
    """The default fit of six states, where most of the ids that occur do so once or twice."""

    params = (sizes(100, 2000),)
    param_names = ("n_episodes",)

    def setup(self, n_episodes: int) -> None:
        warm_up()
        model = bf.generators.dirichlet_mdp(
            100 * n_episodes, 6, 1, concentration=0.3, zipf=0.9, random_state=0
        )
        frame = model.simulate(n_episodes, 21, random_state=0).to_frame()
        self.log, self.contexts = bf.Episodes.from_frame(frame), frame.context.to_numpy()
        self.states = model.decoding[self.contexts]

    def decode(self) -> LatentStateDecoder:
        with warnings.catch_warnings(action="ignore"):
            return fit(self.log, "auto")

    def time_fit(self, n_episodes: int) -> None:
        self.decode()

    def track_error(self, n_episodes: int) -> float:
        """The share of the visits that are mislabelled."""
        return bf.misclassification_rate(self.states, self.decode().predict(self.contexts))


class Scaling(episodes.Workload):
    """The fit beside one of a tenth of the contexts and transitions."""

    params = (sizes(3000, 1_000_000, full=[5_000_000]),)

    def setup(self, n_contexts: int) -> None:
        warm_up()
        super().setup(n_contexts // 10)
        self.tenth = self.log
        super().setup(n_contexts)

    def peakmem_fit(self, n_contexts: int) -> None:
        fit(self.log)

    def track_time_for_ten_times_the_data(self, n_contexts: int) -> float:
        return mean_time(self.log) / mean_time(self.tenth)

    def track_two_thread_speedup(self, n_contexts: int) -> float:
        return mean_time(self.log) / mean_time(self.log, n_jobs=2)

    def track_memory_for_ten_times_the_data(self, n_contexts: int) -> float:
        peaks = []
        for log in (self.log, self.tenth):
            tracemalloc.start()
            fit(log)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        return peaks[0] / peaks[1]

    def track_longest_wait_for_ctrl_c(self, n_contexts: int) -> float:
        """Seconds between chances for a signal handler to run."""
        import signal

        moments = [time.perf_counter()]
        signal.signal(signal.SIGALRM, lambda *_: moments.append(time.perf_counter()))
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        fit(self.log)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return np.diff([*moments, time.perf_counter()]).max()


if __name__ == "__main__":
    # Scaling's two ratios at 40 million transitions, with the three fits of each seed side by side.
    (scaling := Scaling()).setup(1_000_000)
    jobs = (scaling.tenth, 1), (scaling.log, 1), (scaling.log, 2)
    times = [
        [best_time(partial(fit, log, 8, seed, n_jobs=n_jobs), 2) for log, n_jobs in jobs]
        for seed in SEEDS
    ]
    tenth, one, two = np.mean(times, axis=0)
    print(f"{one:.2f} s, {one / tenth:.1f} times the tenth. Two threads: {one / two:.2f} times.")
