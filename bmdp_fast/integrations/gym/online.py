"""Learning a policy by playing an environment, single or vectorised."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bmdp_fast._kernels.types import Array
from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.extras import require
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast.integrations.gym.rollouts import rollouts, spaces_of
from bmdp_fast.integrations.gym.spaces import allowed_table, n_values
from bmdp_fast.learning.online.agent import Chooser, OnlineResult, Setting, learn_by_playing
from bmdp_fast.learning.online.record import Played
from bmdp_fast.planning.objective import check_criterion

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gym")

DISCOUNT = 0.99  # The field's usual choice, which looks about a hundred steps ahead.


def learn_online(
    env: Any,
    n_episodes: int,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    max_steps: int = 1000,
    progress: bool = False,
    random_state: Seed = None,
) -> OnlineResult:
    """Explore an environment on purpose, and return the policy that its log supports.

    The agent plays in rounds. After each it finds the states behind its observations, and plans
    with optimism about what it has tried little. Ctrl-C ends the exploring, and returns what has
    been learned.

    Parameters
    ----------
    env : gymnasium.Env or gymnasium.vector.VectorEnv
        With `Discrete` actions. Its observations are a `Box`, or have only discrete parts. No
        action is played that ``info["action_mask"]`` bars.
    n_episodes : int
        The budget. No more episodes are played, so a vector environment may leave a few unused.
    horizon, discount : optional
        As in `bmdp_fast.plan`. An episode is cut off at the horizon. With neither, the discount is
        0.99.
    max_steps : int
        Without a horizon, an episode is cut off after this many steps.
    progress : bool
    random_state : int, Generator, RandomState or None
        It also seeds the environment.

    Returns
    -------
    OnlineResult
        It has `act`, the `policy` with its report, the `log` and the learning `curve`.

    Examples
    --------
    >>> lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
    >>> learned = learn_online(lake, 100, random_state=0)
    >>> learned.act([10, 14])  # Down, and right to the goal.
    array([1, 2])
    """
    seen, taken, n_parallel = spaces_of(env)
    n_episodes = check_integer("n_episodes", n_episodes, at_least=n_parallel)
    if horizon is None and discount is None:
        discount = DISCOUNT
    horizon, discount = check_criterion(horizon, discount, ends=True)
    limit, rng = horizon or check_integer("max_steps", max_steps), as_generator(random_state)
    if not isinstance(taken, gymnasium.spaces.Discrete):
        raise ValueError(
            f"The action space {taken} is not Discrete. Wrap the environment in "
            "gymnasium.wrappers.DiscretizeAction, or learn_policy from logged Trajectories."
        )
    names: dict[Any, int] | None = {} if n_values(seen) else None
    if names is None and not isinstance(seen, gymnasium.spaces.Box):
        raise ValueError(
            f"The observation space {seen} is neither a Box nor discrete. Wrap the environment in "
            "gymnasium.wrappers.FlattenObservation."
        )
    setting = Setting(int(taken.n), int(taken.start), n_parallel, names)
    read = partial(_vectors, seen) if names is None else partial(_codes, names)
    seed = draw_seed(rng)

    def play(choose: Chooser) -> Iterator[Played]:
        def policy(now: Sequence[Any], steps: list[int], masks: list[Any]) -> Array:
            allowed = allowed_table(taken, masks)
            return setting.first_action + choose(np.array(now), np.array(steps), allowed)

        for episode in rollouts(
            env, policy, read, n_episodes=n_episodes, max_steps=limit, seed=seed, strict_budget=True
        ):
            yield Played(
                np.array(episode.observations),
                np.array(episode.actions) - setting.first_action,
                np.array(episode.rewards),
                episode.terminated,
                allowed_table(taken, episode.masks[:-1]),
            )

    return learn_by_playing(play, setting, n_episodes, horizon, discount, progress, rng)


def _vectors(space: Any, observations: Any) -> Array:
    batch = np.array(observations, dtype=space.dtype)
    if batch.shape[1:] != space.shape:
        raise ValueError(f"An observation has shape {batch.shape[1:]}, but the space is {space}.")
    if not np.isfinite(batch).all():
        raise ValueError("The environment gave an observation that is NaN or infinite.")
    return batch if space.shape else batch[:, None]


def _codes(names: dict[Any, int], observations: Any) -> Array:
    """Number discrete observations in the order in which they are first seen."""

    def frozen(value: Any) -> Any:
        if isinstance(value, dict):
            value = [value[key] for key in sorted(value)]
        return tuple(map(frozen, value)) if np.iterable(value) else int(value)

    return np.array([names.setdefault(frozen(value), len(names)) for value in observations])
