"""The best actions of each context, found a block of contexts at a time."""

import numpy as np

from bmdp_fast._kernels.ranking import best_columns
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.threads import spans, thread_map
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import RewardModel, Side, rate_moments
from bmdp_fast.completion.uncertainty.clicks import click_rates

CELLS_PER_BLOCK = 250_000  # Their scores, 2 MB, stay in the cache.


def _table_factors(model: RewardModel) -> tuple[Floats, Floats]:
    """Return two matrices whose product ``left @ right.T`` is the table of scores."""
    left = [model.rows.means, np.ones(len(model.rows.means))]
    right = [model.columns.regressors(), model.columns.means[:, -1]]
    if model.features is not None:
        left.append(model.features.left)
        right.append(model.features.right)
    return np.column_stack(left), np.column_stack(right)


def _variance_factors(side: Side, *, is_column: bool) -> Floats:
    """Return one side's factor of the table of variances, g' C g + h' D h + trace(C D)."""
    regressors, spread = side.regressors(), side.covariances.astype(np.float64)
    squares = regressors[:, :, None] * regressors[:, None, :]
    if is_column:
        squares[:, :-1, :-1] += spread[:, :-1, :-1]
    return np.hstack([squares, spread] if is_column else [spread, squares]).reshape(len(spread), -1)


def best_actions(
    model: RewardModel,
    cells: Cells,
    spikes: Cells,
    rows: Ints,
    n_best: int,
    *,
    unobserved: bool,
    n_jobs: int | None,
) -> Ints:
    """Return the columns [row, place] with the highest rewards, and -1 once a row has no more."""
    left, right = _table_factors(model)
    right, best = right[:-1], np.empty((len(rows), n_best), dtype=np.int32)
    spreads = _variance_factors(model.columns, is_column=True)[:-1] if model.logistic else None
    special = cells if unobserved or model.logistic else spikes
    starts = np.searchsorted(special.rows, np.arange(len(left) + 1))

    def rank_block(span: tuple[int, int]) -> None:
        own = rows[slice(*span)]
        table: Floats = left[own] @ right.T
        if spreads is not None:
            side = Side(*(part[own] for part in model.rows))
            variances = _variance_factors(side, is_column=False) @ spreads.T + model.misfit
            if model.features is not None:
                variances += model.features.left_spread[own] @ model.features.right_spread[:-1].T
            table = rate_moments(table.ravel(), variances.ravel())[0].reshape(table.shape)
        sizes = starts[own + 1] - starts[own]
        places = np.arange(len(own)).repeat(sizes)
        listed = special.take(np.arange(sizes.sum()) + (starts[own + 1] - sizes.cumsum())[places])
        values: Floats | float = listed.means
        if model.logistic and not unobserved and len(places):
            ordered = listed.take(np.lexsort((listed.columns, listed.rows)))
            values = click_rates(model, ordered, listed.rows, listed.columns).rewards()
        table[places, listed.columns] = (
            -np.inf if unobserved else (values - model.center) / model.scale
        )
        best_columns(table, best[slice(*span)])

    thread_map(rank_block, spans(len(rows), max(1, CELLS_PER_BLOCK // len(right))), n_jobs)
    return best
