"""The wrapper that gives an agent the rewards of a `PAMC`."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from bmdp_fast._support.extras import require
from bmdp_fast.encoding.discretizers import Encoder
from bmdp_fast.integrations.gym.spaces import Step, batch_codes, revealed_reward, space_codes
from bmdp_fast.shaping.pamc import PAMC, keeps_revealed

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gym")


class GateRewards(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Show each step to a `PAMC`, and give the agent its shaped reward.

    ``info["raw_reward"]`` is what the environment gave, and ``info["raw_reward_revealed"]`` whether
    that was a real reward. This suits on-policy agents; a replay buffer should relabel instead.

    Parameters
    ----------
    env : gymnasium.Env
    pamc : PAMC
        Environments in one process may share it. ``PAMC()``, on features, takes any space that
        Gymnasium can flatten, and is also shown the next observation.
    context_encoder, action_encoder : callable, optional
        From a batch of observations, or of actions, to codes. A table needs one for each space
        that is not discrete.
    keep_revealed : bool, optional
        True passes revealed rewards on unchanged, and False replaces them. By default they stay,
        and get any bonus on top; but a table replaces them once any reward has been withheld.

    Examples
    --------
    >>> from bmdp_fast.integrations.gym import WithholdRewards
    >>> pamc = PAMC(16, 4, random_state=0)
    >>> env = GateRewards(WithholdRewards(gymnasium.make("FrozenLake-v1")), pamc)
    >>> _ = env.reset(seed=0), env.step(0)
    >>> pamc.n_steps
    1
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        pamc: PAMC,
        *,
        context_encoder: Encoder | None = None,
        action_encoder: Encoder | None = None,
        keep_revealed: bool | None = None,
    ) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(
            self,
            pamc=pamc,
            context_encoder=context_encoder,
            action_encoder=action_encoder,
            keep_revealed=keep_revealed,
            _disable_deepcopy=True,
        )
        gymnasium.Wrapper.__init__(self, env)
        check_spaces(pamc, env.observation_space, env.action_space, context_encoder, action_encoder)
        self.pamc, self.keep_revealed = pamc, keep_revealed
        self.context_encoder, self.action_encoder = context_encoder, action_encoder
        self._context: Any = None
        self._autoresets, self._ended, inner = False, False, env
        while isinstance(inner, gymnasium.Wrapper):
            self._autoresets |= isinstance(inner, gymnasium.wrappers.Autoreset)
            inner = inner.env

    def _batch(self, name: str, encoder: Encoder | None, space: Any, sample: Any) -> Any:
        """Return a batch of one sample, as `pamc` takes it."""
        if encoder is not None or self.pamc.n_contexts is not None:
            return batch_codes(name, encoder, space, [sample])
        if isinstance(space, gymnasium.spaces.Discrete):
            return space_codes(name, None, space, [sample])
        if not isinstance(space, gymnasium.spaces.Box):
            sample = gymnasium.spaces.flatten(space, sample)
        return np.array([sample])

    def _see(self, observation: Any) -> None:
        space = self.observation_space
        self._context = self._batch("context", self.context_encoder, space, observation)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the environment."""
        observation, info = super().reset(seed=seed, options=options)
        self._see(observation)
        self._ended = False
        return observation, info

    def step(self, action: Any) -> Step:
        """Take an action."""
        if self._context is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        observation, raw, terminated, truncated, info = self.env.step(action)
        resetting, self._ended = self._autoresets and self._ended, terminated or truncated
        step = self._context, self._batch("action", self.action_encoder, self.action_space, action)
        self._see(observation)
        reward = revealed_reward(raw, info)
        shown = not (resetting or math.isnan(reward))
        if resetting:  # The action was ignored, and the reward of zero stands for nothing.
            reward = 0.0
        else:
            following = self._context if self.pamc.n_contexts is None else None
            self.pamc.observe(*step, [reward], next_observations=following)
            if not (shown and self.keep_revealed):
                own = [reward] if self.keep_revealed is None and keeps_revealed(self.pamc) else None
                shaped = self.pamc.shaped_rewards(*step, next_observations=following, revealed=own)
                reward = float(shaped[0])
        info = {**info, "raw_reward": float(raw), "raw_reward_revealed": shown}
        info.pop("reward_revealed", None)  # The reward passed on is never a withheld one.
        return observation, reward, terminated, truncated, info


def check_spaces(
    pamc: PAMC,
    observation_space: Any,
    action_space: Any,
    context_encoder: Encoder | None,
    action_encoder: Encoder | None,
) -> None:
    """Raise unless the spaces, through their encoders, fit the table of `pamc`."""
    if not isinstance(pamc, PAMC):
        raise TypeError(f"pamc must be a PAMC, got {type(pamc).__name__}.")
    for name, space, encoder, size in (
        ("context", observation_space, context_encoder, pamc.n_contexts),
        ("action", action_space, action_encoder, pamc.n_actions),
    ):
        if encoder is None and size is None and not space.is_np_flattenable:
            raise ValueError(f"The {name} space {space} has no fixed size. Pass {name}_encoder.")
        if size is None:
            continue
        if encoder is None and not isinstance(space, gymnasium.spaces.Discrete):
            raise ValueError(
                f"The {name} space {space} is not discrete. Pass {name}_encoder, or use PAMC() "
                "with no sizes, which works on features."
            )
        if (needed := space.n if encoder is None else getattr(encoder, "n_codes_", 0)) > size:
            raise ValueError(f"pamc has {size} {name}s, but needs n_{name}s={needed}.")
