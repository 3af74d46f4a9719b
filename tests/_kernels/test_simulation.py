import numpy as np
import pytest

from bmdp_fast.models.block_mdp import alias_table


@pytest.mark.parametrize("seed", range(5))
def test_alias_tables_hold_exactly_the_distributions(seed):
    rng = np.random.default_rng(seed)
    sizes = [1, 2, 7, 300]
    rows = [
        rng.random(size) ** 8 * ((rng.random(size) < 0.6) | (np.arange(size) == 0))
        for size in sizes
    ]
    wanted = np.concatenate([row / row.sum() for row in rows])
    offsets = np.r_[0, np.cumsum(sizes)]
    _, thresholds, outcomes = alias_table(wanted, np.arange(len(wanted)), offsets)
    own, width = thresholds.clip(0, 1), np.repeat(sizes, sizes)
    found = np.bincount(outcomes.T.ravel(), np.r_[own / width, (1 - own) / width])
    np.testing.assert_allclose(found, wanted, atol=1e-12)
    assert not found[wanted == 0].any()
