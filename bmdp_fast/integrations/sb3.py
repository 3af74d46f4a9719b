"""Stable-Baselines3: a replay buffer whose rewards are relabelled when they are sampled."""

from typing import Any

import numpy as np
from scipy.signal import lfilter

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.extras import require
from bmdp_fast._support.threads import spans
from bmdp_fast.encoding.discretizers import Encoder
from bmdp_fast.shaping.pamc import PAMC, is_idle, keeps_revealed, refit_of, version_of

buffers = require("stable_baselines3.common.buffers", "sb3")
spaces = require("gymnasium.spaces", "sb3")

from bmdp_fast.integrations.gym.spaces import space_codes  # noqa: E402
from bmdp_fast.integrations.gym.wrapper import check_spaces  # noqa: E402

__all__ = ["GatedReplayBuffer"]

MOST_PENDING = 256  # Steps. Larger blocks would save little more.
MOST_CACHED = 20_000  # Cells. Shaping a larger table whole would cost more than it saves.
RENEWED = 8  # On features, the older steps relabelled for each new one.
MOST_NUMBERS = 2**24  # Of the observations that are relabelled at once.
RESCALE_GROWTH = 1.05  # The scale of the returns is renewed when the steps have grown so much.


class GatedReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc, name-defined]
    """A replay buffer that feeds a `PAMC`, and samples its latest shaped rewards.

    Give it to DQN, SAC or TD3 as ``replay_buffer_class``, with the arguments below in
    ``replay_buffer_kwargs``. A reward counts as withheld if it is NaN, or if
    ``info["reward_revealed"]`` is false. Dict observations and n-step returns are not supported.

    Steps reach the encoders and PAMC in blocks, which costs far less than one at a time. So the
    newest few are not yet sampled: at most 256, and at most a twentieth of the buffer.

    A table relabels each step as it is sampled. A model on features is too slow for that. After a
    refit it works through the buffer instead, by eight older steps for each new one.

    Under ``VecNormalize``, rewards are scaled by the deviation of the shaped returns.

    With the defaults it acts exactly as a plain buffer until a reward is withheld.

    Parameters
    ----------
    buffer_size, observation_space, action_space, args, kwargs
        As in ``ReplayBuffer``. The agent passes them.
    pamc : PAMC
    context_encoder, action_encoder : callable, optional
        From a batch of observations, or of actions, to codes. They see what the environment does:
        nothing is normalised, rescaled or transposed. A table needs one for each space that is not
        discrete.
    keep_revealed : bool, optional
        True relabels only the steps whose reward was withheld, and False all. By default a revealed
        reward stays, and gets any bonus on top; but a table relabels all once any is withheld.
    channels_last : bool, optional
        Whether the environment's images have their channels last, so that the agent has transposed
        them. By default this is read from the first observation's layout in memory.

    Attributes
    ----------
    raw_rewards : ndarray, shape (buffer_size, n_envs)
        What the environments revealed, and NaN elsewhere.

    Examples
    --------
    ::

        agent = DQN(
            "MlpPolicy",
            WithholdRewards(gymnasium.make("Taxi-v4")),
            replay_buffer_class=GatedReplayBuffer,
            replay_buffer_kwargs={"pamc": PAMC(500, 6)},
        )
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        *args: Any,
        pamc: PAMC,
        context_encoder: Encoder | None = None,
        action_encoder: Encoder | None = None,
        keep_revealed: bool | None = None,
        channels_last: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(observation_space, spaces.Dict):
            raise TypeError(
                "GatedReplayBuffer does not take Dict observations. Wrap the environment in "
                "gymnasium.wrappers.FlattenObservation."
            )
        check_spaces(pamc, observation_space, action_space, context_encoder, action_encoder)
        super().__init__(buffer_size, observation_space, action_space, *args, **kwargs)
        self.pamc, self.keep_revealed = pamc, keep_revealed
        self.context_encoder, self.action_encoder = context_encoder, action_encoder
        self.raw_rewards = np.zeros(self.rewards.shape)
        self._cells = np.zeros(self.rewards.shape, dtype=np.int32)
        self._n_pending = 0
        self._table: tuple[object, Array] = None, np.empty(0)
        self.channels_last = channels_last
        self._fit: object = None  # The refit that the stored rewards are being brought up to.
        self._cursor, self._n_stale = 0, 0
        self._scale, self._n_steps_when_scaled = 1.0, -1

    def add(
        self,
        obs: Array,
        next_obs: Array,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of every environment."""
        if self.channels_last is None:  # VecTransposeImage hands on a view, and says nothing else.
            self.channels_last = obs.ndim == 4 and obs.strides[1] < obs.strides[2]
        position = self.pos
        super().add(obs, next_obs, action, reward, done, infos)
        self.raw_rewards[position] = reward
        for env, info in enumerate(infos):
            if not info.get("reward_revealed", True):
                self.raw_rewards[position, env] = np.nan
        self._n_pending += 1
        first_withheld = is_idle(self.pamc) and np.isnan(self.raw_rewards[position]).any()
        if first_withheld or self._n_pending > min(MOST_PENDING - 1, self.size() // 20):
            self._feed(RENEWED * self._n_pending)

    def flush(self) -> None:
        """Show PAMC the last few steps, and bring every reward up to date.

        Call it before reading or saving PAMC after training.
        """
        self._feed(self.size())

    @property
    def _plain(self) -> bool:
        """Whether every reward is to be sampled as it was stored."""
        return self.keep_revealed is not False and is_idle(self.pamc)

    def _contexts(self, stored: Array) -> Array:
        batch = stored.reshape(-1, *self.observation_space.shape)
        batch = batch.transpose(0, 2, 3, 1) if self.channels_last else batch
        return _inputs("context", self.context_encoder, self.observation_space, batch)

    def _steps(self, rows: Ints) -> tuple[tuple[Array, Array], dict[str, Array]]:
        """Return the arguments and the keywords that describe some rows to PAMC."""
        actions = self.actions[rows].reshape(-1, *self.action_space.shape)
        if isinstance(self.action_space, spaces.Box):  # Agents store these scaled to [-1, 1].
            low, high = self.action_space.low, self.action_space.high
            actions = low + (actions + 1) / 2 * (high - low)
        actions = _inputs("action", self.action_encoder, self.action_space, actions)
        keywords = {}
        # When memory is shared, an episode's last observation is lost to the next one's first.
        if self.pamc.n_contexts is None and not self.optimize_memory_usage:
            keywords["next_observations"] = self._contexts(self.next_observations[rows])
        return (self._contexts(self.observations[rows]), actions), keywords

    def _feed(self, n_older: int) -> None:
        """Show PAMC the pending rows. On features, label them and up to `n_older` stale ones."""
        pamc, rows = self.pamc, np.arange(self.pos - self._n_pending, self.pos) % self.buffer_size
        if len(rows):
            (contexts, actions), keywords = self._steps(rows)
            pamc.observe(contexts, actions, self.raw_rewards[rows].ravel(), **keywords)
            if pamc.n_actions is not None:
                self._cells[rows] = (contexts * pamc.n_actions + actions).reshape(len(rows), -1)
            self._n_pending = 0
        if pamc.n_actions is not None or not self.size() or self._plain:
            return
        if self._fit != (fit := refit_of(pamc)):
            self._fit, self._n_stale = fit, self.size()
        n_older = min(n_older, self._n_stale)
        rows = np.union1d(rows, (self._cursor + np.arange(n_older)) % self.size())
        self._cursor, self._n_stale = (
            (self._cursor + n_older) % self.size(),
            self._n_stale - n_older,
        )
        for start, stop in spans(len(rows), 1 + MOST_NUMBERS // self.observations[0].size):
            steps, keywords = self._steps(rows[start:stop])
            if (own := self._own_rewards(rows[start:stop])) is not None:
                keywords["revealed"] = own.ravel()
            rewards = pamc.shaped_rewards(*steps, **keywords)
            self._store(rows[start:stop], rewards.reshape(stop - start, -1))

    def reset(self) -> None:
        """Empty the buffer. PAMC keeps what it has learned."""
        self._feed(0)
        super().reset()

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw a batch from the steps that PAMC has seen."""
        if self._plain:
            return super().sample(batch_size, env)
        # When memory is shared, the oldest observation has been overwritten.
        usable = self.size() - self._n_pending - (self.optimize_memory_usage and self.full)
        ages = np.random.randint(usable, size=batch_size)  # noqa: NPY002  Agents seed this stream.
        return self._get_samples((self.pos - self._n_pending - 1 - ages) % self.buffer_size, env)

    def _own_rewards(self, rows: Ints) -> Floats | None:
        """Return the revealed rewards, if they are to take the estimates' place."""
        kept = self.keep_revealed is None and keeps_revealed(self.pamc)
        return self.raw_rewards[rows] if kept else None

    def _store(self, rows: Ints, rewards: Array) -> None:
        if self.keep_revealed:
            raw = self.raw_rewards[rows]
            rewards = np.where(np.isnan(raw), rewards, raw)
        self.rewards[rows] = rewards

    def _look_up(self, rows: Ints) -> None:
        """Relabel some rows, if there is a table."""
        pamc, cells = self.pamc, self._cells[rows]
        if pamc.n_contexts is None or pamc.n_actions is None or self._plain:
            return
        own = self._own_rewards(rows)
        if own is not None or pamc.n_contexts * pamc.n_actions > MOST_CACHED:
            self._store(rows, pamc.shaped_rewards(*np.divmod(cells, pamc.n_actions), revealed=own))
            return
        if self._table[0] != version_of(pamc):
            table = pamc.shaped_rewards(*np.indices((pamc.n_contexts, pamc.n_actions)))
            self._table = version_of(pamc), table.ravel()
        self._store(rows, self._table[1][cells])

    def _get_samples(self, batch_inds: Ints, env: Any = None) -> Any:
        self._look_up(batch_inds)
        return super()._get_samples(batch_inds, env)

    def _normalize_reward(self, reward: Array, env: Any = None) -> Array:
        """Do what `env` would, had it seen the shaped rewards and not the zeros or NaNs."""
        if env is None or not env.norm_reward or self._plain:
            return super()._normalize_reward(reward, env)
        if self.pamc.n_steps > RESCALE_GROWTH * self._n_steps_when_scaled:
            rows = np.arange(self.pos - self.size(), self.pos - self._n_pending) % self.buffer_size
            self._look_up(rows)
            returns = _running_returns(self.rewards[rows], self.dones[rows], env.gamma)
            self._scale = float(np.sqrt(returns.var() + env.epsilon))
            self._n_steps_when_scaled = self.pamc.n_steps
        return np.clip(reward / self._scale, -env.clip_reward, env.clip_reward).astype(np.float32)


def _inputs(name: str, encoder: Encoder | None, space: Any, batch: Array) -> Array:
    """Return codes, where there is an encoder or the space is discrete, and otherwise the batch."""
    coded = encoder is not None or isinstance(space, spaces.Discrete)
    return space_codes(name, encoder, space, batch) if coded else batch


def _running_returns(rewards: Array, dones: Array, discount: float) -> Floats:
    """Return the discounted sum of each episode's rewards so far, for [step, environment]."""
    sums = lfilter([1], [1, -discount], rewards.astype(np.float64), axis=0)
    steps = np.arange(len(sums))[:, None]
    ends = np.maximum.accumulate(np.where(dones, steps, -1))
    before = np.vstack([np.full_like(ends[:1], -1), ends[:-1]])  # The previous episode's last step.
    carried = np.take_along_axis(sums, before, axis=0) * discount ** (steps - before)
    return sums - np.where(before < 0, 0, carried)
