"""Exploring a task in which each step has states of its own, with a table for each step."""

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.encoding.features import Scaling
from bmdp_fast.encoding.layers import LayeredEncoder, split_codes
from bmdp_fast.learning.online.optimism import OptimisticValues, add_bonuses, best_possible
from bmdp_fast.learning.online.record import EpisodeBuffer, grown
from bmdp_fast.linalg.nearest import nearest_centres

MAX_ROUNDS = 1000  # Each round plans every step anew, so a large budget plays longer rounds.
SAMPLE = 1024  # Observations in a test of one step's codes, shared evenly among the cells.
MIN_PER_CELL = 32  # Fewer cannot show that a cell hides two states.
GROWTH = 1.5  # Of the tries of any cell, after which the codes on both sides are tested again.


class LayeredExplorer:
    """Keeps each step's centres and counts up to date with a record, and plans in them.

    Attributes
    ----------
    counts : per step, [code, action, next code], with a last column for the endings.
    paid : per step, the number, sum and sum of squares of the revealed rewards, [3, code, action].
    tested : per step, the tries [code, action] when its codes were last tested.
    """

    def __init__(
        self,
        record: EpisodeBuffer,
        scaling: Scaling,
        horizon: int,
        discount: float,
        rng: np.random.Generator,
    ) -> None:
        assert scaling.basis is not None
        self.record, self.scaling, self.discount, self.rng = record, scaling, discount, rng
        self.centres = [np.zeros((1, scaling.basis.shape[1]), np.float32)] * (horizon + 1)
        self.codes, self.n_counted = np.empty(0, np.int8), 0
        self.counts: list[Array] = [np.zeros((1, record.n_actions, 2))] * horizon
        self.paid: list[Array] = [np.zeros((3, 1, record.n_actions))] * horizon
        self.tested: list[Array] = [np.zeros((1, record.n_actions))] * horizon
        self.plan: list[OptimisticValues] = []

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of contexts and of states, which are the same."""
        return (sum(map(len, self.centres[:-1])),) * 2

    def round_size(self) -> int:
        """Return the episodes to play before the next update. Each new step takes a few rounds."""
        return max(2 * self.record.n_actions, len(self.record.terminated) // MAX_ROUNDS)

    def choose(self, observations: Array, steps: Ints, allowed: Bools | None) -> Ints:
        """Return an action for each observation."""
        actions = np.empty(len(steps), np.int64)
        for step in set(steps.tolist()):
            now = steps == step
            codes, _ = nearest_centres(self.scaling(observations[now]), self.centres[step])
            actions[now] = self.plan[step].choose(
                codes, None if allowed is None else allowed[now], self.rng
            )
        return actions

    def encoder(self) -> LayeredEncoder:
        """Return the codes as they stand."""
        bounds = np.cumsum([0, *map(len, self.centres)])
        shape = self.record.observations.shape[1:]
        return LayeredEncoder(shape, self.scaling, np.vstack(self.centres), bounds)

    def update(self) -> None:
        """Count the new episodes, split the codes that they divide, and plan again."""
        record, horizon = self.record, len(self.counts)
        if len(self.codes) < record.n_rows:
            self.codes = grown(self.codes, 2 * record.n_rows)
        for step in range(horizon + 1):
            self._code(step, self.n_counted)
        due = set()
        for step in range(horizon):
            counts, paid = self._count(step, self.n_counted)
            self.counts[step], self.paid[step] = self.counts[step] + counts, self.paid[step] + paid
            if ((tries := self.counts[step].sum(axis=2)) > GROWTH * self.tested[step] + 1).any():
                self.tested[step] = tries
                due |= {step, step + 1}
        self.n_counted = record.n_episodes
        # A split may reveal another, at its own step or beside it. It goes back in the queue.
        while due := {step for step in due if 0 <= step < horizon}:
            due.remove(step := max(due))
            if self._split(step):
                due |= {step - 1, step, step + 1}
        self._plan()

    def _rows(self, step: int, first: int, acting: bool) -> tuple[Ints, Ints]:
        """Return the rows at a step, from episode `first` on, and the episodes that they are in."""
        offsets = self.record.offsets[first : self.record.n_episodes + 1]
        episodes = np.flatnonzero(np.diff(offsets) > step + acting)
        return offsets[episodes] + step, first + episodes

    def _code(self, step: int, first: int) -> None:
        rows, centres = self._rows(step, first, acting=False)[0], self.centres[step]
        self.codes[rows] = 0
        if len(centres) > 1:
            points = self.scaling(self.record.observations[rows])
            self.codes[rows] = nearest_centres(points, centres)[0]

    def _outcomes(self, step: int, rows: Ints, episodes: Ints) -> Ints:
        ended = self.record.terminated[episodes] & (self.record.offsets[episodes + 1] == rows + 2)
        return np.where(ended, len(self.centres[step + 1]), self.codes[rows + 1])

    def _cells(self, rows: Ints) -> Ints:
        return self.codes[rows].astype(np.int64) * self.record.n_actions + self.record.actions[rows]

    def _count(self, step: int, first: int) -> tuple[Array, Array]:
        rows, episodes = self._rows(step, first, acting=True)
        shape = len(self.centres[step]), self.record.n_actions
        cells, size, width = self._cells(rows), shape[0] * shape[1], len(self.centres[step + 1]) + 1
        counts = np.bincount(
            cells * width + self._outcomes(step, rows, episodes), None, size * width
        )
        rewards = self.record.rewards[rows]
        shown = ~np.isnan(rewards)
        paid = [np.bincount(cells[shown], rewards[shown] ** power, size) for power in range(3)]
        return counts.reshape(*shape, width), np.reshape(paid, (3, *shape))

    def _split(self, step: int) -> bool:
        """Test a step's codes on the latest tries of each cell. Tell whether there are more now."""
        record, (rows, episodes) = self.record, self._rows(step, 0, acting=True)
        if not len(rows):
            return False
        cells = self._cells(rows)
        origins = self._cells(rows - 1) if step else np.zeros_like(rows)
        kept = np.union1d(_latest(cells), _latest(origins))
        rows, cells, actions = rows[kept], cells[kept], record.actions[rows[kept]]
        means = (self.paid[step][1] / np.maximum(self.paid[step][0], 1)).ravel()
        clues = [
            (np.zeros_like(rows), origins[kept]),
            (actions, self._outcomes(step, rows, episodes[kept])),
            (actions, record.rewards[rows] > means[cells] + 1e-9 * np.abs(means[cells])),
        ]
        before = self.centres[step]
        centres = split_codes(self.scaling(record.observations[rows]), before, clues)
        self.centres[step] = centres
        if len(centres) == len(before):
            return False
        self._code(step, 0)
        for changed in range(max(step - 1, 0), step + 1):
            self.counts[changed], self.paid[changed] = self._count(changed, 0)
            self.tested[changed] = self.counts[changed].sum(axis=2)
        return len(centres) > len(before)

    def _plan(self) -> None:
        ceiling, plan = best_possible(self.record, len(self.counts)), []
        values: Floats = np.zeros(1)
        for step in reversed(range(len(self.counts))):
            counts, paid, barred = self.counts[step], self.paid[step], None
            if self.record.allowed is not None:
                rows = self._rows(step, 0, acting=True)[0]
                barred = self.record.barred(rows, self.codes[rows], len(counts))
            later, tries = np.append(self.discount * values, 0), counts.sum(axis=2)
            chances = counts / np.maximum(tries, 1)[..., None]
            means, (rewards, squares) = chances @ later, paid[1:] / np.maximum(paid[0], 1)
            variances = chances @ later**2 - means**2 + squares - rewards**2
            plan.append(add_bonuses(rewards + means, variances, tries, ceiling, barred))
            values = plan[-1].values()
        self.plan = plan[::-1]


def _latest(cells: Ints) -> Ints:
    """Return the positions of the last few entries of each cell."""
    sizes = np.bincount(cells)
    order = np.argsort(cells.astype(np.min_scalar_type(len(sizes))), kind="stable")
    from_end = np.repeat(np.cumsum(sizes), sizes) - np.arange(len(cells))
    return order[from_end <= max(SAMPLE // int(np.count_nonzero(sizes)), MIN_PER_CELL)]
