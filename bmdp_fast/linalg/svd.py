"""The one truncated SVD, with its answer checked.

On exact block structure, which is this package's ideal input, PROPACK returns wrong singular
values without complaint and ARPACK can miss a copy of a repeated one. So each iterative answer
must be orthonormal, have small residuals, and leave nothing larger behind. A missed direction is
added; any other failure falls back to the next solver.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import (
    ArpackError,
    LinearOperator,
    aslinearoperator,
    eigsh,
    svds,
)

from bmdp_fast._kernels.gram import gram_product
from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import check_choice, check_floats, check_integer, check_number
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import single_threaded

SOLVERS = ("auto", "arpack", "propack")  # "auto" is dense when small, and ARPACK otherwise.
DENSE_SIDE = 200  # Up to this many rows or columns, a dense solve costs less than iterating.
DENSE_FALLBACK_SIDE = 4000  # The Gram matrix that is formed when both solvers fail: 128 MB.
OVERSAMPLING = 2  # Spare values make PROPACK less likely to miss a copy of a repeated one.
SINGLE_TOL = 1e-3  # From here on float32 will do for a sparse matrix, and halves the memory read.
MAX_SEARCH_STEPS = 20  # ARPACK's own default, before it restarts.


class SVD(NamedTuple):
    """``matrix ~ left * values @ right.T``, values falling, and the solver that answered."""

    left: Floats
    values: Floats
    right: Floats
    solver: str


@single_threaded()
def truncated_svd(
    matrix: Any, rank: int, *, solver: str = "auto", tol: float = 1e-8, random_state: Seed = None
) -> SVD:
    """Return the leading singular triplets of an array, a sparse matrix or a LinearOperator.

    Parameters
    ----------
    matrix : array, sparse matrix or LinearOperator
    rank : int
        At most ``min(matrix.shape)``.
    solver : {"auto", "arpack", "propack"}
        The solver tried first. "auto" is dense when small and ARPACK otherwise.
    tol : float
        Residuals of the Gram matrix's eigenvectors, relative to its largest eigenvalue.
    random_state : int, Generator, RandomState or None

    Examples
    --------
    >>> truncated_svd(np.ones((30, 20)), 2, solver="propack", random_state=0).values.round(6)
    array([24.494897,  0.      ])
    """
    check_choice("solver", solver, SOLVERS)
    tol = check_number("tol", tol, 1e-12, 1)
    rng = as_generator(random_state)
    matrix, scale = _rescaled(matrix, np.float32 if tol >= SINGLE_TOL else np.float64, rng)
    rank = check_integer("rank", rank, at_most=min(matrix.shape))
    wide = matrix.shape[0] < matrix.shape[1]
    if scale == 0:
        rows, columns = matrix.shape
        return SVD(np.eye(rows, rank), np.zeros(rank), np.eye(columns, rank), "dense")
    left, values, right, used = _solve(matrix.T if wide else matrix, rank, solver, tol, rng)
    # Fix the signs, so that solvers agree wherever the vectors are unique.
    signs = np.where(right[np.abs(right).argmax(axis=0), np.arange(rank)] < 0, -1.0, 1.0)
    left, values, right = left * signs, values.astype(np.float64) * scale, right * signs
    return SVD(right, values, left, used) if wide else SVD(left, values, right, used)


def _rescaled(matrix: Any, sparse_type: type, rng: np.random.Generator) -> tuple[Any, float]:
    """Bring the entries near one, where squaring them is safe and tolerances are relative."""
    if isinstance(matrix, LinearOperator):
        entries = matrix @ rng.standard_normal(matrix.shape[1])
    elif sp.issparse(matrix):
        matrix = sp.csr_array(matrix, dtype=np.float64)
        matrix.check_format()  # The kernel trusts the indices.
        if max(matrix.nnz, *matrix.shape) < 2**31:  # Products are faster with narrow indices.
            matrix.indices, matrix.indptr = sp.safely_cast_index_arrays(matrix)
        entries = matrix.data
    else:
        matrix = entries = check_floats("matrix", matrix)
    if len(matrix.shape) != 2:
        raise ValueError(f"matrix must have two dimensions, got shape {matrix.shape}.")
    scale = float(np.abs(check_floats("matrix entries", entries)).max(initial=0))
    if scale == 0 or 1e-2 < scale < 1e2:
        scale = float(scale > 0)
    else:
        matrix = matrix / scale
    if sp.issparse(matrix) and min(matrix.shape) > DENSE_SIDE:
        matrix.data = matrix.data.astype(sparse_type, copy=False)
    return matrix, scale


def _solve(tall: Any, rank: int, solver: str, tol: float, rng: np.random.Generator) -> SVD:
    tall, side = tall.tocsr() if sp.issparse(tall) else tall, tall.shape[1]
    size = rank + OVERSAMPLING
    if 2 * size < side and (solver != "auto" or side > DENSE_SIDE):
        attempts: list[tuple[str, Callable[[], Floats]]] = [
            ("propack", lambda: _propack(tall, size, tol, rng)),
            # Spare values would lie in the noise, where ARPACK is slowest, and the check finds any
            # that it misses.
            ("arpack", lambda: _arpack(_gram(tall), rank, tol, rng)),
            ("arpack", lambda: _arpack(_gram(tall), min(2 * size + 10, side - 1), tol / 100, rng)),
        ]
        for name, attempt in attempts[solver != "propack" :]:
            try:
                found = _verified(tall, attempt(), rank, tol, rng)
            except (ArpackError, np.linalg.LinAlgError):
                continue
            if found is not None:
                return SVD(*found, name)
        if side > DENSE_FALLBACK_SIDE:
            raise np.linalg.LinAlgError(
                f"No solver found {rank} singular vectors to tol={tol:g}. Raise tol."
            )
    if isinstance(tall, LinearOperator):
        gram = np.column_stack([tall.T @ (tall @ unit) for unit in np.eye(side)])
    elif sp.issparse(tall):
        # Dense products are faster than sparse ones on a small matrix.
        small = tall.toarray() if tall.shape[0] <= DENSE_SIDE else tall
        gram = small.T @ small
        gram = gram.toarray() if sp.issparse(gram) else gram
    else:
        gram = tall.T @ tall
    # The subset drivers can return too few vectors for repeated eigenvalues.
    _, vectors = scipy.linalg.eigh(gram, subset_by_index=(side - rank, side - 1))
    if vectors.shape[1] < rank:
        vectors = np.linalg.eigh(gram)[1][:, -rank:]
    return SVD(*_project(tall, vectors, rank), "dense")


def _gram(tall: Any, deflated: Floats | None = None) -> LinearOperator:
    """Return ``tall.T @ tall``, on the complement of the columns of `deflated` if given.

    A sparse matrix must be in CSR form.
    """
    wide, kind = tall.T, tall.dtype if sp.issparse(tall) else np.float64

    def product(vector: Floats) -> Floats:
        if not sp.issparse(tall):
            return wide @ (tall @ vector)
        out = np.zeros(tall.shape[1], kind)
        vector = np.ascontiguousarray(vector, kind).ravel()
        gram_product(tall.indptr, tall.indices, tall.data, vector, out)
        return out

    def multiply(vector: Floats) -> Floats:
        if deflated is None:
            return product(vector)
        full = product(vector - deflated @ (deflated.T @ vector))
        return full - deflated @ (deflated.T @ full)

    return LinearOperator((tall.shape[1],) * 2, matvec=multiply, dtype=kind)


def _arpack(
    gram: LinearOperator,
    size: int,
    tol: float,
    rng: np.random.Generator,
    n_steps: int | None = None,
) -> Floats:
    # svds does not hand its generator on to eigsh, so its answer would vary for one seed.
    start = rng.standard_normal(gram.shape[0], gram.dtype)
    return eigsh(gram, size, tol=tol, v0=start, ncv=n_steps, rng=rng)[1]


def _propack(tall: Any, size: int, tol: float, rng: np.random.Generator) -> Floats:
    return svds(aslinearoperator(tall), size, tol=tol**0.5, solver="propack", rng=rng)[2].T


def _project(tall: Any, basis: Floats, rank: int) -> tuple[Floats, Floats, Floats]:
    """Return the best triplets within an orthonormal basis of right vectors."""
    left, values, rotation = scipy.linalg.svd(tall @ basis, full_matrices=False, overwrite_a=True)
    return left[:, :rank], values[:rank], basis @ rotation[:rank].T


def _verified(
    tall: Any, basis: Floats, rank: int, tol: float, rng: np.random.Generator
) -> tuple[Floats, Floats, Floats] | None:
    """Return triplets from a solver's right vectors, or None if they fail a check."""
    if not np.allclose(
        basis.T @ basis, np.eye(basis.shape[1]), atol=1e-6 if basis.dtype == np.float64 else 1e-4
    ):
        return None
    for _ in range(rank + 1):
        basis = scipy.linalg.qr(basis, mode="economic")[0]
        left, values, right = _project(tall, basis, rank)
        top = values[0] ** 2
        residuals = np.linalg.norm((tall.T @ left - right * values) * values, axis=0)
        if top == 0 or residuals.max() > 10 * tol * top:
            return None
        rest = _gram(tall, right)
        probe = rng.standard_normal(len(right), right.dtype)
        if np.linalg.norm(rest @ probe) <= tol * top:
            return left, values, right
        # A Rayleigh quotient is a lower bound, so a larger one proves that a value was missed.
        allowed = values[-1] ** 2 + 10 * tol * top
        n_steps = _steps_to_show(allowed / max(values[-1] ** 2, tol * top), len(right))
        missed = _arpack(rest, 1, 1 if n_steps else max(tol, 1e-2), rng, n_steps)[:, 0]
        if missed @ (rest @ missed) <= allowed:
            return left, values, right
        basis = np.column_stack([right, _arpack(rest, 1, tol, rng)])
    return None


def _steps_to_show(ratio: float, side: int) -> int | None:
    """Return the Lanczos steps that show an eigenvalue `ratio` times all others, or None if many.

    They raise its part of a random start as a Chebyshev polynomial does. That part is about
    1 / sqrt(side), and less than a thousandth of this only once in a thousand starts.
    """
    n_steps = 2 + math.acosh(1000 * math.sqrt(side)) / math.acosh(max(2 * float(ratio) - 1, 1.01))
    return int(n_steps) if n_steps < min(MAX_SEARCH_STEPS, side) else None
