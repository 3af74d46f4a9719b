"""The supervised models agree with their libraries, and find what each kind is there to find."""

import lightgbm
import numpy as np
import pytest
from sklearn.linear_model import Ridge

from bmdp_fast.persistence.archive import Archive
from bmdp_fast.persistence.regression import CLASSIFIER, TREES
from bmdp_fast.regression import linear
from bmdp_fast.regression.classifier import fit_classifier
from bmdp_fast.regression.trees import SETTINGS, boost_means

RNG = np.random.default_rng(0)
ROWS = np.column_stack([RNG.normal(size=(2000, 2)), RNG.integers(12, size=2000)])
ROWS[RNG.random(ROWS.shape) < 0.1] = np.nan
CODED, HELD = np.array([False, False, True]), np.arange(2000) % 4 == 0
MEANS = 1.0 * (ROWS[:, 0] > 0.3) + 2 * np.isnan(ROWS[:, 1]) + 3 * np.isin(ROWS[:, 2], [1, 7, 8])


def stored(record, model, path):
    with path.open("wb") as file, Archive(file, "w") as archive:
        content = record.dump(model, archive, "model")
    with path.open("rb") as file, Archive(file, "r") as archive:
        return record.load(content, archive, "model")


def test_trees_predict_what_lightgbm_does_with_categories_and_missing_values():
    targets = MEANS + np.random.default_rng(1).normal(size=2000)
    targets = (targets - targets.mean()) / targets.std()
    trees = boost_means(ROWS, targets, CODED, n_rounds=10)
    settings = SETTINGS | {"num_leaves": 12, "learning_rate": 0.2, "boost_from_average": False}
    theirs = lightgbm.train(settings, lightgbm.Dataset(ROWS, targets, categorical_feature=[2]), 10)
    rows = np.vstack([ROWS, [0, 0, 500], [0, 0, -1]])
    assert trees.members.any()
    np.testing.assert_allclose(trees.predict(rows)[:, 0], theirs.predict(rows), atol=1e-9)
    np.testing.assert_allclose(
        trees.values[trees.leaves(rows)].sum(axis=1), theirs.predict(rows), atol=1e-9
    )


def test_trees_keep_small_differences_between_large_targets():
    found = boost_means(ROWS, 1e9 + MEANS, CODED).predict(ROWS)[:, 0]
    assert np.abs(found - 1e9 - MEANS).mean() < 0.05


def test_held_out_rows_stop_the_boosting_of_noise():
    noise = np.random.default_rng(1).normal(size=2000)
    assert len(boost_means(ROWS, noise, held=HELD).roots) < 4
    assert len(boost_means(ROWS, noise).roots) == 40


@pytest.mark.parametrize("rows", [np.ones((50, 2)), ROWS[:3]])
def test_rows_that_cannot_be_split_give_the_mean(rows):
    targets = np.arange(len(rows), dtype=float)
    np.testing.assert_allclose(boost_means(rows, targets).predict(rows), targets.mean())


def test_rows_of_another_width_are_refused():
    with pytest.raises(ValueError, match="3 columns"):
        boost_means(ROWS, MEANS, n_rounds=1).predict(ROWS[:, :2])


def test_ridge_is_scikit_learn_s_at_the_penalty_that_it_chooses(monkeypatch):
    rng = np.random.default_rng(0)
    matrix, weights = rng.normal(size=(60, 30)), rng.random(60)
    signal, noise = 5 + matrix[:, 0], rng.normal(size=60)
    assert np.abs(linear.fit_ridge(matrix, noise).coefficients).max() < 0.1
    np.testing.assert_allclose(linear.fit_ridge(matrix, signal).predict(matrix)[:, 0], signal, 1e-4)
    monkeypatch.setattr(linear, "RIDGES", np.array([0.5]))
    theirs = Ridge(0.5 * weights.sum()).fit(matrix, noise, weights)
    ours = linear.fit_ridge(matrix, noise, weights)
    np.testing.assert_allclose(ours.predict(matrix)[:, 0], theirs.predict(matrix))


@pytest.mark.parametrize("kind", ["oblique", "checkered", "none"])
def test_the_classifier_finds_the_chances_of_an_exploring_rule(kind, tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2000, 8))
    usual, stray = {
        "oblique": ((rows @ rng.normal(size=(8, 3))).argmax(axis=1), 0.3),
        "checkered": ((rows[:, 0] > 0.5) * (1 + (np.abs(rows[:, 1]) > 0.7)), 0.3),
        "none": (np.zeros(2000, int), 1.0),
    }[kind]
    labels = np.where(rng.random(2000) < stray, rng.integers(3, size=2000), usual)
    model = fit_classifier(rows, labels, 3, HELD)
    true = stray / 3 + (1 - stray) * np.eye(3)[usual]
    assert np.abs(model.predict_proba(rows) - true).mean() < 0.06
    again = stored(CLASSIFIER, model, tmp_path / "model")
    np.testing.assert_array_equal(again.predict_proba(rows), model.predict_proba(rows))


@pytest.mark.parametrize("n_classes", [2, 4])
def test_a_class_that_never_occurs_gets_a_small_chance(n_classes):
    chances = fit_classifier(ROWS, np.zeros(2000, int), n_classes, HELD, CODED).predict_proba(ROWS)
    assert 0 < chances[:, 1:].min() <= chances[:, 1:].max() < 0.005


@pytest.mark.parametrize("link", [0, 10**6, -(10**6)])
def test_stored_trees_whose_links_loop_or_leave_the_arrays_do_not_load(link, tmp_path):
    trees = boost_means(ROWS, MEANS, n_rounds=2)
    trees.children[0, 0] = link
    with pytest.raises(ValueError, match="links"):
        stored(TREES, trees, tmp_path / "model")
