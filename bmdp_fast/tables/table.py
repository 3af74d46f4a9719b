"""Columns by role, still as their source spelled them, and the place that each row came from.

Every format is read into this one shape. Cells get their types only when they are used, so what
stands in the unused action of an episode's last row cannot turn the other actions into text.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.columns import option, role_of
from bmdp_fast.tables.markers import SUBTOTAL, Markers
from bmdp_fast.tables.spelling import (
    AS_VECTORS,
    NO_NUMBER,
    NULLS,
    CellError,
    are_words,
    parse_ids,
    parse_numbers,
)

# Rows that a column of counts may be spelled out to, which takes about a gigabyte.
MAX_REPEATED = 5 * 10**7
# A place is a file's number, shifted by this much, plus a line or row of that file. In 64 bits that
# leaves room for millions of files of a million million rows.
FILE_SHIFT = 40


class Source(NamedTuple):
    """A file, a sheet or a frame, its number in the log, and the columns in its folders' names."""

    path: Any
    number: int = 0
    keys: Mapping[str, Any] = {}
    sheet: str | None = None

    def origins(self, unit: str) -> dict[int, str]:
        """Return the words that go before the number of one of its lines or rows."""
        sheet = "" if self.sheet is None else f", sheet {self.sheet!r}"
        return {self.number: f"{self.path}{sheet}, {unit}"}

    def places(self, rows: Any) -> Any:
        """Return the places of some of its lines or rows."""
        return (self.number << FILE_SHIFT) + rows


@dataclass(frozen=True)
class Coded:
    """A column as positions in `values`, with -1 for an empty cell."""

    codes: Ints
    values: Array

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Coded":
        return Coded(self.codes[rows], self.values)

    def compact(self) -> "Coded":
        """Drop the values that no row holds."""
        used = np.zeros(len(self.values) + 1, dtype=bool)
        used[self.codes] = True
        if used[:-1].all():
            return self
        renumbered = np.append(np.cumsum(used[:-1]) - 1, -1).astype(np.int32)
        return Coded(renumbered[self.codes], self.values[used[:-1]])


Cells = Array | Coded


def as_coded(column: Cells) -> Coded:
    """Return any column as positions among the values that its rows hold."""
    return column.compact() if isinstance(column, Coded) else Coded(*pd.factorize(column))


def spread(lengths: Ints) -> tuple[Ints, Ints]:
    """Return the episode and the step of each context, for episodes of these lengths."""
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    return episodes, np.arange(len(episodes)) - (np.cumsum(lengths) - lengths)[episodes]


def padded(column: Cells, filled: Array) -> Cells:
    """Spread a column over the `filled` rows, and leave the others empty."""
    if filled.all():
        return column
    if isinstance(column, np.ndarray) and column.ndim > 1:
        vectors = np.full((len(filled), *column.shape[1:]), np.nan, np.result_type(column, "f4"))
        vectors[filled] = column
        return vectors
    column = as_coded(column)
    codes = np.full(len(filled), -1, np.int32)
    codes[filled] = column.codes
    return Coded(codes, column.values)


def coded_text(codes: Ints, texts: Array, *, trim: bool) -> Coded:
    """Return a column of text in which blank cells count as empty."""
    values = np.array([text.strip() for text in texts] if trim else texts, dtype=object)
    if (blank := values == "").any():
        codes = np.where(np.append(blank, True)[codes], -1, codes)
    return Coded(codes.astype(np.int32, copy=False), values)


def as_column(name: str, values: Any) -> Cells:
    """Take a Series or an array as a column, without changing the type of any value."""
    if isinstance(values, np.ma.MaskedArray):
        return padded(as_column(name, values.compressed()), ~np.ma.getmaskarray(values))
    if values.dtype.kind == "M" and not isinstance(values.dtype, np.dtype):
        values = pd.DatetimeIndex(pd.to_datetime(values, utc=True)).tz_convert(None)
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "iufbMm":
        return np.asarray(values)
    if values.dtype.kind == "S":
        values = np.char.decode(np.asarray(values))
    try:
        codes, distinct = pd.factorize(values)
    except (TypeError, NotImplementedError):
        raise TypeError(
            f"The {name} column must hold one value per row. For vectors, use {AS_VECTORS}."
        ) from None
    distinct = np.asarray(distinct)
    if len(distinct) and isinstance(distinct[0], UUID | Decimal | bytes):
        distinct = np.array([_untyped(value) for value in distinct], dtype=object)
    if distinct.dtype.kind in "OUT":
        return coded_text(codes, distinct, trim=False)
    return Coded(codes.astype(np.int32), distinct)


def _untyped(value: Any) -> Any:
    """Return a value of one of the types that databases export, as text or as a number."""
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, bytes):
        with suppress(UnicodeError):
            if (text := value.decode()).isprintable():
                return text
        return str(UUID(bytes=value)) if len(value) == 16 else value.hex()
    return str(value) if isinstance(value, UUID) else value


def join_columns(columns: Sequence[Cells], *, spelled: bool) -> Cells:
    """Put columns end to end."""
    if len(columns) == 1:
        return columns[0]
    arrays = [column for column in columns if not isinstance(column, Coded)]
    if len(arrays) == len(columns) and len({array.dtype.kind for array in arrays}) == 1:
        return np.concatenate(arrays)
    parts = list(map(as_coded, columns))
    values = [part.values for part in parts if len(part.values)] or [parts[0].values]
    if len({array.dtype for array in values}) > 1:
        as_text = spelled and any(array.dtype == object for array in values)
        values = [
            (array.astype(str) if as_text and array.dtype != object else array).astype(object)
            for array in values
        ]
    merged, distinct = pd.factorize(np.concatenate(values))
    pieces = np.split(merged, np.cumsum([len(part.values) for part in parts])[:-1])
    codes = [
        np.append(piece, -1).astype(np.int32)[part.codes]
        for piece, part in zip(pieces, parts, strict=True)
    ]
    return Coded(np.concatenate(codes), np.asarray(distinct))


@dataclass(frozen=True)
class Table:
    """Some rows of a source.

    Attributes
    ----------
    columns : dict
        By role.
    places, origins
        Where each row came from, and the words for each file, such as ``"log.csv, line"``.
    spelled : bool
        Whether the cells come from a text file, in which "7" is the integer 7.
    semicolons : bool
        Whether semicolons separated them, which goes with decimal commas.
    bare_na : bool
        Whether the file quotes its text but not NA, as R does for a missing value.
    names, spare
        The source's name for each role's column, and the names of the columns that have no role.
    weights : tuple
        The names of unread columns that may say how often a row occurred.
    markers : Markers
        What the caller declared to mark a missing cell. Those cells have been emptied.
    made : frozenset
        Roles that the source lacked, and that were numbered from the order of its rows.
    text : frozenset
        Roles whose ids are text because of rows that are not in this table.
    """

    columns: Mapping[str, Cells]
    places: Ints
    origins: Mapping[int, str]
    spelled: bool = False
    semicolons: bool = False
    bare_na: bool = False
    names: Mapping[str, Any] = field(default_factory=dict)
    spare: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    markers: Markers = field(default_factory=Markers)
    made: frozenset[str] = field(default_factory=frozenset)
    text: frozenset[str] = field(default_factory=frozenset)

    def __len__(self) -> int:
        return len(self.places)

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    def parts(self, *roles: str) -> list[str]:
        """Return the names of all the columns of some roles, such as "done" and "done 2"."""
        return [name for name in self.columns if role_of(name) in roles]

    def take(self, rows: Any) -> "Table":
        """Return the rows that a mask, a slice or an array of positions picks."""
        columns = {role: column[rows] for role, column in self.columns.items()}
        return replace(self, columns=columns, places=self.places[rows])

    def extract(self, rows: Any) -> "Table":
        """Take some rows, without the values that only other rows hold, which can then be freed."""
        table = self.take(rows)
        columns = {r: c.compact() if isinstance(c, Coded) else c for r, c in table.columns.items()}
        return replace(table, columns=columns)

    def adding(self, **columns: Cells) -> "Table":
        """Return the table with columns that its source lacked."""
        return replace(self, columns={**self.columns, **columns}, made=self.made | set(columns))

    def without(self, *roles: str) -> "Table":
        """Return the table without the columns of some roles."""
        kept = {name: cells for name, cells in self.columns.items() if role_of(name) not in roles}
        names = {name: given for name, given in self.names.items() if name in kept}
        return replace(self, columns=kept, names=names)

    def marked(self, markers: Markers) -> "Table":
        """Return the table with an empty cell for each declared marker."""
        columns = dict(self.columns)
        for name, column in self.columns.items():
            if name in self.made or not markers.values(name):
                continue
            if isinstance(column, Coded):
                absent = np.append(markers.flag(name, column.values), True)[column.codes]
                columns[name] = Coded(np.where(absent, -1, column.codes), column.values)
            elif (absent := markers.flag(name, column)).any():
                whole: Any = ~absent.reshape(len(column), -1).any(axis=1)
                columns[name] = padded(column[whole], whole)
        return replace(self, columns=columns, markers=markers)

    def without_marked(self, *roles: str) -> "Table":
        """Leave out the rows with an empty cell in any of the roles that have declared markers."""
        empty = [self.missing(r) for r in roles if r in self and self.markers.values(r)]
        return self.take(~np.any(empty, axis=0)) if empty else self

    def refuse_weights(self) -> None:
        """Refuse a table that may have a column of weights, unless the caller has said."""
        if self.weights and "count" not in self and len(self):
            raise ValueError(
                f"{self.origin} has the column {self.weights[0]!r}. If it says how many times each "
                f"row occurred, pass {option('count', self.weights[0])}"
                + f", or a list such as {list(self.weights)} to add them" * (len(self.weights) > 1)
                + f". If each row counts once, pass {option('count', None)}."
            )

    def refuse_subtotals(self) -> None:
        """Refuse an id such as Total in any row of a table whose rows are no steps."""
        for role in self.parts("context", "next_context", "action"):
            if not self.markers.trusts(role):
                for row in np.flatnonzero(self.holds(role, SUBTOTAL.fullmatch))[:1]:
                    self.markers.refuse(role, [self.show(role, row)], f"in {self.where(row)}")

    def repeats(self) -> Floats:
        """Return how many times each row occurred: the sum of its counts."""
        total = np.zeros(len(self))
        for name in self.parts("count"):
            counts = self.numbers(name)
            for row in np.flatnonzero(~(counts >= 0) | (counts != np.floor(counts)))[:1]:
                self.refuse(
                    row, f"the count must be a whole number, zero or more, got {counts[row]:g}."
                )
            total += counts
        return total

    @property
    def origin(self) -> str:
        """The name of the first row's file."""
        return self.origins[int(self.places[0]) >> FILE_SHIFT].rsplit(",", 1)[0]

    def where(self, row: Any) -> str:
        """Say where a row came from."""
        file, line = divmod(int(self.places[row]), 1 << FILE_SHIFT)
        return f"{self.origins[file]} {line}"

    def refuse(self, row: Any, problem: str) -> NoReturn:
        """Raise an error about a row."""
        raise ValueError(f"{self.where(row)}: {problem}") from None

    def show(self, role: str, row: Any) -> str:
        """Show a cell in a message."""
        column = self.columns[role]
        if isinstance(column, Coded):
            return f"{column.values[column.codes[row]]!s:.60}" if column.codes[row] >= 0 else ""
        return f"{column[row]!s:.60}"

    def missing(self, role: str) -> Array:
        """Flag the empty cells of a column."""
        column = self.columns[role]
        if isinstance(column, Coded):
            return column.codes < 0
        return pd.isna(column).any(axis=tuple(range(1, column.ndim)))

    def holds(self, role: str, test: Callable[[str], object]) -> Array:
        """Flag the cells of a column whose text passes a test."""
        column = self.columns[role]
        if not isinstance(column, Coded) or column.values.dtype != object:
            return np.zeros(len(self), dtype=bool)
        hits = np.array([*(bool(test(str(value))) for value in column.values), False])
        return hits[column.codes] if hits.any() else np.zeros(len(self), dtype=bool)

    def ids(self, *roles: str, rows: Any = slice(None)) -> tuple[Array, Ints]:
        """Return one vocabulary for some columns with no empty cell, and their codes end to end.

        `rows` picks the same rows of each column or, as a tuple, other rows of each.
        """
        picks = rows if isinstance(rows, tuple) else (rows,) * len(roles)
        parts = [self.columns[role][pick] for role, pick in zip(roles, picks, strict=True)]
        column = join_columns(parts, spelled=self.spelled)
        name, as_text = roles[0], self.spelled and roles[0] in self.text
        if not isinstance(column, Coded) and column.dtype.kind in "iub" and not as_text:
            return vocabulary.encode(name, column)
        column = as_coded(column)
        values = column.values
        try:
            if self.spelled and (as_text or values.dtype == object):
                texts = [str(value) for value in values.tolist()]
                values = parse_ids(name, texts, len(column), keep_text=as_text)
                if self.bare_na and "NA" in texts and not self.markers.trusts(name):
                    self.markers.refuse(name, ["NA"], "without quotes, among text that has them")
            elif values.dtype.kind == "f" and (broken := values != np.floor(values)).any():
                first = int(broken.argmax())
                mend = f"Discretise it, or use {AS_VECTORS}."
                raise CellError(first, f"the {name} {values[first]} is no id. {mend}")
        except CellError as error:
            used = np.concatenate([np.arange(len(self))[pick] for pick in picks])
            self.refuse(used[np.argmax(column.codes == error.position)], error.problem)
        ids, codes = vocabulary.encode(name, values)
        return ids, codes[column.codes]

    def required_ids(self, role: str) -> tuple[Array, Ints]:
        """Return the `ids` of a column, refusing an empty cell."""
        self.require(role)
        return self.ids(role)

    def require(self, role: str) -> None:
        """Refuse an empty cell in a column."""
        if (missing := self.missing(role)).any():
            self.refuse(missing.argmax(), f"the {role} is missing. Fill it in, or delete the row.")

    def numbers(self, role: str, problem: str = NO_NUMBER) -> Floats:
        """Return a column as finite floats, with NaN for an empty cell."""
        column = self.columns[role]
        values = column.values if isinstance(column, Coded) else column
        if isinstance(column, Coded) and values.dtype == object:
            column = column.compact()
            try:
                texts = [str(value) for value in column.values]
                name = role if role.startswith("feature ") else role_of(role)
                values = parse_numbers(name, texts, semicolons=self.semicolons, problem=problem)
            except CellError as error:
                self.refuse(np.argmax(column.codes == error.position), error.problem)
        if values.dtype.kind not in "iufb":
            raise TypeError(f"The {role} column must hold real numbers, got {values.dtype}.")
        numbers = values.astype(np.float64, copy=False)
        if isinstance(column, Coded):
            numbers = np.append(numbers, np.nan)[column.codes]
        if (infinite := np.isinf(numbers)).any():
            self.refuse(infinite.argmax(), f"the {role} is infinite. Correct it.")
        return numbers

    def text_cells(self, role: str) -> Array | None:
        """Return a column as text, with None for an empty cell, unless it is mostly numbers."""
        column = self.columns[role]
        if not isinstance(column, Coded) or column.values.dtype != object:
            return None
        column = column.compact()
        texts = [str(value) for value in column.values]
        if not are_words(texts):
            return None
        return np.array([*(None if text in NULLS else text for text in texts), None])[column.codes]

    def flags(self, *roles: str) -> Array:
        """Flag the rows where any column of some roles says yes. An empty cell says no."""
        raised = np.zeros(len(self), dtype=bool)
        for name in self.parts(*roles):
            mend = f"If it is no flag, leave it out with {option(role_of(name), None)}."
            numbers = np.nan_to_num(self.numbers(name, f"is no flag, such as 1 or true. {mend}"))
            for row in np.flatnonzero((numbers != 0) & (numbers != 1))[:1]:
                value = self.show(name, row)
                self.refuse(
                    row, f"the {name} flag must be 0, 1, true or false, got {value}. {mend}"
                )
            raised |= numbers == 1
        return raised


def repeated(counts: Floats, sizes: Any = 1) -> Ints:
    """Return each position as often as its count says. Each stands for `sizes` rows."""
    if (total := (counts * sizes).sum()) > MAX_REPEATED:
        raise ValueError(
            f"The counts stand for {total:,.0f} rows, and at most {MAX_REPEATED:,} are spelled "
            "out. Scale them down or, for decoding, give context, next_context and count."
        )
    return np.repeat(np.arange(len(counts)), counts.astype(np.int64))


def join_tables(tables: Sequence[Table]) -> Table:
    """Put tables with the same roles end to end."""
    tables = [table for table in tables if len(table)] or tables[:1]
    first = tables[0]
    for table in tables[1:]:
        check_alike(first, table)
    if len(tables) == 1:
        return first
    spelled = all(table.spelled for table in tables)
    return replace(
        first,
        columns={
            role: join_columns([table.columns[role] for table in tables], spelled=spelled)
            for role in first.columns
        },
        places=np.concatenate([table.places for table in tables]),
        origins={file: words for table in tables for file, words in table.origins.items()},
    )


def check_alike(first: Table, other: Table) -> None:
    """Refuse parts of a log that do not have the same columns, or mix text files with others."""
    ours, theirs = (sorted(table.columns.keys() - table.made) for table in (first, other))
    if ours != theirs or first.spelled != other.spelled:
        other.refuse(
            0,
            f"the format or the columns here ({', '.join(theirs)}) differ from those at "
            f"{first.where(0)} ({', '.join(ours)}). Read the two apart, and add the results.",
        )
