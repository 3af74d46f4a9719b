"""Optimal policies, and the values of given ones.

In a Block MDP the value of what follows an action depends on the context only through its state:

    Q(x, a) = r(x, a) + discount * sum over t of p(t | f(x), a) * U(t)
    U(t)    = sum over the contexts y of state t of q(y | t) * V(y)

So a step of backward induction costs O(nA + S^2 A), and a round of policy iteration adds one
S x S solve. In a tabular MDP a step costs one pass over the possible transitions.
"""

from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Array
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.models.dynamics import Model, dynamics_of
from bmdp_fast.models.occupancy import chances, policy_stages
from bmdp_fast.planning.bellman import optimise, returns
from bmdp_fast.planning.objective import Objective
from bmdp_fast.planning.plans import Plan, make_plan
from bmdp_fast.planning.support import action_costs, count_support


class Planner:
    """The part of planning in a model that does not depend on the rewards."""

    def __init__(self, model: Model, counts: Any, min_count: int, penalty: float) -> None:
        self.dynamics = dynamics_of(model)
        self.support = count_support(self.dynamics, counts)
        pooled = None if self.support is None else self.support.pooled
        self.costs, self.penalised = action_costs(pooled, min_count, penalty), penalty > 0

    def solve(self, objective: Objective) -> Plan:
        """Return the best plan for one objective."""
        optimum = optimise(self.dynamics, objective, self.costs)
        return make_plan(self.dynamics, objective, optimum, self.support, charged=self.penalised)


@single_threaded()
def evaluate_policy(
    model: Model,
    policy: Any,
    rewards: Any,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    available: Any = None,
) -> float:
    """Return the expected return of a policy from ``model.initial``.

    Parameters
    ----------
    model, rewards, horizon, discount, available
        As in `plan`.
    policy : array, Plan or None
        Integers are action codes, [x] or [h, x]. Floats are probabilities, [x, a] or [h, x, a].
        None is uniform over the available actions.

    Examples
    --------
    >>> from bmdp_fast import BlockMDP
    >>> model = BlockMDP([np.eye(2), np.eye(2)[::-1]], decoding=[0, 1], initial=[1, 0])
    >>> evaluate_policy(model, [1, 0], [0, 1], horizon=5)
    4.0
    >>> evaluate_policy(model, np.full((2, 2), 0.5), [0, 1], horizon=5)
    2.0
    """
    dynamics = dynamics_of(model)
    objective = Objective(model, rewards, horizon, discount, available)
    if isinstance(policy, Plan):
        for name in ("context_ids", "action_ids"):
            if not np.array_equal(getattr(policy, name), getattr(model, name)):
                raise ValueError(f"policy was planned for other {name}. Translate it with act.")
        policy = policy.policy
    stages = _within(objective, policy_stages(policy, model, objective.horizon), policy is None)
    return returns(dynamics, objective, stages)[0]


def _within(objective: Objective, stages: Array, uniform: bool) -> Array:
    """Check that a policy takes only available actions, or make the uniform one do so."""
    model, renewed = objective.model, {}
    n_steps = len(stages) if objective.stationary else objective.horizon or 1
    for step in range(n_steps):
        if (available := objective.at(step)[1]) is None:
            continue
        if uniform:
            renewed[step] = available / available.sum(axis=1, keepdims=True)
        elif (
            wrong := (chances(stages[step % len(stages)], model.n_actions) > 0) & ~available
        ).any():
            context, action = np.argwhere(wrong)[0]
            raise ValueError(
                f"policy takes the action {model.action_ids[action]} in the context "
                f"{model.context_ids[context]}, where it is unavailable."
            )
    return (
        np.stack([renewed.get(step, stages[0]) for step in range(n_steps)]) if renewed else stages
    )
