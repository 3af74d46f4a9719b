"""A quasi-likelihood, for rewards that are skewed, mostly zero, counted or unevenly noisy.

It assumes nothing of the rewards' distribution but a mean and a variance, so it estimates the mean
whatever their shape. The variance is `Dispersion`: a factor for the row, one for the column and,
under the log link, a power of the mean between Poisson's 1 and the gamma's 2, as in Tweedie's
family. All of them are learned.

Under heavy tails a single reward could pass for a factor. So each cell's pull on the fit is capped,
and what the cap takes is shared out again: within the cell's column and row as far as such excess
recurs there, and otherwise over all the cells. No reward is lost from the mean.

References
----------
R. W. M. Wedderburn, "Quasi-likelihood functions, generalized linear models, and the Gauss-Newton
method", 1974.
"""

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import Dispersion, RewardModel, count_precisions
from bmdp_fast.completion.solver.likelihoods import (
    FEWEST_REPEATS,
    LEAST_NOISE,
    Linearised,
    Sweep,
)
from bmdp_fast.regression.shrinkage import shrink_means

PULL_SAMPLE = 20_000  # Cells. They fix a quantile well enough, and sort in a fraction of a sweep.
LEAST_FACTOR = 1e-2  # Of the typical variance. A column with no noise must not outweigh all others.
LEAST_LOG_FACTOR = 0.5  # Under the log link, a quiet column mostly has a low mean instead.
MOST_LEVERAGE = 0.9  # Nearer one, leaving a cell out by formula only magnifies the solver's error.
USUAL_POWER = 1.5  # Halfway from Poisson's to the gamma's.
# Learning the variance takes longer than the rest of a sweep. So once a step moves its level by
# less than this share, it rests for some sweeps.
STEADY = 0.02
REST = 3
LEAST_SHARE = 1e-6  # Of the noise, for the misfit. A share of zero could never grow again.


class Quasi(Linearised):
    """The likelihood above. `model` holds its parameters, and the scores are the solver's.

    The scores of a `guide` are added to the solver's, and the finished model is the sum of the two.
    """

    hasten = uneven = True

    def __init__(
        self, cells: Cells, weights: Floats, start: RewardModel, guide: RewardModel | None = None
    ) -> None:
        super().__init__(cells, start)
        assert start.dispersion is not None
        self.model, self.dispersion, self.base_weights = start, start.dispersion, weights
        self.reach = 1.0 if start.log_sign else np.inf
        # NumPy widens narrow codes each time that it indexes or counts with them.
        self.wide = cells._replace(rows=cells.rows.astype(int), columns=cells.columns.astype(int))
        self.repeated, self.rest = np.flatnonzero(cells.counts > 1), 0
        self.guide, self.guided = guide, np.zeros((2, 1))
        if guide is not None:
            codes = cells.rows, cells.columns
            self.guided = np.array([guide.scores(*codes), guide.score_variances(*codes)])
        # With a power of 2, zeros would draw a mean down for ever.
        self.most_power = 2.0 if start.standardised(cells.means).min() > 0 else USUAL_POWER
        self.variances = start.score_variances(cells.rows, cells.columns)
        self._linearise()

    @property
    def unexplained(self) -> float:
        # Under the log link, new factors start narrow, lest their doubt alone raise every mean.
        return min(float(np.mean(1 / self.weights)), self.reach / 4)

    @property
    def least_offset_squares(self) -> float:
        return self.unexplained / 100

    @property
    def _posterior(self) -> tuple[Floats, Floats]:
        """The mean and the variance of each cell's whole score."""
        return self.fitted + self.guided[0], self.variances + self.guided[1]

    def update(self, sweep: Sweep, *, learn: bool) -> float:
        change, self.variances = self._follow(sweep)
        moved, level = self._size(change), self.dispersion.level
        self.rest -= 1
        if learn and self.rest < 0:
            self._learn()
            self.rest = REST if abs(self.dispersion.level / level - 1) < STEADY else 0
        self._linearise()
        return max(moved, abs(self.dispersion.level / level - 1) / 2)

    def _linearise(self) -> None:
        residuals, precisions = self.model.working(self.wide, *self._posterior)
        pulls = residuals * precisions
        capped = self.dispersion.capped(pulls, precisions)
        weights = precisions * self.base_weights
        # A precise cell, with its many rewards, has no more of the excess than a typical one.
        portions = weights / (precisions + precisions.mean())
        shared = _share_out((pulls - capped) * self.base_weights, portions, self.wide)
        self.targets = self.fitted + (capped * self.base_weights + shared) / weights
        self.weights = weights.astype(np.float32)
        self.total_weight = float(weights.sum())

    def _learn(self) -> None:
        """Take a step in every parameter of the variance.

        Each cell is judged by the score that it would have had, had it been left out. Otherwise
        fitting a few large rewards would lower the noise, and that would let more factors in.
        """
        cells, model = self.wide, self.model
        doubts = self.variances / (1 - np.minimum(self.weights * self.variances, MOST_LEVERAGE))
        scores = self._posterior[0] - (self.pulls * doubts).clip(-self.reach, self.reach)
        residuals, precisions = model.working(cells, scores, doubts + self.guided[1])
        # An error is part noise and part doubt. These are the expected squares of the noise.
        kept = 1 / (1 + precisions * doubts)
        pulls = residuals * precisions * kept
        old = self.dispersion._replace(largest_pull=_typical_large_pull(pulls))
        whole = pulls**2 / precisions + 1 - kept
        whole += np.minimum(precisions * self.guided[1], 1)  # The guide has seen the cell.
        squares = old.capped(pulls, precisions) ** 2 / precisions + 1 - kept
        # Cells that never pay have no noise, and so say nothing of its level.
        sizes = old.variances(model.slopes(scores, doubts), cells.rows, cells.columns)
        votes = sizes / (sizes + sizes.mean())
        votes /= votes.sum()
        growth, share = whole @ votes, model.misfit_share
        if len(self.repeated):
            within, found_share = self._repeats(whole, precisions, votes)
            share = (share * max(found_share, LEAST_SHARE)) ** 0.5
            if cells.counts.sum() - len(cells.counts) >= FEWEST_REPEATS:
                growth = max(growth, within)
        level, power = max(old.level * growth, LEAST_NOISE), old.power
        squares /= squares @ votes
        if model.log_sign:
            power = min(_next_power(power, squares, scores), self.most_power)
            step = np.exp((power - old.power) * scores)
            # The level moves with the power, so that the typical variance stays.
            typical = votes @ (1 / step)
            level, squares = level * typical, squares / (step * typical)
        least = LEAST_LOG_FACTOR if model.log_sign else LEAST_FACTOR
        columns = np.maximum(_next_factors(old.columns, cells.columns, squares), least)
        squares *= (old.columns / columns)[cells.columns]
        rows = np.maximum(_next_factors(old.rows, cells.rows, squares), least)
        self.dispersion = Dispersion(float(level), power, rows, columns, old.largest_pull)
        self.model = model._replace(dispersion=self.dispersion, misfit_share=float(share))

    def _repeats(self, whole: Floats, precisions: Floats, votes: Floats) -> tuple[float, float]:
        """Return the variance within cells, over the model's, and the misfit's share of the noise.

        A large reward adds as much to its cell's square as to the squares within it, so it cancels.
        """
        at = self.repeated
        own = self.cells.take(at)
        slopes = self.model.slopes(*self._posterior)[at] * self.model.scale
        worth = count_precisions(own.counts, self.model.misfit_share).astype(np.float64)
        within = own.squares / (own.counts - 1) / slopes**2 * precisions[at] / worth
        misfits, votes = whole[at] / worth - within / own.counts, votes[at] * worth
        misfit = max(np.average(misfits, weights=votes * worth), 0)
        noise = float(np.average(within, weights=votes))
        return noise, misfit / (misfit + noise) if noise else 1.0

    def _restore_means(self, model: RewardModel) -> Floats:
        """Add to the offsets what the weights have cost them. Return the cells' new slopes.

        A row or a column with large rewards is noisy, and so the fit leans to the quiet ones. What
        is left of each one's mean is credited to it as if all were equally noisy, and what is left
        of the rewards' total to all.
        """
        cells, (scores, variances) = self.cells, self._posterior
        values, slopes = model.standardised(cells.means), model.slopes(scores, variances)
        weights = (
            self.weights * self.dispersion.rows[cells.rows] * self.dispersion.columns[cells.columns]
        )
        for side, codes in ((model.columns, cells.columns), (model.rows, cells.rows)):
            residuals = values / slopes - 1 if model.log_sign else values - scores
            steps = _group_means(residuals, weights, codes, len(side.means))
            steps = np.log1p(steps.clip(LEAST_FACTOR - 1)) if model.log_sign else steps
            side.means[:, -1] += steps
            scores = scores + steps[codes]
            slopes = model.slopes(scores, variances)
        counts = cells.counts * self.base_weights
        if model.log_sign:
            step = np.log(max(float((values @ counts) / (slopes @ counts)), LEAST_NOISE))
        else:
            step = np.average(values - scores, weights=counts)
        model.columns.means[:, -1] += step
        return model.slopes(scores + step, variances)

    def finish(self, model: RewardModel) -> RewardModel:
        cells = self.cells
        model = model._replace(dispersion=self.dispersion, misfit_share=self.model.misfit_share)
        if self.guide is not None:
            model = model.plus(self.guide)
        means = self._restore_means(model)
        variances = self.dispersion.variances(means, cells.rows, cells.columns)
        noise = float(np.average(variances, weights=cells.counts))
        return model._replace(noise=noise, ceiling=float(means.max()) if model.log_sign else None)


class Poisson(Quasi):
    """Counts of events, whose variance is known to be their mean."""

    def __init__(self, cells: Cells, start: RewardModel) -> None:
        assert start.dispersion is not None
        known = start.dispersion._replace(level=1 / start.scale, power=1.0, largest_pull=np.inf)
        start = start._replace(dispersion=known, misfit_share=0.0)
        super().__init__(cells, np.ones(len(cells.rows), dtype=np.float32), start)

    def _learn(self) -> None:
        pass


def _typical_large_pull(pulls: Floats) -> float:
    """Return the size from which pulls make up a quarter of all the pulling.

    Where rewards are rare, they do half of the pulling, and this is the pull of a typical one.
    """
    sizes = np.sort(np.abs(pulls[:: 1 + len(pulls) // PULL_SAMPLE]))
    totals = np.cumsum(sizes)
    return float(sizes[np.searchsorted(totals, 0.75 * totals[-1])])


def _group_means(values: Floats, weights: Floats, codes: Ints, size: int) -> Floats:
    """Return the weighted mean of each group's values, shrunk towards zero."""
    weights = weights / weights.mean()
    sums = weights * values
    counts = np.bincount(codes, weights, size)
    tallies = np.bincount(codes, sums, size), np.bincount(codes, sums * values, size)
    return shrink_means(counts, *tallies).means


def _share_out(excess: Floats, portions: Floats, cells: Cells) -> Floats:
    """Spread the total of `excess` over the cells, keeping to a column or row what recurs there."""
    if not excess.any():
        return excess
    shared = portions * (excess.sum() / portions.sum())
    for codes in (cells.columns, cells.rows):
        means = _group_means((excess - shared) / portions, portions, codes, 0)
        shared += portions * means[codes]
    return shared + portions * ((excess.sum() - shared.sum()) / portions.sum())


def _next_factors(factors: Floats, codes: Ints, squares: Floats) -> Floats:
    """Return one side's factors of the variance, which stay near one unless its groups differ."""
    own, size = squares * factors[codes], len(factors)
    own = own / own.mean() - 1
    counts = np.bincount(codes, minlength=size)
    shrunk = shrink_means(counts, np.bincount(codes, own, size), np.bincount(codes, own**2, size))
    # Half a step: a whole one can swing, since the factors move the cap.
    return np.sqrt(factors * np.maximum(1 + shrunk.means, 0))


def _next_power(power: float, squares: Floats, scores: Floats) -> float:
    """Take a scoring step in the regression of the squares on the scores, with a weak prior."""
    lever = scores - scores.mean()
    prior = 12 * float(squares.var() + 1)  # The precision of a uniform draw from 1 to 2.
    slope = (squares - 1) @ lever - prior * (power - USUAL_POWER)
    return float(np.clip(power + slope / (squares @ lever**2 + lever @ lever + prior), 1, 2))
