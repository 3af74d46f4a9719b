"""Dead ends: contexts that end every episode which reaches them, though the log does not say so.

A model knows nothing of what follows a context that is never left, and guesses that episodes go on
from there as they do elsewhere. That is right for a rare context at which a few episodes happened
to be cut off. It is wrong for a page named "logged out", which is terminal.
"""

from typing import TypeVar

import numpy as np

from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast.data.counts import (
    TransitionCounts,
    edges_of,
    entries_of,
    marked_endings,
    with_terminal_contexts,
)
from bmdp_fast.data.episodes import Episodes, revised
from bmdp_fast.data.labelled import terminals_of

Log = TypeVar("Log", Episodes, TransitionCounts)

BY_CHANCE = 1e-6  # Of the logs whose episodes are cut off at random, the share given a dead end.


def dead_ends(log: Episodes | TransitionCounts) -> Array:
    """Return the ids of the contexts that are never left, and end too many episodes for chance.

    Terminal contexts are not among them, and episodes flagged as terminated are no evidence.
    """
    departures = _departures(log)
    never_left = departures == 0
    never_left[terminals_of(log)] = False
    if not never_left.any():
        return log.context_ids[:0]
    visits = _open_visits(log, departures)
    visits[terminals_of(log)] = departures[terminals_of(log)] = 0
    cut_off = np.maximum(visits - departures, 0).sum() / max(visits.sum(), 1)
    return log.context_ids[never_left & (cut_off**visits < BY_CHANCE / log.n_contexts)]


def with_dead_ends(log: Log) -> Log:
    """Return the log with its `dead_ends` declared terminal, or the same log if it has none."""
    if not len(found := dead_ends(log)):
        return log
    terminal = [*log.terminal_contexts, *found]
    if isinstance(log, Episodes):
        return revised(log, terminal_contexts=terminal)
    return with_terminal_contexts(log, terminal)


def _departures(log: Episodes | TransitionCounts) -> Array:
    """Count the transitions from each context."""
    if isinstance(log, Episodes):
        return _tally(log, log.contexts) - _tally(log, log.contexts[log.offsets[1:] - 1])
    indptr, _, _, repeats = edges_of(log)
    left, departures = np.flatnonzero(np.diff(indptr)), np.zeros(log.n_contexts)
    departures[left] = np.add.reduceat(repeats, indptr[left], dtype=np.float64)
    return departures


def _open_visits(log: Episodes | TransitionCounts, departures: Array) -> Array:
    """Count the visits to each context, less the arrivals known to have ended an episode."""
    if isinstance(log, Episodes):
        ended = log.offsets[1:][log.terminated & (log.lengths > 1)] - 1
        return _tally(log, log.contexts) - _tally(log, log.contexts[ended])
    entries, marked = entries_of(log), marked_endings(log)
    arrivals = _tally(log, entries.targets, entries.counts)
    # Where nothing is known of episodes, each transition may have been one.
    starts = log.starts if log.starts.any() else departures
    return starts + arrivals - _tally(log, marked.targets, marked.counts)


def _tally(log: Episodes | TransitionCounts, contexts: Ints, repeats: Ints | None = None) -> Array:
    return np.bincount(contexts, repeats, log.n_contexts)
