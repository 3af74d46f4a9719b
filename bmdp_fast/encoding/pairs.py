"""The transitions that an encoder is fitted to: a sample, in an order that the log's own does not
affect, with whole episodes held out."""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast.data.episodes import endings_of
from bmdp_fast.data.splitting import MIN_PIECES, folds
from bmdp_fast.data.trajectories import Trajectories, steps_only

MAX_PAIRS = 100_000  # More sharpen an embedding of a few hundred features very little.
MAX_GROUPS = 32  # Rarer actions than these share one matrix of cross-covariances.
HELD_OUT = 0.2  # Of the transitions. They choose the features and the number of codes.


class Pairs(NamedTuple):
    """Transitions, in random order.

    Attributes
    ----------
    rows : the position of each one's observation. The next observation follows it.
    groups : its action, with the rare ones counted as one.
    rewards : standardised, and zero where they were not revealed.
    endings : whether it ended the episode for good. Its next observation is then not used.
    held : whether it is held out.
    """

    rows: Ints
    groups: Ints
    rewards: Floats
    endings: Bools
    held: Bools

    def take(self, chosen: Bools | Ints | slice) -> "Pairs":
        """Return some of the transitions."""
        return Pairs._make(column[chosen] for column in self)


def sample_steps(log: Trajectories, rng: np.random.Generator) -> tuple[Ints, Bools]:
    """Return the positions of at most `MAX_PAIRS` transitions, and which are held out."""
    order, lengths = _by_content(log), log.lengths - 1
    starts, lengths = (log.offsets[:-1] - np.arange(len(log)))[order], lengths[order]
    chosen = rng.choice(log.n_transitions, min(log.n_transitions, MAX_PAIRS), replace=False)
    ends = np.cumsum(lengths)
    episodes = np.searchsorted(ends, chosen, side="right")
    steps = chosen - (ends - lengths)[episodes]
    # Neighbouring steps are alike, so runs of them are held out together.
    run = max(log.n_transitions // MIN_PIECES, 1)
    return starts[episodes] + steps, next(folds(chosen - steps % run, HELD_OUT, rng))


def pairs_at(log: Trajectories, steps: Ints, held: Bools, actions: Ints) -> Pairs:
    """Describe the transitions at the positions `steps`, whose action codes are `actions`."""
    episodes = np.searchsorted(log.offsets - np.arange(len(log) + 1), steps, side="right") - 1
    ranks = np.argsort(np.argsort(-np.bincount(actions), kind="stable"))
    rewards = np.zeros(len(steps))
    if log.rewards is not None and (shown := ~np.isnan(log.rewards[steps])).any():
        paid = log.rewards[steps][shown]
        if np.ptp(paid):
            rewards[shown] = (paid - paid.mean()) / paid.std() / np.sqrt(shown.mean())
    groups = np.minimum(ranks[actions], MAX_GROUPS - 1)
    return Pairs(steps + episodes, groups, rewards, endings_of(steps_only(log))[steps], held)


def _by_content(log: Trajectories) -> Ints:
    """Order the episodes by a few of their numbers, whatever the units of those."""
    table = log.observations.reshape(len(log.observations), -1)
    columns = np.linspace(0, table.shape[1] - 1, min(table.shape[1], 16)).astype(int)
    starts, lengths = log.offsets[:-1], log.lengths
    keys = [lengths, log.terminated]
    for rows in (starts, starts + lengths // 2, starts + lengths - 1):
        keys += list(table[rows[:, None], columns].T)
    return np.lexsort(keys)
