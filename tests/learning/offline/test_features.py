"""Policies from tables of features: the candidates, the actions, `act` and `explain`."""

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.learning.offline.actions import settle_actions

DRUGS = np.array(["mild", "none", "strong"])


def patients(rng, n):
    fever = np.where(rng.random(n) < 0.05, np.nan, rng.uniform(37, 41, n).round(1))
    kidneys = rng.choice(["weak", "sound"], n)
    return pd.DataFrame({"fever": fever, "kidneys": kidneys, "age": rng.integers(20, 90, n)})


def best_drug(rows):
    return np.where((rows.fever > 39) & (rows.kidneys == "sound"), "strong", "mild")


def visits(n=1200):
    """Return one visit an episode. The habit is the mild drug, and the right drug pays."""
    rng = np.random.default_rng(0)
    rows, drugs = patients(rng, n), rng.choice(DRUGS, n, p=[0.6, 0.15, 0.25])
    return rows.assign(
        action=drugs, reward=rng.normal(drugs == best_drug(rows), 0.3), terminal=True
    )


def learn(frame, **options):
    return bf.learn_policy(bf.Trajectories.from_frame(frame), random_state=0, **options)


@pytest.fixture(scope="module")
def learned():
    return learn(visits(), test_size=0.5)


@pytest.fixture(scope="module")
def fresh():
    return patients(np.random.default_rng(1), 1000)


def test_the_policy_is_right_and_its_gain_is_in_the_interval(learned, fresh):
    value = np.mean(learned.act(fresh) == best_drug(fresh))
    logged = np.where(best_drug(fresh) == "mild", 0.6, 0.25).mean()
    low, high = learned.plan.gain_interval
    assert value > 0.97
    assert 0 < low < value - logged < high
    assert f"Policy: {learned.method}." in str(learned)
    assert learned.candidates.method[0] == "cloned behaviour" != learned.method


def test_act_matches_every_form_of_row_by_name(learned, fresh):
    rows = fresh.head(20)
    wanted, turned = learned.act(rows).tolist(), rows.iloc[:, ::-1].assign(note="x")
    assert set(wanted) == {"mild", "strong"}
    assert learned.act(turned).tolist() == learned.act(rows.to_numpy()).tolist() == wanted
    assert [learned.act(row) for _, row in turned.iterrows()] == wanted
    assert [learned.act([row])[0] for _, row in turned.iterrows()] == wanted
    assert [learned.act(row) for row in turned.to_dict("records")] == wanted
    assert learned.act(rows.head(0)).shape == (0,)
    assert learned.act({"fever": None, "kidneys": "new", "age": 1e9}) in DRUGS
    with pytest.raises(ValueError, match="'kidneys'"):
        learned.act(rows.drop(columns="kidneys"))
    with pytest.raises(ValueError, match="acts on features"):
        learned.plan.act([0])


def test_the_rules_are_in_the_user_s_columns_and_their_figures_are_true(learned):
    frame = visits(400)
    log, taken = bf.Trajectories.from_frame(frame), learned.act(frame)
    found = learned.explain(log)
    (strong,) = found.rules[found.rules.action == "strong"].itertuples()
    fever, kidneys = sorted(strong.when.split(" and "))
    assert fever in ("fever > 38.9", "fever > 39")
    assert kidneys in ("kidneys is sound", "kidneys is not weak")
    covered = frame.eval(f"{fever} and kidneys == 'sound'")
    assert strong.share == covered.mean()
    assert strong.agreement == np.mean(taken[covered] == "strong")
    assert strong.logged == "mild"
    assert found.changed == pytest.approx(np.mean(taken != frame.action))
    assert found.importance["age"] < 0.03 < found.importance[["fever", "kidneys"]].min()
    assert strong.when in str(found)
    assert learned.to_frame(log).action.tolist() == taken.tolist()


def test_all_of_it_is_stored(learned, fresh, tmp_path):
    bf.save(learned, tmp_path / "policy")
    loaded = bf.load(tmp_path / "policy")
    assert loaded.act(fresh).tolist() == learned.act(fresh).tolist()
    assert (str(loaded), str(loaded.explain())) == (str(learned), str(learned.explain()))
    pd.testing.assert_frame_equal(loaded.to_frame(), learned.to_frame())


def test_a_function_bars_actions_and_is_asked_for_again_after_loading(fresh, tmp_path):
    def available(rows):
        return pd.DataFrame({"strong": rows.age < 60, "none": True, "mild": True})

    learned = learn(visits(), available=available, test_size=0)
    wanted = np.where(fresh.age < 60, best_drug(fresh), "other") == "strong"
    strong = learned.act(fresh) == "strong"
    assert not strong[fresh.age >= 60].any()
    assert strong[wanted].mean() > 0.9
    bf.save(learned, tmp_path / "policy")
    with pytest.raises(ValueError, match="with_available"):
        bf.load(tmp_path / "policy").act(fresh)
    again = bf.load(tmp_path / "policy").with_available(available)
    assert again.act(fresh).tolist() == learned.act(fresh).tolist()
    with pytest.raises(ValueError, match="bars every action"):
        learned.with_available(lambda rows: np.zeros((len(rows), 3))).act(fresh)


def test_a_mask_also_bars_actions_in_contexts_that_the_log_lacks(tmp_path):
    contexts, actions = np.random.default_rng(0).integers([[[5]], [[3]]], size=(2, 300, 1))
    log = bf.Episodes.from_arrays(contexts, actions, 1.0 * actions, terminated=True)
    mask = pd.DataFrame(True, index=[*log.context_ids, 99], columns=range(3))
    mask.loc[[0, 99], 2] = False
    bf.save(bf.learn_policy(log, available=mask, test_size=0), tmp_path / "policy")
    learned = bf.load(tmp_path / "policy")
    assert learned.act([0, 1, 99, 100]).tolist() == [1, 2, 1, 2]
    with pytest.raises(ValueError, match="no telling"):
        learned.act(["0"])
    odd = bf.learn_policy(
        log, available=lambda ids: np.arange(3) <= 2 - ids[:, None] % 2, test_size=0
    )
    assert odd.act([0, 1, 98, 99]).tolist() == [2, 1, 2, 1]
    assert odd.explain(log).agreement == pytest.approx(1)


def dosed(doses, targets):
    kinds = np.arange(len(doses)) % 2
    rewards = -np.abs(doses - np.take(targets, kinds)) / np.ptp(doses)
    seen = np.random.default_rng(0).normal(kinds, 0.1)[:, None, None]
    return bf.Trajectories(seen, doses[:, None], rewards[:, None], terminated=True)


def test_a_few_doses_stay_those_doses():
    doses = np.random.default_rng(1).choice([0, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 5], 1500)
    learned = bf.learn_policy(dosed(doses, [0.05, 2.5]), test_size=0, random_state=0)
    assert learned.act([0, 1]).tolist() == [0.05, 2.5]


def test_hundreds_of_whole_numbers_are_a_quantity_unless_they_are_labels(tmp_path):
    rng = np.random.default_rng(1)
    doses = rng.integers(400, size=1500)
    bf.save(bf.learn_policy(dosed(doses, [80, 300]), test_size=0), tmp_path / "policy")
    taken = bf.load(tmp_path / "policy").act([0, 1])
    assert taken.dtype.kind == "i"
    assert np.abs(taken - [80, 300]).max() < 40
    items = rng.integers(200, size=(6000, 1))
    log = bf.Trajectories(np.ones((6000, 1, 1)), items, rng.random(200)[items], terminated=True)
    assert len(settle_actions(log, rng)[1]) == 200


def corridor(n_episodes=60):
    """Return walks on a grid in two columns. Going right is free, and the far end pays."""
    rng, parts = np.random.default_rng(0), []
    for _ in range(n_episodes):
        actions = rng.integers(2, size=20)
        places = [rng.integers(5)]
        for action in actions:
            places.append(np.clip(places[-1] + 2 * action - 1, 0, 5))
        places = np.array(places)
        rewards = 1.0 * (places[1:] == 5) + 0.05 * (actions == 0)
        parts.append((np.c_[places // 2, places % 2], actions, rewards))
    return [list(part) for part in zip(*parts, strict=True)]


def test_recurring_rows_get_an_exact_plan_that_the_result_describes(tmp_path):
    learned = bf.learn_policy(bf.Trajectories(*corridor()), discount=0.9, test_size=0)
    bf.save(learned, tmp_path / "policy")
    learned, rows = bf.load(tmp_path / "policy"), np.array(list(np.ndindex(3, 2)))
    assert learned.method == "plan on exact rows"
    assert learned.act(rows).tolist() == learned.plan.act(learned.encoder(rows)).tolist() == [1] * 6
    assert learned.act([7, 7]) in (0, 1)


def test_fitted_values_look_ahead_as_far_as_the_horizon_whatever_the_order():
    seen, actions, rewards = corridor()
    rng = np.random.default_rng(0)
    seen = [np.c_[rng.uniform(rows @ [2, 1], rows @ [2, 1] + 0.5)] for rows in seen]
    for hidden in rewards[::3]:
        hidden[:] = np.nan
    whole = bf.Trajectories(seen, actions, rewards)
    first, second = (
        bf.learn_policy(log, horizon=8, test_size=0, random_state=0) for log in (whole, whole[::-1])
    )
    assert first.method == "fitted values"
    assert first.act([1.25, 2.25], step=0).tolist() == [1, 1]
    assert first.act([1.25, 2.25], step=7).tolist() == [0, 0]
    assert first.plan.value == second.plan.value


def test_where_actions_do_nothing_the_behaviour_is_cloned(fresh):
    rng = np.random.default_rng(0)
    rows = patients(rng, 1200)
    drugs = np.where(rng.random(1200) < 0.15, rng.choice(DRUGS, 1200), best_drug(rows))
    frame = rows.assign(action=drugs, reward=rng.normal(size=1200), terminal=True, probe=3)
    learned = learn(frame, test_size=0.5)
    assert np.mean(learned.act(fresh.assign(probe=3)) == best_drug(fresh)) > 0.9
    assert "cannot show a gain" in learned.plan.doubts[-1]
    assert "not used: 'probe'" in str(learned)
