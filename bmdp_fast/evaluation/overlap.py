"""How the logged behaviour overlaps with a policy: the ratios and weights of importance sampling.

Logged probabilities are used as they are. The others start from a model of the behaviour, and are
then calibrated on the event that matters, which is that the log took the policy's favourite action.
That works across contexts that are each too rare for probabilities of their own, and it sees the
step and the episode's history, on which a behaviour may depend.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import logit

from bmdp_fast._kernels.types import Array, Bools, Floats
from bmdp_fast.evaluation.decisions import Choices, Decisions, running_sums, some
from bmdp_fast.regression.trees import boost_classes

ENOUGH_EPISODES = 10  # Effective ones, below which a weighted mean says little of its own error.
MIN_LEAF = 50  # Rows behind each calibrated chance.
MATCHES = 5  # By chance, one gap between matches is longer than the next five 3% of the time.
CONTRADICTION = 4.0  # Standard errors by which ratios must fall short of one to count as missing.


class Habits(NamedTuple):
    """A model's view of the behaviour at each held-out decision, from other folds.

    Attributes
    ----------
    logged, favourite : the chances of the logged action, and of the policy's favourite.
    columns, categorical : what else is known of the context, for the calibration.
    """

    logged: Floats
    favourite: Floats
    columns: Array
    categorical: Bools


class Overlap(NamedTuple):
    """The overlap at each held-out decision.

    Attributes
    ----------
    chances : of the logged action under the behaviour.
    ratios : the policy's chance of that action, over the behaviour's.
    never : the chance that the policy takes an action which, in such places, the log never does.
    missing : the further share of its decisions by which the ratios fail to average one.
    """

    chances: Floats
    ratios: Floats
    never: Floats
    missing: float


class Weights(NamedTuple):
    """Each held-out decision's discounted weight, and the effective episodes at each step."""

    weights: Floats
    effective: Floats

    @property
    def n_reached(self) -> int:
        """The steps for which enough episodes follow the policy."""
        return int(np.argmin(np.append(self.effective, 0) >= ENOUGH_EPISODES))


def importance_weights(decisions: Decisions, ratios: Floats, memory: int | None = None) -> Weights:
    """Multiply the ratios along each episode, or only the last `memory` of them.

    At each step the products are scaled to sum to one over the episodes, in which one that is over
    keeps its last product.
    """
    runs, places = decisions.runs, np.arange(len(ratios))
    logs = running_sums(np.log(np.where(ratios > 0, ratios, 1)), runs)
    zeros = running_sums((ratios == 0).astype(np.int64), runs)
    if memory is not None:
        logs, zeros = (sums - (runs >= memory) * np.roll(sums, memory) for sums in (logs, zeros))
    used = (runs == decisions.times[decisions.rows]) & (runs < (decisions.horizon or np.inf))
    logs[zeros > 0] = -np.inf
    last = used & ~(np.append(runs[1:] > 0, False) & used[(places + 1) % len(runs)])
    totals = []
    for power in (1, 2):
        going, ended = np.full((2, runs[used].max(initial=0) + 2), -np.inf)
        np.logaddexp.at(going, runs[used], power * logs[used])
        np.logaddexp.at(ended, runs[last] + 1, power * logs[last])
        totals.append(np.logaddexp(going, np.logaddexp.accumulate(ended))[:-1])
    total, squares = np.where(np.isfinite(totals), totals, [[0.0], [np.inf]])
    weights = np.zeros(len(runs))
    weights[used] = np.exp(logs[used] - total[runs[used]]) * decisions.discount ** runs[used]
    return Weights(decisions.deciding * weights, np.exp(2 * total - squares))


def find_overlap(decisions: Decisions, choices: Choices, habits: Habits) -> Overlap:
    """Return the ratios, and what they cannot reach."""
    agreed, logged = choices.agreed, decisions.held.probabilities
    agreement = _agreement(decisions, choices, habits)
    others = habits.logged * (1 - agreement) / np.maximum(1 - habits.favourite, habits.logged)
    chances = np.where(np.isnan(logged), np.where(agreed, agreement, others), logged)
    ratios, never = choices.taken / chances, choices.liked * (agreement == 0)
    missing = shortfall(decisions, 1 - never - ratios)
    if never.any():
        never = never * _on_course(decisions, ratios)
    return Overlap(chances, ratios, never, missing)


def _on_course(decisions: Decisions, ratios: Floats) -> Floats:
    """Weigh the decisions so that those of episodes that still follow the policy stand for all.

    An episode that has left the policy may never come back to it, as in an A/B test. That is no
    lack of data at the steps where enough other episodes are still on course.
    """
    runs = decisions.runs
    following = running_sums(1 * (ratios == 0), runs) == (ratios == 0)
    shares = np.bincount(runs, following)[runs] / np.bincount(runs)[runs]
    reached = (runs < importance_weights(decisions, ratios).n_reached) & (shares > 0)
    return np.where(reached, following / np.maximum(shares, 1e-300), 1)


def shortfall(decisions: Decisions, terms: Floats) -> float:
    """Return the mean of terms that should average zero, as far as it is surely above that."""
    sums = np.bincount(decisions.clusters[0], terms)
    excess = sums.sum() ** 2 - CONTRADICTION**2 * len(sums) * np.var(sums)
    return float(excess**0.5 / len(terms)) if min(excess, sums.sum()) > 0 else 0.0


def _agreement(decisions: Decisions, choices: Choices, habits: Habits) -> Floats:
    """Return the chance that each decision is the policy's favourite."""
    agreed = choices.agreed
    if agreed.all() or not agreed.any():
        return agreed * 1.0
    hits, sizes = _blocks(habits.favourite, agreed)
    start = logit((hits + agreed.mean()) / (sizes + 1))
    times = decisions.times[decisions.rows]
    run, follows = decisions.runs, decisions.runs > 0
    history = [
        np.roll(agreed, 1),
        np.roll(decisions.held.actions, 1) == choices.favourites,
        np.roll(decisions.held.rewards, 1),
        (running_sums(agreed, run) - agreed) / np.maximum(run, 1),
    ]
    known = [habits.favourite, times, *(np.where(follows, column, np.nan) for column in history)]
    columns = np.column_stack([choices.favourites, habits.columns, *known])
    categorical = np.r_[True, habits.categorical, np.zeros(len(known), bool)]
    rows, logits = some(times >= 0), np.outer(start, [0, 1])
    held = decisions.clusters[0][rows] % 4 == 1  # Whole episodes tell the trees when to stop.
    trees = boost_classes(
        columns[rows], 1 * agreed[rows], logits[rows], categorical, held=held, min_leaf=MIN_LEAF
    )
    scores = start + trees.predict(columns)[:, 0]
    # Some rows lie below the lowest match by chance, about as many as between two matches.
    lowest = np.sort(scores[agreed])[: MATCHES + 1]
    if np.sum(scores < lowest[0]) <= np.sum((lowest[0] <= scores) & (scores <= lowest[-1])):
        scores = np.maximum(scores, lowest[0])
    hits, sizes = _blocks(scores, agreed)
    return hits / sizes


def _blocks(scores: Floats, agreed: Bools) -> tuple[Floats, Floats]:
    """Return the hits and the rows in each row's block of an isotonic regression.

    Inverse frequencies average exactly one in each block, however wrong the scores are.
    """
    _, levels, sizes = np.unique(np.round(scores, 6), return_inverse=True, return_counts=True)
    starts = isotonic_regression(np.bincount(levels, agreed) / sizes, weights=sizes).blocks
    blocks = (np.searchsorted(starts, np.arange(len(sizes)), side="right") - 1)[levels]
    hits: Array = np.bincount(blocks, agreed)
    return hits[blocks], np.bincount(blocks)[blocks] * 1.0
