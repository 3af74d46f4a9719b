import numpy as np
import pytest

from bmdp_fast._kernels.admm import cell_products, dual_step, objective_terms, sparse_entries


def draw():
    rng = np.random.default_rng(0)
    values, fitted, dual = rng.normal(size=(3, 101))
    return values, rng.uniform(0.2, 3, 101), fitted, 0.3 * dual


def test_cell_products():
    rng = np.random.default_rng(0)
    left, right, out = rng.normal(size=(7, 3)), rng.normal(size=(5, 3)), np.empty(35)
    cell_products(left, right, *np.indices((7, 5), dtype=np.int32).reshape(2, -1), out)
    np.testing.assert_allclose(out, (left @ right.T).ravel())


@pytest.mark.parametrize("softness", [0.0, 1.0])
def test_dual_step(softness):
    values, weights, fitted, dual = draw()
    gain = weights * 2 / (weights + 2) if softness else 2
    free = gain * (values - fitted + dual / 2)
    expected = free.clip(-0.5 * weights, 0.5 * weights)
    new, work = dual.copy(), fitted.copy()
    violation, clipped = dual_step(values, weights, work, new, 2.0, 3.0, 0.5, softness)
    np.testing.assert_allclose(new, expected)
    np.testing.assert_allclose(work, (expected - dual) / 2 + expected / 3)
    assert violation == pytest.approx((((expected - dual) / 2) ** 2).sum())
    assert clipped == (free != expected).sum()


def test_objective_terms_and_sparse_entries():
    values, weights, fitted, dual = draw()
    residuals = values - fitted
    sparse = residuals - residuals.clip(-0.5, 0.5)
    loss = weights @ ((residuals - sparse) ** 2 / 2 + 0.5 * np.abs(sparse))
    found = objective_terms(values, weights, fitted, dual, 0.5, 1.0)
    np.testing.assert_allclose(found, [loss, dual @ values, (dual**2 / weights).sum() / 2])
    exact = residuals * (np.abs(dual) >= 0.5 * weights)
    for softness, expected in ((1.0, sparse), (0.0, exact)):
        work = fitted.copy()
        sparse_entries(values, weights, dual, 0.5, softness, 2.0, work)
        np.testing.assert_allclose(work, 2 * expected)
