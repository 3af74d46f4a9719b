"""Bernstein's inequality for Markov chains with restarts (Theorems 9 and 10), and a check of it.

Let Z be the sum of a function over every context of T episodes of length H. Then

    P(Z - E[Z] > u) <= exp(-u^2 / (2 T H V + 2 M u / 3))

with ``V = (1 + sqrt(2) eta (2 eta - 1))^2`` times the function's largest one-step variance, as in
Lemma 9, and ``M = (2 eta - 1)`` times its largest magnitude. Here eta is that of the chain of
contexts, which can be as large as the cube of the model's.

A zero probability makes eta infinite, but the chain over k steps may still be regular (appendix L).
Every k-th context is then a chain to which the proof applies, and Hölder's inequality joins the k
moment generating functions, which multiplies V and M by k. That is Theorem 13 with its constants
made explicit, and with no need for its union bound.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from bmdp_fast._kernels.concentration import sum_episodes
from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.arguments import (
    check_floats,
    check_integer,
    check_number,
    check_shape,
    first_offender,
)
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import single_threaded, spans, thread_map
from bmdp_fast.models.block_mdp import STEPS_PER_CALL, BlockMDP, alias_table, model_tables
from bmdp_fast.models.occupancy import chances, power_sum
from bmdp_fast.theory.behaviour import Behaviour, context_rows
from bmdp_fast.theory.structure import emission_range, largest_ratio

MAX_TRIALS = 2**28  # Every trial's sum is kept, and these fill 2 GiB.
STRIDES = 2, 4, 8, 16, 32, 64  # Tried when one step gives no finite bound, as with a zero entry.
SIGMAS = np.arange(1, 8) / 2  # The default deviations, in standard deviations of the sum.


class BernsteinBound(NamedTuple):
    """A bound on the upper tail of a sum. The lower tail has the same one.

    Attributes
    ----------
    mean : float
        The expected sum.
    variance, magnitude : float
        The paper's T H V and M.
    eta : float
        The regularity of the chain of contexts and of its start, over the bound's `steps`. If it is
        infinite, the bound says nothing: the tail is 1 and the radius infinite.

    Examples
    --------
    >>> BernsteinBound(mean=0, variance=1, magnitude=0, eta=1).tail(2).round(3).item()
    0.135
    """

    mean: float
    variance: float
    magnitude: float
    eta: float

    def tail(self, deviation: ArrayLike) -> Any:
        """Bound the chance that the sum exceeds its mean by more than `deviation`."""
        u = check_floats("deviation", deviation)
        if (u < 0).any():
            raise ValueError(
                f"deviation must not be negative, but {first_offender('deviation', u, u < 0)}."
            )
        with np.errstate(all="ignore"):
            exponent = u / (2 * self.variance / u + 2 * self.magnitude / 3)
        return np.exp(-np.where(u > 0, exponent, 0))

    def radius(self, probability: ArrayLike) -> Any:
        """Return the deviation whose `tail` is `probability`. Halve that for both tails."""
        chance = check_floats("probability", probability)
        if (bad := (chance <= 0) | (chance >= 1)).any():
            offender = first_offender("probability", chance, bad)
            raise ValueError(f"probability must lie strictly between 0 and 1, but {offender}.")
        linear = -np.log(chance) * self.magnitude / 3
        return linear + np.sqrt(linear**2 - 2 * self.variance * np.log(chance))


@single_threaded()
def bernstein_bound(
    model: BlockMDP,
    function: ArrayLike,
    n_episodes: int,
    *,
    episode_length: int,
    policy: ArrayLike | None = None,
    steps: int | None = None,
) -> BernsteinBound:
    """Return the bound on the sum of a function of the context over a log.

    Parameters
    ----------
    model : BlockMDP
        Any chain P is ``BlockMDP(P, range(len(P)))``.
    function : array
        ``function[x]``, or ``function[h, x]`` with `episode_length` values of h.
    n_episodes, episode_length : int
    policy : array, optional
        As in `BlockMDP.simulate`. None is uniform.
    steps : int, optional
        Take the chain so many steps at a time, as in appendix L. None is 1 if that gives a bound,
        and otherwise the power of two, up to 64, that gives the least variance.

    Examples
    --------
    >>> chain = BlockMDP([[0.6, 0.4], [0.4, 0.6]], [0, 1])
    >>> bound = bernstein_bound(chain, [0, 1], 100, episode_length=10)
    >>> round(bound.mean), round(bound.radius(0.05)), round(float(bound.tail(300)), 4)
    (500, 205, 0.0017)
    """
    behaviour = Behaviour(model, policy, episode_length)
    n_episodes = check_integer("n_episodes", n_episodes)
    values = _check_function(behaviour, function)
    if steps is not None:
        steps = check_integer("steps", steps, at_most=episode_length)
    means = np.array([np.bincount(model.decoding, model.emissions * row) for row in values], float)
    mean = float(n_episodes * (model.initial @ values[0] + _later_mean(behaviour, means)))

    def bound(stride: int) -> BernsteinBound:
        eta, variance = _constants(behaviour, values, means, stride)
        if eta > 1e50:
            return BernsteinBound(mean, np.inf, np.inf, eta)
        variance *= n_episodes * episode_length * (1 + np.sqrt(2) * eta * (2 * eta - 1)) ** 2
        magnitude = (2 * eta - 1) * np.abs(values).max()
        return BernsteinBound(mean, float(stride * variance), float(stride * magnitude), eta)

    first = bound(steps or 1)
    if steps or np.isfinite(first.variance):
        return first
    others = [bound(stride) for stride in STRIDES if stride < episode_length]
    return min([first, *others], key=lambda each: each.variance)


def _constants(
    behaviour: Behaviour, values: Floats, means: Floats, stride: int
) -> tuple[float, float]:
    """Return eta, and the largest variance of the function, `stride` steps after any context."""
    model, chains = behaviour.model, behaviour.chains
    squares = (values - means[:, model.decoding]) ** 2
    within = np.array([np.bincount(model.decoding, model.emissions * row) for row in squares])
    centred = means - means.mean(axis=1, keepdims=True)
    highs, lows = emission_range(model)

    def laws() -> Iterator[tuple[Floats, int]]:
        """Yield distributions [row, state], and the step at which they hold."""
        rows = behaviour.second[None]
        for step in range(1, stride):  # Each of the interleaved chains has a start of its own.
            yield rows, step
            rows = rows @ chains[min(step, len(chains) - 1)]
        for step, stage in enumerate(behaviour.stages[: behaviour.n_steps + 1 - stride]):
            between = [chains[min(at, len(chains) - 1)] for at in range(step + 1, step + stride)]
            rows = context_rows(model, stage)
            yield rows @ reduce(np.matmul, between) if between else rows, step + stride

    eta = largest_ratio(model.initial.max(), model.initial.min())
    variance = ((values - (values @ model.initial)[:, None]) ** 2 @ model.initial).max()
    for rows, step in laws():
        along = largest_ratio((rows * highs).max(axis=1), (rows * lows).min(axis=1))
        eta = max(eta, along, largest_ratio(rows.max(axis=0), rows.min(axis=0)))
        for later in range(min(step, len(values) - 1), len(values)):
            spread = rows @ (within[later] + centred[later] ** 2) - (rows @ centred[later]) ** 2
            variance = max(variance, spread.max())
    return eta, variance


def _check_function(behaviour: Behaviour, function: ArrayLike) -> Floats:
    values, n = check_floats("function", function), behaviour.model.n_contexts
    check_shape("function", values, (n,), (behaviour.n_steps + 1, n), meaning="[x] or [h, x]")
    return np.array(values, order="C", ndmin=2)


def _later_mean(behaviour: Behaviour, means: Array) -> float:
    """Return the expected sum after an episode's first context, from the states' `means` [h, s]."""
    states, chains = behaviour.second, behaviour.chains
    if len(chains) == len(means) == 1:
        return states @ power_sum(chains[0], behaviour.n_steps) @ means[0]
    total = 0.0
    for step in range(1, behaviour.n_steps + 1):
        total += states @ means[min(step, len(means) - 1)]
        states = states @ chains[min(step, len(chains) - 1)]
    return total


@single_threaded()
def check_bernstein(
    model: BlockMDP,
    function: ArrayLike,
    n_episodes: int,
    *,
    episode_length: int,
    policy: ArrayLike | None = None,
    bound: BernsteinBound | None = None,
    deviations: ArrayLike | None = None,
    n_trials: int = 10_000,
    confidence: float = 0.99,
    progress: bool = False,
    random_state: Seed = None,
    n_jobs: int | None = 1,
) -> pd.DataFrame:
    """Simulate many logs, keeping one sum for each, and set their tail beside the bound.

    Parameters
    ----------
    model, function, n_episodes, episode_length, policy
        As in `bernstein_bound`.
    bound : BernsteinBound, optional
        A bound of your own to check in place of the theorem's.
    deviations : array, optional
        Where to compare. The default is 0.5, 1, ..., 3.5 standard deviations of the sum.
    n_trials : int
        Logs to simulate.
    confidence : float
        The chance that all the Clopper-Pearson intervals hold together.
    progress : bool
    random_state : int, Generator, RandomState or None
    n_jobs : int
        Threads. The result does not depend on it.

    Returns
    -------
    DataFrame
        A row a deviation, with the `bound`, the `empirical` tail and its interval `low` to `high`.
        The `looseness` is the bound's radius at `high`, over the deviation: the bound is at least
        so many times too wide. `holds` is False where the whole interval lies above the bound.

    Examples
    --------
    >>> chain = BlockMDP([[0.6, 0.4], [0.4, 0.6]], [0, 1])
    >>> table = check_bernstein(chain, [0, 1], 10, episode_length=10, random_state=0)
    >>> bool(table.holds.all()), bool(table.looseness.min() > 4)
    (True, True)
    """
    behaviour = Behaviour(model, policy, episode_length)
    theorem = bernstein_bound(
        model, function, n_episodes, episode_length=episode_length, policy=policy
    )
    bound = theorem if bound is None else bound
    if not isinstance(bound, BernsteinBound):
        raise TypeError(f"bound must be a BernsteinBound, got {type(bound).__name__}.")
    n_trials = check_integer("n_trials", n_trials, at_least=2, at_most=MAX_TRIALS)
    confidence = check_number("confidence", confidence, 0, 1, ends="()")
    if deviations is not None:
        bound.tail(deviations)
    values = _check_function(behaviour, function)
    totals = simulate_sums(behaviour, values, n_episodes, n_trials, progress, random_state, n_jobs)
    levels = SIGMAS * totals.std() if deviations is None else np.ravel(deviations).astype(float)
    rounding = 1e-12 * n_episodes * episode_length * np.abs(values).max()
    ranks = np.searchsorted(np.sort(totals), theorem.mean + levels + rounding, side="right")
    above, risk = n_trials - ranks, (1 - confidence) / (2 * max(len(levels), 1))
    low = np.where(above > 0, betaincinv(np.maximum(above, 1), ranks + 1, risk), 0)
    high = np.where(ranks > 0, betaincinv(above + 1, np.maximum(ranks, 1), 1 - risk), 1)
    radii = bound.radius(np.minimum(high, 1 - 1e-12))
    return pd.DataFrame(
        {
            "deviation": levels,
            "bound": bound.tail(levels),
            "empirical": above / n_trials,
            "low": low,
            "high": high,
            "looseness": np.divide(
                radii, levels, out=np.full(len(radii), np.inf), where=levels > 0
            ),
            "holds": low <= bound.tail(levels),
        }
    )


def simulate_sums(
    behaviour: Behaviour,
    values: Floats,
    n_episodes: int,
    n_trials: int,
    progress: bool,
    random_state: Seed,
    n_jobs: int | None,
) -> Floats:
    """Return the sum of `values` [h, x] over each of `n_trials` simulated logs."""
    model, stages, length = behaviour.model, behaviour.stages, behaviour.n_steps + 1
    one_row = len(stages) == 1 and behaviour.shared
    rows = np.concatenate([chances(s[:1] if one_row else s, model.n_actions) for s in stages])
    codes = np.tile(np.arange(model.n_actions), len(rows))
    actions = alias_table(rows.ravel(), codes, model.n_actions * np.arange(len(rows) + 1))
    seed = as_generator(random_state).integers(2**64, dtype=np.uint64)
    shape = int(n_episodes), length, 0 if one_row else len(stages)
    shared = *model_tables(model), actions, model.decoding, values, shape, seed
    blocks, totals = (
        spans(n_trials * shape[0], max(8 * STEPS_PER_CALL // length, 1)),
        np.zeros(n_trials),
    )
    with progress_bar(progress, "Simulating", total=blocks[-1][1], unit="episode") as advance:

        def run(block: tuple[int, int]) -> Floats:
            part = np.zeros((block[1] - 1) // shape[0] - block[0] // shape[0] + 1)
            sum_episodes(*shared, block, part)
            advance(block[1] - block[0])
            return part

        for block, part in zip(blocks, thread_map(run, blocks, n_jobs), strict=True):
            totals[block[0] // shape[0] :][: len(part)] += part
    return totals
