"""Fitted Q evaluation that is linear in the leaves of trees.

Boosted trees find the regions of observations and actions that matter to the value. With their
leaves and some linear terms as the basis, the fixed point of fitted Q evaluation is one linear
system (least-squares temporal differences). Its transpose gives the weight of each logged decision
in the policy's value.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from bmdp_fast._kernels.moments import add_products
from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.evaluation.decisions import BATCH, Decisions, batches
from bmdp_fast.regression.design import Design
from bmdp_fast.regression.trees import boost_means

N_TREES, RATE = 24, 0.3  # The linear system costs the square of their number.
MAX_SLOPES = 400  # Linear terms by action. Beyond this many, the actions share theirs.
# In decisions. More makes values too modest, and less makes the weights noisy. It is not raised to
# tame an unstable system, whose large weights rightly give a wide interval.
RIDGE = 30.0


class Moves(NamedTuple):
    """What a policy does at each observation.

    `actions` are codes [row, draw], or continuous ones [row, 1, dimension] in units of the logged
    actions' deviation. `chances` [row, draw] are theirs.
    """

    actions: Array
    chances: Floats


class Problem(NamedTuple):
    """A policy to evaluate on a log.

    Attributes
    ----------
    table, categorical, design : the observations' columns, their kinds, and their linear terms.
    actions, rewards : of each logged decision. Hidden rewards have stand-ins.
    moves : the policy's, or None for the behaviour, whose Q(x, a) is taken to be V(x).
    timed : whether the step is one more column.
    """

    decisions: Decisions
    table: Array
    categorical: Bools
    design: Design
    actions: Array
    rewards: Floats
    moves: Moves | None
    timed: bool


class Basis(NamedTuple):
    """Sparse rows of equal length: the `columns` of their entries, and their `values`."""

    columns: Ints
    values: Floats

    def times(self, coefficients: Floats, which: Ints | int) -> Floats:
        """Multiply each row by one of the rows of `coefficients`."""
        places = self.columns + coefficients.shape[1] * np.reshape(which, (-1, 1))
        return np.einsum("ij,ij->i", coefficients.take(places), self.values)

    def total(self, weights: Floats, size: int) -> Floats:
        """Return the weighted sum of the rows."""
        terms = self.values * weights[:, None]
        sums: Array = np.bincount(self.columns.ravel(), terms.ravel(), size)
        return sums


class FittedQ:
    """A policy's values, fitted to the decisions `rows` in a basis that was grown for `targets`.

    Attributes
    ----------
    value : from the start.
    stages : the coefficients of Q at each step. Without a horizon, there are two alike.
    means : their means over the policy's decisions, and over the steps that follow those.
    weights : the coefficients of each decision's weight, and of that of one which has a successor.
    """

    def __init__(self, problem: Problem, rows: Ints, targets: Floats) -> None:
        self.problem, self.decisions = problem, problem.decisions
        self.discrete = problem.moves is not None and problem.actions.ndim == 1
        columns = self._columns(rows, 0, problem.actions[rows])
        coded = np.r_[problem.categorical, np.ones(2 * self.discrete, bool)]
        coded = np.pad(coded, (0, columns.shape[1] - len(coded)))
        self.trees = boost_means(columns, targets, coded, n_rounds=N_TREES, rate=RATE)
        self.n_shared = self._shared(rows[:1], 0, problem.actions[rows[:1]]).shape[1]
        n_actions = self.decisions.n_actions * self.discrete
        self.n_own = self.n_shared if self.n_shared * n_actions <= MAX_SLOPES else 1
        self.first_leaf = self.n_shared + self.n_own * n_actions
        self._solve(rows, self.first_leaf + len(self.trees.values))

    def logged(self, rows: Ints) -> Basis:
        """Return the basis of Q at some of the log's decisions."""
        return self._basis(rows, 0, self.problem.actions[rows])

    def chosen(self, rows: Ints, ahead: int = 0, moves: Moves | None = None) -> Basis:
        """Return the basis of V at those decisions, or one step `ahead`, or under other `moves`."""
        if (moves := moves or self.problem.moves) is None:
            return self._basis(rows, ahead, self.problem.actions[rows])
        actions, chances = (part[self.decisions.steps.sources[rows] + ahead] for part in moves)
        draws = [self._basis(rows, ahead, actions[:, draw]) for draw in range(chances.shape[1])]
        values = [basis.values * chances[:, [draw]] for draw, basis in enumerate(draws)]
        return Basis(np.hstack([basis.columns for basis in draws]), np.hstack(values))

    def _columns(self, rows: Ints, ahead: int, actions: Array) -> Floats:
        """Return what the trees see. How an action relates to the policy's is often what counts."""
        places, moves = self.decisions.steps.sources[rows] + ahead, self.problem.moves
        columns = [self.problem.table[places]]
        if moves is not None and self.discrete:
            own = moves.actions[places]
            chances = np.sum(moves.chances[places] * (own == actions[:, None]), axis=1)
            columns += [actions, own[:, 0], chances]
        elif moves is not None:
            columns += [moves.actions[places, 0], actions - moves.actions[places, 0]]
        if self.problem.timed:
            columns.append(self.decisions.times[rows] + ahead)
        return np.column_stack(columns)

    def _shared(self, rows: Ints, ahead: int, actions: Array) -> Floats:
        places, moves = self.decisions.steps.sources[rows] + ahead, self.problem.moves
        terms = [np.ones((len(rows), 1)), self.problem.design.transform(self.problem.table[places])]
        if moves is not None and not self.discrete:
            terms.append(actions - moves.actions[places, 0])
        return np.hstack(terms)

    def _basis(self, rows: Ints, ahead: int, actions: Array) -> Basis:
        """Return a constant and slopes, the same again for the action alone, and the leaves."""
        shared = self._shared(rows, ahead, actions)
        leaves = self.first_leaf + self.trees.leaves(self._columns(rows, ahead, actions))
        columns = [np.broadcast_to(np.arange(self.n_shared), shared.shape), leaves]
        values = [shared, np.ones(leaves.shape)]
        if self.discrete:
            columns.append(self.n_shared + self.n_own * actions[:, None] + np.arange(self.n_own))
            values.append(shared[:, : self.n_own])
        return Basis(np.hstack(columns, dtype=np.int32), np.hstack(values))

    def _solve(self, rows: Ints, size: int) -> None:
        decisions, discount = self.decisions, self.decisions.discount
        first = np.flatnonzero(decisions.times == 0)
        first = first[:: len(first) // BATCH + 1]
        start = self.chosen(first).total(np.full(len(first), decisions.deciding / len(first)), size)
        (gram, cross), paid = np.zeros((2, size, size)), np.zeros(size)
        for batch in batches(rows):
            logged, going = self.logged(batch), ~decisions.steps.endings[batch]
            paid += logged.total(self.problem.rewards[batch], size)
            add_products(*logged, *logged, gram)
            following = self.chosen(batch[going], 1)
            add_products(logged.columns[going], logged.values[going], *following, cross)
        # The constant is all but free, so that values shrink towards their mean.
        gram += np.diag(np.append(1e-9 * len(rows), np.full(size - 1, RIDGE)))
        cross *= discount
        if decisions.horizon is None:
            values = np.linalg.solve(gram - cross, paid)
            self.stages = self.means = np.array([values] * 2)
            self.weights = np.array([np.linalg.solve((gram - cross).T, start)] * 2)
        else:
            found = _backward(gram, cross, paid, start, decisions.horizon)
            self.stages, self.means, self.weights = found
        self.value = float(start @ self.stages[0])


def _backward(
    gram: Floats, cross: Floats, paid: Floats, start: Floats, horizon: int
) -> tuple[Floats, Floats, Floats]:
    factor = cho_factor(gram)
    backup, rewards = cho_solve(factor, cross), cho_solve(factor, paid)
    stages, masses = np.zeros((2, horizon + 1, len(start)))
    masses[0] = start
    for step in range(horizon):
        stages[horizon - 1 - step] = rewards + backup @ stages[horizon - step]
        masses[step + 1] = masses[step] @ backup
    shares = np.maximum(masses[:-1, 0], 0)
    means = np.array([shares @ stages[:-1], shares @ stages[1:]]) / shares.sum()
    totals = np.array([masses[:-1].sum(axis=0), masses[:-2].sum(axis=0)])
    return stages, means, cho_solve(factor, totals.T).T
