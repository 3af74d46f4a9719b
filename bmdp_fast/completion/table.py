"""What a `RewardCompleter` has learned, and what that says of any cell, given by its codes."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast.completion.propensities.chances import Selection
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import RewardModel
from bmdp_fast.completion.uncertainty.clicks import click_rates
from bmdp_fast.completion.uncertainty.gate import GatedRewards, cell_priors, learn_gate
from bmdp_fast.completion.uncertainty.intervals import (
    Calibration,
    gaussian_widths,
    split_widths,
    weighted_widths,
)


class CompletedTable(NamedTuple):
    """A completed table of rewards. The code after the last known one stands for any unknown id.

    Attributes
    ----------
    model : RewardModel
    cells : Cells
        The observed cells.
    weights : ndarray
        The weight that each of them had in the fit.
    spikes : Cells
        Those whose repeats give them a mean other than the model's.
    bounds : ndarray
        The least and the greatest possible reward.
    selection : Selection or None
        The model of which cells get observed, if anything needed it.
    calibration : Calibration or None
        The errors on held-out cells, if there are conformal intervals.
    names : ndarray or None
        The names of the context's and the action's column, if they had any.
    """

    model: RewardModel
    cells: Cells
    weights: Floats
    spikes: Cells
    bounds: Floats
    selection: Selection | None
    calibration: Calibration | None
    names: Array | None

    def _unbounded(self, rows: Ints, columns: Ints) -> Floats:
        if self.model.logistic:
            return click_rates(self.model, self.cells, rows, columns).rewards()
        rewards = self.model.predict(rows, columns)
        if len(self.spikes.rows):
            positions, found = self.spikes.find(rows, columns)
            rewards[found] = self.spikes.means[positions[found]]
        return rewards

    def rewards(self, rows: Ints, columns: Ints) -> Floats:
        """Return the mean rewards of cells."""
        return self._unbounded(rows, columns).clip(*self.bounds)

    def with_sampling_variances(self) -> "CompletedTable":
        """Widen the posteriors of rows and columns whose few rewards were given large weights.

        The fit takes a reward of weight w for w rewards, but its luck is that of one.
        """
        sides, weights = [], self.weights.astype(np.float64)
        for side, codes in (
            (self.model.rows, self.cells.rows),
            (self.model.columns, self.cells.columns),
        ):
            totals, squares = (np.bincount(codes, weights**k, len(side.means)) for k in (1, 2))
            factors = np.divide(squares, totals, out=np.ones(len(totals)), where=squares > totals)
            sides.append(
                side._replace(
                    covariances=side.covariances * factors.astype(np.float32)[:, None, None]
                )
            )
        return self._replace(model=self.model._replace(rows=sides[0], columns=sides[1]))

    def lower_rewards(self, rows: Ints, columns: Ints, caution: float) -> Floats:
        """Return the mean rewards less `caution` posterior deviations, regardless of the bounds."""
        model = self.model
        if not caution:
            return self._unbounded(rows, columns)
        if model.logistic:
            rates = click_rates(model, self.cells, rows, columns)
            logits = rates.logits - caution * np.sqrt(rates.variances)
            return model.center + model.scale * expit(logits)
        scores, variances = model.scores(rows, columns), model.score_variances(rows, columns)
        lower = model.lower_means(scores, variances, caution)
        # A cell with a mean of its own keeps its distance from the model.
        return lower + self._unbounded(rows, columns) - model.moments(scores, variances)[0]

    def intervals(
        self, rows: Ints, columns: Ints, coverage: float, chances: Floats | None, method: str
    ) -> Floats:
        """Return rows of (low, high), as `RewardCompleter.predict_interval` describes them."""
        model = self.model
        if model.logistic:
            return click_rates(model, self.cells, rows, columns).intervals(coverage)
        rewards = self._unbounded(rows, columns)
        if method == "gaussian":
            widths = gaussian_widths(model, self.cells, rows, columns, coverage)
        elif self.calibration is None or self.selection is None:
            raise ValueError(
                "This completer was fitted with calibration_size=0, so it has no conformal "
                "intervals. Fit it again with calibration_size=0.25."
            )
        elif method == "split":
            widths = split_widths(self.calibration, len(rows), coverage)
        else:
            if chances is None:
                chances = self.selection.chances(model, rows, columns)
            variances = model.variance(rows, columns)
            noise = model.noise_variance * model.noise_scales(rewards, rows, columns)
            widths = weighted_widths(self.calibration, variances, noise, chances, coverage)
        ends = np.column_stack([rewards - widths, rewards + widths])
        return ends.clip(*self.bounds, out=ends, where=np.isfinite(ends))

    def gated(self, rows: Ints, columns: Ints) -> GatedRewards:
        """Blend each cell's completion with its own rewards."""
        if self.model.logistic:
            return click_rates(self.model, self.cells, rows, columns).gated(self.cells)
        priors = cell_priors(self.model, self.cells, self.weights, self.bounds, rows, columns)
        return learn_gate(self.model, self.cells, self.weights).blend(*priors)

    def with_own_means(self) -> "CompletedTable":
        """Under a quasi-likelihood, let each cell with repeats keep what they prove of its mean."""
        if self.model.dispersion is None:
            return self
        gate = learn_gate(self.model, self.cells, self.weights)
        own = self.cells.take((self.cells.counts > 1) & (gate.misfits[0] > 0))
        fitted = self.model.predict(own.rows, own.columns)
        shares = 1 - gate.noise / (gate.noise + gate.misfits[0] * own.counts)
        return self._replace(spikes=own._replace(means=fitted + shares * (own.means - fitted)))
