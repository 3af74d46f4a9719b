"""Telling the layout of a text file or a worksheet from its first lines, and reading it so."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from bmdp_fast.tables.columns import TableSpec, VectorError, option, plain
from bmdp_fast.tables.formats import blocks as text_files
from bmdp_fast.tables.formats.blocks import EXCEL, extension, text_blocks
from bmdp_fast.tables.formats.delimited import delimited_tables
from bmdp_fast.tables.formats.headers import (
    Header,
    content_lines,
    could_be_names,
    data_above,
    find_header,
    first_full_line,
    is_comment,
    is_number,
    named_header,
    split_cells,
)
from bmdp_fast.tables.formats.lines import (
    guess_layout,
    has_columns,
    line_tables,
    sequence_tables,
    split_lines,
)
from bmdp_fast.tables.formats.workbooks import sheet_text
from bmdp_fast.tables.shapes import (
    PATH_NAME,
    SAMPLE_ROWS,
    MatrixError,
    are_paths,
    guess_shape,
    reshaped,
    split_path,
    with_shape,
)
from bmdp_fast.tables.table import Source, Table

TABULAR = (".csv", ".tsv")
# The layout is told from at least this many lines, however long, but from no more than these bytes.
# That allows a header of 150,000 columns, as the colour frames of an Atari game need.
_SAMPLE_LINES, MAX_HEADER_BYTES = 8, 2**21
_NAMES_HINT = "If it has no header, name its columns in order with names=[...] (--names a,b,c)."
_LAYOUT_HINT = (
    'Pass layout="lines" (--layout lines) if it has no header and each line is an episode, '
    '"sequence" if each line is one id, "wide" if it has a header and a column per step, or '
    '"matrix" if it is a matrix of counts.'
)


def text_tables(source: Source, spec: TableSpec, size: int) -> Iterator[Table]:
    """Yield the rows of a text file or a workbook, from about `size` bytes at a time."""
    path, layout, is_log = source.path, spec.layout, spec.is_id_log
    if extension(path) in EXCEL:
        blocks = iter([sheet_text(source, spec)])
    else:
        quoted = layout not in ("lines", "sequence")
        blocks = text_blocks(path, size, spec.encoding, quoted=quoted)
    first = next(blocks, b"")
    while len(first) < MAX_HEADER_BYTES and first.count(b"\n") < _SAMPLE_LINES:
        if not (more := next(blocks, b"")):
            break
        first += more
    head = _head(first)
    lines = _sample(head, whole=len(head) == len(first))
    if not content_lines(lines) and len(head) == len(first):
        raise ValueError(f"{path} is empty.")
    if extension(path) == ".xes" or first.startswith((b"<?xml", b"<!DOCTYPE", b"<log ")):
        raise ValueError(
            f"{path} is XES or other XML, which is not read. Export it as CSV, or pass the frame "
            "from pm4py.read_xes to Episodes.from_frame."
        )
    tabular = extension(path) in (*TABULAR, *EXCEL) or spec.names_columns or not is_log
    header = None
    if spec.names is not None:
        header = named_header(lines, list(spec.names), str(path))
    elif spec.usual and layout in ("auto", "paths", "bandit"):
        header = find_header(lines, spec, tabular=tabular)

    def below(line: int) -> Iterator[bytes]:
        start = sum(map(len, head.splitlines(True)[: line + 1]))
        return filter(None, chain([first[start:]], blocks))

    def one_column(line: int, spec: TableSpec, *, guessed: bool = False) -> Iterator[Table]:
        tables = sequence_tables(below(line), source, line + 2, guessed=guessed)
        return (reshaped(table, spec) for table in tables)

    if is_log and header is None and (line := _above_paths(source, lines, spec)) is not None:
        return one_column(line, replace(spec, layout="paths"))
    top = (header or first_full_line(lines)) if is_log else None
    if top is not None and could_be_names(top.names):
        rows = _rows_below(lines, top)
        if layout == "lines" and (shape := guess_shape(spec, top.names, rows, tabular=tabular)):
            warnings.warn(
                f"{path}: line {top.line + 1} looks like a header, but is read as an episode. If "
                f'it is one, pass layout="{shape}" (--layout {shape}).',
                stacklevel=2,
            )
        if (shaped := with_shape(spec, top.names, rows, tabular=tabular)) is not spec:
            header, layout, spec = top, shaped.layout, shaped
    if layout == "matrix":
        raise MatrixError(path)
    if header is None and layout == "auto" and is_log and not spec.names_columns:
        layout = guess_layout(lines, tabular=tabular) or layout
    if layout == "lines":
        return (reshaped(table, spec) for table in line_tables(below(-1), source))
    if layout == "sequence":
        return one_column(-1, spec, guessed=spec.layout == "auto")
    if len(head) == MAX_HEADER_BYTES and len(head.splitlines()) == 1:
        raise ValueError(
            f"{path} has a header of more than {MAX_HEADER_BYTES >> 20} MB, which is the "
            "limit. Save so many columns as one array in a .npz or Parquet file."
        )
    header = header or _unnamed_header(source, lines, spec)
    if (stray := data_above(lines, header)) is not None:
        raise ValueError(
            f"{path}, line {stray + 1} looks like data, but stands above the header in line "
            f"{header.line + 1}. Move the header to the top, or delete the line."
        )
    if len(header.names) == 1 and not source.keys and not spec.vectors:
        spec.match(header.names, str(path))
        return one_column(header.line, spec)
    quoted = header.line >= 0 and lines[header.line].startswith('"')
    if _has_row_names(lines, header, quoted):
        header = header._replace(names=["", *header.names])
    return delimited_tables(below(header.line), header._replace(quoted=quoted), spec, source)


def _has_row_names(lines: list[str], header: Header, quoted: bool) -> bool:
    """Tell the first column that R writes with no name. It counts from 1, or is in quotes."""
    rows = _rows_below(lines, header)
    if not rows or not all(len(row) == len(header.names) + 1 and row[-1] for row in rows):
        return False
    labels = [row[0] for row in rows]
    named = quoted and lines[header.line + 1].startswith('"') and len(set(labels)) == len(rows)
    return named or labels == [str(number + 1) for number in range(len(rows))]


def _head(block: bytes) -> bytes:
    """Return the start of a block, from which the layout is told."""
    head = block[: text_files.SAMPLE_BYTES]
    if head.count(b"\n") + head.count(b"\r") >= 2 * _SAMPLE_LINES:
        return head
    lines = block[:MAX_HEADER_BYTES].splitlines(True)[:_SAMPLE_LINES]
    return max(head, b"".join(lines), key=len)


def _sample(head: bytes, *, whole: bool) -> list[str]:
    """Return the lines of a head, but for a last one that may have been cut."""
    lines = split_lines(head.decode(errors="ignore").encode())
    return lines[:-1] if not whole and len(content_lines(lines)) > 1 else lines


def _above_paths(source: Source, lines: list[str], spec: TableSpec) -> int | None:
    """Return the line above the first path (-1 for none) if each line is a path, or else None."""
    if spec.layout not in ("auto", "lines", "paths") or spec.names_columns:
        return None
    if not (content := content_lines(lines)) or has_columns([lines[n] for n in content]):
        return None
    texts = [line for line in lines if line.strip() and not is_comment(line)]
    if spec.layout != "paths" and not are_paths(texts):
        if spec.layout == "auto" and any(are_paths([text]) and " > " in text for text in texts):
            raise ValueError(
                f"{source.path} has > in a few of its lines. If it parts the ids of a path, pass "
                'layout="paths" (--layout paths). If spaces part the ids, pass layout="lines".'
            )
        return None
    first = texts[0].strip(' "')
    if len(split_path(first)) > 1 or any(first in split_path(text) for text in texts[1:]):
        return -1
    if PATH_NAME.fullmatch(plain(first)):
        return content[0]
    if spec.layout == "auto":
        raise ValueError(
            f"{source.path} holds paths, and its first line may be one or a header. Pass "
            f'layout="paths" (--layout paths) if it is a path, or else {option("context", first)}.'
        )
    return -1


def _rows_below(lines: list[str], header: Header) -> list[list[str]]:
    return [split_cells(line, header.separator) for line in lines[header.line + 1 :][:SAMPLE_ROWS]]


def _unnamed_header(source: Source, lines: list[str], spec: TableSpec) -> Header:
    """Return the header of a wide table or of features; for any other, say what it lacks."""
    content = content_lines(lines) or [0]
    header = first_full_line(lines) or Header([lines[content[0]].strip()], content[0], ",")
    if not spec.usual and all(map(is_number, header.names)):
        raise ValueError(f"{source.path} has no header. Add a line that names its columns.")
    try:
        spec.match([*header.names, *source.keys], str(source.path))
    except ValueError as error:
        known = isinstance(error, VectorError) or spec.candidates(header.names)
        if not spec.usual or spec.names_columns or known:
            raise
        hint = _LAYOUT_HINT if spec.is_id_log else ""
        raise type(error)(f"{error} {_NAMES_HINT} {hint}".strip()) from None
    return header
