from unittest import mock

import numpy as np
import pytest

import bmdp_fast as bf

N, STATES = 40, np.arange(40) % 4
# A third of the contexts, in every state, end episodes far more often and pay more.
KERNEL = np.array([np.roll(np.eye(4), shift, axis=1) * 0.8 + 0.05 for shift in (1, 2)])
RISKY = np.arange(N) % 3 == 0
ENDINGS = np.column_stack([np.where(RISKY, 0.5, 0.02), np.where(STATES == 1, 0.3, 0.0)])
REWARDS = np.tile(1.0 + 4 * RISKY, (2, 1)).T
TRUTH = bf.BlockMDP(KERNEL, STATES, endings=ENDINGS)
POLICY = np.where(RISKY, 1, 0)


def total(model, policy=POLICY, rewards=REWARDS):
    return bf.evaluate_policy(model, policy, rewards, discount=1)


@pytest.fixture(scope="module")
def log():
    return TRUTH.simulate(12_000, 12, random_state=0)


@pytest.fixture(scope="module")
def decoder(log):
    return bf.LatentStateDecoder(4, random_state=0).fit(log)


def fit_in_shards(log, n_states):
    frames = pytest.importorskip("dask.dataframe")
    from dask import config

    from bmdp_fast.integrations.dask import decode

    few_tasks = mock.patch("bmdp_fast.integrations.dask.decoding.ROWS_PER_SHARD", 8)
    with config.set(scheduler="synchronous"), few_tasks:
        frame = frames.from_pandas(log.to_frame(), npartitions=3)
        return decode(frame, n_states, random_state=0, shard_size=2000)


def fit(log, n_states, **options):
    return bf.LatentStateDecoder(n_states, random_state=0, **options).fit(log)


ROUTES = {
    "fit": fit,
    "halves": lambda log, n_states: fit(log, n_states, split_samples=True),
    "updates": lambda log, n_states: fit(log[:500], n_states).partial_fit(log[500:]),
    "shards": fit_in_shards,
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_decoded_model_ends_as_the_log_does(route, log, tmp_path):
    bf.save(ROUTES[route](log, 4), tmp_path / "decoder.bmdp")
    decoder = bf.load(tmp_path / "decoder.bmdp")
    assert np.abs(decoder.model_.endings - ENDINGS).mean() < 0.01
    assert total(decoder.model_) == pytest.approx(total(TRUTH), rel=0.1)
    assert total(decoder.model_, None) == pytest.approx(total(TRUTH, None), rel=0.04)
    assert total(decoder.coarsen(2).model_, None) == pytest.approx(total(TRUTH, None), rel=0.04)


def test_contexts_that_end_alike_share_their_evidence():
    truth = bf.BlockMDP(KERNEL, np.arange(2000) % 4, endings=np.full(2000, 0.1))
    log = truth.simulate(3000, 12, random_state=0)
    model = bf.spectral.estimate_model(log, truth.decoding)
    assert np.abs(model.endings - 0.1).mean() < 0.015  # The plain shares are off by about 0.1.


def test_where_episodes_end_does_not_bend_the_moves_of_the_others(log):
    frame = log.to_frame()
    frame.loc[frame.terminated, "context"] = 0
    model = bf.spectral.estimate_model(bf.read_counts(frame), STATES)
    assert model.transitions == pytest.approx(KERNEL, abs=0.02)
    assert model.emissions == pytest.approx(0.1, abs=0.015)


def test_flags_change_neither_labels_nor_scores(log, decoder):
    unflagged = bf.Episodes.from_frame(log.to_frame().drop(columns="terminated"))
    other = bf.LatentStateDecoder(4, random_state=0).fit(unflagged)
    assert other.model_.endings is None
    assert np.array_equal(other.labels_, decoder.labels_)
    assert other.score(log) == decoder.score(log)
    assert other.score_samples(log[:9]).equals(decoder.score_samples(log[:9]))
    assert other.check().likelihoods.tolist() == pytest.approx(
        decoder.check().likelihoods.tolist(), abs=0.02
    )


def test_episodes_of_one_step_still_show_where_it_leads():
    frame = TRUTH.simulate(8000, 2, random_state=0).to_frame().drop(columns="terminated")
    frame["terminated"] = frame.step == 1
    model = bf.spectral.estimate_model(bf.read_counts(frame), STATES)
    assert model.transitions == pytest.approx(KERNEL, abs=0.04)
    assert total(model, None, np.ones(N)) == pytest.approx(1)


def with_exits(log, n_exits):
    frame = log.to_frame()
    frame.loc[frame.terminated, "context"] = N + np.arange(log.terminated.sum()) % n_exits
    return bf.Episodes.from_frame(frame.drop(columns="terminated"))


@pytest.mark.parametrize(
    ("route", "n_states", "n_exits"),
    [
        *((route, n_states, 2) for route in ROUTES for n_states in ("auto", 4)),
        ("fit", "auto", 20),
        ("shards", 4, 20),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dead_ends_end_the_decoded_model(route, n_states, n_exits):
    log = bf.BlockMDP(KERNEL, STATES, endings=np.full(N, 0.2)).simulate(4000, 12, random_state=0)
    decoder = ROUTES[route](with_exits(log, n_exits), n_states)
    exits = list(range(N, N + n_exits))
    assert decoder.dead_ends_.tolist() == exits
    assert decoder.model_.terminal_contexts.tolist() == (
        exits if (n_states, n_exits) == ("auto", 2) else []
    )
    assert n_states in ("auto", decoder.n_states_)
    assert total(decoder.model_, None, np.ones(N + n_exits)) == pytest.approx(5, rel=0.04)
    assert "reach 40, 41" in decoder._repr_mimebundle_()["text/html"]


def test_later_data_can_show_that_episodes_go_on_from_a_dead_end():
    decoder = fit(bf.Episodes.from_arrays([list("ababc")] * 50), "auto")
    assert decoder.model_.terminal_contexts.tolist() == ["c"]
    decoder.partial_fit(bf.Episodes.from_arrays([list("cab")] * 50))
    assert not len(decoder.dead_ends_) + len(decoder.model_.terminal_contexts)
    assert decoder.model_.endings is None
