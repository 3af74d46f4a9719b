"""Alternating least squares, in a variational form that learns its own regularisation.

A likelihood supplies a working target and a weight for each cell, and renews them after each sweep.
Rows share one Gaussian prior and columns another, both re-estimated as well. Learning their full
means and covariances makes the fit blind to how scale and rotation are split between the sides,
which removes the slowest modes of plain ALS; over-relaxation shortens the rest. A factor that the
data do not support shrinks to nothing, and is dropped.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from bmdp_fast._kernels.als import learn_prior
from bmdp_fast._kernels.types import Bools, Floats
from bmdp_fast.completion.convex.admm import row_starts
from bmdp_fast.completion.solver.factors import GROSS, RewardModel, Side, huber_shares
from bmdp_fast.completion.solver.features import FeatureRegression, FixedTerm
from bmdp_fast.completion.solver.likelihoods import Likelihood, Sweep
from bmdp_fast.linalg.alternating import Alternation, Loss

LEAST_SIGNAL = 0.01  # A factor whose estimates explain less of its prior variance is all prior.
# Shrinkage leaves a factor that is just detectable with about this share of its squares.
EDGE = 0.1
LONE = 0.8  # With this share of a factor in one column, the others can hardly inform it.


class Prior(NamedTuple):
    """The distribution of (factors, offset) on one side, and the spread of their estimates."""

    mean: Floats
    covariance: Floats
    explained: Floats

    def natural(self) -> Floats:
        """Return the precision, above a last row of precision times mean."""
        size = len(self.mean)
        natural = np.eye(size + 1, size)
        natural[size] = self.mean
        # On matrices this small, NumPy's and SciPy's wrappers take far longer than LAPACK.
        return _checked(*lapack.dgesv(self.covariance, natural.T)[2:]).T

    def hastened(self, last: "Prior", floor: float) -> "Prior":
        """Take MacKay's step in the offsets' variance, which has the same fixed point as EM's.

        EM crawls where each row has little information, as with clicks. `floor` is the part of
        the variance that was added by fiat.
        """
        old, new, explained = (
            last.covariance[-1, -1],
            self.covariance[-1, -1],
            self.explained[-1, -1],
        )
        explained += floor
        expected = old - (new - explained)
        if expected <= 1e-6 * old:
            return self
        scales = np.ones(len(self.mean))
        wanted = min(max(old * explained / expected, min(new, old / 2)), max(new, 2 * old))
        scales[-1] = (wanted / new) ** 0.5
        return self._replace(covariance=self.covariance * np.outer(scales, scales))


class Sweeper:
    """The state of one fit, on the scale of the likelihood's targets.

    Unless it may `learn`, the noise, the rank and the spread of the priors stay those of `start`.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        start: RewardModel,
        designs: tuple[Any, Any] | None,
        n_jobs: int | None,
        *,
        learn: bool = True,
    ) -> None:
        self.likelihood, self.start, self.learn = likelihood, start, learn
        self.cells = cells = likelihood.cells
        self.sides = [Side(*map(np.copy, side)) for side in (start.rows, start.columns)]
        self.shape = (len(start.rows.means), len(start.columns.means))
        self.offsets = row_starts(cells.rows, self.shape[0])
        self.alternation = Alternation(self.offsets, cells.columns, self.shape[1], n_jobs)
        self.seen = [self.offsets[1:] > self.offsets[:-1], np.zeros(self.shape[1], dtype=bool)]
        self.seen[1][cells.columns] = True
        self.n_seen = [int(np.count_nonzero(seen)) for seen in self.seen]
        self.priors = [self._first_prior(0), self._first_prior(1)]
        self.rows_only = False
        self.regression: FeatureRegression | FixedTerm | None = None
        if designs is not None:
            self.regression = FeatureRegression(designs, cells.rows, cells.columns, self.shape)
            if start.features is not None:
                self.regression.resume(start.features)
            self._fit_features()
        elif start.features is not None:
            self.regression = FixedTerm(start.features, cells.rows, cells.columns)
        self.n_iter = 0

    @property
    def rank(self) -> int:
        """The number of factors at present."""
        return self.sides[0].means.shape[1] - 1

    @property
    def targets(self) -> Floats:
        """What the features leave for the factors and offsets to explain."""
        targets = self.likelihood.targets
        return targets if self.regression is None else targets - self.regression.values

    def _first_prior(self, side: int) -> Prior:
        (means, covariances), seen, size = self.sides[side], self.seen[side], self.rank + 1
        totals, own = np.empty((2 * size + 2, size)), means[seen]
        totals[:size] = covariances.sum(axis=0, where=seen[:, None, None], dtype=np.float64)
        totals[size:-2], totals[-2], totals[-1] = own.T @ own, own.sum(axis=0), len(own)
        return self._learn_prior(totals, np.zeros((size + 1, size)))[0]

    def _learn_prior(self, totals: Floats, natural: Floats) -> tuple[Prior, float]:
        """Return the prior that a side's posteriors show, and how many parameters were fitted."""
        size = natural.shape[1]
        prior = Prior(np.empty(size), np.empty((size, size)), np.empty((size, size)))
        # Without the floor, a variance of zero could never recover.
        return prior, learn_prior(totals, self.likelihood.least_offset_squares, natural, *prior)

    def current_residuals(self) -> Floats:
        """Return the residuals of the model as it stands."""
        model = self.start._replace(rows=self.sides[0], columns=self.sides[1], features=None)
        fitted = model.scores(self.cells.rows, self.cells.columns)
        return np.subtract(self.targets, fitted, out=fitted)

    def robust_weights(self, residuals: Floats) -> Floats:
        """Return the weights that turn the squared loss into Huber's, if it has a bound."""
        likelihood = self.likelihood
        if likelihood.huber_bound == np.inf:
            return likelihood.weights
        return likelihood.weights * huber_shares(
            np.abs(residuals) * likelihood.inverse_spreads / likelihood.huber_bound
        )

    def matrix(self, entries: Floats) -> Any:
        """View one number per cell as a sparse matrix."""
        return sp.csr_array((entries, self.cells.columns, self.offsets), shape=self.shape)

    def _fit_features(self) -> None:
        if isinstance(self.regression, FeatureRegression):
            residuals = self.current_residuals()
            precisions = self.robust_weights(residuals) / self.likelihood.noise
            self.regression.update(residuals, precisions, self.likelihood.reach, learn=self.learn)

    def posterior(self) -> tuple[Floats, Floats]:
        """Return the mean and the variance of the model at each cell."""
        fitted, variances = self.alternation.posterior(self.sides[0], self.sides[1])
        if self.regression is not None:
            fitted += self.regression.values
            variances += self.regression.spreads()
        return fitted, variances

    def hold_columns(self, row_prior: Prior) -> None:
        """From now on, solve the rows alone, under this prior."""
        # The columns are not solved, and the spread of their own values may be singular.
        self.rows_only, self.priors = True, [row_prior, row_prior]

    def shift(self, step: float) -> None:
        """Add `step` to every cell."""
        self.sides[1].means[:, -1] += step
        self.priors[1].mean[-1] += step

    def sweep(self, relax: float) -> float:
        """Update everything once. Return how far the fit moves, as the likelihood measures it."""
        likelihood, n_cells = self.likelihood, len(self.cells.rows)
        priors = [prior.natural() for prior in self.priors[: 1 if self.rows_only else 2]]
        loss = Loss(
            self.targets,
            likelihood.weights,
            likelihood.inverse_spreads,
            float(likelihood.huber_bound),
            GROSS,
            float(likelihood.noise),
        )
        sides = self.sides[0], self.sides[1]
        squares, kept, change, totals = self.alternation.sweep(
            loss, sides, priors, relax, likelihood.reach
        )
        if self.rows_only:
            return likelihood.update(
                Sweep(0, 0, change / n_cells, self.posterior, None), learn=False
            )
        self._fit_features()
        self.n_iter += 1
        (rows, by_rows), (columns, by_columns) = map(self._learn_prior, totals, priors)
        # Each parameter that the data determine takes one cell's worth of noise from the residuals.
        found, freedom = [rows, columns], by_rows + by_columns
        freedom += 0 if self.regression is None else self.regression.freedom
        if not self.learn:
            found = [self.priors[side]._replace(mean=found[side].mean) for side in (0, 1)]
        elif likelihood.hasten:
            floor = likelihood.least_offset_squares
            found = [found[at].hastened(self.priors[at], floor / self.n_seen[at]) for at in (0, 1)]
        self.priors = found
        report = squares / kept, freedom / n_cells, change / n_cells
        return likelihood.update(Sweep(*report, self.posterior, self.shift), learn=self.learn)

    def prune(self, at_most: int, *, settled: bool) -> None:
        """Drop the factors that have faded, and the weakest of those beyond `at_most`.

        New factors need some sweeps to grow, so weak ones go only once the fit has `settled`.
        """
        if not self.rank or not self.learn:
            return
        (_, row_spread, row_signal), (_, column_spread, column_signal) = self.priors
        strengths, to_rows, status = lapack.dsygv(column_spread[:-1, :-1], row_spread[:-1, :-1], 2)
        # In these coordinates the factors are uncorrelated on both sides.
        to_columns = row_spread[:-1, :-1] @ _checked(to_rows, status)
        signal = (to_rows.T @ row_signal[:-1, :-1] @ to_rows).diagonal()
        signal = signal * (to_columns.T @ column_signal[:-1, :-1] @ to_columns).diagonal()
        # A factor can be told from noise once its sum of squares passes noise * sqrt(n * m).
        edge = self.likelihood.noise * (self.n_seen[0] * self.n_seen[1]) ** 0.5
        least = (EDGE if settled else 1e-6) * edge / self.likelihood.total_weight
        alive = signal > np.maximum(LEAST_SIGNAL * strengths, max(least, 1e-9 * strengths[-1]))
        if self.likelihood.uneven:
            alive &= ~self._lone(0, to_rows) & ~self._lone(1, to_columns)
        if (rank := min(at_most, np.count_nonzero(alive))) == self.rank:
            return
        kept = np.argsort(-signal * alive)[:rank]
        centres = [prior.mean[:-1] for prior in self.priors]
        for side, rotation in enumerate((to_rows, to_columns)):
            # Centre the factors first, moving what their means explain into the offsets.
            change = np.zeros((len(rotation) + 1, len(kept) + 1))
            change[:-1, :-1], change[:, -1] = rotation[:, kept], [*centres[1 - side], 1]
            shift = np.append(centres[side], 0) @ change
            shift[-1] /= 2
            (means, covariances), prior = self.sides[side], self.priors[side]
            narrow = change.astype(np.float32)
            self.sides[side] = Side(means @ change - shift, narrow.T @ covariances @ narrow)
            self.priors[side] = Prior(
                prior.mean @ change - shift, *(change.T @ spread @ change for spread in prior[1:])
            )

    def _lone(self, side: int, rotation: Floats) -> Bools:
        """Flag the factors that one row, or one column, has to itself. They are only its noise."""
        codes = (self.cells.rows, self.cells.columns)[side]
        weights = np.bincount(codes, self.likelihood.weights, self.shape[side])
        loadings = self.sides[side].means[:, :-1] @ rotation
        squares = weights[:, None] * (loadings - weights @ loadings / weights.sum()) ** 2
        return squares.max(axis=0) > LONE * squares.sum(axis=0)

    def widen(self, directions: Floats, variance: float) -> None:
        """Add factors along column `directions`, expected to explain `variance` between them."""
        old, extra = self.rank, directions.shape[1]
        sizes = np.sqrt((directions[self.seen[1]] ** 2).mean(axis=0))
        kept = np.append(np.arange(old), old + extra)
        for side, spread in enumerate((variance / extra, 1.0)):
            means = np.zeros((self.shape[side], old + extra + 1))
            means[:, kept] = self.sides[side].means
            covariances = np.zeros((*means.shape, means.shape[1]), dtype=np.float32)
            if side:
                means[:, old:-1] = directions / np.where(sizes > 0, sizes, 1)
                covariances[:, kept[:, None], kept] = self.sides[side].covariances
            self.sides[side] = Side(means, covariances)
            mean, covariance = np.zeros(means.shape[1]), spread * np.eye(means.shape[1])
            mean[kept], covariance[kept[:, None], kept] = self.priors[side][:2]
            self.priors[side] = Prior(mean, covariance, covariance)

    def model(self, *, converged: bool) -> RewardModel:
        """Return the fit. The sweeper must not be used afterwards."""
        for (means, covariances), seen, prior in zip(
            self.sides, self.seen, self.priors, strict=True
        ):
            # A prior learned from a few rows says little about the offset of another.
            means[~seen], covariances[~seen] = prior.mean, prior.covariance
            covariances[~seen, -1, -1] += 1 / float(np.count_nonzero(seen)) ** 2
        regression = self.regression
        model = self.start._replace(
            rows=self.sides[0],
            columns=self.sides[1],
            features=regression.term() if isinstance(regression, FeatureRegression) else None,
            n_iter=self.n_iter,
            converged=converged,
        )
        return self.likelihood.finish(model)


def _checked(result: Floats, status: int) -> Floats:
    if status:
        raise np.linalg.LinAlgError("The covariance of the factors is singular.")
    return result
