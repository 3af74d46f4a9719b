"""The log-probability of every step of a log, with unknown ids counted as surprises."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.decoding.estimation import UNSEEN
from bmdp_fast.decoding.graphs.sharded import CountTotals, arrivals_of
from bmdp_fast.tables.ids import lookup, lookup_asked

Predictor = Callable[[Ints, Ints, Ints], Floats]  # P(target | source, action), for arrays of codes.


def step_scores(
    log: Episodes, counts: TransitionCounts | CountTotals, predict: Predictor
) -> Floats:
    """Return the log-probability of each of `log.contexts`, given the context and action before.

    An episode's first context is scored by where the episodes of `counts` began. An unknown context
    or action gets the chance of a context that was never reached, and so does any step out of a
    terminal context. After an unknown context, the next is scored by how common it is.
    """
    codes = lookup_asked(counts.context_ids, "X's contexts", log.context_ids)
    choices = lookup(counts.action_ids, "X's actions", log.action_ids)
    if log.actions is None and counts.n_actions > 1:
        raise ValueError(f"X has no actions, but the decoder was fitted on {counts.n_actions}.")
    # The last entry answers for the code -1.
    common = np.append(arrivals_of(counts), 0) + UNSEEN
    common /= common.sum()
    terminal = np.isin(np.arange(len(common)), terminals_of(counts))

    def logs(sources: Ints, actions: Ints, targets: Ints) -> Floats:
        sources, actions, targets = codes[sources], choices[actions], codes[targets]
        found = np.where((actions < 0) | terminal[sources], common[-1], common[targets])
        found[terminal[sources] & (sources == targets)] = 1
        known = (sources >= 0) & (actions >= 0) & (targets >= 0) & ~terminal[sources]
        found[known] = predict(sources[known], actions[known], targets[known])
        return np.log(found)

    # Each row is scored as following the row before it, and the first rows are then mended.
    n, firsts = log.n_contexts, log.offsets[:-1]
    cells = np.roll(log.contexts, 1).astype(np.int64) * n + log.contexts
    if log.actions is not None:
        cells += np.insert(log.actions, firsts - np.arange(len(log)), 0).astype(np.int64) * n**2
    shape = log.n_actions, n, n
    if log.n_actions * n**2 <= len(cells):  # Scoring each distinct step once is then cheapest.
        used, table = np.zeros(log.n_actions * n**2, dtype=bool), np.empty(log.n_actions * n**2)
        used[cells] = True
        actions, sources, targets = np.unravel_index(np.flatnonzero(used), shape)
        table[used] = logs(sources, actions, targets)
        scores = table[cells]
    else:
        actions, sources, targets = np.unravel_index(cells, shape)
        scores = logs(sources, actions, targets)
    # As in Witten-Bell smoothing, each distinct first context stands for one that could be new.
    novelty = max(np.count_nonzero(counts.starts), 1)
    starts = np.append(counts.starts, 0) + novelty * common
    scores[firsts] = np.log(starts / starts.sum())[codes[log.contexts[firsts]]]
    return scores


def by_episode(log: Episodes, scores: Floats) -> pd.Series:
    """Return the mean of each episode's scores."""
    sums = np.add.reduceat(scores, log.offsets[:-1])
    return pd.Series(sums / log.lengths, pd.Index(log.episode_ids, name="episode"), name="score")


def by_step(log: Episodes, scores: Floats) -> pd.Series:
    """Return the scores with the episode and the step of each."""
    episodes, ids = pd.factorize(log.episode_ids)
    steps = np.arange(len(scores)) - np.repeat(log.offsets[:-1], log.lengths)
    index = pd.MultiIndex(
        [ids, np.arange(log.lengths.max(initial=0))],
        [np.repeat(episodes, log.lengths), steps],
        names=["episode", "step"],
        verify_integrity=False,
    )
    return pd.Series(scores, index, name="score")
