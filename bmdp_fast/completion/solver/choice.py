"""Choosing the likelihood from the data.

The Gaussian fit comes first, and stands unless its residuals speak against it. A long tail, or
large rewards that follow an action or a context, call for the quasi-likelihood. Rewards that are
skewed away from a limit, as revenue and counts are from zero, may also have the log link. Where
more than one likelihood is left, held-out cells decide.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Bools, Floats
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import OUTLIER, RewardModel, count_precisions
from bmdp_fast.completion.solver.fitting import (
    HELD_OUT_SHARE,
    ROUGH_TOL,
    Settings,
    fit_model,
    held_out_masks,
    log_origin,
    refit,
    with_designs,
)
from bmdp_fast.completion.solver.outliers import has_long_tail, sort_extremes

HEAVY_TAILS = 6.0  # A kurtosis. A payout passes it below a chance of one in eight.
# A deviation over a mean. Uniform rewards have 0.58 and ratings less; beyond, there is a long tail.
SKEWED = 0.6
FEWEST_CELLS = 20  # With fewer, the links cannot be told apart, and neither has much to share.
# Of the noise, from the lower half of the means to the upper. Less costs little.
LEAST_GROWTH = 0.1
CLEAR = 2.0  # Standard errors, by which a likelihood must beat the one that the data suggest.


class Choice(NamedTuple):
    """A fit, the settings that give its likelihood, and the rewards that it left out as corrupt."""

    model: RewardModel
    settings: Settings
    corrupt: Bools


def worth_a_first_fit(cells: Cells, settings: Settings) -> bool:
    """Tell whether to fit before choosing. A Gaussian with no sparse term needs light tails."""
    if settings.robust or settings.levels or settings.family or not (span := np.ptp(cells.means)):
        return True
    squares = ((cells.means - cells.means.mean()) / span) ** 2
    return bool(np.mean(squares**2) <= HEAVY_TAILS * squares.mean() ** 2)


def is_skewed(cells: Cells) -> bool:
    """Tell whether rewards vary so much, for their distance from a limit, that it must matter."""
    if len(cells.rows) < FEWEST_CELLS or not np.ptp(cells.means):
        return False
    mean = np.average(cells.means, weights=cells.counts)
    squares = cells.squares.sum() + cells.counts @ (cells.means - mean) ** 2
    return bool(squares / cells.counts.sum() > (SKEWED * (mean - log_origin(cells)[0])) ** 2)


def better_fit(
    gaussian: RewardModel | None,
    rewards: Cells,
    group: Callable[[Bools], Cells],
    settings: Settings,
    rng: np.random.Generator,
    *,
    log_link: bool = True,
) -> Choice | None:
    """Return a fit that suits the rewards better than the `gaussian` one, or None if that stands.

    Parameters
    ----------
    gaussian : RewardModel or None
        None if it was not worth making.
    rewards : Cells
        All the rewards, in any order, each as a cell of its own if they are at hand singly.
    group : callable
        Returns the distinct cells of those `rewards` that a mask keeps.
    settings, rng
    log_link : bool
        Whether the log link may be chosen.
    """
    log_link = log_link and is_skewed(rewards)
    tail, grows, patterned = gaussian is None, False, False
    corrupt = np.zeros(len(rewards.rows), dtype=bool)
    if gaussian is not None and (gaussian.robust or log_link):
        surprises = gaussian.surprises(rewards)
        grows = log_link and _noise_grows(gaussian, rewards, surprises)
        if gaussian.robust:
            tail = has_long_tail(surprises)
            patterned, corrupt = sort_extremes(
                gaussian, rewards, surprises, long_tail=tail or grows
            )
    if not (tail or grows or patterned):
        return None
    cells, quasi = group(~corrupt), settings._replace(family="quasi", robust=False)
    tweedie = [quasi._replace(family="tweedie")] if log_link and is_skewed(cells) else []
    candidates = [*tweedie, quasi if tail or patterned else settings]
    if gaussian is None and not cells.squares.any():
        candidates.append(settings)  # The tails may be all structure, as in a block that pays.
    first = fit_model(cells, candidates[0], rng)
    best = _best_held_out(cells, first, candidates, rng)
    if best is settings and gaussian is not None:
        return None
    return Choice(first if best is candidates[0] else fit_model(cells, best, rng), best, corrupt)


def _noise_grows(gaussian: RewardModel, rewards: Cells, surprises: Floats) -> bool:
    """Tell whether the rewards stray further from the fit where it is further from their limit."""
    origin, sign = log_origin(rewards)
    distances = sign * (gaussian.predict(rewards.rows, rewards.columns) - origin)
    upper, sizes = distances > np.median(distances), np.minimum(np.abs(surprises), OUTLIER)
    if not upper.any():
        return False
    gap, error = sizes[upper].mean() - sizes[~upper].mean(), 2 * sizes.std() / np.sqrt(len(sizes))
    return bool(gap > max(CLEAR * error, LEAST_GROWTH * sizes.mean()))


def _best_held_out(
    cells: Cells, first: RewardModel, candidates: list[Settings], rng: np.random.Generator
) -> Settings:
    """Return the first candidate, whose fit is given, unless another clearly predicts better."""
    if len(candidates) == 1 or len(cells.rows) < FEWEST_CELLS:
        return candidates[0]
    held = next(held_out_masks(len(cells.rows), HELD_OUT_SHARE, rng))
    train, test = cells.take(~held), cells.take(held)
    rough = [each._replace(tol=max(each.tol, ROUGH_TOL)) for each in candidates]
    models = [refit(first, train, rough[0]), *(fit_model(train, each, rng) for each in rough[1:])]
    found = np.array([model.predict(test.rows, test.columns) for model in models])
    # By plain squares a few large cells would decide, and by relative ones the many that matter
    # least. So squares are divided by the deviation, at the prediction that makes it the largest.
    judge = next(model for model in models if model.dispersion is not None)
    scales = np.max([judge.noise_scales(each, test.rows, test.columns) for each in found], axis=0)
    weights = np.sqrt(count_precisions(test.counts, judge.misfit_share) / scales)
    losses = weights * ((test.means - found) / judge.scale) ** 2
    gains = losses[0] - losses
    clear = gains.mean(axis=1) > CLEAR * gains.std(axis=1) / np.sqrt(len(weights))
    return candidates[int(np.argmax(gains.mean(axis=1) * clear))]


def fit_unweighted(
    cells: Cells,
    settings: Settings,
    rng: np.random.Generator,
    *,
    features: tuple[Floats | None, Floats | None] = (None, None),
    start: RewardModel | None = None,
) -> tuple[RewardModel, Settings]:
    """Fit cells with equal weights. Also return the settings that give the same likelihood.

    That is chosen from the cells, unless the settings name it. The fit of much the same cells, as
    a `start`, saves the choice and most of the sweeps.
    """
    settings = with_designs(settings, cells, features)
    if start is not None and start.robust == settings.robust:
        settings = settings._replace(family=start.family)
        # The log link starts afresh, since its guide and its origin depend on the rewards.
        return fit_model(cells, settings, rng, None if start.log_sign else start), settings
    if settings.family is not None:
        return fit_model(cells, settings, rng), settings
    gaussian = fit_model(cells, settings, rng) if worth_a_first_fit(cells, settings) else None
    if (choice := better_fit(gaussian, cells, cells.take, settings, rng)) is not None:
        return choice.model, choice.settings
    assert gaussian is not None
    return gaussian, settings
