import numpy as np
import pytest
import scipy.sparse as sp

from bmdp_fast.linalg.operators import LowRankPlusSparse, krylov_norm, subspace_step


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_operator_multiplies_like_the_sum(form):
    rng = np.random.default_rng(0)
    left, right, rest = rng.normal(size=(6, 2)), rng.normal(size=(4, 2)), rng.normal(size=(6, 4))
    operator, dense = LowRankPlusSparse(left, right, form(rest)), left @ right.T + rest
    np.testing.assert_allclose(operator @ np.eye(4), dense)
    np.testing.assert_allclose(operator.T @ np.ones(6), dense.sum(0))


def test_subspace_steps_reach_the_leading_triplets():
    rng = np.random.default_rng(0)
    matrix, right = rng.normal(size=(30, 20)) * 0.7 ** np.arange(20), rng.normal(size=(20, 3))
    for _ in range(60):
        left, values, right = subspace_step(matrix, right)
    np.testing.assert_allclose(values, np.linalg.svd(matrix)[1][:3])
    np.testing.assert_allclose(matrix @ right, left * values, atol=1e-6)


def test_krylov_norm():
    rng = np.random.default_rng(0)
    for matrix in (rng.normal(size=(80, 50)), np.ones((5, 9)), np.zeros((3, 3)), np.ones((4, 1))):
        assert krylov_norm(matrix, rng, 25) == pytest.approx(np.linalg.norm(matrix, 2), rel=1e-4)
