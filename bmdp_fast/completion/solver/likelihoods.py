"""Likelihoods: what the data say about the score of each cell, as a target and a weight.

The solver fits ``targets`` by weighted least squares, each with the variance ``noise / weights``.
After each sweep the likelihood renews them, and learns its own parameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bmdp_fast._kernels.logistic import click_sites
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import HUBER, RewardModel, count_precisions

CAPPED_VARIANCE = 0.9205  # E[min(z^2, HUBER^2)] for a standard normal z.
LEAST_NOISE = 1e-8  # A variance, for rewards of scale one. It keeps the solves well conditioned.
LEAST_MISFIT = 0.002  # Of the noise. A share of zero could never grow again.
FEWEST_REPEATS = 20  # With fewer, the variance within cells may be a fluke.
USUAL_MISFIT = 0.2  # With no evidence, the variance of a cell's own logit.
MOST_MISFIT = 25.0  # By then a cell is left to its own clicks.


class Sweep(NamedTuple):
    """What a likelihood may learn from a sweep, and do about it. The numbers are per cell."""

    squares: float  # Of the weighted residuals.
    fitted_share: float  # The parameters that the data determine.
    change: float  # The weighted squares by which the sweep before moved the residuals.
    posterior: Callable[[], tuple[Floats, Floats]]  # The mean and variance of each score.
    shift: Callable[[float], None] | None  # Adds to every score, if the level is free.


class Likelihood(ABC):
    """What the solver reads. `weights` and `inverse_spreads` are float32.

    Where ``abs(residual) * inverse_spreads`` passes `huber_bound`, the loss turns linear. `reach`
    is how far the scores may move before the targets need renewing.
    """

    cells: Cells
    targets: Floats
    weights: Floats
    inverse_spreads: Floats
    total_weight: float
    noise = 1.0
    reach = np.inf
    relax = 1.4  # Over-relaxation, for when the fit converges slowly but steadily.
    uneven = False  # Whether each row and column has a noise of its own.
    hasten = False  # Whether the offsets' priors take the longer step of `Prior.hastened`.

    @property
    def huber_bound(self) -> float:
        """The standardised residual from which a cell is downweighted."""
        return np.inf

    @property
    @abstractmethod
    def unexplained(self) -> float:
        """The variance that new factors may hope to explain."""

    @property
    @abstractmethod
    def least_offset_squares(self) -> float:
        """What to add to the sum of squares of one side's offsets, when learning their prior."""

    @abstractmethod
    def update(self, sweep: Sweep, *, learn: bool) -> float:
        """Renew the targets and weights. Return how far the fit moves, relative to the noise."""

    def settle(self) -> None:  # noqa: B027
        """Take note that no more factors will be added."""

    @abstractmethod
    def finish(self, model: RewardModel) -> RewardModel:
        """Return `model` with the likelihood's own parameters."""


class Gaussian(Likelihood):
    """Rewards with normal noise, and with outliers if the model is robust."""

    def __init__(self, cells: Cells, weights: Floats, start: RewardModel) -> None:
        self.cells, self.base_weights, self.robust = cells, weights, start.robust
        self.noise, self.misfit_share = start.noise, start.misfit_share
        self.targets = (cells.means - start.center) / start.scale
        squares, freedom = cells.repeat_squares(robust=start.robust)
        self.repeat_variance = squares / freedom / start.scale**2 if freedom else None
        # A reward is at least as noisy as the repeats show, if they are enough.
        self.least_noise = max(
            LEAST_NOISE, (self.repeat_variance or 0) * (freedom >= FEWEST_REPEATS)
        )
        self.trusted: Ints = np.empty(0, dtype=np.int64)
        self._weigh()

    @property
    def huber_bound(self) -> float:
        return HUBER * self.noise**0.5 if self.robust else np.inf

    @property
    def unexplained(self) -> float:
        return self.noise * len(self.weights) / self.total_weight

    @property
    def least_offset_squares(self) -> float:
        return self.noise

    def _weigh(self) -> None:
        precisions = count_precisions(self.cells.counts, self.misfit_share)
        self.weights = self.base_weights * precisions
        self.inverse_spreads = np.sqrt(precisions, out=precisions)
        self.inverse_spreads[self.trusted] = 0
        self.total_weight = float(self.weights.sum(dtype=np.float64))

    def trust(self, positions: Ints) -> None:
        """Give these cells, and no others, their full weight however far they are from the fit."""
        if len(positions) or len(self.trusted):
            self.trusted = positions
            self._weigh()

    def settle(self) -> None:
        self.trust(self.trusted[:0])

    def update(self, sweep: Sweep, *, learn: bool) -> float:
        moved = float(sweep.change / self.noise) ** 0.5
        if not learn:
            return moved
        squares, fitted_share = sweep.squares, min(max(sweep.fitted_share, 0), 0.95)
        if self.robust:
            # Fitting shrinks the residuals, so that fewer of them reach the cap.
            squares /= 1 - (1 - CAPPED_VARIANCE) * (1 - fitted_share) ** 1.5
        self.noise = max(float(squares + fitted_share * self.noise), self.least_noise)
        if self.repeat_variance is not None:
            share = 1 - self.repeat_variance / self.noise
            self.misfit_share = (self.misfit_share * max(share, LEAST_MISFIT)) ** 0.5
            self._weigh()
        return moved

    def finish(self, model: RewardModel) -> RewardModel:
        return model._replace(noise=float(self.noise), misfit_share=float(self.misfit_share))


class Linearised(Likelihood):
    """A likelihood whose targets are renewed about the `fitted` scores after every sweep."""

    misfit = 0.0  # The variance of a term of each cell's own.

    def __init__(self, cells: Cells, start: RewardModel) -> None:
        self.cells, self.fitted = cells, start.scores(cells.rows, cells.columns)
        self.targets = self.fitted.copy()
        self.weights = self.inverse_spreads = np.zeros(len(cells.rows), dtype=np.float32)

    @property
    def pulls(self) -> Floats:
        """The slope of the log-likelihood in each score."""
        return self.weights * (self.targets - self.fitted)

    def _follow(self, sweep: Sweep) -> tuple[Floats, Floats]:
        """Take up the new scores. Return their change and their variances."""
        last, (self.fitted, variances) = self.fitted, sweep.posterior()
        if sweep.shift is not None:
            # Offsets with a narrow prior would take many sweeps to move the overall level.
            step = min(max(float(self.pulls.sum()) / self.total_weight, -self.reach), self.reach)
            sweep.shift(step)
            self.fitted += step
        return np.subtract(self.fitted, last, out=last), variances

    def _size(self, change: Floats) -> float:
        """Measure a move against a cell's noise or the spread of the scores, whichever is less."""
        spread = max(1.0, float(self.fitted.var()) + self.misfit)
        squares = float((self.weights * change) @ change)
        return (squares / min(self.total_weight * spread, len(change))) ** 0.5


class Logistic(Linearised):
    """What clicks and comparisons share: scores are logits, and each cell has a term of its own.

    That term has the variance `misfit`, and is integrated out of the targets and weights.
    """

    reach = 1.0  # Over one logit, the curvature of the loss changes by a factor of up to e.

    def __init__(self, cells: Cells, start: RewardModel) -> None:
        super().__init__(cells, start)
        self.misfit = start.misfit

    @property
    def unexplained(self) -> float:
        return max(self.misfit, 0.5)

    @property
    def least_offset_squares(self) -> float:
        return 0.01

    def finish(self, model: RewardModel) -> RewardModel:
        return model._replace(logit_misfit=float(self.misfit))


class Bernoulli(Logistic):
    """Rewards that take the two values ``center`` and ``center + scale``.

    `imagined` clicks, and as many misses, are spread over the cells to keep every logit finite.
    """

    hasten = True

    def __init__(
        self, cells: Cells, weights: Floats, start: RewardModel, imagined: float = 0.5
    ) -> None:
        super().__init__(cells, start)
        self.base_weights, total = weights, float(cells.counts.sum())
        shares = (cells.means - start.center) / start.scale
        self.shares = (shares * total + imagined) / (total + 2 * imagined)
        self.repeated = 1 - 1 / cells.counts
        self.logits, self.precisions = self.fitted.copy(), self.weights.copy()
        variances = start.score_variances(cells.rows, cells.columns)
        self.spreads = variances + self.misfit
        self.misfit_step, self.stride = 0.0, 1.0
        for _ in range(3 if self.misfit else 1):
            self._linearise(variances)

    def _linearise(self, variances: Floats) -> None:
        data = self.fitted, variances, self.cells.counts, self.shares, self.misfit
        click_sites(*data, self.logits, self.spreads, self.targets, self.precisions)
        self.weights = self.precisions * self.base_weights
        self.total_weight = float(self.weights.sum(dtype=np.float64))

    def update(self, sweep: Sweep, *, learn: bool) -> float:
        change, variances = self._follow(sweep)
        moved = self._size(change)
        self.misfit += self.misfit_step
        self._linearise(variances)
        if learn:
            step = self._best_misfit(variances) - self.misfit
            self.stride = (
                self.stride / 2 if step * self.misfit_step < 0 else min(1.2 * self.stride, 1)
            )
            self.misfit_step = step * self.stride / 2
        return max(moved, abs(self.misfit_step) / max(self.misfit, 1))

    def _best_misfit(self, variances: Floats) -> float:
        """Take a scoring step.

        The prior density is x / (x + 2 `USUAL_MISFIT`)^3. It keeps `misfit` about a standard error
        from zero, so that a term too small to detect still counts in the intervals.
        """
        weights, pulls, old = self.weights, self.pulls, self.misfit
        expected = weights * np.maximum(1 - weights * variances, 0)
        tail = 1 / (old + 2 * USUAL_MISFIT)
        # One impression says nothing of how far its cell's rate is from the model.
        information = float((expected * self.repeated) @ expected) / 2 + tail**2
        # The pulls sum to zero once the level has settled. Until then, their squares follow it.
        skew = -np.tanh(self.logits.mean() / 2) * (1 - old * self.total_weight / len(pulls)) ** 2
        slope = float(pulls @ pulls - skew * pulls.sum() - expected.sum()) / 2 - 3 * tail
        half = (old + slope / information) / 2
        return min(half + (half**2 + 1 / information) ** 0.5, 0.5 + 2 * old, MOST_MISFIT)

    def finish(self, model: RewardModel) -> RewardModel:
        rates = expit(self.logits)
        noise = float(np.average(rates * (1 - rates), weights=self.cells.counts))
        return super().finish(model)._replace(noise=max(noise, LEAST_NOISE))
