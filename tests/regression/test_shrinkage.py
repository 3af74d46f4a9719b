import numpy as np
import pytest

from bmdp_fast.regression.shrinkage import shrink_means


def tallies(groups, values, size):
    return [np.bincount(groups, values**power, size) for power in range(3)]


@pytest.mark.parametrize("cautious", [False, True])
def test_the_posterior_is_that_of_the_true_model(cautious):
    rng = np.random.default_rng(0)
    truth, groups = rng.normal(0, 0.5, 4000), rng.integers(3990, size=16_000)
    counts, sums, squares = tallies(groups, rng.normal(truth[groups]), 4000)
    found = shrink_means(counts, sums, squares, cautious=cautious)
    assert np.abs(found.means - sums / (counts + 4)).mean() < 0.04
    assert np.mean((found.means - truth) ** 2 / found.variances) == pytest.approx(1, abs=0.1)
    assert not found.means[3990:].any()


def test_values_without_noise_stay_and_lone_ones_show_nothing():
    exact = shrink_means(*tallies(np.array([0, 0, 1, 1]), np.array([2.0, 2, -1, -1]), 3))
    np.testing.assert_allclose(exact.means, [2, -1, 0])
    np.testing.assert_allclose(exact.variances, [0, 0, 2.5])
    lone = shrink_means(*tallies(np.arange(3), np.array([2.0, -1, 5]), 3))
    np.testing.assert_allclose(lone.means, 0, atol=1e-12)
