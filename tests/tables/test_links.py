"""Every layout keeps how its episodes ended, and counting agrees with the episodes."""

import json

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.io.writers import write_table


def paths(episodes):
    return [episode.context_ids[episode.contexts].tolist() for episode in episodes]


@pytest.fixture
def read(tmp_path):
    """Read a table as a frame and as files, whole and in chunks, all to one result."""

    def read(data, **options):
        frame = pd.DataFrame(data)
        log = bf.Episodes.from_frame(frame, **options)
        for name in ("log.csv", "log.jsonl", "log.parquet"):
            write_table(frame, tmp_path / name)
            assert_same(bf.read_episodes(tmp_path / name, **options), log)
        for chunk_size in (1, 3, 100):
            counts = bf.read_counts(tmp_path / name, chunk_size=chunk_size, **options)
            assert counts == bf.TransitionCounts.from_episodes(log)
        return log

    return read


def assert_same(first, second):
    for name, value in vars(first).items():
        np.testing.assert_array_equal(value, getattr(second, name), err_msg=name)


def random_log(seed):
    rng = np.random.default_rng(seed)
    lengths, ended = rng.integers(2, 7, 8), rng.random(8) < 0.6
    n_steps = lengths - 1 + (ended & (rng.random(8) < 0.5) & (seed % 2 == 1))
    return bf.Episodes.from_arrays(
        [rng.integers(0, 14, length) for length in lengths],
        [rng.integers(0, 3, size) for size in n_steps],
        [rng.normal(size=size) for size in n_steps],
        terminated=ended,
        action_probabilities=[1 - rng.random(size) for size in n_steps],
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_log_survives_the_round_trip(read, seed):
    log = random_log(seed)
    frame = log.to_frame()
    assert_same(read(frame), log)
    assert_same(read(frame.sample(frac=1, random_state=0)), log)
    rows = frame.assign(
        next_context=frame["context"].shift(-1), terminated=frame["terminated"].shift(-1)
    )
    rows = rows.dropna()
    assert_same(read(rows.sample(frac=1, random_state=0)), log)
    cut = rows["episode"] != rows["episode"].shift(-1)
    assert_same(read(rows.assign(timeout=cut).drop(columns="episode")), log)


def test_d3rlpy_pays_the_last_reward_on_the_terminal_row(read):
    data = {
        "obs": list("abab"),
        "actions": [0, 1, 0, 0],
        "rewards": [0, 5, 0, 0],
        "terminals": [0, 1, 0, 1],
    }
    for options in ({}, {"terminal_contexts": []}):
        log = read(data, **options)
        assert paths(log) == [["a", "b", "~end"]] * 2
        assert (log.rewards.tolist(), log.terminal_contexts.tolist()) == ([0, 5, 0, 0], ["~end"])
    del data["actions"]
    assert read(data).rewards.tolist() == [0, 5, 0, 0]


def test_the_next_episodes_first_context_is_no_next_context(read):
    log = read(
        {
            "obs": [0, 1, 0, 2],
            "next_obs": [1, 0, 2, 0],
            "r": [0, 1, 0, 2],
            "terminals": [0, 1, 0, 1],
        }
    )
    assert (paths(log), log.rewards.tolist()) == ([[0, 1, 3], [0, 2, 3]], [0, 1, 0, 2])


def test_a_terminal_transition_needs_no_next_context(read):
    data = {"s": ["a", "b"], "a": [0, 1], "r": [0, 3], "next_s": ["b", None], "terminal": [0, 1]}
    assert (paths(read(data)), read(data).rewards.tolist()) == ([["a", "b", "~end"]], [0, 3])


@pytest.mark.parametrize("flags", [[0, 0, 1, 0, 0], [0, 1, 0, 0, 0], [0, 1, 1, 0, 0]])
def test_the_flag_may_be_on_the_last_action_or_the_last_context(read, flags):
    actions = pd.array([0, 1, None, 1, None])
    log = read(
        {
            "episode": [0, 0, 0, 1, 1],
            "context": [1, 2, 1, 2, 3],
            "action": actions,
            "terminated": flags,
        }
    )
    assert (paths(log), log.terminated.tolist()) == ([[1, 2, 1], [2, 3]], [True, False])
    assert not len(log.terminal_contexts)


def test_flags_inside_an_episode_column_are_not_dropped(read):
    data = {"session": 0, "context": [1, 2, 3, 4, 5], "terminal": [0, 1, 0, 0, 0]}
    assert paths(read(data)) == [[1, 2], [3, 4, 5]]
    with pytest.warns(UserWarning, match="goes on after a flag"):
        log = read(data | {"terminal": 1})
    assert (paths(log), log.terminated.tolist()) == ([[1, 2, 3, 4, 5]], [True])


def test_every_flag_cuts_and_only_a_terminal_one_terminates(read):
    flags = {
        name: np.arange(8) == 2 * n + 1
        for n, name in enumerate(["done", "truncated", "timeouts", "terminals"])
    }
    log = read({"obs": np.arange(8), **flags})
    assert (log.lengths.tolist(), log.terminated.tolist()) == ([2] * 4, [0, 0, 0, 1])


def test_the_placeholder_action_of_a_last_row_is_no_transition(read, tmp_path):
    rlds = {"observation": [1, 2], "action": [1, 0], "is_terminal": [0, 1], "is_last": [0, 1]}
    assert (paths(read(rlds)), read(rlds).terminal_contexts.tolist()) == ([[1, 2]], [2])
    (tmp_path / "r.csv").write_text("episode,state,action,terminal\n1,a,3,FALSE\n1,b,NA,TRUE\n")
    assert bf.read_episodes(tmp_path / "r.csv").action_ids.tolist() == [3]


def test_all_episodes_can_be_declared_ended(read):
    data = {"episode": [0, 0, 1], "context": [1, 2, 1], "action": [0, 1, 1], "reward": [0, 4, 2]}
    with pytest.raises(ValueError, match=r"2 non-zero reward.*terminated=True \(--terminated\)"):
        read(data)
    with pytest.warns(UserWarning, match="2 non-zero reward"):
        assert not read(data, gaps="split").terminated.any()
    log = read(data, terminated=True)
    assert (paths(log), log.rewards.tolist()) == ([[1, 2, 3], [1, 3]], [0, 4, 2])
    with pytest.raises(TypeError, match="a column named terminated"):
        read(data, terminated=[True, False])


BANDIT = {"context": [5, 6, 5], "action": [0, 1, 1], "reward": [1, 0, 0]}


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({"episode": [0, 1, 2]}, {}),
        ({"propensity_score": 0.5}, {}),
        ({"ts": 3}, {"layout": "bandit"}),
    ],
)
def test_bandit_logs(read, more, options):
    log = read(BANDIT | more, **options)
    assert (paths(log), log.rewards.tolist()) == ([[5, 7], [6, 7], [5, 7]], [1, 0, 0])
    assert log.terminated.all()


def test_what_might_be_a_bandit_log_is_pointed_out(read):
    with pytest.warns(UserWarning, match='layout="bandit"'):
        assert paths(read(BANDIT)) == [[5, 6, 5]]
    with pytest.raises(ValueError, match=r'no episode column.*layout="bandit"'):
        read(BANDIT | {"pscore": 0.5, "step": [0, 1, 2]})


def test_terminated_alone_does_not_say_whether_each_row_is_an_episode(read):
    with pytest.raises(ValueError, match=r'does not say where episodes end.*layout="bandit"'):
        read(BANDIT, terminated=True)
    assert paths(read(BANDIT, layout="bandit", terminated=True)) == [[5, 7], [6, 7], [5, 7]]
    assert paths(read(BANDIT | {"step": [0, 1, 2]}, terminated=True)) == [[5, 6, 5, 7]]


@pytest.mark.parametrize("chance", [0, -0.7, 2])
def test_a_bad_action_probability_names_its_row(read, chance):
    with pytest.raises(ValueError, match=r"row 1: the action_probability must lie in \(0, 1\]"):
        read(BANDIT | {"pscore": [1, chance, 0.5]})


def test_tuples_and_rows_of_integers_are_contexts():
    hands = [(14, 10, False), (22, 10, False)]
    for contexts in (hands, np.array(hands), [list(hand) for hand in hands]):
        data = {"observations": contexts, "actions": [1, None]}
        log = bf.Episodes.from_frame(data, terminal_contexts=[(22, 10, 0)])
        assert (paths(log), log.terminated.tolist()) == ([["14 10 0", "22 10 0"]], [True])
    assert paths(bf.Episodes.from_frame(pd.DataFrame({"obs": hands}))) == paths(log)


@pytest.mark.parametrize("flags", [True, [False, True], [False, False, True]])
def test_flags_of_an_episode_in_lists(tmp_path, flags):
    cut = [False] * len(flags) if isinstance(flags, list) else False
    records = [{"obs": [1, 2, 1], "actions": [0, 1], "terminated": flag} for flag in (flags, cut)]
    (tmp_path / "log.json").write_text(json.dumps(records))
    log = bf.read_episodes(tmp_path / "log.json")
    assert (paths(log), log.terminated.tolist()) == ([[1, 2, 1]] * 2, [True, False])
