import pickle

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf

SEEN = np.arange(24.0).reshape(2, 4, 3)
ACTIONS, REWARDS = np.array([[0, 1, 0], [1, 1, 0]]), np.arange(6.0).reshape(2, 3)


def test_an_array_and_a_list_give_the_same_log():
    whole = bf.Trajectories(SEEN, ACTIONS, REWARDS)
    listed = bf.Trajectories(SEEN.tolist(), list(ACTIONS), list(REWARDS))
    for log in (whole, listed, pickle.loads(pickle.dumps(whole))):
        np.testing.assert_array_equal(log.observations, SEEN.reshape(8, 3))
        assert log.offsets.tolist() == [0, 4, 8]
        assert log.actions.tolist() == [0, 1, 0, 1, 1, 0]
        assert log.rewards.tolist() == list(range(6))
        assert not log.observations.flags.writeable
    assert SEEN.flags.writeable


def test_a_mapped_file_is_not_copied(tmp_path):
    np.save(tmp_path / "seen.npy", SEEN)
    mapped = np.load(tmp_path / "seen.npy", mmap_mode="r")
    assert np.shares_memory(bf.Trajectories(mapped).observations, mapped)


def test_indexing_keeps_each_episode_whole():
    log = bf.Trajectories(
        [SEEN[0], SEEN[1, :2]], [[[0.1], [0.2], [0.3]], [[0.4]]], terminated=[False, True]
    )[[1, 0]]
    np.testing.assert_array_equal(log.observations, np.vstack([SEEN[1, :2], SEEN[0]]))
    assert log.actions.ravel().tolist() == [0.4, 0.1, 0.2, 0.3]
    assert log.terminated.tolist() == [True, False]


def test_a_terminated_episode_may_lack_its_last_observation():
    log = bf.Trajectories(SEEN[:, :3], ACTIONS, REWARDS, terminated=True)
    assert log.n_transitions == 6
    np.testing.assert_array_equal(log.observations[2], log.observations[3])


def spoiled(value):
    seen = SEEN.copy()
    seen[1, 2, 0] = value
    return seen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((spoiled(np.nan),), "step 2 of episode 1 has nan"),
        ((spoiled(np.inf),), "step 2 of episode 1 has inf"),
        (([SEEN[0], SEEN[1, :, :2]],), r"change shape: they have \(2,\) in episode 1"),
        (([[[1, 2], [3]]],), "episode 0 change shape"),
        ((SEEN, ACTIONS[:, :2]), "actions"),
        ((SEEN, ACTIONS[:1]), "actions"),
        ((SEEN, ACTIONS, REWARDS[:, :2]), "rewards"),
        ((SEEN, np.full((2, 3, 1), np.nan)), "actions must be finite"),
        ((SEEN[0],), "single episode in a list"),
        (([],), "no episodes"),
        (({"observations": SEEN},), "from_frame"),
        ((SEEN.astype(str),), "real numbers"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bf.Trajectories(*arguments)


def test_a_frame_of_single_decisions_has_an_episode_for_each_row():
    frame = pd.DataFrame({"age": [30.5, 41.0, 52.5], "action": [0, 1, 0], "reward": [1, 0, 2]})
    log = bf.Trajectories.from_frame(frame, layout="bandit")
    assert (len(log), log.n_transitions) == (3, 3)
    assert log.rewards.tolist() == [1, 0, 2]
