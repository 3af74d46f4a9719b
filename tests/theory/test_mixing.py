import numpy as np
import pytest
from scipy.spatial.distance import pdist

import bmdp_fast as bf
from bmdp_fast import theory
from bmdp_fast.theory import mixing


def context_chain(model, chances):
    f = model.decoding
    return np.einsum("xa,axy->xy", chances, model.transitions[:, f][:, :, f] * model.emissions)


@pytest.mark.parametrize("n_states", [3, 12])
@pytest.mark.parametrize("kind", ["uniform", "codes", "chances"])
def test_dobrushin_matches_the_dense_chain(kind, n_states, monkeypatch):
    monkeypatch.setattr(mixing, "BLOCK_ROWS", 16)
    rng, model = (
        np.random.default_rng(0),
        bf.generators.dirichlet_mdp(90, n_states, 3, random_state=0),
    )
    codes, chances = rng.integers(3, size=90), rng.dirichlet(np.ones(3), 90)
    policy, dense = {
        "uniform": (None, np.full((90, 3), 1 / 3)),
        "codes": (codes, np.eye(3)[codes]),
        "chances": (chances, chances),
    }[kind]
    expected = pdist(context_chain(model, dense), "cityblock").max() / 2
    assert theory.dobrushin_coefficient(model, policy) == pytest.approx(expected)


@pytest.mark.parametrize("worst_case", [False, True])
@pytest.mark.parametrize("distance", [0.25, 1e-3])
def test_mixing_time_matches_the_dense_chain(distance, worst_case):
    rng = np.random.default_rng(1)
    p = 0.97 * np.eye(3) + 0.03 * rng.dirichlet(np.ones(3), (2, 3))
    model = bf.BlockMDP(p, np.arange(9) % 3, initial=[0.7, 0.3] + [0] * 7)
    policy = rng.dirichlet(np.ones(2), 9)
    chain = context_chain(model, policy)
    limit = np.linalg.matrix_power(chain, 2**14)[0]
    rows, steps = (chain if worst_case else model.initial[None] @ chain), 1
    while np.abs(rows - limit).sum(axis=1).max() / 2 > distance:
        rows, steps = rows @ chain, steps + 1
    assert theory.mixing_time(model, policy, distance=distance, worst_case=worst_case) == steps


def test_periodic_and_disconnected_chains():
    assert theory.mixing_time(bf.BlockMDP([[0, 1], [1, 0]], [0, 1], initial=[1, 0])) == np.inf
    apart = bf.BlockMDP(np.eye(2), [0, 1])
    assert theory.mixing_time(apart) == 1
    assert theory.mixing_time(apart, worst_case=True) == np.inf
    assert theory.dobrushin_coefficient(apart) == 1


@pytest.mark.parametrize("seed", range(3))
def test_proposition_5(seed):
    model = bf.generators.regular_mdp(40, 4, 2, eta=3, random_state=seed)
    eta = theory.regularity(model)
    assert theory.dobrushin_coefficient(model) <= 1 - eta**-2
    assert theory.mixing_time(model, worst_case=True) <= 2 * eta**2
