"""The model of a `PAMC` on features, which learns on two timescales.

Every refit adds the new rewards to the cells' tallies, which takes milliseconds. A *full* refit
fits the encoder and the regression anew, from raw steps kept in a bounded memory. So the features
may change without any loss of what was learned.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.regression.blend import N_RUNS
from bmdp_fast.shaping.drift import Forecasts, find_changes
from bmdp_fast.shaping.features.model import FeatureModel
from bmdp_fast.shaping.features.novelty import Distillation
from bmdp_fast.shaping.features.steps import StepBatch, StepMemory
from bmdp_fast.shaping.gate import Estimates, Parameters
from bmdp_fast.shaping.ledger import Ledger

MOST_REWARDS = 10_000  # In the memory, so that a full refit takes seconds.
MOST_BYTES = 2**28  # Of their steps, which may be images.
N_VISITS = 500  # They give the share of abstentions to within two points.
MOST_PENDING = 256  # Steps join the memory in blocks, since each time it is copied.
GROWTH = (
    0.25  # A full refit is due when the rewards grow by this share, so all cost five last ones.
)
# A squared error that matters, as a share of the rewards' variance. Without it, a nearly exact
# regression would be fitted anew whenever its tiny errors doubled.
NOTABLE = 0.05


@dataclass(eq=False)
class FeatureLearner:
    """A `Learner` whose steps are a `StepBatch`. The ledger has one cell, for the totals."""

    diagnostics: ClassVar[tuple[str, ...]] = ()
    smooths: ClassVar[bool] = True

    seed: int
    ledger: Ledger = field(default_factory=lambda: Ledger.empty(1))
    model: FeatureModel | None = None
    pending: list[StepMemory] = field(default_factory=list)  # All steps since `n_settled`.
    n_settled: int = 0
    memory: StepMemory | None = None  # The revealed steps before those.
    visits: StepBatch | None = None  # A sample of all steps, which favours the recent ones.
    visit_keys: Floats = field(default_factory=lambda: np.empty(0))
    distillation: Distillation | None = None
    n_tallied: int = 0  # The step up to which the model has the rewards.
    n_rewards_when_full: int = 0

    def steps(
        self, contexts: ArrayLike, actions: ArrayLike, following: ArrayLike | None
    ) -> tuple[StepBatch, tuple[int, ...]]:
        """Return checked steps, and the shape of an answer for them."""
        steps = StepBatch.checked(contexts, actions, following)
        earlier = self.pending[0].steps if self.pending else self.visits
        if earlier is not None and steps.layout != earlier.layout:
            raise ValueError(
                f"Steps must keep the parts and shapes of the first ones, {earlier.layout}; got "
                f"{steps.layout}. Put a single step in a list."
            )
        return steps, (len(steps),)

    def sides(self, steps: StepBatch) -> tuple[Array, Array]:
        """Return the observations and the actions of steps."""
        return steps.observations, steps.actions

    def propensities(self, given: ArrayLike) -> Floats:
        """Refuse them: the cells change with each full refit."""
        raise ValueError("propensity is for a table, and this PAMC is on features.")

    def record(
        self, steps: StepBatch, rewards: Floats, expected: Estimates | None, parameters: Parameters
    ) -> None:
        """Add steps, and what the model `expected` of those that reveal a reward."""
        if not len(steps):
            return
        forecasts = np.full((2, len(steps)), np.nan)
        if expected is not None:
            predictions, std, _ = expected.blended
            forecasts[:, ~np.isnan(rewards)] = predictions, np.sqrt(std**2 + expected.noise)
        times = self.ledger.n_steps + np.arange(len(steps))
        self.pending.append(StepMemory(StepBatch.joined([steps]), times, rewards, *forecasts))
        self.ledger.record(np.zeros(len(steps), dtype=np.int32), rewards, parameters.half_life)
        if self.ledger.n_steps - self.n_settled >= MOST_PENDING:
            with single_threaded():
                self._settle(parameters)

    def _settle(self, parameters: Parameters) -> None:
        """Move the pending steps into the memory and the sample of visits."""
        if not self.pending:
            return
        new, n_steps = StepMemory.joined(self.pending), self.ledger.n_steps

        # The greatest keys are a sample in which each step's weight decays with the half-life.
        luck = np.random.default_rng([self.seed, n_steps]).gumbel(size=len(new))
        keys = np.append(self.visit_keys, new.times * np.log(2) / parameters.half_life + luck)
        visits = new.steps if self.visits is None else StepBatch.joined([self.visits, new.steps])
        chosen = np.argsort(keys)[-N_VISITS:]

        memory = new[~np.isnan(new.rewards)]
        if self.memory is not None:
            memory = StepMemory.joined([self.memory, memory])
        step_bytes = sum(part[:1].nbytes for part in new.steps.parts)
        most = min(MOST_REWARDS, max(MOST_BYTES // step_bytes, 2 * N_RUNS))
        if len(memory) > most:
            cells = self.model.strata(memory.steps) if self.model else 0 * memory.times
            memory = memory.thinned(cells, int(most / (1 + GROWTH)))

        # Nothing has changed up to here, so Ctrl-C loses no step.
        self.visits, self.visit_keys, self.memory = visits[chosen], keys[chosen], memory
        self.pending, self.n_settled = [], n_steps
        if parameters.bonus == "rnd":
            arrivals, rng = new.steps.arrivals, np.random.default_rng(self.seed)
            self.distillation = self.distillation or Distillation.random(arrivals[0].size, rng)
            self.distillation.learn(arrivals)

    def visited(self) -> tuple[StepBatch, Floats]:
        """Return steps that stand for the recent ones, and their shares."""
        assert self.visits is not None
        return self.visits, np.full(len(self.visits), 1 / len(self.visits))

    def refit(
        self, parameters: Parameters, rng: np.random.Generator, propensities: Floats | None
    ) -> tuple[dict[str, float], Floats]:
        """Bring the model up to date. Return entries for the history, and the cells' errors."""
        self._settle(parameters)
        assert self.memory is not None
        drifted = 0.0
        if not self._tally(self.memory[self.memory.times >= self.n_tallied], len(self.memory)):
            drifted = self._refit_fully(self.memory, parameters, rng)
        assert self.model is not None
        self.n_tallied, held = self.ledger.n_steps, self.model.counts > 0
        errors = np.sqrt(self.model.noise[held] / self.model.counts[held])
        return {"rewards": len(self.memory), "drifted": drifted}, errors

    def _tally(self, new: StepMemory, n_held: int) -> bool:
        """Add rewards to the cells and return True, unless a full refit is due."""
        model, n_since = self.model, self.ledger.n_rewards - self.n_rewards_when_full
        if model is None or n_since >= min(GROWTH * self.n_rewards_when_full, n_held):
            return False
        prior, cells, novelty = model.locate(new.steps)
        errors = new.rewards - prior
        if errors @ errors > len(new) * (2 * model.mean_square + NOTABLE * model.variance):
            return False
        near = novelty == 0
        model.tally(cells[near], new.rewards[near], errors[near])
        return True

    def _refit_fully(
        self, memory: StepMemory, parameters: Parameters, rng: np.random.Generator
    ) -> float:
        """Fit the rewards since any change, and return the share of cells that had one."""
        model, cells, errors = _fit(memory, parameters, rng)
        starts = np.full(len(model.landmarks), -1)
        if parameters.detect_drift:
            starts = _first_current_rows(memory, cells, errors, len(starts))
        if (stale := starts >= 0).any():
            current = np.arange(len(memory)) >= starts[cells]
            memory = memory[current]
            memory.predictions[stale[cells[current]]] = np.nan
            model, _, _ = _fit(memory, parameters, rng)
        if stale.all():
            self.ledger.restart(np.ones(1, bool), np.zeros(len(memory), np.int32), memory.rewards)
        self.memory, self.model, self.n_rewards_when_full = memory, model, self.ledger.n_rewards
        return float(stale.mean())

    def forget(self) -> None:
        """Discard the rewards and the model. What is novel stays so."""
        self.ledger.clear()
        self.model = self.memory = None
        for part in self.pending:
            part.rewards[:] = np.nan

    @property
    def spread(self) -> float | None:
        """The deviation of the rewards, once there is a model."""
        return None if self.model is None else float(np.sqrt(self.model.variance))

    def novelty(self, steps: StepBatch, counts: Floats, parameters: Parameters) -> Floats:
        """Return a number that falls from one, with a cell's rewards or for "rnd" with visits."""
        if parameters.bonus != "rnd":
            return 1 / np.sqrt(1 + counts)
        if self.distillation is None:
            return np.ones(len(steps))
        with single_threaded():
            return self.distillation.novelty(steps.arrivals)

    def estimate(self, steps: StepBatch) -> Estimates:
        """Return what is known of some steps."""
        if self.model is None:
            counts = np.zeros(len(steps))
            return Estimates.without_model(counts + self.ledger.mean, counts)
        with single_threaded():
            return self.model.estimate(steps)


def _fit(
    memory: StepMemory, parameters: Parameters, rng: np.random.Generator
) -> tuple[FeatureModel, Ints, Floats]:
    return FeatureModel.fit(
        memory.steps,
        memory.rewards,
        rng,
        regressor=parameters.regressor,
        encoder=parameters.encoder,
        weight_power=parameters.weight_power,
    )


def _first_current_rows(memory: StepMemory, cells: Ints, refitted: Floats, n_cells: int) -> Ints:
    """Return for each cell the row of the memory from which it has changed, or -1.

    Forecasts also err where the policy moves somewhere new, but there a refit mends them. After a
    change it cannot. So an error counts only as far as the `refitted` model still makes it.
    """
    rows = np.flatnonzero(~np.isnan(memory.predictions))
    predictions, deviations, left = (
        memory.predictions[rows],
        memory.deviations[rows],
        refitted[rows],
    )
    errors = np.clip(memory.rewards[rows] - predictions, left.clip(max=0), left.clip(min=0))
    # Misfit within a cell counts as noise, and lasts while the agent stays. So it is all allowed.
    forecasts = Forecasts(cells[rows], errors, predictions, deviations, deviations**2)
    return np.append(rows, -1)[find_changes(forecasts, n_cells)]
