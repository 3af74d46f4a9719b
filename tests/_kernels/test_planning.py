import numpy as np
import pytest
import scipy.sparse as sp

from bmdp_fast._kernels.planning import sweep_chain, take_rows


def test_rows_are_taken_and_weighted():
    table = sp.random_array((12, 7), density=0.3, format="csr", rng=0)
    rows, weights = np.array([11, 0, 0, 5]), np.array([2.0, 1.0, 0.0, -1.0])
    wanted = table[rows]
    indices, data = np.empty_like(wanted.indices), np.empty(wanted.nnz)
    take_rows(table.indptr, table.indices, table.data, rows, weights, indices, data)
    taken = sp.csr_array((data, indices, wanted.indptr), shape=wanted.shape)
    assert taken.toarray() == pytest.approx(weights[:, None] * table.toarray()[rows])


def test_a_sweep_is_one_product_and_returns_the_span_of_the_change():
    chain = sp.random_array((9, 9), density=0.3, format="csr", rng=0)
    gains, values, moved = np.random.default_rng(0).random((3, 9))
    span = sweep_chain(chain.indptr, chain.indices, chain.data, gains, values, moved)
    assert moved == pytest.approx(gains + chain.toarray() @ values)
    assert span == pytest.approx(np.ptp(moved - values))
