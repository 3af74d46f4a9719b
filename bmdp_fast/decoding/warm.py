"""Working from labels that are already known: warm starts, and labelling again from other data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast._support.arguments import check_codes, check_shape
from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.decoding.estimation import public_labels, public_order
from bmdp_fast.decoding.graphs.contexts import Contexts
from bmdp_fast.decoding.graphs.graph import Graph, best_states
from bmdp_fast.decoding.graphs.local_search import score_table
from bmdp_fast.decoding.graphs.solution import IMPOSSIBLE
from bmdp_fast.decoding.matching import overlaps
from bmdp_fast.tables.ids import lookup, preview

SPREAD_ROUNDS = 3  # Labels reach so many steps from those given, and the climb does the rest.


def given_states(graph: Contexts, init: Any) -> Ints:
    """Return the state that `init` gives each free context, or -1."""
    ids = graph.counts.context_ids
    if isinstance(init, Mapping | pd.Series):
        init = pd.Series(init)
        codes = lookup(ids, "init's index", init.index)
        states: Ints = np.full(len(ids), -1, np.int32)
        states[codes[codes >= 0]] = check_codes("init", init, 2**15, low=-1)[codes >= 0]
    else:
        states = check_codes("init", init, 2**15, low=-1)
        check_shape("init", states, ids.shape, meaning="one per context; or pass a Series by id")
    if (states[graph.free] < 0).all():
        raise ValueError(f"init gives a state to none of the contexts, which are {preview(ids)}.")
    return states[graph.free]


def spread(graph: Graph, states: Ints, size: int) -> Ints:
    """Return labels in which the contexts without a state follow their labelled neighbours."""
    labels = graph.labels(np.where(states < 0, size - graph.first, states))
    pieces = graph.pieces(graph.free[states < 0], 2**22)
    scores = np.empty((graph.n_contexts, padded(size + 1)), np.float32)
    for _ in range(SPREAD_ROUNDS if (states < 0).any() else 0):
        # The unlabelled wait in an extra state, which says nothing as a neighbour.
        table = score_table(graph.flows(labels, size + 1))
        table[:, size], table[:, :, size] = 0, IMPOSSIBLE / graph.n_transitions
        labels = best_states(graph, pieces, labels, table, scores, 1)
    return labels


def kept_numbers(given: Ints, found: Ints, n_states: int) -> Ints:
    """Return, for each given state, the found state that best continues it."""
    table = overlaps(given[given >= 0], found[given >= 0], (n_states, n_states))
    return linear_sum_assignment(table + np.eye(n_states) / 2, maximize=True)[1]


def relabel(counts: TransitionCounts, labels: Ints, n_states: int) -> tuple[Ints, Floats]:
    """Return labels and posteriors from `counts` alone, given the neighbours' `labels`.

    `n_states` includes the terminal ones, and all are numbered as a decoder numbers them.
    """
    graph = Graph(counts)
    first = graph.first
    ours = graph.labels(np.maximum(labels[graph.free], 0))
    scores = np.zeros((graph.n_contexts, padded(n_states)), np.float32)
    table = score_table(graph.flows(ours, n_states))
    found = best_states(graph, graph.pieces(graph.free, 2**22), ours, table, scores, 1)
    scores[:, :first] = -np.inf
    posteriors = softmax(scores[:, public_order(graph, n_states)], axis=1)
    return public_labels(graph, found, n_states), posteriors
