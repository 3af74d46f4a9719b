import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning

import bmdp_fast as bf
from bmdp_fast.linalg import multigrid
from bmdp_fast.planning import bellman

N, A = 24, 3


def make(kind, seed=0):
    """Return a model, and its dense kernels [a, x, y]."""
    rng = np.random.default_rng(seed)
    initial, terminal = rng.dirichlet(np.ones(N)), [2, 5] if "terminal" in kind else []
    if "block" in kind:
        base = bf.generators.dirichlet_mdp(N, 4, A, zipf=0.5, random_state=seed)
        f = base.decoding
        kernels = base.transitions[:, f][:, :, f] * base.emissions
        model = bf.BlockMDP(
            base.transitions, f, base.emissions, initial, terminal_contexts=terminal
        )
    else:
        kernels = rng.random((A, N, N)) * (rng.random((A, N, N)) < 0.08)
        kernels /= np.maximum(kernels.sum(axis=2, keepdims=True), 1e-300)
        fallback = rng.dirichlet(np.ones(N))
        model = bf.TabularMDP(kernels, initial, fallback=fallback, terminal_contexts=terminal)
        kernels[kernels.sum(axis=2) == 0] = fallback
    return model, kernels


def dense_values(model, kernels, rewards, discount, chances=None):
    values = np.zeros(N)
    for step in reversed(range(len(rewards))):
        table = rewards[step] + discount * (kernels @ values).T
        values = table.max(axis=1) if chances is None else (table * chances[step]).sum(axis=1)
        values[model.terminal_contexts] = 0
    return values


KINDS = ["block", "block terminal", "tabular", "tabular terminal"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("discount", [None, 0.8])
def test_finite_horizon_plans_match_dense_induction(kind, discount):
    model, kernels = make(kind)
    rewards = np.random.default_rng(1).normal(size=(7, N, A))
    found = bf.plan(model, rewards, horizon=7, discount=discount)
    best = dense_values(model, kernels, rewards, discount or 1)
    assert found.values == pytest.approx(best)
    assert found.value == pytest.approx(model.initial @ best)
    followed = dense_values(model, kernels, rewards, discount or 1, np.eye(A)[found.policy])
    assert followed == pytest.approx(best)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("discount", [0, 0.9])
@pytest.mark.parametrize("dense_side", [0, 200])
def test_discounted_plans_match_value_iteration(kind, discount, dense_side, monkeypatch):
    monkeypatch.setattr(multigrid, "DENSE_SIDE", dense_side or 4)
    monkeypatch.setattr(bellman, "DENSE_SIDE", dense_side or 4)
    model, kernels = make(kind)
    rewards = np.random.default_rng(1).normal(size=(N, A))
    found = bf.plan(model, rewards, discount=discount)
    best = dense_values(model, kernels, [rewards] * 300, discount)
    assert found.converged
    assert found.values == pytest.approx(best)
    followed = dense_values(
        model, kernels, [rewards] * 300, discount, [np.eye(A)[found.policy]] * 300
    )
    assert followed == pytest.approx(best)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["uniform", "codes", "chances", "step codes", "step chances"])
def test_policies_of_every_form_are_evaluated(kind, form):
    (model, kernels), rng = make(kind), np.random.default_rng(2)
    rewards, shape = rng.normal(size=(N, A)), (5, N) if "step" in form else (N,)
    policy = rng.integers(A, size=shape) if "codes" in form else rng.dirichlet(np.ones(A), shape)
    chances = np.eye(A)[policy] if "codes" in form else policy
    if form == "uniform":
        policy, chances = None, 1 / A
    for steps, options in [(5, {"horizon": 5}), (300, {"discount": 0.9})][: 3 - len(shape)]:
        stages = np.broadcast_to(chances, (steps, N, A))
        values = dense_values(model, kernels, [rewards] * steps, options.get("discount", 1), stages)
        value = bf.evaluate_policy(model, policy, rewards, **options)
        assert value == pytest.approx(model.initial @ values)


def test_sweeps_leave_one_exact_solve_on_a_table_that_mixes_fast():
    rng, n = np.random.default_rng(0), 500
    kernels = [
        sp.csr_array((np.full(4 * n, 0.25), (np.arange(n).repeat(4), rng.integers(n, size=4 * n))))
        for _ in range(A)
    ]
    kernels = [sp.csr_array((k.data, k.indices, k.indptr), shape=(n, n)) for k in kernels]
    rewards = rng.random((n, A))
    found = bf.plan(bf.TabularMDP(kernels), rewards, discount=0.999)
    best = np.max([rewards[:, a] + 0.999 * kernels[a] @ found.values for a in range(A)], axis=0)
    assert found.values == pytest.approx(best, abs=1e-8)
    assert found.n_iter == 1


def test_a_distant_reward_is_found_in_few_iterations(monkeypatch):
    n = 2000
    moves = [np.clip(np.arange(n) + move, 0, n - 1) for move in (-1, 1)]
    corridor = bf.TabularMDP([sp.eye_array(n, format="csr")[to] for to in moves])
    rewards = np.arange(n) == n - 1
    found = bf.plan(corridor, rewards, discount=0.999)
    assert found.values == pytest.approx(0.999 ** np.arange(n)[::-1] / 0.001)
    assert found.n_iter < 25
    monkeypatch.setattr(bellman, "MAX_ITERATIONS", 2)
    with pytest.warns(ConvergenceWarning, match="still improving"):
        assert not bf.plan(corridor, rewards, discount=0.999).converged


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [0, 1e-200, 1e200])
def test_ties_and_extreme_scales_converge(kind, scale):
    model, _ = make(kind)
    unit = bf.plan(model, np.ones(N), discount=0.999999)
    found = bf.plan(model, np.full(N, scale), discount=0.999999)
    assert found.converged
    assert found.value == pytest.approx(scale * unit.value, rel=1e-6, abs=0)


def test_many_rewards_give_the_same_plans_as_one_by_one():
    model, _ = make("block terminal")
    rewards = np.random.default_rng(0).random((4, N, A))
    plans = bf.plan_many(model, rewards, horizon=4, n_jobs=2)
    for found, table in zip(plans, rewards, strict=True):
        assert np.array_equal(found.policy, bf.plan(model, table, horizon=4).policy)
    with pytest.raises(TypeError, match="For a single one use plan"):
        bf.plan_many(model, pd.DataFrame(rewards[0]), horizon=4)


def test_frames_are_aligned_by_id_and_plans_answer_by_id():
    model = bf.BlockMDP(
        np.ones((2, 1, 1)),
        [0, 0, 0],
        terminal_contexts=["end"],
        context_ids=["a", "b", "end"],
        action_ids=[7, 10**12],
    )
    rewards = pd.DataFrame({10**12: [0, 9, 2], 3: [5, 5, 5], 7: [1, 9, 0]}, index=["b", "z", "a"])
    found = bf.plan(model, rewards, horizon=2)
    assert found.act(["b", "a"], step=1).tolist() == [7, 10**12]
    assert found.to_frame().to_numpy().tolist() == [
        [step, *row] for step in (0, 1) for row in (("a", 10**12), ("b", 7))
    ]
    assert bf.evaluate_policy(model, found, rewards, horizon=2) == found.value
    with pytest.raises(ValueError, match="planned for other context_ids"):
        bf.evaluate_policy(
            bf.BlockMDP(model.transitions, model.decoding), found, [0, 0, 0], horizon=2
        )
    assert bf.plan(model, pd.Series({"b": 3, "a": 0}), horizon=1).values.tolist() == [0, 3, 0]
    with pytest.raises(ValueError, match=r"rewards\.index lacks the context 'b'"):
        bf.plan(model, rewards.drop("b"), horizon=2)
    with pytest.raises(ValueError, match="unknown id 'z'"):
        found.act(["z"])
    with pytest.raises(ValueError, match="step must be at most 1"):
        found.act(["a"], step=2)


def test_plans_are_immutable_and_pickle():
    found = pickle.loads(pickle.dumps(bf.plan(make("block")[0], np.ones(N), horizon=2)))
    assert found.value == pytest.approx(2)
    assert not found.policy.flags.writeable
    assert "not been checked" in str(found)


@pytest.mark.parametrize(
    ("rewards", "options", "message"),
    [
        (np.ones((N, A)), {}, "Give horizon"),
        (np.ones((N, A)), {"discount": 1}, "discount must be at most"),
        (np.ones((N, A)), {"discount": -0.1}, "discount must be a finite number"),
        (np.ones((N, A)), {"horizon": 0}, "horizon must be at least 1"),
        (np.ones((N, A)), {"horizon": 10**10}, "more than 2\\^32"),
        (np.ones((A, N)), {"horizon": 2}, "rewards must have shape"),
        (np.ones((2, N, A)), {"discount": 0.5}, "needs a horizon"),
        (np.full((2, N, A), np.nan), {"horizon": 2}, r"rewards\[1\] must be finite"),
        (np.ones((N, A)), {"horizon": 2, "min_count": 3}, "Pass counts"),
    ],
)
def test_bad_arguments(rewards, options, message):
    with pytest.raises(ValueError, match=message):
        bf.plan(make("block")[0], rewards, **options)


def test_a_decoder_is_not_a_model():
    with pytest.raises(TypeError, match="keeps its own in model_"):
        bf.plan(bf.LatentStateDecoder(), [1], horizon=1)
