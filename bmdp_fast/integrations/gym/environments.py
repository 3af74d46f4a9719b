"""A Block MDP as an environment, and an environment whose rewards are withheld."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import check_floats, check_integer, check_number, check_shape
from bmdp_fast._support.extras import require
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.integrations.gym.spaces import Step, revealed_reward
from bmdp_fast.models.block_mdp import BlockMDP

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gym")


class BlockMDPEnv(gymnasium.Env[Any, Any]):
    """A Block MDP whose observations and actions are codes. ``info["state"]`` is the latent state.

    Parameters
    ----------
    model : BlockMDP
    rewards : array, shape (n_contexts, n_actions)
        Mean rewards. Terminal contexts pay nothing. They and the model's `endings` end the episode.
    episode_length : int, optional
        Truncate an episode at this many contexts, which is one more than its steps.
    noise : float
        The deviation of Gaussian noise on the rewards.

    Examples
    --------
    >>> env = BlockMDPEnv(BlockMDP([np.eye(2)[::-1]], [0, 1], initial=[1, 0]), [[3.0], [4.0]])
    >>> env.reset(seed=0), env.step(0)
    ((0, {'state': 0}), (1, 3.0, False, False, {'state': 1}))
    """

    def __init__(
        self,
        model: BlockMDP,
        rewards: ArrayLike,
        *,
        episode_length: int | None = None,
        noise: float = 0.0,
    ) -> None:
        if not isinstance(model, BlockMDP):
            raise TypeError(f"model must be a BlockMDP, got {type(model).__name__}.")
        self.model, self.rewards = model, check_floats("rewards", rewards).copy()
        shape = model.n_contexts, model.n_actions
        check_shape("rewards", self.rewards, shape, meaning="contexts by actions")
        if episode_length is not None:
            episode_length = check_integer("episode_length", episode_length, at_least=2)
        self.episode_length, self.noise = episode_length, check_number("noise", noise, 0)
        self.observation_space = gymnasium.spaces.Discrete(model.n_contexts)
        self.action_space = gymnasium.spaces.Discrete(model.n_actions)
        self._terminal = set(terminals_of(model).tolist())
        self._members = [np.flatnonzero(model.decoding == state) for state in range(model.n_states)]
        self._emissions = [model.emissions[members].cumsum() for members in self._members]
        self._transitions, self._initial = model.transitions.cumsum(axis=2), model.initial.cumsum()
        self._context, self._length = -1, 0

    def _draw(self, cumulative: Floats) -> int:
        return int(cumulative.searchsorted(self.np_random.random() * cumulative[-1], "right"))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        """Start an episode from the model's initial distribution."""
        super().reset(seed=seed)
        self._context, self._length = self._draw(self._initial), 1
        return self._context, {"state": int(self.model.decoding[self._context])}

    def step(self, action: Any) -> Step:
        """Take an action."""
        if self._context < 0:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        action = np.asarray(action).item()
        action = check_integer("action", action, at_least=0, at_most=self.model.n_actions - 1)
        reward = 0.0
        if self._context not in self._terminal:
            reward = self.rewards[self._context, action] + self.noise * self.np_random.normal()
        endings = self.model.endings
        ended = endings is not None and self.np_random.random() < endings[self._context, action]
        state = self._draw(self._transitions[action, self.model.decoding[self._context]])
        self._context = int(self._members[state][self._draw(self._emissions[state])])
        self._length += 1
        terminated = bool(ended) or self._context in self._terminal
        truncated = not terminated and self._length >= (self.episode_length or math.inf)
        return self._context, float(reward), terminated, truncated, {"state": state}


class WithholdRewards(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Reveal each reward with probability `reveal`, and otherwise give zero.

    ``info["reward_revealed"]`` says which, and ``info["true_reward"]`` is there for evaluation.
    The draws follow the seed given to `reset`, and leave the environment's own untouched.

    Examples
    --------
    >>> env = WithholdRewards(gymnasium.make("CartPole-v1"), reveal=0)
    >>> _ = env.reset(seed=0)
    >>> env.step(0)[1:]
    (0.0, False, False, {'reward_revealed': False, 'true_reward': 1.0})
    """

    def __init__(self, env: gymnasium.Env[Any, Any], reveal: float = 0.1) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, reveal=reveal)
        gymnasium.Wrapper.__init__(self, env)
        self.reveal = check_number("reveal", reveal, 0, 1)
        self._rng = np.random.default_rng()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the environment."""
        if seed is not None:
            self._rng = np.random.default_rng(seed).spawn(1)[0]
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        """Take an action."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        shown = self._rng.random() < self.reveal and not math.isnan(revealed_reward(reward, info))
        info = {"reward_revealed": shown, "true_reward": float(reward), **info}
        info["reward_revealed"] = shown
        return observation, float(reward) if shown else 0.0, terminated, truncated, info
