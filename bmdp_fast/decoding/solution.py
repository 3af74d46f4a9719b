"""A decoding with its posteriors, and the evidence by which decodings are compared.

The evidence estimates the log-probability of the data with labels and parameters summed out,
above that of the model with one state. It compares starts, numbers of states, and structure with
noise, all on one scale.
"""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.propagation import normalise
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast.decoding import flows as flow
from bmdp_fast.decoding.descent import Labelling
from bmdp_fast.decoding.graph import Graph

IMPOSSIBLE = -1e30  # A log-prior; finite, so that sums with it are never NaN.
SAMPLE = 400  # Contexts examined for misfit.


class Solution(NamedTuple):
    """`posteriors` is [context, padded state]. For `doubt`, see `doubt_of`."""

    labels: Ints
    posteriors: Floats
    flows: Floats
    evidence: float
    doubt: float
    n_iter: int
    converged: bool
    propagated: bool

    @property
    def size(self) -> int:
        """The number of states, terminal ones included."""
        return self.flows.shape[1]


class Prior(NamedTuple):
    """Log-probabilities [kind, padded state], and the log-probability of the census behind them.

    `marginal` integrates the prior's parameters out, where `fitted` plugs them in.
    """

    table: Floats
    marginal: float
    fitted: float


def fit_prior(graph: Graph, census: Floats) -> Prior:
    """Learn the states' shares among each kind of context from a census [kind, state].

    The shares are shrunk towards those of all contexts, as far as the kinds look alike.
    """
    first, size = graph.first, census.shape[1]
    free = census[None, first + 1 :, first:]
    gain, strength = flow.marginal_gain(free)
    logs = np.log(flow.smoothed(free, strength)[0])
    overall = np.log(flow.arrival_shares(free))
    table = np.full((graph.n_kinds, padded(size)), IMPOSSIBLE, np.float32)
    table[np.arange(first), np.arange(first)] = 0
    table[first:, first:size] = np.vstack([overall, logs])
    shares_cost = (size - first - 1) / 2 * np.log(len(graph.free))
    marginal = gain + free.sum(axis=(0, 1)) @ overall - shares_cost
    return Prior(table, float(marginal), float(np.sum(free * logs)))


def doubt_of(graph: Graph, posteriors: Floats, labels: Ints) -> float:
    """Return the chance that the context at the end of a random transition is mislabelled."""
    sure = posteriors[graph.free, labels[graph.free]]
    return float((1 - sure) @ graph.visits[graph.free] / graph.visits[graph.free].sum())


def assess(graph: Graph, found: Labelling, *, with_prior: bool = True) -> Solution:
    """Give each context its posterior, taking all other labels as true.

    This is nearly exact where labels are nearly certain, and too sure of itself elsewhere.
    """
    cells = graph.kinds * found.size + found.labels
    census = np.bincount(cells, minlength=graph.n_kinds * found.size).reshape(-1, found.size)
    prior = fit_prior(graph, census.astype(np.float64))
    table = prior.table if with_prior else np.where(prior.table > IMPOSSIBLE, 0, prior.table)
    posteriors = np.empty_like(found.scores)
    surprise = normalise(found.scores, graph.kinds, table, found.labels, posteriors)
    # Unseen contexts hold the first free state, and have no part in the evidence.
    unseen = np.flatnonzero(graph.kinds == graph.first)
    if len(unseen):
        surprise += len(unseen) * np.log(max(posteriors[unseen[0], found.labels[unseen[0]]], 0.5))
    # Chib's identity: P(data) = P(data, labels) / P(labels | data).
    evidence = flow.marginal_gain(found.flows)[0] + prior.marginal + surprise
    doubt = doubt_of(graph, posteriors, found.labels)
    return Solution(
        found.labels, posteriors, found.flows, evidence, doubt, found.n_iter, found.converged, False
    )


def state_sizes(graph: Graph, solution: Solution) -> Floats:
    """Return the number of free contexts in each state."""
    return np.bincount(solution.labels[graph.free], minlength=solution.size).astype(np.float64)


def has_twins(graph: Graph, solution: Solution, *, slack: float = 1.0) -> bool:
    """Tell whether some two states differ too little to pay for telling them apart.

    That is the mark of a local optimum: a state split on noise, while two others share a label.
    With more `slack`, pairs that pay by less than that factor count too.
    """
    losses = flow.merge_losses(solution.flows, graph.first)
    cells = solution.flows > 0.5
    parameters = cells.sum(axis=(0, 2)) + cells.sum(axis=(0, 1))
    costs = flow.naming_costs(state_sizes(graph, solution)) + np.minimum.outer(
        parameters, parameters
    )
    return bool((losses <= slack * costs).any())


def misfits(graph: Graph, solution: Solution) -> bool:
    """Tell whether contexts have habits of their own, beyond those of their states.

    For a sample of contexts and actions, this estimates without bias the squared distance between
    the context's next-state distribution and its state's. Times the number of departures, each
    estimate has mean zero and a spread near one if the model holds.
    """
    indptr, targets, actions, weights = graph.edges[0]
    positions = np.linspace(0, graph.n_edges - 1, SAMPLE).astype(np.int64)
    contexts = np.unique(np.searchsorted(indptr, positions, side="right") - 1)
    lengths = indptr[contexts + 1] - indptr[contexts]
    entries = np.arange(lengths.sum()) + np.repeat(
        indptr[contexts + 1] - np.cumsum(lengths), lengths
    )
    rows = np.repeat(contexts, lengths) * graph.n_actions + actions[entries]
    size, labels = solution.size, solution.labels
    cells, cell_of = np.unique(rows * size + labels[targets[entries]], return_inverse=True)
    hits = np.bincount(cell_of, weights[entries])
    rows, row_of = np.unique(cells // size, return_inverse=True)
    totals = np.bincount(row_of, hits)
    model = flow.smoothed(solution.flows)[rows % graph.n_actions, labels[rows // graph.n_actions]]
    excess = (
        np.bincount(row_of, hits * (hits - 1)) / np.maximum(totals - 1, 1)
        - 2 * np.bincount(row_of, hits * model[row_of, cells % size])
        + totals * np.square(model).sum(axis=1)
    )
    excess = np.minimum(excess[totals > 1], 3)  # So that no hub decides alone.
    return bool(excess.sum() > 3 * np.sqrt(np.square(excess).sum()))
