"""Belief propagation with EM: posteriors that allow for every neighbour's uncertain label.

The evidence is minus the Bethe free energy, less the Cheeseman-Stutz charge for the parameters.

References
----------
A. Decelle, F. Krzakala, C. Moore and L. Zdeborova, "Asymptotic analysis of the stochastic block
model for modular networks and its algorithmic applications", Physical Review E 84, 066106, 2011.

D. M. Chickering and D. Heckerman, "Efficient approximations for the marginal likelihood of Bayesian
networks with hidden variables", Machine Learning 29, 1997.
"""

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels import propagation as kernels
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.graph import Graph
from bmdp_fast.decoding.graphs.local_search import SETTLED, Advance, silent
from bmdp_fast.decoding.graphs.solution import Solution, edge_error, fit_prior

MAX_SWEEPS = 300  # A guard against beliefs that neither settle nor stall. Reaching it warns.
TOLERANCE = 5e-4  # Mean change of a belief in one sweep.
WINDOW = 10  # Sweeps over which the evidence must rise.
CREEP = 0.01  # Nats per parameter that it gains in a window just by fitting noise.
PRIOR_SWEEPS = 4  # Between fits of the prior, which changes slowly and is dear on small graphs.
SWING = 4  # Sweeps that cover the cycles into which beliefs can fall.


def memory_needed(graph: Graph, size: int) -> int:
    """Return the bytes that one run takes."""
    if graph.n_edges >= 2**31:
        return 2**63
    rows = graph.n_edges + 2 * graph.n_contexts + int(graph.degrees.max())
    return 4 * padded(size) * rows + 16 * graph.n_edges


def later_ends(graph: Graph) -> Ints:
    """Return the end of each edge that a sweep visits last, whose cavity its slot must hold."""
    indptr, targets, _, _ = graph.edges[0]
    sources = np.repeat(np.arange(graph.n_contexts, dtype=np.int32), np.diff(indptr))
    return np.maximum(sources, targets, out=sources)


def _has_stalled(history: list[float], n_parameters: int) -> bool:
    """Tell whether the evidence is level, or has long been wandering below its peak."""
    tolerance = max(CREEP * n_parameters, SETTLED * history[-1])
    if len(history) >= WINDOW and np.ptp(history[-WINDOW:]) < tolerance:
        return True
    # The first sweeps inherit the overconfidence of hard labels.
    earlier = history[WINDOW : -3 * WINDOW]
    return bool(earlier) and max(history[-3 * WINDOW :]) < max(earlier) + tolerance


def propagate(
    graph: Graph,
    labels: Ints,
    size: int,
    guess: Floats | None = None,
    *,
    max_sweeps: int = MAX_SWEEPS,
    advance: Advance = silent,
) -> Solution:
    """Run from beliefs that are sure of `labels`, and from their flows or a `guess` at them.

    A guess is held still at first, while the beliefs come into line with it.
    """
    n_actions, width = graph.n_actions, padded(size)
    beliefs = np.eye(size, width, dtype=np.float32)[labels]
    cavities = beliefs[later_ends(graph)]
    start = graph.flows(labels, size)
    flows, held = (start, 0) if guess is None else (guess, WINDOW)
    mass = np.zeros((n_actions + 1, width))
    mass[:-1, :size], mass[-1, :size] = start.sum(axis=2), start.sum(axis=(0, 1))
    recent = np.zeros(mass.shape, np.float32), np.zeros((n_actions, size, width), np.float32)
    messages = np.empty((graph.degrees.max(), width), np.float32)
    scratch = messages, np.empty(mass.shape, np.float32), np.empty((3, width), np.float32)
    contexts = np.flatnonzero(graph.visits)
    pieces = graph.pieces(contexts, 2**28 // (width * max(width, 32)))
    members = sp.csc_array(
        (np.ones(graph.n_contexts, np.float32), graph.classes, np.arange(graph.n_contexts + 1))
    )
    total = graph.n_transitions
    history: list[float] = []
    converged = False
    while len(history) < max_sweeps and not converged:
        if fresh_prior := len(history) % PRIOR_SWEEPS == 0:
            prior = fit_prior(graph, (members @ beliefs)[:, :size].astype(np.float64))
        affinities = flow.affinities(flows)
        table, pairs = flow.as_table(affinities, affinities, 1), np.zeros(recent[1].shape)
        diagonal = np.ones((n_actions, width), np.float32)
        diagonal[:, :size] = affinities.diagonal(axis1=1, axis2=2)
        bethe, change = 0.0, 0.0
        for piece in pieces:
            part, moved = kernels.propagate(
                graph.edges,
                graph.slots,
                piece,
                graph.classes,
                prior.table,
                table,
                diagonal,
                beliefs,
                cavities,
                (mass, pairs),
                recent,
                scratch,
                graph.visits,
                float(total),
            )
            bethe, change = bethe + part, change + moved / (2 * total)
        advance(1)
        expected = np.einsum("as,ast,t->", mass[:-1, :size], affinities, mass[-1, :size]) / total
        history.append(bethe + total - expected)
        found = pairs[:, :, :size].transpose(0, 2, 1) * affinities
        if len(history) > held:
            flows = found
        if len(history) > held + 1:
            still = fresh_prior and change < TOLERANCE
            converged = still or _has_stalled(history[held:], flows.size)

    # The Bethe estimate holds at a fixed point. Beliefs that still swing can overstate it, by an
    # amount of the second order in their change, for each transition.
    bethe = min(history[-1 if change < TOLERANCE else -SWING :]) - total * change**2
    # Cheeseman and Stutz: charge for the parameters as if the expected counts had been seen.
    charge = np.sum(found * np.log(flow.affinities(found))) - flow.marginal_gain(found)[0]
    evidence = bethe - charge - (prior.fitted - prior.marginal)
    labels = graph.labels(beliefs[graph.free, graph.first : size].argmax(axis=1))
    error = edge_error(graph, beliefs, labels)
    return Solution(labels, beliefs, found, float(evidence), error, len(history), converged)
