"""From encoded columns to a finite, standardised matrix, for linear models and for distances.

A column of numbers gives its value, and a column of codes gives indicators. Either gives one more
indicator if some of its cells were missing. Every output has mean zero. A value has variance one,
and so have a column's indicators together, so that no column outweighs another by its many levels.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.arguments import as_array, check_integer, check_shape
from bmdp_fast._support.frozen import Frozen

MAX_LEVELS = 64  # Indicators per column. A million rows of them take half a gigabyte.
TAIL = 0.01  # The share of a column, at each end, that has no say in what counts as wild.
# By its deviation alone, a column that is rarely on would outweigh all the others when it is.
LEAST_SCALE = 0.1  # As a share of the span of the column's bulk.
ROUNDING = 1e-14  # A column that varies by less than this share of its size is constant.
LIST_MARKS = re.compile(r"\s*[|;,]\s*")
VALUE, MISSING, TERM = range(3)  # What an output says of its source.


class _Output(NamedTuple):
    role: int
    centre: float
    scale: float
    low: float = 0.0
    high: float = 1.0
    codes: Sequence[float] = ()


class Design(Frozen):
    """The map from rows as `Schema.encode` gives them to a standardised matrix.

    Attributes
    ----------
    n_columns : int
        The number of source columns.
    sources : (n_outputs,) array
        The source column of each output, in ascending order.
    roles : (n_outputs,) array
        Whether an output is its source's `VALUE`, marks it as `MISSING`, or marks a `TERM`: a
        level, or a word that some levels have.
    lows, highs, centres, scales : (n_outputs,) arrays
        An output is clipped to the first two, and then standardised by the others.
    term_codes, term_outputs : (n_marks,) arrays
        Each pair says that a code of its source turns an output on.

    Examples
    --------
    >>> values = np.array([[1, 0, 7], [1, 0, 7], [3, 1, 7], [3, 1, 7]])
    >>> design = Design.fit(values, categorical=[False, True, False])
    >>> design.sources.tolist(), design.dropped.tolist()
    ([0, 1, 1], [2])
    >>> design.transform([[3, 0, 7], [np.nan, 1, 7]]).round(2)
    array([[ 1.  ,  0.71, -0.71],
           [ 0.  , -0.71,  0.71]])
    """

    n_columns: int
    sources: Ints
    roles: Ints
    lows: Floats
    highs: Floats
    centres: Floats
    scales: Floats
    term_codes: Floats
    term_outputs: Ints

    def __init__(self, n_columns: int, **arrays: Array) -> None:
        self._set(n_columns=n_columns, **arrays)

    @classmethod
    def fit(
        cls,
        values: Any,
        categorical: Any = None,
        *,
        levels: Sequence[Sequence[Any]] | None = None,
        max_levels: int = MAX_LEVELS,
    ) -> Self:
        """Learn the outputs and their scales. The order of the rows plays no part.

        Parameters
        ----------
        values : array [row, column]
            NaN is missing.
        categorical : (n_columns,) bools, optional
            Which columns hold codes.
        levels : `Schema.levels`, optional
            With them, text is read. A list such as ``Action|Comedy`` marks each of its items, and
            free text, such as a title, marks each of its words.
        max_levels : int
            The most indicators for one column. They go to the commonest levels or words that two
            rows or more share.
        """
        table = _as_table(values)
        width = table.shape[1]
        coded = np.zeros(width, bool) if categorical is None else np.asarray(categorical, bool)
        check_shape("categorical", coded, (width,), meaning="a flag per column")
        max_levels = check_integer("max_levels", max_levels)
        outputs: list[_Output] = []
        sources: list[int] = []
        for at in range(width):
            column = table[:, at].astype(np.float64)
            distinct, counts = np.unique(column[np.isfinite(column)], return_counts=True)
            if coded[at]:
                terms = _terms(distinct, counts, () if levels is None else levels[at])
                outputs += _indicators(terms, distinct, counts, len(table), max_levels)
            else:
                outputs += _value(distinct, counts)
            if 0 < (share := float(np.isnan(column).sum()) / max(len(table), 1)) < 1:
                scale = max(math.sqrt(share * (1 - share)), LEAST_SCALE)
                outputs.append(_Output(MISSING, share, scale))
            sources += [at] * (len(outputs) - len(sources))
        n_codes = np.array([len(output.codes) for output in outputs], np.int64)
        return cls(
            width,
            sources=np.array(sources, np.int32),
            roles=np.array([output.role for output in outputs], np.int32),
            lows=np.array([output.low for output in outputs]),
            highs=np.array([output.high for output in outputs]),
            centres=np.array([output.centre for output in outputs]),
            scales=np.array([output.scale for output in outputs]),
            term_codes=np.array([code for output in outputs for code in output.codes]),
            term_outputs=np.repeat(np.arange(len(outputs), dtype=np.int32), n_codes),
        )

    @property
    def n_outputs(self) -> int:
        """The number of columns that `transform` gives."""
        return len(self.sources)

    @property
    def dropped(self) -> Ints:
        """The source columns with no output: constant, empty, or with no level that recurs."""
        return np.setdiff1d(np.arange(self.n_columns), self.sources)

    def transform(self, values: Any) -> Floats:
        """Return the matrix [row, output].

        A missing number counts as its column's mean, and a wild one is clipped. A level that is
        rare or new turns no indicator on.
        """
        table = _as_table(values)
        if table.shape[1] != self.n_columns:
            raise ValueError(f"Each row must have {self.n_columns} columns, got {table.shape[1]}.")
        matrix = table.take(self.sources, axis=1).astype(np.float64, copy=False)
        missing = np.isnan(matrix)
        np.copyto(matrix, self.centres, where=missing)
        np.copyto(matrix, missing, where=self.roles == MISSING)
        for source, outputs, codes, marks in self._lookups:
            rows = np.searchsorted(codes[:-1], table[:, source])
            matrix[:, outputs] = marks[np.where(codes[rows] == table[:, source], rows, -1)]
        np.clip(matrix, self.lows, self.highs, out=matrix)
        matrix -= self.centres
        matrix /= self.scales
        return matrix

    @cached_property
    def _lookups(self) -> list[tuple[int, Ints, Floats, Bools]]:
        """For each column of codes, its outputs, and their marks by code. The last row has none."""
        lookups = []
        owners = self.sources[self.term_outputs]
        for source in np.unique(owners).tolist():
            outputs, columns = np.unique(self.term_outputs[owners == source], return_inverse=True)
            codes, rows = np.unique(self.term_codes[owners == source], return_inverse=True)
            marks = np.zeros((len(codes) + 1, len(outputs)), bool)
            marks[rows, columns] = True
            lookups.append((source, outputs, np.append(codes, np.nan), marks))
        return lookups

    def __repr__(self) -> str:
        return f"Design({self.n_columns} columns, {self.n_outputs} outputs)"


def _as_table(values: Any) -> Array:
    table = as_array(values)
    if table.ndim != 2 or table.dtype.kind not in "biuf":
        raise ValueError(
            f"values must be an array [row, column] of numbers, got {table.dtype} of shape "
            f"{table.shape}."
        )
    return table


def _value(distinct: Floats, counts: Ints) -> list[_Output]:
    """Return the output for a column of numbers, unless it is constant.

    A reading is wild if it lies further from the bulk than the bulk is wide. The bulk holds all but
    the tails of the rows, and of the distinct values too, so that a column that is nearly always
    zero keeps its other values.
    """
    if not len(distinct) or distinct[-1] - distinct[0] <= ROUNDING * abs(distinct[0]):
        return []
    ranks = np.cumsum(counts)
    rows, values = math.ceil(TAIL * ranks[-1]), math.ceil(TAIL * len(distinct))
    by_rows = np.searchsorted(ranks, [rows, ranks[-1] - 1 - rows], side="right")
    ends = distinct[[*by_rows, values, -1 - values]]
    low, high = (ends.min(), ends.max()) if np.ptp(ends) else (distinct[0], distinct[-1])
    span = high - low
    tame = (distinct >= low - span) & (distinct <= high + span)
    shares, weights = (distinct[tame] - low) / span, counts[tame] / counts[tame].sum()
    mean = shares @ weights
    deviation = max(math.sqrt((shares - mean) ** 2 @ weights), LEAST_SCALE)
    return [_Output(VALUE, low + span * mean, span * deviation, low - span, high + span)]


def _terms(distinct: Floats, counts: Ints, levels: Sequence[Any]) -> list[set[Any]]:
    """Return the terms of each code that occurs.

    They are the items of a list, which makes a plain level one term. Where most of those occur
    only once, as titles do, they are words instead.
    """
    if not len(levels) or not all(isinstance(level, str) for level in levels):
        return [{code} for code in distinct.tolist()]
    texts = [levels[int(code)] for code in distinct]
    items = [set(LIST_MARKS.split(text.strip())) - {""} for text in texts]
    totals = _count(items, counts)
    if 2 * sum(total == 1 for total in totals.values()) <= totals.total():
        return items
    return [set(re.findall(r"[^\W_]+", text.casefold())) for text in texts]


def _count(terms: list[set[Any]], counts: Ints) -> Counter[Any]:
    totals: Counter[Any] = Counter()
    for own, count in zip(terms, counts.tolist(), strict=True):
        for term in own:
            totals[term] += count
    return totals


def _indicators(
    terms: list[set[Any]], distinct: Floats, counts: Ints, n_rows: int, most: int
) -> list[_Output]:
    totals = _count(terms, counts)
    shared = [term for term, total in totals.items() if 1 < total < n_rows]
    shared.sort(key=lambda term: (-totals[term], term))
    codes: dict[Any, list[float]] = {term: [] for term in shared[:most]}
    for code, own in zip(distinct.tolist(), terms, strict=True):
        for term in own & codes.keys():
            codes[term].append(code)
    shares = {term: totals[term] / n_rows for term in codes}
    scale = max(math.sqrt(sum(share * (1 - share) for share in shares.values())), LEAST_SCALE)
    return [_Output(TERM, shares[term], scale, codes=codes[term]) for term in codes]
