"""The judge's model of a task on features: fitted Q evaluation, linear in the leaves of trees.

Boosted trees find the regions of observations and actions that matter to the value. With their
leaves and some linear terms as the basis, the fixed point of fitted Q evaluation is one linear
system, and its transpose gives the weight of each decision in the policy's value.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import expit, logit

from bmdp_fast._kernels.moments import add_products
from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.threads import spans
from bmdp_fast.data.trajectories import Trajectories
from bmdp_fast.evaluation.decisions import Choices, Decisions, Policy
from bmdp_fast.evaluation.overlap import Habits, Overlap, find_overlap
from bmdp_fast.evaluation.valuation import Valuation
from bmdp_fast.planning.rewards import return_range
from bmdp_fast.regression.classifier import fit_classifier
from bmdp_fast.regression.design import Design
from bmdp_fast.regression.trees import Trees, boost_classes, boost_means

MAX_ROWS = 100_000  # Decisions that each model is fitted to. All the held-out ones correct it.
BATCH = 2**14  # Decisions whose basis is in memory at a time.
MAX_COLUMNS = 128  # More, such as pixels, give way to their principal components.
COMPONENTS = 32
MAX_SLOPES = 400  # Linear terms by action. Beyond this many, the actions share theirs.
DRAWS = 8  # Actions that stand for a random policy's choice at each row.
N_TREES, RATE = 24, 0.3  # The linear system costs the square of their number.
RIDGE = 30.0  # In decisions. More makes the values too modest, and less the weights noisy.
NEAR = 0.5  # A continuous action agrees within this many of the logged actions' deviations.


class _Moves(NamedTuple):
    """A policy's `actions` [row, draw] or [row, 1, dimension], and their `chances` [row, draw]."""

    actions: Array
    chances: Floats


class _Basis(NamedTuple):
    """Sparse rows of equal length: the `columns` of their entries, and their `values`."""

    columns: Ints
    values: Floats

    def times(self, coefficients: Floats, stages: Ints | int = 0) -> Floats:
        """Multiply each row by one of the rows of `coefficients`."""
        chosen = coefficients[np.reshape(stages, (-1, 1)), self.columns]
        return np.einsum("ij,ij->i", chosen, self.values)


class _Solution(NamedTuple):
    """Coefficients of Q at each step, of its mean over steps now and next, and of the weights."""

    stages: Floats
    means: Floats
    weights: Floats


class FeatureModel:
    """Models of a log of `Trajectories`, each fitted without one fold."""

    def __init__(self, decisions: Decisions, log: Trajectories) -> None:
        self.decisions, self.log, self.steps = decisions, log, decisions.steps
        self.extremes = return_range(self.steps)
        self.sample = _some(np.ones(len(decisions.times), bool))
        self.table = log.observations.reshape(len(log.observations), -1)
        self.categorical = np.zeros(self.table.shape[1], bool)
        if log.schema is not None:
            self.categorical = log.schema.categorical
        if self.table.shape[1] > MAX_COLUMNS:
            self.table, self.categorical = self._components(), np.zeros(COMPONENTS, bool)
        self.design = Design.fit(self.table[self.steps.sources[self.sample]], self.categorical)
        self.filled, self.rewards, self.revealing = self._rewards()

    def _components(self) -> Floats:
        rows = self.table[self.steps.sources[self.sample[:: len(self.sample) // 2000 + 1]]]
        design = Design.fit(rows, self.categorical)
        axes = np.linalg.svd(design.transform(rows), full_matrices=False)[2][:COMPONENTS]
        axes = np.pad(axes, ((0, COMPONENTS - len(axes)), (0, 0))).T
        parts = spans(len(self.table), 2**22 // len(axes.T) // design.n_columns + 1)
        return np.vstack([design.transform(self.table[slice(*part)]) @ axes for part in parts])

    def _rewards(self) -> tuple[Floats, Floats, Floats]:
        """Return the rewards with hidden ones predicted, and unbiased stand-ins for them all."""
        steps, doses = self.steps, self.decisions.doses
        if (shown := ~np.isnan(steps.rewards)).all():
            return steps.rewards, steps.rewards, np.ones(len(shown))
        actions = steps.actions if doses is None else doses
        columns = np.column_stack([self.table[steps.sources], steps.endings, actions])
        coded = np.r_[self.categorical, False, [doses is None] * (actions.size // len(actions))]
        seen, rows, held = _some(shown), self.sample, np.arange(len(shown)) % 4 == 1
        held[np.argmax(shown)] = False
        trees = boost_means(columns[seen], steps.rewards[seen], coded, held=held[seen])
        predicted, usual = trees.predict(columns)[:, 0], np.array([0, logit(shown.mean())])
        trees = boost_classes(columns[rows], shown[rows], usual, coded, held=held[rows])
        chances = expit(usual[1] + trees.predict(columns)[:, 0])
        surprises = np.where(shown, steps.rewards - predicted, 0)
        return predicted + surprises, predicted + surprises / chances, chances

    @cached_property
    def _habits(self) -> Floats:
        """The behaviour's chances [held-out decision, action], from the other folds."""
        decisions, steps = self.decisions, self.steps
        found = np.full((len(decisions.rows), decisions.n_actions), 1 / decisions.n_actions)
        if decisions.n_actions == 1 or not np.isnan(steps.probabilities).any():
            return found
        for part in range(min(decisions.n_folds, 3)):
            own = (decisions.step_folds % 3 == part) & (decisions.step_folds >= 0)
            rows = _some(~own)
            held = np.arange(len(rows)) % 5 == 1
            table, actions = self.table[steps.sources[rows]], steps.actions[rows]
            model = fit_classifier(table, actions, decisions.n_actions, held, self.categorical)
            places = np.flatnonzero(own[decisions.rows])
            for batch in _batches(places):
                found[batch] = model.predict_proba(self.table[decisions.held.sources[batch]])
        return found

    def assess(self, policies: Sequence[Policy], final: Policy | None) -> tuple[Overlap, Valuation]:
        """Value a policy for each fold, and compare them with the one that they stand for."""
        decisions, held = self.decisions, self.decisions.held
        moves, timed = self._play(policies)
        actions, chances = (part[held.sources] for part in moves)
        everywhere = np.arange(len(actions))
        if (doses := decisions.doses) is None:
            favourites = actions[everywhere, chances.argmax(axis=1)]
            taken = np.sum(chances * (actions == held.actions[:, None]), axis=1)
            choices = Choices(favourites, favourites == held.actions, taken)
            habits = self._habits[everywhere, held.actions], self._habits[everywhere, favourites]
        else:
            offsets = (doses[decisions.rows] - actions[:, 0]) / self._dose_scales
            near = np.mean(offsets**2, axis=1) <= NEAR**2
            choices = Choices(np.zeros(len(near), np.int32), near, near * 1.0)
            habits = (np.full(len(near), 0.5),) * 2
        known = Habits(*habits, self.table[held.sources], self.categorical)
        overlap = find_overlap(decisions, choices, known)
        other = None if final is None else self._play([final])[0]
        return overlap, _Evaluation(self, moves, timed).run(overlap, other)

    @cached_property
    def behaviour(self) -> Valuation:
        """The behaviour's valuation, for which Q(x, a) is V(x)."""
        return _Evaluation(self, None, timed=False).run(None, None)

    @cached_property
    def _dose_scales(self) -> Floats:
        assert self.decisions.doses is not None
        scales = self.decisions.doses.std(axis=0)
        return np.where(scales > 0, scales, 1)

    def _play(self, policies: Sequence[Policy]) -> tuple[_Moves, bool]:
        """Ask each fold's policy about that fold's rows. Tell if the step changed an answer."""
        log, horizon = self.log, self.decisions.horizon
        one = all(policy is policies[0] for policy in policies)
        owners = np.maximum(self.decisions.row_folds, 0) * (not one)
        times = np.arange(len(owners)) - np.repeat(log.offsets[:-1], log.lengths)
        times = np.minimum(times, (horizon or 1) - 1)
        asked = np.unique(np.r_[self.steps.sources, self.steps.sources[~self.steps.endings] + 1])
        asked = asked[np.lexsort((times[asked], owners[asked]))]
        cuts = np.flatnonzero(np.diff(times[asked]) | np.diff(owners[asked])) + 1
        answers, timed = [], False
        for group in np.split(asked, cuts):
            policy, step = policies[owners[group[0]]], int(times[group[0]])
            for rows in _batches(group):
                answers.append(policy(log.observations[rows], step))
                if step and not timed:
                    timed = not np.array_equal(answers[-1], policy(log.observations[rows], 0))
        moves = self._moves(answers)
        places = np.zeros(len(owners), np.int64)
        places[asked] = np.arange(len(asked))
        return _Moves(moves.actions[places], moves.chances[places]), timed

    def _moves(self, answers: list[Array]) -> _Moves:
        if self.decisions.doses is not None or all(answer.ndim == 1 for answer in answers):
            actions = np.concatenate(answers)
            shape = (len(actions), 1) if self.decisions.doses is None else (len(actions), 1, -1)
            return _Moves(actions.reshape(shape), np.ones((len(actions), 1)))
        codes = np.arange(self.decisions.n_actions)
        chances = np.vstack([a if a.ndim == 2 else a[:, None] == codes for a in answers]) * 1.0
        if (most := np.count_nonzero(chances, axis=1).max()) <= DRAWS:
            actions = np.argsort(-chances, axis=1, kind="stable")[:, :most]
            return _Moves(actions, np.take_along_axis(chances, actions, axis=1))
        # Systematic sampling gives each action its own chance on average.
        shifts = np.random.default_rng(0).random(len(self.table))[:, None]
        ends = np.ceil(DRAWS * np.cumsum(chances, axis=1) - shifts[: len(chances)]).clip(0, DRAWS)
        ends[:, -1] = DRAWS
        counts = np.diff(ends, axis=1, prepend=0).astype(np.int64)
        actions = np.repeat(np.tile(codes, len(counts)), counts.ravel()).reshape(-1, DRAWS)
        return _Moves(actions, np.full(actions.shape, 1 / DRAWS))


class _Evaluation:
    """Fitted Q evaluation of one policy, given by its `moves`. None is the behaviour."""

    def __init__(self, model: FeatureModel, moves: _Moves | None, timed: bool) -> None:
        self.model, self.moves, decisions = model, moves, model.decisions
        self.decisions, self.steps, self.discount = decisions, model.steps, decisions.discount
        # Where episodes are cut off, the steps that come later have no data of their own.
        self.timed = timed or not (decisions.cut_off.any() or decisions.horizon)
        self.onward = self.discount * ~self.steps.endings
        self.logged = self.steps.actions if decisions.doses is None else decisions.doses
        self.by_action = moves is not None and decisions.doses is None
        self.n_slopes = model.design.n_outputs + 1
        self.sloped = self.by_action and self.n_slopes * decisions.n_actions <= MAX_SLOPES

    def run(self, overlap: Overlap | None, final: _Moves | None) -> Valuation:
        decisions, model, discount = self.decisions, self.model, self.discount
        centre = float(np.mean(model.filled))
        returns = _returns(model.filled - centre * (self.onward > 0), self.onward, decisions.times)
        rows = model.sample
        trees = self._grow(rows, returns[rows])
        pilot = self._solve(trees, rows)
        targets = np.zeros(len(returns))

        parts = np.zeros((7, len(decisions.rows)))
        values, expected, later, gaps, weights, onward, surplus = parts
        last = (decisions.horizon or 1) - 1
        trained = [_some(decisions.step_folds != fold) for fold in range(decisions.n_folds)]
        for batch in _batches(np.unique(np.concatenate(trained))):
            following = self._chosen(trees, batch, 1, self.moves).times(pilot.means, 1)
            targets[batch] = model.filled[batch] + self.onward[batch] * following
        starts = []
        for fold, train in enumerate(trained):
            trees = self._grow(train, targets[train])
            found = self._solve(trees, train)
            starts.append(self._start(trees, train) @ found.stages[0])
            for batch in _batches(np.flatnonzero(decisions.step_folds[decisions.rows] == fold)):
                rows = decisions.rows[batch]
                now = np.minimum(decisions.times[rows], last)
                taken, own = self._taken(trees, rows), self._chosen(trees, rows, 0, self.moves)
                following = self._chosen(trees, rows, 1, self.moves)
                values[batch], expected[batch] = (b.times(found.stages, now) for b in (own, taken))
                later[batch] = self.onward[rows] * following.times(found.stages, now + 1)
                gaps[batch] = model.rewards[rows] - taken.times(found.means, 0)
                gaps[batch] += self.onward[rows] * following.times(found.means, 1)
                scale = len(train) / len(decisions.rows)
                weights[batch] = scale * taken.times(found.weights, 0)
                onward[batch] = scale * taken.times(found.weights, 1) * self.onward[rows]
                if final is not None:
                    other = self._chosen(trees, rows, 0, final)
                    surplus[batch] = other.times(found.stages, now) - values[batch]

        # The policy is at a row if it starts there, or if it took the decision before.
        first = decisions.times[decisions.rows] == 0
        visits = np.where(first, 1 / max(first.sum(), 1), np.roll(onward, 1))
        total = max(float(weights.sum()), 1.0)
        visits *= total / max(visits.sum(), 1e-9)
        unbacked = np.zeros(len(visits))
        if overlap is not None:
            unbacked = np.maximum(overlap.never, overlap.missing)
        unsupported = float(np.clip(visits @ unbacked, 0, total))
        usual = unbacked @ values / unbacked.sum() if unsupported else 0.0
        bounds = model.extremes.bounds(discount, decisions.lasting)
        leverage = weights @ weights / total
        if overlap is not None and overlap.ratios.any():
            leverage = max(
                leverage, total * overlap.ratios @ overlap.ratios / overlap.ratios.sum() ** 2
            )
        return Valuation(
            float(np.mean(starts)),
            total,
            model.rewards[decisions.rows],
            values,
            expected,
            later,
            weights * gaps,
            unsupported,
            unsupported * (bounds - usual) if unsupported else np.zeros(2),
            float(leverage),
            model.extremes.widened(gaps, values),
            float(visits @ surplus),
        )

    def _columns(self, rows: Ints, shift: int, actions: Array) -> Floats:
        """Return what the trees see of an action, at a decision's own row or at the next."""
        places = self.steps.sources[rows] + shift
        columns = [self.model.table[places]]
        if self.moves is not None and self.by_action:
            own, chances = self.moves.actions[places], self.moves.chances[places]
            liked = np.sum(chances * (own == actions[:, None]), axis=1)
            columns += [actions, own[:, 0], liked]
        elif self.moves is not None:
            own = self.moves.actions[places, 0]
            columns += [own, (actions - own) / self.model._dose_scales]
        if self.timed:
            columns.append(self.decisions.times[rows] + shift)
        return np.column_stack(columns)

    def _grow(self, rows: Ints, targets: Floats) -> Trees:
        columns = self._columns(rows, 0, self.logged[rows])
        coded = np.r_[self.model.categorical, [True, True] * self.by_action].astype(bool)
        coded = np.pad(coded, (0, columns.shape[1] - len(coded)))
        return boost_means(columns, targets, coded, n_rounds=N_TREES, rate=RATE)

    def _basis(self, trees: Trees, rows: Ints, shift: int, actions: Array) -> _Basis:
        """Return the basis: a constant, slopes, each action's own terms, and the leaves."""
        model, places = self.model, self.steps.sources[rows] + shift
        shared = [np.ones((len(rows), 1)), model.design.transform(model.table[places])]
        if self.moves is not None and not self.by_action:
            shared.append((actions - self.moves.actions[places, 0]) / model._dose_scales)
        values = [np.hstack(shared)]
        size = values[0].shape[1]
        columns = [np.broadcast_to(np.arange(size), values[0].shape)]
        if self.by_action:
            own = size if self.sloped else 1
            values.append(values[0][:, :own])
            columns.append(size + own * actions[:, None] + np.arange(own))
            size += own * self.decisions.n_actions
        self.size = size + len(trees.values)
        columns.append(size + trees.leaves(self._columns(rows, shift, actions)))
        values.append(np.ones(columns[-1].shape))
        return _Basis(np.hstack(columns, dtype=np.int32), np.hstack(values))

    def _taken(self, trees: Trees, rows: Ints) -> _Basis:
        return self._basis(trees, rows, 0, self.logged[rows])

    def _chosen(self, trees: Trees, rows: Ints, shift: int, moves: _Moves | None) -> _Basis:
        """Return the basis of V, at the decisions' own rows or at the next."""
        if moves is None:
            return self._basis(trees, rows, shift, self.logged[rows])
        actions, chances = (part[self.steps.sources[rows] + shift] for part in moves)
        draws = [self._basis(trees, rows, shift, actions[:, k]) for k in range(chances.shape[1])]
        values = [draw.values * chances[:, [k]] for k, draw in enumerate(draws)]
        return _Basis(np.hstack([draw.columns for draw in draws]), np.hstack(values))

    def _start(self, trees: Trees, rows: Ints) -> Floats:
        first = np.flatnonzero(self.decisions.times == 0)
        basis = self._chosen(trees, first[:: len(first) // BATCH + 1], 0, self.moves)
        sums = np.bincount(basis.columns.ravel(), basis.values.ravel(), self.size)
        return self.decisions.deciding * sums / len(basis.columns)

    def _solve(self, trees: Trees, rows: Ints) -> _Solution:
        start = self._start(trees, rows)
        gram, cross = np.zeros((2, len(start), len(start)))
        paid = np.zeros(len(start))
        for batch in _batches(rows):
            taken = self._taken(trees, batch)
            add_products(*taken, *taken, gram)
            rewards = taken.values * self.model.filled[batch, None]
            paid += np.bincount(taken.columns.ravel(), rewards.ravel(), len(paid))
            if (going := self.onward[batch] > 0).any():
                following = self._chosen(trees, batch[going], 1, self.moves)
                add_products(taken.columns[going], taken.values[going], *following, cross)
        ridges = np.full(len(start), RIDGE)
        ridges[0] = 1e-9 * len(rows)
        cross *= self.discount
        if (horizon := self.decisions.horizon) is None:
            system = gram + np.diag(ridges) - cross
            values, weights = np.linalg.solve(system, paid), np.linalg.solve(system.T, start)
            return _Solution(*(np.array([part] * 2) for part in (values, values, weights)))
        factor = cho_factor(gram + np.diag(ridges))
        backup, paid = cho_solve(factor, cross), cho_solve(factor, paid)
        stages, masses = np.zeros((2, horizon + 1, len(start)))
        masses[0] = start
        for step in range(horizon):
            stages[horizon - 1 - step] = paid + backup @ stages[horizon - step]
            masses[step + 1] = masses[step] @ backup
        shares = np.maximum(masses[:-1, 0], 0) / np.maximum(masses[:-1, 0], 0).sum()
        totals = np.array([masses[:-1].sum(axis=0), masses[:-2].sum(axis=0)])
        means = np.array([shares @ stages[:-1], shares @ stages[1:]])
        return _Solution(stages, means, cho_solve(factor, totals.T).T)


def _returns(rewards: Floats, onward: Floats, times: Ints) -> Floats:
    """Return the discounted sum of the rewards from each step to the end of its episode."""
    sums, factors = rewards.copy(), onward * np.append(times[1:] > 0, False)
    span = 1
    while factors.any():
        sums[:-span] += factors[:-span] * sums[span:]
        factors[:-span] *= factors[span:].copy()
        span *= 2
    return sums


def _some(wanted: Bools) -> Ints:
    """Return the positions of at most `MAX_ROWS` of the wanted decisions."""
    rows = np.flatnonzero(wanted)
    if len(rows) <= MAX_ROWS:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, MAX_ROWS, replace=False))


def _batches(rows: Ints) -> Iterator[Ints]:
    return (rows[start:stop] for start, stop in spans(len(rows), BATCH))
