"""Tables are safe in a spreadsheet, read back unchanged, and never half replace a file."""

import csv
import errno
import os
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bmdp_fast as bf
from bmdp_fast.io.writers import write_table
from bmdp_fast.tables.spelling import escape, unescape

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
awkward = st.text("ab'\"=+-@#,;\t\n\r é$0", min_size=1, max_size=4)
awkward |= st.sampled_from(["NA", "null", "nan", "007", "context"])
integers = st.integers(-(2**63), 2**63 - 1)


@st.composite
def logs(draw):
    # One id is a word: a text file cannot tell the text "1" from the integer.
    ids = draw(
        st.lists(awkward, max_size=5).map(lambda v: ["word", *v])
        | st.lists(integers, min_size=1, max_size=5)
    )
    lengths = [2, *draw(st.lists(st.integers(1, 4), max_size=3))]

    def rows(values, less):
        return [[draw(values) for _ in range(length - less)] for length in lengths]

    contexts, actions = rows(st.sampled_from(ids), 0), rows(st.sampled_from(ids), 1)
    contexts[0][0] = actions[0][0] = ids[0]
    rewards = rows(st.floats(allow_infinity=False), 1)
    return bf.Episodes.from_arrays(contexts, actions, rewards, missing=[])


@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz", "a.jsonl.xz", "a.json", "a.parquet"])
@seeded
@given(episodes=logs())
def test_episodes_read_back_unchanged(tmp_path_factory, name, episodes):
    path = tmp_path_factory.getbasetemp() / name
    write_table(episodes.to_frame(), path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .* column")
        back = bf.read_episodes(path, missing=[])
    for field in ("context_ids", "contexts", "offsets", "action_ids", "actions", "rewards"):
        np.testing.assert_array_equal(getattr(back, field), getattr(episodes, field), strict=True)


@settings(seeded, max_examples=500)
@given(st.text("a'=- \n", min_size=1, max_size=6))
def test_escaping_is_undone(text):
    assert unescape(escape(text).strip()) == text
    assert escape(text)[0] not in "=- \n"


def test_no_text_cell_starts_a_formula(tmp_path):
    ids = ["=1+1", "+x", "-x", "@x", "\t=x", "a;=b"]
    frame = pd.DataFrame({"=name": ids, "kind": pd.Categorical(ids), "state": -1})
    write_table(frame, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert all(cell[0] not in "=+-@\t" for row in rows for cell in row[:2])
    assert {row[2] for row in rows[1:]} == {"-1"}
    assert '"a;=b"' in (tmp_path / "a.csv").read_text()
    assert frame["=name"].tolist() == ids


def test_only_text_beyond_ascii_gets_a_byte_order_mark(tmp_path):
    for text, start in [("e", b"context"), ("é", b"\xef\xbb\xbfcontext")]:
        write_table(pd.DataFrame({"context": [text]}), tmp_path / "a.csv")
        assert (tmp_path / "a.csv").read_bytes().startswith(start)


@pytest.mark.parametrize("names", ["abcdefgh", "a", "b"])
def test_csv_is_spelled_as_pandas_would(tmp_path, monkeypatch, names):
    monkeypatch.setattr("bmdp_fast.io.writers.ROWS_PER_BLOCK", 2)
    frame = pd.DataFrame(
        {
            "a": ['say "hi"', None, "x,y"],
            "b": [0.1 + 0.2, np.nan, -np.inf],
            "c": [1.0, np.nan, -2.0],
            "d": [True, False, True],
            "e": pd.array([1, None, 2**62], "Int64"),
            "f": pd.to_datetime(["2020-01-01", None, "2021-02-03"]),
            "g": np.float32([0.1, 0.25, 1.5]),
            "h": np.uint64([0, 1, 2**63]),
        }
    )[list(names)]
    for rows in (frame, frame[:0]):
        write_table(rows, tmp_path / "a.csv")
        assert (tmp_path / "a.csv").read_text() == rows.to_csv(index=False, lineterminator="\n")


def test_a_named_index_is_written(tmp_path):
    write_table(pd.DataFrame({"x": [1]}, index=pd.Index(["a"], name="id")), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == "id,x\na,1\n"


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.csv").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*a\.csv'"):
        write_table(pd.DataFrame({"x": [1]}), tmp_path / "a.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_links_and_permissions_survive(tmp_path):
    target, link = tmp_path / "a.csv", tmp_path / "link.csv"
    target.touch(0o600)
    link.symlink_to(target)
    write_table(pd.DataFrame({"x": [1]}), link)
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("x\n1\n", 0o600)


def test_bad_targets(tmp_path):
    frame = pd.DataFrame({"x": [1]})
    with pytest.raises(ValueError, match=r"Use \.csv"):
        write_table(frame, tmp_path / "a.xlsx")
    with pytest.raises(FileNotFoundError, match="no folder"):
        write_table(frame, tmp_path / "missing" / "a.csv")
    with pytest.raises(IsADirectoryError):
        write_table(frame, tmp_path)
