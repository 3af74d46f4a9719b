"""Centres in an embedding, and how many of them the held-out transitions can use."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.encoding.pairs import Pairs
from bmdp_fast.linalg.nearest import nearest_centres

MIN_CODES = 32  # Spare codes cost little, since the decoder pools them.
MAX_CODES = 1024  # `MAX_PAIRS` transitions cannot support more.
MIN_GAIN = 0.01  # Of what is explained already. A doubling that adds less is the last.
MIN_VISITS = 10  # Transitions per code and action, on average. Fewer cannot support a model.
SAMPLE = 30_000  # Centres are fitted to at most this many points.
ROUNDS = 8  # Of k-means after each doubling. Codes need only be fine, not optimal.


def drawn_in(points: Floats, radius: float) -> Floats:
    """Map points into a ball. Rare observations lie far out, and would take most of the centres."""
    return points / np.sqrt(1 + np.einsum("ij,ij->i", points, points) / radius**2)[:, None]


def group_sums(codes: Ints, values: Floats, size: int) -> Floats:
    """Sum the rows of `values` that have each code."""
    members = np.ones(len(codes), values.dtype), codes, np.arange(len(codes) + 1)
    return sp.csc_array(members, shape=(size, len(codes))) @ values


def refine(points: Floats, centres: Floats, rounds: int = ROUNDS) -> Floats:
    """Run Lloyd's algorithm, dropping any centre that is left with no point."""
    for _ in range(rounds):
        codes, _ = nearest_centres(points, centres)
        sizes = np.bincount(codes, minlength=len(centres)).astype(points.dtype)
        centres = group_sums(codes, points, len(centres))[sizes > 0] / sizes[sizes > 0, None]
    return centres


def codebooks(points: Floats, most: int, rng: np.random.Generator) -> Iterator[Floats]:
    """Yield k-means centres, doubling in number up to `most` or to the number of distinct points.

    Each codebook starts from the last, with new centres drawn as k-means++ draws them. All of them
    together cost less than scikit-learn's seeding of the largest.
    """
    points = points[:SAMPLE]
    centres = points.mean(axis=0, keepdims=True)
    yield centres
    size = 1
    while size < most:
        size = min(2 * size, most)
        gaps = nearest_centres(points, centres)[1].astype(np.float64)
        gaps[gaps < 1e-8] = 0
        if not (room := min(size - len(centres), int(np.count_nonzero(gaps)))):
            return
        fresh = rng.choice(len(points), room, replace=False, p=gaps / gaps.sum())
        centres = refine(points, np.vstack([centres, points[fresh]]))
        yield centres


def choose_codebook(
    embedded: Floats, pairs: Pairs, size: int | None, rng: np.random.Generator
) -> tuple[Floats, float, float]:
    """Return `size` centres, the held-out share of variance that they explain, and their loss.

    With no size, the centres double until that no longer helps, and neither would knowing a point's
    place within its code: on a continuum, one doubling can be idle by chance. The last is kept,
    since spare codes sharpen the borders between states and the decoder pools them again.
    """
    points, later = embedded[pairs.rows], embedded[pairs.rows + 1]
    later = np.where(pairs.endings[:, None], 0, later) / (np.sqrt(later.var(axis=0).sum()) or 1)
    targets = np.column_stack([later, pairs.rewards, pairs.endings / (pairs.endings.std() or 1)])
    targets = (targets - targets.mean(axis=0)).astype(np.float32)
    most = np.clip(len(points) // (MIN_VISITS * (pairs.groups.max() + 1)), MIN_CODES, MAX_CODES)
    explained = 0.0
    for centres in codebooks(points[~pairs.held], size or int(most), rng):
        codes, _ = nearest_centres(points, centres)
        misses = _misses(codes, targets, pairs)
        before, explained = explained, _explained(targets, misses, pairs)
        if not size and len(centres) >= MIN_CODES and explained < (1 + MIN_GAIN) * before:
            loss = _rounding_loss(points - centres[codes], misses, pairs)
            if loss * (1 - explained) < MIN_GAIN * explained:
                return centres, explained, loss
    return centres, explained, _rounding_loss(points - centres[codes], misses, pairs)


def _rounding_loss(offsets: Floats, misses: Floats, pairs: Pairs) -> float:
    """Return the share of the misses that a point's place within its code explains."""
    misses, train = misses[:, :-2], ~pairs.held
    slopes = np.linalg.lstsq(offsets[train], misses[train], rcond=1e-4)[0]
    return max(_explained(misses, misses - offsets @ slopes, pairs), 0.0)


def _misses(codes: Ints, targets: Floats, pairs: Pairs) -> Floats:
    """Return what a table of the training means, by code and action, leaves of the targets."""
    n_groups = int(pairs.groups.max()) + 1
    cells, size, train = codes * n_groups + pairs.groups, (codes.max() + 1) * n_groups, ~pairs.held
    means = group_sums(cells[train], targets[train], size)
    means /= np.maximum(np.bincount(cells[train], minlength=size), 1)[:, None]
    return targets - means[cells]


def _explained(targets: Floats, misses: Floats, pairs: Pairs) -> float:
    total = np.square(targets[pairs.held]).sum()
    return float(1 - np.square(misses[pairs.held]).sum() / total) if total else 0.0
