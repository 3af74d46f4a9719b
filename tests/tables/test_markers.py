"""Markers of missing values are left out or refused, and never become contexts."""

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.io.readers import read_reward_table


def paths(episodes):
    return [episode.context_ids[episode.contexts].tolist() for episode in episodes]


@pytest.mark.parametrize("marker", ["NA", ".", "?", "#DIV/0!", -1, -999])
def test_a_declared_marker_cuts_its_episode(file, marker):
    path = file(f"episode,context,action\n1,0,a\n1,2,b\n1,{marker},a\n1,3,b\n1,0,\n")
    frame = pd.read_csv(path, keep_default_na=False)
    for source in (path, frame):
        for reader in (bf.read_episodes, bf.read_counts):
            with pytest.raises(ValueError, match=r"pass missing=\[.*\(--missing "):
                reader(source)
    log = bf.read_episodes(path, missing=[marker])
    assert (paths(log), log.action_ids[log.actions].tolist()) == ([[0, 2], [3, 0]], ["a", "b"])
    assert bf.read_counts(path, missing=[str(marker)]) == bf.TransitionCounts.from_episodes(log)
    assert bf.read_counts(frame, missing=[marker]).n_transitions == 2


def test_the_markers_of_contexts_spare_actions_and_rewards(file):
    path = file("episode,context,action,reward\n1,2,-1,-1\n1,3,2,0\n1,-1,0,0\n1,2,,\n")
    log = bf.read_episodes(path, missing=[-1])
    assert (log.action_ids.tolist(), log.rewards.tolist()) == ([-1], [-1])


def test_rows_of_no_episode_are_not_an_episode(file):
    path = file("session,page\n1,a\n1,b\nNA,c\nNA,d\n2,a\n")
    for reader in (bf.read_episodes, bf.read_counts):
        with pytest.raises(ValueError, match="--missing episode=NA"):
            reader(path)
        assert reader(path, missing={"episode": ["NA"]}).n_transitions == 1


def test_markers_in_arrays():
    contexts = np.array([[0, 2, -1, 3, 0], [2, 3, -1, -1, -1]])
    actions, rewards = np.array([[5, 6, 7, 8], [9, -1, -1, -1]]), np.arange(8).reshape(2, 4)
    with pytest.warns(UserWarning, match=r"contexts \[-1\] .* are left out"):
        assert paths(bf.Episodes.from_arrays(contexts)) == [[0, 2], [3, 0], [2, 3]]
    assert paths(bf.Episodes.from_arrays(contexts, missing=[])) == contexts.tolist()
    log = bf.Episodes.from_arrays(contexts, actions, rewards, terminated=True, missing=[-1])
    assert (paths(log), log.terminated.tolist()) == ([[0, 2], [3, 0], [2, 3]], [False, True, True])
    assert (log.action_ids.tolist(), log.rewards.tolist()) == ([5, 8, 9], [0, 3, 4])
    columns = [0, -1, 2], None, [2, 2, -1]
    with pytest.warns(UserWarning, match="left out"):
        assert bf.TransitionCounts.from_transitions(*columns).n_transitions == 1
    counts = bf.TransitionCounts.from_transitions(*columns, [4, 5, 6], [0, 1, 1], missing=[-1])
    assert counts.to_frame().to_numpy().tolist() == [[0, 0, 2, 4]]


def test_a_terminal_context_may_be_minus_one():
    assert bf.Episodes.from_arrays([[2, 3, -1]], terminated=True).terminal_contexts == [-1]


def test_a_marker_among_features_is_missing_in_later_rows_too():
    frame = pd.DataFrame({"episode": 0, "heat": [-4.5, -999, 20], "age": [30, 99, 40]})
    log = bf.Trajectories.from_frame(frame, missing=[99])
    np.testing.assert_array_equal(log.observations, [[-4.5, 30], [np.nan, np.nan], [20, 40]])
    np.testing.assert_array_equal(log.schema.encode(frame), log.observations)
    assert bf.Trajectories.from_frame(frame, missing=[]).observations[1, 0] == -999


def test_totals_under_a_label_that_is_not_read(file):
    frame = pd.DataFrame({"context": [1, 2], "action": [3, 4], "reward": [1, 1]})
    frame.loc["Total"] = frame.sum()
    for source in (frame, file(frame.to_csv())):
        with pytest.raises(ValueError, match=r"row of totals.*missing=\['Total'\]"):
            bf.read_episodes(source, layout="bandit")
        log = bf.read_episodes(source, layout="bandit", missing=["Total"])
        assert log.rewards.tolist() == [1, 1]


def test_a_marker_in_one_part_of_a_context(file):
    path, columns = file("episode,x,y\n1,1,2\n1,-999,3\n1,2,2\n1,1,2\n"), {"context": ["x", "y"]}
    with pytest.raises(ValueError, match="has -999"):
        bf.read_episodes(path, columns=columns)
    assert paths(bf.read_episodes(path, columns=columns, missing=[-999]))[1] == ["2 2", "1 2"]


def test_a_total_above_an_average(file):
    path = file("context,action,reward\na,x,1\nb,y,3\nTotal,,4\nAverage,,2\n")
    with pytest.warns(UserWarning, match="row of totals"):
        assert bf.read_episodes(path, layout="bandit").rewards.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("text", "layout"),
    [("user,item,rating\nu,a,8\nu,b,-1\nu,c,3\n", "auto"), (",a,b,c\nu,8,-1,3\n", "matrix")],
)
def test_minus_one_among_ratings(file, text, layout):
    with pytest.raises(ValueError, match="--missing reward=-1"):
        read_reward_table(file(text), layout=layout)
    table = read_reward_table(file(text), layout=layout, missing={"reward": [-1]})
    np.testing.assert_array_equal(table.reward, [8, np.nan, 3])


def test_totals_in_any_row_of_a_table_without_steps(file):
    path = file("from,to,count\nTotal,Total,10\na,b,8\na,Total,8\nb,a,2\n")
    with pytest.raises(ValueError, match=r"'Total' in .*line 2.*--missing Total"):
        bf.read_counts(path)
    assert bf.read_counts(path, missing=["Total"]).n_transitions == 10
    path = file("context,action,reward\nTotal,2,10\nu,a,8\nu,b,2\n")
    with pytest.raises(ValueError, match="--missing Total"):
        read_reward_table(path)
    assert read_reward_table(path, missing=["Total"]).reward.tolist() == [8, 2]
    assert bf.read_episodes(path, layout="bandit", missing=["Total"]).rewards.tolist() == [8, 2]
