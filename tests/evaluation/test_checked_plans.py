import numpy as np
import pytest

import bmdp_fast as bf

TRUTH = bf.generators.dirichlet_mdp(300, 4, 5, random_state=0)
REWARDS = (TRUTH.decoding == 0)[:, None] + 0.1 * np.random.default_rng(0).random((300, 5))


def test_a_true_model_is_believed_and_the_error_is_calibrated():
    plans = [
        bf.plan(TRUTH, REWARDS, discount=0.9, held_out=TRUTH.simulate(100, 11, random_state=seed))
        for seed in range(40)
    ]
    scores = np.array([(p.held_out_value - p.value) / p.held_out_error for p in plans])
    assert abs(scores.mean()) < 0.6
    assert 0.7 < scores.std() < 1.4
    assert sum(bool(p.doubts) for p in plans) <= 4
    assert max(p.misfit for p in plans) < 0.01
    uniform = bf.evaluate_policy(TRUTH, None, REWARDS, discount=0.9)
    assert np.mean([p.logged_value for p in plans]) == pytest.approx(uniform, rel=0.03)


@pytest.mark.parametrize("options", [{"horizon": 10}, {"discount": 0.9}])
def test_a_table_fitted_to_noise_is_caught(options):
    train, test = (TRUTH.simulate(size, 11, random_state=size) for size in (600, 20_000))
    found = bf.plan(bf.TabularMDP.from_counts(train), REWARDS, held_out=test, **options)
    real = bf.evaluate_policy(TRUTH, found.policy, REWARDS, **options)
    assert found.value > 1.3 * real
    assert found.held_out_value == pytest.approx(real, rel=0.08)
    assert "NOT to be trusted" in str(found)
    assert found.misfit is None


def test_confounding_within_a_state_is_caught():
    """Actions do nothing, but action 1 is logged mostly in the contexts that do well."""
    healthy = np.arange(42) < 20
    rows = [[0.7, 0, 0.3, 0], [0, 0.7, 0.1, 0.2], [0, 0, 1, 0], [0, 0, 0, 1]]
    first = np.append(np.full(40, 1 / 40), [0, 0])
    states = np.append(~healthy[:40], [2, 3])
    truth = bf.BlockMDP([rows, rows], states, initial=first, terminal_contexts=[40, 41])
    habit = np.where(healthy[:, None], [0.5, 0.5], [0.99, 0.01])
    train, test = (truth.simulate(4000, 30, policy=habit, random_state=seed) for seed in (0, 1))
    train, test = (log.with_rewards(log.transitions()[2] == 40) for log in (train, test))
    learned = bf.learn_policy(train, n_states=1, model="block", test_size=0, random_state=0)
    found = bf.plan(learned.model, learned.rewards, discount=0.999, held_out=test)
    assert found.value > 0.95
    assert found.held_out_value == pytest.approx(2 / 3, abs=0.12)
    assert found.logged_value == pytest.approx(2 / 3, abs=0.03)
    assert len(found.doubts) == 2
    assert "not alike" in found.doubts[1]


def test_revealed_rewards_correct_the_estimate_except_in_a_batch():
    log = TRUTH.simulate(3000, 11, random_state=0)
    log = log.with_rewards(REWARDS[log.transitions()[:2]] - 0.5)
    found = bf.plan(TRUTH, REWARDS, horizon=10, held_out=log)
    assert found.held_out_value == pytest.approx(found.value - 5, abs=0.15)
    (batch,) = bf.plan_many(TRUTH, [REWARDS], horizon=10, held_out=log)
    assert batch.held_out_value == pytest.approx(found.value, abs=0.15)


def test_the_order_of_the_episodes_does_not_matter():
    log = TRUTH.simulate(300, 3, random_state=0)
    log = log.with_rewards(np.random.default_rng(0).random(600))
    one, other = (bf.plan(TRUTH, REWARDS, horizon=3, held_out=part) for part in (log, log[::-1]))
    assert one.held_out_error == pytest.approx(other.held_out_error, rel=1e-9)


def test_too_few_episodes_are_said_to_be_too_few():
    found = bf.plan(TRUTH, REWARDS, horizon=3, held_out=TRUTH.simulate(1, 3, random_state=0))
    assert found.held_out_error == np.inf
    assert "too few" in found.doubts[0]
    with pytest.raises(ValueError, match="held_out has no transition"):
        bf.plan(TRUTH, REWARDS, horizon=3, held_out=TRUTH.simulate(2, 1, random_state=0))
    with pytest.raises(TypeError, match="held_out must be Episodes"):
        bf.plan(TRUTH, REWARDS, horizon=3, held_out=[1, 2])
