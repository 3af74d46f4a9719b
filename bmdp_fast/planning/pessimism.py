"""Planning in a fitted task, with each action marked down by how little is known of it.

An action's value is lowered by a multiple of its posterior deviation, which vanishes where the
blocks hold or the log is long. An action with less than one transition behind it may lead
anywhere, so it is valued as the worst context is.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.threads import stop_if_cancelled
from bmdp_fast.models.smoothed_mdp import pooled_counts
from bmdp_fast.planning.bellman import Optimum, evaluate, optimise, step_decisions, total_rewards
from bmdp_fast.planning.fits import Fit
from bmdp_fast.planning.support import action_costs

USUAL = 0.5  # An action is usual if it is logged at least this often, relative to the commonest.
NUDGE = 1e-3  # The relative step of a finite difference.
TIE = 1e-7  # Of the largest reward. Among equal actions, the commoner is taken.


class Caution(NamedTuple):
    """The arguments of `learn_policy`, and whether only usual actions may be taken."""

    pessimism: float
    min_count: int
    penalty: float
    usual_only: bool = False


def cautious_plan(fit: Fit, caution: Caution, like: Ints | None = None) -> Optimum:
    """Return the policy that is best once every action is marked down.

    The policy of a `like` fit saves half of the work. It bears only on the size of the markdowns.
    """
    dynamics, objective = fit.dynamics, fit.objective
    rewards, available = objective.at()
    support, behaviour = fit.support, fit.behaviour
    if available is not None:
        support, behaviour = np.where(available, support, 0), behaviour * available
    commonest = behaviour.max(axis=1, keepdims=True)
    fixed = action_costs(np.floor(support), caution.min_count, caution.penalty)
    fixed = fixed + TIE * (np.abs(rewards).max() or 1) * (commonest - behaviour)
    unsure = caution.usual_only | (support.max(axis=1, keepdims=True) < 1)
    unusual = unsure & (behaviour < USUAL * commonest)
    unusual &= np.isfinite(np.where(unusual, np.inf, fixed)).any(axis=1, keepdims=True)
    fixed[unusual] = np.inf
    unbacked, deviations = np.maximum(1 - support, 0), _Deviations(fit)

    def costs(values: Floats) -> Floats:
        stop_if_cancelled()
        later = objective.discount * dynamics.expect(values)
        spread = deviations(objective.discount * values, later)
        charge = unbacked * np.maximum(rewards + later - values.min(), 0)
        return caution.pessimism * spread + min(caution.pessimism, 1) * charge

    if objective.horizon is not None:
        return optimise(dynamics, objective, lambda values: fixed + costs(values))
    # The costs depend on the values: first on the behaviour's, then on those of the first plan.
    stage: Array = fit.behaviour if like is None else like
    for _ in range(2 if like is None else 1):
        values = evaluate(dynamics, objective, stage[None])
        found = optimise(dynamics, objective, fixed + _settled(fit, stage, values, costs), values)
        stage = found.policy
    return found


def _settled(fit: Fit, stage: Array, values: Floats, costs: Callable[[Floats], Floats]) -> Floats:
    """Return the costs that a policy's values would set once those very costs are taken off.

    The deviation of a large value is large. Charged in full at each of many steps it could exceed
    the value, and make it seem best to end the episode. One Newton step finds the scale at which
    the costs agree with the values that they leave.
    """
    dynamics, discount = fit.dynamics, fit.objective.discount
    full, (taken,) = costs(values), step_decisions(dynamics, fit.objective, stage[None])
    lost, total = total_rewards(dynamics, stage, full, discount), np.vdot(taken, full)
    if not total > 0 or not lost.any():
        return full
    step = min(NUDGE * np.abs(values).max() / np.abs(lost).max(), NUDGE) or NUDGE
    slope = (1 - np.vdot(taken, costs(values - step * lost)) / total) / step
    return full / (1 + max(slope, 0))


class _Deviations:
    """The posterior deviation [x, a] of a reward plus the value that follows it."""

    def __init__(self, fit: Fit) -> None:
        assert fit.rewards is not None
        pooled, (alpha, beta, _, gamma) = pooled_counts(fit.model), fit.model.weights
        delta = fit.model.deltas[fit.model.decoding, None]
        self.dynamics, self.rewards, self.tries = fit.dynamics, fit.rewards, pooled.tries
        self.endings = fit.dynamics.endings()
        self.paid = fit.dynamics.expect(fit.rewards.payoffs[:-1])
        tries, others = pooled.tries, pooled.tries.sum(axis=1, keepdims=True) - pooled.tries
        # Each level errs as a mean of its transitions does, in proportion to its share.
        share = 1 / (1 + tries / alpha) / (1 + others / beta)
        self.imprecision = 1 / (tries + alpha + 1) + share**2 / (tries + delta + 1)
        by_state = pooled.flows.sum(axis=2)[fit.model.decoding]
        self.imprecision += (share / (1 + tries / delta)) ** 2 / (by_state + gamma + 1)
        self.support = fit.support
        self.of_rewards = (1 - self.endings) ** 2 * fit.rewards.going_variances
        self.of_rewards += self.endings**2 * fit.rewards.ending_variances

    def __call__(self, values: Floats, means: Floats) -> Floats:
        rewards, endings = self.rewards, self.endings
        means, jump = means + self.paid, rewards.ending - rewards.going
        variances = self.dynamics.expect(np.square(values + rewards.payoffs[:-1])) - means**2
        variances += jump * (jump * endings * (1 - endings) + 2 * (self.paid - endings * means))
        variances = np.maximum(variances, 0)
        # A few outcomes that agree may hide a rare one, so one imaginary outcome is typical.
        typical = np.vdot(self.tries, variances) / self.tries.sum()
        variances += (typical - variances) / (self.support + 1)
        return np.sqrt(variances * self.imprecision + self.of_rewards)
