"""Reading a column of dates or times, in any spelling that leaves no doubt about their order."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast.tables.columns import MONTHS, option
from bmdp_fast.tables.table import Coded, Table

IN_ORDER = f"If each episode's rows are in order, leave the steps out with {option('step', None)}."
NO_STEP = f"is no number or date, such as 2024-03-31 17:05. Correct it. {IN_ORDER}"
_DIGITS = r"^\s*(\d\d?)[./-](\d\d?)[./-](\d{4}|\d\d)\b(.*)"
_YEAR_FIRST = r"\s*(\d{4}[./-]\d\d?[./-]\d|\d{4}-\d\d$|\d{8}[T ]\d)"
_MONTH = f"(?i:{MONTHS})"
_WORDS = rf".*{_MONTH}.*\d{{4}}|\s*\d\d?-{_MONTH}-\d\d"
_CLOCK = re.compile(r"\s*\d\d?:\d\d")
_TIME_OF_DAY = (
    r"(?i)^\s*(?:(\d{1,5}) days?,? )?(\d{1,6}):([0-5]\d)(?::([0-6]\d))?([.,]\d+)?"
    r"\s?(?:([ap])\.?m\.?)?\s*$"
)
_HOUR = 3600  # In seconds.
_IN_ORDER = 10  # Steps forward for each one back. Shuffled rows have about as many of each.
_MAX_LENGTH = 100  # Of any date. Matching longer text can take minutes.


def read_times(table: Table, episodes: Ints) -> Array | None:
    """Return the steps as integers in the order of time, or None if they are no dates."""
    column = table.columns["step"]
    values = column.values if isinstance(column, Coded) else column
    codes = column.codes if isinstance(column, Coded) else slice(None)
    if values.dtype.kind == "M" or (values.dtype.kind == "m" and "step 2" not in table):
        return values[codes].view(np.int64)
    if values.dtype.kind not in "Om" or not len(table):
        return None
    if values.dtype.kind == "m":
        values = np.array([str(time)[7:] for time in pd.to_timedelta(values)], dtype=object)
    column = Coded(np.arange(len(values))[codes], values).compact()
    texts, codes = pd.Series(column.values, dtype=object).astype(str), column.codes
    for row in np.flatnonzero((texts.str.len() > _MAX_LENGTH).to_numpy()[codes])[:1]:
        table.refuse(row, f"the step {texts[codes[row]]!r:.40} {NO_STEP}")
    if "step 2" in table:  # Beside a date, 18.00.00 is a time.
        texts = texts.str.replace(r"^(\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3", regex=True)
    if re.match(_TIME_OF_DAY, texts[0]) and "step 2" not in table:
        return _read_clock(table, texts, codes, episodes)
    if _CLOCK.match(texts[0]) and "step 2" in table:
        dates = table.columns["step 2"]
        days = pd.Series(dates.values[dates.codes] if isinstance(dates, Coded) else dates)
        days = days.astype(str).str.removesuffix(" 00:00:00").where(~table.missing("step 2"), "")
        codes, joined = pd.factorize(days + " " + texts.to_numpy()[codes])
        texts = pd.Series(joined)
    pattern = next((p for p in (_YEAR_FIRST, _DIGITS, _WORDS) if re.match(p, texts[0])), None)
    if pattern is None:
        return None
    readings, unlike = [], ~texts.str.match(pattern)
    # Web servers and SAS put a colon between the year and the time.
    spaced = texts.str.replace(r"(\d{4}):", r"\1 ", regex=True)
    for dates in _year_first(spaced) if pattern == _DIGITS else [spaced]:
        times = pd.to_datetime(dates, format="mixed", utc=True, errors="coerce")
        for row in np.flatnonzero((times.isna() | unlike).to_numpy()[codes])[:1]:
            table.refuse(row, f"the step {texts[codes[row]]!r} {NO_STEP}")
        readings.append(times.dt.tz_convert(None).to_numpy().view(np.int64)[codes])
    orders = [np.lexsort((times, episodes)) for times in readings] if len(readings) > 1 else []
    for order in orders[1:]:
        for row in orders[0][order != orders[0]][:1]:
            table.refuse(
                row,
                f"the step {texts[codes[row]]!r} could have its day, month and year in more than "
                f"one order. Save the dates year first, as in 2024-03-31. {IN_ORDER}",
            )
    if not readings:
        table.refuse(0, "the dates have the day first in some rows and the month first in others.")
    return readings[0]


def feature_dates(table: Table, name: str, texts: list[str]) -> dict[str, Any] | None:
    """Return the date that each distinct text of a feature spells, or None if they are no dates.

    New rows are encoded one at a time, so a date must show its order of day and month by itself.
    """
    if max(map(len, texts), default=_MAX_LENGTH) >= _MAX_LENGTH:
        return None
    if all(re.match(_DIGITS, text) for text in texts):
        table.refuse(
            table.holds(name, texts[0].__eq__).argmax(),
            f"the column {table.names[name]!r} has dates such as {texts[0]!r}. Save them year "
            f"first, as in 2024-03-31, or name the other features with {option('context')}.",
        )
    if not any(all(re.match(form, text) for text in texts) for form in (r"\d{4}/\d", _WORDS)):
        return None
    dates = pd.to_datetime(texts, format="mixed", utc=True, errors="coerce").tz_convert(None)
    return None if dates.hasnans else dict(zip(texts, dates, strict=True))


def _read_clock(table: Table, texts: pd.Series, codes: Ints, episodes: Ints) -> Array:
    """Return times of day, or times elapsed, in microseconds."""
    parts = texts.str.extract(_TIME_OF_DAY)
    for row in np.flatnonzero(parts[1].isna().to_numpy()[codes])[:1]:
        table.refuse(row, f"the step {texts[codes[row]]!r} is no time, such as 17:05. {IN_ORDER}")
    days, hours, minutes, seconds = (parts[at].astype(float).to_numpy() for at in range(4))
    fractions = np.nan_to_num(parts[4].str.replace(",", ".").astype(float).to_numpy())
    half = parts[5].fillna("").str.lower().to_numpy(object)
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "p")) + 24 * np.nan_to_num(days)
    times = (_HOUR * hours + 60 * minutes + np.nan_to_num(seconds) + fractions)[codes]
    rows = np.argsort(episodes, kind="stable")
    same = episodes[rows[1:]] == episodes[rows[:-1]]
    if (short := (np.isnan(seconds) & (half == ""))[codes]).any() and not short.all():
        # Beside 1:00:03, a stopwatch's 59:58 is minutes and seconds, and a clock's 9:58 is not.
        stopwatch = np.where(short, (60 * hours + minutes + fractions)[codes], times)
        readings = sorted((times, stopwatch), key=lambda t: (np.diff(t[rows])[same] < 0).sum())
        if (np.diff((times := readings[0])[rows])[same] < 0).any():
            table.refuse(
                short.argmax(), "the step could be in hours or in minutes. Give all three parts."
            )
    jumps = np.where(same, np.diff(times[rows]), 0)
    unsorted = np.isin(episodes[rows[1:]], episodes[rows[1:]][jumps < 0])
    # Rows out of order are sorted, but a clock also goes back when a new day starts. That is likely
    # if the other way round the clock is shorter, or if rows in order go back by hours at once.
    ordered = _IN_ORDER * np.count_nonzero(jumps < 0) < np.count_nonzero(jumps > 0)
    doubtful = (unsorted & (np.abs(jumps) > 12 * _HOUR)) | (ordered & (jumps < -_HOUR))
    for at in np.flatnonzero(doubtful)[:1]:
        table.refuse(
            rows[at + 1],
            f"the time goes from {texts[codes[rows[at]]]} to {texts[codes[rows[at + 1]]]}, which "
            f"may be on different days. Add a column named date. {IN_ORDER}",
        )
    return np.rint(times * 1e6).astype(np.int64)


def _year_first(texts: pd.Series) -> Iterator[pd.Series]:
    """Spell dates such as 01/02/24 year first, in each order of their parts that fits them all."""
    first, second, third, rest = (parts for _, parts in texts.str.extract(_DIGITS).items())
    orders = [(third, first, second), (third, second, first)]
    if (first + second + third).str.len().eq(6).all():
        orders.append((first, second, third))
    for year, month, day in orders:
        if month.astype(float).max() <= 12 and day.astype(float).max() <= 31:
            century = np.where(year.str.len() == 4, "", np.where(year < "69", "20", "19"))
            yield century.astype(object) + year + "-" + month + "-" + day + rest
