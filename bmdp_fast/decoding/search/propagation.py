"""Belief propagation with EM: posteriors that allow for every neighbour's uncertain label.

The evidence is minus the Bethe free energy, less the Cheeseman-Stutz charge for the parameters.

References
----------
A. Decelle, F. Krzakala, C. Moore and L. Zdeborova, "Asymptotic analysis of the stochastic block
model for modular networks and its algorithmic applications", Physical Review E 84, 066106, 2011.

D. M. Chickering and D. Heckerman, "Efficient approximations for the marginal likelihood of Bayesian
networks with hidden variables", Machine Learning 29, 1997.
"""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.local_search import SETTLED, Advance, silent
from bmdp_fast.decoding.graphs.sharded import AnyGraph
from bmdp_fast.decoding.graphs.solution import Solution, edge_error, fit_prior
from bmdp_fast.decoding.search.features import ContextFeatures, StateRegression

MAX_SWEEPS = 300  # A guard against beliefs that neither settle nor stall. Reaching it warns.
TOLERANCE = 5e-4  # Mean change of a belief in one sweep.
WINDOW = 10  # Sweeps over which the evidence must rise.
CREEP = 0.01  # Nats per parameter that it gains in a window just by fitting noise.
# A fit of the prior costs about as much as a sweep over so many edges, and the regression on
# features as much as four sweeps. It is repeated at those intervals, but at least once a window.
PRIOR_EDGES, REGRESSION_SWEEPS = 10_000, 4
SWING = 4  # Sweeps that cover the cycles into which beliefs can fall.


def _has_stalled(history: list[float], n_parameters: int) -> bool:
    """Tell whether the evidence is level, or has long been wandering below its peak."""
    slight = SETTLED * history[-1]
    tolerance = max(CREEP * n_parameters, slight)
    for window, most in ((SWING, slight), (WINDOW, tolerance)):
        if len(history) >= window and max(history[-window:]) - min(history[-window:]) < most:
            return True
    # The first sweeps inherit the overconfidence of hard labels.
    earlier = history[WINDOW : -3 * WINDOW]
    return bool(earlier) and max(history[-3 * WINDOW :]) < max(earlier) + tolerance


class Start(NamedTuple):
    """Beliefs [context, padded state], their expected flows, and perhaps a `guess` at other flows.

    A guess is held still at first, while the beliefs come into line with it.
    """

    beliefs: Floats
    flows: Floats
    guess: Floats | None = None


def sure_of(graph: AnyGraph, labels: Ints, size: int, guess: Floats | None = None) -> Start:
    """Return the start whose beliefs are sure of `labels`."""
    beliefs = np.eye(size, padded(size), dtype=np.float32).take(labels, axis=0)
    return Start(beliefs, graph.flows(labels, size), guess)


def pooled_start(found: Solution, groups: Ints) -> Start:
    """Return the start that continues a propagated solution, with its states merged into groups."""
    size = int(groups.max()) + 1
    members = np.eye(size, padded(size), dtype=np.float32)[groups]
    flows = members[:, :size].T @ found.flows @ members[:, :size]
    return Start(found.posteriors[:, : found.size] @ members, flows)


def propagate(
    graph: AnyGraph,
    start: Start,
    *,
    features: ContextFeatures | None = None,
    max_sweeps: int = MAX_SWEEPS,
    advance: Advance = silent,
) -> Solution:
    """Run from a start, whose beliefs are overwritten.

    With `features`, each context's prior is tilted by a regression on them, which is fitted to the
    beliefs.
    """
    run, size = graph.propagator(start.beliefs, start.flows), start.flows.shape[1]
    flows, held = (start.flows, 0) if start.guess is None else (start.guess, WINDOW)
    regression = None if features is None else StateRegression(features, graph, size)
    interval = max(
        min(PRIOR_EDGES // graph.n_edges + 1, WINDOW), REGRESSION_SWEEPS * bool(features)
    )
    history: list[float] = []
    converged = still = False
    while len(history) < max_sweeps and not converged:
        if fresh_prior := len(history) % interval == 0 or still:
            prior = fit_prior(graph, (graph.members @ run.beliefs)[:, :size].astype(np.float64))
            classes, log_priors = graph.classes, prior.table
            if regression is not None:
                regression.update(run.beliefs, prior.table)
                classes, log_priors = (
                    np.arange(graph.n_contexts),
                    regression.log_priors(prior.table),
                )
        found, bethe, change = run.sweep(flows, classes, log_priors)
        advance(1)
        history.append(bethe - (regression.charge if regression else 0))
        if len(history) > held:
            flows = found
        if len(history) > held + 1:
            still = change < TOLERANCE
            converged = (still and fresh_prior) or _has_stalled(history[held:], flows.size)

    beliefs, total = run.beliefs, graph.n_transitions
    # The Bethe estimate holds at a fixed point. Beliefs that still swing can overstate it, by an
    # amount of the second order in their change, for each transition.
    bethe = min(history[-1 if change < TOLERANCE else -SWING :]) - total * change**2
    # Cheeseman and Stutz: charge for the parameters as if the expected counts had been seen.
    charge = np.sum(found * np.log(flow.affinities(found))) - flow.marginal_gain(found)[0]
    evidence = bethe - charge - (prior.fitted - prior.marginal)
    labels = graph.labels(beliefs[graph.free, graph.first : size].argmax(axis=1))
    error = edge_error(graph, beliefs, labels)
    return Solution(labels, beliefs, found, float(evidence), error, len(history), converged)
