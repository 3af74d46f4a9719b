"""Writing tables that spreadsheets open safely and the readers read back."""

import bz2
import gzip
import io
import json
import lzma
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bmdp_fast._support.atomic import replacing
from bmdp_fast.tables.formats.arrow import IPC, PARQUET
from bmdp_fast.tables.formats.blocks import EXCEL, extension
from bmdp_fast.tables.formats.files import JSON, NUMPY, as_path
from bmdp_fast.tables.spelling import escape

_COMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ".bz2": lambda file: bz2.BZ2File(file, "wb"),
    ".xz": lambda file: lzma.LZMAFile(file, "wb"),  # noqa: SIM115
}
# Extensions of formats that are not written. Any other unknown one gets CSV.
_UNWRITTEN = (*EXCEL, *NUMPY, *IPC, ".xls", ".ods", ".pkl", ".h5", ".orc", ".zip", ".zst")


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write the columns of a frame, replacing any old file only once the new one is whole.

    The extension chooses the format: ``.parquet``, ``.jsonl``, ``.json``, ``.tsv``, and otherwise
    CSV; text may end in ``.gz``, ``.bz2`` or ``.xz``. In CSV and TSV, text that a
    spreadsheet would run as a formula gets a leading apostrophe, which the readers remove.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "labels.csv")
    ...     write_table(pd.DataFrame({"context": ["=1+1", "NA"], "state": [0, -1]}), file)
    ...     print(file.read_text(), end="")
    context,state
    '=1+1,0
    NA,-1
    """
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"frame must be a DataFrame, got {type(frame).__name__}. Use to_frame().")
    target = as_path(path)
    kind, compressor = extension(target), _COMPRESSORS.get(target.suffix.lower())
    if target.suffix.lower() in _UNWRITTEN or (kind in PARQUET and compressor):
        raise ValueError(f"Cannot write a table as {target.name}. Use .csv, .jsonl or .parquet.")
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    if kind in PARQUET:
        with replacing(target) as file:
            frame.to_parquet(file, index=False)
        return
    with replacing(target) as file, (compressor or nullcontext)(file) as stream:
        if kind not in JSON:
            write_delimited(frame, stream, "\t" if kind == ".tsv" else ",")
            return
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
        try:
            _write_json(frame, text, lines=kind != ".json")
        finally:
            text.detach()


def _write_json(frame: pd.DataFrame, file: TextIO, *, lines: bool) -> None:
    """Write with the standard library, since pandas rounds floats to 15 digits."""
    cells = frame.astype(object).where(frame.notna(), None)
    names = [str(name) for name in frame.columns]
    records = (dict(zip(names, row, strict=True)) for row in cells.itertuples(index=False))
    if lines:
        file.writelines(json.dumps(record, default=str) + "\n" for record in records)
    else:
        json.dump(list(records), file, default=str)


ROWS_PER_BLOCK = 50_000  # A few megabytes of text at a time, so that memory stays flat.
TEXT = pa.large_string()


def write_delimited(frame: pd.DataFrame, file: Any, separator: str) -> None:
    """Write a header and the rows to a binary file, in UTF-8. Floats keep all their digits."""
    columns = [frame.iloc[:, at] for at in range(frame.shape[1])]
    coded = {at: pd.factorize(column) for at, column in enumerate(columns) if not _is_plain(column)}
    names = [escape(str(name)) for name in frame.columns]
    distinct = {at: _cells(values) for at, (_, values) in coded.items()}
    text = "".join([*names, *(str(cell) for cells in distinct.values() for cell in cells)])
    # A spreadsheet may start a cell after one of these, unless all text is quoted.
    risky = any(mark in text for mark in "\r;\t")

    def spell(cell: Any) -> str:
        word = str(cell)
        if (risky and not pd.api.types.is_number(cell)) or any(
            mark in word for mark in ('"', "\n", separator)
        ):
            return '"' + word.replace('"', '""') + '"'
        return word or empty

    empty = '""' if len(columns) == 1 else ""  # A blank line would be skipped.
    mark = "" if text.isascii() else "\ufeff"  # Excel reads UTF-8 only after a byte-order mark.
    file.write(f"{mark}{separator.join(map(spell, names))}\n".encode())
    words = {at: pa.array([*map(spell, cells), empty], TEXT) for at, cells in distinct.items()}
    for start in range(0, len(frame) if columns else 0, ROWS_PER_BLOCK):
        rows = slice(start, start + ROWS_PER_BLOCK)
        parts = [
            words[at].take(coded[at][0][rows] % len(words[at]))
            if at in coded
            else pa.array(column.to_numpy()[rows], from_pandas=True).cast(TEXT)
            for at, column in enumerate(columns)
        ]
        lines = pc.binary_join_element_wise(
            *parts, pa.scalar(separator, TEXT), null_handling="replace", null_replacement=empty
        )
        block = pa.LargeListArray.from_arrays([0, len(lines)], lines)
        file.write(pc.binary_join(block, pa.scalar("\n", TEXT))[0].as_buffer())
        file.write(b"\n")


def _is_plain(column: pd.Series) -> bool:
    """Tell numbers that Arrow can spell. It drops ".0", so whole floats would read as integers."""
    if column.dtype not in (np.float32, np.float64):
        return isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu"
    values = column.to_numpy()
    return bool((np.floor(values) < values).any())


def _cells(values: pd.Index) -> list[Any]:
    if values.dtype.kind in "Mm":
        values = values.astype(str)
    return [escape(value) if isinstance(value, str) else value for value in values.tolist()]
