"""Climbing the likelihood from given labels.

There are two kinds of sweep. A quick one holds p still, as the paper's Algorithm 2 does, which
flatters a context's own state because its transitions helped to estimate p. An exact one
allows for that, at several times the cost.
"""

from collections.abc import Callable

import numpy as np

from bmdp_fast._kernels import sweeps
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import WIDTH, padded
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.contexts import Contexts
from bmdp_fast.decoding.graphs.solution import Solution

Advance = Callable[[int], object]  # Is told of every sweep, for a progress bar.

MAX_SWEEPS = 100  # A guard: every sweep but the last must gain `SETTLED`. Reaching it warns.
SETTLED = 1e-3  # A climb ends when a sweep adds less than this share of the likelihood.
ROUGH = 1e-2  # The same for labels that are about to be merged.
MIN_ROUGH_SWEEPS = 4  # A true division that grows out of a random one gains little at first.
MAX_BIAS = 2.0  # Nats by which a quick sweep may flatter a context's own state.
SAFE_LEAD = 10.0  # A context whose state leads by so many nats sits out the next sweeps.


def silent(count: int) -> None:
    """Show no progress."""


def score_table(flows: Floats) -> Floats:
    """Return the forward and backward log-probabilities of Algorithm 2, up to common terms."""
    logs = np.log(flow.affinities(flows))
    return flow.as_table(logs, logs, 0)


class Climber:
    """The labels and flows of one climb, and the order of its sweeps.

    Each sweep sets the `leads` of its contexts, and returns the likelihood gained.
    """

    def __init__(self, graph: Contexts, labels: Ints, size: int, n_jobs: int) -> None:
        self.graph, self.labels, self.n_jobs, self.n_iter = graph, labels.copy(), n_jobs, 0
        self.flows = graph.flows(labels, size, n_jobs)
        self.height = flow.gain(self.flows)
        self.leads = np.zeros(graph.n_contexts, np.float32)

    def quick_sweep(self, contexts: Ints) -> float:
        raise NotImplementedError

    def exact_sweeper(self) -> Callable[[Ints], float]:
        raise NotImplementedError

    def solution(self, converged: bool) -> Solution:
        """Assess the labels that the climb has reached. No sweep may follow."""
        raise NotImplementedError

    def climb(self, rough: bool, max_sweeps: int, advance: Advance) -> bool:
        """Sweep until little is gained; return whether that came within `max_sweeps`.

        Where most transitions belong to contexts that barely affect p, quick sweeps come first.
        Exact sweeps are then kept for the other contexts and, unless `rough`, for the close calls.
        Those contexts are left in `exact`.
        """
        graph, size, contexts = self.graph, self.flows.shape[1], self.graph.free
        self.min_sweeps, tolerance = (MIN_ROUGH_SWEEPS, ROUGH) if rough else (1, SETTLED)
        # A context's own share of the cells that it touches, summed over its transitions.
        visits = graph.visits[contexts].astype(np.float64)
        bias = visits * (visits + 2 * graph.n_actions * size) * size / (2 * graph.n_transitions)
        biased, settled = bias > MAX_BIAS, False
        if visits[biased].sum() < graph.n_transitions:
            settled = self.run(self.quick_sweep, contexts, tolerance, max_sweeps, advance)
            contexts = contexts[biased if rough else biased | (self.leads[contexts] < SAFE_LEAD)]
        self.exact = contexts
        if len(contexts) and self.n_iter < max_sweeps:
            settled = self.run(self.exact_sweeper(), contexts, tolerance, max_sweeps, advance)
        return settled

    def run(
        self,
        sweep: Callable[[Ints], float],
        contexts: Ints,
        tolerance: float,
        max_sweeps: int,
        advance: Advance,
    ) -> bool:
        """Sweep until little is gained, leaving out the safe contexts while they are many."""
        active = contexts
        while self.n_iter < max_sweeps:
            gain = sweep(active)
            self.height, self.n_iter = self.height + gain, self.n_iter + 1
            advance(1)
            small = gain <= tolerance * self.height
            if small and active is contexts and self.n_iter >= self.min_sweeps:
                return True
            close = contexts[self.leads[contexts] < SAFE_LEAD]
            few = 2 * self.graph.degrees[close].sum() < self.graph.degrees[contexts].sum()
            active = close if few and active is contexts else contexts
        return False


def exact_tables(flows: Floats) -> tuple[sweeps.Blocks, sweeps.Tally]:
    """Return the tables that exact sweeps keep up to date, and their room to work."""
    n_actions, width = len(flows), padded(flows.shape[1])
    table, margins, diagonal = flow.tables(flows, np.float64)
    growths = np.empty(table.shape, np.float32)
    sweeps.unit_growths(table, growths)
    n_cells = 2 * n_actions * flows.shape[1] + 1
    tally = (
        np.zeros((2 * n_actions, 1 << (width - 1).bit_length())),
        np.zeros(n_actions),
        np.full(n_actions, -1.0),
        np.empty(n_cells, np.int64),
        np.empty(n_actions + 1, np.int64),
        np.empty((3, n_cells + WIDTH), np.float32),
    )
    return (table, growths, diagonal, margins[:-1], margins[-1]), tally
