"""The sparse term: observed rewards far from the model, and which of them are real."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import OUTLIER, RewardModel


class Outliers(NamedTuple):
    """Positions among the cells, their residuals, and whether repeats bear them out."""

    positions: Ints
    residuals: Floats
    confirmed: Bools


def patterned_extremes(cells: Cells, targets: Floats) -> Ints:
    """Return the extreme cells that crowd one row or column too much for chance, with one sign.

    An action that alone pays is structure, although its rewards look like outliers at first.
    `targets` are the cells' means, centred and scaled.
    """
    extreme = np.flatnonzero(np.abs(targets) > OUTLIER)
    positive = targets[extreme] > 0
    patterned = np.zeros(len(extreme), dtype=bool)
    for codes in (cells.rows, cells.columns):
        sizes, own = np.bincount(codes), codes[extreme]
        totals = np.bincount(own, minlength=len(sizes))[own]
        ups = np.bincount(own[positive], minlength=len(sizes))[own]
        alike = np.where(positive, ups, totals - ups)
        crowded = np.flatnonzero(alike >= np.maximum(3, 0.9 * totals))
        chance = bdtrc(alike[crowded] - 1, sizes[own[crowded]], len(extreme) / len(targets))
        patterned[crowded[chance < 1e-3 / len(sizes)]] = True
    return extreme[patterned]


def find_outliers(model: RewardModel, cells: Cells) -> Outliers:
    """Return the cells whose mean is `OUTLIER` noise deviations or more from the model."""
    far = np.abs(model.surprises(cells)) > OUTLIER if model.robust else np.zeros(0, dtype=bool)
    positions = np.flatnonzero(far)
    own = cells.take(positions)
    residuals = own.means - model.predict(own.rows, own.columns)
    # One wild reward among several moves the mean by exactly one standard error.
    errors = np.sqrt(own.squares / (own.counts * np.maximum(own.counts - 1.0, 1)))
    return Outliers(positions, residuals, (own.counts > 1) & (np.abs(residuals) > 3 * errors))


def list_outliers(
    model: RewardModel,
    cells: Cells,
    outliers: Outliers,
    wild: tuple[Ints, Ints, Floats],
    context_ids: Array,
    action_ids: Array,
) -> pd.DataFrame:
    """List the outlying cells, and the `wild` rewards that their cell's repeats outvoted."""
    own, (rows, columns, rewards) = cells.take(outliers.positions), wild
    return pd.DataFrame(
        {
            "context": context_ids[np.append(own.rows, rows)],
            "action": action_ids[np.append(own.columns, columns)],
            "reward": np.append(own.means, rewards),
            "residual": np.append(outliers.residuals, rewards - model.predict(rows, columns)),
            "count": np.append(own.counts, np.ones_like(rows)),
            "confirmed": np.append(outliers.confirmed, np.zeros(len(rows), dtype=bool)),
        }
    )
