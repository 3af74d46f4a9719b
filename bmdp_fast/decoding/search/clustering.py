"""Weighted k-means and k-medians, for the spectral starts."""

import numpy as np

from bmdp_fast._kernels.clustering import move_to_medians
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.linalg.nearest import nearest_centres

SAMPLE = 20_000  # Points that place the centres. The labels are a start, so more would not pay.
SETTLED = 0.005  # A run ends when a round moves no more than this share of the points.
MAX_ROUNDS = 30  # Points that still move by then lie between clusters that hardly differ.
SPARE_ROUNDS = 3  # Enough to bring a centre from a noisy point to the middle of its cluster.
SAME_COST = 1e-4  # Runs that stop a few points apart have found the same clusters.


def _seed(
    points: Floats, weights: Floats, k: int, manhattan: bool, rng: np.random.Generator
) -> Floats:
    """Choose centres one by one, each with chance in proportion to the cost it would remove."""
    chosen, distances = [], np.ones(len(points), np.float32)
    for count in range(k):
        costs = np.cumsum(weights * distances)
        chosen.append(min(np.searchsorted(costs, rng.random() * costs[-1]), len(points) - 1))
        fresh = nearest_centres(points, points[chosen[-1:]], manhattan=manhattan)[1]
        distances = np.minimum(distances, fresh) if count else fresh
    return points[chosen]


def _pruned(points: Floats, weights: Floats, centres: Floats, k: int, manhattan: bool) -> Floats:
    """Drop the centre whose points lose least by moving to their next best, until `k` remain."""
    distances = np.column_stack(
        [nearest_centres(points, centre[None], manhattan=manhattan)[1] for centre in centres]
    )
    kept, rows = np.ones(len(centres), bool), np.arange(len(points))
    nearest, second = np.argpartition(distances, 1, axis=1)[:, :2].T
    for _ in range(len(centres) - k):
        detours = weights * (distances[rows, second] - distances[rows, nearest])
        dropped = np.where(kept, np.bincount(nearest, detours, len(centres)), np.inf).argmin()
        kept[dropped], distances[:, dropped] = False, np.inf
        moved = (nearest == dropped) | (second == dropped)
        nearest[moved], second[moved] = np.argpartition(distances[moved], 1, axis=1)[:, :2].T
    return centres[kept]


def _settle(
    points: Floats, weights: Floats, centres: Floats, order: Ints | None, n_rounds: int
) -> float:
    """Move the centres by Lloyd's rounds, and return the cost. With an `order` they are medians."""
    manhattan, k = order is not None, len(centres)
    labels, distances = nearest_centres(points, centres, manhattan=manhattan)
    for _ in range(n_rounds):
        totals = np.bincount(labels, weights, k)
        if order is None:
            sums = [np.bincount(labels, weights * axis, k) for axis in points.T]
            np.divide(np.transpose(sums), totals[:, None], out=centres, where=totals[:, None] > 0)
        else:
            move_to_medians(points, order, weights, labels, np.tile(totals / 2, (2, 1)), centres)
        before, (labels, distances) = labels, nearest_centres(points, centres, manhattan=manhattan)
        if np.count_nonzero(labels != before) <= SETTLED * len(labels):
            break
    return float(weights @ distances)


def cluster(
    points: Floats,
    weights: Floats,
    n_clusters: int,
    rng: np.random.Generator,
    *,
    manhattan: bool,
    n_init: int,
    n_spare: int = 0,
) -> Ints:
    """Label the points by k-medians (`manhattan`) or k-means.

    The best of `n_init` runs is kept, stopping early once a second run has found the same. A run
    cannot bring a centre to a cluster that got none at the start. So it may start with `n_spare`
    more, and drop the least useful once they have settled.
    """
    everyone = points = np.ascontiguousarray(points, dtype=np.float32)
    weights = np.asarray(weights, dtype=np.float64)
    if len(points) > SAMPLE:
        kept = rng.choice(len(points), SAMPLE, replace=False)
        points, weights = points[kept], weights[kept]
    order = np.argsort(np.ascontiguousarray(points.T), axis=1) if manhattan else None
    best, least = points[:0], np.inf
    for _ in range(n_init):
        centres = _seed(points, weights, n_clusters + n_spare, manhattan, rng)
        if n_spare:
            _settle(points, weights, centres, order, SPARE_ROUNDS)
            centres = _pruned(points, weights, centres, n_clusters, manhattan)
        cost = _settle(points, weights, centres, order, MAX_ROUNDS)
        confirmed = abs(cost - least) <= SAME_COST * cost
        if cost < least:
            best, least = centres, cost
        if confirmed:
            break
    return nearest_centres(everyone, best, manhattan=manhattan)[0]
