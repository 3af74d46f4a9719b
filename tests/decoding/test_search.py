import numpy as np
import pytest

import bmdp_fast as bf
from bmdp_fast.decoding.graphs.graph import Graph
from bmdp_fast.decoding.search import loop, propagation, starts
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
    ids=["three per context", "five states", "hubs"],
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
    monkeypatch.delattr(propagation, "propagate")
    monkeypatch.delattr(starts, "joint_start")
    decoder = Decoder(memory_limit=0, random_state=0).fit(log)
    own, genie = errors(model, log, decoder)
    assert own < 1.5 * genie
    assert decoder.expected_error_ == pytest.approx(own, rel=0.4)


def test_effort_buys_starts_only_where_the_data_are_not_explained(monkeypatch):
    log = generators.dirichlet_mdp(200, 8, 2, concentration=0.3, random_state=0).simulate(
        800, 21, random_state=0
    )
    rounds, merged = [], loop.Search.merged
    monkeypatch.setattr(loop.Search, "merged", lambda *a: rounds.append(1) or merged(*a))

    def starts(n_states, effort):
        rounds.clear()
        Decoder(n_states, effort=effort, random_state=0).fit(log)
        return len(rounds)

    assert starts(8, 2) == 1
    assert starts(3, 2) > starts(3, 0.2) > 1


def test_the_usual_local_optimum_is_recognised_and_left():
    model = generators.dirichlet_mdp(400, 4, 2, concentration=0.5, random_state=0)
    graph = Graph(bf.TransitionCounts.from_episodes(model.simulate(1000, 21, random_state=0)))
    wrong = np.where(model.decoding < 2, 0, model.decoding)
    wrong[(model.decoding == 3) & (np.arange(400) % 2 == 0)] = 1
    given = loop.Search(graph, 4, 4, loop.SearchBudget(), np.random.default_rng(0))
    stuck = given.resume(graph.labels(wrong), 4)
    assert bf.misclassification_rate(model.decoding, stuck.labels) > 0.2
    assert given.merged(stuck, 1).size == 3
    given.merged(stuck, 4)
    assert not given.at_peak
    mended = given.merged(given._split(stuck), 4)
    assert bf.misclassification_rate(model.decoding, mended.labels) == 0
    given.merged(given._split(mended), 4)
    assert given.at_peak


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
    with pytest.warns(UserWarning, match="stopped at 3 states, the most that max_states"):
        decoder = Decoder(max_states=3, random_state=0).fit(log)
    assert decoder.selection_.n_states.tolist() == [1, 2, 3]
    assert decoder.expected_error_ == pytest.approx(0.5, abs=0.03)


def test_a_cap_that_is_the_truth_warns_but_expects_no_error():
    log = generators.dirichlet_mdp(200, 3, 3, random_state=0).simulate(800, 21, random_state=0)
    with pytest.warns(UserWarning, match="stopped at 3 states"):
        assert Decoder(max_states=3, random_state=0).fit(log).expected_error_ < 0.01


@pytest.mark.filterwarnings("ignore::bmdp_fast.NoStructureWarning")
def test_near_the_threshold_the_expected_error_allows_for_other_sizes():
    rows = []
    for seed in range(20, 28):
        model = generators.dirichlet_mdp(400, 4, 3, random_state=seed)
        log = model.simulate(100, 21, random_state=seed)
        if (decoder := Decoder(random_state=0).fit(log)).has_structure_:
            at_size = np.mean(1 - decoder.posteriors_.max(axis=1))
            rows.append((at_size, decoder.expected_error_, errors(model, log, decoder)[0]))
    at_size, expected, own = np.mean(rows, axis=0)
    assert len(rows) > 4
    assert 1.05 * at_size < expected < own < 2 * expected


@pytest.mark.parametrize("seed", range(10, 14))
def test_ids_that_are_mostly_seen_once_are_no_structure(seed):
    rng = np.random.default_rng(seed)
    contexts = rng.permutation(6300).reshape(300, 21) + 30
    contexts = np.where(rng.random((300, 21)) < 0.1, rng.integers(30, size=(300, 21)), contexts)
    log = bf.Episodes.from_arrays(contexts, rng.integers(3, size=(300, 20)))
    with pytest.warns(bf.NoStructureWarning):
        assert Decoder(random_state=0).fit(log).n_states_ == 1


def test_beliefs_that_never_settle_earn_no_evidence_in_noise():
    rng = np.random.default_rng(0)
    contexts = np.where(rng.random(8000) < 0.1, rng.integers(20, size=8000), np.arange(20, 8020))
    graph = Graph(bf.TransitionCounts.from_episodes(bf.Episodes.from_arrays(contexts)))
    for _ in range(12):
        start = starts.at_random(graph, 3, rng), 3, starts.random_flows(graph, 3, rng)
        assert (
            propagation.propagate(graph, propagation.sure_of(graph, *start), max_sweeps=40).evidence
            < 0
        )


@pytest.mark.parametrize("n_states", [4, "auto"])
@pytest.mark.parametrize("n_actions", [100, 500])
def test_hundreds_of_actions_are_decoded(n_actions, n_states):
    model = generators.dirichlet_mdp(1000, 4, n_actions, random_state=1)
    decoder = Decoder(n_states, random_state=0).fit(model.simulate(1500, 21, random_state=0))
    assert bf.misclassification_rate(model.decoding, decoder.labels_) < 0.01


def test_finding_nothing_among_many_actions_is_not_called_noise():
    # Every action permutes the states, so no action leads to one more than to another.
    rng = np.random.default_rng(0)
    model = bf.BlockMDP([rng.permutation(np.eye(5)) for _ in range(400)], np.arange(500) % 5)
    with pytest.warns(bf.NoStructureWarning, match="does not show that there is none"):
        Decoder(effort=0.4, random_state=0).fit(model.simulate(150, 21, random_state=0))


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


@pytest.mark.parametrize("seed", [18, 19])
def test_faint_states_are_not_lost_among_clear_ones(seed):
    model = generators.dirichlet_mdp(1500, 5, 1, random_state=18)
    log = model.simulate(1500, 21, random_state=seed)
    assert Decoder(random_state=seed).fit(log).n_states_ == 5


@pytest.mark.parametrize("seed", range(3))
def test_a_proposal_that_was_mere_noise_does_not_end_the_search(seed):
    model = generators.dirichlet_mdp(10_000, 30, 2, concentration=0.2, random_state=seed)
    log = model.simulate(10_000, 21, random_state=seed)
    assert errors(model, log, Decoder(30, random_state=0).fit(log))[0] < 0.002


def test_beliefs_that_swing_widely_on_a_large_log_earn_no_evidence():
    rng, shape = np.random.default_rng(0), (5000, 21)
    common, rare = rng.integers(50, size=shape), rng.integers(2**62, size=shape)
    contexts = np.where(rng.random(shape) < 0.1, common, rare)
    log = bf.Episodes.from_arrays(contexts, rng.integers(3, size=(5000, 20)))
    with pytest.warns(bf.NoStructureWarning):  # Two rounds, the second of which propagates.
        assert Decoder(effort=0.4, random_state=0).fit(log).n_states_ == 1
