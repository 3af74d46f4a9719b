"""Learned policies on tasks that are no Block MDPs, judged by their true values."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.integrations.gym import collect_episodes


def true_value(env, policy, discount):
    table, values = env.unwrapped.P, np.zeros(env.observation_space.n)
    for _ in range(300):
        values = np.array(
            [
                sum(p * (r + discount * values[y] * (not end)) for p, y, r, end in table[x][a])
                for x, a in enumerate(policy)
            ]
        )
    return env.unwrapped.initial_state_distrib @ values


def test_taxi_is_solved_where_the_blocks_alone_fail():
    env = gym.make(min(name for name in gym.registry if name.startswith("Taxi-")))
    log = collect_episodes(env, 250, random_state=0)
    smoothed, blocks = (
        bf.learn_policy(log, n_states=8, model=model, discount=0.95, random_state=0).plan
        for model in ("auto", "block")
    )
    value = true_value(env, smoothed.policy, 0.95)
    assert value > 0 > -15 > true_value(env, blocks.policy, 0.95)
    assert smoothed.held_out_interval[0] <= value <= smoothed.held_out_interval[1]
    assert "NOT to be trusted" in str(blocks)


@pytest.mark.parametrize("model", ["auto", "block"])
@pytest.mark.parametrize("discount", [0.99, 1])
def test_no_interval_leaves_the_possible_returns(model, discount):
    env = gym.make("FrozenLake-v1", is_slippery=False)
    log = collect_episodes(env, 600, random_state=0)
    found = bf.learn_policy(log, n_states=3, model=model, discount=discount, random_state=0).plan
    low, high = found.held_out_interval
    assert 0 <= low <= found.held_out_value <= high <= 1
    if model == "auto":
        assert true_value(env, found.policy, 0.99) == pytest.approx(0.99**5)
        assert found.value == pytest.approx(discount**5, abs=1e-4)


def test_blackjack_ends_by_transition_and_acts_on_tuples():
    env = gym.make("Blackjack-v1")
    learned = bf.learn_policy(
        collect_episodes(env, 6000, random_state=0), n_states=4, random_state=0
    )
    assert learned.act([(20, 5, 0), (21, 10, 1), (8, 10, 0)]).tolist() == [0, 0, 1]
    assert learned.act(np.array([[20, 5, 0]])).tolist() == [0]
    assert learned.plan.held_out_value == pytest.approx(-0.07, abs=0.06)
    assert learned.plan.logged_value == pytest.approx(-0.39, abs=0.04)


def test_a_lock_whose_states_differ_only_in_their_key_is_opened():
    """Contexts 0 to 5 and 6 to 11 have different keys, and neither is tried with the other's."""
    rng = np.random.default_rng(0)
    contexts = rng.integers(12, size=(600, 1))
    keys = contexts // 6
    actions = np.where(rng.random(keys.shape) < 0.8, keys, 2)
    log = bf.Episodes.from_arrays(
        np.hstack([contexts, 12 + (actions == keys)]),
        actions,
        actions == keys,
        terminal_contexts=[12, 13],
    )
    learned = bf.learn_policy(log, n_states=1, random_state=0)
    assert learned.plan.policy[:12].tolist() == [0] * 6 + [1] * 6
    assert learned.smoothed.decoding[0] != learned.smoothed.decoding[6]


def test_a_bandit_log_gets_a_policy_that_answers_for_new_contexts():
    rng = np.random.default_rng(0)
    users, arms = rng.integers(8, size=3000), rng.integers(3, size=3000)
    best = np.array([2, 2, 2, 2, 2, 0, 1, 0])
    frame = pd.DataFrame({"episode": range(3000), "context": [f"u{user}" for user in users]})
    frame = frame.assign(action=np.array(list("abc"))[arms], reward=rng.normal(arms == best[users]))
    learned = bf.learn_policy(frame, random_state=0)
    assert "".join(learned.act([f"u{user}" for user in range(9)])) == "cccccabac"
    assert learned.plan.held_out_interval[0] < 1 < learned.plan.held_out_interval[1]
    assert bf.estimate_value(learned, frame).value == pytest.approx(1, abs=0.1)
    barred = pd.DataFrame(True, learned.plan.context_ids, list("abc")).assign(c=False)
    assert (
        "c" not in bf.learn_policy(frame, available=barred, random_state=0).to_frame().action.values
    )


def test_small_rewards_for_ending_are_not_farmed():
    rng = np.random.default_rng(0)
    contexts = [np.append(rng.integers(20, size=rng.integers(1, 30)), 20) for _ in range(200)]
    actions = [rng.integers(3, size=len(row) - 1) for row in contexts]
    rewards = [(row[1:] == 20) * (1 - len(row) / 40) for row in contexts]
    log = bf.Episodes.from_arrays(contexts, actions, rewards, terminal_contexts=[20])
    assert bf.learn_policy(log, n_states=1, random_state=0).plan.values.max() < 1


def test_where_actions_do_nothing_the_policy_stays_near_the_log_and_says_so():
    truth = bf.BlockMDP(np.ones((4, 1, 1)), np.zeros(30, int))
    favourites, near = np.arange(30) % 4, []
    for seed in range(5):
        log = truth.simulate(100, 11, policy=0.6 * np.eye(4)[favourites] + 0.1, random_state=seed)
        log = log.with_rewards(np.random.default_rng(seed).normal(size=log.n_transitions))
        learned = bf.learn_policy(log, n_states=1, random_state=0)
        near.append(np.mean(learned.plan.policy == favourites))
        assert "cannot show a gain" in learned.plan.doubts[-1]
    assert np.mean(near) > 0.9
    assert "stays near the logged behaviour" in str(learned)


def test_pessimism_passes_over_a_lucky_rare_action():
    actions = np.repeat([0, 1], [400, 2])[:, None]
    rewards = np.append(np.tile([-1.0, 1], 200), [0.5, 0.7])[:, None]
    ends = 1 + (rewards > 0)
    log = bf.Episodes.from_arrays(
        np.hstack([0 * ends, ends]), actions, ends, terminal_contexts=[1, 2]
    )
    bold, wary = (
        bf.learn_policy(log, n_states=1, pessimism=c, test_size=0, random_state=0) for c in (0, 3)
    )
    assert (bold.act([0]), wary.act([0])) == (1, 0)


def test_intervals_hold_under_skewed_rewards():
    truth, held = bf.BlockMDP(np.ones((2, 1, 1)), np.zeros(3, int)), []
    for seed in range(30):
        log = truth.simulate(100, 6, random_state=seed)
        noise = np.random.default_rng(seed).lognormal(-1.125, 1.5, log.n_transitions)
        found = bf.learn_policy(log.with_rewards(noise), n_states=1, horizon=1, random_state=0).plan
        held.append(found.held_out_interval[0] < 1 < found.held_out_interval[1])
    assert np.mean(held) >= 0.85


@pytest.mark.parametrize("discount", [None, 1])
def test_pessimism_does_not_make_quitting_look_best(discount):
    """Action 0 pays 1 and goes on, and action 1 ends the episode."""
    lengths = np.random.default_rng(0).geometric(0.5, 50)
    actions = [np.arange(size) == size - 1 for size in lengths]
    contexts = [np.append(0 * taken, 1) for taken in actions]
    log = bf.Episodes.from_arrays(contexts, actions, [~a for a in actions], terminal_contexts=[1])
    assert bf.learn_policy(log, n_states=1, discount=discount, random_state=0).act([0]) == 0


def test_a_single_tuple_or_a_list_of_lists_is_understood():
    contexts = [[(0, side)] for side in np.arange(200) % 2]
    arms = np.arange(200)[:, None] // 2 % 2
    log = bf.Episodes.from_arrays(contexts, arms, arms == np.arange(200)[:, None] % 2)
    learned = bf.learn_policy(log, random_state=0)
    assert learned.act((0, 1)) == 1
    assert learned.act([[0, 1], [0, 0]]).tolist() == [1, 0]


def test_many_contexts_that_only_end_episodes_do_not_each_take_a_state():
    rng = np.random.default_rng(0)
    contexts = np.column_stack([rng.integers(5, size=(500, 2)), 5 + np.arange(500)])
    actions = rng.integers(2, size=(500, 2))
    log = bf.Episodes.from_arrays(contexts, actions, actions, terminated=True)
    learned = bf.learn_policy(log, n_states=1, random_state=0)
    assert learned.smoothed.decoding.max() < 3
    assert learned.act(range(5)).tolist() == [1] * 5
    assert bf.estimate_value(np.ones(505, int), log).value == pytest.approx(2, abs=0.2)


def test_caution_does_not_keep_a_policy_from_a_goal_that_the_log_seldom_reaches():
    cliff = gym.make("CliffWalking-v1", is_slippery=True)
    log = collect_episodes(cliff, 50, max_steps=500, random_state=0)
    learned = bf.learn_policy(log, discount=0.99, test_size=0, random_state=0)
    played = collect_episodes(cliff, 20, policy=learned, max_steps=500, random_state=1)
    assert played.terminated.all()


def test_a_bolder_plan_is_taken_if_the_check_shows_its_gain():
    actions = np.repeat([0, 1, 2], [400, 100, 100])
    rewards = np.random.default_rng(0).normal(np.array([0, 1, -1.2])[actions], 1)
    log = bf.Episodes.from_arrays(
        [[0, 1]] * 600, actions[:, None], rewards[:, None], terminal_contexts=[1]
    )
    unchecked, checked = (
        bf.learn_policy(log, pessimism=40, test_size=size, random_state=0) for size in (0, 0.2)
    )
    assert (unchecked.act([0]), checked.act([0])) == (0, 1)
    assert checked.plan.held_out_interval[0] > checked.plan.logged_value


def test_forgotten_endings_reach_the_report():
    frame = collect_episodes(gym.make("FrozenLake-v1"), 300, random_state=0).to_frame()
    steps = frame[["episode", "context", "action", "reward"]]
    learned = bf.learn_policy(steps, test_size=0, random_state=0)
    assert learned.plan.value < 1
    assert "never go on" in str(learned)


def test_a_tuple_of_the_wrong_length_is_refused():
    log = bf.Episodes.from_arrays(
        [[(1, 2), (3, 4)]] * 4, [[0], [1]] * 2, [[0], [1]] * 2, terminated=True
    )
    learned = bf.learn_policy(log, test_size=0, pessimism=0, random_state=0)
    assert learned.act([(1, 2)]) == 1
    with pytest.raises(ValueError, match="tuples of 3 values"):
        learned.act([(1, 2, 3)])
