"""Half-widths of prediction intervals, from the errors on held-out cells."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import RewardModel

METHODS = ("weighted", "split", "gaussian")
LARGE = 0.8  # The quantile from which an error counts as large.
FEWEST_TO_TILT = 100  # Held-out cells, of which twenty have large errors.


class Calibration(NamedTuple):
    """For each held-out cell: the error on one reward, its predicted spread, and its chance.

    The spreads include the variance `noise`. A cell's own noise goes as ``chance**-tilt``.
    """

    errors: Floats
    spreads: Floats
    chances: Floats
    noise: float = 0.0
    tilt: float = 0.0

    def tilted(self, spreads: Floats, noise: Floats | float, chances: Floats) -> Floats:
        """Return spreads whose `noise` follows the chances, as far as the held-out cells reach."""
        if not self.tilt:
            return spreads
        factors = chances.clip(self.chances.min(), self.chances.max()) ** (-2 * self.tilt)
        factors /= np.mean(self.chances ** (-2 * self.tilt))
        return np.sqrt(np.maximum(spreads**2 - noise, 0) + noise * factors)

    def scores(self) -> Floats:
        """Return the sizes of the errors over their spreads."""
        return np.abs(self.errors) / self.tilted(self.spreads, self.noise, self.chances)


def with_tilt(calibration: Calibration) -> Calibration:
    """Find the tilt at which large errors are as frequent in rare cells as in common ones.

    The condition is that of quantile regression on log chance. A tilt that may be luck is dropped.
    """
    chances = calibration.chances
    if len(chances) < FEWEST_TO_TILT or np.ptp(logs := np.log(chances)) < 1e-6:
        return calibration
    weights = chances**-0.5  # Halfway from the observed cells to the unobserved ones.
    lever = weights * (logs - np.average(logs, weights=weights))
    error = np.linalg.norm(lever) * (LARGE * (1 - LARGE)) ** 0.5

    def excess(tilt: float) -> float:
        scores = calibration._replace(tilt=tilt).scores()
        return float(lever @ (scores > np.quantile(scores, LARGE)) / error)

    trust = min(abs(evidence := excess(0)) - 1, 1)
    if trust <= 0:
        return calibration
    tilt = -np.sign(evidence)
    if excess(tilt) * evidence < 0:
        tilt = brentq(excess, 0, tilt, xtol=0.005)
    return calibration._replace(tilt=float(trust * tilt))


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
    calibration: Calibration, variances: Floats, noise: Floats, chances: Floats, coverage: float
) -> Floats:
    """Return half-widths that cover the rewards of unobserved cells, given their `variances`."""
    scores = calibration.scores()
    weights, new_weights = missing_odds(calibration.chances), missing_odds(chances)
    if not weights.any():  # Every cell was certain to be observed, so there is no shift to undo.
        weights, new_weights = np.ones(len(scores)), np.ones(len(chances))
    # A cell that was sure to be observed weighs nothing, yet few scores still prove little.
    new_weights = np.maximum(new_weights, weights.sum() / max(len(weights), 1))
    spreads = calibration.tilted(np.sqrt(variances + noise), noise, chances)
    return spreads * conformal_quantile(scores, weights, new_weights, coverage)


def gaussian_widths(
    model: RewardModel, cells: Cells, rows: Ints, columns: Ints, coverage: float
) -> Floats:
    """Return the paper's z * sigma / sqrt(n) for a cell's mean: infinite if it is unobserved."""
    positions, found = cells.find(rows, columns)
    own = cells.take(positions)
    variances = own.squares / own.counts + (own.means - model.predict(rows, columns)) ** 2
    return np.where(found, ndtri((1 + coverage) / 2) * np.sqrt(variances / own.counts), np.inf)
