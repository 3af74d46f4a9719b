import numpy as np
from scipy.stats import norm

from bmdp_fast._kernels.gate import blend_cells, record_steps


def test_blend_matches_numerical_integration():
    completed, variances = np.array([0.0, 1, -1, 2]), np.array([0.1, 0.3, 0.05, 0.2])
    counts, means = np.array([0.0, 1, 3, 20]), np.array([7.0, 1.5, 3, 0])
    misfits, shares = np.array([0, 0.5, 9]), np.array([0.8, 0.15, 0.05])
    estimates, spreads = np.empty((2, 4))
    blend_cells(completed, variances, counts, means, 0.4, misfits, shares, estimates, spreads)
    grid = np.linspace(-30, 30, 60_001)
    for cell in range(4):
        density = norm.pdf(grid[:, None], completed[cell], np.sqrt(variances[cell] + misfits))
        density = density @ shares * np.exp(-counts[cell] * (grid - means[cell]) ** 2 / 0.8)
        mean = np.average(grid, weights=density)
        spread = np.sqrt(np.average((grid - mean) ** 2, weights=density))
        np.testing.assert_allclose([estimates[cell], spreads[cell]], [mean, spread], atol=1e-8)


def test_a_far_mean_does_not_underflow():
    one, out = np.ones(1), np.empty((2, 1))
    blend_cells(0 * one, one, one, 1e9 * one, 1e-6, np.array([0.0, 9]), np.array([0.9, 0.1]), *out)
    np.testing.assert_allclose(out[0], 1e9, rtol=1e-6)


def test_record_steps_decays_every_cell_and_tallies_rewards():
    rng = np.random.default_rng(0)
    cells, rewards = rng.integers(5, size=3000, dtype=np.int32), rng.normal(size=3000)
    rewards[rng.random(3000) < 0.5] = np.nan
    visits, tallies = np.zeros(5), np.zeros((3, 5))
    shown = ~np.isnan(rewards)
    earlier = np.empty((2, shown.sum()))
    unit = record_steps(cells, rewards, visits, tallies, 1.0, 1.5, earlier)  # It rescales twice.
    decayed = np.bincount(cells[-200:], (1 / 1.5) ** np.arange(200)[::-1])
    np.testing.assert_allclose(visits / unit, decayed)
    for cell in range(5):
        own = rewards[(cells == cell) & ~np.isnan(rewards)]
        np.testing.assert_allclose(tallies[:, cell], [len(own), own.mean(), len(own) * own.var()])
        last = earlier[:, cells[shown] == cell][:, -1]
        np.testing.assert_allclose(last, [len(own) - 1, own[:-1].mean()])
