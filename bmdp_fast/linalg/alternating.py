"""One sweep of alternating least squares over the observed cells of a table.

The table is ``u_x' v_a + b_x + c_a``, and each row and column has a Gaussian posterior over its
(factors, offset). A sweep solves the rows, a block at a time, and then the columns. What is fitted,
and under which priors, is left to the caller.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels import als
from bmdp_fast._kernels.lanes import LANES, aligned_zeros
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.threads import spans, thread_map

CELLS_PER_CHUNK = 40_000  # With fewer, handing a chunk to a thread costs more than it saves.
MAX_CHUNKS = 16  # Each has its own copy of the columns' sums.
CELLS_PER_SUM = 32  # For each column in a chunk. With fewer, adding up those copies dominates.
BLOCK_ROWS = 512  # Their sums and their cells stay in the cache from one kernel to the next.
TILED_RANK = 15  # From here, float32 tiles are clearly faster than whole rows of doubles.
# The noise over the largest weight, for targets of scale one. Below it, the rounding of a float32
# sum could outweigh a row's prior.
TILED_NOISE = 1e-4


# The means and the float32 covariances of (factors, offset), for each row or each column.
Posteriors = tuple[Floats, Floats]


class Loss(NamedTuple):
    """Huber's loss about `targets`, each of variance ``noise / weights``.

    It turns linear where ``abs(residual) * inverse_spreads`` passes `huber_bound`, and a cell's
    pull fades from `gross` times that. `weights` and `inverse_spreads` are float32.
    """

    targets: Floats
    weights: Floats
    inverse_spreads: Floats
    huber_bound: float
    gross: float
    noise: float


class Swept(NamedTuple):
    """The three sums of `als.gather_rows`, and for each side solved the `als.solve_side` totals."""

    squares: float
    kept: float
    change: float
    totals: list[Floats]


class Alternation:
    """The cells of a table in row order, with their residuals as the last sweep found them."""

    def __init__(self, starts: Ints, columns: Ints, n_columns: int, n_jobs: int | None) -> None:
        self.starts, self.columns, self.n_jobs = starts.astype(np.int64), columns, n_jobs
        self.residuals = np.zeros(size := len(columns), dtype=np.float32)
        # The chunks depend on the data alone, so that the sums do not depend on the threads.
        worthwhile = min(size // CELLS_PER_CHUNK, size // n_columns // CELLS_PER_SUM, MAX_CHUNKS)
        n_chunks = 2 ** max(worthwhile.bit_length() - 1, 0)
        cuts = np.searchsorted(self.starts, np.arange(n_chunks) * size / n_chunks).tolist()
        self.chunks = list(zip(cuts, [*cuts[1:], len(starts) - 1], strict=True))

    def sweep(
        self,
        loss: Loss,
        sides: tuple[Posteriors, Posteriors],
        priors: list[Floats],
        relax: float,
        reach: float = np.inf,
        *,
        variational: bool = True,
    ) -> Swept:
        """Update the rows in place, and then the columns if they have a prior too.

        `priors`, `relax` and `reach` are those of `als.solve_side`. Unless the sweep is
        `variational`, each side takes the other's means for exact, as in plain least squares.
        """
        (row_means, row_covariances), (column_means, column_covariances) = sides
        size, starts, codes = row_means.shape[1], self.starts, self.columns
        padded = LANES * -(-size // LANES)
        tiled = (
            size > TILED_RANK
            and len(codes) >= CELLS_PER_CHUNK
            and loss.noise >= TILED_NOISE * loss.weights.max()
        )
        width = als.moment_width(size, als.TILE if tiled else LANES)

        def pack(means: Floats, covariances: Floats, out: Floats) -> Floats:
            als.pack_moments(means, covariances if variational else 0 * covariances, out)
            return out

        def solve(sums: Floats, side: int, part: slice, totals: Floats, work: Floats) -> None:
            means, covariances = sides[side]
            als.solve_side(
                sums,
                priors[side],
                loss.noise,
                relax,
                reach,
                means[part],
                covariances[part],
                totals,
                work,
            )

        moments = pack(column_means, column_covariances, aligned_zeros(len(column_means), width))
        moments, tiles = _cut(moments, 2 * padded) if tiled else (moments, np.empty(0))

        def sweep_chunk(chunk: tuple[int, int]) -> list[Floats]:
            found, totals, work = np.zeros(3), np.zeros((2 * size + 2, padded)), als.scratch(size)
            column_sums = aligned_zeros(*moments.shape)
            tile_sums = _zero_tiles(tiles.shape) if tiled else tiles
            for first, stop in spans(chunk[1] - chunk[0], BLOCK_ROWS):
                block = slice(chunk[0] + first, chunk[0] + stop)
                own, means = starts[block.start : block.stop + 1], row_means[block]
                sums, pulls = aligned_zeros(len(means), width), np.empty(own[-1] - own[0])
                found += als.gather_rows(
                    own, codes, *loss[:5], moments, means, self.residuals, pulls, sums, work
                )
                if tiled:
                    triangles = np.empty((len(means), width - 2 * padded), dtype=np.float32)
                    als.gather_tiles(own, codes, pulls, tiles, triangles)
                    sums[:, 2 * padded :] = triangles
                solve(sums, 0, block, totals, work)
                pack(means, row_covariances[block], sums)
                als.scatter_rows(own, codes, loss.targets, pulls, sums, padded, column_sums)
                if tiled:
                    als.scatter_tiles(own, codes, pulls, sums, tile_sums)
            return [found, totals, column_sums, tile_sums]

        parts = zip(*thread_map(sweep_chunk, self.chunks, self.n_jobs), strict=True)
        found, row_totals, sums, tile_sums = (reduce(np.ndarray.__iadd__, each) for each in parts)
        totals = [row_totals]
        if len(priors) > 1:
            totals.append(np.zeros(row_totals.shape))
            sums = np.hstack([sums, *tile_sums]) if tiled else sums
            solve(sums, 1, slice(None), totals[1], als.scratch(size))
        squares, kept, change = found.tolist()
        return Swept(squares, kept, change, totals)

    def posterior(self, rows: Posteriors, columns: Posteriors) -> tuple[Floats, Floats]:
        """Return the mean and the variance of the table at each cell."""
        (row_means, row_covariances), (column_means, column_covariances) = rows, columns
        size = row_means.shape[1]
        moments = aligned_zeros(len(column_means), als.moment_width(size))
        als.pack_moments(column_means, column_covariances, moments)
        squares = column_means[:, -1] ** 2 + column_covariances[:, -1, -1]
        fitted, variances = np.empty((2, len(self.columns)))

        def fill(chunk: tuple[int, int]) -> None:
            first, stop = chunk
            als.cell_posteriors(
                self.starts[first : stop + 1],
                self.columns,
                moments,
                squares,
                row_means[first:stop],
                row_covariances[first:stop],
                als.scratch(size),
                np.zeros(moments.shape[1]),
                fitted,
                variances,
            )

        thread_map(fill, self.chunks, self.n_jobs)
        return fitted, variances


def _zero_tiles(shape: tuple[int, ...]) -> Floats:
    return aligned_zeros(shape[0] * shape[1], als.TILE // 2).view(np.float32).reshape(shape)


def _cut(moments: Floats, head: int) -> tuple[Floats, Floats]:
    """Return the first `head` moments, and the triangle after them as tiles."""
    heads = aligned_zeros(len(moments), head)
    heads[:] = moments[:, :head]
    triangles = moments[:, head:].reshape(len(moments), -1, als.TILE).swapaxes(0, 1)
    tiles = _zero_tiles(triangles.shape)
    tiles[:] = triangles
    return heads, tiles
