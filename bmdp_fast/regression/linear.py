"""Ridge and logistic regression on a standardised matrix, with penalties chosen from the data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.threads import spans

BLOCK = 4096  # Rows expanded at once, which then take a few megabytes.
RIDGES = 10.0 ** np.arange(-8, 3, 0.5)  # Per row. Generalised cross-validation picks one.
PENALTIES = (100.0, 10.0, 1.0, 0.1, 0.01)  # Of logistic regression, tried until one does worse.
MAX_STEPS = 60  # Of L-BFGS for each penalty. Each starts from the last, so more change little.
STRAY_SHARES = (0.001, 0.9)  # At 0 a label could be impossible, and at 1 the scores have no say.


class Linear(NamedTuple):
    """An affine map, with `coefficients` [column, output]."""

    coefficients: Floats
    intercepts: Floats

    def predict(self, matrix: Floats) -> Floats:
        """Return the scores [row, output]."""
        return matrix @ self.coefficients + self.intercepts


class Logistic(NamedTuple):
    """A softmax of linear scores, except for a share `stray` of labels that are drawn at random.

    Logging policies often explore in just that way, and a plain softmax would blur its boundaries
    to explain those labels.
    """

    scores: Linear
    stray: float

    def predict_proba(self, matrix: Floats) -> Floats:
        """Return the chances [row, class]."""
        chances = softmax(self.scores.predict(matrix))
        return (1 - self.stray) * chances + self.stray / chances.shape[1]


def softmax(logits: Floats) -> Floats:
    """Return the chances [row, class] that logits stand for."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / (odds @ np.ones((odds.shape[1], 1)))


def fit_ridge(
    matrix: Floats,
    targets: Floats,
    weights: Floats | None = None,
    *,
    expand: Callable[[Floats], Floats] = np.asarray,
) -> Linear:
    """Fit the mean of `targets`, [row] or [row, output], on the columns of ``expand(matrix)``.

    Only a block of rows is expanded at a time.
    """
    n_rows = len(matrix)
    targets = targets.reshape(n_rows, -1)
    shares = np.full(n_rows, 1 / n_rows) if weights is None else weights / weights.sum()
    mean, roots = shares @ targets, np.sqrt(shares)[:, None]
    targets = roots * (targets - mean)
    origin = expand(matrix[:1])[
        0
    ]  # Near the centre, so that the sums of squares keep their digits.
    offset, gram = np.zeros(len(origin)), np.zeros((len(origin), len(origin)))
    moments = np.zeros((len(origin), targets.shape[1]))
    for start, stop in spans(n_rows, BLOCK):
        block = roots[start:stop] * (expand(matrix[start:stop]) - origin)
        offset += roots[start:stop, 0] @ block
        gram += block.T @ block
        moments += block.T @ targets[start:stop]
    spectrum, axes = np.linalg.eigh(gram - np.outer(offset, offset))
    centre, spectrum, moments = origin + offset, np.maximum(spectrum, 0), axes.T @ moments
    inverses = 1 / (spectrum + RIDGES[:, None])
    explained = inverses * (2 - spectrum * inverses) @ np.square(moments).sum(axis=1)
    free = 1 - (1 + inverses @ spectrum) * (shares @ shares)
    risks = np.maximum(np.square(targets).sum() - explained, 0) / np.maximum(free, 1e-9) ** 2
    best = np.argmin(np.where(free > 0, risks, np.inf)) if (free > 0).any() else -1
    coefficients = axes @ (inverses[best, :, None] * moments)
    return Linear(coefficients, mean - centre @ coefficients)


def fit_logistic(
    matrix: Floats, labels: Ints, n_classes: int, held: Bools, weights: Floats | None = None
) -> Logistic:
    """Fit the chances of the labels. The `held` rows are not fitted, and choose the penalty."""
    from scipy.optimize import minimize

    weights = np.ones(len(labels)) if weights is None else weights
    # Classes come first, so that sums over them run along whole rows.
    inputs = np.vstack([matrix[~held].T, np.ones(np.count_nonzero(~held))]).astype(np.float32)
    own, taken = weights[~held].astype(np.float32), (labels[~held], np.arange(inputs.shape[1]))

    def loss(point: Array, penalty: float) -> tuple[float, Array]:
        slopes, stray = point[:-1].reshape(n_classes, -1), float(point[-1])
        chances = slopes.astype(np.float32) @ inputs
        chances = np.exp(chances - chances.max(axis=0))
        chances /= chances.sum(axis=0)
        hits = (1 - stray) * chances[taken]
        totals = hits + stray / n_classes
        chances[taken] -= 1
        shrunk = slopes * np.append(np.full(len(inputs) - 1, penalty), PENALTIES[-1])
        gradient = (chances * (own * hits / totals)) @ inputs.T + shrunk
        straying = own @ ((hits / (1 - stray) - 1 / n_classes) / totals)
        value = np.vdot(shrunk, slopes) / 2 - np.sum(own * np.log(totals), dtype=np.float64)
        return value / len(own), np.append(gradient, straying) / len(own)

    point = np.append(np.zeros(n_classes * len(inputs)), 0.1)
    bounds = [(None, None)] * (len(point) - 1) + [STRAY_SHARES]
    options = {"maxiter": MAX_STEPS, "ftol": 1e-5}
    fits: list[tuple[float, Logistic]] = []
    for penalty in PENALTIES:
        point = minimize(loss, point, (penalty,), jac=True, bounds=bounds, options=options).x
        slopes = point[:-1].reshape(n_classes, -1).T
        stray = float(point[-1])
        model = Logistic(Linear(slopes[:-1].copy(), slopes[-1].copy()), stray)
        chances = model.predict_proba(matrix[held])[np.arange(held.sum()), labels[held]]
        score = float(weights[held] @ np.log(chances))
        if fits and score <= fits[-1][0]:
            break
        fits.append((score, model))
    return fits[-1][1]
