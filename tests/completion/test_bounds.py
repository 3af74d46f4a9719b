import numpy as np
import pytest

from bmdp_fast import RewardCompleter


def draw(means, kind, seed=0):
    rng = np.random.default_rng(seed)
    seen = rng.random(means.shape) < 0.3
    rewards = rng.poisson(means) if kind == "counts" else rng.random(means.shape) < means
    return np.argwhere(seen), 1.0 * rewards[seen], np.argwhere(~seen), means[~seen]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("kind", "rate"), [("clicks", 0.04), ("counts", 0.2)])
def test_pure_noise_gets_its_mean(kind, rate, seed):
    X, y, unseen, _ = draw(np.full((150, 40), rate), kind, seed)
    fit = RewardCompleter(random_state=0).fit(X, y)
    assert fit.outliers_.empty
    assert np.sqrt(np.mean((fit.predict(unseen) - rate) ** 2)) < 0.25 * y.std()


@pytest.mark.parametrize("chance", [0.6, 1])
def test_a_rare_block_is_still_found_and_stays_in_range(chance):
    X, y, unseen, true = draw(chance * np.outer(np.arange(400) < 60, np.arange(60) < 15), "clicks")
    fit = RewardCompleter(random_state=0).fit(X, y)
    found, intervals = fit.predict(unseen), fit.predict_interval(unseen)
    assert np.sqrt(np.mean((found - true) ** 2)) < 0.6 * true.std()
    assert 0 <= intervals.min() < found.min() < 0.01
    assert found.max() <= intervals.max() <= 1
    assert ((intervals[:, 0] <= found) & (found <= intervals[:, 1])).all()
    moved = RewardCompleter(random_state=0).fit(X, 7 - 4 * y)
    np.testing.assert_allclose(moved.predict(unseen), 7 - 4 * found, atol=0.05)


def test_continuous_rewards_may_be_predicted_beyond_those_seen():
    true = np.outer(np.linspace(1, 2, 30), np.linspace(1, 2, 20))
    seen = true < 3.5
    fit = RewardCompleter(random_state=0).fit(np.argwhere(seen), true[seen])
    assert fit.predict([[29, 19]]) == pytest.approx(4, abs=0.05)


def test_ratings_stay_on_their_scale_even_where_one_end_is_rare():
    rng = np.random.default_rng(0)
    ratings = (3.8 + 0.8 * (rng.normal(size=(100, 1)) + rng.normal(size=40))).round().clip(1, 5)
    seen = rng.random(ratings.shape) < 0.3

    def ends(**options):
        fit = RewardCompleter(random_state=0, **options).fit(np.argwhere(seen), ratings[seen])
        return fit.to_frame()["low"].min(), fit.to_frame()["high"].max()

    assert ends() == (1, 5)
    assert ends(bounds=(0.75, 5.25)) == (0.75, 5.25)
    assert np.ptp(ends(bounds=None)) > 5
    with pytest.raises(ValueError, match="bounds are 2 and 5, but y"):
        ends(bounds=(2, 5))
