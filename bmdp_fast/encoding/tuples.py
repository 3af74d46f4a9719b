"""A code for each distinct row, for tables whose columns are all discrete."""

from typing import Any, NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast.data.trajectories import Trajectories
from bmdp_fast.encoding.features import read_batch
from bmdp_fast.tables.schema import Schema

# The share of rows that occur once estimates how often a new row is unknown (Good and Turing).
MAX_UNKNOWN = 0.05
MAX_COLUMNS = 64  # Wider rows are pictures or spectra, whose nearness matters.


class TupleEncoder(NamedTuple):
    """Codes an observation by its place among the distinct `rows`, and an unknown one as -1."""

    rows: Floats
    schema: Schema | None

    @property
    def n_codes_(self) -> int:
        """The number of distinct rows."""
        return len(self.rows)

    def __call__(self, observations: Any) -> Ints:
        """Return the code of each observation in a batch or in a log."""
        batch = read_batch(observations, self.schema)
        if batch.shape[1:] != self.rows.shape[1:]:
            raise ValueError(f"Each row must have {self.rows.shape[1]} columns, got {batch.shape}.")
        known, asked = _as_keys(self.rows), _as_keys(_plain(batch))
        codes = np.minimum(np.searchsorted(known, asked), len(known) - 1)
        return np.where(known[codes] == asked, codes, -1)


def rows_recur(log: Trajectories) -> bool:
    """Tell whether nearly all of a log's rows occur more than once."""
    rows = log.observations
    if rows.ndim != 2 or rows.shape[1] > MAX_COLUMNS:
        return False
    # An episode that ends may repeat its last row, which is no recurrence.
    acting = np.delete(rows, log.offsets[1:] - 1, axis=0)
    counts = np.unique(_as_keys(_plain(acting)), return_counts=True)[1]
    return bool(np.count_nonzero(counts == 1) <= MAX_UNKNOWN * len(acting))


def distinct_rows(log: Trajectories) -> TupleEncoder:
    """Return the codes of a log's rows."""
    keys = np.unique(_as_keys(_plain(log.observations)))
    return TupleEncoder(keys.view(np.float64).reshape(len(keys), -1), log.schema)


def _plain(rows: Array) -> Floats:
    """Give zero and NaN one pattern of bits each."""
    return np.where(np.isnan(rows), np.nan, rows + 0.0).astype(np.float64, order="C")


def _as_keys(rows: Floats) -> Array:
    return np.ascontiguousarray(rows).view(f"V{8 * rows.shape[1]}").ravel()
