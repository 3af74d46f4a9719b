"""How much data stands behind each action, and what a plan pays for using too little."""

from typing import Any, NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import check_integer, check_number
from bmdp_fast.data.alignment import recode
from bmdp_fast.data.counts import entries_of
from bmdp_fast.data.steps import tally
from bmdp_fast.io.readers import as_counts
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.dynamics import Dynamics
from bmdp_fast.models.smoothed_mdp import SmoothedMDP, pooled_counts
from bmdp_fast.planning.behaviour import AVOIDED, logged_behaviour


class Support(NamedTuple):
    """Logged transitions of each [context, a], and those behind each [group, a]."""

    own: Ints
    pooled: Ints


def backing(model: SmoothedMDP, behaviour: Floats) -> Floats:
    """Return each cell's own transitions, plus as many as those of its state are worth to it.

    The state's other transitions count for no more than the weights that the log gave them. Those
    weights say nothing of a cell that the behaviour avoids, since the log has none like it.
    """
    pooled, deltas = pooled_counts(model), np.minimum(model.deltas, model.weights.alpha)
    others = pooled.flows.sum(axis=2)[model.decoding] - pooled.tries
    support = pooled.tries + np.minimum(others, deltas[model.decoding, None])
    support[(pooled.tries == 0) & (behaviour < AVOIDED / model.n_actions)] = 0
    return support


def count_support(dynamics: Dynamics, log: Any) -> Support | None:
    """Count a log's transitions by the model's ids. A `SmoothedMDP` has its own counts."""
    model = dynamics.model
    if isinstance(model, SmoothedMDP):
        tables = pooled_counts(model).tries, backing(model, logged_behaviour(model))
        return Support._make(table.astype(np.int64) for table in tables)
    if log is None:
        return None
    counts = as_counts(log)
    *entries, weights = entries_of(counts)
    sources, actions, _ = recode(model, "counts", counts, *entries)
    known = (sources >= 0) & (actions >= 0)
    sources, actions, weights = sources[known], actions[known], weights[known]
    own = tally(sources, actions, weights, (model.n_contexts, model.n_actions))
    states = model.decoding if isinstance(model, BlockMDP) else dynamics.groups
    pooled = np.empty((dynamics.n_groups, model.n_actions))
    pooled[dynamics.groups] = tally(states[sources], actions, weights, pooled.shape)[states]
    return Support(own.astype(np.int64), pooled.astype(np.int64))


def action_costs(support: Array | None, min_count: Any, penalty: Any) -> Floats | float:
    """Return what choosing each [group, a] costs: infinity where it is barred."""
    min_count = check_integer("min_count", min_count, at_least=0)
    penalty = check_number("penalty", penalty, 0)
    if not min_count and not penalty:
        return 0.0
    if support is None:
        raise ValueError(
            "min_count and penalty need to know how often each action was seen. "
            "Pass counts: the episodes or counts that the model was fitted to."
        )
    # Something must be chosen, so the most seen action is never barred.
    enough = np.minimum(min_count, support.max(axis=1, keepdims=True))
    return np.where(support >= enough, penalty / np.sqrt(support + 1), np.inf)
