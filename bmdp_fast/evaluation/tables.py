"""The judge's model of a task on ids: a `SmoothedMDP`, with its exact values and visits.

No correction reaches a decision that the log never tries, so this model also counts those.
"""

from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import repeat

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.data.steps import Steps, tally
from bmdp_fast.evaluation.decisions import Choices, Decisions, Policy
from bmdp_fast.evaluation.overlap import CONTRADICTION, Habits, Overlap, find_overlap
from bmdp_fast.evaluation.valuation import SIGNIFICANT, UNSEEN_OUTCOMES, Valuation
from bmdp_fast.models.smoothed_mdp import pooled_counts
from bmdp_fast.planning.bellman import evaluate, step_decisions, step_values
from bmdp_fast.planning.fits import Fit
from bmdp_fast.planning.rewards import ReturnRange, revealed_surprises


class TableModel:
    """The fit to a whole log of `Episodes`, and those that each lack one fold."""

    def __init__(
        self, decisions: Decisions, whole: Fit, fits: Sequence[Fit], extremes: ReturnRange
    ) -> None:
        self.decisions, self.whole, self.fits, self.extremes = decisions, whole, fits, extremes
        self.folds = [decisions.step_folds[decisions.rows] == k for k in range(len(fits))]
        self.shares = np.array([fold.mean() for fold in self.folds])

    def assess(self, policies: Sequence[Policy], final: Policy | None) -> tuple[Overlap, Valuation]:
        """Value a policy for each fold, and compare them with the one that they stand for."""
        known = {policy: self._stages(policy) for policy in {*policies, final or policies[0]}}
        stages, last = [known[policy] for policy in policies], known[final or policies[0]]
        choices, habits = self._choices(stages)
        overlap = find_overlap(self.decisions, choices, habits)
        found = self._value(stages, last, overlap)
        if final is not None:
            values = evaluate(self.whole.dynamics, self.whole.objective, last)
            found = found._replace(surplus=float(self.whole.model.initial @ values) - found.value)

        # The decisions that were logged once stand in for those that never were. That is fair only
        # if the contexts are alike in how often the log agrees with the policy there.
        untried = self._taken(last)[pooled_counts(self.whole.model).tries == 0].sum()
        untried = max(untried - found.unsupported, 0)
        gaps = found.rewards + found.later - found.expected
        guessed = np.isnan(self.decisions.held.probabilities).mean()
        bias = untried * guessed * self._unevenness(choices) * np.std(gaps)
        lacking = overlap.missing + overlap.never.mean()
        ruled_out = min(untried, max(lacking * found.decisions - found.unsupported, 0))
        worst = self.extremes.bounds(self.decisions.discount, self.decisions.lasting)
        charges = (
            found.charges + np.array([-bias, bias]) + ruled_out * (worst - found.values.mean())
        )
        return overlap, found._replace(charges=charges, unsupported=found.unsupported + ruled_out)

    @cached_property
    def behaviour(self) -> Valuation:
        """The behaviour's valuation, for which Q(x, a) is V(x)."""
        stages = [fit.behaviour[None] for fit in self.fits]
        return self._value(stages, self.whole.behaviour[None], None)

    def _stages(self, policy: Policy) -> Array:
        """Return action codes [step, x] or chances [step, x, a], with one step if all are alike."""
        contexts = np.arange(self.whole.model.n_contexts)
        stages = [policy(contexts, 0)]
        for step in range(1, self.decisions.horizon or 1):
            stage = policy(contexts, step)
            stages.append(stages[-1] if np.array_equal(stage, stages[-1]) else stage)
        return stages[0][None] if stages[0] is stages[-1] else np.stack(stages)

    def _taken(self, stages: Array) -> Floats:
        return reduce(np.add, step_decisions(self.whole.dynamics, self.whole.objective, stages))

    def _choices(self, policies: list[Array]) -> tuple[Choices, Habits]:
        held, times = self.decisions.held, self.decisions.times[self.decisions.rows]
        favourites = np.zeros_like(held.actions)
        taken, liked, logged, usual, visits = np.zeros((5, len(times)))
        for fit, stages, fold in zip(self.fits, policies, self.folds, strict=True):
            contexts, actions = held.sources[fold], held.actions[fold]
            at = np.minimum(times[fold], len(stages) - 1), contexts
            if stages.ndim == 2:
                favourites[fold], liked[fold], taken[fold] = stages[at], 1, stages[at] == actions
            else:
                favourites[fold] = stages.argmax(axis=2)[at]
                liked[fold], taken[fold] = stages[*at, favourites[fold]], stages[*at, actions]
            logged[fold] = fit.behaviour[contexts, actions]
            usual[fold] = fit.behaviour[contexts, favourites[fold]]
            visits[fold] = pooled_counts(fit.model).visits[contexts]
        habits = Habits(logged, usual, visits[:, None], np.zeros(1, bool))
        return Choices(favourites, favourites == held.actions, taken, liked), habits

    def _unevenness(self, choices: Choices) -> float:
        """Return the relative deviation of the chance of agreeing, among a state's contexts."""
        contexts, model = self.decisions.held.sources, self.whole.model
        kinds = model.decoding[contexts].astype(np.int64) * model.n_actions + choices.favourites
        means = np.bincount(kinds, choices.agreed) / np.maximum(np.bincount(kinds), 1)
        excess = choices.agreed - means[kinds]
        others = np.bincount(contexts)[contexts] - 1
        pairs = excess * (np.bincount(contexts, excess)[contexts] - excess) / np.maximum(others, 1)
        shown = max(pairs.sum() - SIGNIFICANT * np.linalg.norm(np.bincount(contexts, pairs)), 0)
        # One imaginary pair that is alike speaks for a log in which no context recurs.
        covariance = (shown + excess.var()) / (np.count_nonzero(others) + 1)
        return float(min(covariance**0.5 / max(choices.agreed.mean(), 1e-9), 1))

    def _value(self, policies: list[Array], last: Array, overlap: Overlap | None) -> Valuation:
        decisions, held = self.decisions, self.decisions.held
        counts = pooled_counts(self.whole.model).visits[held.sources]
        counts *= len(decisions.rows) / len(decisions.times)
        chances = 1.0 if overlap is None else _reconciled(held, overlap.chances)
        columns, strange, parts = np.zeros((6, len(counts))), np.zeros((2, len(counts)), bool), []
        for fit, stages, fold in zip(self.fits, policies, self.folds, strict=True):
            columns[:, fold], sums = self._fold(fit, stages, fold, logged=overlap is None)
            unknown = np.append(pooled_counts(fit.model).visits == 0, False)
            strange[:, fold] = unknown[held.sources[fold]], unknown[held.outcomes[fold]]
            parts.append(sums)
        value, total, unsupported, *charges = self.shares @ np.array(parts)[:, :5]
        rewards, values, expected, later, masses, visits = columns
        found = Valuation(
            value=value,
            decisions=total,
            rewards=rewards,
            values=values,
            expected=expected,
            later=later,
            corrections=masses / counts / chances,
            visits=visits / counts,
            strange=strange,
            leverage=float(np.max(self._taken(last) / (self.whole.support + UNSEEN_OUTCOMES))),
            extreme_gaps=self.extremes.widened(np.array(parts)[:, 5:], values),
        )
        if overlap is None:  # The behaviour's own decisions are those that the log has.
            return found
        return found._replace(unsupported=unsupported, charges=np.array(charges))

    def _fold(
        self, fit: Fit, stages: Array, fold: Bools, *, logged: bool
    ) -> tuple[Floats, list[float]]:
        """Return one fold's columns of a `Valuation`, and its sums."""
        decisions, dynamics, objective = self.decisions, fit.dynamics, fit.objective
        held, horizon = decisions.held.take(fold), objective.horizon
        times = decisions.times[decisions.rows[fold]] * (horizon is not None)
        cells, unbacked = (held.sources, held.actions), np.maximum(1 - fit.support, 0)
        values = step_values(dynamics, objective, stages)
        columns, total, unsupported, charges = np.zeros((6, len(times))), 0.0, 0.0, np.zeros(2)
        payments = (objective.rewards(step)[cells] for step in range(horizon or 1))
        seen = objective.rewards()[cells]
        if objective.stationary:
            predicted = seen if fit.rewards is None else fit.rewards.predict(held)
            surprises = revealed_surprises(held, predicted, decisions.steps, fit.revealed)
            payments = repeat(predicted + surprises)  # type: ignore[assignment]
            seen = np.where(np.isnan(held.rewards), predicted, held.rewards)
        taking = step_decisions(dynamics, objective, stages)
        for step, (taken, paid) in enumerate(zip(taking, payments, strict=False)):
            ahead = objective.discount * np.append(values[step + 1], 0)
            means = objective.rewards(step) + dynamics.expect(ahead[:-1])
            own, later = values[step][held.sources], ahead[held.outcomes]
            expected = own if logged else means[cells]
            visits = taken.sum(axis=1)[held.sources]
            columns[4] += (visits if logged else taken[cells]) * (paid + later - expected)
            columns[5] += visits
            now = times == step
            columns[:4, now] = paid[now], own[now], expected[now], later[now]
            if step == 0:
                gaps = (seen + later - expected)[fit.support[cells] >= 1]
            left = decisions.lasting if horizon is None else horizon - step
            lacking = taken * unbacked
            charges += lacking.sum() * self.extremes.bounds(objective.discount, left)
            charges -= np.vdot(lacking, means)
            total, unsupported = total + taken.sum(), unsupported + lacking.sum()
        value = float(fit.model.initial @ values[0])
        return columns, [
            value,
            total,
            unsupported,
            *charges,
            gaps.min(initial=0),
            gaps.max(initial=0),
        ]


def _reconciled(steps: Steps, chances: Floats) -> Floats:
    """Return the chances, rescaled in the cells where they do not stand for a context's visits.

    The inverse chances of a cell should add up to those visits. They do not if the behaviour rules
    the action out at some of them, as when two deterministic policies were pooled.
    """
    cells: tuple[Ints, Ints] = steps.sources, steps.actions
    weights, shape = 1 / chances, (int(steps.sources.max()) + 1, int(steps.actions.max()) + 1)
    sums, variances = (tally(*cells, terms, shape) for terms in (weights, weights * (weights - 1)))
    visits = np.bincount(steps.sources)[:, None]
    wrong = np.abs(sums - visits) > CONTRADICTION * np.sqrt(np.maximum(variances, 0))
    wrong = wrong[cells] & ~np.isnan(steps.probabilities)
    return chances * np.where(wrong, (sums / np.maximum(visits, 1))[cells], 1)
