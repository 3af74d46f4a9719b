"""Exploring a task whose states recur, in a `SmoothedMDP` of all its steps.

Contexts share their tries as far as their state is shown to predict them. So exploring takes as
long as the states need where the blocks hold, and as long as a table needs where they do not.
"""

import math

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast.data.counts import counts_from_codes
from bmdp_fast.data.steps import Steps, first_contexts, steps_of, tally
from bmdp_fast.decoding.core import fit_states
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.encoding.codebook import MAX_CODES
from bmdp_fast.encoding.temporal import MIN_TRANSITIONS, TemporalEncoder, fit_encoder
from bmdp_fast.learning.online.optimism import OptimisticValues, add_bonuses, best_possible
from bmdp_fast.learning.online.record import EpisodeBuffer
from bmdp_fast.models.dynamics import dynamics_of
from bmdp_fast.models.smoothed_mdp import SmoothedMDP, smooth
from bmdp_fast.planning.support import backing
from bmdp_fast.regression.shrinkage import shrink_means

ROUND = 0.03  # Of the episodes so far, played between two plans.
GROWTH = 1.2  # Of the log, after which the states are found again. Codes wait twice as long.
REWARD_LEVELS = 8  # Quantiles by which the decoder tells rewards apart. Each takes a state.
TOLERANCE = 1e-4  # Of the best possible return. Value iteration stops at smaller changes.
MAX_SWEEPS = 300  # In one round. The next goes on from its values.


class PooledExplorer:
    """Keeps the codes and the states up to date with a record, and plans in them."""

    def __init__(
        self,
        record: EpisodeBuffer,
        discrete: bool,
        horizon: int | None,
        discount: float,
        rng: np.random.Generator,
    ) -> None:
        self.record, self.discrete, self.rng = record, discrete, rng
        self.horizon, self.discount = horizon, discount
        self.encoder: TemporalEncoder | None = None
        self.model: SmoothedMDP | None = None
        self.codes, self.labels = np.empty(0, np.int64), np.empty(0, np.int64)
        self.n_fitted, self.values = 0, np.empty(0)
        self.plan: list[OptimisticValues] = []

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of contexts and of states."""
        return len(self.labels), int(self.labels.max(initial=0)) + 1

    def round_size(self) -> int:
        """Return the episodes to play before the next update."""
        return int(ROUND * self.record.n_episodes) + 1

    def choose(self, observations: Array, steps: Ints, allowed: Bools | None) -> Ints:
        """Return an action for each observation, and a random one for a context that is new."""
        codes, actions = self._encode(observations), np.empty(len(steps), np.int64)
        stages = steps if self.horizon else np.zeros_like(steps)
        for stage in set(stages.tolist()):
            now = stages == stage
            actions[now] = self.plan[stage].choose(
                np.minimum(codes[now], len(self.labels)),
                None if allowed is None else allowed[now],
                self.rng,
            )
        return actions

    def _encode(self, observations: Array) -> Ints:
        if self.discrete:
            return observations
        return self.encoder(observations) if self.encoder else np.zeros(len(observations), np.int64)

    def update(self) -> None:
        """Count the episodes again, and plan. Now and then, find the codes and the states again."""
        record = self.record
        if refit := record.n_rows >= GROWTH ** (2 - self.discrete) * self.n_fitted:
            self.n_fitted, self.model = record.n_rows, None
            if not self.discrete and record.n_rows - record.n_episodes >= MIN_TRANSITIONS:
                # Finer codes would keep the agent busy with what is near.
                n_codes = min(math.isqrt(record.n_rows // record.n_actions) + 1, MAX_CODES)
                encoder = TemporalEncoder(n_codes, random_state=draw_seed(self.rng))
                fit_encoder(encoder, record.trajectories())
                self.encoder = encoder
                self.codes, self.values = self.codes[:0], self.values[:0]
        fresh = self._encode(record.observations[len(self.codes) : record.n_rows])
        self.codes = np.append(self.codes, fresh)
        n = int(self.codes.max()) + 1
        log = record.episodes(self.codes, np.arange(n))
        steps, weights = steps_of(log), None if self.model is None else self.model.weights
        labels = self._decode(steps, n) if refit else self.labels
        self.labels = np.append(labels, np.full(n - len(labels), -1))
        table = steps.table(n, record.n_actions)
        self.model = smooth(log, table, self.labels, first_contexts(log), weights)
        self._plan(self.model, steps)

    def _decode(self, steps: Steps, n: int) -> Ints:
        """Group contexts by what they lead to and by what they pay, which often tells more.

        Each reward counts as a transition of its own, to a terminal context for its quantile.
        """
        paid, n_actions = steps.take(~np.isnan(steps.rewards)), self.record.n_actions
        ranks = np.searchsorted(np.sort(paid.rewards), paid.rewards)
        levels = np.unique(ranks * REWARD_LEVELS // max(len(ranks), 1), return_inverse=True)[1]
        ids = np.arange(n + 2 + levels.max(initial=0))
        counts = counts_from_codes(
            sources=np.append(steps.sources, paid.sources),
            actions=np.append(steps.actions, n_actions + paid.actions),
            targets=np.append(steps.outcomes, n + 1 + levels),
            counts=np.ones(len(steps.sources) + len(levels), np.int64),
            context_ids=ids,
            action_ids=np.arange(2 * n_actions),
            terminal_contexts=ids[n:],
        )
        decoder = LatentStateDecoder(random_state=draw_seed(self.rng))
        fit_states(decoder, counts)
        return decoder.labels_[:n] if decoder.has_structure_ else np.minimum(decoder.labels_[:n], 0)

    def _plan(self, model: SmoothedMDP, steps: Steps) -> None:
        dynamics, (rewards, errors) = dynamics_of(model), _rewards(steps, model)
        support = backing(model, np.ones(rewards.shape))
        ceiling = best_possible(self.record, self.horizon or 1 / max(1 - self.discount, 1e-3))
        barred = self.record.barred(slice(len(self.codes)), self.codes, model.n_contexts)

        def variances(later: Floats) -> Floats:
            return dynamics.expect(later**2) - dynamics.expect(later) ** 2 + errors * (support + 1)

        plan = []
        if self.horizon:
            later: Floats = np.zeros(model.n_contexts)
            for _ in range(self.horizon):
                plan.append(
                    add_bonuses(
                        rewards + dynamics.expect(later), variances(later), support, ceiling, barred
                    )
                )
                later = self.discount * plan[-1].values()
        else:
            values = np.append(self.values, np.full(model.n_contexts - len(self.values), ceiling))
            spread = variances(self.discount * values)
            for _ in range(MAX_SWEEPS):
                estimates = rewards + self.discount * dynamics.expect(values)
                plan = [add_bonuses(estimates, spread, support, ceiling, barred)]
                before, values = values, plan[0].values()
                if np.abs(values - before).max() < TOLERANCE * ceiling:
                    break
            self.values = values
        # One more row answers for the contexts that are new.
        rows = np.zeros(model.n_actions), np.ones(model.n_actions)
        self.plan = [
            OptimisticValues(*map(np.vstack, zip(stage, rows, strict=True))) for stage in plan[::-1]
        ]


def _rewards(steps: Steps, model: SmoothedMDP) -> tuple[Floats, Floats]:
    """Return each cell's mean reward, shrunk to that of its state, and the variance of that.

    A round is too short to afford the completer.
    """
    steps, states = steps.take(~np.isnan(steps.rewards)), model.decoding
    cells, shape = (steps.sources, steps.actions), (model.n_contexts, model.n_actions)
    blocks = (states[steps.sources], steps.actions), (int(states.max()) + 1, model.n_actions)
    sizes, pooled = tally(*cells, None, shape), tally(*blocks[0], None, blocks[1])
    priors = (tally(*blocks[0], steps.rewards, blocks[1]) / np.maximum(pooled, 1))[states]
    misses = steps.rewards - priors[cells]
    own = shrink_means(sizes, tally(*cells, misses, shape), tally(*cells, misses**2, shape))
    prior_variances = misses @ misses / max(len(misses), 1) / (pooled[states] + 1)
    return priors + own.means, own.variances + (1 - own.weights) ** 2 * prior_variances
