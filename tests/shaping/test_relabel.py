import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import bmdp_fast as bf
from bmdp_fast.shaping.relabel import relabel_rewards

rng = np.random.default_rng(0)
LOG = bf.generators.dirichlet_mdp(60, 3, 12, random_state=0).simulate(200, 31, random_state=0)
CONTEXTS, ACTIONS, _ = LOG.transitions()
PHI = rng.normal(size=(60, 1))
TRUE = (PHI * rng.normal(size=12))[CONTEXTS, ACTIONS]
SEEN = np.where(rng.random(6000) < 0.1, TRUE + 0.2 * rng.normal(size=6000), np.nan)
ONE = {"observations": [[0.5, 1]], "actions": [0], "rewards": [1]}


def error(rewards):
    return np.sqrt(np.mean((rewards - TRUE) ** 2))


def test_episodes():
    log = LOG.with_rewards(SEEN)
    found = relabel_rewards(log, random_state=0)
    np.testing.assert_array_equal(found.contexts, log.contexts)
    assert error(found.rewards) < 0.12
    completer = bf.RewardCompleter(context_features=PHI, random_state=0)
    assert error(relabel_rewards(log, completer=completer).rewards) < 0.7 * error(found.rewards)
    kept = relabel_rewards(log, keep_revealed=True, random_state=0).rewards
    np.testing.assert_array_equal(kept, np.where(np.isnan(SEEN), found.rewards, SEEN))


def test_a_d4rl_dict_with_encoders():
    log = {
        "observations": np.eye(60)[CONTEXTS],
        "actions": ACTIONS[:, None] / 12 + 0.01,
        "rewards": SEEN.astype(np.float32),
        "terminals": np.zeros(6000, dtype=bool),
    }
    found = relabel_rewards(
        log,
        context_encoder=lambda batch: batch.argmax(1),
        action_encoder=lambda batch: np.floor(12 * batch),
        random_state=0,
    )
    assert error(found["rewards"]) < 0.12
    assert found["rewards"].dtype == np.float32
    assert found["terminals"] is log["terminals"]
    assert np.isnan(log["rewards"]).any()


@pytest.mark.parametrize("following", ["logged", "absent", "next episode's"])
def test_vectors_need_no_encoder_and_use_what_followed(following):
    rng = np.random.default_rng(0)
    paths, actions = rng.normal(size=(100, 11, 2)).cumsum(axis=1), rng.normal(size=(1000, 1))
    now, then = paths[:, :-1].reshape(-1, 2), paths[:, 1:].reshape(-1, 2)
    ended = np.arange(1000) % 10 == 9
    true = then[:, 0] - now[:, 0] + actions[:, 0] * now[:, 1] - 9 * ended
    seen = np.where(rng.random(1000) < 0.3, true, np.nan)
    log = {"observations": now, "actions": actions, "rewards": seen, "terminals": ended}
    if following != "absent":
        log["next_observations"] = then if following == "logged" else np.roll(now, -1, axis=0)
    errors = abs(relabel_rewards(log, random_state=0)["rewards"] - true)
    assert np.median(errors[~ended]) < 0.01
    assert np.median(errors[ended]) < (0.01 if following == "logged" else 1)


def test_rewards_revealed_for_some_actions_alone_are_not_extrapolated_wildly():
    rng = np.random.default_rng(0)
    now, actions = rng.uniform(-2, 2, (2, 3000, 1))
    true, then = abs(now[:, 0]), np.sin(now) + 0.1 * actions
    seen = np.where(actions[:, 0] < -1.6, true, np.nan)
    log = {"observations": now, "actions": actions, "next_observations": then, "rewards": seen}
    assert np.std(relabel_rewards(log, random_state=0)["rewards"] - true) < 0.1


def test_on_features_a_rare_reward_stays_whole_unless_asked():
    observations, actions = np.random.default_rng(0).normal(size=(2, 200, 1))
    log = {"observations": observations, "actions": actions, "rewards": np.eye(200)[7]}
    assert relabel_rewards(log, random_state=0)["rewards"][7] == 1
    assert relabel_rewards(log, keep_revealed=False, random_state=0)["rewards"][7] < 0.5


def test_on_features_rare_payouts_stay_in_the_mean():
    rng = np.random.default_rng(0)
    observations, actions = rng.normal(size=(4000, 2)), rng.integers(2, size=4000)
    rewards = rng.normal(1, 0.3, 4000) + 100 * actions * (rng.random(4000) < 0.03)
    log = {"observations": observations, "actions": actions, "rewards": rewards}
    found = relabel_rewards(log, keep_revealed=False, random_state=0)["rewards"]
    for own in (actions == 0, actions == 1):
        assert found[own].mean() == pytest.approx(rewards[own].mean(), abs=0.3)


def test_a_regressor_on_codes():
    additive = np.sin(CONTEXTS) + np.cos(ACTIONS)
    log = LOG.with_rewards(additive + 0 * SEEN)
    found = relabel_rewards(log, regressor=LinearRegression(), random_state=0)
    assert np.median(abs(found.rewards - additive)) < 1e-3
    with pytest.raises(ValueError, match="completer is for a table"):
        relabel_rewards(log, regressor=LinearRegression(), completer=bf.RewardCompleter())


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG, "has no rewards"),
        (LOG.with_rewards(SEEN * np.nan), "reveals no reward"),
        ({"rewards": [1]}, "lacks observations, actions"),
        ({"observations": [0], "actions": [0], "rewards": [1, 2]}, "for each step"),
        ({"observations": [[0.5, np.nan]], "actions": [0], "rewards": [1]}, "must be finite"),
        (ONE | {"next_observations": [[1]]}, r"next_observations \(1, 1\)"),
        (ONE | {"terminals": [0, 1]}, "terminals must have shape"),
    ],
)
def test_bad_logs(log, message):
    with pytest.raises(ValueError, match=message):
        relabel_rewards(log)
