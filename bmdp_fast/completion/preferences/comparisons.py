"""Rewards from compared segments: P(first wins) = sigmoid(first's sum - second's sum).

A comparison ties many cells together, while the solver wants one target for each. So the two take
turns, as in Douglas-Rachford splitting: the solver fits the targets, and a linear solve over the
comparisons corrects them. The split converges however strongly the cells are tied.

The precision of a target is what the cell's comparisons say of it, when the other cells in each
count as noise.

    reward(x, a) = score(x, a) + e(x, a) - level

The score is that of `RewardModel`, and e belongs to the cell alone. The evidence for the variance
of e is hard to compute where segments dwell in a context, so held-out comparisons choose it. They
also choose a `confidence` that multiplies the log odds of a win, so that chances are calibrated,
and say whether the first position has an `advantage`, which is then added to every lead.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize_scalar
from scipy.sparse.csgraph import connected_components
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
CLEAR_ADVANTAGE = 2.5  # Standard errors. One fair log in a hundred shows as much.
# The variance of a group's unknown level, over that of the rewards. Two leagues that never met may
# then lie twice as far apart as the teams of one.
LEVEL_VARIANCE = 2.0
STEPS_PER_BLOCK = 50_000  # Each takes a covariance matrix of memory.


def flattening(variances: Floats) -> Floats:
    """Return the k for which a normal lead of mean m and these variances wins sigmoid(k m)."""
    return 1 / np.sqrt(1 + np.pi / 8 * variances)


class Comparisons(Logistic):
    """`design` [pair, cell] counts a cell's steps in the first segment less those in the second.

    If the comparisons are `sided`, the first position's advantage is learned too.
    """

    relax = 1.0  # The split overshoots already.

    def __init__(
        self,
        cells: Cells,
        design: sp.csr_array,
        preferred: Floats,
        pair_weights: Floats,
        start: RewardModel,
        *,
        sided: bool,
    ) -> None:
        super().__init__(cells, start)
        self.sided, self.advantage = sided, 0.0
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
        advantage = self.advantage
        self._linearise(variances)
        change += self.effects
        # Comparisons with no upset let the scale grow for ever, which changes no choice.
        centred = self.rewards - self.rewards.mean()
        change -= change.mean() + centred * (centred @ change) / (centred @ centred + len(change))
        return max(self._size(change), abs(self.advantage - advantage))

    def _linearise(self, variances: Floats) -> None:
        pulls = self.pulls
        self.effects = self.misfit * pulls
        solved, kept = self.fitted + self.effects, self.kept
        spreads = self.squared @ ((self.misfit + variances * kept) * kept)
        leads, flat = self.design @ self.rewards + self.advantage, flattening(spreads)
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
        slopes = self.pair_weights * self.slopes
        if self.sided:  # A Newton step, under a standard normal prior.
            step = float((slopes.sum() - self.advantage) / (curvatures.sum() + 1))
            self.advantage += step
            slopes -= step * curvatures
        gaps = self.transposed @ slopes - pulls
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


class Groups(NamedTuple):
    """For each context and each action, the group that chains of comparisons join it to.

    Nothing is known of one group's level beside another's, and `variance` is that of each level.
    """

    rows: Ints
    columns: Ints
    variance: float

    def variances(self, rows: Ints, columns: Ints, cells: Cells) -> Floats:
        """Return the variance of cells' levels about the mean level of the compared `cells`."""
        total = np.zeros(len(rows))
        for groups, codes, compared in (
            (self.rows, rows, cells.rows),
            (self.columns, columns, cells.columns),
        ):
            shares = np.bincount(groups[compared], minlength=len(groups)) / len(compared)
            total += 1 - 2 * shares[groups[codes]] + shares @ shares
        return self.variance * total

    def lead_variances(self, rows: Ints, columns: Ints, design: sp.csr_array) -> Floats:
        """Return what the levels add to the variance of leads. Within a group they cancel."""
        sides = (self.rows, rows), (self.columns, columns)
        nets = [_net_counts(design, groups[codes], len(groups)) for groups, codes in sides]
        return self.variance * (nets[0].power(2).sum(axis=1) + nets[1].power(2).sum(axis=1))


def _net_counts(design: sp.csr_array, codes: Ints, size: int) -> sp.csr_array:
    """Return [pair, code]: the first segment's steps less the second's, given each cell's code."""
    cells = np.arange(len(codes))
    return design @ sp.csr_array((np.ones(len(codes)), (cells, codes)), shape=(len(codes), size))


def _linked(design: sp.csr_array, codes: Ints, size: int) -> Ints:
    """Return a group for each id of one side. One that was never compared joins the largest."""
    net = abs(_net_counts(design, codes, size))
    graph = sp.block_array([[None, net.T], [net, None]])
    groups = connected_components(graph, directed=False)[1][:size]
    groups[np.bincount(codes, minlength=size) == 0] = np.bincount(groups[codes]).argmax()
    return np.unique(groups, return_inverse=True)[1].astype(np.int32)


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
    advantage: float = 0.0
    groups: Groups | None = None

    def _own(self, rows: Ints, columns: Ints) -> tuple[Floats, Floats]:
        positions, found = self.cells.find(rows, columns)
        return self.effects[positions] * found, np.where(found, self.kept[positions], 1.0)

    def rewards(self, rows: Ints, columns: Ints) -> Floats:
        """Return the rewards of cells."""
        scores = self.model.scores(rows, columns) + self._own(rows, columns)[0]
        return scores - self.level

    def variances(self, rows: Ints, columns: Ints) -> Floats:
        """Return the posterior variance of `rewards`."""
        variances = self._variances_in_groups(rows, columns)
        if self.groups is not None:
            variances += self.groups.variances(rows, columns, self.cells)
        return variances

    def _variances_in_groups(self, rows: Ints, columns: Ints) -> Floats:
        kept, shared = self._own(rows, columns)[1], self.model.score_variances(rows, columns)
        return kept * (self.model.misfit + kept * shared)

    def leads(self, rows: Ints, columns: Ints, design: sp.csr_array) -> tuple[Floats, Floats]:
        """Return the mean and the variance of ``design @ rewards + advantage``.

        Cells of one row, or of one column, err together. That cancels between two segments in the
        same context, and adds up along a segment that stays in one.
        """
        model, kept = self.model, self._own(rows, columns)[1]
        variances = design.power(2) @ self._variances_in_groups(rows, columns)
        if self.groups is not None:
            variances += self.groups.lead_variances(rows, columns, design)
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
        return design @ self.rewards(rows, columns) + self.advantage, np.maximum(variances, 0)


def _fit(
    cells: Cells,
    design: sp.csr_array,
    preferred: Floats,
    misfit: float,
    settings: Settings,
    seed: int,
    weights: Floats | None = None,
    *,
    sided: bool,
) -> PreferenceModel:
    model = blank_model(cells, settings)._replace(logit_misfit=misfit)
    for side in (model.rows, model.columns):
        side.covariances[:] = misfit / 10
    likelihood = Comparisons(cells, design, preferred, np.ones(len(preferred)), model, sided=sided)
    model = grow(likelihood, model, settings, np.random.default_rng(seed))
    if weights is not None:
        likelihood.pair_weights = weights
        model = reweight(model, likelihood, settings)
    return PreferenceModel(
        model, cells, likelihood.effects, likelihood.kept, advantage=likelihood.advantage
    )


def _calibrate(leads: Floats, variances: Floats, preferred: Floats) -> tuple[float, float]:
    """Return the least loss of held-out comparisons, and the confidence that gives it."""

    def loss(log_confidence: float) -> float:
        logits = np.exp(log_confidence) * leads * flattening(variances)
        prior = (log_confidence / LOG_CONFIDENCE_SPREAD) ** 2 / 2
        return float(np.logaddexp(0, logits).sum() - preferred @ logits + prior)

    best = minimize_scalar(loss, bounds=(-3, 3), method="bounded", options={"xatol": 1e-3})
    return float(best.fun), float(np.exp(best.x))


def _is_sided(leads: Floats, variances: Floats, preferred: Floats) -> bool:
    """Tell whether one position wins held-out comparisons more often than its rewards explain."""
    # Where one position never loses, the pairs were written down as winner and loser.
    if not ((preferred > 0.5).any() and (preferred < 0.5).any()):
        return False
    confidence = _calibrate(leads, variances, preferred)[1]
    surprises = preferred - expit(confidence * leads * flattening(variances))
    return bool(abs(surprises.sum()) > CLEAR_ADVANTAGE * np.linalg.norm(surprises))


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

    def held_out(misfit: float, *, sided: bool) -> Floats:
        """Return the held-out comparisons' leads, the variances of those, and their results."""
        parts = [np.empty((3, 0))]
        for held in splits:
            fit = _fit(cells, design[~held], preferred[~held], misfit, rough, seed, sided=sided)
            parts.append(np.array([*fit.leads(*cells[:2], design[held]), preferred[held]]))
        return np.concatenate(parts, axis=1)

    first = misfit = 1 / max(design.power(2).sum() / len(preferred) / FIRST_LEAD_VARIANCE, 1.0)
    fair = held_out(misfit, sided=False)
    sided = _is_sided(*fair)
    loss, confidence = _calibrate(*(held_out(misfit, sided=True) if sided else fair))
    for ratio, n_rungs in ((1 / RUNG, RUNGS_DOWN), (RUNG, RUNGS_UP)):
        for _ in range(n_rungs):
            trial = _calibrate(*held_out(misfit * ratio, sided=sided))
            if trial[0] > loss - LEAST_GAIN:
                break
            misfit, (loss, confidence) = misfit * ratio, trial
        if misfit != first:
            break
    weights = None if weights is None else weights[order]
    found = _fit(cells, design, preferred, misfit, settings, seed, weights, sided=sided)
    # Segments of equal lengths say nothing of the level, which is then put at zero.
    rewards = found.rewards(cells.rows, cells.columns)
    level = 0.0 if design.sum(axis=1).any() else float(rewards.mean())
    spread = float(rewards.var() + found.variances(cells.rows, cells.columns).mean())
    rows, columns = (_linked(design, *side) for side in zip(cells[:2], settings.shape, strict=True))
    groups = Groups(rows, columns, LEVEL_VARIANCE * spread)
    return found._replace(level=level, confidence=confidence, groups=groups)
