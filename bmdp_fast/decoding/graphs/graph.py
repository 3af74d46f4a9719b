"""Transitions that are held in this process, and the sweeps that read them."""

from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bmdp_fast._kernels import sweeps
from bmdp_fast._kernels.counting import Edges
from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast._support.threads import thread_map, threads_for
from bmdp_fast.data.counts import TransitionCounts, edges_of
from bmdp_fast.data.edges import frozen_edges, reverse_edges
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.beliefs import EdgePropagator, Layout, Propagator, row_spans
from bmdp_fast.decoding.graphs.contexts import Contexts
from bmdp_fast.decoding.graphs.local_search import Advance, Climber, exact_tables, score_table
from bmdp_fast.decoding.graphs.solution import Labelling, Solution, assess

Result = TypeVar("Result")

SUMMED_EDGES = 2**21  # In one call on a thread.
VIEW_EDGES = 2**22  # Ends of edges in one shard that is viewed on a thread.
THREADED_EDGES = 2**19  # From here on, quick sweeps are cut into pieces for threads.
STAGES = 8  # Moving everyone at once can oscillate, so threads renew the labels this often.


class Shard(NamedTuple):
    """The transitions that leave and that reach a range of contexts, from `origin` on."""

    origin: int
    leaving: Edges
    arriving: Edges
    departures: Ints
    arrivals: Ints

    @property
    def n_rows(self) -> int:
        return len(self.arrivals)

    @property
    def edges(self) -> tuple[Edges, Edges]:
        """Both sides, read-only, so that the kernels are those which one process compiles."""
        return frozen_edges(self.leaving), frozen_edges(self.arriving)

    def rows(self, chosen: Array) -> Ints:
        """Return our rows among the `chosen` contexts, which are given as packed bits."""
        byte, bit = divmod(self.origin, 8)
        own = np.unpackbits(chosen[byte : byte + self.n_rows // 8 + 2])
        return np.flatnonzero(own[bit : bit + self.n_rows])


class Graph(Contexts):
    """Every context's transitions, leaving and arriving."""

    counts: TransitionCounts
    in_memory = True

    def __init__(self, counts: TransitionCounts, n_jobs: int | None = 1) -> None:
        self.edges = edges_of(counts), reverse_edges(edges_of(counts), n_jobs)
        self.n_edges = len(edges_of(counts)[1])
        self.degrees = np.diff(self.edges[0][0] + self.edges[1][0])
        super().__init__(counts, *row_sums(self.edges, 0, n_jobs))

    def whole(self) -> "Graph":
        """Return the graph itself, for a stage that needs all the transitions in one place."""
        return self

    def kept(self, labels: Ints, size: int) -> "Graph":
        """Return what a fitted decoder keeps of the graph, which is all of it."""
        return self

    def climber(self, labels: Ints, size: int, n_jobs: int) -> Climber:
        """Return a local search that starts from `labels`."""
        return Ascent(self, labels, size, n_jobs)

    def propagator(self, beliefs: Floats, flows: Floats) -> Propagator:
        """Return belief propagation that starts from `beliefs`, whose expected flows are given."""
        return EdgePropagator(self, self.layout, beliefs, flows.shape[1])

    def propagation_memory(self, size: int) -> int:
        """Return the bytes that belief propagation takes."""
        if self.n_edges >= 2**31:
            return 2**63
        rows = self.n_edges + 2 * self.n_contexts + int(self.degrees.max())
        return 4 * padded(size) * rows + 30 * self.n_edges

    def run(self, function: Callable[..., Result], advance: Advance, *arguments: Any) -> Result:
        """Call ``function(graph, advance, *arguments)`` where the transitions lie: here."""
        return function(self, advance, *arguments)

    def map_shards(
        self, n_jobs: int, function: Callable[..., Result], *arguments: Any
    ) -> list[Result]:
        """Call ``function(shard, *arguments)`` on threads, for views of the graph in order."""

        def call(codes: Ints) -> Result:
            rows = slice(int(codes[0]), int(codes[-1]) + 1)
            leaving, arriving = (
                (each[0][rows.start : rows.stop + 1], *each[1:]) for each in self.edges
            )
            arrivals = self.arrivals[rows]
            shard = Shard(rows.start, leaving, arriving, self.visits[rows] - arrivals, arrivals)
            return function(shard, *arguments)

        pieces = self.pieces(np.arange(self.n_contexts), VIEW_EDGES)
        return thread_map(call, [piece for piece in pieces if len(piece)], n_jobs)

    def pieces(self, contexts: Ints, edges: int) -> list[Ints]:
        """Cut `contexts` into runs of about `edges` edge ends, each short work for one call."""
        if 2 * self.n_edges <= edges:
            return [contexts]
        ends = np.cumsum(self.degrees[contexts])
        cuts = np.unique(np.searchsorted(ends, np.arange(edges, ends[-1:].sum(), edges)))
        return np.split(contexts, cuts[cuts > 0])

    def flows(self, labels: Ints, size: int, n_jobs: int | None = 1) -> Floats:
        spans = row_spans(self.edges[0][0], self._step(size))
        calls = [(self.edges[0], 0, *span, labels) for span in spans]
        return self._tally(sweeps.count_blocks, calls, size, n_jobs)

    def updated_flows(self, flows: Floats, before: Ints, after: Ints, n_jobs: int | None) -> Floats:
        """Return the flows of the labels `after`, given those of the labels `before`."""
        movers, size = np.flatnonzero(before != after), flows.shape[1]
        if not len(movers):
            return flows
        if 6 * len(movers) > len(self.free):  # Following them would cost more than counting anew.
            return self.flows(after, size, n_jobs)
        calls = [(self.edges, own, before, after) for own in self.pieces(movers, self._step(size))]
        return flows + self._tally(sweeps.recount_blocks, calls, size, n_jobs)

    def _step(self, size: int) -> int:
        """Return how many edges make it worth a thread's having its own table of counts."""
        return max(2**19, 16 * self.n_actions * size**2)

    def _tally(
        self, kernel: Callable[..., None], calls: list[Any], size: int, n_jobs: int | None
    ) -> Floats:
        def count(arguments: Any) -> Ints:
            counts = np.zeros((size, self.n_actions, size), np.int64)
            kernel(*arguments, counts)
            return counts

        counts = reduce(np.add, thread_map(count, calls, n_jobs))
        return np.ascontiguousarray(counts.transpose(1, 0, 2), dtype=np.float64)

    @cached_property
    def layout(self) -> Layout:
        """The edges as belief propagation reads them."""
        return Layout(self, self.edges)


class Ascent(Climber):
    """A climb in this process, which keeps each context's scores."""

    graph: Graph

    def __init__(self, graph: Graph, labels: Ints, size: int, n_jobs: int) -> None:
        super().__init__(graph, labels, size, n_jobs)
        self.scores = np.zeros((graph.n_contexts, padded(size)), np.float32)

    def quick_sweep(self, contexts: Ints) -> float:
        graph, before, table = self.graph, self.labels, score_table(self.flows)
        if graph.n_edges < THREADED_EDGES:
            self.labels = labels = before.copy()
            out = self.scores, self.leads, labels
            sweeps.score_contexts(graph.edges, 0, contexts, labels, table, graph.first, *out)
        else:
            step = min(graph.n_edges // (2 * STAGES), 2**24 // table.shape[2])
            for stage in np.array_split(contexts, STAGES):
                pieces = graph.pieces(stage, step)
                self.labels = best_states(
                    graph, pieces, self.labels, table, self.scores, self.n_jobs, self.leads
                )
        self.flows = graph.updated_flows(self.flows, before, self.labels, self.n_jobs)
        return flow.gain(self.flows) - self.height

    def exact_sweeper(self) -> Callable[[Ints], float]:
        """Lay out the tables of exact sweeps, and return the function that does one."""
        graph, (n_actions, size, _), width = self.graph, self.flows.shape, self.scores.shape[1]
        blocks, tally = exact_tables(self.flows)
        self.flows = blocks[0][n_actions:, :, :size]
        state = self.labels, graph.first, blocks, tally, self.scores, self.leads, True
        return lambda contexts: sum(
            sweeps.exchange(graph.edges, 0, piece, *state)
            for piece in graph.pieces(contexts, 2**26 // width)
        )

    def solution(self, converged: bool) -> Solution:
        found = Labelling(self.labels, np.array(self.flows), self.scores, self.n_iter, converged)
        return assess(self.graph, found, n_jobs=self.n_jobs)


def best_states(
    graph: Graph,
    pieces: list[Ints],
    labels: Ints,
    table: Floats,
    scores: Floats,
    n_jobs: int | None,
    leads: Floats | None = None,
) -> Ints:
    """Return labels with the pieces' contexts in their best states, all others held still."""
    best = labels.copy()
    out = scores, np.empty(len(labels), np.float32) if leads is None else leads, best
    thread_map(
        lambda piece: sweeps.score_contexts(
            graph.edges, 0, piece, labels, table, graph.first, *out
        ),
        pieces,
        n_jobs,
    )
    return best


def count_free(counts: TransitionCounts) -> int:
    """Return the number of free contexts, without building a graph."""
    indptr, targets, _, _ = edges_of(counts)
    seen = np.diff(indptr) > 0
    seen[targets] = True
    seen[terminals_of(counts)] = False
    return int(seen.sum())


def row_sums(
    edges: tuple[Edges, Edges], origin: int = 0, n_jobs: int | None = 1
) -> tuple[Ints, Ints, Ints]:
    """Return the transitions that leave each row, that reach it, and that do both."""
    departures, arrivals, repeats = (np.empty(len(edges[0][0]) - 1, np.int64) for _ in range(3))
    outputs = (departures, repeats), (arrivals, repeats[:0])
    calls = [
        (side, origin, *span, *out)
        for side, out in zip(edges, outputs, strict=True)
        for span in row_spans(side[0], SUMMED_EDGES)
    ]
    threads = threads_for(n_jobs, len(edges[0][1]), SUMMED_EDGES // 2)
    thread_map(lambda arguments: sweeps.sum_rows(*arguments), calls, threads)
    return departures, arrivals, repeats
