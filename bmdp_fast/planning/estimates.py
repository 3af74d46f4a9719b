"""The value of any policy, from a log alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array
from bmdp_fast._support.arguments import as_pandas
from bmdp_fast._support.notebook import Bundle, bundle
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.data.episodes import Episodes, revised
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.data.steps import first_contexts, steps_of
from bmdp_fast.data.trajectories import Trajectories
from bmdp_fast.models.occupancy import policy_stages
from bmdp_fast.models.smoothed_mdp import check_cells, smooth
from bmdp_fast.planning.behaviour import reconciled
from bmdp_fast.planning.bellman import returns
from bmdp_fast.planning.fits import Task, fit_task
from bmdp_fast.planning.held_out import (
    TEST_SIZE,
    Fold,
    judge,
    shuffled_steps,
    split_steps,
    without,
)
from bmdp_fast.planning.importance import importance_sampling
from bmdp_fast.planning.objective import log_criterion
from bmdp_fast.planning.plans import Plan, describe_criterion
from bmdp_fast.planning.rewards import return_range, shrunk_means
from bmdp_fast.tables.ids import lookup_known

MAX_TERMINALS = 128


@dataclass(frozen=True)
class ValueEstimate:
    """What `estimate_value` returns. ``print`` gives a report, and ``float`` the `value`.

    Attributes
    ----------
    value, error : float
        The doubly robust estimate, and its standard error.
    interval : (float, float)
        95% for the policy's true value. It charges for decisions with no data behind them.
    model_based : float
        The value in a `SmoothedMDP` of the log.
    importance_sampling, effective_episodes : float
        The weighted per-decision estimate, and the number of episodes that its weights amount to.
        It is NaN if no episode follows the policy.
    logged_value : float
        The value of the behaviour in the log.
    unsupported_share : float
        The share of the policy's decisions that the log says nothing about.
    horizon : int or None
    discount : float
    """

    value: float
    error: float
    interval: tuple[float, float]
    model_based: float
    importance_sampling: float
    effective_episodes: float
    logged_value: float
    unsupported_share: float
    horizon: int | None
    discount: float

    def __float__(self) -> float:
        return self.value

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return bundle(str(self))

    def __str__(self) -> str:
        return "\n".join(
            [
                f"Value of the policy, {describe_criterion(self.horizon, self.discount)}",
                f"  doubly robust          {self.value:.4g} "
                f"(95% interval {self.interval[0]:.4g} to {self.interval[1]:.4g})",
                f"  model-based            {self.model_based:.4g}",
                f"  importance sampling    {self.importance_sampling:.4g} "
                f"(from {self.effective_episodes:,.0f} effective episodes)",
                f"  the logged behaviour   {self.logged_value:.4g}",
                f"  no data behind         {self.unsupported_share:.1%} of its decisions",
            ]
        )


@single_threaded()
def estimate_value(
    policy: Any,
    log: Episodes | Trajectories | pd.DataFrame,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    random_state: Seed = 0,
) -> ValueEstimate:
    """Estimate what a policy would earn, from episodes that another policy logged.

    No latent states are assumed. The log's `action_probabilities` are used where it has them, and
    are otherwise estimated. A policy that was fitted to this very log is flattered: for one from
    `learn_policy`, read its plan's `held_out_interval` instead.

    Parameters
    ----------
    policy : array, Series, DataFrame, Plan, LearnedPolicy or None
        As in `evaluate_policy`, with arrays in the log's codes. None is uniform.
    log : Episodes, Trajectories or DataFrame
        With actions and rewards. A NaN reward was not revealed. `Trajectories` need a policy that
        was learned from observations, whose encoder codes them.
    horizon, discount : optional
        With neither, a plan keeps its own, and other policies get those of `learn_policy`.
    random_state : int, Generator, RandomState or None
        It deals the episodes into folds.

    Returns
    -------
    ValueEstimate

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> arms = np.random.default_rng(0).integers(2, size=(400, 1))
    >>> log = bf.Episodes.from_arrays(np.zeros((400, 1)), arms, 3.0 * arms, terminated=True)
    >>> found = estimate_value(pd.Series({0: 1}), log)
    >>> round(found.value, 2), round(found.importance_sampling, 2)
    (3.0, 3.0)
    """
    plan = getattr(policy, "plan", policy)
    if (encoder := getattr(policy, "encoder", None)) is not None:
        log, policy = encoder.encode(log) if isinstance(log, Trajectories) else log, plan
    log = check_log(log, "log")
    if isinstance(plan, Plan) and horizon is None and discount is None:
        horizon, discount = plan.horizon, plan.discount
    task = Task(*log_criterion(log, horizon, discount))
    planned = isinstance(plan, Plan)
    given = _choices(policy, plan, log, task.horizon) if planned else policy
    stages = policy_stages(given, log, task.horizon)
    log = with_few_terminals(log)
    steps = shuffled_steps(log, as_generator(random_state), name="log")
    table, one_state = steps.table(log.n_contexts, log.n_actions), np.zeros(log.n_contexts, int)
    model = smooth(log, table, one_state, first_contexts(log))
    whole = fit_task(model, steps, task, shrunk_means)
    folds = (
        Fold(fit_task(without(model, held), train, task, shrunk_means), stages, held)
        for train, held in split_steps(steps, TEST_SIZE)
    )
    verdict = judge(folds, whole, stages, steps, len(log), return_range(steps))
    if verdict is None:
        raise ValueError(f"log has {len(steps.sources)} transition(s), too few to value a policy.")
    return ValueEstimate(
        verdict.value,
        verdict.error,
        (verdict.low, verdict.high),
        returns(whole.dynamics, whole.objective, stages)[0],
        *importance_sampling(whole, stages, reconciled(steps_of(log))),
        whole.logged_value(),
        verdict.unsupported_share,
        task.horizon,
        task.discount,
    )


def check_log(episodes: Any, name: str) -> Episodes:
    """Return a log that has actions and reveals some reward."""
    episodes = as_pandas(episodes)
    log = Episodes.from_frame(episodes) if isinstance(episodes, pd.DataFrame) else episodes
    if not isinstance(log, Episodes):
        raise TypeError(
            f"{name} must be Episodes or a DataFrame, got {type(log).__name__}. "
            "Use read_episodes for a file, and an encoder's encode for observations."
        )
    if log.actions is None:
        raise ValueError("The log has no actions, so there is nothing to choose. Add that column.")
    if log.rewards is None or np.isnan(log.rewards).all():
        raise ValueError(
            "The log reveals no reward. Add that column, or give known rewards to plan with a "
            "LatentStateDecoder's model_."
        )
    if len(log.terminal_contexts):
        terminal = terminals_of(log)
        if np.isin(log.transitions()[0][~np.isnan(log.rewards)], terminal).all():
            raise ValueError(
                "The log reveals rewards only in terminal contexts, which pay nothing."
            )
    check_cells(log.n_contexts, log.n_actions)
    return log


def with_few_terminals(log: Episodes) -> Episodes:
    """Leave the endings to the episodes' flags, if too many contexts would each need a state."""
    if len(log.terminal_contexts) <= MAX_TERMINALS:
        return log
    padded = np.isin(log.transitions()[0], terminals_of(log)).any()
    return log if padded else revised(log, terminal_contexts=None)


def _choices(policy: Any, plan: Plan, log: Episodes, horizon: int | None) -> Array:
    """Return what a plan, or a learned policy, does in a log's contexts, in the log's codes."""
    if plan.horizon is not None and plan.horizon != horizon:
        raise ValueError(f"policy was planned for horizon={plan.horizon}. Pass that horizon.")
    terminal = terminals_of(log)
    deciding = np.delete(np.arange(log.n_contexts), terminal)
    choices = np.zeros((plan.horizon or 1, log.n_contexts), np.int32)
    for step, stage in enumerate(choices):
        actions = policy.act(log.context_ids[deciding], step=step)
        stage[deciding] = lookup_known(log.action_ids, "policy", actions)
    return choices if plan.horizon else choices[0]
