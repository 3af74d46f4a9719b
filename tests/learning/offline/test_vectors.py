"""Policies from logs of observations."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import bmdp_fast as bf
from bmdp_fast.cli import main
from bmdp_fast.integrations.gym import collect_episodes


def signposts(seed, n_episodes=200):
    """Return a log in which the sign of one number says which action pays, and the signs."""
    rng = np.random.default_rng(seed)
    signs = np.cumsum(rng.random((n_episodes, 11)) < 0.2, axis=1) % 2
    seen = rng.normal(size=(n_episodes, 11, 4)) * [0.1, 5, 5, 5] + signs[..., None] * [1, 0, 0, 0]
    actions = rng.integers(2, size=(n_episodes, 10))
    return seen, actions, 1.0 * (actions == signs[:, :-1]), signs


def test_a_policy_acts_on_observations_and_is_valued_and_stored(tmp_path):
    seen, actions, rewards, _ = signposts(0)
    log = bf.Trajectories(seen, np.array(["no", "yes"])[actions], rewards)
    learned = bf.learn_policy(log, horizon=10, random_state=0)
    seen, actions, rewards, signs = signposts(1)
    bf.save(learned, tmp_path / "policy.bmdp")
    for policy in (learned, bf.load(tmp_path / "policy.bmdp")):
        assert ((policy.act(seen[:, 5], 5) == "yes") == signs[:, 5]).mean() > 0.98
    fresh = bf.Trajectories(seen, np.array(["no", "yes"])[actions], rewards)
    assert bf.estimate_value(learned, fresh).value == pytest.approx(10, abs=0.3)
    assert "Encoder:" in str(learned)
    assert not learned.plan.doubts
    ax = bf.plotting.embedding(learned.encoder, fresh, color=signs.ravel(), ax=Figure().subplots())
    assert [len(dots.get_offsets()) for dots in ax.collections] == [2200, learned.encoder.n_codes_]


def test_continuous_actions_come_back_as_numbers():
    seen, _, _, signs = signposts(0)
    forces = np.random.default_rng(0).uniform(-1, 2, (200, 10, 1))
    log = bf.Trajectories(seen, forces, -np.abs(forces[..., 0] - signs[:, :-1]))
    learned = bf.learn_policy(log, test_size=0.5, random_state=0)
    assert np.abs(learned.act(seen[:, 5]) - signs[:, 5, None]).mean() < 0.3
    assert "action_0" in learned.to_frame()


def test_a_pole_is_balanced_far_longer_than_in_the_random_log():
    env = gymnasium.make("CartPole-v1")
    log = collect_episodes(env, 1000, random_state=0)
    learned = bf.learn_policy(log, test_size=0, random_state=0)
    played = collect_episodes(env, 10, policy=lambda x: learned.act([x])[0], random_state=1)
    assert played.lengths.mean() > 4 * log.lengths.mean()
    assert learned.method == "fitted values"


def test_the_commands_take_vectors(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    seen, actions, rewards, signs = signposts(0)
    frame = pd.DataFrame(seen[:, :-1].reshape(-1, 4)).add_prefix("obs_")
    frame = frame.assign(episode=np.arange(2000) // 10 + 7, action=actions.ravel())
    frame.to_csv("bare.csv")
    assert not main(["decode", "bare.csv", "--save-encoder", "encoder.bmdp"])
    labels = pd.read_csv("labels.csv")
    assert labels.episode.equals(frame.episode)
    assert bf.misclassification_rate(signs[:, :-1].ravel(), labels.state) < 0.01
    np.testing.assert_array_equal(bf.load("encoder.bmdp")(frame.iloc[:, :4]), labels.context)
    frame.columns = ["sign", "heat", "wind", "rain", "episode", "action"]
    frame.assign(reward=rewards.ravel()).to_csv("named.csv")
    assert main(["plan", "named.csv", "--terminated"])
    assert "--vectors" in capsys.readouterr().err
    for choice, width in [
        (["--vectors"], 4),
        (["--column=context=sign", "--column=context=heat"], 2),
    ]:
        assert not main(
            ["plan", "named.csv", "--terminated", "--test-size=0", "--save", "policy.bmdp", *choice]
        )
        assert (bf.load("policy.bmdp").act(seen[:, 5, :width]) == signs[:, 5]).mean() > 0.98
