"""A random number per episode that depends on its content, never on its place in the log."""

from typing import TYPE_CHECKING

import numpy as np

from bmdp_fast._kernels.hashing import hash_episodes
from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.frozen import read_only

if TYPE_CHECKING:
    from bmdp_fast.data.episodes import Episodes


def kernel_arrays(episodes: "Episodes") -> tuple[Ints, Ints, Ints]:
    """Return the offsets, contexts and actions as kernels take them, with no None."""
    actions = read_only(np.empty(0, np.int32)) if episodes.actions is None else episodes.actions
    return episodes.offsets, episodes.contexts, actions


def content_draws(episodes: "Episodes", seed: int) -> Floats:
    """Return a uniform number per episode, the same for the same contexts and actions."""
    draws = np.empty(len(episodes))
    hash_episodes(*kernel_arrays(episodes), np.uint64(seed), draws)
    return draws


def content_order(episodes: "Episodes") -> Ints:
    """Return the positions of the episodes, in an order that depends only on what they hold."""
    rest: Array = episodes.terminated.astype(np.float64)
    for scale, values in enumerate((episodes.rewards, episodes.action_probabilities), 2):
        if values is not None:
            owners = np.repeat(np.arange(len(episodes)), episodes.lengths - 1)
            steps = np.arange(len(owners)) - (episodes.offsets[owners] - owners)
            marks = np.nan_to_num(values, nan=np.pi) * np.sqrt(steps + scale)
            rest = rest + np.bincount(owners, marks, len(episodes))
    return np.lexsort((rest, content_draws(episodes, 0)))


def independent_draws(episodes: "Episodes", rng: np.random.Generator) -> Floats:
    """Return a uniform number per episode, with identical episodes drawing apart.

    Short episodes repeat by chance. Kept together, whole actions would fall on one side.
    """
    draws = np.empty(len(episodes))
    draws[content_order(episodes)] = rng.random(len(episodes))
    return draws
