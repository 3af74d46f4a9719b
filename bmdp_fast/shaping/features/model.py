"""Rewards on features: a regression as the prior, and a table of what it leaves.

Landmarks among the revealed steps divide all steps into cells. Each cell tallies its rewards and
the regression's errors on them, made while they were held out. The gate adds to the regression the
posterior mean of its error in the cell, and abstains where the cell's own average would do nearly
as well. Far from every landmark nothing is known, and the variance is that of all rewards.
"""

from typing import Any, NamedTuple

import numpy as np
from sklearn.cluster import kmeans_plusplus

from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast._support.threads import spans
from bmdp_fast.completion.uncertainty.gate import CLEAR_GAIN
from bmdp_fast.shaping.features.embedding import StepEmbedding
from bmdp_fast.shaping.features.regressors import (
    BLOCK,
    default_regressors,
    fit_blend,
    squared_distances,
)
from bmdp_fast.shaping.features.steps import StepBatch

MOST_CELLS = 256
REWARDS_PER_CELL = 10
FAMILIAR = 0.99  # This share of the revealed steps counts as near a landmark.
UNUSUAL = 3.0  # Deviations of the rewards, between a prediction and their mean.
POOLED = 5  # Imagined rewards with the overall noise, in each cell's estimate of its own.


class Located(NamedTuple):
    """For some steps: the regression, the cell, and from 0 to 1 how far outside it they lie."""

    prior: Floats
    cells: Ints
    novelty: Floats


class Estimates(NamedTuple):
    """All that the gate knows of some steps."""

    rewards: Floats
    std: Floats
    abstained: Bools
    prior: Floats
    averages: Floats  # Of the cell's own rewards.
    counts: Floats
    noise: Floats  # The variance of one reward about `rewards`, apart from `std`.


class FeatureModel:
    """A fit to revealed steps, in their order in time.

    Attributes
    ----------
    variance : float
        Of the rewards.
    errors : ndarray
        The regression's error on each reward that it was fitted to, when that was held out.
    counts, noise : ndarray
        For each cell, its rewards and the variance of the errors in it.
    """

    def __init__(
        self,
        steps: StepBatch,
        rewards: Floats,
        rng: np.random.Generator,
        *,
        regressor: Any = None,
        encoder: Any = None,
        weight_power: float = 0.0,
    ) -> None:
        self._features = StepEmbedding(steps, encoder, rng)
        table = self._features(steps)
        size = min(MOST_CELLS, 1 + len(table) // REWARDS_PER_CELL)
        sample = table[:: 1 + len(table) // (4 * BLOCK)]
        # Seeding by distance reaches the rarely visited places, which k-means would average away.
        self._landmarks, _ = kmeans_plusplus(
            sample, size, random_state=draw_seed(rng), n_local_trials=1
        )
        cells, distances = self._nearest(table)
        self._radius = max(float(np.quantile(distances, FAMILIAR)), 1e-6)
        weights = np.bincount(cells)[cells] ** -float(weight_power)
        candidates = [regressor]
        if regressor is None:
            candidates = default_regressors(table, self._features.widths, self._landmarks, rng)
        self._blend, held_out = fit_blend(candidates, table, rewards, weights / weights.mean())
        self.errors = rewards - held_out
        self._centre, self._sums = float(rewards.mean()), np.zeros((5, size))
        self.tally(cells, rewards, self.errors)

    def _nearest(self, table: Floats) -> tuple[Ints, Floats]:
        cells, least = np.empty(len(table), dtype=np.intp), np.empty(len(table))
        for start, stop in spans(len(table), BLOCK):
            distances = squared_distances(table[start:stop], self._landmarks)
            cells[start:stop] = distances.argmin(axis=1)
            least[start:stop] = distances[np.arange(stop - start), cells[start:stop]]
        return cells, least

    def tally(self, cells: Ints, rewards: Floats, errors: Floats) -> None:
        """Add rewards that the regression has not seen, with its errors, and renew the gate."""
        centred = rewards - self._centre
        for row, values in enumerate((None, centred, centred**2, errors, errors**2)):
            self._sums[row] += np.bincount(cells, values, len(self._landmarks))
        self.counts, totals = self._sums[0], self._sums.sum(axis=1) / self._sums[0].sum()
        self.variance, self.mean_square = max(totals[2] - totals[1] ** 2, 0.0), totals[4]
        least = 1e-12 * (self.variance or self._centre**2 or 1.0)
        own, own_variances, own_noise = _shrink(self._sums[:3], least)
        self._corrections, self._variances, self.noise = _shrink(self._sums[[0, 3, 4]], least)
        self._averages = self._centre + np.where(
            self.counts > 0, self._sums[1] / np.maximum(self.counts, 1), own
        )
        # Noise is in both errors, so their difference is the variance that the regression removes.
        gains = own_variances + own_noise - self._variances - self.noise
        shares = self.counts / self.counts.sum()
        gain = shares @ gains
        self._gain = max(gain - 2 * np.sqrt(shares**2 @ (gains - gain) ** 2), 0.0)

    def locate(self, steps: StepBatch) -> Located:
        """Return the regression and the cells of some steps."""
        found = Located(*(np.empty(len(steps), dtype=kind) for kind in (float, np.intp, float)))
        for start, stop in spans(len(steps), BLOCK):
            table = self._features(steps[start:stop])
            found.cells[start:stop], distances = self._nearest(table)
            found.novelty[start:stop] = -np.expm1(np.minimum(1 - distances / self._radius, 0))
            found.prior[start:stop] = self._blend.predict(table, found.novelty[start:stop])
        return found

    def strata(self, steps: StepBatch) -> Ints:
        """Return the cells, each split in two by whether an unusual reward is predicted."""
        prior, cells, _ = self.locate(steps)
        return 2 * cells + ((prior - self._centre) ** 2 > UNUSUAL**2 * self.variance)

    def estimate(self, steps: StepBatch) -> Estimates:
        """Return the gated rewards of some steps."""
        prior, cells, novelty = self.locate(steps)
        near = 1 - novelty
        rewards = (prior + self._corrections[cells]).clip(*self._blend.bounds)
        variances = near * self._variances[cells] + novelty * self.variance
        abstained = variances >= CLEAR_GAIN * (variances + near * self._gain)
        own = self._averages[cells], near * self.counts[cells], self.noise[cells]
        return Estimates(rewards, np.sqrt(variances), abstained, prior, *own)


def _shrink(tallies: Floats, least: float) -> tuple[Floats, Floats, Floats]:
    """Return the posterior mean and variance of each cell's mean, and the noise about it.

    The prior is normal about zero, with the variance that the cells' means show beyond their noise.
    """
    counts, sums, squares = tallies
    held, freedom = counts > 0, np.maximum(counts - 1, 0)
    means = sums / np.maximum(counts, 1)
    within = np.maximum(squares - sums * means, 0)
    pooled = within.sum() / max(freedom.sum(), 1)
    noise = np.maximum((within + POOLED * pooled) / (freedom + POOLED), least)
    excess, shares = (means**2 - noise / np.maximum(counts, 1))[held], counts[held] / counts.sum()
    # One standard error more, since few cells cannot prove that there is no misfit.
    prior = max(shares @ excess, 0) + np.sqrt(shares**2 @ excess**2) + least
    variances = 1 / (1 / prior + counts / noise)
    return variances * sums / noise, variances, noise
