"""The smoothed model of a log's transitions, and that model again without some of them."""

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.data.counts import TransitionCounts, counts_from_edges
from bmdp_fast.data.edges import count_type
from bmdp_fast.data.labelled import Labelled
from bmdp_fast.data.steps import Steps
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.decoding.warm import relabel
from bmdp_fast.models.smoothed_mdp import SmoothedMDP, pooled_counts, smooth, states_of
from bmdp_fast.models.smoothing import Pooled, Weights
from bmdp_fast.planning.behaviour import split_by_actions

N_TUNING = 25_000  # Distinct transitions that choose the weights. Each fold pays for them again.


class Transitions:
    """A `SmoothedMDP` of some steps, which is `whole`.

    `states` is a decoder that was fitted to those steps, or labels that owe nothing to them.
    """

    def __init__(
        self, ids: Labelled, steps: Steps, initial: Floats, states: LatentStateDecoder | Ints
    ) -> None:
        self.ids, self.initial, self.n_decoded = ids, initial, 0
        self.decoded = isinstance(states, LatentStateDecoder)
        if not isinstance(states, LatentStateDecoder):
            self.labels = states
        elif states.has_structure_:
            self.labels, self.n_decoded = states.labels_, states.n_states_
        else:
            self.labels = np.minimum(states.labels_, 0)
        self.whole = self._model(steps.table(ids.n_contexts, ids.n_actions), self.labels, None)

    def without(self, held: Steps) -> tuple[SmoothedMDP, Floats | None]:
        """Return the model of the other steps, and the states' posteriors if it decoded any.

        Only the model's weights, and the labels of each context's neighbours, have seen `held`.
        """
        whole, labels, posteriors = self.whole, self.labels, None
        table = pooled_counts(whole).table - held.table(whole.n_contexts, whole.n_actions)
        if self.n_decoded and (moves := self._moves(table)).n_transitions:
            # A label that has seen a transition predicts it too well.
            labels, posteriors = relabel(moves, labels, self.n_decoded)
            del moves
        return self._model(table, labels, whole.weights), posteriors

    def _model(self, table: sp.csr_array, labels: Ints, weights: Weights | None) -> SmoothedMDP:
        if self.decoded:
            labels = split_by_actions(Pooled(table, states_of(self.ids, labels)))
        return smooth(self.ids, table, labels, self.initial, weights, n_tuning=N_TUNING)

    def _moves(self, table: sp.csr_array) -> TransitionCounts:
        """Return the transitions of a table between two contexts. Staying put tells no state."""
        log, sizes = self.ids, np.diff(table.indptr)
        cells = np.arange(len(sizes), dtype=np.int32)
        kept = table.indices != np.repeat(cells // log.n_actions, sizes)
        kept &= table.indices < log.n_contexts
        edges = (
            np.append(0, np.cumsum(kept))[table.indptr[:: log.n_actions]],
            table.indices[kept].astype(np.int32, copy=False),
            np.repeat((cells % log.n_actions).astype(np.uint16), sizes)[kept],
            table.data[kept].astype(count_type(int(table.data.sum()))),
        )
        ids = log.context_ids, log.action_ids, log.terminal_contexts
        return counts_from_edges(edges, np.zeros(log.n_contexts, np.int64), *ids)
