import numpy as np
import pandas as pd
import pytest

from bmdp_fast import RewardCompleter, load, save

OPTIONS = {"weight_power": 0, "calibration_size": 0, "random_state": 0}
rng = np.random.default_rng(0)
PHI, PSI = rng.normal(size=(100, 3)), rng.normal(size=(30, 2))
TRUE = PHI @ rng.normal(size=(3, 2)) @ PSI.T + PHI[:, :1]
X = np.argwhere(rng.random((70, 30)) < 0.4)
Y = TRUE[*X.T] + 0.1 * rng.normal(size=len(X))
COLD = np.argwhere(np.ones((30, 30))) + np.array([70, 0])


def cold_error(predicted):
    return np.linalg.norm(predicted - TRUE[*COLD.T]) / np.linalg.norm(TRUE[*COLD.T])


@pytest.mark.parametrize("action_features", [None, PSI])
def test_features_predict_for_a_context_with_no_reward(action_features):
    fit = RewardCompleter(context_features=PHI, action_features=action_features, random_state=0)
    assert cold_error(fit.fit(X, Y).predict(COLD)) < 0.03
    assert np.median(np.diff(fit.predict_interval(COLD))) < 0.5
    assert cold_error(RewardCompleter(**OPTIONS).fit(X, Y).predict(COLD)) > 0.9


def test_action_features_alone():
    fit = RewardCompleter(action_features=PHI, **OPTIONS).fit(X[:, ::-1], Y)
    assert cold_error(fit.predict(COLD[:, ::-1])) < 0.03


def test_a_frame_is_aligned_by_id_and_units_do_not_matter():
    names = np.array([f"c{code:03}" for code in range(100)], dtype=object)
    frame = pd.DataFrame(PHI * [1e6, 1, 1e-6] + [0, 50, 0], index=names).iloc[::-1]
    fit = RewardCompleter(context_features=frame, **OPTIONS)
    fit.fit(pd.DataFrame({"context": names[X[:, 0]], "action": X[:, 1]}), Y)
    found = fit.predict(pd.DataFrame({"context": names[COLD[:, 0]], "action": COLD[:, 1]}))
    plain = RewardCompleter(context_features=PHI, **OPTIONS).fit(X, Y).predict(COLD)
    np.testing.assert_allclose(found, plain, atol=1e-3)


@pytest.mark.parametrize("features", [rng.normal(size=(120, 6)), np.ones((120, 2))])
def test_useless_features_do_no_harm(problem, features):
    data = problem()
    plain = data.error(RewardCompleter(**OPTIONS).fit(data.X, data.y))
    fit = RewardCompleter(context_features=features, **OPTIONS).fit(data.X, data.y)
    assert data.error(fit) < 1.03 * plain


@pytest.mark.parametrize(
    "spell",
    [
        lambda signs: pd.Categorical(signs @ [1, 2]),
        lambda signs: ["|".join(np.array(["Action", "Comedy"])[row]) or None for row in signs],
        lambda signs: [
            f"Part{at} {'RED ' * a}{'sky' * b}" for at, (a, b) in enumerate(signs.tolist())
        ],
    ],
    ids=["categories", "lists", "words"],
)
def test_text_predicts_for_a_context_with_no_reward(spell):
    signs = PHI[:, :2] > 0
    true = signs @ PSI.T
    fit = RewardCompleter(context_features=pd.DataFrame({"about": spell(signs)}), **OPTIONS)
    fit.fit(X, true[*X.T] + Y - TRUE[*X.T])
    assert np.abs(fit.predict(COLD) - true[*COLD.T]).mean() < 0.1


def test_a_slip_among_numbers_does_not_make_them_text():
    frame = pd.DataFrame({"age": ["4O", *map(str, range(99))]})
    with pytest.raises((TypeError, ValueError), match="context_features"):
        RewardCompleter(context_features=frame).fit(X, Y)


def catalogue():
    """Items as read_csv leaves them: ids from 1, dates as text, and gaps."""
    days = (PHI[:, 0] * 400).astype(int) * np.timedelta64(1, "D") + np.datetime64("2015-06-01")
    size = np.where(np.arange(100) % 5, PHI[:, 1], np.nan)
    table = pd.DataFrame({"item": 2**60 + np.arange(1, 101), "day": days.astype(str), "size": size})
    return table, PHI[:, 0] + np.nan_to_num(size, nan=3)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda table: table,
        lambda table: table.rename(columns={"item": "sku"}).sort_values("day"),
        lambda table: table[["size", "day", "item"]],
        lambda table: table.assign(day=pd.to_datetime(table["day"])).set_index("item"),
        lambda table: table.assign(day=pd.to_datetime(table["day"]).dt.strftime("%d/%m/%Y")),
    ],
    ids=["plain", "other name", "ids last", "indexed", "day first"],
)
def test_a_table_is_taken_as_read_csv_leaves_it(arrange, tmp_path):
    table, true = catalogue()
    pairs = pd.DataFrame({"user": X[:, 1], "item": table["item"].to_numpy()[X[:, 0]]})
    y, cold = true[X[:, 0]] + Y - TRUE[*X.T], pd.DataFrame({"user": 0, "item": table["item"][70:]})
    fit = RewardCompleter(action_features=arrange(table), **OPTIONS).fit(pairs, y)
    np.testing.assert_allclose(fit.predict(cold), true[70:], atol=0.1)
    save(fit, tmp_path / "fit.bmdp")
    again = load(tmp_path / "fit.bmdp").fit(pairs, y)
    np.testing.assert_allclose(again.predict(cold), fit.predict(cold), atol=1e-6)


def test_a_column_of_ids_that_lacks_one_is_not_read_by_position():
    table = pd.DataFrame({"code": np.arange(1, 101), "size": PHI[:, 0]})
    with pytest.raises(ValueError, match="no row for the observed id 0"):
        RewardCompleter(context_features=table).fit(X, Y)
