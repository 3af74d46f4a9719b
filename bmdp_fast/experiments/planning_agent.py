"""A certainty-equivalent agent in a Block MDP, learning rewards by averages or by PAMC.

The agent knows the latent states and learns their transitions. In each round it plans on its
estimated rewards plus an optimism bonus, and follows that plan. It is judged by the true gain of
the plan it would make without the bonus.
"""

from typing import Any, NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.arguments import check_choice
from bmdp_fast.completion.propensities import observation_chance
from bmdp_fast.evaluation.checked_plans import plan
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.generators import dirichlet_mdp
from bmdp_fast.models.occupancy import occupancy
from bmdp_fast.shaping.pamc import PAMC

TASKS = ("rank 3", "full rank", "spikes", "low overlap", "drift")
N_STATES = 5
REVEAL = 0.1
NOISE = 0.5
DISCOUNT = 0.95
TARGET = 0.9
FORCED = 0.75  # Under low overlap, the share of steps that take one fixed action.


class TaskSize(NamedTuple):
    """How large a task is. Under drift, the rewards are redrawn after `drift_at` steps."""

    n_contexts: int = 200
    n_actions: int = 20
    max_steps: int = 100_000
    drift_at: int = 20_000


class AveragingLearner:
    """Each cell's mean reward, shrunk to the true overall mean of zero by `prior` observations."""

    def __init__(self, shape: tuple[int, int], prior: float, half_life: float = np.inf) -> None:
        self.sums, self.counts = np.zeros(shape), np.zeros(shape)
        self.prior, self.half_life = prior, half_life

    def learn(self, contexts: Ints, actions: Ints, rewards: Floats) -> tuple[Floats, Floats]:
        """Take in a round, and return the estimates and their uncertainty."""
        shown = ~np.isnan(rewards)
        for table, added in ((self.sums, rewards[shown]), (self.counts, 1)):
            table *= 0.5 ** (len(rewards) / self.half_life)
            np.add.at(table, (contexts[shown], actions[shown]), added)
        totals = self.counts + self.prior
        return self.sums / totals, NOISE / np.sqrt(totals)


class PAMCLearner:
    """PAMC, refitted every round. `propensity_noise` is the deviation of errors in log shares."""

    def __init__(
        self,
        shape: tuple[int, int],
        rng: np.random.Generator,
        propensity_noise: float = 0.0,
        **options: Any,
    ) -> None:
        self.pamc = PAMC(*shape, refit_every=None, random_state=rng, **options)
        self.errors = np.exp(propensity_noise * rng.standard_normal(shape))
        self.visits, self.noisy = np.full(shape, 0.1), propensity_noise > 0

    def learn(self, contexts: Ints, actions: Ints, rewards: Floats) -> tuple[Floats, Floats]:
        """Take in a round, and return the estimates and their uncertainty."""
        self.pamc.observe(contexts, actions, rewards)
        chances = None
        if self.noisy:
            np.add.at(self.visits, (contexts, actions), 1)
            shares = self.visits * self.errors
            chances = observation_chance(shares / shares.sum(), 1 + int(REVEAL * self.pamc.n_steps))
        self.pamc.refit(propensity=chances)
        rewards, std, _ = self.pamc.predict_gated(*np.indices(self.visits.shape))
        return rewards, np.nan_to_num(std, posinf=1.0)


def draw_rewards(task: str, shape: tuple[int, int], rng: np.random.Generator) -> Floats:
    """Return mean rewards of unit variance, to which spikes add 4 in one cell of fifty."""
    if task == "full rank":
        return rng.standard_normal(shape)
    rewards = rng.standard_normal((shape[0], 3)) @ rng.standard_normal((3, shape[1])) / np.sqrt(3)
    return rewards + 4 * (rng.random(shape) < 0.02) if task == "spikes" else rewards


def _gain(model: BlockMDP, policy: Ints, rewards: Floats) -> float:
    return float((occupancy(model, policy, episode_length=30) * rewards).sum())


def _greedy(model: BlockMDP, rewards: Floats) -> Ints:
    return plan(model, rewards, discount=DISCOUNT).policy


def step_limit(task: str, size: TaskSize) -> int:
    """Return when an agent is stopped. Under low overlap, only its own choices count."""
    return round(size.max_steps / (1 - FORCED * (task == "low overlap")))


def steps_to_target(
    task: str,
    agent: str,
    seed: int,
    size: TaskSize,
    *,
    optimism: float,
    warm_up: int = 0,
    **options: Any,
) -> float:
    """Return the steps until the agent's greedy plan has 90% of the optimal gain.

    `agent` is "tabular" or "pamc". It acts at random for `warm_up` steps, and then adds `optimism`
    times its uncertainty to each reward. Under drift the count starts at the change. An agent that
    never gets there is given `step_limit`.
    """
    shape = size.n_contexts, size.n_actions
    world, chance, own = np.random.default_rng([seed, TASKS.index(task)]).spawn(3)
    model = dirichlet_mdp(size.n_contexts, N_STATES, size.n_actions, random_state=world)
    tabular = check_choice("agent", agent, ("tabular", "pamc")) == "tabular"
    learner = AveragingLearner(shape, **options) if tabular else PAMCLearner(shape, own, **options)
    moves = np.full(model.transitions.shape, 1 / N_STATES)
    behaviour = np.full(shape, 1 / size.n_actions)
    forced = FORCED * (task == "low overlap")
    slowness = round(1 / (1 - forced))
    for judged in (False, True) if task == "drift" else (True,):
        budget = step_limit(task, size) if judged else size.drift_at
        rewards = draw_rewards(task, shape, world)
        goal = TARGET * _gain(model, _greedy(model, rewards), rewards)
        steps, last_gain = 0, 0.0
        while steps < budget:
            length = min(max(250, min(steps // 10, 1000 * slowness)), budget - steps)
            policy = (1 - forced) * behaviour + forced * (np.arange(size.n_actions) == 0)
            log = model.simulate(1, length + 1, policy=policy, random_state=chance)
            contexts, actions, arrivals = log.transitions()
            paid = rewards[contexts, actions] + NOISE * chance.standard_normal(length)
            paid[chance.random(length) >= REVEAL] = np.nan
            estimates, deviations = learner.learn(contexts, actions, paid)
            np.add.at(moves, (actions, model.decoding[contexts], model.decoding[arrivals]), 1)
            believed = BlockMDP(moves / moves.sum(axis=2, keepdims=True), model.decoding)
            steps += length
            if judged:
                gain = _gain(model, _greedy(believed, estimates), rewards)
                if gain >= goal:
                    return steps - length * (gain - goal) / (gain - last_gain)
                last_gain = gain
            # A little jitter breaks the ties among untried actions.
            optimistic = estimates + optimism * deviations + 1e-6 * chance.random(shape)
            warm_up -= length
            if warm_up <= 0:
                behaviour = np.eye(size.n_actions)[_greedy(believed, optimistic)]
    return float(budget)
