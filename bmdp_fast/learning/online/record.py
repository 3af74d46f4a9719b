"""The episodes played so far, in arrays that grow."""

from typing import Any, NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.data.episodes import Episodes, episodes_from_codes
from bmdp_fast.data.trajectories import Trajectories, trajectories_from_rows


class Played(NamedTuple):
    """One episode. It has one observation more than actions, and discrete ones are codes.

    `allowed` flags, as [step, action], what the environment's masks left open, if it had any.
    """

    observations: Array
    actions: Ints
    rewards: Floats
    terminated: bool
    allowed: Bools | None = None


class EpisodeBuffer:
    """Episodes end to end. Episode i has the rows from ``offsets[i]`` up to ``offsets[i + 1]``.

    `actions` and `rewards` have a row beside each observation, of which an episode's last is idle.
    `best` holds the largest rewards, and at least 0, of the steps that go on and that end.
    """

    def __init__(self, n_episodes: int, n_actions: int) -> None:
        self.n_episodes, self.n_actions, self.best = 0, n_actions, np.zeros(2)
        self.offsets: Ints = np.zeros(n_episodes + 1, np.int64)
        self.terminated: Bools = np.zeros(n_episodes, bool)
        self.observations: Array = np.empty(0)
        self.actions: Ints = np.empty(0, np.int32)
        self.rewards: Floats = np.empty(0)
        self.allowed: Bools | None = None

    @property
    def n_rows(self) -> int:
        """The number of observations."""
        return int(self.offsets[self.n_episodes])

    def add(self, episode: Played) -> None:
        """Append an episode. It counts only once it is whole, so an interrupt does no harm."""
        start, seen = self.n_rows, episode.observations
        stop = start + len(seen)
        if stop > len(self.rewards):
            self.observations = grown(self.observations[:start] if start else seen[:0], 2 * stop)
            self.actions = grown(self.actions[:start], 2 * stop)
            self.rewards = grown(self.rewards[:start], 2 * stop)
        if episode.allowed is not None and self.allowed is None:
            self.allowed = np.ones((start, self.n_actions), dtype=bool)
        if self.allowed is not None:
            if stop > len(self.allowed):
                self.allowed = grown(self.allowed[:start], 2 * stop)
            self.allowed[start : stop - 1] = True if episode.allowed is None else episode.allowed
            self.allowed[stop - 1] = False
        self.observations[start:stop] = seen
        self.actions[start : stop - 1] = episode.actions
        self.rewards[start : stop - 1] = episode.rewards
        for kind, paid in enumerate(
            np.split(episode.rewards, [len(seen) - 1 - episode.terminated])
        ):
            self.best[kind] = np.fmax.reduce(paid, initial=self.best[kind])
        self.terminated[self.n_episodes] = episode.terminated
        self.offsets[self.n_episodes + 1] = stop
        self.n_episodes += 1

    def barred(self, rows: Ints | slice, codes: Ints, n_codes: int) -> Bools | None:
        """Flag, as [code, action], what the masks barred in all the `rows` that have a code."""
        if self.allowed is None:
            return None
        at, actions = np.nonzero(self.allowed[rows])
        offered = np.zeros((n_codes, self.n_actions), dtype=bool)
        offered[codes[at], actions] = True
        return ~offered & offered.any(axis=1, keepdims=True)

    def _steps(self) -> dict[str, Any]:
        offsets = self.offsets[: self.n_episodes + 1].copy()
        return {
            "offsets": offsets,
            "actions": np.delete(self.actions[: self.n_rows], offsets[1:] - 1),
            "rewards": np.delete(self.rewards[: self.n_rows], offsets[1:] - 1),
            "terminated": self.terminated[: self.n_episodes].copy(),
        }

    def trajectories(self, first_action: int = 0) -> Trajectories:
        """Return the log of vectors, which shares its observations with the record."""
        steps = self._steps()
        steps["actions"] = steps["actions"] + first_action
        return trajectories_from_rows(self.observations[: self.n_rows], **steps)

    def episodes(self, contexts: Ints, context_ids: Array, first_action: int = 0) -> Episodes:
        """Return the log with a code for each observation."""
        action_ids = first_action + np.arange(self.n_actions)
        return episodes_from_codes(
            contexts=contexts, context_ids=context_ids, action_ids=action_ids, **self._steps()
        )


def grown(array: Array, size: int) -> Array:
    """Return a longer copy. The rows past the old end take no memory until they are written."""
    longer = np.empty((size, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer
