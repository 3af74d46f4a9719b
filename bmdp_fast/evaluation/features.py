"""The judge's model of a task on features: its behaviour, its hidden rewards and its values."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import expit, logit

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.threads import spans
from bmdp_fast.data.trajectories import CHUNK, Trajectories
from bmdp_fast.evaluation.decisions import Choices, Decisions, Policy, batches, some
from bmdp_fast.evaluation.fitted_q import FittedQ, Moves, Problem
from bmdp_fast.evaluation.overlap import Habits, Overlap, find_overlap, shortfall
from bmdp_fast.evaluation.valuation import Valuation
from bmdp_fast.linalg.svd import truncated_svd
from bmdp_fast.planning.rewards import return_range
from bmdp_fast.regression.classifier import fit_classifier
from bmdp_fast.regression.design import Design
from bmdp_fast.regression.trees import boost_classes, boost_means

MAX_COLUMNS = 128  # More, such as pixels, give way to their principal components.
COMPONENTS = 32  # Trees grow as fast on these as on an ordinary table.
COMPONENT_ROWS = 2000  # Enough to find that many.
BEHAVIOUR_FOLDS = 3  # Its model is the dearest to fit, and is calibrated afterwards anyway.
DRAWS = 8  # Actions that stand for a random policy's choice at each row.
NEAR = 0.5  # A continuous action agrees within this many of the logged actions' deviations.


class FeatureModel:
    """Models of a log of `Trajectories`, each fitted without one fold."""

    def __init__(self, decisions: Decisions, log: Trajectories) -> None:
        self.decisions, self.log, self.steps = decisions, log, decisions.steps
        self.extremes, self.sample = return_range(self.steps), some(decisions.times >= 0)
        self.table, self.categorical = _table(log, self.steps.sources[self.sample])
        self.design = Design.fit(self.table[self.steps.sources[self.sample]], self.categorical)
        self.actions: Array = self.steps.actions
        self.units = np.ones(1)
        if (doses := decisions.doses) is not None:
            self.units = np.where(np.ptp(doses, axis=0) > 0, doses.std(axis=0), 1)
            self.actions = doses / self.units
        self.rewards, self.revelations = self._fill_rewards()

    def assess(self, policies: Sequence[Policy], final: Policy | None) -> tuple[Overlap, Valuation]:
        """Value a policy for each fold, and compare them with the one that they stand for."""
        held, logged = self.decisions.held, self.actions[self.decisions.rows]
        moves, timed = self._play(policies)
        actions, chances = (part[held.sources] for part in moves)
        if logged.ndim == 1:
            rows = np.arange(len(actions))
            favourites = actions[rows, chances.argmax(axis=1)]
            liked = np.sum(chances * (actions == favourites[:, None]), axis=1)
            taken = np.sum(chances * (actions == logged[:, None]), axis=1)
            choices = Choices(favourites, favourites == logged, taken, liked)
            habits = self.habits[rows, logged], self.habits[rows, favourites]
        else:
            near = np.mean(np.square(logged - actions[:, 0]), axis=1) <= NEAR**2
            choices = Choices(held.actions, near, near * 1.0, np.ones(len(near)))
            habits = np.full(len(near), 0.5), np.full(len(near), 0.5)
        known = Habits(*habits, self.table[held.sources], self.categorical)
        overlap = find_overlap(self.decisions, choices, known)
        found = self._value(moves, timed, None if final is None else self._play([final])[0])

        ratios, revealed = overlap.ratios, self.revelations[self.decisions.rows]
        lacking = overlap.missing + shortfall(self.decisions, ratios * (1 - revealed))
        unbacked = np.minimum(overlap.never + lacking, 1)
        if unsupported := float(np.clip(found.visits @ unbacked, 0, found.decisions)):
            worst = self.extremes.bounds(self.decisions.discount, self.decisions.lasting)
            charges = unsupported * (worst - np.average(found.values, weights=unbacked))
            found = found._replace(unsupported=unsupported, charges=charges)
        if ratios.any():  # The model's weights lean on other actions, however few agree.
            leverage = found.decisions * (ratios @ ratios) / ratios.sum() ** 2
            found = found._replace(leverage=max(found.leverage, leverage))
        return overlap, found

    @cached_property
    def behaviour(self) -> Valuation:
        """The behaviour's valuation, for which Q(x, a) is V(x)."""
        return self._value(None, False, None)

    def _value(self, moves: Moves | None, timed: bool, final: Moves | None) -> Valuation:
        decisions, onward = self.decisions, self.decisions.discount * ~self.steps.endings
        # An ending may come with the step. But past a cut-off, later steps would have no data.
        timed |= not (decisions.cut_off.any() or decisions.horizon)
        columns = self.table, self.categorical, self.design
        problem = Problem(decisions, *columns, self.actions, self.rewards, moves, timed)
        trained = [some(decisions.step_folds != fold) for fold in range(decisions.n_folds)]
        targets = self._targets(problem, np.unique(np.concatenate(trained)), onward)
        values, expected, later, gaps, weights, leads, surplus = np.zeros((7, len(decisions.rows)))
        starts = []
        for fold, train in enumerate(trained):
            fit, scale = FittedQ(problem, train, targets[train]), len(train) / len(decisions.rows)
            starts.append(fit.value)
            for batch in batches(np.flatnonzero(decisions.step_folds[decisions.rows] == fold)):
                rows = decisions.rows[batch]
                now = np.minimum(decisions.times[rows], (decisions.horizon or 1) - 1)
                logged, following = fit.logged(rows), fit.chosen(rows, 1)
                values[batch] = fit.chosen(rows).times(fit.stages, now)
                expected[batch] = logged.times(fit.stages, now)
                later[batch] = onward[rows] * following.times(fit.stages, now + 1)
                gaps[batch] = self.rewards[rows] - logged.times(fit.means, 0)
                gaps[batch] += onward[rows] * following.times(fit.means, 1)
                weights[batch] = scale * logged.times(fit.weights, 0)
                leads[batch] = scale * logged.times(fit.weights, 1) * onward[rows]
                if final is not None:
                    other = fit.chosen(rows, 0, final).times(fit.stages, now)
                    surplus[batch] = other - values[batch]
        # The policy is at a row if it starts there, or if it took the decision before.
        first, total = decisions.times[decisions.rows] == 0, max(float(weights.sum()), 1.0)
        visits = np.where(first, 1 / max(first.sum(), 1), np.roll(leads, 1))
        visits *= total / max(visits.sum(), 1)
        return Valuation(
            value=float(np.mean(starts)),
            decisions=total,
            rewards=self.rewards[decisions.rows],
            values=values,
            expected=expected,
            later=later,
            corrections=weights * gaps,
            visits=visits,
            strange=self._strange,
            leverage=float(weights @ weights / total),
            extreme_gaps=self.extremes.widened(gaps, values),
            surplus=float(visits @ surplus),
        )

    def _targets(self, problem: Problem, wanted: Ints, onward: Floats) -> Floats:
        """Return rough values of Q for the trees to grow on: a reward, and a first fit's V."""
        centred = self.rewards - self.rewards.mean() * (onward > 0)  # Or cut-offs would show.
        returns = _returns(centred, onward * np.append(self.decisions.times[1:] > 0, False))
        pilot, targets = FittedQ(problem, self.sample, returns[self.sample]), self.rewards.copy()
        for rows in batches(wanted):
            targets[rows] += onward[rows] * pilot.chosen(rows, 1).times(pilot.means, 1)
        return targets

    def _fill_rewards(self) -> tuple[Floats, Floats]:
        """Return unbiased stand-ins for the rewards, and how many each revealed one stands for.

        If steps that go on never reveal a reward, or those that end never do, they pay nothing.
        """
        rewards, endings = self.steps.rewards, self.steps.endings
        for kind in (endings, ~endings):
            if np.isnan(rewards[kind]).all():
                rewards = np.where(kind, 0, rewards)
        if (shown := ~np.isnan(rewards)).all():
            return rewards, np.ones(len(shown))
        columns = np.column_stack([self.table[self.steps.sources], endings, self.actions])
        coded = np.pad(self.categorical, (0, columns.shape[1] - len(self.categorical)))
        coded[-1] = self.actions.ndim == 1
        rows, usual = self.sample, np.array([0, logit(shown.mean())])
        odds = boost_classes(columns[rows], shown[rows], usual, coded, held=_every_fifth(rows))
        stands_for = shown / expit(usual[1] + odds.predict(columns)[:, 0])
        means, odd = np.full(len(shown), np.nanmean(rewards)), self.decisions.step_folds % 2 == 1
        for half in (odd, ~odd):  # A prediction that has seen its reward would hide its own error.
            if len(rows := some(shown & ~half)):
                trees = boost_means(columns[rows], rewards[rows], coded, held=_every_fifth(rows))
                means[half] = trees.predict(columns[half])[:, 0]
        return means + np.nan_to_num(rewards - means) * stands_for, stands_for

    @cached_property
    def habits(self) -> Floats:
        """The behaviour's chances [held-out decision, action], from the other folds."""
        decisions, steps, n_actions = self.decisions, self.steps, self.decisions.n_actions
        found = np.full((len(decisions.rows), n_actions), 1 / n_actions, np.float32)
        if n_actions == 1 or not np.isnan(steps.probabilities).any():
            return found
        for part in range(min(decisions.n_folds, BEHAVIOUR_FOLDS)):
            own = (decisions.step_folds % BEHAVIOUR_FOLDS == part) & (decisions.step_folds >= 0)
            rows = some(~own)
            table, actions = self.table[steps.sources[rows]], steps.actions[rows]
            model = fit_classifier(table, actions, n_actions, _every_fifth(rows), self.categorical)
            for batch in batches(np.flatnonzero(own[decisions.rows])):
                found[batch] = model.predict_proba(self.table[decisions.held.sources[batch]])
        return found

    @cached_property
    def _strange(self) -> Bools:
        """Whether each held-out decision starts, and ends, outside the other folds' ranges."""
        decisions, numeric = self.decisions, ~self.categorical
        found = np.zeros((2, len(decisions.rows)), bool)
        for fold in range(decisions.n_folds):
            seen = self.table[self.steps.sources[some(decisions.step_folds != fold)]]
            low, high = np.fmin.reduce(seen), np.fmax.reduce(seen)
            for batch in batches(np.flatnonzero(decisions.step_folds[decisions.rows] == fold)):
                rows = self.table[decisions.held.sources[batch] + np.array([[0], [1]])]
                found[:, batch] = (numeric & ((rows < low) | (rows > high))).any(axis=2)
        return found

    def _play(self, policies: Sequence[Policy]) -> tuple[Moves, bool]:
        """Ask each fold's policy about that fold's rows. Tell if the step changed an answer."""
        log, sources = self.log, self.steps.sources
        several = any(policy is not policies[0] for policy in policies)
        owners = np.maximum(self.decisions.row_folds, 0) * several
        times = np.arange(len(owners)) - np.repeat(log.offsets[:-1], log.lengths)
        times = np.minimum(times, (self.decisions.horizon or 1) - 1)
        # In the order of the decisions, so that the log's own order plays no part.
        asked = np.r_[sources, np.setdiff1d(sources[~self.steps.endings] + 1, sources, True)]
        asked = asked[np.lexsort((times[asked], owners[asked]))]
        cuts = np.flatnonzero(np.diff(times[asked]) | np.diff(owners[asked])) + 1
        answers, timed = [], False
        for group in np.split(asked, cuts):
            policy, step = policies[owners[group[0]]], int(times[group[0]])
            for rows in batches(group):
                answers.append(policy(log.observations[rows], step))
                if step and not timed:
                    timed = not np.array_equal(answers[-1], policy(log.observations[rows], 0))
        moves, places = self._moves(answers), np.zeros(len(owners), np.int64)
        places[asked] = np.arange(len(asked))
        return Moves(moves.actions[places], moves.chances[places]), timed

    def _moves(self, answers: list[Array]) -> Moves:
        sure = np.ones((sum(map(len, answers)), 1))
        if self.actions.ndim > 1:
            return Moves(np.concatenate(answers).reshape(len(sure), 1, -1) / self.units, sure)
        if all(answer.ndim == 1 for answer in answers):
            return Moves(np.concatenate(answers)[:, None], sure)
        codes = np.arange(self.decisions.n_actions)
        chances = np.vstack([a if a.ndim == 2 else a[:, None] == codes for a in answers]) * 1.0
        if (most := np.count_nonzero(chances, axis=1).max()) <= DRAWS:
            actions = np.argsort(-chances, axis=1, kind="stable")[:, :most]
            return Moves(actions, np.take_along_axis(chances, actions, axis=1))
        # Systematic sampling gives each action its own chance on average.
        shifts = np.random.default_rng(0).random(sure.shape)
        ends = np.ceil(DRAWS * np.cumsum(chances, axis=1) - shifts).clip(0, DRAWS)
        ends[:, -1] = DRAWS
        counts = np.diff(ends, axis=1, prepend=0).astype(np.int64)
        actions = np.repeat(np.tile(codes, len(counts)), counts.ravel()).reshape(-1, DRAWS)
        return Moves(actions, np.full(actions.shape, 1 / DRAWS))


def _table(log: Trajectories, sample: Ints) -> tuple[Array, Bools]:
    """Return the observations as columns, and which of those hold categories."""
    table = log.observations.reshape(len(log.observations), -1)
    coded = np.zeros(table.shape[1], bool) if log.schema is None else log.schema.categorical
    if table.shape[1] <= MAX_COLUMNS:
        return table, coded
    rows = table[sample[:: len(sample) // COMPONENT_ROWS + 1]]
    design = Design.fit(rows, coded)
    if not (rank := min(COMPONENTS, len(rows), design.n_outputs)):
        return table[:, :1], coded[:1]
    axes = truncated_svd(design.transform(rows), rank, random_state=0).right
    parts = spans(len(table), CHUNK // table.shape[1] + 1)
    reduced = np.vstack([design.transform(table[start:stop]) @ axes for start, stop in parts])
    return reduced, np.zeros(rank, bool)


def _returns(rewards: Floats, factors: Floats) -> Floats:
    """Return each reward plus its factor times the next return. Each round doubles the reach."""
    sums, span = rewards.copy(), 1
    while factors.any():
        sums[:-span] += factors[:-span] * sums[span:]
        factors, span = factors * np.append(factors[span:], np.zeros(span))[: len(sums)], 2 * span
    return sums


def _every_fifth(rows: Ints) -> Bools:
    """Choose the rows that tell a model when to stop. The first is always left to fit to."""
    return np.arange(len(rows)) % 5 == 1
