"""The one check of policy arguments."""

from typing import Any

import pandas as pd

from bmdp_fast._kernels.types import Array
from bmdp_fast._support.arguments import (
    as_array,
    as_pandas,
    check_codes,
    check_distributions,
    check_shape,
)
from bmdp_fast.data.alignment import aligned
from bmdp_fast.tables.ids import lookup_known


def _by_id(policy: pd.Series | pd.DataFrame, model: Any) -> Array:
    """Read a Series of action ids, or a frame of probabilities, by id."""
    if isinstance(policy, pd.DataFrame) and {"context", "action"} <= set(policy.columns):
        policy = policy.set_index("context")["action"]  # As `to_frame` gives it.
    policy = aligned(model, "policy", policy)
    if isinstance(policy, pd.Series):
        return lookup_known(model.action_ids, "policy", policy)
    return policy.to_numpy(float)


def check_policy(policy: Any, model: Any, horizon: int | None) -> Array:
    """Return int32 action codes [h, x], or probabilities [h, x, a]; h has length 1 if stationary.

    With `horizon` None, only a stationary policy is accepted.
    """
    n_contexts, n_actions = model.n_contexts, model.n_actions
    labelled = isinstance(policy := as_pandas(policy), pd.Series | pd.DataFrame)
    array = _by_id(policy, model) if labelled else as_array(policy)
    stages = [()] if horizon is None else [(), (horizon,)]
    if array.dtype.kind in "iu":
        shapes = [(*stage, n_contexts) for stage in stages]
        check_shape("policy", array, *shapes, meaning="an integer policy holds action codes")
        return check_codes("policy", array, n_actions).reshape(-1, n_contexts)
    if array.dtype.kind != "f":
        raise TypeError(
            "policy must be an array of integer action codes or of probabilities, got "
            f"{type(policy).__name__} of {array.dtype}. To give it by id, use a pandas Series of "
            "actions, indexed by context."
        )
    shapes = [(*stage, n_contexts, n_actions) for stage in stages]
    check_shape("policy", array, *shapes, meaning="a float policy holds probabilities")
    return check_distributions("policy", array).reshape(-1, n_contexts, n_actions)
