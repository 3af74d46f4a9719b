"""Merging states, the most alike first, down to one."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from bmdp_fast._kernels import merging
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.contexts import Contexts
from bmdp_fast.decoding.graphs.solution import Solution, fit_prior, share_cost, take_census


class Hierarchy(NamedTuple):
    """A sequence of merges among `size` states.

    Attributes
    ----------
    merges : [step, 2], the state that is kept and the one that joins it.
    losses : the log-likelihood that each step loses.
    changes : each step's change in the log-likelihood with p integrated out.
    """

    size: int
    merges: Ints
    losses: Floats
    changes: Floats

    def groups(self, size: int) -> Ints:
        """Return each state's group when `size` remain, numbered in the order of their states."""
        groups = np.arange(self.size)
        for kept, gone in self.merges[: self.size - size][::-1]:
            groups[gone] = groups[kept]
        return (np.cumsum(groups == np.arange(self.size)) - 1)[groups].astype(np.uint16)


def agglomerate(flows: Floats, first: int, least: int = 1) -> Hierarchy:
    """Merge the pair that loses least likelihood, until `least` states from `first` on remain."""
    size = flows.shape[1]
    table, margins, diagonal = flow.tables(flows, np.float32)
    blocks = table.reshape(-1, table.shape[2]), margins, diagonal
    losses = np.zeros((size, table.shape[2]), np.float32)
    for state in range(first + 1, size):
        merging.fill_losses(*blocks, state, state, losses)
    prior = flow.arrival_shares(flows), flow.marginal_gain(flows)[1]
    live, steps = np.arange(first, size), np.zeros((size - first - least, 4))
    for step in steps:
        step[:] = merging.merge_closest(*blocks, *prior, live, losses)
        live = live[live != step[1]]
    return Hierarchy(size, steps[:, :2].astype(np.int64), steps[:, 2], steps[:, 3])


def evidence_path(graph: Contexts, found: Solution, hierarchy: Hierarchy) -> Floats:
    """Return the evidence of hard labels after 0, 1, ... merges, with no context moved."""
    assert found.confusion is not None
    census = take_census(graph, found.labels, found.size)
    strength = fit_prior(graph, census).strength
    # A row per state: its contexts in each class, and then its weight in the prior over states.
    rows = np.zeros((found.size, graph.n_classes - graph.first))
    rows[:, :-1] = census[graph.first + 1 :].T
    weights = rows[graph.first :].sum(axis=1) + 0.5
    rows[graph.first :, -1] = strength * weights / weights.sum()
    confusion = found.confusion + found.confusion.T
    parts = np.empty((3, len(hierarchy.merges), rows.shape[1]))
    changes = hierarchy.changes + share_cost(graph)
    for step, (kept, gone) in enumerate(hierarchy.merges.tolist()):
        parts[0, step], parts[1, step] = rows[kept], rows[gone]
        rows[kept] += rows[gone]
        changes[step] -= confusion[kept, gone]
        confusion[kept] += confusion[gone]
        confusion[:, kept] = confusion[kept]
    parts[2] = parts[0] + parts[1]
    terms = (gammaln(parts[..., :-1] + parts[..., -1:]) - gammaln(parts[..., -1:])).sum(axis=2)
    return found.evidence + np.append(0, np.cumsum(changes + terms[2] - terms[1] - terms[0]))
