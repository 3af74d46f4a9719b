"""Telling the layout of a text file or a worksheet from its first lines, and reading it so."""

import csv
import io
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from bmdp_fast._support.extras import require
from bmdp_fast.tables.columns import Schema, VectorError
from bmdp_fast.tables.formats import blocks as text_files
from bmdp_fast.tables.formats.blocks import extension, parsing, text_blocks
from bmdp_fast.tables.formats.delimited import delimited_tables
from bmdp_fast.tables.formats.headers import (
    Header,
    content_lines,
    data_above,
    find_header,
    first_full_line,
    is_number,
    named_header,
    split_cells,
)
from bmdp_fast.tables.formats.lines import guess_layout, line_tables, sequence_tables, split_lines
from bmdp_fast.tables.shapes import MatrixError, guess_shape
from bmdp_fast.tables.table import Source, Table

TABULAR, EXCEL = (".csv", ".tsv"), (".xlsx", ".xlsm")
_NAMES_HINT = "If it has no header, name its columns in order with names=[...] (--names a,b,c)."
_LAYOUT_HINT = (
    'Pass layout="lines" (--layout lines) if it has no header and each line is an episode, '
    '"sequence" if each line is one id, "wide" if it has a header and a column per step, or '
    '"matrix" if it is a matrix of counts.'
)


def text_tables(source: Source, schema: Schema, size: int) -> Iterator[Table]:
    """Yield the rows of a text file or a workbook, from about `size` bytes at a time."""
    path, layout, is_log = source.path, schema.layout, "episode" in schema.usual
    if extension(path) in EXCEL:
        blocks = iter([_worksheet(source, schema)])
    else:
        quoted = layout not in ("lines", "sequence")
        blocks = text_blocks(path, size, schema.encoding, quoted=quoted)
    first = next(blocks, b"")
    lines = _sample(first)
    if not content_lines(lines) and len(first) <= text_files.SAMPLE_BYTES:
        raise ValueError(f"{path} is empty.")
    if extension(path) == ".xes" or first.startswith((b"<?xml", b"<!DOCTYPE", b"<log ")):
        raise ValueError(
            f"{path} is XES or other XML, which is not read. Export it as CSV, or pass the frame "
            "from pm4py.read_xes to Episodes.from_frame."
        )
    tabular = extension(path) in (*TABULAR, *EXCEL) or schema.names_columns or not is_log
    tabular |= layout == "vectors"
    header = None
    if schema.names is not None:
        header = named_header(lines, list(schema.names), str(path))
    elif schema.usual and layout in ("auto", "bandit", "vectors"):
        header = find_header(lines, schema, tabular=tabular)
    if is_log and layout in ("auto", "lines") and (top := header or first_full_line(lines)):
        shape = guess_shape(schema, top.names, _rows_below(lines, top), tabular=tabular)
        if layout == "lines" and shape:
            warnings.warn(
                f"{path}: line {top.line + 1} looks like a header, but is read as an episode. If "
                f'it is one, pass layout="{shape}" (--layout {shape}).',
                stacklevel=2,
            )
        elif shape:
            header, layout, schema = top, shape, replace(schema, layout=shape)
    if layout == "matrix":
        raise MatrixError(path)
    if header is None and layout == "auto" and is_log and not schema.names_columns:
        layout = guess_layout(lines, tabular=tabular) or layout
    if layout == "lines":
        return line_tables(chain([first], blocks), source)
    if layout == "sequence":
        return sequence_tables(chain([first], blocks), source, guessed=schema.layout == "auto")
    header = header or _unnamed_header(source, lines, schema)
    if (stray := data_above(lines, header)) is not None:
        raise ValueError(
            f"{path}, line {stray + 1} looks like data, but stands above the header in line "
            f"{header.line + 1}. Move the header to the top, or delete the line."
        )
    start = sum(map(len, first[: text_files.SAMPLE_BYTES].splitlines(True)[: header.line + 1]))
    blocks = filter(None, chain([first[start:]], blocks))
    if len(header.names) == 1 and not source.keys and layout != "vectors":
        schema.match(header.names, str(path))
        return sequence_tables(blocks, source, header.line + 2)
    below = _rows_below(lines, header)
    if below and all(
        len(row) == len(header.names) + 1 and row[0] == str(number) and row[-1]
        for number, row in enumerate(below, 1)
    ):
        header = header._replace(names=["", *header.names])  # R gives its row numbers no name.
    quoted = header.line >= 0 and lines[header.line].startswith('"')
    return delimited_tables(blocks, header._replace(quoted=quoted), schema, source)


def _sample(block: bytes) -> list[str]:
    """Return the whole lines at the start of a block."""
    lines = split_lines(block[: text_files.SAMPLE_BYTES].decode(errors="ignore").encode())
    cut = len(block) > text_files.SAMPLE_BYTES and len(content_lines(lines)) > 1
    return lines[:-1] if cut else lines


def _rows_below(lines: list[str], header: Header) -> list[list[str]]:
    return [split_cells(line, header.separator) for line in lines[header.line + 1 :][:20]]


def _unnamed_header(source: Source, lines: list[str], schema: Schema) -> Header:
    """Return the header of a wide table or of features; for any other, say what it lacks."""
    content = content_lines(lines) or [0]
    header = first_full_line(lines) or Header([lines[content[0]].strip()], content[0], ",")
    if not schema.usual and all(map(is_number, header.names)):
        raise ValueError(f"{source.path} has no header. Add a line that names its columns.")
    try:
        schema.match([*header.names, *source.keys], str(source.path))
    except ValueError as error:
        known = isinstance(error, VectorError) or schema.candidates(header.names)
        if not schema.usual or schema.names_columns or known:
            raise
        hint = _LAYOUT_HINT if "episode" in schema.usual and not schema.vector_roles else ""
        raise ValueError(f"{error} {_NAMES_HINT} {hint}".strip()) from None
    return header


def _worksheet(source: Source, schema: Schema) -> bytes:
    """Return, as CSV, the first sheet that has a header or, if none has, the first with cells."""
    openpyxl, sheets = require("openpyxl", "excel"), {}
    with source.path.open("rb") as file, parsing(source.path, "an Excel workbook"):
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # The size that a sheet claims need not be its own.
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows(sheet.values)
            if text.getvalue().strip(",\n"):
                sheets[sheet.title] = text.getvalue().encode()
    headed = [
        title
        for title, data in sheets.items()
        if schema.usual and find_header(_sample(data), schema, tabular=True)
    ]
    title, *others = headed or list(sheets) or [""]
    if others:
        warnings.warn(
            f"{source.path}: only the sheet {title!r} is read, and not {others[0]!r}. Save each "
            "sheet that you need as a file of its own.",
            stacklevel=2,
        )
    return sheets.get(title, b"")
