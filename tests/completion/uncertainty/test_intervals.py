import numpy as np
import pytest

from bmdp_fast import RewardCompleter
from bmdp_fast.completion.uncertainty.intervals import conformal_quantile


def covered(data, completer, **options):
    low, high = completer.predict_interval(data.unseen, **options).T
    return np.mean((low <= data.noisy[~data.seen]) & (data.noisy[~data.seen] <= high))


def test_weighted_intervals_cover_where_the_policy_never_went(problem):
    results, rarest = [], []
    for seed in range(5):
        data = problem((250, 80), fill=0.2, bias=0.9, seed=seed)
        data.noisy[:] = data.true + (data.noisy - data.true) * np.sqrt(0.2 / data.chance)
        given, estimated = (
            RewardCompleter(4, weight_power=0, random_state=0).fit(data.X, data.y, propensity=p)
            for p in (data.chance[data.seen], None)
        )
        results.append(
            [
                covered(data, given, propensity=data.chance[~data.seen]),
                covered(data, estimated),
                covered(data, given, coverage=0.6),
                covered(data, given, method="split"),
            ]
        )
        low, high = estimated.predict_interval(data.unseen).T
        inside = (low <= data.noisy[~data.seen]) & (data.noisy[~data.seen] <= high)
        rarest.append(inside[np.argsort(data.chance[~data.seen])[: len(low) // 10]].mean())
    assert np.mean(rarest) > 0.85
    *weighted, split = np.mean(results, axis=0)
    np.testing.assert_allclose(weighted, [0.9, 0.9, 0.6], atol=0.04)
    assert split < 0.8


def test_the_quantile_puts_the_new_weight_at_infinity():
    ones = np.ones(1)
    assert conformal_quantile(np.arange(5.0), np.ones(5), ones, 0.9) == np.inf
    assert conformal_quantile(np.arange(9.0), np.ones(9), ones, 0.9) == 8
    found = conformal_quantile(
        np.array([3.0, 1, 2]), np.array([1.0, 6, 1]), np.array([0, 3, 9]), 0.6
    )
    assert found.tolist() == [1, 2, np.inf]


@pytest.mark.parametrize("repeats", [1, 50])
@pytest.mark.parametrize("method", ["weighted", "split", "gaussian"])
def test_the_papers_two_by_two_example_leaves_its_missing_cell_open(method, repeats):
    """Rank one allows any value at (B, 1), once the other action pays zero everywhere."""
    X, y = [("A", 1), ("A", 2), ("B", 2)] * repeats, [10, 0, 0] * repeats
    completer = RewardCompleter(1, random_state=0).fit(X, y)
    low, high = completer.predict_interval([("B", 1)], method=method)[0]
    assert low <= 0
    assert high >= 20
    gated = completer.predict_gated([("B", 1)])
    assert gated.abstained.all()
    assert gated.std > 3


def test_the_gaussian_interval_is_the_papers(problem):
    data = problem()
    own = data.y[0] + np.array([0, 0.1, -0.05, 0.2])
    completer = RewardCompleter(calibration_size=0, random_state=0)
    completer.fit([*data.X, *[data.X[0]] * 3], [*data.y, *own[1:]])
    half = 1.959964 * np.sqrt(np.mean((own - completer.predict(data.X[:1])) ** 2) / 4)
    found = completer.predict_interval(
        [data.X[0], data.unseen[0]], coverage=0.95, method="gaussian"
    )
    np.testing.assert_allclose(np.diff(found).ravel(), [2 * half, np.inf], rtol=1e-6)
    with pytest.raises(ValueError, match="calibration_size=0"):
        completer.predict_interval(data.X)


def test_an_unknown_id_gets_the_width_of_the_prior(problem):
    data = problem()
    completer = RewardCompleter(random_state=0).fit(data.X, data.y)
    widths = np.diff(completer.predict_interval([[0, 0], [999, 0], [0, 999], [-1, -1]])).ravel()
    spreads = [0.1, data.noisy[:, 0].std(), data.noisy[0].std(), data.noisy.std()]
    np.testing.assert_allclose(widths, 2 * 1.645 * np.array(spreads), rtol=0.25)
    assert np.isinf(completer.predict_interval([[0, 0]], propensity=[1e-6])).all()


def test_a_fully_observed_table_has_intervals(problem):
    data = problem((40, 20))
    X = np.argwhere(data.chance)
    completer = RewardCompleter(random_state=0).fit(X, data.noisy.ravel(), propensity=np.ones(800))
    assert np.median(np.diff(completer.predict_interval(X))) == pytest.approx(0.37, rel=0.2)
