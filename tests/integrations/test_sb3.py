import numpy as np
import pytest

sb3 = pytest.importorskip("stable_baselines3")

import gymnasium  # noqa: E402
from sklearn.linear_model import LinearRegression  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402

import bmdp_fast as bf  # noqa: E402
from bmdp_fast.integrations.gym import BlockMDPEnv, WithholdRewards  # noqa: E402
from bmdp_fast.integrations.sb3 import GatedReplayBuffer  # noqa: E402

MODEL = bf.generators.dirichlet_mdp(8, 2, 3, random_state=0)
REWARDS = np.outer([1, -1] * 4, [1.0, 0, -1])


def dqn(pamc, *, keep_revealed=False, noise=0.0, **options):
    def make():
        return WithholdRewards(BlockMDPEnv(MODEL, REWARDS, episode_length=20, noise=noise), 0.2)

    return sb3.DQN(
        "MlpPolicy",
        DummyVecEnv([make] * 3),
        replay_buffer_class=GatedReplayBuffer,
        replay_buffer_kwargs={"pamc": pamc, "keep_revealed": keep_revealed},
        seed=0,
        **{"buffer_size": 900} | options,
    )


def test_dqn_learns_from_relabelled_rewards_in_several_environments(tmp_path):
    pamc = bf.PAMC(8, 3, refit_every=300, bonus=0, random_state=0)
    agent = dqn(pamc, gamma=0, learning_rate=0.01, exploration_final_eps=1).learn(1500)
    agent.replay_buffer.flush()
    assert pamc.n_steps == 1500  # More than the buffer holds, and each step once.
    batch = agent.replay_buffer.sample(200)
    wanted = REWARDS[batch.observations.numpy(), batch.actions.numpy()]
    np.testing.assert_allclose(batch.rewards, wanted, atol=1e-3)
    assert np.isnan(agent.replay_buffer.raw_rewards).mean() == pytest.approx(0.8, abs=0.05)
    np.testing.assert_array_equal(agent.predict(np.arange(8), deterministic=True)[0], [0, 2] * 4)

    agent.save_replay_buffer(tmp_path / "buffer")
    fresh = dqn(bf.PAMC(8, 3))
    fresh.load_replay_buffer(tmp_path / "buffer")
    assert fresh.replay_buffer.pamc.n_steps == 1500


@pytest.mark.parametrize("keep_revealed", [False, True])
def test_old_steps_get_the_latest_estimates(keep_revealed):
    pamc = bf.PAMC(8, 3, bonus=0)
    buffer = dqn(pamc, keep_revealed=keep_revealed, learning_starts=999).learn(300).replay_buffer
    buffer.sample(5)
    pamc.forget()
    pamc.observe(0, 0, 9.0)
    relabelled = (buffer.sample(2000).rewards.numpy() == 9).mean()
    assert relabelled == pytest.approx(0.8 if keep_revealed else 1, abs=0.07)


@pytest.mark.parametrize("n_contexts", [8, 10_000])
@pytest.mark.parametrize("shared", [False, True])
def test_samples_stay_aligned_as_the_buffer_wraps(n_contexts, shared):
    spaces = gymnasium.spaces.Discrete(8), gymnasium.spaces.Discrete(3)
    options = {"optimize_memory_usage": shared, "handle_timeout_termination": False}
    pamc = bf.PAMC(n_contexts, 3, refit_every=None, bonus=0)
    buffer = GatedReplayBuffer(101, *spaces, pamc=pamc, **options)
    for step in range(250):
        now, then, action = np.array([[step % 8], [(step + 1) % 8], [step % 3]])
        buffer.add(now, then, action, 10.0 * now + action, np.zeros(1), [{}])
        batch = buffer.sample(64)
        np.testing.assert_array_equal(batch.rewards, 10 * batch.observations + batch.actions)
        np.testing.assert_array_equal(batch.next_observations, (batch.observations + 1) % 8)


def test_sac_encoders_see_what_the_environment_does():
    seen = {}

    def encoder(name):
        def encode(batch):
            seen.setdefault(name, []).extend(batch)
            return batch[:, -1] > 0

        return encode

    pamc = bf.PAMC(2, 2, refit_every=100, bonus=0, random_state=0)
    env = VecNormalize(
        DummyVecEnv([lambda: WithholdRewards(gymnasium.make("Pendulum-v1"), 0.5)] * 2)
    )
    encoders = {"context_encoder": encoder("context"), "action_encoder": encoder("action")}
    agent = sb3.SAC(
        "MlpPolicy",
        env,
        buffer_size=500,
        learning_starts=270,
        batch_size=16,
        policy_kwargs={"net_arch": [8]},
        replay_buffer_class=GatedReplayBuffer,
        replay_buffer_kwargs={"pamc": pamc, **encoders},
        seed=0,
    ).learn(300)
    np.testing.assert_allclose(
        np.linalg.norm(np.array(seen["context"])[:, :2], axis=1), 1, rtol=1e-5
    )
    assert 1.9 < np.abs(seen["action"]).max() <= 2
    agent.replay_buffer.flush()
    batch = agent.replay_buffer.sample(50)
    wanted = pamc.predict(batch.observations.numpy()[:, 2:] > 0, batch.actions.numpy() > 0)
    np.testing.assert_allclose(batch.rewards, wanted, rtol=1e-6)
    assert wanted.max() < -1


def test_on_features_a_refit_reaches_every_stored_step():
    rng, box = np.random.default_rng(0), gymnasium.spaces.Box(-9, 9, (2,))
    pamc = bf.PAMC(regressor=LinearRegression(), refit_every=400, bonus=0, random_state=0)
    buffer = GatedReplayBuffer(
        400, box, gymnasium.spaces.Discrete(2), n_envs=2, pamc=pamc, keep_revealed=False
    )

    def errors_after(n_rows):
        for _ in range(n_rows):
            (now, then), actions = rng.random((2, 2, 2)), rng.integers(2, size=2)
            infos = [{"reward_revealed": rng.random() < 0.5} for _ in range(2)]
            buffer.add(now, then, actions, then[:, 0] - now[:, 1] + actions, np.zeros(2), infos)
        now, actions, then, _, rewards, *_ = buffer.sample(500)
        return abs(rewards[:, 0] - (then[:, 0] - now[:, 1] + actions[:, 0])).numpy()

    assert errors_after(190).mean() > 0.3
    assert np.quantile(errors_after(50), 0.9) < 1e-3
    pamc.forget()
    buffer.flush()
    assert np.ptp(buffer.sample(500).rewards.numpy()) == 0


@pytest.mark.parametrize(("keep_revealed", "wanted"), [(None, 1.25), (True, 1), (False, 0.25)])
def test_on_features_a_rare_reward_stays_whole_and_gets_the_bonus(keep_revealed, wanted):
    box = gymnasium.spaces.Box(-9, 9, (1,))
    options = {"pamc": bf.PAMC(bonus=lambda *_: 0.25), "keep_revealed": keep_revealed}
    buffer = GatedReplayBuffer(200, box, gymnasium.spaces.Discrete(2), **options)
    for paid in np.eye(200)[150]:
        buffer.add(*np.zeros((2, 1, 1)), np.zeros(1), np.array([paid]), np.zeros(1), [{}])
    buffer.flush()
    assert buffer.rewards[150, 0] == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize("sizes", [(8, 3), ()])
def test_where_nothing_is_withheld_the_agent_is_the_plain_one(sizes):
    def weights(**buffer):
        env = DummyVecEnv([lambda: BlockMDPEnv(MODEL, REWARDS, noise=0.3, episode_length=5)] * 2)
        options = {"buffer_size": 200, "policy_kwargs": {"net_arch": [8]}, "seed": 0}
        agent = sb3.DQN("MlpPolicy", env, **options, **buffer)
        return agent.learn(300).policy.parameters_to_vector()

    pamc = bf.PAMC(*sizes, refit_every=200, random_state=0)
    gated = weights(replay_buffer_class=GatedReplayBuffer, replay_buffer_kwargs={"pamc": pamc})
    assert len(pamc.history) == 1
    np.testing.assert_array_equal(gated, weights())


class Frames(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, shape):
        self.frame = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.frame, {}

    def step(self, action):
        return self.frame, 1.0, False, False, {}


@pytest.mark.parametrize("shape", [(9, 8, 3), (3, 9, 8), (9, 8, 1), (1, 9, 8)])
def test_encoders_see_images_as_the_environment_gives_them(shape):
    def encode(batch):
        seen.extend(batch)
        return np.zeros(len(batch))

    env, seen = Frames(shape), []
    options = {"pamc": bf.PAMC(1, 2), "context_encoder": encode}
    buffer = {"replay_buffer_class": GatedReplayBuffer, "replay_buffer_kwargs": options}
    sb3.DQN("MlpPolicy", env, buffer_size=9, **buffer).learn(4)
    np.testing.assert_array_equal(seen, [env.frame] * 4)


@pytest.mark.parametrize("withheld", [0.0, np.nan])
def test_vecnormalize_scales_as_if_nothing_were_withheld(withheld):
    def scale(reveal, **buffer):
        def make():
            env = WithholdRewards(BlockMDPEnv(MODEL, REWARDS + 2, episode_length=5), reveal)
            env = gymnasium.wrappers.FlattenObservation(env)
            return gymnasium.wrappers.TransformReward(env, lambda reward: reward or withheld)

        env = VecNormalize(DummyVecEnv([make] * 4), norm_obs=False, gamma=0.8)
        agent = sb3.DQN("MlpPolicy", env, buffer_size=3000, learning_starts=9999, seed=0, **buffer)
        return agent.learn(2400).replay_buffer.sample(9000, env).rewards.mean().item()

    options = {"pamc": bf.PAMC(8, 3, refit_every=None, bonus=0)}
    options["context_encoder"] = lambda batch: batch.argmax(axis=1)
    gated = scale(0.1, replay_buffer_class=GatedReplayBuffer, replay_buffer_kwargs=options)
    assert gated == pytest.approx(scale(1), rel=0.02)


def test_spaces_that_do_not_fit_are_refused():
    box, discrete = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)
    with pytest.raises(ValueError, match="Pass context_encoder"):
        GatedReplayBuffer(10, box, discrete, pamc=bf.PAMC(2, 2))
    with pytest.raises(TypeError, match="FlattenObservation"):
        GatedReplayBuffer(10, gymnasium.spaces.Dict(a=box), discrete, pamc=bf.PAMC(2, 2))
