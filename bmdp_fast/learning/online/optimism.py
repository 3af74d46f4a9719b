"""How much an action may be worth beyond its estimate, and choosing by that.

Every action is credited with one imaginary transition to the best return that seems possible, and
with the standard error of what followed it. The first draws the agent down any path, however long,
to what it has not tried. The second keeps it from writing off an action for bad luck.
"""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast.learning.online.record import EpisodeBuffer

SPREAD = 0.5  # Each decision scales a bonus by up to this share, so a round tries several actions.


class OptimisticValues(NamedTuple):
    """Each action's estimated value [x, a], and the bonus on top of it."""

    estimates: Floats
    bonuses: Floats

    def values(self) -> Floats:
        """Return the optimistic value of each context."""
        return (self.estimates + self.bonuses).max(axis=1)

    def choose(self, contexts: Ints, allowed: Bools | None, rng: np.random.Generator) -> Ints:
        """Return an action for each context, among those `allowed` [row, action]."""
        scales = rng.uniform(1 - SPREAD, 1 + SPREAD, (len(contexts), self.bonuses.shape[1]))
        scores = self.estimates[contexts] + scales * self.bonuses[contexts]
        if allowed is not None:  # An allowed action wins even where the plan had it barred.
            scores = np.where(allowed, np.nan_to_num(scores), -np.inf)
        return scores.argmax(axis=1)


def add_bonuses(
    estimates: Floats, variances: Floats, support: Floats, ceiling: float, barred: Bools | None
) -> OptimisticValues:
    """Add bonuses to estimates that have `support` transitions behind them.

    A `barred` action is never tried, so hope for it would draw the agent there for ever.
    """
    gaps = np.maximum(ceiling - estimates, 0)
    errors = np.sqrt(np.maximum(variances, 0) / (support + 1))
    estimates = estimates if barred is None else np.where(barred, -np.inf, estimates)
    return OptimisticValues(
        estimates, np.minimum(gaps / (support + 1) + errors, gaps) + 1e-9 * ceiling
    )


def best_possible(record: EpisodeBuffer, n_steps: float) -> float:
    """Return the best rewards seen, earned at every step. If none was positive, hope for one."""
    return float(record.best @ [n_steps, 1]) or 1.0
