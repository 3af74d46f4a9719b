"""Cautious fitted values: each action's worth, as a function of the raw observation.

Boosted trees find the regions that matter to the value, and a few more for each action find where
it differs from the others. Their leaves and some linear terms form a basis, in which

    Q(x, a) = basis(x) . shared + (1 - chance(a | x)) * basis(x) . own[a]

The first part is the worth of the behaviour's own choice. The second vanishes where the behaviour
always takes the action, so it learns from the steps that had an alternative, as in Robinson's
decomposition. Both are ridge regressions. Each action's own part is shrunk by as much as its
marginal likelihood asks, so an action that the log knows little of is worth what the usual one is.
With the basis fixed, a Bellman backup costs a few sparse products, and is repeated until the values
settle. The trees are then grown again towards those values.

A backup follows the logged episode for as long as it agrees with the policy, as in Watkins's
Q(lambda), so that less rests on the basis being right at every step. It also expects the
policy to slip now and then, and act as the behaviour does. A policy that is sure to recover sees no
difference between its safe actions, and so drifts to the edge of what the log shows.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import cho_factor, cho_solve
from scipy.linalg.lapack import dtbtrs

from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast._support.threads import spans, stop_if_cancelled
from bmdp_fast.regression.trees import Trees, boost_means, join_trees, no_trees

# Small trees, since the ridge regression refits their leaves and its cost is the square of those.
SHARED_TREES: dict[str, Any] = {"n_rounds": 30, "n_leaves": 8, "rate": 0.15}
OWN_TREES: dict[str, Any] = {"n_rounds": 10, "n_leaves": 4, "rate": 0.2}
# What a split must explain, in variances of a step: about what the best of many idle ones does.
MIN_GAIN = 10.0
SHARED_RIDGE = 20.0  # In steps. More leaves part of the value to the actions' own terms.
OWN_RIDGES = np.geomspace(10, 1e5, 13)  # From a light penalty to one that leaves nothing.
CONSTANT = 10.0  # The constant term, which is large so that the ridges hardly shrink it.
LEEWAY = 0.1  # A step with less chance of another action would count for under a hundredth.
TRACE = 0.7  # The lambda of Q(lambda). Less loses long tasks, and more adds noise.
MAX_BACKUPS = 100  # With the trace, they see a few hundred steps ahead.
# The values look at most this many of the log's mean times to an ending ahead, within these limits.
# Further out every safe action looks alike, and the backups do not settle.
LIFETIMES, LOOK_AHEAD = 3, (30, 1000)
SETTLED = 0.01  # Of the deviation of a step. Backups stop when the values move by less.
BATCH = 4096  # Rows whose basis is dense at a time.


class Transitions(NamedTuple):
    """Steps in order. Each leads from one of `rows` to the next row, unless it `ends`."""

    rows: Ints
    actions: Ints
    rewards: Floats
    ends: Bools

    def accumulate(self, terms: Floats, factors: Floats) -> Floats:
        """Solve ``sums[t] = terms[t] + factors[t] * sums[t + 1]`` within each episode."""
        bands = np.ones((2, len(terms)), order="F")
        bands[0, 1:] = -factors[:-1] * (np.diff(self.rows) == 1)
        return dtbtrs(bands, terms.astype(np.float64), diag="U")[0]


class Rows(NamedTuple):
    """What is known at each row of a log.

    Attributes
    ----------
    columns, categorical : what the trees see.
    terms : the linear terms.
    chances : the behaviour's, [row, action].
    errors : a markdown [row, action] in deviations of a step, which is backed up with the values.
    charges : a markdown in rewards, which only sways the choice.
    slip : the share of its later decisions that the policy is expected to leave to the behaviour.
    """

    columns: Floats
    categorical: Bools | None
    terms: Floats
    chances: Floats
    errors: Floats
    charges: Floats
    slip: float


class FittedValues(NamedTuple):
    """The values of the actions.

    Attributes
    ----------
    shared, own : the trees of all actions, and those that belong to one of the `owners` each.
    weights : [stage, term, 1 + action], for the linear terms, a constant and the shared leaves.
        The shared part comes first.
    own_weights : [stage, leaf], for the leaves of `own`.
    deviation : of a step's reward and what follows it, about the fit.
    """

    shared: Trees
    own: Trees
    owners: Ints
    weights: Floats
    own_weights: Floats
    deviation: float

    def __call__(self, columns: Floats, terms: Floats, chances: Floats, step: int) -> Floats:
        """Return the values [row, action], given the behaviour's `chances`."""
        stage, width = step if len(self.weights) > 1 else 0, terms.shape[1]
        weights = self.weights[stage]
        parts = terms @ weights[:width] + CONSTANT * weights[width]
        parts += weights[width + 1 + self.shared.leaves(columns)].sum(axis=1)
        owned = (self.owners[:, None] == np.arange(chances.shape[1])).astype(np.float32)
        own = parts[:, 1:] + self.own_weights[stage, self.own.leaves(columns)] @ owned
        return parts[:, :1] + (1 - chances) * own


class _Block(NamedTuple):
    """One action's steps, and their ridge regression in its eigenvectors, for each penalty."""

    members: Ints
    terms: Floats
    by_leaf: sp.csc_array
    leeway: Floats
    axes: Floats
    inverses: Floats
    costs: Floats

    def fit(self, misses: Floats) -> Floats:
        """Return the weights under the penalty that has the highest marginal likelihood."""
        scaled = self.leeway * misses
        moments = (
            np.append(np.einsum("i,ij", scaled, self.terms), self.by_leaf @ scaled) @ self.axes
        )
        left = np.maximum(np.square(misses).sum() - self.inverses @ moments**2, 1e-300)
        best = np.argmin(len(misses) * np.log(left) + self.costs)
        return (self.axes @ (moments * self.inverses[best])).astype(np.float32)


class _Basis:
    """The basis at every row of a log, and the ridge regressions on its steps."""

    def __init__(self, rows: Rows, steps: Transitions, shared: Trees, own: list[Trees]) -> None:
        n_rows, n_actions = rows.chances.shape
        self.steps, self.shared, self.own = steps, shared, join_trees(own)
        self.owners = np.repeat(np.arange(n_actions, dtype=np.int32), [len(t.roots) for t in own])
        self.terms = np.hstack([rows.terms, np.full((n_rows, 1), CONSTANT)], dtype=np.float32)
        self.leaves = _indicators(shared.leaves(rows.columns), len(shared.values))
        self.leeway = (1 - rows.chances).astype(np.float32)
        # Row x * n_actions + a has the leaves that x reaches in the trees of action a.
        sizes = np.tile(np.bincount(self.owners, minlength=n_actions), n_rows)
        indices = self.own.leaves(rows.columns).ravel()
        starts = np.append(0, np.cumsum(sizes)).astype(np.int32)
        parts = np.ones(len(indices), np.float32), indices, starts
        self.own_leaves = sp.csr_array(parts, shape=(len(sizes), len(self.own.values)))
        gram = _gram(self.terms[steps.rows], self.leaves[steps.rows], np.ones(len(steps.rows)))
        self.factor = cho_factor(gram + SHARED_RIDGE * np.eye(len(gram)))
        bounds = np.cumsum([0, *(len(trees.values) for trees in own)])
        self.blocks = [self._block(a, slice(*bounds[a : a + 2])) for a in range(n_actions)]
        self.by_leaf = self.leaves.T

    def _block(self, action: int, own_leaves: slice) -> _Block:
        members = np.flatnonzero(self.steps.actions == action)
        rows = self.steps.rows[members]
        own = self.own_leaves[rows * self.leeway.shape[1] + action][:, own_leaves]
        terms, leaves = self.terms[rows], sp.hstack([self.leaves[rows], own], format="csr")
        leeway = self.leeway[rows, action]
        spectrum, axes = np.linalg.eigh(_gram(terms, leaves, leeway))
        spectrum = np.maximum(spectrum, 0)
        costs = np.log1p(spectrum / OWN_RIDGES[:, None]).sum(axis=1)
        inverses = 1 / (spectrum + OWN_RIDGES[:, None])
        return _Block(members, terms, leaves.T, leeway, axes, inverses, costs)

    def fit(self, targets: Floats) -> tuple[Floats, Floats, Floats]:
        """Fit a target for each step. Return the weights, the own ones, and Q [row, action]."""
        mean, width, rows = targets.mean(), self.terms.shape[1], self.steps.rows
        spread = np.zeros(len(self.terms), np.float32)
        spread[rows] = targets - mean
        # OpenBLAS can flag an invalid value for nothing, in a float32 matrix times a vector.
        moments = np.append(np.einsum("i,ij", spread, self.terms), self.by_leaf @ spread)
        shared = cho_solve(self.factor, moments, check_finite=False).astype(np.float32)
        usual = np.einsum("ij,j", self.terms, shared[:width]) + self.leaves @ shared[width:]
        misses = (spread - usual)[rows]
        own = [block.fit(misses[block.members]) for block in self.blocks]
        weights = np.column_stack([part[: len(shared)] for part in own])
        own_weights = np.concatenate([part[len(shared) :] for part in own])
        values = self.terms @ weights[:width]
        values += self.leaves @ weights[width:]
        values += (self.own_leaves @ own_weights).reshape(values.shape)
        values *= self.leeway
        values += usual[:, None] + np.float32(mean)
        shared[width - 1] += mean / CONSTANT
        return np.column_stack([shared, weights]), own_weights, values


def _indicators(leaves: Ints, size: int) -> sp.csr_array:
    starts = np.arange(len(leaves) + 1, dtype=np.int32) * leaves.shape[1]
    parts = np.ones(leaves.size, np.float32), leaves.ravel(), starts
    return sp.csr_array(parts, shape=(len(leaves), size))


def _gram(dense: Floats, sparse: sp.csr_array, scales: Floats) -> Floats:
    gram = np.zeros((dense.shape[1] + sparse.shape[1],) * 2)
    for start, stop in spans(len(dense), BATCH):
        rows = np.hstack([dense[start:stop], sparse[start:stop].toarray()])
        rows *= scales[start:stop, None]
        gram += rows.T @ rows
    return gram


class _Backups:
    """Value iteration on the steps of a log, in whichever basis it is given."""

    def __init__(self, rows: Rows, steps: Transitions, discount: float) -> None:
        self.steps, self.onward = steps, discount * ~steps.ends
        self.errors, self.charges = rows.errors.astype(np.float32), rows.charges.astype(np.float32)
        habits = rows.chances * np.isfinite(rows.charges)
        self.slips = (rows.slip * habits / habits.sum(axis=1, keepdims=True)).astype(np.float32)
        self.kept, self.span = 1 - rows.slip, 1 / (1 - discount)
        going, ending = steps.rewards[~steps.ends], steps.rewards[steps.ends]
        self.paid = [np.array([p.min(), p.max()]) if len(p) else None for p in (going, ending)]
        # The first targets are the logged returns, with the mean one after an episode is cut off.
        usual = steps.rewards.mean() / max(1 - self.onward.mean(), 1 / len(steps.rows))
        gaps = steps.rewards + (self.onward - 1) * usual
        self.targets = usual + steps.accumulate(gaps, self.onward * TRACE)
        self.one_step = self.targets
        self.values: Floats = np.zeros(len(rows.errors), np.float32)
        self.deviation = 0.0
        self.agreed: Bools = np.zeros(len(steps.rows), bool)  # Of the step after each.

    def _bounds(self, span: float) -> tuple[float, float]:
        """Return the least and the most that the logged rewards allow."""
        going, ending = self.paid
        options = [] if ending is None else [ending]
        if going is not None:
            options += [span * going, *((span - 1) * going + option for option in options)]
        return np.min(options), np.max(options)

    def _look(self, found: Floats, span: float) -> Floats:
        """Choose at every row by the values `found`. Return those of the logged actions."""
        stop_if_cancelled()
        steps = self.steps
        taken = found[steps.rows, steps.actions]
        self.deviation = float(np.std(self.one_step - taken))
        found -= self.deviation * self.errors
        choices = (found - self.charges).argmax(axis=1)
        values = self.kept * found[np.arange(len(found)), choices]
        self.values = (values + np.einsum("xa,xa->x", found, self.slips)).clip(*self._bounds(span))
        self.agreed = np.append((choices[steps.rows] == steps.actions)[1:], False)
        self.agreed[:-1] &= np.diff(steps.rows) == 1
        self.one_step = steps.rewards + self.onward * self.values[steps.rows + 1]
        return taken.clip(*self._bounds(span))

    def settle(self, basis: _Basis, most: int) -> list[tuple[Floats, Floats]]:
        """Back up until the values settle, and return the weights of the one stage."""
        for _ in range(most if self.onward.any() else 1):
            before, (weights, own_weights, found) = self.values, basis.fit(self.targets)
            taken = self._look(found, self.span)
            factors = TRACE * self.onward * self.agreed
            self.targets = taken + self.steps.accumulate(self.one_step - taken, factors)
            if np.std(self.values - before) <= SETTLED * self.deviation:
                break
        return [(weights, own_weights)]

    def induct(self, basis: _Basis, horizon: int, discount: float) -> list[tuple[Floats, Floats]]:
        """Return the weights of each stage of a horizon."""
        self.onward = discount * ~self.steps.ends
        self.one_step = targets = self.steps.rewards
        stages, span = [], 0.0
        for _ in range(horizon):
            weights, own_weights, found = basis.fit(targets)
            stages.append((weights, own_weights))
            span = 1 + discount * span
            later = np.roll(targets - self._look(found, span), -1)
            targets = self.one_step + TRACE * self.onward * self.agreed * later
        return stages[::-1]


def fit_values(
    rows: Rows, steps: Transitions, horizon: int | None, discount: float
) -> tuple[FittedValues, float]:
    """Fit the values of the policy that takes the best action once each is marked down.

    Beside them comes their mean at the start of an episode.
    """
    starts = steps.rows[np.diff(steps.rows, prepend=-2) != 1]
    lifetime = len(steps.rows) / np.count_nonzero(steps.ends) if steps.ends.any() else np.inf
    ahead = min(horizon or np.inf, float(np.clip(LIFETIMES * lifetime, *LOOK_AHEAD)))
    working = min(discount, 1 - 1 / ahead)
    backups, columns = _Backups(rows, steps, working), rows.columns[steps.rows]
    leeway, coded = 1 - rows.chances[steps.rows, steps.actions], rows.categorical

    def grow(*, own_trees: bool) -> _Basis:
        least = MIN_GAIN * backups.deviation**2
        shared = boost_means(columns, backups.one_step, coded, min_gain=least, **SHARED_TREES)
        misses = backups.one_step - shared.predict(columns)[:, 0]
        gaps = misses / np.maximum(leeway, LEEWAY)
        own = [no_trees(columns.shape[1])] * rows.chances.shape[1]
        for action in np.unique(steps.actions[leeway > LEEWAY]) if own_trees else []:
            at = (steps.actions == action) & (leeway > LEEWAY)
            weights, least = leeway[at] ** 2, MIN_GAIN * np.square(misses[at]).mean()
            own[action] = boost_means(
                columns[at], gaps[at], coded, weights=weights, min_gain=least, **OWN_TREES
            )
        return _Basis(rows, steps, shared, own)

    if backups.onward.any():
        backups.settle(grow(own_trees=False), min(int(1 / (1 - working)), MAX_BACKUPS // 2))
    basis = grow(own_trees=True)
    if horizon is None:
        stages = backups.settle(basis, min(int(2 / (1 - working)), MAX_BACKUPS))
    else:
        stages = backups.induct(basis, horizon, discount)
    weights, own_weights = map(np.array, zip(*stages, strict=True))
    found = FittedValues(
        basis.shared, basis.own, basis.owners, weights, own_weights, backups.deviation
    )
    return found, float(backups.values[starts].mean())
