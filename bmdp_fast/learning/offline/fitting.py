"""Fitting a task to a log with the decoder and the completer, and again without each fold."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.completion.bounds import reward_bounds
from bmdp_fast.completion.solver.cells import group_rewards
from bmdp_fast.completion.solver.fitting import Settings, fit_unweighted
from bmdp_fast.completion.uncertainty.gate import learn_gate, table_priors
from bmdp_fast.data.counts import TransitionCounts, counts_from_edges
from bmdp_fast.data.edges import count_type
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.steps import Steps, first_contexts
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.decoding.warm import relabel
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.smoothed_mdp import SmoothedMDP, pooled_counts, smooth
from bmdp_fast.models.smoothing import Weights
from bmdp_fast.planning.behaviour import split_by_actions
from bmdp_fast.planning.fits import Fit, Task, fit_task
from bmdp_fast.planning.rewards import Shape

MAX_SWEEPS = 100  # Later ones polish what the gate leaves to the cells' own rewards anyway.


class Completed(NamedTuple):
    """How one table was completed, for the report and for refits."""

    rank: int
    noise: float
    noise_floor: float
    abstained: float


class RewardTables:
    """Completes and gates tables of rewards, with the states' posteriors as features.

    Given an `earlier` one, it takes the rank and the noise floor from there to save their search.
    """

    def __init__(
        self,
        features: Floats | None,
        seed: int,
        n_jobs: int | None,
        earlier: "RewardTables | None" = None,
    ) -> None:
        self.features, self.seed, self.n_jobs = features, seed, n_jobs
        self.earlier = earlier.done if earlier else []
        self.done: list[Completed] = []

    def __call__(
        self, contexts: Ints, actions: Ints, rewards: Floats, shape: Shape
    ) -> tuple[Floats, Floats]:
        rng = np.random.default_rng(self.seed)
        # A plan maximises the mean, to which rare large rewards belong, so none is an outlier.
        cells, drawn, _ = group_rewards(contexts, actions, rewards, robust=False, rng=rng)
        settings = Settings(
            shape=(shape[0] + 1, shape[1] + 1),
            rank=max((table.rank for table in self.earlier), default=None),
            robust=False,
            max_iter=MAX_SWEEPS,
            n_jobs=self.n_jobs,
        )
        floor = max((table.noise_floor for table in self.earlier), default=None)
        features = None if self.features is None else self.features.astype(np.float64)
        model, settings = fit_unweighted(
            cells, settings, rng, features=(features, None), noise_floor=floor
        )
        weights = np.ones(len(drawn), np.float32)
        priors = table_priors(model, cells, weights, reward_bounds(rewards, rewards[drawn]))
        gated = learn_gate(model, cells, weights).blend(*priors)
        noise, abstained = model.noise_variance**0.5, float(gated.abstained.mean())
        self.done.append(Completed(model.rank, noise, settings.noise_floor, abstained))
        return gated.rewards.reshape(shape), np.square(gated.std).reshape(shape)


def reward_tables(decoder: LatentStateDecoder, seed: int) -> RewardTables:
    """Return a completer of tables that has a decoder's states as features."""
    return RewardTables(
        decoder.posteriors_ if decoder.has_structure_ else None, seed, decoder.n_jobs
    )


def block_model(decoder: LatentStateDecoder, log: Episodes) -> BlockMDP:
    """Return the decoded model, with episodes starting as they do in `log`."""
    model = decoder.model_
    return BlockMDP(
        model.transitions,
        model.decoding,
        model.emissions,
        first_contexts(log),
        terminal_contexts=log.terminal_contexts,
        context_ids=log.context_ids,
        action_ids=log.action_ids,
    )


class Fitter:
    """The fit to all the steps of a log, and what it takes to fit again without some."""

    def __init__(
        self, log: Episodes, steps: Steps, decoder: LatentStateDecoder, task: Task, seed: int
    ) -> None:
        self.log, self.decoder, self.task, self.initial = log, decoder, task, first_contexts(log)
        self.labels = decoder.labels_ if decoder.has_structure_ else np.minimum(decoder.labels_, 0)
        self.tables = reward_tables(decoder, seed)
        model = self._model(steps.table(log.n_contexts, log.n_actions), self.labels, None)
        self.whole = fit_task(model, steps, task, self.tables)

    def _model(self, table: sp.csr_array, labels: Ints, weights: Weights | None) -> SmoothedMDP:
        model = smooth(self.log, table, labels, self.initial, weights)
        labels = split_by_actions(pooled_counts(model))
        if labels.max() == model.decoding.max():
            return model
        return smooth(self.log, table, labels, self.initial, weights)

    def without(self, train: Steps, held: Steps) -> Fit:
        """Fit the steps `train`. Only a few settings, and the neighbours' labels, saw `held`."""
        model, labels = self.whole.model, self.labels
        table = pooled_counts(model).table - held.table(model.n_contexts, model.n_actions)
        features = None
        if self.decoder.has_structure_ and (moves := self._moves(table)).n_transitions:
            # A label that has seen a transition predicts it too well.
            labels, features = relabel(moves, labels, self.decoder.n_states_)
            del moves
        tables = RewardTables(features, self.tables.seed, self.tables.n_jobs, self.tables)
        return fit_task(self._model(table, labels, model.weights), train, self.task, tables)

    def _moves(self, table: sp.csr_array) -> TransitionCounts:
        """Return the transitions of a table between two contexts. Staying put tells no state."""
        log, sizes = self.log, np.diff(table.indptr)
        cells = np.arange(len(sizes), dtype=np.int32)
        kept = table.indices != np.repeat(cells // log.n_actions, sizes)
        kept &= table.indices < log.n_contexts
        edges = (
            np.append(0, np.cumsum(kept))[table.indptr[:: log.n_actions]],
            table.indices[kept].astype(np.int32, copy=False),
            np.repeat((cells % log.n_actions).astype(np.uint16), sizes)[kept],
            table.data[kept].astype(count_type(log.n_transitions)),
        )
        ids = log.context_ids, log.action_ids, log.terminal_contexts
        return counts_from_edges(edges, np.zeros(log.n_contexts, np.int64), *ids)
