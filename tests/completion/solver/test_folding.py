import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bmdp_fast as bf
from bmdp_fast import RewardCompleter


@pytest.mark.parametrize("kind", ["plain", "action features", "context features", "clicks"])
def test_new_contexts_are_nearly_as_good_as_in_a_refit(problem, kind, tmp_path):
    data, rng = problem((150, 40), rank=2, wild=0.02), np.random.default_rng(1)
    X, y, true = data.X, data.y, data.true
    if kind == "clicks":
        X, true = np.tile(X, (8, 1)), expit(true)
        y = rng.random(len(X)) < true[*X.T]
    options = {
        "action features": {"action_features": true[:2].T},
        "context features": {"context_features": true[:, :1]},
    }.get(kind, {})
    new, old_cells = X[:, 0] % 5 == 2, data.unseen[data.unseen[:, 0] % 5 != 2]
    cells = data.unseen[data.unseen[:, 0] % 5 == 2]
    fit = RewardCompleter(random_state=0, **options).fit(X[~new], y[~new])
    before, refit = fit.predict(old_cells), RewardCompleter(random_state=0, **options).fit(X, y)
    fit.fold_in(X[new], y[new])
    ours, best = (np.std(each.predict(cells) - true[*cells.T]) for each in (fit, refit))
    assert ours < 1.2 * best
    np.testing.assert_array_equal(fit.predict(old_cells), before)
    low, high = fit.predict_interval(cells).T
    wanted = (true if kind == "clicks" else data.noisy)[*cells.T]
    assert 0.8 < np.mean((low < wanted) & (wanted < high)) < 0.98
    assert len(fit.outliers_) == pytest.approx(len(refit.outliers_), rel=0.1)
    bf.save(fit, tmp_path / "fit.bmdp")
    pd.testing.assert_frame_equal(bf.load(tmp_path / "fit.bmdp").top(2), fit.top(2))


def test_rewards_may_come_in_instalments_and_unknown_actions_are_left_out(problem):
    data = problem((60, 20), rank=2)
    X = pd.DataFrame({"user": [f"u{row}" for row in data.X[:, 0]], "item": data.X[:, 1]})
    once, twice = (RewardCompleter(random_state=0).fit(X, data.y) for _ in range(2))
    new = pd.DataFrame({"item": [0, 1, 2, 3, 0, 4], "user": "newcomer"})
    rewards = data.noisy[0, new["item"]] + [0, 0, 0, 0, 0.1, 0]
    once.fold_in(new, rewards)
    twice.fold_in(new[:3], rewards[:3]).fold_in(new[3:], rewards[3:])
    with pytest.warns(UserWarning, match="unknown actions 77"):
        twice.fold_in(new[:1].assign(item=77), [1.0])
    pd.testing.assert_frame_equal(once.to_frame(), twice.to_frame())
    assert once.to_frame(new)["count"].tolist() == [2, 1, 1, 1, 2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": "bernoulli"}, "rewards of 0 and 1"),
        ({"bounds": (0, 2)}, "bounds are 0 and 2"),
    ],
)
def test_it_refuses_rewards_that_the_fit_would(options, message):
    fit = RewardCompleter(**options).fit([[0, 0], [1, 1]], [0, 1])
    with pytest.raises(ValueError, match=message):
        fit.fold_in([[2, 0]], [3])
