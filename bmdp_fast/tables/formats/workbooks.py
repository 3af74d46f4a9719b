"""The sheets of an Excel workbook, as CSV text."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

from bmdp_fast._support.extras import require
from bmdp_fast.tables.columns import TableSpec
from bmdp_fast.tables.formats import blocks
from bmdp_fast.tables.formats.headers import (
    SEARCHED_LINES,
    content_lines,
    find_header,
    is_number,
    split_cells,
)
from bmdp_fast.tables.spelling import UNCALCULATED
from bmdp_fast.tables.table import Source


def sheet_text(source: Source, spec: TableSpec) -> bytes:
    """Return the sheet that a source names or, if it names none, the only one with a table."""
    openpyxl, path = require("openpyxl", "excel"), source.path
    with path.open("rb") as file:
        with blocks.parsing(path, "an Excel workbook"):
            book = openpyxl.load_workbook(file, read_only=True)
            heads = {
                sheet.title: _as_text(islice(_rows(sheet), 2 * SEARCHED_LINES)).splitlines()
                for sheet in (book.worksheets if source.sheet is None else ())
            }
        title = _choose(source, spec, heads) if source.sheet is None else source.sheet
        if title not in book.sheetnames:
            raise ValueError(f"{path} has no sheet {title!r}, but {book.sheetnames}.")
        with blocks.parsing(path, "an Excel workbook"):
            text = _as_text(_values(file, book[title]))
    if len(text) > blocks.MAX_WHOLE_BYTES:
        raise ValueError(
            f"{path} holds more than {blocks.MAX_WHOLE_BYTES >> 20} MB of text, and a workbook is "
            "read whole. Save it as CSV."
        )
    return text.encode()


def _choose(source: Source, spec: TableSpec, heads: dict[str, list[str]]) -> str:
    """Return the sheet to read. A second table may go on, or be a copy of the first."""
    rows = {
        title: [split_cells(lines[number].rstrip(","), ",") for number in content_lines(lines)]
        for title, lines in heads.items()
    }
    filled = [title for title in heads if rows[title]]
    tables = [t for t in filled if spec.usual and find_header(heads[t], spec, tabular=True)]
    if tables:  # A sheet without the header may still go on with the same columns.
        known = {tuple(map(is_number, row)) for title in tables for row in rows[title]}
        firsts = {title: tuple(map(is_number, rows[title][0])) for title in filled}
        tables = [t for t in filled if t in tables or (any(firsts[t]) and firsts[t] in known)]
    else:  # A sheet of one column of text is taken for notes.
        tables = [t for t in filled if any(row[1:] or is_number(row[0]) for row in rows[t] if row)]
    if len(tables) > 1:
        flags = " ".join(f'--sheet "{title}"' for title in tables[:2])
        raise ValueError(
            f"{source.path} has tables in the sheets {tables!r:.300}. "
            + (
                f"Name those to read, as in sheets={tables[:2]} ({flags})."
                if spec.usual
                else "Save the one to read as a file of its own."
            )
        )
    return (tables or filled or list(heads))[0]


def _rows(sheet: Any, *, values_only: bool = True) -> Iterator[Any]:
    sheet.reset_dimensions()  # The size that a sheet claims need not be its own.
    return iter(sheet.iter_rows(values_only=values_only))


def _values(file: Any, sheet: Any) -> Iterator[list[Any]]:
    """Yield each row, with the stored result in place of each formula."""
    results: Iterator[Any] | None = None
    for number, row in enumerate(_rows(sheet, values_only=False)):
        if results is None and any(cell.data_type == "f" for cell in row):
            # A program that cannot calculate stores no result, or a zero and this request.
            settings = zipfile.ZipFile(file).read("xl/workbook.xml")
            blanks = (None, 0) if re.search(rb'fullCalcOnLoad="(1|true)"', settings) else (None,)
            book = require("openpyxl", "excel").load_workbook(file, read_only=True, data_only=True)
            results = islice(_rows(book[sheet.title], values_only=False), number, None)
        yield [
            UNCALCULATED
            if cell.data_type == "f" and result.data_type == "n" and result.value in blanks
            else result.value
            for cell, result in zip(row, row if results is None else next(results), strict=True)
        ]


def _as_text(rows: Iterator[Any]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        writer.writerow(row)
        if text.tell() > blocks.MAX_WHOLE_BYTES:
            break
    return text.getvalue()
