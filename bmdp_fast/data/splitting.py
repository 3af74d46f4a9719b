"""Holding data out: the one way in which a log is dealt into training and test sets."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Bools, Ints
from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.data.episodes import Episodes, content_order, revised

MIN_PIECES = 100  # Long episodes are cut, so that any share can be held out to within about 1%.


def folds(groups: Ints | int, share: float, rng: np.random.Generator) -> Iterator[Bools]:
    """Return disjoint masks of rows to hold out, each a random `share` of the groups.

    `groups` numbers each row's group, and the rows of a group stay together. An integer stands for
    that many rows, each alone. The draws go to the groups in the order of their numbers, so rows
    that are numbered or sorted by their content fall in the same folds however they arrived.

    There are as many folds as fit, and a `share` of 1 / k puts every row in one. A fold is never
    empty and never everything, so a single group gives none. All the draws are made by this call,
    and each mask only when it is asked for.

    Examples
    --------
    >>> [int(held.sum()) for held in folds(10, 0.4, np.random.default_rng(0))]
    [4, 4]
    """
    if isinstance(groups, np.ndarray):
        distinct, owners = np.unique(groups, return_inverse=True)
        draws = rng.random(len(distinct))
        row_draws = draws[owners]
    else:
        row_draws = draws = rng.random(groups)
    n_groups = len(draws)
    if n_groups < 2:
        return iter(())
    size = min(max(share * n_groups, 1), n_groups - 1)
    n_folds = int(round(n_groups / size, 9))  # Rounding error must not cost the last fold.
    bounds = np.round(size * np.arange(n_folds + 1)).astype(int)
    limits = np.append(np.sort(draws), np.inf)[bounds]
    return ((low <= row_draws) & (row_draws < high) for low, high in pairwise(limits))


def pieces_of(episodes: Episodes) -> Episodes:
    """Cut any episode that is over a hundredth of the log, and sort the pieces by content."""
    pieces = cut(episodes, max(episodes.n_transitions // MIN_PIECES, 1))
    return pieces[content_order(pieces)]


def split_pieces(
    episodes: Episodes, test_size: float, rng: np.random.Generator
) -> tuple[Episodes, Episodes]:
    """Return training pieces, and a share `test_size` of the pieces to test on."""
    pieces = pieces_of(episodes)
    held = next(folds(len(pieces), test_size, rng), np.zeros(len(pieces), dtype=bool))
    return pieces[np.flatnonzero(~held)], pieces[np.flatnonzero(held)]


def split_counts(
    data: Any, counts: TransitionCounts, test_size: float, rng: np.random.Generator
) -> tuple[TransitionCounts, TransitionCounts]:
    """Hold out whole episodes where there are some, and single transitions otherwise."""
    if isinstance(data, Episodes):
        train, test = map(TransitionCounts.from_episodes, split_pieces(data, test_size, rng))
        if train.n_transitions and test.n_transitions:
            return train, test
    train, test = counts.split(test_size, random_state=rng)
    if not train.n_transitions or not test.n_transitions:
        raise ValueError(f"{counts.n_transitions} transitions are too few to hold some out.")
    return train, test


def cut(episodes: Episodes, size: int) -> Episodes:
    """Return pieces of at most `size` transitions, each starting where the last one ended."""
    lengths = episodes.lengths
    if lengths.max(initial=0) <= size + 1:
        return episodes
    steps = np.arange(len(episodes.contexts)) - np.repeat(episodes.offsets[:-1], lengths)
    joints = (steps % size == 0) & (steps > 0) & (steps < np.repeat(lengths - 1, lengths))
    ends = np.cumsum(1 + joints)
    terminated = np.zeros(len(episodes) + np.count_nonzero(joints), dtype=bool)
    last_pieces = np.cumsum(joints)[episodes.offsets[1:] - 1] + np.arange(len(episodes))
    terminated[last_pieces] = episodes.terminated
    return revised(
        episodes,
        contexts=np.repeat(episodes.contexts, 1 + joints),
        offsets=np.append(ends[joints | (steps == 0)] - 1, ends[-1]),
        terminated=terminated,
        episode_ids=None,
    )
