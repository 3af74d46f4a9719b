"""Noticing that rewards have changed, from each cell's recent rewards against its older ones."""

import numpy as np
from scipy.special import fdtrc

from bmdp_fast._kernels.types import Bools, Floats

FALSE_ALARM = 1e-6  # For each test. A run makes thousands, and an alarm discards data.
LEAST_RATIO = 2.0
FEWEST_CELLS = 10
FEWEST_REPEATS = 5


def drifted_cells(total: Floats, recent: Floats) -> Bools:
    """Flag the cells whose older rewards are out of date: all of them, if the change is broad.

    Each argument holds a count, a mean and the squares about it for every cell, and `total`
    includes `recent`. The tests are analyses of variance, which use no model of the table.
    """
    drifted = np.zeros(total.shape[1], dtype=bool)
    compared = np.flatnonzero((recent[0] > 0) & (total[0] > recent[0]))
    if not len(compared):
        return drifted
    (counts, means, squares), (new_counts, new_means, _) = total[:, compared], recent[:, compared]
    old_counts = counts - new_counts
    between = (new_means - means) ** 2 * new_counts * counts / old_counts
    within, freedom = np.maximum(squares - between, 1e-12 * between), counts - 2
    # The rewards of cells seen in one period only still show the noise.
    apart = np.ones(len(drifted), dtype=bool)
    apart[compared] = False
    pooled_freedom = freedom.sum() + np.maximum(total[0, apart] - 1, 0).sum()
    if not between.any() or pooled_freedom < FEWEST_REPEATS:
        return drifted
    pooled = (within.sum() + total[2, apart].sum()) / pooled_freedom
    # A cell is judged by its own noise too, or a policy's move to noisy cells would pass for drift.
    own = within / np.maximum(freedom, 1)
    ratios = between / np.maximum(own, pooled)

    # The cap keeps a few wild rewards from passing for a broad change.
    broad = np.minimum(ratios, 9).mean()
    significant = fdtrc(len(compared), pooled_freedom, broad) < FALSE_ALARM
    if len(compared) >= FEWEST_CELLS and broad > LEAST_RATIO and significant:
        return ~drifted
    repeated = np.minimum(new_counts, old_counts) >= FEWEST_REPEATS
    drifted[compared] = repeated & (fdtrc(1, np.maximum(freedom, 1), ratios) < FALSE_ALARM / 100)
    return drifted
