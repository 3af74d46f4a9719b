"""Belief propagation with EM: posteriors that allow for the doubt in every neighbour's label."""

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels import propagation as kernels
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import WIDTH, padded
from bmdp_fast.decoding import flows as flow
from bmdp_fast.decoding.graph import Graph
from bmdp_fast.decoding.solution import Solution, doubt_of, fit_prior

MAX_SWEEPS = 300
TOLERANCE = 5e-4  # Mean change of a belief in one sweep.
WINDOW = 10  # Sweeps over which the evidence must rise.
PROBE_SWEEPS = 25


def memory_needed(graph: Graph, size: int) -> int:
    """Return the bytes that one run takes."""
    if graph.n_edges >= 2**31:
        return 2**63
    rows = graph.n_edges + 2 * graph.n_contexts + int(graph.degrees.max())
    return 4 * padded(size) * rows + 16 * graph.n_edges


def _later_ends(graph: Graph) -> Ints:
    """Return the end of each edge that a sweep visits last, whose cavity its slot must hold."""
    indptr, targets, _, _ = graph.edges[0]
    sources = np.repeat(np.arange(graph.n_contexts, dtype=np.int32), np.diff(indptr))
    return np.maximum(sources, targets, out=sources)


def _has_stalled(history: list[float]) -> bool:
    """Tell whether the evidence is level, or has long been wandering below its peak."""
    tolerance = max(0.3, 1e-3 * history[-1])
    if len(history) >= WINDOW and np.ptp(history[-WINDOW:]) < tolerance:
        return True
    # The first sweeps inherit the overconfidence of hard labels.
    earlier = history[WINDOW : -3 * WINDOW]
    return bool(earlier) and max(history[-3 * WINDOW :]) < max(earlier) + tolerance


def propagate(
    graph: Graph,
    labels: Ints,
    flows: Floats,
    *,
    held: int = 0,
    max_sweeps: int = MAX_SWEEPS,
) -> Solution:
    """Run from beliefs that are sure of `labels`, learning p after the first `held` sweeps."""
    n_actions, size, _ = flows.shape
    width = padded(size)
    beliefs = np.eye(size, width, dtype=np.float32)[labels]
    cavities = beliefs[_later_ends(graph)]
    start = graph.flows(labels, size)
    mass = np.zeros((n_actions + 1, width))
    mass[:-1, :size], mass[-1, :size] = start.sum(axis=2), start.sum(axis=(0, 1))
    recent = np.zeros(mass.shape, np.float32), np.zeros((n_actions, size, width), np.float32)
    messages = np.empty((graph.degrees.max(), width), np.float32)
    scratch = messages, np.empty(mass.shape, np.float32), np.empty((3, width), np.float32)
    contexts = np.flatnonzero(graph.visits)
    pieces = graph.pieces(contexts, 2**28 // (width * max(width, 32)))
    members = sp.csc_array(
        (np.ones(graph.n_contexts, np.float32), graph.kinds, np.arange(graph.n_contexts + 1))
    )
    total = graph.n_transitions
    history: list[float] = []
    converged = False
    while len(history) < max_sweeps and not converged:
        if len(history) % 4 == 0:  # The prior changes slowly, and is dear on small graphs.
            prior = fit_prior(graph, (members @ beliefs)[:, :size].astype(np.float64))
        affinities = flow.affinities(flows)
        table, pairs = flow.as_table(affinities, affinities, 1), np.zeros(recent[1].shape)
        diagonal = np.ones((n_actions, width), np.float32)
        diagonal[:, :size] = affinities.diagonal(axis1=1, axis2=2)
        bethe, change = 0.0, 0.0
        for piece in pieces:
            graph.tick()
            part, moved = kernels.propagate(
                *(graph.edges, graph.slots, piece, graph.kinds, prior.table, table, diagonal),
                *(beliefs, cavities, (mass, pairs), recent, scratch, graph.visits, float(total)),
            )
            bethe, change = bethe + part, change + moved / (2 * total)
        graph.tick(1)
        expected = np.einsum("as,ast,t->", mass[:-1, :size], affinities, mass[-1, :size]) / total
        history.append(bethe + total - expected)
        found = pairs[:, :, :size].transpose(0, 2, 1) * affinities
        if len(history) > held:
            flows = found
        if len(history) > held + 1:
            converged = change < TOLERANCE or _has_stalled(history[held:])

    # Cheeseman and Stutz: charge for the parameters as if the expected counts had been seen.
    charge = np.sum(found * np.log(affinities)) - flow.marginal_gain(found)[0]
    evidence = bethe - charge - (prior.fitted - prior.marginal)
    labels = graph.labels(beliefs[graph.free, graph.first : size].argmax(axis=1))
    doubt = doubt_of(graph, beliefs, labels)
    return Solution(labels, beliefs, found, float(evidence), doubt, len(history), converged, True)


def sharp_flows(graph: Graph, size: int, rng: np.random.Generator) -> Floats:
    """Return flows for a random p that tells the states apart, and visits them equally."""
    flows = rng.dirichlet(np.full(size, 0.5), (graph.n_actions, size)) + 0.1 / size
    for _ in range(5):
        flows /= flows.sum(axis=(0, 1))
        flows /= flows.sum(axis=2, keepdims=True)
    return flows * graph.n_transitions / flows.sum()


def probe(graph: Graph, n_rounds: int, rng: np.random.Generator) -> Floats:
    """Look for any division of the contexts in two; return the strongest leanings [context, 8].

    Near the threshold, propagation finds a division only from a good guess of which actions keep
    it and which swap it. Linearised, eight guesses cost less than one full run. Each is scaled so
    that noise neither grows nor fades, which lets only true structure grow.
    """
    visits = graph.visits[graph.free].astype(np.float64)
    branching = max(np.square(visits).sum() / visits.sum() - 1, 1)
    usage = np.bincount(graph.edges[0][2], graph.edges[0][3], graph.n_actions) / graph.n_transitions
    pieces, ends = graph.pieces(graph.free, 2**24), _later_ends(graph)
    best = np.zeros((graph.n_contexts, 0), np.float32)
    # Random guesses suit structure spread over the actions, and single actions the opposite.
    alone = np.argsort(-usage, kind="stable")[: min(np.count_nonzero(usage), 4 * n_rounds)]
    singles = np.arange(graph.n_actions)[:, None] == np.resize(alone, padded(2 * len(alone)) // 2)
    n_random = 4 * n_rounds * (len(alone) > 1)
    guesses = np.hstack([rng.standard_normal((graph.n_actions, n_random)), singles])
    guesses = np.clip(guesses / np.sqrt(branching * (usage @ np.square(guesses))), -0.9, 0.9)
    for four in np.hsplit(guesses, guesses.shape[1] // 4):
        couplings = np.ascontiguousarray(np.hstack([four, -four]), dtype=np.float32)
        leanings = np.zeros((graph.n_contexts, WIDTH), np.float32)
        leanings[graph.free] = 0.1 * rng.standard_normal((len(graph.free), WIDTH), np.float32)
        cavities = leanings[ends]
        mean = np.average(leanings, axis=0, weights=graph.visits).astype(np.float32)
        for _ in range(PROBE_SWEEPS):
            for piece in pieces:
                graph.tick()
                kernels.probe(
                    *(graph.edges, graph.slots, piece, couplings),
                    *(leanings, cavities, mean, float(graph.n_transitions)),
                )
        graph.tick(1)
        best = np.hstack([best, leanings - mean])
        best = best[:, np.argsort(-np.einsum("xl,xl->l", best, best), kind="stable")[:WIDTH]]
    return best
