"""A decoding with its posteriors, and the evidence by which decodings are compared.

The evidence estimates the log-probability of the data with labels and parameters summed out,
above that of the model with one state. It compares starts, numbers of states, and structure with
noise, all on one scale.

References
----------
S. Chib, "Marginal likelihood from the Gibbs output", Journal of the American Statistical
Association 90(432), 1995.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.propagation import normalise
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast._support.threads import spans, thread_map
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.contexts import Contexts

IMPOSSIBLE = -1e30  # A log-prior; finite, so that sums with it are never NaN.
NORMALISED = 2**16  # Contexts in one call on a thread.


class Solution(NamedTuple):
    """Labels, their posteriors [context, padded state], and how good they are.

    `beliefs` are the posteriors or, where few will be asked for, a function that returns them.
    `error` is that of `edge_error`. `confusion` [state, other state] is the part of the evidence
    that comes from contexts which could be in either; belief propagation has none.
    """

    labels: Ints
    beliefs: Floats | Callable[[], Floats]
    flows: Floats
    evidence: float
    error: float
    n_iter: int
    converged: bool
    confusion: Floats | None = None

    @property
    def posteriors(self) -> Floats:
        return self.beliefs() if callable(self.beliefs) else self.beliefs

    @property
    def size(self) -> int:
        """The number of states, terminal ones included."""
        return self.flows.shape[1]

    @property
    def propagated(self) -> bool:
        """Whether the posteriors come from belief propagation."""
        return self.confusion is None


class Labelling(NamedTuple):
    """Hard labels, their flows, and each context's log-likelihood in every state."""

    labels: Ints
    flows: Floats
    scores: Floats
    n_iter: int
    converged: bool


class LabelPrior(NamedTuple):
    """Log-probabilities [class, padded state], and the log-probability of the census behind them.

    `marginal` integrates the prior's parameters out, where `fitted` plugs them in. `strength` is
    the number of imaginary contexts in each class that follow the overall shares.
    """

    table: Floats
    marginal: float
    fitted: float
    strength: float


def take_census(graph: Contexts, labels: Ints, size: int) -> Floats:
    """Count the contexts [class, state]."""
    census = np.bincount(graph.classes * size + labels, minlength=graph.n_classes * size)
    return census.reshape(-1, size).astype(np.float64)


def share_cost(graph: Contexts) -> float:
    """Return the nats that it costs to state one more state's share of the contexts."""
    return math.log(len(graph.free)) / 2


def fit_prior(graph: Contexts, census: Floats) -> LabelPrior:
    """Learn the states' shares within each class of context from a census [class, state].

    The shares are shrunk towards those of all contexts, as far as the classes look alike.
    """
    first, size = graph.first, census.shape[1]
    free = census[first + 1 :, first:]
    gain, strength = flow.marginal_gain(free[None])
    totals = free.sum(axis=0)
    # The contexts in no transition come first, and get the overall shares.
    rows = census[first:, first:] + (totals + 0.5) * (strength / (totals.sum() + len(totals) / 2))
    rows[0] = totals + 0.5
    logs = np.log(rows / rows.sum(axis=1, keepdims=True))
    table = np.full((graph.n_classes, padded(size)), IMPOSSIBLE, np.float32)
    np.fill_diagonal(table[:first], 0)
    table[first:, first:size] = logs
    marginal = gain + totals @ logs[0] - (size - first - 1) * share_cost(graph)
    return LabelPrior(table, float(marginal), float(np.vdot(free, logs[1:])), strength)


def edge_error(graph: Contexts, posteriors: Floats, labels: Ints) -> float:
    """Return the chance that the context at the end of a random transition is mislabelled."""
    sure, visits = posteriors[graph.free, labels[graph.free]], graph.visits[graph.free]
    return float((1 - sure) @ visits / visits.sum())


def assess(
    graph: Contexts, found: Labelling, *, with_prior: bool = True, n_jobs: int = 1
) -> Solution:
    """Give each context its posterior, taking all other labels as true. This consumes the scores.

    It is nearly exact where labels are nearly certain, and too sure of itself elsewhere.
    """
    labels, flows, posteriors, n_iter, converged = found
    size = flows.shape[1]
    prior = fit_prior(graph, take_census(graph, labels, size))
    table = prior.table if with_prior else np.where(prior.table > IMPOSSIBLE, 0, prior.table)

    def confused(span: tuple[int, int]) -> Floats:
        contexts, part = graph.free[slice(*span)], np.zeros((size, size))
        normalise(posteriors, contexts, graph.classes, table, labels, posteriors, part)
        return part

    confusion = reduce(np.add, thread_map(confused, spans(len(graph.free), NORMALISED), n_jobs))
    evidence, error = hard_evidence(flows, prior, confusion), edge_error(graph, posteriors, labels)
    return Solution(labels, posteriors, flows, evidence, error, n_iter, converged, confusion)


def hard_evidence(flows: Floats, prior: LabelPrior, confusion: Floats) -> float:
    """Apply Chib's identity: P(data) = P(data, labels) / P(labels | data)."""
    return flow.marginal_gain(flows)[0] + prior.marginal + float(confusion.sum())


def one_state(graph: Contexts, n_jobs: int | None) -> Solution:
    """Return the solution that puts all the free contexts in one state."""
    labels, size = graph.labels(0), graph.first + 1
    flows, confusion = graph.flows(labels, size, n_jobs), np.zeros((size, size))
    evidence = hard_evidence(flows, fit_prior(graph, take_census(graph, labels, size)), confusion)
    sure = np.eye(size, padded(size), dtype=np.float32)
    return Solution(labels, lambda: sure[labels], flows, evidence, 0.0, 0, True, confusion)
