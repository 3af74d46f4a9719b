"""Users' tables and lists, read into plain arrays. Nothing here knows the values in `data`.

A source passes through the modules in this order:

- `sources` turns a frame, a file or a folder into the numbered rows of a log.
- `formats` parses each kind of file and of frame.
- `columns` decides which column plays which role, and checks the options of a reader.
- `shapes` recognises tables that do not have a row per step, such as wide ones.
- `table` holds the chosen columns and the place that each row came from.
- `spelling` reads ids and numbers from text, and `times` reads dates.
- `markers` leaves out or refuses values, such as NA and -999, that stand for a missing one.
- `rows` orders the rows, links them into episodes and returns the flat arrays of a log.
- `vectors` does the same for a log whose observations are vectors.

Four modules serve input that is no table of steps:

- `ids` turns ids into codes and back, for the whole package.
- `sequences` flattens arrays and lists that have a row per episode.
- `schema` turns a table of features, with columns of any kind, into floats and back.
- `labels` aligns matrices by the labels of their rows and columns.
"""

__all__ = [
    "columns",
    "formats",
    "ids",
    "labels",
    "markers",
    "rows",
    "schema",
    "sequences",
    "shapes",
    "sources",
    "spelling",
    "table",
    "vectors",
]
