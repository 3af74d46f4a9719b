"""Parsing each format into a `Table`.

- `files` lists the files that a path stands for, and picks a parser by extension. It reads JSON
  and NumPy files itself.
- `arrow` reads Parquet and its relatives, and `workbooks` turns a sheet of Excel into text.
- `memory` takes frames and dicts of arrays, and builds the table for every other parser.
- `text` tells the layout of a text file or a worksheet from its first lines.
- `blocks` yields text as blocks of whole lines, whatever its compression and encoding.
- `headers` finds the header and the separator.
- `delimited` parses CSV and its relatives, and `lines` parses files without a header.
"""

__all__ = ["arrow", "blocks", "files", "memory"]
