"""Starting from labels that are already known for some of the contexts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from bmdp_fast._kernels.types import Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast._support.arguments import check_codes, check_shape
from bmdp_fast.decoding.descent import best_states, score_table
from bmdp_fast.decoding.graph import Contexts, Graph
from bmdp_fast.decoding.matching import overlaps
from bmdp_fast.decoding.solution import IMPOSSIBLE
from bmdp_fast.tables.ids import lookup, preview

SPREAD_ROUNDS = 3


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
