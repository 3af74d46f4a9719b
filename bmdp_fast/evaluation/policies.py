"""Turning every form in which users give a policy into the one function that the judge calls."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array
from bmdp_fast._support.arguments import as_array, as_pandas, check_distributions, check_floats
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.data.trajectories import Trajectories, as_given, continuous_actions, steps_only
from bmdp_fast.evaluation.decisions import Policy
from bmdp_fast.models.occupancy import policy_stages
from bmdp_fast.planning.plans import Plan
from bmdp_fast.tables.ids import lookup, preview


def from_stages(stages: Array) -> Policy:
    """Return the policy of action codes [step, x] or chances [step, x, a]."""
    return lambda contexts, step: stages[min(step, len(stages) - 1), contexts]


def as_policy(name: str, policy: Any, log: Episodes | Trajectories, horizon: int | None) -> Policy:
    """Check a policy against a log. A function's answers are checked each time that it is asked."""
    plan = getattr(policy, "plan", policy)
    if isinstance(plan, Plan) and plan.horizon not in (None, horizon):
        raise ValueError(f"{name} was planned for horizon={plan.horizon}. Pass that horizon.")
    timed = isinstance(plan, Plan) and plan.horizon is not None
    if isinstance(log, Episodes) and getattr(policy, "encoder", None) is not None:
        policy = plan  # The log has been encoded already.
    if isinstance(log, Trajectories) and isinstance(policy, Plan):
        raise TypeError(
            f"{name} is a plan for ids, but the log holds observations. Pass the whole result of "
            "learn_policy, or a function of the observations."
        )
    answer = _function(policy)
    if answer is None and isinstance(log, Episodes):
        return from_stages(policy_stages(policy, log, horizon))
    if isinstance(log, Episodes):
        return _on_ids(name, answer, log, timed)
    if answer is not None:
        return lambda rows, step: _ask(name, answer, as_given(log, rows), step, log)
    if policy is None and continuous_actions(log) is None:
        n_actions = steps_only(log).n_actions
        return lambda rows, _: np.full((len(rows), n_actions), 1 / n_actions)
    raise TypeError(
        f"The log holds observations, so {name} must be a function of them, a model with predict, "
        f"or the result of learn_policy; got {type(policy).__name__}."
    )


def _function(policy: Any) -> Callable[[Any, int], Any] | None:
    if isinstance(getattr(policy, "plan", policy), Plan):
        options = {"as_logged": True} if getattr(policy, "action_form", None) else {}
        return lambda batch, step: policy.act(batch, step=step, **options)
    if isinstance(policy, pd.DataFrame | pd.Series):  # Their labels pose as attributes.
        return None
    if hasattr(policy, "predict"):
        return lambda batch, _: policy.predict(_as_fitted(policy, batch))
    return (lambda batch, _: policy(batch)) if callable(policy) else None


def _as_fitted(model: Any, batch: Any) -> Any:
    """Give a scikit-learn model its own columns of a frame, or the ids as its one column."""
    names = getattr(model, "feature_names_in_", None)
    if isinstance(batch, pd.DataFrame):
        return batch[names] if names is not None and np.isin(names, batch.columns).all() else batch
    if np.ndim(batch) == 1 and getattr(model, "n_features_in_", None) == 1:
        return batch[:, None] if names is None else pd.DataFrame({names[0]: batch})
    return batch


def _ask(name: str, answer: Any, batch: Any, step: int, log: Episodes | Trajectories) -> Array:
    """Return a function's checked answer. If it fails, say what it was given."""
    try:
        found = answer(batch, step)
    except Exception as error:
        given = f"an array of shape {np.shape(batch)}"
        if isinstance(batch, pd.DataFrame):
            given = f"a frame of {len(batch):,} rows with the columns {batch.columns.tolist()}"
        error.add_note(f"{name} is called on many decisions at once, here with {given}.")
        raise
    return _checked(name, found, len(batch), log)


def _on_ids(name: str, answer: Any, log: Episodes, timed: bool) -> Policy:
    """Ask about every context that can have a decision, once for each step that may differ."""
    deciding = np.delete(np.arange(log.n_contexts), terminals_of(log))

    def stage(step: int) -> Array:
        found = _ask(name, answer, log.context_ids[deciding], step, log)
        whole = np.repeat(found[:1], log.n_contexts, axis=0)
        whole[deciding] = found
        return whole

    first = stage(0)
    if not np.array_equal(first, stage(0)):
        raise ValueError(
            f"{name} gave two answers for the same contexts. If it draws its actions, let it "
            "return their probabilities [row, action] instead."
        )
    return lambda contexts, step: (stage(step) if timed and step else first)[contexts]


def _checked(name: str, answer: Any, n_rows: int, log: Episodes | Trajectories) -> Array:
    """Return action codes, chances or continuous actions, from what a user's function returned."""
    ids = (log if isinstance(log, Episodes) else steps_only(log)).action_ids
    doses = None if isinstance(log, Episodes) else continuous_actions(log)
    answer = as_pandas(answer)
    if doses is None and isinstance(answer, pd.DataFrame) and answer.shape[1] > 1:
        chances = np.zeros((len(answer), len(ids)))
        chances[:, _codes(name, answer.columns.to_numpy(), ids)] = check_floats(name, answer)
        answer = chances
    found = as_array(answer) if answer is not None else np.array(None)
    width = 1 if doses is None else doses[0].size
    if found.shape[:1] == (n_rows,) and found.size == n_rows * width:
        if doses is not None:
            return check_floats(f"{name}'s actions", found).reshape(n_rows, width)
        return _codes(name, found.ravel(), ids)
    if doses is None and found.shape == (n_rows, len(ids)):
        return check_distributions(f"{name}'s probabilities", found)
    wanted = f"an action id for each, or probabilities of shape {(n_rows, len(ids))}"
    if doses is not None:
        wanted = f"continuous actions of shape {(n_rows, *doses.shape[1:])}"
    raise ValueError(
        f"{name} was given {n_rows:,} rows, and must return {wanted}; got "
        f"{'None' if answer is None else f'shape {found.shape}'}."
    )


def _codes(name: str, actions: Array, ids: Array) -> Array:
    codes = lookup(ids, f"{name}'s actions", actions)
    if (codes < 0).any():
        raise ValueError(
            f"{name} takes the action {preview(pd.unique(actions[codes < 0]))}, which is not among "
            f"the log's: {preview(ids)}. A log says nothing of an action that it lacks."
        )
    return codes
