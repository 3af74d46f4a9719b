"""The value of any policy, from a log alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._support.arguments import as_pandas
from bmdp_fast._support.notebook import Bundle, bundle
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.data.copies import episode_hashes
from bmdp_fast.data.endings import with_dead_ends
from bmdp_fast.data.episodes import Episodes, episodes_from_table, revised
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.data.trajectories import Trajectories, steps_only
from bmdp_fast.evaluation.judge import Judge
from bmdp_fast.evaluation.policies import as_policy
from bmdp_fast.models.smoothed_mdp import check_cells
from bmdp_fast.planning.objective import log_criterion
from bmdp_fast.planning.plans import Plan, aligned, describe_estimate, describe_units, source_of
from bmdp_fast.tables.columns import ReadOptions, plain
from bmdp_fast.tables.formats.memory import memory_table
from bmdp_fast.tables.ids import preview
from bmdp_fast.tables.rows import number_rows

MAX_NAMED = 20  # Features that a report lists.
MAX_TERMINALS = 128  # Each takes a state, and the model is dense in its states.


@dataclass(frozen=True)
class ValueEstimate:
    """What `estimate_value` returns. ``print`` gives a report, and ``float`` the `value`.

    Attributes
    ----------
    value, error : float
        The doubly robust estimate, and its standard error.
    interval : (float, float)
        95% for the policy's true value. It also covers the disagreement between estimators, and
        allows for the worst and the best outcome of decisions that the log never tried.
    model_based : float
        The value in a model of the log, before any correction.
    importance_sampling, effective_episodes : float
        The weighted per-decision estimate, and the number of episodes that its weights amount to.
        It is NaN if no episode follows the policy.
    logged_value : float
        The value of the behaviour in the log. If no episode was cut off, it is their mean return.
    unsupported_share : float
        The share of the policy's decisions that the log says nothing about.
    horizon : int or None
    discount : float
    gain_interval : (float, float)
        95% for the policy's value less the baseline's, or with no baseline less the behaviour's.
        Both are estimated on the same episodes, so luck that they share cancels.
    baseline_value : float or None
        The value of the baseline, if one was given.
    note : str
        What else the report says, such as the contexts that were found to end episodes.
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
    gain_interval: tuple[float, float]
    baseline_value: float | None = None
    note: str = ""

    @property
    def gain(self) -> float:
        """The estimate of the policy's value less the baseline's, or less the behaviour's."""
        other = self.logged_value if self.baseline_value is None else self.baseline_value
        return self.value - other

    def __float__(self) -> float:
        return self.value

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return bundle(str(self))

    def __str__(self) -> str:
        other = "the logged behaviour" if self.baseline_value is None else "the baseline"
        low, high = self.gain_interval
        verdict = f"The log cannot tell whether the policy does better or worse than {other}."
        if low > 0 or high < 0:
            verdict = f"The policy does {'better' if low > 0 else 'worse'} than {other}."
        rows = {
            f"gain over {other}": describe_estimate(self.gain, self.gain_interval),
            "value of the policy": describe_estimate(self.value, self.interval),
        }
        if self.baseline_value is not None:
            rows["value of the baseline"] = f"{self.baseline_value:.4g}"
        rows["value of the logged behaviour"] = f"{self.logged_value:.4g}"
        rows["model-based estimate"] = f"{self.model_based:.4g}"
        if self.effective_episodes:
            rows["importance sampling estimate"] = (
                f"{self.importance_sampling:.4g} "
                f"(effective sample size {self.effective_episodes:,.0f})"
            )
        rows["decisions the log never tried"] = f"{self.unsupported_share:.1%}"
        units = describe_units(self.horizon, self.discount)
        return "\n".join([verdict, *aligned(rows), units, self.note]).rstrip()


@single_threaded()
def estimate_value(
    policy: Any,
    log: Episodes | Trajectories | pd.DataFrame,
    *,
    baseline: Any = None,
    horizon: int | None = None,
    discount: float | None = None,
    random_state: Seed = 0,
) -> ValueEstimate:
    """Estimate what a policy would earn, and gain, from episodes that another policy logged.

    The log's `action_probabilities` are used where it has them, and are otherwise estimated. The
    policy must not have been fitted to these episodes, or its value is overstated. An exception is
    the result of `learn_policy`, which knows its own log, and repeats its own held-out check.

    Parameters
    ----------
    policy : function, model, LearnedPolicy, Plan, array, Series, DataFrame or None
        A function, or a fitted model's ``predict``, gets a batch as the log was given: context
        ids, an array of observations, or a frame of the feature columns. It returns an action for
        each row, or probabilities [row, action] in the order of the sorted action ids. The other
        forms are as in `evaluate_policy`, with arrays in the log's codes. None is uniform.
    log : Episodes, Trajectories or DataFrame
        With actions and rewards. A NaN reward was not revealed. A frame is read as `Episodes`.
    baseline : optional
        Another policy, in any of those forms, to measure the gain from. None is the behaviour.
    horizon, discount : optional
        With neither, a plan keeps its own, and other policies get those of `learn_policy`. The
        horizon is at most 10,000.
    random_state : int, Generator, RandomState or None
        It deals the episodes into folds.

    Returns
    -------
    ValueEstimate

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> ages, arms = np.random.default_rng(0).integers([[[90]], [[2]]], size=(2, 2000, 1))
    >>> log = bf.Trajectories(ages[..., None], arms, arms == (ages > 60), terminated=True)
    >>> found = estimate_value(lambda rows: (rows[:, 0] > 60).astype(int), log)
    >>> round(found.value, 1), round(found.gain, 1), found.gain_interval[0] > 0
    (1.0, 0.5, True)
    """
    given = log = check_log(log, "log")
    plan = getattr(policy, "plan", policy)
    if isinstance(plan, Plan) and horizon is None and discount is None:
        horizon, discount = plan.horizon, plan.discount
    log, note = with_endings(log)
    skeleton = log if isinstance(log, Episodes) else steps_only(log)
    horizon, discount = log_criterion(skeleton, horizon, discount)
    if _learned_from("policy", policy, given):
        return _own_check(plan, baseline, horizon, discount)
    if _learned_from("baseline", baseline, given):
        raise ValueError(
            "baseline was learned from this log, which would overstate its value. Compare the two "
            "on other episodes, such as those that Episodes.split holds out."
        )
    acting = as_policy("policy", policy, log, horizon)
    other = None if baseline is None else as_policy("baseline", baseline, log, horizon)
    if isinstance(log, Episodes):
        log = with_few_terminals(log)
    judge = Judge(log, horizon, discount, as_generator(random_state))
    if not judge.n_folds:
        raise ValueError(f"log has {log.n_transitions} transition(s), too few to value a policy.")
    found = judge.assess(acting, baseline=other)
    return ValueEstimate(
        found.value,
        found.error,
        found.interval,
        found.model_based,
        found.importance_sampling,
        found.effective_episodes,
        found.logged_value,
        found.unsupported_share,
        horizon,
        discount,
        found.gain_interval,
        None if other is None else found.value - found.gain,
        "\n".join(filter(None, [note, *found.findings, _features(log)])),
    )


def _features(log: Episodes | Trajectories) -> str:
    """Name the columns that were taken as features, among which a user may find a stray one."""
    if isinstance(log, Episodes) or log.schema is None:
        return ""
    return f"The features are {preview(np.array(log.schema.names, object), MAX_NAMED)}."


def _learned_from(name: str, policy: Any, log: Episodes | Trajectories) -> bool:
    """Tell whether a policy was learned from this very log. Refuse one that saw a part of it."""
    plan = getattr(policy, "plan", policy)
    if not isinstance(plan, Plan) or (source := source_of(plan)) is None:
        return False
    hashes = episode_hashes(log).view(np.int64)
    if hashes.sum() != source[0] and np.isin(source[1:], hashes).any():
        raise ValueError(
            f"{name} was learned from some of this log's episodes, which would overstate its "
            "value. Pass only the episodes that are new, or read its plan's held_out_interval."
        )
    return bool(hashes.sum() == source[0])


def _own_check(plan: Plan, baseline: Any, horizon: int | None, discount: float) -> ValueEstimate:
    value, error, interval = plan.held_out_value, plan.held_out_error, plan.held_out_interval
    same = baseline is None and (horizon, discount) == (plan.horizon, plan.discount)
    if not same or value is None or error is None or not interval or not plan.gain_interval:
        raise ValueError(
            "policy was learned from this log, which would overstate its value. Pass other "
            "episodes. On this log it can only repeat its own held-out check, which needs "
            "test_size above 0, no baseline, and the same horizon and discount."
        )
    return ValueEstimate(
        value,
        error,
        interval,
        plan.value,
        np.nan,
        0.0,
        plan.logged_value or 0.0,
        plan.unsupported_share or 0.0,
        horizon,
        discount,
        plan.gain_interval,
        note="The policy was learned from this log, so these figures are from its held-out check.",
    )


def with_endings(log: Any) -> tuple[Any, str]:
    """Declare the contexts that evidently end episodes to be terminal, and say so in a sentence."""
    if not isinstance(log, Episodes):
        return log, ""
    closed = with_dead_ends(log)
    found = np.setdiff1d(closed.terminal_contexts, log.terminal_contexts)
    if not len(found):
        return log, ""
    return closed, f"Episodes that reach {preview(found)} never go on, so they count as ended."


def _from_frame(frame: pd.DataFrame) -> Episodes:
    """Read a frame as a log of ids, unless it looks as much like a table of features."""
    options = ReadOptions()
    table = number_rows(memory_table(frame, options.spec), options)
    if table.spare and plain(context := table.names["context"]) != "context":
        raise ValueError(
            f"The column {context!r} could be the context, or one feature beside "
            f"{', '.join(table.spare):.200}. Pass Episodes.from_frame(frame) to decide by "
            f"{context!r} alone, or Trajectories.from_frame(frame) to use them all."
        )
    return episodes_from_table(table, options)


def check_log(episodes: Any, name: str) -> Any:
    """Return `Episodes` or `Trajectories` that have actions and reveal some reward."""
    episodes = as_pandas(episodes)
    log = _from_frame(episodes) if isinstance(episodes, pd.DataFrame) else episodes
    if not isinstance(log, Episodes | Trajectories):
        raise TypeError(
            f"{name} must be Episodes, Trajectories or a DataFrame, got {type(log).__name__}. "
            "Use read_episodes or read_trajectories for a file."
        )
    if log.actions is None:
        raise ValueError("The log has no actions, so there is nothing to choose. Add that column.")
    if log.rewards is None or np.isnan(log.rewards).all():
        raise ValueError(
            "The log reveals no reward. Add that column, or give known rewards to plan with a "
            "LatentStateDecoder's model_."
        )
    if isinstance(log, Trajectories):
        return log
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
