import tracemalloc

import numpy as np
import pytest
from scipy.stats import dirichlet_multinomial

import bmdp_fast as bf

spectral, error = bf.spectral, bf.misclassification_rate
MODEL = bf.generators.symmetric_mdp(random_state=0)
COUNTS = bf.TransitionCounts.from_episodes(MODEL.simulate(30, 100, random_state=0))
DENSE = np.stack([matrix.toarray() for matrix in COUNTS.matrices])


@pytest.mark.parametrize("full", [True, False])
def test_the_stages_chain_into_an_exact_decoding(monkeypatch, full):
    monkeypatch.setattr(spectral, "MAX_FULL_CELLS", 2**21 * full)
    rows = spectral.embed(spectral.trim(COUNTS), 2, random_state=0)
    assert rows.shape == (100, 600 if full else 12)
    labels = spectral.reassign(COUNTS, spectral.k_medians(rows, 2, random_state=0))
    assert error(MODEL.decoding, labels) == 0


def test_rows_are_the_rank_s_approximations_and_their_transposes():
    left, values, right = np.linalg.svd(DENSE)
    low = left[:, :, :2] * values[:, None, :2] @ right[:, :2]
    wanted = np.hstack([*low.transpose(0, 2, 1), *low])
    np.testing.assert_allclose(spectral.embed(COUNTS.matrices, 2), wanted, atol=1e-5)


def test_trimming_removes_the_papers_number_of_busiest_contexts():
    counts = bf.TransitionCounts.from_episodes(MODEL.simulate(9, 101, random_state=0))
    for before, after in zip(counts.matrices, spectral.trim(counts, max_trimmed=1), strict=True):
        wanted = before.toarray()
        busiest = np.argsort(-wanted.sum(axis=1), kind="stable")[: int(100 * 3.0**-3)]
        wanted[busiest] = wanted[:, busiest] = 0
        np.testing.assert_array_equal(after.toarray(), wanted)


def test_the_cap_on_trimming_binds_and_says_so():
    counts = bf.TransitionCounts.from_episodes(MODEL.simulate(2, 101, random_state=0))
    with pytest.warns(spectral.TrimmingWarning, match="trims 100 of 100"):
        kept = sum(matrix.sum() for matrix in spectral.trim(counts))
    assert 140 < kept < 200


def test_k_medians_ignores_scale_and_puts_zero_rows_first():
    rows = [[1, 0], [50, 1], [0, 2], [1, 90], [0, 0]]
    labels = spectral.k_medians(rows, 2, random_state=0)
    assert (error([0, 0, 1, 1], labels[:4]), labels[4]) == (0, 0)


def test_more_runs_of_k_medians_find_better_clusters():
    truth = np.arange(120) % 12
    rows = np.eye(12)[truth] + 0.8 * np.random.default_rng(0).random((120, 12))
    mean = [
        np.mean(
            [error(truth, spectral.k_medians(rows, 12, n_init=n, random_state=s)) for s in range(8)]
        )
        for n in (1, 10)
    ]
    assert mean[1] < mean[0] / 2


def test_a_round_of_reassignment_follows_equations_3_and_4():
    labels = np.where(np.arange(100) < 60, MODEL.decoding, 0)
    member = np.eye(2)[labels]
    flows = member.T @ DENSE @ member
    forward, backward = flows / flows.sum(axis=2, keepdims=True), flows / flows.sum(axis=(0, 1))
    scores = np.einsum("axs,ajs->xj", DENSE @ member, np.log(forward))
    scores += np.einsum("asx,asj->xj", member.T @ DENSE, np.log(backward))
    clear = np.ptp(scores, axis=1) > 0.1  # Smoothing may break near ties otherwise.
    found = spectral.reassign(COUNTS, labels, n_rounds=1)
    np.testing.assert_array_equal(found[clear], scores.argmax(axis=1)[clear])
    assert error(MODEL.decoding, found) > error(MODEL.decoding, spectral.reassign(COUNTS, labels))


def test_zero_counts_do_not_collapse_the_states():
    cycle = bf.BlockMDP(np.roll(np.eye(3), 1, axis=1), np.arange(30) % 3)
    labels = spectral.reassign(cycle.simulate(50, 10, random_state=0), cycle.decoding)
    np.testing.assert_array_equal(labels, cycle.decoding)


def test_estimates_are_smoothed_as_documented():
    model, member = spectral.estimate_model(COUNTS, MODEL.decoding), np.eye(2)[MODEL.decoding]
    flows, arrivals = member.T @ DENSE @ member, DENSE.sum(axis=(0, 1)) + 0.5
    shares = (flows.sum(axis=(0, 1)) + 0.5) / (flows.sum() + 1)
    prior = max(
        (shares * 4.0**power for power in range(-1, 8)),
        key=lambda prior: dirichlet_multinomial.logpmf(flows, prior, flows.sum(axis=2)).sum(),
    )
    rows = flows + prior
    np.testing.assert_allclose(model.transitions, rows / rows.sum(axis=2, keepdims=True))
    np.testing.assert_allclose(model.emissions, arrivals / (arrivals @ member)[MODEL.decoding])


def test_unsmoothed_estimates_are_frequencies():
    model, member = (
        spectral.estimate_model(COUNTS, MODEL.decoding, smooth=False),
        np.eye(2)[MODEL.decoding],
    )
    flows, arrivals = member.T @ DENSE @ member, DENSE.sum(axis=(0, 1))
    np.testing.assert_allclose(model.transitions, flows / flows.sum(axis=2, keepdims=True))
    np.testing.assert_allclose(model.emissions, arrivals / (arrivals @ member)[MODEL.decoding])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spectral.reassign(COUNTS, [0, 1]), "must have shape"),
        (lambda: spectral.reassign(COUNTS, np.full(100, -1)), "no state to context 0"),
        (lambda: spectral.embed([np.ones((2, 3))], 1), "square"),
        (lambda: spectral.k_medians([[np.nan]], 1), "finite"),
        (lambda: error([0, 1], [0]), "must have shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_misclassification_takes_text_and_unequal_numbers_of_states():
    assert error(["noun", "noun", "verb", "verb"], [0, 1, 2, 2]) == 0.25
    assert error([0, 1], [-1, -1]) == 1


def test_too_large_an_embedding_is_refused_before_it_takes_memory():
    ring = np.arange(50_000)
    counts = bf.TransitionCounts.from_transitions(ring, ring % 2000, np.roll(ring, 1))
    tracemalloc.start()
    with pytest.raises(ValueError, match="too many for the spectral method"):
        bf.LatentStateDecoder(20, method="spectral").fit(counts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize("seed", range(4))
def test_k_medians_leaves_no_two_clusters_with_one_centre(seed):
    rng, truth = np.random.default_rng(seed), np.arange(1200) % 12
    rows = rng.dirichlet(np.ones(40), 12)[truth] + 0.02 * rng.standard_normal((1200, 40))
    labels = bf.spectral.k_medians(rows, 12, n_init=1, random_state=seed)
    assert bf.misclassification_rate(truth, labels) < 0.01
