"""The names and kinds of a table's columns, and the way from its cells to numbers and back.

Each column becomes one column of floats, in which NaN is missing:

===========  ==================================================
Kind         Number
===========  ==================================================
number       Itself
boolean      0 or 1
text         Its position among the sorted levels
category     Its position among the declared levels
date         Seconds since 1970, in UTC if it has a time zone
duration     Seconds
===========  ==================================================

Text that spells dates as in 2024-03-31 17:05 is dates. Text that spells many numbers is numbers.
"""

import datetime as dt
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Bools, Floats
from bmdp_fast._support.arguments import as_array, as_pandas
from bmdp_fast._support.frozen import Frozen
from bmdp_fast.tables.spelling import MISSING_MARKS, parse_numbers

# Up to this many rows, Python converts the cells sooner than pandas hands over the columns.
FEW_ROWS = 32
# Text such as "1", "2" and "3+" loses nothing as labels. With more levels it is a measurement.
MOST_NUMERALS = 32
EXACT_INTEGERS = 2**53  # A float holds every integer up to this.
WANTED = {
    "number": "finite number",
    "boolean": "boolean",
    "text": "text",
    "category": "category",
    "date": "date",
    "duration": "duration",
}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")
_ZONED = re.compile(r":\d\d.*[Z+-]")
_TRUTHS = {True: 1.0, False: 0.0, "true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Column:
    """One column of a `Schema`.

    Attributes
    ----------
    name : str or int
    kind : {"number", "boolean", "text", "category", "date", "duration"}
    dtype : str
        The pandas type that `decode` gives back, or "ordered" for ordered categories.
    levels : tuple
        The values of text or of a category, by code.
    markers : tuple
        Numbers, such as -999, that stand for a missing value.
    blank : int
        The code of an empty cell, or -1. pandas reads a level such as "None" as empty, so where
        text had no empty cells and one such level, that is what an empty cell means.
    """

    name: str | int
    kind: str
    dtype: str
    levels: tuple[Any, ...] = ()
    markers: tuple[float, ...] = ()
    blank: int = -1

    @property
    def categorical(self) -> bool:
        """Whether its numbers are codes."""
        return self.kind in ("text", "category")

    @cached_property
    def _codes(self) -> dict[str, int]:
        """Each level's code by its spelling, and failing that by its spelling trimmed."""
        codes = {_spelling(level): code for code, level in enumerate(self.levels)}
        return {text.strip(): code for text, code in codes.items()} | codes

    @property
    def _empty(self) -> float:
        return math.nan if self.blank < 0 else self.blank

    @cached_property
    def _zone(self) -> Any:
        return getattr(pd.api.types.pandas_dtype(self.dtype), "tz", None)

    def encode_cell(self, cell: Any) -> float:
        """Return the number for one cell."""
        if self.kind == "number" and type(cell) is float and not math.isinf(cell):
            return cell
        if cell is None or (not isinstance(cell, str) and pd.isna(cell) is True):
            return self._empty
        try:
            if not math.isinf(number := self._number(cell)):
                return number
        except (TypeError, ValueError, KeyError, OverflowError):
            pass
        raise ValueError(
            f"The column {self.name!r} has {cell!r:.40}, which is no {WANTED[self.kind]}. "
            "Correct it, or leave the cell empty."
        )

    def _number(self, cell: Any) -> float:
        if self.categorical:
            hash(cell)  # A list is no level, seen or unseen.
            text = _spelling(cell)
            return self._codes.get(text, self._codes.get(text.strip(), math.nan))
        if self.kind == "boolean":
            return _TRUTHS[cell.lower() if isinstance(cell, str) else cell]
        if self.kind == "number":
            try:
                return float(cell)
            except ValueError:  # As a file would spell it, such as "10%" or "".
                return float(parse_numbers("cell", [cell], semicolons=False)[0])
        if isinstance(cell, np.str_ | dt.time):
            cell = str(cell)
        if not isinstance(cell, str | dt.date | dt.timedelta | np.datetime64 | np.timedelta64):
            raise TypeError("a bare number has no unit")
        if pd.isna(time := (pd.Timedelta if self.kind == "duration" else pd.Timestamp)(cell)):
            return math.nan
        if self.kind == "date" and time.tz is None and self._zone is not None:
            time = time.tz_localize(self._zone, ambiguous=True, nonexistent="shift_forward")
        return float(_seconds(time.to_numpy()))

    def encode(self, cells: pd.Series) -> Floats:
        """Return the number for each cell."""
        letter = cells.dtype.kind
        if self.kind == "number" and letter in "biuf":
            numbers: Floats = cells.to_numpy(np.float64, na_value=np.nan)
            if not np.isinf(numbers).any():
                return numbers
        elif letter == {"date": "M", "duration": "m"}.get(self.kind):
            if isinstance(cells.dtype, pd.DatetimeTZDtype):
                return _seconds(cells.dt.tz_convert(None).to_numpy())
            if isinstance(cells.dtype, np.dtype) and self._zone is None:
                return _seconds(cells.to_numpy())
        codes, distinct = _factorize(self.name, cells)
        in_utc = self.kind == "date" and str(self._zone) in ("None", "UTC")
        spelled = in_utc and all(isinstance(cell, str) for cell in distinct)
        if spelled and not (dates := _iso_dates(distinct)).hasnans:
            return np.append(_seconds(dates.to_numpy()), math.nan)[codes]
        return np.array([*map(self.encode_cell, distinct), self._empty])[codes]

    def decode(self, numbers: Floats) -> pd.Series:
        """Return the cell for each number."""
        missing = np.isnan(numbers)
        if self.categorical:
            codes = np.where(missing, -1, numbers).astype(np.int64)
            if self.kind == "category":
                ordered = self.dtype == "ordered"
                return pd.Series(pd.Categorical.from_codes(codes, self._index, ordered=ordered))
            cells = self._index.array.take(codes, allow_fill=True)
            return pd.Series(cells, dtype=None if self.dtype == "str" else self.dtype)
        if self.kind in ("date", "duration"):
            unit = "M8[us]" if self.kind == "date" else "m8[us]"
            ticks = np.rint(np.where(missing, 0, numbers) * 1e6).astype(np.int64)
            times = pd.Series(ticks.view(unit)).mask(missing)
            if self.dtype == "object":
                return times.dt.date
            return (times if self._zone is None else times.dt.tz_localize("UTC")).astype(self.dtype)
        dtype = pd.api.types.pandas_dtype(self.dtype)
        if dtype.kind != "f":
            # What the type cannot hold, such as a mean or a new gap, stays a float.
            known = numbers[~missing]
            with np.errstate(invalid="ignore"):
                fits = (known.astype(getattr(dtype, "numpy_dtype", dtype)) == known).all()
            if not fits or (missing.any() and isinstance(dtype, np.dtype)):
                dtype = np.dtype(np.float64)
        return pd.Series(numbers, copy=True).astype(dtype)

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(list(self.levels), None if self.levels else object, tupleize_cols=False)


class Schema(Frozen):
    """The columns of a table of features. It turns such tables into floats, and back.

    Attributes
    ----------
    columns : tuple of Column
    names : tuple
    categorical : (n_columns,) bool array
        Which columns hold codes: those of text and of categories.
    levels : tuple of tuples
        For each column, the value of each code. It is empty for a column that holds no codes.
    library : {"pandas", "polars"}
        Whose frames `decode` gives.

    Examples
    --------
    >>> schema = Schema.of({"ward": ["west", "east", None], "pulse": [61, 72, 90]})
    >>> schema.encode({"pulse": 80, "ward": "west"})
    array([[ 1., 80.]])
    >>> schema.decode([[0, 75]])
       ward  pulse
    0  east     75
    """

    columns: tuple[Column, ...]
    names: tuple[str | int, ...]
    categorical: Bools
    levels: tuple[tuple[Any, ...], ...]
    library: str

    def __init__(self, columns: Iterable[Column], library: str = "pandas") -> None:
        columns = tuple(columns)
        names = tuple(column.name for column in columns)
        if not names:
            raise ValueError("The table has no columns.")
        _positions(names, names)
        self._set(
            columns=columns,
            names=names,
            categorical=np.array([column.categorical for column in columns]),
            levels=tuple(column.levels for column in columns),
            library=library,
        )

    @classmethod
    def of(cls, table: Any) -> Self:
        """Learn the columns of a pandas, polars or Arrow table, a dict of columns or an array.

        The order of the rows plays no part. An array's columns are named by their positions.
        """
        frame = as_pandas(table)
        converted = frame is not table
        if isinstance(frame, Mapping):
            cells = _dict_columns(frame, list(frame))
            names: Iterable[Any] = frame
        else:
            frame = frame if isinstance(frame, pd.DataFrame) else pd.DataFrame(frame)
            names, cells = frame.columns, [column for _, column in frame.items()]
        columns = [
            _learn(_label(name), with_sorted_levels(column) if converted else column)
            for name, column in zip(names, cells, strict=True)
        ]
        return cls(columns, library_of(table))

    def encode(self, table: Any) -> Floats:
        """Return an array [row, column] of floats, with NaN for missing cells and unseen levels.

        A frame, a dict of columns, a list of dicts, and one row as a dict or a Series are matched
        by name, and their other columns are ignored. Arrays and lists are matched by position. An
        array of numbers is taken as encoded already, so encoding twice changes nothing.
        """
        numbers = self._encode(table)
        if marked := [(at, c.markers) for at, c in enumerate(self.columns) if c.markers]:
            numbers = numbers.copy()
            for at, markers in marked:
                numbers[np.isin(numbers[:, at], markers), at] = np.nan
        return numbers

    def _encode(self, table: Any) -> Floats:
        if isinstance(table, np.ndarray) and table.dtype.names:
            table = pd.DataFrame(np.atleast_1d(table))
        if isinstance(table, pd.Series):
            return self._encode_rows([table.tolist()], table.index.tolist())
        if isinstance(table, Mapping):
            keys = list(table)
            keys = [keys[at] for at in _positions(self.names, keys)]
            if not any(pd.api.types.is_list_like(table[key]) for key in keys):
                return self._encode_rows([[table[key] for key in keys]], keys)
            return self._encode_columns(_dict_columns(table, keys))
        if isinstance(table, pd.DataFrame):
            header = table.columns.tolist()
            if len(table) <= FEW_ROWS:
                return self._encode_rows(table.to_numpy(object).tolist(), header)
            return self._encode_columns(
                [table.iloc[:, at] for at in _positions(self.names, header)]
            )
        if hasattr(type(table), "schema"):
            return self._encode_arrow(table)
        listed = isinstance(table, list | tuple)
        if listed and table and isinstance(table[0], Mapping | pd.Series):
            return np.concatenate([self.encode(row) for row in table])
        array = self._as_rows(as_array(table, object if listed else None))
        if array.dtype.kind in "biuf":
            return self._checked(array)
        if len(array) <= FEW_ROWS:
            return self._encode_rows(array, self.names)
        return self._encode_columns([pd.Series(column) for column in array.T])

    def decode(self, values: Any) -> Any:
        """Return encoded rows as a frame of the library, and with the types, that were learned."""
        frame = self.to_pandas(values)
        return frame if self.library == "pandas" else import_module("polars").from_pandas(frame)

    def to_pandas(self, values: Any) -> pd.DataFrame:
        """Do what `decode` does, but give a pandas frame whatever the library was."""
        numbers = self._checked(self._as_rows(as_array(values, np.float64)))
        cells = {c.name: c.decode(own) for c, own in zip(self.columns, numbers.T, strict=True)}
        return pd.DataFrame(cells, copy=False)

    def _encode_rows(self, rows: Iterable[Any], header: Sequence[Any]) -> Floats:
        same = tuple(header) == self.names
        positions = range(len(header)) if same else _positions(self.names, header)
        places = list(zip(self.columns, positions, strict=True))
        numbers = [[column.encode_cell(row[at]) for column, at in places] for row in rows]
        return np.array(numbers, np.float64).reshape(-1, len(places))

    def _encode_columns(self, cells: Sequence[pd.Series]) -> Floats:
        numbers = np.empty((len(cells[0]), len(cells)))
        for at, column in enumerate(self.columns):
            numbers[:, at] = column.encode(cells[at])
        return numbers

    def _encode_arrow(self, table: Any) -> Floats:
        polars = library_of(table) == "polars"
        header = table.columns if polars else table.schema.names
        if polars and len(table) <= FEW_ROWS:
            return self._encode_rows(table.rows(), header)
        own = as_pandas(table.select([header[at] for at in _positions(self.names, header)]))
        return self._encode_columns([column for _, column in own.items()])

    def _as_rows(self, array: Array) -> Array:
        width = len(self.names)
        if array.ndim == 1 and (len(array) in (0, width) or width == 1):
            array = array.reshape(-1, width)
        if array.ndim != 2 or array.shape[1] != width:
            raise ValueError(
                f"Each row must have the {width} columns {_listed(self.names)}; "
                f"got an array of shape {array.shape}."
            )
        return array

    def _checked(self, array: Array) -> Floats:
        numbers = array.astype(np.float64, copy=False)
        if (infinite := np.isinf(numbers)).any():
            row, at = np.argwhere(infinite)[0]
            raise ValueError(
                f"The column {self.names[at]!r} has {numbers[row, at]}, which is not finite."
            )
        if self.categorical.any():
            codes = numbers[:, self.categorical]
            sizes = [len(column.levels) for column in self.columns if column.categorical]
            if (odd := (codes < 0) | (codes >= sizes) | (codes > np.floor(codes))).any():
                row, at = np.argwhere(odd)[0]
                name = self.names[np.flatnonzero(self.categorical)[at]]
                raise ValueError(
                    f"In an array of numbers the column {name!r} holds the codes of its "
                    f"{sizes[at]} levels, but it has {codes[row, at]:g}. Give a frame instead."
                )
        return numbers

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.columns == other.columns

    def __hash__(self) -> int:
        return hash(self.names)

    def __repr__(self) -> str:
        return f"Schema({', '.join(f'{column.name}: {column.kind}' for column in self.columns)})"


def library_of(table: Any) -> str:
    """Return "polars" for a table of that library, and "pandas" for any other."""
    return "polars" if type(table).__module__.startswith("polars") else "pandas"


def with_sorted_levels(cells: pd.Series) -> pd.Series:
    """Sort the levels of an unordered category, which Arrow lists in the order of the rows."""
    if not isinstance(cells.dtype, pd.CategoricalDtype) or cells.dtype.ordered:
        return cells
    return cells.cat.reorder_categories(cells.dtype.categories.sort_values())


def _learn(name: str | int, cells: pd.Series) -> Column:
    dtype = cells.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        order = "ordered" if dtype.ordered else "category"
        return Column(name, "category", order, tuple(dtype.categories))
    if isinstance(dtype, pd.ArrowDtype | pd.SparseDtype):
        cells = cells.astype(object)
    content = pd.api.types.infer_dtype(cells.dropna() if cells.dtype == object else cells)
    typed = cells.dtype != object
    if content == "boolean":
        plain = "boolean" if cells.hasnans else "bool"
        return Column(name, "boolean", str(dtype) if typed else plain)
    if content == "integer":
        known = cells.dropna()
        if len(known) and max(int(known.max()), -int(known.min())) > EXACT_INTEGERS:
            return Column(name, "number", "float64")
        plain = "float64" if cells.hasnans else "int64"
        return Column(name, "number", str(dtype) if typed else plain)
    if content in ("floating", "mixed-integer-float", "decimal"):
        return Column(name, "number", str(dtype) if typed else "float64")
    if content == "date":
        return Column(name, "date", "object")
    if content in ("datetime", "datetime64"):
        return Column(name, "date", _date_type(cells))
    if content in ("timedelta", "timedelta64", "time"):
        return Column(name, "duration", str(dtype) if typed else "timedelta64[us]")
    if content == "complex":
        raise TypeError(f"The column {name!r} holds complex numbers. Give their parts as two.")
    levels = sorted(set(map(_spelling, _factorize(name, cells)[1])))
    if levels and all(map(_ISO_DATE.fullmatch, levels)) and not _iso_dates(levels).hasnans:
        zoned = any(map(_ZONED.search, levels))
        return Column(name, "date", "datetime64[us, UTC]" if zoned else "datetime64[us]")
    if _are_measurements(name, levels):
        return Column(name, "number", "float64")
    text_type = str(dtype) if content == "string" and str(dtype) in ("object", "string") else "str"
    blanks = [code for code, level in enumerate(levels) if level.lower() in MISSING_MARKS]
    blank = blanks[0] if len(blanks) == 1 and not cells.hasnans else -1
    return Column(name, "text", text_type, tuple(levels), blank=blank)


def _date_type(cells: pd.Series) -> str:
    """Return the name of the dates' type. A zone that has no name becomes UTC."""
    if cells.dtype.kind != "M":
        zoned = any(getattr(cell, "tzinfo", None) for cell in cells.dropna())
        return "datetime64[us, UTC]" if zoned else "datetime64[us]"
    try:
        return str(pd.api.types.pandas_dtype(str(cells.dtype)))
    except TypeError:
        return "datetime64[us, UTC]"


def _iso_dates(texts: Any) -> Any:
    """Return dates in UTC, with NaT for text that does not spell one as in 2024-03-31 17:05."""
    return pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce").tz_convert(None)


def _are_measurements(name: str | int, levels: list[str]) -> bool:
    """Tell whether text is numbers that were read as text, and raise if some cells spoil them."""
    if len(levels) <= MOST_NUMERALS:
        return False
    words = pd.to_numeric(pd.Series(levels), errors="coerce").isna().to_numpy()
    # A leading zero marks a code, such as that of a post office.
    if words.mean() > 0.5 or any(re.match(r"0\d", level) for level in levels):
        return False
    if words.any():
        raise ValueError(
            f"The column {name!r} holds numbers, but also {levels[words.argmax()]!r:.40}. Fix "
            "such cells or leave them empty. If all are labels, give the column the type category."
        )
    return True


def _factorize(name: str | int, cells: pd.Series) -> tuple[Array, list[Any]]:
    try:
        codes, distinct = pd.factorize(cells)
    except (TypeError, NotImplementedError):
        raise TypeError(
            f"The column {name!r} holds lists or other collections. Give each part a column of its "
            "own, or leave it out."
        ) from None
    return codes, distinct.tolist()


def _spelling(level: Any) -> str:
    """Return the text by which a level is matched, so that 3, 3.0 and "3" are one."""
    whole = isinstance(level, float | np.floating) and float(level).is_integer()
    return str(int(level) if whole else level)


def _seconds(times: Any) -> Floats:
    """Return NumPy's dates or durations in seconds, by one rounding whatever their unit."""
    ticks = times.astype("M8[us]" if times.dtype.kind == "M" else "m8[us]")
    return np.where(np.isnat(ticks), np.nan, ticks.astype(np.int64) / 1e6)


def _label(name: Any) -> str | int:
    return str(name) if isinstance(name, str) or not isinstance(name, Integral) else int(name)


def _listed(names: Sequence[Any]) -> str:
    return ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)


def _positions(names: Sequence[str | int], header: Sequence[Any]) -> list[int]:
    """Return where each of the names stands in a header."""
    labels = list(map(_label, header))
    places = {label: at for at, label in enumerate(labels)}
    if lacking := [name for name in names if name not in places]:
        raise ValueError(
            f"The table lacks the column{'s' * (len(lacking) > 1)} {_listed(lacking)}. "
            f"It has {_listed(labels) or 'none'}."
        )
    if len(places) < len(labels):
        counts = Counter(labels)
        if twice := [name for name in names if counts[name] > 1]:
            raise ValueError(f"The table has more than one column named {twice[0]!r}.")
    return [places[name] for name in names]


def _dict_columns(table: Mapping[Any, Any], keys: Sequence[Any]) -> list[pd.Series]:
    columns: list[pd.Series] = []
    for key in keys:
        cells = table[key]
        if not pd.api.types.is_list_like(cells) or getattr(cells, "ndim", 1) != 1:
            raise ValueError(f"The column {key!r} must have one cell per row, got {cells!r:.40}.")
        columns.append(pd.Series(cells.to_pandas() if hasattr(cells, "to_pandas") else cells))
        if len(columns[-1]) != len(columns[0]):
            raise ValueError(
                f"The column {key!r} has {len(columns[-1])} rows, but {keys[0]!r} has "
                f"{len(columns[0])}."
            )
    return columns
