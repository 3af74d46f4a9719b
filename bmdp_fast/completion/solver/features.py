"""The feature term phi(x)' W psi(a), fitted by ridge regression with learned penalties.

A side's design is a constant beside its features, centred and rotated to be uncorrelated over the
observed cells. A side with no features gets one indicator per id instead. The normal equations are
then close to diagonal, and their diagonal preconditions the solve, counts the degrees of freedom
and gives the variance of W.

References
----------
The penalties follow the update in scikit-learn's ``BayesianRidge``, which it credits to
D. J. C. MacKay, "Bayesian Interpolation", 1992.
"""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg

from bmdp_fast._kernels.admm import cell_products
from bmdp_fast._kernels.als import cell_sums
from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import as_pandas, check_floats
from bmdp_fast.tables.ids import encode, is_text, lookup, preview

# The next sweep changes the residuals anyway, so each solve for W is short and rough.
STEPS_PER_SWEEP = 5
SOLVE_TOL = 0.05
MOST_TERMS = 200  # Per column. The fit's time and memory grow with them.
LIST_MARKS = re.compile(r"\s*[|;,]\s*")


class FeatureTerm(NamedTuple):
    """The term is ``left @ right.T``, and its variance ``left_spread @ right_spread.T``."""

    left: Floats
    right: Floats
    left_spread: Floats
    right_spread: Floats
    coefficients: Floats
    penalties: Floats


def products(left: Floats, right: Floats, rows: Ints, columns: Ints) -> Floats:
    """Return the listed cells of ``left @ right.T``."""
    out = np.empty(len(rows))
    cell_products(np.ascontiguousarray(left), np.ascontiguousarray(right), rows, columns, out)
    return out


def align_features(name: str, table: Any, observed_ids: Array) -> tuple[Array, Floats]:
    """Return the sorted ids of a feature table, and its rows in that order."""
    table = as_pandas(table, indexed=True)
    if isinstance(table, pd.DataFrame):
        table = without_text(table)
    values = check_floats(name, table.toarray() if sp.issparse(table) else table)
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(f"{name} must have a row per id and some columns, got {values.shape}.")
    if isinstance(table, pd.DataFrame):
        ids, codes = encode(f"{name}.index", table.index)
        if len(ids) < len(codes):
            twice = preview(ids[np.bincount(codes) > 1])
            raise ValueError(f"{name} has more than one row for {twice}. Keep one row per id.")
        values = values[np.argsort(codes)]
    elif is_text(observed_ids):
        raise ValueError(f"{name} must be a DataFrame indexed by id, since the ids are text.")
    else:
        ids = np.arange(len(values))
    if (missing := lookup(ids, name, observed_ids) < 0).any():
        raise ValueError(
            f"{name} has no row for the observed id {preview(observed_ids[missing])}. "
            "Add the row; in a plain array, row i belongs to id i."
        )
    return ids, values


def make_design(features: Floats | None, codes: Ints, size: int) -> Floats | None:
    """Return a side's design. Its last row, for unknown ids, has the mean features.

    None stands for a constant and the indicators.
    """
    if features is None:
        return None
    shares = np.bincount(codes, minlength=len(features)) / len(codes)
    ranges = np.ptp(features, axis=0)
    # Dividing by the range frees the ridge from units without inflating rare indicators.
    centred = (features - shares @ features) / np.where(ranges > 0, ranges, np.inf)
    variances, axes = np.linalg.eigh(centred.T @ (centred * shares[:, None]))
    useful = variances > 1e-12
    design = np.zeros((size, 1 + useful.sum()))
    design[:, 0] = 1
    design[:-1, 1:] = centred @ axes[:, useful] / np.sqrt(variances[useful].sum())
    return design


class FeatureRegression:
    """W, with one ridge penalty each for context effects, action effects and interactions."""

    def __init__(
        self, designs: tuple[Any, Any], rows: Ints, columns: Ints, sizes: tuple[int, int]
    ) -> None:
        self.designs, self.rows, self.columns, self.sizes = designs, rows, columns, sizes
        self.squared: Any = tuple(None if design is None else design**2 for design in designs)
        shape = [1 + n if d is None else d.shape[1] for d, n in zip(designs, sizes, strict=True)]
        self.coefficients: Floats = np.zeros(shape)
        self.variances: Floats = np.zeros(shape)
        self.blocks = 2 * (np.arange(shape[0]) > 0)[:, None] + (np.arange(shape[1]) > 0)
        # Indicators times the constant would repeat the offsets.
        active = np.array([True, designs[1] is not None, designs[0] is not None, True])
        self.active = active[self.blocks]
        self.penalties: Floats = np.ones(4)
        self.values: Floats = np.zeros(len(rows))
        self.freedom = 0.0

    @staticmethod
    def _factors(designs: tuple[Any, Any], core: Floats) -> tuple[Floats, Floats]:
        left, right = designs
        if left is None:
            return core[0] + core[1:], right
        return left, (core.T[0] + core.T[1:] if right is None else right @ core.T)

    def _evaluate(self, core: Floats) -> Floats:
        return products(*self._factors(self.designs, core), self.rows, self.columns)

    def _gather(self, designs: tuple[Any, Any], entries: Floats) -> Floats:
        """Return ``left.T @ entries @ right``, with the entries taken as a sparse matrix."""
        side, codes = int(designs[0] is not None), (self.rows, self.columns)
        own, other = designs[side], designs[1 - side]
        sums = np.zeros((self.sizes[side], other.shape[1]))
        cell_sums(np.asarray(entries, np.float64), codes[side], codes[1 - side], other, sums)
        sums = (
            np.concatenate([sums.sum(axis=0, keepdims=True), sums]) if own is None else own.T @ sums
        )
        return (sums.T if side else sums) * self.active

    def resume(self, term: FeatureTerm) -> None:
        """Go on from an earlier fit with the same designs."""
        self.coefficients, self.penalties = term.coefficients.copy(), term.penalties.copy()
        self.values = self._evaluate(self.coefficients)

    def update(self, residuals: Floats, precisions: Floats, reach: float, *, learn: bool) -> None:
        """Improve W, and if `learn` its penalties, given the residuals of the whole model.

        No cell moves by much more than `reach`.
        """
        ridge = self.penalties[self.blocks]
        information = self._gather(self.squared, precisions)

        self.variances = self.active / (information + ridge)
        scales = np.sqrt(self.variances)  # They make the diagonal one, and hold inactive entries.

        def multiply(scaled: Floats) -> Floats:
            core = scales * scaled.reshape(scales.shape)
            image = self._gather(self.designs, precisions * self._evaluate(core)) + ridge * core
            return (scales * image).ravel()

        slope = self._gather(self.designs, precisions * residuals) - ridge * self.coefficients
        system = LinearOperator((scales.size, scales.size), multiply, dtype=np.float64)
        solved, _ = cg(system, (scales * slope).ravel(), rtol=SOLVE_TOL, maxiter=STEPS_PER_SWEEP)
        move = scales * solved.reshape(scales.shape)
        change = self._evaluate(move)
        share = min(1.0, 2 * reach / max(float(np.abs(change).max()), 1e-300))
        self.coefficients += share * move
        self.values += share * change
        if not learn:
            return
        # The evidence update: a block's penalty is its degrees of freedom over its squared size.
        freedom = np.bincount(self.blocks.ravel(), (information * self.variances).ravel(), 4)
        sizes = np.bincount(self.blocks.ravel(), self.coefficients.ravel() ** 2, 4)
        self.penalties[1:] = ((freedom + 1e-6) / (sizes + 1e-12))[1:].clip(1e-6, 1e8)
        self.freedom = float(freedom.sum())

    def spreads(self) -> Floats:
        """Return the variance of the term at each cell."""
        return products(*self._factors(self.squared, self.variances), self.rows, self.columns)

    def term(self) -> FeatureTerm:
        """Return the fitted term."""
        return FeatureTerm(
            *self._factors(self.designs, self.coefficients),
            *self._factors(self.squared, self.variances),
            self.coefficients,
            self.penalties,
        )


class FixedTerm:
    """What the solver reads of a `FeatureRegression`, for a term that is not fitted again."""

    freedom = 0.0

    def __init__(self, term: FeatureTerm, rows: Ints, columns: Ints) -> None:
        self.values = products(term.left, term.right, rows, columns)
        self._spreads = products(term.left_spread, term.right_spread, rows, columns)

    def spreads(self) -> Floats:
        """Return the variance of the term at each cell."""
        return self._spreads


def without_text(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table with each column of text or categories replaced by indicators."""
    columns = [table.iloc[:, at].reset_index(drop=True) for at in range(table.shape[1])]
    if not any(map(_is_text, columns)):
        return table
    parts = [_indicators(column) if _is_text(column) else column for column in columns]
    numbers = pd.concat(parts, axis=1).set_axis(table.index)
    return numbers if numbers.shape[1] else numbers.assign(constant=0.0)


def _is_text(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if pd.api.types.infer_dtype(column) != "string":
        return False
    # Numbers that were read as text stay numbers, and a slip among them stays an error.
    numbers = pd.to_numeric(pd.Series(column.dropna().unique()), errors="coerce")
    return bool(numbers.isna().mean() >= 0.5)


def _indicators(column: pd.Series) -> pd.DataFrame:
    """Mark the commonest terms that two ids or more share. A missing value has no term.

    The terms are the items of lists such as ``Action|Comedy``, which makes a plain category one
    term. Where most of those occur only once, as titles do, the terms are words instead.
    """
    codes, values = pd.factorize(column)
    sizes = np.bincount(codes[codes >= 0], minlength=len(values)).tolist()
    terms = [set(LIST_MARKS.split(str(value).strip())) - {""} for value in values]
    counts = _count(terms, sizes)
    if 2 * sum(count == 1 for count in counts.values()) > counts.total():
        terms = [set(re.findall(r"[^\W_]+", str(value).casefold())) for value in values]
        counts = _count(terms, sizes)
    shared = [term for term, count in counts.items() if count > 1]
    shared.sort(key=lambda term: (-counts[term], term))
    places = {term: place for place, term in enumerate(shared[:MOST_TERMS])}
    marks = np.zeros((len(values) + 1, len(places)))
    for row, own in enumerate(terms):
        marks[row, [places[term] for term in own if term in places]] = 1
    return pd.DataFrame(marks[codes], columns=[f"{column.name}={term}" for term in places])


def _count(terms: list[set[str]], sizes: list[int]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for own, size in zip(terms, sizes, strict=True):
        counts.update(dict.fromkeys(own, size))
    return counts
