"""The steps of a sweep of variational alternating least squares.

Each row and column has a Gaussian posterior over (factors, offset), of some size d. The other side
sees it only through its *moments*: with g = (factors, 1), they are E[g], E[g * offset] and the
lower triangle of E[factors factors'], each padded to whole lanes. A row's normal equations are a
weighted sum of its columns' moments, and the reverse. So a sweep gathers for a block of rows,
solves them and scatters to the columns, and needs no copy of the cells in column order.

At a high rank the triangles outgrow the cache. They are then kept in float32 and cut into *tiles*,
indexed [tile, column, entry], and the cells are passed over once for each tile.
"""

import numpy as np

from bmdp_fast._kernels.jit import fast_kernel, lean_kernel
from bmdp_fast._kernels.lanes import LANES, add_scaled, add_two, aligned_zeros, dot
from bmdp_fast._kernels.types import Floats, Ints, unsigned
from bmdp_fast._kernels.vectors import WIDTH, load, splat, store

TILE = 4 * WIDTH  # The sums stay in registers, and a tile of some thousand columns in the cache.


def moment_width(size: int, step: int = LANES) -> int:
    """Return the length of the moments of `size` parameters, with the triangle padded to `step`."""
    return 2 * LANES * -(-size // LANES) + step * -(-size * (size - 1) // 2 // step)


def scratch(size: int) -> Floats:
    """Return work space: the rows of a covariance, then the mean and three spare rows."""
    return aligned_zeros(size + 4, LANES * -(-size // LANES))


@lean_kernel
def pack_moments(means: Floats, covariances: Floats, out: Floats) -> None:
    """Write the moments of every row of `means` to `out`, whose padding holds zeros."""
    rank = means.shape[1] - 1
    padded = LANES * (rank // LANES + 1)
    for at in range(len(means)):
        slot, offset = 2 * padded, means[at, rank]
        for i in range(rank):
            value = out[at, i] = means[at, i]
            out[at, padded + i] = value * offset + covariances[at, rank, i]
            for j in range(i + 1):
                out[at, unsigned(slot + j)] = value * means[at, j] + covariances[at, i, j]
            slot += i + 1
        out[at, rank], out[at, padded + rank] = 1.0, offset


@lean_kernel
def gather_rows(
    starts: Ints,
    columns: Ints,
    targets: Floats,
    weights: Floats,
    inverse_spreads: Floats,
    huber_bound: float,
    gross: float,
    moments: Floats,
    means: Floats,
    residuals: Floats,
    pulls: Floats,
    sums: Floats,
    work: Floats,
) -> tuple[float, float, float]:
    """Add to each row's `sums` the `moments` of its columns, under Huber weights.

    A cell is downweighted where its standardised residual passes `huber_bound`, and its pull fades
    from `gross` times that. `pulls` get the weights, from the first row's first cell on. Returns
    the weighted sum of the squared residuals, each capped at that bound and fading past it; the
    number of cells, less that fading; and the weighted sum of squares of the change in `residuals`.
    """
    size, padded, width = means.shape[1], work.shape[1], moments.shape[1]
    squares, change, kept, first = 0.0, 0.0, 0.0, starts[0]
    inverse_bound = 1 / huber_bound
    for row in range(len(means)):
        for j in range(size):
            work[0, j] = means[row, j]
        for at in range(starts[row], starts[row + 1]):
            cell = unsigned(at)
            column = columns[cell] * width
            residual = targets[cell] - moments[unsigned(columns[cell]), unsigned(padded + size - 1)]
            for lane in range(0, padded, LANES):
                residual -= dot(work, lane, moments, column + lane)
            excess = abs(residual) * inverse_spreads[cell] * inverse_bound
            share = 1 / max(excess, 1.0)
            fade = min(gross * share, 1.0)
            pull, moved = weights[cell] * share * fade, np.float32(residual) - residuals[cell]
            kept += fade
            squares += pull * share * residual * residual
            change += pull * moved * moved
            residuals[cell], pulls[unsigned(at - first)] = residual, pull
        own, stop = row * sums.shape[1], starts[row + 1]
        # Two cells at a time, since each addition must wait for the last one's store.
        for at in range(starts[row], stop, 2):
            other = at + (at + 1 < stop)
            i, j = columns[unsigned(at)] * width, columns[unsigned(other)] * width
            a, b = pulls[unsigned(at - first)], pulls[unsigned(other - first)] * (other - at)
            for lane in range(0, width, LANES):
                add_two(sums, own + lane, moments, i + lane, a, moments, j + lane, b)
            a, b = -a * targets[unsigned(at)], -b * targets[unsigned(other)]
            for lane in range(0, padded, LANES):
                add_two(sums, own + padded + lane, moments, i + lane, a, moments, j + lane, b)
    return squares, kept, change


@lean_kernel
def scatter_rows(
    starts: Ints,
    columns: Ints,
    targets: Floats,
    pulls: Floats,
    moments: Floats,
    padded: int,
    sums: Floats,
) -> None:
    """Add to each column's `sums` the `moments` of its rows, weighted by `pulls`."""
    width, first = sums.shape[1], starts[0]
    for row in range(len(moments)):
        own = row * moments.shape[1]
        for at in range(starts[row], starts[row + 1]):
            column, pull = columns[unsigned(at)] * width, pulls[unsigned(at - first)]
            for lane in range(0, width, LANES):
                add_scaled(sums, column + lane, moments, own + lane, pull)
            pull *= -targets[unsigned(at)]
            for lane in range(0, padded, LANES):
                add_scaled(sums, column + padded + lane, moments, own + lane, pull)


@lean_kernel
def gather_tiles(starts: Ints, columns: Ints, pulls: Floats, tiles: Floats, out: Floats) -> None:
    """Set each row of `out`, which is float32, to the weighted sum of its columns' tiles."""
    for tile in range(len(tiles)):
        base = tile * tiles.shape[1]
        for row in range(len(out)):
            a = b = c = d = splat(0)
            for at in range(starts[row], starts[row + 1]):
                source = (base + columns[unsigned(at)]) * TILE
                pull = splat(pulls[unsigned(at - starts[0])])
                a = a + pull * load(tiles, source)
                b = b + pull * load(tiles, source + WIDTH)
                c = c + pull * load(tiles, source + 2 * WIDTH)
                d = d + pull * load(tiles, source + 3 * WIDTH)
            target = row * out.shape[1] + tile * TILE
            store(out, target, a)
            store(out, target + WIDTH, b)
            store(out, target + 2 * WIDTH, c)
            store(out, target + 3 * WIDTH, d)


@lean_kernel
def scatter_tiles(
    starts: Ints, columns: Ints, pulls: Floats, moments: Floats, tiles: Floats
) -> None:
    """Add to each column's tiles the weighted triangles that end its rows' `moments`."""
    for tile in range(len(tiles)):
        base = tile * tiles.shape[1]
        for row in range(len(moments)):
            source = (row + 1) * moments.shape[1] - (len(tiles) - tile) * TILE
            a, b = load(moments, source), load(moments, source + WIDTH)
            c, d = load(moments, source + 2 * WIDTH), load(moments, source + 3 * WIDTH)
            for at in range(starts[row], starts[row + 1]):
                target = (base + columns[unsigned(at)]) * TILE
                pull = splat(pulls[unsigned(at - starts[0])])
                store(tiles, target, load(tiles, target) + pull * a)
                store(tiles, target + WIDTH, load(tiles, target + WIDTH) + pull * b)
                store(tiles, target + 2 * WIDTH, load(tiles, target + 2 * WIDTH) + pull * c)
                store(tiles, target + 3 * WIDTH, load(tiles, target + 3 * WIDTH) + pull * d)


@lean_kernel
def solve_side(
    sums: Floats,
    prior: Floats,
    noise: float,
    relax: float,
    reach: float,
    means: Floats,
    covariances: Floats,
    totals: Floats,
    work: Floats,
) -> None:
    """Move `means` towards their posteriors, by `relax` times the way, and set `covariances`.

    `prior` is the precision matrix above a last row that holds precision times mean. A move is
    cut short where it would change the cells by more than `reach`, in weighted root mean square.
    Each row that has cells adds to `totals` its covariance, then the outer product of its mean,
    then its mean, and then one.
    """
    size, padded = means.shape[1], work.shape[1]
    mean, slopes, factors, scaled = size, size + 1, size + 2, size + 3
    rank, precision = size - 1, 1 / noise
    for at in range(len(means)):
        slot = 2 * padded
        for i in range(size):
            work[mean, i] = means[at, i]
            # The offset's row of the matrix is E[g], which comes first among the moments.
            slot = slot if i < rank else 0
            for j in range(i + 1):
                work[i, j] = work[j, i] = sums[at, unsigned(slot + j)] * precision + prior[i, j]
            slot += i + 1
        for i in range(size):
            slope = prior[size, i] - sums[at, padded + i] * precision
            for lane in range(0, padded, LANES):
                slope -= dot(work, i * padded + lane, work, mean * padded + lane)
            work[slopes, i] = slope
        # Gauss-Jordan inversion, which needs no pivoting on a positive definite matrix.
        for pivot in range(size):
            inverse = 1.0 / work[pivot, pivot]
            for i in range(size):
                work[factors, i], work[i, pivot] = -work[i, pivot] * inverse, 0.0
            work[factors, pivot], work[pivot, pivot] = inverse, 1.0
            for j in range(size):
                work[scaled, j], work[pivot, j] = work[pivot, j], 0.0
            for i in range(size):
                factor = work[factors, i]
                for lane in range(0, padded, LANES):
                    add_scaled(work, i * padded + lane, work, scaled * padded + lane, factor)
        for i in range(size):
            move = 0.0
            for lane in range(0, padded, LANES):
                move += dot(work, i * padded + lane, work, slopes * padded + lane)
            work[scaled, i] = move
        weight, squares = sums[at, rank], 0.0
        for i in range(size if reach < np.inf else 0):
            pull = work[slopes, i]
            for j in range(size):
                pull -= prior[i, j] * work[scaled, j]
            squares += pull * work[scaled, i]
        step, allowed = relax if weight > 0 else 1.0, reach * reach * weight * precision
        if squares * step * step > allowed > 0:
            step = (allowed / squares) ** 0.5
        for i in range(size):
            means[at, i] = work[mean, i] = work[mean, i] + step * work[scaled, i]
            for j in range(size):
                covariances[at, i, j] = work[i, j]
        for i in range(size if weight > 0 else 0):
            value = work[mean, i]
            for lane in range(0, padded, LANES):
                add_scaled(totals, i * padded + lane, work, i * padded + lane, 1.0)
                add_scaled(totals, (size + i) * padded + lane, work, mean * padded + lane, value)
            totals[2 * size, i] += value
        totals[2 * size + 1, 0] += weight > 0


@lean_kernel
def learn_prior(
    totals: Floats,
    floor: float,
    prior: Floats,
    mean: Floats,
    covariance: Floats,
    explained: Floats,
) -> float:
    """Set the mean and covariance of a side's posteriors, and the covariance of their means alone.

    `totals` and `prior` are those of `solve_side`, and `floor` is added to the offsets' squares.
    Returns the number of parameters that the data, and not the prior, have determined.
    """
    size = len(mean)
    count = totals[2 * size + 1, 0]
    freedom, share = count * size, 1 / count if count else 0.0
    for i in range(size):
        mean[i] = totals[2 * size, i] * share
        for j in range(i + 1):
            spread = totals[size + i, j] * share - mean[i] * mean[j]
            own = totals[i, j] + (floor if j == size - 1 else 0.0)
            explained[i, j] = explained[j, i] = spread
            covariance[i, j] = covariance[j, i] = spread + own * share
            freedom -= prior[i, j] * own * (1 if i == j else 2)
        covariance[i, i] *= 1 + 1e-9
    return freedom


@fast_kernel
def cell_posteriors(
    starts: Ints,
    columns: Ints,
    moments: Floats,
    offset_squares: Floats,
    means: Floats,
    covariances: Floats,
    work: Floats,
    own: Floats,
    fitted: Floats,
    variances: Floats,
) -> None:
    """Set the mean and the variance of the cells in the rows that have these `means`.

    The mean square of a cell is linear in its column's `moments` and `offset_squares`, and `own`
    is scratch space for the coefficients.
    """
    size, padded, width = means.shape[1], work.shape[1], moments.shape[1]
    rank = size - 1
    for row in range(len(means)):
        slot = 2 * padded
        for i in range(size):
            value = work[size, i] = means[row, i]
            own[i] = 2 * (value * means[row, rank] + covariances[row, rank, i])
            own[padded + i] = 2 * value
            if i < rank:
                for j in range(i + 1):
                    own[slot + j] = 2 * (value * means[row, j] + covariances[row, i, j])
                own[slot + i] /= 2
                slot += i + 1
        own[rank] /= 2
        for cell in range(starts[row], starts[row + 1]):
            column = columns[unsigned(cell)]
            mean, square = moments[column, padded + rank], offset_squares[column]
            for lane in range(0, padded, LANES):
                mean += dot(work, size * padded + lane, moments, column * width + lane)
            for lane in range(0, width, LANES):
                square += dot(own, lane, moments, column * width + lane)
            fitted[unsigned(cell)] = mean
            variances[unsigned(cell)] = max(square - mean * mean, 0.0)


@fast_kernel
def cell_variances(
    own_covariances: Floats,
    other_means: Floats,
    other_covariances: Floats,
    own: Ints,
    other: Ints,
    out: Floats,
) -> None:
    """Set `out` to the share of each cell's variance that is due to one side.

    That is g' C g for the other side's g, plus half of the term trace(C D) that the sides share.
    """
    rank = other_means.shape[1] - 1
    for cell in range(len(out)):
        mine, theirs = own[cell], other[cell]
        total = np.float64(own_covariances[mine, rank, rank])
        for i in range(rank):
            total += 2.0 * own_covariances[mine, rank, i] * other_means[theirs, i]
            for j in range(rank):
                moment = other_means[theirs, i] * other_means[theirs, j]
                total += own_covariances[mine, i, j] * (
                    moment + 0.5 * other_covariances[theirs, i, j]
                )
        out[cell] = max(total, 0.0)


@fast_kernel
def cell_sums(entries: Floats, own: Ints, other: Ints, table: Floats, out: Floats) -> None:
    """Add each cell's entry, times its `other` row of `table`, to its `own` row of `out`."""
    for cell in range(len(entries)):
        mine, theirs, entry = unsigned(own[cell]), unsigned(other[cell]), entries[cell]
        for j in range(table.shape[1]):
            out[mine, j] += entry * table[theirs, j]
