"""The means of groups, shrunk towards zero by how far the groups are seen to differ.

This is the one-way random effects model, fitted by moments. To shrink towards anything else, tally
the residuals from it.
"""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Floats

POOLED = 5  # Imagined values with the overall noise, so that two equal values do not show none.


class ShrunkMeans(NamedTuple):
    """The posterior of each group's mean.

    Attributes
    ----------
    means, variances : the posterior's.
    noise : the variance of one value about its group's mean.
    weights : from 0 to 1, the share that the group's own average has in `means`.
    """

    means: Floats
    variances: Floats
    noise: Floats
    weights: Floats


def shrink_means(
    counts: Array, sums: Array, squares: Array, *, cautious: bool = False, least: float = 0.0
) -> ShrunkMeans:
    """Shrink groups of values, given the number, the sum and the sum of squares of each.

    With `cautious`, each group has a noise of its own, and the groups are taken to differ by one
    standard error more than they are seen to, since a few groups cannot prove that they are alike.
    Neither the noise nor the variance between the groups is taken to be under `least`.
    """
    n_values, freedom = max(counts.sum(), 1), np.maximum(counts - 1, 0)
    averages = sums / np.maximum(counts, 1)
    within = np.maximum(squares - sums * averages, 0)
    # If no group has two values, nothing tells the groups' differences from noise.
    pooled = within.sum() / freedom.sum() if freedom.any() else squares.sum() / n_values
    noise = (within + POOLED * pooled) / (freedom + POOLED) if cautious else pooled
    noise = np.broadcast_to(np.maximum(noise, least), counts.shape)
    excess = (counts * averages**2 - noise * (counts > 0)) / n_values
    between = max(excess.sum(), 0) + cautious * np.linalg.norm(excess) + least
    total = counts * between + noise
    weights = np.divide(counts * between, total, out=np.zeros(counts.shape), where=total > 0)
    return ShrunkMeans(weights * averages, (1 - weights) * between, noise, weights)
