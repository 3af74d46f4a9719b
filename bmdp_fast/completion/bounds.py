"""The limits of rewards, such as the ends of a rating scale: finding them, and checking them."""

from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import first_offender

FEWEST_TIES = 10  # Fewer equal rewards may be an accident of rounding.
MOST_LEVELS = 21  # Half points from 0 to 10.


def reward_bounds(rewards: Floats, one_per_cell: Floats) -> Floats:
    """Return the least and the greatest reward where they are evidently limits, else infinities.

    Only ties among different cells are evidence: a cell with no noise ties with itself.
    """
    ends = np.array([rewards.min(), rewards.max()])
    ties = np.array([np.count_nonzero(one_per_cell == end) for end in ends])
    piled = ties >= max(FEWEST_TIES, len(one_per_cell) / 10)
    if ties.max() >= FEWEST_TIES and not piled.all():
        # Rewards on a few levels are a scale, whose ends are limits however seldom they are given.
        piled |= len(pd.unique(one_per_cell)) <= min(MOST_LEVELS, len(one_per_cell) / FEWEST_TIES)
    return np.where(piled & (ends[0] < ends[1]), ends, [-np.inf, np.inf])


def check_bounds(bounds: Any, rewards: Floats) -> Floats | None:
    """Resolve the `bounds` argument, with None for "auto"."""
    if isinstance(bounds, str) and bounds == "auto":
        return None
    if bounds is None:
        return np.array([-np.inf, np.inf])
    ends = np.asarray(bounds)
    if ends.shape != (2,) or ends.dtype.kind not in "iuf" or not ends[0] < ends[1]:
        raise ValueError(f"bounds must be 'auto', None or a pair (low, high); got {bounds!r}.")
    if (outside := (rewards < ends[0]) | (rewards > ends[1])).any():
        raise ValueError(
            f"bounds are {ends[0]:g} and {ends[1]:g}, but {first_offender('y', rewards, outside)}."
        )
    return ends.astype(np.float64)
