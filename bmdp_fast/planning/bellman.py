"""Backward induction and policy iteration, on any `Dynamics`.

`costs` [group, a] is subtracted from the rewards when choosing; infinity bars an action. With a
horizon it may be a function of the values that follow.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.planning import back_up_best, back_up_chances, back_up_choices, sweep_chain
from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.arguments import warn_not_converged
from bmdp_fast._support.frozen import read_only
from bmdp_fast.linalg.multigrid import DENSE_SIDE
from bmdp_fast.models.dynamics import Dynamics, SparseDynamics, select
from bmdp_fast.models.occupancy import chances
from bmdp_fast.planning.objective import Objective

MAX_ENTRIES = 2**32  # Of a policy [h, x]: 16 GiB.
MAX_ITERATIONS = 1000  # Only a backstop: policy iteration seldom takes twenty.
MAX_SWEEPS = 256  # Of value iteration between two solves, which then cost about the same.
ROUGH_ROUNDS = 60  # Policies that are only swept, before any is solved for.
ROUGH_SWEEPS = 64  # At most, for each of them.
ROUGH_SHARE = 0.05  # They stop sooner once the span of the change has shrunk to this share.
TIE = 1e-12  # A smaller gain, relative to the values, is rounding.
PATIENCE = 1e6  # Steps after which an episode counts as endless.
DIVERGED = 1e3  # Times the largest reward. Episodes of `PATIENCE` steps move by that much.

Costs = Floats | float | Callable[[Floats], Floats]


class Optimum(NamedTuple):
    """A policy, and its value from each context with the costs taken off."""

    policy: Ints
    values: Floats
    n_iter: int
    converged: bool


def optimise(
    dynamics: Dynamics, objective: Objective, costs: Costs, guess: Floats | None = None
) -> Optimum:
    """Return the best policy: [h, x] up to a horizon, and otherwise [x].

    Without a horizon, the search starts from the values `guess`, and the costs are fixed.
    """
    n = len(dynamics.groups)
    if objective.horizon is None:
        guess = np.zeros(n) if guess is None else guess
        assert not callable(costs)
        return _policy_iteration(dynamics, objective, costs, guess)
    if objective.horizon * n > MAX_ENTRIES:
        raise ValueError(
            f"horizon={objective.horizon} with {n} contexts makes a policy of more than 2^32 "
            "entries. Shorten it, or plan with a discount alone."
        )
    policy, values = np.empty((objective.horizon, n), np.int32), np.zeros(n)
    for step in reversed(range(objective.horizon)):
        ahead = objective.discount * dynamics.ahead(values)
        charged = costs(values) if callable(costs) else costs
        rewards, available = objective.at(step)
        if available is not None:
            rewards, charged = _net(dynamics, rewards, available, charged), 0.0
        back_up_best(rewards, ahead - charged, dynamics.groups, policy[step], values)
        values[dynamics.terminal] = policy[step, dynamics.terminal] = 0
    return Optimum(policy, values, objective.horizon, True)


def _net(
    dynamics: Dynamics, rewards: Floats, available: Bools | None, costs: Floats | float
) -> Floats:
    """Return rewards less costs. Where costs bar all that is available, they are waived."""
    if available is not None:
        rewards = np.where(available, rewards, -np.inf)
    net = rewards - (costs[dynamics.groups] if isinstance(costs, np.ndarray) else costs)
    if available is not None:
        stuck = net.max(axis=1) == -np.inf
        net[stuck] = rewards[stuck]
    return read_only(net)


def _policy_iteration(
    dynamics: Dynamics, objective: Objective, costs: Floats | float, guess: Floats
) -> Optimum:
    (rewards, available), groups, discount = objective.at(), dynamics.groups, objective.discount
    if available is not None or np.any(costs):
        rewards = _net(dynamics, rewards, available, costs)

    def improve(values: Floats) -> tuple[Ints, Floats, Floats]:
        ahead = discount * dynamics.ahead(values)
        choices, best = np.empty(len(groups), np.int32), np.empty(len(groups))
        back_up_best(rewards, ahead, groups, choices, best)
        best[dynamics.terminal] = choices[dynamics.terminal] = 0
        return choices, best, ahead

    def gains_of(policy: Ints) -> Floats:
        gains = select(rewards, policy)
        gains[dynamics.terminal] = 0
        return gains

    choices, best, _ = improve(guess)
    if isinstance(dynamics, SparseDynamics) and len(groups) > DENSE_SIDE:
        # Modified policy iteration comes close to the optimum for less than one exact solve.
        for _ in range(ROUGH_ROUNDS):
            policy = choices
            values = _sweep(dynamics, policy, gains_of(policy), discount, best)
            choices, best, _ = improve(values)
            if np.array_equal(choices, policy):
                break
    for iteration in range(1, MAX_ITERATIONS + 1):
        policy, gains = choices, gains_of(choices)
        values = dynamics.solve(policy, gains, discount, best)
        values[dynamics.terminal] = 0
        choices, best, ahead = improve(values)
        kept = gains + ahead[groups, policy]
        kept[dynamics.terminal] = 0
        # A gain within the residual of the solve may be its error.
        noise = TIE * np.abs(values).max() + 2 * np.abs(kept - values).max()
        if (best - kept).max() <= noise:
            return Optimum(policy, values, iteration, True)
        # News of a distant reward can travel one context per iteration; sweeps carry it cheaply.
        for _ in range(min(2**iteration // 4, MAX_SWEEPS)):
            choices, best, _ = improve(best)
    warn_not_converged(
        f"Policy iteration was still improving after {MAX_ITERATIONS} iterations. "
        "Lower the discount."
    )
    return Optimum(policy, values, MAX_ITERATIONS, False)


def _sweep(
    dynamics: SparseDynamics, policy: Ints, gains: Floats, discount: float, values: Floats
) -> Floats:
    """Move `values` towards a policy's own. What they all lack alike bears on no choice."""
    chain, rest = dynamics.chain(policy, discount), dynamics.through_states(policy, discount)
    moved, enough = np.empty(len(values)), None
    for _ in range(ROUGH_SWEEPS):
        paid = gains if rest is None else gains + rest(values)
        span = sweep_chain(chain.indptr, chain.indices, chain.data, paid, values, moved)
        values, moved = moved, values
        enough = ROUGH_SHARE * span if enough is None else enough
        if span <= enough:
            break
    return values


def evaluate(dynamics: Dynamics, objective: Objective, stages: Array) -> Floats:
    """Return the value of a checked policy from each context."""
    if objective.horizon is None:
        return total_rewards(dynamics, stages[0], objective.rewards(), objective.discount)
    return deque(_backward(dynamics, objective, stages), maxlen=1)[0]


def total_rewards(dynamics: Dynamics, stage: Array, rewards: Floats, discount: float) -> Floats:
    """Return the discounted sum of finite `rewards` [x, a] under a stationary policy."""
    gains = select(rewards, stage)
    gains[dynamics.terminal] = 0
    values = dynamics.solve(stage, gains, discount, None)
    values[dynamics.terminal] = 0
    return values


def _backward(dynamics: Dynamics, objective: Objective, stages: Array) -> Iterator[Floats]:
    """Yield a policy's values at each step, from the last to the first."""
    back_up = back_up_choices if stages.ndim == 2 else back_up_chances
    stages = read_only(np.ascontiguousarray(stages))
    values = np.zeros(len(dynamics.groups))
    for step in reversed(range(objective.horizon or 0)):
        ahead, values = objective.discount * dynamics.ahead(values), np.empty(len(values))
        stage = stages[min(step, len(stages) - 1)]
        back_up(objective.rewards(step), ahead, dynamics.groups, stage, values)
        values[dynamics.terminal] = 0
        yield values


def step_values(dynamics: Dynamics, objective: Objective, stages: Array) -> list[Floats]:
    """Return a policy's values before each step and after the last. Discounting has one step."""
    if objective.horizon is None:
        return [evaluate(dynamics, objective, stages)] * 2
    return [np.zeros(len(dynamics.groups)), *_backward(dynamics, objective, stages)][::-1]


def returns(dynamics: Dynamics, objective: Objective, stages: Array) -> tuple[float, Floats]:
    """Return a policy's value from the start and from each context, at the discount asked for.

    With no discount and no horizon, that is the limit of two discounts just below 1. It is
    infinite where the policy goes on being paid for ever, since the two then differ by half.
    """
    values = evaluate(dynamics, objective, stages)
    if objective.asked > objective.discount:
        rewards = objective.rewards()
        gap = values - total_rewards(dynamics, stages[0], rewards, 2 * objective.discount - 1)
        endless = np.abs(gap) > DIVERGED * np.abs(rewards).max()
        values = values + gap * (objective.asked - objective.discount) / (1 - objective.discount)
        values[endless] = np.copysign(np.inf, gap[endless])
    starts = dynamics.model.initial > 0
    with np.errstate(invalid="ignore"):  # Endless gains and endless losses have no mean.
        return float(dynamics.model.initial[starts] @ values[starts]), values


def step_decisions(dynamics: Dynamics, objective: Objective, stages: Array) -> Iterator[Floats]:
    """Yield the discounted number of each decision [x, a] at each step of `step_values`."""
    model = dynamics.model
    masses = model.initial if objective.horizon else dynamics.visits(stages[0], objective.discount)
    for step in range(objective.horizon or 1):
        stage = stages[min(step, len(stages) - 1)]
        table = masses[:, None] * chances(stage, model.n_actions)
        table[dynamics.terminal] = 0
        yield table
        if objective.horizon:
            masses = objective.discount * dynamics.advance(masses, stage)


def endless_share(dynamics: Dynamics, stage: Array) -> float:
    """Return the share of episodes that a policy does not end within about `PATIENCE` steps."""
    ended = total_rewards(dynamics, stage, dynamics.endings(), 1 - 1 / PATIENCE)
    ended[dynamics.terminal] = 1
    return float(np.clip(1 - dynamics.model.initial @ ended, 0, 1))
