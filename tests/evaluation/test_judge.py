"""The interval allows for each way in which a log can show its model to be wrong."""

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.evaluation.judge import Judge


def holds(interval, true, width=np.inf):
    return interval[0] <= true <= interval[1] < interval[0] + width


def bandit(contexts, arms, rewards, **options):
    columns = (np.reshape(column, (-1, 1)) for column in (contexts, arms, rewards))
    return bf.Episodes.from_arrays(*columns, terminated=True, **options)


def always(action):
    return lambda contexts: np.full(len(contexts), action)


def test_history_that_the_context_hides():
    first, second = np.random.default_rng(0).integers(2, size=(2, 2000))
    rewards = np.column_stack([0 * first, first == second])
    steps = np.tile([0, 1], (2000, 1)), np.column_stack([first, second]), rewards
    found = bf.estimate_value(always(1), bf.Episodes.from_arrays(*steps, terminated=True))
    assert found.model_based == pytest.approx(0.5, abs=0.05)
    assert found.value == pytest.approx(1, abs=0.05)
    assert holds(found.interval, 1)


def test_episodes_that_all_end_at_one_step_and_pay_late():
    rng = np.random.default_rng(0)
    contexts, actions = rng.integers(3, size=(1000, 8)), rng.integers(2, size=(1000, 8))
    log = bf.Episodes.from_arrays(contexts, actions, actions * np.arange(8), terminated=True)
    found = bf.estimate_value(always(1), log, discount=0.7)
    assert found.logged_value == pytest.approx(
        np.mean(actions @ (np.arange(8) * 0.7 ** np.arange(8)))
    )
    assert holds(found.interval, np.arange(8) @ 0.7 ** np.arange(8))


def test_contexts_too_rare_for_their_own_probabilities():
    """Four counters creep up. The rule resets the largest, and the log mostly follows it."""
    rng, places = np.random.default_rng(0), 8 ** np.arange(4)

    def play(n, length, straying):
        rows, actions = [rng.integers(8, size=(n, 4))], []
        for _ in range(length):
            own = rng.random(n) >= straying
            actions.append(np.where(own, rows[-1].argmax(axis=1), rng.integers(4, size=n)))
            kept = np.arange(4) != actions[-1][:, None]
            rows.append(np.minimum(rows[-1] + rng.integers(3, size=(n, 4)), 7) * kept)
        rows = np.stack(rows, axis=1)
        return rows @ places, np.stack(actions, axis=1), -rows[:, :-1].sum(axis=2)

    true = np.mean(play(20_000, 30, 0)[2] @ 0.7 ** np.arange(30))
    log = bf.Episodes.from_arrays(*play(600, 12, 0.3))
    found = bf.estimate_value(
        lambda ids: (ids[:, None] // places % 8).argmax(axis=1), log, discount=0.7
    )
    assert holds(found.interval, true)
    assert found.value == pytest.approx(true, abs=1.5)


@pytest.mark.parametrize("informed", [True, False])
def test_a_behaviour_that_knew_each_rare_context_s_best_action(informed):
    rng = np.random.default_rng(0)
    best, users = rng.integers(3, size=1500), np.repeat(np.arange(1500), 3)
    arms = np.where(rng.random(4500) < 0.8 * informed, best[users], rng.integers(3, size=4500))
    found = bf.estimate_value(always(0), bandit(users, arms, arms == best[users]))
    assert holds(found.interval, np.mean(best == 0), 1 if informed else 0.3)


def test_a_behaviour_that_varies_by_step_with_or_without_probabilities():
    """It is rarely bold at first and mostly bold later. Later steps pay more whatever it does."""
    rng, chances = np.random.default_rng(0), np.array([0.2, 0.9])
    bold = (rng.random((3000, 2)) < chances).astype(int)
    steps = np.zeros((3000, 3), int), bold, np.tile([0.0, 1.0], (3000, 1))
    for logged in (None, np.where(bold, chances, 1 - chances)):
        log = bf.Episodes.from_arrays(*steps, action_probabilities=logged)
        found = bf.estimate_value(always(1), log, horizon=2)
        assert (found.value, found.importance_sampling) == pytest.approx((1, 1), abs=0.1)


def test_a_slow_walk_that_the_policy_takes_beyond_the_log():
    up = np.array([0.45, 0.53])
    moves = up[1] * np.eye(60)[np.minimum(np.arange(60) + 1, 59)]
    moves += (1 - up[1]) * np.eye(60)[np.maximum(np.arange(60) - 1, 0)]
    true, held = np.linalg.solve(np.eye(60) - 0.99 * moves, -np.arange(60))[0], []
    for seed in range(6):
        rng, places = np.random.default_rng(seed), np.zeros((25, 101), int)
        actions = rng.integers(2, size=(25, 100))
        for step in range(100):
            rises = rng.random(25) < up[actions[:, step]]
            places[:, step + 1] = np.clip(places[:, step] + 2 * rises - 1, 0, 59)
        log = bf.Episodes.from_arrays(places, actions, -places[:, :-1])
        held.append(holds(bf.estimate_value(always(1), log, discount=0.99).interval, true))
    assert sum(held) >= 4


def test_a_handful_of_episodes_that_each_have_a_level_of_their_own():
    rng, held = np.random.default_rng(0), []
    for _ in range(8):
        rewards = rng.normal(size=(5, 1)) + rng.normal(0, 0.3, (5, 100))
        log = bf.Episodes.from_arrays(np.zeros((5, 101), int), np.zeros((5, 100), int), rewards)
        held.append(holds(bf.estimate_value(None, log, discount=0.5).interval, 0))
    assert sum(held) >= 7


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_a_few_equal_rewards_are_not_certain(reward):
    low, high = bf.estimate_value(None, bandit([0] * 4, [0] * 4, [reward] * 4)).interval
    assert high - low > 0.3


def test_copies_add_no_confidence():
    rng = np.random.default_rng(0)
    log = bandit(rng.integers(3, size=300), rng.integers(2, size=300), rng.normal(size=300))
    once, copied = (bf.estimate_value(always(0), part) for part in (log, log + log + log + log))
    assert copied.error == pytest.approx(once.error, rel=0.15)


def test_the_gain_is_paired_and_the_behaviour_is_worth_what_it_earned():
    rng = np.random.default_rng(0)
    users, arms = rng.integers(20, size=3000), (rng.random(3000) < 0.8).astype(int)
    rewards = 10.0 * users + 0.5 * arms + rng.normal(0, 0.1, 3000)
    found = bf.estimate_value(always(1), bandit(users, arms, rewards))
    assert found.logged_value == pytest.approx(rewards.mean())
    assert holds(found.gain_interval, 0.1, 0.1 * np.ptp(found.interval))
    versus = bf.estimate_value(always(0), bandit(users, arms, rewards), baseline=always(1))
    assert holds(versus.gain_interval, -0.5, 0.5)
    assert str(versus).startswith("The policy does worse than the baseline.")


def test_choosing_among_policies_lowers_the_lower_end():
    rng = np.random.default_rng(0)
    log = bandit(np.zeros(500, int), rng.integers(2, size=500), rng.normal(size=500))
    judge = Judge(log, None, 1.0, rng)
    one, many = (judge.assess(lambda rows, _: 0 * rows, n_compared=n) for n in (1, 10))
    assert many.gain_interval[0] < one.gain_interval[0] - 0.5 * one.gain_error
    assert many.gain_interval[1] == one.gain_interval[1]


def test_a_learned_policy_is_not_flattered_by_its_own_log(tmp_path):
    rng = np.random.default_rng(0)
    old, new = (
        bandit(rng.integers(30, size=900), rng.integers(5, size=900), rng.normal(size=900))
        for _ in range(2)
    )
    bf.save(bf.learn_policy(old, pessimism=0, random_state=0), tmp_path / "policy.bmdp")
    learned = bf.load(tmp_path / "policy.bmdp")
    assert bf.estimate_value(learned, old[::-1]).interval == learned.plan.held_out_interval
    assert holds(bf.estimate_value(learned, new).interval, 0)
    for log, options in ((old + new, {}), (old[:400], {}), (old, {"baseline": always(0)})):
        with pytest.raises(ValueError, match="would overstate its value"):
            bf.estimate_value(learned, log, **options)


def test_a_context_that_ends_every_episode_is_terminal_and_the_whole_return_counts():
    lengths = np.random.default_rng(0).geometric(0.2, 500)
    steps = [["open"] * n + ["shut"] for n in lengths], *([[1] * n for n in lengths],) * 2
    found = bf.estimate_value(pd.Series({"open": 1, "shut": 1}), bf.Episodes.from_arrays(*steps))
    assert (found.discount, found.logged_value) == (1, pytest.approx(lengths.mean()))
    assert found.value == pytest.approx(lengths.mean(), rel=0.02)
    assert "reach shut never go on" in str(found).replace("'", "")


def test_bad_horizons_and_functions_are_refused():
    log, rng = bandit([0, 1] * 20, [0, 0, 1, 1] * 10, range(40)), np.random.default_rng(1)
    for call in (
        lambda **o: bf.estimate_value(None, log, **o),
        lambda **o: bf.learn_policy(log, **o),
    ):
        with pytest.raises(ValueError, match="limit of 10,000"):
            call(horizon=10**9)
    with pytest.raises(ValueError, match="return their probabilities"):
        bf.estimate_value(lambda ids: rng.dirichlet([1, 1], len(ids)), log)


def test_the_behaviour_is_worth_what_a_few_whole_episodes_earned():
    rng = np.random.default_rng(0)
    contexts, actions = rng.integers(3, size=(2, 4, 30))
    rewards = rng.normal(1, 1, (4, 30))
    log = bf.Episodes.from_arrays(contexts, actions, rewards, terminated=True)
    found = bf.estimate_value(always(0), log, random_state=0)
    assert found.logged_value == pytest.approx(rewards.sum(axis=1).mean())
