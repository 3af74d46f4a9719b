"""Endings, action probabilities and tuples in episodes built from arrays."""

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.data.episodes import endings_of
from bmdp_fast.tables.ids import as_contexts, end_id

from_arrays = bf.Episodes.from_arrays


def test_a_context_is_terminal_only_if_every_visit_ends_an_episode_for_good():
    contexts = [[0, 1], [1, 2], [0, 3], [0, 3]]
    flags = [True, True, True, False]
    log = from_arrays(contexts, terminated=flags)
    assert (log.terminated.tolist(), log.terminal_contexts.tolist()) == (flags, [2])
    assert endings_of(log).tolist() == flags
    assert (
        from_arrays(contexts, terminated=flags, terminal_contexts=[]).terminated.tolist() == flags
    )
    assert from_arrays(contexts, terminal_contexts=[3]).terminated.tolist() == [0, 0, 1, 1]


def test_a_last_action_leads_to_the_end_context():
    log = from_arrays([["b", "a"], ["a", "b"]], [[0, 1], [1]], [[0, 5], [2]], terminated=[1, 0])
    assert log.to_frame()["context"].tolist() == ["b", "a", "~end", "a", "b"]
    assert (log.rewards.tolist(), log.terminal_contexts.tolist()) == ([0, 5, 2], ["~end"])


def test_one_context_and_one_action_per_episode_are_a_bandit_log():
    log = from_arrays([[4], [7]], [[0], [1]], [[1], [0]], action_probabilities=[[0.2], [np.nan]])
    assert log.to_frame()["context"].tolist() == [4, 8, 7, 8]
    assert log.terminated.all()
    np.testing.assert_array_equal(log.action_probabilities, [0.2, np.nan])


@pytest.mark.parametrize("ids", [["a", "z"], ["~end"], ["été"]])
def test_the_end_context_sorts_last(ids):
    assert end_id(np.array(ids, dtype=object))[0] > ids[-1]


def test_indexing_and_adding_keep_flags_and_probabilities():
    first = from_arrays(
        [[0, 1], [0, 2]], [[0], [1]], terminated=[1, 0], action_probabilities=[[1], [0.5]]
    )
    both = first[::-1] + from_arrays([[1, 0]], [[0]])
    assert both.terminated.tolist() == [False, True, False]
    np.testing.assert_array_equal(both.action_probabilities, [0.5, 1, np.nan])
    assert (first.terminal_contexts.tolist(), both.terminal_contexts.tolist()) == ([1], [])
    assert (first + first).terminal_contexts.tolist() == [1]


def test_tuples_are_spelled_as_text():
    log = from_arrays(
        [[(14, 10, False), (2.0, "a b", (1, 2))]], terminal_contexts=[(2, "a b", 1, 2)]
    )
    assert log.context_ids.tolist() == ["14 10 0", "2 'a b' 1 2"]
    assert log.terminated.all()
    for batch in ([(14, 10, 0)], np.array([[14, 10, 0]]), [np.array([14, 10, 0])]):
        assert as_contexts(log.context_ids, "batch", batch).tolist() == ["14 10 0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terminated": [1, 0]}, "one flag per episode"),
        ({"terminated": 2}, "terminated must lie in 0 .. 1"),
        ({"action_probabilities": [[0]]}, r"must lie in \(0, 1\]"),
        ({"action_probabilities": [[1.5]]}, "not its logarithm or its inverse"),
        ({"rewards": [[1, 2]], "terminated": True}, "as many rewards as actions"),
    ],
)
def test_bad_endings_and_probabilities(options, message):
    with pytest.raises(ValueError, match=message):
        from_arrays([[0, 1]], [[0]], **options)


PADDED = np.ma.masked_equal([[1, 2, 3], [1, 2, 0]], 0)


@pytest.mark.parametrize("contexts", [PADDED, list(PADDED), pd.DataFrame(PADDED).astype("Int64")])
def test_masked_padding_is_left_out(contexts):
    rewards = np.ma.masked_equal([[5, -9], [6, -9]], -9)
    log = from_arrays(contexts, np.ma.masked_equal([[0, 1], [1, 7]], 7), rewards)
    assert log.to_frame()["context"].tolist() == [1, 2, 3, 1, 2]
    assert log.action_ids[log.actions].tolist() == [0, 1, 1]
    np.testing.assert_array_equal(log.rewards, [5, np.nan, 6])


@pytest.mark.parametrize("size", [None, 4])
def test_a_masked_context_inside_an_episode_is_refused(size):
    with pytest.raises(ValueError, match=r"contexts\[1\] is nan"):
        from_arrays(np.ma.masked_equal([[1, 0, 3, 0]], 0), n_contexts=size)
