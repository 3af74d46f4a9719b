import numpy as np
import pytest
import scipy.sparse as sp

from bmdp_fast.linalg import multigrid
from bmdp_fast.linalg.multigrid import solve_chain


def grid(side):
    line = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(side, side))
    links = sp.kronsum(line, line)
    return sp.csr_array(sp.diags_array(1 / links.sum(axis=1)) @ links)


def random_chain(n, degree):
    targets = np.random.default_rng(0).integers(n, size=n * degree)
    return sp.csr_array(
        (np.full(n * degree, 1 / degree), (np.arange(n).repeat(degree), targets)), shape=(n, n)
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("chain", "solvers"),
    [
        (grid(10), {"dense"}),
        (grid(25), {"bicgstab"}),
        (grid(100), {"multigrid"}),
        (random_chain(5000, 6), {"sweeps", "bicgstab"}),
        (random_chain(5000, 1), {"multigrid", "direct"}),
    ],
)
def test_each_kind_of_chain_is_solved_by_the_method_that_suits_it(chain, solvers, transposed):
    chain = 0.9999 * (chain.T if transposed else chain)
    expected = np.random.default_rng(0).random(chain.shape[0])
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    found = solve_chain(chain, expected - chain @ expected)
    np.testing.assert_allclose(found.values, expected, atol=1e-5)
    assert found.solver in solvers
    assert np.array_equal(state, np.random.get_state()[1])  # noqa: NPY002


def test_a_low_rank_term_and_a_guess():
    chain, expected = 0.999 * grid(60), np.random.default_rng(0).random(3600)
    rhs = expected - chain @ expected - 0.0009 * expected.mean()

    def rest(values):
        return np.full(3600, 0.0009 * values.mean())

    np.testing.assert_allclose(solve_chain(chain, rhs, low_rank=rest).values, expected, atol=1e-6)
    assert solve_chain(chain, rhs, low_rank=rest, guess=expected).solver == "sweeps"


def test_a_preconditioner_that_breaks_down_is_not_believed(monkeypatch):
    monkeypatch.setattr(multigrid, "_multigrid", lambda system: lambda vector: vector * np.nan)
    chain, rhs = 0.9999 * grid(100), np.random.default_rng(0).random(10_000)
    found = solve_chain(chain, rhs)
    assert found.solver == "direct"
    np.testing.assert_allclose(found.values - chain @ found.values, rhs, atol=1e-5)
