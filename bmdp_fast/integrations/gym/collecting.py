"""Running a policy in an environment, and logging what it sees."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.extras import require
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast.data.episodes import Episodes, revised
from bmdp_fast.data.forms import as_members
from bmdp_fast.data.trajectories import Trajectories, with_action_form
from bmdp_fast.encoding.discretizers import Encoder
from bmdp_fast.integrations.gym.rollouts import rollouts, spaces_of
from bmdp_fast.integrations.gym.spaces import (
    action_form,
    allows,
    batch_codes,
    check_encoder,
    checked_mask,
    n_allowed,
    n_values,
    sample_action,
)

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gym")


def collect_episodes(
    env: Any,
    n_episodes: int,
    *,
    policy: Any = None,
    max_steps: int = 1000,
    context_encoder: Encoder | None = None,
    action_encoder: Encoder | None = None,
    random_state: Seed = None,
) -> Episodes | Trajectories:
    """Run a policy in an environment, and return the log. Withheld rewards become NaN.

    Each episode keeps whether it terminated, and a context in which all do is declared terminal.
    Ids are the environment's own values, and a tuple such as (14, 10, 0) is the id "14 10 0". With
    no policy and discrete actions, the log holds the probability of each action. Observations from
    a `Box`, with no encoder, give `Trajectories`, whose actions may be from a `Box` too.

    Parameters
    ----------
    env : gymnasium.Env or gymnasium.vector.VectorEnv
        Of a vector environment, the log holds the first `n_episodes` that start.
    n_episodes : int
    policy : callable, LearnedPolicy or Plan, optional
        A function goes from one observation to one action. None samples the action space, within
        ``info["action_mask"]`` if there is one. So does a learned policy whose choice is barred.
    max_steps : int
        Truncate an episode after this many steps.
    context_encoder, action_encoder : callable, optional
        From a batch of observations, or of actions, to codes. Discrete spaces need none, nor do
        MultiDiscrete, MultiBinary, and Tuple or Dict spaces of these.
    random_state : int, Generator, RandomState or None

    Examples
    --------
    >>> collect_episodes(gymnasium.make("FrozenLake-v1"), 50, random_state=0).n_contexts
    16
    """
    observation_space, action_space, _ = spaces_of(env)
    n_episodes = check_integer("n_episodes", n_episodes)
    max_steps = check_integer("max_steps", max_steps)
    spaces = {
        "context": (observation_space, context_encoder),
        "action": (action_space, action_encoder),
    }
    vectors = context_encoder is None and isinstance(observation_space, gymnasium.spaces.Box)
    for name, (space, encoder) in spaces.items():
        if n_values(space) is None and not (vectors and isinstance(space, gymnasium.spaces.Box)):
            check_encoder(name, space, encoder)
    form, centres = action_form(action_space), getattr(action_encoder, "centers_", np.empty(0))
    if action_encoder is not None and not len(centres) and not (policy is None or callable(policy)):
        raise ValueError(
            "The policy gives codes, and action_encoder has no centers_ to turn them into actions. "
            "Pass a function of the observation as the policy."
        )
    rng, sampler = as_generator(random_state), copy.deepcopy(action_space)
    sampler.seed(draw_seed(rng))

    def choose(observations: Sequence[Any], steps: list[int], masks: list[Any]) -> list[Any]:
        if policy is None:
            return [sample_action(sampler, mask) for mask in masks]
        if callable(policy):
            return [policy(observation) for observation in observations]
        chosen = []
        for observation, step, mask in zip(observations, steps, masks, strict=True):
            seen = [observation]
            if context_encoder is not None:
                seen = batch_codes("context", context_encoder, observation_space, seen)
            action = policy.act(seen, step=step)[0]
            if action_encoder is not None:
                action = centres[action]
            if getattr(policy, "action_form", None) is None:
                action = as_members(form, action, ())
            barred = not allows(action_space, checked_mask(action_space, mask), action)
            chosen.append(sample_action(sampler, mask) if barred else action)
        return chosen

    contexts, actions, rewards, ended = [], [], [], []
    uniform = policy is None and action_encoder is None and n_values(action_space) is not None
    chances: Any = [] if uniform else None
    # Some environments reuse one buffer for all their observations, so each is copied.
    for episode in rollouts(
        env, choose, copy.deepcopy, n_episodes=n_episodes, max_steps=max_steps, seed=draw_seed(rng)
    ):
        contexts.append(_logged("context", *spaces["context"], episode.observations))
        actions.append(_logged("action", *spaces["action"], episode.actions))
        rewards.append(np.array(episode.rewards))
        ended.append(episode.terminated)
        if uniform:
            masks = (checked_mask(action_space, mask) for mask in episode.masks[:-1])
            chances.append(1 / np.array([n_allowed(action_space, mask) for mask in masks], float))
    if vectors:
        start = getattr(action_space, "start", 0) if action_encoder is None else 0
        actions = [part if part.dtype == object else part + start for part in actions]
        played = Trajectories(
            contexts, actions, rewards, terminated=ended, action_probabilities=chances
        )
        return with_action_form(played, form if action_encoder is None else None)
    log = Episodes.from_arrays(
        contexts,
        actions,
        rewards,
        n_contexts=_size(*spaces["context"]),
        n_actions=_size(*spaces["action"]),
        terminated=ended,
        action_probabilities=chances,
        missing=[],
    )
    changes: dict[str, Any] = {"action_form": form if action_encoder is None else None}
    for name, (space, encoder) in spaces.items():
        if encoder is None and isinstance(space, gymnasium.spaces.Discrete) and space.start:
            changes[f"{name}_ids"] = getattr(log, f"{name}_ids") + int(space.start)
            if name == "context":
                changes["terminal_contexts"] = log.terminal_contexts + int(space.start)
    return revised(log, **changes)


def _logged(name: str, space: Any, encoder: Encoder | None, samples: list[Any]) -> Any:
    """Return a batch of samples as codes, as vectors or, where they have parts, as tuples."""
    if encoder is None and isinstance(space, gymnasium.spaces.Box):
        return np.array(samples, space.dtype).reshape(len(samples), *(space.shape or [1]))
    if encoder is not None or isinstance(space, gymnasium.spaces.Discrete):
        return batch_codes(name, encoder, space, samples)
    parts = (sample if isinstance(sample, dict) else tuple(sample) for sample in samples)
    return np.fromiter(parts, dtype=object)


def _size(space: Any, encoder: Encoder | None) -> int | None:
    discrete = encoder is None and isinstance(space, gymnasium.spaces.Discrete)
    return int(space.n) if discrete else getattr(encoder, "n_codes_", None)
