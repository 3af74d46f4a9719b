"""The one check of policy arguments."""

from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Array
from bmdp_fast._support.arguments import check_codes, check_distributions, check_shape


def check_policy(policy: Any, n_contexts: int, n_actions: int, horizon: int | None) -> Array:
    """Return int32 action codes [h, x], or probabilities [h, x, a]; h has length 1 if stationary.

    With `horizon` None, only a stationary policy is accepted.
    """
    array = np.asarray(policy)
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
