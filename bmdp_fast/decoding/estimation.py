"""From labels to a model and its likelihood, and between the users' state numbers and ours."""

from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.arguments import check_codes, check_shape
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.contexts import Contexts, Counted
from bmdp_fast.decoding.graphs.endings import Endings, ended_flows, ending_chances
from bmdp_fast.models.block_mdp import BlockMDP, estimated_block_mdp

UNSEEN = 0.5  # Imaginary arrivals at every context.


def public_order(graph: Contexts, size: int) -> Ints:
    """Return our states in the order that users see: the terminal ones last."""
    return (np.arange(size) + graph.first) % size


def public_labels(graph: Contexts, labels: Ints, size: int) -> Ints:
    """Return labels as users see them, with -1 for a context in no transition."""
    known = graph.visits > 0
    known[graph.terminal] = True
    return np.where(known, (labels.astype(np.int64) - graph.first) % size, -1)


def unvisited(graph: Contexts) -> Ints:
    """Return the contexts that are in no transition and not terminal."""
    return np.setdiff1d(np.flatnonzero(graph.visits == 0), graph.terminal)


def check_labels(graph: Contexts, name: str, labels: Any) -> tuple[Ints, int]:
    """Return our labels and their size, from a user's that cover every context in a transition."""
    given = check_codes(name, labels, graph.n_contexts, low=-1)
    check_shape(name, given, (graph.n_contexts,), meaning="one per context")
    states = given[graph.free]
    if (states < 0).any():
        context = graph.counts.context_ids[graph.free[states.argmin()]]
        raise ValueError(f"{name} gives no state to context {context}, which is in a transition.")
    size = graph.check_states(int(states.max(initial=0)) + 1)
    return graph.labels(states), size


def fill_empty_states(graph: Contexts, labels: Ints, size: int, posteriors: Floats) -> None:
    """Give each empty state the context likeliest to belong there, of those that can be spared."""
    sizes = np.bincount(labels[graph.free], minlength=size)
    for state in graph.first + np.flatnonzero(sizes[graph.first :] == 0):
        spare = graph.free[sizes[labels[graph.free]] > 1]
        context = spare[posteriors[spare, state].argmax()]
        sizes[labels[context]] -= 1
        labels[context], sizes[state] = state, 1


def plug_in(
    graph: Contexts,
    labels: Ints,
    size: int,
    *,
    smooth: bool = True,
    flows: Floats | None = None,
    described: Ints | None = None,
    endings: Endings | None = None,
) -> BlockMDP:
    """Estimate p, q and the initial distribution, from the labels' own `flows` unless given.

    q counts arrivals only, since first contexts come from the initial distribution. The `described`
    contexts are known only by their features, and may be a whole catalogue. As Good and Turing
    would, they get no more arrivals between them than there are contexts that were reached once.

    The `endings` are left out of p and q, except where a row or a state would be left with nothing.
    """
    counts = graph.counts
    flows = graph.flows(labels, size) if flows is None else flows
    transitions, reached = _rows(flows, smooth=smooth), graph.arrivals
    if (
        endings is not None
        and (going := flows - ended_flows(endings.ended, labels, flows.shape)).any()
    ):
        kept = going.any(axis=2) | ~flows.any(axis=2)
        transitions[kept] = _rows(going, smooth=smooth)[kept]
        lost = np.bincount(endings.ended.targets, endings.ended.counts, len(labels))
        reached = reached - lost * (going.sum(axis=(0, 1)) > 0)[labels]
    arrivals = reached + UNSEEN
    if described is not None and len(described):
        share = (np.count_nonzero(reached == 1) + 1) / len(described)
        arrivals[described] = reached[described] + min(share, UNSEEN)
    if not smooth:
        arrivals = reached + (np.bincount(labels, reached, size) == 0)[labels]
    order = public_order(graph, size)
    # Counts without episodes have no first contexts, so the departures stand in for them.
    starts = counts.starts if counts.starts.any() else graph.visits - graph.arrivals
    return estimated_block_mdp(
        transitions[:, order[:, None], order],
        np.argsort(order)[labels],
        arrivals / np.bincount(labels, arrivals)[labels],
        starts / starts.sum(),
        None if endings is None else ending_chances(endings, labels),
        counts,
    )


def _rows(flows: Floats, *, smooth: bool) -> Floats:
    """Return p. A row with no transition is smoothed in any case."""
    transitions = flow.smoothed(flows, flow.marginal_gain(flows)[1])
    if not smooth:
        totals = flows.sum(axis=2, keepdims=True)
        np.divide(flows, totals, out=transitions, where=totals > 0)
    return transitions


def probabilities(model: BlockMDP, sources: Ints, actions: Ints, targets: Ints) -> Floats:
    """Return P(target | source, action) for arrays of codes."""
    states = model.decoding
    return model.transitions[actions, states[sources], states[targets]] * model.emissions[targets]


def state_shares(posteriors: Floats, labels: Ints, counts: Counted) -> Floats:
    """Return the mean posterior of the contexts that were decoded."""
    n_states = posteriors.shape[1] - len(counts.terminal_contexts)
    return posteriors[(labels >= 0) & (labels < n_states)].mean(axis=0, dtype=np.float64)


def by_visits(graph: Contexts, states: Ints) -> Ints:
    """Return the states of the free contexts, the most visited first."""
    visits = (graph.arrivals + graph.counts.starts)[graph.free]
    return np.argsort(-np.bincount(states, visits), kind="stable")


def mean_error(graph: Contexts, posteriors: Floats) -> float:
    """Return one minus the largest posterior, as a mean over free and terminal contexts."""
    # A reduction along short rows is slow in NumPy, and argmax is not.
    sure = posteriors[graph.free, posteriors.argmax(axis=1)[graph.free]]
    return float(np.sum(1 - sure, dtype=np.float64) / (len(graph.free) + graph.first))


def public_posteriors(graph: Contexts, free: Floats, labels: Ints) -> Floats:
    """Add the terminal states to the posteriors over the free ones, and fill in unseen contexts."""
    n_states = free.shape[1]
    posteriors = np.pad(free, ((0, 0), (0, graph.first))) if graph.first else free
    posteriors[graph.terminal] = np.eye(graph.first, n_states + graph.first, n_states)
    if (labels < 0).any():
        posteriors[labels < 0] = state_shares(posteriors, labels, graph.counts)
    return np.ascontiguousarray(posteriors)
