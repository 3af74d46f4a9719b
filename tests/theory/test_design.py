import numpy as np
import pytest
from scipy.optimize import approx_fprime

import bmdp_fast as bf
from bmdp_fast import theory
from bmdp_fast.theory.design import _DesignProblem


def test_the_one_telling_action_multiplies_the_rate():
    p = np.full((8, 2, 2), 0.5)
    p[5] = [[0.6, 0.4], [0.4, 0.6]]
    model = bf.BlockMDP(p, np.arange(1000) % 2)
    policy = theory.exploration_policy(model, episode_length=20)
    assert policy[:, 5].min() > 0.999
    best, uniform = (
        theory.rate_function(model, episode_length=20, policy=p) for p in (policy, None)
    )
    assert (best > 7 * uniform).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n_episodes", [None, 3000])
def test_no_other_policy_on_the_states_has_a_higher_rate(seed, n_episodes):
    model = bf.generators.dirichlet_mdp(900, 3, 3, zipf=0.2, random_state=seed)
    best = theory.exploration_policy(model, n_episodes, episode_length=8)

    def rate(policy):
        return theory.model_rate(model, n_episodes or 10**9, episode_length=8, policy=policy)

    others = np.random.default_rng(seed).dirichlet(np.full(3, 0.3), (8, 3))[:, model.decoding]
    rivals = [None, *others, *(0.8 * best + 0.2 * other for other in others)]
    assert rate(best) > 0.995 * max(map(rate, rivals))
    adaptive = theory.adaptive_rate(model, n_episodes, episode_length=8)
    assert adaptive == pytest.approx(rate(best), rel=1e-3)


def test_the_gradient_is_right():
    problem = _DesignProblem(
        bf.generators.dirichlet_mdp(80, 4, 3, zipf=0.5, random_state=0), 6, rarest_only=False
    )
    roots = np.random.default_rng(0).uniform(0.5, 1.5, 12)
    numerical = approx_fprime(roots, lambda point: problem.loss(point, 500)[0])
    assert problem.loss(roots, 500)[1] == pytest.approx(numerical, abs=1e-5)


def test_degenerate_models_get_a_policy():
    flat = bf.BlockMDP(np.full((2, 2, 2), 0.5), [0, 1] * 5)
    assert theory.exploration_policy(flat, episode_length=5) == pytest.approx(0.5)
    sharp = bf.BlockMDP([np.eye(2), np.full((2, 2), 0.5)], [0, 1] * 5)
    assert theory.exploration_policy(sharp, episode_length=5)[:, 0].min() > 0.9
    ending = bf.BlockMDP(sharp.transitions, sharp.decoding, terminal_contexts=[0])
    assert theory.exploration_policy(ending, episode_length=5).sum(axis=1) == pytest.approx(1)
