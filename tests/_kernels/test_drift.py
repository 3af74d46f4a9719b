import numpy as np

from bmdp_fast._kernels.drift import bias_evidence, next_signs


def test_next_signs():
    signs = next_signs(np.array([0, 1, 0, 0, 1]), 2, np.array([5.0, 5, -2, 3, -1]))
    assert signs.tolist() == [-1, -1, 1, 0, 0]


def test_bias_evidence_is_students_ratio_on_each_suffix():
    rng = np.random.default_rng(0)
    groups, directions = rng.integers(3, size=90), rng.choice([-1.0, 0, 1], 90, p=[0.1, 0.1, 0.8])
    errors = rng.normal(size=90) + 4 * (np.arange(90) > 60)
    tolerances, noise = rng.random((2, 90))
    wanted = np.zeros(90)
    for step in np.flatnonzero(directions):
        own, later = groups == groups[step], np.arange(90) >= step
        used = own & later & (directions != 0)
        excess, before = (directions * errors - tolerances)[used], errors[own & ~later]
        spread = max(excess.var(), noise[used].mean(), before @ before / max(len(before), 1))
        ratio = min(max(excess.mean(), 0) ** 2 / spread, 3)
        wanted[step] = (len(excess) - 1) / 2 * np.log1p(ratio)
    found = bias_evidence(groups, 3, errors, directions, tolerances, noise, 3.0)
    np.testing.assert_allclose(found, wanted, atol=1e-12)
