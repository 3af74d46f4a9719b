"""Minari data sets, written by Minari itself."""

import argparse
import warnings

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import bmdp_fast as bf
from bmdp_fast.cli.logs import add_log_arguments, read_log_counts
from bmdp_fast.integrations.minari import read_minari


@pytest.fixture
def create(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def create(space, terminated, truncated):
        """Store one episode of two steps that terminates, and one that is truncated."""
        buffers = [
            EpisodeBuffer(
                observations=observations,
                actions=[0, 1],
                rewards=[0.0, float(ends)],
                terminations=[False, ends],
                truncations=[False, not ends],
            )
            for observations, ends in [(terminated, True), (truncated, False)]
        ]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # It asks for an author and the like.
            return minari.create_dataset_from_buffers(
                "toy/log-v0", buffers, observation_space=space, action_space=spaces.Discrete(2)
            )

    return create


def test_only_a_terminated_episode_ends_in_a_terminal_context(create, tmp_path):
    dataset = create(spaces.Discrete(9), [0, 1, 8], [0, 2, 1])
    for source in (dataset, "toy/log-v0", tmp_path / "toy" / "log-v0"):
        episodes = read_minari(source)
        assert episodes.to_frame()["context"].tolist() == [0, 1, 8, 0, 2, 1]
        assert episodes.actions.tolist() == [0, 1, 0, 1]
        assert episodes.rewards.tolist() == [0, 1, 0, 0]
        assert episodes.terminal_contexts.tolist() == [8]


def test_tuples_become_text_and_flags_hold_on_a_context_that_is_left(create):
    space = spaces.Tuple([spaces.Discrete(30), spaces.Discrete(2)])
    dataset = create(space, ([12, 20, 20], [0, 1, 1]), ([20, 12, 12], [1, 0, 0]))
    for episodes in (read_minari(dataset), read_minari(dataset, terminal_contexts=[])):
        assert episodes.context_ids.tolist() == ["12 0", "20 1"]
        assert episodes.terminated.tolist() == [True, False]
        assert not len(episodes.terminal_contexts)


def test_continuous_observations_give_trajectories_unless_they_are_encoded(create):
    path = np.array([[0.1], [0.5], [0.9]], np.float32)
    dataset = create(spaces.Box(0, 1, (1,)), path, path / 2)
    log = read_minari(dataset)
    np.testing.assert_array_equal(log.observations, np.vstack([path, path / 2]))
    assert (log.actions.tolist(), log.terminated.tolist()) == ([0, 1, 0, 1], [True, False])
    episodes = read_minari(dataset, encode=lambda values: (values[:, 0] * 3).astype(int))
    assert episodes.to_frame()["context"].tolist() == [0, 1, 2, 0, 0, 1]


def test_the_parts_of_a_dict_stand_side_by_side(create):
    space = spaces.Dict(cell=spaces.Box(0, 9, (2,), np.int64), facing=spaces.Discrete(4))
    seen = {"cell": np.arange(6).reshape(3, 2), "facing": np.array([3, 2, 1])}
    log = read_minari(create(space, seen, seen), vectors=True)
    assert log.observations[:3].tolist() == [[0, 1, 3], [2, 3, 2], [4, 5, 1]]


def test_the_commands_read_its_folder(create, tmp_path):
    create(spaces.Discrete(9), [0, 1, 8], [0, 2, 1])
    parser, folder = argparse.ArgumentParser(), tmp_path / "toy" / "log-v0"
    add_log_arguments(parser)
    log, _ = read_log_counts(parser.parse_args([str(folder)]))
    assert log.terminated.tolist() == [True, False]
    with pytest.raises(ValueError, match="read_minari"):
        bf.read_episodes(folder)


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="MinariDataset"):
        read_minari({"observations": [1]})
