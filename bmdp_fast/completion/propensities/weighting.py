"""Refitting a reward model so that the observed cells stand for the whole table."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels.types import Floats
from bmdp_fast.completion.propensities.weights import effective_sample_size, inverse_weights
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import OUTLIER, RewardModel
from bmdp_fast.completion.solver.fitting import MOST_HELD_OUT, Settings, likelihood_of, reweight
from bmdp_fast.linalg.operators import LowRankPlusSparse

WEIGHTINGS = ("self-normalized", "plain", "doubly-robust")


class Weighting(NamedTuple):
    """How chances become weights. `fill` is the share of cells observed, and `clip` is relative."""

    scheme: str
    clip: float
    fill: float

    @property
    def floor(self) -> float:
        """The chance below which weights stop growing."""
        return self.clip * self.fill

    def weights(self, chances: Floats, power: float) -> Floats:
        """Return the float32 weights of the loss."""
        if power == 0 or self.scheme == "doubly-robust":
            return np.ones(len(chances), dtype=np.float32)
        plain = self.scheme == "plain"
        weights = inverse_weights(chances, power=power, floor=self.floor, normalize=not plain)
        # Uneven weights carry less information than their sum, so the priors should count for
        # more. Half of their log-variance lies within a row, and half within a column.
        information = np.sqrt(effective_sample_size(weights) / len(weights))
        return (weights * (information * self.fill ** (power * plain))).astype(np.float32)

    def apply(
        self, model: RewardModel, cells: Cells, chances: Floats, power: float, settings: Settings
    ) -> RewardModel:
        """Return the fit at `power`, given the unweighted fit of the same cells."""
        if power == 0:
            return model
        if self.scheme == "doubly-robust":
            return debias(model, cells, chances**power)
        weights = self.weights(chances, power)
        model = reweight(model, likelihood_of(cells, weights, model), settings)
        if model.logistic or model.log_sign:  # Their likelihoods set the level themselves.
            return model
        thinned = slice(None, None, 1 + len(weights) // MOST_HELD_OUT)
        importance = inverse_weights(chances[thinned], floor=self.floor)
        shift = _level_error(model, cells.take(thinned), weights[thinned], importance)
        return model._replace(center=model.center + shift)


def _level_error(model: RewardModel, cells: Cells, weights: Floats, importance: Floats) -> float:
    """Estimate the model's mean error over the whole table, or zero if it may be chance.

    Heavy cells are absorbed by their own row and column, so weights alone leave some bias in the
    overall level. Left-out residuals still show it.
    """
    completed, variances = model.leave_out(cells, weights)
    limits = OUTLIER * np.sqrt(variances + model.noise_variance) if model.robust else np.inf
    errors = cells.means - completed
    errors *= importance * (np.abs(errors) <= limits)
    mean, error = float(errors.mean()), float(errors.std()) / np.sqrt(len(errors))
    return mean * float(np.clip(abs(mean) / max(error, 1e-300) - 1, 0, 1))


def debias(model: RewardModel, cells: Cells, chances: Floats) -> RewardModel:
    """Refit the factors, unweighted, to doubly robust targets for every cell of the table.

    The targets are the model plus the observed residuals over their chances, so one least-squares
    step per side needs those residuals alone.
    """
    residuals = (cells.means - model.predict(cells.rows, cells.columns)) / model.scale / chances
    if model.robust:
        residuals[np.abs(model.surprises(cells)) > OUTLIER] = 0
    shape = (len(model.rows.means) - 1, len(model.columns.means) - 1)
    matrix = sp.csr_array((residuals, (cells.rows, cells.columns)), shape=shape)
    by_column = model.columns.regressors()[:-1]
    row_moves = matrix @ np.linalg.pinv(by_column).T
    rows = model.rows._replace(means=model.rows.means + np.pad(row_moves, ((0, 1), (0, 0))))
    left_over = LowRankPlusSparse(-row_moves, by_column, matrix)
    column_moves = left_over.T @ np.linalg.pinv(rows.regressors()[:-1]).T
    means = model.columns.means + np.pad(column_moves, ((0, 1), (0, 0)))
    return model._replace(rows=rows, columns=model.columns._replace(means=means))
