"""Contexts that linger, as when a process is sampled faster than it moves.

At each step a context x stays put with its own chance r(x), and otherwise *moves* as in a Block
MDP, which may bring it back to itself:

    P(y | x, a) = r(x) [y = x] + (1 - r(x)) p(f(y) | f(x), a) q(y | f(y))

A stay says nothing about states, so they are decoded from the moves alone. Which repeats were
stays is not seen, and is estimated by EM.
"""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast.data.counts import TransitionCounts, counts_from_edges, entries_of
from bmdp_fast.data.edges import frozen_edges
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.graph import Graph
from bmdp_fast.decoding.graphs.sharded import CountTotals

MIN_EXCESS = 0.02  # Unexplained repeats below this share of the transitions distort nothing.
MIN_SPREADS = 4.0  # The excess must also be so many standard deviations.
EM_ROUNDS = 4, 5  # Fits of how much the chances differ, and EM steps after each.


class Lingering(NamedTuple):
    """Each context's chance of staying put, and the transitions that are not stays."""

    chances: Floats
    moves: TransitionCounts


class Repeats:
    """The transitions of a graph that lead from a free context to itself."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        indptr, targets, actions, weights = graph.edges[0]
        sources = np.repeat(np.arange(graph.n_contexts, dtype=np.int32), np.diff(indptr))
        entries = np.flatnonzero(sources == targets)
        self.entries = entries[~np.isin(targets[entries], graph.terminal)]
        self.contexts, self.actions = targets[self.entries], actions[self.entries]
        self.counts = weights[self.entries].astype(np.float64)

    def exceed(self, labels: Ints, size: int) -> bool:
        """Tell whether there are clearly more repeats than a block model with `labels` expects."""
        graph = self.graph
        sources, actions, _, weights = entries_of(graph.counts)
        free = ~np.isin(sources, graph.terminal)
        flows = graph.flows(labels, size)
        expected = weights[free] @ _returns(flows, graph.arrivals, labels, sources, actions)[free]
        return bool(_excess(self.counts.sum(), float(expected), graph.n_transitions))

    def explain(self, labels: Ints, size: int) -> Lingering:
        """Estimate the chances of staying, each shrunk towards the mean, given the labels."""
        graph, contexts, n = self.graph, self.contexts, self.graph.n_contexts
        flows, states = graph.flows(labels, size), labels[contexts]
        departures = (graph.visits - graph.arrivals).astype(np.float64)
        departures[graph.terminal] = 0
        # Where a state has one context the data cannot tell, and EM stays near this start.
        chances = np.full(n, self.counts.sum() / (departures.sum() + 1))
        stays = self.counts * 0.5
        for step in range(EM_ROUNDS[0] * EM_ROUNDS[1]):
            moved, totals = flows.copy(), np.bincount(contexts, stays, n)
            np.subtract.at(moved, (self.actions, states, states), stays)
            back = _returns(moved, graph.arrivals - totals, labels, contexts, self.actions)
            own = chances[contexts]
            stays = self.counts * own / (own + (1 - own) * back)
            totals = np.bincount(contexts, stays, n)
            outcomes = np.column_stack([totals, departures - totals])[None]
            if step % EM_ROUNDS[1] == 0:
                strength = flow.marginal_gain(outcomes)[1]
            chances = flow.smoothed(outcomes, strength)[0, :, 0]
        chances[graph.terminal] = 0
        return Lingering(chances, self._without(stays))

    def _without(self, stays: Floats) -> TransitionCounts:
        """Return the counts less the stays, rounded so that the errors do not add up."""
        graph, counts = self.graph, self.graph.counts
        indptr, targets, actions, weights = graph.edges[0]
        kept = np.diff(np.rint(np.cumsum(self.counts - stays)), prepend=0)
        # A context that only ever repeats must still be in a transition, to get a label.
        repeats = np.bincount(self.contexts, self.counts, graph.n_contexts)
        alone = (graph.visits == 2 * repeats)[self.contexts]
        weights = weights.copy()
        weights[self.entries] = np.clip(kept, alone, self.counts)
        used = np.flatnonzero(weights)
        edges = np.searchsorted(used, indptr), targets[used], actions[used], weights[used]
        return counts_from_edges(
            frozen_edges(edges),
            counts.starts,
            counts.context_ids,
            counts.action_ids,
            counts.terminal_contexts,
        )


def _excess(repeats: float, expected: float, n_transitions: int) -> float:
    """Return the repeats beyond those expected, as a share of all transitions, or 0 if few."""
    least = max(MIN_EXCESS * n_transitions, MIN_SPREADS * np.sqrt(expected + 1))
    return float(repeats - expected) / n_transitions if repeats - expected > least else 0.0


def may_linger(graph: Graph) -> bool:
    """Tell, at no cost, whether there are enough repeats to be worth a closer look."""
    return bool(_excess(graph.n_repeats, 0, graph.n_transitions))


def unexplained_repeats(repeats: int, totals: CountTotals) -> float:
    """Return the excess of repeats over what the groups explain, from totals alone."""
    flows, groups = totals.flows.sum(axis=0, keepdims=True), totals.groups
    departures = totals.departures.copy()
    departures[terminals_of(totals)] = 0
    back = _returns(flows, totals.arrivals, groups, np.arange(len(groups)), np.zeros_like(groups))
    return _excess(repeats, float(departures @ back), totals.n_transitions)


def _returns(flows: Floats, arrivals: Array, labels: Ints, contexts: Ints, actions: Ints) -> Floats:
    """Return the chance that a move from each context, by each action, leads back to it."""
    within = flow.smoothed(flows).diagonal(axis1=1, axis2=2)
    emissions = arrivals / np.maximum(np.bincount(labels, arrivals), 1)[labels]
    return within[actions, labels[contexts]] * emissions[contexts]
