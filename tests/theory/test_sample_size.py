import numpy as np
import pytest

import bmdp_fast as bf
from bmdp_fast import theory


def genie_error(model, episodes):
    """Label each context by Bayes' rule, knowing the transitions and all the other labels."""
    (x, a, y), p, f = episodes.transitions(), model.transitions, model.decoding
    flow = np.zeros(p.shape[:2])
    np.add.at(flow, (a, f[x]), 1)
    backward = p / np.einsum("as,ast->t", flow, p)
    scores = np.tile(np.log(np.bincount(f)), (len(f), 1))
    np.add.at(scores, x, np.log(p[a, :, f[y]]))
    np.add.at(scores, y, np.log(backward[a, f[x]]))
    scores += 1e-9 * np.random.default_rng(0).random(scores.shape)
    return np.mean(scores.argmax(axis=1) != f)


N = 20_000
SKEWED = np.random.default_rng(0).dirichlet([1, 1, 1], N)
CASES = {
    "symmetric": (lambda: bf.generators.symmetric_mdp(N, random_state=0), None, 21),
    "short": (lambda: bf.generators.symmetric_mdp(N, random_state=0), None, 2),
    "policy": (lambda: bf.generators.symmetric_mdp(N, random_state=0), SKEWED, 21),
    "zipf": (lambda: bf.generators.dirichlet_mdp(N, 6, 3, zipf=0.5, random_state=1), None, 11),
    "uneven": (lambda: bf.BlockMDP([[0.7, 0.3], [0.4, 0.6]], np.arange(N) % 4 == 0), None, 11),
}


@pytest.mark.parametrize("error", [0.05, 0.01])
@pytest.mark.parametrize("case", CASES)
def test_a_log_of_the_advised_size_has_the_error(case, error):
    make, policy, length = CASES[case]
    model = make()
    needed = theory.episodes_needed(model, error, episode_length=length, policy=policy)
    episodes = model.simulate(needed, length, policy=policy, random_state=0)
    assert genie_error(model, episodes) == pytest.approx(error, rel=0.25)


def test_the_answer_is_the_least_and_respects_theorem_1():
    model = bf.generators.regular_mdp(600, 3, 2, random_state=0)
    needed = theory.episodes_needed(model, 0.02, episode_length=10)
    errors = [
        theory.expected_error(model, size, episode_length=10) for size in (needed - 1, needed)
    ]
    assert errors[0] > 0.02 >= errors[1]
    assert theory.error_lower_bound(model, needed, episode_length=10) < errors[1]


def test_states_that_look_alike_are_refused():
    model = bf.BlockMDP(np.full((3, 3), 1 / 3), np.arange(300) % 3)
    assert theory.expected_error(model, 10**9, episode_length=5) == pytest.approx(2 / 3)
    with pytest.raises(ValueError, match="states look alike"):
        theory.episodes_needed(model, 0.1, episode_length=5)


def test_with_impossible_moves_only_unvisited_contexts_are_wrong():
    model = bf.BlockMDP(np.eye(2), np.arange(1000) % 2)
    assert theory.expected_error(model, 200, episode_length=10) == pytest.approx(np.exp(-2) / 2)
    assert theory.episodes_needed(bf.BlockMDP([[1.0]], [0, 0]), 0.01, episode_length=5) == 1
