"""Counting in chunks equals counting whole, wherever the chunks and files cut."""

import tracemalloc
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.tables.formats import blocks


@pytest.fixture(autouse=True)
def small_first_block(monkeypatch):
    monkeypatch.setattr(blocks, "SAMPLE_BYTES", 128)


def random_log(rng, n_episodes=12):
    lengths = rng.integers(1, 9, n_episodes)
    contexts = [rng.integers(0, 6, length) * 10 for length in lengths]
    actions = [rng.integers(1, 4, length - 1) for length in lengths]
    return bf.Episodes.from_arrays(contexts, actions)


def write(frame, path):
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
@pytest.mark.parametrize("order", ["sorted", "shuffled", "by step", "no steps"])
def test_episodes_straddle_chunks(tmp_path, suffix, order):
    episodes = random_log(np.random.default_rng(len(order)))
    frame = episodes.to_frame()
    frame = {
        "sorted": frame,
        "shuffled": frame.sample(frac=1, random_state=0),
        "by step": frame.sort_values("step"),
        "no steps": frame.drop(columns="step"),
    }[order]
    path = write(frame, tmp_path / f"log{suffix}")
    for chunk_size in (1, 7, 1000):
        counts = bf.read_counts(path, chunk_size=chunk_size)
        assert counts == bf.TransitionCounts.from_episodes(episodes)


@pytest.mark.parametrize("seed", range(12))
def test_split_at_holes_counts_exactly_the_intact_pairs(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame = random_log(rng).to_frame().astype({"context": "Int64"})
    for role in ("context", "action"):
        frame.loc[rng.random(len(frame)) < 0.1, role] = pd.NA
    frame = frame.sample(frac=0.9, random_state=seed)
    frame = frame if seed % 2 else frame.sort_index()
    rows = {(e, t): (x, a) for e, t, x, a in frame.itertuples(index=False) if x is not pd.NA}
    expected = Counter(
        (x, a, rows[e, t + 1][0])
        for (e, t), (x, a) in rows.items()
        if a is not pd.NA and (e, t + 1) in rows
    )
    path = write(frame, tmp_path / "log.parquet")
    counts = bf.read_counts(path, gaps="split", chunk_size=int(rng.integers(1, 20)))
    assert {tuple(row[:3]): row[3] for row in counts.to_frame().itertuples(index=False)} == expected
    assert counts == bf.TransitionCounts.from_episodes(bf.read_episodes(path, gaps="split"))


def test_episodes_straddle_files_in_any_order(tmp_path):
    episodes = random_log(np.random.default_rng(0))
    frame = episodes.to_frame()
    cuts = [0, 5, 5, 6, 20, len(frame)]
    files = [write(frame[a:b], tmp_path / f"{a}-{b}.parquet") for a, b in pairwise(cuts)]
    expected = bf.TransitionCounts.from_episodes(episodes)
    assert bf.read_counts(tmp_path) == bf.read_counts(files[::-1], chunk_size=4) == expected
    assert bf.read_episodes(tmp_path).to_frame().equals(frame)


@pytest.mark.parametrize("reader", [bf.read_counts, bf.read_episodes])
def test_files_that_reuse_episode_ids_are_not_joined(tmp_path, reader):
    frame = pd.DataFrame({"episode": 0, "step": [0, 1, 2], "context": [1, 2, 3]})
    with pytest.raises(ValueError, match=r"step 0 twice.*read them apart"):
        reader([write(frame, tmp_path / name) for name in ("a.csv", "b.csv")])
    with pytest.raises(ValueError, match=r"b\.csv, line 2: episode 0 comes back"):
        reader([write(frame.drop(columns="step"), tmp_path / name) for name in ("a.csv", "b.csv")])
    with pytest.raises(ValueError, match="columns here"):
        reader([tmp_path / "a.csv", write(frame, tmp_path / "c.csv")])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([0, 1, 2, 3, 2, 4], "row 4: episode 0 has step 2 twice"),
        ([0, 1, 2, 3, 5, 6], "row 4: .* jumps"),
    ],
)
def test_faults_across_chunks_are_found(tmp_path, steps, message):
    path = write(pd.DataFrame({"episode": 0, "step": steps, "context": 1}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=message):
        bf.read_counts(path, chunk_size=4)


def test_steps_that_only_give_an_order(tmp_path):
    frame = pd.DataFrame({"episode": 0, "time": [10, 25, 31, 70], "context": [1, 2, 3, 4]})
    path = write(frame, tmp_path / "a.parquet")
    assert bf.read_counts(path, gaps="join", chunk_size=2).n_transitions == 3
    with pytest.raises(ValueError, match="Sort the log by step"):
        bf.read_counts(write(frame.iloc[[0, 2, 1, 3]], path), gaps="join", chunk_size=2)


@pytest.mark.parametrize("place", [0, 150, 299])
@pytest.mark.parametrize("role", ["context", "action"])
def test_one_text_id_anywhere_makes_its_column_text(tmp_path, place, role):
    frame = pd.DataFrame({"episode": np.arange(300) // 100, "context": "3.0", "action": "1"})
    frame.loc[place, role] = "x"
    path = write(frame, tmp_path / "log.csv")
    whole = bf.TransitionCounts.from_episodes(bf.read_episodes(path))
    assert bf.read_counts(path, chunk_size=20) == whole


def test_transition_tables_in_chunks(tmp_path):
    episodes = random_log(np.random.default_rng(1))
    counts = bf.TransitionCounts.from_episodes(episodes)
    read = bf.read_counts(write(counts.to_frame(), tmp_path / "counts.csv"), chunk_size=3)
    assert read.to_frame().equals(counts.to_frame())
    assert not read.starts.any()
    frame = episodes[episodes.lengths > 1].to_frame()
    frame["next_context"] = frame.groupby("episode")["context"].shift(-1)
    path = write(frame.sample(frac=1, random_state=0), tmp_path / "log.csv")
    expected = bf.TransitionCounts.from_episodes(episodes[episodes.lengths > 1])
    assert bf.read_counts(path, chunk_size=3) == expected


def test_memory_follows_the_chunk_and_not_the_log(tmp_path):
    def peak(n_rows):
        rows = np.arange(n_rows)
        frame = pd.DataFrame({"episode": rows // 5000, "context": rows % 7})
        path = write(frame, tmp_path / "log.csv")
        tracemalloc.start()
        try:
            bf.read_counts(path, chunk_size=10_000)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1000)
    assert peak(1_000_000) < 1.5 * peak(100_000)


def test_progress_shows_rows(tmp_path, capsys):
    path = write(pd.DataFrame({"context": [1, 2, 3]}), tmp_path / "log.csv")
    bf.read_counts(path)
    assert capsys.readouterr().err == ""
    bf.read_counts(path, progress=True)
    assert "3 rows" in capsys.readouterr().err
