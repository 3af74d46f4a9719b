"""Where episodes ended outside the terminal contexts, and the chances of that in a decoded model.

The states are found from next contexts alone, so the contexts of one state may differ in how often
they end an episode. Each therefore has chances of its own, shrunk towards those of its state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast.data.counts import Entries
from bmdp_fast.data.steps import tally
from bmdp_fast.decoding.graphs.contexts import Contexts
from bmdp_fast.decoding.graphs.graph import Shard
from bmdp_fast.regression.shrinkage import shrink_means

# Outcomes such as "paid" and "left" each deserve a state. More dead ends than this are rather the
# last layer of a task, whose states are still to be found.
MAX_DEAD_ENDS = 8
MAX_CELLS = 2**26  # Of contexts x actions, 512 MB. Beyond, a context's actions share one chance.


class Endings(NamedTuple):
    """The transitions that `ended` an episode, and the `tries` [x, a] that they are a part of.

    `tries` has a single column if one for each action would be too much.
    """

    ended: Entries
    tries: Array


def count_endings(
    graph: Contexts, map_shards: Callable[..., list[Any]], marked: Entries, dead: Ints
) -> Endings | None:
    """Return the endings that are `marked` or that reach the `dead` codes, or None for none."""
    if not len(marked.counts) and not len(dead):
        return None
    marked, dead = (
        marked.take(~np.isin(marked.targets, graph.terminal)),
        np.setdiff1d(dead, graph.terminal),
    )
    if not len(marked.counts) and not len(dead):
        return None
    n_columns = graph.n_actions if graph.n_contexts * graph.n_actions <= MAX_CELLS else 1
    tries, arriving = zip(*map_shards(1, _decisions, n_columns, dead), strict=True)
    ended = np.hstack([marked.take(~np.isin(marked.targets, dead)), *arriving])
    return Endings(Entries._make(ended), np.concatenate(tries))


def _decisions(shard: Shard, n_columns: int, dead: Ints) -> tuple[Array, Entries]:
    """Return the tries of a shard's contexts, and their transitions to the `dead` codes."""
    indptr, *columns = shard.leaving
    targets, actions, counts = (column[indptr[0] : indptr[-1]] for column in columns)
    rows = np.repeat(np.arange(shard.n_rows), np.diff(indptr))
    tries = tally(rows, actions.astype(np.int32) % n_columns, counts, (shard.n_rows, n_columns))
    entries = Entries(shard.origin + rows, actions, targets, counts)
    return tries, entries.take(np.isin(targets, dead))


def ended_flows(ended: Entries, labels: Ints, shape: tuple[int, ...]) -> Array:
    """Count the transitions [action, state, next state] that ended an episode."""
    rows = ended.actions * shape[1] + labels[ended.sources]
    flows = tally(rows, labels[ended.targets], ended.counts, (shape[0] * shape[1], shape[2]))
    return flows.reshape(shape)


def ending_chances(endings: Endings, labels: Ints) -> Floats:
    """Return the chance that a decision ends the episode: [x, a], or [x] for a single column."""
    ended, tries = endings
    ends = tally(ended.sources, ended.actions % tries.shape[1], ended.counts, tries.shape)
    chances = np.full(tries.shape, ends.sum() / tries.sum())
    order = np.argsort(labels, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if tries[members].any():
            chances[members] = _within_state(ends[members], tries[members])
    return chances[:, 0] if tries.shape[1] == 1 else chances


def _within_state(ends: Array, tries: Array) -> Floats:
    """Shrink each action's rate towards the state's, and each context's towards the action's."""
    by_action = _shrunk(ends.sum(axis=0), tries.sum(axis=0), ends.sum() / tries.sum())
    return np.column_stack(list(map(_shrunk, ends.T, tries.T, by_action)))


def _shrunk(ends: Array, tries: Array, mean: float) -> Floats:
    """Return the rates of some groups, shrunk towards `mean` as far as they look alike."""
    squares = ends * (1 - mean) ** 2 + (tries - ends) * mean**2
    return np.clip(mean + shrink_means(tries, ends - tries * mean, squares).means, 0, 1)
