"""CSV and its relatives, parsed by pyarrow. Ids stay as they are spelled, so NA and 007 are ids."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from bmdp_fast.tables.columns import ID_ROLES, TableSpec, role_of
from bmdp_fast.tables.formats.blocks import parsing
from bmdp_fast.tables.formats.headers import UNIT, Header, is_comment
from bmdp_fast.tables.formats.memory import make_table
from bmdp_fast.tables.shapes import SAMPLE_ROWS
from bmdp_fast.tables.table import Cells, Source, Table, coded_text


def delimited_tables(
    blocks: Iterable[bytes], header: Header, spec: TableSpec, source: Source
) -> Iterator[Table]:
    """Yield a table for each block of the lines below a header."""
    chosen = spec.select(header.names, str(source.path), source.keys)
    wanted = sorted({at for at in chosen.roles.values() if at < len(header.names)} | {0})
    line, parts = header.line + 2, spec.vector_roles
    for block in blocks:
        cells = _parse_block(block, header, wanted, source, line)

        def fetch(role: str, at: int, cells: Any = cells) -> Cells:
            is_id = role_of(role) in ID_ROLES and not (
                role_of(role) in parts and f"{role_of(role)} 2" in chosen.roles
            )
            return _column(cells[str(at)], is_id, header.separator == ";")

        start = max(len(cells) - SAMPLE_ROWS, 0)
        labels = dict(enumerate(cells["0"][start:].to_pylist(), line + start))
        table = make_table(chosen, fetch, source, line, "line", spelled=True, labels=labels)
        bare = header.quoted and b'"NA"' not in block
        yield replace(table, semicolons=header.separator == ";", bare_na=bare)
        line += len(cells)


def _parse_block(block: bytes, header: Header, wanted: list[int], source: Source, line: int) -> Any:
    """Return an Arrow table of text, with a row per line. Short rows end in empty cells."""
    width, separator = len(header.names), header.separator
    if separator == " ":
        block = re.sub(rb"(?m)^ | (?=\r?$)", b"", re.sub(rb"[ \t]+", b" ", block))
    elif separator == "::":
        block, separator = block.replace(b"::", UNIT.encode()), UNIT
    mark, quoted = separator.encode(), b'"' in block
    if quoted and mark + b" " in block:  # pyarrow sees no quote that follows a space.
        block = re.sub(rb'("[^"]*")|(%b) +(?=")' % re.escape(mark), rb"\1\2", block)
    ragged: dict[int, Any] = {}

    def parse(text: bytes) -> Any:
        with parsing(source.path, "a table"):
            return csv.read_csv(
                pa.BufferReader(text),
                csv.ReadOptions(
                    column_names=list(map(str, range(width))),
                    use_threads=False,
                    block_size=len(text) + 1,
                ),
                csv.ParseOptions(
                    delimiter=separator,
                    ignore_empty_lines=False,
                    invalid_row_handler=lambda row: ragged.update({row.number - 1: row}) or "skip",
                ),
                csv.ConvertOptions(
                    include_columns=list(map(str, wanted)),
                    column_types={str(at): pa.string() for at in wanted},
                    null_values=[""],
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            )

    # An open quote runs to the end of the block, and so swallows a line put there.
    ending = b"" if block.endswith((b"\n", b"\r")) else b"\n"
    cells = parse(block + ending + mark * width + b"\n" if quoted else block + ending)
    last = len(cells) + len(ragged) - 1
    if quoted and getattr(ragged.pop(last, None), "text", None) != separator * width:
        raise ValueError(
            f"{source.path}, line {line + last}: a double quote is never closed. Close it, or "
            'write a lone one as """".'
        )
    if not ragged:
        return cells
    mended = []
    for number, row in ragged.items():
        text, *extra = row.text.rsplit(separator, max(row.actual_columns - width, 0))
        if any(cell.strip() not in ("", '""') for cell in extra) and not is_comment(text):
            raise ValueError(
                f"{source.path}, line {line + number}: there are more cells than the header's "
                f"{width}. Put a value that holds {header.separator!r} in double quotes."
            )
        short = separator * (width - row.actual_columns)
        mended.append("\n" if extra and is_comment(text) else f"{text}{short}\n")
    rows = np.fromiter(ragged, np.int64)
    order = np.insert(
        np.arange(len(cells)), rows - np.arange(len(rows)), len(cells) + np.arange(len(rows))
    )
    return pa.concat_tables([cells, parse("".join(mended).encode())]).take(order)


def _column(cells: Any, is_id: bool, semicolons: bool) -> Cells:
    """Convert a column where its spelling leaves no doubt, which is much quicker than later."""
    kinds = [pa.int64()] if is_id or semicolons else [pa.int64(), pa.float64()]
    if is_id and (cells.null_count or not _start_plainly(cells)):
        kinds = []
    for kind in kinds:
        with suppress(pa.ArrowInvalid):
            cells[:1000].cast(kind)  # Failing on a whole column is slow.
            return cells.cast(kind).to_numpy()
    coded = cells.dictionary_encode().combine_chunks()
    codes = coded.indices.fill_null(-1).to_numpy()
    return coded_text(codes, coded.dictionary.to_numpy(zero_copy_only=False), trim=True)


def _start_plainly(cells: Any) -> bool:
    """Tell whether no cell starts like 007, +7 or 0x7, which parse as integers but are ids."""
    return bool(pc.all(pc.or_(pc.greater_equal(cells, "1"), pc.equal(cells, "0"))).as_py())
