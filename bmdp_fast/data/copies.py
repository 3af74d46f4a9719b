"""Telling copies of an episode, which are no new evidence, from episodes that really recur.

Short episodes recur by chance, and so do long ones where few paths are likely. An episode is
*distinctive* if chance would not repeat it: its path is too unlikely under the log's own table of
transitions, or it holds a measurement that no other episode has.
"""

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.threads import spans
from bmdp_fast.data.counts import TransitionCounts, entries_of
from bmdp_fast.data.episodes import Episodes, content_draws
from bmdp_fast.data.trajectories import CHUNK, Trajectories

RARE = 0.01  # Expected occurrences below which a repeat is taken for a copy.
FAR_BEYOND = 1e-6  # The same where copies are dropped, and a mistake would lose evidence.
DECIMALS = 4  # A reward with no more than these may be a price or a count, which do recur.
MIN_MEASUREMENTS = 30  # Fewer different values may be all that there are.
MAX_REMEMBERED = 256  # Episodes in a fingerprint. They show an overlap of about 1% of a log.

Log = Episodes | Trajectories


def copy_groups(log: Log) -> Ints:
    """Number the episodes by their content. Only the copies of a distinctive one share a number."""
    if isinstance(log, Episodes):
        paths, numbers = np.unique(content_draws(log, 0), return_inverse=True)
        if len(paths) == len(log):
            return numbers
    hashes = episode_hashes(log)
    order = np.argsort(hashes, kind="stable")
    repeats = np.append(False, np.diff(hashes[order]) == 0)
    if repeats.any():
        repeats &= distinctive(log, hashes)[order]
    numbers = np.empty(len(log), np.int64)
    numbers[order] = np.cumsum(~repeats) - 1
    return numbers


def originals_of(log: Episodes, counts: TransitionCounts) -> Ints:
    """Return the positions of the episodes that are not copies far beyond chance.

    Only the episodes that recur are looked up in the log's `counts`, so this costs little. Each is
    judged by the table without its own repeats, by which it would vouch for itself.
    """
    paths = content_draws(log, 0) + log.terminated
    if np.diff(np.sort(paths)).all():
        return np.arange(len(log))
    numbers = pd.factorize(paths)[0]
    sizes, examples = np.bincount(numbers), np.empty(numbers.max() + 1, np.int64)
    examples[numbers], recur = np.arange(len(log)), np.flatnonzero(sizes > 1)
    some, repeats = log[examples[recur]], sizes[recur] - 1
    owners, steps = np.repeat(np.arange(len(some)), some.lengths - 1), some.transitions()
    *entries, totals = entries_of(counts)
    shape = log.n_contexts, log.n_actions, log.n_contexts
    places = np.searchsorted(
        np.ravel_multi_index(entries, shape), np.ravel_multi_index(steps, shape)
    )
    departures = np.bincount(entries[0], totals, log.n_contexts)
    tries, hits = (
        table[codes] - repeats[owners] * _repeats(owners * len(table) + codes)
        for table, codes in ((departures, steps[0]), (totals, places))
    )
    starts = counts.starts[some.contexts[some.offsets[:-1]]]
    expected = np.log(starts) + np.bincount(owners, np.log(hits / tries), len(some))
    if not len(copied := recur[expected < np.log(FAR_BEYOND)]):
        return np.arange(len(log))
    # If every episode is there twice, the short ones were copied along with the long.
    kept = sizes // np.gcd.reduce(sizes)
    kept[copied] = 1
    return np.flatnonzero(pd.Series(numbers).groupby(numbers).cumcount() < kept[numbers])


def fingerprint(log: Log) -> Ints:
    """Return a hash of the whole log, and then those of some of its distinctive episodes."""
    hashes = episode_hashes(log)
    some = np.unique(hashes[distinctive(log, hashes)])[:MAX_REMEMBERED]
    return np.concatenate([hashes.sum(keepdims=True), some]).view(np.int64)


def episode_hashes(log: Log) -> Array:
    """Hash each episode by its ids or observations, actions and rewards, as in any other log."""
    times = np.arange(log.offsets[-1]) - np.repeat(log.offsets[:-1], log.lengths)
    rows, decided = _context_hashes(log), np.zeros(len(times), np.uint64)
    steps = _mixed(_action_hashes(log), _reward_hashes(log))
    decided[np.delete(np.arange(len(times)), log.offsets[1:] - 1)] = steps
    sums = np.add.reduceat(_mixed(rows, decided, times), log.offsets[:-1]) if len(log) else rows
    return _mixed(sums, log.terminated)


def distinctive(log: Log, hashes: Array) -> Bools:
    """Tell which episodes chance would not repeat, given their `episode_hashes`."""
    contexts, owners = _context_hashes(log), np.repeat(np.arange(len(log)), log.lengths - 1)
    sources, targets = (
        np.delete(contexts, log.offsets[1:] - 1),
        np.delete(contexts, log.offsets[:-1]),
    )
    moves = _mixed(sources, _action_hashes(log), targets)
    surprises = np.bincount(owners, np.log(_repeats(sources) / _repeats(moves)), len(log))
    unlikely = np.log(_repeats(contexts[log.offsets[:-1]])) - surprises < np.log(RARE)

    originals = np.flatnonzero(~pd.Series(hashes).duplicated().to_numpy()[owners])
    if isinstance(log, Trajectories):
        marks, least = sources[originals], len(originals) / 2
    elif log.rewards is not None:
        rewards = np.nan_to_num(log.rewards[originals])
        # Rewards that are fixed for each transition give only as many values as transitions.
        least = 2 * len(pd.unique(moves[originals]))
        originals = originals[np.round(rewards, DECIMALS) != rewards]
        marks = log.rewards[originals]
    else:
        return unlikely
    alone = originals[_repeats(marks) == 1]
    if len(alone) < max(least, MIN_MEASUREMENTS):
        return unlikely
    return unlikely | np.isin(hashes, hashes[owners[alone]])


def _repeats(values: Array) -> Floats:
    """Return how often each entry's value occurs."""
    codes = pd.factorize(values)[0]
    return np.bincount(codes)[codes] * 1.0


def _mixed(first: Array, *others: Array) -> Array:
    for other in others:
        first = pd.util.hash_array(first) + other.astype(np.uint64)
    return pd.util.hash_array(first)


def _row_hashes(rows: Array) -> Array:
    if rows.dtype.kind not in "biuf":
        return pd.util.hash_array(rows.astype(object))
    rows = rows.reshape(len(rows), int(np.prod(rows.shape[1:])))
    weights = pd.util.hash_array(np.arange(1, rows.shape[1] + 1)) | np.uint64(1)
    hashes = np.empty(len(rows), np.uint64)
    for start, stop in spans(len(rows), CHUNK // rows.shape[1] + 1):
        # Every NaN and both zeros must give one hash.
        block = np.nan_to_num(rows[start:stop].astype(np.float64) + 0.0, nan=np.pi)
        hashes[start:stop] = pd.util.hash_array(block.ravel()).reshape(block.shape) @ weights
    return hashes


def _context_hashes(log: Log) -> Array:
    if isinstance(log, Trajectories):
        return _row_hashes(log.observations)
    return pd.util.hash_array(log.context_ids)[log.contexts]


def _action_hashes(log: Log) -> Array:
    if log.actions is None:
        return np.zeros(log.n_transitions, np.uint64)
    if isinstance(log, Trajectories):
        return _row_hashes(log.actions)
    return pd.util.hash_array(log.action_ids)[log.actions]


def _reward_hashes(log: Log) -> Array:
    return _row_hashes(np.zeros(log.n_transitions) if log.rewards is None else log.rewards)
