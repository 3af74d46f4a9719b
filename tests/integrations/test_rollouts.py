import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from bmdp_fast.integrations.gym import collect_episodes, learn_online


class Corridor(gymnasium.Env):
    """Step t pays t + 1, odd steps withhold it, and position t bars the action t % 3."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(3)

    def info(self):
        return {"action_mask": (np.arange(3) != self.at % 3).astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.length = 0, self.np_random.integers(1, 6)
        return 0, self.info()

    def step(self, action):
        assert action != self.at % 3
        shown, self.at = self.at % 2 == 0, self.at + 1
        info = self.info() | {"reward_revealed": shown}
        return self.at, float(self.at * shown), self.at == self.length, False, info


def assert_true_steps(log):
    sources, _, targets = log.transitions()
    sources, targets = log.context_ids[sources], log.context_ids[targets]
    assert not log.context_ids[log.contexts[log.offsets[:-1]]].any()
    np.testing.assert_array_equal(targets, sources + 1)
    np.testing.assert_array_equal(log.rewards, np.where(sources % 2, np.nan, targets))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("shared_memory", [None, True, False])
def test_every_kind_of_vector_environment_gives_true_steps(mode, shared_memory):
    if shared_memory is None:
        env = SyncVectorEnv([Corridor] * 2, autoreset_mode=mode)
    else:
        env = AsyncVectorEnv([Corridor] * 2, shared_memory=shared_memory, autoreset_mode=mode)
    try:
        for seed, max_steps in enumerate([9, 3, 1, 9]):  # Each call leaves autoresets due.
            log = collect_episodes(env, 15, max_steps=max_steps, random_state=seed)
            assert_true_steps(log)
            assert len(log) == 15
            assert (log.terminated | (log.lengths == max_steps + 1)).all()
            assert set(log.action_probabilities) == {0.5}
    finally:
        env.close()


def test_a_vector_environment_does_not_favour_short_episodes():
    env = SyncVectorEnv([Corridor] * 200)
    assert collect_episodes(env, 200, random_state=0).n_transitions == pytest.approx(600, abs=60)
    assert len(collect_episodes(env, 3, random_state=0)) == 3


@pytest.mark.parametrize("horizon", [None, 5])
def test_exploring_keeps_to_the_masks(horizon):
    env = SyncVectorEnv([Corridor] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    assert_true_steps(learn_online(env, 30, horizon=horizon, random_state=0).log)


class Chain(gymnasium.Env):
    """Twelve right choices in a row pay 1. Every position bars the third action."""

    observation_space, action_space = spaces.Discrete(13), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return 0, {"action_mask": [1, 1, 0]}

    def step(self, action):
        right = action == self.at % 2
        self.at += right
        won = self.at == 12
        return self.at, float(won), won or not right, False, {"action_mask": [1, 1, 0]}


def test_barred_actions_draw_no_optimism():
    assert learn_online(Chain(), 100, random_state=0).curve.reward[-20:].mean() > 0.2


def test_masks_of_actions_with_parts():
    class Dials(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([2, 3])

        def reset(self, *, seed=None, options=None):
            return 0, {"action_mask": np.array([0, 1, 1, 0, 1], bool)}

        def step(self, action):
            return 0, 0.0, True, False, {}

    log = collect_episodes(Dials(), 20, random_state=0)
    assert (log.action_ids.tolist(), set(log.action_probabilities)) == (["1 0", "1 2"], {0.5})
