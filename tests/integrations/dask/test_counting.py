"""Counts from Dask equal those of one process."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.data.counts import counts_from_edges, with_marked_endings
from bmdp_fast.decoding.graphs.sharded import joined
from bmdp_fast.integrations.dask import count_transitions, decoding
from bmdp_fast.tables.columns import ReadOptions

pytestmark = pytest.mark.usefixtures("in_process")

RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(1, 40, 30)
LOG = bf.Episodes.from_arrays(
    [[f"x{code}" for code in RNG.integers(0, 20, length)] for length in LENGTHS],
    [RNG.integers(0, 3, length - 1) for length in LENGTHS],
)
FRAME, COUNTS = LOG.to_frame(), bf.TransitionCounts.from_episodes(LOG)


def counts_in_shards(source, **options):
    """Shuffle a log into several shards, and put their counts together again."""
    graph = decoding.distribute(source, ReadOptions(**options, counting=True), 200, False)
    totals = graph.counts
    ids = totals.context_ids, totals.action_ids, totals.terminal_contexts
    counts = counts_from_edges(graph.shards.gather(joined), totals.starts, *ids)
    return counts if totals.endings is None else with_marked_endings(counts, totals.endings.ended)


COUNTERS = pytest.mark.parametrize("count", [count_transitions, counts_in_shards])


@pytest.mark.parametrize(
    "frame",
    [
        FRAME.sample(frac=1, random_state=0).reset_index(drop=True),
        FRAME.drop(columns="step"),
        FRAME[["context"]],
        FRAME.assign(done=FRAME["action"].isna()).drop(columns="episode"),
        COUNTS.to_frame(),
        FRAME.dropna().assign(terminal=FRAME["action"].shift(-1).isna()).drop(columns="episode"),
        FRAME.dropna()
        .assign(terminal=FRAME["step"] % 7 == 6, next_context=FRAME["context"].shift(-1))
        .drop(columns="episode"),
        FRAME.dropna()[["context", "action"]].assign(propensity_score=0.5),
    ],
    ids=["shuffled", "no steps", "one episode", "flags", "transitions", "d3rlpy", "D4RL", "bandit"],
)
@COUNTERS
def test_partitions_are_one_table(frame, count):
    assert count(dd.from_pandas(frame, npartitions=7)) == bf.read_counts(frame)


@COUNTERS
def test_empty_partitions_and_options(count):
    frame = dd.from_pandas(FRAME.rename(columns={"context": "page"}), npartitions=9)
    some = frame[(frame["episode"] % 20 < 3) & (frame["step"] != 5)]
    options = {"columns": {"context": "page"}, "gaps": "split"}
    assert count(some, **options) == bf.read_counts(some.compute(), **options)
    with pytest.raises(ValueError, match=r"partition 0, row 5: .* jumps"):
        count(some, columns={"context": "page"})
    with pytest.raises(ValueError, match="no rows"):
        count(frame[frame["episode"] < 0], **options)


@COUNTERS
def test_text_files_whose_ids_differ_in_kind(tmp_path, count):
    for name, text in {"a.txt": "1\n2\n", "b.txt": "2\nx\n", "c.txt": "1\n9\n"}.items():
        (tmp_path / name).write_text(text)
    counts = count(tmp_path, terminal_contexts=[9])
    assert counts == bf.read_counts(tmp_path, terminal_contexts=[9])
    assert counts.context_ids.tolist() == ["1", "2", "9", "x"]


def test_a_pandas_frame_is_pointed_elsewhere():
    with pytest.raises(TypeError, match="read_counts"):
        count_transitions(pd.DataFrame({"context": [1]}))


def test_tuples_that_dask_printed_are_refused():
    import dask

    frame = pd.DataFrame({"episode": [0] * 4, "context": [(14, 10), (20, 10)] * 2})
    with pytest.raises(ValueError, match="convert-string"):
        count_transitions(dd.from_pandas(frame, npartitions=2))
    with dask.config.set({"dataframe.convert-string": False}):
        assert count_transitions(dd.from_pandas(frame, npartitions=2)) == bf.read_counts(frame)
