"""The default decoder's search, for a given number of states.

It spends effort only while there is reason to think that something better exists:

1. Climb the likelihood of hard labels from a random start, then from the joint spectral start,
   then from more random ones. Each climb is repaired by splitting states and merging the most
   alike. A result ends this stage if its states are all distinct and the data fit it.
2. If the labels leave doubt, refine them by belief propagation.
3. If that leaves no clear answer, start propagation afresh, until two starts agree.

Budgets are counted in edges and states, never in seconds, so one seed gives one result.
"""

import math
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from bmdp_fast._kernels.types import Ints
from bmdp_fast._kernels.vectors import WIDTH, padded
from bmdp_fast.decoding import flows as flow
from bmdp_fast.decoding import joint, propagation
from bmdp_fast.decoding.clustering import cluster
from bmdp_fast.decoding.descent import Labelling, climb, regrouped, split_states
from bmdp_fast.decoding.graph import Graph
from bmdp_fast.decoding.solution import Solution, assess, has_twins, misfits, state_sizes

Result = TypeVar("Result")

MIN_EVIDENCE = 1.0  # Nats above one state that count as structure.
MIN_DOUBT = 2e-3  # Below this, propagation would change nothing.
HIGH_DOUBT = 0.05  # Above this, hard labels are a poor guide.
SMALL = 10_000
LARGE = 2**20  # Edges from which threads share one climb, since it is likely to be the only one.


@dataclass(frozen=True)
class Search:
    """A graph, and the means that may be spent on it. Sizes count the terminal states too."""

    graph: Graph
    effort: float
    memory_limit: float
    svd_solver: str
    n_threads: int

    def allowance(self, size: int, least: int, most: int) -> int:
        """Return `most` on a small problem, falling to `least` on a large one, times the effort."""
        work = (self.graph.n_edges + 4 * len(self.graph.free)) * padded(size) / WIDTH
        return max(math.ceil(self.effort * min(max(most * 4e5 / work, least), most)), 1)

    def can_propagate(self, size: int) -> bool:
        """Tell whether belief propagation fits in the memory allowed."""
        return propagation.memory_needed(self.graph, size) <= self.memory_limit

    def one_state(self) -> Solution:
        """Return the solution that every other must beat."""
        graph = self.graph
        labels, size = graph.labels(0), graph.first + 1
        flows = graph.flows(labels, size, self.n_threads)
        scores = np.zeros((graph.n_contexts, padded(size)), np.float32)
        return assess(graph, Labelling(labels, flows, flow.gain(flows), scores, 0, True))

    def run(self, size: int, floor: float, rng: np.random.Generator) -> Solution:
        """Return the best solution found. Evidence above `floor` counts as structure."""
        best = self.hard(size, floor, rng)
        return self.soft(best, floor, rng) if self.can_propagate(size) else best

    def hard(
        self, size: int, floor: float, rng: np.random.Generator, start: Ints | None = None
    ) -> Solution:
        """Do the first stage. Given labels to `start` from, try no others."""
        streams = rng.spawn(1 if start is not None else 1 + self.allowance(size, 1, 5))
        chains = [
            partial(self._chain, size, floor, start, index, stream)
            for index, stream in enumerate(streams)
        ]
        best = None
        with closing(self._in_order(chains, self.n_threads, self.graph.n_edges > LARGE)) as results:
            for index, (found, explained) in enumerate(results):
                best = found if best is None or found.evidence > best.evidence else best
                lost = index >= 1 and best.evidence <= floor and self.can_propagate(size)
                if explained or lost:
                    break
        assert best is not None
        return best

    def _chain(
        self, size: int, floor: float, labels: Ints | None, index: int, rng: np.random.Generator
    ) -> tuple[Solution, bool]:
        """Climb from one start and repair the result; tell whether it explains the data."""
        graph = self.graph
        n_jobs = self.n_threads if index == 0 and graph.n_edges > LARGE else 1
        retry = labels is None and index == 0
        if labels is None:
            labels = self.start(size, rng, spectral=index == 1)
        found = climb(graph, labels, size, max_sweeps=15, n_jobs=n_jobs)
        best = assess(graph, found)
        # On a small graph a few more random starts cost less than the spectral one.
        for _ in range(2 if retry and graph.n_edges < SMALL else 0):
            if best.evidence <= floor:
                found = climb(graph, self.start(size, rng), size, max_sweeps=15)
                best = assess(graph, found)
        failures, patience = 0, self.allowance(size, 2, 4)
        for attempt in range(3 * patience + 2):
            if best.evidence <= floor or failures >= patience:
                break
            if best.converged and not has_twins(graph, best) and not misfits(graph, best):
                return best, True
            other = regrouped(graph, found, attempt, rng, n_jobs)
            failures = 0 if other.gain > found.gain * (1 + 2e-4) else failures + 1
            if other.gain > found.gain or not found.converged:
                found, best = other, assess(graph, other)
        return best, False

    def start(self, size: int, rng: np.random.Generator, *, spectral: bool = False) -> Ints:
        """Return random labels, or on request and if it fits in memory, the spectral start."""
        graph, n_states = self.graph, size - self.graph.first
        if spectral and joint.memory_needed(graph, n_states) <= self.memory_limit:
            return joint.joint_start(graph, n_states, self.svd_solver, rng)
        return graph.labels(rng.permutation(len(graph.free)) % n_states)

    def refine(self, labels: Ints, size: int, max_sweeps: int = propagation.MAX_SWEEPS) -> Solution:
        """Propagate beliefs from hard labels."""
        sweeps = math.ceil(max_sweeps * max(self.effort, 1))
        flows = self.graph.flows(labels, size)
        return propagation.propagate(self.graph, labels, flows, max_sweeps=sweeps)

    def soft(
        self, hard: Solution, floor: float, rng: np.random.Generator, n_starts: int | None = None
    ) -> Solution:
        """Do the second and third stages."""
        size, best = hard.size, None
        if hard.evidence > floor:
            if hard.doubt < MIN_DOUBT:
                return hard
            best = self.refine(hard.labels, size)
            if hard.doubt < HIGH_DOUBT or self._is_clear(best):
                return best
        count = n_starts or self.allowance(size, 2, 6)
        starts = [
            partial(self._fresh, size, floor, index, stream)
            for index, stream in enumerate(rng.spawn(count))
        ]
        room = int(self.memory_limit // propagation.memory_needed(self.graph, size))
        with closing(self._in_order(starts, min(self.n_threads, room), False)) as results:
            for found in results:
                gap = math.inf if best is None else abs(found.evidence - best.evidence)
                best = found if best is None or found.evidence > best.evidence else best
                agreed = gap < 1 + 0.005 * (best.evidence - floor)
                if best.evidence > floor and (agreed or self._is_clear(best)):
                    break
        assert best is not None
        return best

    def _is_clear(self, found: Solution) -> bool:
        return found.converged and found.doubt < HIGH_DOUBT and not has_twins(self.graph, found)

    def _fresh(self, size: int, floor: float, index: int, rng: np.random.Generator) -> Solution:
        """Propagate from a new start, alternately probed and random, and repair the result."""
        graph, n_states = self.graph, size - self.graph.first
        if index % 2 == (n_states > 3):
            leanings = propagation.probe(graph, self.allowance(size, 2, 6), rng)[graph.free]
            points = leanings[:, : n_states - 1]
            states = cluster(points, np.ones(len(points)), n_states, rng, manhattan=False, n_init=1)
            best = self.refine(graph.labels(states), size)
        else:
            labels, flows = (
                self.start(size, rng),
                propagation.sharp_flows(graph, size, rng),
            )
            best = propagation.propagate(graph, labels, flows, held=10)
        for rank in range(self.allowance(size, 1, 2) if n_states > 2 else 0):
            if best.evidence <= floor or not has_twins(graph, best):
                break
            # Two true states that share a label make it large.
            groups = flow.merge_down(best.flows, graph.first, size - 1)
            sizes = np.bincount(groups, state_sizes(graph, best))[graph.first :]
            large = graph.first + np.argsort(-sizes, kind="stable")[[rank % len(sizes)]]
            labels = split_states(graph, groups[best.labels], size - 1, large, rng)
            other = self.refine(climb(graph, labels, size, max_sweeps=2).labels, size)
            best = other if other.evidence > best.evidence else best
        return best

    def _in_order(
        self, tasks: Sequence[Callable[[], Result]], n_threads: int, first_alone: bool
    ) -> Generator[Result, None, None]:
        """Yield the tasks' results in order. Spare threads work ahead, until the caller stops."""
        alone = len(tasks) if n_threads <= 1 else int(first_alone)
        for task in tasks[:alone]:
            yield task()
        if alone < len(tasks):
            pool = ThreadPoolExecutor(n_threads)
            try:
                yield from pool.map(lambda task: task(), tasks[alone:])
            finally:
                self.graph.cancelled.set()
                pool.shutdown(cancel_futures=True)
                self.graph.cancelled.clear()
