"""What belief propagation keeps between sweeps, and its sweeps in this process."""

import itertools
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels import propagation as kernels
from bmdp_fast._kernels.counting import Edges
from bmdp_fast._kernels.lanes import aligned_zeros
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import WIDTH, padded
from bmdp_fast._support.frozen import read_only
from bmdp_fast.data.edges import reverse_edges
from bmdp_fast.decoding.graphs.contexts import Contexts

SUMMED_ENDS = 2**16  # In one call of the kernel, whose sums are float32.
HELD_SWEEPS = 6  # A context that is sure of its state is looked at again this often.


class Sweep(NamedTuple):
    """The expected flows, the Bethe evidence, and the mean change of a belief."""

    flows: Floats
    bethe: float
    change: float


class Propagator:
    """The beliefs of one run, and the sweep that updates them.

    Attributes
    ----------
    beliefs : [context, padded state].
    mass : the expected departures [action, padded state], with the arrivals as one more row.
    """

    beliefs: Floats
    mass: Floats

    def sweep(self, flows: Floats, classes: Ints, log_priors: Floats) -> Sweep:
        """Update every belief, under the p of `flows` and the prior ``log_priors[classes[x]]``."""
        raise NotImplementedError


class Layout:
    """The ends of a graph's edges in the order of a sweep, which takes the busiest context first.

    Contexts with as many edges then come together, so the processor foresees where each one ends.

    Attributes
    ----------
    ends : what the kernels read.
    later : each slot's context that a sweep visits last, whose cavity it must hold at the start.
    """

    def __init__(self, graph: Contexts, edges: tuple[Edges, Edges]) -> None:
        n, n_actions, n_edges = graph.n_contexts, graph.n_actions, graph.n_edges
        order = np.argsort(-graph.degrees, kind="stable")
        ranks = np.empty(n, np.int32)
        ranks[order] = np.arange(n)
        starts = np.append(0, np.cumsum(graph.degrees[order]))
        leaving = np.diff(edges[0][0])
        # Slots follow the leaving ends, so that half of them are read in order.
        shifts = (np.cumsum(leaving[order])[ranks] - edges[0][0][1:]).astype(np.int32)
        own = read_only(np.arange(n_edges, dtype=np.int32) + np.repeat(shifts, leaving))
        numbers = own, reverse_edges((*edges[0][:3], own), 1)[3]
        channels, slots = np.empty(2 * n_edges, np.int32), np.empty(2 * n_edges, np.int32)
        weights, roles = np.zeros(2 * n_edges + WIDTH, np.float32), np.empty(2 * n_edges, np.uint8)
        for side, (indptr, neighbours, actions, counts) in enumerate(edges):
            degrees = np.diff(indptr)
            places = np.repeat(starts[ranks] + side * leaving - indptr[:-1], degrees)
            places += np.arange(n_edges)
            ours, theirs = np.repeat(ranks, degrees), ranks[neighbours]
            channels[places] = actions + np.int32(side * n_actions)
            weights[places], slots[places] = counts, numbers[side]
            roles[places] = np.where(ours == theirs, np.uint8(kernels.LOOP + side), ours > theirs)
        self.later = np.empty(n_edges, np.int32)
        self.later[numbers[1]] = order[np.maximum(ours, theirs)]
        order = order[: np.count_nonzero(graph.degrees)]
        visits = graph.visits[order].astype(np.float64)
        self.ends = order, visits, starts[: len(order) + 1], channels, weights, slots, roles

    def spans(self, n_ends: int) -> list[tuple[int, int]]:
        """Cut the order into ranges of about `n_ends` ends."""
        return row_spans(self.ends[2], n_ends)


class EdgePropagator(Propagator):
    """Belief propagation with a message on each edge, in which contexts take turns."""

    def __init__(self, graph: Contexts, layout: Layout, beliefs: Floats, size: int) -> None:
        n_actions, width, starts = graph.n_actions, padded(size), layout.ends[2]
        self.ends, self.n_transitions = layout.ends, float(graph.n_transitions)
        n_rows = kernels.FEW if size <= kernels.FEW else width
        shape, cells = (2 * n_actions, n_rows, width), 2 * n_actions * n_rows * width
        self.spans = layout.spans(max(SUMMED_ENDS, cells))
        n_ends = max(starts[stop] - starts[start] for start, stop in self.spans)
        table, pairs, self.cavities, messages, work, recent, shares, field = _aligned(
            width, 2 * [cells // width] + [graph.n_edges, starts[1], 3] + 3 * [n_actions + 1]
        )
        table += 1
        beliefs.take(layout.later, axis=0, out=self.cavities.reshape(-1, width), mode="clip")
        self.beliefs, self.table, self.shares = beliefs, table.reshape(shape), np.empty(size)
        self.sure, self.n_sweeps = np.empty(len(starts) - 1, np.int16), 0
        self.mass = np.zeros((n_actions + 1, width))
        kernels.add_mass(self.ends, beliefs, self.mass)
        self.sums = self.mass.ravel(), recent, shares, field, pairs.reshape(shape)
        self.scratch = messages, np.empty(n_ends + WIDTH, np.float32), work.reshape(3, width)

    def sweep(self, flows: Floats, classes: Ints, log_priors: Floats) -> Sweep:
        if self.n_sweeps % HELD_SWEEPS == 0:
            self.sure[:] = -1
        self.n_sweeps += 1
        kernels.fill_affinities(flows, self.shares, self.table)
        total, found = self.n_transitions, np.zeros(flows.shape)
        state = self.table, self.beliefs, self.cavities, self.sure, self.sums, self.scratch, total
        bethe, change, expected = 0.0, 0.0, 0.0
        for span in self.spans:
            part, moved, expected = kernels.propagate(
                self.ends, span, classes, log_priors, *state, found
            )
            bethe, change = bethe + part, change + moved
        return Sweep(found, bethe + total - expected, change / (2 * total))


def _aligned(width: int, heights: list[int]) -> list[Floats]:
    """Return flat tables of float32 zeros, in which no vector straddles two cache lines."""
    block = aligned_zeros(sum(heights), width // 2).view(np.float32)
    bounds = itertools.pairwise(itertools.accumulate(heights, initial=0))
    return [block[start:stop].ravel() for start, stop in bounds]


def row_spans(indptr: Ints, step: int) -> list[tuple[int, int]]:
    """Cut rows into ranges of about `step` entries."""
    cuts = (
        np.searchsorted(indptr, range(step, indptr[-1], step)).tolist() if step < indptr[-1] else []
    )
    return list(itertools.pairwise(dict.fromkeys([0, *cuts, len(indptr) - 1])))


def log_softmax(logs: Floats) -> Floats:
    """Normalise rows of log-weights. SciPy's is several times slower on short rows."""
    columns = np.ascontiguousarray(logs.T)
    columns = columns - columns.max(axis=0)
    return (columns - np.log(np.exp(columns).sum(axis=0))).T
