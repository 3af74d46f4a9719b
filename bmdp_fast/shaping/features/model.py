"""Rewards on features: a regression as the prior, and a table of what it leaves.

Landmarks among the revealed steps divide all steps into cells. Each cell tallies its rewards and
the regression's errors on them, made while they were held out. The gate adds to the regression the
posterior mean of its error in the cell, and abstains where the cell's own average would do nearly
as well. Far from every landmark nothing is known, and the variance is that of all rewards.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import clone
from sklearn.cluster import kmeans_plusplus
from sklearn.utils.validation import has_fit_parameter

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast._support.threads import spans
from bmdp_fast.completion.uncertainty.gate import CLEAR_GAIN, GatedRewards
from bmdp_fast.linalg.nearest import nearest_centres
from bmdp_fast.regression.blend import Blend, Candidate, Regressor, default_candidates, fit_blend
from bmdp_fast.regression.linear import BLOCK
from bmdp_fast.regression.shrinkage import shrink_means
from bmdp_fast.shaping.features.embedding import StepEmbedding
from bmdp_fast.shaping.features.steps import StepBatch
from bmdp_fast.shaping.gate import Estimates

MOST_CELLS = 256  # Every step is compared with every landmark, and each is a bump to regress on.
REWARDS_PER_CELL = 10  # Enough for a mean and a variance.
FAMILIAR = 0.99  # This share of the revealed steps counts as near a landmark. The rest are strays.
UNUSUAL = 3.0  # Deviations from the mean. A payout on under a tenth of the steps lies beyond.


class Located(NamedTuple):
    """For some steps: the regression, the cell, and from 0 to 1 how far outside it they lie."""

    prior: Floats
    cells: Ints
    novelty: Floats


class FeatureModel:
    """A fit to revealed steps.

    Attributes
    ----------
    embedding, blend : from steps to columns, and from those to the regression.
    landmarks, radius : the centres of the cells, and the squared distance that counts as near.
    centre : the mean of the rewards that were fitted.
    sums : [5, cell], the count, and the sum and the squares of the centred rewards and the errors.
    variance, mean_square : of all the rewards, and of all the errors.
    counts, corrections, noise : for each cell, its rewards, and the errors' mean and variance.
    """

    def __init__(
        self,
        embedding: StepEmbedding,
        blend: Blend,
        landmarks: Floats,
        radius: float,
        centre: float,
        sums: Floats,
    ) -> None:
        self.embedding, self.blend, self.landmarks = embedding, blend, landmarks
        self.radius, self.centre, self.sums = radius, centre, sums
        self._renew()

    @classmethod
    def fit(
        cls,
        steps: StepBatch,
        rewards: Floats,
        rng: np.random.Generator,
        *,
        regressor: Any = None,
        encoder: Any = None,
        weight_power: float = 0.0,
    ) -> tuple[Self, Ints, Floats]:
        """Fit steps in their order in time. Also return their cells, and their held-out errors."""
        embedding, widths = StepEmbedding.fit(steps, encoder, rng)
        matrix = embedding(steps)
        size = min(MOST_CELLS, 1 + len(matrix) // REWARDS_PER_CELL)
        sample = matrix[:: 1 + len(matrix) // (4 * BLOCK)]
        # Seeding by distance reaches the rarely visited places, which k-means would average away.
        landmarks, _ = kmeans_plusplus(sample, size, random_state=draw_seed(rng), n_local_trials=1)
        cells, distances = nearest_centres(matrix, landmarks)
        radius = max(float(np.quantile(distances, FAMILIAR)), 1e-6)
        weights = np.bincount(cells)[cells] ** -float(weight_power)
        candidates: list[Candidate] = [partial(_fit_clone, regressor)]
        if regressor is None:
            candidates = default_candidates(matrix, widths, landmarks)
        blend, held_out = fit_blend(candidates, matrix, rewards, weights / weights.mean(), rng)
        centre, errors = float(rewards.mean()), rewards - held_out
        sums = _sums(cells, rewards - centre, errors, size)
        model = cls(embedding, blend, landmarks, radius, centre, sums)
        return model, cells, errors - model.corrections[cells]

    def tally(self, cells: Ints, rewards: Floats, errors: Floats) -> None:
        """Add rewards that the regression has not seen, with its errors, and renew the gate."""
        self.sums += _sums(cells, rewards - self.centre, errors, len(self.landmarks))
        self._renew()

    def _renew(self) -> None:
        counts, sums, squares, error_sums, error_squares = self.sums
        self.counts, totals = counts, self.sums.sum(axis=1) / counts.sum()
        self.variance, self.mean_square = max(totals[2] - totals[1] ** 2, 0.0), totals[4]
        least = 1e-12 * (self.variance or self.centre**2 or 1.0)  # Rounding error.
        own = shrink_means(counts, sums, squares, cautious=True, least=least)
        left = shrink_means(counts, error_sums, error_squares, cautious=True, least=least)
        self._variances, self.noise = left.variances, left.noise
        # Shrunk by its own noise, a cell would keep its zeros and lose its rare large rewards.
        self.corrections = shrink_means(counts, error_sums, error_squares, least=least).means
        self._averages = self.centre + np.where(counts > 0, sums / np.maximum(counts, 1), own.means)
        # Noise is in both errors, so their difference is the variance that the regression removes.
        gains = own.variances + own.noise - left.variances - left.noise
        shares = self.counts / self.counts.sum()
        gain = shares @ gains
        # Less two standard errors, or a regression on mere noise would now and then be trusted.
        self._gain = max(gain - 2 * np.sqrt(shares**2 @ (gains - gain) ** 2), 0.0)

    def locate(self, steps: StepBatch) -> Located:
        """Return the regression and the cells of some steps."""
        found = Located(*(np.empty(len(steps), dtype=kind) for kind in (float, np.intp, float)))
        for start, stop in spans(len(steps), BLOCK):
            matrix = self.embedding(steps[start:stop])
            found.cells[start:stop], distances = nearest_centres(matrix, self.landmarks)
            found.novelty[start:stop] = -np.expm1(np.minimum(1 - distances / self.radius, 0))
            found.prior[start:stop] = self.blend.predict(matrix, found.novelty[start:stop])
        return found

    def strata(self, steps: StepBatch) -> Ints:
        """Return the cells, each split in two by whether an unusual reward is predicted."""
        prior, cells, _ = self.locate(steps)
        return 2 * cells + ((prior - self.centre) ** 2 > UNUSUAL**2 * self.variance)

    def estimate(self, steps: StepBatch) -> Estimates:
        """Return what is known of some steps."""
        prior, cells, novelty = self.locate(steps)
        near = 1 - novelty
        rewards = (prior + self.corrections[cells]).clip(*self.blend.bounds)
        variances = near * self._variances[cells] + novelty * self.variance
        abstained = variances >= CLEAR_GAIN * (variances + near * self._gain)
        blended = GatedRewards(rewards, np.sqrt(variances), abstained)
        counts, averages = near * self.counts[cells], self._averages[cells]
        return Estimates(blended, prior, blended.std, averages, counts, self.noise[cells])


def _sums(cells: Ints, centred: Floats, errors: Floats, n_cells: int) -> Floats:
    terms = None, centred, centred**2, errors, errors**2
    return np.array([np.bincount(cells, term, n_cells) for term in terms], dtype=np.float64)


def _fit_clone(regressor: Any, matrix: Floats, rewards: Floats, weights: Floats) -> Regressor:
    fitted = clone(regressor, safe=False)
    options = {"sample_weight": weights} if has_fit_parameter(fitted, "sample_weight") else {}
    fitted.fit(matrix, rewards, **options)
    return fitted
