"""The nearest of some centres to each of many points."""

import numpy as np

from bmdp_fast._kernels.clustering import assign
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.threads import spans

MANY_CENTRES = 16  # With more, one matrix product is quicker than taking the differences.
PRODUCTS = 2**18  # Of a point and a centre, held at a time. They then stay in the cache.
DIFFERENCES = 2**29  # Taken in one call of the kernel, after which Ctrl-C gets a turn.


def nearest_centres(
    points: Floats, centres: Floats, *, manhattan: bool = False
) -> tuple[Ints, Floats]:
    """Return the position of each point's nearest centre, and the distance to it.

    The distance is the sum of the squared differences, or with `manhattan` of the absolute ones.
    """
    if points.shape[1:] != centres.shape[1:]:
        raise ValueError(f"Points of shape {points.shape} do not fit centres of {centres.shape}.")
    kind = np.result_type(points, centres, np.float32)
    points, centres = np.ascontiguousarray(points, kind), np.array(centres, kind, order="C")
    labels, distances = np.empty(len(points), np.int64), np.empty(len(points), kind)
    if manhattan or len(centres) <= MANY_CENTRES:
        for start, stop in spans(len(points), DIFFERENCES // (centres.size + 1) + 1):
            at = slice(start, stop)
            assign(points[at], centres, manhattan, labels[at], distances[at])
        return labels, distances
    halves = np.square(centres).sum(axis=1) / 2
    for start, stop in spans(len(points), PRODUCTS // len(centres) + 1):
        at = slice(start, stop)
        closeness = points[at] @ centres.T
        closeness -= halves
        labels[at] = closeness.argmax(axis=1)
        gaps = points[at] - centres[labels[at]]
        distances[at] = np.einsum("ij,ij->i", gaps, gaps)
    return labels, distances
