"""Choosing the number of states: fit too many, merge them away, and keep the best evidence."""

from collections.abc import Callable

import numpy as np

from bmdp_fast._kernels.types import Ints
from bmdp_fast._kernels.vectors import WIDTH
from bmdp_fast.decoding import flows as flow
from bmdp_fast.decoding.descent import climb, split_states
from bmdp_fast.decoding.search import HIGH_DOUBT, MIN_DOUBT, MIN_EVIDENCE, Search
from bmdp_fast.decoding.solution import Solution, assess

Fit = Callable[[Ints, int], Solution]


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
        search, light, graph = self.search, self.search.lighter(), self.graph
        if self.max_size == self.best.size:
            return self.best
        size = min(graph.first + WIDTH, self.max_size)
        top = self.note(light.hard(size, self.floor, rng))
        self._survey(top, self._climb, rng)
        if self.best.evidence > self.floor:
            self.note(search.hard(self.best.size, self.floor, rng, start=self.best.labels))

        if self.best.evidence <= self.floor or self.best.doubt > HIGH_DOUBT:
            # Hard labels understate the evidence for weak structure, or miss it altogether.
            if self.best.evidence <= self.floor and search.can_propagate(graph.first + 2):
                halves = self._climb(graph.labels(0), graph.first + 2, 0)
                self.note(search.soft(halves, self.floor, rng))
            size = min(max(size, self.best.size + 2), self.max_size)
            if search.can_propagate(size):
                top = self._climb(self._widened(self.best, size, rng), size, 3)
                self._survey(self.note(light.soft(top, self.floor, rng)), self._refine, rng)
        best = self.best
        if not best.propagated and best.doubt >= MIN_DOUBT and search.can_propagate(best.size):
            return search.refine(best.labels, best.size)
        return best

    def _climb(self, labels: Ints, size: int, sweeps: int = 6) -> Solution:
        found = climb(self.graph, labels, size, max_sweeps=sweeps, n_jobs=self.search.n_threads)
        return assess(self.graph, found)

    def _refine(self, labels: Ints, size: int) -> Solution:
        if self.search.can_propagate(size):
            return self.search.refine(labels, size)
        return self._climb(labels, size)

    def _widened(self, found: Solution, size: int, rng: np.random.Generator) -> Ints:
        """Split the busiest states at random until there are `size`."""
        labels, have = found.labels, found.size
        while have < size:
            visits = np.bincount(labels, self.graph.visits, have)[self.graph.first :]
            states = self.graph.first + np.argsort(-visits, kind="stable")[: size - have]
            labels, have = split_states(self.graph, labels, have, states, rng), have + len(states)
        return labels

    def _merged(self, found: Solution, size: int, fit: Fit) -> Solution:
        groups = flow.merge_down(found.flows, self.graph.first, size).astype(np.uint16)
        return self.note(fit(groups[found.labels], size))

    def _survey(self, top: Solution, fit: Fit, rng: np.random.Generator) -> None:
        """Double the states while that pays, then merge them away, in finer steps near the best."""
        first = self.graph.first
        while top.size < self.max_size and self.best is top:
            size = min(2 * top.size - first, self.max_size)
            top = self.note(fit(self._widened(top, size, rng), size))
        found = above = peak = top
        while found.size > first + 2:
            falling = found.size < peak.size - 1
            if falling and found.propagated:
                break
            step = max((found.size - first) // (3 if falling else 10), 1)
            previous, found = found, self._merged(found, found.size - step, fit)
            if found.evidence > peak.evidence:
                above, peak = previous, found
        # The true number may lie in a skipped step, on either side of the peak.
        for found in (above, peak):
            for _ in range((found.size - first) // 10 - 1):
                found = self._merged(found, found.size - 1, fit)
