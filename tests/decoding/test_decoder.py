import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV

import bmdp_fast as bf
from bmdp_fast.decoding.search import propagation

Decoder, error = bf.LatentStateDecoder, bf.misclassification_rate
MODEL = bf.generators.dirichlet_mdp(200, 4, 3, concentration=0.5, zipf=0.3, random_state=0)
LOG = MODEL.simulate(1500, 21, random_state=0)


@pytest.fixture(scope="module")
def fitted():
    return Decoder(4, random_state=0).fit(LOG)


def renamed(log, names):
    rows = np.asarray(names)[log.contexts].reshape(len(log), -1)
    return bf.Episodes.from_arrays(rows, log.actions.reshape(len(log), -1))


@pytest.mark.parametrize("method", ["auto", "spectral"])
def test_states_and_parameters_are_recovered(method):
    decoder = Decoder(4, method=method, random_state=0).fit(LOG)
    assert error(MODEL.decoding, decoder.labels_) == 0
    order = decoder.labels_[np.unique(MODEL.decoding, return_index=True)[1]]
    np.testing.assert_allclose(
        decoder.model_.transitions[:, order][:, :, order], MODEL.transitions, atol=0.05
    )
    assert np.abs(decoder.model_.emissions - MODEL.emissions).sum() / 4 < 0.1
    assert decoder.converged_
    assert decoder.expected_error_ < 1e-3


def test_states_are_numbered_by_falling_visits(fitted):
    assert fitted.to_frame().groupby("state").visits.sum().is_monotonic_decreasing


@pytest.mark.parametrize("form", [bf.TransitionCounts.from_episodes, bf.Episodes.to_frame])
def test_counts_and_frames_give_the_same_fit(fitted, form):
    np.testing.assert_array_equal(clone(fitted).fit(form(LOG)).posteriors_, fitted.posteriors_)


@pytest.mark.parametrize("seed", range(3))
def test_renaming_ids_leaves_the_grouping(fitted, seed):
    names = np.array([f"id {number}" for number in np.random.default_rng(seed).permutation(200)])
    np.testing.assert_array_equal(
        clone(fitted).fit(renamed(LOG, names)).predict(names), fitted.labels_
    )


def test_score_is_the_mean_log_probability_of_known_transitions(fitted):
    test, model = MODEL.simulate(50, 11, random_state=1), fitted.model_
    x, a, y = test.transitions()
    wanted = np.log(model.transitions[a, model.decoding[x], model.decoding[y]] * model.emissions[y])
    strangers = bf.Episodes.from_arrays([[0, 999, 1], [0, 1]], [[0, 0], [7]])
    assert fitted.score(test) == fitted.score(test + strangers) == pytest.approx(wanted.mean())
    with pytest.raises(ValueError, match="no transition between the known"):
        fitted.score(strangers)


def test_unseen_and_unknown_contexts_are_minus_one_with_a_usable_model():
    rows = [*LOG.contexts.reshape(-1, 21), [200], [0, 201]]
    actions = [*LOG.actions.reshape(-1, 20), [], [0]]
    decoder = Decoder(4, random_state=0).fit(
        bf.Episodes.from_arrays(rows, actions, n_contexts=203, n_actions=4)
    )
    assert (decoder.predict([200, 201, 202, 10**12]) >= 0).tolist() == [False, True, False, False]
    chances = decoder.predict_proba([200, 10**12, 0])
    np.testing.assert_allclose(chances[:2], 0.25, atol=0.02)
    assert chances[2].argmax() == decoder.labels_[0]
    assert decoder.model_.transitions.min() > 0
    assert decoder.model_.emissions.min() > 0


@pytest.mark.parametrize("method", ["auto", "spectral"])
@pytest.mark.parametrize("n_states", [4, "auto"])
@pytest.mark.parametrize("n_episodes", [250, 3000])
@pytest.mark.filterwarnings("ignore:With .* transitions per context")
def test_terminal_contexts_get_absorbing_states_numbered_last(method, n_states, n_episodes):
    model = bf.BlockMDP(MODEL.transitions, MODEL.decoding, terminal_contexts=[3, 5])
    decoder = Decoder(n_states, method=method, random_state=0)
    errors = []
    for seed in range(3):
        decoder.fit(model.simulate(n_episodes, 11, random_state=seed))
        assert decoder.n_states_ == 6
        assert decoder.predict([3, 5]).tolist() == [4, 5]
        assert (decoder.model_.transitions[:, [4, 5], [4, 5]] == 1).all()
        np.testing.assert_array_equal(decoder.posteriors_[:, 4:].sum(axis=0), 1)
        errors.append(error(model.decoding, decoder.labels_))
    assert np.mean(errors) < (0.1 if method == "auto" else 0.35)


def test_disconnected_groups_become_states():
    groups = bf.BlockMDP(np.eye(3), np.arange(60) % 3, context_ids=10 * np.arange(60))
    decoder = Decoder(random_state=0).fit(groups.simulate(200, 10, random_state=0))
    assert error(groups.decoding, decoder.predict(groups.context_ids)) == 0


def test_counts_past_32_bits_decode():
    matrices = [m * 2**31 for m in bf.TransitionCounts.from_episodes(LOG).matrices]
    decoder = Decoder(4, effort=0.3, random_state=0).fit(
        bf.TransitionCounts.from_matrices(matrices)
    )
    assert error(MODEL.decoding, decoder.labels_) == 0


@pytest.mark.filterwarnings("ignore::bmdp_fast.NoStructureWarning")
def test_a_long_cycle_takes_memory_in_proportion():
    Decoder(2, random_state=0).fit([np.arange(100)])  # Compiling is slow while memory is traced.
    log = bf.Episodes.from_arrays(np.r_[np.arange(100_000), 0])
    tracemalloc.start()
    decoder = Decoder(2, effort=0.1, random_state=0).fit(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 100_000
    assert set(decoder.labels_) == {0, 1}


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_tiny_log_gives_a_whole_result(seed):
    rng = np.random.default_rng(seed)
    rows = [
        rng.integers(rng.integers(1, 7), size=rng.integers(2, 9)) for _ in range(rng.integers(1, 5))
    ]
    log = bf.Episodes.from_arrays(rows, [rng.integers(2, size=len(row) - 1) for row in rows])
    n_states = "auto" if seed % 4 == 0 else int(rng.integers(log.n_contexts)) + 1
    decoder = Decoder(n_states, method=["auto", "spectral"][seed % 3 == 0], random_state=seed).fit(
        log
    )
    assert set(decoder.labels_) == set(range(decoder.n_states_))
    assert n_states in ("auto", decoder.n_states_)
    np.testing.assert_allclose(decoder.predict_proba(log.context_ids).sum(axis=1), 1)
    assert np.isfinite(decoder.score(log))


def test_split_samples_estimates_from_half_the_data(fitted):
    half = Decoder(4, split_samples=True, random_state=0).fit(LOG)
    assert error(MODEL.decoding, half.labels_) == 0
    gaps = [np.abs(d.model_.emissions - MODEL.emissions).sum() for d in (half, fitted)]
    assert 1.15 < gaps[0] / gaps[1] < 1.8


def test_svd_solver_reaches_the_svd(monkeypatch):
    from bmdp_fast.linalg import svd

    calls, propack = [], svd._propack
    monkeypatch.setattr(svd, "_propack", lambda *given: calls.append(1) or propack(*given))
    decoder = Decoder(4, method="spectral", svd_solver="propack", random_state=0).fit(LOG)
    assert (len(calls), error(MODEL.decoding, decoder.labels_)) == (3, 0)


def test_reaching_the_cap_on_sweeps_warns(monkeypatch):
    monkeypatch.setattr(propagation, "TOLERANCE", 0)
    monkeypatch.setattr(propagation, "_has_stalled", lambda *_: False)
    with pytest.warns(ConvergenceWarning, match="300 sweeps"):
        decoder = Decoder(4, effort=0.1, random_state=0).fit(LOG[:60])
    assert (decoder.converged_, decoder.n_iter_) == (False, 300)


def test_it_clones_pickles_and_works_in_a_grid_search(fitted):
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fitted)).to_frame(), fitted.to_frame())
    with pytest.raises(NotFittedError):
        clone(fitted).predict([0])
    search = GridSearchCV(Decoder(effort=0.2, random_state=0), {"n_states": [1, 2, 4]}, cv=2)
    assert search.fit(LOG).best_params_ == {"n_states": 4}


def test_progress_is_shown_only_on_request(capsys):
    Decoder(4).fit(LOG)
    assert capsys.readouterr() == ("", "")
    Decoder(4, progress=True).fit(LOG)
    assert "sweeps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, bf.Episodes.from_arrays([[0], [1]]), "no transitions"),
        ({}, bf.Episodes.from_arrays([]), "no transitions"),
        ({}, bf.Episodes.from_arrays([[0, 0]], terminal_contexts=[0]), "only 0 contexts"),
        ({}, np.zeros((3, 3)), "Episodes.from_arrays"),
        ({"n_states": 201}, LOG, "only 200 contexts"),
        ({"n_states": 3000}, bf.Episodes.from_arrays(np.arange(4000)), "too many"),
        ({"n_states": 0}, LOG, "n_states must be at least 1"),
        ({"n_states": 2.5}, LOG, "n_states must be an integer"),
        ({"n_states": "many"}, LOG, "'many'"),
        ({"method": "magic"}, LOG, "method must be one of"),
        ({"lingering": "yes"}, LOG, "lingering must be"),
        ({"effort": 0}, LOG, "effort"),
        ({"memory_limit": "1GB"}, LOG, "memory_limit"),
    ],
)
def test_bad_input_is_named(options, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Decoder(**options).fit(data)


def test_asking_with_the_wrong_kind_of_thing_is_pointed_out():
    log = bf.generators.symmetric_mdp(20, random_state=0).simulate(100, 21, random_state=0)
    decoder = bf.LatentStateDecoder(2, random_state=0).fit(log)
    with pytest.warns(UserWarning, match="ids are text"):
        assert decoder.predict(["1"]).tolist() == [-1]
    with pytest.raises(TypeError, match="context_ids"):
        decoder.predict(decoder.model_)
