import copy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import bmdp_fast as bf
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


@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_info_for_each_copy_keeps_its_masks_and_withheld_rewards(mode):
    env = SyncVectorEnv([Corridor] * 2, autoreset_mode=mode)
    log = collect_episodes(gymnasium.wrappers.vector.DictInfoToList(env), 15, random_state=0)
    assert_true_steps(log)


def test_a_vector_environment_does_not_favour_short_episodes():
    env = SyncVectorEnv([Corridor] * 200)
    assert collect_episodes(env, 200, random_state=0).n_transitions == pytest.approx(600, abs=60)
    assert len(collect_episodes(env, 3, random_state=0)) == 3


def test_exploring_keeps_to_the_masks():
    env = SyncVectorEnv([Corridor] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    assert_true_steps(learn_online(env, 12, horizon=5, random_state=0).log)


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
    learned = learn_online(Chain(), 100, random_state=0)
    assert learned.curve.reward[-20:].mean() > 0.2
    assert learned.act(np.arange(12)).tolist() == [0, 1] * 6


def test_masks_of_actions_with_parts():
    class Dials(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([2, 3])

        def reset(self, *, seed=None, options=None):
            return 0, {"action_mask": np.array([0, 1, 1, 0, 1], bool)}

        def step(self, action):
            return 0, 0.0, True, False, {}

    log = collect_episodes(Dials(), 20, random_state=0)
    assert (log.action_ids.tolist(), set(log.action_probabilities)) == (["1 0", "1 2"], {0.5})


class Strict(gymnasium.Env):
    """Takes one action, which must be a member of its space, and pays the sum of its numbers."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = map(
            copy.deepcopy, (observation_space, action_space)
        )

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        numbers = spaces.flatten(self.action_space, action)
        return self.observation_space.sample(), numbers @ np.arange(len(numbers)), True, False, {}


PARTS = spaces.Dict(b=spaces.Discrete(2, start=-1), a=spaces.Tuple([spaces.MultiBinary(2)]))


@pytest.mark.filterwarnings("ignore:.*Casting input", "ignore::bmdp_fast.NoStructureWarning")
@pytest.mark.parametrize(
    ("seen", "taken"),
    [
        (spaces.MultiDiscrete([[2, 2], [1, 2]]), spaces.MultiDiscrete([2, 2], start=[1, -1])),
        (PARTS, PARTS),
        (spaces.Tuple([spaces.Discrete(2)] * 2), spaces.MultiDiscrete([3])),
        (spaces.Box(0, 1, ()), spaces.Box(-1, 1, ())),
        (spaces.Box(0, 1, (2,)), spaces.Box(-1, 1, (2, 2))),
        (spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (2,), np.uint8)),
    ],
)
def test_a_policy_gives_one_member_of_the_space_for_each_observation(seen, taken, tmp_path):
    env = SyncVectorEnv([lambda: Strict(seen, taken)] * 3)
    log = collect_episodes(env, 80, random_state=0)
    bf.save(log[:70], tmp_path / "log.bmdp")
    learned = bf.learn_policy(bf.load(tmp_path / "log.bmdp"), test_size=0, random_state=0)
    bf.save(learned, tmp_path / "policy.bmdp")
    learned, batch = bf.load(tmp_path / "policy.bmdp"), env.reset(seed=0)[0]
    for observations in (batch, list(gymnasium.vector.utils.iterate(env.observation_space, batch))):
        assert [taken.contains(action) for action in learned.act(observations)] == [True] * 3
    assert len(collect_episodes(env, 4, policy=learned, random_state=0)) == 4
    if seen is PARTS:
        assert bf.estimate_value(learned, log).value > log.rewards.mean()
