import numpy as np
import pytest

import bmdp_fast as bf
from bmdp_fast.decoding import descent, search
from bmdp_fast.decoding.graph import Graph
from bmdp_fast.decoding.solution import assess, has_twins, misfits
from bmdp_fast.experiments.genie import genie_labels

Decoder, generators = bf.LatentStateDecoder, bf.generators


def errors(model, log, decoder):
    seen = decoder.labels_ >= 0
    genie = genie_labels(model, log, np.random.default_rng(0))
    return [
        bf.misclassification_rate(model.decoding[seen], f[seen]) for f in (decoder.labels_, genie)
    ]


@pytest.mark.parametrize(
    ("model", "n_episodes", "ratio"),
    [
        (generators.symmetric_mdp(6000, random_state=0), 200, 1.9),
        (generators.dirichlet_mdp(3000, 5, 3, random_state=1), 240, 1.35),
        (generators.dirichlet_mdp(3000, 5, 3, zipf=1, random_state=1), 240, 1.2),
    ],
    ids=["three a context", "five states", "hubs"],
)
def test_scant_data_are_decoded_near_the_genie_with_honest_posteriors(model, n_episodes, ratio):
    log = model.simulate(n_episodes, 101, random_state=0)
    decoder = Decoder(model.n_states, random_state=0).fit(log)
    own, genie = errors(model, log, decoder)
    assert own < ratio * genie
    assert decoder.expected_error_ == pytest.approx(own, rel=0.2)


def test_a_hundred_states():
    model = generators.dirichlet_mdp(1500, 100, 2, concentration=0.05, random_state=0)
    log = model.simulate(3000, 21, random_state=0)
    assert errors(model, log, Decoder(100, random_state=0).fit(log))[0] < 0.02


@pytest.mark.parametrize(
    "model",
    [
        generators.dirichlet_mdp(500, 1, 2),
        generators.dirichlet_mdp(500, 1, 3, zipf=1.2, random_state=0),
        generators.symmetric_mdp(10_000, random_state=0),
    ],
    ids=["noise", "noise with hubs", "below the threshold"],
)
@pytest.mark.parametrize("n_states", [3, "auto"])
def test_no_structure_is_admitted(model, n_states):
    with pytest.warns(bf.NoStructureWarning):
        decoder = Decoder(n_states, effort=0.3, random_state=0).fit(
            model.simulate(100, 101, random_state=0)
        )
    assert not decoder.has_structure_
    assert decoder.n_states_ == (1 if n_states == "auto" else 3)
    np.testing.assert_allclose(decoder.posteriors_, 1 / decoder.n_states_, rtol=1e-5)


def test_under_a_memory_cap_the_cheaper_posterior_is_used(monkeypatch):
    model = generators.dirichlet_mdp(600, 3, 3, concentration=0.5, zipf=0.8, random_state=0)
    log = model.simulate(400, 21, random_state=0)
    monkeypatch.delattr(search.propagation, "propagate")
    monkeypatch.delattr(search.joint, "joint_start")
    decoder = Decoder(memory_limit=0, random_state=0).fit(log)
    own, genie = errors(model, log, decoder)
    assert own < 1.5 * genie
    assert decoder.expected_error_ == pytest.approx(own, rel=0.4)


def test_effort_buys_starts_only_where_the_data_are_not_explained(monkeypatch):
    log = generators.dirichlet_mdp(200, 8, 2, concentration=0.3, random_state=0).simulate(
        800, 21, random_state=0
    )
    climbs, climb = [], search.climb
    monkeypatch.setattr(search, "climb", lambda *a, **k: climbs.append(1) or climb(*a, **k))

    def starts(n_states, effort):
        climbs.clear()
        Decoder(n_states, effort=effort, random_state=0).fit(log)
        return len(climbs)

    assert starts(8, 2) == 1
    assert starts(3, 2) > starts(3, 0.2) > 1


def test_the_usual_local_optimum_is_recognised_and_left():
    model = generators.dirichlet_mdp(400, 4, 2, concentration=0.5, random_state=0)
    graph = Graph(bf.TransitionCounts.from_episodes(model.simulate(1000, 21, random_state=0)))
    wrong = np.where(model.decoding < 2, 0, model.decoding)
    wrong[(model.decoding == 3) & (np.arange(400) % 2 == 0)] = 1
    stuck = descent.climb(graph, graph.labels(wrong), 4, max_sweeps=0)
    assert has_twins(graph, assess(graph, stuck))
    assert misfits(graph, assess(graph, stuck))
    mended = descent.regrouped(graph, stuck, 0, np.random.default_rng(0), 1)
    assert bf.misclassification_rate(model.decoding, mended.labels) == 0
    assert not has_twins(graph, assess(graph, mended))
    assert not misfits(graph, assess(graph, mended))


@pytest.mark.parametrize("n_states", [2, 5, 13])
def test_the_number_of_states_is_found_and_the_curve_kept(n_states):
    model = generators.dirichlet_mdp(600, n_states, 3, concentration=0.4, random_state=n_states)
    decoder = Decoder(random_state=0).fit(model.simulate(1200, 21, random_state=0))
    curve = decoder.selection_.set_index("n_states")
    assert decoder.n_states_ == curve.evidence.idxmax() == n_states
    assert curve.loc[1].tolist() == [0, 0]
    assert n_states + 1 in curve.index


def test_the_number_of_states_is_found_where_hard_labels_see_nothing():
    log = generators.symmetric_mdp(3000, random_state=0).simulate(120, 101, random_state=0)
    assert Decoder(random_state=0).fit(log).n_states_ == 2


def test_max_states_caps_the_choice():
    log = generators.dirichlet_mdp(200, 6, 3, random_state=0).simulate(800, 21, random_state=0)
    assert Decoder(max_states=3, random_state=0).fit(log).selection_.n_states.tolist() == [1, 2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_one_dominant_context_is_no_structure(seed):
    rng = np.random.default_rng(seed)
    contexts = np.where(rng.random((500, 21)) < 0.7, 0, rng.integers(1, 300, (500, 21)))
    with pytest.warns(bf.NoStructureWarning):
        assert Decoder(random_state=0).fit(bf.Episodes.from_arrays(contexts)).n_states_ == 1


@pytest.mark.parametrize("n_states", [5, 20])
def test_surplus_states_are_reported_and_not_believed(n_states):
    model = generators.dirichlet_mdp(400, 4, 3, random_state=0)
    decoder = Decoder(n_states, effort=0.3, random_state=0)
    with pytest.warns(UserWarning, match=f"only about 4 of the {n_states} states"):
        decoder.fit(model.simulate(800, 21, random_state=0))
    own = bf.misclassification_rate(model.decoding, decoder.labels_)
    assert decoder.expected_error_ > 0.8 * own > 0
