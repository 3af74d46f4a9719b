"""Rewards that take two values: telling them from others, and the posterior of each cell's rate."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri

from bmdp_fast._kernels.logistic import click_sites
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.arguments import first_offender
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import RewardModel, rate_moments
from bmdp_fast.completion.uncertainty.gate import CLEAR_GAIN, MIXTURE_SAMPLE, GatedRewards

FEWEST_CELLS = 20  # In fewer, two values other than 0 and 1 may be an accident.
FEWEST_REPEATS = 5  # Of each value, all agreeing, before the table counts as fixed.


def check_clicks(rewards: Floats, levels: tuple[float, float] = (0.0, 1.0)) -> tuple[float, float]:
    """Return the two levels, unless some reward is neither."""
    gaps = np.minimum(np.abs(rewards - levels[0]), np.abs(rewards - levels[1]))
    if (other := gaps > 1e-12 * (levels[1] - levels[0])).any():
        raise ValueError(
            f"The Bernoulli likelihood takes rewards of {levels[0]:g} and {levels[1]:g}, but "
            f"{first_offender('y', rewards, other)}. Give each impression a row of its own, or "
            "fit with likelihood='gaussian'."
        )
    return levels


def click_levels(rewards: Floats, cells: Cells) -> tuple[float, float] | None:
    """Return the two values of rewards that look like random draws, or None.

    Where repeats never disagree, the table is a fixed one that happens to have two values.
    """
    low, high = float(rewards.min()), float(rewards.max())
    if low == high or ((rewards != low) & (rewards != high)).any():
        return None
    if (low, high) != (0, 1) and len(cells.rows) < FEWEST_CELLS:
        return None
    shares = (cells.means - low) / (high - low)
    if (np.abs(shares - shares.round()) * cells.counts > 0.5).any():
        return low, high
    repeats = np.bincount(shares > 0.5, cells.counts - 1, minlength=2)
    fixed = repeats.min() >= FEWEST_REPEATS or 2 * repeats.sum() >= len(rewards)
    return None if fixed else (low, high)


class Rates(NamedTuple):
    """The posterior of cells' logits, their own terms included, and their clicks' precision."""

    model: RewardModel
    logits: Floats
    variances: Floats
    precisions: Floats

    def rewards(self) -> Floats:
        """Return the mean rewards."""
        return self.model.center + self.model.scale * rate_moments(self.logits, self.variances)[0]

    def intervals(self, coverage: float) -> Floats:
        """Return rows of (low, high) for the mean rewards."""
        widths = ndtri((1 + coverage) / 2) * np.sqrt(self.variances)
        ends = expit(self.logits[:, None] + np.outer(widths, [-1, 1]))
        # The mean of a very skewed posterior may lie beyond its quantiles.
        means = rate_moments(self.logits, self.variances)[0]
        ends = np.column_stack([np.minimum(ends[:, 0], means), np.maximum(ends[:, 1], means)])
        return self.model.center + self.model.scale * ends

    def gated(self, cells: Cells) -> GatedRewards:
        """Also say where the model adds little to a cell's own clicks and the overall rate."""
        sample = cells.take(slice(None, None, 1 + len(cells.rows) // MIXTURE_SAMPLE))
        everywhere = click_rates(self.model, sample, sample.rows, sample.columns)
        alone = 1 / (1 / (everywhere.logits.var() + everywhere.variances.mean()) + self.precisions)
        std = self.model.scale * np.sqrt(rate_moments(self.logits, self.variances)[1])
        return GatedRewards(self.rewards(), std, self.variances > CLEAR_GAIN * alone)


def click_rates(model: RewardModel, cells: Cells, rows: Ints, columns: Ints) -> Rates:
    """Return the posterior of any cells, given the model and the clicks of the observed `cells`."""
    logits, shared = model.scores(rows, columns), model.score_variances(rows, columns)
    misfit, precisions = model.misfit, np.zeros(len(rows))
    positions, found = cells.find(rows, columns)
    own, fitted = cells.take(positions[found]), logits[found]
    data = fitted, shared[found], own.counts, (own.means - model.center) / model.scale, misfit
    tilted, targets, weights = fitted.copy(), fitted.copy(), np.zeros(len(fitted), np.float32)
    spreads = shared[found] + misfit
    for _ in range(
        4 + int(2 * misfit)
    ):  # Each pass takes the cells' variances from the one before.
        click_sites(*data, tilted, spreads, targets, weights)
    rates = expit(tilted)
    precisions[found] = own.counts * rates * (1 - rates)
    logits[found] += misfit * weights * (targets - fitted)
    kept = 1 / (1 + misfit * precisions)
    return Rates(model, logits, kept * (misfit + kept * shared), precisions)
