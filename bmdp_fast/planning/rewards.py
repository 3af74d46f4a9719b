"""What a log says about rewards, kept apart for steps that go on and steps that end.

What is paid on ending belongs to that transition. Averaged into a cell apart from the chance of
ending, it would let a plan collect small shares of it again and again.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast.data.steps import Steps, tally
from bmdp_fast.models.dynamics import Dynamics
from bmdp_fast.regression.shrinkage import shrink_means

Shape = tuple[int, int]
# From contexts, actions, rewards and a shape to each cell's mean reward and that mean's variance.
TableFit = Callable[[Ints, Ints, Floats, Shape], tuple[Floats, Floats]]

EQUAL = 1e-9  # Rewards that differ by less, relative to their size, are the same.


class StepRewards(NamedTuple):
    """Mean rewards [x, a] of steps that go on and of steps that end, and those means' variances.

    `payoffs` [outcome] adds what each way of ending pays.
    """

    going: Floats
    ending: Floats
    payoffs: Floats
    going_variances: Floats
    ending_variances: Floats

    def predict(self, steps: Steps) -> Floats:
        """Return the mean reward of each step, given its outcome."""
        cells = steps.sources, steps.actions
        ending = self.ending[cells] + self.payoffs[steps.outcomes]
        return np.where(steps.endings, ending, self.going[cells])

    def expected(self, dynamics: Dynamics) -> Floats:
        """Return the mean reward of each cell."""
        rewards = self.going + dynamics.endings() * (self.ending - self.going)
        if self.payoffs.any():
            rewards += dynamics.expect(self.payoffs[:-1])
        rewards[dynamics.terminal] = 0
        return rewards


def fit_rewards(steps: Steps, shape: Shape, fit_table: TableFit) -> StepRewards:
    """Fit the revealed rewards. A table of equal ones stays exactly that."""
    steps = steps.take(~np.isnan(steps.rewards))
    scale = np.abs(steps.rewards).max(initial=0)

    def table(part: Steps, rewards: Floats) -> tuple[Floats, Floats]:
        if len(rewards) and np.ptp(rewards) > EQUAL * scale:
            return fit_table(part.sources, part.actions, rewards, shape)
        constant = np.median(rewards) if len(rewards) else 0.0
        return np.broadcast_to(constant, shape), np.broadcast_to(0.0, shape)

    on, ends = steps.take(~steps.endings), steps.take(steps.endings)
    going, going_variances = table(on, on.rewards)
    # A last step may pay its cell's usual reward as well, or something else altogether.
    usual = going[ends.sources, ends.actions]
    options = [_less_payoffs(ends, ends.rewards - share * usual, shape[0]) for share in (1, 0)]
    apart = bool(np.square(options[1][1]).sum() < np.square(options[0][1]).sum())
    payoffs, rest = options[apart]
    ending, ending_variances = table(ends, rest)
    if not apart:
        ending, ending_variances = ending + going, ending_variances + going_variances
    return StepRewards(going, ending, payoffs, going_variances, ending_variances)


def _less_payoffs(ends: Steps, rewards: Floats, n: int) -> tuple[Floats, Floats]:
    """Return each terminal context's mean reward over that of other endings, and what is left."""
    counts = np.bincount(ends.outcomes, minlength=n + 1)
    means = np.bincount(ends.outcomes, rewards, n + 1) / np.maximum(counts, 1)
    payoffs = np.where(counts > 0, means - means[n if counts[n] else counts.argmax()], 0)
    return payoffs, rewards - payoffs[ends.outcomes]


def shrunk_means(
    contexts: Ints, actions: Ints, rewards: Floats, shape: Shape
) -> tuple[Floats, Floats]:
    """Shrink each cell's mean towards a term for its action plus one for its context."""
    fitted, variances = np.full(shape, rewards.mean()), np.zeros(shape)
    for axes in ((0,), (1,), ()):
        residuals = rewards - fitted[contexts, actions]
        counts, sums, squares = (
            tally(contexts, actions, weights, shape).sum(axis=axes, keepdims=True)
            for weights in (None, residuals, residuals**2)
        )
        shrunk = shrink_means(counts, sums, squares)
        fitted += shrunk.means
        variances += shrunk.variances
    return fitted, variances


def revealed_surprises(
    steps: Steps, predicted: Floats, everything: Steps, odds: Floats | None
) -> Floats:
    """Return each reward less its prediction, scaled so that revealed ones stand for the rest.

    `odds` [x, a] is how much likelier than in `everything` each cell reveals its reward.
    """
    hidden: Bools = np.isnan(everything.rewards)
    counts = np.bincount(2 * everything.endings + hidden, minlength=4).reshape(2, 2)
    scales = counts.sum(axis=1) / np.maximum(counts[:, 0], 1)
    scales = scales[steps.endings.view(np.uint8)]
    if odds is not None:
        own = odds[steps.sources, steps.actions]
        scales = np.maximum(scales / np.where(own > 0, own, np.inf), 1)
    return np.nan_to_num(steps.rewards - predicted) * scales


class ReturnRange(NamedTuple):
    """The least and the most that a step pays if it goes on, and if it ends. None is never.

    If `imagined`, every reward was the same. Such a log has not shown what can go wrong, so the
    range allows for an ending that pays 0, or 1 where the rewards were 0.
    """

    going: Floats | None
    ending: Floats | None
    imagined: bool = False

    def widened(self, gaps: Floats, values: Floats) -> Floats:
        """Return the least and the greatest temporal difference, the imagined one included."""
        if self.imagined and self.ending is not None:
            gaps = np.append(gaps, self.ending - values.mean())
        return np.array([gaps.min(initial=0), gaps.max(initial=0)])

    def bounds(self, discount: float, n_steps: int | None) -> Floats:
        """Return the least and the most that `n_steps` decisions can earn."""

        def total(count: float) -> float:
            return count if discount == 1 else (1 - discount**count) / (1 - discount)

        count = np.inf if n_steps is None else n_steps
        options = [] if self.ending is None else [self.ending]
        if self.going is not None:
            options.append(total(count) * self.going)
            if self.ending is not None:
                options.append(
                    total(count - 1) * self.going + discount ** (count - 1) * self.ending
                )
        return np.array([np.min(options), np.max(options)])


def return_range(steps: Steps, known: Floats | None = None) -> ReturnRange:
    """Take the range of the revealed rewards and, where any is hidden, of those `known`."""
    extremes: list[Floats | None] = []
    for kind in (~steps.endings, steps.endings):
        rewards = steps.rewards[kind]
        seen = rewards[~np.isnan(rewards)]
        if len(seen) < len(rewards) and (known is not None or not len(seen)):
            seen = np.append(seen, 0 if known is None else known)
        extremes.append(np.array([seen.min(), seen.max()]) if len(seen) else None)
    going, ending = extremes
    paid = np.concatenate([pair for pair in extremes if pair is not None])
    if np.ptp(paid) or known is not None:
        return ReturnRange(going, ending)
    return ReturnRange(going, np.sort([0, paid[0] or 1]), imagined=True)
