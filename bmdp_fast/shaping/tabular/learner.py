"""The model of a `PAMC` whose contexts and actions are codes: a completed table."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.arguments import check_codes, check_shape
from bmdp_fast.completion.audit import ENERGY
from bmdp_fast.completion.bounds import reward_bounds
from bmdp_fast.completion.propensities import observation_chance
from bmdp_fast.completion.propensities.weighting import Weighting
from bmdp_fast.completion.propensities.weights import (
    check_propensity,
    effective_sample_size,
    inverse_weights,
)
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.choice import fit_unweighted
from bmdp_fast.completion.solver.factors import RewardModel
from bmdp_fast.completion.solver.fitting import (
    MAX_AUTOMATIC_RANK,
    Settings,
    is_robust,
    reward_scale,
)
from bmdp_fast.completion.uncertainty.gate import Gate, GatedRewards, learn_gate, table_priors
from bmdp_fast.linalg.svd import truncated_svd
from bmdp_fast.shaping.drift import Forecasts, find_changes, find_new_pattern
from bmdp_fast.shaping.gate import Estimates, Parameters
from bmdp_fast.shaping.ledger import Ledger

CLIP = 0.1  # The least chance that a weight may rest on, as a share of the mean chance.
TOLERANCE = 0.01  # Of the solver. The next refit goes on from where this one stops.
COLD_GROWTH = 1.25  # A cold start each time the rewards grow so much sheds any early mistake.
# Rewards that the drift test looks back over. A larger table keeps one for each cell, so that a
# context still has enough to show a change.
FEWEST_RECENT = 20_000


class TableLearner:
    """A `Learner` whose steps are flat positions in the table."""

    diagnostics: tuple[str, ...] = ("rank", "overlap", "effective_sample_size")
    smooths = False

    def __init__(self, n_contexts: int, n_actions: int) -> None:
        self.n_contexts, self.n_actions = n_contexts, n_actions
        self.ledger = Ledger.empty(n_contexts * n_actions)
        self.model: Completion | None = None
        self.recent = RecentRewards(max(FEWEST_RECENT, n_contexts * n_actions))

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

    def propensities(self, given: ArrayLike) -> Floats:
        """Return a user's chances of observing the cells, checked."""
        chances, shape = check_propensity(given), (self.n_contexts, self.n_actions)
        check_shape("propensity", chances, shape, meaning="contexts by actions")
        return chances.ravel()

    def record(
        self, cells: Ints, rewards: Floats, expected: Estimates | None, parameters: Parameters
    ) -> None:
        """Add steps, and for the drift test a forecast of each revealed reward."""
        if expected is None:
            self.ledger.record(cells, rewards, parameters.half_life)
            return
        shown = ~np.isnan(rewards)
        # A cell's own noise counts too, or a move to noisy cells would pass for drift.
        own = self.ledger.tallies[2].take(cells[shown]) / np.maximum(expected.counts - 1, 1)
        counts, means = self.ledger.record(cells, rewards, parameters.half_life)
        # Each forecast rests on the batch's earlier rewards too, or one error would repeat.
        predictions, std, _ = self._blend(cells[shown], counts, means)
        tolerances = np.maximum(std, np.sqrt(own / np.maximum(counts, 1)))
        noise = np.maximum(own, expected.noise)
        self.recent.add(np.array([cells[shown], rewards[shown], predictions, tolerances, noise]))

    def _blend(self, cells: Ints, counts: Floats, means: Floats) -> GatedRewards:
        assert self.model is not None
        completed, variances = self.model.completed.take(cells), self.model.variances.take(cells)
        scales = None
        if self.model.model.dispersion is not None:
            scales = self.model.model.noise_scales(completed, *self.sides(cells))
        return self.model.gate.blend(completed, variances, counts, means, scales)

    def visited(self) -> tuple[Ints, Floats]:
        """Return steps that stand for the recent ones, and their shares."""
        return np.arange(len(self.ledger.visits)), self.ledger.shares()

    @np.errstate(over="raise", invalid="raise")
    def refit(
        self, parameters: Parameters, rng: np.random.Generator, propensities: Floats | None
    ) -> tuple[dict[str, float], Floats]:
        """Complete the table. Return entries for the history, and the cells' standard errors."""
        ledger = self.ledger
        drifted = self._forget_drifted() if parameters.detect_drift else 0.0
        positions, cells = ledger.observed(self.n_actions)
        if propensities is None:
            chances = observation_chance(ledger.shares()[positions], ledger.n_rewards)
        else:
            chances = propensities[positions]
        rank = spectral_energy_rank(cells, rng) if parameters.rank == "energy" else parameters.rank
        robust = parameters.robust
        settings = Settings(
            shape=(self.n_contexts + 1, self.n_actions + 1),
            rank=None if isinstance(rank, str) else rank,
            robust=is_robust(robust, ledger.levels) and is_robust(robust, cells.means),
            family="gaussian" if robust is True else None,
            tol=TOLERANCE,
        )
        weighting = Weighting("self-normalized", CLIP, len(positions) / len(ledger.visits))
        last = None if drifted == 1 else self.model
        found = complete_table(
            cells, chances, weighting, parameters.weight_power, settings, last, rng
        )
        self.model = found
        weights = inverse_weights(chances, floor=weighting.floor)
        entries = {
            "rewards": ledger.n_rewards,
            "rank": found.model.rank,
            "overlap": chances.min() / weighting.fill,
            "effective_sample_size": effective_sample_size(weights),
            "drifted": drifted,
        }
        variances = cells.squares / cells.counts + (cells.means - found.fitted[positions]) ** 2
        return entries, np.sqrt(variances / cells.counts)

    def _forget_drifted(self) -> float:
        """Discard the rewards from before any change, and return the share of cells affected."""
        recent, n_cells = self.recent.in_order(), len(self.ledger.visits)
        cells, (rewards, predictions, tolerances, noise) = recent[0].astype(np.int32), recent[1:]
        forecasts = Forecasts(cells, rewards - predictions, predictions, tolerances, noise)
        sides = self.sides(np.arange(n_cells, dtype=np.int32))
        starts = find_changes(forecasts, n_cells, sides)
        if starts.max() < 0:
            starts[:] = find_new_pattern(cells, rewards)
        if (stale := starts >= 0).any():
            later = stale[cells] & (np.arange(len(cells)) >= starts[cells])
            self.ledger.restart(stale, cells[later], rewards[later])
            self.recent.keep(~stale[cells])
        return float(stale.mean())

    def forget(self) -> None:
        """Discard the rewards and the completion."""
        self.ledger.clear()
        self.recent.keep(slice(0))
        self.model = None

    @property
    def spread(self) -> float | None:
        """The deviation of the mean rewards, once there is a model."""
        return None if self.model is None else float(np.sqrt(self.model.gate.variance))

    def novelty(self, cells: Ints, counts: Floats, parameters: Parameters) -> Floats:
        """Return a number that falls from one as cells gain rewards."""
        return 1 / np.sqrt(1 + counts)

    def estimate(self, cells: Ints) -> Estimates:
        """Return what is known of some steps."""
        tallies, found = self.ledger.tallies, self.model
        counts, means = tallies[0].take(cells), tallies[1].take(cells)
        averages = np.where(counts > 0, means, self.ledger.mean)
        if found is None:
            return Estimates.without_model(averages, counts)
        variances, noise = found.variances.take(cells), found.gate.noise
        blended = self._blend(cells, counts, means)
        std = np.sqrt(variances / (1 + counts * variances / noise))
        return Estimates(blended, found.fitted.take(cells), std, averages, counts, noise)


class RecentRewards:
    """The latest `size` rewards, for the drift test.

    Each is a column: the cell, the reward, and its prediction, tolerance and noise.
    """

    def __init__(self, size: int) -> None:
        self._ring, self._n_added = np.zeros((5, size)), 0

    def add(self, columns: Floats) -> None:
        """Put some in, over the oldest."""
        size = self._ring.shape[1]
        columns = columns[:, -size:]
        self._ring[:, (self._n_added + np.arange(columns.shape[1])) % size] = columns
        self._n_added += columns.shape[1]

    def in_order(self) -> Floats:
        """Return them all, the oldest first."""
        held = np.arange(max(self._n_added - self._ring.shape[1], 0), self._n_added)
        return self._ring.take(held % self._ring.shape[1], axis=1)

    def keep(self, chosen: Bools | slice) -> None:
        """Discard all the others."""
        columns = self.in_order()[:, chosen]
        self._ring[:], self._n_added = 0, 0
        self.add(columns)


class Completion(NamedTuple):
    """A refit. The tables are flat; `completed` and `variances` leave each cell's own data out."""

    model: RewardModel  # Unweighted, for the next refit to start from.
    n_rewards_when_cold: int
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
        similar = last.n_rewards_when_cold <= n_rewards < COLD_GROWTH * last.n_rewards_when_cold
        if (
            similar
            and (last.model.dispersion is not None or 0.5 < rescaled < 2)
            and last.model.robust == settings.robust
        ):
            start, n_rewards = last.model, last.n_rewards_when_cold
    unweighted, _ = fit_unweighted(cells, settings, rng, start=start)
    model = weighting.apply(unweighted, cells, chances, power, settings)
    weights, bounds = weighting.weights(chances, power), reward_bounds(cells.means, cells.means)
    rows, columns = np.indices([size - 1 for size in settings.shape], dtype=np.int32).reshape(2, -1)
    priors = table_priors(model, cells, weights, bounds)
    tables = model.predict(rows, columns).clip(*bounds), priors.completed, priors.variances
    gate = learn_gate(model, cells, weights)
    if not all(np.isfinite(part).all() for part in (*tables, *gate)):
        raise FloatingPointError("the completion is not finite")
    return Completion(unweighted, n_rewards, gate, *tables)


def spectral_energy_rank(cells: Cells, rng: np.random.Generator) -> int:
    """Return the paper's rank: that which holds 90% of the energy of the table of averages."""
    table = sp.csr_array((cells.means, (cells.rows, cells.columns)))
    values = truncated_svd(table, min(MAX_AUTOMATIC_RANK, *table.shape), random_state=rng).values
    return int(np.searchsorted(np.cumsum(values**2), ENERGY * cells.means @ cells.means)) + 1
