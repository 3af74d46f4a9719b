"""Decoding with the counts in shards, on Dask's scheduler for one thread."""

import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.decoding.graphs.graph import Graph
from bmdp_fast.decoding.graphs.sharded import ShardedAscent
from bmdp_fast.decoding.search import starts
from bmdp_fast.decoding.search.propagation import propagate, sure_of
from bmdp_fast.integrations.dask import counting, decode
from bmdp_fast.integrations.dask.decoding import WorkerShards, distribute
from bmdp_fast.tables.columns import ReadOptions

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module")
def fitted(folder):
    with dask.config.set(scheduler="synchronous"):
        return decode(folder, random_state=0, shard_size=9000)


@pytest.fixture(scope="module")
def alone(log):
    return bf.LatentStateDecoder(random_state=0).fit(log)


def test_shards_decode_as_well_as_one_process(fitted, alone, model):
    assert fitted.n_states_ == 5
    errors = [bf.misclassification_rate(model.decoding, each.labels_) for each in (fitted, alone)]
    assert errors[0] <= errors[1] + 2 / 600
    assert fitted.expected_error_ == pytest.approx(alone.expected_error_, abs=0.002)
    later = model.simulate(200, 21, random_state=1)
    assert fitted.score(later) == pytest.approx(alone.score(later), abs=0.01)
    assert fitted.to_frame().visits.equals(alone.to_frame().visits)


def test_the_cuts_between_shards_and_partitions_make_no_difference(fitted, log, monkeypatch):
    monkeypatch.setattr("bmdp_fast.decoding.graphs.sharded.FETCHED", 250)
    frame = dd.from_pandas(log.to_frame(), npartitions=2)
    other = decode(frame, random_state=0, shard_size=4000)
    np.testing.assert_array_equal(other.posteriors_, fitted.posteriors_)


def test_propagation_in_shards_agrees_with_that_in_one_process_wherever_they_are_cut():
    model = bf.generators.dirichlet_mdp(400, 3, 2, zipf=0.5, random_state=1)
    ending = bf.BlockMDP(model.transitions, model.decoding, model.emissions, terminal_contexts=[7])
    frame = ending.simulate(120, 21, random_state=0).to_frame()
    whole = Graph(bf.read_counts(frame, terminal_contexts=[7]))
    labels = whole.labels(model.decoding[whole.counts.context_ids[whole.free]])
    source, options = dd.from_pandas(frame, npartitions=1), ReadOptions(terminal_contexts=[7])
    wanted, found, recut = (
        propagate(graph, sure_of(graph, labels, 4))
        for graph in (whole, *(distribute(source, options, size, False) for size in (1500, 700)))
    )
    assert wanted.error > 0.03
    assert found.evidence == pytest.approx(wanted.evidence, rel=0.02)
    assert np.abs(found.posteriors - wanted.posteriors).sum(axis=1).mean() < 0.05
    np.testing.assert_array_equal(recut.posteriors, found.posteriors)


def test_states_are_described_and_steps_scored_from_the_totals(fitted, alone, log):
    np.testing.assert_allclose(fitted.describe().ends, alone.describe().ends, atol=0.005)
    np.testing.assert_allclose(fitted.reach(3).chance, alone.reach(3).chance, atol=0.03)
    assert fitted.score_samples(log).mean() == pytest.approx(
        alone.score_samples(log).mean(), abs=0.2
    )


def test_a_sweep_sends_only_the_bytes_in_the_manual(monkeypatch):
    n, n_actions, size = 20_000, 2, 3
    log = bf.generators.dirichlet_mdp(n, size, n_actions, random_state=0).simulate(
        n // 2, 21, random_state=0
    )
    graph = distribute(dd.from_pandas(log.to_frame(), npartitions=1), ReadOptions(), 2**17, False)
    ascent = ShardedAscent(graph, starts.at_random(graph, size, np.random.default_rng(0)), size, 1)
    usual, sent, returned = WorkerShards.map, [], []

    def counted(self, *call):
        results = usual(self, *call)
        sent.append(len(pickle.dumps(call)))
        returned.append(len(pickle.dumps(results)))
        return results

    monkeypatch.setattr(WorkerShards, "map", counted)
    ascent.quick_sweep(graph.free)
    assert sum(sent) / n == pytest.approx(6.25, rel=0.03)
    assert sum(returned) / n == pytest.approx(2.125, rel=0.05)


def test_counts_that_fit_in_one_shard_get_the_whole_method(folder, alone):
    np.testing.assert_array_equal(decode(folder, random_state=0).posteriors_, alone.posteriors_)


def test_the_result_is_stored_coarsened_and_checked(fitted, log, tmp_path):
    bf.save(fitted, tmp_path / "decoder.bmdp")
    loaded = bf.load(tmp_path / "decoder.bmdp")
    assert loaded.to_frame().equals(fitted.to_frame())
    small = loaded.coarsen(2)
    wanted = bf.spectral.estimate_model(bf.TransitionCounts.from_episodes(log), small.labels_)
    np.testing.assert_allclose(small.model_.transitions, wanted.transitions)
    assert "suits these data" in loaded.check(log).verdict


def test_what_needs_all_the_counts_says_so(fitted, log):
    for job in (lambda: fitted.partial_fit(log), fitted.check):
        with pytest.raises(ValueError, match=r"needs all the counts, but .* fitted on a cluster"):
            job()
    with pytest.raises(ValueError, match="count_matrix needs all the counts"):
        bf.plotting.count_matrix(fitted)


def test_terminal_contexts_keep_their_own_states(model):
    ending = bf.BlockMDP(model.transitions, model.decoding, terminal_contexts=[7, 8])
    frame = dd.from_pandas(ending.simulate(900, 21, random_state=0).to_frame(), npartitions=2)
    found = decode(frame, 5, random_state=0, shard_size=9000, terminal_contexts=[7, 8])
    assert found.predict([7, 8]).tolist() == [5, 6]
    assert bf.misclassification_rate(ending.decoding[9:], found.labels_[9:]) < 0.02
    with pytest.raises(ValueError, match="terminal context 9"):
        decode(frame, terminal_contexts=[9])


def test_lingering_is_pointed_out(log):
    frame = log.to_frame()[:6000][["context"]]
    frame = frame.loc[frame.index.repeat(1 + frame.index % 2)].reset_index(drop=True)
    with pytest.warns(UserWarning, match="repeat their context"):
        decode(dd.from_pandas(frame, npartitions=2), 2, random_state=0)


@pytest.mark.parametrize("role", ["context", "action", "episode"])
def test_partitions_whose_ids_differ_in_type_are_named(log, tmp_path, role):
    frame = log[:20].to_frame().dropna().astype(int)
    frame[:200].to_parquet(tmp_path / "a.parquet")
    frame[200:].assign(**{role: "x" + frame[role].astype(str)}).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(TypeError, match=r"text in partition 1 \(.*b.parquet\), but .* 0 \(.*a.p"):
        decode(tmp_path)


def test_a_file_that_a_worker_cannot_find_is_named(log, tmp_path, monkeypatch):
    for name in "ab":
        log[:5].to_frame().to_parquet(tmp_path / f"{name}.parquet")
    files = counting.files_of(tmp_path, None)
    (tmp_path / "b.parquet").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.parquet"):
        decode([file.path for file in files])
    monkeypatch.setattr(counting, "files_of", lambda *_: files)
    with pytest.raises(FileNotFoundError, match=r"cannot find partition 1 \(.*b\.parquet\)"):
        decode(tmp_path)


def test_bad_arguments_are_refused_before_any_reading():
    with pytest.raises(ValueError, match="n_states"):
        decode("no such folder", "many")
    with pytest.raises(ValueError, match="no transitions"):
        decode(dd.from_pandas(pd.DataFrame({"episode": [0, 1], "context": [1, 2]})))
