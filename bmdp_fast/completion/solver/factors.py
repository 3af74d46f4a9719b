"""A fitted table of rewards, with its uncertainty.

    score(x, a) = u_x' v_a + b_x + c_a + phi(x)' W psi(a)
    reward(x, a) = center + scale * score(x, a)

For clicks the score is a logit: the mean reward is center + scale * sigmoid(score + e), where e
belongs to the cell alone. Under the log link it is center + scale * exp(score), or center less that
for costs.

The last row and column of a model hold no observation, and answer for unknown ids.
"""

from typing import Literal, NamedTuple

import numpy as np

from bmdp_fast._kernels.als import cell_variances
from bmdp_fast._kernels.logistic import mean_rates
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.features import FeatureTerm, products

HUBER = 2.0  # In noise deviations. At the usual 1.345, signal not yet fitted is muted as outliers.
# Past this many times Huber's threshold, a residual's pull fades instead of staying level.
# Otherwise a factor can gain by bending towards a few gross outliers.
GROSS = 2.0
OUTLIER = 4.0  # In noise deviations: Gaussian noise passes it once in 16,000 cells.
# The variance of a log mean counts up to this. A normal tail beyond it is not to be believed.
WIDEST_LOG = 2.0
LARGEST_LOG = 30.0  # Of a mean, over the overall one. It keeps weights within a float32.

Family = Literal["gaussian", "quasi", "tweedie"]


class Side(NamedTuple):
    """The posterior of (factors, offset) for each row, or for each column."""

    means: Floats
    covariances: Floats  # float32: they are the bulk of a model.

    def regressors(self) -> Floats:
        """Return (factors, 1): what the other side's (factors, offset) multiply."""
        regressors = self.means.copy()
        regressors[:, -1] = 1
        return regressors

    def plus(self, other: "Side") -> "Side":
        """Return the factors of both sides, which are independent, and the sum of their offsets."""
        first, size = self.means.shape[1] - 1, self.means.shape[1] + other.means.shape[1] - 1
        means = np.zeros((len(self.means), size))
        covariances = np.zeros((len(means), size, size), dtype=np.float32)
        for side, at in (
            (self, np.append(np.arange(first), size - 1)),
            (other, np.arange(first, size)),
        ):
            means[:, at] += side.means
            covariances[:, at[:, None], at] += side.covariances
        return Side(means, covariances)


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


class Dispersion(NamedTuple):
    """The variance of one reward under the quasi-likelihood, over ``scale**2``.

    It is ``level * rows[x] * columns[a] * mean**power``.
    """

    level: float
    power: float
    rows: Floats
    columns: Floats
    largest_pull: float = 0.0

    def variances(self, means: Floats, rows: Ints, columns: Ints) -> Floats:
        """Return the variances of rewards, given their standardised means."""
        variances = self.level * self.rows[rows] * self.columns[columns]
        return variances * means**self.power if self.power else variances

    def capped(self, pulls: Floats, precisions: Floats) -> Floats:
        """Cap residuals times precisions at `OUTLIER` deviations, but not below `largest_pull`.

        Where rewards are rare, each of them is many deviations, and none is an outlier.
        """
        caps = np.maximum(OUTLIER * np.sqrt(precisions), self.largest_pull)
        return pulls.clip(-caps, caps)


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
    dispersion: Dispersion | None = None  # None unless it has the quasi-likelihood.
    log_sign: int = 0  # Under the log link, 1 if rewards lie above `center` and -1 if below.
    ceiling: float | None = None  # Under the log link, the largest standardised mean fitted.

    @property
    def family(self) -> Family:
        """The kind of likelihood, for rewards that are not clicks."""
        return "tweedie" if self.log_sign else "gaussian" if self.dispersion is None else "quasi"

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

    def affine(self, slope: float, shift: float) -> "RewardModel":
        """Return a model whose scores are `slope` times these, plus `shift`."""
        stretch = np.append(np.ones(self.rank), slope)
        rows = Side(self.rows.means * slope, self.rows.covariances * np.float32(slope**2))
        spreads = self.columns.covariances * np.outer(stretch, stretch).astype(np.float32)
        columns, term = Side(self.columns.means * stretch, spreads), self.features
        columns.means[:, -1] += shift
        if term is not None:
            term = term._replace(
                left=term.left * slope,
                left_spread=term.left_spread * slope**2,
                coefficients=term.coefficients * slope,
                penalties=term.penalties / slope**2,
            )
        return self._replace(rows=rows, columns=columns, features=term)

    def plus(self, other: "RewardModel") -> "RewardModel":
        """Return this model with another's scores added. Both must have had the same features."""
        term = self.features
        if term is not None and other.features is not None:
            left, right, left_spread, right_spread = map(
                np.hstack, zip(term[:4], other.features[:4], strict=True)
            )
            coefficients = term.coefficients + other.features.coefficients
            penalties = 1 / (1 / term.penalties + 1 / other.features.penalties)
            term = FeatureTerm(left, right, left_spread, right_spread, coefficients, penalties)
        return self._replace(
            rows=self.rows.plus(other.rows),
            columns=self.columns.plus(other.columns),
            features=term,
            n_iter=self.n_iter + other.n_iter,
        )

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

    def standardised(self, rewards: Floats) -> Floats:
        """Return rewards as distances from `center`, in units of `scale`."""
        return (rewards - self.center) / (self.scale * (self.log_sign or 1))

    def slopes(self, scores: Floats, variances: Floats) -> Floats:
        """Return how fast standardised means grow with scores: under the log link, those means."""
        if not self.log_sign:
            return np.ones(len(scores))
        logs = scores + np.minimum(variances, WIDEST_LOG) / 2
        return np.exp(logs.clip(-LARGEST_LOG, LARGEST_LOG))

    def moments(self, scores: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """Return the mean and the variance of the mean rewards whose scores are normal."""
        if self.logistic:
            scores, variances = rate_moments(scores, variances + self.misfit)
        elif self.log_sign:
            means = self.slopes(scores, variances)
            # Real rewards level off, and an exponential does not. So beyond what was seen, means
            # keep their order but bend towards twice the ceiling.
            if self.ceiling is not None:
                high = means > self.ceiling
                means[high] = self.ceiling * (2 - self.ceiling / means[high])
            scores = self.log_sign * means
            variances = scores**2 * np.expm1(np.minimum(variances, WIDEST_LOG))
        return self.center + self.scale * scores, self.scale**2 * variances

    def lower_means(self, scores: Floats, variances: Floats, caution: float) -> Floats:
        """Return the mean rewards, lowered by `caution` posterior deviations of their scores."""
        if not caution:
            return self.moments(scores, variances)[0]
        scores = scores - (self.log_sign or 1) * caution * np.sqrt(variances + self.misfit)
        return self._replace(logit_misfit=0.0 if self.logistic else None).moments(
            scores, 0 * scores
        )[0]

    def predict(self, rows: Ints, columns: Ints) -> Floats:
        """Return the rewards of cells."""
        values = self.scores(rows, columns)
        if self.logistic or self.log_sign:
            return self.moments(values, self.score_variances(rows, columns))[0]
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
        if self.logistic or self.log_sign:
            return self.moments(self.scores(rows, columns), self.score_variances(rows, columns))[1]
        return self.score_variances(rows, columns) * self.scale**2

    def noise_scales(self, rewards: Floats, rows: Ints, columns: Ints) -> Floats:
        """Return the noise of cells that have these mean `rewards`, over `noise_variance`."""
        if self.dispersion is None:
            return np.ones(len(rows))
        means = np.maximum(self.standardised(rewards), np.exp(-LARGEST_LOG))
        variances = self.dispersion.variances(means, rows, columns)
        return variances / self.noise

    def working(self, cells: Cells, scores: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """Return the quasi-likelihood's residuals and their precisions, in units of the score."""
        assert self.dispersion is not None
        values, slopes = self.standardised(cells.means), self.slopes(scores, variances)
        precisions = count_precisions(cells.counts, self.misfit_share) * slopes**2
        precisions /= self.dispersion.variances(slopes, cells.rows, cells.columns)
        return values / slopes - 1 if self.log_sign else values - scores, precisions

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
        scores = self.scores(cells.rows, cells.columns)
        parts = self._variance_parts(cells.rows, cells.columns)
        if self.dispersion is None:
            precisions = count_precisions(cells.counts, self.misfit_share) / self.noise
            if self.robust:
                precisions = precisions * huber_shares(np.abs(self.surprises(cells)) / HUBER)
            pulls = (self.standardised(cells.means) - scores) * precisions
        else:
            residuals, precisions = self.working(cells, scores, parts.sum(axis=0))
            pulls = self.dispersion.capped(residuals * precisions, precisions)
        variances = (parts / (1 - np.minimum(parts * weights * precisions, 0.99))).sum(axis=0)
        return self.moments(scores - weights * pulls * variances, variances)
