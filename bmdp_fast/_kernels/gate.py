"""Blending a completed reward with a cell's own observations, and recording new ones."""

import math

from bmdp_fast._kernels.jit import kernel
from bmdp_fast._kernels.types import Floats, Ints


@kernel
def blend_cells(
    completed: Floats,
    variances: Floats,
    counts: Floats,
    means: Floats,
    noise: float,
    misfits: Floats,
    shares: Floats,
    estimates: Floats,
    spreads: Floats,
) -> None:
    """Set the posterior mean and deviation of each cell's true mean.

    Its prior is a mixture: with probability ``shares[k]``, normal about `completed` with variance
    ``variances + misfits[k]``. Its own mean has variance ``noise / counts``.
    """
    for cell in range(len(estimates)):
        count = counts[cell]
        gap = means[cell] - completed[cell] if count else 0.0
        # Likelihoods are relative to the widest part's, so that a far gap cannot underflow them.
        widest = count / (count * (variances[cell] + misfits[-1]) + noise)
        total, first, second = 0.0, 0.0, 0.0
        for k in range(len(misfits)):
            prior = variances[cell] + misfits[k]
            own = noise / (count * prior + noise)
            precision = count / (count * prior + noise)
            weight = shares[k] * math.sqrt(own) * math.exp(0.5 * gap * gap * (widest - precision))
            total += weight
            first += weight * own
            second += weight * (own * prior + (own * gap) ** 2)
        pull = first / total * gap
        estimates[cell] = completed[cell] + gap - pull
        spreads[cell] = math.sqrt(max(second / total - pull * pull, 0.0))


@kernel
def record_steps(
    cells: Ints,
    rewards: Floats,
    visits: Floats,
    tallies: Floats,
    unit: float,
    growth: float,
    earlier: Floats,
) -> float:
    """Count visits and tally revealed rewards, and return the new `unit`.

    Rather than decay every count at each step, the worth of a visit, `unit`, grows by `growth`.
    ``tallies[:, cell]`` is a count, a mean and the squares about it. Each revealed reward's
    column of `earlier` gets its cell's count and mean, as they were before it.
    """
    n_revealed = 0
    for step in range(len(cells)):
        cell, reward = cells[step], rewards[step]
        unit *= growth
        if unit > 1e200:
            for other in range(len(visits)):
                visits[other] /= unit
            unit = 1.0
        visits[cell] += unit
        if not math.isnan(reward):
            earlier[0, n_revealed], earlier[1, n_revealed] = tallies[0, cell], tallies[1, cell]
            n_revealed += 1
            tallies[0, cell] += 1
            gap = reward - tallies[1, cell]
            tallies[1, cell] += gap / tallies[0, cell]
            tallies[2, cell] += gap * (reward - tallies[1, cell])
    return unit
