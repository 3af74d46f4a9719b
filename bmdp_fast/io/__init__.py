"""From files and frames to the values in `data`, and from frames to files.

- `readers` has the public ``read_*`` functions, and `as_counts` for any kind of log.
- `tallies` counts a log piece by piece, in bounded memory or on several machines.
- `matrices` reads matrices of counts, and other tables with a row per id.
- `writers` writes tables that spreadsheets open safely and the readers read back.
"""

__all__ = ["readers", "tallies", "writers"]
