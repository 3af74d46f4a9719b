"""From a frame, a file or a folder to the numbered rows of a log, whole or in chunks."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import scipy.sparse as sp

from bmdp_fast._support.arguments import is_arrow_table
from bmdp_fast.tables.columns import ReadOptions
from bmdp_fast.tables.formats.files import WHOLE_CHUNK_SIZE, file_tables, list_files, no_rows
from bmdp_fast.tables.formats.memory import memory_table
from bmdp_fast.tables.rows import number_rows
from bmdp_fast.tables.shapes import MatrixError
from bmdp_fast.tables.table import Source, Table, join_tables

CHUNK_SIZE = 2**20  # Rows: tens of megabytes, and enough that merging counts costs little.


def whole_log(path: Any, options: ReadOptions) -> Table:
    """Return all the rows of a frame or of files, numbered by episode and step."""
    return joined_log(path if is_in_memory(path) else list_files(path, options.sheets), options)


def joined_log(source: Any, options: ReadOptions) -> Table:
    """Return all the rows of a frame, or of files that are listed already."""
    return join_tables(list(log_tables(source, options, WHOLE_CHUNK_SIZE)))


def is_in_memory(source: Any) -> bool:
    """Tell a frame or a dict of columns from the paths of files."""
    return isinstance(source, pd.DataFrame | Mapping) or is_arrow_table(source)


def numbered_tables(source: Source, options: ReadOptions, chunk_size: int) -> Iterator[Table]:
    """Yield the chunks of one file of a log, each with episodes and steps."""
    row = 0
    for table in filter(len, file_tables(source, options.spec, chunk_size)):
        yield number_rows(table, options, row)
        row += len(table)


def log_tables(source: Any, options: ReadOptions, chunk_size: int) -> Iterator[Table]:
    """Yield the chunks of a frame or of listed files, each with episodes and steps."""
    if sp.issparse(source):
        raise MatrixError("The source")
    if is_in_memory(source):
        yield number_rows(memory_table(source, options.spec), options)
        return
    tables = (table for file in source for table in numbered_tables(file, options, chunk_size))
    if (first := next(tables, None)) is None:
        raise no_rows(source)
    yield first
    del first
    yield from tables
