"""Playing episodes in an environment, single or vectorised, in any of the autoreset modes.

A vector environment mixes its resets into its steps. What comes out of here is free of them: each
episode starts at a reset, holds only steps that were taken, and ends in its true last observation.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from bmdp_fast._support.extras import require
from bmdp_fast.integrations.gym.spaces import revealed_reward, sample_action

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gym")

# From a sequence of observations to a copy of them, in whatever form the caller wants to keep.
Reader = Callable[[Any], Any]
# From each copy's observation, step and action mask (or None) to its action.
Policy = Callable[[Sequence[Any], list[int], list[Any]], Any]
_INFO_KEYS = ("action_mask", "reward_revealed", "final_obs", "final_info")


@dataclass
class Rollout:
    """An episode. A withheld reward is NaN, and each observation has an action mask or None."""

    observations: list[Any]
    masks: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False


# One copy's observation, reward, terminated, truncated and next mask. None if it only reset.
_Outcome = tuple[Any, float, bool, bool, Any] | None
_Start = tuple[Any, Any]  # An observation and its mask.


def spaces_of(env: Any) -> tuple[Any, Any, int]:
    """Return the observation space and the action space of one copy, and the number of copies."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        return env.single_observation_space, env.single_action_space, env.num_envs
    if not hasattr(env, "action_space") or hasattr(env, "step_async"):  # As Stable-Baselines3's.
        raise TypeError(
            f"env must be a Gymnasium environment, as gymnasium.make or make_vec gives; got "
            f"{type(env).__name__}."
        )
    return env.observation_space, env.action_space, 1


def rollouts(
    env: Any,
    policy: Policy,
    read: Reader,
    *,
    n_episodes: int,
    max_steps: int,
    seed: int,
    strict_budget: bool = False,
) -> Iterator[Rollout]:
    """Yield the first `n_episodes` that start, in the order in which they end.

    Taking the first that end would favour short ones. The copies of a vector environment step
    together, so some play on unlogged until the last episode ends. With a `strict_budget` none
    does: the episodes under way are cut off as soon as a copy would start one too many.
    """
    vector = isinstance(env, gymnasium.vector.VectorEnv)
    copies = _Vector(env, read) if vector else _Single(env, read)
    running = [Rollout([seen], [mask]) for seen, mask in copies.reset(seed)]
    numbers, n_started, n_left = list(range(len(running))), len(running), n_episodes
    while True:
        now = [episode.observations[-1] for episode in running]
        steps = [len(episode.actions) for episode in running]
        actions = policy(now, steps, [episode.masks[-1] for episode in running])
        # A policy may reuse its buffer, and an environment may write to its action.
        taken, done = copy.deepcopy(actions), []
        for at, outcome in enumerate(copies.step(actions)):
            episode = running[at]
            if outcome is None:
                seen, mask = copies.start(at)
                running[at] = Rollout([seen], [mask])
                continue
            seen, reward, episode.terminated, truncated, mask = outcome
            episode.observations.append(seen)
            episode.masks.append(mask)
            episode.actions.append(taken[at])
            episode.rewards.append(reward)
            if episode.terminated or truncated or steps[at] + 1 == max_steps:
                done.append(at)
        if not done:
            continue
        for at in done:
            if numbers[at] < n_episodes:
                n_left -= 1
                yield running[at]
            numbers[at], n_started = n_started, n_started + 1
        if strict_budget and n_started > n_episodes:
            yield from (e for at, e in enumerate(running) if at not in done and e.actions)
            return
        if not n_left:
            return
        copies.restart(done, max_steps)
        for at in done:
            seen, mask = copies.start(at)
            running[at] = Rollout([seen], [mask])


class _Single:
    """An environment as one copy."""

    def __init__(self, env: Any, read: Reader) -> None:
        self.env, self.read = env, read

    def reset(self, seed: int | None) -> list[_Start]:
        observation, info = self.env.reset(seed=seed)
        self.first = self.read([observation])[0], copy.deepcopy(info.get("action_mask"))
        return [self.first]

    def step(self, actions: Any) -> list[_Outcome]:
        observation, reward, terminated, truncated, info = self.env.step(actions[0])
        seen, mask = self.read([observation])[0], copy.deepcopy(info.get("action_mask"))
        return [(seen, revealed_reward(reward, info), bool(terminated), bool(truncated), mask)]

    def restart(self, done: list[int], max_steps: int) -> None:
        self.reset(None)

    def start(self, at: int) -> _Start:
        return self.first


class _Vector:
    """A vector environment.

    `stopped` flags the copies whose last step ended an episode, and `idle` those that will spend
    the next step on their reset.
    """

    def __init__(self, env: Any, read: Reader) -> None:
        self.env, self.read, self.n = env, read, env.num_envs
        modes = gymnasium.vector.AutoresetMode
        # The metadata may be shared with other environments of its class.
        mode = getattr(env.unwrapped, "autoreset_mode", None)
        mode = modes(mode or env.metadata.get("autoreset_mode", modes.NEXT_STEP))
        self.next_step, self.same_step = mode == modes.NEXT_STEP, mode == modes.SAME_STEP
        # Without shared memory, a worker's `reset` does not call off an autoreset that is due.
        self.sticky = self.next_step and not getattr(env.unwrapped, "shared_memory", True)
        self.stopped = self.idle = np.zeros(self.n, dtype=bool)

    def _observe(self, batch: Any, info: Any) -> None:
        if not isinstance(batch, np.ndarray):
            batch = list(gymnasium.vector.utils.iterate(self.env.observation_space, batch))
        self.seen = self.read(batch)
        self.infos = _per_copy(info, self.n)
        self.masks = [copy.deepcopy(own.get("action_mask")) for own in self.infos]

    def reset(self, seed: int) -> list[_Start]:
        self._observe(*self.env.reset(seed=seed))
        if self.sticky:  # One unlogged step shows which autoresets are due from earlier use.
            space = copy.deepcopy(self.env.single_action_space)
            space.seed(seed)
            self.step([sample_action(space, mask) for mask in self.masks])
            self.restart(list(range(self.n)), 1)
        return [self.start(at) for at in range(self.n)]

    def step(self, actions: Any) -> list[_Outcome]:
        if not isinstance(actions, np.ndarray):
            utils, space = gymnasium.vector.utils, self.env.single_action_space
            empty: Any = utils.create_empty_array(space, self.n)
            actions = utils.concatenate(space, actions, empty)
        batch, paid, terminated, truncated, info = self.env.step(actions)
        self._observe(batch, info)
        idle, self.stopped = self.idle, np.logical_or(terminated, truncated) & ~self.idle
        self.idle = self.stopped & self.next_step
        outcomes: list[_Outcome] = []
        for at, (seen, own) in enumerate(zip(self.seen, self.infos, strict=True)):
            if self.same_step and self.stopped[at]:  # Those two are of the reset.
                seen, own = self.read([own["final_obs"]])[0], own.get("final_info", {})
            ends = bool(terminated[at]), bool(truncated[at])
            outcome = seen, revealed_reward(paid[at], own), *ends, self.masks[at]
            outcomes.append(None if idle[at] else outcome)
        return outcomes

    def restart(self, done: list[int], max_steps: int) -> None:
        """Reset those of the `done` copies that do not reset themselves."""
        if len(done) == self.n and not (self.same_step or self.sticky):
            self._observe(*self.env.reset())
            self.idle = np.zeros(self.n, dtype=bool)
            return
        waiting = np.zeros(self.n, dtype=bool)
        waiting[done] = True
        if self.next_step or self.same_step:
            waiting &= ~self.stopped
        if not waiting.any():
            return
        before, masks = self.seen, self.masks
        self._observe(*self.env.reset(options={"reset_mask": waiting}))
        for at in np.flatnonzero(~waiting):
            self.masks[at] = masks[at]
            if not _same(before[at], self.seen[at]):
                raise ValueError(
                    f"An episode must be cut off after {max_steps} steps, but this vector "
                    "environment cannot reset one copy alone. Give it a time limit of that many "
                    "steps."
                )

    def start(self, at: int) -> _Start:
        """Return a copy's first observation and mask. An idle copy's are replaced a step later."""
        return self.seen[at], self.masks[at]


def _per_copy(info: Any, n: int, keys: Iterable[str] = _INFO_KEYS) -> list[dict[str, Any]]:
    """Return some keys of a vector environment's info for each copy, as `DictInfoToList` does."""
    if isinstance(info, list):
        return info
    infos: list[dict[str, Any]] = [{} for _ in range(n)]
    for key in filter(info.__contains__, keys):
        values = info[key]
        if isinstance(values, dict):
            parts = _INFO_KEYS if key == "final_info" else [k for k in values if k[0] != "_"]
            values = _per_copy(values, n, parts)
        for at in np.flatnonzero(info.get(f"_{key}", np.ones(n))):
            infos[at][key] = values[at]
    return infos


def _same(first: Any, second: Any) -> bool:
    """Compare two observations, whose parts may be arrays."""
    if isinstance(first, dict):
        return all(_same(first[key], second[key]) for key in first)
    if isinstance(first, tuple):
        return all(map(_same, first, second))
    return np.array_equal(first, second)
