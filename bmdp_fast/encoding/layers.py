"""Codes for tasks in which each step has states of its own, such as the combination lock.

Each step starts with one code. A code is split in two once its observations are shown to differ by
where they came from, or by where an action takes them. Distances are measured against the noise
within a step, so that loud but irrelevant directions count for little. This finds a state from a
handful of observations, where an embedding of the whole log would smooth it away.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtrc
from sklearn.covariance import ledoit_wolf

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.frozen import Frozen
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.trajectories import Trajectories, with_contexts
from bmdp_fast.encoding.codebook import group_sums, refine
from bmdp_fast.encoding.features import MAX_WIDTH, Scaling, check_batch, fit_scaling
from bmdp_fast.linalg.nearest import nearest_centres

SAMPLE = 20_000  # Observations that measure the noise.
NOISE_FLOOR = 1e-3  # Of the mean variance. States to come may lie where none has yet.
TOLD = 0.9  # The accuracy with which observations must tell their step.
LEVEL = 1e-7  # The chance that one test splits a code for nothing. There are thousands of tests.
MAX_CODES = 64  # Per step.


class LayeredEncoder(Frozen):
    """Codes an observation by the nearest of its own step's centres.

    Step h has the codes from ``bounds[h]`` up to ``bounds[h + 1]``.
    """

    observation_shape_: tuple[int, ...]
    scaling: Scaling
    centers: Floats
    bounds: Ints

    def __init__(
        self, observation_shape_: tuple[int, ...], scaling: Scaling, centers: Floats, bounds: Ints
    ) -> None:
        if len(bounds) < 2 or bounds[0] or bounds[-1] != len(centers) or min(np.diff(bounds)) < 1:
            raise ValueError("bounds must give each step some of the centres")
        self._set(observation_shape_=observation_shape_, scaling=scaling)
        self._set(centers=centers, bounds=bounds, n_codes_=len(centers))

    def __call__(self, observations: ArrayLike, step: int = 0) -> Ints:
        """Return the code of each observation in a batch from one step."""
        step = check_integer("step", step, at_least=0, at_most=len(self.bounds) - 2)
        start, stop = self.bounds[step : step + 2]
        pieces = check_batch(observations, self.observation_shape_)
        return start + np.concatenate(
            [nearest_centres(self.scaling(piece), self.centers[start:stop])[0] for piece in pieces]
        )

    def encode(self, log: Trajectories) -> Episodes:
        """Return a log with the code of each observation."""
        codes, lengths = np.empty(len(log.observations), np.int32), log.lengths
        for step in range(lengths.max()):
            rows = log.offsets[:-1][lengths > step] + step
            codes[rows] = self(log.observations[rows], step)
        return with_contexts(log, codes, len(self.centers))


def noise_scaling(log: Trajectories, rng: np.random.Generator) -> Scaling | None:
    """Return the map that whitens the noise within a step, if observations tell their step."""
    lengths = log.lengths[log.offsets[:-1] < SAMPLE]
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    steps, sample = (
        np.arange(len(episodes)) - log.offsets[episodes],
        log.observations[: len(episodes)],
    )
    scaling = fit_scaling(sample, rng, reduce=False)
    scaling = scaling._replace(scale=np.where(np.isinf(scaling.scale), 1, scaling.scale))
    width = len(scaling.mean)
    # Principal components would miss the directions of states that have not been seen yet.
    basis = np.eye(width) if width <= MAX_WIDTH else rng.standard_normal((width, MAX_WIDTH))
    inputs, known = scaling(sample) @ basis, episodes % 2 == 0
    sizes = np.bincount(steps[known], minlength=lengths.max())
    means = group_sums(steps[known], inputs[known], len(sizes)) / np.maximum(sizes, 1)[:, None]
    variances, axes = np.linalg.eigh(ledoit_wolf((inputs - means[steps])[known])[0])
    whitening = axes / np.sqrt(variances.clip(0) + NOISE_FLOOR * (inputs.var(axis=0).mean() or 1))
    tested = ~known & (sizes[steps] > 1)
    right = nearest_centres(inputs[tested] @ whitening, means @ whitening)[0] == steps[tested]
    tried = np.bincount(steps[tested])
    accuracies = np.bincount(steps[tested], right)[tried > 0] / tried[tried > 0]
    if len(accuracies) < 2 or accuracies.mean() < TOLD:
        return None
    return scaling._replace(basis=(basis @ whitening).astype(np.float32))


def split_codes(points: Floats, centres: Floats, clues: Sequence[tuple[Ints, Ints]]) -> Floats:
    """Return a step's centres, settled on `points`, with each code split that a clue divides.

    A clue gives each point a stratum, such as its action, and a group within it, such as its
    outcome.
    """
    centres = refine(points, centres, 1)
    codes, _ = nearest_centres(points, centres)
    fresh: list[Floats] = []
    for code, centre in enumerate(centres):
        own = codes == code
        found = None
        if len(centres) + len(fresh) - code < MAX_CODES:
            found = _two_sides(
                points[own], [(strata[own], groups[own]) for strata, groups in clues]
            )
        fresh += [centre] if found is None else list(refine(points[own], found))
    return centres if len(fresh) == len(centres) else refine(points, np.array(fresh), 2)


def _two_sides(points: Floats, clues: Sequence[tuple[Ints, Ints]]) -> Floats | None:
    """Return two centres that the most telling clue sets apart, unless chance explains it.

    The test is an analysis of variance, with Box's approximation for correlated coordinates.
    """
    if len(points) < 2:
        return None
    centre = points.mean(axis=0)
    points = points - centre
    covariance = points.T @ points / (len(points) - 1)
    total, squares = np.trace(covariance), np.vdot(covariance, covariance)
    least, sides = LEVEL, None
    for strata, groups in clues if total > 1e-6 else []:
        cells, members, sizes = np.unique(
            strata.astype(np.int64) << 32 | groups, return_inverse=True, return_counts=True
        )
        kinds, within = np.unique(cells >> 32, return_inverse=True)
        if not (freedom := len(cells) - len(kinds)):
            continue
        sums = group_sums(members, points, len(cells))
        pooled = group_sums(within, sums, len(kinds)) / np.bincount(within, sizes)[:, None]
        means = sums / sizes[:, None]
        gaps = (means - pooled[within]) * np.sqrt(sizes)[:, None]
        chance = chdtrc(freedom * total**2 / squares, np.vdot(gaps, gaps) * total / squares)
        if chance < least:
            loadings = np.linalg.svd(gaps, full_matrices=False)[0][:, 0]
            weights = np.square([loadings.clip(0), (-loadings).clip(0)])
            least, sides = chance, centre + weights @ means / weights.sum(axis=1, keepdims=True)
    return None if sides is None else sides.astype(np.float32)
