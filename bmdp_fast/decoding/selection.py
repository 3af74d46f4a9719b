"""Choosing the number of states: fit too many, merge them away, and keep the best evidence."""

from collections.abc import Callable

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import WIDTH
from bmdp_fast.decoding import flows as flow
from bmdp_fast.decoding.descent import climb, split_states
from bmdp_fast.decoding.search import HIGH_DOUBT, LARGE, MIN_DOUBT, MIN_EVIDENCE, Search
from bmdp_fast.decoding.solution import Solution, assess, has_twins

Fit = Callable[[Ints, int, int], Solution]  # Of labels, their size and a number of sweeps.

MAX_SURVEYS = 3


class Selection:
    """The best solution so far, and the (evidence, gain) of the best at each size tried."""

    def __init__(self, search: Search, baseline: Solution, max_size: int) -> None:
        self.search, self.graph, self.max_size = search, search.graph, max_size
        self.best, self.floor = baseline, baseline.evidence + MIN_EVIDENCE
        self.curve: dict[int, tuple[float, float]] = {}
        self.note(baseline)

    def note(self, found: Solution) -> Solution:
        """Record a solution."""
        if found.size not in self.curve or found.evidence > self.curve[found.size][0]:
            self.curve[found.size] = found.evidence, flow.gain(found.flows)
        if found.evidence > max(self.best.evidence, self.floor):
            self.best = found
        return found

    def run(self, rng: np.random.Generator) -> Solution:
        """Return the chosen solution."""
        search, first = self.search, self.graph.first
        if self.max_size == self.best.size:
            return self.best
        size = min(first + WIDTH, self.max_size)
        top = self.note(self.climb(search.start(size, rng), size, 12))
        if top.evidence > self.floor:
            self.survey(top, self.climb, rng)
        if top.evidence <= self.floor or self.graph.n_edges <= LARGE:
            size = min(max(size, self.best.size + WIDTH // 2), self.max_size)
            top = self.note(self.climb(search.start(size, rng, spectral=True), size, 12))
            self.survey(top, self.climb, rng)
        for _ in range(MAX_SURVEYS if self.best.evidence > self.floor else 0):
            # Two states that share a label come apart when every state is split.
            before = self.best
            size = min(2 * before.size - first, self.max_size)
            top = self.climb(self._widened(before, size, rng), size, 12)
            self.survey(self._merged(top, min(before.size + 3, size), self.climb), self.climb, rng)
            if self.best.size <= before.size:
                break
        if self.best.evidence > self.floor:
            self.note(search.hard(self.best.size, self.floor, rng, start=self.best.labels))
        if self.best.evidence <= self.floor or self.best.doubt > HIGH_DOUBT:
            self._soft_survey(rng)
        best = self.best
        if (
            not best.converged if best.propagated else best.doubt >= MIN_DOUBT
        ) and search.can_propagate(best.size):
            best = search.refine(best.labels, best.size)
            self.curve[best.size] = best.evidence, flow.gain(best.flows)
        return best

    def _soft_survey(self, rng: np.random.Generator) -> None:
        """Survey by propagation, since hard labels understate weak structure or miss it."""
        search, first = self.search, self.graph.first
        if self.best.evidence <= self.floor and search.can_propagate(first + 2):
            halves = self.climb(self.graph.labels(0), first + 2, 0)
            self.note(search.soft(halves, self.floor, rng, n_starts=1))
        size = min(max(first + WIDTH, self.best.size + 2), self.max_size)
        if search.can_propagate(size):
            top = self.climb(self._widened(self.best, size, rng), size, 3)
            if self.best.evidence > self.floor:
                top = search.refine(top.labels, size)
            else:
                top = search.soft(top, self.floor, rng, n_starts=1)
            self.survey(self.note(top), self.refine, rng)

    def climb(self, labels: Ints, size: int, sweeps: int) -> Solution:
        """Fit by hard moves."""
        found = climb(self.graph, labels, size, max_sweeps=sweeps, n_jobs=self.search.n_threads)
        return assess(self.graph, found)

    def refine(self, labels: Ints, size: int, sweeps: int) -> Solution:
        """Fit by propagation, whose sweeps achieve less each, where there is room for it."""
        if self.search.can_propagate(size):
            return self.search.refine(labels, size, 8 * sweeps)
        return self.climb(labels, size, sweeps)

    def _widened(self, found: Solution, size: int, rng: np.random.Generator) -> Ints:
        """Split the busiest states at random until there are `size`."""
        labels, have = found.labels, found.size
        while have < size:
            visits = np.bincount(labels, self.graph.visits, have)[self.graph.first :]
            states = self.graph.first + np.argsort(-visits, kind="stable")[: size - have]
            labels, have = split_states(self.graph, labels, have, states, rng), have + len(states)
        return labels

    def _merged(self, found: Solution, size: int, fit: Fit) -> Solution:
        groups = flow.merge_down(found.flows, self.graph.first, size)
        return self.note(fit(groups[found.labels], size, 3))

    def survey(self, top: Solution, fit: Fit, rng: np.random.Generator) -> None:
        """Add states while that pays, then merge them away, in finer steps near the best."""
        first = self.graph.first
        while top.size < self.max_size and self.best is top:
            if top.propagated:
                size = top.size + max((top.size - first) // 4, 1)
            elif has_twins(self.graph, top):
                break
            else:
                size = 2 * top.size - first
            size = min(size, self.max_size)
            top = self.note(fit(self._widened(top, size, rng), size, 6))
        found = above = peak = top
        while found.size > first + 2:
            falling = found.size < peak.size - 1
            # Below the peak the curve is only for show, and one pass over it is enough.
            if falling and (found.propagated or first + 2 in self.curve):
                break
            step = max((found.size - first) // (3 if falling else 10), 1)
            previous, found = found, self._merged(found, found.size - step, fit)
            if found.evidence > peak.evidence:
                above, peak = previous, found
        # The true number may lie in a skipped step, on either side of the peak.
        for found in (above, peak):
            for _ in range((found.size - first) // 10 - 1):
                found = self._merged(found, found.size - 1, fit)


def pool_twins(
    search: Search, baseline: Solution, found: Solution, rng: np.random.Generator
) -> tuple[Floats, int]:
    """Return posteriors spread evenly over states that the evidence would merge, and their excess.

    Given too many states, a fit divides some on noise and is then sure of that division.
    """
    graph = search.graph
    # Among many surplus states, each pair can seem to pay its way, hence the slack.
    if found.size <= graph.first + 2 or not has_twins(graph, found, slack=3):
        return found.posteriors, 0
    selection = Selection(search, baseline, found.size)
    selection.survey(
        selection.note(found), selection.refine if found.propagated else selection.climb, rng
    )
    if selection.best is found:
        return found.posteriors, 0
    groups = flow.merge_down(found.flows, graph.first, selection.best.size)
    together = (groups[:, None] == groups).astype(np.float32)
    pooled = found.posteriors[:, : found.size] @ (together / together.sum(axis=0))
    return pooled, found.size - selection.best.size
