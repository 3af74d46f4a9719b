"""Text files without a header: an episode per line, or one episode with an id per line."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Ints
from bmdp_fast.tables.formats.headers import content_lines, is_comment, is_number, split_cells
from bmdp_fast.tables.shapes import SEVERAL_IDS
from bmdp_fast.tables.table import FILE_SHIFT, Coded, Source, Table, coded_text

_SEPARATORS = ("\t", ";", ",", "|")
_SEVERAL = re.compile(r"\S\s+\S|[0-9][,;][0-9]+[,;]")
_DATED = re.compile(r"\d:\d\d|\d{4}[-/]\d\d?[-/]\d|\d[-/.]\d\d?[-/.]\d{4}")
# Lines are a table if this share of them is as wide: the rest may be a title, or cut short.
_AS_WIDE = 0.75


def split_lines(block: bytes) -> list[str]:
    """Split at line endings only; `str.splitlines` also splits at characters that ids may hold."""
    return [line.decode() for line in block.splitlines()]


def _separator(sample: list[str]) -> str:
    """Return what separates the ids of a line.

    Where there are spaces too, a mark must join words as punctuation never does: "ice cream,tea".
    """
    for mark in _SEPARATORS:
        used = [line for line in sample if mark in line]
        spaced = any(" " in cell for line in sample for cell in split_cells(line, mark))
        joins = re.compile(mark if mark == "\t" else rf"\D[{mark}]\S")
        joined = sum(1 for line in used if joins.search(line))
        if used and (not spaced or joined >= SEVERAL_IDS * len(sample)):
            return mark
    return " "


def _rows(sample: list[str], separator: str) -> list[list[str]]:
    return [line.split() if separator == " " else split_cells(line, separator) for line in sample]


def has_columns(sample: list[str], separators: Iterable[str] = (*_SEPARATORS, "::")) -> bool:
    """Tell whether some separator cuts the lines into columns, as it would those of a table."""
    for separator in separators:
        rows = _rows(sample, separator)
        for width, votes in Counter(map(len, rows)).most_common(1):
            # Two sentences may well have as many words.
            if width > 1 and votes >= max(_AS_WIDE * len(rows), 3 if separator == " " else 2):
                return True
        # Rows of any width that all start or end with a number, beside text or below a header.
        body = [row for row in rows[1:] if row]
        if len(body) > 1 and all(len(row) > 1 for row in body):
            numbered = any(all(is_number(row[at]) for row in body) for at in (0, -1))
            # Or rows that lack their last cells, below names that none of them repeats.
            unlike = separator != " " and len(rows[0]) >= max(map(len, body))
            unlike = unlike and set(rows[0]).isdisjoint(chain.from_iterable(body))
            if (numbered or unlike) and not all(
                is_number(cell) for row in rows for cell in row if cell
            ):
                return True
    return False


def guess_layout(lines: list[str], *, tabular: bool) -> str | None:
    """Return "sequence" or "lines", or None for what could be a table."""
    sample = [lines[number] for number in content_lines(lines)]
    if has_columns(sample) or all(is_number(line) and "::" in line for line in sample):
        return None
    rows = _rows(sample, _separator(sample))
    if all(len(row) == 1 for row in rows):
        titled = len(rows) > 1 and all(is_number(row[0]) for row in rows[1:])
        return None if (tabular or titled) and rows and not is_number(rows[0][0]) else "sequence"
    titled = len(rows) > 2 and all(len(row) == 1 and is_number(row[0]) for row in rows[1:])
    dated = sum(1 for line in sample if _DATED.search(line)) >= _AS_WIDE * len(sample[1:]) > 0
    return None if tabular or titled or dated or has_columns(sample, " ") else "lines"


def _table(cells: Coded, lines: Ints, source: Source) -> Table:
    return Table({"context": cells}, source.places(lines), source.origins("line"), spelled=True)


def _coded(cells: list[str]) -> Coded:
    codes, texts = pd.factorize(np.array(cells, dtype=object))
    return coded_text(codes, texts, trim=True)


def sequence_tables(
    blocks: Iterable[bytes], source: Source, line: int = 1, *, guessed: bool = False
) -> Iterator[Table]:
    """Read an id per line. A blank line takes a step's number, and so leaves a gap.

    If the layout was `guessed` from the first lines, a later one with several ids is refused.
    """
    step = source.number << FILE_SHIFT
    for block in blocks:
        cells = _coded(split_lines(block))
        empty = np.append(cells.values == '""', True)[cells.codes]
        comment = np.array([*map(is_comment, cells.values), False])[cells.codes]
        several = [guessed and _SEVERAL.search(text) is not None for text in cells.values]
        if (crowded := np.array([*several, False])[cells.codes] & ~comment).any():
            raise ValueError(
                f"{source.path}, line {line + crowded.argmax()} has several ids, unlike the first "
                'lines. Pass layout="lines" if a line is an episode, or "sequence" if it is an id.'
            )
        quoted = [len(text) > 2 and text[0] == text[-1] == '"' for text in cells.values]
        cells.values[quoted] = [text[1:-1].replace('""', '"') for text in cells.values[quoted]]
        steps = step + np.cumsum(~comment)
        rows = np.flatnonzero(~comment & ~empty)
        yield _table(cells[rows], line + rows, source).adding(step=steps[rows])
        line, step = line + len(cells), step + int(np.count_nonzero(~comment))


def line_tables(blocks: Iterable[bytes], source: Source) -> Iterator[Table]:
    """Read an episode per line. Empty cells at the end of a line are padding."""
    line, separator = 1, None
    for block in blocks:
        lines = split_lines(block)
        separator = separator or _separator([lines[n] for n in content_lines(lines[:1000])])
        rows = [[] if is_comment(text) else _ids_of(text, separator) for text in lines]
        lengths = np.array([len(row) for row in rows], dtype=np.int64)
        numbers = np.repeat(np.arange(line, line + len(rows)), lengths)
        table = _table(_coded(list(chain.from_iterable(rows))), numbers, source)
        yield table.adding(episode=table.places, step=np.arange(len(table)))
        line += len(rows)


def _ids_of(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    if not (line := line.rstrip(separator + " ")):
        return []
    return split_cells(line, separator) if '"' in line else line.split(separator)
