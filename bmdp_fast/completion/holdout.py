"""Fits that leave cells out, whose errors there choose the weights and calibrate intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Bools, Floats
from bmdp_fast.completion.propensities.weighting import Weighting
from bmdp_fast.completion.propensities.weights import effective_sample_size, inverse_weights
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import OUTLIER, RewardModel
from bmdp_fast.completion.solver.fitting import (
    ENOUGH_HELD_OUT,
    MOST_HELD_OUT,
    Settings,
    fit_model,
    likelihood_of,
    refit,
    reweight,
)
from bmdp_fast.completion.uncertainty.intervals import Calibration, with_tilt

SMALL_SHARE = 0.05  # So few more cells are not worth another search for factors.
FEWEST_TO_CHOOSE = 30  # With fewer held-out cells, a standard error of their gains means little.
EVEN = 0.95  # Weights that keep this share of the sample's worth are too even to be worth a trial.


class HeldOutFit(NamedTuple):
    """Cells that are held out, and the unweighted fit of the others."""

    held: Bools
    model: RewardModel


def fit_folds(
    cells: Cells, masks: Sequence[Bools], whole: RewardModel, settings: Settings
) -> list[HeldOutFit]:
    """Fit each fold, starting from the fit of all the cells."""
    return [HeldOutFit(held, refit(whole, cells.take(~held), settings.rough())) for held in masks]


def fit_whole(
    cells: Cells,
    masks: Sequence[Bools],
    settings: Settings,
    rng: np.random.Generator,
    fold_rng: np.random.Generator,
) -> tuple[RewardModel, list[HeldOutFit]]:
    """Fit all the cells. A table so large that one fold is enough goes on from that fold's fit.

    That fit is then returned too.
    """
    if len(masks) != 1 or np.count_nonzero(masks[0]) < ENOUGH_HELD_OUT:
        return fit_model(cells, settings, rng), []
    held = masks[0]
    start = fit_model(cells.take(~held), settings.rough(), fold_rng)
    if held.mean() <= SMALL_SHARE:
        settings = settings._replace(rank=start.rank)
    return fit_model(cells, settings, rng, start._replace(n_iter=1)), [HeldOutFit(held, start)]


def judge_folds(
    cells: Cells,
    fitted: list[HeldOutFit],
    single_rewards: Floats,
    chances: Floats,
    weighting: Weighting,
    powers: Sequence[float],
    settings: Settings,
) -> tuple[float, Calibration]:
    """Return the best of rising `powers`, and its errors on one reward of each held-out cell."""
    sample = chances[:: 1 + len(chances) // MOST_HELD_OUT]
    if effective_sample_size(1 / np.maximum(sample, weighting.floor)) > EVEN * len(sample):
        powers = powers[:1]

    def record(held: Bools, model: RewardModel, power: float) -> Floats:
        if any(powers):
            train = cells.take(~held)
            if not power:  # Finish the rough fit, or the others would gain by their extra sweeps.
                even = weighting.weights(chances[~held], 0)
                model = reweight(model, likelihood_of(train, even, model), settings)
            model = weighting.apply(model, train, chances[~held], power, settings)
        rows, columns = cells.rows[held], cells.columns[held]
        rewards = model.predict(rows, columns)
        noise = model.noise_variance * model.noise_scales(rewards, rows, columns)
        spreads = np.sqrt(model.variance(rows, columns) + noise)
        return np.array([single_rewards[held] - rewards, spreads, chances[held]])

    results: list[Calibration] = []
    noise = min((fold.model.noise_variance for fold in fitted), default=0.0)
    for power in powers:
        records = [np.empty((3, 0)), *(record(*fold, power) for fold in fitted)]
        errors, spreads, own_chances = np.concatenate(records, axis=1)
        results.append(Calibration(errors, spreads, own_chances, noise))
        if len(results[0].errors) < FEWEST_TO_CHOOSE:
            return power, results[0]
        gains = _gains(results, weighting.floor, settings.robust)
        if len(results) > 1 and gains[-1].mean() <= 0:
            break  # Where some weighting does not help, more will not.
    # Near ties go to the first.
    margins = gains.mean(axis=1) - gains.std(axis=1) / np.sqrt(gains.shape[1])
    best = int(np.argmax(np.where(margins > 1e-6, gains.mean(axis=1), 0)))
    # A quasi-likelihood has its own account of which cells are noisy.
    return powers[best], with_tilt(results[best]) if settings.family in (
        None,
        "gaussian",
    ) else results[best]


def _gains(results: list[Calibration], floor: float, robust: bool) -> Floats:
    """Return each result's gain over the first on each cell, weighted by propensity."""
    sizes = np.abs([result.errors for result in results]) / results[0].spreads.mean()
    losses = np.minimum(sizes, OUTLIER if robust else np.inf) ** 2
    losses *= inverse_weights(results[0].chances, floor=floor)
    return losses[0] - losses
