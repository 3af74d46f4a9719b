import numpy as np
import pytest
from scipy.special import expit

from bmdp_fast import RewardCompleter

rng = np.random.default_rng(0)
RATES = expit(-1.5 + rng.normal(size=(80, 2)) @ rng.normal(size=(2, 25)) / 1.5)
X = rng.integers(RATES.shape, size=(16_000, 2))
Y = 1.0 * (rng.random(len(X)) < RATES[*X.T])
CELLS = np.argwhere(RATES)


def test_clicks_are_recognised_and_their_intervals_cover_the_rates():
    fit = RewardCompleter(random_state=0).fit(X, Y)
    gaussian = RewardCompleter(likelihood="gaussian", random_state=0).fit(X, Y)
    assert (fit.likelihood_, gaussian.likelihood_, fit.rank_) == ("bernoulli", "gaussian", 2)
    ours, theirs = (np.std(each.predict(CELLS) - RATES.ravel()) for each in (fit, gaussian))
    assert ours < theirs < 0.5 * RATES.std()
    low, high = fit.predict_interval(CELLS).T
    assert np.mean((low < RATES.ravel()) & (RATES.ravel() < high)) == pytest.approx(0.9, abs=0.05)
    assert np.median(high - low) < 0.25


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("size", [1, 500])
def test_no_clicks_or_only_clicks_get_a_finite_answer(level, size):
    fit = RewardCompleter(likelihood="bernoulli").fit(X[:size], np.full(size, level))
    gaps = np.abs(fit.to_frame()[["reward", "low", "high"]] - level)
    assert ((gaps > 0) & (gaps < 1)).all(axis=None)
    assert gaps["reward"].max() < 1 / (size + 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": "bernoulli"}, r"rewards of 0 and 1, but y\[2\] is 0.5"),
        ({"likelihood": "poisson"}, "likelihood must be"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        RewardCompleter(**options).fit(X[:3], [0, 1, 0.5])
