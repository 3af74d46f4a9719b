"""Inverse-propensity weights, and what a weighted sample is worth."""

import numpy as np
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import check_floats, check_number, first_offender


def check_propensity(
    propensity: ArrayLike,
    size: int | None = None,
    *,
    name: str = "propensity",
    of: str = "rows of X",
) -> Floats:
    """Return chances in (0, 1], one for each of `size` rows if that is given."""
    array = check_floats(name, propensity)
    if size is not None and array.shape != (size,):
        raise ValueError(
            f"{name} must have one number for each of the {size} {of}, got shape "
            f"{array.shape}. Index a table as table[contexts, actions]."
        )
    if (outside := (array <= 0) | (array > 1)).any():
        offender = first_offender(name, array, outside)
        raise ValueError(f"{name} must lie in (0, 1], but {offender}.")
    return array


def inverse_weights(
    propensity: ArrayLike, *, power: float = 1.0, floor: float = 0.0, normalize: bool = True
) -> Floats:
    """Return ``max(propensity, floor)**-power``, divided by its mean if `normalize`.

    Examples
    --------
    >>> inverse_weights([0.5, 0.25, 0.001], floor=0.1, normalize=False)
    array([ 2.,  4., 10.])
    """
    weights = np.maximum(check_propensity(propensity), check_number("floor", floor, 0, 1))
    weights **= -check_number("power", power, 0, 1)
    return weights / weights.mean() if normalize else weights


def effective_sample_size(weights: ArrayLike) -> float:
    """Return ``sum(w)**2 / sum(w**2)``: how many equally weighted cells the weights are worth.

    Examples
    --------
    >>> effective_sample_size([1, 1, 1, 3])
    3.0
    """
    array = check_floats("weights", weights).ravel()
    if (negative := array < 0).any():
        offender = first_offender("weights", array, negative)
        raise ValueError(f"weights must not be negative, but {offender}.")
    return float(array.sum() ** 2 / (array @ array)) if array.any() else 0.0
