import numpy as np
import pytest
from scipy.spatial.distance import cdist

from bmdp_fast._kernels.clustering import assign, move_to_medians


@pytest.mark.parametrize(("manhattan", "metric"), [(True, "cityblock"), (False, "sqeuclidean")])
def test_assign_finds_the_nearest_centre(manhattan, metric):
    points, centres = np.split(np.random.default_rng(0).random((60, 13), np.float32), [55])
    labels, distances = np.empty(55, np.int64), np.empty(55, np.float32)
    assign(points, centres, manhattan, labels, distances)
    wanted = cdist(points, centres, metric)
    np.testing.assert_array_equal(labels, wanted.argmin(axis=1))
    np.testing.assert_allclose(distances, wanted.min(axis=1), rtol=1e-5)


def test_centres_become_weighted_medians_and_an_empty_one_stays():
    rng = np.random.default_rng(0)
    points, weights, labels = (
        rng.random((40, 5), np.float32),
        rng.random(40),
        rng.integers(3, size=40),
    )
    centres = np.full((4, 5), 7, np.float32)
    halves = np.tile(np.bincount(labels, weights, 4) / 2, (2, 1))
    move_to_medians(points, np.argsort(points.T.copy(), axis=1), weights, labels, halves, centres)
    for cluster in range(3):
        own = labels == cluster
        wanted = np.quantile(points[own], 0.5, axis=0, weights=weights[own], method="inverted_cdf")
        np.testing.assert_array_equal(centres[cluster], wanted)
    assert (centres[3] == 7).all()
