"""Estimates of each cell's share of the visits, and the chance of being observed that follows."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.arguments import (
    check_choice,
    check_codes,
    check_floats,
    check_integer,
    check_number,
    check_probabilities,
    first_offender,
)
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.data.splitting import folds

if TYPE_CHECKING:
    from bmdp_fast.models.block_mdp import BlockMDP


MAX_TABLE = 200_000_000  # Shares, which take 1.6 GB.
FOLDS = 5  # Each estimate then has four fifths of the visits, and so is much like the final one.


def _visits(
    contexts: ArrayLike, actions: ArrayLike, n_contexts: int, n_actions: int
) -> tuple[Ints, Ints]:
    size = check_integer("n_contexts", n_contexts) * check_integer("n_actions", n_actions)
    if size > MAX_TABLE:
        raise ValueError(
            f"A table of {n_contexts} x {n_actions} shares is past the limit of {MAX_TABLE:,} "
            "cells. Leave the propensities to RewardCompleter, which estimates them sparsely."
        )
    rows = check_codes("contexts", contexts, n_contexts)
    columns = check_codes("actions", actions, n_actions)
    if rows.shape != columns.shape or not rows.size:
        raise ValueError(
            f"contexts and actions must have one shape and some visits, got {rows.shape} and "
            f"{columns.shape}."
        )
    return rows.ravel(), columns.ravel()


def count_shares(
    contexts: ArrayLike,
    actions: ArrayLike,
    *,
    n_contexts: int,
    n_actions: int,
    smoothing: float = 0.1,
    decay: float = 1.0,
) -> Floats:
    """Estimate the shares from smoothed counts of the visits.

    Parameters
    ----------
    contexts, actions : array of int
        The visits, oldest first.
    n_contexts, n_actions : int
    smoothing : float
        Visits added to every cell.
    decay : float
        Each new visit multiplies the counts of all cells by this.

    Examples
    --------
    >>> count_shares([0, 0, 0, 1], [0, 0, 1, 0], n_contexts=2, n_actions=2, smoothing=1)
    array([[0.375, 0.25 ],
           [0.25 , 0.125]])
    """
    rows, columns = _visits(contexts, actions, n_contexts, n_actions)
    smoothing = check_number("smoothing", smoothing, 0)
    weights = check_number("decay", decay, 0, 1, ends="(]") ** np.arange(len(rows))[::-1]
    cells = rows.astype(np.int64) * n_actions + columns
    counts = np.bincount(cells, weights, n_contexts * n_actions) + smoothing
    return counts.reshape(n_contexts, n_actions) / counts.sum()


def cloned_shares(
    contexts: ArrayLike,
    actions: ArrayLike,
    context_features: ArrayLike,
    *,
    n_actions: int,
    smoothing: float = 0.1,
) -> Floats:
    """Estimate the shares by behaviour cloning: a context's share times a softmax policy.

    Parameters
    ----------
    contexts, actions : array of int
    context_features : array, shape (n_contexts, n_features)
        What the policy, a multinomial logistic regression, sees of each context.
    n_actions : int
    smoothing : float
        Visits added to every cell when counting contexts, and to each action never taken.

    Examples
    --------
    >>> shares = cloned_shares([0, 1] * 50, [0, 1] * 50, [[0.0], [1.0], [1.0]], n_actions=2)
    >>> shares.argmax(axis=1)  # Context 2 was never visited, but resembles context 1.
    array([0, 1, 1])
    """
    from sklearn.linear_model import LogisticRegression

    features = check_floats("context_features", context_features)
    if features.ndim != 2 or 0 in features.shape:
        raise ValueError(f"context_features must have a row per context, got {features.shape}.")
    rows, columns = _visits(contexts, actions, len(features), n_actions)
    smoothing = check_number("smoothing", smoothing, 0)
    cells, counts = np.unique(rows.astype(np.int64) * n_actions + columns, return_counts=True)
    taken = np.unique(columns)
    policy = np.full((len(features), n_actions), smoothing / len(rows))
    policy[:, taken] = 1
    if len(taken) > 1:
        spreads = features.std(axis=0)
        scaled = (features - features.mean(axis=0)) / np.where(spreads > 0, spreads, 1)
        with single_threaded():
            clone = LogisticRegression(max_iter=1000)
            clone.fit(scaled[cells // n_actions], cells % n_actions, sample_weight=counts)
            policy[:, taken] = clone.predict_proba(scaled)
    visits = np.bincount(rows, minlength=len(features)) + smoothing * n_actions
    return policy * (visits / visits.sum() / policy.sum(axis=1))[:, None]


def mixed_shares(
    contexts: ArrayLike,
    actions: ArrayLike,
    context_features: ArrayLike,
    *,
    n_actions: int,
    smoothing: float = 0.1,
    mix: float | Literal["auto"] = 0.5,
    random_state: Seed = None,
) -> Floats:
    """Return `mix` times `cloned_shares` plus ``1 - mix`` times `count_shares`.

    With ``mix="auto"`` the weight is the one under which held-out visits are likeliest, in five
    folds that `random_state` draws. `smoothing` and the other arguments go to those two functions.

    Examples
    --------
    >>> mixed_shares([0, 1] * 50, [0, 1] * 50, [[0.0], [1.0]], n_actions=2).round(1)
    array([[0.5, 0. ],
           [0. , 0.5]])
    """

    def both(rows: ArrayLike, columns: ArrayLike) -> tuple[Floats, Floats]:
        options: dict[str, Any] = {"n_actions": n_actions, "smoothing": smoothing}
        cloned = cloned_shares(rows, columns, context_features, **options)
        return cloned, count_shares(rows, columns, n_contexts=len(cloned), **options)

    if isinstance(mix, str):
        check_choice("mix", mix, ("auto",))
    else:
        mix = check_number("mix", mix, 0, 1)
    cloned, counted = both(contexts, actions)
    if mix == "auto":
        visits = _visits(contexts, actions, *cloned.shape)
        mix = _held_out_mix(both, *visits, as_generator(random_state))
    return mix * cloned + (1 - mix) * counted


def _held_out_mix(
    both: Callable[[Ints, Ints], tuple[Floats, Floats]],
    rows: Ints,
    columns: Ints,
    rng: np.random.Generator,
) -> float:
    """Return the weight of the first of two estimates that predicts held-out visits best."""
    from scipy.optimize import minimize_scalar

    if len(rows) < FOLDS:
        raise ValueError(f"mix='auto' needs at least {FOLDS} visits to hold out, got {len(rows)}.")
    # Sorting first makes the folds the same for any order of the visits.
    order, parts = np.lexsort((columns, rows)), []
    for fold in folds(len(order), 1 / FOLDS, rng):
        held, kept = order[fold], order[~fold]
        tables = both(rows[kept], columns[kept])
        parts.append([table[rows[held], columns[held]] for table in tables])
    shares = np.concatenate(parts, axis=1)
    first, second = shares[:, shares.any(axis=0)]  # Unsmoothed, both can rule a visit out.
    best = minimize_scalar(lambda w: -np.log(w * first + (1 - w) * second).sum(), bounds=(0, 1))
    return float(best.x)


def occupancy_shares(
    model: "BlockMDP", policy: ArrayLike | None = None, *, episode_length: int
) -> Floats:
    """Return the exact shares of a known model and policy (uniform if None).

    Examples
    --------
    >>> from bmdp_fast import BlockMDP
    >>> model = BlockMDP(np.full((2, 2, 2), 0.5), [0, 1])
    >>> occupancy_shares(model, [1, 0], episode_length=5)
    array([[0. , 0.5],
           [0.5, 0. ]])
    """
    from bmdp_fast.models.occupancy import occupancy

    return occupancy(model, policy, episode_length=episode_length)


def observation_chance(shares: ArrayLike, n_rewards: int) -> Floats:
    """Return ``1 - (1 - shares)**n_rewards``, the chance of a cell being observed at least once.

    Examples
    --------
    >>> observation_chance([0.5, 0.01], 2)
    array([0.75  , 0.0199])
    """
    array = check_probabilities("shares", shares)
    if (above := array > 1).any():
        raise ValueError(f"shares must be at most 1, but {first_offender('shares', array, above)}.")
    with np.errstate(divide="ignore"):
        return -np.expm1(check_integer("n_rewards", n_rewards) * np.log1p(-array))
