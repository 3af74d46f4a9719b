"""Fitting a task to a log with the decoder and the completer, and again without each fold."""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.completion.bounds import reward_bounds
from bmdp_fast.completion.solver.cells import group_rewards
from bmdp_fast.completion.solver.choice import fit_unweighted
from bmdp_fast.completion.solver.factors import Family
from bmdp_fast.completion.solver.fitting import Settings
from bmdp_fast.completion.uncertainty.gate import learn_gate, table_priors
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.steps import first_contexts
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.evaluation.judge import Judge
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.planning.fits import Fit, Task, fit_task
from bmdp_fast.planning.rewards import Shape

MAX_SWEEPS = 100  # Later ones polish what the gate leaves to the cells' own rewards anyway.


class Completed(NamedTuple):
    """How one table was completed, for the report and for refits."""

    rank: int
    noise: float
    family: Family
    abstained: float


class RewardTables:
    """Completes and gates tables of rewards, with the states' posteriors as features.

    Given an `earlier` one, it takes the rank and the likelihood from there to save their search.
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
            family=self.earlier[len(self.done) % len(self.earlier)].family
            if self.earlier
            else None,
            max_iter=MAX_SWEEPS,
            n_jobs=self.n_jobs,
        )
        features = None if self.features is None else self.features.astype(np.float64)
        model, _ = fit_unweighted(cells, settings, rng, features=(features, None))
        weights = np.ones(len(drawn), np.float32)
        priors = table_priors(model, cells, weights, reward_bounds(rewards, rewards[drawn]))
        gated = learn_gate(model, cells, weights).blend(*priors)
        noise, abstained = model.noise_variance**0.5, float(gated.abstained.mean())
        self.done.append(Completed(model.rank, noise, model.family, abstained))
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
        endings=model.endings,
        terminal_contexts=log.terminal_contexts,
        context_ids=log.context_ids,
        action_ids=log.action_ids,
    )


class Fitter:
    """The fit to all the steps of a log, and what it takes to fit again without a fold.

    The transitions are the judge's, whose dearest part they are. The rewards are completed.
    """

    def __init__(self, judge: Judge, decoder: LatentStateDecoder, task: Task, seed: int) -> None:
        self.steps, self.task, self.tables = (
            judge.decisions.steps,
            task,
            reward_tables(decoder, seed),
        )
        self.judge = judge
        self.whole = fit_task(judge.transitions.whole, self.steps, task, self.tables)

    def without(self, fold: int) -> Fit:
        """Fit the steps outside a fold, which only a few settings have then seen."""
        model, features = self.judge.fold_transitions[fold]
        tables = RewardTables(features, self.tables.seed, 1, self.tables)
        wanted = (self.judge.decisions.step_folds != fold) & ~np.isnan(self.steps.rewards)
        return fit_task(model, self.steps.take(wanted), self.task, tables)
