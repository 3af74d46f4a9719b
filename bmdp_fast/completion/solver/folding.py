"""Folding in contexts: solving their rows against columns and priors that stay as they are."""

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.completion.solver.als import Prior, Sweeper
from bmdp_fast.completion.solver.cells import Cells, cell_keys
from bmdp_fast.completion.solver.factors import RewardModel, Side
from bmdp_fast.completion.solver.fitting import likelihood_of
from bmdp_fast.completion.solver.likelihoods import Bernoulli

MAX_SWEEPS = 50  # A row alone takes one solve; the rest renew the Huber weights or the targets.
TOL = 1e-3  # Of the noise. Rows are cheap, so it is tighter than a fit's.


def merge_cells(old: Cells, new: Cells) -> tuple[Cells, Ints]:
    """Return the cells of both, with the rewards of shared ones pooled, and where `old` went."""
    keys = np.append(cell_keys(old.rows, old.columns), cell_keys(new.rows, new.columns))
    order = np.argsort(keys, kind="stable")  # It merges two sorted runs in one pass.
    both = Cells._make(map(np.concatenate, zip(old, new, strict=True))).take(order)
    is_first = np.diff(keys[order], prepend=-1) != 0
    merged, later = both.take(is_first), both.take(~is_first)
    owners = np.cumsum(is_first) - 1
    at = owners[~is_first]
    gaps, shares = later.means - merged.means[at], later.counts / (later.counts + merged.counts[at])
    merged.squares[at] += later.squares + gaps**2 * shares * merged.counts[at]
    merged.means[at] += shares * gaps
    merged.counts[at] += later.counts
    return merged, owners[order < len(old.rows)]


def take_rows(model: RewardModel, rows: Ints) -> RewardModel:
    """Return a model whose rows are copies of these."""
    term = model.features
    if term is not None:
        term = term._replace(left=term.left[rows], left_spread=term.left_spread[rows])
    if model.dispersion is not None:
        model = model._replace(
            dispersion=model.dispersion._replace(rows=model.dispersion.rows[rows])
        )
    return model._replace(rows=Side(*(part[rows] for part in model.rows)), features=term)


def _pad(side: Side, means: Floats, variances: Floats | float) -> Side:
    """Put independent factors before a side's own."""
    extra = np.arange(means.shape[1])
    covariances = np.pad(side.covariances, ((0, 0), (len(extra), 0), (len(extra), 0)))
    covariances[:, extra, extra] = variances
    return Side(np.hstack([means, side.means]), covariances)


def solve_rows(model: RewardModel, cells: Cells, *, own_coefficients: bool) -> RewardModel:
    """Overwrite the rows of `model` that `cells` are in with their posteriors given those cells.

    With `own_coefficients`, each row has coefficients for the columns' features, and they are
    solved along with its factors. Returns the model, with a ceiling that allows for the new rows.
    """
    rows, codes = np.unique(cells.rows, return_inverse=True)
    part, term = take_rows(model, np.append(rows, -1)), model.features
    # The spare last row holds the prior, and is where every row starts.
    part = part._replace(rows=Side(*(array[-1:].repeat(len(rows) + 1, 0) for array in part.rows)))
    extra = term.left.shape[1] if term is not None and own_coefficients else 0
    if term is not None and extra:
        part = part._replace(
            rows=_pad(
                part.rows, term.left[-1:].repeat(len(rows) + 1, 0), term.left_spread[-1] + 1e-12
            ),
            columns=_pad(part.columns, term.right, 0.0),
            features=None,
        )
    cells = cells._replace(rows=codes.astype(np.int32))
    data = cells, np.ones(len(codes), dtype=np.float32), part
    likelihood = Bernoulli(*data, imagined=0) if model.logistic else likelihood_of(*data)
    sweeper = Sweeper(likelihood, part, None, 1, learn=False)
    spread = part.rows.covariances[-1].astype(np.float64)
    spread.flat[:: len(spread) + 1] *= 1 + 1e-5  # Rounding to float32 may have left it singular.
    sweeper.hold_columns(Prior(part.rows.means[-1], spread, spread))
    for count in range(MAX_SWEEPS):
        # Until a row is near its rewards, all of them would pass for outliers.
        annealing = model.robust and 0.25**count > model.noise
        if model.robust:
            likelihood.noise = max(0.25**count, model.noise)
        if sweeper.sweep(1.0) <= TOL and count and not annealing:
            break
    means, covariances = (array[:-1] for array in sweeper.sides[0])
    model.rows.means[rows] = means[:, extra:]
    model.rows.covariances[rows] = covariances[:, extra:, extra:]
    if term is not None and extra:
        term.left[rows] = means[:, :extra]
        term.left_spread[rows] = np.diagonal(covariances, axis1=1, axis2=2)[:, :extra]
    if model.ceiling is None:
        return model
    fitted = model._replace(ceiling=None).predict(rows[codes], cells.columns)
    return model._replace(ceiling=max(model.ceiling, float(model.standardised(fitted).max())))
