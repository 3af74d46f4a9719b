import numpy as np
import pytest

from bmdp_fast import RewardCompleter

OPTIONS = {"weight_power": 0, "calibration_size": 0, "random_state": 0}
CELLS = np.argwhere(np.ones((150, 20)))


def gate(true):
    """Return the gated rewards, and their error over that of per-cell averages."""
    rng = np.random.default_rng(1)
    picks = rng.integers(true.size, size=6000)
    y = true.ravel()[picks] + 0.5 * rng.normal(size=6000)
    gated = RewardCompleter(**OPTIONS).fit(CELLS[picks], y).predict_gated(CELLS)
    averages = np.bincount(picks, y, true.size) / np.bincount(picks, minlength=true.size).clip(1)
    errors = gated.rewards - true.ravel()
    assert np.mean((errors / gated.std)[picks] ** 2) == pytest.approx(1, abs=0.4)
    return gated, np.linalg.norm(errors) / np.linalg.norm(averages - true.ravel())


def test_structure_is_used(problem):
    gated, ratio = gate(problem((150, 20)).true)
    assert ratio < 0.4
    assert gated.abstained.mean() < 0.1


def test_without_structure_it_abstains_and_does_no_harm():
    gated, ratio = gate(np.random.default_rng(0).normal(size=(150, 20)))
    assert ratio < 1
    assert gated.abstained.mean() > 0.9


def test_real_spikes_are_kept(problem):
    true = problem((150, 20)).true
    true.flat[::53] += 5
    gated, ratio = gate(true)
    assert ratio < 0.7
    assert np.median(np.abs(gated.rewards - true.ravel())[::53]) < 0.4


def test_leaving_a_cell_out_by_formula_matches_refitting(problem):
    data = problem((60, 20), fill=0.5, noise=0.3)
    whole = RewardCompleter(3, **OPTIONS).fit(data.X, data.y)
    chosen = np.arange(0, len(data.y), 40)
    formula, _ = whole.table_.model.leave_out(whole.table_.cells.take(chosen), np.ones(len(chosen)))
    refits = [
        RewardCompleter(3, **OPTIONS)
        .fit(np.delete(data.X, at, 0), np.delete(data.y, at))
        .predict(data.X[[at]])[0]
        for at in chosen
    ]
    in_sample = whole.predict(data.X[chosen])
    assert np.linalg.norm(formula - refits) < np.linalg.norm(in_sample - refits) / 3
