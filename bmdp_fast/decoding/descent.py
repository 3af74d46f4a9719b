"""Climbing the likelihood from given labels."""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels import sweeps
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast._support.threads import thread_map
from bmdp_fast.decoding import flows as flow
from bmdp_fast.decoding.graph import Graph

MAX_SWEEPS = 100
SETTLED = 1e-3  # The share of contexts that may still be moving when a climb ends.
SAFE_MARGIN = 15.0  # Nats by which a quick score must lead for the exact one to be skipped.


class Labelling(NamedTuple):
    """Hard labels, their flows and gain, and each context's log-likelihood in every state."""

    labels: Ints
    flows: Floats
    gain: float
    scores: Floats
    n_iter: int
    converged: bool

    @property
    def size(self) -> int:
        """The number of states, terminal ones included."""
        return self.flows.shape[1]


def score_table(flows: Floats) -> Floats:
    """Return the forward and backward log-probabilities of Algorithm 2, up to common terms."""
    logs = np.log(flow.affinities(flows))
    return flow.as_table(logs, logs, 0)


def best_states(
    graph: Graph,
    pieces: list[Ints],
    labels: Ints,
    table: Floats,
    scores: Floats,
    n_jobs: int | None,
) -> Ints:
    """Score the pieces' contexts with all labels held still, and return their best states."""

    def score(piece: Ints) -> Ints:
        graph.tick()
        best = np.empty(len(piece), np.uint16)
        sweeps.score_contexts(graph.edges, piece, labels, table, graph.first, scores, best)
        return best

    return np.concatenate(thread_map(score, pieces, n_jobs))


def climb(
    graph: Graph, labels: Ints, size: int, *, max_sweeps: int = MAX_SWEEPS, n_jobs: int | None = 1
) -> Labelling:
    """Move contexts among `size` states until hardly any wants to move.

    A context with few transitions beside those between states barely changes p by moving. Where
    most are like that, quick sweeps with p held still come first, and exact moves are kept for the
    busy and the doubtful contexts.
    """
    labels = labels.copy()
    scores = np.zeros((graph.n_contexts, padded(size)), np.float32)
    flows = graph.flows(labels, size, n_jobs)
    contexts, n_quick = graph.free, 0
    busy = graph.visits[contexts] > graph.n_transitions / (20 * graph.n_actions * size**2)
    if len(contexts) > 2000 and graph.visits[contexts[busy]].sum() < graph.n_transitions:
        flows, n_quick, settled = _quick_sweeps(graph, labels, flows, scores, max_sweeps, n_jobs)
        if n_quick == max_sweeps:
            return Labelling(labels, flows, flow.gain(flows), scores, n_quick, settled)
        if settled:
            own = scores[np.arange(len(labels)), labels, None]
            rivals = np.flatnonzero((scores[:, graph.first : size] > own - SAFE_MARGIN).ravel())
            doubtful = np.bincount(rivals // (size - graph.first), minlength=len(labels)) > 1
            # Doubt this widespread on a large graph comes from twin states, which no move mends.
            widespread = graph.degrees[doubtful].sum() > max(graph.n_edges // 5, 2**19)
            contexts = contexts[busy if widespread else busy | doubtful[contexts]]
    flows, n_exact, settled = exact_sweeps(
        graph, contexts, labels, flows, scores, max_sweeps - n_quick
    )
    return Labelling(labels, flows, flow.gain(flows), scores, n_quick + n_exact, settled)


def _quick_sweeps(
    graph: Graph, labels: Ints, flows: Floats, scores: Floats, limit: int, n_jobs: int | None
) -> tuple[Floats, int, bool]:
    # Moving everyone at once can oscillate, so the labels are renewed after each of 8 stages.
    stages = [
        (stage, graph.pieces(stage, min(2**21, max(graph.n_edges // 16, 2**16)) + 2**10))
        for stage in np.array_split(graph.free, 8)
    ]
    height = -np.inf
    for sweep in range(1, limit + 1):
        table, before = score_table(flows), labels.copy()
        for stage, pieces in stages:
            labels[stage] = best_states(graph, pieces, labels, table, scores, n_jobs)
        flows, moves = graph.updated_flows(flows, before, labels, n_jobs), np.sum(before != labels)
        graph.tick(1)
        previous, height = height, flow.gain(flows)
        if height - previous < SETTLED * height or moves <= SETTLED * len(graph.free):
            return flows, sweep, height >= previous - SETTLED * height
    return flows, limit, False


def exact_sweeps(
    graph: Graph, contexts: Ints, labels: Ints, flows: Floats, scores: Floats, limit: int
) -> tuple[Floats, int, bool]:
    n_actions, size, _ = flows.shape
    width = padded(size)
    table = flow.as_table(flows, flows, 0, np.float64)
    diagonal = np.zeros((n_actions, width))
    diagonal[:, :size] = flows.diagonal(axis1=1, axis2=2)
    blocks = table, diagonal, table[:n_actions].sum(axis=1), table[n_actions:].sum(axis=(0, 1))
    tally = (
        np.zeros((2 * n_actions, 1 << (width - 1).bit_length())),
        np.zeros(n_actions),
        np.full(n_actions, -1.0),
        np.empty(2 * n_actions * size + 1, np.int64),
        np.empty(n_actions + 1, np.int64),
    )
    pieces = graph.pieces(contexts, 2**26 // width)
    sweep, settled = 0, False
    while sweep < limit and not settled:
        moves = 0
        for piece in pieces:
            graph.tick()
            moves += sweeps.exchange(graph.edges, piece, labels, graph.first, blocks, tally, scores)
        graph.tick(1)
        sweep, settled = sweep + 1, moves <= SETTLED * len(graph.free)
    return table[n_actions:, :, :size].copy(), sweep, settled


def split_states(
    graph: Graph, labels: Ints, size: int, states: Ints, rng: np.random.Generator
) -> Ints:
    """Move a random half of each of `states` to a new state, numbered from `size`."""
    twins = np.arange(size, dtype=np.uint16)
    twins[states] = size + np.arange(len(states))
    return np.where(rng.random(len(labels)) < 0.5, twins[labels], labels)


def regrouped(
    graph: Graph, found: Labelling, attempt: int, rng: np.random.Generator, n_jobs: int | None
) -> Labelling:
    """Try to leave a local optimum: split states, climb, merge the most alike, and climb again.

    The first attempt splits every state, which mends gross faults. As merging tends to undo such
    splits, every other attempt first dissolves a random state, and some split only half of them.
    """
    labels, size, first = found.labels, found.size, graph.first
    if attempt % 2 and size > first + 2:
        gone, size = rng.integers(first, size), size - 1
        labels = labels - (labels > gone)
        homeless = found.labels == gone
        labels[homeless] = rng.integers(first, size, np.count_nonzero(homeless))
        labels = climb(graph, labels, size, max_sweeps=2, n_jobs=n_jobs).labels
    states = first + rng.permutation(size - first)
    states = states[: len(states) // 2] if attempt % 4 == 2 else states
    labels = split_states(graph, labels, size, states, rng)
    wider = climb(graph, labels, size + len(states), max_sweeps=5, n_jobs=n_jobs)
    groups = flow.merge_down(wider.flows, first, found.size)
    return climb(graph, groups[wider.labels], found.size, n_jobs=n_jobs)
