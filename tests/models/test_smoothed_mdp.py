import pickle

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.data.steps import steps_of
from bmdp_fast.linalg import multigrid
from bmdp_fast.models.smoothed_mdp import smooth
from bmdp_fast.models.smoothing import Weights

N, A = 12, 3
BLOCKS = bf.generators.dirichlet_mdp(300, 4, 3, random_state=0)


def fixed(weights, *, ending=False, terminal=()):
    """Return a model with given weights, and its kernels [a, x, y] by the formulas, slowly."""
    rng = np.random.default_rng(0)
    contexts = rng.integers(N - 1, size=(40, 4))
    contexts[:8, -1] = N - 1
    flags = ending & (np.arange(40) >= 25)
    log = bf.Episodes.from_arrays(
        contexts, rng.integers(A, size=(40, 3)), terminated=flags, terminal_contexts=list(terminal)
    )
    table = steps_of(log).table(N, A)
    model = smooth(log, table, np.arange(N) % 3, np.full(N, 1 / N), Weights(*weights))
    counts, f = table.toarray().reshape(N, A, N + 1), np.append(model.decoding, 9)
    alpha, beta, _, gamma = np.minimum(weights, 1e15)
    arrivals = counts.sum(axis=(0, 1)) + np.append(np.full(N, 0.5), 0)
    kernels = np.zeros((A, N, N))
    for a, x, y in np.ndindex(A, N, N):
        peers, there, delta = f[:N] == f[x], f == f[y], min(model.deltas[f[x]], 1e15)
        flows = counts[peers].sum(axis=0)
        p = (flows[:, there].sum() + arrivals[there].sum() / arrivals.sum()) / (flows.sum() + 1)
        p = (flows[a, there].sum() + gamma * p) / (flows[a].sum() + gamma)
        p = (counts[x, a, there].sum() + delta * p) / (counts[x, a].sum() + delta)
        others = counts[x].sum(axis=0) - counts[x, a]
        p = (others[y] + beta * p * arrivals[y] / arrivals[there].sum()) / (others.sum() + beta)
        kernels[a, x, y] = (counts[x, a, y] + alpha * p) / (counts[x, a].sum() + alpha)
    kernels[:, list(terminal)] = np.eye(N)[list(terminal)]
    return model, kernels


WEIGHTS = [(2, 5, 3, 1), (np.inf, 4, np.inf, 2), (0.1, np.inf, np.inf, 9), (np.inf,) * 3 + (1,)]


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("ends", [{}, {"ending": True, "terminal": [N - 1]}])
@pytest.mark.parametrize("dense_side", [4, 200])
def test_predictions_and_plans_match_the_formulas(weights, ends, dense_side, monkeypatch):
    monkeypatch.setattr(multigrid, "DENSE_SIDE", dense_side)
    (model, kernels), rng = fixed(weights, **ends), np.random.default_rng(1)
    for action in range(A):
        assert model.predict_proba(np.arange(N), action) == pytest.approx(kernels[action])
        best = kernels[action, np.arange(N), model.predict(np.arange(N), action)]
        assert best == pytest.approx(kernels[action].max(axis=1))
    rewards, chances = rng.normal(size=(N, A)), rng.dirichlet(np.ones(A), N)
    rewards[model.terminal_contexts] = 0
    best, followed = np.zeros((2, N))
    for step in range(300):
        best = (rewards + 0.9 * (kernels @ best).T).max(axis=1)
        followed = np.sum(chances * (rewards + 0.9 * (kernels @ followed).T), axis=1)
        if step == 4:
            assert bf.plan(model, rewards, horizon=5, discount=0.9).values == pytest.approx(best)
    assert bf.plan(model, rewards, discount=0.9).values == pytest.approx(best)
    found = bf.evaluate_policy(model, chances, rewards, discount=0.9)
    assert found == pytest.approx(followed.mean())


@pytest.mark.parametrize("weights", WEIGHTS)
def test_the_stationary_distribution_is_that_of_the_dense_chain(weights):
    model, kernels = fixed(weights)
    expected = np.linalg.matrix_power(kernels.mean(axis=0), 500)[0]
    assert bf.theory.stationary_distribution(model) == pytest.approx(expected)
    with pytest.raises(ValueError, match="end outside its terminal contexts"):
        bf.theory.stationary_distribution(fixed(weights, ending=True)[0])


def test_it_is_the_blocks_where_they_hold():
    train, test = (BLOCKS.simulate(500, 21, random_state=seed) for seed in (0, 1))
    decoder = bf.LatentStateDecoder(4, random_state=0).fit(train)
    model = bf.SmoothedMDP.from_counts(train, decoder)
    assert model.misfit < 0.002
    assert model.score(test) == pytest.approx(decoder.score(test), abs=0.005)
    assert model.score(test) > bf.SmoothedMDP.from_counts(train).score(test) + 0.1


def test_it_is_the_table_where_they_fail():
    walk = np.cumsum(np.random.default_rng(0).choice([-1, 1], 20_000)) % 50
    counts = bf.TransitionCounts.from_episodes(bf.Episodes.from_arrays(walk))
    model = bf.SmoothedMDP.from_counts(counts, np.arange(50) // 10)
    assert model.weights.alpha < 1e-3
    assert model.score(counts) == pytest.approx(np.log(0.5), abs=0.01)
    assert model.to_frame().probability.to_numpy() == pytest.approx(0.5, abs=0.2)
    assert pickle.loads(pickle.dumps(model)).score(counts) == model.score(counts)


def test_one_state_whose_contexts_differ_lowers_its_own_weight():
    truth = bf.generators.dirichlet_mdp(400, 20, 2, concentration=0.2, random_state=0)
    log = truth.simulate(1000, 21, random_state=0)
    model = bf.SmoothedMDP.from_counts(log, np.minimum(truth.decoding, 18))
    assert model.deltas[18] < 20 < 100 < model.deltas[:18].min()


def test_states_are_taken_by_id_and_bad_ones_are_refused():
    log = bf.Episodes.from_arrays([list("abcab")], [[0, 1, 0, 1]])
    model = bf.SmoothedMDP.from_counts(log.to_frame(), pd.Series({"c": 0, "b": 4, "z": 1}))
    assert model.decoding.tolist() == [2, 1, 0]
    with pytest.raises(ValueError, match="states must have shape"):
        bf.SmoothedMDP.from_counts(log, [0, 1])
    with pytest.raises(ValueError, match="none of the log's contexts"):
        bf.SmoothedMDP.from_counts(log, pd.Series({1: 0}))
    with pytest.raises(ValueError, match="pass actions too"):
        model.predict(["a"])
    with pytest.raises(ValueError, match="unknown id 'z'"):
        model.predict_proba(["z"], [0])
