"""What an online learner keeps of its steps: a fixed amount for each cell."""

from dataclasses import dataclass

import numpy as np

from bmdp_fast._kernels.gate import record_steps
from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast.completion.solver.cells import Cells

SMOOTHING = 0.1
WINDOW = 1000


@dataclass
class Ledger:
    """Decayed visits, tallies of the rewards, and the latest errors of prediction."""

    visits: Floats  # In multiples of `unit`.
    unit: float
    tallies: Floats  # [all or a long or a short recent window, count or mean or squares, cell]
    levels: Floats  # Up to three distinct rewards: enough to tell whether there are only two.
    scores: Floats  # A ring of the latest standardised errors.
    n_scores: int = 0
    n_steps: int = 0
    n_rewards: int = 0
    reward_sum: float = 0.0
    best: float = -np.inf  # The greatest reward.
    # Tallies from the window in which drift was found, some of whose rewards precede the change.
    mixed: Floats | None = None
    n_mixed: int = 0  # The number of rewards at which they can be spared.

    @classmethod
    def empty(cls, n_cells: int) -> "Ledger":
        """Return a ledger with nothing in it."""
        return cls(np.zeros(n_cells), 1.0, np.zeros((3, 3, n_cells)), np.empty(0), np.zeros(WINDOW))

    @property
    def mean(self) -> float:
        """The mean of the rewards, or zero."""
        return self.reward_sum / max(self.n_rewards, 1)

    def record(self, cells: Ints, rewards: Floats, half_life: float) -> None:
        """Add steps. A NaN reward was not revealed."""
        growth = 2 ** (1 / half_life)
        self.unit = record_steps(cells, rewards, self.visits, self.tallies, self.unit, growth)
        self.n_steps += len(cells)
        self._total(rewards[~np.isnan(rewards)])

    def _total(self, revealed: Floats) -> None:
        if len(revealed):
            self.n_rewards += len(revealed)
            self.reward_sum += float(revealed.sum())
            self.best = max(self.best, float(revealed.max()))
            if len(self.levels) < 3:
                self.levels = np.unique(np.append(self.levels, revealed))[:3]

    def add_scores(self, scores: Floats) -> None:
        """Put errors into the ring, over the oldest."""
        scores = scores[-WINDOW:]
        self.scores[(self.n_scores + np.arange(len(scores))) % WINDOW] = scores
        self.n_scores += len(scores)

    def clear(self) -> None:
        """Discard all that is known of the rewards."""
        self.tallies[:], self.mixed, self.n_scores = 0, None, 0
        self.n_rewards, self.reward_sum, self.best, self.levels = 0, 0.0, -np.inf, np.empty(0)

    def restart(self, rewards: Floats) -> None:
        """Discard all but the totals of these rewards."""
        self.clear()
        self._total(rewards)

    def forget(self, stale: Bools, window: int) -> None:
        """Keep only the rewards of a recent window, in the `stale` cells, and those for a while."""
        self.tallies[:window, :, stale] = self.tallies[window][:, stale]
        self.mixed = np.where(stale, self.tallies[0], 0 if self.mixed is None else self.mixed)
        self._recount()
        self.n_mixed = self.n_rewards + int(self.tallies[window, 0].sum())

    def shed_mixed(self, many: int) -> None:
        """Drop the window in which drift was found, once as many rewards have followed it.

        A cell that had `many` in it waits for as many of its own.
        """
        if self.mixed is None or self.n_rewards < self.n_mixed:
            return
        old_counts, all_counts = self.mixed[0], self.tallies[0, 0]
        ready = (old_counts > 0) & ((old_counts < many) | (all_counts >= 2 * old_counts))
        (counts, means, squares), old = self.tallies[0][:, ready], self.mixed[:, ready]
        left = counts - old[0]
        shifts = (means - old[1]) * old[0] / np.maximum(left, 1)
        squares = (squares - old[2] - shifts * (means - old[1]) * counts).clip(0) * (left > 1)
        self.tallies[0][:, ready] = left, (means + shifts) * (left > 0), squares
        self.mixed[:, ready], self.n_mixed = 0, 0
        if not self.mixed.any():
            self.mixed = None
        self._recount()

    def _recount(self) -> None:
        counts, means, squares = self.tallies[0]
        self.n_rewards, self.reward_sum = int(counts.sum()), float(counts @ means)
        # No reward lies further above its cell's mean than this (Samuelson's inequality).
        highest = means + np.sqrt(squares * (1 - 1 / np.maximum(counts, 1)))
        self.best = min(self.best, float(highest.max(where=counts > 0, initial=-np.inf)))

    def shares(self) -> Floats:
        """Return each cell's smoothed share of the recent visits."""
        visits = self.visits / self.unit + SMOOTHING
        return visits / visits.sum()

    def observed(self, n_actions: int) -> tuple[Ints, Cells]:
        """Return the flat positions of the cells that have a reward, and those cells."""
        positions = np.flatnonzero(self.tallies[0, 0])
        counts, means, squares = np.ascontiguousarray(self.tallies[0][:, positions])
        rows, columns = (codes.astype(np.int32) for codes in np.divmod(positions, n_actions))
        counts = np.minimum(counts, np.iinfo(np.int32).max).astype(np.int32)
        return positions, Cells(rows, columns, means, counts, squares)
