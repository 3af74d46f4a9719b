"""Parquet, Feather, Arrow streams and ORC."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bmdp_fast._support.arguments import as_pandas
from bmdp_fast.tables.columns import TableSpec
from bmdp_fast.tables.formats.blocks import extension, parsing
from bmdp_fast.tables.formats.memory import memory_table, typed_table
from bmdp_fast.tables.labels import is_unlabelled
from bmdp_fast.tables.shapes import SAMPLE_ROWS, may_have_shape, with_shape
from bmdp_fast.tables.table import Source, Table

PARQUET = (".parquet", ".pq")
IPC = (".feather", ".arrow", ".arrows", ".ipc")
ARROW = dict.fromkeys(PARQUET, "parquet") | dict.fromkeys(IPC, "ipc") | {".orc": "orc"}


class _File(NamedTuple):
    """A file's Arrow schema, and what yields batches of some of its columns and of a given size."""

    fields: Any
    batches: Callable[[list[str], int], Iterator[Any]]


def _open(path: Path) -> _File:
    from pyarrow import dataset, feather, parquet

    kind = ARROW[extension(path)]
    if kind == "parquet":  # A data set reads ahead of its batches, which ParquetFile does not.

        def from_parquet(names: list[str], size: int) -> Iterator[Any]:
            with parquet.ParquetFile(path) as file:
                yield from file.iter_batches(size, columns=names, use_threads=False)

        return _File(parquet.read_schema(path), from_parquet)
    with path.open("rb") as handle:
        magic = handle.read(4)
    if kind == "ipc" and magic not in (b"ARRO", b"FEA1"):

        def from_stream(names: list[str], size: int) -> Iterator[Any]:
            with pa.OSFile(str(path)) as file:
                yield from (batch.select(names) for batch in pa.ipc.open_stream(file))

        with pa.OSFile(str(path)) as file:
            return _File(pa.ipc.open_stream(file).schema, from_stream)
    if magic == b"FEA1":
        rows = dataset.dataset(feather.read_table(path))
    else:
        rows = dataset.dataset(path, format=kind)
    return _File(
        rows.schema,
        lambda names, size: rows.to_batches(columns=names, batch_size=size, use_threads=False),
    )


def _is_plain(kind: Any) -> bool:
    """Tell the types of the cells that show a table's shape: text and numbers."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    texts = pa.string(), pa.large_string(), pa.string_view()
    return kind in texts or pa.types.is_integer(kind) or pa.types.is_floating(kind)


def count_rows(path: Path, limit: int) -> int:
    """Return a file's number of rows, counted no further than just past a limit."""
    total = 0
    with parsing(path, ARROW[extension(path)]):
        for batch in _open(path).batches([], limit + 1):
            if (total := total + batch.num_rows) > limit:
                break
    return total


def arrow_tables(source: Source, spec: TableSpec, chunk_size: int) -> Iterator[Table]:
    """Yield the rows of a file, about `chunk_size` at a time."""
    path, kind = source.path, ARROW[extension(source.path)]
    with parsing(path, kind):
        file = _open(path)
        own = file.fields.names
        # pandas keeps an evenly spaced index in the metadata alone.
        indexes = (file.fields.pandas_metadata or {}).get("index_columns", [])
        ranges = {
            index["name"]: range(index["start"], index["stop"], index["step"])
            for index in indexes
            if isinstance(index, dict) and index["name"] not in (None, *own)
        }

    def frames(names: list[str], size: int) -> Iterator[Any]:
        batches = file.batches(names, size)
        while True:
            with parsing(path, kind):
                if (batch := next(batches, None)) is None:
                    return
                batch.validate(full=True)
                frame = as_pandas(pa.table(batch))
            yield frame

    if not spec.usual:  # The ids of a table of features may be an index.
        with parsing(path, kind):
            whole = pa.Table.from_batches(file.batches(own, chunk_size), file.fields).to_pandas()
        # Beside a first column of text, numbers with no name are left over from filtering.
        leftover = whole.index.names == [None] and whole.index.dtype.kind == "i"
        leftover = leftover and (is_unlabelled(whole.index) or whole.dtypes.iloc[0].kind == "O")
        yield memory_table(whole.reset_index(drop=leftover), spec, source)
        return
    names = [*own, *spec.with_index(own, ranges)]
    if may_have_shape(spec, names):
        with parsing(path, kind):
            read = [field.name for field in file.fields if _is_plain(field.type)]
            first = next(file.batches(read, SAMPLE_ROWS), None) if read else None
            head = [] if first is None else first.slice(0, SAMPLE_ROWS).to_pylist()
        spec = with_shape(spec, names, [[str(row.get(n, "")) for n in names] for row in head])
    roles, row = spec.select(names, str(path), source.keys).roles, 0
    wanted = {names[at] for at in roles.values() if at < len(own)} or set(own[:1])
    for frame in frames(sorted(wanted), chunk_size):
        cells = dict(frame.items())
        for name, index in ranges.items():
            part = index[row : row + len(frame)]
            cells[name] = np.arange(part.start, part.stop, part.step)
        by_position = {at: cells.get(name) for at, name in enumerate(names)}
        yield typed_table(names, by_position.__getitem__, spec, source, row)
        row += len(frame)
