"""A sequential test for a change in the mean rewards, on the errors made in predicting them.

While nothing changes, errors have no bias beyond what the forecast admitted that it did not know.
After a change they have one, in one of four directions: up, down, back towards the mean reward
(the old pattern has gone), or the same way as the next error in the same cell (a new one has come).
Louder noise has no direction, and so is not taken for a change.

The test is a window-limited generalised likelihood ratio (Lai, 1995): for each direction, each
group of cells and each moment, Student's test on the group's errors since that moment.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bmdp_fast._kernels.drift import bias_evidence, next_signs
from bmdp_fast._kernels.types import Floats, Ints

FALSE_ALARM = 1e-6  # Shared among the groups of one test. It is small since an alarm discards data.
# Of the squared bias to the variance. One reward then multiplies the odds by ten at most, so that a
# short run of equal rewards proves nothing, however exact the earlier ones looked.
MOST_RATIO = 99.0
# In log likelihood: explanations this close to the best are plausible too. Of such moments the
# latest is taken, since to keep an outdated reward costs more than to lose a good one.
DOUBT = 5.0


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
