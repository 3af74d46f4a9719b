"""Observed rewards, reduced to one record a (context, action) cell."""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.ranking import sort_groups
from bmdp_fast._kernels.types import Array, Bools, Floats, Ints

WILD_REPEAT = 6.0  # Noise deviations from the median of the cell.


class Cells(NamedTuple):
    """Distinct cells in row order: their mean reward, count, and squares about that mean."""

    rows: Ints
    columns: Ints
    means: Floats
    counts: Ints
    squares: Floats

    def take(self, chosen: Array | slice) -> "Cells":
        """Return some of the cells."""
        fields: list[Array] = [np.ascontiguousarray(field[chosen]) for field in self]
        return Cells(*fields)

    def repeat_squares(self, *, robust: bool) -> tuple[float, int]:
        """Return the squares within cells and their degrees of freedom, less any wild cells."""
        repeated = self.counts > 1
        squares, freedom = self.squares[repeated], self.counts[repeated] - 1
        usual = np.quantile(squares / freedom, 0.8, method="lower") if len(squares) > 1 else 0
        if robust and len(squares) >= 5 and usual > 0:
            tame = squares <= 25 * usual * freedom
            squares, freedom = squares[tame], freedom[tame]
        return float(squares.sum()), int(freedom.sum())

    def find(self, rows: Ints, columns: Ints) -> tuple[Ints, Bools]:
        """Return a position for each cell asked for, and whether the cell is the one there."""
        keys, wanted = cell_keys(self.rows, self.columns), cell_keys(rows, columns)
        positions = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        return positions, keys[positions] == wanted


class Grouping(NamedTuple):
    """Cells, with the input row of one reward drawn from each, and the rows set aside as wild."""

    cells: Cells
    drawn: Ints
    wild: Ints


def cell_keys(rows: Ints, columns: Ints) -> Ints:
    """Return integers that sort cells by row and then column."""
    keys = rows.astype(np.int64)
    keys <<= 32
    keys |= columns
    return keys


def _sorted_keys(rows: Ints, columns: Ints) -> tuple[Ints, Ints]:
    """Return the sorted keys of the cells, and the order that sorts them."""
    keys = rows.astype(np.int64)
    keys *= int(columns.max()) + 1
    keys += columns
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        order = np.argsort(keys)
        return keys[order], order
    # Sorting keys that carry their position is several times faster than argsort.
    keys <<= bits
    keys |= np.arange(len(keys))
    keys.sort()
    order = keys & (2**bits - 1)
    keys >>= bits
    return keys, order


def group_rewards(
    rows: Ints, columns: Ints, rewards: Floats, *, robust: bool, rng: np.random.Generator
) -> Grouping:
    """Group rewards by cell. The result does not depend on the order they come in."""
    keys, order = _sorted_keys(rows, columns)
    is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
    if is_first.all():
        ones, zeros = np.ones(len(keys), dtype=np.int32), np.zeros(len(keys))
        cells = Cells(rows[order], columns[order], rewards[order], ones, zeros)
        return Grouping(cells, order, np.empty(0, dtype=np.int64))

    values, starts = rewards[order], np.flatnonzero(is_first)
    counts = np.diff(starts, append=len(keys))
    sort_groups(starts, counts, values, order)
    kept = ~_wild_repeats(values, starts, counts) if robust else np.ones(len(keys), dtype=bool)
    drawn = order[starts + rng.integers(counts)]
    n_kept = np.add.reduceat(kept, starts, dtype=np.int32)
    means = np.add.reduceat(values * kept, starts) / n_kept
    squares = np.add.reduceat((kept * (values - means.repeat(counts))) ** 2, starts)
    return Grouping(Cells(rows[drawn], columns[drawn], means, n_kept, squares), drawn, order[~kept])


def single_cells(rows: Ints, columns: Ints, rewards: Floats) -> Cells:
    """View each reward as a cell of its own. Unlike other cells, these repeat and have no order."""
    ones, zeros = (np.broadcast_to(value, len(rows)) for value in (np.int32(1), 0.0))
    return Cells(rows, columns, rewards, ones, zeros)


def group_without(singles: Cells, wild: Bools, rng: np.random.Generator) -> Grouping:
    """Group `single_cells`, with those that are known to be `wild` set aside, and no others."""
    kept = np.flatnonzero(~wild)
    rows, columns, rewards, _, _ = singles.take(kept)
    cells, drawn, _ = group_rewards(rows, columns, rewards, robust=False, rng=rng)
    return Grouping(cells, kept[drawn], np.flatnonzero(wild))


def _wild_repeats(values: Floats, starts: Ints, counts: Ints) -> Bools:
    """Flag rewards far from the others of their cell. It takes three to outvote one."""
    distances = np.abs(values - values[starts + counts // 2].repeat(counts))
    judged = (counts >= 3).repeat(counts)
    judged[starts + counts // 2] = False
    # Where most repeats agree exactly, the others are rare payouts as likely as errors.
    spread = np.quantile(distances[judged], 0.8) / 1.28 if judged.sum() >= 20 else 0.0
    return judged & (distances > WILD_REPEAT * spread) & (spread > 0)
