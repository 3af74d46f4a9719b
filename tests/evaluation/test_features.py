"""Values of functions on logs of features, against values that can be computed."""

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import bmdp_fast as bf

RNG = np.random.default_rng(0)
TRUTH = bf.BlockMDP(RNG.dirichlet(np.full(6, 0.4), (3, 6)), np.arange(6))
REWARDS, TARGET = RNG.random((6, 3)), RNG.dirichlet(np.ones(3), 6)
BEST, NAMES = bf.plan(TRUTH, REWARDS, discount=0.8).policy, np.array(["cut", "rest", "wait"])


def shown(n_episodes=400, hidden=0.0):
    """Return a table in which a reading and a word show the state, among idle columns."""
    rng = np.random.default_rng(2)
    log = TRUTH.simulate(n_episodes, 7, random_state=rng)
    paid = REWARDS[log.transitions()[:2]] + 0.2 * rng.normal(size=log.n_transitions)
    frame = log.with_rewards(np.where(rng.random(len(paid)) < hidden, np.nan, paid)).to_frame()
    states = frame.pop("context")
    return frame.assign(
        action=frame.action.map(dict(enumerate(NAMES))),
        pulse=10 * (states // 2 + rng.random(len(frame))),
        mood=np.where(states % 2, "calm", "upset"),
        smoker=rng.random(len(frame)) < 0.3,
        probe=np.where(rng.random(len(frame)) < 0.2, np.nan, rng.normal(size=len(frame))),
    )


def state(rows):
    return (rows.pulse // 10 * 2 + (rows.mood == "calm")).to_numpy(int)


def best(rows):
    return NAMES[BEST[state(rows)]]


def holds(interval, true, width):
    return interval[0] <= true <= interval[1] < interval[0] + width


def bandit(arms, rewards, rows, **options):
    return bf.Trajectories(
        rows[:, None], arms[:, None], rewards[:, None], terminated=True, **options
    )


LOG = bf.Trajectories.from_frame(shown())


@pytest.mark.parametrize("options", [{"discount": 0.8}, {"horizon": 3}, {"horizon": 12}])
def test_a_rule_on_the_user_s_columns_gets_its_value_and_its_gain(options):
    true, logged = (bf.evaluate_policy(TRUTH, p, REWARDS, **options) for p in (BEST, None))
    found = bf.estimate_value(best, LOG, **options)
    assert holds(found.interval, true, true - logged)
    assert found.gain == pytest.approx(true - logged, rel=0.15)
    assert found.gain_interval[0] > (true - logged) / 2
    assert str(found).startswith("The policy does better than the logged behaviour.\n  gain")


def test_probabilities_a_model_and_a_baseline():
    frame = shown()
    model = DecisionTreeClassifier().fit(frame[["pulse"]], NAMES[frame.pulse.to_numpy(int) // 10])

    class Rule:
        def predict(self, rows):
            assert list(rows) == ["pulse", "mood", "smoker", "probe"]
            return model.predict(rows[["pulse"]])

    def chances(rows):
        return pd.DataFrame(TARGET[state(rows)], columns=NAMES).iloc[:, ::-1]

    one, two = (
        bf.evaluate_policy(TRUTH, p, REWARDS, discount=0.8) for p in (TARGET, np.arange(6) // 2)
    )
    found = bf.estimate_value(chances, LOG, baseline=Rule(), discount=0.8)
    assert holds(found.gain_interval, one - two, 0.6)
    assert (found.value, found.baseline_value) == pytest.approx((one, two), abs=0.15)
    assert found.gain == pytest.approx(found.value - found.baseline_value)


def test_hidden_rewards_and_the_order_of_the_episodes():
    log = bf.Trajectories.from_frame(shown(hidden=0.6))
    one, other = (bf.estimate_value(best, part, discount=0.8) for part in (log, log[::-1]))
    assert holds(one.interval, bf.evaluate_policy(TRUTH, BEST, REWARDS, discount=0.8), 1)
    assert one.gain_interval == pytest.approx(other.gain_interval)


@pytest.mark.parametrize("flaw", ["never taken", "never revealed", "ruled out"])
def test_what_the_log_cannot_show_takes_the_whole_range(flaw):
    rng = np.random.default_rng(0)
    rows, arms, options = rng.normal(size=(2000, 2)), rng.integers(2, size=2000), {}
    rewards = 1.0 * (rng.random(2000) < 0.5)
    if flaw == "never taken":
        arms = (rows[:, 0] > 0).astype(int)
    elif flaw == "never revealed":
        rewards[(arms == 1) & (rows[:, 0] < 0)] = np.nan
    else:  # The logger followed something that the columns do not show.
        options = {"action_probabilities": np.ones((2000, 1))}
    found = bf.estimate_value(lambda x: np.ones(len(x)), bandit(arms, rewards, rows, **options))
    assert found.unsupported_share == pytest.approx(0.5, abs=0.1)
    assert found.interval == pytest.approx((0.25, 0.75), abs=0.1)


def test_logged_probabilities_undo_a_confounder_that_the_columns_hide():
    rng = np.random.default_rng(0)
    lucky = rng.random(4000) < 0.5
    arms = (rng.random(4000) < np.where(lucky, 0.9, 0.1)).astype(int)
    chances = np.where(arms == lucky, 0.9, 0.1)[:, None]
    log = bandit(arms, 1.0 * lucky, rng.normal(size=(4000, 2)), action_probabilities=chances)
    found = bf.estimate_value(lambda rows: np.ones(len(rows), int), log)
    assert found.value == pytest.approx(0.5, abs=0.06)
    assert found.interval[0] < 0.5
    assert found.logged_value == pytest.approx(lucky.mean())


def test_continuous_actions():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 2))
    doses = 0.5 * rows[:, 0] + rng.normal(size=3000)
    log = bandit(doses, -np.abs(doses - rows[:, 0]) + rng.normal(0, 0.3, 3000), rows)
    assert holds(bf.estimate_value(lambda x: x[:, 0] + 1, log).interval, -1, 0.4)
    assert bf.estimate_value(lambda x: x[:, 0] + 50, log).unsupported_share == pytest.approx(1)


def test_images_and_many_actions():
    rng = np.random.default_rng(0)
    bright, arms = rng.integers(2, size=600), rng.integers(12, size=600)
    images = bright[:, None, None] + rng.normal(size=(600, 12, 12))
    found = bf.estimate_value(None, bandit(arms, 1.0 * bright + arms, images))
    assert holds(found.interval, 6, 1)
    assert holds(found.gain_interval, 0, 1)


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        (lambda rows: "cut", ValueError, r"must return an action id for each.*got shape \(\)"),
        (lambda rows: None, ValueError, "got None"),
        (lambda rows: np.full((len(rows), 2), 0.5), ValueError, r"shape \(\d+, 3\)"),
        (lambda rows: np.full((len(rows), 3), 0.5), ValueError, "sum to one"),
        (lambda rows: ["burn"] * len(rows), ValueError, "burn.*not among the log's"),
        (lambda rows: np.zeros(len(rows), int), (ValueError, TypeError), "policy"),
        (BEST, TypeError, "must be a function of them"),
        (bf.plan(TRUTH, REWARDS, discount=0.8), TypeError, "is a plan for ids"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(policy, error, message):
    with pytest.raises(error, match=message):
        bf.estimate_value(policy, LOG)


def weekly(step, n_episodes, n_steps):
    """Return a log of whole episodes. `step` gives a week's columns for all of them."""
    weeks = [pd.DataFrame(step(week)).assign(step=week) for week in range(n_steps)]
    frame = pd.concat(weeks).rename_axis("episode").reset_index()
    assert len(frame) == n_episodes * n_steps
    return bf.Trajectories.from_frame(frame, terminated=True)


def test_a_later_effect_that_no_column_shows_is_found():
    rng, tired = np.random.default_rng(0), np.zeros(1000)

    def step(week):
        sent = rng.random(1000) < 0.3
        reward = 0.5 * sent - 0.2 * tired + rng.normal(0, 0.5, 1000)
        tired[sent] += 1
        return {"week": week, "action": 1 * sent, "reward": reward}

    found = bf.estimate_value(lambda rows: np.ones(len(rows), int), weekly(step, 1000, 10))
    true = 0.5 * 10 - 0.2 * sum(range(10))
    assert found.interval[0] <= true <= found.interval[1]
    assert found.value == pytest.approx(true, abs=1)
    assert "later effects" in str(found)


def test_effects_that_the_model_misses_may_compound_over_an_episode():
    gymnasium = pytest.importorskip("gymnasium")
    from bmdp_fast.integrations.gym import collect_episodes

    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(16, 16)))[0]
    pole = gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"),
        lambda sensors: np.append(sensors, rng.normal(size=12)) @ mixing,
        gymnasium.spaces.Box(-np.inf, np.inf, (16,), np.float64),
    )

    def balance(seen):
        return (seen @ mixing[:4].T @ [0, 0.2, 3, 1] > 0).astype(int)

    found = bf.estimate_value(balance, collect_episodes(pole, 1000, random_state=0), discount=0.99)
    steps = collect_episodes(pole, 5, policy=balance, random_state=1).lengths - 1
    assert found.model_based < 40
    assert found.logged_value < found.interval[0] < np.mean(100 * (1 - 0.99**steps))
    assert found.interval[1] >= np.mean(100 * (1 - 0.99**steps)) > 95


def test_a_column_that_gives_the_outcome_away_is_found():
    rng = np.random.default_rng(0)
    arms = rng.integers(2, size=3000)
    bought = 1.0 * (rng.random(3000) < 0.1 + 0.3 * arms)
    columns = {"age": rng.random(3000), "bought": bought, "action": arms, "reward": bought}
    log = weekly(lambda _: columns | {"action_probability": 0.5}, 3000, 1)
    found = bf.estimate_value(lambda rows: np.ones(len(rows), int), log)
    assert found.interval[0] <= 0.4 <= found.interval[1]
    assert "filled in after the action" in str(found)
    assert "The features are 'age', 'bought'." in str(found)


def test_an_arm_of_an_ab_test_is_not_charged_for_the_other_arms_episodes():
    rng = np.random.default_rng(0)
    arms = rng.integers(2, size=300)

    def step(_):
        return {"load": rng.random(300), "action": arms, "reward": rng.normal(arms)}

    found = bf.estimate_value(lambda rows: np.ones(len(rows), int), weekly(step, 300, 10))
    assert holds(found.interval, 10, 3)


def test_a_policy_gains_exactly_nothing_over_itself():
    assert bf.estimate_value(best, LOG, baseline=best, discount=0.8).gain_interval == (0, 0)


def test_a_model_gets_the_columns_that_it_was_fitted_to():
    rows = shown().dropna(subset="action")
    tree = DecisionTreeClassifier().fit(rows[["pulse"]], np.where(rows.pulse > 10, "cut", "rest"))
    found, wanted = (
        bf.estimate_value(policy, LOG[:100], discount=0.8)
        for policy in (tree, lambda rows: tree.predict(rows[["pulse"]]))
    )
    assert found == wanted
    ids = TRUTH.simulate(50, 7, random_state=0)
    ids = ids.with_rewards(REWARDS[ids.transitions()[:2]])
    tree = DecisionTreeClassifier().fit(np.arange(6)[:, None], BEST)
    assert bf.estimate_value(tree, ids).value == bf.estimate_value(BEST, ids).value


def test_a_function_that_fails_is_told_what_it_was_given():
    with pytest.raises(KeyError) as caught:
        bf.estimate_value(lambda rows: rows["puls"], LOG[:20])
    assert "many decisions at once" in caught.value.__notes__[0]
    assert "'pulse'" in caught.value.__notes__[0]
