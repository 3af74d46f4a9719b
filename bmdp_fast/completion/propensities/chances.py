"""The chance that each cell is observed at all, from a log's probabilities or from a model.

Where the log has none, a logistic regression of which cells were observed stands in for them.
"""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast.completion.propensities.weights import check_propensity
from bmdp_fast.completion.solver.cells import Cells, cell_keys
from bmdp_fast.completion.solver.factors import RewardModel

SAMPLE = 10_000  # Of observed cells, and of unobserved ones.
NEWTON_STEPS = 30  # Under ten are usual.
NEWTON_GAIN = 0.01  # In nats. The next step would move the fit by far less than its error.
LEAST_CHANCE = 0.02  # Relative to the share of cells observed.


class Selection(NamedTuple):
    """Log odds of being observed: a row's term, a column's, and a slope on the fitted reward."""

    row_terms: Floats
    column_terms: Floats
    slope: float
    fill: float

    def chances(self, model: RewardModel, rows: Ints, columns: Ints) -> Floats:
        """Return the chance that each cell is observed."""
        odds = self.slope * _standard_values(model, rows, columns)
        odds += self.row_terms[rows]
        odds += self.column_terms[columns]
        return np.maximum(expit(odds, out=odds), LEAST_CHANCE * self.fill, out=odds)

    def with_rows(self, sources: Ints, old: Cells, new: Cells) -> "Selection":
        """Extend to the rows of `new`, which came from the rows `sources` of `old`."""
        before = np.bincount(old.rows, minlength=len(self.row_terms))
        after, terms = np.bincount(new.rows, minlength=len(sources)), self.row_terms[sources]
        counts, first = np.unique(before, return_index=True)
        changed = after != before[sources]
        terms[changed] = np.interp(after[changed], counts[1:], self.row_terms[first[1:]])
        return self._replace(row_terms=terms)


def _standard_values(model: RewardModel, rows: Ints, columns: Ints) -> Floats:
    level = model.rows.means[-1] @ model.columns.regressors()[-1] + model.columns.means[-1, -1]
    return (model.scores(rows, columns) - level * (model.logistic or bool(model.log_sign))).clip(
        -4, 4
    )


def fill_rate(cells: Cells) -> float:
    """Return the share of cells observed, among the rows and columns that have any."""
    sizes = [np.count_nonzero(np.bincount(codes)) for codes in (cells.rows, cells.columns)]
    return len(cells.rows) / (int(sizes[0]) * int(sizes[1]))


def fit_selection(cells: Cells, model: RewardModel, rng: np.random.Generator) -> Selection:
    """Regress being observed on how full a cell's row and column are, and on its fitted reward."""
    sides = ((cells.rows, model.rows), (cells.columns, model.columns))
    counts = [np.bincount(codes, minlength=len(side.means)) for codes, side in sides]
    present = [np.flatnonzero(count) for count in counts]
    fullness = [logit((counts[side] + 0.5) / (len(present[1 - side]) + 1)) for side in (0, 1)]
    for side in (0, 1):  # Nothing is known of an id with no reward, so it counts as typical.
        fullness[side][counts[side] == 0] = np.median(fullness[side][present[side]])
    fill = fill_rate(cells)
    size = min(SAMPLE, 10 * len(cells.rows))
    rows, columns = (rng.choice(codes, size).astype(np.int32) for codes in present)
    missing = ~cells.find(rows, columns)[1]
    if not missing.any():
        return Selection(fullness[0], np.zeros(len(counts[1])), 0.0, fill)
    observed = cells.take(rng.choice(len(cells.rows), min(SAMPLE, len(cells.rows)), replace=False))
    rows = np.concatenate([observed.rows, rows[missing]])
    columns = np.concatenate([observed.columns, columns[missing]])
    terms = [fullness[0][rows], fullness[1][columns], _standard_values(model, rows, columns)]
    is_observed = np.arange(len(rows)) < len(observed.rows)
    by_row, by_column, slope, intercept = _logistic_regression(terms, is_observed).tolist()
    # The sample has its own ratio of observed to missing cells, which moves the intercept only.
    intercept += logit(fill) - np.log(len(observed.rows) / missing.sum())
    return Selection(by_row * fullness[0] + intercept, by_column * fullness[1], slope, fill)


def _logistic_regression(terms: list[Floats], outcomes: Bools) -> Floats:
    """Return the terms' slopes, under a standard normal prior, and then the intercept.

    On a small table, scikit-learn's checks would take a tenth of the whole fit.
    """
    design = np.array([*terms, np.ones(len(outcomes))])
    prior, found = np.diag([1.0] * len(terms) + [0.0]), np.zeros(len(design))
    for _ in range(NEWTON_STEPS):
        chances = expit(found @ design)
        slopes = design @ (outcomes - chances) - prior @ found
        step = np.linalg.solve(design * (chances * (1 - chances)) @ design.T + prior, slopes)
        found += step
        if step @ slopes < NEWTON_GAIN:
            break
    return found


def logged_chances(
    rows: Ints, columns: Ints, propensity: ArrayLike | None, action_probability: ArrayLike | None
) -> Floats | None:
    """Return the chance that each row's cell is observed, or None if the log does not say.

    An action of probability p, in a context with n rewards, is seen with the chance 1 - (1 - p)^n.
    """
    if propensity is not None and action_probability is not None:
        raise ValueError("Give propensity or action_probability, not both.")
    name = "action_probability" if propensity is None else "propensity"
    given = action_probability if propensity is None else propensity
    if given is None:
        return None
    values = check_propensity(given, len(rows), name=name)
    cells, keys = pd.factorize(cell_keys(rows, columns))
    if len(keys) < len(rows):
        # An action is logged more often while it is likely, which the harmonic mean undoes.
        values = np.minimum(np.bincount(cells) / np.bincount(cells, 1 / values), 1)
    visits = np.bincount(rows)
    with np.errstate(divide="ignore"):
        chances = -np.expm1(visits[keys >> 32] * np.log1p(-values))
    if propensity is None:
        return chances[cells]

    size = int(np.count_nonzero(visits)) * int(np.count_nonzero(np.bincount(columns)))
    claimed, converted = _implied_cells(values), _implied_cells(chances)
    if claimed <= 2 * max(size, converted):
        return values[cells]
    problem = (
        f"As chances that a cell is ever observed, the propensities imply a table of "
        f"{claimed:,.0f} cells, but it has {size:,}."
    )
    if converted > 2 * size:
        mend = "If they are shares of the visits, use propensities.observation_chance."
        warnings.warn(f"{problem} {mend}", stacklevel=3)
        return values[cells]
    mend = "They were read as probabilities of actions. Name them action_probability to say so."
    warnings.warn(f"{problem} {mend}", stacklevel=3)
    return chances[cells]


def _implied_cells(chances: Floats) -> float:
    """Return how many cells the observed ones stand for, less the hundredth that are rarest."""
    dropped = len(chances) // 100
    return float((1 / np.partition(chances, dropped)[dropped + 1 :]).sum())
