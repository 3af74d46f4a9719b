import numpy as np
import pytest
from scipy.spatial.distance import cdist

from bmdp_fast.linalg.nearest import nearest_centres


@pytest.mark.parametrize("n_centres", [1, 5, 40])
@pytest.mark.parametrize(("manhattan", "metric"), [(True, "cityblock"), (False, "sqeuclidean")])
def test_the_nearest_centre_is_found(n_centres, manhattan, metric):
    points = np.random.default_rng(0).random((100, 7), np.float32)
    labels, distances = nearest_centres(points, points[:n_centres], manhattan=manhattan)
    wanted = cdist(points, points[:n_centres], metric)
    np.testing.assert_array_equal(labels, wanted.argmin(axis=1))
    np.testing.assert_allclose(distances, wanted.min(axis=1), rtol=1e-5)


def test_centres_of_another_width_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        nearest_centres(np.ones((3, 4)), np.ones((2, 3)))
