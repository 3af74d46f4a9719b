import numpy as np
import pytest
from gymnasium import spaces

gymnasium = pytest.importorskip("gymnasium")

from gymnasium.utils.env_checker import check_env  # noqa: E402

import bmdp_fast as bf  # noqa: E402
from bmdp_fast.encoding.discretizers import KMeansDiscretizer, QuantileDiscretizer  # noqa: E402
from bmdp_fast.integrations import gym  # noqa: E402

MODEL = bf.generators.dirichlet_mdp(12, 3, 4, zipf=0.5, random_state=0)
REWARDS = np.outer(np.arange(1, 13), [1, -1, 2, 0.5])


def make(**options):
    return gym.BlockMDPEnv(MODEL, REWARDS, **options)


def test_the_environment_passes_check_env():
    check_env(make(noise=1.0, episode_length=5), skip_render_check=True)
    with pytest.warns(UserWarning, match="unwrapped"):
        check_env(gym.WithholdRewards(make(), 0.5), skip_render_check=True)


def test_the_environment_follows_the_model():
    log = gym.collect_episodes(make(episode_length=21, noise=0.5), 600, random_state=0)
    assert set(log.lengths) == {21}
    contexts, actions, arrivals = log.transitions()
    assert np.std(log.rewards - REWARDS[contexts, actions]) == pytest.approx(0.5, rel=0.03)
    moves = np.zeros((4, 3, 3))
    np.add.at(moves, (actions, MODEL.decoding[contexts], MODEL.decoding[arrivals]), 1)
    np.testing.assert_allclose(moves / moves.sum(2, keepdims=True), MODEL.transitions, atol=0.06)
    emissions = np.bincount(arrivals) / np.bincount(MODEL.decoding[arrivals])[MODEL.decoding]
    np.testing.assert_allclose(emissions, MODEL.emissions, atol=0.03)


def test_terminal_contexts_end_episodes_and_reach_the_log():
    model = bf.BlockMDP(
        MODEL.transitions, MODEL.decoding, initial=np.eye(12)[0], terminal_contexts=[7]
    )
    log = gym.collect_episodes(gym.BlockMDPEnv(model, REWARDS), 20, random_state=0)
    assert set(log.contexts[log.offsets[1:] - 1]) == {7} == set(log.terminal_contexts)


def test_collecting_is_seeded_and_follows_the_policy():
    def collect(seed):
        env = gym.WithholdRewards(make(), 0.3)
        return gym.collect_episodes(
            env, 5, max_steps=200, policy=lambda x: x % 4, random_state=seed
        )

    log = collect(0)
    contexts, actions, _ = log.transitions()
    np.testing.assert_array_equal(actions, contexts % 4)
    assert np.isnan(log.rewards).mean() == pytest.approx(0.7, abs=0.05)
    np.testing.assert_array_equal(log.rewards, collect(0).rewards)
    assert (log.contexts != collect(1).contexts).any()


def test_collecting_from_continuous_and_structured_spaces():
    rng = np.random.default_rng(0)
    log = gym.collect_episodes(
        gymnasium.make("Pendulum-v1"),
        2,
        context_encoder=KMeansDiscretizer(9, random_state=0).fit(rng.normal(size=(99, 3))),
        action_encoder=QuantileDiscretizer(3).fit(rng.uniform(-2, 2, 99)),
        random_state=0,
    )
    assert (log.n_contexts, log.n_actions, log.n_transitions) == (9, 3, 400)
    hands = gym.collect_episodes(
        gymnasium.make("Blackjack-v1"),
        50,
        context_encoder=lambda batch: [x[0] for x in batch],
        random_state=0,
    )
    assert 0 < hands.terminal_contexts.min() >= 21


def test_blackjack_needs_no_encoder_and_keeps_every_ending():
    log = gym.collect_episodes(gymnasium.make("Blackjack-v1"), 300, random_state=0)
    assert log.terminated.all()
    assert set(log.action_probabilities) == {0.5}
    totals = np.array([int(name.split()[0]) for name in log.context_ids])
    assert set(log.context_ids[totals > 21]) <= set(log.terminal_contexts)
    assert not np.isin(log.context_ids[log.transitions()[0]], log.terminal_contexts).any()


class Echo(gymnasium.Env):
    """Shows the last action, and ends when it is `last`."""

    def __init__(self, space, first, last):
        self.observation_space = self.action_space = space
        self.first, self.last = first, last

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        return action, 0.0, action is self.last, False, {}


@pytest.mark.parametrize(
    ("space", "first", "last", "ids"),
    [
        (spaces.Discrete(3, start=-1), -1, 1, [-1, 1]),
        (spaces.MultiDiscrete([3, 9]), np.array([0, 8]), np.array([2, 1]), ["0 8", "2 1"]),
        (spaces.MultiBinary(2), np.array([0, 1]), np.array([1, 1]), ["0 1", "1 1"]),
        (
            spaces.Dict(b=spaces.Discrete(5), a=spaces.MultiBinary(2)),
            {"b": 4, "a": np.array([0, 1])},
            {"a": np.array([1, 1]), "b": 3},
            ["0 1 4", "1 1 3"],
        ),
    ],
)
def test_ids_are_the_environments_own_values(space, first, last, ids):
    log = gym.collect_episodes(Echo(space, first, last), 1, policy=lambda _: last)
    assert log.to_frame()["context"].tolist() == ids
    assert log.action_ids[log.actions].tolist() == log.terminal_contexts.tolist() == ids[1:]
    assert log.action_probabilities is None


def test_a_time_limit_is_no_termination():
    assert not gym.collect_episodes(make(episode_length=3), 4, random_state=0).terminated.any()


def test_withholding_leaves_the_environment_as_it_was():
    plain, hidden = make(noise=1.0), gym.WithholdRewards(make(noise=1.0), 0.5)
    assert plain.reset(seed=3) == hidden.reset(seed=3)
    for _ in range(30):
        (context, reward, *_), (same, given, _, _, info) = plain.step(1), hidden.step(1)
        assert (same, info["true_reward"], given) == (
            context,
            reward,
            reward * info["reward_revealed"],
        )


@pytest.mark.parametrize("keep_revealed", [False, True])
def test_gated_rewards_stand_in_for_withheld_ones(keep_revealed):
    pamc = bf.PAMC(12, 4, refit_every=500, bonus=0, random_state=0)
    env = gym.GateRewards(
        gym.WithholdRewards(make(noise=0.3), 0.3), pamc, keep_revealed=keep_revealed
    )
    (context, _), errors = env.reset(seed=0), []
    for action in np.random.default_rng(0).integers(4, size=1500):
        mean = REWARDS[context, action]
        context, reward, _, _, info = env.step(action)
        assert info["raw_reward"] == info["true_reward"] * info["raw_reward_revealed"]
        if not info["raw_reward_revealed"]:
            errors.append(reward - mean)
        elif pamc.n_steps > 1000:
            assert (reward == info["raw_reward"]) == keep_revealed
    assert pamc.n_steps == 1500
    assert np.abs(errors[-300:]).mean() < 0.1


def test_where_nothing_is_withheld_the_agent_gets_the_environments_own_rewards():
    env = gym.GateRewards(make(noise=0.3), bf.PAMC(12, 4, refit_every=100, random_state=0))
    env.reset(seed=0)
    for action in np.random.default_rng(0).integers(4, size=250):
        _, reward, _, _, info = env.step(action)
        assert reward == info["raw_reward"]


def test_gating_through_encoders():
    pamc = bf.PAMC(2, 2)
    env = gym.GateRewards(
        gymnasium.make("Pendulum-v1"),
        pamc,
        context_encoder=lambda batch: batch[:, 0] > -2,
        action_encoder=lambda batch: batch > 0,
    )
    env.reset(seed=0)
    paid = [env.step(np.float32([torque]))[4]["raw_reward"] for torque in (-2, 1)]
    assert pamc.predict(1, [0, 1]).tolist() == paid


def test_the_step_that_only_resets_is_not_a_reward_of_zero():
    pamc, paying = bf.PAMC(12, 4), gym.BlockMDPEnv(MODEL, REWARDS * 0 + 3, episode_length=5)
    env = gym.GateRewards(gymnasium.wrappers.Autoreset(paying), pamc, keep_revealed=True)
    env.reset(seed=0)
    assert [env.step(0)[1] for _ in range(10)] == [3, 3, 3, 3, 0] * 2
    assert (pamc.n_steps, pamc.predict(*np.indices(REWARDS.shape)).min()) == (8, 3)


@pytest.mark.parametrize("name", ["Pendulum-v1", "Blackjack-v1"])
def test_gating_on_features_needs_no_encoder(name):
    pamc = bf.PAMC(refit_every=700, bonus=0, random_state=0)
    env = gym.GateRewards(gym.WithholdRewards(gymnasium.make(name), 0.5), pamc)
    env.reset(seed=0), env.action_space.seed(5)
    pairs = []
    for _ in range(800):
        _, reward, terminated, truncated, info = env.step(env.action_space.sample())
        pairs.append((reward, info["true_reward"], info["raw_reward_revealed"]))
        if terminated or truncated:
            env.reset()
    given, true, shown = np.array(pairs[700:]).T
    assert np.mean((given - true)[shown == 0] ** 2) < 0.8 * true.var()
    np.testing.assert_array_equal(given[shown == 1], true[shown == 1])


def test_bad_input():
    with pytest.raises(ValueError, match="rewards must have shape"):
        gym.BlockMDPEnv(MODEL, REWARDS.T)
    with pytest.raises(gymnasium.error.ResetNeeded):
        make().step(0)
    (env := make()).reset()
    with pytest.raises(ValueError, match="action must be at least 0"):
        env.step(-1)
    with pytest.raises(ValueError, match="n_contexts=12"):
        gym.GateRewards(make(), bf.PAMC(5, 4))
    (env := make()).observation_space = gymnasium.spaces.Text(3)
    with pytest.raises(ValueError, match="Pass context_encoder"):
        gym.collect_episodes(env, 1)


def test_boxes_are_collected_as_trajectories():
    log = gym.collect_episodes(gymnasium.make("Pendulum-v1"), 2, max_steps=5, random_state=0)
    assert (log.observations.shape, log.actions.shape) == ((12, 3), (10, 1))
    np.testing.assert_allclose(np.hypot(*log.observations.T[:2]), 1, rtol=1e-6)
