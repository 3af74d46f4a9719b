import numpy as np
import pytest

import bmdp_fast as bf

QUICK = {"weight_power": 0, "calibration_size": 0, "random_state": 0}


def rates(rng, shape=(150, 40)):
    factors = 0.5 * rng.normal(size=(shape[0], 2)) @ rng.normal(size=(2, shape[1]))
    return np.exp(factors + 0.4 * (rng.normal(size=(shape[0], 1)) + rng.normal(size=shape[1])))


def lognormal(rng, means, spread=1.0):
    return means * rng.lognormal(-(spread**2) / 2, spread, np.shape(means))


DRAWS = {
    "counts": lambda rng, means: 1.0 * rng.poisson(means),
    "lognormal": lognormal,
    "mostly zero": lambda rng, means: (
        (rng.random(len(means)) < means / 20) * lognormal(rng, 20 + 0 * means)
    ),
}


def log_of(kind, n_rewards=6000):
    rng = np.random.default_rng(0)
    true = rates(rng).clip(max=20 if kind == "mostly zero" else np.inf)
    X = rng.integers(true.shape, size=(n_rewards, 2))
    return true, X, DRAWS[kind](rng, true[*X.T])


def table(fit, shape):
    return fit.predict(np.argwhere(np.ones(shape))).reshape(shape)


def rmse(found, true):
    return np.sqrt(np.mean((found - true) ** 2))


@pytest.mark.parametrize(
    ("kind", "size"), [("counts", 4000), ("lognormal", 4000), ("mostly zero", 30_000)]
)
def test_skewed_rewards_keep_their_mean_and_show_their_structure(kind, size):
    true, X, y = log_of(kind, size)
    fit = bf.RewardCompleter(**QUICK).fit(X, y)
    assert (fit.likelihood_, len(fit.outliers_)) == ("tweedie", 0)
    assert fit.predict(X).mean() == pytest.approx(y.mean(), rel=0.02)
    by_action = np.bincount(X[:, 1], y) / np.bincount(X[:, 1])
    assert rmse(table(fit, true.shape), true) < 0.75 * rmse(by_action, true)


def test_means_that_level_off_are_not_extrapolated_far():
    rng = np.random.default_rng(0)
    true = rates(rng).clip(max=10)
    X = rng.integers(true.shape, size=(3000, 2))
    fit = bf.RewardCompleter(**QUICK).fit(X, lognormal(rng, true[*X.T]))
    assert table(fit, true.shape).max() < 2 * fit.predict(X).max()


def test_costs_in_other_units_mirror_revenue():
    true, X, y = log_of("lognormal", 2000)
    plain, costs = (bf.RewardCompleter(**QUICK).fit(X, each) for each in (y, -1e6 * y))
    np.testing.assert_allclose(table(costs, true.shape), -1e6 * table(plain, true.shape), rtol=1e-3)


def test_revenue_with_one_mean_everywhere_gets_no_factor():
    rng = np.random.default_rng(0)
    X = rng.integers((150, 40), size=(20_000, 2))
    y = (rng.random(len(X)) < 0.05) * lognormal(rng, np.full(len(X), 40.0))
    fit = bf.RewardCompleter(**QUICK).fit(X, y)
    assert fit.rank_ == 0
    assert rmse(table(fit, (150, 40)), 2) < 0.3


@pytest.mark.parametrize("follows", ["action", "contexts", "cells"])
def test_payouts_that_follow_something_belong_to_the_mean(follows):
    rng = np.random.default_rng(0)
    rows, columns = np.indices((30, 5))
    pays = {"action": columns == 0, "contexts": rows < 3, "cells": rows % 5 == columns}[follows]
    X = rng.integers(pays.shape, size=(30_000, 2))
    y = rng.normal(1, 0.3, len(X)) + 50 * pays[*X.T] * (rng.random(len(X)) < 0.05)
    found = table(bf.RewardCompleter(**QUICK).fit(X, y), pays.shape)
    assert found[pays].mean() == pytest.approx(y[pays[*X.T]].mean(), rel=0.15)
    assert found[~pays].mean() == pytest.approx(1, abs=0.1)


def test_the_luck_of_one_action_is_not_credited_to_contexts():
    rng = np.random.default_rng(0)
    X = rng.integers((100, 10), size=(20_000, 2))
    y = rng.normal(1, 0.2, len(X)) + 100 * (X[:, 1] == 0) * (rng.random(len(X)) < 0.03)
    found = table(bf.RewardCompleter(**QUICK).fit(X, y), (100, 10))
    assert rmse(found[:, 0], y[X[:, 1] == 0].mean()) < 0.7  # A cell's own mean errs by 3.8.


def test_payouts_seen_once_in_a_cell_are_shared_by_their_action(problem):
    data, rng = problem((200, 20), fill=0.6), np.random.default_rng(0)
    y = data.y + 30 * (data.X[:, 1] == 0) * (rng.random(len(data.y)) < 0.15)
    found = table(bf.RewardCompleter(**QUICK).fit(data.X, y), data.true.shape) - data.true
    assert found[:, 0].mean() == pytest.approx(4.5, abs=1.5)
    assert found[:, 0].max() < 10
    assert rmse(found[:, 1:], 0) < 0.2


@pytest.mark.parametrize("kind", ["counts", "lognormal"])
def test_corruptions_beside_a_long_tail_are_still_removed(kind):
    _, X, y = log_of(kind, 3000)
    fit = bf.RewardCompleter(**QUICK).fit(X, np.where(np.arange(len(y)) % 100, y, 99_999))
    assert fit.outliers_["reward"].tolist() == [99_999] * 30
    assert fit.predict(X).mean() == pytest.approx(y.mean(), rel=0.03)


def test_scattered_corruptions_of_one_sign_are_not_a_tail(problem):
    data = problem()
    fit = bf.RewardCompleter(**QUICK).fit(data.X, data.y + 30 * (np.arange(len(data.y)) % 30 == 0))
    assert fit.likelihood_ == "gaussian"
    assert data.error(fit) < 0.1


@pytest.mark.parametrize("block", [False, True])
def test_a_skewed_table_with_no_noise_is_completed_exactly(block):
    rng = np.random.default_rng(0)
    true = rng.lognormal(size=(100, 2)) @ rng.lognormal(size=(2, 30))
    if block:
        true = np.outer(np.arange(100) < 25, (np.arange(30) < 10) * (5.0 + np.arange(30)))
    seen = rng.random(true.shape) < 0.6
    fit = bf.RewardCompleter(**QUICK).fit(np.argwhere(seen), true[seen])
    assert rmse(table(fit, true.shape), true) < 0.02 * true.std()


def test_the_log_link_has_intervals_and_features_and_folds_in_and_saves(tmp_path):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, 1))
    true = rates(rng, (81, 30)) ** 0.5 * np.exp(features.T)
    X = np.argwhere(rng.random((80, 25)) < 0.5)
    fit = bf.RewardCompleter(likelihood="tweedie", action_features=features, random_state=0)
    bf.save(fit.fit(X, lognormal(rng, true[*X.T], 0.5)), tmp_path / "fit.bmdp")
    found = table(fit, (80, 30))
    fit = bf.load(tmp_path / "fit.bmdp")
    np.testing.assert_array_equal(table(fit, (80, 30)), found)
    np.testing.assert_allclose(found.mean(axis=0)[25:], true[:80, 25:].mean(axis=0), rtol=0.5)
    cells = np.argwhere(np.ones((80, 25)))
    (low, high), fresh = fit.predict_interval(cells).T, lognormal(rng, true[*cells.T], 0.5)
    assert np.mean((low <= fresh) & (fresh <= high)) == pytest.approx(0.9, abs=0.04)
    assert low.min() >= 0
    new = np.column_stack([np.full(250, 80), np.arange(250) % 25])
    y = lognormal(rng, 3 * true[*new.T], 0.5)
    assert fit.fold_in(new, y).predict(new).mean() == pytest.approx(y.mean(), rel=0.15)


def test_pamc_gets_the_same_means():
    true, X, y = log_of("lognormal", 4000)
    pamc = bf.PAMC(*true.shape, weight_power=0, random_state=0)
    pamc.observe(*X.T, y)
    pamc.refit()
    found = pamc.predict(*np.indices(true.shape))
    assert found.mean() == pytest.approx(y.mean(), rel=0.05)
    assert rmse(found, true) < 0.7 * true.std()


@pytest.mark.parametrize("likelihood", ["auto", "quasi", "tweedie"])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_any_small_skewed_input_gets_answers_of_its_own_size(seed, likelihood):
    rng = np.random.default_rng(seed)
    size = [1, 5, 40, 150][seed % 4]
    X = rng.integers(rng.integers(1, 12, size=2), size=(size, 2))
    y = rng.lognormal(0, 3, size) * (rng.random(size) < [0.1, 1][seed // 4])
    fit = bf.RewardCompleter(likelihood=likelihood, max_iter=50, random_state=0).fit(X, y)
    cells = np.argwhere(np.ones((13, 13)))
    assert (
        np.abs([fit.predict(cells), fit.predict_gated(cells).rewards]).max() <= 3 * y.max() + 1e-6
    )
    assert (np.diff(fit.predict_interval(cells)) >= 0).all()
