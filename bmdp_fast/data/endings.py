"""Dead ends: contexts that end every episode which reaches them, though the log does not say so.

A model knows nothing of what follows a context that is never left, and guesses that episodes go on
from there as they do elsewhere. That is right for a rare context at which a few episodes happened
to be cut off. It is wrong for a page named "logged out", which is terminal.
"""

from typing import TypeVar

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Ints
from bmdp_fast.data.counts import (
    Entries,
    TransitionCounts,
    all_endings,
    edges_of,
    marked_endings,
    with_marked_endings,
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
    terminal = terminals_of(log)
    left = _departures(log) if isinstance(log, Episodes) else np.diff(edges_of(log)[0])
    if np.delete(left, terminal).all():
        return log.context_ids[:0]
    if isinstance(log, Episodes):
        departures, ended = left, log.offsets[1:][log.terminated & (log.lengths > 1)] - 1
        visits = _tally(log, log.contexts) - _tally(log, log.contexts[ended])
    else:
        _, targets, _, repeats = edges_of(log)
        departures, arrivals = _departures(log), _tally(log, targets, repeats)
        visits = open_visits(log.starts, departures, arrivals, marked_endings(log))
    return log.context_ids[dead_codes(visits, departures, terminal)]


def open_visits(starts: Ints, departures: Array, arrivals: Array, ended: Entries) -> Array:
    """Count the visits to each context, less the arrivals known to have `ended` an episode."""
    # Where nothing is known of episodes, each transition may have been one.
    firsts = starts if starts.any() else departures
    return firsts + arrivals - np.bincount(ended.targets, ended.counts, len(starts))


def dead_codes(visits: Array, departures: Array, terminal: Ints) -> Ints:
    """Return the codes of the dead ends, from each context's `open_visits` and departures."""
    visits, departures = (np.delete(each, terminal) for each in (visits, departures))
    unleft = np.flatnonzero(departures == 0)
    n_stops, n_visits, rare = np.maximum(visits - departures, 0).sum(), visits.sum(), visits[unleft]
    dead: Bools = np.zeros(len(unleft), dtype=bool)
    # The episodes that a dead end explains were not cut off, which may show up rarer ones.
    while True:
        explained: int = rare[dead].sum()
        cut_off = (n_stops - explained) / max(n_visits - explained, 1)
        found: Bools = ~dead & (cut_off**rare * len(visits) < BY_CHANCE)
        if not found.any():
            return np.delete(np.arange(len(visits) + len(terminal)), terminal)[unleft[dead]]
        dead |= found


def with_dead_ends(log: Log) -> Log:
    """Return the log with its `dead_ends` declared terminal, or the same log if it has none."""
    found: Array = dead_ends(log)
    if not len(found):
        return log
    terminal = [*log.terminal_contexts, *found]
    if isinstance(log, Episodes):
        return revised(log, terminal_contexts=terminal)
    return with_terminal_contexts(log, terminal)


def ending_at_dead_ends(counts: TransitionCounts, most_terminal: int) -> TransitionCounts:
    """Return `with_dead_ends` for a model that gives each terminal context a state of its own.

    If they are too many for that, reaching one is marked as an ending, for the same values.
    """
    if not len(found := dead_ends(counts)):
        return counts
    declared = with_terminal_contexts(counts, [*counts.terminal_contexts, *found])
    if len(found) <= most_terminal:
        return declared
    return with_marked_endings(counts, all_endings(declared))


def _departures(log: Episodes | TransitionCounts) -> Array:
    """Count the transitions from each context."""
    if isinstance(log, Episodes):
        return _tally(log, log.contexts) - _tally(log, log.contexts[log.offsets[1:] - 1])
    indptr, _, _, repeats = edges_of(log)
    left, departures = np.flatnonzero(np.diff(indptr)), np.zeros(log.n_contexts)
    departures[left] = np.add.reduceat(repeats, indptr[left], dtype=np.float64)
    return departures


def _tally(log: Episodes | TransitionCounts, contexts: Ints, repeats: Ints | None = None) -> Array:
    return np.bincount(contexts, repeats, log.n_contexts)
