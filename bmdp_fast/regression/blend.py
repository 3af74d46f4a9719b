"""Regressions on a standardised matrix, blended by their held-out errors (stacking).

The matrix begins with two groups of columns, such as an observation's and an action's. Ridge
regressions on their products learn smooth targets from few rows, and trees learn the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy.optimize import nnls

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.threads import spans
from bmdp_fast.data.splitting import folds
from bmdp_fast.regression.linear import BLOCK, Linear, fit_ridge
from bmdp_fast.regression.trees import boost_means

N_FOLDS = 3  # Each costs a fit of every candidate, and they settle only a few shares.
N_RUNS = 30  # Folds are made of runs of rows, since neighbours in time are near copies.
MOST_PRODUCTS = 256  # In one regression, whose time grows with their square.


class Regressor(Protocol):
    """A fitted model."""

    def predict(self, matrix: Floats, /) -> Array:
        """Return one number for each row."""


Candidate = Callable[[Floats, Floats, Floats], Regressor]  # Fits a matrix, targets and weights.


@dataclass(frozen=True)
class Bilinear:
    """Each column, its square, and the terms of phi(x)' W psi(a).

    `phi` and `psi` hold the leading principal axes of the first group and of the second.
    """

    phi: Floats
    psi: Floats
    curved: Array  # The columns with over two values. The square of another adds nothing.

    @classmethod
    def of(cls, matrix: Floats, widths: tuple[int, int]) -> Self:
        """Return the terms for groups of these `widths`."""
        first, second, _ = np.split(matrix, np.cumsum(widths), axis=1)
        psi = _leading_axes(second, int(MOST_PRODUCTS**0.5))
        phi = _leading_axes(first, MOST_PRODUCTS // max(psi.shape[1], 1))
        return cls(phi, psi, ((matrix > matrix.min(0)) & (matrix < matrix.max(0))).any(axis=0))

    def __call__(self, matrix: Floats) -> Floats:
        first, second, _ = np.split(matrix, np.cumsum([len(self.phi), len(self.psi)]), axis=1)
        products = (first @ self.phi)[:, :, None] * (second @ self.psi)[:, None, :]
        # Squares, and products still more, are mostly idle. Scaled down, they are penalised more.
        products = products.reshape(len(matrix), -1) / 4
        return np.hstack([matrix, matrix[:, self.curved] ** 2 / 2, products])


@dataclass(frozen=True)
class Quadratic:
    """Each column, and the products of the first group's leading principal components.

    They express the squared distance between parts of an observation, such as a hand and a goal.
    """

    axes: Floats

    @classmethod
    def of(cls, matrix: Floats, width: int) -> Self:
        """Return the terms for a first group of this `width`."""
        return cls(_leading_axes(matrix[:, :width], int((2 * MOST_PRODUCTS) ** 0.5)))

    def __call__(self, matrix: Floats) -> Floats:
        components = matrix[:, : len(self.axes)] @ self.axes
        first, second = np.triu_indices(self.axes.shape[1])
        return np.hstack([matrix, components[:, first] * components[:, second]])


def _leading_axes(matrix: Floats, most: int) -> Floats:
    sample = matrix[:: 1 + len(matrix) // BLOCK]
    return np.ascontiguousarray(np.linalg.eigh(sample.T @ sample)[1][:, -most:])


@dataclass(frozen=True)
class Bumps:
    """A Gaussian bump at each landmark, as wide as the landmarks lie apart."""

    landmarks: Floats

    def __call__(self, matrix: Floats) -> Floats:
        distances = matrix @ (-2 * self.landmarks.T)
        distances += (self.landmarks**2).sum(axis=1)
        distances += (matrix**2).sum(axis=1)[:, None]
        return np.exp(distances.clip(0) / -(2 * self.landmarks.var(axis=0).sum() or 1.0))


class Expanded(NamedTuple):
    """A ridge regression on the `terms` of a matrix."""

    terms: Bilinear | Quadratic | Bumps
    linear: Linear

    @classmethod
    def fit(
        cls, terms: Bilinear | Quadratic | Bumps, matrix: Floats, targets: Floats, weights: Floats
    ) -> Self:
        """Fit the coefficients, and choose their penalty."""
        return cls(terms, fit_ridge(matrix, targets, weights, expand=terms))

    def predict(self, matrix: Floats) -> Floats:
        """Return the fitted means [row, 1]."""
        blocks = (self.terms(matrix[start:stop]) for start, stop in spans(len(matrix), BLOCK))
        return np.concatenate([self.linear.predict(block) for block in blocks])


def default_candidates(
    matrix: Floats, widths: tuple[int, int], landmarks: Floats
) -> list[Candidate]:
    """Return two candidates for products, one for smooth targets and one for steps.

    The trees come last, since they alone stay level outside the data.
    """
    # Small trees fit few rows as well as large ones do, in a third of the time.
    n_leaves = int(np.clip(len(matrix) ** 0.5 / 4, 4, 64))

    def trees(matrix: Floats, targets: Floats, weights: Floats) -> Regressor:
        # With coarser bins, a column that merely goes with the right one often splits better.
        return boost_means(
            matrix, targets, n_rounds=100, n_leaves=n_leaves, rate=0.15, min_leaf=5, min_bin=1
        )

    expansions: list[Any] = [Quadratic.of(matrix, widths[0]), Bilinear.of(matrix, widths)]
    return [*(partial(Expanded.fit, terms) for terms in [*expansions, Bumps(landmarks)]), trees]


class Blend(NamedTuple):
    """A weighted sum of regressors' departures from the mean, within the targets' range."""

    mean: float
    bounds: Floats
    shares: Floats
    regressors: tuple[Regressor, ...]

    def predict(self, matrix: Floats, novelty: Floats) -> Floats:
        """Return the blended means. As `novelty` nears one, the last regressor takes over."""
        found = np.full(len(matrix), self.mean)
        for share, regressor in zip(self.shares, self.regressors, strict=True):
            weights = (1 - novelty) * share + novelty * (regressor is self.regressors[-1])
            if weights.any():
                own = np.ravel(regressor.predict(matrix)).clip(*self.bounds)
                found += weights * (own - self.mean)
        return found.clip(*self.bounds)


def fit_blend(
    candidates: list[Candidate],
    matrix: Floats,
    targets: Floats,
    weights: Floats,
    rng: np.random.Generator,
) -> tuple[Blend, Floats]:
    """Return the best blend of the candidates, and its prediction of each target when held out.

    The rows are in their order in time.
    """
    mean, size = float(np.average(targets, weights=weights)), len(targets)
    bounds = np.array([targets.min(), targets.max()])
    if size < N_RUNS or not np.ptp(targets):
        return Blend(mean, bounds, np.empty(0), ()), np.full(size, mean)
    held_out = np.empty((size, len(candidates)))
    for held in folds(np.arange(size) * N_RUNS // size, 1 / N_FOLDS, rng):
        rest = matrix[~held], targets[~held], weights[~held]
        for column, fit in zip(held_out.T, candidates, strict=True):
            column[held] = np.ravel(fit(*rest).predict(matrix[held]))
    held_out = held_out.clip(*bounds) - mean
    roots = np.sqrt(weights) / np.ptp(targets)
    shares = nnls(held_out * roots[:, None], (targets - mean) * roots)[0]
    kept = [at for at, share in enumerate(shares) if share or at == len(shares) - 1]
    regressors = tuple(candidates[at](matrix, targets, weights) for at in kept)
    return Blend(mean, bounds, shares[kept], regressors), (mean + held_out @ shares).clip(*bounds)
