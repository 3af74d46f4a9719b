import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import rel_entr

import bmdp_fast as bf
from bmdp_fast import theory

STICKY, FLAT = np.array([[2, 1], [1, 2]]) / 3, np.full((2, 2), 0.5)


def equation_28(model, chances, x, j, c):
    """Build the altered model, run it context by context, and add up the terms."""
    p, f, q = model.transitions, model.decoding.copy(), model.emissions.copy()
    i, own = f[x], q[x]
    q[f == i] /= 1 - own
    q[f == j] *= 1 - c * own
    f[x], q[x] = j, c * own
    present, m = model.initial, np.zeros((model.n_states, model.n_actions))
    for stage in chances:
        cells = np.eye(model.n_states)[f].T @ (present[:, None] * stage)
        m += cells / len(chances)
        present = np.einsum("sa,ast->t", cells, p)[f] * q
    moved, kept = c * own * p[:, :, j].T, own * p[:, :, i].T
    arrivals = m * (rel_entr(moved, kept) + rel_entr(1 - moved, 1 - kept))
    return len(f) * (arrivals.sum() + c * own * m[j] @ rel_entr(p[:, j], p[:, i]).sum(axis=1))


def slow_rate(model, chances, x):
    top = -np.log(model.emissions[x]) - 1e-9
    return min(
        minimize_scalar(
            lambda log_c, j=j: equation_28(model, chances, x, j, np.exp(log_c)),
            bounds=(-15, top),
            options={"xatol": 1e-8},
        ).fun
        for j in range(model.n_states)
        if j != model.decoding[x]
    )


def instance(n, seed):
    base = bf.generators.dirichlet_mdp(n, 3, 2, zipf=0.7, random_state=seed)
    initial = np.random.default_rng(seed).dirichlet(np.ones(n))
    return bf.BlockMDP(base.transitions, base.decoding, base.emissions, initial)


def policies(kind, n, n_steps, rng):
    """Return a policy as the package takes it, and as probabilities [h, x, a]."""
    if kind == "uniform":
        return None, np.full((n_steps, n, 2), 0.5)
    shape = (n_steps, n) if "step" in kind else (n,)
    policy = rng.integers(2, size=shape) if "codes" in kind else rng.dirichlet([1, 1], shape)
    if "shared" in kind:
        policy = np.repeat(policy[..., :1, :], n, axis=-2)
    chances = np.eye(2)[policy] if "codes" in kind else policy
    return policy, np.broadcast_to(chances, (n_steps, n, 2))


KINDS = ["uniform", "chances", "codes", "step chances", "step codes", "shared step"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "length"), [(9, 2), (12, 6), (150, 4), (9, 60)])
def test_small_models_match_equation_28(kind, n, length):
    model = instance(n, n + length)
    policy, chances = policies(kind, n, length - 1, np.random.default_rng(n))
    rates = theory.rate_function(model, episode_length=length, policy=policy)
    chosen = np.argsort(model.emissions)[[0, n // 2, -1]]
    assert rates[chosen] == pytest.approx([slow_rate(model, chances, x) for x in chosen], rel=1e-4)


@pytest.mark.parametrize(("kind", "tolerance"), [("uniform", 1e-7), ("step codes", 2e-4)])
def test_the_series_for_rare_contexts_matches_equation_28(kind, tolerance):
    model = instance(20_000, 0)
    policy, chances = policies(kind, 20_000, 3, np.random.default_rng(0))
    rates = theory.rate_function(model, episode_length=4, policy=policy)
    chosen = [model.emissions.argmin(), np.abs(model.emissions - 8e-5).argmin()]
    chosen.append(model.emissions.argmax())
    expected = [slow_rate(model, chances, x) for x in chosen]
    assert rates[chosen] == pytest.approx(expected, rel=tolerance)
    threaded = theory.rate_function(model, episode_length=4, policy=policy, n_jobs=2)
    assert np.array_equal(rates, threaded)


def test_the_examples_of_appendix_d():
    separable = bf.BlockMDP([STICKY, FLAT], [0, 1] * 5)
    assert theory.rate_function(separable, episode_length=10) == pytest.approx(0.21942, abs=1e-5)
    assert not theory.rate_function(bf.BlockMDP([FLAT, FLAT], [0, 1] * 5), episode_length=10).any()
    assert not theory.rate_function(separable, episode_length=10, policy=np.ones(10, int)).any()


@pytest.mark.parametrize("n", [10, 40_000])
def test_impossible_moves_give_infinite_rates(n):
    model = bf.BlockMDP([np.eye(2), STICKY], np.arange(n) % 2)
    assert np.isposinf(theory.rate_function(model, episode_length=5)).all()
    assert theory.error_lower_bound(model, 10, episode_length=5) == 0
    assert theory.model_rate(model, 10, episode_length=5) == np.inf
    # An action that is never played proves nothing.
    unplayed = theory.rate_function(model, episode_length=5, policy=np.ones(n, int))
    alone = theory.rate_function(bf.BlockMDP(STICKY, model.decoding), episode_length=5)
    assert unplayed == pytest.approx(alone)


def test_lone_silent_and_terminal_contexts():
    assert np.isposinf(theory.rate_function(bf.BlockMDP([[1.0]], [0, 0]), episode_length=3)).all()
    model = bf.BlockMDP(
        STICKY, [0, 0, 0, 1, 1, 1], [0, 0.5, 0.5, 0.2, 0.4, 0.4], terminal_contexts=3
    )
    rates = theory.rate_function(model, episode_length=5)
    assert rates[0] == 0
    assert rates[3] == np.inf
    assert (np.isfinite(rates[[1, 2, 4, 5]]) & (rates[[1, 2, 4, 5]] > 0)).all()


@pytest.mark.parametrize("seed", range(30))
def test_sparse_models_never_give_nan(seed):
    rng = np.random.default_rng(seed)
    p = (
        rng.random((2, 3, 3)) * (rng.random((2, 3, 3)) < 0.5)
        + np.eye(3)[rng.integers(3, size=(2, 3))]
    )
    initial = np.eye(8)[0] if seed % 2 else None
    model = bf.BlockMDP(p / p.sum(axis=2, keepdims=True), np.arange(8) % 3, initial=initial)
    policy = rng.integers(2, size=8) if seed % 3 else None
    assert (theory.rate_function(model, episode_length=4, policy=policy) >= 0).all()
    assert 0 <= theory.expected_error(model, 10, episode_length=4, policy=policy) <= 1


def test_theorem_1_is_the_mean_of_the_contexts_bounds():
    model = bf.generators.regular_mdp(60, 3, 2, random_state=0)
    rates = theory.rate_function(model, episode_length=10)
    bound = np.exp(-500 / 60 * rates).mean() / (2 * theory.regularity(model) * 3)
    assert theory.error_lower_bound(model, 50, episode_length=10) == pytest.approx(bound)
    assert theory.model_rate(model, 10**12, episode_length=10) == pytest.approx(rates.min())


def test_bad_arguments():
    model = bf.BlockMDP(STICKY, [0, 1] * 2)
    with pytest.raises(ValueError, match="episode_length must be at least 2"):
        theory.rate_function(model, episode_length=1)
    with pytest.raises(TypeError, match="model must be a BlockMDP"):
        theory.rate_function(bf.TabularMDP(STICKY), episode_length=3)
    with pytest.raises(ValueError, match="policy must have shape"):
        theory.rate_function(model, episode_length=3, policy=np.zeros((3, 4), int))
