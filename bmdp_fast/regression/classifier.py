"""The chances of labels given columns: logistic regression and boosted trees, mixed.

Linear boundaries in many columns need the first, and thresholds and interactions the second. The
labels' plain shares join the mixture, so that it is never much worse than knowing nothing.
"""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.regression.design import Design
from bmdp_fast.regression.linear import Logistic, fit_logistic, softmax
from bmdp_fast.regression.trees import Trees, boost_classes

MAX_LOGISTIC_ROWS = 20_000  # Its few coefficients gain little from more, and each step costs.
MIXING_ROUNDS = 50  # Of EM, for three weights.


class Classifier(NamedTuple):
    """A mixture of the labels' `shares`, a logistic regression and trees, by `mixture`."""

    shares: Floats
    design: Design
    logistic: Logistic
    trees: Trees
    mixture: Floats

    def predict_proba(self, rows: Array) -> Floats:
        """Return the chances [row, class]."""
        return sum(map(np.multiply, self.mixture, self._parts(rows)), np.zeros(1))

    def _parts(self, rows: Array) -> tuple[Floats, Floats, Floats]:
        logits = np.tile(np.log(self.shares), (len(rows), 1))
        logits[:, -len(self.trees.base) :] += self.trees.predict(rows)
        linear = self.logistic.predict_proba(self.design.transform(rows))
        return np.broadcast_to(self.shares, logits.shape), linear, softmax(logits)


def fit_classifier(
    rows: Array,
    labels: Ints,
    n_classes: int,
    held: Bools,
    categorical: Bools | None = None,
    weights: Floats | None = None,
) -> Classifier:
    """Fit the chances of two or more classes, from rows as `Schema.encode` gives them.

    The `held` rows choose the penalty, the number of trees and the mixture, and nothing else, so
    the chances given to them are all but out of sample.
    """
    weights = np.ones(len(labels)) if weights is None else weights / weights.mean()
    counts = np.bincount(labels[~held], weights[~held], n_classes) + 1 / n_classes
    shares, some = counts / counts.sum(), slice(None, None, len(rows) // MAX_LOGISTIC_ROWS + 1)
    design = Design.fit(rows[some], categorical)
    matrix = design.transform(rows[some])
    logistic = fit_logistic(matrix, labels[some], n_classes, held[some], weights[some])
    trees = boost_classes(rows, labels, np.log(shares), categorical, weights=weights, held=held)
    model = Classifier(shares, design, logistic, trees, np.full(3, 1 / 3))
    taken = np.arange(np.count_nonzero(held)), labels[held]
    hits, mixture = np.array([part[taken] for part in model._parts(rows[held])]), model.mixture
    for _ in range(MIXING_ROUNDS):
        # One imaginary row that only the shares explain keeps every chance above zero.
        mixture = mixture * (hits @ (weights[held] / (mixture @ hits))) + [1, 0, 0]
        mixture /= mixture.sum()
    return model._replace(mixture=mixture)
