"""Wide tables of sequences, and labelled matrices."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

import bmdp_fast as bf
from bmdp_fast.io.writers import write_table


def paths(episodes):
    return ["".join(map(str, episode.context_ids[episode.contexts])) for episode in episodes]


WIDE = {
    "numbered": "id,y1,y2,y3\n7,a,a,b\n9,b,a,\n",
    "short rows": "id,y1,y2,y3\n7,a,a,b\n9,b,a\n",
    "years and a late start": "ID,1995,1996,1997\n7,a,a,b\n9,,b,a\n",
    "R": '"","id","male","gcse5eq","Jul.93","Aug.93","Sep.93"\n'
    '"1",7,"no",1,"a","a","b"\n"2",9,"no",0,"b","a",NA\n',
    "sorted as text": "case,t1,t10,t2\n7,a,b,a\n9,b,,a\n",
}


@pytest.mark.parametrize("text", WIDE.values(), ids=WIDE)
def test_a_row_per_sequence(file, tmp_path, text):
    frame = pd.read_csv(io.StringIO(text))
    frame.to_parquet(tmp_path / "wide.parquet")
    for source in (file(text), frame, tmp_path / "wide.parquet"):
        log = bf.read_episodes(source)
        assert (paths(log), log.episode_ids.tolist()) == (["aab", "ba"], [7, 9])
        assert bf.read_counts(source) == bf.TransitionCounts.from_episodes(log)


def test_a_hole_in_a_sequence_is_a_gap(file):
    path = file("y1,y2,y3,y4\na,NA,b,a\n")
    with pytest.raises(ValueError, match="line 2: the context is missing"):
        bf.read_episodes(path)
    assert paths(bf.read_episodes(path, gaps="split")) == ["a", "ba"]


@pytest.mark.parametrize("text", ["id,first,then\n1,5,6\n2,6,6\n", ",0,1\n0,5,6\n1,6,6\n"])
def test_following_the_advice_reads_a_doubtful_wide_table(file, text):
    with pytest.raises(ValueError, match='"wide"'):
        bf.read_episodes(file(text))
    assert paths(bf.read_episodes(file(text), layout="wide")) == ["56", "66"]


def test_two_series_need_a_choice(file):
    path = file("id,job1,job2,home1,home2\n1,a,b,c,d\n")
    with pytest.raises(ValueError, match="no one series"):
        bf.read_episodes(path, layout="wide")
    assert paths(bf.read_episodes(path, layout="wide", columns={"context": "home1"})) == ["cd"]


def test_a_header_read_as_an_episode_gets_a_warning(file):
    with pytest.warns(UserWarning, match='line 1 looks like a header.*layout="wide"'):
        bf.read_episodes(file(WIDE["numbered"]), layout="lines")


@pytest.mark.parametrize(
    "ids", [np.array(["a", "b", "c"]), np.array([0, 1, 2]), np.array([5, 30, 7])]
)
def test_a_labelled_matrix_is_aligned_by_its_labels(file, ids):
    sources, targets = ids[[0, 0, 1, 1, 1]], ids[[1, 2, 0, 0, 1]]
    expected = bf.TransitionCounts.from_transitions(sources, None, targets)
    table = pd.crosstab(sources, targets, rownames=["state"]).iloc[::-1, [2, 0, 1]]
    path = file(table.replace(0, np.nan).to_csv())
    for source in (table, path, pd.read_csv(path), pd.read_csv(path, index_col=0)):
        assert bf.read_counts(source) == expected
    assert bf.TransitionCounts.from_matrices(table) == expected
    with pytest.raises(ValueError, match="Read it with read_counts"):
        bf.read_episodes(path)
    totalled = pd.crosstab(sources, targets, margins=True)
    with pytest.warns(UserWarning, match="totals, 'All', are left out"):
        assert bf.read_counts(file(totalled.to_csv())) == expected


def test_a_matrix_that_pandas_numbered_needs_its_layout(file):
    frame = pd.DataFrame([[0, 3], [1, 1]])
    for source in (frame, file(frame.to_csv())):
        counts = bf.read_counts(source, layout="matrix")
        assert counts.matrices[0].toarray().tolist() == [[0, 3], [1, 1]]


def test_labelled_probabilities_make_a_model_and_no_counts():
    stay = pl.DataFrame({"from": ["b", "a"], "a": [0.25, 1.0], "b": [0.75, 0.0]})
    swap = pd.DataFrame({"b": {"a": 1.0}, "a": {"b": 1.0}})
    model = bf.TabularMDP({"swap": swap, "stay": stay})
    assert (model.context_ids.tolist(), model.action_ids.tolist()) == (["a", "b"], ["stay", "swap"])
    assert [part.toarray().tolist() for part in model.transitions] == [
        [[1, 0], [0.25, 0.75]],
        [[0, 1], [1, 0]],
    ]
    with pytest.raises(ValueError, match="holds probabilities"):
        bf.read_counts(stay)


@pytest.mark.parametrize("text", ["s1 s2 s3 s4\ns5 s6 s7\n", "the 1 2 3\na cat\n"])
def test_an_episode_of_numbered_ids_is_no_header(tmp_path, text):
    (tmp_path / "log.txt").write_text(text)
    assert paths(bf.read_episodes(tmp_path / "log.txt")) == text.replace(" ", "").split()


def test_a_matrix_from_r(file):
    counts = bf.read_counts(file('"a" "b"\n"a" 0 3\n"b" 1 0\n'))
    assert counts.matrices[0].toarray().tolist() == [[0, 3], [1, 0]]
    with pytest.raises(ValueError, match="contexts in its header and its first column"):
        bf.read_counts(file("a,b\n0,3\n1,0\n"), layout="matrix")


def test_weights_of_transitions_are_not_ignored_in_silence(file):
    path = file("from,to,weight\na,b,5\na,a,7\n")
    with pytest.raises(ValueError, match="has the column 'weight'"):
        bf.read_counts(path)
    assert bf.read_counts(path, columns={"count": "weight"}).n_transitions == 12
    assert bf.read_counts(path, columns={"count": None}).n_transitions == 2


PATHS = ["Paid Search > Email > Direct", "Direct", "Email>Direct -> Email"]
STEPS = [["Paid Search", "Email", "Direct"], ["Direct"], ["Email", "Direct", "Email"]]


def ids(episodes):
    return [episode.context_ids[episode.contexts].tolist() for episode in episodes]


@pytest.mark.parametrize("name", ["paths.txt", "paths.csv"])
@pytest.mark.parametrize("top", [[], ["Path"], ["# exported"]])
def test_a_path_a_line(tmp_path, name, top):
    (tmp_path / name).write_text("\n".join([*top, *PATHS]))
    assert ids(bf.read_episodes(tmp_path / name)) == STEPS


def test_a_column_of_paths(tmp_path):
    frame = pd.DataFrame({"user": [7, 8, 9], "journey": PATHS, "date": "2024-03-01"})
    for name in ("a.csv", "a.tsv", "a.jsonl", "a.parquet"):
        write_table(frame, tmp_path / name)
        assert ids(bf.read_episodes(tmp_path / name)) == STEPS
    for source in (frame, pl.from_pandas(frame), frame.to_dict("list")):
        assert ids(bf.Episodes.from_frame(source)) == STEPS


def test_a_trail_to_a_page_is_one_id(file):
    log = bf.read_episodes(file("session,page\n1,Home > TV\n1,Home > TV > Sony\n"))
    assert ids(log) == [["Home > TV", "Home > TV > Sony"]]


@pytest.mark.parametrize(
    "text", ["path,total_conversions\na > b,2\nb > a > a,1\n", "t1,t2,t3,weight\na,b,,2\nb,a,a,1\n"]
)
def test_a_count_repeats_its_episode(file, text):
    name = text.split()[0].split(",")[-1]
    with pytest.raises(ValueError, match=f"has the column '{name}'"):
        bf.read_counts(file(text))
    log = bf.read_episodes(file(text), columns={"count": name})
    assert paths(log) == ["ab", "ab", "baa"]
    counts = bf.read_counts(file(text), columns={"count": name})
    assert counts == bf.TransitionCounts.from_episodes(log)
    with pytest.raises(ValueError, match="at most 50,000,000"):
        bf.read_episodes(file(text.replace(",2\n", ",9000000000\n")), columns={"count": name})


def test_any_column_beside_bare_edges_may_be_their_weight(file):
    with pytest.raises(ValueError, match="has the column 'passengers'"):
        bf.read_counts(file("source,target,passengers\na,b,5\n"))
    with pytest.raises(ValueError, match="has the column 'passengers'"):
        bf.read_counts(file("state,action,next_state,passengers\na,bus,b,5\n"))
    with pytest.raises(ValueError, match="has the column 'n_paths'"):
        bf.read_counts(file("path,n_paths\na > b,5\n"))


PARTS = "subject,block,trial,x,side\n1,1,0,3.0,l\n1,1,1,4,far r\n2,1,0,3,l\n2,1,1,3,l\n"


def test_ids_of_several_columns_are_those_of_tuples(file):
    columns = {"episode": ["subject", "block"], "step": "trial", "context": ["x", "side"]}
    expected = bf.Episodes.from_arrays([[(3, "l"), (4, "far r")], [(3, "l"), (3, "l")]])
    for source in (file(PARTS), pd.read_csv(file(PARTS))):
        log = bf.read_episodes(source, columns=columns)
        assert (ids(log), log.episode_ids.tolist()) == (ids(expected), ["1 1", "2 1"])
        assert bf.read_counts(source, columns=columns) == bf.TransitionCounts.from_episodes(log)
    assert len(bf.read_trajectories(file(PARTS), columns=columns)) == 2
    with pytest.raises(ValueError, match=r"has 3\.5, which is no id.*read_trajectories"):
        bf.read_episodes(file(PARTS.replace("3.0", "3.5")), columns=columns)


def test_each_part_of_a_context_has_its_next(file):
    path = file("episode,x,y,next_y,next_x\n0,1,2,4,3\n")
    assert ids(bf.read_episodes(path, columns={"context": ["x", "y"]})) == [["1 2", "3 4"]]


@pytest.mark.parametrize(
    "text", ["from,to,sessions\na,b,5\nb,a,5\n", "path,sessions\na>b,5\nb>a,5\n"]
)
def test_a_number_of_sessions_is_no_session(file, text):
    with pytest.raises(ValueError, match="has the column 'sessions'"):
        bf.read_counts(file(text))
    assert bf.read_counts(file(text), columns={"count": "sessions"}).n_transitions == 10


@pytest.mark.parametrize("first", ["a > b > c,12", "b,12"])
def test_a_first_path_is_no_header(file, first):
    with pytest.raises(ValueError, match="--names"):
        bf.read_episodes(file(f"{first}\nb > c,3\nc > a,1\n"))
