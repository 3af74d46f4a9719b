"""The best actions of each context, found a block of contexts at a time."""

from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bmdp_fast._kernels.ranking import best_columns
from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.arguments import as_pandas
from bmdp_fast._support.threads import spans, thread_map
from bmdp_fast.completion.pairs import split_pairs
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import RewardModel, Side
from bmdp_fast.completion.table import CompletedTable
from bmdp_fast.tables.ids import as_ids, encode, lookup, lookup_asked, preview

ROUNDING = 1e-12  # Means of equal rewards may differ by this share.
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


class Allowed(NamedTuple):
    """The actions that may be ranked: a mask of columns, and perhaps one of [context, column]."""

    columns: Bools
    cells: sp.csr_array | None = None


def read_allowed(allowed: Any, contexts: Array, action_ids: Array, names: Array | None) -> Allowed:
    """Read action ids, or rows of (context, action), for the `contexts` that are asked about."""
    columns = np.ones(len(action_ids), dtype=bool)
    if allowed is None:
        return Allowed(columns)
    allowed = as_pandas(sorted(allowed) if isinstance(allowed, Set) else allowed)
    owners, actions = (None, allowed) if np.ndim(allowed) < 2 else split_pairs(allowed, names)
    codes = lookup(action_ids, "allowed", actions).ravel()
    if (codes < 0).any():
        unknown = preview(pd.unique(as_ids("allowed", actions).ravel()[codes < 0]))
        raise ValueError(
            f"allowed has the unknown actions {unknown}. Leave them out, or fit with "
            "action_features that list them."
        )
    if owners is None:
        return Allowed(np.isin(np.arange(len(action_ids)), codes))
    ids, asked = encode("contexts", contexts)
    rows = lookup_asked(ids, "The contexts of allowed", owners)
    entries = np.ones(np.count_nonzero(rows >= 0)), (rows[rows >= 0], codes[rows >= 0])
    return Allowed(columns, sp.csr_array(entries, shape=(len(ids), len(action_ids)))[asked])


def check_rankable(cells: Cells) -> None:
    """Refuse to rank by rewards that are all the same, since any order would be arbitrary."""
    if np.ptp(cells.means) <= ROUNDING * abs(cells.means[0]):
        raise ValueError(
            f"Every cell's reward is {cells.means[0]:g}, so no action is better than another. "
            "If the rows are purchases or clicks, add those that were shown and not chosen, with a "
            "reward of 0. If they were not logged, add cells drawn at random in their place."
        )


def _within(cells: Cells, rows: Ints) -> tuple[Ints, Cells]:
    """Return the cells in each of `rows` in turn, and for each the position of its row there."""
    starts, stops = (np.searchsorted(cells.rows, rows, side) for side in ("left", "right"))
    sizes = stops - starts
    places = np.arange(len(rows)).repeat(sizes)
    return places, cells.take(np.arange(sizes.sum()) + (stops - sizes.cumsum())[places])


def best_actions(
    table: CompletedTable,
    rows: Ints,
    n_best: int,
    allowed: Allowed,
    *,
    unobserved: bool,
    caution: float,
    misfit: float,
    n_jobs: int | None,
) -> Ints:
    """Return the best columns [row, place], and -1 once a row has no more.

    Cells are ranked by `CompletedTable.lower_rewards`, which are the rewards at a `caution` of 0.
    """
    model, (left, right) = table.model, _table_factors(table.model)
    right, best = right[:-1], np.empty((len(rows), n_best), dtype=np.int32)
    uncertain = model.logistic or model.log_sign or caution
    spreads = _variance_factors(model.columns, is_column=True)[:-1] if uncertain else None
    special = table.cells if unobserved or model.logistic else table.spikes

    def rank_block(span: tuple[int, int]) -> None:
        own = rows[slice(*span)]
        values: Floats = left[own] @ right.T
        if spreads is not None:
            side = Side(*(part[own] for part in model.rows))
            variances = _variance_factors(side, is_column=False) @ spreads.T
            if model.features is not None:
                variances += model.features.left_spread[own] @ model.features.right_spread[:-1].T
            lower = model.lower_means(values.ravel(), variances.ravel() + misfit, caution)
            values = ((lower - model.center) / model.scale).reshape(values.shape)
        places, listed = _within(special, own)
        if unobserved:
            values[places, listed.columns] = -np.inf
        elif len(places):
            # Searching this block's cells is far quicker than searching all of them.
            near = listed.take(np.lexsort((listed.columns, listed.rows)))
            part = table._replace(cells=near) if model.logistic else table._replace(spikes=near)
            lower = part.lower_rewards(listed.rows, listed.columns, caution, misfit)
            values[places, listed.columns] = (lower - model.center) / model.scale
        values[:, ~allowed.columns] = -np.inf
        if allowed.cells is not None:
            values[allowed.cells[slice(*span)].toarray() == 0] = -np.inf
        best_columns(values, best[slice(*span)])

    thread_map(rank_block, spans(len(rows), max(1, CELLS_PER_BLOCK // len(right))), n_jobs)
    return best
