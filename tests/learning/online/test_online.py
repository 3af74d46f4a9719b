import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import bmdp_fast as bf
from bmdp_fast.integrations.gym import BlockMDPEnv, learn_online

KEYS = np.random.default_rng(0).integers(4, size=(6, 2))


class Lock(gymnasium.Env):
    """Six right actions in a row pay 1. A wrong one pays a little, and then nothing does."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (10,), np.float64)
    action_space = gymnasium.spaces.Discrete(4)
    n_resets, interrupt_at = 0, None

    def observe(self):
        seen = self.np_random.normal(0, 0.1, 10)
        seen[[self.state, 3 + self.level]] += 1
        return seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.n_resets += 1
        if self.n_resets == self.interrupt_at:
            raise KeyboardInterrupt
        self.level, self.state = 0, self.np_random.integers(2)
        return self.observe(), {}

    def step(self, action):
        live = self.state < 2
        right = live and action == KEYS[self.level, self.state]
        self.level, self.state = self.level + 1, self.np_random.integers(2) if right else 2
        ended = self.level == len(KEYS)
        return self.observe(), float(ended) if right else 0.05 * live, ended, False, {}


def mean_return(learned, env, n_episodes=30):
    total = 0
    for episode in range(n_episodes):
        seen, done, step = env.reset(seed=episode)[0], False, 0
        while not done:
            seen, reward, ended, cut, _ = env.step(learned.act([seen], step)[0])
            total, done, step = total + reward, ended or cut, step + 1
    return total / n_episodes


def test_a_lock_that_chance_opens_once_in_4096_is_opened_in_500_episodes(tmp_path):
    env = Lock()
    learned = learn_online(env, 500, horizon=6, random_state=0)
    assert env.n_resets == len(learned.log) == len(learned.curve) == 500
    assert learned.curve.reward.sum() == pytest.approx(learned.log.rewards.sum())
    bf.save(learned.policy, tmp_path / "policy.bmdp")
    assert mean_return(bf.load(tmp_path / "policy.bmdp"), env) > 0.9


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_environments_log_true_transitions_within_the_budget(mode):
    def lake():
        return gymnasium.make("FrozenLake-v1", is_slippery=False)

    env = SyncVectorEnv([lake] * 4, autoreset_mode=mode)
    learned = learn_online(env, 120, max_steps=12, random_state=0)
    log, table = learned.log, lake().unwrapped.P
    assert 112 <= len(log) <= 120
    assert log.lengths.max() <= 13
    x, a, y = log.transitions()
    ids = log.context_ids
    assert [table[i][j][0][1] for i, j in zip(ids[x], a, strict=True)] == ids[y].tolist()
    assert not ids[log.contexts[log.offsets[:-1]]].any()
    assert mean_return(learned, lake(), 1) == 1


def test_the_number_of_states_is_found_and_the_returns_rise():
    model = bf.generators.dirichlet_mdp(120, 3, 2, concentration=0.5, random_state=0)
    rewards = np.array([[0, 0.4], [1, 0], [0.2, 0.7]])[model.decoding]
    learned = learn_online(BlockMDPEnv(model, rewards), 300, horizon=10, random_state=0)
    assert learned.curve.states.iloc[-1] == 3
    assert learned.curve.reward[-100:].mean() > 0.93 * bf.plan(model, rewards, horizon=10).value


def test_an_interrupt_returns_what_was_learned():
    env = Lock()
    env.interrupt_at = 401
    learned = learn_online(env, 10_000, horizon=6, random_state=0)
    assert learned.interrupted
    assert len(learned.log) == 400
    assert mean_return(learned, Lock()) > 0.9


def test_one_seed_gives_one_log():
    first, second = (learn_online(Lock(), 60, horizon=6, random_state=1).log for _ in range(2))
    np.testing.assert_array_equal(first.observations, second.observations)


def test_bad_environments_name_their_cause():
    with pytest.raises(ValueError, match="action space"):
        learn_online(gymnasium.make("Pendulum-v1"), 10)
    env = Lock()
    env.observation_space = gymnasium.spaces.Text(3)
    with pytest.raises(ValueError, match="observation space"):
        learn_online(env, 10)
    for seen, message in [(np.full(10, np.nan), "NaN"), (np.zeros(3), "shape")]:
        env = Lock()
        env.observe = lambda seen=seen: seen
        with pytest.raises(ValueError, match=message):
            learn_online(env, 10)
    with pytest.raises(TypeError, match="Gymnasium"):
        learn_online("CartPole-v1", 10)


def test_the_result_serves_as_a_policy():
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
    learned = learn_online(lake, 100, random_state=0)
    assert bf.estimate_value(learned, learned.log).value == pytest.approx(0.99**5, abs=0.03)
