"""What a model of the task tells the judge about a policy."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from bmdp_fast._kernels.types import Bools, Floats
from bmdp_fast._support.frozen import read_only
from bmdp_fast.evaluation.decisions import Policy
from bmdp_fast.evaluation.overlap import Overlap
from bmdp_fast.planning.rewards import ReturnRange

SIGNIFICANT = 2.0  # Standard errors beyond which a difference is not put down to chance.
UNSEEN_OUTCOMES = 2  # Agresti and Coull's imaginary observations, for 95%.


class Valuation(NamedTuple):
    """A policy's value in models that each lack one fold, and how that fold's decisions went.

    The arrays have an entry per held-out decision.

    Attributes
    ----------
    value : the models' mean value from the start.
    decisions : the policy's discounted number of decisions.
    rewards : the reward, or where some are hidden an unbiased stand-in for it.
    values, expected, later : V(x), Q(x, a) and the discounted V(y), at the decision's own step.
    corrections : the temporal difference, times how often the model's policy takes that decision.
    visits : how often the model's policy is where that decision was, per decision of the log.
    strange : [2, decision], whether it starts, and whether it ends, beyond what the others saw.
    leverage : how far one more temporal difference of 1 could move the estimate.
    extreme_gaps : the least and the greatest temporal difference.
    surplus : how much more than the folds' policies the final one is worth in the model.
    unsupported : the discounted number of decisions that have no data behind them.
    charges : what the value would change by if those went as badly, and as well, as can be.
    """

    value: float
    decisions: float
    rewards: Floats
    values: Floats
    expected: Floats
    later: Floats
    corrections: Floats
    visits: Floats
    strange: Bools
    leverage: float
    extreme_gaps: Floats
    surplus: float = 0.0
    unsupported: float = 0.0
    charges: Floats = read_only(np.zeros(2))


class TaskModel(Protocol):
    """The models of a task that were fitted without each fold."""

    extremes: ReturnRange

    def assess(self, policies: Sequence[Policy], final: Policy | None) -> tuple[Overlap, Valuation]:
        """Value a policy for each fold, and compare them with the one that they stand for."""

    @property
    def behaviour(self) -> Valuation:
        """The behaviour's valuation, for which Q(x, a) is V(x)."""
