import numba
import numpy as np
import pytest

from bmdp_fast._kernels.vectors import exp, largest, load, log, maximum, splat, store, total


def test_log_and_exp_are_as_accurate_as_float32_allows():
    @numba.njit
    def apply(positive, negative, logs, exps):
        for at in range(0, len(positive), 8):
            store(logs, at, log(load(positive, at)))
            store(exps, at, exp(load(negative, at)))

    positive = np.r_[np.geomspace(1e-30, 1e30, 4000), np.linspace(0.99, 1.01, 800)].astype("f4")
    negative = np.linspace(-80, 0, len(positive)).astype("f4")
    logs, exps = np.empty_like(positive), np.empty_like(positive)
    apply(positive, negative, logs, exps)
    np.testing.assert_allclose(logs, np.log(positive.astype(float)), rtol=5e-7)
    np.testing.assert_allclose(exps, np.exp(negative.astype(float)), rtol=1e-5)


def test_arithmetic_is_lane_by_lane_and_checked_on_request():
    @numba.njit(boundscheck=True)
    def apply(values, at):
        a, b = load(values, 0), load(values, at)
        mixed = maximum((a + b) * a, (a - b) / splat(2))
        return total(mixed), largest(mixed)

    values = np.random.default_rng(0).standard_normal((2, 8))
    a, b = values
    mixed = np.maximum((a + b) * a, (a - b) / 2)
    np.testing.assert_allclose(apply(values, 8), (mixed.sum(), mixed.max()), rtol=1e-5)
    with pytest.raises(IndexError):
        apply(values, 9)
