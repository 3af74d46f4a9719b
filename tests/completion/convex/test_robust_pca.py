import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning

from bmdp_fast import robust_pca


def low_rank(found):
    return found.left @ found.right.T


def error(found, true):
    return np.linalg.norm(low_rank(found) - true) / np.linalg.norm(true)


def masked(data):
    return np.where(data.seen, data.noisy, np.nan)


def test_reaches_the_optimum_that_cvxpy_finds(problem):
    cp = pytest.importorskip("cvxpy")
    data = problem((20, 15), rank=2, fill=0.7, bias=0.4, wild=0.04)
    weights = data.seen / data.chance
    low, sparse = cp.Variable((20, 15)), cp.Variable((20, 15))
    loss = cp.multiply(weights, cp.square(data.noisy - low - sparse) / 2 + 0.3 * cp.abs(sparse))
    programme = cp.Problem(cp.Minimize(cp.sum(loss) + 1.5 * cp.normNuc(low)))
    programme.solve("SCS", eps=1e-9)
    options = {"weights": weights, "low_rank_penalty": 1.5, "sparse_penalty": 0.3}
    found = robust_pca(masked(data), tol=1e-10, **options)
    assert (found.noisy, found.converged) == (True, True)
    assert error(found, low.value) < 1e-6
    np.testing.assert_allclose(found.sparse, sparse.value * data.seen, atol=1e-5)

    rough = robust_pca(masked(data), tol=1e-2, **options)
    low.value, sparse.value = low_rank(rough), rough.sparse
    assert rough.n_iter < found.n_iter
    assert 0 < 1 - programme.value / programme.objective.value <= rough.gap <= 1e-2


@pytest.mark.parametrize(("rank", "fill"), [(3, 1), (14, 1), (3, 0.6)])
def test_noiseless_data_are_split_exactly(problem, rank, fill):
    data = problem((100, 100), rank=rank, fill=fill, noise=0, wild=0.04)
    found = robust_pca(data.noisy if fill == 1 else masked(data))
    assert (found.rank, found.noisy, found.converged) == (rank, False, True)
    assert error(found, data.true) < 1e-6
    spikes = (data.noisy - data.true) * (1 if fill == 1 else data.seen)
    np.testing.assert_allclose(found.sparse, spikes, atol=1e-4)


def test_noise_chooses_the_programme(problem):
    data = problem((80, 60), wild=0.03)
    found = robust_pca(data.noisy)
    assert (found.noisy, found.rank) == (True, 3)
    assert found.gap <= 1e-7
    assert found.sparse_penalty == pytest.approx(0.1345, rel=0.2)
    assert robust_pca(data.noisy, noise=False).rank > 10
    assert robust_pca(data.true, noise=True, tol=1e-3).noisy


def test_huge_outliers_do_not_loosen_the_answer(problem):
    data = problem((80, 60), noise=0, wild=0.03)
    assert error(robust_pca(data.true + 1e6 * (data.noisy - data.true)), data.true) < 1e-5


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_scale_does_not_matter(problem, scale):
    values = masked(problem((40, 30), fill=0.7))
    plain, scaled = robust_pca(values), robust_pca(values * scale)
    np.testing.assert_allclose(low_rank(scaled) / scale, low_rank(plain), atol=1e-5)
    assert scaled.sparse_penalty / scale == pytest.approx(plain.sparse_penalty)


def test_sparse_input_agrees_and_its_stored_zeros_count(problem):
    data = problem((40, 30), fill=0.7)
    data.noisy[0] = 0
    stored = sp.coo_array((data.y, data.X.T), shape=(40, 30))
    found, dense = robust_pca(stored.tocsc()), robust_pca(masked(data))
    np.testing.assert_allclose(low_rank(found), low_rank(dense), atol=1e-9)
    np.testing.assert_allclose(found.sparse.toarray(), dense.sparse, atol=1e-9)
    hidden = robust_pca(np.ma.masked_array(data.noisy, ~data.seen))
    np.testing.assert_allclose(low_rank(hidden), low_rank(dense))


@pytest.mark.filterwarnings("ignore:values has no observed cell")
def test_sparse_input_is_never_made_dense():
    values = sp.random_array((20_000, 20_000), density=1e-4, rng=0)
    robust_pca(sp.eye_array(6), noise=True)
    tracemalloc.start()
    with pytest.warns(ConvergenceWarning):
        robust_pca(values, low_rank_penalty=1.5, max_iter=5, tol=0.001)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # The dense matrix takes 3.2 GB.


def test_a_weight_of_zero_hides_a_cell(problem):
    data = problem((40, 30), fill=0.7)
    found = robust_pca(data.noisy, weights=sp.csr_array(data.seen * 1.0))
    np.testing.assert_allclose(low_rank(found), low_rank(robust_pca(masked(data))), atol=1e-9)


def test_a_warm_start_shortens_the_run(problem):
    values = masked(problem(wild=0.02))
    cold = robust_pca(values, tol=1e-5)
    warm = robust_pca(values + 1e-3, tol=1e-5, start=cold)
    assert warm.n_iter < 0.7 * cold.n_iter
    assert error(warm, low_rank(cold)) < 0.01


@pytest.mark.parametrize("level", [0.0, -3.0])
@pytest.mark.parametrize("shape", [(1, 1), (9, 1), (20, 12)])
@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.filterwarnings("ignore:values has no observed cell")
def test_constant_values_are_reproduced(level, shape, holes):
    values = np.full(shape, level)
    if holes:
        values[1::3, ::2] = np.nan
    found, seen = robust_pca(values), ~np.isnan(values)
    assert found.converged
    np.testing.assert_allclose((low_rank(found) + found.sparse)[seen], level, atol=1e-5)


def test_input_is_left_alone_and_the_cap_warns(problem, capsys):
    values = problem().noisy
    kept = values.copy()
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        assert not robust_pca(values, max_iter=3, progress=True).converged
    assert "iteration" in capsys.readouterr().err
    np.testing.assert_array_equal(values, kept)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([[1, np.inf]], {}, r"values\[0, 1\] is inf"),
        ([1, 2], {}, "must be a matrix"),
        ([[np.nan]], {}, "no observed cell"),
        ([[1, 2]], {"weights": [[1, -1]]}, r"weights\[0, 1\] is -1"),
        ([[1, 2]], {"weights": [1, 1]}, "weights must have shape"),
        ([[1, 2]], {"noise": "yes"}, "noise must be"),
        ([[1, 2]], {"noise": False, "sparse_penalty": 1}, "takes no penalty"),
        ([[1, 2]], {"low_rank_penalty": 0}, "low_rank_penalty"),
        (sp.coo_array(([1, 2], ([0, 0], [0, 0]))), {}, "twice"),
    ],
)
def test_bad_input(values, options, message):
    with pytest.raises(ValueError, match=message):
        robust_pca(values, **options)


def test_a_start_must_have_the_shape():
    with pytest.raises(ValueError, match="start must come from"):
        robust_pca(np.ones((3, 2)), start=robust_pca(np.ones((2, 2))))


@pytest.mark.parametrize(("side", "turn"), [("row", np.asarray), ("column", np.transpose)])
def test_a_row_or_column_that_was_never_seen_gets_a_warning(side, turn):
    values = np.outer(np.arange(1.0, 9), np.arange(1.0, 7))
    values[3] = np.nan
    with pytest.warns(UserWarning, match=rf"no observed cell in {side} 3 \(1 of 8\)"):
        found = robust_pca(turn(values))
    np.testing.assert_allclose(turn(found.left @ found.right.T)[3], 0, atol=1e-9)
