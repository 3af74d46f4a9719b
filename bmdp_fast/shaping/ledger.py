"""What an online learner keeps of its steps: a fixed amount for each cell."""

from dataclasses import dataclass, field

import numpy as np

from bmdp_fast._kernels.gate import record_steps
from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast.completion.solver.cells import Cells

IMAGINED_VISITS = 0.1  # To each cell, so that one that was left long ago has a chance above zero.
WINDOW = 1000  # The latest rewards and errors. They fix a 90% coverage to within a point.


@dataclass
class Ledger:
    """Decayed visits, tallies of the rewards, and the latest rewards and errors of prediction."""

    visits: Floats  # In multiples of `unit`.
    unit: float
    tallies: Floats  # [count or mean or squares, cell]
    levels: Floats  # Up to three distinct rewards: enough to tell whether there are only two.
    scores: Floats  # A ring of the latest standardised errors.
    latest: Floats = field(default_factory=lambda: np.empty(0))  # Rewards.
    n_scores: int = 0
    n_steps: int = 0
    n_withheld: int = 0
    n_rewards: int = 0  # Those that are still held.
    reward_sum: float = 0.0

    @classmethod
    def empty(cls, n_cells: int) -> "Ledger":
        """Return a ledger with nothing in it."""
        return cls(np.zeros(n_cells), 1.0, np.zeros((3, n_cells)), np.empty(0), np.zeros(WINDOW))

    @property
    def mean(self) -> float:
        """The mean of the rewards, or zero."""
        return self.reward_sum / max(self.n_rewards, 1)

    def record(self, cells: Ints, rewards: Floats, half_life: float) -> Floats:
        """Add steps, and return the cell's count and mean from just before each revealed reward.

        A NaN reward was not revealed.
        """
        growth, revealed = 2 ** (1 / half_life), rewards[~np.isnan(rewards)]
        earlier = np.empty((2, len(revealed)))
        self.unit = record_steps(
            cells, rewards, self.visits, self.tallies, self.unit, growth, earlier
        )
        self.n_steps += len(cells)
        self.n_withheld += len(cells) - len(revealed)
        self._total(revealed)
        return earlier

    def _total(self, revealed: Floats) -> None:
        if len(revealed):
            self.n_rewards += len(revealed)
            self.reward_sum += float(revealed.sum())
            self.latest = np.concatenate([self.latest, revealed[-WINDOW:]])[-WINDOW:]
            if len(self.levels) < 3:
                self.levels = np.unique(np.append(self.levels, revealed))[:3]

    def add_scores(self, scores: Floats) -> None:
        """Put errors into the ring, over the oldest."""
        scores = scores[-WINDOW:]
        self.scores[(self.n_scores + np.arange(len(scores))) % WINDOW] = scores
        self.n_scores += len(scores)

    def clear(self) -> None:
        """Discard all that is known of the rewards."""
        self.tallies[:], self.n_scores, self.n_rewards, self.reward_sum = 0, 0, 0, 0.0
        self.levels, self.latest = np.empty(0), np.empty(0)

    def restart(self, stale: Bools, cells: Ints, rewards: Floats) -> None:
        """Discard what is known of the `stale` cells, except for some of their rewards."""
        if stale.all():
            self.clear()
            self._total(rewards)
        self.tallies[:, stale] = 0
        no_visits, earlier = np.zeros_like(self.visits), np.empty((2, len(cells)))
        record_steps(cells, rewards, no_visits, self.tallies, 1.0, 1.0, earlier)
        counts, means, _ = self.tallies
        self.n_rewards, self.reward_sum = int(counts.sum()), float(counts @ means)

    def expected_improvement(self, rewards: Floats) -> Floats:
        """Return by how much the latest rewards exceed each of `rewards`, on average."""
        ordered = np.sort(self.latest)
        # Sums of gaps are exactly zero among equal rewards, where sums of rewards would round.
        gaps = np.diff(ordered, append=ordered[-1]) * np.arange(len(ordered))[::-1]
        beyond = np.cumsum(gaps[::-1])[::-1]
        above = np.searchsorted(ordered[:-1], rewards, side="right")
        shortfalls = np.maximum(ordered[above] - rewards, 0)
        return (beyond[above] + shortfalls * (len(ordered) - above)) / len(ordered)

    def shares(self) -> Floats:
        """Return each cell's smoothed share of the recent visits."""
        visits = self.visits / self.unit + IMAGINED_VISITS
        return visits / visits.sum()

    def observed(self, n_actions: int) -> tuple[Ints, Cells]:
        """Return the flat positions of the cells that have a reward, and those cells."""
        positions = np.flatnonzero(self.tallies[0])
        counts, means, squares = np.ascontiguousarray(self.tallies[:, positions])
        rows, columns = (codes.astype(np.int32) for codes in np.divmod(positions, n_actions))
        counts = np.minimum(counts, np.iinfo(np.int32).max).astype(np.int32)
        return positions, Cells(rows, columns, means, counts, squares)
