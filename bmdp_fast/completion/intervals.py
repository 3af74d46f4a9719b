"""Half-widths of prediction intervals, from the errors on held-out cells."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.completion.cells import Cells
from bmdp_fast.completion.factors import RewardModel

METHODS = ("weighted", "split", "gaussian")


class Calibration(NamedTuple):
    """For each held-out cell: the error on one reward, its predicted spread, and its chance."""

    errors: Floats
    spreads: Floats
    chances: Floats


def missing_odds(chances: Floats) -> Floats:
    """Return how many unobserved cells an observed one of this chance stands for."""
    return (1 - chances) / chances


def conformal_quantile(
    scores: Floats, weights: Floats, new_weights: Floats, coverage: float
) -> Floats:
    """Return the weighted quantile of the scores, with each new weight placed at infinity."""
    order = np.argsort(scores)
    mass = np.cumsum(weights[order])
    needed = coverage * (weights.sum() + new_weights) * (1 - 1e-12)
    return np.append(scores[order], np.inf)[np.searchsorted(mass, needed)]


def split_widths(calibration: Calibration, size: int, coverage: float) -> Floats:
    """Return the one half-width of plain split conformal prediction, `size` times."""
    errors = np.abs(calibration.errors)
    return conformal_quantile(errors, np.ones(len(errors)), np.ones(size), coverage)


def weighted_widths(
    calibration: Calibration, spreads: Floats, chances: Floats, coverage: float
) -> Floats:
    """Return half-widths that cover the rewards of unobserved cells."""
    scores = np.abs(calibration.errors) / calibration.spreads
    weights, new_weights = missing_odds(calibration.chances), missing_odds(chances)
    if not weights.any():  # Every cell was certain to be observed, so there is no shift to undo.
        weights, new_weights = np.ones(len(scores)), np.ones(len(chances))
    # A cell that was sure to be observed weighs nothing, yet few scores still prove little.
    new_weights = np.maximum(new_weights, weights.sum() / max(len(weights), 1))
    return spreads * conformal_quantile(scores, weights, new_weights, coverage)


def gaussian_widths(
    model: RewardModel, cells: Cells, rows: Ints, columns: Ints, coverage: float
) -> Floats:
    """Return the paper's z * sigma / sqrt(n) for a cell's mean: infinite if it is unobserved."""
    positions, found = cells.find(rows, columns)
    own = cells.take(positions)
    variances = own.squares / own.counts + (own.means - model.predict(rows, columns)) ** 2
    return np.where(found, ndtri((1 + coverage) / 2) * np.sqrt(variances / own.counts), np.inf)
