"""Frames and dicts of arrays: no transition is made up, and no reward vanishes unseen."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bmdp_fast as bf
from bmdp_fast.io.readers import as_counts


def paths(episodes):
    return [episode.context_ids[episode.contexts].tolist() for episode in episodes]


def build(options=None, **columns):
    return bf.Episodes.from_frame(pd.DataFrame(columns), **(options or {}))


def test_text_ids_stay_text_and_the_frame_is_untouched():
    frame = pd.DataFrame(
        {
            "episode": ["0"] * 11,
            "step": [str(step) for step in range(10, -1, -1)],
            "context": [str(step) for step in range(10, -1, -1)],
            "action": [np.nan] + ["1"] * 10,
            "reward": [""] + ["0.5"] * 10,
        }
    )
    before = frame.copy()
    episodes = bf.Episodes.from_frame(frame, terminal_contexts=[10])
    assert paths(episodes) == [[str(step) for step in range(11)]]
    assert episodes.action_ids.tolist() == ["1"]
    assert episodes.rewards.tolist() == [0.5] * 10
    assert episodes.terminal_contexts.tolist() == ["10"]
    pd.testing.assert_frame_equal(frame, before)


def test_episodes_do_not_share_memory_with_the_source():
    source = {"obs": np.array([0, 1], np.int32), "next_obs": np.array([1, 0]), "r": np.ones(2)}
    episodes = bf.Episodes.from_frame(source)
    source["obs"][:], source["r"][:] = 1, 7
    assert paths(episodes) == [[0, 1, 0]]
    assert episodes.rewards.tolist() == [1, 1]


@pytest.mark.parametrize(
    "dtype", ["category", "Int64", "float64", "uint8", object, "int64[pyarrow]"]
)
def test_any_type_of_column(dtype):
    frame = pd.DataFrame({"episode": [1, 1, 0], "step": [1, 0, 0], "context": [5, 7, 9]})
    assert paths(bf.Episodes.from_frame(frame.astype(dtype))) == [[9], [7, 5]]


def test_named_index_levels_are_columns():
    frame = pd.DataFrame({"episode": [0, 1, 0], "t": [1, 0, 0], "obs": [5, 7, 9]})
    assert paths(bf.Episodes.from_frame(frame.set_index(["episode", "t"]))) == [[9, 5], [7]]


def test_observation_wins_over_state():
    columns = {"episode": 0, "state": [0, 0], "obs": [5, 6], "next_state": [0, 0]}
    assert paths(build(**columns)) == [[5, 6]]
    assert paths(build(obs=[5, 6], next_state=[6, 7])) == [[5, 6, 7]]


def test_gaps():
    columns = {"episode": 7, "step": [0, 1, 3, 4], "context": list("abcd")}
    with pytest.raises(ValueError, match="row 2: episode 7 jumps from step 1 to 3"):
        build(**columns)
    cut = build({"gaps": "split"}, **columns)
    assert paths(cut) == paths(bf.Episodes.from_frame(cut.to_frame())) == [["a", "b"], ["c", "d"]]
    assert paths(build({"gaps": "join"}, **columns)) == [list("abcd")]


@pytest.mark.parametrize("gaps", ["error", "join"])
def test_an_empty_cell_is_never_bridged(gaps):
    holed = {"episode": 0, "context": [1, 2, None, 4, 5], "action": [0, 1, 0, 1, None]}
    with pytest.raises(ValueError, match="row 2: the context is missing"):
        build({"gaps": gaps}, **holed)
    assert paths(build({"gaps": "split"}, **holed)) == [[1, 2], [4, 5]]
    holed |= {"context": [1, 2, 3, 4, 5], "action": [0, None, 0, 1, None]}
    with pytest.raises(ValueError, match="row 1: the action is missing"):
        build({"gaps": gaps}, **holed)
    assert paths(build({"gaps": "split"}, **holed)) == [[1, 2], [3, 4, 5]]


def test_an_episode_that_comes_back_without_steps_is_a_gap():
    columns = {"session": [0, 0, 1, 0], "context": [1, 2, 3, 4]}
    with pytest.raises(ValueError, match="row 3: episode 0 comes back after frame, row 1"):
        build(**columns)
    assert paths(build({"gaps": "join"}, **columns)) == [[1, 2, 4], [3]]


@pytest.mark.parametrize("convert", [list, pd.to_datetime, lambda t: pd.to_datetime(t, utc=True)])
def test_dates_give_the_order(convert):
    times = convert(["2024-03-01 10:00", "2024-01-01 09:30", "2024-02-11 00:00"])
    assert paths(build(episode=0, timestamp=times, context=[3, 1, 2])) == [[1, 2, 3]]


def test_a_date_that_could_be_read_two_ways_is_refused():
    with pytest.raises(ValueError, match="row 0: the step '01/02/2024'"):
        build(episode=0, date=["01/02/2024", "02/01/2024"], context=[1, 2])


def test_an_unknown_column_might_be_the_episode():
    columns = {"patient": [1, 1, 2], "context": [1, 2, 3]}
    with pytest.raises(ValueError, match=r"no episode column.*'patient'"):
        build(**columns)
    assert paths(build({"columns": {"episode": "patient"}}, **columns)) == [[1, 2], [3]]
    assert paths(build({"columns": {"episode": None}}, **columns)) == [[1, 2, 3]]
    for frame in (pd.DataFrame(columns).set_index("patient"), columns | {"step": [0, 1, 2]}):
        with pytest.raises(ValueError, match=r"no episode column.*'patient'"):
            bf.Episodes.from_frame(frame)
    with pytest.raises(ValueError, match=r"step 0 twice.*several episodes"):
        build(step=[0, 1, 0], context=[1, 2, 3])


def test_a_reward_on_a_last_row_does_not_vanish_silently():
    columns = {"episode": [0, 0, 1, 1], "context": [1, 2, 1, 3], "reward": [0, 0, 0, 5]}
    with pytest.raises(ValueError, match=r"row 3: 1 non-zero reward.*arrival_reward"):
        build(**columns)
    with pytest.warns(UserWarning, match="1 non-zero reward.* row 3"):
        assert build({"gaps": "split"}, **columns).rewards.tolist() == [0, 0]
    arriving = {"columns": {"arrival_reward": "reward"}}
    assert build(arriving, **columns).rewards.tolist() == [0, 5]
    with pytest.warns(UserWarning, match="row 0: no transition leads"):
        build(arriving, **columns | {"reward": [1, 0, 0, 0]})


def test_lag_needs_a_log_without_actions():
    with pytest.raises(ValueError, match="no one action"):
        build({"lag": 2}, context=[1, 2, 3], action=[0, 0, 0])


@pytest.mark.parametrize(
    ("frame", "error", "message"),
    [
        (pd.DataFrame({"context": [1, 2.5]}), ValueError, "row 1: the context 2.5 is no id"),
        (pd.DataFrame({"context": [1, "a"]}), TypeError, "all integers or all text"),
        ({"obs": np.full((3, 2), 0.5), "actions": np.zeros(3)}, ValueError, "read_trajectories"),
        ({"obs": [1, 2, 3], "actions": [0, 1]}, ValueError, "2 values of 'actions', but 3"),
        ({"obs": [1, 2], "done": [0, 2]}, ValueError, "row 1: the done flag must be"),
        ({"s": [1], "next_s": [2], "count": [3]}, ValueError, "read_counts"),
        ([[1, 2]], TypeError, "from_arrays"),
    ],
)
def test_bad_frames(frame, error, message):
    with pytest.raises(error, match=message):
        bf.Episodes.from_frame(frame)


D4RL = {
    "observations": np.array([0, 1, 0, 1, 2], np.float32)[:, None],
    "actions": np.array([0, 1, 1, 0, 0]),
    "rewards": np.array([0.0, 1, 0, 0, 0]),
    "terminals": np.array([0, 1, 0, 0, 0], bool),
    "timeouts": np.array([0, 0, 0, 1, 0], bool),
    "infos/goal": np.zeros((5, 2)),
}


def test_d4rl_rows_across_a_flag_are_no_transition():
    episodes = bf.Episodes.from_frame(D4RL)
    assert paths(episodes) == [[0, 1, 3], [0, 1], [2]]
    assert episodes.rewards.tolist() == [0, 1, 0]
    assert episodes.terminated.tolist() == [True, False, False]
    assert episodes.terminal_contexts.tolist() == [3]
    untimed = {key: D4RL[key] for key in ("observations", "terminals")}
    assert paths(bf.Episodes.from_frame(untimed)) == [[0, 1], [0, 1, 2]]


def test_d4rl_next_observations_end_episodes_and_only_terminals_are_terminal():
    data = D4RL | {"next_observations": np.array([1, 9, 1, 2, 0])}
    episodes = bf.Episodes.from_frame(data)
    assert paths(episodes) == [[0, 1, 9], [0, 1, 2], [2, 0]]
    assert episodes.rewards.tolist() == [0, 1, 0, 0, 0]
    assert episodes.terminal_contexts.tolist() == [9]
    counts = bf.read_counts(data)
    assert counts.to_frame().equals(bf.TransitionCounts.from_episodes(episodes).to_frame())
    assert counts.terminal_contexts.tolist() == [9]


@pytest.mark.parametrize("reader", [bf.Episodes.from_frame, bf.read_counts])
def test_flags_on_a_context_that_is_also_left(reader):
    data = D4RL | {"next_observations": np.array([1, 2, 1, 2, 0])}
    assert not len(reader(data).terminal_contexts)
    with pytest.raises(ValueError, match="terminal context 2"):
        reader(data, terminal_contexts=[2])
    assert not len(reader(data, terminal_contexts=[]).terminal_contexts)


def test_transitions_chain_into_episodes():
    rows = {"state": [1, 2, 5], "next_state": [2, 3, 1], "reward": [1, 2, 3]}
    assert paths(build(**rows)) == [[1, 2, 3], [5, 1]]
    with pytest.raises(
        ValueError, match="row 2: the context is 5, but the step before it led to 3"
    ):
        build(episode=0, **rows)
    shifted = build(episode=0, state=[1, 2, 3], next_state=[2, 3, None])
    assert paths(shifted) == [[1, 2, 3]]


@pytest.mark.parametrize(
    "names",
    [
        ("context", "next_context", "count"),
        ("from", "to", "n"),
        ("s", "s'", "freq"),
        ("Source", "Target", "Counts"),
    ],
)
def test_the_decoder_takes_a_table_of_counts(names):
    frame = pd.DataFrame([("a", "b", 3), ("b", "a", 0), ("a", "b", 1)], columns=names)
    assert as_counts(frame) == bf.TransitionCounts.from_transitions(["a"], None, ["b"], [4])


@pytest.mark.parametrize("count", [-1, 0.5, None])
def test_bad_count_names_its_row(count):
    with pytest.raises(ValueError, match="row 1: the count"):
        as_counts(pd.DataFrame({"from": [1, 2], "to": [2, 1], "count": [1, count]}))


@pytest.mark.parametrize(
    "kind", [pa.table, pl.DataFrame, lambda d: pa.table(d).to_pandas(types_mapper=pd.ArrowDtype)]
)
def test_polars_and_arrow_tables(kind):
    big = 2**53 + 1
    steps = kind({"action": [big, None], "context": ["a", "b"], "episode": [0, 0]})
    log = bf.Episodes.from_frame(steps)
    assert (paths(log), log.action_ids.tolist()) == ([["a", "b"]], [big])
    assert as_counts(steps) == bf.TransitionCounts.from_episodes(log)
    lists = kind({"context": [[1, 2, 3], [2, 1]], "action": [[0, 1], [1]]})
    assert paths(bf.Episodes.from_frame(lists)) == [[1, 2, 3], [2, 1]]


def test_masked_cells_are_missing():
    data = {"obs": np.ma.masked_equal([1, 2, 9, 3], 9), "r": np.ma.masked_equal([-9, 0, 0, 0], -9)}
    log = bf.Episodes.from_frame(data, gaps="split")
    assert (paths(log), np.isnan(log.rewards).tolist()) == ([[1, 2], [3]], [True])
    padded = {"obs": np.ma.masked_equal([[1, 2, 3], [1, 2, 0]], 0), "actions": np.ones((2, 2), int)}
    assert paths(bf.Episodes.from_frame(padded)) == [[1, 2, 3], [1, 2]]
