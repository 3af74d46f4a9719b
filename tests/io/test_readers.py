"""Tables of rewards and features, and the readers under damaged input."""

import warnings

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.io.readers import read_feature_table, read_reward_table
from bmdp_fast.io.writers import write_table


def test_reward_table(file):
    path = file("Ratings\nUser;Item;Rating;Propensity\n007;1;4,5;0,25\nNA;2;;0,5\n")
    expected = {"context": ["007", "NA"], "action": [1, 2], "reward": [4.5, np.nan]}
    expected = pd.DataFrame(expected | {"propensity": [0.25, 0.5]})
    pd.testing.assert_frame_equal(read_reward_table(path), expected)


@pytest.mark.parametrize(
    "header", ["userId,movieId,rating,timestamp", "customer,product_id,click,x"]
)
def test_usual_names_of_ratings(file, header):
    table = read_reward_table(file(f"{header}\n1,31,1,964982703\n"))
    assert table.to_dict("list") == {"context": [1], "action": [31], "reward": [1]}


def test_ratings_without_a_header(file):
    path = file("1::31::5::978300760\n2::31::3::978300761\n")
    with pytest.raises(ValueError, match="--names"):
        read_reward_table(path)
    table = read_reward_table(path, names=["user", "item", "rating", "time"])
    assert table.to_dict("list") == {"context": [1, 2], "action": [31, 31], "reward": [5, 3]}


def test_a_log_is_a_reward_table_without_its_last_rows(file):
    table = read_reward_table(
        file("episode,context,action,pay\n0,5,1,2\n0,6,,\n"), columns={"reward": "pay"}
    )
    assert table.to_dict("list") == {"context": [5], "action": [1], "reward": [2]}
    with pytest.raises(ValueError, match="line 3: the action is missing"):
        read_reward_table(file("context,action,reward\n5,1,2\n6,,1\n"))
    with pytest.raises(ValueError, match="no reward column"):
        read_reward_table(file("context,action\n5,1\n"))


@pytest.mark.parametrize(
    "text",
    [
        "name,age,size\n007,1,0.5\nNA,2,1.5\n",
        "Features\n\nname;age;size\n007;1;0,5\nNA;2;1,5\n",
        "Features,,\n,age,size\n007,1,0.5\nNA,2,1.5\n",
        ",user_id,age,size\n0,007,1,0.5\n1,NA,2,1.5\n",
    ],
)
def test_feature_table(file, text):
    table = read_feature_table(file(text))
    assert table.to_dict("index") == {"007": {"age": 1, "size": 0.5}, "NA": {"age": 2, "size": 1.5}}


def test_feature_table_with_text(file, caplog):
    caplog.set_level("INFO")
    table = read_feature_table(
        file('id,title,year\n1,"Up, Up",2009\n2,,1995\n3,300,2006\n4,NA,1\n')
    )
    assert table["title"].fillna("").tolist() == ["Up, Up", "", "300", ""]
    assert table["year"].tolist() == [2009, 1995, 2006, 1]
    assert "The feature title is read as text." in caplog.messages


def test_a_feature_may_be_missing(file):
    assert read_feature_table(file("id,x,y\n1,,2\n2,3,4\n"))["x"].isna().tolist() == [True, False]


def test_feature_table_in_parquet_with_its_ids_in_the_index(tmp_path):
    frame = pd.DataFrame({"age": [30.0, 40.0]}, index=pd.Index([7, 5], name="user"))
    frame.to_parquet(tmp_path / "features.parquet")
    assert read_feature_table(tmp_path / "features.parquet")["age"].to_dict() == {7: 30, 5: 40}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,x\n1,2\n1,3\n", "line 3: the id 1 has a row already"),
        ("id,x\n1,red\n2,5\n3,6.5\n", "line 2: the feature x 'red' is not a number"),
        ("1,2\n3,4\n", "no header"),
        ("id\n1\n", "ids and then features"),
    ],
)
def test_bad_feature_table(file, text, message):
    with pytest.raises(ValueError, match=message):
        read_feature_table(file(text))


def test_a_grid_of_ratings(file):
    path = file(",Ada,Ben,Cleo\nHarbour,5,,2\nOrchard,0,3,1\n")
    with pytest.raises(ValueError, match='layout="matrix"'):
        read_reward_table(path)
    table = read_reward_table(path, layout="matrix", missing={"reward": [0]}).dropna()
    assert table.to_numpy().tolist() == [
        ["Harbour", "Ada", 5],
        ["Harbour", "Cleo", 2],
        ["Orchard", "Ben", 3],
        ["Orchard", "Cleo", 1],
    ]
    with pytest.raises(ValueError, match="'Average' at the edge of the grid"):
        read_reward_table(file(",a,b,Average\nx,1,2,1.5\n"), layout="matrix")


def test_counts_and_markers_among_rewards(file):
    path = file("user,item,rating,count\n1,a,5,2\n2,a,-999,1\n2,b,3,1\n")
    with pytest.raises(ValueError, match="has the column 'count'"):
        read_reward_table(path)
    with pytest.raises(ValueError, match="-999 as its only negative value"):
        read_reward_table(path, columns={"count": "count"})
    table = read_reward_table(path, columns={"count": "count"}, missing={"reward": [-999]})
    np.testing.assert_array_equal(table["reward"], [5, 5, np.nan, 3])


def test_an_empty_column_of_users(file):
    with pytest.raises(ValueError, match="line 2: the context is missing"):
        read_reward_table(file("user,item,rating\n,tea,4.5\n,coffee,3\n"))


PIECES = [
    *(bytes([byte]) for byte in b",;\t\n\r\"#.-0 '\xe9\x00[]{}"),
    b"NA",
    b"1e9",
    b"9" * 20,
    b"",
]


def damage(data, rng):
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(len(data) + 1)
        piece = PIECES[rng.integers(len(PIECES))] if rng.random() < 0.8 else rng.bytes(2)
        data = data[:at] + piece + data[at + rng.integers(3) :]
    return data


def outcome(call):
    """Return the result or None for a refusal. Any other exception fails the test."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            return call()
        except (ValueError, TypeError) as error:
            assert type(error) in (ValueError, TypeError), error  # noqa: PT017
            return None


def fuzz(folder, suffix, rng, rounds):
    log = bf.Episodes.from_arrays([[1, 20, 3], [3, 1]], [["a", "b"], ["a"]], [[0.5, 1], [-2]])
    path = folder / f"log{suffix}"
    if suffix == ".txt":
        path.write_text("# ids\n1\n20\n3\n1\n" if rng.random() < 0.5 else "a b c\nb a\n")
    elif suffix == ".npy":
        np.save(path, [[1, 20, 3], [3, 1, 1]])
    elif suffix == ".npz":
        np.savez(path, observations=[1, 2, 3], actions=[0, 1, 0], terminals=[0, 1, 0])
    else:
        write_table(log.to_frame(), path)
    clean, n_read = path.read_bytes(), 0
    for _ in range(rounds):
        path.write_bytes(damage(clean, rng))
        options = {"gaps": str(rng.choice(["error", "split"]))}
        episodes = outcome(lambda o=options: bf.read_episodes(path, **o))
        counts = outcome(lambda o=options: bf.read_counts(path, chunk_size=2, **o))
        if episodes is not None:
            n_read += 1
            assert counts == bf.TransitionCounts.from_episodes(episodes), path.read_bytes()
    return n_read


@pytest.mark.parametrize("suffix", [".csv", ".txt", ".jsonl", ".parquet", ".npy", ".npz"])
def test_damaged_files_are_refused_or_read_alike_by_every_reader(tmp_path, suffix):
    assert fuzz(tmp_path, suffix, np.random.default_rng(0), 80) < 80
