"""CSV and its relatives, parsed by pyarrow where it is installed and by pandas otherwise.

Both give ids as they are spelled, so that NA and 007 stay ids. pyarrow takes only regular blocks;
pandas takes the rest, and says what is wrong with them.
"""

import io
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array
from bmdp_fast.data.columns import ID_ROLES, Schema
from bmdp_fast.data.formats.headers import Header
from bmdp_fast.data.formats.memory import without_blank_rows
from bmdp_fast.data.table import FILE_SHIFT, Coded, Column, Table, coded_text


def delimited_tables(
    blocks: Iterable[bytes], header: Header, schema: Schema, name: str, file: int
) -> Iterator[Table]:
    """Yield a table for each block of the lines below a header."""
    roles, spare = schema.select(header.names, name)
    line = header.line + 2
    for block in blocks:
        if header.separator == " ":
            block = re.sub(rb"(?m)^ | (?=\r?$)", b"", re.sub(rb"[ \t]+", b" ", block))
        columns = _parse_with_arrow(block, header, roles) or _parse_with_pandas(
            block, header, roles, f"{name}, line", line
        )
        size = len(next(iter(columns.values())))
        table = Table(
            columns,
            (file << FILE_SHIFT) + np.arange(line, line + size),
            {file: f"{name}, line"},
            spelled=True,
            semicolons=header.separator == ";",
            spare=spare,
        )
        yield _without_remarks(without_blank_rows(table), header, roles)
        line += size


def _without_remarks(table: Table, header: Header, roles: Mapping[str, int]) -> Table:
    """Drop comment lines, and the headers that joining files leaves in the middle."""
    if len(roles) < 2:
        return table

    def flagged(role: str, test: Any) -> Array:
        column = table.columns[role]
        if not isinstance(column, Coded) or column.values.dtype != object:
            return np.zeros(len(table), dtype=bool)
        return np.array([*map(test, column.values), False])[column.codes]

    first, *others = sorted(roles, key=roles.__getitem__)
    repeated = flagged(first, header.names[roles[first]].__eq__)
    comment = flagged(first, lambda text: text.startswith("#"))
    if not repeated.any() and not comment.any():
        return table
    for role in others:
        repeated &= flagged(role, header.names[roles[role]].__eq__)
        comment &= table.missing(role)
    return table.take(~(repeated | comment))


def _parse_with_arrow(
    block: bytes, header: Header, roles: Mapping[str, int]
) -> dict[str, Column] | None:
    quoted = b'"' in block
    # pyarrow lets an open quote run to the end, and sees none that follows a space.
    if find_spec("pyarrow") is None or (quoted and (block.count(b'"') % 2 or b' "' in block)):
        return None
    import pyarrow as pa
    from pyarrow import csv

    names = [str(at) for at in range(len(header.names))]
    wanted = sorted({names[at] for at in roles.values()})
    try:
        parsed = csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(column_names=names, use_threads=False),
            csv.ParseOptions(
                delimiter=header.separator,
                ignore_empty_lines=False,
                newlines_in_values=quoted,
            ),
            csv.ConvertOptions(
                include_columns=wanted,
                column_types=dict.fromkeys(wanted, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    return {
        role: _arrow_column(parsed[names[at]], role not in ID_ROLES and header.separator != ";")
        for role, at in roles.items()
    }


def _arrow_column(cells: Any, numeric: bool) -> Column:
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        if not cells.null_count and pc.all(pc.ascii_is_decimal(cells[:1000])).as_py():
            integers = cells.cast(pa.int64()).to_numpy()
            # Leading zeros, signs and hexadecimal all start with a character below "1".
            odd = pc.and_(pc.less(cells, "1"), pc.greater(pc.binary_length(cells), 1))
            if not pc.any(odd).as_py():
                return integers
    except pa.ArrowInvalid:
        pass
    try:
        if numeric:
            return cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        pass
    coded = cells.combine_chunks().dictionary_encode()
    return coded_text(
        coded.indices.fill_null(-1).to_numpy(), coded.dictionary.to_pylist(), trim=True
    )


def _parse_with_pandas(
    block: bytes, header: Header, roles: Mapping[str, int], origin: str, line: int
) -> dict[str, Column]:
    width, separator = len(header.names), header.separator
    # pandas refuses a row longer than its first. Spare columns allow for trailing separators.
    spare = range(width, width + 3)
    first = (separator * (spare.stop - 1) + "\n").encode()
    numeric = {at for role, at in roles.items() if role not in ID_ROLES and separator != ";"}
    options: dict[str, Any] = {
        "sep": separator,
        "header": None,
        "keep_default_na": False,
        "na_values": [""],
        "skip_blank_lines": False,
        "skipinitialspace": True,
        "float_precision": "round_trip",
        "low_memory": False,
    }
    too_long = (
        f"there are more cells than the header's {width}. Put a value that holds {separator!r} "
        "in double quotes."
    )
    try:
        types = {at: "category" for at in roles.values() if at not in numeric}
        frame = pd.read_csv(io.BytesIO(first + block), dtype=types, **options).iloc[1:]
    except pd.errors.ParserError as error:
        if found := re.search(r"in line (\d+)", str(error)):
            raise ValueError(f"{origin} {line + int(found[1]) - 2}: {too_long}") from None
        found = re.search(r"at row (\d+)", str(error))
        raise ValueError(
            f"{origin} {line + (int(found[1]) - 1 if found else 0)}: a double quote is never "
            'closed. Close it, or write a lone one as """".'
        ) from None
    if (long := frame[list(spare)].notna().any(axis=1).to_numpy()).any():
        raise ValueError(f"{origin} {line + long.argmax()}: {too_long}")
    return {role: _pandas_column(frame[at]) for role, at in roles.items()}


def _pandas_column(cells: pd.Series) -> Column:
    if cells.dtype.kind in "if":
        return cells.to_numpy()
    coded = cells.astype("category").cat
    return coded_text(coded.codes.to_numpy(), [str(text) for text in coded.categories], trim=True)
