"""What the decoder knows of each context, whichever way the transitions are held."""

import math
from functools import cached_property
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast.tables.ids import terminal_codes

MAX_FLOW_CELLS = 2**23  # Of actions x states^2: 64 MB a table, and a climb keeps several.
MAX_POSTERIOR_CELLS = 2**30  # Of contexts x states: 4 GB of posteriors.


class Counted(Protocol):
    """The ids and first contexts of some counts, whose transitions may lie elsewhere."""

    context_ids: Array
    action_ids: Array
    terminal_contexts: Array
    starts: Ints

    @property
    def n_contexts(self) -> int: ...

    @property
    def n_actions(self) -> int: ...

    @property
    def n_transitions(self) -> int: ...


class Contexts:
    """All that the decoder knows of each context without reading its transitions.

    Inside the decoder the terminal states come first, so that free states can be added at the end.
    Labels are uint16, and a context in no transition holds any label.

    Attributes
    ----------
    first : the number of terminal states, and so the first free state.
    free : codes of the contexts to be labelled, those in a transition and not terminal.
    visits : transitions that leave or reach each context; `arrivals` are those that reach it.
    classes : groups of contexts with about as many arrivals, which share a prior over the states.
    n_repeats : transitions from a free context to itself.
    degrees, n_edges : distinct transitions at each context and in all, which set a sweep's cost.
    """

    degrees: Ints
    n_edges: int

    def __init__(self, counts: Counted, departures: Ints, arrivals: Ints, repeats: Ints) -> None:
        self.n_transitions = int(departures.sum())
        if not self.n_transitions:
            raise ValueError(
                "There are no transitions to decode. At least one episode needs two contexts."
            )
        self.counts = counts
        self.n_contexts, self.n_actions = counts.n_contexts, counts.n_actions
        self.arrivals, self.visits = arrivals, departures + arrivals
        self.terminal = terminal_codes(counts.context_ids, counts.terminal_contexts)
        self.first = len(self.terminal)
        self.n_repeats = int(repeats.sum() - repeats[self.terminal].sum())
        movable = self.visits > 0
        movable[self.terminal] = False
        self.free = np.flatnonzero(movable)
        self.classes = np.where(movable, free_classes(arrivals, self.first), self.first)
        self.classes[self.terminal] = np.arange(self.first)
        self.n_classes = int(self.classes.max()) + 1

    @cached_property
    def members(self) -> sp.csc_array:
        """The matrix [class, context] that sums rows by their class."""
        n = self.n_contexts
        return sp.csc_array((np.ones(n, np.float32), self.classes, np.arange(n + 1)))

    @cached_property
    def branching(self) -> float:
        """The mean number of other transitions at the free end of a random one."""
        visits = self.visits[self.free].astype(np.float64)
        return max(float(visits @ visits) / max(visits.sum(), 1) - 1, 1)

    @property
    def max_states(self) -> int:
        """The most free states whose tables are allowed."""
        return most_states(self.counts)

    def check_states(self, n_states: int) -> int:
        """Return the size for `n_states` free states, if the data and the limits allow it."""
        if n_states > len(self.free):
            raise ValueError(
                f"n_states is {n_states}, but only {len(self.free)} contexts are in a transition "
                "and not terminal. Ask for fewer states."
            )
        if n_states > self.max_states:
            raise ValueError(
                f"{n_states} states and {self.first} terminal contexts are too many for "
                f"{self.n_actions} actions and {self.n_contexts} contexts: actions x states^2 may "
                "not exceed 2^23, nor contexts x states 2^30."
            )
        return self.first + n_states

    def labels(self, states: Ints | int) -> Ints:
        """Return labels that put the free contexts in `states`, counted from 0."""
        labels = np.full(self.n_contexts, self.first, np.uint16)
        labels[self.free] = self.first + np.asarray(states, dtype=np.int64)
        labels[self.terminal] = np.arange(self.first)
        return labels

    def flows(self, labels: Ints, size: int, n_jobs: int | None = 1) -> Floats:
        """Count the transitions [action, state, next state] among `size` states."""
        raise NotImplementedError


def free_classes(arrivals: Ints, first: int) -> Ints:
    """Return a class per half octave. Each terminal context, and the unseen, have earlier ones."""
    return (2 * np.log2(arrivals + 1) + 1).astype(np.int64) + first


def most_states(counts: Counted) -> int:
    """Return the most free states whose tables are allowed, with room to split each in two."""
    by_flows = math.isqrt(MAX_FLOW_CELLS // counts.n_actions)
    return min(by_flows, MAX_POSTERIOR_CELLS // counts.n_contexts) - len(counts.terminal_contexts)
