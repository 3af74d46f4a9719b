"""The policies that compete on a log of features.

- The *floor* is the behaviour, cloned from the raw observations.
- *Fitted values* improve on it cautiously.
- Where each episode is one decision, a classifier of the *rewarded actions* needs far fewer rows.
- A plan on exact *tuples* is best where the rows recur, and one on an encoder's *codes* where the
  observations stand for a few hidden states.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.data.episodes import Episodes, endings_of
from bmdp_fast.data.trajectories import Trajectories, steps_only, with_contexts
from bmdp_fast.encoding.temporal import TemporalEncoder
from bmdp_fast.learning.offline.actions import Quantities, fit_quantities
from bmdp_fast.learning.offline.actor import Actor, CodePlan, Encoder, Markdown
from bmdp_fast.learning.offline.experience import acting_rows, held_out, view_of
from bmdp_fast.learning.offline.values import Rows, Transitions, fit_values
from bmdp_fast.regression.classifier import fit_classifier
from bmdp_fast.regression.trees import boost_means

FLOOR, VALUES, REWARDED = "cloned behaviour", "fitted values", "cloned rewarded actions"
TUPLES, CODES = "plan on exact rows", "plan on codes"

BAD_LUCK = 0.025  # The quantile of the logged returns that stands for an episode gone wrong.
# A policy that departs by one nat at each of this many steps is charged for going wrong for sure.
PATIENCE = 45
TIE = 1e-4  # Of the largest reward: the least price, so that equal values go to the usual action.
SLIP = 0.15  # Enough to keep a margin from failure. More would forgo goals that take many steps.
RISK_ROWS = 2000  # At which departures are counted.

Criterion = tuple[int | None, float]
Allowed = Callable[[Array], Bools | None]  # From rows to the choices [row, choice] open at each.


class Sample(NamedTuple):
    """A log's steps with a choice for each action, and the floor that was cloned from them."""

    log: Trajectories
    steps: Transitions
    held: Bools
    floor: Actor


def clone_behaviour(
    log: Trajectories,
    encoder: TemporalEncoder,
    levels: Array | None,
    markdown: Markdown,
    criterion: Criterion,
    rng: np.random.Generator,
) -> Sample:
    """Fit the floor. The log's actions are codes into `levels`, or else a quantity."""
    assert log.actions is not None
    assert log.rewards is not None
    view, rows, held = view_of(encoder, log), acting_rows(log), held_out(log, rng)
    columns = view.columns(log.observations[rows])
    actions: Array | Quantities
    if levels is None:
        actions, choices = fit_quantities(view, columns, log.actions, held, rng)
        n_choices = len(actions.offsets)
        markdown = markdown._replace(scarce=np.zeros(n_choices, bool))
    else:
        actions, choices, n_choices = levels, log.actions, len(levels)
    habits = None
    if n_choices > 1:
        habits = fit_classifier(columns, choices, n_choices, held, view.categorical)
    steps = Transitions(rows, choices, log.rewards, endings_of(steps_only(log)))
    steps = steps._replace(rewards=_filled(steps, columns, view.categorical, held))
    price = markdown.pessimism * _price(steps, criterion) + TIE * np.abs(steps.rewards).max()
    markdown = markdown._replace(price=float(price) or TIE, n_steps=len(rows))
    return Sample(log, steps, held, Actor(view, actions, habits, markdown))


def _filled(steps: Transitions, columns: Array, categorical: Bools | None, held: Bools) -> Floats:
    """Return the rewards, with a prediction for each one that is hidden."""
    hidden = np.isnan(steps.rewards)
    if hidden.all() or not hidden.any():
        return np.nan_to_num(steps.rewards)
    table = np.column_stack([steps.actions, steps.ends, columns])
    coded = np.r_[
        True, False, np.zeros(columns.shape[1], bool) if categorical is None else categorical
    ]
    tuning = held[~hidden] if not held[~hidden].all() else None
    trees = boost_means(
        table[~hidden], steps.rewards[~hidden], coded, held=tuning, n_rounds=100, min_leaf=5
    )
    return np.where(hidden, trees.predict(table)[:, 0], steps.rewards)


def _price(steps: Transitions, criterion: Criterion) -> float:
    """Return what a decision is charged for each nat by which it departs from the behaviour.

    Departures lead to observations that the log lacks, where the values are wrong and lead further
    astray. That harm grows with the square of the number of steps (Ross and Bagnell, 2010), and is
    at most what the behaviour has to lose. So one decision, or a log that is near its own worst
    return, pays next to nothing.
    """
    first, weights = _weights(steps, criterion)
    returns = np.add.reduceat(weights * steps.rewards, first)
    at_stake = max(returns.mean() - np.quantile(returns, BAD_LUCK), 0)
    return float(at_stake * (weights.sum() / len(first) - 1) / PATIENCE**2)


def _weights(steps: Transitions, criterion: Criterion) -> tuple[Ints, Floats]:
    """Return the first step of each episode, and how much each step's reward counts."""
    horizon, discount = criterion
    first = np.flatnonzero(np.diff(steps.rows, prepend=-2) != 1)
    times = np.arange(len(steps.rows)) - np.repeat(first, np.diff(first, append=len(steps.rows)))
    return first, discount**times * (times < (horizon or np.inf))


def risk(sample: Sample, actor: Actor, criterion: Criterion) -> float:
    """Return the price that a policy would pay for its departures in a logged episode."""
    floor, (first, weights) = sample.floor, _weights(sample.steps, criterion)
    rows = sample.log.observations[sample.steps.rows[:: len(weights) // RISK_ROWS + 1]]
    nats = -np.log(floor.chances(floor.view.columns(rows)))
    extra = nats[np.arange(len(rows)), actor.choose(rows, 0, None)] - nats.min(axis=1)
    return float(floor.markdown.price * extra.mean() * weights.sum() / len(first))


def with_values(sample: Sample, criterion: Criterion, allowed: Allowed) -> tuple[Actor, float]:
    """Return the policy of the cautious fitted values, and the value that they promise."""
    floor, rows = sample.floor, sample.log.observations
    columns, terms = floor.view.expanded(rows)
    chances = floor.chances(rows if floor.view.is_table else columns)
    coded = floor.view.categorical
    coded = None if coded is None else np.pad(coded, (0, columns.shape[1] - len(coded)))
    slip = SLIP * min(floor.markdown.pessimism, 1)
    known = Rows(columns, coded, terms, chances, *floor.markdown(chances, allowed(rows)), slip)
    values, promise = fit_values(known, sample.steps, *criterion)
    return floor._replace(values=values), promise


def with_rewarded_actions(sample: Sample) -> Actor:
    """Return the clone of the steps, each weighted by how far its reward is above the mean."""
    floor, steps = sample.floor, sample.steps
    gains = steps.rewards - steps.rewards.mean()
    held = sample.held[good := gains > 0]
    if floor.habits is None or held.all() or not held.any():
        return floor
    columns, n_choices = floor.view.columns(sample.log.observations), len(floor.habits.shares)
    habits = fit_classifier(
        columns[steps.rows[good]],
        steps.actions[good],
        n_choices,
        held,
        floor.view.categorical,
        gains[good],
    )
    return floor._replace(habits=habits)


def coded_log(log: Trajectories, encoder: Encoder, floor: Actor) -> Episodes:
    """Return a log with the encoder's codes as contexts, and the floor's choices as actions."""
    assert log.actions is not None
    codes = encoder(log)
    choices: Ints = log.actions
    if isinstance(floor.actions, Quantities):
        columns = floor.view.columns(log.observations[acting_rows(log)])
        choices = floor.actions.nearest(columns, log.actions)
    return with_contexts(
        log, codes, encoder.n_codes_, actions=choices, action_ids=action_ids(floor)
    )


def action_ids(actor: Actor) -> Array:
    """Return the ids of the choices: the logged ones, or for amounts their numbers."""
    if isinstance(actor.actions, Quantities) or actor.actions.dtype.kind == "f":
        return np.arange(len(actor.markdown.scarce))
    return actor.actions


def with_plan(floor: Actor, encoder: Encoder, policy: Ints) -> Actor:
    """Return the policy of a plan on codes, which keeps to the floor where it has no answer."""
    return floor._replace(plan=CodePlan(encoder, np.atleast_2d(policy)))
