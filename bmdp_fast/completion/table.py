"""What a `RewardCompleter` has learned, and what that says of any cell, given by its codes."""

from typing import NamedTuple

import numpy as np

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
        Those that repeats show to be far from the model. They keep their own means.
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

    def intervals(
        self, rows: Ints, columns: Ints, coverage: float, chances: Floats | None, method: str
    ) -> Floats:
        """Return rows of (low, high), as `RewardCompleter.predict_interval` describes them."""
        model = self.model
        if model.logistic:
            return click_rates(model, self.cells, rows, columns).intervals(coverage)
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
            variances, noise = model.variance(rows, columns), model.noise_variance
            widths = weighted_widths(self.calibration, variances, noise, chances, coverage)
        rewards = self._unbounded(rows, columns)
        ends = np.column_stack([rewards - widths, rewards + widths])
        return ends.clip(*self.bounds, out=ends, where=np.isfinite(ends))

    def gated(self, rows: Ints, columns: Ints) -> GatedRewards:
        """Blend each cell's completion with its own rewards."""
        if self.model.logistic:
            return click_rates(self.model, self.cells, rows, columns).gated(self.cells)
        completed, *rest = cell_priors(self.model, self.cells, self.weights, rows, columns)
        gate = learn_gate(self.model, self.cells, self.weights)
        return gate.blend(completed.clip(*self.bounds), *rest)
