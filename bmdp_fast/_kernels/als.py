"""Sweeps of variational alternating least squares, in one pass over the cells.

Each row and column has a Gaussian posterior over (factors, offset), of some size d. The other side
sees it only through its *moments*: with g = (factors, 1), the lower triangle of E[g g'], whose
last row is g itself, followed by E[g * offset]. A row's normal equations are a weighted sum of its
columns' moments, and the reverse. So a sweep gathers for a row, solves it and scatters to the
columns, all in contiguous loops, and needs no copy of the cells in column order.
"""

import numpy as np

from bmdp_fast._kernels.jit import fast_kernel, inline
from bmdp_fast._kernels.types import Floats, Ints


@inline
def _pack(means: Floats, at: int, covariance: Floats, out: Floats) -> None:
    rank = means.shape[1] - 1
    slot = 0
    for i in range(rank):
        for j in range(i + 1):
            out[slot] = means[at, i] * means[at, j] + covariance[i, j]
            slot += 1
    for j in range(rank):
        out[slot + j] = means[at, j]
        out[slot + rank + 1 + j] = means[at, j] * means[at, rank] + covariance[rank, j]
    out[slot + rank] = 1.0
    out[slot + 2 * rank + 1] = means[at, rank]


@fast_kernel
def _solve(
    sums: Floats, prior: Floats, noise: float, relax: float, mean: Floats, work: Floats, out: Floats
) -> None:
    """Move `mean` towards its posterior, and write the posterior covariance to `out`.

    `prior` is the precision matrix above a last row that holds precision times mean. `work` has
    two rows of scratch space.
    """
    size = len(mean)
    slot = 0
    for i in range(size):
        for j in range(i + 1):
            out[i, j] = out[j, i] = sums[slot] / noise + prior[i, j]
            slot += 1
    for i in range(size):
        slope = prior[size, i] - sums[slot + i] / noise
        for j in range(size):
            slope -= out[i, j] * mean[j]
        work[0, i] = slope
    # Gauss-Jordan inversion, which needs no pivoting on a positive definite matrix.
    for pivot in range(size):
        inverse = 1.0 / out[pivot, pivot]
        out[pivot, pivot] = 1.0
        for j in range(size):
            work[1, j] = out[pivot, j] * inverse
        for i in range(size):
            factor = out[i, pivot]
            out[i, pivot] = 0.0
            for j in range(size):
                out[i, j] -= factor * work[1, j]
        for j in range(size):
            out[pivot, j] = work[1, j]
    for i in range(size):
        move = 0.0
        for j in range(size):
            move += out[i, j] * work[0, j]
        mean[i] += relax * move


@fast_kernel
def pack_moments(means: Floats, covariances: Floats, out: Floats) -> None:
    """Fill `out` with the moments of every row of `means`."""
    for at in range(len(means)):
        _pack(means, at, covariances[at], out[at])


@fast_kernel
def solve_columns(
    sums: Floats,
    prior: Floats,
    noise: float,
    relax: float,
    means: Floats,
    covariances: Floats,
    work: Floats,
) -> None:
    """Update every column from what the rows scattered. `work` has shape (d + 2, d)."""
    size = means.shape[1]
    scratch, covariance = work[size:], work[:size]
    for at in range(len(means)):
        _solve(sums[at], prior, noise, relax, means[at], scratch, covariance)
        for i in range(size):
            for j in range(size):
                covariances[at, i, j] = covariance[i, j]


@fast_kernel
def sweep_rows(
    first: int,
    stop: int,
    starts: Ints,
    columns: Ints,
    targets: Floats,
    weights: Floats,
    sharpness: Floats,
    moments: Floats,
    prior: Floats,
    noise: float,
    reach: float,
    relax: float,
    means: Floats,
    covariances: Floats,
    residuals: Floats,
    column_sums: Floats,
    covariance_sum: Floats,
    work: Floats,
    sums: Floats,
    pulls: Floats,
) -> tuple[float, float]:
    """Update rows ``first .. stop`` under Huber weights, and add their moments to `column_sums`.

    A cell is downweighted where its residual times `sharpness` passes `reach`. `residuals` are
    those before the update. Returns their weighted sum of squares, each capped at the reach, and
    the weighted sum of squares of their change since the last sweep. `work` (d + 2, d), `sums` (a
    row of moments) and `pulls` (the longest row) are scratch space.
    """
    size, width = means.shape[1], moments.shape[1]
    # Unsigned indices spare the loops a test for wraparound, which would stop them vectorising.
    plain, mixed = np.uint64(width - 2 * size), np.uint64(width - size)
    short = np.uint64(size)
    scratch, covariance = work[size:], work[:size]
    squares, change = 0.0, 0.0
    for row in range(first, stop):
        start = np.uint64(starts[row])
        count = np.uint64(starts[row + 1]) - start
        for j in range(width):
            sums[j] = 0.0
        for i in range(count):
            cell = start + i
            column = np.uint64(columns[cell])
            residual = targets[cell] - moments[column, width - 1]
            for k in range(short):
                residual -= means[row, k] * moments[column, plain + k]
            excess = abs(residual) * sharpness[cell] / reach
            share = 1.0 / excess if excess > 1.0 else 1.0
            pull = weights[cell] * share
            squares += pull * share * residual * residual
            change += pull * (residual - residuals[cell]) ** 2
            residuals[cell], pulls[i] = residual, pull
        # Two cells a pass halve the traffic through `sums`.
        for i in range(np.uint64(0), count, np.uint64(2)):
            other = min(i + np.uint64(1), count - np.uint64(1))
            one, two = np.uint64(columns[start + i]), np.uint64(columns[start + other])
            pull, second = pulls[i], pulls[other] if other > i else 0.0
            for j in range(width):
                sums[j] += pull * moments[one, j] + second * moments[two, j]
            pull, second = pull * targets[start + i], second * targets[start + other]
            for k in range(short):
                sums[mixed + k] -= pull * moments[one, plain + k] + second * moments[two, plain + k]
        _solve(sums, prior, noise, relax if count else 1.0, means[row], scratch, covariance)
        for a in range(size):
            for b in range(size):
                covariances[row, a, b] = covariance[a, b]
                covariance_sum[a, b] += covariance[a, b] if count else 0.0
        _pack(means, row, covariance, sums)
        for i in range(count):
            column, pull = np.uint64(columns[start + i]), pulls[i]
            for k in range(mixed):
                column_sums[column, k] += pull * sums[k]
            target = targets[start + i]
            for k in range(short):
                column_sums[column, mixed + k] += pull * (
                    sums[mixed + k] - target * sums[plain + k]
                )
    return squares, change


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
