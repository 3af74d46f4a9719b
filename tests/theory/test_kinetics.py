import numpy as np
import pytest

import bmdp_fast as bf
from bmdp_fast.theory import chapman_kolmogorov, implied_timescales, mean_first_passage_times

RANDOM = bf.generators.dirichlet_mdp(50, 5, 1, concentration=0.5, random_state=0)


def chain(rows):
    return bf.BlockMDP(rows, np.arange(len(rows)))


def gaps(table):
    return abs(table.observed - table.predicted) / table.standard_error


def test_a_walk_on_a_ring_has_the_known_times():
    ring = chain((np.roll(np.eye(7), 1, axis=1) + np.roll(np.eye(7), -1, axis=1)) / 2)
    apart = abs(np.subtract.outer(range(7), range(7)))
    np.testing.assert_allclose(mean_first_passage_times(ring), apart * (7 - apart))
    np.testing.assert_allclose(
        mean_first_passage_times(ring, targets=[0, 4]), [0, 3, 4, 3, 0, 2, 2]
    )
    sizes = np.sort(abs(np.cos(2 * np.pi * np.arange(1, 7) / 7)))[::-1]
    np.testing.assert_allclose(implied_timescales(ring, lag=3), -3 / np.log(sizes))


def test_what_may_never_happen_takes_for_ever():
    ruin = chain([[1, 0, 0], [0.25, 0.5, 0.25], [0, 0, 1]])
    assert mean_first_passage_times(ruin, targets=0).tolist() == [0, np.inf, np.inf]
    assert mean_first_passage_times(ruin, targets=[0, 2]).tolist() == [0, 2, 0]
    np.testing.assert_allclose(implied_timescales(ruin), [np.inf, 1 / np.log(2)])
    # What lies beyond the target does not matter.
    assert mean_first_passage_times(chain([[0, 1, 0], [0, 0, 1], [0, 0, 1]]))[0].tolist() == [
        0,
        1,
        2,
    ]
    assert implied_timescales(chain([[0, 1], [1, 0]])).tolist() == [np.inf]
    assert implied_timescales(chain([[0.5, 0.5], [0.5, 0.5]])).tolist() == [0]


def test_rare_moves_keep_their_precision():
    slow = chain([[1 - 1e-15, 1e-15], [0.5, 0.5]])
    assert mean_first_passage_times(slow)[0, 1] == pytest.approx(1e15)


def test_the_policy_sets_the_chain():
    model = bf.BlockMDP([[[0.9, 0.1], [0.1, 0.9]], [[0.5, 0.5], [0.5, 0.5]]], [0, 1])
    assert mean_first_passage_times(model, [0, 1]).ravel() == pytest.approx([0, 10, 2, 0])
    assert implied_timescales(model) == pytest.approx([-1 / np.log(0.4)])


@pytest.mark.filterwarnings("ignore")
def test_all_three_agree_with_deeptime():
    markov = pytest.importorskip("deeptime.markov")
    theirs = markov.msm.MarkovStateModel(RANDOM.transitions[0].copy())
    np.testing.assert_allclose(implied_timescales(RANDOM), theirs.timescales())
    wanted = [[theirs.mfpt([s], [t]) for t in range(5)] for s in range(5)]
    np.testing.assert_allclose(mean_first_passage_times(RANDOM), wanted, atol=1e-9)
    log = RANDOM.simulate(40, 100, random_state=0)
    paths = list(RANDOM.decoding[log.contexts].reshape(40, 100))
    for lag, rows in chapman_kolmogorov(RANDOM, log, [1, 3]).groupby("lag"):
        counts = markov.TransitionCountEstimator(lag, "sliding").fit_fetch(paths).count_matrix
        np.testing.assert_allclose(rows.observed, (counts / counts.sum(1, keepdims=True)).ravel())
        np.testing.assert_allclose(
            rows.predicted, np.ravel([theirs.propagate(start, lag) for start in np.eye(5)])
        )


def test_a_markov_log_passes_under_its_own_policy_and_endings():
    blocks = bf.generators.dirichlet_mdp(30, 3, 2, random_state=0)
    model = bf.BlockMDP(blocks.transitions, blocks.decoding, terminal_contexts=[0, 1, 2])
    log = model.simulate(4000, 12, policy=model.decoding % 2, random_state=0)
    assert gaps(chapman_kolmogorov(model, log)).max() < 4


@pytest.mark.parametrize("ending", ["absorbed", "terminated"])
def test_a_markov_log_passes_when_episodes_are_cut_at_random_or_end_in_some_states(ending):
    rows, rng = [[0.85, 0.1, 0.05], [0.1, 0.85, 0.05], [0.05, 0.05, 0.9]], np.random.default_rng(0)
    model = bf.BlockMDP(rows, [0, 1, 2], terminal_contexts=[2] if ending == "absorbed" else None)
    paths, ended = [], []
    for path in chain(rows).simulate(4000, 20, random_state=0).contexts.reshape(-1, 20):
        stops = path == 2 if ending == "absorbed" else (path == 1) & (rng.random(20) < 0.3)
        stops[0] &= ending == "absorbed"
        cut, end = rng.integers(2, 20), np.append(stops, True).argmax()
        paths.append(path[: min(cut, end) + 1])
        ended.append(end <= cut)
    log = bf.Episodes.from_arrays(paths, terminated=ended)
    table = chapman_kolmogorov(model, log, [6])
    assert abs(table.observed - table.predicted).max() < 0.04


def test_lumped_states_with_a_memory_fail_beyond_one_step():
    rows = [[0.98, 0.02, 0], [0.02, 0.48, 0.5], [0, 0.5, 0.5]]
    log = chain(rows).simulate(200, 200, random_state=0)
    lumped = bf.spectral.estimate_model(log, [0, 0, 1])
    worst = gaps(table := chapman_kolmogorov(lumped, log)).groupby(table.lag).max()
    assert worst[1] < 1 < 10 < worst[4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda log: mean_first_passage_times(RANDOM, targets=[5]), "targets"),
        (lambda log: mean_first_passage_times(RANDOM, targets=[]), "targets is empty"),
        (lambda log: implied_timescales(log), "must be a BlockMDP"),
        (lambda log: chapman_kolmogorov(RANDOM, log, [5]), "that far apart"),
        (lambda log: chapman_kolmogorov(RANDOM, log, 2), "lags must list"),
        (lambda log: chapman_kolmogorov(RANDOM, log.to_frame()), "must be Episodes"),
        (lambda log: chapman_kolmogorov(RANDOM, bf.Episodes.from_arrays([70, 71])), "no step"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(RANDOM.simulate(3, 5, random_state=0))
