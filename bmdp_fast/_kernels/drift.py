"""The evidence, for each moment of a stream, that errors of prediction have had a bias since."""

import math

import numpy as np

from bmdp_fast._kernels.jit import kernel
from bmdp_fast._kernels.types import Floats, Ints


@kernel
def next_signs(cells: Ints, n_cells: int, errors: Floats) -> Floats:
    """Return the sign of the next error in each step's cell, or zero if there is none."""
    signs, following = np.empty(len(cells)), np.zeros(n_cells)
    for step in range(len(cells) - 1, -1, -1):
        signs[step] = following[cells[step]]
        following[cells[step]] = np.sign(errors[step])
    return signs


@kernel
def bias_evidence(
    groups: Ints,
    n_groups: int,
    errors: Floats,
    directions: Floats,
    tolerances: Floats,
    noise: Floats,
    most_ratio: float,
) -> Floats:
    """Return, for each step, the log likelihood ratio that its group's excess is positive from it.

    A step's excess is ``direction * error - tolerance``, and it is left out if its direction is
    zero. The ratio is Student's. Its variance is at least the mean `noise`, the mean square of the
    group's earlier errors, and the squared mean over `most_ratio`.
    """
    evidence, earlier = np.zeros(len(groups)), np.empty(len(groups))
    sums = np.zeros((n_groups, 4))
    for step in range(len(groups)):
        own = sums[groups[step]]
        earlier[step] = own[1] / max(own[0], 1.0)
        own[0] += 1
        own[1] += errors[step] ** 2
    sums[:] = 0
    for step in range(len(groups) - 1, -1, -1):
        if directions[step] == 0:
            continue
        own, excess = sums[groups[step]], directions[step] * errors[step] - tolerances[step]
        own[0] += 1
        own[1] += excess
        own[2] += excess * excess
        own[3] += noise[step]
        if own[1] > 0:
            count, square = own[0], (own[1] / own[0]) ** 2
            spread = max(own[2] / count - square, own[3] / count, earlier[step])
            ratio = square / spread if square < most_ratio * spread else most_ratio
            evidence[step] = (count - 1) / 2 * math.log1p(ratio)
    return evidence
