import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf

RNG = np.random.default_rng(0)
TRUTH = bf.BlockMDP(RNG.dirichlet(np.full(20, 0.2), (3, 20)), np.arange(20))
REWARDS, HABIT, TARGET = RNG.random((20, 3)), *RNG.dirichlet(np.full(3, 3), (2, 20))


def logged(seed, n_episodes=300, hidden=0.0):
    rng = np.random.default_rng(seed)
    log = TRUTH.simulate(n_episodes, 6, policy=HABIT, random_state=rng)
    seen = REWARDS[log.transitions()[:2]] + 0.3 * rng.normal(size=log.n_transitions)
    return log.with_rewards(np.where(rng.random(len(seen)) < hidden, np.nan, seen))


@pytest.mark.parametrize("policy", [TARGET, REWARDS.argmax(axis=1), None])
@pytest.mark.parametrize("options", [{"horizon": 3}, {"discount": 0.8}])
def test_all_three_estimates_approach_the_truth(policy, options):
    true = bf.evaluate_policy(TRUTH, policy, REWARDS, **options)
    found = bf.estimate_value(policy, logged(0, 20_000, hidden=0.5), **options)
    assert found.interval[0] - found.error < true < found.interval[1] + found.error
    assert (float(found), found.model_based) == pytest.approx((true, true), rel=0.015)
    assert found.importance_sampling == pytest.approx(true, rel=0.05)
    behaviour = bf.evaluate_policy(TRUTH, HABIT, REWARDS, **options)
    assert found.logged_value == pytest.approx(behaviour, rel=0.015)


def test_intervals_hold_the_truth_and_are_not_wide():
    policy = REWARDS.argmax(axis=1)
    true = bf.evaluate_policy(TRUTH, policy, REWARDS, discount=0.8)
    found = [bf.estimate_value(policy, logged(seed), discount=0.8) for seed in range(40)]
    low, high = np.transpose([estimate.interval for estimate in found])
    assert np.mean((low < true) & (true < high)) >= 0.88
    assert np.median(high - low) < 6 * np.std([estimate.value for estimate in found])


def test_importance_sampling_matches_a_worked_example():
    log = bf.Episodes.from_arrays(
        [[0, 0, 0], [0, 0], [0, 0]],
        [[0, 0], [0], [1]],
        [[1, 2], [4], [9]],
        action_probabilities=[[0.5, 0.25], [0.25], [0.5]],
        terminated=True,
    )
    found = bf.estimate_value([0], log, discount=0.5)
    assert found.importance_sampling == pytest.approx((2 * 1 + 4 * 4) / 6 + 0.5 * 8 * 2 / 12)
    assert found.effective_episodes == pytest.approx(12**2 / (8**2 + 4**2))


def test_logged_probabilities_undo_a_confounder_that_the_contexts_hide():
    rng = np.random.default_rng(0)
    lucky = rng.random((20_000, 1)) < 0.5
    chance = np.where(lucky, 0.9, 0.1)
    arms = (rng.random(lucky.shape) < chance).astype(int)
    given = np.where(arms, chance, 1 - chance)
    blind, told = (
        bf.estimate_value([1, 0], bf.Episodes.from_arrays(0 * arms, arms, 1.0 * lucky, **extra))
        for extra in ({}, {"action_probabilities": given})
    )
    assert blind.value == pytest.approx(0.9, abs=0.02)
    assert (told.value, told.importance_sampling) == pytest.approx((0.5, 0.5), abs=0.03)


def test_decisions_that_the_log_never_takes_leave_the_whole_range():
    contexts = np.random.default_rng(0).integers(10, size=(1000, 1))
    log = bf.Episodes.from_arrays(contexts, contexts % 2, 1.0 * (contexts < 5))
    found = bf.estimate_value(1 - np.arange(11) % 2, log)
    assert found.interval == pytest.approx((0, 1), abs=1e-6)
    assert found.unsupported_share == pytest.approx(1)
    assert np.isnan(found.importance_sampling)
    assert "never tried   100.0%" in str(found)


def test_a_policy_may_come_in_any_form_and_the_log_in_any_order():
    log = logged(0)
    plan = bf.plan(TRUTH, REWARDS, discount=0.8)
    wanted = bf.estimate_value(plan, log)
    assert wanted.discount == 0.8
    series = pd.Series(plan.policy)[::-1]
    for form in (plan.policy, series, plan.to_frame(), pd.DataFrame(np.eye(3)[plan.policy])):
        found = bf.estimate_value(form, log[::-1].to_frame(), discount=0.8)
        assert found.interval == pytest.approx(wanted.interval)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (np.zeros(19, int), "policy must have shape"),
        (np.full(20, 3), r"policy must lie in 0 \.\. 2"),
        (np.full((20, 3), 0.5), "policy must sum to one"),
        (pd.Series(0, range(19)), "lacks the context 19"),
        (pd.Series(7, range(20)), "unknown id 7"),
        (bf.plan(TRUTH, REWARDS, horizon=2), "planned for horizon=2"),
    ],
)
def test_a_policy_that_does_not_fit_the_log_is_refused(policy, message):
    with pytest.raises(ValueError, match=message):
        bf.estimate_value(policy, logged(0), discount=0.8)


def test_a_rare_disaster_that_a_few_trials_missed_is_allowed_for():
    """Action 1 costs 100 one time in four, which context 0 shows and context 1 does not."""
    contexts = np.repeat([0, 1, 0, 1], [200, 200, 40, 6])[:, None]
    actions = np.repeat([0, 1], [400, 46])[:, None]
    rewards = np.zeros((446, 1))
    rewards[400:410] = -100
    ends = np.hstack([contexts, 2 + (rewards < 0)])
    log = bf.Episodes.from_arrays(ends, actions, rewards, terminal_contexts=[2, 3])
    assert bf.estimate_value([0, 1, 0, 0], log).interval[0] < -5


@pytest.mark.parametrize(("share", "unsupported"), [(0, 1), (0.03, 0)])
def test_an_action_whose_rewards_are_seldom_revealed_is_not_taken_for_the_other(share, unsupported):
    rng = np.random.default_rng(0)
    arms = rng.integers(2, size=(4000, 1))
    rewards = np.where(rng.random(arms.shape) < share**arms, rng.normal(1 - 2 * arms), np.nan)
    found = bf.estimate_value([1, 0], bf.Episodes.from_arrays(0 * arms, arms, rewards))
    assert found.interval[0] < -1 < found.interval[1] < (9 if unsupported else -0.4)
    assert found.unsupported_share == pytest.approx(unsupported)


def test_logged_probabilities_that_the_counts_contradict_give_way():
    rng = np.random.default_rng(0)
    arms = (rng.random((3000, 1)) < 0.1).astype(int)
    steps = 0 * arms, arms, rng.normal(1 - arms)
    plain, pooled = (
        bf.estimate_value([1, 0], bf.Episodes.from_arrays(*steps, action_probabilities=given))
        for given in (None, np.ones(arms.shape))
    )
    assert pooled.interval == pytest.approx(plain.interval, abs=0.02)


def test_a_frame_that_could_hold_ids_or_features_is_refused():
    frame = pd.DataFrame({"state": ["CA", "TX"], "age": [30, 40], "action": 0, "reward": 1.0})
    with pytest.raises(ValueError, match="'state' could be the context, or one feature beside age"):
        bf.estimate_value(np.zeros_like, frame.assign(terminal=True))
