"""Robust PCA: a matrix, perhaps with missing cells, as a low-rank term plus a sparse one."""

import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels.admm import sparse_entries
from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import (
    as_array,
    check_floats,
    check_integer,
    check_number,
    check_shape,
    first_offender,
    warn_not_converged,
)
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.completion.convex.admm import (
    SPARSE_THRESHOLD,
    Iterate,
    Observed,
    Outcome,
    denoise,
    pursue,
)
from bmdp_fast.completion.convex.factored import solve_factored
from bmdp_fast.tables.ids import preview

FEWEST_FOR_NOISE = 5  # With fewer rows or columns, noise cannot be told from structure.


class Decomposition(NamedTuple):
    """What `robust_pca` found.

    Attributes
    ----------
    left, right : ndarray
        The low-rank term is ``left @ right.T``, and `right` has orthonormal columns.
    sparse : ndarray or csr_array
        The sparse term: zero on missing cells, and a sparse array if the input was one.
    noisy : bool
        True if the noisy programme ran, False if exact pursuit did.
    low_rank_penalty, sparse_penalty : float
        The penalties of the programme that was solved.
    gap : float
        The duality gap over the objective: a bound on how far the objective is from its minimum.
        Exact pursuit stops once L + S fits, so there it is an estimate, and may exceed `tol`.
    n_iter : int
    converged : bool
    """

    left: Floats
    right: Floats
    sparse: Any
    noisy: bool
    low_rank_penalty: float
    sparse_penalty: float
    gap: float
    n_iter: int
    converged: bool

    @property
    def rank(self) -> int:
        """The rank of the low-rank term."""
        return self.left.shape[1]


def robust_pca(
    values: Any,
    *,
    weights: Any = None,
    noise: bool | Literal["auto"] = "auto",
    low_rank_penalty: float | None = None,
    sparse_penalty: float | None = None,
    tol: float = 1e-7,
    max_iter: int = 2000,
    start: Decomposition | None = None,
    progress: bool = False,
) -> Decomposition:
    """Split a matrix Y into a low-rank term L and a sparse term S.

    The noisy programme minimises, with the sum over the observed cells::

        sum(w * ((Y - L - S)**2 / 2 + sparse_penalty * |S|)) + low_rank_penalty * ||L||_*

    Exact pursuit minimises ``||L||_* + c * sum(w * |S|)`` subject to L + S = Y on those cells,
    with c = 1 / sqrt(max(shape) * share observed) for weights of mean one.

    Parameters
    ----------
    values : array or sparse matrix, shape (n, m)
        NaN marks a missing cell. In a sparse matrix the stored entries are the observed ones,
        stored zeros included, and no dense matrix is formed. A row or a column with no observed
        cell gets zeros, and a warning.
    weights : array or sparse matrix, shape (n, m), optional
        Non-negative, and used as given. A cell of weight zero is missing.
    noise : {"auto", True, False}
        True runs the noisy programme and False exact pursuit. "auto" is True if weights or a
        penalty are given. Otherwise it is False where the data show no noise, or have fewer than
        five rows or columns.
    low_rank_penalty, sparse_penalty : float, optional
        Positive. Left out, they follow the noise level, which is estimated from the residuals.
    tol : float
        The noisy programme stops at this relative duality gap, and exact pursuit when L + S is
        this close to Y, relatively.
    max_iter : int
        Reaching it gives a ConvergenceWarning.
    start : Decomposition, optional
        An earlier result of the same shape, to start from. This shortens the noisy programme.
    progress : bool
        Count the iterations on standard error.

    Returns
    -------
    Decomposition
        With ``left``, ``right``, ``sparse``, ``rank``, ``noisy``, ``gap`` and ``converged``.

    Examples
    --------
    >>> values = np.outer(np.linspace(1, 2, 40), np.linspace(1, 2, 30))
    >>> values[3, 4] += 50
    >>> found = robust_pca(values)
    >>> found.rank, found.noisy, round(float(found.sparse[3, 4]), 3)
    (1, False, 50.0)
    """
    if not isinstance(noise, bool | np.bool_) and noise != "auto":
        raise ValueError(f"noise must be 'auto', True or False; got {noise!r}.")
    penalties = [
        None if penalty is None else check_number(name, penalty, 0, ends="()")
        for name, penalty in (
            ("low_rank_penalty", low_rank_penalty),
            ("sparse_penalty", sparse_penalty),
        )
    ]
    if not noise and any(penalties):
        raise ValueError(
            "Exact pursuit (noise=False) takes no penalty. Drop it, or set noise=True."
        )
    tol = check_number("tol", tol, 0, 1, ends="()")
    max_iter = check_integer("max_iter", max_iter)
    data = _observe(values, weights)
    _warn_of_unseen(data)
    largest = max(data.values.max(), -data.values.min())
    # A power of two rescales without rounding, and keeps squares from overflowing.
    scale = 1.0 if 1e-6 < largest < 1e6 else float(2.0 ** np.frexp(largest)[1])
    data.values = np.require(data.values, requirements="W") if scale == 1 else data.values / scale
    left, right = _starting_factors(start, data.shape)
    shrinkage, bound = (penalty and penalty / scale for penalty in penalties)
    earlier_noise = (
        start.sparse_penalty / scale / SPARSE_THRESHOLD if start and start.noisy else 0.0
    )

    exact, noisy = _programmes(data, noise, plain=weights is None and not any(penalties))
    with single_threaded(), progress_bar(progress, "Robust PCA", unit="iteration") as tick:
        state, outcome = Iterate(data, left / scale, right, tick), None
        if largest == 0:
            state.left, state.right = left[:, :0], right[:, :0]
            outcome = Outcome(shrinkage or 0.0, bound or 0.0, 0.0, 0, True)
            noisy = not exact
        elif exact:
            # Exact pursuit goes first, since it soon shows whether the data have noise.
            outcome = pursue(state, tol, max_iter, give_up=noisy)
            noisy = outcome is None
        if outcome is None:
            state = Iterate(data, left / scale, right, tick)
            noise_level, spent = solve_factored(
                state, shrinkage, bound, tol, max_iter, earlier_noise
            )
            outcome = denoise(
                state, shrinkage, bound, tol, max_iter - spent, earlier_noise=noise_level
            )
            outcome = outcome._replace(n_iter=outcome.n_iter + spent)
        sparse = _sparse_term(state, outcome.sparse_penalty, noisy, scale, sp.issparse(values))
    if not outcome.converged:
        warn_not_converged(
            f"robust_pca stopped at max_iter={max_iter} with a relative duality gap of "
            f"{outcome.gap:.2g}. Raise max_iter or tol."
        )
    unit = scale if noisy else 1.0
    return Decomposition(
        state.left * scale,
        state.right.copy(),
        sparse,
        noisy,
        float(outcome.low_rank_penalty * unit),
        float(outcome.sparse_penalty * unit),
        *outcome[2:],
    )


def _warn_of_unseen(data: Observed) -> None:
    if data.fill == 1:
        return
    for side, codes, size in zip(
        ("row", "column"), (data.rows, data.columns), data.shape, strict=True
    ):
        if len(unseen := np.flatnonzero(np.bincount(codes, minlength=size) == 0)):
            warnings.warn(
                f"values has no observed cell in {side} {preview(unseen)} ({len(unseen):,} of "
                f"{size:,}), so the low-rank term is zero there, which is no estimate. "
                f"Drop those {side}s, or use RewardCompleter.",
                stacklevel=3,
            )


def _programmes(data: Observed, noise: bool | str, *, plain: bool) -> tuple[bool, bool]:
    """Return whether exact pursuit may run, and whether the noisy programme may."""
    if noise != "auto" or not plain:
        return not noise, bool(noise)
    constant = data.values[0] == data.values[-1] and not np.ptp(data.values)
    return True, min(data.shape) >= FEWEST_FOR_NOISE and not constant


def _sparse_term(state: Iterate, bound: float, noisy: bool, scale: float, as_sparse: bool) -> Any:
    data = state.observed
    entries = state.fitted()
    sparse_entries(data.values, data.weights, state.dual, bound, float(noisy), scale, entries)
    matrix = data.matrix(entries)
    if not as_sparse:
        return matrix.toarray() if sp.issparse(matrix) else matrix
    matrix = sp.csr_array(matrix, copy=True)
    matrix.eliminate_zeros()
    return matrix


def _starting_factors(start: Decomposition | None, shape: tuple[int, int]) -> tuple[Floats, Floats]:
    if start is None:
        return np.empty((shape[0], 0)), np.empty((shape[1], 0))
    if not isinstance(start, Decomposition):
        raise TypeError(f"start must be a result of robust_pca, got {type(start).__name__}.")
    if (found := (len(start.left), len(start.right))) != shape:
        raise ValueError(f"start must come from a matrix of shape {shape}, got {found}.")
    return start.left, start.right


def _observe(values: Any, weights: Any) -> Observed:
    """List the cells that have a value and a positive weight."""
    if not sp.issparse(values):
        if np.ma.isMaskedArray(values):
            values = np.ma.filled(values.astype(np.float64), np.nan)
        values = check_floats("values", values, allow_nan=True)
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(f"values must be a matrix with some cells, got shape {values.shape}.")
    if sp.issparse(values):
        stored = values.tocoo(copy=True)
        stored.sum_duplicates()
        if stored.nnz < values.nnz and values.format == "coo":
            raise ValueError(
                "values stores a cell twice. Average the repeats, or use RewardCompleter."
            )
        rows, columns = stored.coords
        entries = check_floats("values.data", stored.data, allow_nan=True)
    elif weights is None and not np.isnan(values).any():
        none = np.empty(0, dtype=np.int32)
        return Observed(values.shape, none, none, values.ravel(), np.ones(values.size))
    else:
        rows, columns = np.nonzero(~np.isnan(values))
        entries = values[rows, columns]
    cell_weights: Floats = np.ones(len(entries))
    if weights is not None and len(entries):
        weights = sp.csr_array(weights) if sp.issparse(weights) else as_array(weights)
        check_shape("weights", weights, values.shape, meaning="that of values")
        cell_weights = check_floats("weights of observed cells", weights[rows, columns])
        if (negative := cell_weights < 0).any():
            at = np.argmax(negative)
            offender = first_offender("", cell_weights[at], negative[at])
            raise ValueError(
                f"weights must not be negative, but weights[{rows[at]}, {columns[at]}]{offender}."
            )
    kept = ~np.isnan(entries) & (cell_weights > 0)
    if not kept.any():
        raise ValueError("values has no observed cell: all are missing or have weight zero.")
    rows, columns = rows[kept].astype(np.int32), columns[kept].astype(np.int32)
    return Observed(values.shape, rows, columns, entries[kept], cell_weights[kept])
