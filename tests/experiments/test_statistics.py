import numpy as np
import pytest

from bmdp_fast.experiments.statistics import hedges_g, paired_comparisons

# Student's sleep data.
FIRST = np.array([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
SECOND = np.array([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])


def test_paired_comparisons():
    table = paired_comparisons([(FIRST, SECOND), (FIRST, FIRST), (FIRST + 1, FIRST)])
    found = table.loc[0, ["difference", "low", "high", "p"]]
    np.testing.assert_allclose(found, [1.58, 0.7001142, 2.4598858, 0.002833], rtol=1e-4)
    np.testing.assert_allclose(table["q"], [0.002833 * 3 / 2, 1, 0], rtol=1e-4)


def test_hedges_g():
    pooled = np.sqrt((FIRST.var(ddof=1) + SECOND.var(ddof=1)) / 2)
    assert hedges_g(FIRST, SECOND) == pytest.approx(1.58 / pooled * (1 - 3 / 71), rel=1e-3)
