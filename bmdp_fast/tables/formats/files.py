"""Reading a file of any format as a run of tables."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from bmdp_fast._support.arguments import as_pandas
from bmdp_fast.tables.columns import Schema
from bmdp_fast.tables.formats.blocks import extension, parsing, text_blocks
from bmdp_fast.tables.formats.lines import split_lines
from bmdp_fast.tables.formats.memory import memory_table, typed_table
from bmdp_fast.tables.formats.text import EXCEL, TABULAR, text_tables
from bmdp_fast.tables.shapes import MatrixError, guess_shape
from bmdp_fast.tables.spelling import as_integers
from bmdp_fast.tables.table import Source, Table, join_tables

PARQUET, JSON, NUMPY = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json"), (".npy", ".npz")
ARROW = dict.fromkeys(PARQUET, "parquet") | {".feather": "ipc", ".arrow": "ipc", ".orc": "orc"}
KNOWN = (*ARROW, *JSON, *TABULAR, *EXCEL, *NUMPY, ".txt", ".dat", ".mtx")
# The bytes that a row is taken to fill, to turn rows into the size of a block of text.
ROW_BYTES = 16


def as_path(path: Any) -> Path:
    """Return `path` as a Path, with ~ expanded."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}.")
    return Path(os.path.expanduser(path))


def is_minari(path: Path) -> bool:
    """Tell the folder of a Minari data set, or its folder of data."""
    data = path / "data" if (path / "data").is_dir() else path
    return (data / "metadata.json").is_file() and any(
        chain(data.glob("main_data.*"), data.glob("0/metadata.json"))
    )


def list_files(paths: Any) -> list[Source]:
    """Return the files that a path, a folder or a list of either stands for."""
    many = np.iterable(paths) and not isinstance(paths, str | bytes)
    files, given = [], list(map(as_path, paths if many else [paths]))
    for path in given:
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}.")
        if not path.is_dir():
            files.append(path)
            continue
        if is_minari(path):
            raise ValueError(
                f"{path} is a Minari data set. Use bmdp_fast.integrations.minari.read_minari."
            )
        inside = [
            file
            for file in path.rglob("*")
            if extension(file) in KNOWN
            and file.is_file()
            and not any(part[0] in "._~" for part in file.relative_to(path).parts)
        ]
        if len(kinds := sorted({extension(file) for file in inside})) != 1:
            raise ValueError(
                f"The folder {path} must hold log files of one format, but has "
                f"{' and '.join(kinds) or 'none'}. Pass a list of the files to read."
            )
        files += sorted(
            inside, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file))
        )
    if not files:
        raise ValueError("path is an empty list. Give at least one file.")
    keys = _folder_keys(files, given)
    return [Source(file, number, keys[number]) for number, file in enumerate(files)]


def _folder_keys(files: list[Path], given: list[Path]) -> list[dict[str, Any]]:
    """Return the columns in folder names such as action=3, below what the `given` paths share."""
    shared = zip(*(path.absolute().parts for path in given), strict=False)
    depth = next((at for at, names in enumerate(shared) if len(set(names)) > 1), None)
    depth = min(len(path.absolute().parts) for path in given) if depth is None else depth
    folders = ("/".join(file.absolute().parts[depth:-1]) for file in files)
    keys: list[dict[str, Any]] = [
        {unquote(name): unquote(value) for name, value in re.findall("([^/=]+)=([^/]*)", folder)}
        for folder in folders
    ]
    for name in {name for row in keys for name in row}:
        known = list({row[name] for row in keys if name in row} - {"__HIVE_DEFAULT_PARTITION__"})
        integers = as_integers(known)
        values = dict(zip(known, known if integers is None else integers, strict=True))
        for row in keys:
            row[name] = values.get(row.get(name))
    return keys


def file_tables(source: Source, schema: Schema, chunk_size: int) -> Iterator[Table]:
    """Yield the rows of a file, about `chunk_size` at a time."""
    kind = extension(source.path)
    if kind == ".mtx" or schema.layout == "matrix":
        raise MatrixError(source.path)
    if schema.names is not None and kind in (*ARROW, *JSON, ".npz"):
        raise ValueError(f"{source.path} names its own columns. Pass columns in place of names.")
    if kind in (".xls", ".ods"):
        raise ValueError(f"{source.path} is a kind of workbook that is not read. Save it as .xlsx.")
    if kind in ARROW:
        return _arrow_tables(source, schema, chunk_size)
    if kind in JSON:
        return _json_tables(source, schema, chunk_size)
    if kind in NUMPY:
        return _numpy_tables(source, schema, chunk_size)
    return text_tables(source, schema, chunk_size * ROW_BYTES)


def no_rows(files: list[Source]) -> ValueError:
    """Return the error for files that hold nothing."""
    return ValueError(
        f"{files[0].path} has no rows{', nor has any other file' * (len(files) > 1)}."
    )


def whole_table(files: list[Source], schema: Schema) -> Table:
    """Read files into one table."""
    tables = [table for file in files for table in file_tables(file, schema, 2**22) if len(table)]
    if not tables:
        raise no_rows(files)
    return join_tables(tables)


def _arrow_tables(source: Source, schema: Schema, chunk_size: int) -> Iterator[Table]:
    import pyarrow as pa
    from pyarrow import dataset, parquet

    path, kind = source.path, ARROW[extension(source.path)]
    with path.open("rb") as handle:
        with parsing(path, kind):
            # A data set reads ahead of its batches, which ParquetFile does not.
            file = (
                parquet.ParquetFile(handle)
                if kind == "parquet"
                else dataset.dataset(path, format=kind)
            )
            names = (file.schema_arrow if kind == "parquet" else file.schema).names
            # The ids of a table of features may be an index, which only pandas restores.
            whole = (
                None if schema.usual else dataset.dataset(path, format=kind).to_table().to_pandas()
            )
        if whole is not None:
            unnamed = whole.index.names == [None] and whole.index.dtype.kind == "i"
            yield memory_table(whole.reset_index(drop=unnamed), schema, source)
            return
        if "episode" in schema.usual and schema.layout == "auto":
            schema = replace(schema, layout=guess_shape(schema, names, []) or "auto")
        roles = schema.select(names, str(path), source.keys).roles
        wanted = sorted({names[at] for at in roles.values() if at < len(names)})
        read = file.iter_batches if kind == "parquet" else file.to_batches
        batches, row = read(batch_size=chunk_size, columns=wanted, use_threads=False), 0
        while True:
            with parsing(path, kind):
                if (batch := next(batches, None)) is None:
                    return
                batch.validate(full=True)
                frame = as_pandas(pa.table(batch))
            cells = {at: frame[name] for at, name in enumerate(names) if name in wanted}
            yield typed_table(names, cells.__getitem__, schema, source, row)
            row += len(batch)


def _json_tables(source: Source, schema: Schema, chunk_size: int) -> Iterator[Table]:
    path, line = source.path, 1
    blocks = text_blocks(path, chunk_size * ROW_BYTES, schema.encoding)
    header: list[str] = []
    for block in [b"".join(blocks)] if extension(path) == ".json" else blocks:
        lines = split_lines(block)
        records, numbers, unit = _parse_json(path, lines, line)
        line += len(lines)
        if not records:
            continue
        records = [item if isinstance(item, dict) else {"context": item} for item in records]
        header = list(dict.fromkeys(chain(header, chain.from_iterable(records))))

        def fetch(at: int, header: list[str] = header, records: Any = records) -> list[Any]:
            return [record.get(header[at]) for record in records]

        yield typed_table(header, fetch, schema, source, np.array(numbers), unit)


def _parse_json(path: Path, lines: list[str], line: int) -> tuple[list[Any], list[int], str]:
    """Return the records, and their numbers as lines or as items of one list."""
    filled = {number: text for number, text in enumerate(lines, line) if text.strip()}
    if extension(path) == ".json":
        try:
            whole = json.loads("\n".join(lines))
        except (ValueError, RecursionError):
            whole = None
        if isinstance(whole, list):
            return whole, list(range(len(whole))), "item"
        if isinstance(whole, dict):
            return [whole], [0], "item"
    try:
        records = json.loads(f"[{','.join(filled.values())}]")
        if len(records) == len(filled):
            return records, list(filled), "line"
    except (ValueError, RecursionError):
        pass
    for number, text in filled.items():
        try:
            json.loads(text)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", error)
            raise ValueError(f"{path}, line {number}: not valid JSON ({problem}).") from None
    raise ValueError(f"{path} is not valid JSON Lines.")


def _numpy_tables(source: Source, schema: Schema, chunk_size: int) -> Iterator[Table]:
    path, kind = source.path, "a NumPy file without pickled objects"
    if extension(path) == ".npz":
        with path.open("rb") as handle:
            with parsing(path, kind):
                archive = np.lib.npyio.NpzFile(handle)
            keys = list(archive)
            if "indptr" in keys or {"format", "shape"} <= set(keys):
                raise MatrixError(path)

            def fetch(at: int) -> Any:
                with parsing(path, kind):
                    return archive[keys[at]]

            unnamed = keys == ["arr_0"]
            yield typed_table(["context"] if unnamed else keys, fetch, schema, source)
        return
    with parsing(path, kind):
        array = np.atleast_1d(np.lib.format.open_memmap(path, mode="r"))
    if not array.nbytes:
        return
    if schema.names is not None:
        if array.shape[1:] != (len(schema.names),):
            raise ValueError(
                f"names has {len(schema.names)} names, but {path} has shape {array.shape}."
            )
        array = np.ascontiguousarray(array).view([(name, array.dtype) for name in schema.names])[
            :, 0
        ]
    square = array.ndim == 2 and array.shape[0] == array.shape[1] > 1
    if square and schema.layout not in ("lines", "vectors"):
        raise ValueError(
            f'{path} holds a square array. If its rows are episodes, pass layout="lines" (--layout '
            "lines); if it holds counts, "
            'pass layout="matrix" to read_counts.'
        )
    names = array.dtype.names
    step = max(chunk_size * len(array) // max(array.size, 1), 1)
    for row in range(0, len(array), step):
        part = np.array(array[row : row + step])
        cells = [part[name] for name in names] if names else [part]
        yield typed_table(names or ["context"], cells.__getitem__, schema, source, row)
