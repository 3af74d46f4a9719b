"""Rewards from compared segments: P(first wins) = sigmoid(first's sum - second's sum).

A comparison ties many cells together, while the solver wants one target for each. So the two take
turns, as in Douglas-Rachford splitting: the solver fits the targets, and a linear solve over the
comparisons corrects them. The split converges however strongly the cells are tied.

The precision of a target is what the cell's comparisons say of it, when the other cells in each
count as noise.

    reward(x, a) = score(x, a) + e(x, a) - level

The score is that of `RewardModel`, and e belongs to the cell alone. The evidence for the variance
of e is hard to compute where segments dwell in a context, so held-out comparisons choose it. They
also choose a `confidence` that multiplies the log odds of a win, so that chances are calibrated.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize_scalar
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.threads import spans
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import RewardModel
from bmdp_fast.completion.solver.fitting import (
    CAREFUL_TOL,
    HELD_OUT_SHARE,
    Settings,
    blank_model,
    grow,
    held_out_masks,
    reweight,
)
from bmdp_fast.completion.solver.likelihoods import Logistic, Sweep

OVERSHOOT = 1.3  # 2 would be exact for unrelated cells, and 1 is the plain split.
# The next turn moves the targets anyway, so each solve is short and rough.
MAX_SOLVE_STEPS = 20
SOLVE_TOL = 0.2
LONGEST_PULL = 5.0  # In logits. An upset has almost no curvature, and would pull a lone cell far.
FIRST_LEAD_VARIANCE = (
    10.0  # The search starts where the cells' own terms add at most this to a lead.
)
RUNG = 3.0  # The ratio between the variances tried.
RUNGS_DOWN = 5  # By then the cells' own terms add nothing to a lead.
RUNGS_UP = 2  # Beyond that, hardly any comparison is an upset, and the scale means nothing.
LEAST_GAIN = 1.0  # In nats, over all the held-out comparisons.
LOG_CONFIDENCE_SPREAD = 0.5  # A prior that keeps the confidence near one on few comparisons.
STEPS_PER_BLOCK = 50_000  # Each takes a covariance matrix of memory.


def flattening(variances: Floats) -> Floats:
    """Return the k for which a normal lead of mean m and these variances wins sigmoid(k m)."""
    return 1 / np.sqrt(1 + np.pi / 8 * variances)


class Comparisons(Logistic):
    """`design` [pair, cell] counts a cell's steps in the first segment less those in the second."""

    relax = 1.0  # The split overshoots already.

    def __init__(
        self,
        cells: Cells,
        design: sp.csr_array,
        preferred: Floats,
        pair_weights: Floats,
        start: RewardModel,
    ) -> None:
        super().__init__(cells, start)
        self.design, self.squared = design, design.power(2)
        self.transposed, self.squared_transposed = self.design.T, self.squared.T
        self.pair_weights = pair_weights
        # Half a win more, and half a loss, keep every reward finite.
        self.preferred = (preferred * len(preferred) + 0.5) / (len(preferred) + 1)
        self.slopes = np.zeros(len(preferred))
        self.precisions: Floats = np.zeros(len(cells.rows))
        self.rewards = self.fitted.copy()  # The comparisons' side of the split.
        self.effects: Floats = np.zeros(len(cells.rows))
        self._linearise(start.score_variances(cells.rows, cells.columns))

    @property
    def kept(self) -> Floats:
        """The share of the prior variance of each cell's own term that the comparisons leave."""
        return 1 / (1 + self.misfit * self.precisions)

    def update(self, sweep: Sweep, *, learn: bool) -> float:
        change, variances = self._follow(sweep)
        change -= self.effects
        self._linearise(variances)
        change += self.effects
        # Comparisons with no upset let the scale grow for ever, which changes no choice.
        centred = self.rewards - self.rewards.mean()
        change -= change.mean() + centred * (centred @ change) / (centred @ centred + len(change))
        return self._size(change)

    def _linearise(self, variances: Floats) -> None:
        pulls = self.pulls
        self.effects = self.misfit * pulls
        solved, kept = self.fitted + self.effects, self.kept
        spreads = self.squared @ ((self.misfit + variances * kept) * kept)
        leads, flat = self.design @ self.rewards, flattening(spreads)
        for _ in range(2):
            # A comparison is judged by the lead that the others alone would give it.
            chances = expit(flat * (leads - spreads * self.slopes))
            surprises = self.preferred - chances
            own = (
                flat * flat * np.maximum(chances * (1 - chances), np.abs(surprises) / LONGEST_PULL)
            )
            gap = flat * surprises - self.slopes
            self.slopes += np.clip(gap / (1 - spreads * own), -flat, flat)
        self.precisions = self.squared_transposed @ (self.pair_weights * own) + 1e-9
        curvatures = self.pair_weights * own / (1 - spreads * own)
        gaps = self.transposed @ (self.pair_weights * self.slopes) - pulls
        gaps -= self.precisions * (self.rewards - solved)

        scales = self.precisions**-0.5  # They bring the diagonal near one.

        def multiply(scaled: Floats) -> Floats:
            leads = self.design @ (scales * scaled)
            return scales * (self.transposed @ (curvatures * leads)) + scaled

        system = LinearOperator((len(gaps), len(gaps)), multiply, dtype=np.float64)
        moves = scales * cg(system, scales * gaps, rtol=SOLVE_TOL, maxiter=MAX_SOLVE_STEPS)[0]
        distance = np.sqrt(np.average((flat * (self.design @ moves)) ** 2, weights=own))
        self.rewards += (moves / max(distance / self.reach, 1)).clip(-self.reach, self.reach)
        self.targets = solved + pulls / self.precisions + OVERSHOOT * (self.rewards - solved)
        self.weights = (self.precisions * self.kept).astype(np.float32)
        self.total_weight = float(self.weights.sum(dtype=np.float64))


class PreferenceModel(NamedTuple):
    """The model above. For each compared cell, `effects` is the mean of e, and `kept` is the share
    of its prior variance that is left.
    """

    model: RewardModel
    cells: Cells
    effects: Floats
    kept: Floats
    level: float = 0.0
    confidence: float = 1.0

    def _own(self, rows: Ints, columns: Ints) -> tuple[Floats, Floats]:
        positions, found = self.cells.find(rows, columns)
        return self.effects[positions] * found, np.where(found, self.kept[positions], 1.0)

    def rewards(self, rows: Ints, columns: Ints) -> Floats:
        """Return the rewards of cells."""
        scores = self.model.scores(rows, columns) + self._own(rows, columns)[0]
        return scores - self.level

    def variances(self, rows: Ints, columns: Ints) -> Floats:
        """Return the posterior variance of `rewards`."""
        kept, shared = self._own(rows, columns)[1], self.model.score_variances(rows, columns)
        return kept * (self.model.misfit + kept * shared)

    def leads(self, rows: Ints, columns: Ints, design: sp.csr_array) -> tuple[Floats, Floats]:
        """Return the mean and the variance of ``design @ rewards``.

        Cells of one row, or of one column, err together. That cancels between two segments in the
        same context, and adds up along a segment that stays in one.
        """
        model, kept = self.model, self._own(rows, columns)[1]
        variances = design.power(2) @ self.variances(rows, columns)
        step = max(1, STEPS_PER_BLOCK * design.shape[0] // max(design.nnz, 1))
        for own, other, side, opposite in (
            (rows, columns, model.rows, model.columns),
            (columns, rows, model.columns, model.rows),
        ):
            regressors = opposite.regressors()
            for start, stop in spans(design.shape[0], step):
                pairs, cells, counts = sp.find(design[start:stop])
                order = np.lexsort((own[cells], pairs))
                pairs, cells, counts = pairs[order], cells[order], counts[order]
                slopes = regressors[other[cells]] * (counts * kept[cells])[:, None]
                new = (np.diff(pairs, prepend=-1) != 0) | (np.diff(own[cells], prepend=-1) != 0)
                earlier = np.cumsum(slopes, axis=0) - slopes
                earlier -= earlier[np.flatnonzero(new)[np.cumsum(new) - 1]]
                spreads = side.covariances[own[cells[~new]]]
                cross = np.einsum("ci,cij,cj->c", slopes[~new], spreads, earlier[~new])
                variances[start:stop] += 2 * np.bincount(pairs[~new], cross, stop - start)
        return design @ self.rewards(rows, columns), np.maximum(variances, 0)


def _fit(
    cells: Cells,
    design: sp.csr_array,
    preferred: Floats,
    misfit: float,
    settings: Settings,
    seed: int,
    weights: Floats | None = None,
) -> PreferenceModel:
    model = blank_model(cells, settings)._replace(logit_misfit=misfit)
    for side in (model.rows, model.columns):
        side.covariances[:] = misfit / 10
    likelihood = Comparisons(cells, design, preferred, np.ones(len(preferred)), model)
    model = grow(likelihood, model, settings, np.random.default_rng(seed))
    if weights is not None:
        likelihood.pair_weights = weights
        model = reweight(model, likelihood, settings)
    return PreferenceModel(model, cells, likelihood.effects, likelihood.kept)


def _calibrate(leads: Floats, variances: Floats, preferred: Floats) -> tuple[float, float]:
    """Return the least loss of held-out comparisons, and the confidence that gives it."""

    def loss(log_confidence: float) -> float:
        logits = np.exp(log_confidence) * leads * flattening(variances)
        prior = (log_confidence / LOG_CONFIDENCE_SPREAD) ** 2 / 2
        return float(np.logaddexp(0, logits).sum() - preferred @ logits + prior)

    best = minimize_scalar(loss, bounds=(-3, 3), method="bounded", options={"xatol": 1e-3})
    return float(best.fun), float(np.exp(best.x))


def fit_comparisons(
    cells: Cells,
    design: sp.csr_array,
    preferred: Floats,
    weights: Floats | None,
    settings: Settings,
    rng: np.random.Generator,
) -> PreferenceModel:
    """Fit comparisons. `design` [pair, cell] counts the first segment's steps less the second's."""
    # Sorting by content makes the folds, and so the fit, independent of the order of the pairs.
    ties = () if weights is None else (weights,)
    order = np.lexsort((*ties, preferred, design @ rng.random(design.shape[1])))
    design, preferred = design[order], preferred[order]
    seed, splits = (
        int(rng.integers(2**63)),
        list(held_out_masks(len(preferred), HELD_OUT_SHARE, rng)),
    )
    rough = settings._replace(tol=max(settings.tol, CAREFUL_TOL))

    def judge(misfit: float) -> tuple[float, float]:
        parts = [np.empty((3, 0))]
        for held in splits:
            fit = _fit(cells, design[~held], preferred[~held], misfit, rough, seed)
            parts.append(np.array([*fit.leads(*cells[:2], design[held]), preferred[held]]))
        return _calibrate(*np.concatenate(parts, axis=1))

    first = misfit = 1 / max(design.power(2).sum() / len(preferred) / FIRST_LEAD_VARIANCE, 1.0)
    loss, confidence = judge(misfit)
    for ratio, n_rungs in ((1 / RUNG, RUNGS_DOWN), (RUNG, RUNGS_UP)):
        for _ in range(n_rungs):
            trial = judge(misfit * ratio)
            if trial[0] > loss - LEAST_GAIN:
                break
            misfit, (loss, confidence) = misfit * ratio, trial
        if misfit != first:
            break
    weights = None if weights is None else weights[order]
    found = _fit(cells, design, preferred, misfit, settings, seed, weights)
    # Segments of equal lengths say nothing of the level, which is then put at zero.
    level = 0.0 if design.sum(axis=1).any() else float(found.rewards(*cells[:2]).mean())
    return found._replace(level=level, confidence=confidence)
