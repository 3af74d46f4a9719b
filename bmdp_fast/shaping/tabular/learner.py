"""The model of a `PAMC` whose contexts and actions are codes: a completed table."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from scipy.special import ndtri

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import check_codes
from bmdp_fast.completion.audit import ENERGY
from bmdp_fast.completion.bounds import reward_bounds
from bmdp_fast.completion.propensities import observation_chance
from bmdp_fast.completion.propensities.weighting import Weighting
from bmdp_fast.completion.propensities.weights import effective_sample_size, inverse_weights
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import RewardModel
from bmdp_fast.completion.solver.fitting import (
    MAX_AUTOMATIC_RANK,
    Settings,
    fit_unweighted,
    is_robust,
    reward_scale,
)
from bmdp_fast.completion.uncertainty.gate import Gate, GatedRewards, learn_gate, table_priors
from bmdp_fast.linalg.svd import truncated_svd
from bmdp_fast.shaping.drift import forget_drifted
from bmdp_fast.shaping.gate import HALF_WIDTH, Answer, Parameters
from bmdp_fast.shaping.ledger import Ledger

CLIP = 0.1


class TableLearner:
    """Its steps are flat positions in the table."""

    def __init__(self, n_contexts: int, n_actions: int) -> None:
        self.n_contexts, self.n_actions = n_contexts, n_actions
        self.ledger = Ledger.empty(n_contexts * n_actions)
        self.model: Completion | None = None
        self.threshold = 0.0

    def steps(
        self, contexts: ArrayLike, actions: ArrayLike, following: ArrayLike | None
    ) -> tuple[Ints, tuple[int, ...]]:
        """Return checked steps, and the shape of an answer for them."""
        if following is not None:
            raise ValueError(
                "next_observations is for PAMC() on features. A table has no use for it."
            )
        rows = check_codes("contexts", contexts, self.n_contexts)
        columns = check_codes("actions", actions, self.n_actions)
        try:
            cells = np.asarray(rows * np.int32(self.n_actions) + columns)
        except ValueError:
            raise ValueError(
                f"contexts and actions must have one shape, got {rows.shape} and {columns.shape}."
            ) from None
        return cells.ravel(), cells.shape

    def sides(self, cells: Ints) -> tuple[Array, Array]:
        """Return the contexts and the actions of steps."""
        return np.divmod(cells, self.n_actions)

    def record(
        self, cells: Ints, rewards: Floats, errors: Floats | None, parameters: Parameters
    ) -> None:
        """Add steps. The tallies need no `errors` of prediction."""
        self.ledger.record(cells, rewards, parameters.half_life)

    def visited(self) -> tuple[Ints, Floats]:
        """Return steps that stand for the recent ones, and their shares."""
        return np.arange(len(self.ledger.visits)), self.ledger.shares()

    def refit(
        self, parameters: Parameters, rng: np.random.Generator, propensity: Floats | None
    ) -> dict[str, float]:
        """Complete the table, and return entries for the history."""
        ledger = self.ledger
        drifted = forget_drifted(ledger, self.n_actions) if parameters.detect_drift else 0.0
        positions, cells = ledger.observed(self.n_actions)
        if propensity is None:
            chances = observation_chance(ledger.shares()[positions], ledger.n_rewards)
        else:
            chances = propensity.ravel()[positions]
        rank = spectral_energy_rank(cells, rng) if parameters.rank == "energy" else parameters.rank
        robust = parameters.robust
        settings = Settings(
            shape=(self.n_contexts + 1, self.n_actions + 1),
            rank=None if isinstance(rank, str) else rank,
            robust=is_robust(robust, ledger.levels) and is_robust(robust, cells.means),
            tol=0.01,
        )
        weighting = Weighting("self-normalized", CLIP, len(positions) / len(ledger.visits))
        last = None if drifted == 1 else self.model
        found = complete_table(
            cells, chances, weighting, parameters.weight_power, settings, last, rng
        )
        self.model = found
        if parameters.gate == "threshold":
            automatic = residual_threshold(cells, found.fitted[positions])
            self.threshold = automatic if parameters.threshold == "auto" else parameters.threshold
        weights = inverse_weights(chances, floor=weighting.floor)
        return {
            "rewards": ledger.n_rewards,
            "rank": found.model.rank,
            "overlap": chances.min() / weighting.fill,
            "effective_sample_size": effective_sample_size(weights),
            "drifted": drifted,
        }

    def forget(self) -> None:
        """Discard the rewards and the completion."""
        self.ledger.clear()
        self.model = None

    @property
    def spread(self) -> float | None:
        """The deviation of the mean rewards, once there is a model."""
        return None if self.model is None else float(np.sqrt(self.model.gate.variance))

    def _averages(self, counts: Floats, means: Floats) -> Floats:
        return np.where(counts > 0, means, self.ledger.mean)

    def answer(self, cells: Ints, parameters: Parameters) -> Answer:
        """Return what is known of some steps."""
        totals, found = self.ledger.tallies[0], self.model
        counts, means = totals[0].take(cells), totals[1].take(cells)
        if found is None:
            unknown = np.full(len(cells), np.inf)
            gated = GatedRewards(self._averages(counts, means), unknown, unknown > 0)
            return Answer(gated, 0.0, counts)
        variances = found.variances.take(cells)
        if parameters.gate == "none":
            std = np.sqrt(1 / (1 / np.maximum(variances, 1e-300) + counts / found.gate.noise))
            gated = GatedRewards(found.fitted.take(cells), std, np.zeros(len(cells), dtype=bool))
        else:
            gated = found.gate.blend(found.completed.take(cells), variances, counts, means)
        if parameters.gate == "threshold":
            abstained = HALF_WIDTH * gated.std > self.threshold
            rewards = np.where(abstained, self._averages(counts, means), gated.rewards)
            gated = GatedRewards(rewards, gated.std, abstained)
        return Answer(gated, found.gate.noise, counts)


class Completion(NamedTuple):
    """A refit. The tables are flat; `completed` and `variances` leave each cell's own data out."""

    model: RewardModel  # Unweighted, for the next refit to start from.
    n_rewards_when_cold: int
    noise_floor: float
    gate: Gate
    fitted: Floats
    completed: Floats
    variances: Floats


def complete_table(
    cells: Cells,
    chances: Floats,
    weighting: Weighting,
    power: float,
    settings: Settings,
    last: Completion | None,
    rng: np.random.Generator,
) -> Completion:
    """Refit from `last` while it still resembles the data, and otherwise from nothing."""
    n_rewards, start = int(cells.counts.sum()), None
    if last is not None:
        rescaled = reward_scale(cells.means)[1] / last.model.scale
        # A cold start each time the data grow by a quarter sheds any early mistake.
        similar = last.n_rewards_when_cold <= n_rewards < 1.25 * last.n_rewards_when_cold
        if similar and 0.5 < rescaled < 2 and last.model.robust == settings.robust:
            start, n_rewards = last.model, last.n_rewards_when_cold
    floor = last.noise_floor if last and start else None
    unweighted, used = fit_unweighted(cells, settings, rng, noise_floor=floor, start=start)
    model = weighting.apply(unweighted, cells, chances, power, settings)
    weights, bounds = weighting.weights(chances, power), reward_bounds(cells.means, cells.means)
    rows, columns = np.indices([size - 1 for size in settings.shape], dtype=np.int32).reshape(2, -1)
    priors = table_priors(model, cells, weights, bounds)
    tables = model.predict(rows, columns).clip(*bounds), priors.completed, priors.variances
    gate = learn_gate(model, cells, weights)
    if not all(np.isfinite(part).all() for part in (*tables, *gate)):
        raise FloatingPointError("the completion is not finite")
    return Completion(unweighted, n_rewards, used.noise_floor, gate, *tables)


def spectral_energy_rank(cells: Cells, rng: np.random.Generator) -> int:
    """Return the paper's rank: that which holds 90% of the energy of the table of averages."""
    table = sp.csr_array((cells.means, (cells.rows, cells.columns)))
    values = truncated_svd(table, min(MAX_AUTOMATIC_RANK, *table.shape), random_state=rng).values
    return int(np.searchsorted(np.cumsum(values**2), ENERGY * cells.means @ cells.means)) + 1


def residual_threshold(cells: Cells, fitted: Floats) -> float:
    """Return the paper's threshold: z(0.9) times the 90th percentile of sigma / sqrt(n)."""
    variances = cells.squares / cells.counts + (cells.means - fitted) ** 2
    return float(ndtri(0.9) * np.quantile(np.sqrt(variances / cells.counts), 0.9))
