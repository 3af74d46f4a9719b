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

from bmdp_fast._kernels.als import (
    cell_posteriors,
    moment_width,
    pack_moments,
    scratch,
    solve_columns,
    sweep_rows,
)
from bmdp_fast._kernels.lanes import aligned_zeros
from bmdp_fast._kernels.types import Bools, Floats
from bmdp_fast._support.threads import thread_map
from bmdp_fast.completion.convex.admm import row_starts
from bmdp_fast.completion.solver.factors import RewardModel, Side, huber_shares
from bmdp_fast.completion.solver.features import FeatureRegression, FixedTerm
from bmdp_fast.completion.solver.likelihoods import Likelihood, Sweep

LEAST_SIGNAL = 0.01  # A factor whose estimates explain less of its prior variance is all prior.
EDGE = (
    0.1  # Shrinkage leaves a factor that is just detectable with about this share of its squares.
)
LONE = 0.8  # With this share of a factor in one column, the others can hardly inform it.
CELLS_PER_CHUNK = 40_000  # With fewer, handing a chunk to a thread costs more than it saves.
MAX_CHUNKS = 16  # Each has its own copy of the columns' sums.


class Prior(NamedTuple):
    """The distribution of (factors, offset) on one side, and the spread of their estimates."""

    mean: Floats
    covariance: Floats
    explained: Floats

    def natural(self) -> Floats:
        """Return the precision, above a last row of precision times mean."""
        precision = np.linalg.inv(self.covariance)
        precision = (precision + precision.T) / 2
        return np.vstack([precision, precision @ self.mean])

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
        self.likelihood, self.start, self.n_jobs, self.learn = likelihood, start, n_jobs, learn
        self.cells = cells = likelihood.cells
        self.sides = [Side(*map(np.copy, side)) for side in (start.rows, start.columns)]
        self.shape = (len(start.rows.means), len(start.columns.means))
        self.offsets = row_starts(cells.rows, self.shape[0])
        self.starts = self.offsets.astype(np.int64)
        self.seen = [np.diff(self.starts) > 0, np.zeros(self.shape[1], dtype=bool)]
        self.seen[1][cells.columns] = True
        self.residuals = np.zeros(len(cells.rows), dtype=np.float32)
        self.priors = [self._estimate_prior(0), self._estimate_prior(1)]
        self.rows_only = False
        self.regression: FeatureRegression | FixedTerm | None = None
        if designs is not None:
            self.regression = FeatureRegression(designs, cells.rows, cells.columns, self.shape)
            if start.features is not None:
                self.regression.resume(start.features)
            self._fit_features()
        elif start.features is not None:
            self.regression = FixedTerm(start.features, cells.rows, cells.columns)
        # The chunks depend on the data alone, so that the sums do not depend on the threads.
        size = len(cells.rows)
        worthwhile = min(size // CELLS_PER_CHUNK, size // self.shape[1] // 8)
        n_chunks = 2 ** int(np.log2(np.clip(worthwhile, 1, MAX_CHUNKS)))
        cuts = np.searchsorted(self.starts, np.arange(n_chunks) * size / n_chunks)
        self.chunks = list(zip(cuts.tolist(), [*cuts[1:].tolist(), self.shape[0]], strict=True))
        self.longest_row = int(np.diff(self.starts).max())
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

    def _estimate_prior(self, side: int, covariance_sum: Floats | None = None) -> Prior:
        (means, covariances), seen = self.sides[side], self.seen[side]
        if covariance_sum is None:
            covariance_sum = covariances.sum(axis=0, where=seen[:, None, None], dtype=np.float64)
        count = np.count_nonzero(seen)
        mean = seen @ means / count
        explained = _scatter(means, seen, mean) / count
        covariance = explained + covariance_sum / count
        # Without this, a variance of zero could never recover.
        covariance[-1, -1] += self.likelihood.least_offset_squares / count
        covariance.flat[:: len(mean) + 1] *= 1 + 1e-9
        return Prior(mean, covariance, explained)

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

    def _column_moments(self) -> Floats:
        moments = aligned_zeros(self.shape[1], moment_width(self.rank + 1))
        pack_moments(*self.sides[1], scratch(self.rank + 1), moments)
        return moments

    def posterior(self) -> tuple[Floats, Floats]:
        """Return the mean and the variance of the model at each cell."""
        (means, covariances), moments = self.sides[1], self._column_moments()
        squares = means[:, -1] ** 2 + covariances[:, -1, -1]
        fitted, variances = np.empty((2, len(self.residuals)))
        data: Any = self.starts, self.cells.columns, moments, squares, *self.sides[0]

        def fill(chunk: tuple[int, int]) -> None:
            work = scratch(self.rank + 1), aligned_zeros(1, moments.shape[1])[0]
            arguments: Any = *chunk, *data, *work, fitted, variances
            cell_posteriors(*arguments)

        thread_map(fill, self.chunks, self.n_jobs)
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
        (rows, columns), size, likelihood = self.sides, self.rank + 1, self.likelihood
        moments, priors = self._column_moments(), [prior.natural() for prior in self.priors]
        noise, step = likelihood.noise, (relax, likelihood.reach)
        weights = likelihood.weights, likelihood.inverse_spreads
        data: Any = self.starts, self.cells.columns, self.targets, *weights
        model: Any = moments, priors[0], noise, likelihood.huber_bound, *step, *rows, self.residuals

        def sweep_chunk(chunk: tuple[int, int]) -> tuple[Any, ...]:
            sums: Any = aligned_zeros(*moments.shape), scratch(size)
            work: Any = (
                scratch(size),
                aligned_zeros(1, moments.shape[1])[0],
                np.empty(self.longest_row),
            )
            return *sweep_rows(*chunk, *data, *model, *sums, *work), *sums

        parts = thread_map(sweep_chunk, self.chunks, self.n_jobs)
        totals: Any = map(sum, zip(*parts, strict=True))
        squares, kept, change, column_sums, covariance_sum = totals
        n_cells = len(self.residuals)
        if self.rows_only:
            return likelihood.update(
                Sweep(0, 0, change / n_cells, self.posterior, None), learn=False
            )
        solve_columns(column_sums, priors[1], noise, *step, *columns, scratch(size))
        self._fit_features()
        self.n_iter += 1
        found = [self._estimate_prior(0, covariance_sum[:size, :size]), self._estimate_prior(1)]
        # Each parameter that the data determine takes one cell's worth of noise from the residuals.
        freedom = sum(
            np.count_nonzero(seen) * (size - np.vdot(old[:-1], new.covariance - new.explained))
            for seen, old, new in zip(self.seen, priors, found, strict=True)
        )
        freedom += 0 if self.regression is None else self.regression.freedom
        if not self.learn:
            found = [self.priors[side]._replace(mean=found[side].mean) for side in (0, 1)]
        elif likelihood.hasten:
            found = [
                new.hastened(old, likelihood.least_offset_squares / np.count_nonzero(seen))
                for old, new, seen in zip(self.priors, found, self.seen, strict=True)
            ]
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
        root = np.linalg.cholesky(row_spread[:-1, :-1])
        strengths, axes = np.linalg.eigh(root.T @ column_spread[:-1, :-1] @ root)
        # In these coordinates the factors are uncorrelated on both sides.
        to_rows, to_columns = np.linalg.solve(root.T, axes), root @ axes
        signal = ((row_signal[:-1, :-1] @ to_rows) * to_rows).sum(axis=0)
        signal *= ((column_signal[:-1, :-1] @ to_columns) * to_columns).sum(axis=0)
        alive = (signal > LEAST_SIGNAL * strengths) & (signal > 1e-9 * strengths[-1])
        # A factor can be told from noise once its sum of squares passes noise * sqrt(n * m).
        n_rows, n_columns = (int(np.count_nonzero(seen)) for seen in self.seen)
        edge = self.likelihood.noise * (n_rows * n_columns) ** 0.5
        alive &= signal * self.likelihood.total_weight > (EDGE if settled else 1e-6) * edge
        if self.likelihood.uneven:
            alive &= ~self._lone(0, to_rows) & ~self._lone(1, to_columns)
        kept = np.argsort(-signal * alive)[: min(at_most, np.count_nonzero(alive))]
        if len(kept) == self.rank:
            return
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


def _scatter(means: Floats, seen: Bools, mean: Floats) -> Floats:
    """Return the scatter matrix of the seen rows about `mean`, without copying them all."""
    unseen = means[~seen]
    return means.T @ means - unseen.T @ unseen - (len(means) - len(unseen)) * np.outer(mean, mean)
