"""Spelling a frame as CSV or TSV.

Arrow spells the numbers, several times as fast as pandas does. Its own writer would quote all text
or none, so each distinct text is spelled here, once.
"""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bmdp_fast.tables.spelling import escape

ROWS_PER_BLOCK = 50_000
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
