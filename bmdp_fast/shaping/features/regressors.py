"""Models of the reward on features, and their blend by held-out error.

Each takes a table whose columns are an observation's features, an action's, and then any others,
such as the change in the observation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import nnls
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import has_fit_parameter

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast._support.threads import spans

N_FOLDS = 3
N_RUNS = 30  # Folds are made of runs of steps, since neighbours in time are near copies.
BLOCK = 4096  # Rows expanded at once.
MOST_PRODUCTS = 256  # Entries of W, or of a quadratic form.
PENALTIES = np.geomspace(1e-8, 1e3, 23)  # Per unit of weight.


class Ridge:
    """Ridge regression on an expansion of the columns, penalised by generalised cross-validation.

    Unlike scikit-learn's, it holds only a block of expanded rows at a time.
    """

    def __init__(self, expand: Callable[[Floats], Floats]) -> None:
        self.expand = expand

    def fit(self, table: Floats, rewards: Floats, sample_weight: Floats) -> Self:
        """Fit the coefficients and choose their penalty."""
        sums: Any = 0
        for start, stop in spans(len(table), BLOCK):
            part = slice(start, stop)
            rows = np.column_stack([np.ones(stop - start), rewards[part], self.expand(table[part])])
            rows *= np.sqrt(sample_weight[part, None])
            sums += rows.T @ rows
        means = sums[0, 1:] / sums[0, 0]
        covariance = sums[1:, 1:] / sums[0, 0] - np.outer(means, means)
        values, vectors = np.linalg.eigh(covariance[1:, 1:])
        values, targets = values.clip(0), covariance[0, 1:] @ vectors
        inverses = 1 / (values + PENALTIES[:, None])
        left = covariance[0, 0] - (inverses * (2 - values * inverses)) @ targets**2
        # Each coefficient counts 1.4 times: the plain criterion now and then interpolates noise.
        freedom = len(table) - 1 - 1.4 * inverses @ values
        risks = np.where(freedom > 0, left.clip(0) / np.maximum(freedom, 1e-9) ** 2, np.inf)
        best = len(risks) - 1 - int(risks[::-1].argmin())
        self.coefficients = vectors @ (inverses[best] * targets)
        self.intercept = means[0] - means[1:] @ self.coefficients
        return self

    def predict(self, table: Floats) -> Floats:
        """Return the fitted rewards."""
        parts = (self.expand(table[start:stop]) for start, stop in spans(len(table), BLOCK))
        return np.concatenate([part @ self.coefficients for part in parts]) + self.intercept


class Bilinear:
    """The terms of the paper's phi(x)' W psi(a), with each column and its square.

    phi and psi are the leading principal components of the observation and of the action.
    """

    def __init__(self, table: Floats, widths: tuple[int, int]) -> None:
        self.widths = widths
        observations, actions = self._sides(table[:: 1 + len(table) // BLOCK])
        self.psi = _leading_directions(actions, int(MOST_PRODUCTS**0.5))
        self.phi = _leading_directions(observations, MOST_PRODUCTS // self.psi.shape[1])
        # The square of a column with two values adds nothing.
        self.curved = ((table > table.min(axis=0)) & (table < table.max(axis=0))).any(axis=0)

    def _sides(self, table: Floats) -> list[Floats]:
        return np.split(table, np.cumsum(self.widths), axis=1)[:2]

    def __call__(self, table: Floats) -> Floats:
        observations, actions = self._sides(table)
        products = (observations @ self.phi)[:, :, None] * (actions @ self.psi)[:, None, :]
        # Products are many and most are idle, so they are penalised more than the columns.
        products = products.reshape(len(table), -1) / 4
        return np.hstack([table, table[:, self.curved] ** 2 / 2, products])


class Quadratic:
    """Each column, and the products of the observation's leading principal components.

    They express the squared distance between parts of an observation, such as a hand and a goal.
    """

    def __init__(self, table: Floats, width: int) -> None:
        observations = table[:: 1 + len(table) // BLOCK, :width]
        self.phi = _leading_directions(observations, int((2 * MOST_PRODUCTS) ** 0.5))

    def __call__(self, table: Floats) -> Floats:
        components = table[:, : len(self.phi)] @ self.phi
        first, second = np.triu_indices(self.phi.shape[1])
        return np.hstack([table, components[:, first] * components[:, second] / 2])


def _leading_directions(table: Floats, most: int) -> Floats:
    return np.linalg.eigh(table.T @ table)[1][:, -most:]


def squared_distances(table: Floats, landmarks: Floats) -> Floats:
    """Return the squared distance from each row to each landmark."""
    distances = table @ (-2 * landmarks.T)
    distances += (landmarks**2).sum(axis=1)
    distances += (table**2).sum(axis=1)[:, None]
    return distances.clip(0, out=distances)


class Bumps:
    """A Gaussian bump at each landmark, as wide as the landmarks lie apart."""

    def __init__(self, landmarks: Floats) -> None:
        self.landmarks = landmarks
        self.width = 2 * landmarks.var(axis=0).sum() or 1.0

    def __call__(self, table: Floats) -> Floats:
        return np.exp(squared_distances(table, self.landmarks) / -self.width)


class Blend(NamedTuple):
    """A weighted sum of fitted regressors' departures from the mean, within the rewards' range."""

    mean: float
    bounds: tuple[float, float]
    parts: list[tuple[float, Any]]

    def predict(self, table: Floats, novelty: Floats) -> Floats:
        """Return the blended rewards. As `novelty` nears one, the last regressor takes over."""
        found = np.full(len(table), self.mean)
        for position, (share, regressor) in enumerate(self.parts, 1):
            weights = (1 - novelty) * share + novelty * (position == len(self.parts))
            if weights.any():
                rewards = np.ravel(regressor.predict(table)).clip(*self.bounds)
                found += weights * (rewards - self.mean)
        return found.clip(*self.bounds)


def default_regressors(
    table: Floats, widths: tuple[int, int], landmarks: Floats, rng: np.random.Generator
) -> list[Any]:
    """Return the candidates: two for products, one for smooth rewards and one for steps.

    The trees come last, since they alone stay level outside the data.
    """
    trees = HistGradientBoostingRegressor(
        learning_rate=0.15,
        # Small trees fit few rewards as well as large ones do, in a third of the time.
        max_leaf_nodes=int(np.clip(len(table) ** 0.5 / 4, 4, 64)),
        min_samples_leaf=5,
        early_stopping=False,
        random_state=draw_seed(rng),
    )
    products = Ridge(Quadratic(table, widths[0])), Ridge(Bilinear(table, widths))
    # The pipeline hides the weights from the trees: they would gain little, and be far slower.
    return [*products, Ridge(Bumps(landmarks)), make_pipeline(trees)]


def fit_blend(
    candidates: list[Any], table: Floats, rewards: Floats, weights: Floats
) -> tuple[Blend, Floats]:
    """Return the best blend of the candidates, and its prediction of each reward when held out."""

    def fitted(candidate: Any, rows: Any) -> Any:
        regressor = clone(candidate, safe=False)
        weighted = has_fit_parameter(regressor, "sample_weight")
        options = {"sample_weight": weights[rows]} if weighted else {}
        regressor.fit(table[rows], rewards[rows], **options)
        return regressor

    mean, size = float(np.average(rewards, weights=weights)), len(rewards)
    bounds = rewards.min(), rewards.max()
    if size < N_RUNS or not np.ptp(rewards):
        return Blend(mean, bounds, []), np.full(size, mean)
    folds, held_out = np.arange(size) * N_RUNS // size % N_FOLDS, np.empty((size, len(candidates)))
    for out in folds == np.arange(N_FOLDS)[:, None]:
        for column, candidate in zip(held_out.T, candidates, strict=True):
            column[out] = np.ravel(fitted(candidate, ~out).predict(table[out]))
    held_out = held_out.clip(*bounds) - mean
    roots = np.sqrt(weights)
    shares = nnls(held_out * roots[:, None], (rewards - mean) * roots)[0]
    parts = [
        (share, fitted(candidate, slice(None)))
        for share, candidate in zip(shares, candidates, strict=True)
        if share or candidate is candidates[-1]
    ]
    return Blend(mean, bounds, parts), (mean + held_out @ shares).clip(*bounds)
