import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import bmdp_fast as bf


def hidden_chain(rng, n_episodes=300, length=20):
    """Return three states and two actions. Action 1 mostly moves on, and action 0 mostly stays."""
    actions = rng.integers(2, size=(n_episodes, length))
    moves = np.where(rng.random(actions.shape) < 0.9, actions, 2)
    return np.cumsum(np.c_[rng.integers(3, size=n_episodes), moves], axis=1) % 3, actions


def among_noise(states, rng):
    signal = np.eye(3)[states] + rng.normal(0, 0.15, (*states.shape, 3))
    seen = np.concatenate([signal, rng.normal(0, 3, (*states.shape, 9))], axis=-1)
    return seen @ np.linalg.qr(np.random.default_rng(1).normal(size=(12, 12)))[0]


def rings(states, rng):
    angles = rng.uniform(0, 2 * np.pi, states.shape)
    radii = 1 + states + rng.normal(0, 0.08, states.shape)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=-1)


def squares(states, rng):
    images = rng.normal(0, 0.5, (*states.shape, 8, 8))
    for state in range(3):
        images[states == state, 3 * state : 3 * state + 2, 2:6] += 1
    return images


def impurity(codes, states):
    table = np.zeros((codes.max() + 1, 3))
    np.add.at(table, (codes, states.ravel()), 1)
    return 1 - table.max(axis=1).sum() / table.sum()


@pytest.fixture(scope="module")
def task():
    rng = np.random.default_rng(0)
    states, actions = hidden_chain(rng)
    seen = among_noise(states, rng)
    log = bf.Trajectories(seen, actions)
    return states, actions, seen, bf.TemporalEncoder(random_state=0).fit(log)


def test_states_are_found_where_k_means_follows_the_noise(task):
    states, actions, seen, encoder = task
    log = bf.Trajectories(seen, actions)
    episodes = encoder.encode(log)
    labels = bf.LatentStateDecoder(random_state=0).fit(episodes).labels_[episodes.contexts]
    assert bf.misclassification_rate(states.ravel(), labels) < 0.01
    assert impurity(KMeans(32, random_state=0).fit_predict(log.observations), states) > 0.4


def test_a_kernel_is_chosen_where_no_line_parts_the_states():
    rng = np.random.default_rng(0)
    states, actions = hidden_chain(rng)
    log = bf.Trajectories(rings(states, rng), actions)
    encoder = bf.TemporalEncoder(random_state=0).fit(log)
    assert encoder.features_.startswith("kernel")
    assert impurity(encoder(log), states) < 0.01


def test_units_and_the_order_of_episodes_do_not_matter(task):
    _, actions, seen, encoder = task
    units, order = 2.0 ** np.arange(-30, 30, 5), np.random.default_rng(0).permutation(len(seen))
    other = clone(encoder).fit(bf.Trajectories(seen[order] * units, actions[order]))
    np.testing.assert_array_equal(other(seen[:, 3] * units), encoder(seen[:, 3]))


@pytest.mark.parametrize("what", ["rewards", "endings"])
def test_what_predicts_only_the_reward_or_the_ending_is_kept(what):
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(3000, 2, 5))
    good = seen[:, 0, 2] > 0
    told = {"rewards": good[:, None] * 1.0} if what == "rewards" else {"terminated": good}
    encoder = bf.TemporalEncoder(random_state=0).fit(bf.Trajectories(seen, **told))
    assert impurity(encoder(seen[:, 0]), good * 1) < 0.08


def test_noise_gets_a_warning_and_one_code():
    noise = np.random.default_rng(0).normal(size=(100, 20, 6))
    with pytest.warns(bf.NoStructureWarning):
        encoder = bf.TemporalEncoder(random_state=0).fit(bf.Trajectories(noise))
    assert encoder.n_codes_ == 1
    assert not encoder(noise[0]).any()


def test_scikit_learn_s_conventions(task):
    _, _, seen, encoder = task
    assert encoder.transform(seen[0]).shape == (21, len(encoder.get_feature_names_out()))
    assert encoder.n_features_in_ == 12
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(encoder))(seen[0]), encoder(seen[0]))
    with pytest.raises(NotFittedError):
        clone(encoder).transform(seen[0])
    pipeline = make_pipeline(clone(encoder), bf.KMeansDiscretizer(3, random_state=0))
    assert pipeline.fit_transform(seen.reshape(-1, 12)).shape == (6300, 1)


def test_continuous_actions_are_rounded(task):
    _, actions, seen, _ = task
    log = bf.Trajectories(seen, actions + np.random.default_rng(0).normal(0, 0.05, actions.shape))
    encoder = bf.TemporalEncoder(8, features="linear", random_state=0).fit(log)
    taken = encoder.action_encoder_.centers_[encoder.encode(log).actions, 0]
    assert np.abs(taken - log.actions).max() < 0.25
    with pytest.raises(ValueError, match="continuous"):
        encoder.encode(bf.Trajectories(seen, actions))


def test_it_codes_for_pamc(task):
    states, actions, seen, encoder = task
    pamc = bf.PAMC(encoder.n_codes_, 2, random_state=0)
    codes, paid = encoder(seen[:, :-1].reshape(-1, 12)), (states[:, :-1] == actions).ravel() * 1.0
    pamc.observe(codes, actions.ravel(), np.where(np.arange(len(paid)) % 5, np.nan, paid))
    pamc.refit()
    assert np.abs(pamc.predict(codes, actions.ravel()) - paid).mean() < 0.05


@pytest.mark.parametrize("observe", [among_noise, squares])
def test_the_network_learns_and_is_stored_without_a_pickle(observe, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("bmdp_fast.encoding.neural.MAX_CHECKS", 2)
    rng, before = np.random.default_rng(0), torch.get_rng_state()
    states, actions = hidden_chain(rng)
    log = bf.Trajectories(observe(states, rng), actions)
    encoder = bf.TemporalEncoder(features="neural", random_state=0).fit(log)
    assert impurity(encoder(log), states) < 0.05
    assert torch.equal(before, torch.get_rng_state())
    bf.save(encoder, tmp_path / "encoder.bmdp")
    np.testing.assert_array_equal(bf.load(tmp_path / "encoder.bmdp")(log), encoder(log))


def test_bad_input_names_its_cause(task):
    _, _, seen, encoder = task
    with pytest.raises(ValueError, match=r"shape \(12,\), as in fit"):
        encoder(seen[0, 0])
    with pytest.raises(ValueError, match="observations"):
        encoder(np.full((1, 12), np.nan))
    with pytest.raises(ValueError, match="too few"):
        clone(encoder).fit(seen[0, :5])
    with pytest.raises(TypeError, match="Trajectories"):
        clone(encoder).fit(seen)
    with pytest.raises(ValueError, match="features"):
        bf.TemporalEncoder(features="deep").fit(seen[0])


def test_named_columns_are_matched_by_name(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 400))
    frame = pd.DataFrame({"angle": np.arange(400) % 2 + noise[0], "speed": noise[1]})
    log = bf.Trajectories.from_frame(frame.assign(episode=0))
    bf.save(log[[0]], tmp_path / "log")
    for data in (frame, bf.load(tmp_path / "log")):
        bf.save(bf.TemporalEncoder(2, random_state=0).fit(data), tmp_path / "encoder")
        encoder, swapped = bf.load(tmp_path / "encoder"), frame[["speed", "angle"]]
        for same in (
            swapped.assign(note="x"),
            bf.Trajectories.from_frame(swapped.assign(episode=0)),
        ):
            assert bf.misclassification_rate(np.arange(400) % 2, encoder(same)) == 0
        with pytest.raises(ValueError, match="lacks the column 'speed'"):
            encoder(frame.rename(columns={"speed": "pace"}))


def ward_round(trait_pays):
    """Return a log in which a pulse follows a chain beside fixed traits, and its states."""
    rng = np.random.default_rng(0)
    states, actions = hidden_chain(rng, 300, 10)
    sex, ward = rng.integers(2, size=(2, 300, 1)).repeat(11, axis=2)
    pulse = rng.normal(60 + 20 * states, 3)
    paid = np.c_[(actions == sex[:, :-1]) * trait_pays + (states[:, :-1] == 1), np.zeros(300)]
    columns = {
        "episode": np.arange(300).repeat(11),
        "pulse": np.where(rng.random(states.shape) < 0.02, np.nan, pulse),
        "sex": np.array(["F", "M"])[sex],
        "ward": np.array(["east", "west"])[ward],
        "probe": np.full(3300, 7.5),
        "action": np.c_[actions, np.zeros(300, int)],
        "reward": paid,
    }
    return pd.DataFrame({name: np.ravel(column) for name, column in columns.items()}), states


@pytest.mark.parametrize(
    ("trait_pays", "unused"), [(False, ["sex", "ward", "probe"]), (True, ["ward", "probe"])]
)
def test_fixed_traits_take_no_codes_unless_they_matter(trait_pays, unused, tmp_path):
    frame, states = ward_round(trait_pays)
    encoder = bf.TemporalEncoder(12, random_state=0).fit(bf.Trajectories.from_frame(frame))
    assert encoder.unused_columns_ == unused
    assert impurity(encoder(frame), states) < 0.05
    np.testing.assert_array_equal(encoder(frame.assign(ward="new")), encoder(frame))
    assert (encoder(frame.assign(sex="F")) != encoder(frame)).any() == trait_pays
    bf.save(encoder, tmp_path / "encoder")
    np.testing.assert_array_equal(bf.load(tmp_path / "encoder")(frame), encoder(frame))


def test_one_wild_reading_does_no_harm():
    rng = np.random.default_rng(0)
    states, actions = hidden_chain(rng, 100)
    seen = np.eye(3)[states][..., :2] + rng.normal(0, 0.1, (100, 21, 2))
    seen[5, 7, 0] = -9999
    log = bf.Trajectories(seen, actions)
    assert impurity(bf.TemporalEncoder(8, random_state=0).fit(log)(log), states) < 0.01
