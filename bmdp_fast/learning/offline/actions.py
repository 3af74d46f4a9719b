"""The actions that a policy chooses among, from the actions as they were logged.

Ids stay ids, and a few fixed doses stay those doses. A quantity is chosen as an offset from the
amount that the behaviour usually takes at that observation, so that one choice means "as usual".
"""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.data.trajectories import Trajectories, steps_only, trajectories_from_rows
from bmdp_fast.encoding.codebook import group_sums
from bmdp_fast.learning.offline.experience import View, acting_rows, held_out, sample_of
from bmdp_fast.linalg.nearest import nearest_centres
from bmdp_fast.regression.design import Design
from bmdp_fast.regression.linear import Linear, fit_ridge
from bmdp_fast.regression.trees import Trees, boost_means

MAX_LEVELS = 64  # More distinct numbers than this may be a quantity.
MIN_REPEATS = 10  # Of a level, on average. Fewer could be chance, or rounding.
OFFSETS, MAX_OFFSETS = 7, 24  # For each number in an action, and for all of them.
ROUNDS = 15  # Of k-means on the offsets.


class Quantities(NamedTuple):
    """Continuous actions: the behaviour's usual one, plus one of a few `offsets`.

    Attributes
    ----------
    design, slopes, trees : the usual action is linear, plus trees for each of its numbers.
    offsets : [choice, number], of which the first is zero.
    bounds : the least and the greatest logged action, in the shape of an action.
    whole : whether the logged actions were whole numbers.
    """

    design: Design
    slopes: Linear
    trees: tuple[Trees, ...]
    offsets: Floats
    bounds: Floats
    whole: bool

    def usual(self, columns: Array) -> Floats:
        """Return the behaviour's mean action [row, number]."""
        linear = self.slopes.predict(self.design.transform(columns))
        return linear + np.hstack([trees.predict(columns) for trees in self.trees])

    def nearest(self, columns: Array, actions: Array) -> Ints:
        """Return the choice that is nearest to each row's action."""
        misses = actions.reshape(len(actions), -1) - self.usual(columns)
        return nearest_centres(misses / self.scales, self.offsets / self.scales)[0]

    @property
    def scales(self) -> Floats:
        """The range of each number, or one if it is constant."""
        widths = np.ptp(self.bounds, axis=0).ravel()
        return np.where(widths > 0, widths, 1)

    def amounts(self, columns: Array, choices: Ints) -> Array:
        """Return the action that each row's choice stands for."""
        found = self.usual(columns) + self.offsets[choices]
        found = found.reshape(-1, *self.bounds.shape[1:]).clip(*self.bounds)
        return np.rint(found).astype(np.int64) if self.whole else found


def settle_actions(
    log: Trajectories, rng: np.random.Generator
) -> tuple[Trajectories, Array | None]:
    """Return a log whose actions are codes, and the action for each code.

    If the actions are a quantity, the log has them as floats [step, ...], and None stands beside.
    """
    actions, steps = log.actions, steps_only(log)
    assert actions is not None
    if steps.actions is None:
        levels, codes = np.unique(actions, axis=0, return_inverse=True)
        if len(levels) > min(MAX_LEVELS, len(actions) / MIN_REPEATS):
            return log, None
        return _with_actions(log, codes.ravel(), log.action_probabilities), levels
    many = steps.n_actions > MAX_LEVELS and actions.dtype.kind in "iu"
    if many and log.action_probabilities is None and _have_an_order(log, rng):
        return _with_actions(log, actions[:, None].astype(np.float64), None), None
    return _with_actions(log, steps.transitions()[1], log.action_probabilities), steps.action_ids


def _have_an_order(log: Trajectories, rng: np.random.Generator) -> bool:
    """Tell doses from the numbers of items, which predict rewards better as mere labels."""
    sample = sample_of(log, np.ones(log.n_transitions, bool), rng)
    assert sample.rewards is not None
    shown, codes = ~np.isnan(sample.rewards), steps_only(sample).transitions()[1]
    held, rewards = held_out(sample, rng)[shown], sample.rewards[shown]
    if held.all() or not held.any():
        return True
    table = sample.observations.reshape(len(sample.observations), -1)
    columns = np.column_stack([codes, table[acting_rows(sample), :MAX_LEVELS]])[shown]
    errors = []
    for labels in (False, True):
        categorical = (np.arange(columns.shape[1]) == 0) & labels
        trees = boost_means(columns, rewards, categorical, held=held)
        errors.append(np.square(trees.predict(columns[held])[:, 0] - rewards[held]))
    gains = errors[0] - errors[1]
    return bool(gains.sum() <= 2 * np.linalg.norm(gains))  # Two standard errors.


def _with_actions(log: Trajectories, actions: Array, probabilities: Floats | None) -> Trajectories:
    return trajectories_from_rows(
        log.observations,
        log.offsets,
        schema=log.schema,
        actions=actions,
        rewards=log.rewards,
        terminated=log.terminated,
        action_probabilities=probabilities,
    )


def fit_quantities(
    view: View, columns: Array, actions: Array, held: Bools, rng: np.random.Generator
) -> tuple[Quantities, Ints]:
    """Clone continuous actions, and return the offset that is nearest to each logged one."""
    amounts = actions.reshape(len(actions), -1).astype(np.float64)
    design = Design.fit(columns, view.categorical)
    slopes = fit_ridge(matrix := design.transform(columns), amounts)
    trees = tuple(
        boost_means(columns, misses, view.categorical, held=held, n_rounds=150, n_leaves=24)
        for misses in (amounts - slopes.predict(matrix)).T
    )
    bounds = np.array([actions.min(axis=0), actions.max(axis=0)], np.float64)
    whole = not (amounts % 1).any()
    found = Quantities(design, slopes, trees, np.zeros((1, amounts.shape[1])), bounds, whole)
    offsets = _centres_about_zero((amounts - found.usual(columns)) / found.scales, rng)
    found = found._replace(offsets=offsets * found.scales)
    return found, found.nearest(columns, actions)


def _centres_about_zero(points: Floats, rng: np.random.Generator) -> Floats:
    """Run k-means with the first centre held at zero."""
    size = min(OFFSETS * points.shape[1], MAX_OFFSETS, len(points))
    centres = points[rng.choice(len(points), size, replace=False)]
    if points.shape[1] == 1:
        centres = np.quantile(points, (np.arange(size) + 0.5) / size, axis=0)
    centres = centres[np.argsort(np.square(centres).sum(axis=1))]
    for _ in range(ROUNDS):
        centres[0] = 0
        codes, _ = nearest_centres(points, centres)
        sizes = np.bincount(codes, minlength=len(centres))
        sizes[0] += 1
        centres = group_sums(codes, points, len(centres))[sizes > 0] / sizes[sizes > 0, None]
    centres[0] = 0
    return centres
