import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_regressor
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from bmdp_fast import RewardCompleter


def quick(*args, **options):
    defaults = {"weight_power": 0, "calibration_size": 0, "random_state": 0}
    return RewardCompleter(*args, **defaults | options)


@pytest.mark.parametrize("solver", ["als", "admm"])
def test_finds_the_rank_the_noise_and_the_outliers(problem, solver):
    data = problem(wild=0.02, bias=0.3)
    fit = quick(solver=solver).fit(data.X, data.y)
    assert (fit.rank_, fit.converged_) == (3, True)
    assert fit.noise_ == pytest.approx(0.1, rel=0.1)
    assert data.error(fit) < 0.15
    wild = set(map(tuple, np.argwhere(data.seen & (np.abs(data.noisy - data.true) > 4))))
    listed = set(zip(fit.outliers_["context"], fit.outliers_["action"], strict=True))
    assert len(wild ^ listed) <= 2
    assert data.error(quick(solver=solver, robust=False).fit(data.X, data.y)) > 0.3


def test_a_large_table_grows_its_rank_and_ignores_threads(problem):
    data = problem((1000, 300), rank=9, fill=0.3)
    one, two = (quick(n_jobs=n_jobs).fit(data.X, data.y) for n_jobs in (1, 2))
    assert one.rank_ == 9
    assert data.error(one) < 0.05
    np.testing.assert_array_equal(one.predict(data.unseen), two.predict(data.unseen))


def test_rank_is_an_upper_bound(problem):
    data = problem()
    assert [quick(rank).fit(data.X, data.y).rank_ for rank in (0, 2, 10)] == [0, 2, 3]


def test_offsets_need_no_factor():
    rng = np.random.default_rng(0)
    table, seen = rng.normal(size=(40, 1)) + rng.normal(size=20), rng.random((40, 20)) < 0.5
    fit = quick().fit(np.argwhere(seen), table[seen])
    assert fit.rank_ == 0
    np.testing.assert_allclose(fit.predict(np.argwhere(~seen)), table[~seen], atol=1e-4)


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e30, 0), (3, 1e5)])
def test_rescaling_and_shifting_carry_over(problem, scale, shift):
    data = problem(wild=0.02, bias=0.5)
    plain, moved = (
        RewardCompleter(random_state=0).fit(data.X, y).predict_interval(data.unseen)
        for y in (data.y, scale * data.y + shift)
    )
    np.testing.assert_allclose((moved - shift) / scale, plain, atol=1e-3)


def test_the_point_estimate_uses_all_the_data(problem):
    data = problem(bias=0.5)
    with_intervals, without = (
        quick(weight_power=0.5, calibration_size=size).fit(data.X, data.y) for size in (0.25, 0)
    )
    np.testing.assert_array_equal(with_intervals.predict(data.X), without.predict(data.X))


def test_the_order_of_the_rows_does_not_matter(problem):
    data, rng = problem(), np.random.default_rng(1)
    X = data.X[rng.integers(len(data.X), size=4000)]
    y, order = data.true[*X.T] + 0.3 * rng.normal(size=4000), rng.permutation(4000)
    first, second = (
        RewardCompleter(random_state=0).fit(X[at], y[at]).predict_interval(data.unseen)
        for at in (slice(None), order)
    )
    np.testing.assert_array_equal(first, second)


def test_repeats_average_out_noise_and_outvote_wild_rewards(problem):
    data, rng = problem(), np.random.default_rng(1)
    X = data.X.repeat(9, axis=0)
    y = data.true[*X.T] + 0.6 * rng.normal(size=len(X))
    y[::90] += 50
    fit = quick().fit(X, y)
    assert data.error(fit) < data.error(quick().fit(X[1::9], y[1::9])) / 2
    assert fit.noise_ == pytest.approx(0.6, rel=0.1)
    assert (fit.outliers_["reward"] > 40).sum() == len(y[::90])


def test_only_a_spike_that_repeats_is_predicted(problem):
    data = problem()
    y = data.y.copy()
    at = [0, 100, 200]  # A spike seen twice, one seen once, and one that a repeat contradicts.
    y[at] += 9
    fit = quick().fit([*data.X, data.X[0], data.X[200]], [*y, y[0] + 0.05, y[200] - 9])
    np.testing.assert_allclose(fit.predict(data.X[at]), data.y[at] + [9, 0, 0], atol=0.4)
    assert fit.outliers_["confirmed"].tolist() == [True, False, False]


def test_an_action_that_alone_pays_is_no_outlier():
    rng = np.random.default_rng(0)
    X = np.argwhere(rng.random((200, 50)) < 0.4)
    fit = quick().fit(X, 10 * (X[:, 1] == 3) + 0.01 * rng.normal(size=len(X)))
    np.testing.assert_allclose(fit.predict([[999, 3], [0, 4]]), [10, 0], atol=0.05)


def test_rare_clicks_are_not_outliers():
    rng = np.random.default_rng(0)
    X = np.argwhere(rng.random((200, 50)) < 0.5)
    clicks = 1.0 * (rng.random(len(X)) < 0.03)
    assert quick().fit(X, clicks).predict(X).mean() == pytest.approx(clicks.mean(), rel=0.05)
    assert quick(robust=True).fit(X, clicks).predict(X).mean() < 0.005


def test_ids_are_the_users_own(problem):
    data = problem()
    by_code = quick().fit(data.X, data.y).predict(data.unseen)

    def named(cells):
        actions = [f"a{code:02}" for code in cells[:, 1]]
        return pd.DataFrame({"action": actions, "context": 10**12 + 7 * cells[:, 0], "other": 0})

    fit = quick().fit(named(data.X), data.y)
    np.testing.assert_array_equal(fit.predict(named(data.unseen)), by_code)
    assert fit.predict([(10**12, "a01")]) == fit.to_frame()["reward"][1]
    assert fit.predict([]).shape == (0,)


def test_to_frame(problem):
    data = problem()
    fit = quick(calibration_size=0.25).fit(data.X, data.y)
    frame = fit.to_frame(coverage=0.5)
    assert list(frame) == ["context", "action", "reward", "low", "high", "count", "observed"]
    np.testing.assert_array_equal(frame["count"], data.seen.ravel())
    np.testing.assert_array_equal(frame["observed"].dropna(), data.y)
    np.testing.assert_array_equal(frame[["low", "high"]], fit.predict_interval(frame, coverage=0.5))
    assert fit.to_frame([[500, 1]])["count"].tolist() == [0]
    diagonal = np.arange(8000).repeat(2).reshape(-1, 2)
    with pytest.raises(ValueError, match="past the limit"):
        quick(0).fit(diagonal, np.zeros(8000)).to_frame()


@pytest.mark.parametrize("solver", ["als", "admm"])
@pytest.mark.parametrize("level", [0.0, 7.0])
@pytest.mark.parametrize("shape", [(1, 1), (9, 1), (1, 9), (12, 8)])
def test_constant_rewards(shape, level, solver):
    X = np.argwhere(np.ones(shape))
    fit = RewardCompleter(solver=solver, random_state=0).fit(X, np.full(len(X), level))
    assert (fit.converged_, fit.rank_, len(fit.outliers_)) == (True, 0, 0)
    np.testing.assert_allclose(fit.predict([*X, [99, 99]]), level, atol=1e-9)


def test_one_column_gives_each_context_its_mean():
    rng = np.random.default_rng(0)
    means, contexts = 5 * rng.normal(size=30), np.arange(600) % 30
    X = np.column_stack([contexts, 0 * contexts])
    fit = RewardCompleter(random_state=0).fit(X, means[contexts] + 0.1 * rng.normal(size=600))
    np.testing.assert_allclose(fit.predict_gated(X[:30]).rewards, means, atol=0.1)
    assert np.corrcoef(fit.predict(X[:30]), means)[0, 1] > 0.99


@pytest.mark.parametrize("seed", range(25))
def test_any_small_input_gets_finite_answers(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 60)
    X = rng.integers(rng.integers(1, 9, size=2), size=(size, 2))
    y = [rng.integers(3, size=size), rng.standard_cauchy(size), X[:, 0] * X[:, 1]][seed % 3]
    options = {"context_features": rng.normal(size=(9, 2))} if seed % 4 == 0 else {}
    fit = RewardCompleter(random_state=0, **options).fit(X, y)
    cells = np.argwhere(np.ones((10, 10)))
    assert np.isfinite([fit.predict(cells), *fit.predict_gated(cells)]).all()
    assert (np.diff(fit.predict_interval(cells)) >= 0).all()


def test_tol_max_iter_and_progress(problem, capsys):
    data = problem(noise=0.5)
    loose, tight = (quick(tol=tol).fit(data.X, data.y).n_iter_ for tol in (0.1, 1e-4))
    assert loose < tight
    assert capsys.readouterr() == ("", "")
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        assert not quick(max_iter=3, progress=True).fit(data.X, data.y).converged_
    assert "sweep" in capsys.readouterr().err


def test_works_with_scikit_learn(problem):
    data = problem()
    with pytest.raises(NotFittedError):
        quick().predict(data.X)
    assert is_regressor(quick())
    assert clone(quick(4, clip=0.2)).get_params() == quick(4, clip=0.2).get_params()
    search = GridSearchCV(
        make_pipeline(FunctionTransformer(np.fliplr), quick(weight_power=0.5)),
        {"rewardcompleter__rank": [1, 3]},
        cv=KFold(3, shuffle=True, random_state=0),
    ).fit(data.X, data.y, rewardcompleter__propensity=data.chance[data.seen])
    assert search.best_params_ == {"rewardcompleter__rank": 3}
    assert search.best_score_ > 0.9
    copy = pickle.loads(pickle.dumps(search.best_estimator_))
    np.testing.assert_array_equal(copy.predict(data.unseen), search.predict(data.unseen))


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"y": [1, np.inf]}, r"y\[1\] is inf"),
        ({}, {"y": [1]}, "one reward for each of the 2 rows"),
        ({}, {"X": [], "y": []}, "at least one"),
        ({}, {"X": [[0, 1, 2]] * 2}, r"rows of \(context, action\)"),
        ({}, {"X": [[0.5, 1], [1, 1]]}, "Discretise"),
        ({}, {"propensity": [0.5, 0]}, r"propensity\[1\] is 0"),
        ({}, {"propensity": [1.5, 1]}, r"\(0, 1\]"),
        ({}, {"propensity": np.ones((2, 2))}, "one number for each"),
        ({"rank": 3}, {}, "rank=3 is above the shape"),
        ({"solver": "svd"}, {}, "solver must be"),
        ({"weighting": "ips"}, {}, "weighting must be"),
        ({"weight_power": -1}, {}, "weight_power must be"),
        ({"calibration_size": 1}, {}, "calibration_size must be"),
        ({"robust": "yes"}, {}, "robust must be"),
        ({"context_features": [[1.0]]}, {}, "no row for the observed id 1"),
        ({"action_features": [[1.0], [np.nan]]}, {}, r"action_features\[1, 0\] is nan"),
        ({"context_features": pd.DataFrame({"f": [1, 2, 3]}, [0, 1, 1])}, {}, "more than one row"),
        ({"context_features": [[1.0]]}, {"X": [["a", 0], ["b", 0]]}, "DataFrame indexed by id"),
    ],
)
def test_bad_input(options, changes, message):
    with pytest.raises(ValueError, match=message):
        RewardCompleter(**options).fit(**{"X": [[0, 0], [1, 1]], "y": [1, 2]} | changes)


def test_columns_are_known_by_the_names_that_were_fitted(problem):
    data = problem()
    frame = pd.DataFrame(data.X, columns=["user", "item"])
    fit = quick().fit(frame, data.y)
    for same in (frame[["item", "user"]], frame.assign(other=1), frame.set_axis([0, 1], axis=1)):
        np.testing.assert_array_equal(fit.predict(same), fit.predict(data.X))
    with pytest.raises(ValueError, match="those fitted were"):
        fit.predict(frame.set_axis(["item", "shop"], axis=1))
    flipped = quick().fit(frame[["item", "user"]].rename(columns={"item": "action"}), data.y)
    np.testing.assert_array_equal(flipped.actions_, fit.actions_)


def test_ids_of_the_other_kind_get_a_warning(problem):
    data = problem()
    with pytest.warns(UserWarning, match="are text, but those fitted are integers"):
        assert np.isfinite(quick().fit(data.X, data.y).predict([["3", 4]])).all()
