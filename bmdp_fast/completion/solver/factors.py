"""A fitted table of rewards, with its uncertainty.

    score(x, a) = u_x' v_a + b_x + c_a + phi(x)' W psi(a)
    reward(x, a) = center + scale * score(x, a)

For clicks the score is a logit: the mean reward is center + scale * sigmoid(score + e), where e
belongs to the cell alone.

The last row and column of a model hold no observation, and answer for unknown ids.
"""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.als import GROSS, cell_variances
from bmdp_fast._kernels.logistic import mean_rates
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.features import FeatureTerm, products

HUBER = 2.0  # In noise deviations. At the usual 1.345, signal not yet fitted is muted as outliers.
OUTLIER = 4.0  # In noise deviations: Gaussian noise passes it once in 16,000 cells.


class Side(NamedTuple):
    """The posterior of (factors, offset) for each row, or for each column."""

    means: Floats
    covariances: Floats  # float32: they are the bulk of a model.

    def regressors(self) -> Floats:
        """Return (factors, 1): what the other side's (factors, offset) multiply."""
        regressors = self.means.copy()
        regressors[:, -1] = 1
        return regressors


def count_precisions(counts: Ints, misfit_share: float) -> Floats:
    """Return the precision of a mean of rewards over that of one. Misfit does not average out."""
    share = np.float32(misfit_share)
    return 1 / (share + (1 - share) / counts.astype(np.float32))


def huber_shares(excess: Floats) -> Floats:
    """Overwrite residuals, as multiples of Huber's threshold, with the weights that they keep."""
    np.maximum(excess, 1, out=excess)
    gross = np.flatnonzero(excess > GROSS)
    np.reciprocal(excess, out=excess)
    excess[gross] *= GROSS * excess[gross]
    return excess


def rate_moments(logits: Floats, variances: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the variance of rates whose logits are normal."""
    rates = np.empty(len(logits))
    mean_rates(logits, variances, rates)
    slopes = rates * (1 - rates)
    # Those of the beta distribution whose logit has that variance, to first order.
    return rates, slopes * slopes * variances / (1 + slopes * variances)


class RewardModel(NamedTuple):
    """The model above. `noise` is the variance of one reward about it, over ``scale**2``."""

    center: float
    scale: float
    rows: Side
    columns: Side
    features: FeatureTerm | None
    noise: float
    misfit_share: float
    robust: bool
    n_iter: int
    converged: bool
    logit_misfit: float | None = None  # The variance of e. None unless scores are logits.

    @property
    def rank(self) -> int:
        """The number of factors."""
        return self.rows.means.shape[1] - 1

    @property
    def logistic(self) -> bool:
        """Whether the scores are logits."""
        return self.logit_misfit is not None

    @property
    def misfit(self) -> float:
        """The variance of a cell's own logit."""
        return self.logit_misfit or 0.0

    @property
    def noise_variance(self) -> float:
        """The variance of one reward about the model."""
        return self.noise * self.scale**2

    def scores(self, rows: Ints, columns: Ints) -> Floats:
        """Return the scores of cells."""
        values = products(self.rows.means, self.columns.regressors(), rows, columns)
        values += self.columns.means[:, -1][columns]
        if self.features is not None:
            values += products(self.features.left, self.features.right, rows, columns)
        return values

    def score_variances(self, rows: Ints, columns: Ints) -> Floats:
        """Return the posterior variance of `scores`."""
        return self._variance_parts(rows, columns).sum(axis=0)

    def _rates(self, rows: Ints, columns: Ints) -> tuple[Floats, Floats]:
        variances = self.score_variances(rows, columns) + self.misfit
        return rate_moments(self.scores(rows, columns), variances)

    def predict(self, rows: Ints, columns: Ints) -> Floats:
        """Return the rewards of cells."""
        values = self._rates(rows, columns)[0] if self.logistic else self.scores(rows, columns)
        values *= self.scale
        values += self.center
        return values

    def _variance_parts(self, rows: Ints, columns: Ints) -> Floats:
        parts = np.zeros((3, len(rows)))
        cell_variances(self.rows.covariances, *self.columns, rows, columns, parts[0])
        cell_variances(self.columns.covariances, *self.rows, columns, rows, parts[1])
        if self.features is not None:
            parts[2] = products(*self.features[2:4], rows, columns)
        return parts

    def variance(self, rows: Ints, columns: Ints) -> Floats:
        """Return the posterior variance of `predict`, which leaves out the noise."""
        if self.logistic:
            return self._rates(rows, columns)[1] * self.scale**2
        return self.score_variances(rows, columns) * self.scale**2

    def surprises(self, cells: Cells) -> Floats:
        """Return the residuals of cells, in deviations of the noise in their means."""
        residuals = cells.means - self.predict(cells.rows, cells.columns)
        residuals *= np.sqrt(count_precisions(cells.counts, self.misfit_share))
        residuals /= np.sqrt(self.noise_variance)
        return residuals

    def leave_out(self, cells: Cells, weights: Floats) -> tuple[Floats, Floats]:
        """Return the mean and variance that each fitted cell would have, had it been left out.

        This is the leverage formula of linear regression, for each part of the model in turn.
        """
        fitted = self.predict(cells.rows, cells.columns)
        parts = self._variance_parts(cells.rows, cells.columns)
        pulls = weights * count_precisions(cells.counts, self.misfit_share) / self.noise
        if self.robust:
            pulls = pulls * huber_shares(np.abs(self.surprises(cells)) / HUBER)
        variances = (parts / (1 - np.minimum(parts * pulls, 0.99))).sum(axis=0)
        return fitted - (cells.means - fitted) * pulls * variances, variances * self.scale**2
