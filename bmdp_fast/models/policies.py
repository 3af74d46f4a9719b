"""The one check of policy arguments."""

from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array
from bmdp_fast._support.arguments import check_codes, check_distributions, check_shape
from bmdp_fast.data.ids import lookup_known, preview


def _positions(name: str, labels: pd.Index, ids: Array) -> Array:
    """Return where each of `ids` stands among `labels`, which must hold each once."""
    codes = lookup_known(ids, name, labels)
    if (wrong := np.bincount(codes, minlength=len(ids)) != 1).any():
        raise ValueError(f"{name} must have each id once, which {preview(ids[wrong])} is not.")
    return np.argsort(codes)


def _aligned(policy: pd.Series | pd.DataFrame, model: Any) -> Array:
    """Read a Series of action ids, or a frame of probabilities, by id."""
    policy = policy.iloc[_positions("policy.index", policy.index, model.context_ids)]
    if isinstance(policy, pd.Series):
        return lookup_known(model.action_ids, "policy", policy)
    return policy.iloc[:, _positions("policy.columns", policy.columns, model.action_ids)].to_numpy(
        float
    )


def check_policy(policy: Any, model: Any, horizon: int | None) -> Array:
    """Return int32 action codes [h, x], or probabilities [h, x, a]; h has length 1 if stationary.

    With `horizon` None, only a stationary policy is accepted.
    """
    n_contexts, n_actions = model.n_contexts, model.n_actions
    labelled = isinstance(policy, pd.Series | pd.DataFrame)
    array = _aligned(policy, model) if labelled else np.asarray(policy)
    stages = [()] if horizon is None else [(), (horizon,)]
    if array.dtype.kind in "iu":
        shapes = [(*stage, n_contexts) for stage in stages]
        check_shape("policy", array, *shapes, meaning="an integer policy holds action codes")
        return check_codes("policy", array, n_actions).reshape(-1, n_contexts)
    if array.dtype.kind != "f":
        raise TypeError(
            f"policy must be an array of integer action codes or of probabilities, "
            f"got {type(policy).__name__} of {array.dtype}."
        )
    shapes = [(*stage, n_contexts, n_actions) for stage in stages]
    check_shape("policy", array, *shapes, meaning="a float policy holds probabilities")
    return check_distributions("policy", array).reshape(-1, n_contexts, n_actions)
