"""A policy on raw observations: the cloned behaviour, and whatever was learned on top of it."""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.threads import spans
from bmdp_fast.encoding.temporal import TemporalEncoder
from bmdp_fast.encoding.tuples import TupleEncoder
from bmdp_fast.learning.offline.actions import Quantities
from bmdp_fast.learning.offline.experience import View
from bmdp_fast.learning.offline.values import FittedValues
from bmdp_fast.regression.classifier import Classifier

RARE = 0.01  # Of the commonest action's chance. Nothing is known of an action below it.
TERMS = 40  # About how many terms of its own an action's steps must pay for.
BATCH = 2**15  # Rows times actions that are scored at a time.

Encoder = TemporalEncoder | TupleEncoder


class Markdown(NamedTuple):
    """How far each action's value is lowered, given its chance under the behaviour.

    Attributes
    ----------
    pessimism : the standard errors that are taken off.
    price : what each decision pays for every nat by which it is less likely than the commonest.
    penalty : in rewards, for an action with no steps behind it.
    scarce : the actions that the whole log takes too seldom.
    n_steps : that the values were fitted to.
    """

    pessimism: float
    price: float
    penalty: float
    scarce: Bools
    n_steps: int

    def __call__(self, chances: Floats, allowed: Bools | None) -> tuple[Floats, Floats]:
        """Return the errors in deviations of a step, and the charges in rewards, [row, action].

        An action is charged infinity if it is not `allowed`, or is rare while another is not.
        """
        open_ = chances if allowed is None else chances * allowed
        usual = np.where(self.scarce, RARE**2, 1) * open_
        errors = 1 / np.sqrt(1 + chances * (self.n_steps / TERMS))
        charges = self.penalty * errors - self.price * np.log(chances)
        charges[usual < RARE * usual.max(axis=1, keepdims=True)] = np.inf
        # Charged to every action, an error would make the end of an episode look better than it is.
        least = np.take_along_axis(errors, open_.argmax(axis=1)[:, None], axis=1)
        return self.pessimism * (errors - least), charges


class CodePlan(NamedTuple):
    """An encoder, and the choice [stage, code] of a plan on its codes."""

    encoder: Encoder
    choices: Ints

    def __call__(self, rows: Array, step: int) -> Ints:
        """Return the choice at each row, or -1 at one that has no code."""
        codes = self.encoder(rows)
        return np.where(codes < 0, -1, self.choices[step if len(self.choices) > 1 else 0, codes])


class Actor(NamedTuple):
    """Takes the plan's choice if it has one, else the best by `values`, else the likeliest.

    Attributes
    ----------
    actions : the action for each choice, or how to find it if it is a quantity.
    habits : the chances of the choices. It is None if there is only one.
    """

    view: View
    actions: Array | Quantities
    habits: Classifier | None
    markdown: Markdown
    values: FittedValues | None = None
    plan: CodePlan | None = None

    def chances(self, columns: Array) -> Floats:
        """Return how much the behaviour favours each choice, [row, choice]."""
        if self.habits is None:
            return np.ones((len(columns), 1))
        chances = self.habits.predict_proba(columns)
        if isinstance(self.actions, Quantities):
            # The usual amount gives way only where the behaviour clearly avoids it.
            chances[:, 0] *= 2
            chances /= chances.sum(axis=1, keepdims=True)
        return chances

    def choose(self, rows: Array, step: int, allowed: Bools | None) -> Ints:
        """Return a choice for each row, among those `allowed` [row, choice]."""
        choices = np.empty(len(rows), np.int64)
        for start, stop in spans(len(rows), BATCH // len(self.markdown.scarce) + 1):
            at = slice(start, stop)
            choices[at] = self._choose(rows[at], step, None if allowed is None else allowed[at])
        return choices

    def amounts(self, rows: Array, choices: Ints) -> Array:
        """Return the action that each row's choice stands for."""
        if isinstance(self.actions, Quantities):
            return self.actions.amounts(self.view.columns(rows), choices)
        return self.actions[choices]

    def _choose(self, rows: Array, step: int, allowed: Bools | None) -> Ints:
        if self.values is None:
            scores = self.chances(self.view.columns(rows))
        else:
            columns, terms = self.view.expanded(rows)
            chances = self.chances(rows if self.view.is_table else columns)
            errors, charges = self.markdown(chances, allowed)
            scores = self.values(columns, terms, chances, step)
            scores -= self.values.deviation * errors + charges
        if self.plan is not None:
            scores[self.plan(rows, step)[:, None] == np.arange(scores.shape[1])] = np.inf
        return (scores if allowed is None else np.where(allowed, scores, -np.inf)).argmax(axis=1)
