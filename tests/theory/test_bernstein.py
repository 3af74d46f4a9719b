import numpy as np
import pytest
from scipy.stats import binom

import bmdp_fast as bf
from bmdp_fast import theory
from bmdp_fast.theory import bernstein
from bmdp_fast.theory.behaviour import Behaviour

MODEL = bf.generators.regular_mdp(12, 3, 2, eta=2, random_state=0)


@pytest.mark.parametrize("varying_function", [False, True])
@pytest.mark.parametrize("varying_policy", [False, True])
def test_the_constants_match_the_dense_chain(varying_policy, varying_function):
    rng, f = np.random.default_rng(0), MODEL.decoding
    policy = rng.dirichlet([1, 1], (4, 12) if varying_policy else 12)
    function = rng.normal(size=(5, 12) if varying_function else 12)
    kernels = MODEL.transitions[:, f][:, :, f] * MODEL.emissions
    chains = np.einsum("hxa,axy->hxy", np.broadcast_to(policy, (4, 12, 2)), kernels)
    values, laws = np.broadcast_to(function, (5, 12)), [MODEL.initial[None], *chains]
    eta = max((chains.max(axis=axis) / chains.min(axis=axis)).max() for axis in (1, 2))
    variance = max(
        (laws[start] @ values[h] ** 2 - (laws[start] @ values[h]) ** 2).max()
        for h in range(5)
        for start in range(h + 1)
    )
    present, mean = MODEL.initial, MODEL.initial @ values[0]
    for chain, row in zip(chains, values[1:], strict=True):
        present = present @ chain
        mean += present @ row
    bound = theory.bernstein_bound(MODEL, function, 7, episode_length=5, policy=policy)
    spread = 35 * variance * (1 + 2**0.5 * eta * (2 * eta - 1)) ** 2
    assert bound == pytest.approx((7 * mean, spread, (2 * eta - 1) * np.abs(values).max(), eta))
    assert theory.regularity(MODEL) < bound.eta <= theory.regularity(MODEL) ** 3


@pytest.mark.parametrize("varying_policy", [False, True])
def test_the_constants_over_several_steps_match_the_dense_chain(varying_policy):
    rng, f = np.random.default_rng(0), MODEL.decoding
    policy, values = rng.dirichlet([1, 1], (5, 12) if varying_policy else 12), rng.normal(size=12)
    kernels = MODEL.transitions[:, f][:, :, f] * MODEL.emissions
    chains = np.einsum("hxa,axy->hxy", np.broadcast_to(policy, (5, 12, 2)), kernels)
    first = MODEL.initial[None]
    laws = [first, first @ chains[0], first @ chains[0] @ chains[1]]
    laws += [chains[h] @ chains[h + 1] @ chains[h + 2] for h in range(3)]
    eta = max((law.max(axis) / law.min(axis)).max() for law in laws for axis in (0, 1))
    variance = max((law @ values**2 - (law @ values) ** 2).max() for law in laws)
    bound = theory.bernstein_bound(MODEL, values, 7, episode_length=6, policy=policy, steps=3)
    spread = 3 * 42 * variance * (1 + 2**0.5 * eta * (2 * eta - 1)) ** 2
    assert bound[1:] == pytest.approx((spread, 3 * (2 * eta - 1) * np.abs(values).max(), eta))


def test_a_zero_transition_leaves_a_bound_over_several_steps():
    ring = bf.BlockMDP((np.eye(4) + np.roll(np.eye(4), 1, axis=1)) / 2, np.arange(4))
    assert [theory.regularity(ring, steps=steps) for steps in (1, 2, 3)] == [np.inf, np.inf, 3]
    arguments = ring, [1, 0, 0, 0], 50
    radii = [
        theory.bernstein_bound(*arguments, episode_length=20, steps=steps).radius(0.05)
        for steps in (None, 1, 2, 4, 8, 16)
    ]
    assert radii[0] == min(radii[1:]) < radii[1] == np.inf
    table = theory.check_bernstein(*arguments, episode_length=20, random_state=0)
    assert table.holds.all()
    assert table.bound.max() < 1
    with pytest.raises(ValueError, match="steps"):
        theory.bernstein_bound(*arguments, episode_length=20, steps=21)


def test_tail_and_radius_are_inverses():
    bound = theory.BernsteinBound(mean=0, variance=10, magnitude=3, eta=1)
    assert bound.tail([0, 5]) == pytest.approx([1, np.exp(-25 / 30)])
    assert bound.tail(bound.radius([0.5, 1e-9])) == pytest.approx([0.5, 1e-9])
    with pytest.raises(ValueError, match="probability must lie strictly"):
        bound.radius(1)
    with pytest.raises(ValueError, match="deviation must not be negative"):
        bound.tail(-1)


@pytest.mark.parametrize("function", [[0, 1], [0, 0]])
def test_a_state_that_is_never_left_makes_the_bound_vacuous(function):
    model = bf.BlockMDP([[1, 0], [0.5, 0.5]], [0, 1])
    bound = theory.bernstein_bound(model, function, 5, episode_length=5)
    assert (bound.eta, bound.tail(3), bound.radius(0.1)) == (np.inf, 1, np.inf)
    table = theory.check_bernstein(
        model, function, 5, episode_length=5, n_trials=50, random_state=0
    )
    assert table.holds.all()
    assert table.notna().all(axis=None)


def test_the_empirical_tail_of_coin_tosses_is_binomial():
    coin, levels = bf.BlockMDP(np.full((2, 2), 0.5), [0, 1]), np.array([0, 3, 8, 13])
    table = theory.check_bernstein(
        coin, [0, 1], 10, episode_length=10, deviations=levels, n_trials=20_000, random_state=0
    )
    exact = binom.sf(50 + levels, 100, 0.5)
    assert ((table.low <= exact) & (exact <= table.high)).all()
    assert (table.high - table.low).max() < 0.03


def test_the_check_passes_the_theorem_and_fails_a_bound_made_too_tight():
    arguments = MODEL, MODEL.decoding == 0, 20
    honest = theory.check_bernstein(*arguments, episode_length=10, random_state=0)
    assert honest.holds.all()
    assert (honest.looseness > 5).all()
    # A quarter of the sum's real variance halves the true radius.
    tight = theory.BernsteinBound(0, honest.deviation[1] ** 2 / 4, 1, 1)
    table = theory.check_bernstein(*arguments, episode_length=10, bound=tight, random_state=0)
    assert not table.holds.all()
    assert table.looseness.min() < 1


def test_intervals_follow_confidence_and_trials():
    def width(**options):
        table = theory.check_bernstein(
            MODEL, MODEL.decoding, 2, episode_length=4, random_state=0, **options
        )
        return (table.high - table.low)[0]

    assert width(n_trials=100) > width() > width(confidence=0.5)


@pytest.mark.parametrize("shape", [(), (12,), (4, 12)])
def test_streamed_sums_match_stored_episodes(shape, monkeypatch):
    monkeypatch.setattr(bernstein, "STEPS_PER_CALL", 40)  # Trials now straddle the blocks.
    rng = np.random.default_rng(0)
    policy, function = rng.dirichlet([0.3, 0.3], shape) if shape else None, rng.normal(size=(5, 12))
    behaviour = Behaviour(MODEL, policy, 5)
    sums = bernstein.simulate_sums(behaviour, function, 3, 20_000, False, 0, 1)
    log = MODEL.simulate(60_000, 5, policy=policy, random_state=1)
    stored = function[np.arange(5), log.contexts.reshape(-1, 5)].reshape(-1, 15).sum(axis=1)
    assert sums.mean() == pytest.approx(stored.mean(), abs=0.04 * stored.std())
    assert sums.std() == pytest.approx(stored.std(), rel=0.03)
    assert np.array_equal(
        sums, bernstein.simulate_sums(behaviour, function, 3, 20_000, False, 0, 2)
    )
