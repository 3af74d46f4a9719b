"""Weighted k-means and k-medians, for the spectral starts."""

import numpy as np

from bmdp_fast._kernels.clustering import assign, move_to_medians
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.threads import spans

SAMPLE = 20_000  # Centres are fitted to at most this many points.
MAX_ROUNDS = 30


def _nearest(points: Floats, centres: Floats, manhattan: bool) -> tuple[Ints, Floats]:
    labels, distances = np.empty(len(points), np.int64), np.empty(len(points), np.float32)
    for start, stop in spans(len(points), max(2**29 // centres.size, 1)):
        assign(points[start:stop], centres, manhattan, labels[start:stop], distances[start:stop])
    return labels, distances


def _seed(
    points: Floats, weights: Floats, k: int, manhattan: bool, rng: np.random.Generator
) -> Floats:
    """Choose centres one by one, each with chance in proportion to the cost it would remove."""
    chosen, distances = [], np.ones(len(points), np.float32)
    for count in range(k):
        costs = np.cumsum(weights * distances)
        chosen.append(min(np.searchsorted(costs, rng.random() * costs[-1]), len(points) - 1))
        fresh = _nearest(points, points[chosen[-1:]], manhattan)[1]
        distances = np.minimum(distances, fresh) if count else fresh
    return points[chosen]


def cluster(
    points: Floats,
    weights: Floats,
    n_clusters: int,
    rng: np.random.Generator,
    *,
    manhattan: bool,
    n_init: int,
) -> Ints:
    """Label the points by k-medians (`manhattan`) or k-means.

    The best of `n_init` runs is kept, stopping early once a second run has found the same.
    """
    everyone = points = np.ascontiguousarray(points, dtype=np.float32)
    weights = np.asarray(weights, dtype=np.float64)
    if len(points) > SAMPLE:
        kept = rng.choice(len(points), SAMPLE, replace=False)
        points, weights = points[kept], weights[kept]
    if manhattan:
        order = np.argsort(np.ascontiguousarray(points.T), axis=1)
    best, least = points[:0], np.inf
    for _ in range(n_init):
        centres = _seed(points, weights, n_clusters, manhattan, rng)
        labels, distances = _nearest(points, centres, manhattan)
        for _ in range(MAX_ROUNDS):
            totals = np.bincount(labels, weights, n_clusters)
            if manhattan:
                move_to_medians(
                    points, order, weights, labels, np.tile(totals / 2, (2, 1)), centres
                )
            else:
                sums = [np.bincount(labels, weights * axis, n_clusters) for axis in points.T]
                np.divide(
                    np.transpose(sums), totals[:, None], out=centres, where=totals[:, None] > 0
                )
            previous, (labels, distances) = labels, _nearest(points, centres, manhattan)
            if np.count_nonzero(labels != previous) <= len(labels) // 200:
                break
        cost = float(weights @ distances)
        confirmed = abs(cost - least) <= 1e-6 * cost
        if cost < least:
            best, least = centres, cost
        if confirmed:
            break
    return _nearest(everyone, best, manhattan)[0]
