"""Planning, the multigrid solve, and the regret of learned policies."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import bmdp_fast as bf

from .sizing import best_time, cpu_time, sizes

HORIZON = 20


class BlockPlanning:
    """Ten states and ten actions: 100 steps, or a discount of 0.99."""

    params = (sizes(1000, 1_000_000),)
    param_names = ("n_contexts",)

    def setup(self, n_contexts: int) -> None:
        self.model = bf.generators.dirichlet_mdp(n_contexts, 10, 10, zipf=0.5, random_state=0)
        self.rewards = np.random.default_rng(0).random((n_contexts, 10))
        bf.plan(self.model, self.rewards, horizon=1)
        bf.evaluate_policy(self.model, None, self.rewards, horizon=1)

    def time_finite_horizon(self, n_contexts: int) -> None:
        bf.plan(self.model, self.rewards, horizon=100)

    def peakmem_finite_horizon(self, n_contexts: int) -> None:
        bf.plan(self.model, self.rewards, horizon=100)

    def time_discounted(self, n_contexts: int) -> None:
        bf.plan(self.model, self.rewards, discount=0.99)

    def time_plan_many(self, n_contexts: int) -> None:
        bf.plan_many(self.model, [self.rewards] * 4, discount=0.99)

    def time_evaluate_stochastic(self, n_contexts: int) -> None:
        bf.evaluate_policy(self.model, None, self.rewards, horizon=100)


def sparse_table(kind: str, side: int) -> list[sp.csr_array]:
    """Return four actions on side**2 contexts: to five random ones, or along a slippery grid."""
    rng, n = np.random.default_rng(0), side**2
    if kind == "random":
        indptr = np.arange(0, 5 * n + 1, 5)
        chances, targets = rng.dirichlet(np.ones(5), (4, n)), rng.integers(n, size=(4, 5 * n))
        rows = zip(chances.reshape(4, -1), targets, strict=True)
        return [sp.csr_array((*row, indptr), shape=(n, n)) for row in rows]
    same = sp.eye_array(side, format="csr")
    shifts = [same[np.clip(np.arange(side) + move, 0, side - 1)] for move in (-1, 1)]
    moves = [sp.kron(*pair) for shift in shifts for pair in ((shift, same), (same, shift))]
    return [sp.csr_array(0.8 * move + 0.05 * sum(moves)) for move in moves]


class SparsePlanning:
    """A discounted plan on a table of side**2 contexts, with uniform random rewards."""

    params = (sizes(("random", 100), ("random", 300), ("grid", 200)), sizes(0.99, 0.999))
    param_names = ("table", "discount")
    timeout = 600

    def setup(self, table: tuple[str, int], discount: float) -> None:
        self.matrices = sparse_table(*table)
        self.model = bf.TabularMDP(self.matrices)
        self.rewards = np.random.default_rng(1).random((self.model.n_contexts, 4))
        self.values = bf.plan(self.model, self.rewards, discount=discount).values

    def time_plan(self, table: tuple[str, int], discount: float) -> None:
        bf.plan(self.model, self.rewards, discount=discount)

    def track_error(self, table: tuple[str, int], discount: float) -> float:
        """The most by which one more backup moves a value, with rounding left out."""
        later = np.column_stack([matrix @ self.values for matrix in self.matrices])
        residual = np.abs((self.rewards + discount * later).max(axis=1) - self.values).max()
        return max(float(residual), 1e-8)

    def track_speed_over_quantecon(self, table: tuple[str, int], discount: float) -> float:
        """Its modified policy iteration, which is its fastest method here, stops at 1e-6."""
        if find_spec("quantecon") is None:
            return np.nan
        from quantecon.markov import DiscreteDP

        contexts, actions = np.divmod(np.arange(self.rewards.size), 4)
        rows = sp.csr_matrix(sp.vstack(self.matrices))[actions * len(self.rewards) + contexts]
        peer = DiscreteDP(self.rewards.ravel(), rows, discount, contexts, actions)
        solve = partial(peer.solve, "mpi", epsilon=1e-6, max_iter=10**5)
        np.testing.assert_allclose(solve().v, self.values, atol=1e-5)
        return cpu_time(solve) / cpu_time(lambda: self.time_plan(table, discount))


class GridWalk:
    """The value of a random walk on a square grid, at a discount of 0.9999."""

    params = (sizes(60, 500),)
    param_names = ("side",)

    def setup(self, side: int) -> None:
        walls = np.zeros(side)
        walls[[0, -1]] = 1
        line = sp.diags_array([np.ones(side - 1), walls, np.ones(side - 1)], offsets=[-1, 0, 1])
        self.chain = sp.csr_array(sp.kronsum(line, line) / 4)
        self.model = bf.TabularMDP(self.chain)
        self.rewards = np.random.default_rng(0).random(side**2)
        self.evaluate()

    def evaluate(self) -> float:
        return bf.evaluate_policy(self.model, None, self.rewards, discount=0.9999)

    def time_evaluate(self, side: int) -> None:
        self.evaluate()

    def peakmem_evaluate(self, side: int) -> None:
        self.evaluate()

    def time_stationary_distribution(self, side: int) -> None:
        bf.theory.stationary_distribution(self.model)

    def track_speed_over_spsolve(self, side: int) -> float:
        system = sp.csc_array(sp.eye_array(side**2) - 0.9999 * self.chain)
        np.testing.assert_allclose(self.evaluate(), spsolve(system, self.rewards).mean(), rtol=1e-8)
        return best_time(lambda: spsolve(system, self.rewards)) / best_time(self.evaluate)

    def track_speed_over_spsolve_with_symmetric_ordering(self, side: int) -> float:
        """SuperLU's best setting here, which is not its default."""
        system = sp.csc_array(sp.eye_array(side**2) - 0.9999 * self.chain)
        direct = best_time(lambda: spsolve(system, self.rewards, permc_spec="MMD_AT_PLUS_A"))
        return direct / best_time(self.evaluate)


def regret(model: Any, policy: Any, rewards: Any) -> float:
    """Return what a policy loses per step against the best one."""
    best = bf.plan(model, rewards, horizon=HORIZON).value
    return (best - bf.evaluate_policy(model, policy, rewards, horizon=HORIZON)) / HORIZON


class RegretAgainstData:
    """Known rewards that favour one of five states; 2,000 contexts and ten actions."""

    params = (sizes(10, 30, 100, 1000), ("block", "tabular"))
    param_names = ("transitions_per_context", "model")
    timeout = 600

    def track_regret(self, transitions: int, kind: str) -> float:
        regrets = []
        for seed in sizes(0, 1, 2, 3, 4):
            truth = bf.generators.dirichlet_mdp(2000, 5, 10, concentration=0.5, random_state=seed)
            noise = np.random.default_rng(seed).random((2000, 10))
            rewards = 0.9 * (truth.decoding == 0)[:, None] + 0.1 * noise
            log = truth.simulate(2000 * transitions // HORIZON, HORIZON + 1, random_state=seed)
            if kind == "block":
                model = bf.LatentStateDecoder(5, random_state=seed).fit(log).model_
            else:
                model = bf.TabularMDP.from_counts(log)
            found = bf.plan(model, rewards, horizon=HORIZON, counts=log, min_count=1)
            regrets.append(regret(truth, found.policy, rewards))
        return float(np.mean(regrets))


def sparse_rewards(n_contexts: int, transitions: int, seed: int) -> tuple[Any, Any, Any]:
    """Return a model, its rewards, and a log that reveals one in ten with noise of 0.5.

    A reward is its state's for that action, plus a term of rank two that ignores the states.
    """
    rng = np.random.default_rng(seed)
    truth = bf.generators.dirichlet_mdp(n_contexts, 5, 10, concentration=0.5, random_state=seed)
    rewards = (rng.random((5, 1)) + rng.random((5, 10)))[truth.decoding]
    rewards += 0.15 * rng.normal(size=(n_contexts, 2)) @ rng.normal(size=(2, 10))
    log = truth.simulate(n_contexts * transitions // HORIZON, HORIZON + 1, random_state=rng)
    seen = rewards[log.transitions()[:2]] + 0.5 * rng.normal(size=log.n_transitions)
    return truth, rewards, log.with_rewards(np.where(rng.random(len(seen)) < 0.1, seen, np.nan))


def cell_means(log: Any) -> Any:
    """Average each cell's rewards, with its action's mean as one more observation."""
    shown = ~np.isnan(log.rewards)
    contexts, actions, _ = (codes[shown] for codes in log.transitions())
    totals, counts = np.zeros((2, log.n_contexts, log.n_actions))
    np.add.at(totals, (contexts, actions), log.rewards[shown])
    np.add.at(counts, (contexts, actions), 1)
    return (totals + totals.sum(axis=0) / counts.sum(axis=0)) / (counts + 1)


class LogToPolicy:
    """One reward in ten is revealed; 2,000 contexts, five states and ten actions."""

    params = (sizes(20, 100, 1000), ("learn_policy", "blocks and cell means", "tabular"))
    param_names = ("transitions_per_context", "method")
    timeout = 600

    def track_regret(self, transitions: int, method: str) -> float:
        regrets = []
        for seed in sizes(0, 1, 2):
            truth, rewards, log = sparse_rewards(2000, transitions, seed)
            if method == "learn_policy":
                found = bf.learn_policy(log, n_states=5, horizon=HORIZON, random_state=seed).plan
            else:
                if method == "tabular":
                    model = bf.TabularMDP.from_counts(log)
                else:
                    model = bf.LatentStateDecoder(5, random_state=seed).fit(log).model_
                found = bf.plan(model, cell_means(log), horizon=HORIZON, counts=log, min_count=1)
            regrets.append(regret(truth, found.policy, rewards))
        return float(np.mean(regrets))


class LearnPolicy:
    """The whole path, with its held-out check, at 50 transitions per context."""

    params = (sizes(200, 20_000, full=[200_000]),)
    param_names = ("n_contexts",)
    timeout = 600

    def setup(self, n_contexts: int) -> None:
        self.log = sparse_rewards(n_contexts, 50, 0)[2]
        bf.learn_policy(sparse_rewards(200, 50, 0)[2], n_states=5, random_state=0)

    def time_learn_policy(self, n_contexts: int) -> None:
        bf.learn_policy(self.log, n_states=5, random_state=0)

    def peakmem_learn_policy(self, n_contexts: int) -> None:
        bf.learn_policy(self.log, n_states=5, random_state=0)

    def track_two_thread_speedup(self, n_contexts: int) -> float:
        learn = partial(bf.learn_policy, self.log, n_states=5, random_state=0)
        return best_time(learn, 2) / best_time(partial(learn, n_jobs=2), 2)
