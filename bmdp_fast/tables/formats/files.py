"""Reading a file of any format as a run of tables."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, product
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from bmdp_fast._support.stamps import stamp_of
from bmdp_fast.tables.columns import TableSpec, option
from bmdp_fast.tables.formats.arrow import ARROW, arrow_tables, count_rows
from bmdp_fast.tables.formats.blocks import (
    EXCEL,
    count_bytes,
    extension,
    parsing,
    text_blocks,
    whole_text,
)
from bmdp_fast.tables.formats.lines import split_lines
from bmdp_fast.tables.formats.memory import typed_table
from bmdp_fast.tables.formats.text import TABULAR, text_tables
from bmdp_fast.tables.shapes import SAMPLE_ROWS, MatrixError, with_shape
from bmdp_fast.tables.spelling import as_integers
from bmdp_fast.tables.table import Source, Table, join_tables

JSON, NUMPY = (".jsonl", ".ndjson", ".json"), (".npy", ".npz")
KNOWN = (*ARROW, *JSON, *TABULAR, *EXCEL, *NUMPY, ".txt", ".dat", ".mtx")
# To turn rows into the size of a block of text: an episode, a step and a context fill about this.
ROW_BYTES = 16
WHOLE_CHUNK_SIZE = 2**22  # Rows of a file that is kept whole, for which joining chunks is the cost.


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


def list_files(paths: Any, sheets: Sequence[str] | None = None) -> list[Source]:
    """Return the files that a path, a folder or a list of either stands for.

    Each of the named `sheets` of a workbook counts as a file. In a folder, the results that the
    commands wrote there do not.
    """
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
            and stamp_of(file) != "result"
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
    titles: Sequence[str | None] = [sheets] if isinstance(sheets, str) else sheets or [None]
    for file in (file for file in files if sheets and extension(file) not in EXCEL):
        raise ValueError(f"{file} is no Excel workbook, and so has no sheets.")
    parts = product(zip(files, keys, strict=True), titles)
    return [Source(file, number, own, title) for number, ((file, own), title) in enumerate(parts)]


def is_larger(files: list[Source], limit: int) -> bool:
    """Tell whether files hold more than `limit` bytes of text, however they are compressed."""
    for path in (file.path for file in files):
        if extension(path) in ARROW:
            limit -= ROW_BYTES * count_rows(path, limit // ROW_BYTES)
        elif extension(path) in (*NUMPY, *EXCEL) or path.stat().st_size > limit:
            limit -= path.stat().st_size
        elif path.is_file():  # A pipe can be read only once.
            limit -= count_bytes(path, limit)
        if limit < 0:
            return True
    return False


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


def file_tables(source: Source, spec: TableSpec, chunk_size: int) -> Iterator[Table]:
    """Yield the rows of a file, about `chunk_size` at a time."""
    kind = extension(source.path)
    if kind == ".mtx" or spec.layout == "matrix":
        raise MatrixError(source.path)
    if spec.names is not None and kind in (*ARROW, *JSON, ".npz"):
        raise ValueError(f"{source.path} names its own columns. Pass columns in place of names.")
    if kind in (".xls", ".ods"):
        raise ValueError(f"{source.path} is a kind of workbook that is not read. Save it as .xlsx.")
    if kind in ARROW:
        return arrow_tables(source, spec, chunk_size)
    if kind in JSON:
        return _json_tables(source, spec, chunk_size)
    if kind in NUMPY:
        return _numpy_tables(source, spec, chunk_size)
    return text_tables(source, spec, chunk_size * ROW_BYTES)


def no_rows(files: list[Source]) -> ValueError:
    """Return the error for files that hold nothing."""
    return ValueError(
        f"{files[0].path} has no rows{', nor has any other file' * (len(files) > 1)}."
    )


def whole_table(files: list[Source], spec: TableSpec) -> Table:
    """Read files into one table."""
    chunks = (table for file in files for table in file_tables(file, spec, WHOLE_CHUNK_SIZE))
    if not (tables := list(filter(len, chunks))):
        raise no_rows(files)
    return join_tables(tables)


def _json_tables(source: Source, spec: TableSpec, chunk_size: int) -> Iterator[Table]:
    path, line = source.path, 1
    if extension(path) == ".json":
        blocks = iter([whole_text(path, spec.encoding, "Save a record a line, as .jsonl.")])
    else:
        blocks = text_blocks(path, chunk_size * ROW_BYTES, spec.encoding)
    header: list[str] = []
    for block in blocks:
        lines = split_lines(block)
        records, numbers, unit = _parse_json(path, lines, line)
        line += len(lines)
        if not records:
            continue
        records = [item if isinstance(item, dict) else {"context": item} for item in records]
        first, header = not header, list(dict.fromkeys(chain(header, chain.from_iterable(records))))
        if first:
            rows = [[str(item.get(name)) for name in header] for item in records[:SAMPLE_ROWS]]
            shaped = with_shape(spec, header, rows)
            spec = spec if shaped.layout == "matrix" else shaped

        def fetch(at: int, header: list[str] = header, records: Any = records) -> list[Any]:
            return [record.get(header[at]) for record in records]

        yield typed_table(header, fetch, spec, source, np.array(numbers), unit)


def _parse_json(path: Path, lines: list[str], line: int) -> tuple[list[Any], list[int], str]:
    """Return the records, and their numbers as lines or as items of one list."""
    filled = {number: text for number, text in enumerate(lines, line) if text.strip()}
    if extension(path) == ".json":
        try:
            whole = json.loads("\n".join(lines))
        except (ValueError, RecursionError):
            whole = None
        if isinstance(whole, dict) and all(isinstance(cells, dict) for cells in whole.values()):
            rows = dict.fromkeys(chain.from_iterable(whole.values()))  # As pandas writes a frame.
            whole = [{name: cells.get(row) for name, cells in whole.items()} for row in rows]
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


def _has_roles(keys: list[str], spec: TableSpec) -> bool:
    return bool(TableSpec.candidates(spec, keys))


def _array_names(path: Path, keys: list[str], spec: TableSpec) -> list[str]:
    """Return the names of an archive's arrays as columns, unless they could as well be episodes."""
    if not spec.is_log or spec.names_columns or _has_roles(keys, spec):
        return keys
    if len(keys) == 1:
        return ["context"]
    raise ValueError(
        f"{path} has the arrays {', '.join(keys):.200}, whose names do not say what they are. If "
        'each is an episode, pass layout="lines" (--layout lines). If they are columns, name them '
        f"with {option('context')}, once for each."
    )


def _numpy_tables(source: Source, spec: TableSpec, chunk_size: int) -> Iterator[Table]:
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

            if spec.layout == "lines" and len(keys) > 1 and not _has_roles(keys, spec):
                episodes = [fetch(at) for at in range(len(keys))]
                yield typed_table(["context"], lambda _: episodes, spec, source)
            else:
                yield typed_table(_array_names(path, keys, spec), fetch, spec, source)
        return
    with parsing(path, kind):
        array = np.atleast_1d(np.lib.format.open_memmap(path, mode="r"))
    if not array.nbytes:
        return
    if spec.names is not None:
        if array.shape[1:] != (len(spec.names),):
            raise ValueError(
                f"names has {len(spec.names)} names, but {path} has shape {array.shape}."
            )
        array = np.ascontiguousarray(array).view([(name, array.dtype) for name in spec.names])[:, 0]
    square = array.ndim == 2 and array.shape[0] == array.shape[1] > 1
    if square and spec.layout != "lines" and not spec.vectors:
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
        yield typed_table(names or ["context"], cells.__getitem__, spec, source, row)
