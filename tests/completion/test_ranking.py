import tracemalloc

import numpy as np
import pandas as pd
import pytest

from bmdp_fast import RewardCompleter

QUICK = {"weight_power": 0, "calibration_size": 0, "random_state": 0}


@pytest.fixture(scope="module", params=["plain", "spikes", "features", "clicks"])
def fit(request, problem):
    data, rng = problem((60, 20), rank=2), np.random.default_rng(0)
    X, y = np.tile(data.X, (4, 1)), np.tile(data.y, 4) + 0.1 * rng.normal(size=4 * len(data.y))
    if request.param == "spikes":
        y += 9 * (X @ [20, 1] % 41 == 0)
    if request.param == "clicks":
        y = y > rng.logistic(size=len(y))
    features = data.true[:, :1] if request.param in ("features", "clicks") else None
    return RewardCompleter(context_features=features, **QUICK).fit(X, y)


@pytest.mark.parametrize("unobserved", [False, True])
@pytest.mark.parametrize("n", [3, 99])
def test_it_agrees_with_sorting_the_whole_table(fit, unobserved, n, monkeypatch):
    monkeypatch.setattr("bmdp_fast.completion.ranking.CELLS_PER_BLOCK", 150)
    whole = fit.to_frame().query("count == 0" if unobserved else "count >= 0")
    best = whole.sort_values(["context", "reward"], ascending=[True, False]).groupby("context")
    top = fit.top(n, unobserved=unobserved)
    pd.testing.assert_frame_equal(top.drop(columns="rank"), best.head(n).reset_index(drop=True))
    assert top["rank"].tolist() == (top.groupby("context").cumcount() + 1).tolist()


def test_contexts_come_as_asked_and_may_be_unknown(fit):
    top = fit.top(1, [7, 999, 2, 7])
    assert top["context"].tolist() == [7, 999, 2, 7]
    for context, reward in zip(top["context"], top["reward"], strict=True):
        assert reward == pytest.approx(fit.predict([[context, a] for a in range(20)]).max())
    with pytest.raises(ValueError, match="n must be"):
        fit.top(0)


def test_the_table_is_never_formed():
    X = np.column_stack([np.arange(12_000) % 4000, np.arange(12_000) // 3])
    fit = RewardCompleter(0, **QUICK).fit(X, np.sin(X[:, 1]))
    fit.top(1, [0])
    tracemalloc.start()
    top, peak = fit.top(2), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(top) == 8000
    assert peak < 4000 * 4000


@pytest.fixture(scope="module", params=["ratings", "clicks", "revenue", "costs"])
def any_fit(request):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(40, 1)) * rng.normal(size=15) + rng.normal(size=15)
    X = rng.integers(scores.shape, size=(900, 2))
    noisy = scores[*X.T] + 0.7 * rng.normal(size=900)
    y = {"ratings": noisy, "clicks": noisy > 0, "revenue": np.exp(noisy), "costs": -np.exp(noisy)}
    return RewardCompleter(calibration_size=0, random_state=0).fit(X, y[request.param])


@pytest.mark.parametrize("by", ["reward", "at_least"])
def test_lists_are_in_the_order_asked_for(any_fit, by):
    lists = any_fit.top(15, by=by)
    assert (np.diff(lists[by].to_numpy().reshape(40, 15)) <= 1e-5).all()
    assert (lists[by] <= lists["reward"]).all()


def test_only_allowed_actions_are_ranked(any_fit):
    lists = any_fit.top(15, [7, 3, 99])
    some = any_fit.top(2, [7, 3, 99], allowed={1, 5, 8})
    wanted = lists[lists["action"].isin([1, 5, 8])].groupby("context").head(2)
    assert some["action"].tolist() == wanted["action"].tolist()
    pairs = [(3, 2), (3, 4), (99, 0), (5, 1)]
    each = any_fit.top(5, [7, 3, 99], allowed=pairs)
    assert set(zip(each["context"], each["action"], strict=True)) == set(pairs[:3])
    assert any_fit.top(allowed=[]).empty
    with pytest.raises(ValueError, match="unknown actions 77"):
        any_fit.top(allowed=[1, 77])


def test_a_film_with_few_ratings_does_not_lead_by_its_lower_end():
    rng = np.random.default_rng(0)
    quality = np.linspace(-1, 1, 20)
    X = np.argwhere(rng.random((200, 20)) < 0.5)
    y = np.append(quality[X[:, 1]] + rng.normal(size=len(X)), [1.3] * 7)
    fit = RewardCompleter(random_state=0).fit([*X, *((user, 20) for user in range(7))], y)
    assert (fit.top(1)["action"] == 20).all()
    assert not (fit.top(1, by="at_least")["action"] == 20).any()


def test_a_list_of_purchases_is_not_ranked():
    X = np.random.default_rng(0).integers(20, size=(300, 2))
    with pytest.raises(ValueError, match=r"reward is 0\.1.*with a reward of 0"):
        RewardCompleter(random_state=0).fit(X, np.full(300, 0.1)).top()


def purchases(rng, means, cells):
    """One impression in ten pays, and by a skewed amount."""
    paid = rng.random(len(cells)) < 0.1
    return paid * 10 * means[*cells.T] * rng.lognormal(-0.32, 0.8, len(cells))


def test_a_busy_cell_of_revenue_keeps_its_own_mean():
    rng = np.random.default_rng(0)
    means = np.exp(rng.normal(0, 0.3, (100, 1)) + rng.normal(0, 0.5, 30))
    means[0, 0] /= 10
    cells = np.vstack([rng.integers(means.shape, size=(25_000, 2)), np.zeros((3000, 2), int)])
    completer = RewardCompleter(random_state=0).fit(cells, purchases(rng, means, cells))
    found = completer.top(1, [0], allowed=[0], by="at_least").iloc[0]
    assert found.reward == pytest.approx(means[0, 0], rel=0.25)
    assert 0 < found.at_least < means[0, 0]


def test_the_lower_end_allows_for_a_taste_too_faint_to_fit():
    rng = np.random.default_rng(0)
    means = np.exp(rng.normal(size=(120, 2)) @ rng.normal(0, 0.3, (2, 30)) + rng.normal(0, 0.5, 30))
    cells = rng.integers(means.shape, size=(30_000, 2))
    completer = RewardCompleter(random_state=0).fit(cells, purchases(rng, means, cells))
    found = completer.top(30, by="at_least")
    assert 0.87 < np.mean(found.at_least <= means[found.context, found.action]) < 0.995
