import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast import theory

N, STATES = 8, np.arange(8) % 2
REWARDS = np.random.default_rng(0).random((N, 2))
# Contexts of one state end with different chances, by action too, and one pair always ends.
ENDINGS = np.column_stack([np.linspace(0.02, 0.5, N), np.linspace(0.3, 0.05, N)])
ENDINGS[2, 1] = 1
KERNEL = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.2, 0.8], [0.7, 0.3]]])
TABLE = KERNEL[:, STATES][:, :, STATES] / 4
GOING = TABLE * (1 - ENDINGS.T[:, :, None])
POLICY = np.eye(2)[np.arange(N) // 4] * 0.8 + 0.1
MODELS = {
    "blocks": bf.BlockMDP(KERNEL, STATES, endings=ENDINGS),
    "table": bf.TabularMDP(TABLE, endings=pd.DataFrame(ENDINGS)[::-1]),
}


def true_value(policy, horizon=3000, discount=1.0):
    """Return the value of a policy [x, a], or the best value if it is None."""
    values = np.zeros(N)
    for _ in range(horizon):
        table = REWARDS + discount * (GOING @ values).T
        values = table.max(axis=1) if policy is None else (table * policy).sum(axis=1)
    return values.mean()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("criterion", [{"horizon": 4}, {"discount": 0.9}, {"discount": 1.0}])
def test_values_and_plans_allow_for_endings(kind, criterion):
    value = bf.evaluate_policy(MODELS[kind], POLICY, REWARDS, **criterion)
    assert value == pytest.approx(true_value(POLICY, **criterion))
    best = bf.plan(MODELS[kind], REWARDS, **criterion)
    assert best.value == pytest.approx(true_value(None, **criterion))


def test_contexts_of_a_state_still_pool_their_counts():
    log = bf.Episodes.from_arrays([[0, 1]] * 9 + [[2, 1]], [[1]] * 9 + [[0]], n_contexts=N)
    rewards = np.tile([9.0, 0.0], (N, 1))
    found = bf.plan(MODELS["blocks"], rewards, discount=0.5, counts=log, min_count=5)
    assert found.policy.tolist() == [1, 0] * 4


def test_simulation_and_occupancy_allow_for_endings():
    model = MODELS["blocks"]
    log = model.simulate(20_000, 5, policy=POLICY, random_state=0)
    sources, actions, _ = log.transitions()
    assert REWARDS[sources, actions].sum() / len(log) == pytest.approx(true_value(POLICY, 4), 0.01)
    going = np.linalg.matrix_power(np.einsum("xa,axy->xy", POLICY, GOING), 4).sum() / N
    assert log.terminated.mean() == pytest.approx(1 - going, abs=0.01)
    seen = np.bincount(2 * sources + actions).reshape(N, 2) / len(sources)
    assert theory.occupancy(model, POLICY, episode_length=5) == pytest.approx(seen, abs=0.004)


def test_the_environment_ends_by_chance():
    environment = pytest.importorskip("bmdp_fast.integrations.gym").BlockMDPEnv
    env = environment(bf.BlockMDP(np.ones((2, 1, 1)), [0], endings=[[0.25, 0]]), [[1, 1]])
    env.reset(seed=0)
    assert np.mean([env.step(0)[2] for _ in range(1000)]) == pytest.approx(0.25, abs=0.04)
    assert not any(env.step(1)[2] for _ in range(100))


@pytest.mark.parametrize(
    "ask",
    [
        theory.stationary_distribution,
        theory.mixing_time,
        theory.implied_timescales,
        lambda model: theory.expected_error(model, 100, episode_length=5),
    ],
)
def test_what_only_an_endless_chain_has_is_refused(ask):
    with pytest.raises(ValueError, match="without_endings"):
        ask(MODELS["blocks"])
    np.testing.assert_equal(
        ask(MODELS["blocks"].without_endings()), ask(bf.BlockMDP(KERNEL, STATES))
    )


@pytest.mark.parametrize(
    ("endings", "message"), [([0.5] * 3, "shape"), ([2] * N, "chances"), ([-1] * N, "probabil")]
)
def test_bad_endings_are_named(endings, message):
    with pytest.raises(ValueError, match=message):
        bf.BlockMDP(KERNEL, STATES, endings=endings)


@pytest.mark.parametrize("kind", [*MODELS, "by context"])
def test_endings_are_stored(kind, tmp_path):
    model = MODELS.get(kind) or bf.BlockMDP(KERNEL, STATES, endings=ENDINGS[:, 0])
    bf.save(model, tmp_path / "model.bmdp")
    assert np.array_equal(bf.load(tmp_path / "model.bmdp").endings, model.endings)


@pytest.fixture(scope="module")
def flagged():
    """A log with some episodes cut off, in which those that end show one and the same context."""
    frame = MODELS["blocks"].simulate(60_000, 7, random_state=0).to_frame()
    frame.loc[frame.terminated, "context"] = 0
    return frame


ROUTES = {
    "table": bf.TabularMDP.from_counts,
    "table of chunks": lambda log: bf.TabularMDP.from_counts(
        bf.read_counts(log, chunk_size=99_999)
    ),
    "smoothed": lambda log: bf.SmoothedMDP.from_counts(log),
    "smoothed counts": lambda log: bf.SmoothedMDP.from_counts(bf.read_counts(log)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_flagged_endings_give_the_true_value(route, flagged):
    model = ROUTES[route](flagged)
    value = bf.evaluate_policy(model, POLICY, REWARDS, discount=1)
    assert value == pytest.approx(true_value(POLICY), rel=0.03)
    with pytest.raises(ValueError, match="without_endings"):
        theory.stationary_distribution(model)
    shares = theory.stationary_distribution(model.without_endings(), np.zeros(N, int))
    assert shares == pytest.approx(np.where(STATES, 1 / 12, 1 / 6), abs=0.015)


@pytest.mark.parametrize("n_exits", [1, 150])
@pytest.mark.parametrize("route", ROUTES)
def test_dead_ends_give_the_true_value(route, n_exits):
    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.4, 6000)
    pages = [[*rng.integers(3, size=n), 3 + at % n_exits] for at, n in enumerate(lengths)]
    model = ROUTES[route](bf.Episodes.from_arrays(pages).to_frame())
    value = bf.evaluate_policy(model, None, np.ones(3 + n_exits), discount=1)
    assert value == pytest.approx(lengths.mean(), rel=0.02)


def test_a_pair_that_was_never_tried_ends_as_often_as_the_others():
    log = bf.Episodes.from_arrays([[0, 0, 0, 0, 0]], [[0] * 4], n_actions=2, terminated=True)
    model = bf.TabularMDP.from_counts(log)
    assert bf.evaluate_policy(model, [1], [1], discount=1) == pytest.approx(4)
    assert model.to_frame().ending.tolist() == [0.25]
