import itertools

import numpy as np
import pytest

import bmdp_fast as bf
from bmdp_fast import theory
from bmdp_fast.theory import structure

P = np.array([[0.6, 0.4], [0.4, 0.6]])


@pytest.mark.parametrize(
    ("model", "eta"),
    [
        (bf.BlockMDP(P, [0, 1]), 1.5),
        (bf.BlockMDP(P, [0, 0, 0, 1]), 3),
        (bf.BlockMDP(P, [0, 0, 1, 1], [0.8, 0.2, 0.5, 0.5]), 4),
        (bf.BlockMDP([[0.9, 0.1], [0.9, 0.1]], [0, 1]), 9),
        (bf.BlockMDP([[0.6, 0.2, 0.2], [0.1, 0.45, 0.45], [0.4, 0.3, 0.3]], [0, 1, 2]), 6),
        (bf.BlockMDP([[1, 0], [1, 0]], [0, 1]), np.inf),
    ],
)
def test_regularity_is_the_largest_ratio(model, eta):
    assert theory.regularity(model) == pytest.approx(eta)


def test_separability_compares_backward_probabilities():
    model = bf.generators.dirichlet_mdp(8, 4, 3, random_state=0)
    backward = model.transitions / model.transitions.sum(axis=(0, 1))
    pairs = itertools.combinations(range(4), 2)
    gamma = min(np.abs(backward[..., s] - backward[..., t]).sum() for s, t in pairs)
    assert theory.separability(model) == pytest.approx(gamma)
    assert theory.separability(bf.BlockMDP([[1, 0], [1, 0]], [0, 1])) == 0


def test_a_positive_rate_does_not_need_separability():
    rows = [[0.1, 0.1, 0.8], [0.4, 0.4, 0.2], [0.25, 0.25, 0.5]]
    model = bf.BlockMDP(rows, np.arange(30) % 3)
    assert theory.separability(model) == pytest.approx(0)
    assert theory.rate_function(model, episode_length=10).min() > 0.01


def test_controllability_is_the_best_corner(monkeypatch):
    model = bf.generators.dirichlet_mdp(6, 6, 3, random_state=0)
    corners = itertools.product([-1, 1], repeat=6)
    best = max(np.ptp(model.transitions @ corner, axis=0).mean() for corner in corners)
    assert theory.controllability(model) == pytest.approx(best)
    assert theory.controllability(bf.BlockMDP(P, [0, 1])) == 0
    monkeypatch.setattr(structure, "MAX_EXACT_STATES", 5)
    with pytest.warns(UserWarning, match="lower bound"):
        assert theory.controllability(model) == pytest.approx(best)
