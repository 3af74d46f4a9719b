"""A sequential test for a change in the mean rewards, on the errors made in predicting them.

While nothing changes, errors have no bias beyond what the forecast admitted that it did not know.
After a change they have one, in one of four directions: up, down, back towards the mean reward
(the old pattern has gone), or the same way as the next error in the same cell (a new one has come).
Louder noise has no direction, and so is not taken for a change.

The test is a window-limited generalised likelihood ratio (Lai, 1995): for each direction, each
group of cells and each moment, Student's test on the group's errors since that moment.

A learner adapts, so those biases soon fade, and a change that first drew few rewards is missed. On
a table, `find_new_pattern` therefore also compares each cell's rewards before and after a moment,
which needs no forecast and gains power with every reward.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from bmdp_fast._kernels.drift import bias_evidence, next_signs
from bmdp_fast._kernels.types import Floats, Ints

FALSE_ALARM = 1e-6  # Shared among the groups of one test. It is small since an alarm discards data.
# Of the squared bias to the variance. One reward then multiplies the odds by ten at most, so that a
# short run of equal rewards proves nothing, however exact the earlier ones looked.
MOST_RATIO = 99.0
# In log likelihood: explanations this close to the best are plausible too. Of such moments the
# latest is taken, since to keep an outdated reward costs more than to lose a good one.
DOUBT = 5.0
FEWEST_COMPARED = 10  # Cells, and repeats on each side of a moment. Fewer say little of a table.
# Of the squares between periods, over the noise. An agent returns to cells whose rewards were
# lucky, which alone raises this above one.
LEAST_RATIO = 2.0
WILD_RATIO = 9.0  # For one cell. The cap keeps a few wild rewards from passing for a change in all.
SPACING = 1.4  # Each moment tried is this many times as long ago as the last.


class Forecasts(NamedTuple):
    """Revealed rewards in their order in time, and what was said of each before it was seen."""

    cells: Ints
    errors: Floats
    predictions: Floats
    tolerances: Floats  # How far the prediction may be from the mean, though nothing has changed.
    noise: Floats  # The variance of the reward about its mean.


def find_changes(forecasts: Forecasts, n_cells: int, partitions: Sequence[Ints] = ()) -> Ints:
    """Return for each cell the position of the first reward since it changed, or -1 if it has not.

    Cells may change singly, all together, or by the groups of a partition, which has a group for
    each cell. The narrowest of the best explanations is taken first, and the other cells are then
    tested again.
    """
    starts = np.full(n_cells, -1)
    partitions = [np.zeros(n_cells, np.int8), *partitions, np.arange(n_cells)]
    while len(left := np.flatnonzero(starts[forecasts.cells] < 0)):
        rest = Forecasts._make(part[left] for part in forecasts)
        directions = _directions(rest)
        tests = [_evidence(rest, directions, groups[rest.cells]) for groups in partitions]
        alarms = [
            (found.max(), at) for at, (found, needed) in enumerate(tests) if found.max() > needed
        ]
        if not alarms:
            break
        best = max(at for peak, at in alarms if peak > max(alarms)[0] - DOUBT)
        evidence, groups = np.subtract(*tests[best]), partitions[best]
        own, peaks = groups[rest.cells], np.zeros(int(groups.max()) + 1)
        np.maximum.at(peaks, own, evidence)
        plausible = (peaks[own] > 0) & (evidence > peaks[own] - DOUBT)
        latest = np.full(len(peaks), -1)
        np.maximum.at(latest, own[plausible], left[plausible])
        starts = np.maximum(starts, latest[groups])
    return starts


def find_new_pattern(cells: Ints, rewards: Floats) -> int:
    """Return the position of the first reward since the cells' means changed at large, or -1.

    This is an analysis of variance between two periods, within cells.
    """
    codes, distinct = pd.factorize(cells)
    values = rewards - rewards[np.unique(codes, return_index=True)[1]][codes]

    def tallies(part: slice) -> Floats:
        terms = None, values[part], values[part] ** 2
        return np.array([np.bincount(codes[part], each, len(distinct)) for each in terms])

    whole, after = tallies(slice(None)), np.zeros((3, len(distinct)))
    found, best, stop, ago = -1, LEAST_RATIO, len(codes), 2.0 * FEWEST_COMPARED
    while (start := len(codes) - int(ago)) >= 2 * FEWEST_COMPARED:
        after += tallies(slice(start, stop))
        ratio, chance = _between_periods(whole - after, after)
        if chance < FALSE_ALARM and ratio > best:
            # The change may lie anywhere up to the next moment, and no outdated reward should stay.
            found, best = min(stop, len(codes) - FEWEST_COMPARED), ratio
        stop, ago = start, SPACING * ago
    return found


def _between_periods(*periods: Floats) -> tuple[float, float]:
    """Return the mean F ratio of the cells in both periods, and its chance with no change."""
    counts, sums, squares = np.stack(periods, axis=1)
    means, freedom = sums / np.maximum(counts, 1), np.maximum(counts - 1, 0)
    within, both = np.maximum(squares - sums * means, 0), np.flatnonzero(counts.all(axis=0))
    if min(len(both), repeats := freedom.sum(axis=1).min()) < FEWEST_COMPARED:
        return 0.0, 1.0
    between = (means[0, both] - means[1, both]) ** 2 / (1 / counts[:, both]).sum(axis=0)
    # The largest noise counts, or louder noise or a move to noisy cells would pass for a change.
    own = within[:, both].sum(axis=0) / np.maximum(freedom[:, both].sum(axis=0), 1)
    noise = np.maximum(own, (within.sum(axis=1) / freedom.sum(axis=1)).max())
    ratio = float(np.mean(between / np.maximum(noise, between / WILD_RATIO + 1e-300)))
    return ratio, float(fdtrc(len(both), repeats, ratio))


def _directions(forecasts: Forecasts) -> list[Floats]:
    cells, distinct = pd.factorize(forecasts.cells)
    up, predictions = np.ones(len(cells)), forecasts.predictions
    back = np.sign(predictions.mean() - predictions)
    return [up, -up, back, next_signs(cells, len(distinct), forecasts.errors)]


def _evidence(forecasts: Forecasts, directions: list[Floats], groups: Ints) -> tuple[Floats, float]:
    """Return the evidence for a change at each step, and what an alarm needs."""
    codes, distinct = pd.factorize(groups)
    _, errors, _, tolerances, noise = forecasts
    found = [
        bias_evidence(codes, len(distinct), errors, each, tolerances, noise, MOST_RATIO)
        for each in directions
    ]
    return np.max(found, axis=0), float(np.log(len(distinct) / FALSE_ALARM))
