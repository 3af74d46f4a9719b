"""What some transitions say about a task: its dynamics, its rewards and the logged behaviour."""

from typing import NamedTuple

from bmdp_fast._kernels.types import Bools, Floats
from bmdp_fast.data.steps import Steps
from bmdp_fast.models.dynamics import Dynamics, dynamics_of
from bmdp_fast.models.smoothed_mdp import SmoothedMDP
from bmdp_fast.planning.behaviour import logged_behaviour, reveal_odds
from bmdp_fast.planning.objective import Objective
from bmdp_fast.planning.rewards import StepRewards, TableFit, fit_rewards
from bmdp_fast.planning.support import backing


class Task(NamedTuple):
    """The criterion, and the actions that may be taken."""

    horizon: int | None
    discount: float
    available: Bools | None = None


class Fit(NamedTuple):
    """A fitted task. `rewards` is None where the objective's rewards were given.

    `behaviour` [x, a] is the logging policy, and `support` [x, a] the transitions behind each cell.
    `revealed` [x, a] is how much likelier than usual a cell's reward is revealed, unless all are.
    """

    model: SmoothedMDP
    dynamics: Dynamics
    objective: Objective
    rewards: StepRewards | None
    behaviour: Floats
    support: Floats
    revealed: Floats | None = None


def fit_task(model: SmoothedMDP, steps: Steps, task: Task, fit_table: TableFit) -> Fit:
    """Add rewards, fitted to `steps`, to a model of those steps."""
    dynamics = dynamics_of(model)
    rewards = fit_rewards(steps, (model.n_contexts, model.n_actions), fit_table)
    objective = Objective(model, rewards.expected(dynamics), *task)
    behaviour = logged_behaviour(model)
    support, revealed = backing(model, behaviour), reveal_odds(model, steps)
    if revealed is not None:
        support[revealed == 0] = 0
    return Fit(model, dynamics, objective, rewards, behaviour, support, revealed)


def given_task(model: SmoothedMDP, objective: Objective) -> Fit:
    """Add known rewards to a model."""
    behaviour = logged_behaviour(model)
    return Fit(model, dynamics_of(model), objective, None, behaviour, backing(model, behaviour))
