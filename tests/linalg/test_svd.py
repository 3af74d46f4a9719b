import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import ArpackError, aslinearoperator

from bmdp_fast.linalg import svd
from bmdp_fast.linalg.svd import truncated_svd

BLOCK = np.random.default_rng(0).random((25, 25))
HARD = {
    "blocks of ones": (np.kron(np.eye(4), np.ones((25, 25))), 4),
    "ones": (np.ones((30, 20)), 3),
    "identity": (np.eye(100), 5),
    "identical blocks": (np.kron(np.eye(4), BLOCK), 4),
    "zeros": (np.zeros((40, 30)), 3),
    "full rank asked": (BLOCK[:, :6], 6),
    "wide": (np.hstack([BLOCK, BLOCK**2]), 3),
    "tiny": (1e-200 * BLOCK, 3),
    "huge": (1e200 * BLOCK, 3),
}


def assert_right(matrix, rank, found):
    wanted = np.linalg.svd(matrix, compute_uv=False)
    scale = wanted[0] or 1
    np.testing.assert_allclose(found.values / scale, wanted[:rank] / scale, atol=1e-6)
    for vectors in (found.left, found.right):
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(rank), atol=1e-8)
    np.testing.assert_allclose(
        matrix / scale @ found.right, found.left * (found.values / scale), atol=1e-6
    )


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array, aslinearoperator])
@pytest.mark.parametrize("solver", svd.SOLVERS)
@pytest.mark.parametrize("name", HARD)
def test_inputs_that_fool_the_bare_solvers(name, solver, form):
    matrix, rank = HARD[name]
    assert_right(matrix, rank, truncated_svd(form(matrix), rank, solver=solver, random_state=0))


def test_no_seed_misses_a_repeated_value():
    matrix, rank = HARD["identical blocks"]
    for seed in range(30):
        assert_right(matrix, rank, truncated_svd(matrix, rank, solver="arpack", random_state=seed))


def test_a_missed_direction_is_found_and_added():
    matrix, rng = np.diag(np.arange(30.0, 0, -1)), np.random.default_rng(0)
    values = svd._verified(matrix, np.eye(30)[:, 1:5], 3, 1e-8, rng)[1]
    np.testing.assert_allclose(values, [30, 29, 28])


@pytest.mark.parametrize("solver", ["arpack", "propack"])
def test_the_chosen_solver_answers_an_ordinary_matrix(solver):
    matrix = sp.random_array((300, 250), density=0.05, rng=0)
    found = truncated_svd(matrix, 4, solver=solver, random_state=0)
    assert found.solver == solver
    assert_right(matrix.toarray(), 4, found)


def test_dense_is_the_last_resort_and_only_when_small(monkeypatch):
    def fail(*_):
        raise ArpackError(-9)

    monkeypatch.setattr(svd, "_arpack", fail)
    assert truncated_svd(BLOCK, 2, solver="arpack").solver == "dense"
    with pytest.raises(np.linalg.LinAlgError, match="Raise tol"):
        truncated_svd(sp.eye_array(5000), 2)


def test_one_seed_gives_one_answer_on_deficient_rank():
    first, second = (truncated_svd(np.ones((300, 250)), 3, random_state=1) for _ in range(2))
    np.testing.assert_array_equal(first.left, second.left)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array, aslinearoperator])
def test_nan_is_refused(form):
    with pytest.raises(ValueError, match="finite"):
        truncated_svd(form(np.where(np.eye(25), np.nan, BLOCK)), 2)


def test_rank_above_the_shape_is_refused():
    with pytest.raises(ValueError, match="rank must be at most 25"):
        truncated_svd(BLOCK, 26)
