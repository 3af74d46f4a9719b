"""One log of vectors, saved in each of the ways that users save it."""

import json

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.tables.columns import VectorError

RNG = np.random.default_rng(0)
SEEN = RNG.normal(size=(3, 4, 12)).round(3)
ACTIONS, REWARDS = RNG.integers(3, size=(3, 3)), RNG.normal(size=(3, 3)).round(3)
FORCES = RNG.normal(size=(3, 3, 2)).round(3)


def assert_is_the_log(log, actions=ACTIONS):
    np.testing.assert_array_equal(log.observations, SEEN.reshape(12, 12))
    np.testing.assert_array_equal(log.actions, actions.reshape(9, *actions.shape[2:]))
    np.testing.assert_array_equal(log.rewards, REWARDS.ravel())
    assert log.offsets.tolist() == [0, 4, 8, 12]


def padded(values):
    """Add the empty cell of each episode's last row."""
    return np.pad(values * 1.0, ((0, 0), (0, 1)), constant_values=np.nan).ravel()


def steps(name="obs_{}"):
    frame = pd.DataFrame(SEEN.reshape(12, 12), columns=[name.format(i) for i in range(12)])
    episode, step = np.divmod(np.arange(12), 4)
    action = pd.array(padded(ACTIONS), dtype="Int64")
    return frame.assign(episode=episode, step=step, action=action, reward=padded(REWARDS))


def d4rl():
    return {
        "observations": SEEN[:, :-1].reshape(9, 12),
        "next_observations": SEEN[:, 1:].reshape(9, 12),
        "actions": FORCES.reshape(9, 2),
        "rewards": REWARDS.ravel(),
        "terminals": np.arange(9) == 2,
        "timeouts": np.isin(np.arange(9), [5, 8]),
        "infos/goal": np.zeros((9, 2)),
    }


@pytest.mark.parametrize("name", ["obs_{}", "State {}", "observation[{}]", "s{}", "{}", "x{}"])
def test_series_of_columns(tmp_path, name):
    steps(name).sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv")
    assert_is_the_log(bf.read_trajectories(tmp_path / "log.csv"))


def test_a_series_is_ordered_by_its_numbers_and_leaves_other_columns_out(tmp_path):
    frame = steps().assign(note="hello", loss=0.5).sort_index(axis=1)
    frame.to_csv(tmp_path / "log.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    assert_is_the_log(bf.read_trajectories(tmp_path / "log.csv"))


def test_named_columns():
    frame = steps("sensor {}").assign(note="hello")
    assert bf.read_trajectories(frame).schema.names[-2:] == ("sensor 11", "note")
    with pytest.raises(ValueError, match="in the column 'note'"):
        bf.read_trajectories({"x": SEEN[0], "note": ["hello"] * 4})
    named = {"context": [f"sensor {i}" for i in range(12)]}
    assert_is_the_log(bf.Trajectories.from_frame(frame, columns=named))
    with pytest.raises(ValueError, match="no column 'sensor 12'"):
        bf.read_trajectories(frame, columns={"context": ["sensor 1", "sensor 12"]})


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_column_of_lists(tmp_path, kind):
    frame = steps().iloc[:, 12:].assign(obs=SEEN.reshape(12, 12).tolist())
    path = tmp_path / f"log.{kind}"
    frame.to_parquet(path) if kind == "parquet" else frame.to_json(
        path, orient="records", lines=True
    )
    assert_is_the_log(bf.read_trajectories(path))
    with pytest.raises(VectorError, match="read_trajectories"):
        bf.read_episodes(path)


def test_an_episode_per_row(tmp_path):
    arrays = {"observations": SEEN, "actions": FORCES, "rewards": REWARDS}
    np.savez(tmp_path / "log.npz", **arrays)
    rows = ({name: values[i].tolist() for name, values in arrays.items()} for i in range(3))
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in ("log.npz", "log.jsonl"):
        assert_is_the_log(bf.read_trajectories(tmp_path / name), FORCES)
        with pytest.raises(VectorError):
            bf.read_episodes(tmp_path / name)


@pytest.mark.parametrize(("seen", "lengths"), [(SEEN, [4, 4, 4]), (SEEN.reshape(12, 12), [12])])
def test_a_bare_array(tmp_path, seen, lengths):
    np.save(tmp_path / "log.npy", seen)
    assert bf.read_trajectories(tmp_path / "log.npy").lengths.tolist() == lengths


def test_a_d4rl_dict():
    assert_is_the_log(log := bf.Trajectories.from_frame(d4rl()), FORCES)
    assert log.terminated.tolist() == [True, False, False]


def test_a_d4rl_dict_without_next_observations_keeps_the_steps_that_it_can():
    data = d4rl()
    del data["next_observations"]
    with pytest.warns(UserWarning, match="2 non-zero reward"):
        log = bf.Trajectories.from_frame(data)
    assert log.lengths.tolist() == [4, 3, 3]
    np.testing.assert_array_equal(log.observations[:4], SEEN[0, [0, 1, 2, 2]])


def test_images_keep_their_shape_and_type():
    images = RNG.integers(256, size=(6, 5, 5, 3), dtype=np.uint8)
    log = bf.read_trajectories({"observations": images, "episode": [0, 0, 0, 1, 1, 1]})
    np.testing.assert_array_equal(log.observations, images, strict=True)


@pytest.mark.parametrize("later", ["next_obs_{}", "obs_{}_next", "obs_next_{}"])
def test_a_transition_per_row_with_continuous_actions(tmp_path, later):
    data = d4rl()
    names = {"observations": "obs_{}", "next_observations": later, "actions": "action_{}"}
    parts = [pd.DataFrame(data[key]).rename(columns=name.format) for key, name in names.items()]
    frame = pd.concat(parts, axis=1).assign(reward=data["rewards"], episode=np.arange(9) // 3)
    frame.to_csv(tmp_path / "log.csv", index=False)
    assert_is_the_log(bf.read_trajectories(tmp_path / "log.csv"), FORCES)


def test_one_column_of_fractions_is_a_continuous_action(tmp_path):
    steps().assign(action=padded(FORCES[..., 0])).to_csv(tmp_path / "log.csv")
    assert_is_the_log(bf.read_trajectories(tmp_path / "log.csv"), FORCES[..., 0])


def test_a_gap_in_an_array_is_refused_by_its_row_or_cuts_the_episode():
    seen = SEEN.reshape(12, 12).copy()
    seen[5, 3] = np.nan
    data = {"obs": seen, "episode": np.arange(12) // 4}
    with pytest.raises(ValueError, match="row 5: the context is missing"):
        bf.read_trajectories(data)
    assert bf.read_trajectories(data, gaps="split").n_transitions == 7


def test_arrays_without_names_are_not_glued_together(tmp_path):
    np.savez(tmp_path / "log.npz", *SEEN)
    with pytest.raises(ValueError, match="If each is an episode"):
        bf.read_trajectories(tmp_path / "log.npz")


def test_bad_sources_name_their_cause(tmp_path):
    np.savetxt(tmp_path / "log.csv", SEEN[0, :, :2], delimiter=",")
    with pytest.raises(ValueError, match="no header"):
        bf.read_trajectories(tmp_path / "log.csv")
    assert bf.read_trajectories(tmp_path / "log.csv", names=["x", "y"]).n_transitions == 3
    with pytest.raises(ValueError, match="lists of one shape"):
        bf.read_trajectories({"obs": [[0.5, 1], [1]], "step": [0, 1]})
    with pytest.raises(ValueError, match="the next ones have"):
        bf.read_trajectories(d4rl() | {"next_observations": np.zeros((9, 2))})


def test_features_as_spreadsheets_spell_them(file):
    def read(*cells):
        rows = (f"2024-03-01,9:0{at},{cell}\n" for at, cell in enumerate(cells))
        return bf.read_trajectories(file("date,time,x\n" + "".join(rows))).observations.tolist()

    assert read("$1.5", "-$20") == read("\uff11.5", "-20") == [[1.5], [-20]]
    assert read("2 Jan 1970", "3 Jan 1970") == read("1970/1/2", "1970/1/3") == [[86400], [172800]]
    with pytest.raises(ValueError, match="Save them year first"):
        read("02/01/1970", "03/01/1970")
    for slip in ("about 3", "#DIV/0!"):
        with pytest.raises(ValueError, match=r"line 4: .* is no number"):
            read("1.5", "2", slip)
