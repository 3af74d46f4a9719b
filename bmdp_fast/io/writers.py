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

import pandas as pd

from bmdp_fast._support.atomic import replacing
from bmdp_fast.io.delimited import write_delimited
from bmdp_fast.tables.formats.blocks import extension
from bmdp_fast.tables.formats.files import JSON, PARQUET, as_path

_COMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ".bz2": lambda file: bz2.BZ2File(file, "wb"),
    ".xz": lambda file: lzma.LZMAFile(file, "wb"),  # noqa: SIM115
}
_UNWRITTEN = (
    ".xlsx",
    ".xls",
    ".ods",
    ".npy",
    ".npz",
    ".pkl",
    ".h5",
    ".feather",
    ".zip",
    ".zst",
    ".xlsm",
    ".arrow",
    ".orc",
)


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
