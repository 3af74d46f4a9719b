"""Maps from observations to features: a linear one, and Gaussian bumps about landmarks."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.extmath import randomized_svd

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.arguments import as_array, check_floats
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast._support.threads import spans
from bmdp_fast.data.trajectories import Trajectories
from bmdp_fast.encoding.codebook import refine
from bmdp_fast.tables.schema import Schema

CHUNK = 2**19  # Numbers that are encoded at a time.
MAX_WIDTH = 256  # Wider observations are reduced to this many principal components.
BANDWIDTH = 0.5  # The kernel's variance, as a share of the sample's total variance.
LANDMARK_ROUNDS = 2  # Of k-means. Means make better landmarks than noisy single observations.
NEGLIGIBLE = 1e-3  # Of the largest singular value. A metric drops directions shorter than this.


def chunks(n_rows: int, width: int) -> list[slice]:
    """Cut a batch into pieces whose features stay in the cache. An empty one has one piece."""
    return [slice(*ends) for ends in spans(n_rows, CHUNK // max(width, MAX_WIDTH) + 1)] or [
        slice(0)
    ]


def read_batch(observations: Any, schema: Schema | None) -> Array:
    """Return a log's observations, or a batch of them, in the columns and codes of `schema`."""
    if not isinstance(observations, Trajectories):
        return as_array(observations) if schema is None else schema.encode(observations)
    own, rows = observations.schema, observations.observations
    if schema is None or (own is not None and own.columns == schema.columns):
        return rows
    return schema.encode(rows if own is None else own.to_pandas(rows))


def check_batch(observations: Any, shape: tuple[int, ...]) -> Iterator[Array]:
    """Yield the pieces of a batch of finite observations of one shape."""
    batch = as_array(observations)
    if not batch.ndim or batch.shape[1:] != shape:
        raise ValueError(
            f"Each observation must have shape {shape}, as in fit; got a batch of shape "
            f"{batch.shape}." + " Put a single observation in a list." * (batch.shape == shape)
        )
    for at in chunks(len(batch), math.prod(shape)):
        sound = batch.dtype.kind in "biuf" and np.isfinite(batch[at]).all()
        yield batch[at] if sound else check_floats("observations", batch[: at.stop])[at]


class Scaling(NamedTuple):
    """Standardises each number of an observation, and then applies `basis` if there is one."""

    mean: Floats
    scale: Floats
    basis: Floats | None

    def __call__(self, observations: Array) -> Floats:
        table = (observations.reshape(len(observations), len(self.mean)) - self.mean) / self.scale
        table = table.astype(np.float32)
        return table if self.basis is None else table @ self.basis


def fit_scaling(sample: Array, rng: np.random.Generator, *, reduce: bool = True) -> Scaling:
    """Return the map that gives a sample unit variances and, with `reduce`, few columns."""
    table = sample.reshape(len(sample), -1)
    mean, scale = table.mean(axis=0, dtype=np.float64), table.std(axis=0, dtype=np.float64)
    constant = table.min(axis=0) == table.max(axis=0)
    if sample.ndim > 2:  # The pixels of an image share their unit.
        scale = np.full_like(scale, np.sqrt(np.square(scale).mean()))
        constant = np.full_like(constant, constant.all())
    scaling = Scaling(mean, np.where(constant, np.inf, scale), None)
    return reduced(scaling, sample, rng) if reduce else scaling


def reduced(scaling: Scaling, sample: Array, rng: np.random.Generator) -> Scaling:
    """Add the basis of a sample's principal components, if it has too many numbers."""
    if len(scaling.mean) <= MAX_WIDTH:
        return scaling
    basis = randomized_svd(scaling(sample), MAX_WIDTH, n_iter=2, random_state=draw_seed(rng))[2].T
    return scaling._replace(basis=np.ascontiguousarray(basis))


class KernelFeatures(NamedTuple):
    """The points z = x `metric`, and beside them exp(-|z - c|^2 / 2) for each landmark c.

    Whitened, the bumps are the Nystroem features of a Gaussian kernel.
    """

    metric: Floats
    landmarks: Floats

    def __call__(self, inputs: Floats) -> Floats:
        points = inputs @ self.metric
        if not len(self.landmarks):
            return points
        bumps = points @ self.landmarks.T
        bumps -= np.einsum("ij,ij->i", points, points)[:, None] / 2
        bumps -= np.einsum("ij,ij->i", self.landmarks, self.landmarks) / 2
        # Subnormal numbers would slow every product that follows.
        np.maximum(bumps, -20, out=bumps)
        return np.hstack([points, np.exp(bumps, out=bumps)])


def linear_features(width: int) -> KernelFeatures:
    """Return the inputs themselves as features."""
    return KernelFeatures(np.eye(width, dtype=np.float32), np.empty((0, width), np.float32))


def kernel_features(sample: Floats, metric: Floats, n_landmarks: int) -> KernelFeatures:
    """Spread landmarks over a sample, with bumps about as wide as it is in that metric."""
    spread = np.sqrt((sample @ metric).var(axis=0).sum() * BANDWIDTH) or 1
    metric = (metric / spread).astype(np.float32)
    points = sample @ metric
    return KernelFeatures(metric, refine(points, points[:n_landmarks], LANDMARK_ROUNDS))


def learned_metric(features: KernelFeatures, weights: Floats, sample: Floats) -> Floats:
    """Return the metric that stretches each direction by how fast the embedding changes along it.

    This is the average outer product of the gradients, as in recursive feature machines.
    """
    width, values = features.metric.shape[1], features(sample)
    points, bumps = values[:, :width], values[:, width:]
    products = np.zeros((width, width))
    for column in weights.T:
        pulls = bumps * column[width:]
        gradients = (
            column[:width] + pulls @ features.landmarks - pulls.sum(axis=1)[:, None] * points
        )
        products += gradients.T @ gradients
    squares, axes = np.linalg.eigh(products)
    kept = squares > NEGLIGIBLE**2 * squares[-1]
    return features.metric @ (axes[:, kept] * np.sqrt(squares[kept]))


def relevance_metric(embedded: Floats, sample: Floats) -> Floats:
    """Return the metric that scales each input by its multiple correlation with an embedding."""
    axes = np.linalg.qr(embedded - embedded.mean(axis=0))[0]
    return np.diag(np.linalg.norm(axes.T @ sample, axis=0))
