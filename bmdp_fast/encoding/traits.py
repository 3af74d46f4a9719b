"""Finding the columns that stay the same throughout each episode, and matter to nothing.

Such a trait, as a patient's ward may be, predicts its own next value perfectly. So it would take
the codes of any method that keeps what is predictable. A trait is kept only if it tells something
that the changing columns do not: of the action, the reward, the ending or those columns' next
values. The test is a score test for each such effect, with the errors of nearby steps pooled.
"""

import numpy as np
from scipy.special import ndtri

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.encoding.codebook import group_sums
from bmdp_fast.encoding.pairs import Pairs
from bmdp_fast.regression.linear import fit_ridge

LEVEL = 0.01  # The chance of keeping a trait that matters to nothing.
RUN = 32  # Consecutive steps that count as one observation, since their errors are alike.


def constant_columns(now: Array, later: Array) -> Bools:
    """Flag the columns that no step changes. A value that goes missing is no change."""
    return np.count_nonzero((now < later) | (now > later), axis=0) == 0


def telling_traits(
    traits: Floats, now: Floats, later: Floats, pairs: Pairs, offsets: Ints
) -> Bools:
    """Flag the `traits` that matter, beside the other inputs `now` and one step `later`."""
    starts = offsets[np.searchsorted(offsets, pairs.rows, side="right") - 1]
    runs = np.unique(pairs.rows - (pairs.rows - starts) % RUN, return_inverse=True)[1]
    n_runs, n_groups = int(runs.max()) + 1, int(pairs.groups.max()) + 1
    traits = group_sums(runs, traits - traits.mean(axis=0), n_runs) / np.bincount(runs)[:, None]

    def misses(inputs: Floats, targets: Floats) -> Floats:
        return targets - fit_ridge(inputs, targets).predict(inputs)

    def scores(sums: Floats) -> Floats:
        # The floor keeps what rounding leaves of a perfect fit from counting as an effect.
        return np.abs(traits.T @ sums) / np.sqrt(np.square(traits).T @ np.square(sums) + 1e-6)

    later = np.where(pairs.endings[:, None], now, later)
    targets = np.column_stack([pairs.rewards, pairs.endings, later])
    found = [scores(group_sums(runs, misses(now, np.eye(n_groups)[pairs.groups]), n_runs))]
    pooled = np.zeros((n_runs, 2 + 3 * now.shape[1]))
    for group in np.unique(pairs.groups):
        own = pairs.groups == group
        errors = misses(now[own], targets[own])
        # A trait may also decide how another column bears on the reward or the ending.
        effects = np.hstack([errors, errors[:, :1] * now[own], errors[:, 1:2] * now[own]])
        sums = group_sums(runs[own], effects, n_runs)
        found.append(scores(sums))
        pooled += sums
    every = np.hstack([*found, scores(pooled)])
    return every.max(axis=1) > -ndtri(LEVEL / 2 / every.size)
