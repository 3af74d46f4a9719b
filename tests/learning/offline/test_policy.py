import numpy as np
import pytest

import bmdp_fast as bf

TRUTH = bf.generators.dirichlet_mdp(200, 3, 4, concentration=0.5, random_state=0)
REWARDS = np.random.default_rng(0).random((3, 4))[TRUTH.decoding]


def logged(n_episodes, length=11):
    rng = np.random.default_rng(1)
    log = TRUTH.simulate(n_episodes, length, random_state=rng)
    seen = REWARDS[log.transitions()[:2]] + 0.3 * rng.normal(size=log.n_transitions)
    return log.with_rewards(np.where(rng.random(len(seen)) < 0.1, seen, np.nan))


@pytest.fixture(scope="module")
def result():
    return bf.learn_policy(logged(1500), random_state=0)


def test_one_reward_in_ten_gives_a_nearly_optimal_and_believed_policy(result):
    best = bf.plan(TRUTH, REWARDS, discount=0.9).value
    assert result.plan.discount == pytest.approx(0.9)
    assert result.model.n_states == 3
    assert bf.evaluate_policy(TRUTH, result.plan.policy, REWARDS, discount=0.9) > 0.98 * best
    assert result.plan.held_out_value == pytest.approx(best, abs=3 * result.plan.held_out_error)
    assert "policy does better" in str(result)


def test_threads_and_the_order_of_episodes_change_nothing(result):
    other = bf.learn_policy(logged(1500)[::-1], random_state=0, n_jobs=2)
    assert np.array_equal(other.rewards, result.rewards)
    assert str(other) == str(result)


def test_a_frame_with_text_ids_gives_a_policy_by_id(result):
    frame = logged(1500).to_frame()
    frame["context"] = frame.context.map("c{:03}".format)
    frame["action"] = frame.action.map(dict(enumerate("abcd")))
    table = bf.learn_policy(frame, random_state=0).to_frame()
    assert table.context[7] == "c007"
    assert table.action.tolist() == ["abcd"[code] for code in result.plan.policy]
    assert np.array_equal(table.reward, result.rewards[np.arange(200), result.plan.policy])


def test_options_reach_the_plan():
    log, options = logged(600), {"n_states": 3, "test_size": 0, "horizon": 2, "random_state": 0}
    plain = bf.learn_policy(log, **options).plan
    assert (plain.policy.shape, plain.held_out_value) == ((2, 200), None)
    for caution in ({"min_count": 10**6}, {"penalty": 1e6}):
        careful = bf.learn_policy(log, **options, **caution).plan
        assert careful.support.mean() > plain.support.mean()


def test_one_long_episode_is_still_checked():
    found = bf.learn_policy(logged(1, 15_000), n_states=3, horizon=10, random_state=0)
    assert found.model.initial.max() == 1
    assert 0 < found.plan.held_out_error < 1


def test_a_reward_for_the_ending_is_paid_once():
    rows = np.array([[[0.8, 0.1, 0.1]], [[0.5, 0.4, 0.1]]]).repeat(3, axis=1)
    truth = bf.BlockMDP(
        rows, [0] * 30 + [1, 2], None, [1 / 30] * 30 + [0, 0], terminal_contexts=[30, 31]
    )
    log = truth.simulate(3000, 60, random_state=0)
    found = bf.learn_policy(
        log.with_rewards(log.transitions()[2] == 30), n_states=1, random_state=0
    )
    assert found.plan.value == pytest.approx(0.8, abs=0.03)
    assert found.to_frame().action.tolist() == [1] * 30
    assert "how an episode ends" in found.summary


def test_a_tiny_log_without_structure_gives_a_warning_and_a_policy():
    log = bf.Episodes.from_arrays([[0, 1, 0, 1]], [[0, 1, 1]], [[0, 1, 2]])
    with pytest.warns(bf.NoStructureWarning):
        found = bf.learn_policy(log, random_state=0)
    assert len(found.to_frame()) == 2
    assert "does better" not in str(found)


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (bf.Episodes.from_arrays([[0, 1]], None, [[1]]), {}, "no actions"),
        (bf.Episodes.from_arrays([[0, 1]], [[0]]), {}, "reveals no reward"),
        (bf.Episodes.from_arrays([[0, 1]], [[0]], [[np.nan]]), {}, "reveals no reward"),
        (bf.Episodes.from_arrays([[0, 1]], [[0]], [[1]]), {"test_size": 1}, "test_size"),
        (bf.Episodes.from_arrays([[0, 1]], [[0]], [[1]]), {"discount": 1}, "discount"),
        (
            bf.Episodes.from_arrays([[0, 1]], [[0]], [[1]], n_contexts=10**4, n_actions=10**4),
            {},
            "limit",
        ),
    ],
)
def test_bad_arguments(log, options, message):
    with pytest.raises(ValueError, match=message):
        bf.learn_policy(log, **options)


def test_undeclared_ends_are_found_and_reported():
    rng = np.random.default_rng(0)
    contexts = np.column_stack([rng.integers(5, size=(100, 4)), np.full(100, 9)])
    steps = contexts, rng.integers(2, size=(100, 4)), rng.random((100, 4))
    found = bf.learn_policy(bf.Episodes.from_arrays(*steps), n_states=1, random_state=0)
    assert "reach 9 never go on" in str(found)
    declared = bf.Episodes.from_arrays(*steps, terminal_contexts=[9])
    assert found.plan.value == bf.learn_policy(declared, n_states=1, random_state=0).plan.value < 4
