"""Planning in a given model, with the plan checked on episodes that were kept from it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.threads import single_threaded, thread_map
from bmdp_fast.data.episodes import Episodes, revised
from bmdp_fast.evaluation.decisions import Decisions
from bmdp_fast.evaluation.judge import assess
from bmdp_fast.evaluation.policies import from_stages
from bmdp_fast.evaluation.tables import TableModel
from bmdp_fast.evaluation.transitions import Transitions
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.dynamics import Model
from bmdp_fast.planning.fits import given_task
from bmdp_fast.planning.objective import Objective, can_end, check_criterion, effective_discount
from bmdp_fast.planning.planner import Planner
from bmdp_fast.planning.plans import Assessment, Plan, with_assessment
from bmdp_fast.planning.rewards import return_range


@single_threaded()
def plan(
    model: Model,
    rewards: Any,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    counts: Any = None,
    min_count: int = 0,
    penalty: float = 0.0,
    held_out: Episodes | None = None,
    available: Any = None,
) -> Plan:
    """Return the policy of the highest expected return in a model.

    Parameters
    ----------
    model : BlockMDP, TabularMDP or SmoothedMDP
    rewards : array, sparse matrix, DataFrame or Series
        ``rewards[x, a]``, ``rewards[x]``, or with a horizon ``rewards[h, x, a]``. A frame, with a
        row per context and a column per action, is aligned by id. Terminal contexts pay nothing.
        Minus infinity marks an action as unavailable.
    horizon : int, optional
        The number of decisions.
    discount : float, optional
        The weight of each step against the one before. Give it, `horizon`, or both. Alone, it
        may be 1 only if episodes can end.
    counts : TransitionCounts or Episodes, optional
        What the model was fitted to. The plan then reports the data behind each choice: the
        transitions of that action from the context's state, or in a `TabularMDP` the context. A
        `SmoothedMDP` has its own counts.
    min_count : int
        Bar actions with fewer transitions behind them, unless none there has more.
    penalty : float
        Choose as if each reward were lower by ``penalty / sqrt(1 + transitions)``.
    held_out : Episodes, optional
        Episodes that the model has not seen, on which to check the plan. Rewards revealed in
        them are taken as fresh observations of `rewards`, unless those change with the step.
    available : boolean array or DataFrame, optional
        Whether each action may be taken in each context.

    Returns
    -------
    Plan
        With the action codes in `policy` and the expected return in `value`.

    Examples
    --------
    >>> from bmdp_fast import BlockMDP
    >>> stay, swap = np.eye(2), np.eye(2)[::-1]
    >>> model = BlockMDP([stay, swap], decoding=[0, 0, 1])
    >>> found = plan(model, [0, 0, 1], discount=0.9)
    >>> found.policy, round(found.value, 3)
    (array([1, 1, 0], dtype=int32), 9.333)
    """
    planner = Planner(model, counts, min_count, penalty)
    objective = Objective(model, rewards, horizon, discount, available)
    check = (
        None if held_out is None else _Check(model, held_out, objective.horizon, objective.asked)
    )
    found = planner.solve(objective)
    return found if check is None else check(found, objective)


@single_threaded()
def plan_many(
    model: Model,
    rewards: Iterable[Any],
    *,
    horizon: int | None = None,
    discount: float | None = None,
    counts: Any = None,
    min_count: int = 0,
    penalty: float = 0.0,
    held_out: Episodes | None = None,
    available: Any = None,
    progress: bool = False,
    n_jobs: int | None = 1,
) -> list[Plan]:
    """Return a plan for each of several reward functions, sharing the work on model and data.

    Parameters
    ----------
    model, horizon, discount, counts, min_count, penalty, available
        As in `plan`.
    rewards : iterable
        Rewards as `plan` takes them, such as an array [k, x, a] or a list of frames.
    held_out : Episodes, optional
        As in `plan`, but only their transitions are used.
    progress : bool
    n_jobs : int
        Threads, each planning one reward function at a time.

    Examples
    --------
    >>> from bmdp_fast import BlockMDP
    >>> model = BlockMDP([np.eye(2), np.eye(2)[::-1]], decoding=[0, 1])
    >>> [found.policy.tolist() for found in plan_many(model, np.eye(2), discount=0.9)]
    [[0, 1], [1, 0]]
    """
    if isinstance(rewards, pd.DataFrame | dict) or not np.iterable(rewards):
        raise TypeError(
            f"rewards must be a sequence of reward functions, got {type(rewards).__name__}. "
            "For a single one use plan."
        )
    if isinstance(held_out, Episodes):
        held_out = revised(held_out, rewards=None)
    planner, functions = Planner(model, counts, min_count, penalty), list(rewards)
    criterion = check_criterion(horizon, discount, ends=can_end(model))
    check = None if held_out is None else _Check(model, held_out, *criterion)
    with progress_bar(progress, "Planning", total=len(functions), unit="plan") as advance:

        def solve(function: Any) -> Plan:
            objective = Objective(model, function, horizon, discount, available)
            found = planner.solve(objective)
            found = found if check is None else check(found, objective)
            advance(1)
            return found

        return thread_map(solve, functions, n_jobs)


class _Check:
    """Held-out episodes, ready to judge any number of plans that were made in one model.

    The model's states serve only as far as these episodes bear them out.
    """

    def __init__(self, model: Model, episodes: Any, horizon: int | None, discount: float) -> None:
        if not isinstance(episodes, Episodes):
            raise TypeError(
                f"held_out must be Episodes, got {type(episodes).__name__}. See Episodes.split."
            )
        discount, rng = effective_discount(horizon, discount), np.random.default_rng(0)
        self.decisions = decisions = Decisions(episodes, horizon, discount, rng, ids=model)
        states = getattr(model, "decoding", np.zeros(model.n_contexts, np.int32))
        transitions = Transitions(model, decisions.steps, model.initial, states)
        self.whole = transitions.whole
        self.misfit = self.whole.misfit if isinstance(model, BlockMDP) else None
        self.folds = [
            transitions.without(decisions.steps.take(decisions.step_folds == fold))[0]
            for fold in range(decisions.n_folds)
        ]

    def __call__(self, plan: Plan, objective: Objective) -> Plan:
        """Return the plan with its held-out value. Revealed rewards correct the objective's."""
        steps = self.decisions.steps
        if not objective.stationary:
            steps = steps._replace(rewards=np.full(len(steps.rewards), np.nan))
        elif (shown := ~np.isnan(steps.rewards)).any():
            given = objective.rewards()[steps.sources[shown], steps.actions[shown]]
            shift = float(np.mean(steps.rewards[shown] - given))
            criterion = objective.horizon, objective.asked
            objective = Objective(objective.model, objective.rewards() + shift, *criterion)
        tables = map(objective.rewards, range(1 if objective.stationary else plan.horizon or 1))
        extremes = return_range(steps, np.ravel([(table.min(), table.max()) for table in tables]))
        if not self.folds:
            low, high = extremes.bounds(objective.discount, objective.horizon).tolist()
            value, gains = min(max(plan.value, low), high), (low - high, high - low)
            unknown = Assessment(
                value, np.inf, (low, high), 0, np.inf, gains, value, 1, 0, value, np.nan, 0
            )
            return with_assessment(plan, unknown, self.misfit)
        fits = [given_task(model, objective) for model in self.folds]
        model = TableModel(self.decisions, given_task(self.whole, objective), fits, extremes)
        policies = [from_stages(np.atleast_2d(plan.policy))] * len(fits)
        found = assess(self.decisions, model, objective.asked, policies)
        return with_assessment(plan, found, self.misfit)
