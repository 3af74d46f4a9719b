import numpy as np
import pytest

from bmdp_fast._kernels import als
from bmdp_fast._kernels.lanes import aligned_zeros
from bmdp_fast.linalg import alternating


def draw_side(rng, count, size):
    roots = rng.normal(size=(count, size, size)) / 3
    return rng.normal(size=(count, size)), (roots @ roots.swapaxes(1, 2)).astype(np.float32)


def posterior(others, covariances, weights, targets, prior, noise):
    """The normal equations of one row, from the definition."""
    precision, shift = prior[:-1].copy(), prior[-1].copy()
    for mean, covariance, weight, target in zip(others, covariances, weights, targets, strict=True):
        regressors, spread = np.append(mean[:-1], 1), covariance.astype(float)
        spread[-1] = 0
        shift += weight * (regressors * (target - mean[-1]) - spread[:, -1]) / noise
        spread[:, -1] = 0
        precision += weight * (np.outer(regressors, regressors) + spread) / noise
    return np.linalg.solve(precision, shift), np.linalg.inv(precision)


@pytest.mark.parametrize(
    ("size", "tiled"), [(1, False), (2, False), (4, False), (5, False), (9, False), (10, True)]
)
def test_a_sweep_solves_the_rows_and_then_the_columns(size, tiled, monkeypatch):
    monkeypatch.setattr(alternating, "BLOCK_ROWS", 4)
    monkeypatch.setattr(alternating, "CELLS_PER_CHUNK", 20)
    monkeypatch.setattr(alternating, "CELLS_PER_SUM", 2)
    monkeypatch.setattr(alternating, "TILED_RANK", 0 if tiled else size)
    rng = np.random.default_rng(size)
    seen = rng.random((12, 8)) < 0.7
    seen[3], seen[:, 2] = False, False
    rows, columns = np.nonzero(seen)
    targets = 3 * rng.normal(size=len(rows))
    weights, inverse_spreads = rng.uniform(0.5, 2, (2, len(rows))).astype(np.float32)
    before = [draw_side(rng, count, size) for count in seen.shape]
    after = [tuple(map(np.copy, side)) for side in before]
    prior = np.vstack([np.eye(size) + 0.1, rng.normal(size=size)])
    cells = alternating.Alternation(
        np.append(0, seen.sum(1).cumsum()), columns.astype(np.int32), 8, n_jobs=1
    )
    assert len(cells.chunks) == 2
    loss = alternating.Loss(targets, weights, inverse_spreads, 1.5, 2.0, 0.7)
    found = cells.sweep(loss, after, [prior, prior], 1.2)

    (u, _), (v, _) = before
    errors = targets - (u[:, :-1] @ v[:, :-1].T + u[:, -1:] + v[:, -1])[seen]
    shares = np.minimum(1.5 / np.abs(errors * inverse_spreads), 1)
    fades = np.minimum(2 * shares, 1)
    pulls = weights * shares * fades
    np.testing.assert_allclose(cells.residuals, errors, rtol=1e-6)
    expected = [pulls @ (shares * errors**2), fades.sum(), pulls @ errors**2]
    np.testing.assert_allclose(found[:3], expected, rtol=1e-6)
    for side, codes, others, other in ((0, rows, columns, before[1]), (1, columns, rows, after[0])):
        for at, old in enumerate(before[side][0]):
            own = codes == at
            data = other[0][others[own]], other[1][others[own]], pulls[own], targets[own]
            mean, spread = posterior(*data, prior, 0.7)
            moved = old + (1.2 if own.any() else 1) * (mean - old)
            np.testing.assert_allclose(after[side][0][at], moved, atol=1e-5 if tiled else 1e-9)
            np.testing.assert_allclose(after[side][1][at], spread, atol=1e-6)

        means, covariances = (part[np.unique(codes)] for part in after[side])
        mean, (covariance, explained) = np.empty(size), np.empty((2, size, size))
        freedom = als.learn_prior(found.totals[side], 0.0, prior, mean, covariance, explained)
        np.testing.assert_allclose(mean, means.mean(axis=0))
        np.testing.assert_allclose(explained, np.cov(means.T, bias=True), atol=1e-9)
        np.testing.assert_allclose(covariance, explained + covariances.mean(axis=0), atol=1e-6)
        assert freedom == pytest.approx(means.size - np.sum(prior[:-1] * covariances), abs=1e-4)


def test_cell_variances_add_up_to_the_variance_of_the_product():
    rng = np.random.default_rng(0)
    sides, zero, parts = [draw_side(rng, 1, 4) for _ in range(2)], np.zeros(1, np.int32), []
    for own, other in (sides, sides[::-1]):
        als.cell_variances(own[1], *other, zero, zero, out := np.empty(1))
        parts.append(out[0])
    u, v = (rng.multivariate_normal(mean[0], spread[0], 200_000) for mean, spread in sides)
    sampled = (u[:, :-1] * v[:, :-1]).sum(1) + u[:, -1] + v[:, -1]
    assert sum(parts) == pytest.approx(sampled.var(), rel=0.02)


def test_aligned_zeros_start_on_a_cache_line():
    assert all(aligned_zeros(n, 4).ctypes.data % 64 == 0 for n in range(1, 20))
