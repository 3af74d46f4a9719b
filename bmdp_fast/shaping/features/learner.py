"""The model of a `PAMC` on features, which learns on two timescales.

Every refit adds the new rewards to the cells' tallies, which takes milliseconds. A *full* refit
fits the encoder and the regression anew, from raw steps kept in a bounded memory. So the features
may change without any loss of what was learned.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri
from scipy.stats import rankdata

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.completion.uncertainty.gate import GatedRewards
from bmdp_fast.shaping.features.model import FeatureModel
from bmdp_fast.shaping.features.novelty import Distillation
from bmdp_fast.shaping.features.regressors import N_RUNS
from bmdp_fast.shaping.features.steps import StepBatch, StepMemory
from bmdp_fast.shaping.gate import HALF_WIDTH, Answer, Parameters
from bmdp_fast.shaping.ledger import Ledger

MOST_REWARDS = 10_000
MOST_BYTES = 2**28
N_VISITS = 500
MOST_PENDING = 256
GROWTH = 0.25  # A full refit falls due when the rewards have grown by this share.
NOTABLE = 0.05  # A squared error that matters, as a share of the rewards' variance.
DEVIATIONS = 4.0  # The evidence asked of drift, since an alarm discards data.


class FeatureLearner:
    """Its steps are `StepBatch`. The ledger has one cell, for the totals."""

    def __init__(self, seed: int) -> None:
        self.ledger = Ledger.empty(1)
        self.model: FeatureModel | None = None
        self._seed, self._threshold = seed, 0.0
        self._layout: dict[str, tuple[int, ...]] = {}
        self._pending: list[StepMemory] = []
        self._settled = 0  # The step up to which nothing is pending.
        self._memory: StepMemory | None = None
        self._visits: StepMemory | None = None  # Its `surprises` are the keys of a weighted sample.
        self._distillation: Distillation | None = None
        self._tallied, self._n_rewards_when_full = 0, 0

    def steps(
        self, contexts: ArrayLike, actions: ArrayLike, following: ArrayLike | None
    ) -> tuple[StepBatch, tuple[int, ...]]:
        """Return checked steps, and the shape of an answer for them."""
        steps = StepBatch.checked(contexts, actions, following)
        if self._layout and steps.layout != self._layout:
            raise ValueError(
                f"Steps must keep the parts and shapes of the first ones, {self._layout}; got "
                f"{steps.layout}. Put a single step in a list."
            )
        return steps, (len(steps),)

    def sides(self, steps: StepBatch) -> tuple[Array, Array]:
        """Return the observations and the actions of steps."""
        return steps.observations, steps.actions

    def record(
        self, steps: StepBatch, rewards: Floats, errors: Floats | None, parameters: Parameters
    ) -> None:
        """Add steps, with the `errors` of prediction on those that reveal a reward."""
        if not len(steps):
            return
        self._layout, surprises = steps.layout, np.full(len(steps), np.nan)
        if errors is not None:
            surprises[~np.isnan(rewards)] = errors
        times = self.ledger.n_steps + np.arange(len(steps))
        self._pending.append(StepMemory(StepBatch.joined([steps]), times, rewards, surprises))
        self.ledger.record(np.zeros(len(steps), dtype=np.int32), rewards, parameters.half_life)
        if self.ledger.n_steps - self._settled >= MOST_PENDING:
            with single_threaded():
                self._settle(parameters)

    def _settle(self, parameters: Parameters) -> None:
        if not self._pending:
            return
        new, self._pending, self._settled = (
            StepMemory.joined(self._pending),
            [],
            self.ledger.n_steps,
        )
        if parameters.bonus == "rnd":
            arrivals = new.steps.arrivals
            self._distillation = self._distillation or Distillation(arrivals[0].size, self._seed)
            self._distillation.learn(arrivals)

        # The greatest keys are a sample in which each step's weight decays with the half-life.
        luck = np.random.default_rng([self._seed, self._settled]).gumbel(size=len(new))
        keys = new.times * np.log(2) / parameters.half_life + luck
        visits = _extended(self._visits, StepMemory(new.steps, new.times, new.rewards, keys))
        self._visits = visits[np.argsort(visits.surprises)[-N_VISITS:]]

        memory = _extended(self._memory, new[~np.isnan(new.rewards)])
        step_bytes = sum(part[:1].nbytes for part in new.steps.parts)
        most = min(MOST_REWARDS, max(MOST_BYTES // step_bytes, 2 * N_RUNS))
        if len(memory) > most:
            cells = self.model.strata(memory.steps) if self.model else 0 * memory.times
            memory = memory.thinned(cells, int(most / (1 + GROWTH)))
        self._memory = memory

    def visited(self) -> tuple[StepBatch, Floats]:
        """Return steps that stand for the recent ones, and their shares."""
        assert self._visits is not None
        return self._visits.steps, np.full(len(self._visits), 1 / len(self._visits))

    def refit(
        self, parameters: Parameters, rng: np.random.Generator, propensity: None
    ) -> dict[str, float]:
        """Bring the model up to date, and return entries for the history."""
        self._settle(parameters)
        assert self._memory is not None
        memory, drifted = self._memory, False
        if not self._tally(memory[memory.times >= self._tallied], len(memory)):
            model = _fit(memory, parameters, rng)
            if parameters.detect_drift and (later := _after_drift(memory, model, parameters, rng)):
                (memory, model), drifted = later, True
                self.ledger.restart(memory.rewards)
            self._memory, self.model = memory, model
            self._n_rewards_when_full = self.ledger.n_rewards
        assert self.model is not None
        self._tallied, counts = self.ledger.n_steps, self.model.counts
        errors = np.sqrt(self.model.noise[counts > 0] / counts[counts > 0])
        automatic = float(ndtri(0.9) * np.quantile(errors, 0.9))
        self._threshold = automatic if parameters.threshold == "auto" else parameters.threshold
        return {"rewards": len(memory), "drifted": drifted}

    def _tally(self, new: StepMemory, n_held: int) -> bool:
        """Add rewards to the cells and return True, unless a full refit is due."""
        model, n_since = self.model, self.ledger.n_rewards - self._n_rewards_when_full
        if model is None or n_since >= min(GROWTH * self._n_rewards_when_full, n_held):
            return False
        prior, cells, novelty = model.locate(new.steps)
        errors = new.rewards - prior
        if errors @ errors > len(new) * (2 * model.mean_square + NOTABLE * model.variance):
            return False
        near = novelty == 0
        model.tally(cells[near], new.rewards[near], errors[near])
        return True

    def forget(self) -> None:
        """Discard the rewards and the model. What is novel stays so."""
        self.ledger.clear()
        self.model = self._memory = None
        for part in self._pending:
            part.rewards[:] = np.nan

    @property
    def spread(self) -> float | None:
        """The deviation of the rewards, once there is a model that has seen them vary."""
        return float(np.sqrt(self.model.variance)) if self.model and self.model.variance else None

    def novelty(self, steps: StepBatch) -> Floats:
        """Return how poorly the random network is imitated where some steps lead."""
        if self._distillation is None:
            return np.ones(len(steps))
        with single_threaded():
            return self._distillation.novelty(steps.arrivals)

    def answer(self, steps: StepBatch, parameters: Parameters) -> Answer:
        """Return what is known of some steps."""
        if self.model is None:
            unknown, zeros = np.full(len(steps), np.inf), np.zeros(len(steps))
            return Answer(GatedRewards(zeros + self.ledger.mean, unknown, unknown > 0), 0.0, zeros)
        with single_threaded():
            found = self.model.estimate(steps)
        rewards, abstained = found.rewards, found.abstained
        if parameters.gate == "none":
            rewards, abstained = found.prior, np.zeros_like(abstained)
        elif parameters.gate == "threshold":
            abstained = HALF_WIDTH * found.std > self._threshold
            rewards = np.where(abstained, found.averages, rewards)
        return Answer(GatedRewards(rewards, found.std, abstained), found.noise, found.counts)


def _extended(old: StepMemory | None, new: StepMemory) -> StepMemory:
    return new if old is None else StepMemory.joined([old, new])


def _fit(memory: StepMemory, parameters: Parameters, rng: np.random.Generator) -> FeatureModel:
    models = {"regressor": parameters.regressor, "encoder": parameters.encoder}
    return FeatureModel(
        memory.steps, memory.rewards, rng, weight_power=parameters.weight_power, **models
    )


def _after_drift(
    memory: StepMemory, model: FeatureModel, parameters: Parameters, rng: np.random.Generator
) -> tuple[StepMemory, FeatureModel] | None:
    """Return the later rewards and their own model, if the earlier ones contradict them.

    Errors of prediction also rise when the policy moves somewhere new. But then `model`, which has
    been fitted to the later rewards too, can fit them. After a change it cannot.
    """
    judged = np.flatnonzero(~np.isnan(memory.surprises))
    if len(judged) < N_RUNS:
        return None
    # The ranks of the errors rise most at the change. The first model may postdate it.
    ranks = rankdata(np.abs(memory.surprises[judged])) / len(judged)
    starts = np.arange(len(judged) - N_RUNS + 1)
    rises = np.cumsum((ranks - ranks.mean())[::-1])[::-1][starts]
    start = judged[np.argmax(rises / np.sqrt((starts + 1) * (len(judged) - starts)))]
    start += min(N_RUNS, (len(memory) - start) // 10)  # The place of the change is not exact.
    squares = (memory.rewards - model.locate(memory.steps).prior) ** 2
    later, together = memory[start:], squares[start:]
    if not start or together.mean() <= squares[:start].mean() + NOTABLE * model.variance:
        return None
    own = _fit(later, parameters, rng)
    gains = together - 2 * own.errors**2
    return (later, own) if gains.mean() * np.sqrt(len(gains)) > DEVIATIONS * gains.std() else None
