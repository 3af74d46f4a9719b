"""Weighted k-means and k-medians.

scikit-learn has no k-medians, and the fixed cost of its k-means exceeds a whole small fit.
"""

import numpy as np

from bmdp_fast._kernels.jit import fast_kernel
from bmdp_fast._kernels.types import Floats, Ints, unsigned


@fast_kernel
def assign(
    points: Floats, centres: Floats, manhattan: bool, labels: Ints, distances: Floats
) -> None:
    """Find each point's nearest centre, in l1 or squared l2 distance."""
    for point in range(len(points)):
        nearest, least = 0, np.float32(np.inf)
        for centre in range(len(centres)):
            distance = np.float32(0)
            for axis in range(points.shape[1]):
                gap = abs(points[point, axis] - centres[centre, axis])
                distance += gap if manhattan else gap * gap
            if distance < least:
                nearest, least = centre, distance
        labels[point], distances[point] = nearest, least


@fast_kernel
def move_to_medians(
    points: Floats, order: Ints, weights: Floats, labels: Ints, halves: Floats, centres: Floats
) -> None:
    """Set each centre to its points' weighted median along every axis.

    `order` [axis, rank] lists the points by their value along each axis. `halves[0]` holds half of
    each cluster's weight, and `halves[1]` is scratch.
    """
    for axis in range(len(order)):
        unfinished = 0
        for cluster in range(len(centres)):
            halves[1, cluster] = halves[0, cluster]
            unfinished += halves[0, cluster] > 0
        for rank in range(order.shape[1]):
            point = unsigned(order[axis, rank])
            own = unsigned(labels[point])
            halves[1, own] -= weights[point]
            if halves[1, own] <= 0:
                centres[own, axis], halves[1, own] = points[point, axis], np.inf
                unfinished -= 1
                if not unfinished:
                    break
