"""Finding the header and the separator of a text file, below any title and comments."""

import csv
import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

from bmdp_fast.tables.columns import TableSpec, option, plain

SEPARATORS = (",", "\t", ";", "|", "::", " ")
UNIT = "\x1f"  # It stands in for "::", since parsers take one character.
# A header is looked for among this many lines that are neither blank nor comments, which is more
# than the title of any export takes.
SEARCHED_LINES = 30


class Header(NamedTuple):
    """The names of the columns, the line that holds them (from 0), and what separates them."""

    names: list[str]
    line: int
    separator: str
    quoted: bool = False


def split_cells(line: str, separator: str) -> list[str]:
    """Return the trimmed cells of one line. A space stands for any run of blanks."""
    line, separator = (line.replace("::", UNIT), UNIT) if separator == "::" else (line, separator)
    line = line.replace("\t", " ").strip() if separator == " " else line
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # A cell beyond the module's limit on size.
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def is_comment(line: str) -> bool:
    """Tell a line that starts with a hash sign."""
    return line.lstrip().startswith("#")


def is_number(cell: str) -> bool:
    """Tell a cell that starts like a number."""
    return re.match(r"[-+]?[.,]?[0-9]", cell) is not None


def could_be_names(cells: list[str]) -> bool:
    """Tell cheaply that a long line is no header, since most of its cells repeat others."""
    return len(cells) <= SEARCHED_LINES or 2 * len(set(cells)) > len(cells) - cells.count("")


def content_lines(lines: list[str]) -> list[int]:
    """Return the numbers of the first lines that are neither blank nor comments."""
    numbers = (n for n, line in enumerate(lines) if line.strip(" \t,;") and not is_comment(line))
    return list(islice(numbers, SEARCHED_LINES))


def find_header(lines: list[str], spec: TableSpec, *, tabular: bool) -> Header | None:
    """Return the line that names most roles. Unless the file is `tabular`, ask for more proof."""
    content = content_lines(lines)
    # NumPy writes the header as a comment, right above the data.
    commented = [content[0] - 1] if content and content[0] else []
    best, best_score = None, (0, 0)
    for number in [*commented, *content]:
        if best_score >= (3, True):
            break
        line = lines[number]
        below = next((lines[n] for n in content if n > number), None)
        for separator in SEPARATORS:
            names = split_cells(re.sub(r"^\s*#(?![,;\t|])", "", line), separator)
            found = spec.candidates(names) if could_be_names(names) else {}
            if spec.required[0] not in found or (len(names) == 1 and separator != ","):
                continue
            fits = below is None or len(split_cells(below, separator)) == len(names)
            if len(names) == 1 and below is not None:
                fits = all(len(split_cells(below, other)) == 1 for other in SEPARATORS[:3])
            if not _is_plausible(names, found, below, separator, fits, tabular):
                continue
            if len(names) == 1 and not tabular and number > content[0]:
                continue
            if (number not in content and not fits) or (len(found), fits) <= best_score:
                continue
            if best_score[1] and _is_data(names, [lines[n] for n in content], separator):
                continue
            best, best_score = Header(names, number, separator), (len(found), fits)
    return best


def _is_data(cells: list[str], sample: list[str], separator: str) -> bool:
    """Tell a row that holds a word such as "run" or "A" from a header, by the rows around it."""
    numbers = list(map(is_number, cells))
    for row in (split_cells(line, separator) for line in sample):
        if len(row) == len(cells) and row != cells:
            repeats = any(ours == theirs != "" for ours, theirs in zip(cells, row, strict=True))
            if repeats or (any(numbers) and list(map(is_number, row)) == numbers):
                return True
    return False


def _is_plausible(
    names: list[str],
    found: dict[str, list[int]],
    below: str | None,
    separator: str,
    fits: bool,
    tabular: bool,
) -> bool:
    """Tell a header from a title, and from an episode whose ids happen to be words like "state"."""
    words = sum(len(plain(names[at[0]])) > 1 for at in found.values())
    cells = [] if below is None else split_cells(below, separator)
    numbers_below = bool(cells) and all(map(is_number, filter(None, cells)))
    if separator == " ":
        return fits and (numbers_below or (words > 1 and len(found) == len(names)))
    if len(names) == 1:
        return fits and (tabular or numbers_below or plain(names[0]) == "context")
    return tabular or (fits and (words > 1 or numbers_below))


def data_above(lines: list[str], header: Header) -> int | None:
    """Return a line above the header that has numbers in the same places as one below it."""

    def shape(number: int) -> list[bool]:
        return [is_number(cell) for cell in split_cells(lines[number], header.separator)]

    content = content_lines(lines)
    below = [shape(number) for number in content if number > header.line]
    above = (number for number in content if number < header.line and any(shape(number)))
    return next((number for number in above if shape(number) in below), None)


def first_full_line(lines: list[str]) -> Header | None:
    """Return the first line as wide as most, for a table whose names are not known."""
    content = content_lines(lines)
    best, best_score = None, (0, False, 0)
    for separator in SEPARATORS:
        rows = [split_cells(lines[number], separator) for number in content]
        for width, votes in Counter(map(len, reversed(rows))).most_common(1):
            full = [
                Header(row, number, separator)
                for number, row in zip(content, rows, strict=True)
                if len(row) >= width and 2 * sum(map(bool, row[1:])) >= width - 1
            ]
            score = votes * (separator != " "), separator != ",", width
            if width > 1 and full and score > best_score:
                best, best_score = full[0], score
                # R quotes the names of the columns, and gives those of the rows none.
                if (
                    len(rows[0]) == width - 1
                    and lines[content[0]].count('"') == 2 * len(rows[0]) > 2
                ):
                    best = Header(["", *rows[0]], content[0], separator)
    return best


def named_header(lines: list[str], names: list[str], origin: str) -> Header:
    """Return the caller's names as a header, with the separator that gives as many cells."""
    content = content_lines(lines)

    def rows(separator: str) -> list[list[str]]:
        return [split_cells(lines[number], separator) for number in content]

    def votes(separator: str) -> int:
        return sum(len(row) >= len(names) and not any(row[len(names) :]) for row in rows(separator))

    separator = max(SEPARATORS, key=votes)
    if not votes(separator):
        found = first_full_line(lines)
        raise ValueError(
            f"names has {len(names)} names, but {origin} has {len(found.names) if found else 1} "
            "columns. Give each a name: those that are no role are ignored."
        )
    first, *below = rows(separator)
    if list(map(plain, first)) == list(map(plain, names)):
        return Header(names, content[0], separator)
    columns = zip(first, *(row for row in below if len(row) == len(first)), strict=True)
    if not any(map(is_number, first)) and any(
        c[0] and c[1:] and all(map(is_number, c[1:])) for c in columns
    ):
        raise ValueError(
            f"{origin}, line {content[0] + 1} looks like a header. Leave out names, and choose "
            f"among its columns with {option('context')} and the like."
        )
    return Header(names, content[0] - 1, separator)
