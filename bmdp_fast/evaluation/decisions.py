"""A log as the judge reads it: a row per decision, in an order and in folds set by its content."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.threads import spans
from bmdp_fast.data.copies import copy_groups
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.data.splitting import MIN_PIECES, folds
from bmdp_fast.data.steps import steps_of
from bmdp_fast.data.trajectories import Trajectories, continuous_actions, with_contexts
from bmdp_fast.models.dynamics import Model

TEST_SIZE = 0.2  # Five folds, so that each model has most of the log.
ENOUGH = 1_000_000  # Held-out decisions after which no more folds are made.
MAX_FITTED = 100_000  # Decisions behind a supervised model. All the held-out ones correct it.
BATCH = 2**14  # Decisions whose features are in memory at a time.

# From context codes or encoded observations, and a step, to action codes [row], chances
# [row, action] or continuous actions [row, ...].
Policy = Callable[[Array, int], Array]


class Choices(NamedTuple):
    """What a policy does at each held-out decision.

    Attributes
    ----------
    favourites : its likeliest action. With continuous actions, 0 stands for "near its action".
    agreed : whether that action was logged.
    taken, liked : the chances that it gives to the logged action, and to its favourite.
    """

    favourites: Ints
    agreed: Bools
    taken: Floats
    liked: Floats


class Decisions:
    """The decisions of a log, dealt into folds.

    Whole episodes stay together, and so do copies of one. An episode that is over a hundredth of
    the log is cut into pieces, so that a few long ones can be dealt too.

    Parameters
    ----------
    ids : optional
        A model, in whose codes the steps are then given, and which says where episodes start.

    Attributes
    ----------
    steps : every decision. For `Trajectories`, a context is the number of an observation's row.
    times : the step of each within its episode.
    step_folds : the fold of each, or -1 if it is never held out.
    cut_off : whether each episode was cut off while it could still earn.
    lasting : the most decisions that an episode is known to take, or None.
    rows : the positions in `steps` of those that are held out in some fold.
    held : those steps.
    runs : for each of them, how many held-out steps of its episode lead up to it without a gap.
    clusters : for each of them, its piece and, if any was cut, its episode. Copies count as one.
    """

    def __init__(
        self,
        log: Episodes | Trajectories,
        horizon: int | None,
        discount: float,
        rng: np.random.Generator,
        test_size: float = TEST_SIZE,
        ids: Model | None = None,
    ) -> None:
        self.log, self.horizon, self.discount = log, horizon, discount
        groups = copy_groups(log)
        self._order = np.argsort(groups, kind="stable")
        n_rows = int(log.offsets[-1])
        coded = log if isinstance(log, Episodes) else with_contexts(log, np.arange(n_rows), n_rows)
        self.n_actions = (ids or coded).n_actions
        self.action_ids = (ids or coded).action_ids
        self.steps = steps = steps_of(coded[self._order], ids, "held_out" if ids else "log")
        firsts = np.flatnonzero(np.diff(steps.episodes, prepend=-1))
        lengths = np.diff(firsts, append=len(steps.episodes))
        self.times = (np.arange(lengths.sum()) - np.repeat(firsts, lengths)).astype(np.int32)
        self.start_given = ids is not None
        # An episode that starts in a terminal context earns nothing.
        self.deciding = len(firsts) / int(np.count_nonzero(_started(log)))
        if ids is not None:
            self.deciding = float(np.delete(ids.initial, terminals_of(ids)).sum())
        self.cut_off = ~steps.endings[firsts + lengths - 1] & (lengths < (horizon or np.inf))
        self.lasting = horizon or (None if self.cut_off.any() else int(lengths.max()))

        episodes = groups[self._order][steps.episodes]
        pieces = episodes * (MIN_PIECES + 1) + self.times // (len(episodes) // MIN_PIECES + 1)
        self.step_folds, self.n_folds = np.full(len(pieces), -1, np.int32), 0
        for held in folds(pieces, test_size, rng) if test_size else ():
            self.step_folds[held], self.n_folds = self.n_folds, self.n_folds + 1
            if np.count_nonzero(self.step_folds >= 0) >= ENOUGH:
                break
        self.rows = np.flatnonzero(self.step_folds >= 0)
        self.held = steps.take(self.step_folds >= 0)
        places = np.arange(len(self.rows))
        follows = (np.diff(self.rows, prepend=-2) == 1) & (self.times[self.rows] > 0)
        self.runs = places - np.maximum.accumulate(places * ~follows)
        self.clusters = [np.unique(pieces[self.rows], return_inverse=True)[1]]
        if self.times.max() > len(episodes) // MIN_PIECES:
            self.clusters.append(np.unique(episodes[self.rows], return_inverse=True)[1])

    @cached_property
    def row_folds(self) -> Ints:
        """The fold of each of the log's own rows. A last row has that of the step before it."""
        found = np.full(self.log.offsets[-1], -1, np.int32)
        rows = self.log.offsets[self._order[self.steps.episodes]] + self.times
        found[rows + 1] = self.step_folds
        found[rows] = self.step_folds
        return found

    @cached_property
    def doses(self) -> Floats | None:
        """The actions [step, dimension], if they are continuous."""
        if isinstance(self.log, Episodes) or (actions := continuous_actions(self.log)) is None:
            return None
        # Each earlier episode has one observation more than it has actions.
        rows = self.steps.sources - self._order[self.steps.episodes]
        return actions.reshape(len(actions), -1)[rows]


def running_sums(terms: Array, times: Ints) -> Array:
    """Sum `terms` along each episode, up to and including each step."""
    sums = np.cumsum(terms)
    return sums - (sums - terms)[np.arange(len(times)) - times]


def some(wanted: Bools) -> Ints:
    """Return the positions of at most `MAX_FITTED` of the wanted decisions."""
    rows = np.flatnonzero(wanted)
    if len(rows) <= MAX_FITTED:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, MAX_FITTED, replace=False))


def batches(rows: Ints) -> Iterator[Ints]:
    """Yield the rows, `BATCH` at a time."""
    return (rows[start:stop] for start, stop in spans(len(rows), BATCH))


def _started(log: Episodes | Trajectories) -> Bools:
    """Tell which episodes had a decision or were over at once, and were not just cut off."""
    return (log.lengths > 1) | log.terminated
