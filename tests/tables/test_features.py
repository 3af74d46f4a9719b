"""Logs whose observations are the columns of a table, of every kind."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import bmdp_fast as bf
from bmdp_fast.data.trajectories import as_given

NAN = np.nan
FEATURES = pd.DataFrame(
    {
        "pulse": [61.5, NAN, 80, 72, 90, NAN],
        "age": [40, 40, 40, 7, 7, 7],
        "sex": ["F", "F", "F", "F", NAN, "F"],
        "state": ["TX", "TX", "OH", "OH", "NY", "NY"],
        "stage": ["1", "2", "3+", "1", "1", "2"],
        "diabetic": ["no", "no", "no", "yes", "yes", "yes"],
        "fasting": [True, False, True, True, False, False],
        "admitted": pd.to_datetime(["1970-01-02"] * 3 + [None] * 3).as_unit("us"),
    }
)
ENCODED = [
    [61.5, 40, 0, 2, 0, 0, 1, 86400],
    [NAN, 40, 0, 2, 1, 0, 0, 86400],
    [80, 40, 0, 1, 2, 0, 1, 86400],
    [72, 7, 0, 1, 0, 1, 1, NAN],
    [90, 7, NAN, 0, 0, 1, 0, NAN],
    [NAN, 7, 0, 0, 1, 1, 0, NAN],
]
ROLES = {
    "episode": [0, 0, 0, 1, 1, 1],
    "step": [0, 1, 2] * 2,
    "action": ["wait", "treat", None] * 2,
    "reward": [0, 1, None] * 2,
}
STEPS = FEATURES.assign(**ROLES)
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, na_rep="NA"),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
}


def assert_is_the_log(log, features=FEATURES):
    assert_array_equal(log.observations, ENCODED)
    assert log.rewards.tolist() == [0, 1, 0, 1]
    pd.testing.assert_frame_equal(as_given(log, log.observations), features)
    assert_array_equal(log.schema.encode(STEPS), ENCODED)


@pytest.mark.parametrize("kind", WRITERS)
def test_files(tmp_path, kind):
    WRITERS[kind](STEPS[::-1], tmp_path / f"log.{kind}")
    assert_is_the_log(bf.read_trajectories(tmp_path / f"log.{kind}"))


def test_frames_and_lists_of_frames():
    assert_is_the_log(bf.Trajectories.from_frame(STEPS.sample(frac=1, random_state=0)))
    inferred = FEATURES.assign(admitted=FEATURES.admitted.tolist())  # Its unit is pandas's choice.
    assert_is_the_log(bf.Trajectories.from_frame(STEPS.to_dict("list")), inferred)
    frames = [FEATURES[:3], FEATURES.iloc[3:, ::-1]]
    assert_is_the_log(bf.Trajectories(frames, [["wait", "treat"]] * 2, [[0, 1]] * 2))
    with pytest.raises(ValueError, match="episodes 0 and 1 has the column 'age'"):
        bf.Trajectories([FEATURES, FEATURES.drop(columns="age")])
    with pytest.raises(TypeError, match="from_frame"):
        bf.Trajectories(FEATURES)


def test_a_frame_keeps_its_own_types():
    own = pd.DataFrame(
        {
            "floor": pd.Categorical([30, 10, 30], [30, 10, 20], ordered=True),
            "visits": pd.array([1, None, 2], "Int64"),
            "seen": pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"),
        }
    )
    log = bf.Trajectories.from_frame(own.assign(episode=0))
    pd.testing.assert_frame_equal(as_given(log, log.observations), own)


def test_a_polars_log_is_given_back_as_polars():
    steps = pl.from_pandas(STEPS).cast({"state": pl.Categorical})
    own = steps.drop(list(ROLES))
    for log in bf.Trajectories.from_frame(steps), bf.Trajectories([own[:3], own[3:]]):
        assert_array_equal(log.observations, ENCODED)
        assert as_given(log, log.observations).rows() == own.rows()


def test_arrays_have_no_schema():
    log = bf.Trajectories(np.ones((2, 3, 4)))
    assert log.schema is None
    assert as_given(log, log.observations) is log.observations


def test_indexing_and_storing_keep_the_schema(tmp_path):
    log = bf.Trajectories.from_frame(STEPS)
    assert log[1].schema == log.schema
    assert_array_equal(log[1].observations, ENCODED[3:])
    bf.save(log, tmp_path / "log.bmdp")
    assert_is_the_log(bf.load(tmp_path / "log.bmdp"))


def test_a_transition_per_row(tmp_path):
    later = FEATURES.shift(-1).add_prefix("next_")
    rows = STEPS.join(later).dropna(subset="action").astype({"next_age": int, "next_fasting": bool})
    rows.to_csv(tmp_path / "log.csv")
    assert_is_the_log(bf.Trajectories.from_frame(rows))
    assert_is_the_log(bf.read_trajectories(tmp_path / "log.csv"))
    with pytest.raises(ValueError, match=r"have the columns.*'sex'.*but the next ones"):
        bf.Trajectories.from_frame(rows.drop(columns="next_sex"))


def test_a_row_with_no_values_is_an_observation_unless_gaps_split():
    rows = pd.DataFrame({"episode": 0, "x": [1, 2, NAN, 4, 5]})
    assert bf.Trajectories.from_frame(rows).lengths.tolist() == [5]
    assert bf.Trajectories.from_frame(rows, gaps="split").lengths.tolist() == [2, 2]
    assert bf.Trajectories.from_frame(rows.assign(next_x=rows.x.shift(-1))).lengths.tolist() == [5]


def test_an_empty_column_is_named_and_left_out(tmp_path):
    STEPS.assign(dampness=None).to_csv(tmp_path / "log.csv")
    with pytest.warns(UserWarning, match="'dampness' is empty"):
        assert_is_the_log(bf.read_trajectories(tmp_path / "log.csv"))


def test_a_slip_among_numbers_is_refused_by_its_line(tmp_path):
    pd.DataFrame({"episode": 0, "pulse": [*range(50), "6O"]}).to_csv(tmp_path / "log.csv")
    with pytest.raises(ValueError, match=r"line 52.*'6O' is no number.*column 'pulse'"):
        bf.read_trajectories(tmp_path / "log.csv")


@pytest.mark.parametrize(
    "text", ["grade,size\nA,1.5\nB,2\nB,3\n", "grade,size\nrun,big\nwalk,big\nrun,small\n"]
)
def test_a_row_with_the_name_of_a_role_is_no_header(file, text):
    log = bf.read_trajectories(file(text))
    assert (log.schema.names, log.n_transitions) == (("grade", "size"), 2)


def test_sensors_named_s1_and_s2_do_not_hide_the_other_features(file):
    log = bf.read_trajectories(file("episode,setting,s1,s2\n1,2,3,4\n1,5,6,7\n"))
    assert log.observations.tolist() == [[2, 3, 4], [5, 6, 7]]


@pytest.mark.parametrize(
    ("header", "role"), [("a,b,c", "action"), ("r,g,b", "reward"), ("cases,u,v", "episode")]
)
def test_a_feature_is_not_given_a_role_on_a_weak_name(file, header, role):
    path = file(f"{header}\n1,2,3\n1,5,6\n")
    with pytest.raises(ValueError, match=f"If it holds the {role}"):
        bf.read_trajectories(path)
    log = bf.read_trajectories(path, columns={role: None})
    assert log.observations.tolist() == [[1, 2, 3], [1, 5, 6]]
